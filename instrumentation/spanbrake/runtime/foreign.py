"""Count the spans that other libraries make inside a run, as if the run had made the calls."""

from __future__ import annotations

from opentelemetry import trace

from spanbrake.runtime import warnings
from spanbrake.runtime.run import RunState
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.tracing import marks as mark
from spanbrake.tracing.dialects import Step
from spanbrake.tracing.marking import answer_of, describe_failure, is_comparable
from spanbrake.tracing.prices import Cost
from spanbrake_exporter import attributes as attr


def absorb(run: RunState, span: trace.Span, step: Step, cost: Cost | None) -> None:
    if step.kind == "model" and not run.is_ambient:
        _absorb_model_call(run, span, step, cost)
    elif step.kind == "tool" and step.name is not None:
        if run.is_ambient:
            with run.lock:  # the processor judges it, so the next request need not
                run.conversations.take(step.name, step.arguments, step.id)
        elif is_comparable(step):
            _absorb_tool_call(run, span, step, step.name)
        else:
            _count_tool_call(run, span, step, step.name)


def _absorb_model_call(run: RunState, span: trace.Span, step: Step, cost: Cost | None) -> None:
    if run.has_counted(step.id, since=getattr(span, "start_time", None)):
        span.set_attribute(attr.DUPLICATE, True)
        return
    span.set_attribute(attr.TURN, run.count_turn())
    if step.usage is not None:
        run.add_usage(step.name or "?", step.usage, cost)
    _record_failure(run, span, step)
    if (meters := run.recorder.meters) is not None:
        total = None if cost is None else cost.total
        meters.model_call(run.name, step.provider, step.name, step.usage, total, None, None)


def _absorb_tool_call(run: RunState, span: trace.Span, step: Step, name: str) -> None:
    if run.conversations.is_taken(step.id):
        span.set_attribute(attr.DUPLICATE, True)
        return
    call = ToolCall(run, name, step.arguments, id=step.id)
    call.infer(answer_of(step), step.error_type is not None, span)
    if call.warning is not None and call.id is not None:
        warnings.remember(call.id, call.warning)


def _count_tool_call(run: RunState, span: trace.Span, step: Step, name: str) -> None:
    """A span that tells too little. If the messages will tell the rest, they do the counting."""
    with run.lock:
        asked = run.conversations.asked.values()
        known = next((a for a in asked if a.use.name == name and step.id in (None, a.use.id)), None)
        if known is None:
            for ledger in run.ledgers:
                ledger.tool_calls += 1
    span.set_attribute(attr.TURN, run.turn or 1)
    if known is None:
        _record_failure(run, span, step)
    else:
        span.set_attribute(attr.DUPLICATE, True)


def _record_failure(run: RunState, span: trace.Span, step: Step) -> None:
    if (failure := describe_failure(step)) is not None:
        tool = step.name if step.kind == "tool" else None
        record = run.fail(*failure, tool=tool, message=step.error_message, input=step.arguments)
        span.set_attributes(mark.failure_marks(record))
        run.recorder.add_failure_content(span, record)
