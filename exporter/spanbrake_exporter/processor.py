"""The span processor that takes the place of the stock batch processor and exporter."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from spanbrake_exporter import _langfuse_sdk, _process
from spanbrake_exporter import attributes as attr
from spanbrake_exporter._bell import wait_until
from spanbrake_exporter._intake import Intake
from spanbrake_exporter._records import Record, from_request
from spanbrake_exporter.content import Scrubber
from spanbrake_exporter.destinations import Destination, Langfuse, choose_destinations, configure
from spanbrake_exporter.faults import report_fault, warn_once
from spanbrake_exporter.settings import DESTINATION_NAMES, SPOOL_FILE, Settings

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    from spanbrake_exporter._lane import Waiter

_SAVE_SECONDS = 1.0  # the longest that the application's own SIGTERM handler is kept waiting
_LOAD_SECONDS = 30.0


@dataclass(frozen=True)
class Stats:
    """Counts of spans. ``sent`` and ``dropped`` are this process's; the spool is shared."""

    queued: int = 0  # ended, and not yet encoded
    sent: Mapping[str, int] = field(default_factory=dict)  # by destination name
    dropped: Mapping[str, int] = field(default_factory=dict)  # by reason
    spooled: int = 0  # waiting for this processor's destinations
    spooled_bytes: int = 0
    troubles: Mapping[str, str] = field(default_factory=dict)  # why a destination last failed
    misconfigured: frozenset[str] = frozenset()  # those of them that waiting will not mend


