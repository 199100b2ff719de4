"""The span processor, which marks GenAI spans before any exporter sees them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import islice
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor

from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector
from spanbrake.tracing.dialects import Kind, Step, kind_of, read_step
from spanbrake.tracing.marking import EndedSpan, Marker, is_marked
from spanbrake.tracing.marks import Marks
from spanbrake.tracing.prices import Price, Prices
from spanbrake.tracing.recorder import Recorder
from spanbrake.tracing.scope import SCOPE_NAME, Scope, current_scope, session_labels
from spanbrake.tracing.sdk import value_length_limit
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import report_fault
from spanbrake_exporter.settings import Settings

_ORIGIN = "_spanbrake_origin"
_SDK_SCOPE = "com.anthropic.sdk."
_DEEPEST = 64  # how far above a span its agent is looked for
_CALLS: Mapping[str, Kind] = {"chat": "model", "execute_tool": "tool"}
# Enough of a span to know its call again.
_LIKENESS = {
    "model": (attr.OPERATION, attr.RESPONSE_ID, attr.INPUT_TOKENS, attr.COST),
    "tool": (attr.OPERATION, attr.TOOL_CALL_ID, attr.TOOL_NAME),
}
_latest_request: ContextVar[Span | None] = ContextVar("spanbrake.request", default=None)


class _Origin(NamedTuple):
    """Where a span started. It is kept on the span, so one that never ends leaks nothing."""

    parent: trace.Span
    scope: Scope | None
    session: Mapping[str, str] | None


class AgentSpanProcessor(SpanProcessor):
    """Prices model spans, counts loops and captures failures, whichever library made the spans.

    ``instrument()`` adds one for you. It can also be added by itself to any SDK provider, before
    or after the exporting processors. It only marks: nothing is stopped or retried.
    """

    def __init__(
        self,
        *,
        capture: str | None = None,
        prices: Mapping[str, Price] | None = None,
        loops: LoopDetector | None = None,
        on_failure: Callable[[FailureRecord], object] | None = None,
    ) -> None:
        settings = Settings.resolve(capture=capture)
        self._recorder: Recorder | None = None
        # Until a third library makes a span, the calls that the guard marked can have no second.
        self._has_company = False
        if not settings.disabled:
            self.use(
                Recorder(
                    capture=settings.capture,
                    environment=settings.environment or "",
                    prices=Prices(prices),
                    loops=loops or LoopDetector(),
                    on_failure=on_failure,
                )
            )

    def use(self, recorder: Recorder | None) -> None:
        """Take new settings. None switches it off: a provider cannot give a processor up."""
        if recorder is not None:
            self._marker = Marker(prices=recorder.prices, loops=recorder.loops, on_step=self._heard)
            self._news: list[tuple[Step, FailureRecord | None]] = []
            self._locks: dict[int, threading.RLock] = {}
        self._recorder = recorder

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if self._recorder is None:
            return
        library = _library_of(span)
        if library != SCOPE_NAME and not library.startswith(_SDK_SCOPE):
            self._has_company |= span.kind is not trace.SpanKind.SERVER
        elif self._has_company:
            if span.kind is trace.SpanKind.CLIENT:
                _latest_request.set(span)
        elif library == SCOPE_NAME:
            return
        parent = trace.get_current_span(parent_context)
        setattr(span, _ORIGIN, _Origin(parent, current_scope.get(), session_labels.get()))

    def _on_ending(self, span: Span) -> None:
        # The one hook in which a span is both complete and still writable.
        recorder = self._recorder
        if recorder is None:
            return
        try:
            attributes = _attributes_of(span)
            is_ours = attr.RUN_ID in attributes or (span.parent is None and attr.TURN in attributes)
            if not is_ours:
                self._mark(span, attributes, recorder)
            elif self._has_company:
                self._note(span, attributes)
        except Exception:
            report_fault("mark a span")
        finally:
            vars(span).pop(_ORIGIN, None)  # or one open span could keep every ancestor alive

    def _lock(self) -> threading.RLock:
        # One for each process: a fork may copy a lock that another thread holds.
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def _note(self, span: Span, known: Marks) -> None:
        """A call that the guard has counted. Another library's span for it may be yet to end."""
        if (kind := _CALLS.get(str(known.get(attr.OPERATION)))) is None:
            return
        few = {key: value for key in _LIKENESS[kind] if (value := known.get(key)) is not None}
        if (step := read_step(few)) is not None:
            with self._lock():
                self._marker.note(_ended(span, few, None, None), step, step.stated_cost)

    def _mark(self, span: Span, attributes: Marks, recorder: Recorder) -> None:
        error, kind = _error_of(span), kind_of(attributes)
        if not (kind or error is not None or self._marker.follows(span.context.trace_id)):
            return
        if kind is not None:
            attributes = _for_reading(span, attributes, has_failed=error is not None)
        origin: _Origin | None = getattr(span, _ORIGIN, None)
        ended = _ended(span, attributes, error, kind)
        if kind == "model" and not is_marked(attributes) and _wraps_open_request(span, attributes):
            attributes[attr.DUPLICATE] = True
            span.set_attribute(attr.DUPLICATE, True)
        if kind and origin is not None and not is_marked(attributes):
            labels = _labels(origin, recorder, attributes)
            span.set_attributes(labels)
            if origin.scope is not None and self._join_run(span, origin.scope, ended):
                return
            attributes.update(labels)
        with self._lock():
            marks = self._marker.mark(ended)
            news, self._news = self._news, []
        if marks:
            span.set_attributes(marks)
        for step, record in news:
            _measure(recorder, span, step, {**attributes, **marks})
            if record is not None:
                recorder.add_failure_content(span, record)
                recorder.announce(record)

    def _join_run(self, span: Span, scope: Scope, ended: EndedSpan) -> bool:
        """Hand a step to the run that it is part of. False if it is part of none."""
        step = read_step(ended.attributes, error=ended.error)
        if step is None:
            return False
        if scope.is_ambient:
            scope.absorb(span, step, None)
            return False
        with self._lock():
            self._marker.complete(ended, step)
            is_second = step.kind != "agent" and self._marker.claim(ended, step) is not None
        if is_second:
            span.set_attribute(attr.DUPLICATE, True)
            return True
        marks, cost = self._marker.describe(step, ended.attributes)
        scope.absorb(span, step, cost)
        if attr.DUPLICATE not in (span.attributes or {}):
            span.set_attributes(marks)
            if step.kind != "agent":
                with self._lock():
                    self._marker.note(ended, step)
        return True

    def _heard(self, _: EndedSpan, step: Step, __: Marks, record: FailureRecord | None) -> None:
        self._news.append((step, record))


