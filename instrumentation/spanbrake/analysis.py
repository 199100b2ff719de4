"""The analysis behind the command line and the report, for your own code.

Each function reads the local store. ``home`` defaults as it does for ``instrument()``.
"""

import os
from typing import TypedDict, Unpack

from spanbrake.console.analysis import run as _run
from spanbrake.console.analysis.cost import CacheBreak, Part, Turn
from spanbrake.console.analysis.export import to_json
from spanbrake.console.analysis.failures import FailureGroup, group_failures
from spanbrake.console.analysis.reliability import History, Stats
from spanbrake.console.analysis.run import Explanation, Finding
from spanbrake.console.analysis.selection import Moment, find_run, moment_ns
from spanbrake.console.analysis.timing import Timing, ToolTime
from spanbrake.console.text import Currency
from spanbrake_exporter.settings import Settings
from spanbrake_exporter.store import Failure, Filters, Reader, Run, StoreError

__all__ = [
    "CacheBreak",
    "Currency",
    "Explanation",
    "Failure",
    "FailureGroup",
    "Finding",
    "Part",
    "Run",
    "Stats",
    "StoreError",
    "Timing",
    "ToolTime",
    "Turn",
    "explain",
    "failures",
    "group_failures",
    "runs",
    "stats",
    "stats_by",
    "to_json",
]

_DOLLARS = Currency()


class _Selection(TypedDict, total=False):
    home: str | os.PathLike[str] | None
    since: Moment | None
    until: Moment | None
    environment: str | None
    session: str | None
    agent: str | None
    version: str | None
    outcome: str | None


def runs(*, limit: int | None = None, **where: Unpack[_Selection]) -> list[Run]:
    """Stored runs, newest first."""
    reader, filters = _select(where)
    return reader.runs(filters, limit=limit)


def explain(
    run: str = "last", *, currency: Currency = _DOLLARS, **where: Unpack[_Selection]
) -> Explanation:
    """Where one run's money and time went. Raises LookupError unless ``run`` names just one."""
    reader, filters = _select(where)
    return _run.explain(reader, find_run(reader, run, filters), currency)


def failures(**where: Unpack[_Selection]) -> list[Failure]:
    """Failure records, newest first."""
    reader, filters = _select(where)
    return reader.failures(filters)


def stats(**where: Unpack[_Selection]) -> Stats:
    """Reliability and cost over the chosen runs."""
    return History(*_select(where)).total()


def stats_by(key: str, **where: Unpack[_Selection]) -> dict[str, Stats]:
    """The same for each agent, version, environment, hour, day or week."""
    return History(*_select(where), [key]).by(key)


def _select(where: _Selection) -> tuple[Reader, Filters]:
    if unknown := where.keys() - _Selection.__annotations__:
        known = ", ".join(_Selection.__annotations__)
        raise TypeError(f"{unknown.pop()!r} is not an option: use {known}")
    since, until = where.get("since"), where.get("until")
    filters = Filters(
        None if since is None else moment_ns(since),
        None if until is None else moment_ns(until),
        where.get("environment"),
        where.get("session"),
        where.get("agent"),
        where.get("version"),
        where.get("outcome"),
    )
    return Reader(Settings.resolve(home=where.get("home")).home), filters
