"""The spool on disk, one in memory for when the disk fails, and the count of losses."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from spanbrake_exporter._batches import Batch, join
from spanbrake_exporter.faults import warn_once
from spanbrake_exporter.spool import Lease, Route, Spool, SpoolError

_MOST_BYTES_IN_MEMORY = 64_000_000
_REST_SECONDS = 2.0  # a disk that has failed is left alone for this long

DROP_REASONS = {
    "queue_full": "they ended faster than they could be encoded",
    "spool_full": "the spool is at its size cap (SPANBRAKE_SPOOL_MAX_MB)",
    "rejected": "the destination refused them",
    "too_large": "the destination refuses them as too large even when trimmed",
    "unencodable": "they could not be encoded",
    "exit": "the process ended before they could be sent or saved",
}


class Backlog:
    def __init__(self, home: Path, max_bytes: int) -> None:
        self.disk = Spool(home, max_bytes)
        self.memory = Spool(None, min(max_bytes, _MOST_BYTES_IN_MEMORY))
        self._dropped: Counter[str] = Counter()
        self._unsaved_drops: Counter[tuple[str, str]] = Counter()
        self._unsettled: list[Callable[[], None]] = []
        self._resting_until = 0.0
        self._has_warned = False
        self._lock = threading.RLock()

    def on_disk[T](self, action: Callable[[], T]) -> T | None:
        """The result of ``action``, or None if the disk is not to be had."""
        if time.monotonic() < self._resting_until:
            return None
        try:
            return action()
        except SpoolError as error:
            self._resting_until = time.monotonic() + _REST_SECONDS
            if not self._has_warned:
                self._has_warned = True
                warn_once(
                    f"The spool cannot be used ({error}). Until it can, unsent spans wait in memory"
                    " and are lost if the process ends. SPANBRAKE_HOME chooses another folder."
                )
            return None

    def put(
        self,
        route: Route,
        batches: Sequence[Batch],
        *,
        leased: bool = False,
        closed_runs: Iterable[bytes] = (),
    ) -> Lease:
        routed = [(route, batch) for batch in batches]
        closed = [(route, span_id) for span_id in closed_runs]
        lease = self.on_disk(lambda: self.disk.put(routed, leased=leased, closed_runs=closed))
        if lease is None:
            lease = self.memory.put(routed, leased=leased)
            if closed:
                self._unsettled.append(lambda: self._close_runs(closed))
        if lease.spool.evicted[route.address]:
            self._explain(route.address, "spool_full")
        return lease

    def _close_runs(self, closed: list[tuple[Route, bytes]]) -> None:
        self.disk.put((), closed_runs=closed)

    def lease(self, route: Route, limit: int) -> tuple[list[Batch], Lease] | None:
        return self.memory.lease(route, limit) or self.on_disk(
            lambda: self.disk.lease(route, limit)
        )

    def finish(self, lease: Lease, route: Route, rest: Sequence[Batch] | None) -> None:
        """Replace leased batches by ``rest``, or with None, hand them back as they were."""

        def write() -> None:
            if rest is None:
                lease.spool.release(lease)
            else:
                lease.spool.settle(lease, route, rest)

        try:
            write()
        except SpoolError:
            self._unsettled.append(write)

    def waits(self, route: Route, made_by: float) -> bool:
        if self.memory.waits(route, made_by):
            return True
        on_disk = self.on_disk(lambda: self.disk.waits(route, made_by))
        return self.disk.has_written if on_disk is None else on_disk

    def drop(self, address: str, reason: str, spans: int, detail: str = "") -> None:
        with self._lock:
            is_first = not self._dropped[reason]
            self._dropped[reason] += spans
            self._unsaved_drops[address, reason] += spans
        if is_first:  # a server's words can differ each time
            self._explain(address, reason, detail)

    def dropped(self) -> dict[str, int]:
        evicted = self.disk.evicted.total() + self.memory.evicted.total()
        with self._lock:
            return dict(self._dropped + Counter(spool_full=evicted))

    def catch_up(self, *, at_once: bool = False) -> None:
        """Write to disk what could not be written before, or was not worth a write of its own."""
        if at_once:
            self._resting_until = 0.0
        if self._unsettled or self._unsaved_drops or self.memory.exists():
            self.on_disk(self._catch_up)

    def _catch_up(self) -> None:
        while self._unsettled:
            self._unsettled[0]()
            del self._unsettled[0]
        with self._lock:
            drops = self._unsaved_drops.copy()
        if drops:
            self.disk.count_drops(drops)
            with self._lock:
                self._unsaved_drops -= drops
        for route, *_ in self.memory.depths():
            failed = self.memory.failed_traces()
            while leased := self.memory.lease(route, 500_000):
                batches, lease = leased
                try:
                    self.disk.put([(route, replace(join(batches), failed_traces=failed))])
                except SpoolError:
                    self.memory.release(lease)
                    raise
                self.memory.settle(lease, route)
                failed = frozenset()

    def _explain(self, address: str, reason: str, detail: str = "") -> None:
        because = DROP_REASONS[reason] + (f" ({detail})" if detail else "")
        warn_once(f"Spans for {address} were dropped: {because}. `spanbrake doctor` counts them.")
