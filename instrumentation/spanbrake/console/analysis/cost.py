"""Each model call's cost by cause, and the places where the cached prefix broke."""

from collections import defaultdict
from dataclasses import dataclass, field

from spanbrake.console.analysis.context import (
    OUTPUT,
    SERVER_TOOLS,
    UNKNOWN,
    Added,
    Cause,
    Conversation,
    Shares,
    scaled,
)
from spanbrake.console.analysis.tree import Node
from spanbrake.console.text import plural
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Span
from spanbrake_exporter.store.records import amount

# Anthropic's usual prices as multiples of fresh input. They split a cost that came without its
# parts, and stand in for a rate that no call of the run paid.
_READ_FACTOR, _WRITE_FACTOR, _OUTPUT_FACTOR = 0.1, 1.25, 5.0
_MOST_PARTS = 8
_CAUSE_LABELS = {
    "prompt": "instructions and user messages",
    "replies": "earlier replies, read again",
    "earlier": "the conversation before this run",
    "compacted": "compacted history",
    "server_tools": "server tools",
    "output": "model output",
    "unknown": "calls with no stored usage",
}


@dataclass(slots=True)
class Part:
    """A share of a cost. ``kind`` is tool, model or agent with a ``name``, or one of the causes
    prompt, replies, earlier, compacted, server_tools, output and unknown."""

    kind: str
    name: str
    cost_usd: float

    @property
    def label(self) -> str:
        if self.kind == "tool":
            return f"results of {self.name}"
        return _CAUSE_LABELS.get(self.kind, self.name)


@dataclass(slots=True)
class CacheBreak:
    """``cause`` is system, tools, history or model (joined by +), expired or unknown."""

    cause: str
    lost_tokens: int
    cost_usd: float  # over what reading those tokens from the cache would have cost

    @property
    def mark(self) -> str:
        return f"cache broke ({self.cause})"


@dataclass(slots=True)
class Turn:
    """One model call."""

    span_id: str
    agent: str
    number: int
    model: str
    cost_usd: float
    unpriced: bool
    input_tokens: int
    output_tokens: int
    cache_hit_ratio: float | None
    causes: list[Part]
    results: dict[str, int]  # bytes that each tool's results added with this request
    cache_break: CacheBreak | None = None
    # What caching the part that repeats the last prompt would have saved, if no cache was used.
    cache_would_save_usd: float = 0.0


@dataclass
class _Thread:
    conversation: Conversation = field(default_factory=Conversation)
    last: Span | None = None  # the last call with usage
    unbilled: dict[int, Added] = field(default_factory=dict)  # by calls that failed, by offset
    cache_seconds: int = 300


def turns_of(nodes: list[Node]) -> list[Turn]:
    """Every model call, in order of start."""
    threads: defaultdict[tuple[object, str], _Thread] = defaultdict(_Thread)
    tools_since: defaultdict[object, list[Span]] = defaultdict(list)
    counts: defaultdict[object, int] = defaultdict(int)
    read_rates = _read_rates(nodes)
    turns = []
    for node in sorted(nodes, key=lambda node: node.span.start_ns):
        span = node.span
        owner = node.agent or span.text(attr.AGENT_NAME)
        if node.kind == "tool":
            tools_since[owner].append(span)
        elif node.kind == "model":
            counts[owner] += 1
            thread = threads[owner, span.text(attr.CONVERSATION)]
            added = _added(span, tools_since.pop(owner, []), thread)
            turn = _turn(node, span.count(attr.TURN) or counts[owner], added)
            if turn.input_tokens:
                _follow(thread, span, added, turn, read_rates.get(turn.model))
            elif turn.cost_usd:
                cause = OUTPUT if turn.output_tokens else UNKNOWN
                turn.causes = [Part(*cause, turn.cost_usd)]
            turns.append(turn)
    return turns


def ranked(costs: Shares) -> list[Part]:
    parts = [Part(*cause, cost) for cause, cost in costs.items() if cost > 1e-12]
    return sorted(parts, key=lambda part: -part.cost_usd)


