"""One thread and one connection for each store, however many questions wait on it."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from spanbrake.approvals.records import (
    Decision,
    Request,
    StoreError,
    UnknownRequest,
    report_store_fault,
)
from spanbrake.approvals.store import Store
from spanbrake.approvals.waiter import Waiter, stop_tracing_here

_POLL_EVERY = 0.25
_RETRY_EVERY = 1.0
_BATCH = 200
_IDLE_FOR = 2.0  # a run that has asked once often asks again
_PRUNE_EVERY = 3600.0

_lock = threading.Lock()
_watchers: dict[Path | str, "_Watcher"] = {}
_inherited: list[object] = []


def attend(place: Path | str, waiter: Waiter) -> None:
    """Have the store's watcher look at a waiter now: it is new, or something happened to it."""
    with _lock:
        watcher = _watchers.get(place)
        if watcher is None:
            watcher = _Watcher(place)
            threading.Thread(target=watcher.run, name="spanbrake-approvals", daemon=True).start()
            _watchers[place] = watcher
        watcher.due[waiter] = None
        watcher.woken.set()


def place_of(request_id: str) -> Path | str | None:
    """The store of a request that this process is waiting for."""
    with _lock:
        return next((p for p, watcher in _watchers.items() if request_id in watcher.watched), None)


class _Watcher:
    def __init__(self, place: Path | str) -> None:
        self.woken = threading.Event()
        self.due: dict[Waiter, None] = {}  # an ordered set, under the lock
        self.watched: Counter[str] = Counter()
        self._place = place
        self._store: Store | None = None
        self._waiting: dict[Waiter, str] = {}
        self._next_poll = self._next_prune = 0.0
        self._failing = False

    def run(self) -> None:
        stop_tracing_here()
        try:
            while (due := self._next_batch()) is not None:
                self._serve(due)
        finally:
            with _lock:
                if _watchers.get(self._place) is self:
                    del _watchers[self._place]
            self._disconnect()

    def _next_batch(self) -> list[Waiter] | None:
        self.woken.wait(self._next_poll - time.monotonic() if self._waiting else _IDLE_FOR)
        with _lock:
            self.woken.clear()
            due, self.due = list(self.due), {}
            if due or self._waiting:
                return due
            del _watchers[self._place]
            return None

    def _serve(self, due: list[Waiter]) -> None:
        # A connection that has sat idle may be dead, so one that we had gets a second try.
        for last_try in (False, True) if self._store else (True,):
            try:
                self._round(due)
            except Exception as error:
                self._disconnect()
                if last_try:
                    self._outage(due, error)
            else:
                self._failing = False
                return

    def _round(self, due: list[Waiter]) -> None:
        store = self._store = self._store or Store(self._place)
        for some in _in_batches(one for one in due if not (one.request or one.future.done())):
            self._open(store, some)
        changed = {waiter: waiter.request.id for waiter in due if waiter.request}
        if self._failing or time.monotonic() >= self._next_poll:
            pending, now = store.still_pending(self.watched), time.time()
            for waiter, request_id in self._waiting.items():
                if self._failing or request_id not in pending or now >= waiter.deadline:
                    changed[waiter] = request_id
            self._next_poll = time.monotonic() + _POLL_EVERY
        for some in _in_batches(one for one in changed if one.abandoned or not one.future.done()):
            with store.batch():
                decisions = [_advance(store, waiter, changed[waiter]) for waiter in some]
            for waiter, decision in zip(some, decisions, strict=True):
                if decision:
                    self._finish(waiter, decision)
        if time.monotonic() >= self._next_prune:
            self._next_prune = time.monotonic() + _PRUNE_EVERY
            with suppress(StoreError):  # a role that may not delete can still ask
                store.prune()

    def _open(self, store: Store, waiters: list[Waiter]) -> None:
        opened: dict[Waiter, Request | Decision] = {}
        ids: set[str] = set()
        with store.batch():
            for waiter in waiters:
                opened[waiter] = found = (
                    Decision(None, "store_failed")
                    if waiter.abandoned
                    else waiter.open(store, lambda one: one in self.watched or one in ids)
                )
                if isinstance(found, Request):
                    ids.add(found.id)
        # Nobody hears of a request, and no run of an answer, until it is committed.
        for waiter, found in opened.items():
            if isinstance(found, Decision):
                self._finish(waiter, found)
            else:
                self._waiting[waiter] = found.id
                self.watched[found.id] += 1
                waiter.begin(found, partial(attend, self._place, waiter))

    def _outage(self, due: list[Waiter], error: Exception) -> None:
        """Refuse what could not be stored. What was stored waits on, until its deadline."""
        if not self._failing:
            report_store_fault(error)
        self._failing = True
        self._next_poll = time.monotonic() + _RETRY_EVERY
        for waiter in due:
            if waiter.request is None:
                self._finish(waiter, Decision(None, "store_failed"))
        for waiter, request_id in list(self._waiting.items()):
            if waiter.abandoned or time.time() >= waiter.deadline:
                self._finish(waiter, Decision(request_id, "store_failed"))

    def _finish(self, waiter: Waiter, decision: Decision) -> None:
        if request_id := self._waiting.pop(waiter, None):
            self.watched[request_id] -= 1
            if not self.watched[request_id]:
                del self.watched[request_id]
        if not waiter.future.done():
            waiter.future.set_result(decision)

    def _disconnect(self) -> None:
        if self._store:
            self._store.close()
        self._store = None


def _in_batches(waiters: Iterable[Waiter]) -> Iterator[list[Waiter]]:
    rest = iter(waiters)
    while some := list(islice(rest, _BATCH)):
        yield some


def _advance(store: Store, waiter: Waiter, request_id: str) -> Decision | None:
    try:
        return waiter.advance(store, request_id)
    except UnknownRequest:  # someone emptied the store
        return Decision(request_id, "store_failed")


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    # Kept alive, because closing the parent's connections from here would break them there.
    _inherited.extend(_watchers.values())
    _watchers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
