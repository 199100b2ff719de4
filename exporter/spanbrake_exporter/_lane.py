"""Delivery to one destination, on a thread of its own so that it can delay no other."""

import random
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from spanbrake_exporter._backlog import Backlog
from spanbrake_exporter._batches import Batch, halve, join, pack, split, trim
from spanbrake_exporter._bell import Bell
from spanbrake_exporter._process import no_fork
from spanbrake_exporter._transports import Result, Transport, Verdict
from spanbrake_exporter.destinations import Destination
from spanbrake_exporter.faults import logger, warn_once
from spanbrake_exporter.spool import Lease, Route

_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = {Verdict.UNAVAILABLE: 15.0, Verdict.SERVER_ERROR: 5.0}
_MISCONFIGURED_BACKOFF = 60.0
_LOOK_FOR_LEFTOVERS = 5.0  # seconds between looks for what other processes left in the spool
_MOST_FRESH_BYTES = 8_000_000
_ROW_BYTES = 1_000_000  # fewer rows are quicker to save, and the cap drops a row at a time
# Beside a busy application, taking a lease and settling it last far longer than a quick request,
# and a backlog would never shrink. So a quick destination gets several requests from one lease.
_QUICK_SECONDS = 0.25
_MOST_LEASED_BYTES = 5_000_000
_SMALLEST_REQUEST = 16_384
_SERVER_ERRORS_FOR_A_SPAN = 3
# After this many refusals in a row, the destination is taken to refuse everything.
_MOST_REFUSALS = 256

_jitter = random.SystemRandom()  # leaves the application's seeded generator alone


@dataclass
class Waiter:
    """Someone who waits until everything made before now is out of the lane."""

    deadline: float
    patience: float  # the failed attempts to sit through
    made_by: float = field(default_factory=time.time)
    is_clear: bool = False
    is_answered: bool = False


