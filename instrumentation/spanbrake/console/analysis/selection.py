"""Choosing runs from what a user typed."""

import re
import time
from datetime import date, datetime, timedelta

from spanbrake_exporter.store import Filters, Reader, Run

type Moment = str | datetime | timedelta

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_AGO = re.compile(r"(\d+(?:\.\d+)?) *([a-z]+?)s?(?: ago)?")


def moment_ns(moment: Moment) -> int:
    """A time ago (90m, 12h, 7d, 2w), today, yesterday or an ISO 8601 time, local by default."""
    if isinstance(moment, str):
        moment = _parse(moment)
    if isinstance(moment, timedelta):
        seconds = time.time() - moment.total_seconds()
    else:
        seconds = moment.timestamp()
    return min(max(0, int(seconds * 1e9)), 2**63 - 1)


def _parse(text: str) -> datetime | timedelta:
    word = text.strip().lower()
    if word in ("today", "yesterday"):
        day = date.today() - timedelta(days=word == "yesterday")
        return datetime(day.year, day.month, day.day)
    try:
        if ago := _AGO.fullmatch(word):
            for unit, seconds in _UNITS.items():
                if unit.startswith(ago[2]):
                    return timedelta(seconds=float(ago[1]) * seconds)
        return datetime.fromisoformat(word.upper())
    except (ValueError, OverflowError):
        raise ValueError(
            f"{text!r} is not a time. Use 90m, 12h, 7d, 2w, today, yesterday,"
            " or year first, as in 2026-03-01 or 2026-03-01T14:30."
        ) from None


def find_run(reader: Reader, name: str, filters: Filters) -> Run:
    """The run that ``name`` means: "last", or the start of a run id or trace id."""
    name = name.strip()
    if name.lower() == "last":
        runs = reader.runs(filters, limit=1)
        if not runs:
            raise LookupError(f"no run {'matches' if reader.count() else 'is'} in {reader.path}")
        return runs[0]
    runs = (reader.find(name) or reader.find(name.lower())) if name else []
    if not runs:
        raise LookupError(f"no run in {reader.path} has an id that starts with {name!r}")
    if len(runs) > 1:
        raise LookupError(f"{name!r} could mean {' or '.join(run.id for run in runs)}")
    return runs[0]