def largest(parts: list[Part]) -> list[tuple[str, float]]:
    """The label and cost of the first few of ranked parts, and of the rest together."""
    costs = [(part.label, part.cost_usd) for part in parts[:_MOST_PARTS]]
    if rest := parts[_MOST_PARTS:]:
        costs.append((plural(len(rest), "other"), sum(part.cost_usd for part in rest)))
    return costs


def _added(span: Span, tools_since: list[Span], thread: _Thread) -> Added:
    values = span.attributes
    if values.keys() & {attr.INPUT_OFFSET, attr.INPUT_TOOLS, attr.INPUT_OTHER_BYTES}:
        sizes = map(amount, span.items(attr.INPUT_TOOL_BYTES))
        results = list(zip(map(str, span.items(attr.INPUT_TOOLS)), sizes, strict=False))
        changed = [str(part) for part in span.items(attr.INPUT_CHANGED)]
        added = Added(results, span.number(attr.INPUT_OTHER_BYTES), changed)
    else:
        # Another library's span. Tools that ran since the last call are what it adds; with none,
        # nothing says that it continues that call.
        results = [(t.text(attr.TOOL_NAME), t.number(attr.TOOL_RESULT_BYTES)) for t in tools_since]
        added = Added(results)
        if not results and not thread.unbilled:
            thread.conversation, thread.last = Conversation(), None
    offset = span.count(attr.INPUT_OFFSET) if attr.INPUT_OFFSET in values else -len(thread.unbilled)
    if added.results or added.other_bytes or added.changed:
        if "history" in added.changed:
            thread.unbilled.clear()
        thread.unbilled[offset] = added
    if not span.count(attr.INPUT_TOKENS):
        return Added()
    # A call that failed unbilled leaves its new messages to the one that follows.
    first = max(0, min(thread.unbilled, default=offset))
    waiting, thread.unbilled = thread.unbilled.values(), {}
    return Added(
        [result for one in waiting for result in one.results],
        sum(one.other_bytes for one in waiting),
        list(dict.fromkeys(part for one in waiting for part in one.changed)),
        first,
    )


def _turn(node: Node, number: int, added: Added) -> Turn:
    span = node.span
    tokens = span.count(attr.INPUT_TOKENS)
    results: defaultdict[str, int] = defaultdict(int)
    for tool, size in added.results:
        results[tool] += int(size)
    return Turn(
        span_id=span.id,
        agent=span.text(attr.AGENT_NAME),
        number=number,
        model=node.label,
        cost_usd=span.number(attr.COST),
        unpriced=span.unpriced,
        input_tokens=tokens,
        output_tokens=span.count(attr.OUTPUT_TOKENS),
        cache_hit_ratio=min(1, span.count(attr.CACHE_READ_TOKENS) / tokens) if tokens else None,
        causes=[],
        results=dict(results),
    )


