"""Where a run's time went. Steps that overlap share the clock, so the parts sum to the whole."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from spanbrake.console.analysis.tree import Node
from spanbrake_exporter import attributes as attr

TIME_LABELS = {
    "model": "model",
    "tool_cpu": "tools, computing",
    "tool_waiting": "tools, waiting",
    "tool": "tools, CPU time not known",
    "retries": "retries",
    "people": "waiting for people",
    "resume": "waiting to be resumed",
    "other": "your code between steps",
}
_BY_KIND = {"model": "model", "tool": "tool", "recovery": "retries", "pause": "people"}


@dataclass(slots=True)
class ToolTime:
    """One tool's calls. Time in its sub-agents, retry waits and pauses is not its own."""

    name: str
    calls: int = 0
    seconds: float = 0.0
    measured_seconds: float = 0.0  # of the calls whose CPU time is known
    cpu_seconds: float = 0.0
    bound: str | None = None  # cpu, waiting or mixed; None unless most of its time was measured
    largest_result_bytes: int = 0
    repeats: int = 0  # calls with the arguments and result of an earlier one, in no loop
    repeat_seconds: float = 0.0


@dataclass(slots=True)
class Timing:
    seconds: dict[str, float]  # by the keys of TIME_LABELS, largest first
    first_token_seconds: float | None  # the median of the streamed calls
    tools: list[ToolTime]


def timing_of(nodes: list[Node], run_seconds: float) -> Timing:
    own, shared = _self_times([node for node in nodes if node.kind in (*_BY_KIND, "agent")])
    seconds: defaultdict[str, float] = defaultdict(float)
    for node, share in shared.items():
        if node.kind == "tool" and attr.TOOL_CPU_SECONDS in node.span.attributes and own[node]:
            busy = min(1, node.span.number(attr.TOOL_CPU_SECONDS) / own[node])
            seconds["tool_cpu"] += share * busy
            seconds["tool_waiting"] += share * (1 - busy)
        elif node.kind in _BY_KIND:
            seconds[_BY_KIND[node.kind]] += share
    roots = [node.span for node in nodes if node.span.attributes.get(attr.ROOT)]
    seconds["resume"] = sum(max(0, b.start_ns - a.end_ns) / 1e9 for a, b in pairwise(roots))
    seconds["other"] = run_seconds - sum(seconds.values())
    first_tokens = [
        node.span.number(attr.TIME_TO_FIRST_CHUNK)
        for node in nodes
        if node.kind == "model" and attr.TIME_TO_FIRST_CHUNK in node.span.attributes
    ]
    return Timing(
        {
            key: seconds[key]
            for key in sorted(seconds, key=lambda k: -seconds[k])
            if seconds[key] > 1e-6
        },
        median(first_tokens) if first_tokens else None,
        _tools([node for node in nodes if node.kind == "tool"], own),
    )


def _self_times(steps: list[Node]) -> tuple[dict[Node, float], dict[Node, float]]:
    """Each step's seconds with no step running beneath it, and its share of the clock in them."""
    own, shared = dict.fromkeys(steps, 0.0), dict.fromkeys(steps, 0.0)
    parents = {node: _step_above(node, own) for node in steps}
    edges = [(node.span.start_ns, 1, node) for node in steps]
    edges += [(node.span.end_ns, -1, node) for node in steps]
    edges.sort(key=lambda edge: edge[0])
    running: Counter[Node] = Counter()
    beneath: Counter[Node] = Counter()
    working: dict[Node, tuple[int, float]] = {}  # since when, by both clocks
    now, clock = 0, 0.0  # the second clock runs slower by the number of steps at work
    for time_ns, change, node in edges:
        if working:
            clock += (time_ns - now) / 1e9 / len(working)
        now = time_ns
        running[node] += change
        if parent := parents[node]:
            beneath[parent] += change
        for step in (node, parent) if parent else (node,):
            if running[step] and not beneath[step]:
                working.setdefault(step, (now, clock))
            elif since := working.pop(step, None):
                own[step] += (now - since[0]) / 1e9
                shared[step] += clock - since[1]
    return own, shared


def _step_above(node: Node, steps: dict[Node, float]) -> Node | None:
    parent = node.parent
    while parent and parent not in steps:
        parent = parent.parent
    return parent


def _tools(calls: list[Node], own: dict[Node, float]) -> list[ToolTime]:
    tools: dict[str, ToolTime] = {}
    looping = {
        node.span.text(attr.TOOL_FINGERPRINT)
        for node in calls
        if attr.LOOP_ACTION in node.span.attributes
    }
    alike: defaultdict[str, list[Node]] = defaultdict(list)
    for node in calls:
        span = node.span
        tool = tools.setdefault(node.label, ToolTime(node.label))
        tool.calls += 1
        tool.seconds += own[node]
        size = span.count(attr.TOOL_RESULT_BYTES)
        tool.largest_result_bytes = max(tool.largest_result_bytes, size)
        if attr.TOOL_CPU_SECONDS in span.attributes:
            tool.measured_seconds += own[node]
            tool.cpu_seconds += min(span.number(attr.TOOL_CPU_SECONDS), own[node])
        call, result = span.text(attr.TOOL_FINGERPRINT), span.text(attr.TOOL_RESULT_FINGERPRINT)
        if call and result and attr.OUTCOME not in span.attributes:
            alike[call].append(node)
    for first, *repeats in alike.values():
        # A call whose answer ever changes would have been served a stale one.
        answers = {node.span.text(attr.TOOL_RESULT_FINGERPRINT) for node in (first, *repeats)}
        if len(answers) == 1 and first.span.text(attr.TOOL_FINGERPRINT) not in looping:
            tools[first.label].repeats += len(repeats)
            tools[first.label].repeat_seconds += sum(own[node] for node in repeats)
    for tool in tools.values():
        if tool.measured_seconds > tool.seconds / 2:
            busy = tool.cpu_seconds / tool.measured_seconds
            # Between the two, a tool that only computes may just have had to share a processor.
            tool.bound = "cpu" if busy >= 0.5 else "waiting" if busy <= 0.1 else "mixed"
    return sorted(tools.values(), key=lambda tool: -tool.seconds)