def find_above(span: trace.Span, kind: Kind) -> trace.Span | None:
    """The nearest span of a kind above one that has not yet ended."""
    for parent in islice(_ancestors(span), _DEEPEST):
        if kind_of(_attributes_of(parent)) == kind:
            return parent
    return None


def _wraps_open_request(span: Span, attributes: Marks) -> bool:
    """When a stream is left early, a wrapper's span can end before the one that will be priced."""
    inner = _latest_request.get()
    if (
        inner is None
        or not inner.is_recording()
        or (inner.start_time or 0) < (span.start_time or 0)
    ):
        return False
    known, step = inner.attributes or {}, read_step(attributes)
    if inner is span or step is None or step.finish_reason is not None or attr.TURN not in known:
        return False
    return known.get(attr.REQUEST_MODEL) in (step.request_model, step.name)


def _ancestors(span: trace.Span) -> Iterator[trace.Span]:
    while (origin := getattr(span, _ORIGIN, None)) is not None:
        yield (span := origin.parent)


def _library_of(span: Span) -> str:
    scope = span.instrumentation_scope
    return "" if scope is None else scope.name


def _ended(span: Span, attributes: Marks, error: str | None, kind: Kind | None) -> EndedSpan:
    agent = None if kind is None else find_above(span, "agent")
    parent = span.parent
    # Calls right under a remote parent are not the end of their trace: more may follow.
    is_last = parent is None or (parent.is_remote and kind in (None, "agent"))
    return EndedSpan(
        span.context.trace_id,
        span.context.span_id,
        None if parent is None or is_last else parent.span_id,
        attributes,
        span.end_time or 0,
        error,
        None if agent is None else agent.get_span_context().span_id,
        agent is None,
        span.start_time or 0,
        _library_of(span),
    )


def _attributes_of(span: trace.Span) -> Marks:
    # One copy is quicker than a few look-ups in the SDK's own mapping.
    attributes = getattr(span, "attributes", None)
    return {} if attributes is None else attributes.copy()


def _for_reading(span: Span, attributes: Marks, *, has_failed: bool) -> Marks:
    """With the exception's type, and without the values that a length limit has cut: calls that
    differ would look the same."""
    if has_failed and attr.ERROR_TYPE not in attributes and (name := _thrown(span, "type")):
        attributes[attr.ERROR_TYPE] = name
        span.set_attribute(attr.ERROR_TYPE, name)
    if (limit := value_length_limit(span)) is None:
        return attributes
    return {k: v for k, v in attributes.items() if not isinstance(v, str) or len(v) < limit}


def _labels(origin: _Origin, recorder: Recorder, attributes: Marks) -> Marks:
    labels = {attr.ENVIRONMENT: recorder.environment, **(origin.session or {})}
    if origin.scope is not None and not origin.scope.is_ambient:
        labels.update(origin.scope.labels)
    return {key: value for key, value in labels.items() if value and key not in attributes}


def _error_of(span: Span) -> str | None:
    if span.status.status_code is not trace.StatusCode.ERROR:
        return None
    return span.status.description or _thrown(span, "message")


def _thrown(span: Span, field: str) -> str:
    values = ((event.attributes or {}).get(f"exception.{field}") for event in span.events)
    return str(next(filter(None, values), ""))


def _measure(recorder: Recorder, span: Span, step: Step, marks: Marks) -> None:
    if (meters := recorder.meters) is None:
        return
    seconds = ((span.end_time or 0) - (span.start_time or 0)) / 1e9
    if step.kind == "model":
        cost = marks.get(attr.COST)
        meters.model_call(
            None, step.provider, step.name, step.usage, cost, seconds, step.error_type
        )
    elif step.kind == "agent":
        meters.run(step.name, marks[attr.RUN_OUTCOME], seconds, is_root=attr.ROOT in marks)
    else:
        meters.tool_call(None, step.name, seconds, step.error_type)
        if attr.LOOP_ACTION in marks:
            meters.loop(None, marks[attr.LOOP_KIND], marks[attr.LOOP_ACTION])
