"""Checks on the settings, destinations and spool, each with the next step if it fails."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from spanbrake_exporter._backlog import DROP_REASONS
from spanbrake_exporter._transports import Verdict
from spanbrake_exporter.destinations import (
    Destination,
    Langfuse,
    Local,
    Otlp,
    choose_destinations,
    configure,
)
from spanbrake_exporter.settings import Settings
from spanbrake_exporter.spool import Depth, Drop, Route, Spool
from spanbrake_exporter.store import Reader, StoreError

_STALE_SECONDS = 60  # a healthy process clears its backlog well within this
_RECENT_SECONDS = 24 * 3600

_AFTER_A_DROP = {
    "queue_full": "Sample fewer traces, or spread the work over more processes.",
    "spool_full": "Restore the destination sooner, or raise SPANBRAKE_SPOOL_MAX_MB.",
    "rejected": "The application's log has the destination's own words.",
    "too_large": "Raise the destination's limit on request size.",
    "unencodable": "Set the `spanbrake` logger to DEBUG to see which value is at fault.",
    "exit": "Point SPANBRAKE_HOME at a folder that can be written.",
}


@dataclass(frozen=True)
class Check:
    subject: str
    status: Literal["ok", "note", "fault"]
    detail: str
    next_step: str = ""


def destinations_in_force(settings: Settings) -> list[Destination]:
    """What a process in this environment sends to when it runs its own provider."""
    chosen = settings.destinations
    return configure(choose_destinations(None, ours=True) if chosen is None else chosen)


def open_spool(settings: Settings) -> Spool:
    return Spool(settings.home, int(settings.spool_max_mb * 1e6))


def check_destinations(destinations: list[Destination], home: Path) -> list[Check]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda destination: _check(destination, home), destinations))


def _check(destination: Destination, home: Path) -> Check:
    if not isinstance(destination, Otlp):
        return _check_store(home)
    name, address = destination.name, destination.address
    try:
        with closing(destination.connect(home)) as transport:
            result = transport.send(b"")  # a request with no spans, which leaves nothing behind
    except Exception as error:  # its text may quote a proxy's password
        detail = f"{address}: no request could be made ({type(error).__name__})"
        return Check(name, "fault", detail, "Check HTTP_PROXY, HTTPS_PROXY and the certificates.")
    if result.verdict is Verdict.ACCEPTED:
        return Check(name, "ok", f"{address} accepts requests")
    detail = f"{address}: {result.detail}"
    if result.verdict is Verdict.INVALID:
        return Check(name, "note", detail, "It answers, but not to a request with no spans.")
    if isinstance(destination, Langfuse):
        where = "LANGFUSE_BASE_URL"
        keys = "LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY, and that the region is the project's"
    else:
        where = "OTEL_EXPORTER_OTLP_ENDPOINT and _PROTOCOL (by custom, gRPC is 4317 and HTTP 4318)"
        keys = "OTEL_EXPORTER_OTLP_HEADERS"
    if result.needs_a_person:
        return Check(name, "fault", detail, f"Check {keys}; then {where}.")
    return Check(name, "fault", detail, f"Check that it is running and reachable; then {where}.")


def _check_store(home: Path) -> Check:
    try:
        return Check("local", "ok", f"runs stored: {Reader(home).count()}")
    except StoreError as error:
        return Check("local", "fault", str(error), "Move the file away, or set SPANBRAKE_HOME.")


def check_home(home: Path) -> Check:
    nearest = next(folder for folder in (home, *home.parents) if os.path.exists(folder))  # noqa: PTH110
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Check("home", "ok", f"{home} can be written")
    detail = f"{home} cannot be written, so unsent spans are lost when a process ends"
    return Check("home", "fault", detail, _AFTER_A_DROP["exit"])


def check_depth(depth: Depth, destinations: list[Destination]) -> Check:
    route = depth.route
    age = time.time() - depth.oldest
    detail = f"spans waiting for {route.address}: {depth.spans}, the oldest for {age:.0f} s"
    if route in map(Route.to, [*destinations, Local()]):
        status: Literal["note", "fault"] = "fault" if age > _STALE_SECONDS else "note"
        return Check("spool", status, detail, "Run `spanbrake flush --wait`.")
    if route.address in (destination.address for destination in destinations):
        step = "They were saved under other credentials. If the account is the same, run"
        return Check("spool", "fault", detail, f"{step} `spanbrake flush --adopt`.")
    step = "Run `spanbrake flush` with the variables of the process that sent there."
    return Check("spool", "fault", detail, step)


def check_drop(drop: Drop) -> Check:
    detail = f"spans dropped for {drop.address}: {drop.spans}, because {DROP_REASONS[drop.reason]}"
    is_recent = time.time() - drop.last < _RECENT_SECONDS
    return Check("drops", "fault" if is_recent else "note", detail, _AFTER_A_DROP[drop.reason])