class _Bill:
    """A call's input in the order in which it is billed: cache reads, cache writes, the rest."""

    def __init__(self, span: Span) -> None:
        self.tokens = span.number(attr.INPUT_TOKENS)
        self.read = min(span.number(attr.CACHE_READ_TOKENS), self.tokens)
        self.written = min(span.number(attr.CACHE_WRITE_TOKENS), self.tokens - self.read)
        self.fresh = self.tokens - self.read - self.written
        names = attr.COST_CACHE_READ, attr.COST_CACHE_WRITE, attr.COST_INPUT, attr.COST_OUTPUT
        costs = [span.number(name) for name in (*names, attr.COST_FEES)]
        if not any(costs):
            output = span.number(attr.OUTPUT_TOKENS) * _OUTPUT_FACTOR
            costs = [self.read * _READ_FACTOR, self.written * _WRITE_FACTOR, self.fresh, output, 0]
        scale = span.number(attr.COST) / sum(costs)
        *self.input_costs, self.output_cost, self.fees = (cost * scale for cost in costs)

    def rate(self, band: int) -> float:
        tokens = (self.read, self.written, self.fresh)[band]
        return self.input_costs[band] / tokens if tokens else 0.0

    def by_cause(self, conversation: Conversation) -> Shares:
        costs: Shares = defaultdict(float, {OUTPUT: self.output_cost, SERVER_TOOLS: self.fees})
        prompt, paid = conversation.prompt, sum(self.input_costs)
        if conversation.earlier_passes:
            # Usage does not say which pass met the cache, so all pay the call's mean rate.
            for shares in (conversation.earlier_passes, prompt.whole()):
                for cause, tokens in shares.items():
                    costs[cause] += paid * tokens / self.tokens
            return costs
        before: Shares = {}
        ends = self.read, self.read + self.written, self.tokens
        for end, cost in zip(ends, self.input_costs, strict=True):
            if cost:
                upto = prompt.first(end)
                band = {cause: tokens - before.get(cause, 0) for cause, tokens in upto.items()}
                for cause, share in (scaled(band, cost) or {UNKNOWN: cost}).items():
                    costs[cause] += share
                before = upto
        return costs


def _read_rates(nodes: list[Node]) -> dict[str, float]:
    return {
        node.label: node.span.number(attr.COST_CACHE_READ) / tokens
        for node in nodes
        if node.kind == "model" and (tokens := node.span.number(attr.CACHE_READ_TOKENS))
    }


def _follow(thread: _Thread, span: Span, added: Added, turn: Turn, read_rate: float | None) -> None:
    conversation, last = thread.conversation, thread.last
    repeated = conversation.prompt.tokens
    conversation.advance(span, added)
    bill = _Bill(span)
    turn.causes = ranked(bill.by_cause(conversation))
    if last and not conversation.compacted:
        cached = last.number(attr.CACHE_READ_TOKENS) + last.number(attr.CACHE_WRITE_TOKENS)
        expected = min(cached, repeated, conversation.prompt.tokens)
        lost = expected - bill.read
        if lost > max(256, 0.05 * expected):
            idle = (span.start_ns - last.start_ns) / 1e9 > thread.cache_seconds
            cause = "+".join(added.changed) or ("expired" if idle else "unknown")
            turn.cache_break = CacheBreak(cause, int(lost), _excess(bill, lost, read_rate))
    if bill.fresh == bill.tokens and not turn.cache_break:
        reusable = 0 if added.changed or conversation.compacted else min(repeated, bill.tokens)
        saved = reusable * (1 - _READ_FACTOR) - (bill.tokens - reusable) * (_WRITE_FACTOR - 1)
        turn.cache_would_save_usd = saved * bill.rate(2)
    if bill.written:
        thread.cache_seconds = 3600 if span.count(attr.CACHE_WRITE_1H_TOKENS) else 300
    thread.last = span


def _excess(bill: _Bill, lost: float, read_rate: float | None) -> float:
    rewritten = min(lost, bill.written)
    paid = rewritten * bill.rate(1) + (lost - rewritten) * bill.rate(2)
    read_rate = read_rate or _READ_FACTOR * (bill.rate(2) or bill.rate(1) / _WRITE_FACTOR)
    return max(0.0, paid - lost * read_rate)


def totals(turns: list[Turn], run_cost: float) -> tuple[list[Part], list[Part], list[Part]]:
    """The run's cost by cause, by model and by agent. Each list sums to ``run_cost``."""
    causes, models, agents = tables = [defaultdict[Cause, float](float) for _ in range(3)]
    for turn in turns:
        models[Cause("model", turn.model)] += turn.cost_usd
        agents[Cause("agent", turn.agent)] += turn.cost_usd
        for part in turn.causes:
            causes[Cause(part.kind, part.name)] += part.cost_usd
    missing = run_cost - sum(models.values())
    if missing > 1e-6:  # the run's own total counts a call whose span was lost
        for table in tables:
            table[UNKNOWN] += missing
    return ranked(causes), ranked(models), ranked(agents)
