"""``spanbrake doctor``: the settings in force, and whether spans can get out."""

import argparse
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from spanbrake.console.options import add_home, home_of
from spanbrake.console.terminal import print_json, say, styled, table
from spanbrake.console.text import size
from spanbrake_exporter import health
from spanbrake_exporter.destinations import Destination
from spanbrake_exporter.faults import forget_warnings, logger
from spanbrake_exporter.health import Check
from spanbrake_exporter.settings import Settings
from spanbrake_exporter.spool import SpoolError

_STYLES = {"ok": "green", "note": "yellow", "fault": "red"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_home(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.epilog = (
        "Run it with the application's variables. The exit code is 1 if there is a fault."
    )


def run(args: argparse.Namespace) -> int:
    with _warnings() as ignored:
        settings = Settings.resolve(home=None if args.home is None else home_of(args))
        destinations = health.destinations_in_force(settings)
    checks = [Check("settings", "fault", words, "Correct or unset it.") for words in ignored]
    if settings.disabled or not destinations:
        switches = (
            "SPANBRAKE_DISABLED, SPANBRAKE_DESTINATIONS, OTEL_SDK_DISABLED, OTEL_TRACES_EXPORTER"
        )
        checks.append(Check("settings", "note", "nothing is exported", f"See {switches}."))
    checks.append(health.check_home(settings.home))
    checks += health.check_destinations(destinations, settings.home)
    spool = _look_at_spool(settings, destinations, checks)
    shown = _shown(settings, destinations)
    is_healthy = all(check.status != "fault" for check in checks)
    if args.json:
        checked = [asdict(check) for check in checks]
        print_json({"ok": is_healthy, "settings": shown, "spool": spool, "checks": checked})
    else:
        _print(shown, checks)
    return 0 if is_healthy else 1


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect what an application would only log."""
    said: list[str] = []

    def collect(record: logging.LogRecord) -> bool:
        said.append(record.getMessage())
        return False

    forget_warnings()
    logger.addFilter(collect)
    try:
        yield said
    finally:
        logger.removeFilter(collect)


def _look_at_spool(
    settings: Settings, destinations: list[Destination], checks: list[Check]
) -> dict[str, Any] | None:
    spool = health.open_spool(settings)
    try:
        depths, drops = spool.depths(), spool.drops()
    except SpoolError as error:
        checks.append(
            Check("spool", "fault", str(error), "Upgrade spanbrake, or move the file away.")
        )
        return None
    used = sum(depth.size for depth in depths)
    fullness = f"{size(used)} of {size(settings.spool_max_mb * 1e6)} in use" if used else "empty"
    checks.append(Check("spool", "ok", fullness))
    checks += [health.check_depth(depth, destinations) for depth in depths]
    checks += map(health.check_drop, drops)
    return {
        "spans": sum(depth.spans for depth in depths),
        "bytes": used,
        "oldest_seconds": max(
            (round(time.time() - depth.oldest) for depth in depths), default=None
        ),
        "drops": [drop._asdict() for drop in drops],
    }


def _shown(settings: Settings, destinations: list[Destination]) -> dict[str, dict[str, Any]]:
    values = {name: getattr(settings, name) for name in settings.sources}
    values["home"] = str(settings.home)
    values["destinations"] = [destination.name for destination in destinations]
    if settings.approvals_url:  # the rest may hold a password, in more than one place
        scheme, is_url, _ = settings.approvals_url.partition("://")
        values["approvals_url"] = f"{scheme}://..." if is_url else "..."
    sources = dict(settings.sources)
    if settings.destinations is None and values["destinations"] != ["local"]:
        sources["destinations"] = "LANGFUSE_* and OTEL_* variables"
    return {name: {"value": value, "source": sources[name]} for name, value in values.items()}


def _print(shown: dict[str, dict[str, Any]], checks: list[Check]) -> None:
    rows = [(name, _words(each["value"]), each["source"]) for name, each in shown.items()]
    table(["SETTING", "VALUE", "FROM"], rows)
    say()
    lines: list[tuple[object, ...]] = []
    for check in checks:
        lines.append((styled(check.status, _STYLES[check.status]), check.subject, check.detail))
        if check.next_step:
            lines.append(("", "", styled(check.next_step, "bold")))
    table(["", "", ""], lines)


def _words(value: object) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(value) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "not set" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
