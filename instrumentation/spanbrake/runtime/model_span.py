"""A model call as a span and as metrics."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from opentelemetry import trace

from spanbrake.guard.failures import FailureRecord
from spanbrake.runtime.exchange import Format, Reply
from spanbrake.runtime.intake import Intake
from spanbrake.tracing.marks import Marks, failure_marks
from spanbrake.tracing.usage import Cost, usage_attributes
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import report_fault

if TYPE_CHECKING:
    from spanbrake.runtime.model_call import ModelCall


def start_model_span(call: ModelCall, span: trace.Span | None, start_time: int | None) -> None:
    run, request = call.run, call.request
    marks = {attr.OPERATION: "chat", **run.labels, attr.TURN: call.turn}
    try:
        if span is None or not span.is_recording():
            span = call.outer_span
        elif call.outer_span is not None:
            call.outer_span.set_attribute(attr.DUPLICATE, True)
        if span is not None:
            call.span = span
            span.set_attributes(marks)
            return
        marks[attr.PROVIDER] = request.provider or "_OTHER"
        marks[attr.REQUEST_MODEL] = request.model
        if request.max_tokens is not None:
            marks[attr.REQUEST_MAX_TOKENS] = request.max_tokens
        if request.stream:
            marks[attr.REQUEST_STREAM] = True
        call.span = run.setup.start_span(
            f"chat {request.model}", marks, kind=trace.SpanKind.CLIENT, start_time=start_time
        )
        call.owns_span = True
    except Exception:
        report_fault("start a model span")


def record_model_call(
    call: ModelCall, reply: Reply, cost: Cost | None, record: FailureRecord | None
) -> None:
    if call.span.is_recording():
        _write(call, reply, cost, record)
    if (meters := call.run.recorder.meters) is not None:
        cancelled = "cancelled" if call.outcome == "cancelled" else None
        meters.model_call(
            call.run.name,
            call.request.provider,
            call.model,
            reply.usage,
            None if cost is None else cost.total,
            monotonic() - call.started,
            cancelled if record is None else record.error_type,
            reply.first_chunk_seconds,
        )


def _write(call: ModelCall, reply: Reply, cost: Cost | None, record: FailureRecord | None) -> None:
    span, intake, recorder = call.span, call.intake, call.run.recorder
    marks = _reply_marks(reply, cost, call.outcome)
    content = None
    if intake is not None:
        marks.update(intake.marks)
        # A span that is a trace to itself cannot lean on the ones before it.
        trace_id = span.get_span_context().trace_id
        is_whole = intake.conversation.trace_id != trace_id or recorder.full_history
        intake.conversation.trace_id = trace_id
        if intake.offset and (not is_whole or call.request.continues is not None):
            marks[attr.INPUT_OFFSET] = intake.offset
        if record is None and intake.failure is not None:
            marks.update(failure_marks(intake.failure))
            recorder.add_failure_content(span, intake.failure)
        if recorder.wants_content(failed=record is not None):
            content = _content(call, intake, reply, is_whole)
    if call.sdk_marks:
        marks |= call.sdk_marks | marks  # ours win, and come first
        call.sdk_marks.clear()
    recorder.write(span, marks, content, record)


def _reply_marks(reply: Reply, cost: Cost | None, outcome: str | None) -> Marks:
    # In order of worth: under a tight attribute limit it is the last that are dropped.
    marks: Marks = {} if reply.usage is None else usage_attributes(reply.usage, cost)
    if reply.model:
        marks[attr.RESPONSE_MODEL] = reply.model
    if reply.id:
        marks[attr.RESPONSE_ID] = reply.id
    if reply.finish_reason:
        marks[attr.FINISH_REASONS] = (reply.finish_reason,)
    if reply.is_partial:
        marks[attr.USAGE_PARTIAL] = True
    if reply.is_estimated:
        marks[attr.USAGE_ESTIMATED] = True
    if reply.first_chunk_seconds is not None:
        marks[attr.TIME_TO_FIRST_CHUNK] = reply.first_chunk_seconds
    if outcome is not None:
        marks[attr.OUTCOME] = outcome
    return marks


def _history(call: ModelCall, intake: Intake, form: Format) -> str | None:
    """Each message is scrubbed once, however many requests carry it."""
    recorder, messages, known = call.run.recorder, call.request.messages, len(intake.scrubbed)
    limit = recorder.limit(call.span)
    new = [recorder.scrubber.json(form.to_genai(message), limit) for message in messages[known:]]
    intake.scrubbed[known : known + len(new)] = new
    return recorder.history(call.span, intake.scrubbed[: len(messages)])


def _content(call: ModelCall, intake: Intake, reply: Reply, is_whole: bool) -> Marks:
    request, form = call.request, call.request.format
    assert form is not None
    messages = request.messages if is_whole else intake.new
    history = _history(call, intake, form) if call.run.recorder.full_history else None
    content: Marks = {attr.INPUT_MESSAGES: history or list(map(form.to_genai, messages))}
    if reply.message is not None:
        answer = form.to_genai(reply.message)
        answer["finish_reason"] = reply.finish_reason or "error"
        content[attr.OUTPUT_MESSAGES] = [answer]
    if request.system and (is_whole or "system" in intake.changed):
        content[attr.SYSTEM_INSTRUCTIONS] = form.system_to_genai(request.system)
    if request.tools and (is_whole or "tools" in intake.changed):
        content[attr.TOOL_DEFINITIONS] = form.tools_to_genai(request.tools)
    return content
