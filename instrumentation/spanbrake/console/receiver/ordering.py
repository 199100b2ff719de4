"""Puts spans back in the order in which they ended, and finds the agent that each belongs to.

A request is held for a while and then passed on whole. Its spans are marked at that moment, after
every held span of the same trace that ended before them, whichever request that one came in.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count

from spanbrake.tracing.dialects import kind_of
from spanbrake_exporter import Record

MOST_TRACES = 50_000  # unfinished ones, whose loop history and totals are kept
_REMEMBERED = 250_000  # at least so many of the latest spans are known if they come again
_DEEPEST = 64  # how far above a span its agent is looked for
_MOST_AGENTS = 1000  # in one trace
_NO_TRACE, _NO_SPAN = bytes(16), bytes(8)


@dataclass(slots=True, eq=False)
class Held:
    """A span that waits for its turn. Ids are integers, and 0 is no parent."""

    record: Record
    batch: Batch
    trace_id: int
    id: int
    parent_id: int
    kind: str | None
    # Known once it is released.
    agent_id: int | None = None
    is_outermost: bool = True


@dataclass(slots=True, eq=False)
class Batch:
    """A request's new spans, how many of them each trace still holds, and how many had bad ids."""

    records: list[Record] = field(default_factory=list)
    waiting: dict[int, int] = field(default_factory=dict)
    invalid: int = 0


@dataclass(slots=True)
class _Queue:
    """One trace's held spans."""

    by_end: list[tuple[int, int, Held]] = field(default_factory=list)
    by_id: dict[int, Held] = field(default_factory=dict)
    children: dict[int, int] = field(default_factory=dict)
    # Clocks differ, so a parent may seem to end before its child. It still has to come after it.
    early: dict[int, Held] = field(default_factory=dict)

    def next(self) -> Held:
        while self.by_end:
            span = heappop(self.by_end)[2]
            if span.id not in self.children:
                break
            self.early[span.id] = span
        else:
            span = self.early.popitem()[1]  # spans that are each other's parents
        del self.by_id[span.id]
        if left := self.children.pop(span.parent_id) - 1:
            self.children[span.parent_id] = left
        elif parent := self.early.pop(span.parent_id, None):
            heappush(self.by_end, (-1, -parent.id, parent))
        return span


class Ordering:
    """The caller locks."""

    def __init__(self) -> None:
        self._queues: dict[int, _Queue] = {}
        # By trace, the spans that stand for an agent: True once a tool call was counted there.
        self._agents: OrderedDict[int, dict[int, bool]] = OrderedDict()
        self._arrivals = count()
        self._seen: set[int] = set()
        self._seen_before: set[int] = set()

    def add(self, records: Iterable[Record]) -> Batch:
        """Hold a request's spans, but for those seen before or with no valid ids."""
        batch = Batch()
        for record in records:
            trace, own = record.trace_id, record.span_id
            sized = len(trace) == 16 and len(own) == 8 and len(record.parent_id) in (0, 8)
            if not sized or trace == _NO_TRACE or own == _NO_SPAN:
                batch.invalid += 1
            elif self._is_new(trace, own):
                self._hold(record, batch)
        return batch

    def release(self, batch: Batch) -> Iterator[Held]:
        """What is still held of a batch, and all that goes before it."""
        waiting = batch.waiting
        for trace_id in waiting:
            while waiting[trace_id]:
                queue = self._queues[trace_id]
                span = queue.next()
                span.batch.waiting[trace_id] -= 1
                if not span.parent_id:
                    self._agents.pop(trace_id, None)
                elif span.kind is not None:
                    self._place(span, queue)
                if not queue.by_id:
                    del self._queues[trace_id]
                yield span

    def _is_new(self, trace: bytes, span: bytes) -> bool:
        """Whether a span has not come before. From now on it has."""
        key = hash(trace + span)  # 64 keyed bits, at a third of the memory
        if key in self._seen or key in self._seen_before:
            return False
        if len(self._seen) >= _REMEMBERED:
            self._seen_before, self._seen = self._seen, set()
        self._seen.add(key)
        return True

    def _hold(self, record: Record, batch: Batch) -> None:
        trace_id, own = int.from_bytes(record.trace_id), int.from_bytes(record.span_id)
        queue = self._queues.get(trace_id)
        if queue is None:
            queue = self._queues[trace_id] = _Queue()
        elif own in queue.by_id:
            return
        parent = int.from_bytes(record.parent_id)
        span = Held(record, batch, trace_id, own, parent, kind_of(record.attributes))
        queue.by_id[own] = span
        queue.children[parent] = queue.children.get(parent, 0) + 1
        heappush(queue.by_end, (record.end, next(self._arrivals), span))
        batch.waiting[trace_id] = batch.waiting.get(trace_id, 0) + 1
        batch.records.append(record)

    def _place(self, span: Held, queue: _Queue) -> None:
        """An agent's span is the last of its run to come. Until then, the first ancestor that has
        not come is taken for it: the wrappers in between end soon after what they wrap."""
        agents = self._agents_of(span.trace_id)
        above, is_agent = span.parent_id, False
        for _ in range(_DEEPEST):
            ancestor = queue.by_id.get(above)
            if ancestor is None:
                is_agent = above in agents
                break
            is_agent = ancestor.kind == "agent"
            if is_agent or not ancestor.parent_id or (span.kind != "agent" and agents.get(above)):
                break
            above = ancestor.parent_id
        if span.kind == "agent":
            agents.pop(span.id, None)
        elif not agents.get(above):
            if len(agents) >= _MOST_AGENTS:
                del agents[next(iter(agents))]
            agents[above] = span.kind == "tool"
        span.agent_id, span.is_outermost = above, not is_agent

    def _agents_of(self, trace_id: int) -> dict[int, bool]:
        agents = self._agents.get(trace_id)
        if agents is None:
            if len(self._agents) >= MOST_TRACES:
                self._agents.popitem(last=False)
            agents = self._agents[trace_id] = {}
        else:
            self._agents.move_to_end(trace_id)
        return agents
