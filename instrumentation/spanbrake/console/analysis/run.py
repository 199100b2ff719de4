"""One run explained."""

from collections.abc import Iterator
from dataclasses import dataclass

from spanbrake.console.analysis import tree
from spanbrake.console.analysis.cost import Part, Turn, totals, turns_of
from spanbrake.console.analysis.timing import Timing, timing_of
from spanbrake.console.text import Currency, duration, percent, plural, size
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Reader, Run

_CHANGES = {
    "system": "the system prompt changed",
    "tools": "the tool definitions changed",
    "history": "earlier messages were edited",
    "model": "the model changed",
    "expired": "the cache had expired",
    "unknown": "no change to the request is recorded",
}
_NOTABLE = 0.1  # the share of a run's cost or time that is worth a finding
_SHORTEST_CACHED_PROMPT = 4096  # tokens; the most that any Claude model asks for
_NOTABLE_SECONDS = 0.15
_LARGE_BYTES = 4000
_MOST_OF_A_KIND = 3


@dataclass(slots=True)
class Finding:
    """Something to act on. ``kind`` is loop, failure, large_result, cache_break, no_cache,
    cpu_bound, waiting, slow_tool, cacheable or unpriced; ``subject`` is a tool, model or cause."""

    kind: str
    subject: str
    text: str
    cost_usd: float = 0.0
    span_id: str = ""


@dataclass(slots=True)
class Explanation:
    """Each of ``by_cause``, ``by_model`` and ``by_agent`` sums to the run's cost."""

    run: Run
    nodes: list[tree.Node]
    turns: list[Turn]
    by_cause: list[Part]
    by_model: list[Part]
    by_agent: list[Part]
    timing: Timing
    findings: list[Finding]


def explain(reader: Reader, run: Run, currency: Currency) -> Explanation:
    """Analyse a stored run. ``currency`` is for the words of the findings alone."""
    nodes = tree.build(reader.spans(run.id))
    turns = turns_of(nodes)
    found = Explanation(
        run, nodes, turns, *totals(turns, run.cost_usd), timing_of(nodes, run.seconds), []
    )
    for finder in (_stops, _large_results, _cache_breaks, _no_cache, _slow_tools, _repeats):
        found.findings += list(finder(found, currency))[:_MOST_OF_A_KIND]
    for model in sorted({turn.model for turn in turns if turn.unpriced}):
        text = f"No price is known for {model}, so the total leaves its calls out."
        found.findings.append(Finding("unpriced", model, text))
    return found


def turn_name(turn: Turn, run: Run) -> str:
    own = turn.agent in ("", run.agent)
    return f"turn {turn.number}" if own else f"turn {turn.number} of {turn.agent}"


def notable_steps(found: Explanation, each: int) -> set[tree.Node]:
    """Of a run too long to show: so many steps at each end, as many marked ones between, and
    those that findings name, all with the steps above them."""
    named = {finding.span_id for finding in found.findings}
    middle = found.nodes[each:-each]
    chosen = found.nodes[:each] + found.nodes[-each:] + [n for n in middle if n.span.id in named]
    kept: set[tree.Node] = set()
    for node in chosen + [node for node in middle if node.marks][-each:]:
        step: tree.Node | None = node
        while step and step not in kept:
            kept.add(step)
            step = step.parent
    return kept


def _stops(found: Explanation, currency: Currency) -> Iterator[Finding]:
    worst: dict[str, tree.Node] = {}
    for node in found.nodes:
        if node.kind != "agent" and attr.LOOP_ACTION in node.span.attributes:
            worst[node.label] = node  # the last mark of a loop is its strongest
    for name, node in sorted(worst.items(), key=lambda item: -item[1].span.start_ns):
        cost = node.span.number(attr.LOOP_COST)
        spent = f" The repeats cost {currency.format(cost)}." if cost else ""
        why = node.span.text(attr.FAILURE_REASON).rstrip(".")
        mark = tree.loop_mark(node.span).text
        is_record = why and node.span.text(attr.FAILURE_TYPE) == "loop"
        text = f"L{mark[1:]}: {why}" if is_record else f"L{mark[1:]} in {name}"
        yield Finding("loop", name, f"{text}.{spent}", cost, node.span.id)
    root = next((n.span for n in reversed(found.nodes) if n.span.attributes.get(attr.ROOT)), None)
    if root and (kind := root.text(attr.FAILURE_TYPE)) and not (kind == "loop" and worst):
        tool, reason = root.text(attr.FAILURE_TOOL), root.text(attr.FAILURE_REASON).rstrip(".")
        text = f"The run ended on a failure{f' in {tool}' if tool else ''} ({kind})"
        text += f": {reason}." if reason else "."
        yield Finding("failure", tool or kind, text, found.run.cost_usd, root.id)


