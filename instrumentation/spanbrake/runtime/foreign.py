"""Count the spans that other libraries make inside a run, as if the run had made the calls."""

from __future__ import annotations

from opentelemetry import trace

from spanbrake.guard.failures import FailureRecord
from spanbrake.runtime import warnings
from spanbrake.runtime.conversation import Asked
from spanbrake.runtime.run import RunState
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.tracing import marks as mark
from spanbrake.tracing.dialects import Step
from spanbrake.tracing.marking import (
    answer_of,
    describe_failure,
    is_comparable,
    outcome_of,
    record_unseen,
)
from spanbrake.tracing.prices import Cost
from spanbrake.tracing.processor import find_above
from spanbrake_exporter import attributes as attr

_STOPS = frozenset({"Stopped", "LoopDetected", "BudgetExceeded", "PolicyDenied"})


def absorb(run: RunState, span: trace.Span, step: Step, cost: Cost | None) -> None:
    if run.is_ambient:
        _leave_to_processor(run, step)
    elif step.kind == "agent":
        is_stopped = run.root.stop is not None
        outcome = run.root.stop_outcome if is_stopped else outcome_of(step)
        span.set_attribute(attr.RUN_OUTCOME, outcome)
    elif (step.error_type or "").rpartition(".")[2] in _STOPS:
        # The guard's own exception on its way out: the call was never made, or is counted.
        span.set_attributes({attr.OUTCOME: "stopped", attr.DUPLICATE: True})
    elif step.kind == "model":
        _absorb_model_call(run, span, step, cost)
    else:
        _absorb_tool_call(run, span, step, step.name or "")


def _leave_to_processor(run: RunState, step: Step) -> None:
    """A call that the processor judges, or records as failed, the next request need not."""
    if step.kind == "tool" and step.name and (is_comparable(step) or step.error_type):
        with run.lock:
            run.conversations.take(step.name, step.arguments, step.id)


def _absorb_model_call(run: RunState, span: trace.Span, step: Step, cost: Cost | None) -> None:
    # A span that ends before its stream does, or that tells no usage, matches by time alone.
    is_vague = (run.open_calls > 0 and step.finish_reason is None) or step.usage is None
    may_be_hooked = is_vague and step.provider in (None, run.provider)
    began = getattr(span, "start_time", None)
    if run.has_counted(step.id, since=began if may_be_hooked else None):
        span.set_attribute(attr.DUPLICATE, True)
        return
    with run.lock:  # so that an adapter which reports this call afterwards knows it is counted
        run.last_call_began = max(run.last_call_began, began or 0)
        if step.id is not None:
            run.response_ids.append(step.id)
    span.set_attribute(attr.TURN, run.count_turn())
    if step.usage is not None:
        run.add_usage(step.name or "?", step.usage, cost)
    if find_above(span, "tool") is None:
        with run.lock:
            detector = run.conversations.latest.detector
            detector.reset() if step.finish_reason in mark.FINAL_ANSWERS else detector.new_turn()
    _record_failure(run, span, step)
    if (meters := run.recorder.meters) is not None:
        total = None if cost is None else cost.total
        meters.model_call(
            run.name, step.provider, step.name, step.usage, total, None, step.error_type
        )


def _absorb_tool_call(run: RunState, span: trace.Span, step: Step, name: str) -> None:
    with run.lock:
        is_counted = run.conversations.is_taken(step.id)
        asked = _find_asked(run, step)
    if step.arguments is None and asked is not None:
        step.arguments = asked.use.arguments
    if is_counted or (asked is not None and not is_comparable(step)):
        # Where the span tells too little, the next request tells all, and does the counting.
        span.set_attribute(attr.DUPLICATE, True)
    elif is_comparable(step):
        call = ToolCall(run, name, step.arguments, id=step.id)
        # With a record in hand, the call makes no vaguer one of its own.
        call.record = failure = _record_failure(run, span, step)
        call.infer(answer_of(step), step.error_type is not None, span)
        if failure is not None and run.overdue is failure:
            run.overdue = None  # only a loop's own record may stop the run
        if call.warning is not None and call.id is not None:
            warnings.remember(call.id, call.warning)
    else:
        with run.lock:
            record_unseen(run.conversations.latest.detector, name)
            for ledger in run.ledgers:
                ledger.tool_calls += 1
        span.set_attribute(attr.TURN, run.turn or 1)
        _record_failure(run, span, step)


def _find_asked(run: RunState, step: Step) -> Asked | None:
    asked = run.conversations.asked
    if step.id is not None:
        return asked.get(step.id)
    return next((a for a in asked.values() if a.use.name == step.name and not a.is_taken), None)


def _record_failure(run: RunState, span: trace.Span, step: Step) -> FailureRecord | None:
    if (failure := describe_failure(step)) is None:
        return None
    tool = step.name if step.kind == "tool" else None
    record = run.fail(*failure, tool=tool, message=step.error_message, input=step.arguments)
    span.set_attributes(mark.failure_marks(record))
    run.recorder.add_failure_content(span, record)
    return record
