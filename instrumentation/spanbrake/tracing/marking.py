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

from spanbrake.guard.classify import classify_code
from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector, Verdict, identify
from spanbrake.tracing import marks as mark
from spanbrake.tracing.dialects import (
    OPERATIONS,
    VERCEL_OPERATION,
    Attributes,
    Step,
    read_inner_failure,
    read_step,
)
from spanbrake.tracing.marks import FINAL_ANSWERS, Marks
from spanbrake.tracing.prices import Cost, Prices
from spanbrake.tracing.sightings import Sighting, Sightings
from spanbrake.tracing.totals import Totals
from spanbrake.tracing.usage import usage_attributes
from spanbrake_exporter import attributes as attr

_NAMES = {"model": attr.REQUEST_MODEL, "tool": attr.TOOL_NAME, "agent": attr.AGENT_NAME}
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
    start_time: int = 0
    library: str | None = None
    """The instrumentation scope. With ``start_time``, it lets a second library's span for a call
    be known also where it is not the parent of the first."""


@dataclass(slots=True)
class _Agent:
    detector: LoopDetector | None = None  # made for the first tool call
    turn: int = 0
    turn_cost: float = 0.0
    looped: bool = False
    has_answered: bool = False
    tools_come_first: bool = False

    def start_turn(self, step: Step, cost: float | None) -> None:
        self.move_on()
        self.turn += 1
        self.turn_cost = cost or 0.0
        self.has_answered = step.finish_reason in FINAL_ANSWERS
        if self.detector is not None:
            self.detector.new_turn()

    def move_on(self) -> None:
        """Whatever follows a final answer follows a new message."""
        if self.has_answered:
            self.detector, self.looped, self.has_answered = None, False, False


@dataclass(slots=True)
class _Trace:
    cost_usd: float = 0.0
    agents: dict[object, _Agent] = field(default_factory=dict)
    # Totals climb the tree as spans end: each waits here under its parent's id.
    below: dict[int, Totals] = field(default_factory=dict)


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
        self._sightings = Sightings()

    def follows(self, trace_id: int) -> bool:
        """Whether spans of this trace that are no steps are of use, to carry totals upwards."""
        return trace_id in self._traces

    def forget(self, trace_id: int) -> None:
        self._traces.pop(trace_id, None)

    def mark(self, span: EndedSpan) -> Marks:
        """The attributes to add to a span: none if it is no step, or was marked before."""
        step = read_step(span.attributes, error=span.error)
        inner_failure = None if step else read_inner_failure(span.attributes, span.error)
        if step is None and inner_failure is None and span.trace_id not in self._traces:
            return {}
        trace = self._trace(span.trace_id)
        totals = trace.below.pop(span.span_id, None)
        marks: Marks = {}
        if step is not None:
            marks = self._mark_step(span, step, trace, totals := totals or Totals())
            totals.pass_through(step)
        elif inner_failure is not None:
            totals = totals or Totals()
            totals.inner_failure = inner_failure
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
        if step.name is not None:
            marks[_NAMES[step.kind]] = step.request_model or step.name
        if step.id is not None:
            marks[attr.TOOL_CALL_ID if step.kind == "tool" else attr.RESPONSE_ID] = step.id
        if step.provider is not None:
            marks[attr.PROVIDER] = step.provider
        if step.is_cancelled:
            marks[attr.OUTCOME] = "cancelled"
        cost = self._price(step, attributes)
        if step.usage is not None:
            marks.update(usage_attributes(step.usage, cost))
        return {key: value for key, value in marks.items() if key not in attributes}, cost

    def complete(self, span: EndedSpan, step: Step) -> None:
        """For a step that is counted elsewhere: add what the spans beneath it told."""
        trace = self._traces.get(span.trace_id)
        if trace is not None and (totals := trace.below.pop(span.span_id, None)) is not None:
            totals.complete(step)

    def note(self, span: EndedSpan, step: Step, cost_usd: float | None = None) -> None:
        """Remember a call that has been counted, in case another library's span for it comes."""
        if span.library is not None:
            self._sightings.add(step, _sighting(span, step, cost_usd))

    def claim(self, span: EndedSpan, step: Step) -> Sighting | None:
        """Another library's span for the same call, if one was counted."""
        if span.library is None or not self._sightings.has_others_than(span.library):
            return None
        return self._sightings.claim(step, _sighting(span, step))

    def _price(self, step: Step, attributes: Attributes) -> Cost | None:
        """A cost that is on the span stands. One under a library's own name is the last resort."""
        stated = None if step.stated_cost is None else Cost(step.stated_cost)
        if step.usage is None or (stated is not None and attr.COST in attributes):
            return stated if step.usage else None
        names = [step.name, step.request_model]
        if step.provider == "aws.bedrock":  # only the request says which region's price applies
            names.reverse()
        for name in filter(None, names):
            if (cost := self._prices.cost(step.provider, name, step.usage)) is not None:
                return cost
        return stated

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
            trace.agents[key] = _Agent()
        return trace.agents[key]

    def _mark_step(self, span: EndedSpan, step: Step, trace: _Trace, totals: Totals) -> Marks:
        if is_marked(span.attributes):
            if step.kind != "agent" and attr.DUPLICATE not in span.attributes:
                cost_usd = step.stated_cost if attr.COST in span.attributes else None
                self._count(span, step, trace, totals, cost_usd)
                totals.failures += attr.FAILURE_ID in span.attributes
            return {}
        if step.kind != "agent" and self._is_duplicate(span, step, trace, totals):
            return {attr.DUPLICATE: True}
        totals.complete(step)
        marks, cost = self.describe(step, span.attributes)
        if step.kind == "agent":
            trace.agents.pop(span.span_id, None)
            record = _mark_agent(span, step, trace, totals, marks)
        else:
            record = self._mark_call(span, step, trace, totals, marks, cost)
        if record is not None:
            marks.update(mark.failure_marks(record))
            totals.failures, totals.last_failure = totals.failures + 1, record
        if step.error_type is not None and attr.ERROR_TYPE not in span.attributes:
            marks[attr.ERROR_TYPE] = step.error_type
        if self._on_step is not None:
            self._on_step(span, step, marks, record)
        return marks

    def _mark_call(
        self,
        span: EndedSpan,
        step: Step,
        trace: _Trace,
        totals: Totals,
        marks: Marks,
        cost: Cost | None,
    ) -> FailureRecord | None:
        agent, record = self._count(span, step, trace, totals, cost.total if cost else None), None
        turn = agent.turn
        if step.kind == "tool":
            # Under Vercel's older names, a turn's span ends after those of its tools.
            agent.tools_come_first |= not turn and VERCEL_OPERATION in span.attributes
            turn = max(turn + agent.tools_come_first, 1)
            if (verdict := self._judge(agent, step)) is not None:
                marks.update(mark.loop_marks(verdict, observed=True))
                totals.worst = mark.worse(totals.worst, verdict)
                # Nothing stops the agent here, so one record stands for the whole loop.
                if verdict.action == "stop" and not agent.looped:
                    agent.looped = True
                    failure = ("loop", verdict.reason, "LoopDetected")
                    record = _record(span, step, trace, turn, failure, verdict)
        marks[attr.TURN] = turn
        return record or _failure_record(span, step, trace, turn)

    def _is_duplicate(self, span: EndedSpan, step: Step, trace: _Trace, totals: Totals) -> bool:
        """Whether another span of this call came first. That one has the price and the marks."""
        first = self.claim(span, step)
        if first is None or totals.holds(step):
            return totals.holds(step)
        is_elsewhere = first.trace_id != span.trace_id
        # Where the first span is outside this one's agent, the agent still made the call.
        if is_elsewhere or (first.agent_id is None and first.parent_id != span.parent_id):
            totals.add(step, first.cost_usd)
        if step.kind == "model" and (is_elsewhere or first.agent_id != _agent_id(span)):
            self._agent(span, trace).start_turn(step, first.cost_usd)
            trace.cost_usd += (first.cost_usd or 0.0) if is_elsewhere else 0.0
        return True

    def _count(
        self, span: EndedSpan, step: Step, trace: _Trace, totals: Totals, cost_usd: float | None
    ) -> _Agent:
        agent = self._agent(span, trace)
        if step.kind == "model":
            agent.start_turn(step, cost_usd)
            trace.cost_usd += cost_usd or 0.0
        elif totals.ledger.turns:
            agent.has_answered = False  # it was a model inside the tool that answered
        else:
            agent.move_on()
        totals.add(step, cost_usd)
        self.note(span, step, cost_usd)
        return agent

    def _judge(self, agent: _Agent, step: Step) -> Verdict | None:
        if agent.detector is None:
            agent.detector = self._loops.fresh()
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


