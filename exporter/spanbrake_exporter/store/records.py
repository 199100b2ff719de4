"""What the store hands back. Times are nanoseconds since the epoch; costs are US dollars."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1 import trace_pb2

from spanbrake_exporter import attributes as attr

_KINDS = {**attr.STEP_KINDS, "invoke_workflow": "agent"}
_OWN_KINDS = ("recovery", "pause", "hook", "event")
_LARGEST = 1e15  # no count or cost is this large, and sums of these still fit SQLite's integers
_LAST_NS = 2**63 - 1


@dataclass(frozen=True)
class Filters:
    """Which runs to read. A run is within a period if it started in it."""

    since_ns: int | None = None
    until_ns: int | None = None
    environment: str | None = None
    session: str | None = None
    agent: str | None = None
    version: str | None = None
    outcome: str | None = None


class Run(NamedTuple):
    """One run's totals, sub-agents included."""

    id: str
    trace_id: str
    agent: str
    version: str
    environment: str
    session: str
    user: str
    service: str
    start_ns: int
    end_ns: int
    outcome: str
    cost_usd: float
    cost_incomplete: bool
    turns: int
    tool_calls: int
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    failures: int
    warnings: int
    recoveries: int
    looped: bool
    paused_seconds: float
    spans: int

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9


class Cohort(NamedTuple):
    """Runs that have the same labels and outcome. A label that was not asked for is None."""

    agent: str | None
    version: str | None
    environment: str | None
    quarter_hour: int | None  # of their start, since the epoch; local hours begin with one
    outcome: str
    first_start_ns: int
    last_start_ns: int
    cost_incomplete: int
    input_tokens: float
    cache_read_tokens: float
    looped_runs: int
    warned_runs: int
    recovery_runs: int
    # These three have an item for each run.
    turns: list[int]
    costs: list[float]
    active_ns: list[int]  # without waits for people
    failure_types: list[str]  # an item for each failure


class Session(NamedTuple):
    id: str
    user: str
    start_ns: int
    end_ns: int
    runs: int
    turns: int
    cost_usd: float
    cost_incomplete: bool
    input_tokens: int
    output_tokens: int
    failures: int


class Failure(NamedTuple):
    """A failure record with its run. The last three fields are content, and empty unless kept."""

    id: str
    run_id: str
    trace_id: str
    span_id: str
    agent: str
    version: str
    environment: str
    session: str
    run_outcome: str
    time_ns: int
    type: str
    tool: str
    error_type: str
    reason: str
    turn: int
    cost_usd: float
    message: str
    input: str
    context: str


@dataclass(slots=True, eq=False)
class Span:
    """A stored span. Any program may have written it, so attributes are read through accessors."""

    trace_id: str
    id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int
    error: bool
    attributes: dict[str, Any]
    status_message: str = ""
    events: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def decode(cls, message: trace_pb2.Span, only: frozenset[str] | None = None) -> "Span":
        """Read an OTLP span: all of it, or just the attributes in ``only``."""
        start_ns = min(message.start_time_unix_nano, _LAST_NS)
        status = message.status
        span = cls(
            message.trace_id.hex(),
            message.span_id.hex(),
            message.parent_span_id.hex(),
            message.name,
            start_ns,
            max(start_ns, min(message.end_time_unix_nano, _LAST_NS)),
            status.code == trace_pb2.Status.STATUS_CODE_ERROR,
            decode_attributes(message.attributes, only),
        )
        if only is None:
            span.status_message = status.message
            span.events = [
                {
                    "name": event.name,
                    "time_ns": event.time_unix_nano,
                    "attributes": decode_attributes(event.attributes),
                }
                for event in message.events
            ]
        return span

    @property
    def kind(self) -> str:
        """model, tool, agent, recovery, pause, hook, event or other."""
        if self.attributes.get(attr.DUPLICATE):
            return "other"
        own = self.attributes.get(attr.KIND)
        return str(own) if own in _OWN_KINDS else _KINDS.get(self.text(attr.OPERATION), "other")

    @property
    def seconds(self) -> float:
        return (self.end_ns - self.start_ns) / 1e9

    @property
    def unpriced(self) -> bool:
        """Whether a model call used tokens whose price is not known."""
        values = self.attributes
        used = values.get(attr.INPUT_TOKENS) or values.get(attr.OUTPUT_TOKENS)
        return bool(values.get(attr.UNPRICED) or (used and attr.COST not in values))

    def text(self, key: str) -> str:
        return str(self.attributes.get(key, ""))

    def number(self, key: str) -> float:
        """The attribute as an amount; zero if it is absent or no sensible amount."""
        return amount(self.attributes.get(key))

    def count(self, key: str) -> int:
        return int(amount(self.attributes.get(key)))

    def items(self, key: str) -> list[Any]:
        value = self.attributes.get(key)
        return value if isinstance(value, list) else [] if value is None else [value]


def amount(value: object) -> float:
    return value if isinstance(value, (int, float)) and 0 <= value < _LARGEST else 0


def decode_attributes(
    pairs: Iterable[KeyValue], only: frozenset[str] | None = None
) -> dict[str, Any]:
    if only is None:
        return {pair.key: _decode(pair.value) for pair in pairs}
    return {key: _decode(pair.value) for pair in pairs if (key := pair.key) in only}


def _decode(value: AnyValue) -> Any:
    if found := value.string_value or value.int_value:
        return found
    match value.WhichOneof("value"):
        case None:
            return None
        case "double_value":
            number = value.double_value
            return number if math.isfinite(number) else str(number)  # JSON has no NaN
        case "array_value":
            return [_decode(item) for item in value.array_value.values]
        case "kvlist_value":
            return decode_attributes(value.kvlist_value.values)
        case "bytes_value":
            return f"<{len(value.bytes_value)} bytes>"
        case name:
            return getattr(value, name)