class Lane:
    """A batch is fresh (in memory), flying (being sent) or in the backlog.

    Fresh and flying batches reach the backlog only if ``persist`` finds them still here, so a
    destination that answers promptly costs no disk write.
    """

    def __init__(self, destination: Destination, backlog: Backlog, home: Path) -> None:
        self.destination = destination
        self.route = Route.to(destination)
        self.sent = 0
        self.is_closing = False
        self.trouble: Result | None = None  # if the last attempt failed
        self._backlog = backlog
        self._home = home
        self._transport: Transport | None = None
        self._limit = destination.max_request_bytes
        self._lock = threading.Lock()  # over the next four; never held while sending
        self._fresh: list[Batch] = []
        self._closed_runs: list[bytes] = []
        self._flying: list[Batch] = []  # a request each
        self._lease: Lease | None = None
        self._waiters: list[Waiter] = []
        self._bell = Bell()
        self._is_stopped = False
        self._is_quick = False  # whether the last request was accepted promptly
        self._failures = 0
        self._refusals = 0
        self._retry_at = 0.0
        self._quiet_until = 0.0  # what the server asked for, which not even a flush overrides
        self._look_at = 0.0

    def offer(self, batches: Sequence[Batch], closed_runs: Iterable[bytes] = ()) -> None:
        """``closed_runs`` leave the journal once these batches are accepted or saved."""
        with self._lock:
            self._fresh += batches
            self._closed_runs += closed_runs
            if self._failures or sum(len(batch.body) for batch in self._fresh) > _MOST_FRESH_BYTES:
                self._persist()
        self._bell.ring()

    def persist(self) -> None:
        with self._lock:
            self._persist()

    def _persist(self) -> None:
        if self._flying and self._lease is None:
            closed = [] if self._fresh else self._take_closed_runs()
            self._lease = self._backlog.put(
                self.route, self._flying, leased=True, closed_runs=closed
            )
        if self._fresh or self._closed_runs:
            rows = [join(group) for group in pack(self._fresh, min(self._limit, _ROW_BYTES))]
            self._backlog.put(self.route, rows, closed_runs=self._take_closed_runs())
            self._fresh = []
            self.look()

    def _take_closed_runs(self) -> list[bytes]:
        closed, self._closed_runs = self._closed_runs, []
        return closed

    def look(self) -> None:
        """There is something new in the backlog."""
        self._look_at = 0.0
        self._bell.ring()

    def wait(self, deadline: float, patience: float) -> Waiter:
        waiter = Waiter(deadline, patience)
        self._waiters.append(waiter)
        self._retry_at = 0.0
        self._failures = min(self._failures, 1)
        self._bell.ring()
        return waiter

    def stop(self) -> None:
        self._is_stopped = True
        self._bell.ring()

    def run(self) -> None:
        while not self._is_stopped:
            try:
                pause = self._step()
            except Exception:
                logger.warning("spanbrake could not send to %s.", self.destination, exc_info=True)
                pause = _MISCONFIGURED_BACKOFF
            self._bell.wait(min(pause, 0.05) if self._waiters else pause)
        self._bell.close()
        if self._transport is not None:
            self._transport.close()

    def _step(self) -> float:
        """Send what is next, if anything. Returns the seconds until more is due."""
        self._answer_waiters()
        now = time.monotonic()
        pause = max(self._retry_at, self._quiet_until) - now
        if pause > 0:
            return pause
        is_relayed = not self._take_fresh()
        if is_relayed and (now >= self._look_at or self._waiters):
            self._take_from_backlog()
        if not self._flying:
            return self._look_at - now
        rest: list[Batch] | None = None
        try:
            for number, batch in enumerate(self._flying, 1):
                left = self._deliver(batch, is_relayed)
                if left is not None:
                    rest = left + self._flying[number:]
                if left or not self._may_send_several:
                    break
        finally:
            self._land(rest)
        return 0

    @property
    def _may_send_several(self) -> bool:
        # What is sent and not yet settled when the process ends would be sent again.
        return self._is_quick and not (self.is_closing or self._is_stopped)

    def _deliver(self, batch: Batch, is_relayed: bool) -> list[Batch] | None:
        if len(batch.body) > self._limit and batch.spans > 1:
            return split(batch, self._limit)
        began = time.monotonic()
        result = self._send(batch, is_relayed)
        is_prompt = time.monotonic() - began < _QUICK_SECONDS
        self._is_quick = is_prompt and result.verdict is Verdict.ACCEPTED
        return self._judge(batch, result)

    def _take_fresh(self) -> bool:
        with self._lock:
            if first := next(pack(self._fresh, self._limit), None):
                self._flying, self._fresh = [join(first)], self._fresh[len(first) :]
            return first is not None

    def _take_from_backlog(self) -> None:
        self._look_at = time.monotonic() + _LOOK_FOR_LEFTOVERS
        several = _MOST_LEASED_BYTES if self._may_send_several else 0
        if leased := self._backlog.lease(self.route, max(self._limit, several)):
            self._look_at = 0.0
            batches, lease = leased
            requests = [join(group) for group in pack(batches, self._limit)]
            with self._lock:
                self._flying, self._lease = requests, lease

    def _land(self, rest: list[Batch] | None) -> None:
        with self._lock:
            left = self._flying if rest is None else rest
            lease, self._flying, self._lease = self._lease, [], None
            if lease is not None:
                self._backlog.finish(lease, self.route, rest)
            elif left or (self._closed_runs and not self._fresh):
                closed = [] if self._fresh else self._take_closed_runs()
                self._backlog.put(self.route, left, closed_runs=closed)
            if left:
                self._look_at = 0.0

    def _send(self, batch: Batch, is_relayed: bool) -> Result:
        try:
            if self._transport is None:
                with no_fork():
                    self._transport = self.destination.connect(self._home)
            return self._transport.send(batch.body, relayed=is_relayed)
        except Exception as error:
            logger.debug("Sending to %s raised.", self.destination, exc_info=True)
            return Result(Verdict.SERVER_ERROR, type(error).__name__)

    def _judge(self, batch: Batch, result: Result) -> list[Batch] | None:
        """What is left to send after this result. None is the batch as it was."""
        verdict = result.verdict
        if verdict is Verdict.ACCEPTED:
            rejected = min(result.rejected, batch.spans)
            self.sent += batch.spans - rejected
            self._failures = self._refusals = 0
            self.trouble = None
            return self._drop("rejected", rejected, result) if rejected else []
        if verdict is Verdict.TOO_LARGE:
            return self._shrink(batch, result)
        suspect = replace(batch, refusals=batch.refusals + 1)
        if verdict is Verdict.INVALID:
            self._refusals += 1
            if batch.spans == 1 or self._refusals > _MOST_REFUSALS:
                return self._drop("rejected", batch.spans, result)
            return halve(suspect)
        # A span is blamed for a server error only when the request before it went through.
        is_poison = batch.spans == 1 and batch.refusals >= _SERVER_ERRORS_FOR_A_SPAN
        if verdict is Verdict.SERVER_ERROR and is_poison and self.sent and not self._failures:
            return self._drop("rejected", 1, result)
        self._back_off(result)
        return halve(suspect) if verdict is Verdict.SERVER_ERROR else None

    def _shrink(self, batch: Batch, result: Result) -> list[Batch]:
        half = len(batch.body) // 2
        if batch.spans > 1:
            self._limit = min(self._limit, max(half, _SMALLEST_REQUEST))
            return halve(replace(batch, refusals=batch.refusals + 1))
        trimmed = trim(replace(batch, refusals=batch.refusals + 1), half)
        if len(trimmed.body) < len(batch.body):
            return [trimmed]
        return self._drop("too_large", 1, result)

    def _drop(self, reason: str, spans: int, result: Result) -> list[Batch]:
        self._backlog.drop(self.route.address, reason, spans, result.detail)
        return []

    def _back_off(self, result: Result) -> None:
        if result.verdict is Verdict.MISCONFIGURED:
            pause = _MISCONFIGURED_BACKOFF
            advice = "Check its address and credentials with `spanbrake doctor`. Spans are kept"
        else:
            pause = _FIRST_BACKOFF * 2 ** min(self._failures, 10)
            pause = min(pause, _LONGEST_BACKOFF[result.verdict]) * _jitter.uniform(0.7, 1.0)
            advice = "Spans are kept and will be sent again"
        if self.trouble is None:
            warn_once(f"{self.destination} is not taking spans: {result.detail}. {advice}.")
        self.trouble = result
        self._failures += 1
        now = time.monotonic()
        self._retry_at, self._quiet_until = now + pause, now + result.retry_after
        for waiter in self._waiters:
            waiter.patience -= 1

    def _answer_waiters(self) -> None:
        resumes = max(self._retry_at, self._quiet_until, time.monotonic())
        for waiter in list(self._waiters):
            with self._lock:
                is_here = any(batch.created <= waiter.made_by for batch in self._fresh)
                waiter.is_clear = not (is_here or self._backlog.waits(self.route, waiter.made_by))
            if waiter.is_clear or waiter.patience <= 0 or resumes >= waiter.deadline:
                self._waiters.remove(waiter)
                waiter.is_answered = True
