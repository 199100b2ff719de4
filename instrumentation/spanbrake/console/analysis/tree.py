"""A run's spans as a tree, with what each is called and what is worth marking on it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Span


class Mark(NamedTuple):
    """A remark on a step. ``tone`` is bad, warn or note."""

    tone: str
    text: str


@dataclass(slots=True, eq=False)
class Node:
    span: Span
    kind: str
    parent: "Node | None" = None
    children: list["Node"] = field(default_factory=list)
    depth: int = 0
    agent: "Node | None" = None  # the nearest named agent above, if its span is stored
    cost_usd: float = 0.0  # with everything beneath
    unpriced: bool = False

    @property
    def label(self) -> str:
        span = self.span
        if self.kind == "recovery" and (action := span.text(attr.RECOVERY_ACTION)):
            attempt = span.count(attr.RECOVERY_ATTEMPT)
            return f"{action} {attempt}" if attempt and action in ("retry", "correct") else action
        if self.kind == "model":
            return span.text(attr.RESPONSE_MODEL) or span.text(attr.REQUEST_MODEL) or span.name
        if self.kind == "pause":
            return "wait for a person"
        if self.kind == "agent" and _borrows_its_name(span):
            return span.name
        key = {"agent": attr.AGENT_NAME, "tool": attr.TOOL_NAME}.get(self.kind)
        return (key and span.text(key)) or span.name

    @property
    def marks(self) -> list[Mark]:
        span = self.span
        if self.kind == "agent":
            outcome = span.text(attr.RUN_OUTCOME)
            return [] if outcome in ("", "completed") else [Mark(tone_of(outcome), outcome)]
        if self.kind == "pause":
            return [Mark("note", text)] if (text := span.text(attr.PAUSE_DECISION)) else []
        marks = [loop_mark(span)] if attr.LOOP_ACTION in span.attributes else []
        if limit := span.text(attr.BUDGET_SPENT):
            marks.append(Mark("bad", f"limit reached: {limit}"))
        failure, outcome = span.text(attr.FAILURE_TYPE), span.text(attr.OUTCOME)
        if failure and not (marks and failure in ("loop", "budget")):
            cause = span.text(attr.FAILURE_ERROR) or span.text(attr.ERROR_TYPE) or outcome
            text = f"{failure}: {cause}" if cause not in ("", "failed", failure) else failure
            marks.append(Mark("warn" if self.kind == "recovery" else "bad", text))
        elif not marks and (outcome or span.error):
            marks.append(Mark("bad" if span.error else "warn", outcome or "failed"))
        return marks


def tone_of(outcome: str) -> str:
    """good, note, warn or bad, for a run's outcome."""
    tones = {"completed": "good", "running": "note", "recovered": "warn", "cancelled": "note"}
    return tones.get(outcome, "bad")


def loop_mark(span: Span) -> Mark:
    stop = span.text(attr.LOOP_ACTION) == "stop"
    if span.attributes.get(attr.LOOP_OBSERVED) or attr.RUN_ID not in span.attributes:
        action = "would be stopped" if stop else "noticed"
    else:
        action = "stopped" if stop else "warned"
    kind = span.text(attr.LOOP_KIND).replace("_", " ") or "repeat"
    return Mark("bad" if stop else "warn", f"loop {action} ({kind} ×{span.count(attr.LOOP_COUNT)})")


def build(spans: list[Span]) -> list[Node]:
    """The nodes in reading order, each before its children. ``spans`` are in order of start."""
    nodes = [Node(span, span.kind) for span in spans]
    by_id = {(node.span.trace_id, node.span.id): node for node in nodes}
    agents: defaultdict[str, list[Node]] = defaultdict(list)
    for node in nodes:
        span = node.span
        node.parent = by_id.get((span.trace_id, span.parent_id)) or _adopter(node, agents)
        if node.parent:
            node.parent.children.append(node)
        if _is_named_agent(node):
            agents[span.text(attr.AGENT_NAME)].append(node)
    ordered: list[Node] = []
    seen: set[Node] = set()
    # Tops first. What they do not reach has a cycle among its parents, which is cut.
    for top in sorted(nodes, key=lambda node: node.parent is not None):
        if top not in seen:
            if top.parent:
                top.parent.children.remove(top)
                top.parent = None
            below = _walk(top)
            seen.update(below)
            ordered += below
    _add_up(ordered)
    return ordered


def _is_named_agent(node: Node) -> bool:
    """Whether this is an agent of its own, and not a tool runner's span within one."""
    span = node.span
    return (
        node.kind == "agent" and attr.AGENT_NAME in span.attributes and not _borrows_its_name(span)
    )


def _borrows_its_name(span: Span) -> bool:
    """Every span in a run is labelled with the agent around it, another library's too."""
    is_foreign = attr.RUN_ID in span.attributes and attr.RUN_TURNS not in span.attributes
    return is_foreign and span.text(attr.AGENT_NAME) not in span.name


def _adopter(node: Node, agents: dict[str, list[Node]]) -> Node | None:
    """The agent around a span whose own parent was not stored."""
    span = node.span
    if span.attributes.get(attr.ROOT):
        return None
    name = span.text(attr.RUN_NAME if _is_named_agent(node) else attr.AGENT_NAME)
    for agent in reversed(agents.get(name, ())):
        if span.start_ns <= agent.span.end_ns:
            return agent
    return None


def _walk(top: Node) -> list[Node]:
    found, waiting = [], [top]
    while waiting:
        node = waiting.pop()
        found.append(node)
        agent = node if _is_named_agent(node) else node.agent
        for child in reversed(node.children):
            child.depth, child.agent = node.depth + 1, agent
            waiting.append(child)
    return found


def _add_up(ordered: list[Node]) -> None:
    for node in reversed(ordered):
        if node.kind == "model":
            node.cost_usd += node.span.number(attr.COST)
            node.unpriced |= node.span.unpriced
        if node.parent:
            node.parent.cost_usd += node.cost_usd
            node.parent.unpriced |= node.unpriced
