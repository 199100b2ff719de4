"""A tool call as a span and as metrics."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from opentelemetry import trace

from spanbrake.tracing import marks as mark
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import report_fault

if TYPE_CHECKING:
    from spanbrake.runtime.tool_call import ToolCall


def start_tool_span(call: ToolCall, span: trace.Span | None) -> None:
    """Add to ``span``, or to one that another library has open for this call, or start ours."""
    run, asked = call.run, call.asked
    if run.setup.pipeline is None or (call.is_inferred and run.is_ambient):
        return
    try:
        marks = {
            attr.OPERATION: "execute_tool",
            attr.TOOL_NAME: call.name,
            **run.labels,
            attr.TURN: (asked and asked.turn) or run.turn or 1,
        }
        if call.id is not None:
            marks[attr.TOOL_CALL_ID] = call.id
        if span is None and not call.is_inferred:
            span = run.open_span("tool", call.name)
        if span is not None:
            call.span = span
            span.set_attributes(marks)
            return
        start_time = None
        if call.is_inferred and asked is not None:
            marks[attr.TOOL_INFERRED], start_time = True, asked.time
        call.span = run.setup.start_span(f"execute_tool {call.name}", marks, start_time=start_time)
        call.owns_span = True
    except Exception:
        report_fault("start a tool span")


def end_tool_span(call: ToolCall) -> None:
    try:
        if call.span.is_recording():
            _write(call)
        if (meters := call.run.recorder.meters) is not None and not call.is_inferred:
            error_type = call.outcome and (call.record.error_type if call.record else call.outcome)
            meters.tool_call(call.run.name, call.name, monotonic() - call.started, error_type)
    except Exception:
        report_fault("record a tool call")
    finally:
        if call.owns_span:
            call.span.end()


def _write(call: ToolCall) -> None:
    run, span, step, record = call.run, call.span, call.step, call.record
    marks = (
        {} if call.verdict is None else mark.loop_marks(call.verdict, observed=run.rules.observe)
    )
    if call.identity is not None:
        marks[attr.TOOL_FINGERPRINT] = run.fingerprint(call.identity.key)
    if step is not None:
        marks[attr.TOOL_RESULT_FINGERPRINT] = run.fingerprint(b"%d" % step.result_key)
        marks[attr.TOOL_RESULT_BYTES] = step.result_size
    if call.cpu_seconds is not None:
        marks[attr.TOOL_CPU_SECONDS] = call.cpu_seconds
    if call.outcome is not None:
        marks[attr.OUTCOME] = call.outcome
    # A stop is content only on the call that caused it.
    is_own = record is not None and record.tool == call.name and record.agent == run.name
    content = None
    if run.recorder.wants_content(failed=is_own):
        content = {attr.TOOL_ARGUMENTS: call.arguments}
        # An inferred call's result is exported once, in the request that brought it.
        if call.has_result and (not call.is_inferred or is_own):
            content[attr.TOOL_RESULT] = call.value
    run.recorder.write(span, marks, content, record, is_cause=is_own)
