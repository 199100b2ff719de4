"""The span processor, which marks GenAI spans before any exporter sees them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Span, SpanProcessor

from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector
from spanbrake.tracing.dialects import Step, kind_of, read_step
from spanbrake.tracing.marking import EndedSpan, Marker, is_marked
from spanbrake.tracing.marks import Marks
from spanbrake.tracing.prices import Price, Prices
from spanbrake.tracing.recorder import Recorder
from spanbrake.tracing.scope import Scope, current_scope, session_labels
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import report_fault
from spanbrake_exporter.settings import Settings

SCOPE_NAME = "spanbrake"
_ORIGIN = "_spanbrake_origin"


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
        if self._recorder is not None and not _is_ours(span):
            parent = trace.get_current_span(parent_context)
            setattr(span, _ORIGIN, _Origin(parent, current_scope.get(), session_labels.get()))

    def _on_ending(self, span: Span) -> None:
        # The one hook in which a span is both complete and still writable.
        recorder = self._recorder
        if recorder is None:
            return
        try:
            if span.parent is not None or not _is_ours(span):
                self._mark(span, recorder)
        except Exception:
            report_fault("mark a span")

    def _mark(self, span: Span, recorder: Recorder) -> None:
        attributes = span.attributes or {}
        if attr.RUN_ID in attributes:
            return
        context = span.get_span_context()
        origin: _Origin | None = getattr(span, _ORIGIN, None)
        is_step = kind_of(attributes) is not None
        if not is_step and not self._marker.follows(context.trace_id):
            return
        error = _error_of(span)
        attributes = dict(span.attributes or {})
        labels: dict[str, Any] = {}
        if is_step and origin is not None and not is_marked(attributes):
            labels = _labels(origin, recorder, attributes)
            span.set_attributes(labels)
            if self._join_run(span, origin.scope, attributes, error):
                return
        agent_id = _nearest_agent(origin) if is_step else None
        ended = EndedSpan(
            context.trace_id,
            context.span_id,
            None if span.parent is None or span.parent.is_remote else span.parent.span_id,
            attributes | labels,
            span.end_time or 0,
            error,
            agent_id,
            is_outermost=agent_id is None,
        )
        # One lock for each process: a fork may copy a lock that another thread holds.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            marks = self._marker.mark(ended)
            news, self._news = self._news, []
        span.set_attributes(marks)
        for step, record in news:
            _measure(recorder, span, step, marks)
            if record is not None:
                recorder.add_failure_content(span, record)
                recorder.announce(record)

    def _join_run(
        self, span: Span, scope: Scope | None, attributes: Marks, error: str | None
    ) -> bool:
        """Hand a step to the run that it is part of. False if it is part of none."""
        step = None if scope is None else read_step(attributes, error=error)
        if scope is None or step is None:
            return False
        if scope.is_ambient:
            scope.absorb(span, step, None)
            return False
        marks, cost = self._marker.describe(step, attributes)
        scope.absorb(span, step, cost)
        if attr.DUPLICATE not in (span.attributes or {}):
            span.set_attributes(marks)
        return True

    def _heard(self, _: EndedSpan, step: Step, __: Marks, record: FailureRecord | None) -> None:
        self._news.append((step, record))


def _is_ours(span: Span) -> bool:
    scope = span.instrumentation_scope
    return scope is not None and scope.name == SCOPE_NAME


def _labels(origin: _Origin, recorder: Recorder, attributes: Marks) -> Marks:
    labels = {attr.ENVIRONMENT: recorder.environment, **(origin.session or {})}
    if origin.scope is not None and not origin.scope.is_ambient:
        labels.update(origin.scope.labels)
    return {key: value for key, value in labels.items() if value and key not in attributes}


def _error_of(span: Span) -> str | None:
    if span.status.status_code is not trace.StatusCode.ERROR:
        return None
    if attr.ERROR_TYPE not in (span.attributes or {}):
        for event in span.events:
            if name := (event.attributes or {}).get("exception.type"):
                span.set_attribute(attr.ERROR_TYPE, name)
                break
    return span.status.description or ""


def _nearest_agent(origin: _Origin | None) -> int | None:
    while origin is not None:
        if kind_of(getattr(origin.parent, "attributes", None) or {}) == "agent":
            return origin.parent.get_span_context().span_id
        origin = getattr(origin.parent, _ORIGIN, None)
    return None


def _measure(recorder: Recorder, span: Span, step: Step, marks: Marks) -> None:
    if recorder.metrics is not None:
        recorder.metrics.look_for_provider()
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
