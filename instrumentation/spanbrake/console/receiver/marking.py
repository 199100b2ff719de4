"""Puts cost, loop marks, failure records and totals on spans that came over the wire."""

from opentelemetry.proto.trace.v1.trace_pb2 import Status

from spanbrake.console.receiver.ordering import MOST_TRACES, Held
from spanbrake.guard.failures import FailureRecord
from spanbrake.tracing.dialects import Step, kind_of
from spanbrake.tracing.marking import EndedSpan, Marker, is_marked
from spanbrake.tracing.marks import Marks, failure_content
from spanbrake.tracing.recorder import CONTENT_LIMIT
from spanbrake_exporter import Record
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import Scrubber
from spanbrake_exporter.faults import report_fault
from spanbrake_exporter.store import Reader

# Read back from the store at the start.
_MOST_RESUMED_SPANS = 100_000
_MOST_RESUMED_RUNS = 5000


class RecordMarker:
    """``with_content`` adds a failure's message and input to its record."""

    def __init__(self, *, with_content: bool) -> None:
        on_step = self._add_failure_content if with_content else None
        self._marker = Marker(most_traces=MOST_TRACES, on_step=on_step)
        self._scrubber = Scrubber()
        self._resumed: set[bytes] = set()

    def resume(self, store: Reader) -> None:
        """Count the spans of the latest runs again, so that their totals outlast a restart."""
        room = _MOST_RESUMED_SPANS
        for trace_id in store.latest_traces(_MOST_RESUMED_RUNS):
            spans = store.trace(trace_id)
            if (room := room - len(spans)) < 0:
                break
            for span in sorted(spans, key=lambda span: span.end_ns):
                ids = [int(text or "0", 16) for text in (span.trace_id, span.id, span.parent_id)]
                self._resumed.add(bytes.fromhex(span.trace_id + span.id))
                self._marks(EndedSpan(ids[0], ids[1], ids[2] or None, span.attributes, span.end_ns))

    def has_marked(self, record: Record) -> bool:
        """Whether a span was passed on before the restart.

        Being stored is no proof of that: a Python service may share the store.
        """
        return (
            record.trace_id + record.span_id in self._resumed
            and kind_of(record.attributes) is not None
            and not is_marked(record.attributes)
            and attr.RUN_ID not in record.attributes
        )

    def mark(self, span: Held) -> None:
        record, attributes = span.record, span.record.attributes
        if attr.RUN_ID in attributes:
            return  # the guard saw it as it happened
        error = record.message if record.status == Status.STATUS_CODE_ERROR else None
        if error is not None and span.kind:
            for event in record.events:
                if name := event.attributes.get("exception.type"):
                    attributes.setdefault(attr.ERROR_TYPE, name)
        ended = EndedSpan(
            span.trace_id,
            span.id,
            span.parent_id or None,
            attributes,
            record.end,
            error,
            span.agent_id,
            span.is_outermost,
            start_time=record.start,
            library=record.origin.scope,
        )
        attributes.update(self._marks(ended))

    def _marks(self, span: EndedSpan) -> Marks:
        try:
            return self._marker.mark(span)
        except Exception:
            report_fault("mark a span")
            return {}

    def _add_failure_content(
        self, _: EndedSpan, __: Step, marks: Marks, record: FailureRecord | None
    ) -> None:
        if record is not None:
            marks.update(failure_content(record, self._scrubber, CONTENT_LIMIT))
