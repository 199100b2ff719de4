"""Fills the OTLP protobuf classes in place, which is several times faster than nesting them."""

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from spanbrake_exporter._records import Attributes, Origin, Record
from spanbrake_exporter.content import Scrubbed, valid_text

_LATEST_TIME = 2**64 - 1


def encode(records: Iterable[Record]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    groups: list[tuple[tuple[Attributes, str], Any]] = []
    adders: dict[Origin, Any] = {}
    stencils: dict[tuple[str, ...], _Stencil] = {}
    for record in records:
        add = adders.get(record.origin)
        if add is None:
            add = adders[record.origin] = _add_scope(request, groups, record.origin).spans.add
        span, keys = add(), tuple(record.attributes)
        stencil = stencils.get(keys) or stencils.setdefault(keys, _Stencil(keys))
        stencil.stamp(span, record.attributes.values())
        _fill_span(span, record)
    return request


class _Stencil:
    """The attributes of spans that have the same keys. Making a pair costs far more than setting
    its value, and many values are the very ones that the last span had."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._span = Span()
        self._slots = [self._span.attributes.add(key=_text(key)).value for key in keys]
        self._last: Iterable[object] = [self] * len(keys)

    def stamp(self, span: Span, values: Iterable[object]) -> None:
        for slot, value, last in zip(self._slots, values, self._last, strict=True):
            if value is not last:
                _set_value(slot, value)
        self._last = values
        span.CopyFrom(self._span)


def _add_scope(
    request: Any, groups: list[tuple[tuple[Attributes, str], Any]], origin: Origin
) -> Any:
    resource = (origin.resource, origin.resource_schema)
    group = next((group for known, group in groups[-8:] if known == resource), None)
    if group is None:
        group = request.resource_spans.add(schema_url=_text(origin.resource_schema))
        group.resource.SetInParent()
        _fill_attributes(group.resource.attributes, origin.resource)
        groups.append((resource, group))
    scoped = group.scope_spans.add(schema_url=_text(origin.scope_schema))
    scoped.scope.name = _text(origin.scope)
    scoped.scope.version = _text(origin.scope_version)
    _fill_attributes(scoped.scope.attributes, origin.scope_attributes)
    return scoped


def _fill_span(span: Any, record: Record) -> None:
    span.trace_id = record.trace_id
    span.span_id = record.span_id
    span.parent_span_id = record.parent_id
    span.flags = record.flags
    span.kind = record.kind
    try:
        span.name = record.name
        span.start_time_unix_nano = record.start
        span.end_time_unix_nano = record.end
    except (TypeError, ValueError):
        span.name = _text(record.name)
        span.start_time_unix_nano = _time(record.start)
        span.end_time_unix_nano = _time(record.end)
    span.status.code = record.status
    if record.message:
        span.status.message = _text(record.message)
    if record.trace_state:
        span.trace_state = record.trace_state
    if record.dropped != (0, 0, 0):
        span.dropped_attributes_count, span.dropped_events_count, span.dropped_links_count = (
            record.dropped
        )
    for event in record.events:
        added = span.events.add(
            name=_text(event.name),
            time_unix_nano=_time(event.time),
            dropped_attributes_count=event.dropped,
        )
        _fill_attributes(added.attributes, event.attributes)
    for link in record.links:
        added = span.links.add(
            trace_id=link.trace_id,
            span_id=link.span_id,
            trace_state=link.trace_state,
            dropped_attributes_count=link.dropped,
            flags=link.flags,
        )
        _fill_attributes(added.attributes, link.attributes)


def _fill_attributes(pairs: Any, attributes: Mapping[str, Any]) -> None:
    for key, value in attributes.items():
        _set_value(pairs.add(key=_text(key)).value, value)


def _set_value(target: Any, value: Any) -> None:
    kind = type(value)
    try:
        if kind is str or kind is Scrubbed:
            target.string_value = value
        elif kind is int:
            target.int_value = value
        elif kind is float:
            target.double_value = value
        elif kind is bool:
            target.bool_value = value
        else:
            _set_other(target, value)
    except (TypeError, ValueError):  # a lone surrogate, or an integer past 64 bits
        _set_other(target, value)


def _set_other(target: Any, value: object) -> None:
    target.Clear()
    if isinstance(value, (tuple, list)):
        items = target.array_value
        items.SetInParent()
        for item in value:
            _set_value(items.values.add(), item)
    elif isinstance(value, str):
        target.string_value = valid_text(value)
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        target.int_value = value
    elif isinstance(value, int):
        target.string_value = str(value) if value.bit_length() < 4096 else "[huge integer]"
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, bytes):
        target.bytes_value = value
    elif isinstance(value, Mapping):
        target.kvlist_value.SetInParent()
        _fill_attributes(target.kvlist_value.values, value)
    elif value is None:
        target.SetInParent()
    else:
        target.string_value = _text(value)


def _text(value: object) -> str:
    return valid_text(str(value))


def _time(nanoseconds: float) -> int:
    return min(max(int(nanoseconds), 0), _LATEST_TIME)
