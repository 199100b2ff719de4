"""What the application's threads hand to the worker. Nothing here blocks or loads a library."""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opentelemetry import context

from spanbrake_exporter._bell import Bell, wait_until
from spanbrake_exporter._lineage import Lineage
from spanbrake_exporter._process import THREAD_PREFIX, no_fork, take_no_signals
from spanbrake_exporter.content import Scrubber
from spanbrake_exporter.destinations import Destination, Langfuse
from spanbrake_exporter.faults import report_fault, warn_once
from spanbrake_exporter.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from spanbrake_exporter._worker import Worker

MOST_QUEUED = 131_072
CHUNK = 512  # spans encoded at a time; a queue this long wakes the worker early
_MOST_OPEN_RUNS = 4096
_MOST_ATTACHED = 16_384


class Intake:
    """One process's queue and threads. A forked child gets its own and leaves its parent's be."""

    def __init__(
        self, destinations: Sequence[Destination], settings: Settings, scrubber: Scrubber
    ) -> None:
        self.destinations = destinations
        self.settings = settings
        self.scrubber = scrubber
        self.ended: deque[ReadableSpan] = deque()
        self.overflow = 0
        self.open_runs: dict[int, ReadableSpan] = {}
        self.attached: dict[int, dict[str, Any]] = {}
        self.sent_by_langfuse: dict[int, set[str]] = {}
        self.lineage = Lineage() if any(isinstance(d, Langfuse) for d in destinations) else None
        self.worker: Worker | None = None
        # No lock, because a signal handler may add while the thread that it interrupts does.
        self._jobs: deque[Callable[[Worker], object]] = deque()
        self._bell = Bell()
        self._is_loaded = threading.Event()

    def start(self) -> None:
        # All at once, because no thread can be started while the interpreter shuts down.
        self._start_thread("worker", self._work)
        for index, destination in enumerate(self.destinations):
            self._start_thread(destination.name, self._send, index)

    def add(self, span: "ReadableSpan") -> None:
        waiting = len(self.ended)
        if waiting >= MOST_QUEUED:
            self.overflow += 1
            for notes in (self.open_runs, self.attached, self.sent_by_langfuse):
                notes.pop(span.context.span_id, None)
            return
        self.ended.append(span)
        if waiting == CHUNK:
            self._bell.ring()

    def open_run(self, span_id: int, span: "ReadableSpan") -> None:
        if _make_room(self.open_runs, _MOST_OPEN_RUNS):
            warn_once(
                f"More than {_MOST_OPEN_RUNS:,} runs are open. Should the process die, the oldest "
                "will not show as interrupted. Is an agent scope entered and never left?"
            )
        self.open_runs[span_id] = span

    def attach(self, span_id: int, attributes: Mapping[str, Any]) -> None:
        # Spans that have ended are not abandoned, so they do not count against the bound.
        _make_room(self.attached, _MOST_ATTACHED + len(self.ended))
        self.attached.setdefault(span_id, {}).update(attributes)

    def ask[T](self, job: "Callable[[Worker], T]", deadline: float) -> T | None:
        """The result of ``job`` on the worker's thread, or None if the deadline comes first."""
        results: list[T | None] = []

        def run(worker: "Worker") -> None:
            result = None
            try:
                result = job(worker)
            finally:
                results.append(result)

        self._jobs.append(run)
        self._bell.ring()
        wait_until(lambda: results, deadline)
        return results[0] if results else None

    def _start_thread(self, name: str, target: Callable[..., None], *args: object) -> None:
        starter = threading.get_native_id()

        def run() -> None:
            if threading.get_native_id() != starter:  # a greenlet shares the application's mask
                take_no_signals()
            # Or an instrumented urllib3, grpc or sqlite3 would make a span of each export.
            context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))
            # Made now, so that the Event is not gevent's.
            ident, never = threading.get_ident(), threading.Event()
            target(*args)
            # gevent's patch gives a running thread another id. Ending then prints a traceback,
            # which aborts an interpreter that is shutting down.
            if threading.get_ident() != ident:
                never.wait()

        threading.Thread(target=run, name=THREAD_PREFIX + name, daemon=True).start()

    def _work(self) -> None:
        try:
            with no_fork():
                from spanbrake_exporter._worker import Worker

                self.worker = worker = Worker(self)
        finally:
            self._is_loaded.set()
        while not worker.is_stopped:
            self._bell.wait(0 if self._jobs else worker.due - time.monotonic())
            job = self._jobs.popleft() if self._jobs else Worker.work
            try:
                job(worker)
            except Exception:
                report_fault("export spans")
        self._bell.close()

    def _send(self, index: int) -> None:
        self._is_loaded.wait()
        if self.worker is not None:
            self.worker.lanes[index].run()


def _make_room(entries: dict[int, Any], most: int) -> bool:
    """Forget the oldest quarter at once, which keeps the cost for each entry constant."""
    if len(entries) < most:
        return False
    for key in list(entries)[: most // 4]:
        entries.pop(key, None)
    return True