def outcome_of(agent: Step, *, failures: int = 0) -> str:
    if agent.error_type is not None:
        return "failed"
    return "cancelled" if agent.is_cancelled else "recovered" if failures else "completed"


def _agent_id(span: EndedSpan) -> int | None:
    return None if span.is_outermost else span.agent_id


def _sighting(span: EndedSpan, step: Step, cost_usd: float | None = None) -> Sighting:
    return Sighting(
        span.library or "",
        span.trace_id,
        span.parent_id,
        _agent_id(span),
        span.start_time,
        span.end_time,
        step.id,
        cost_usd,
    )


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
    agent = step.name if step.kind == "agent" else span.attributes.get(attr.AGENT_NAME)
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
        agent=None if agent is None else str(agent),
        cost_usd=trace.cost_usd,
        session_id=None if session is None else str(session),
        trace_id=f"{span.trace_id:032x}",
        verdict=verdict,
        time=datetime.fromtimestamp(span.end_time / 1e9, UTC),
    )


def _mark_agent(
    span: EndedSpan, step: Step, trace: _Trace, totals: Totals, marks: Marks
) -> FailureRecord | None:
    marks.update(mark.total_marks(totals.ledger))
    marks[attr.RUN_OUTCOME] = outcome_of(step, failures=totals.failures)
    record, last = _failure_record(span, step, trace, totals.ledger.turns), totals.last_failure
    if record is not None and last is not None and last.error_type == record.error_type:
        marks.update(mark.failure_marks(last))  # a step's error, on its way up
        record = None
    if failures := totals.failures + (record is not None):
        marks[attr.RUN_FAILURES] = failures
    if totals.worst is not None:
        marks.update(mark.loop_marks(totals.worst, observed=True))
    if span.parent_id is None if span.is_outermost is None else span.is_outermost:
        marks[attr.ROOT] = True
    return record