class DurableSpanProcessor(SpanProcessor):
    """Within ``flush_interval`` seconds, each finished span is delivered or on disk.

    ``destinations`` are names ("langfuse", "otlp", "local") or objects; without them, the
    environment chooses. ``docs/delivery.md`` describes the other options.
    """

    def __init__(
        self,
        destinations: Iterable[str | Destination] | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        capture: str | None = None,
        content_destinations: Iterable[str] | None = None,
        environment: str | None = None,
        scrubber: Scrubber | None = None,
        flush_interval: float | None = None,
        exit_timeout: float | None = None,
        spool_max_mb: float | None = None,
    ) -> None:
        self._settings = settings = Settings.resolve(
            destinations=destinations,
            home=home,
            capture=capture,
            content_destinations=content_destinations,
            environment=environment,
            flush_interval=flush_interval,
            exit_timeout=exit_timeout,
            spool_max_mb=spool_max_mb,
        )
        if not isinstance(scrubber, Scrubber | None):
            raise ValueError("scrubber must be a Scrubber; wrap functions as Scrubber([function])")
        chosen = settings.destinations
        configured = configure(choose_destinations(None, ours=True) if chosen is None else chosen)
        _check_content_destinations(settings, configured)
        self.destinations = () if settings.disabled else tuple(configured)
        self._scrubber = scrubber or Scrubber()
        self._is_on = bool(self.destinations)
        self._has_langfuse = any(isinstance(each, Langfuse) for each in self.destinations)
        # By process id, which also notices a fork that ran none of Python's hooks.
        self._intakes: dict[int, Intake] = {}
        self._made_in = os.getpid()
        self._closed_by = 0.0
        self._inherited: list[Intake] = []
        if self._is_on:
            _process.watch(self)
            if os.path.exists(settings.home / SPOOL_FILE):  # noqa: PTH110 (Path.exists can raise)
                self._intake()

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if not self._is_on:
            return
        try:
            intake = self._intakes.get(os.getpid()) or self._intake()
            if intake.lineage is not None:
                intake.lineage.remember(span.context.span_id, span)
            attributes = span.attributes
            is_agent = attributes.get(attr.OPERATION) == "invoke_agent"
            if is_agent and attr.RUN_ID in attributes and span.context.trace_flags.sampled:
                intake.open_run(span.context.span_id, span)
        except Exception:
            report_fault("note the start of a span")

    def _on_ending(self, span: Span) -> None:
        if not (self._has_langfuse and self._is_on and (intake := self._intakes.get(os.getpid()))):
            return
        # Asked for each span, since Langfuse's SDK may be set up at any time after this.
        if span.context.trace_flags.sampled and (projects := _langfuse_sdk.projects_for(span)):
            intake.sent_by_langfuse[span.context.span_id] = projects

    def on_end(self, span: ReadableSpan) -> None:
        try:
            if self._is_on and span.context.trace_flags.sampled:
                (self._intakes.get(os.getpid()) or self._intake()).add(span)
        except Exception:
            report_fault("queue a span")

    def attach(self, span: "trace.Span", attributes: Mapping[str, Any]) -> None:
        """Add attributes to an open span for this processor alone. No other exporter sees them."""
        if self._is_on and span.is_recording():
            self._intake().attach(span.get_span_context().span_id, attributes)

    def submit(self, request: "ExportTraceServiceRequest | list[Record]") -> bool:
        """Export spans made elsewhere. True once they are on disk; False if there is no room."""
        if not self._is_on:
            return not self.destinations
        intake = self._intake()
        worker = intake.worker or intake.ask(lambda it: it, time.monotonic() + _LOAD_SECONDS)
        records = request if isinstance(request, list) else list(from_request(request))
        return worker is not None and worker.submit(records)

    def force_flush(self, timeout_millis: float = 30_000) -> bool:
        """True only if every span that ended before now was delivered, and none was dropped."""
        intake = self._intakes.get(os.getpid())
        if intake is None:
            return True
        if not self._is_on:
            stats = self.stats()
            return not (stats.queued or stats.spooled or stats.dropped)
        deadline = time.monotonic() + timeout_millis / 1000
        waiters = intake.ask(lambda worker: worker.flush(deadline), deadline)
        is_clear = _wait(waiters, deadline)
        if not is_clear:
            # A serverless process may be frozen as soon as this returns.
            intake.ask(lambda worker: worker.save(), deadline)
        return intake.worker is not None and not intake.worker.has_lost_spans() and is_clear

    def shutdown(self) -> None:
        """Deliver or save what is left, within ``exit_timeout``, and remove the exit hooks."""
        self._is_on = False
        timeout = self._settings.exit_timeout
        # A signal can interrupt this and call it again; that call takes up the same deadline.
        deadline = self._closed_by = self._closed_by or time.monotonic() + timeout
        intake = self._intakes.get(os.getpid())
        if intake is not None and not (intake.worker and intake.worker.is_stopped):
            sent_by = deadline - min(timeout / 4, 0.5)  # the rest is kept for the disk
            _wait(intake.ask(lambda worker: worker.begin_to_close(sent_by), sent_by), sent_by)
            if not intake.ask(lambda worker: worker.close(), deadline):
                warn_once(f"Some spans may be lost: {timeout:g} s was too short to save them.")
        _process.unwatch(self)

    def stats(self) -> Stats:
        intake = self._intakes.get(os.getpid())
        if intake is None or intake.worker is None:
            return Stats(queued=len(intake.ended) if intake else 0)
        lanes, backlog = intake.worker.lanes, intake.worker.backlog
        depths = backlog.memory.depths() + (backlog.on_disk(backlog.disk.depths) or [])
        depths = [depth for depth in depths if depth.route in {lane.route for lane in lanes}]
        sent = dict.fromkeys((lane.destination.name for lane in lanes), 0)
        for lane in lanes:
            sent[lane.destination.name] += lane.sent
        troubles = {lane.destination.name: last for lane in lanes if (last := lane.trouble)}
        return Stats(
            queued=len(intake.ended),
            sent=sent,
            dropped=backlog.dropped(),
            spooled=sum(depth.spans for depth in depths),
            spooled_bytes=sum(depth.size for depth in depths),
            troubles={name: last.detail for name, last in troubles.items()},
            misconfigured=frozenset(name for name, last in troubles.items() if last.needs_a_person),
        )

    def _save(self) -> None:
        if self._is_on and (intake := self._intakes.get(os.getpid())):
            deadline = time.monotonic() + min(self._settings.exit_timeout, _SAVE_SECONDS)
            sent_by = deadline - _SAVE_SECONDS / 3
            _wait(intake.ask(lambda worker: worker.flush(sent_by, patience=1), sent_by), sent_by)
            intake.ask(lambda worker: worker.save(), deadline)

    def _intake(self) -> Intake:
        process = os.getpid()
        intake = self._intakes.get(process)
        if intake is None:
            new = Intake(self.destinations, self._settings, self._scrubber)
            intake = self._intakes.setdefault(
                process, new
            )  # atomic; a lock might be inherited held
            if intake is new:
                # A parent's is kept alive, since freeing it would close the parent's connections.
                others = [other for other in list(self._intakes) if other != process]
                self._inherited += map(self._intakes.pop, others)
                if process != self._made_in:  # pools give each child a handler of their own
                    _process.watch_for_sigterm()
                intake.start()
        return intake


def _wait(waiters: "list[Waiter] | None", deadline: float) -> bool:
    if waiters is None:
        return False
    wait_until(lambda: all(waiter.is_answered for waiter in waiters), deadline)
    return all(waiter.is_clear for waiter in waiters)


def _check_content_destinations(settings: Settings, destinations: list[Destination]) -> None:
    known = {*DESTINATION_NAMES, *(destination.name for destination in destinations)}
    for name in set(settings.content_destinations or ()) - known:
        message = (
            f"content_destinations names {name!r}, which is none of {', '.join(sorted(known))}"
        )
        if settings.sources["content_destinations"] == "argument":
            raise ValueError(message)
        warn_once(message)
