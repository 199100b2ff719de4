"""``instrument()``, ``flush()`` and ``shutdown()``."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from spanbrake.guard.budget import is_amount
from spanbrake.guard.classify import Rule
from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector
from spanbrake.runtime import hooks, pairs, state, warnings
from spanbrake.runtime.checks import require, require_callback, require_each
from spanbrake.runtime.unread import finish_unread
from spanbrake.tracing.metrics import Metrics
from spanbrake.tracing.pipeline import Pipeline
from spanbrake.tracing.prices import Price, Prices
from spanbrake.tracing.recorder import Recorder
from spanbrake_exporter.content import Scrubber
from spanbrake_exporter.faults import report_fault
from spanbrake_exporter.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

    from spanbrake.approvals import Approvals

_lock = threading.RLock()
_arguments: dict[str, Any] | None = None  # of the set-up in force


def instrument(
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
    destinations: Sequence[Any] | None = None,
    capture: Literal["off", "failures", "all"] | None = None,
    content_destinations: Sequence[str] | None = None,
    full_history: bool | None = None,
    scrubbers: Sequence[Callable[[str], str]] = (),
    environment: str | None = None,
    home: str | os.PathLike[str] | None = None,
    flush_interval: float | None = None,
    prices: Mapping[str, Price] | None = None,
    loops: LoopDetector | None = None,
    approvals: Approvals | None = None,
    failure_rules: Sequence[Rule] = (),
    on_failure: Callable[[FailureRecord], object] | None = None,
    baggage: Sequence[str] = (),
) -> None:
    """Start tracing: join the service's tracer provider, or run a private one until it has one.

    A second call does nothing if it has no arguments or the same ones. With others, it replaces
    the first set-up. ``docs/reference.md`` describes each option and its environment variable.
    """
    global _arguments
    arguments = {name: value for name, value in locals().items() if value not in (None, ())}
    settings = Settings.resolve(
        destinations=destinations,
        capture=capture,
        content_destinations=content_destinations,
        full_history=full_history,
        environment=environment,
        home=home,
        flush_interval=flush_interval,
    )
    require("tracer_provider", tracer_provider, "a TracerProvider", has="get_tracer")
    require("meter_provider", meter_provider, "a MeterProvider", has="get_meter")
    require("loops", loops, "a LoopDetector", has="fresh")
    require("approvals", approvals, "an Approvals", has="ask")
    require_callback("on_failure", on_failure)
    recorder = Recorder(
        capture=settings.capture,
        full_history=settings.full_history,
        prices=Prices(prices),
        loops=loops or LoopDetector(),
        scrubber=Scrubber(require_each("scrubbers", scrubbers, "functions", has="__call__")),
        on_failure=on_failure,
    )
    setup = state.Setup(
        recorder,
        home=settings.home,
        approvals=approvals,
        failure_rules=require_each("failure_rules", failure_rules, "functions", has="__call__"),
        baggage=require_each("baggage", baggage, "names", has="casefold"),
    )
    with _lock:
        if _arguments is not None and arguments in ({}, _arguments):
            return
        shutdown()
        if not settings.disabled:
            recorder.metrics = Metrics(meter_provider, _count_drops)
            setup.pipeline = Pipeline(tracer_provider, settings, recorder)
            setup.must_look = not state.watch_providers()
            # Exit handlers run last first, so this comes before the exporters' flush.
            atexit.register(_end_open_spans)
        state.current, _arguments = setup, arguments
        state.look_for_providers()  # another thread may have set one meanwhile
        if approvals is not None or home is not None:
            _share_approvals(setup)
    hooks.install()


def flush(timeout: float = 10.0) -> bool:
    """Send every finished span, waiting at most ``timeout`` seconds. True if all was delivered."""
    if not is_amount(timeout):
        raise ValueError(f"timeout must be a number of seconds, zero or more, not {timeout!r}")
    pipeline = state.current.pipeline
    try:
        return pipeline is None or pipeline.flush(timeout)
    except Exception:
        report_fault("flush")
        return False


def shutdown() -> None:
    """Send what is left and undo ``instrument()``. Guards inside ``agent`` scopes still hold."""
    global _arguments
    with _lock:
        _end_open_spans()
        atexit.unregister(_end_open_spans)
        warnings.forget()
        was_given = _arguments or {}
        setup, state.current, _arguments = state.current, state.Setup(), None
        if was_given.keys() & {"approvals", "home"}:
            _share_approvals(state.current)
        try:
            if setup.pipeline is not None:
                setup.pipeline.shutdown()
        except Exception:
            report_fault("shut down")


def _end_open_spans() -> None:
    finish_unread()
    pairs.give_up_all()


def _share_approvals(setup: state.Setup) -> None:
    """Let a bare ``decide()`` in the application's own endpoint find the same store."""
    from spanbrake.approvals import set_default

    set_default(setup.approvals, setup.home)


def _count_drops() -> Mapping[str, int]:
    pipeline = state.current.pipeline
    return {} if pipeline is None else pipeline.count_drops()


class Instrumentor:
    """The entry point that ``opentelemetry-instrument`` loads."""

    def instrument(self, **_: object) -> None:
        instrument()

    def uninstrument(self, **_: object) -> None:
        shutdown()
