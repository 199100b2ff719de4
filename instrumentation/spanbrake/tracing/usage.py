"""What one model call used and cost, and the span attributes that say so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from spanbrake_exporter import attributes

# A refusal in one of these categories, before any output, reports its tokens but is not billed.
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
_COUNTS = ("input", "output", "cache_read", "cache_write", "cache_write_1h", "reasoning")
_read_counts = attrgetter(*_COUNTS)
_NOTHING: Mapping[str, Any] = {}


@dataclass(slots=True)
class Usage:
    """Token counts as the GenAI conventions have them: each detail is a part of its total."""

    input: int = 0  # includes cache reads and writes
    output: int = 0  # includes reasoning
    cache_read: int = 0
    cache_write: int = 0  # includes one-hour writes
    cache_write_1h: int = 0
    reasoning: int = 0
    web_searches: int = 0
    speed: str | None = None
    batch: bool = False
    region: str | None = None  # the API's inference_geo, or the region of a Vertex endpoint
    billed: bool = True
    # A call may run a model several times. The counts above are then the sums of these passes,
    # each of which is priced by itself, and `context` is the size of the last prompt.
    passes: Sequence["Usage"] = ()
    context: int = 0
    model: str | None = None  # of a pass, where it may differ from the call's

    def __post_init__(self) -> None:
        # A proxy may say -1 for "unknown", and a negative cost would add to the budget.
        counts = _read_counts(self)
        if min(counts) < 0 or not sum(counts) < 2**53:  # NaN is below nothing
            for name, count in zip(_COUNTS, counts, strict=True):
                setattr(self, name, count if 0 <= count < 2**53 else 0)


@dataclass(slots=True)
class Cost:
    """The cost of one call in USD."""

    total: float = 0.0
    input: float = 0.0  # fresh input alone
    cache_read: float = 0.0
    cache_write: float = 0.0
    output: float = 0.0
    fees: float = 0.0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.total + other.total,
            self.input + other.input,
            self.cache_read + other.cache_read,
            self.cache_write + other.cache_write,
            self.output + other.output,
            self.fees + other.fees,
        )


def usage_from_anthropic(raw: Mapping[str, Any], message: Mapping[str, Any] = _NOTHING) -> Usage:
    """Read the ``usage`` of a Messages API reply.

    The ``message`` that it came in tells which refusals were free. Without it, all are billed.
    """
    usage = _tokens(raw)
    if details := raw.get("output_tokens_details"):
        usage.reasoning = max(details.get("thinking_tokens") or 0, 0)
    if server_tools := raw.get("server_tool_use"):
        usage.web_searches = max(server_tools.get("web_search_requests") or 0, 0)
    usage.speed = raw.get("speed")
    usage.batch = raw.get("service_tier") == "batch"
    if (region := raw.get("inference_geo")) != "not_available":
        usage.region = region
    if not usage.output and message.get("stop_reason") == "refusal":
        category = (message.get("stop_details") or _NOTHING).get("category")
        usage.billed = category not in _FREE_REFUSALS
    if raw.get("iterations"):
        _add_passes(usage, raw, message)
    return usage


def _tokens(raw: Mapping[str, Any]) -> Usage:
    read = raw.get("cache_read_input_tokens") or 0
    written = raw.get("cache_creation_input_tokens") or 0
    for_an_hour = 0
    if by_lifetime := raw.get("cache_creation"):
        for_an_hour = by_lifetime.get("ephemeral_1h_input_tokens") or 0
        written = max(written, for_an_hour + (by_lifetime.get("ephemeral_5m_input_tokens") or 0))
    total = (raw.get("input_tokens") or 0) + read + written
    return Usage(total, raw.get("output_tokens") or 0, read, written, for_an_hour)


def _add_passes(usage: Usage, raw: Mapping[str, Any], message: Mapping[str, Any]) -> None:
    """Count every iteration. The top level leaves out compaction, advisors and declined tries."""
    entries = list(raw["iterations"])
    kinds = {entry.get("type") for entry in entries}
    if kinds.isdisjoint(("message", "fallback_message")):
        entries.append({**raw, "type": "message"})
    declined_free = _declined_for_free(message)
    hour_writes_left = usage.cache_write_1h
    passes = []
    last = usage
    for entry in entries:
        part = _tokens(entry)
        kind = entry.get("type")
        part.speed = None if kind == "advisor_message" else usage.speed
        if kind != "message" or "fallback_message" in kinds:
            part.model = entry.get("model")
        if kind in ("message", "fallback_message"):
            if not entry.get("cache_creation"):  # then only the top level has the lifetimes
                part.cache_write_1h = min(part.cache_write, max(hour_writes_left, 0))
            hour_writes_left -= part.cache_write_1h
            part.billed = bool(part.output) or part.model not in declined_free
            last = part
        passes.append(part)
    last.billed = last.billed and usage.billed
    usage.passes, usage.context = passes, last.input
    for name in ("input", "output", "cache_read", "cache_write", "cache_write_1h"):
        setattr(usage, name, sum(getattr(part, name) for part in passes))


def _declined_for_free(message: Mapping[str, Any]) -> list[str]:
    """The models that handed this request to a fallback, for a reason that is not billed."""
    return [
        block["from"]["model"]
        for block in message.get("content") or ()
        if block.get("type") == "fallback"
        and block.get("from")
        and block.get("trigger")
        and block["trigger"].get("category") in _FREE_REFUSALS
    ]


def usage_attributes(usage: Usage, cost: Cost | None) -> dict[str, int | float | bool]:
    """The usage and cost attributes of a model span. No ``cost`` means that it is unpriced."""
    found: dict[str, int | float | bool] = {
        attributes.INPUT_TOKENS: usage.input,
        attributes.OUTPUT_TOKENS: usage.output,
    }
    if usage.cache_read:
        found[attributes.CACHE_READ_TOKENS] = usage.cache_read
        found[attributes.CACHE_HIT_RATIO] = usage.cache_read / max(usage.input, usage.cache_read)
    if usage.cache_write:
        found[attributes.CACHE_WRITE_TOKENS] = usage.cache_write
    if usage.cache_write_1h:
        found[attributes.CACHE_WRITE_1H_TOKENS] = usage.cache_write_1h
    if usage.reasoning:
        found[attributes.REASONING_TOKENS] = usage.reasoning
    if usage.web_searches:
        found[attributes.WEB_SEARCHES] = usage.web_searches
    if usage.context and usage.context != usage.input:
        found[attributes.CONTEXT_TOKENS] = usage.context
    if cost is None:
        found[attributes.UNPRICED] = True
    else:
        _add_cost(found, cost)
    return found


def _add_cost(found: dict[str, int | float | bool], cost: Cost) -> None:
    found[attributes.COST] = cost.total
    if cost.input:
        found[attributes.COST_INPUT] = cost.input
    if cost.cache_read:
        found[attributes.COST_CACHE_READ] = cost.cache_read
    if cost.cache_write:
        found[attributes.COST_CACHE_WRITE] = cost.cache_write
    if cost.output:
        found[attributes.COST_OUTPUT] = cost.output
    if cost.fees:
        found[attributes.COST_FEES] = cost.fees
