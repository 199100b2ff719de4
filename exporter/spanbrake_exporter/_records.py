"""A span in plain Python: the form in which it is filtered and mapped, wherever it came from."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from spanbrake_exporter import attributes as attr

if TYPE_CHECKING:
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    from opentelemetry.sdk.trace import ReadableSpan

type Attributes = dict[str, Any]

ERROR = 2  # the status code
_LOCAL_PARENT = 0x100  # OTLP span flags
_REMOTE_PARENT = 0x300

_AGENT_KEYS = frozenset(
    {
        attr.OPERATION,
        attr.RUN_ID,
        attr.KIND,
        attr.PROVIDER,
        attr.REQUEST_MODEL,
        attr.TOOL_NAME,
        attr.FAILURE_TYPE,
        "gen_ai.system",
        "openinference.span.kind",
        "traceloop.span.kind",
        "llm.request.type",
        "ai.operationId",
        "langfuse.observation.type",
    }
)
_AGENT_SCOPES = (
    "openinference.",
    "langfuse-sdk",
    "pydantic-ai",
    "llamaindex",
    "crewai",
    "langsmith",
    "com.anthropic.claude_code",
)


def is_agent_span(attributes: Mapping[str, Any], scope: str) -> bool:
    """Whether a span is part of an agent's work, as against the service's around it."""
    return not _AGENT_KEYS.isdisjoint(attributes) or scope.startswith(_AGENT_SCOPES)


@dataclass(eq=False)
class Origin:
    """A resource and an instrumentation scope."""

    resource: Attributes
    resource_schema: str
    scope: str
    scope_version: str
    scope_attributes: Attributes
    scope_schema: str


class Event(NamedTuple):
    name: str
    time: int
    attributes: Attributes
    dropped: int


class Link(NamedTuple):
    trace_id: bytes
    span_id: bytes
    attributes: Attributes
    dropped: int
    flags: int
    trace_state: str = ""


@dataclass(slots=True)
class Record:
    origin: Origin
    trace_id: bytes
    span_id: bytes
    parent_id: bytes
    flags: int
    trace_state: str
    name: str
    kind: int
    start: int
    end: int
    attributes: Attributes
    status: int
    message: str
    events: list[Event]
    links: list[Link]
    dropped: tuple[int, int, int]  # attributes, events, links

    @property
    def failed(self) -> bool:
        return self.status == ERROR or attr.FAILURE_TYPE in self.attributes

    @property
    def has_remote_parent(self) -> bool:
        return self.flags & _REMOTE_PARENT == _REMOTE_PARENT

    def with_attributes(self, attributes: Attributes) -> "Record":
        # Spelt out, since dataclasses.replace takes ten times as long.
        return Record(
            self.origin, self.trace_id, self.span_id, self.parent_id, self.flags, self.trace_state,
            self.name, self.kind, self.start, self.end, attributes, self.status, self.message,
            self.events, self.links, self.dropped,
        )  # fmt: skip


def origin_of(span: "ReadableSpan") -> Origin:
    resource, scope = span.resource, span.instrumentation_scope
    if scope is None:
        return Origin(dict(resource.attributes), resource.schema_url, "", "", {}, "")
    return Origin(
        dict(resource.attributes),
        resource.schema_url,
        scope.name,
        scope.version or "",
        dict(scope.attributes or {}),
        scope.schema_url or "",
    )


def attributes_of(span: "ReadableSpan") -> Attributes:
    """A copy, made in one step and without a lock, so it is safe on a span that is still open."""
    copy: Attributes = span.attributes.copy()  # type: ignore[attr-defined]
    return copy


def from_span(span: "ReadableSpan", origin: Origin) -> Record:
    context, parent, status = span.context, span.parent, span.status
    events, links = span.events, span.links
    return Record(
        origin,
        context.trace_id.to_bytes(16),
        context.span_id.to_bytes(8),
        parent.span_id.to_bytes(8) if parent else b"",
        _REMOTE_PARENT if parent and parent.is_remote else _LOCAL_PARENT,
        context.trace_state.to_header() if context.trace_state else "",
        span.name,
        span.kind.value + 1,  # OTLP keeps 0 for "unspecified"
        span.start_time or 0,
        span.end_time or 0,
        attributes_of(span),
        status.status_code.value,
        status.description or "",
        [Event(e.name, e.timestamp, dict(e.attributes or {}), e.dropped_attributes) for e in events]
        if events
        else [],
        list(map(_link, links)) if links else [],
        (span.dropped_attributes, span.dropped_events, span.dropped_links),
    )


def _link(link: Any) -> Link:
    context = link.context
    return Link(
        context.trace_id.to_bytes(16),
        context.span_id.to_bytes(8),
        dict(link.attributes or {}),
        link.dropped_attributes,
        _REMOTE_PARENT if context.is_remote else _LOCAL_PARENT,
    )


def from_request(request: "ExportTraceServiceRequest") -> Iterator[Record]:
    for group in request.resource_spans:
        resource = _decode_all(group.resource.attributes)
        for scoped in group.scope_spans:
            scope = scoped.scope
            origin = Origin(
                resource,
                group.schema_url,
                scope.name,
                scope.version,
                _decode_all(scope.attributes),
                scoped.schema_url,
            )
            for span in scoped.spans:
                yield _from_message(span, origin)


def _from_message(span: Any, origin: Origin) -> Record:
    return Record(
        origin,
        span.trace_id,
        span.span_id,
        span.parent_span_id,
        span.flags,
        span.trace_state,
        span.name,
        span.kind,
        span.start_time_unix_nano,
        span.end_time_unix_nano,
        _decode_all(span.attributes),
        span.status.code,
        span.status.message,
        [
            Event(e.name, e.time_unix_nano, _decode_all(e.attributes), e.dropped_attributes_count)
            for e in span.events
        ],
        [
            Link(
                link.trace_id,
                link.span_id,
                _decode_all(link.attributes),
                link.dropped_attributes_count,
                link.flags,
                link.trace_state,
            )
            for link in span.links
        ],
        (span.dropped_attributes_count, span.dropped_events_count, span.dropped_links_count),
    )


def _decode_all(pairs: Iterable[Any]) -> Attributes:
    return {pair.key: _decode(pair.value) for pair in pairs}


def _decode(value: Any) -> Any:
    if common := value.string_value or value.int_value:
        return common
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return tuple(map(_decode, value.array_value.values))
    if kind == "kvlist_value":
        return _decode_all(value.kvlist_value.values)
    return getattr(value, kind) if kind else None
