"""Remembers who is whose parent, so that an agent's spans can form a tree without the others."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from spanbrake_exporter import attributes as attr
from spanbrake_exporter._records import Record, attributes_of, is_agent_span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_GENERATION = 20_000  # between this many spans and twice as many are remembered
_MOST_ANCESTORS = 128


class _Node(NamedTuple):
    parent: int
    is_agent: bool
    name: str
    session: Any
    user: Any


class Place(NamedTuple):
    """Where a span stands among an agent's spans, and what it inherits there."""

    parent_id: bytes
    trace_name: str | None
    session: Any
    user: Any


def _node(parent: int, name: str, attributes: Mapping[str, Any], scope: str) -> _Node:
    get = attributes.get
    return _Node(
        parent,
        is_agent_span(attributes, scope),
        get(attr.RUN_NAME) or get(attr.AGENT_NAME) or name,
        get(attr.SESSION_ID) or get(attr.CONVERSATION_ID),
        get(attr.USER_ID),
    )


class Lineage:
    def __init__(self) -> None:
        # An open span is kept itself, because its attributes may still change.
        self._young: dict[int, _Node | ReadableSpan] = {}
        self._old: dict[int, _Node | ReadableSpan] = {}

    def remember(self, span_id: int, entry: "_Node | ReadableSpan") -> None:
        if len(self._young) >= _GENERATION:
            self._old, self._young = self._young, {}
        self._young[span_id] = entry

    def ended(self, record: Record) -> None:
        span_id, parent = int.from_bytes(record.span_id), int.from_bytes(record.parent_id)
        self._old.pop(span_id, None)
        self.remember(span_id, _node(parent, record.name, record.attributes, record.origin.scope))

    def place(self, record: Record, *, relayed: bool) -> Place:
        """Walk up from ``record``. The parents of ``relayed`` spans may be still to come."""
        attributes = record.attributes
        node = _node(int.from_bytes(record.parent_id), record.name, attributes, "")
        name, session, user = node.name, node.session, node.user
        in_run, is_root = attr.RUN_NAME in attributes, bool(attributes.get(attr.ROOT))
        parent = 0
        above = node.parent
        for _ in range(_MOST_ANCESTORS):
            ancestor = self._find(above) if above else None
            if ancestor is None:
                break
            session, user = session or ancestor.session, user or ancestor.user
            if ancestor.is_agent:
                parent = parent or above
                if in_run:
                    break
                name = ancestor.name
            above = ancestor.parent
        is_beneath_unseen = above and (in_run or relayed) and not record.has_remote_parent
        if not parent and is_beneath_unseen and not is_root:
            known_name = attributes.get(attr.RUN_NAME)
            return Place(above.to_bytes(8), known_name, session, user)
        return Place(parent.to_bytes(8) if parent else b"", name, session, user)

    def _find(self, span_id: int) -> _Node | None:
        entry = self._young.get(span_id)
        if entry is None and (entry := self._old.get(span_id)) is not None:
            self.remember(span_id, entry)  # a long run outlives many generations
        if entry is None or isinstance(entry, _Node):
            return entry
        scope = entry.instrumentation_scope
        parent = entry.parent.span_id if entry.parent else 0
        return _node(parent, entry.name, attributes_of(entry), scope.name if scope else "")
