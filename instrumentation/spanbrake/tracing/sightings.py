"""Tell when two libraries have each made a span for one call.

Nesting does not show it. Several instrumentors never make their span the current one, so the
SDK's span for the same request comes out as its sibling, or in a trace of its own.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from spanbrake.tracing.dialects import Step

_MOST_ENTRIES = 4096
_MOST_LIBRARIES = 32
_MOST_ALIKE = 256  # calls with nothing to tell them apart, whose second spans are yet to end


@dataclass(slots=True, eq=False)
class Sighting:
    """One library's span for a model or tool call. Times are in nanoseconds."""

    library: str
    trace_id: int
    parent_id: int | None
    agent_id: int | None
    start_time: int
    end_time: int
    id: str | None
    cost_usd: float | None = None
    seen_by: tuple[str, ...] = ()
    """The other libraries whose span for this call has come."""

    def is_seen_again_in(self, later: Sighting) -> bool:
        if later.library in self.seen_by:
            return False
        if self.id is not None and later.id is not None:
            # Ids come round again, from caches and from models that number their calls.
            return self.id == later.id and self.end_time >= later.start_time
        is_near = self.trace_id == later.trace_id or self.parent_id is None
        return is_near and self.start_time >= later.start_time


class Sightings:
    """The latest calls that were counted. The caller locks.

    Each library's are kept apart, so that a span is never compared with the many of its own.
    """

    def __init__(self) -> None:
        self._by_key: OrderedDict[tuple[str, object], list[Sighting]] = OrderedDict()
        self._libraries: deque[str] = deque(maxlen=_MOST_LIBRARIES)
        self._count = 0

    def add(self, step: Step, sighting: Sighting) -> None:
        library = sighting.library
        if library not in self._libraries:
            self._libraries.append(library)
        for key in _keys(step):
            alike = self._by_key[library, key] = self._by_key.pop((library, key), [])
            alike.append(sighting)
            if len(alike) > _MOST_ALIKE:
                del alike[0]
            else:
                self._count += 1
        while self._count > _MOST_ENTRIES:
            self._count -= len(self._by_key.popitem(last=False)[1])

    def has_others_than(self, library: str) -> bool:
        return len(self._libraries) > (library in self._libraries)

    def claim(self, step: Step, sighting: Sighting) -> Sighting | None:
        """The earlier sighting of this call, if there is one. Each library can claim it once."""
        others = [library for library in self._libraries if library != sighting.library]
        for key in _keys(step):
            found = (_latest(self._by_key.get((other, key), ()), sighting) for other in others)
            if earlier := max(filter(None, found), key=attrgetter("end_time"), default=None):
                earlier.seen_by += (sighting.library,)
                return earlier
        return None


def _latest(alike: Sequence[Sighting], later: Sighting) -> Sighting | None:
    for earlier in reversed(alike):
        if earlier.end_time < later.start_time:
            break
        if earlier.is_seen_again_in(later):
            return earlier
    return None


def _keys(step: Step) -> tuple[object, ...]:
    """What two spans of one call agree on. Not output tokens: some miscount a stream's."""
    if step.kind == "tool":
        likeness: object = ("tool", step.name)
    else:
        likeness = ("model", step.usage.input if step.usage else 0)
    return (likeness,) if step.id is None else ((step.kind, step.id), likeness)
