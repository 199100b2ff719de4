"""How much is recorded, and where it goes: shared by the guard and the span processor."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import Span, Status, StatusCode

from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector
from spanbrake.tracing import marks as mark
from spanbrake.tracing.marks import Marks
from spanbrake.tracing.metrics import Metrics
from spanbrake.tracing.prices import Prices
from spanbrake.tracing.sdk import value_length_limit
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import Scrubbed, Scrubber
from spanbrake_exporter.faults import report_fault

_METADATA_LIMIT = 4096
CONTENT_LIMIT = 250_000  # characters in one attribute
HISTORY_LIMIT = 3_000_000  # for a whole history, which must still fit in a request of 4 MiB

_in_callback: ContextVar[bool] = ContextVar("spanbrake.in_callback", default=False)


@dataclass(slots=True)
class Recorder:
    capture: str = "off"
    full_history: bool = False
    environment: str = "dev"
    prices: Prices = field(default_factory=lambda: Prices(None))
    loops: LoopDetector = field(default_factory=LoopDetector)
    scrubber: Scrubber = field(default_factory=Scrubber)
    metrics: Metrics | None = None
    on_failure: Callable[[FailureRecord], object] | None = None
    attach: Callable[[Span, Marks], None] | None = None
    """Set when content is meant for some destinations only, and so must stay off the span."""

    @property
    def meters(self) -> Metrics | None:
        """The metrics, if anything would collect them."""
        return self.metrics if self.metrics is not None and self.metrics.on else None

    def wants_content(self, *, failed: bool) -> bool:
        return self.capture == "all" or (failed and self.capture == "failures")

    def limit(self, span: Span) -> int:
        cut_at = value_length_limit(span)
        return CONTENT_LIMIT if cut_at is None else min(cut_at, CONTENT_LIMIT)

    def metadata(self, fields: Mapping[str, Any]) -> Marks:
        """The application's own fields, under a prefix that keeps them clear of every other."""
        return {f"{attr.METADATA_PREFIX}{key}": self._plain(value) for key, value in fields.items()}

    def _plain(self, value: object) -> object:
        if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
            return value
        text = self.scrubber.json(value, _METADATA_LIMIT)
        return json.loads(text) if text.startswith('"') else text

    def write(
        self,
        span: Span,
        marks: Marks,
        content: Marks | None = None,
        failure: FailureRecord | None = None,
        *,
        is_cause: bool = True,
    ) -> None:
        """Write how a step ended. Under a tight limit on attributes, content is the first to go.

        ``content`` is scrubbed here, once the caller has checked the capture level. The content of
        ``failure`` goes only on the span that ``is_cause`` of it.
        """
        if failure is not None:
            marks[attr.ERROR_TYPE] = failure.error_type
            marks.update(mark.failure_marks(failure))
            span.set_status(Status(StatusCode.ERROR, failure.reason))
        private = marks if self.attach is None else {}
        if failure is not None and is_cause and self.capture != "off":
            private.update(mark.failure_content(failure, self.scrubber, self.limit(span)))
        if content:
            if self.full_history and type(content.get(attr.INPUT_MESSAGES)) is Scrubbed:
                private[attr.INPUT_MESSAGES] = content.pop(attr.INPUT_MESSAGES)
            private.update(self.scrubber.json_each(content, self.limit(span)))
        span.set_attributes(marks)
        if private and self.attach is not None:
            self.attach(span, private)

    def history(self, span: Span, messages: list[str]) -> Scrubbed | None:
        """Messages that are scrubbed JSON already, as content. None if they are too long."""
        size = sum(map(len, messages)) + len(messages) + 2
        if size > min(value_length_limit(span) or HISTORY_LIMIT, HISTORY_LIMIT):
            return None
        return Scrubbed(f"[{','.join(messages)}]")

    def add_failure_content(self, span: Span, record: FailureRecord) -> None:
        """For a span whose status is not ours to set."""
        if self.capture != "off":
            content = mark.failure_content(record, self.scrubber, self.limit(span))
            span.set_attributes(content) if self.attach is None else self.attach(span, content)

    def announce(
        self, record: FailureRecord, callback: Callable[[FailureRecord], object] | None = None
    ) -> None:
        """Count a failure and hand it to the application's callbacks."""
        if (meters := self.meters) is not None:
            meters.failure(record.agent, record.type)
        if _in_callback.get():
            return  # a callback whose own call fails would otherwise be called without end
        for listener in (callback, self.on_failure):
            token = _in_callback.set(True)
            try:
                if listener is not None:
                    listener(record)
            except Exception:
                report_fault("call on_failure")
            finally:
                _in_callback.reset(token)
