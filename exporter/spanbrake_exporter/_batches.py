"""Serialised requests, and the ways to make them smaller."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanbrake_exporter.content import shorten

TRIMMED = "spanbrake.trimmed"
_SHORTEST_VALUE = 128

_Placed = tuple[Any, Any, Any]  # a span, with the ResourceSpans and ScopeSpans that hold it


@dataclass(frozen=True, slots=True)
class Batch:
    body: bytes
    spans: int
    failed_traces: frozenset[bytes] = frozenset()
    created: float = field(default_factory=time.time)
    refusals: int = 0  # how often these spans were in a request that was refused for what it held


def join(batches: list[Batch]) -> Batch:
    """Protobuf reads messages that are laid end to end as one."""
    if len(batches) == 1:
        return batches[0]
    return Batch(
        b"".join(batch.body for batch in batches),
        sum(batch.spans for batch in batches),
        frozenset().union(*(batch.failed_traces for batch in batches)),
        min(batch.created for batch in batches),
    )


def pack(batches: Iterable[Batch], limit: int) -> Iterator[list[Batch]]:
    """Neighbours that can be joined within ``limit`` bytes."""
    group: list[Batch] = []
    size = 0
    for batch in batches:
        size += len(batch.body)
        if group and size > limit:
            yield group
            group, size = [], len(batch.body)
        group.append(batch)
    if group:
        yield group


def fit(batch: Batch, limit: int, span_limit: int) -> list[Batch]:
    """``batch`` in pieces of at most ``limit`` bytes, or of one span trimmed to ``span_limit``."""
    if len(batch.body) <= limit:
        return [batch]
    return [
        trim(piece, span_limit) if len(piece.body) > span_limit else piece
        for piece in split(batch, limit)
    ]


def split(batch: Batch, limit: int) -> list[Batch]:
    """``batch`` in pieces that hold at most ``limit`` bytes, or else one span."""
    pieces: list[list[_Placed]] = []
    used, scope, heading = limit, None, 0
    for placed in _spans(batch):
        group, scoped, span = placed
        size = span.ByteSize() + 8
        is_new_scope = scoped is not scope
        if is_new_scope:
            scope = scoped
            heading = group.resource.ByteSize() + scoped.scope.ByteSize() + 40
            heading += len(group.schema_url) + len(scoped.schema_url)
        used += size + heading * is_new_scope
        if used > limit:
            pieces.append([])
            used = size + heading
        pieces[-1].append(placed)
    return [_assemble(batch, piece) for piece in pieces]


def halve(batch: Batch) -> list[Batch]:
    spans = list(_spans(batch))
    middle = len(spans) // 2
    return [_assemble(batch, half) for half in (spans[:middle], spans[middle:]) if half]


def keep(batch: Batch, is_wanted: Callable[[bytes], bool]) -> Batch:
    """The spans of ``batch`` whose trace id is wanted."""
    return _assemble(batch, [placed for placed in _spans(batch) if is_wanted(placed[2].trace_id)])


def ending_at(batch: Batch, seconds: float) -> Batch:
    spans = list(_spans(batch))
    for _, _, span in spans:
        span.end_time_unix_nano = max(span.end_time_unix_nano, int(seconds * 1e9))
    return _assemble(batch, spans)


def trim(batch: Batch, limit: int) -> Batch:
    """Shorten the longest values of a lone span until it fits, or until none is long."""
    ((group, scoped, span),) = _spans(batch)
    if not any(pair.key == TRIMMED for pair in span.attributes):
        span.attributes.add(key=TRIMMED).value.bool_value = True
    longest = limit
    while True:
        longest = max(longest * 2 // 3, _SHORTEST_VALUE)
        span.name = shorten(span.name, max(longest // 8, _SHORTEST_VALUE))
        if span.status.message:
            span.status.message = shorten(span.status.message, longest)
        for owner in (span, *span.events, *span.links):
            for pair in owner.attributes:
                _trim_value(pair.value, longest)
        trimmed = _assemble(batch, [(group, scoped, span)])
        if len(trimmed.body) <= limit or longest == _SHORTEST_VALUE:
            return trimmed


def _trim_value(value: Any, longest: int) -> None:
    size = value.ByteSize()
    if size <= longest:
        return
    is_text = value.HasField("string_value")
    value.string_value = (
        shorten(value.string_value, longest) if is_text else f"[shortened: {size} bytes]"
    )


def _spans(batch: Batch) -> Iterator[_Placed]:
    for group in ExportTraceServiceRequest.FromString(batch.body).resource_spans:
        for scoped in group.scope_spans:
            for span in scoped.spans:
                yield group, scoped, span


def _assemble(like: Batch, spans: Iterable[_Placed]) -> Batch:
    request = ExportTraceServiceRequest()
    count = 0
    scope = None
    for group, scoped, span in spans:
        if scoped is not scope:
            scope = scoped
            copy = request.resource_spans.add(resource=group.resource, schema_url=group.schema_url)
            target = copy.scope_spans.add(scope=scoped.scope, schema_url=scoped.schema_url).spans
        target.append(span)
        count += 1
    return replace(like, body=request.SerializeToString(), spans=count)