def _large_results(found: Explanation, currency: Currency) -> Iterator[Finding]:
    total, money = found.run.cost_usd, currency.format
    for part in found.by_cause:
        if part.kind != "tool" or part.cost_usd < total * _NOTABLE * 2:
            continue
        turn = max(found.turns, key=lambda turn: turn.results.get(part.name, 0))
        share = f"{money(part.cost_usd)} ({percent(part.cost_usd / total)} of the run)"
        returned = turn.results.get(part.name, 0)
        is_main = [(cause.kind, cause.name) for cause in turn.causes[:1]] == [("tool", part.name)]
        if is_main and returned >= _LARGE_BYTES and turn.cost_usd >= total * _NOTABLE:
            name = turn_name(turn, found.run)
            text = (
                f"T{name[1:]} cost {money(turn.cost_usd)} of {money(total)}, because {part.name}"
                f" returned {size(returned)}. Over all the turns that carried them,"
                f" its results cost {share}."
            )
        else:
            sizes = sum(turn.results.get(part.name, 0) for turn in found.turns)
            if 0 < sizes < _LARGE_BYTES:
                continue
            what = f"{size(sizes)} of results" if sizes else "results"
            text = f"Carrying the {what} of {part.name} from turn to turn cost {share}."
        yield Finding("large_result", part.name, text, part.cost_usd, turn.span_id)


def _cache_breaks(found: Explanation, currency: Currency) -> Iterator[Finding]:
    by_cause: dict[str, list[tuple[Turn, int, float]]] = {}
    for turn in found.turns:
        if broke := turn.cache_break:
            by_cause.setdefault(broke.cause, []).append((turn, broke.lost_tokens, broke.cost_usd))
    for cause, breaks in by_cause.items():
        turns, tokens, costs = zip(*breaks, strict=True)
        where = turn_name(turns[0], found.run)
        if len(turns) > 1:
            where += f" and on {plural(len(turns) - 1, 'later turn')}"
        why = " and ".join(_CHANGES.get(part, f"{part} changed") for part in cause.split("+"))
        text = (
            f"The cached prefix broke at {where}: {why}. Sending {sum(tokens):,} tokens again"
            f" cost {currency.format(sum(costs))} extra."
        )
        yield Finding("cache_break", cause, text, sum(costs), turns[0].span_id)


def _no_cache(found: Explanation, currency: Currency) -> Iterator[Finding]:
    turns = [turn for turn in found.turns if "claude" in turn.model]
    if found.run.cache_read_tokens or any(turn.cache_break for turn in turns):
        return
    long = [turn for turn in turns if turn.input_tokens >= _SHORTEST_CACHED_PROMPT]
    saved = sum(turn.cache_would_save_usd for turn in long)
    if saved > found.run.cost_usd * _NOTABLE:
        text = f"No turn read the prompt cache. It would have saved about {currency.format(saved)}."
        yield Finding("no_cache", "", text, saved)


def _slow_tools(found: Explanation, _: Currency) -> Iterator[Finding]:
    active = found.run.seconds - found.timing.seconds.get("people", 0)
    for tool in found.timing.tools:
        if not tool.bound or tool.seconds < max(_NOTABLE_SECONDS, active * _NOTABLE):
            continue
        busy = tool.cpu_seconds / tool.measured_seconds
        took = f"it took {duration(tool.seconds)}"
        if tool.bound == "cpu":
            text = f"{tool.name} is CPU-bound: {took}, {percent(busy)} of it computing."
            yield Finding("cpu_bound", tool.name, text)
        elif tool.bound == "mixed":
            text = (
                f"{tool.name} computed for {duration(tool.cpu_seconds)} of its"
                f" {duration(tool.measured_seconds)}, and waited for I/O or a busy processor."
            )
            yield Finding("slow_tool", tool.name, text)
        else:
            waiting = f"{percent(1 - busy)} of it waiting (network, disk or a lock)"
            yield Finding("waiting", tool.name, f"{tool.name} is I/O-bound: {took}, {waiting}.")


def _repeats(found: Explanation, _: Currency) -> Iterator[Finding]:
    for tool in found.timing.tools:
        if tool.repeats:
            text = (
                f"{tool.name} repeated {plural(tool.repeats, 'earlier call')} and got the same"
                f" result. If it only reads, a cache would save {duration(tool.repeat_seconds)}."
            )
            yield Finding("cacheable", tool.name, text)
