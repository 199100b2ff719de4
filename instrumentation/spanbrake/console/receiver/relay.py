"""Takes requests onto the disk, and after a hold marks their spans and passes them on."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import filterfalse
from typing import NamedTuple

from spanbrake.console.receiver.at_rest import for_disk
from spanbrake.console.receiver.inbox import Inbox, InboxError
from spanbrake.console.receiver.marking import RecordMarker
from spanbrake.console.receiver.ordering import Batch, Ordering
from spanbrake.console.receiver.wire import Parsed, Refusal, parse, reread
from spanbrake_exporter import Record
from spanbrake_exporter.faults import report_fault, warn_once
from spanbrake_exporter.store import Reader

_MOST_HELD = 512 << 20  # bytes of memory
_MOST_BEHIND = 5.0  # seconds past the hold; any more, and marking is not keeping up
_MERGED_WEIGHT = 32 << 20  # requests that are due together are passed on as one, up to this
_RETRY_SECONDS = 0.5


class _Waiting(NamedTuple):
    key: int
    due: float
    batch: Batch
    weight: int


class Relay:
    """``submit`` puts spans on disk for their destinations, or returns False if they are full."""

    def __init__(
        self,
        inbox: Inbox,
        submit: Callable[[list[Record]], bool],
        *,
        hold: float,
        capture: str,
    ) -> None:
        self._inbox, self._submit, self._hold = inbox, submit, hold
        self._capture = capture
        self._marker = RecordMarker(with_content=capture != "off")
        self._ordering = Ordering()
        self._waiting: deque[_Waiting] = deque()
        self._weight = 0
        self._stuck = False
        self._intake = threading.Lock()  # one body is parsed at a time, which bounds the memory
        self._lock = threading.Lock()  # for the ordering and the weight
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="spanbrake-relay", daemon=True)

    def start(self, store: Reader) -> None:
        self._marker.resume(store)
        for key, data in self._inbox.left_over():
            self._keep(key, reread(data))
        self._thread.start()

    def accept(self, body: bytes, media_type: str, encoding: str) -> int:
        """Put a request on disk, or raise ``Refusal``. Returns how many spans had no valid ids."""
        with self._intake:
            self._check_room()
            parsed = parse(body, media_type, encoding)
            data = parsed.data if self._capture == "all" else for_disk(parsed.spans, self._capture)
            try:
                key = self._inbox.add(data)
            except InboxError as error:
                warn_once(str(error))
                raise Refusal(503, "the request could not be written to disk") from error
            return self._keep(key, parsed).invalid

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        """Pass on all that is held. What finds no room stays in the inbox for the next start."""
        self._closing.set()
        self._thread.join()

    def _check_room(self) -> None:
        if self._stuck:
            raise Refusal(503, "the spool is full or cannot be written")
        with self._lock:
            behind = self._waiting and time.monotonic() - self._waiting[0].due > _MOST_BEHIND
            if behind or self._weight > _MOST_HELD:
                raise Refusal(503, "spans are coming faster than they can be marked")

    def _keep(self, key: int, parsed: Parsed) -> Batch:
        with self._lock:
            batch = self._ordering.add(filterfalse(self._marker.has_marked, parsed.spans))
            due = time.monotonic() + self._hold
            self._waiting.append(_Waiting(key, due, batch, parsed.weight))
            self._weight += parsed.weight
        return batch

    def _run(self) -> None:
        # Requests gather between passes, and so share their writes to the spool and the store.
        pause = min(max(self._hold / 10, 0.02), 1.0)
        while True:
            began, closing = time.monotonic(), self._closing.is_set()
            due = self._take_due(everything=closing)
            if (due and not self._pass_on(due)) or (closing and not due):
                return
            if sum(waiting.weight for waiting in due) < _MERGED_WEIGHT:
                self._closing.wait(began + pause - time.monotonic())

    def _take_due(self, *, everything: bool) -> list[_Waiting]:
        due: list[_Waiting] = []
        weight, now = 0, time.monotonic()
        with self._lock:
            while self._waiting and weight < _MERGED_WEIGHT:
                if self._waiting[0].due > now and not everything:
                    break
                due.append(self._waiting.popleft())
                weight += due[-1].weight
        return due

    def _pass_on(self, due: list[_Waiting]) -> bool:
        for waiting in due:
            with self._lock:
                released = list(self._ordering.release(waiting.batch))
            for span in released:
                self._marker.mark(span)
        if not self._submit_all([record for waiting in due for record in waiting.batch.records]):
            return False
        try:
            self._inbox.remove(waiting.key for waiting in due)
        except InboxError as error:
            warn_once(f"{error}. Some spans will be sent again at the next start.")
        with self._lock:
            self._weight -= sum(waiting.weight for waiting in due)
        return True

    def _submit_all(self, records: list[Record]) -> bool:
        """In ever smaller parts while they are refused, since the whole may never find room."""
        done, size = 0, len(records)
        while part := records[done : done + size]:
            try:
                taken = self._submit(part)
            except Exception:
                report_fault("pass a span on")
                taken = len(part) == 1  # one that cannot be sent must not hold up the rest
            if taken:
                done, size = done + len(part), 2 * len(part)
                continue
            self._stuck, size = True, max(len(part) // 2, 1)
            if len(part) == 1 and self._closing.wait(_RETRY_SECONDS):
                return False
        self._stuck = False
        return True
