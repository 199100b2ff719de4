"""The thread that encodes finished spans and sees that each is sent or saved in time."""

import math
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from spanbrake_exporter import attributes as attr
from spanbrake_exporter._backlog import Backlog
from spanbrake_exporter._batches import Batch
from spanbrake_exporter._intake import CHUNK, Intake
from spanbrake_exporter._lane import Lane, Waiter
from spanbrake_exporter._pipeline import Pipeline
from spanbrake_exporter._records import ERROR, Record
from spanbrake_exporter.destinations import Local
from spanbrake_exporter.faults import logger
from spanbrake_exporter.spool import Route, SpoolFull

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

# Shares of the flush interval. The rest of it is for encoding and writing.
_TICK = 0.55  # between two looks at the queue
_GRACE = 0.25  # for a destination to accept a batch before it is written to disk
_HEARTBEAT_SECONDS = 5.0
_TRIES_AT_EXIT = 2
# Beside a busy application, one write to the spool takes as long as encoding a thousand spans. So
# what piles up during one write is handed over together.
_MOST_AT_ONCE = 16 * CHUNK
_EVERY_DESTINATION = "every destination"


class Worker:
    def __init__(self, intake: Intake) -> None:
        settings = intake.settings
        self.is_stopped = False
        self.backlog = Backlog(settings.home, int(settings.spool_max_mb * 1e6))
        self.lanes = [Lane(each, self.backlog, settings.home) for each in intake.destinations]
        self._intake = intake
        self._pipeline = Pipeline(intake.destinations, settings, intake.scrubber, intake.lineage)
        self._interval = settings.flush_interval
        self._tick_at = time.monotonic() + self._interval * _TICK / 2
        self._persist_at = math.inf
        self._heartbeat_at = 0.0
        self._overflow = 0
        self._drops_reported = 0
        self._runs_at_last_tick: set[int] = set()
        self._journalled: set[int] = set()

    @property
    def due(self) -> float:
        return 0 if len(self._intake.ended) >= CHUNK else min(self._tick_at, self._persist_at)

    def work(self) -> None:
        now = time.monotonic()
        if now >= self._tick_at:
            self._tick_at = now + self._interval * _TICK
            self._drain()
            self._keep_journal()
            self.backlog.catch_up()
        elif len(self._intake.ended) >= CHUNK:
            self._drain()
        self._persist_if_due()

    def flush(self, deadline: float, patience: float = math.inf) -> list[Waiter]:
        self._drain()
        self.backlog.on_disk(self.backlog.disk.close_dead_runs)
        return [lane.wait(deadline, patience) for lane in self.lanes]

    def has_lost_spans(self) -> bool:
        """Whether any were dropped since this was last asked."""
        before, self._drops_reported = self._drops_reported, sum(self.backlog.dropped().values())
        return self._drops_reported > before

    def save(self) -> bool:
        """Put everything on disk now, the open runs too."""
        self._drain()
        self._runs_at_last_tick = set(self._intake.open_runs)
        self._keep_journal()
        self._persist()
        return True

    def begin_to_close(self, deadline: float) -> list[Waiter]:
        for lane in self.lanes:
            lane.is_closing = True
        self._drain()
        runs, self._intake.open_runs = self._intake.open_runs, {}
        # This exporter will never see them end.
        self._offer([self._interrupted(span) for span in list(runs.values())], self._journalled)
        self._journalled = set()
        self.backlog.on_disk(self.backlog.disk.close_dead_runs)
        # What is safe on disk need not be insisted on, and a failed disk will not take the store.
        at_risk = {depth.route for depth in self.backlog.memory.depths()} - {Route.to(Local())}
        return [
            lane.wait(deadline, math.inf if lane.route in at_risk else _TRIES_AT_EXIT)
            for lane in self.lanes
        ]

    def close(self) -> bool:
        self._drain()
        for lane in self.lanes:
            lane.stop()
        self._persist()
        self.backlog.catch_up(at_once=True)
        for route, spans, *_ in self.backlog.memory.depths():
            self.backlog.drop(route.address, "exit", spans)
        self.backlog.disk.close()
        self.is_stopped = True
        return True

    def submit(self, records: list[Record]) -> bool:
        """Runs on the caller's thread."""
        origins = {each: self._pipeline.prepare(each) for each in {r.origin for r in records}}
        records = [record.with_attributes(record.attributes) for record in records]
        for record in records:
            record.origin = origins[record.origin]
        self._note_lineage(records)
        lists = self._pipeline.batches(records, relayed=True)
        try:
            routed = self._routed(lists)
            saved = self.backlog.on_disk(lambda: self.backlog.disk.put(routed, evict=False))
        except SpoolFull:
            return False
        for lane in self.lanes:
            lane.look()
        return saved is not None

    def _routed(self, lists: list[list[Batch]]) -> list[tuple[Route, Batch]]:
        pairs = zip(self.lanes, lists, strict=True)
        return [(lane.route, batch) for lane, batches in pairs for batch in batches]

    def _drain(self) -> None:
        intake = self._intake
        waiting = len(intake.ended)  # what ends from now on must not keep this going
        while waiting:
            count = min(waiting, _MOST_AT_ONCE)
            waiting -= count
            self._export([intake.ended.popleft() for _ in range(count)])
            self._persist_if_due()
        if lost := intake.overflow - self._overflow:
            self._overflow += lost
            self.backlog.drop(_EVERY_DESTINATION, "queue_full", lost)

    def _export(self, spans: list["ReadableSpan"]) -> None:
        intake = self._intake
        records = []
        closed = set()
        already_sent: set[tuple[str, bytes]] = set()
        for span in spans:
            try:
                record = self._pipeline.record_of(span)
            except Exception:
                self._drop_unencodable()
                continue
            records.append(record)
            span_id = span.context.span_id
            if span_id in intake.attached:
                record.attributes.update(intake.attached.pop(span_id, ()))
            if span_id in intake.sent_by_langfuse:
                projects = intake.sent_by_langfuse.pop(span_id)
                already_sent.update((project, record.span_id) for project in projects)
            intake.open_runs.pop(span_id, None)
            if span_id in self._journalled:
                closed.add(span_id)
        self._journalled -= closed
        self._note_lineage(records)
        self._offer(records, closed, already_sent)

    def _note_lineage(self, records: list[Record]) -> None:
        if lineage := self._intake.lineage:
            for record in records:
                lineage.ended(record)

    def _offer(
        self,
        records: Sequence[Record],
        closed_runs: Collection[int],
        already_sent: Collection[tuple[str, bytes]] = (),
    ) -> None:
        closed = [span_id.to_bytes(8) for span_id in closed_runs]
        for lane, batches in zip(self.lanes, self._encode(records, already_sent), strict=True):
            if batches or closed:
                lane.offer(batches, closed)
        self._persist_at = min(self._persist_at, time.monotonic() + self._interval * _GRACE)

    def _encode(
        self, records: Sequence[Record], already_sent: Collection[tuple[str, bytes]] = ()
    ) -> list[list[Batch]]:
        """In halves, if they are many or one of them cannot be encoded."""
        try:
            if len(records) <= CHUNK:
                return self._pipeline.batches(records, already_sent=already_sent)
        except Exception:
            if len(records) == 1:
                self._drop_unencodable()
                return [[] for _ in self.lanes]
        middle = len(records) // 2
        halves = (self._encode(half, already_sent) for half in (records[:middle], records[middle:]))
        return [first + second for first, second in zip(*halves, strict=True)]

    def _drop_unencodable(self) -> None:
        logger.debug("A span could not be encoded.", exc_info=True)
        self.backlog.drop(_EVERY_DESTINATION, "unencodable", 1)

    def _persist_if_due(self) -> None:
        if time.monotonic() >= self._persist_at:
            self._persist()

    def _persist(self) -> None:
        self._persist_at = math.inf
        for lane in self.lanes:
            lane.persist()

    def _keep_journal(self) -> None:
        """Journal the runs that have outlived a tick, and close those of dead processes."""
        runs = self._intake.open_runs.copy()
        if forgotten := self._journalled - runs.keys():
            self._journalled -= forgotten
            self._offer((), forgotten)
        new = (runs.keys() & self._runs_at_last_tick) - self._journalled
        self._runs_at_last_tick = set(runs)
        is_due = time.monotonic() >= self._heartbeat_at
        if is_due:
            self._heartbeat_at = time.monotonic() + _HEARTBEAT_SECONDS
            self.backlog.on_disk(self.backlog.disk.close_dead_runs)
        if new or (is_due and self._journalled):
            self.backlog.on_disk(lambda: self._journal({span_id: runs[span_id] for span_id in new}))

    def _journal(self, runs: dict[int, "ReadableSpan"]) -> None:
        self.backlog.disk.journal(
            (route, span_id.to_bytes(8), batch)
            for span_id, span in runs.items()
            for route, batch in self._routed(self._encode([self._interrupted(span)]))
        )
        self._journalled.update(runs)

    def _interrupted(self, span: "ReadableSpan") -> Record:
        record = self._pipeline.record_of(span)
        record.attributes.update(self._intake.attached.get(span.context.span_id, ()))
        if not record.end:
            record.end = max(time.time_ns(), record.start)
            record.status, record.message = ERROR, "interrupted"
            record.attributes |= {attr.RUN_OUTCOME: "interrupted", attr.ERROR_TYPE: "interrupted"}
        return record
