"""A run's row, built up from spans that come in any order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store.records import Span

# Writing decodes no attribute but these.
NEEDED = frozenset(
    {
        *(attr.OPERATION, attr.KIND, attr.RUN_ID, attr.RUN_NAME, attr.ROOT, attr.OUTCOME),
        *(attr.AGENT_NAME, attr.AGENT_VERSION, attr.ENVIRONMENT, attr.SESSION_ID, attr.USER_ID),
        *(attr.CONVERSATION_ID, attr.COST, attr.UNPRICED, attr.INPUT_TOKENS, attr.OUTPUT_TOKENS),
        *(attr.CACHE_READ_TOKENS, attr.LOOP_ACTION, attr.LOOP_OBSERVED, attr.ERROR_TYPE),
        *(attr.FAILURE_ERROR, attr.RUN_TOOL_CALLS),
        *(attr.RUN_OUTCOME, attr.RUN_COST, attr.RUN_COST_INCOMPLETE, attr.RUN_TURNS),
        *(attr.RUN_PAUSED_SECONDS, attr.TOOL_NAME, attr.FAILURE_ID, attr.FAILURE_TYPE),
        *(attr.FAILURE_REASON, attr.FAILURE_TOOL, attr.FAILURE_TURN, attr.FAILURE_COST),
        *(attr.FAILURE_MESSAGE, attr.FAILURE_INPUT, attr.FAILURE_CONTEXT, attr.DUPLICATE),
    }
)
_NEVER = 2**63 - 1


@dataclass(slots=True)
class Summary:
    """The columns of ``runs``, in their order."""

    key: int
    id: str
    listed: bool = False
    trace_id: str = ""
    agent: str = ""
    version: str = ""
    environment: str = ""
    session: str = ""
    user: str = ""
    service: str = ""
    start_ns: int = _NEVER
    end_ns: int = 0
    outcome: str = "running"
    cost_usd: float = 0.0
    cost_incomplete: bool = False
    turns: int = 0
    tool_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    failures: int = 0
    warnings: int = 0
    recoveries: int = 0
    looped: bool = False
    paused_seconds: float = 0.0
    spans: int = 0
    summed_cost: float = 0.0
    model_calls: int = 0
    root_end_ns: int = 0  # of the newest root span; a resumed run may have several
    named_ns: int = _NEVER  # the start of the span that gave a trace's run its name
    last_outcome: str = ""  # how the last span of a trace's run ended
    writer: str = ""
    written: int = 0

    def add(self, span: Span, kind: str, resource: Mapping[str, Any]) -> None:
        """Count a span. The caller passes each one once."""
        values = span.attributes
        declared = attr.RUN_ID in values
        if kind == "other" and not declared:
            return
        self.spans += 1
        self._label(span, resource)
        if declared:
            self.listed = True
            self.agent = self.agent or span.text(attr.RUN_NAME)
        else:
            self._infer(span, kind)
        self.start_ns = min(self.start_ns, span.start_ns)
        self.end_ns = max(self.end_ns, span.end_ns)
        if attr.LOOP_ACTION in values:
            self.looped = True
            warned = values[attr.LOOP_ACTION] == "warn" and not values.get(attr.LOOP_OBSERVED)
            self.warnings += warned and declared and kind != "agent"
        if kind == "model":
            self._add_model(span)
        elif kind == "tool":
            self.tool_calls += self._is_new_tool_call(span, declared)
        elif kind == "recovery":
            self.recoveries += 1
        elif kind == "pause" and not self.root_end_ns:
            self.paused_seconds += span.seconds
        elif values.get(attr.ROOT):
            self._add_root(span)

    def settle(self) -> None:
        """Work out what depends on all the spans so far."""
        # The root's totals cover spans that were lost; the sums cover every part of a resumed run.
        self.cost_usd = max(self.cost_usd, self.summed_cost)
        self.turns = max(self.turns, self.model_calls)
        if self.last_outcome and not self.root_end_ns:
            recovered = self.last_outcome == "completed" and self.failures
            self.outcome = "recovered" if recovered else self.last_outcome

    def _label(self, span: Span, resource: Mapping[str, Any]) -> None:
        self.trace_id = self.trace_id or span.trace_id
        self.session = self.session or span.text(attr.SESSION_ID) or span.text(attr.CONVERSATION_ID)
        self.user = self.user or span.text(attr.USER_ID)
        self.service = self.service or str(resource.get("service.name", ""))
        self.environment = (
            self.environment
            or span.text(attr.ENVIRONMENT)
            or str(resource.get(attr.ENVIRONMENT, ""))
        )

    def _infer(self, span: Span, kind: str) -> None:
        """Name and outcome for a run that is just the GenAI spans of one trace."""
        name = span.text(attr.AGENT_NAME)
        # An unnamed agent span alone, such as a tool runner's around a declared run, is no run.
        self.listed = self.listed or kind != "agent" or bool(name)
        if name and span.start_ns < self.named_ns:
            self.agent, self.named_ns = name, span.start_ns
            self.version = span.text(attr.AGENT_VERSION)
        if span.end_ns >= self.end_ns:
            outcome = span.text(attr.OUTCOME)
            if outcome not in ("cancelled", "truncated", "refused"):
                failed = span.error or outcome in ("failed", "error_result")
                outcome = "failed" if failed else "completed"
            self.last_outcome = span.text(attr.RUN_OUTCOME) or outcome

    def _add_model(self, span: Span) -> None:
        self.model_calls += 1
        self.summed_cost += span.number(attr.COST)
        self.input_tokens += span.count(attr.INPUT_TOKENS)
        self.output_tokens += span.count(attr.OUTPUT_TOKENS)
        self.cache_read_tokens += span.count(attr.CACHE_READ_TOKENS)
        self.cost_incomplete = self.cost_incomplete or span.unpriced

    def _is_new_tool_call(self, span: Span, declared: bool) -> bool:
        """Whether it was not refused, and is not in the total of a root that came before it."""
        if span.text(attr.OUTCOME) in ("skipped", "stopped"):
            return False
        is_under_root = span.trace_id == self.trace_id and 0 < span.end_ns <= self.root_end_ns
        return not (declared and is_under_root) or self.outcome == "interrupted"  # has no totals

    def _add_root(self, span: Span) -> None:
        self.cost_usd = max(self.cost_usd, span.number(attr.RUN_COST))
        if span.attributes.get(attr.RUN_COST_INCOMPLETE):
            self.cost_incomplete = True
        self.turns = max(self.turns, span.count(attr.RUN_TURNS))
        # Only the root knows of a call that the guard let through, and a person or a stop ended.
        self.tool_calls = max(self.tool_calls, span.count(attr.RUN_TOOL_CALLS))
        paused = span.number(attr.RUN_PAUSED_SECONDS)
        if self.root_end_ns:  # resumed, after a wait
            self.paused_seconds += paused + max(0, span.start_ns - self.root_end_ns) / 1e9
        elif paused:  # better than the sum of the pauses, which may overlap
            self.paused_seconds = paused
        if span.end_ns < self.root_end_ns:
            return
        self.root_end_ns = max(span.end_ns, 1)
        self.trace_id = span.trace_id
        self.agent = span.text(attr.RUN_NAME) or span.text(attr.AGENT_NAME) or self.agent
        self.version = span.text(attr.AGENT_VERSION)
        self.session = span.text(attr.SESSION_ID) or self.session
        self.outcome = span.text(attr.RUN_OUTCOME) or ("failed" if span.error else "completed")


FAILURE_COLUMNS = (
    *("id", "rank", "trace_id", "span_id", "time_ns", "type", "tool", "error_type", "reason"),
    *("turn", "cost_usd", "message", "input", "context"),
)


def failure_of(span: Span, kind: str) -> tuple[Any, ...] | None:
    """The values of FAILURE_COLUMNS, if the span has a failure."""
    values = span.attributes
    if attr.FAILURE_TYPE not in values:
        unclassified = span.error and kind in ("model", "tool") and attr.RUN_ID not in values
        if not unclassified or values.get(attr.OUTCOME) == "cancelled":
            return None
    return (
        span.text(attr.FAILURE_ID) or span.id,
        # Several spans may repeat one record. It is shown at the call that failed.
        {"agent": 0, "recovery": 1, "pause": 1}.get(kind, 2),
        span.trace_id,
        span.id,
        span.start_ns if kind in ("recovery", "pause") else span.end_ns,
        span.text(attr.FAILURE_TYPE) or "unknown",
        span.text(attr.FAILURE_TOOL) or span.text(attr.TOOL_NAME),
        span.text(attr.FAILURE_ERROR) or span.text(attr.ERROR_TYPE),
        span.text(attr.FAILURE_REASON),
        span.count(attr.FAILURE_TURN),
        span.number(attr.FAILURE_COST),
        span.text(attr.FAILURE_MESSAGE),
        span.text(attr.FAILURE_INPUT),
        span.text(attr.FAILURE_CONTEXT),
    )
