"""From finished spans to the batches that each destination may have."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from spanbrake_exporter import attributes as attr
from spanbrake_exporter._batches import Batch, fit
from spanbrake_exporter._encoding import encode
from spanbrake_exporter._langfuse import to_langfuse
from spanbrake_exporter._lineage import Lineage
from spanbrake_exporter._privacy import Privacy
from spanbrake_exporter._records import Origin, Record, from_span, is_agent_span, origin_of
from spanbrake_exporter.content import Scrubber
from spanbrake_exporter.destinations import Destination, Langfuse
from spanbrake_exporter.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_MOST_ORIGINS = 256


class Pipeline:
    def __init__(
        self,
        destinations: Sequence[Destination],
        settings: Settings,
        scrubber: Scrubber,
        lineage: Lineage | None,
    ) -> None:
        self._destinations = destinations
        self._settings = settings
        self._privacy = Privacy(scrubber)
        self._lineage = lineage
        # By the identity of resource and scope, which are kept so that it is not reused.
        self._origins: dict[tuple[int, int], tuple[Origin, object, object]] = {}

    def record_of(self, span: "ReadableSpan") -> Record:
        resource, scope = span.resource, span.instrumentation_scope
        known = self._origins.get((id(resource), id(scope)))
        if known is None:
            if len(self._origins) >= _MOST_ORIGINS:
                self._origins.clear()
            known = (self.prepare(origin_of(span)), resource, scope)
            self._origins[id(resource), id(scope)] = known
        return from_span(span, known[0])

    def prepare(self, origin: Origin) -> Origin:
        origin = self._privacy.origin(origin)
        if self._settings.environment and attr.ENVIRONMENT not in origin.resource:
            resource = {**origin.resource, attr.ENVIRONMENT: self._settings.environment}
            return replace(origin, resource=resource)
        return origin

    def batches(
        self,
        records: Sequence[Record],
        *,
        relayed: bool = False,
        already_sent: Collection[tuple[str, bytes]] = (),
    ) -> list[list[Batch]]:
        """One list for each destination. ``already_sent`` names a Langfuse project and a span."""
        failed = frozenset(record.trace_id for record in records if record.failed)
        views: dict[str, list[Record]] = {}
        plain: dict[str, list[Batch]] = {}
        result = []
        for destination in self._destinations:
            capture = self._capture_for(destination)
            if capture not in views:
                views[capture] = [self._privacy.apply(record, capture) for record in records]
            if isinstance(destination, Langfuse):
                mapped = self._for_langfuse(destination, views[capture], relayed, already_sent)
                whole = _batch(mapped, failed)
            else:
                whole = plain[capture] = plain.get(capture) or _batch(views[capture], failed)
            limits = destination.max_request_bytes, destination.max_span_bytes
            result.append([piece for batch in whole for piece in fit(batch, *limits)])
        return result

    def _capture_for(self, destination: Destination) -> str:
        allowed = self._settings.content_destinations
        return self._settings.capture if allowed is None or destination.name in allowed else "off"

    def _for_langfuse(
        self,
        project: Langfuse,
        records: list[Record],
        relayed: bool,
        already_sent: Collection[tuple[str, bytes]],
    ) -> list[Record]:
        assert self._lineage is not None
        place, environment = self._lineage.place, self._settings.environment
        return [
            to_langfuse(record, place(record, relayed=relayed), environment, project.release)
            for record in records
            if is_agent_span(record.attributes, record.origin.scope)
            and (project.public_key, record.span_id) not in already_sent
        ]


def at_capture_level(
    records: Sequence[Record], capture: str, amend: Callable[[Record, Record], Record]
) -> bytes:
    """An OTLP request with what ``capture`` leaves of each record.

    ``amend`` gets each record and what is left of it, and returns what is to be written.
    """
    privacy = Privacy(Scrubber())
    origins = {origin: privacy.origin(origin) for origin in {record.origin for record in records}}
    written = []
    for record in records:
        kept = amend(record, privacy.apply(record, capture))
        kept = record.with_attributes(record.attributes) if kept is record else kept
        kept.origin = origins[record.origin]
        written.append(kept)
    return encode(written).SerializeToString()


def _batch(records: list[Record], failed: frozenset[bytes]) -> list[Batch]:
    return [Batch(encode(records).SerializeToString(), len(records), failed)] if records else []
