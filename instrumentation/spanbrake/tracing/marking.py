"""Cost, loop marks, failure records and totals for finished spans, with no need of an SDK.

The span processor feeds this in process, and ``spanbrake serve`` feeds it from the wire.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from spanbrake.guard.budget import Ledger
from spanbrake.guard.classify import classify_code
from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector, Verdict, identify
from spanbrake.tracing import marks as mark
from spanbrake.tracing.dialects import OPERATIONS, Attributes, Step, read_step
from spanbrake.tracing.marks import Marks
from spanbrake.tracing.prices import Cost, Prices
from spanbrake.tracing.usage import usage_attributes
from spanbrake_exporter import attributes as attr

FINAL_ANSWERS = frozenset({"end_turn", "stop", "stop_sequence"})
_unseen = itertools.count()
_MOST_PER_TRACE = 1000  # agents, and spans whose children have ended before them


class EndedSpan(NamedTuple):
    trace_id: int
    span_id: int
    parent_id: int | None
    attributes: Attributes
    end_time: int
    """Nanoseconds since the epoch."""
    error: str | None = None
    """The status message if the status is an error, else None."""
    agent_id: int | None = None
    """The span id of the nearest agent above this span, where that is known."""
    is_outermost: bool | None = None
    """Whether no agent is above this span. If not given: whether it has no parent."""


@dataclass(slots=True)
class _Totals:
    ledger: Ledger = field(default_factory=lambda: Ledger("", None))
    worst: Verdict | None = None
    failures: int = 0

    def merge(self, other: _Totals) -> None:
        mine, theirs = self.ledger, other.ledger
        mine.add("", theirs.cost_usd, theirs.input_tokens, theirs.output_tokens, 0)
        mine.cache_read_tokens += theirs.cache_read_tokens
        mine.turns += theirs.turns
        mine.tool_calls += theirs.tool_calls
        mine.unpriced_model = mine.unpriced_model or theirs.unpriced_model
        self.worst = mark.worse(self.worst, other.worst)
        self.failures += other.failures


@dataclass(slots=True)
class _Agent:
    detector: LoopDetector
    turn: int = 0
    turn_cost: float = 0.0
    looped: bool = False


@dataclass(slots=True)
class _Trace:
    cost_usd: float = 0.0
    agents: dict[object, _Agent] = field(default_factory=dict)
    # Totals climb the tree as spans end: each waits here under its parent's id.
    below: dict[int, _Totals] = field(default_factory=dict)


class Marker:
    """Give it each trace's spans in the order in which they ended. The caller locks.

    ``on_step`` hears of every step that was not marked before, with its marks and any failure.
    """

    def __init__(
        self,
        *,
        prices: Prices | None = None,
        loops: LoopDetector | None = None,
        most_traces: int = 10_000,
        on_step: Callable[[EndedSpan, Step, Marks, FailureRecord | None], None] | None = None,
    ) -> None:
        self._prices = prices or Prices(None)
        self._loops = loops or LoopDetector()
        self._most_traces = most_traces
        self._on_step = on_step
        self._traces: OrderedDict[int, _Trace] = OrderedDict()

    def follows(self, trace_id: int) -> bool:
        """Whether spans of this trace that are no steps are of use, to carry totals upwards."""
        return trace_id in self._traces

    def forget(self, trace_id: int) -> None:
        self._traces.pop(trace_id, None)

    def mark(self, span: EndedSpan) -> Marks:
        """The attributes to add to a span: none if it is no step, or was marked before."""
        step = read_step(span.attributes, error=span.error)
        if step is None and span.trace_id not in self._traces:
            return {}
        trace = self._trace(span.trace_id)
        totals = trace.below.pop(span.span_id, None)
        marks: Marks = {}
        if step is not None:
            marks = self._mark_step(span, step, trace, totals := totals or _Totals())
        if span.parent_id is None:
            self.forget(span.trace_id)
        elif totals is not None:
            if span.parent_id in trace.below:
                trace.below[span.parent_id].merge(totals)
            elif len(trace.below) < _MOST_PER_TRACE:
                trace.below[span.parent_id] = totals
        return marks

    def describe(self, step: Step, attributes: Attributes) -> tuple[Marks, Cost | None]:
        """What a step says by itself: the standard names that it lacks, and its cost."""
        marks: Marks = {attr.OPERATION: OPERATIONS[step.kind]}
        cost = None
        if step.name is not None:
            names = {"model": attr.REQUEST_MODEL, "tool": attr.TOOL_NAME, "agent": attr.AGENT_NAME}
            marks[names[step.kind]] = step.name
        if step.usage is not None:
            cost = self._prices.cost(step.provider, step.name or "", step.usage)
            priced = usage_attributes(step.usage, cost)
            if attr.COST in attributes:
                priced = {key: value for key, value in priced.items() if ".cost" not in key}
            marks.update(priced)
        return {key: value for key, value in marks.items() if key not in attributes}, cost

    def _trace(self, trace_id: int) -> _Trace:
        trace = self._traces.get(trace_id)
        if trace is not None:
            self._traces.move_to_end(trace_id)
            return trace
        if len(self._traces) >= self._most_traces:
            self._traces.popitem(last=False)
        trace = self._traces[trace_id] = _Trace()
        return trace

    def _agent(self, span: EndedSpan, trace: _Trace) -> _Agent:
        key = span.agent_id or str(span.attributes.get(attr.AGENT_NAME))
        if key not in trace.agents:
            if len(trace.agents) >= _MOST_PER_TRACE:
                del trace.agents[next(iter(trace.agents))]
            trace.agents[key] = _Agent(self._loops.fresh())
        return trace.agents[key]

    def _mark_step(self, span: EndedSpan, step: Step, trace: _Trace, totals: _Totals) -> Marks:
        if is_marked(span.attributes):
            self._count(span, step, trace, totals, span.attributes)
            totals.failures += attr.FAILURE_ID in span.attributes and step.kind != "agent"
            return {}
        if step.kind == "model" and totals.ledger.turns:
            # Two libraries traced one request. The inner span has the price.
            return {attr.DUPLICATE: True}
        marks, _ = self.describe(step, span.attributes)
        self._count(span, step, trace, totals, marks if attr.COST in marks else span.attributes)
        record = None
        if step.kind == "agent":
            trace.agents.pop(span.span_id, None)
            marks.update(_agent_marks(span, step, totals))
            turn = totals.ledger.turns
        else:
            agent = self._agent(span, trace)
            if step.kind == "model":
                _start_turn(agent, step, marks.get(attr.COST, 0.0))
            elif (verdict := _judge(agent, step)) is not None:
                marks.update(mark.loop_marks(verdict, observed=True))
                totals.worst = mark.worse(totals.worst, verdict)
                record = _loop_record(span, step, trace, agent, verdict)
            turn = marks[attr.TURN] = max(agent.turn, 1)
        record = record or _failure_record(span, step, trace, turn)
        if record is not None:
            marks.update(mark.failure_marks(record))
            totals.failures += 1
        if self._on_step is not None:
            self._on_step(span, step, marks, record)
        return marks

    @staticmethod
    def _count(
        span: EndedSpan, step: Step, trace: _Trace, totals: _Totals, priced: Attributes
    ) -> None:
        ledger = totals.ledger
        if step.kind == "tool":
            ledger.tool_calls += 1
        elif step.kind == "model" and attr.DUPLICATE not in span.attributes:
            ledger.turns += 1
            if (usage := step.usage) is not None:
                given = priced.get(attr.COST)
                cost = float(given) if isinstance(given, int | float) else None
                ledger.add(step.name or "?", cost, usage.input, usage.output, usage.cache_read)
                trace.cost_usd += cost or 0.0


def is_marked(attributes: Attributes) -> bool:
    """Whether the guard, or a processor before this one, has dealt with a span."""
    return attr.TURN in attributes or attr.RUN_OUTCOME in attributes or attr.DUPLICATE in attributes


def describe_failure(step: Step) -> tuple[str, str, str] | None:
    """The type, reason and error type of a step that failed."""
    subject = f"The {step.kind} {step.name}" if step.name else f"The {step.kind}"
    if step.error_type is not None:
        return (
            classify_code(step.error_type),
            f"{subject} failed: {step.error_type}.",
            step.error_type,
        )
    if step.finish_reason in mark.BAD_ENDINGS:
        reason = f"{subject} ended its reply with {step.finish_reason}."
        return mark.ending_failure_type(step.finish_reason), reason, step.finish_reason
    return None


def is_comparable(step: Step) -> bool:
    """Without both its arguments and its answer, a call cannot be called a repeat."""
    return step.arguments is not None and (step.result is not None or step.error_type is not None)


def record_unseen(detector: LoopDetector, tool: str) -> None:
    """Nobody can tell what such a call did, so it counts as progress."""
    number = next(_unseen)
    detector.record(tool, number, f"done {number}")


def answer_of(step: Step) -> object:
    return step.result if step.result is not None else f"{step.error_type}: {step.error_message}"


def _start_turn(agent: _Agent, step: Step, cost: float) -> None:
    agent.turn += 1
    agent.detector.new_turn()
    agent.turn_cost = cost
    if step.finish_reason in FINAL_ANSWERS:
        # Whatever follows a final answer follows a new message.
        agent.detector.reset()
        agent.looped = False


def _judge(agent: _Agent, step: Step) -> Verdict | None:
    if step.name is None or not is_comparable(step):
        record_unseen(agent.detector, step.name or "")
        return None
    call = identify(step.name, step.arguments)
    verdict = agent.detector.check_call(call)
    agent.detector.record_call(
        call, answer_of(step), step.error_type is not None, cost_usd=agent.turn_cost
    )
    agent.turn_cost = 0.0
    return verdict


def _loop_record(
    span: EndedSpan, step: Step, trace: _Trace, agent: _Agent, verdict: Verdict
) -> FailureRecord | None:
    """Nothing stops the agent here, so one record stands for the whole loop."""
    if verdict.action != "stop" or agent.looped:
        return None
    agent.looped = True
    failure = ("loop", verdict.reason, "LoopDetected")
    return _record(span, step, trace, max(agent.turn, 1), failure, verdict)


def _failure_record(span: EndedSpan, step: Step, trace: _Trace, turn: int) -> FailureRecord | None:
    failure = describe_failure(step)
    return None if failure is None else _record(span, step, trace, turn, failure, None)


def _record(
    span: EndedSpan,
    step: Step,
    trace: _Trace,
    turn: int,
    failure: tuple[str, str, str],
    verdict: Verdict | None,
) -> FailureRecord:
    session = span.attributes.get(attr.SESSION_ID) or span.attributes.get(attr.CONVERSATION_ID)
    return FailureRecord(
        # From the span, so that a span that is delivered twice is still one failure.
        id=f"{span.span_id:016x}",
        type=failure[0],
        reason=failure[1],
        error_type=failure[2],
        tool=step.name if step.kind == "tool" else None,
        message=step.error_message,
        input=step.arguments,
        turn=turn,
        cost_usd=trace.cost_usd,
        session_id=None if session is None else str(session),
        trace_id=f"{span.trace_id:032x}",
        verdict=verdict,
        time=datetime.fromtimestamp(span.end_time / 1e9, UTC),
    )


def _agent_marks(span: EndedSpan, step: Step, totals: _Totals) -> Marks:
    marks = mark.total_marks(totals.ledger)
    finished = "recovered" if totals.failures else "completed"
    marks[attr.RUN_OUTCOME] = finished if step.error_type is None else "failed"
    if totals.failures:
        marks[attr.RUN_FAILURES] = totals.failures
    if totals.worst is not None:
        marks.update(mark.loop_marks(totals.worst, observed=True))
    if span.parent_id is None if span.is_outermost is None else span.is_outermost:
        marks[attr.ROOT] = True
    return marks
