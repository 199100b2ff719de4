"""Tell when two libraries have each made a span for one call.

Nesting does not show it. Several instrumentors never make their span the current one, so the
SDK's span for the same request comes out as its sibling, or in a trace of its own.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from dataclasses import dataclass

from spanbrake.tracing.dialects import Step

_MOST_ENTRIES = 4096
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
        if later.library == self.library or later.library in self.seen_by:
            return False
        if self.id is not None and later.id is not None:
            # Ids come round again, from caches and from models that number their calls.
            return self.id == later.id and self.end_time >= later.start_time
        is_near = self.trace_id == later.trace_id or self.parent_id is None
        return is_near and self.start_time >= later.start_time


class Sightings:
    """The latest calls that were counted. The caller locks."""

    def __init__(self) -> None:
        self._by_key: OrderedDict[object, deque[Sighting]] = OrderedDict()
        self._count = 0

    def add(self, step: Step, sighting: Sighting) -> None:
        for key in _keys(step):
            alike = self._by_key.pop(key, None) or deque(maxlen=_MOST_ALIKE)
            self._count += len(alike) < _MOST_ALIKE
            alike.append(sighting)
            self._by_key[key] = alike
        while self._count > _MOST_ENTRIES:
            self._count -= len(self._by_key.popitem(last=False)[1])

    def claim(self, step: Step, sighting: Sighting) -> Sighting | None:
        """The earlier sighting of this call, if there is one. Each library can claim it once."""
        for key in _keys(step):
            for earlier in reversed(self._by_key.get(key, ())):
                if earlier.end_time < sighting.start_time:
                    break
                if earlier.is_seen_again_in(sighting):
                    earlier.seen_by += (sighting.library,)
                    return earlier
        return None


def _keys(step: Step) -> tuple[object, ...]:
    """What two spans of one call agree on. Not output tokens: some miscount a stream's."""
    if step.kind == "tool":
        likeness: object = ("tool", step.name)
    else:
        likeness = ("model", step.usage.input if step.usage else 0)
    return (likeness,) if step.id is None else ((step.kind, step.id), likeness)
