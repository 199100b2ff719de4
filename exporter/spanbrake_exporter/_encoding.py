"""Fills the OTLP protobuf classes in place, which is several times faster than nesting them."""

from collections.abc import Iterable, Mapping
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanbrake_exporter._records import Attributes, Origin, Record
from spanbrake_exporter.content import Scrubbed, valid_text

_LATEST_TIME = 2**64 - 1


def encode(records: Iterable[Record]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    groups: list[tuple[tuple[Attributes, str], Any]] = []
    adders: dict[Origin, Any] = {}
    for record in records:
        add = adders.get(record.origin)
        if add is None:
            add = adders[record.origin] = _add_scope(request, groups, record.origin).spans.add
        _fill_span(add(), record)
    return request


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
    _fill_attributes(span.attributes, record.attributes)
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
    add = pairs.add
    for key, value in attributes.items():
        pair = add()
        kind = type(value)
        try:
            pair.key = key
            if kind is str or kind is Scrubbed:
                pair.value.string_value = value
            elif kind is int:
                pair.value.int_value = value
            elif kind is float:
                pair.value.double_value = value
            elif kind is bool:
                pair.value.bool_value = value
            else:
                _fill_value(pair.value, value)
        except (TypeError, ValueError):  # a lone surrogate, or an integer past 64 bits
            pair.key = _text(key)
            _fill_value(pair.value, value)


def _fill_value(target: Any, value: object) -> None:
    if isinstance(value, str):
        target.string_value = valid_text(value)
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, (tuple, list)):
        target.array_value.SetInParent()
        for item in value:
            _fill_value(target.array_value.values.add(), item)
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
