"""How runs fare, in all and by agent, version, environment or period."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from spanbrake.console.analysis.failures import FINISHED, UNDECIDED
from spanbrake.console.text import Currency, duration, percent
from spanbrake_exporter.store import Filters, Reader

LABELS = ("agent", "version", "environment")
PERIODS = ("hour", "day", "week")
_QUARTER_HOUR_NS = 900 * 10**9  # every time zone's offset is a multiple of this


@dataclass(slots=True)
class Stats:
    """Rates and percentiles are over runs that ended and were not cancelled; None with no such."""

    runs: int
    completion_rate: float | None
    loop_rate: float | None
    turns_median: float | None
    turns_p95: float | None
    cost_usd: float
    cost_median_usd: float | None
    cost_p95_usd: float | None
    cost_per_failure_usd: float | None  # the mean cost of a run that did not finish
    seconds_median: float | None  # without waits for people
    seconds_p95: float | None
    cache_hit_ratio: float | None
    warning_rescue_rate: float | None  # of the runs warned of a loop, those that finished
    recovery_rescue_rate: float | None  # of the runs with a recovery, those that finished
    warned_runs: int
    recovery_runs: int
    cost_incomplete: bool
    outcomes: dict[str, int]
    failures_by_type: dict[str, int]


class Metric(NamedTuple):
    label: str
    unit: str  # count, share, money or seconds
    better: int  # 1 if more is better, -1 if less is

    def format(self, value: float | None, currency: Currency, incomplete: bool = False) -> str:
        if value is None:
            return "-"
        forms: dict[str, Callable[[float], str]] = {
            "count": lambda count: f"{count:,.1f}".removesuffix(".0"),
            "share": percent,
            "money": lambda cost: currency.format(cost, incomplete),
            "seconds": duration,
        }
        return forms[self.unit](value)


METRICS = {
    "runs": Metric("runs", "count", 0),
    "completion_rate": Metric("completion rate", "share", 1),
    "loop_rate": Metric("loop rate", "share", -1),
    "turns_median": Metric("turns, median", "count", -1),
    "turns_p95": Metric("turns, 95th percentile", "count", -1),
    "cost_usd": Metric("total cost", "money", 0),
    "cost_median_usd": Metric("cost per run, median", "money", -1),
    "cost_p95_usd": Metric("cost per run, 95th percentile", "money", -1),
    "cost_per_failure_usd": Metric("cost per failed run", "money", -1),
    "seconds_median": Metric("time, median", "seconds", -1),
    "seconds_p95": Metric("time, 95th percentile", "seconds", -1),
    "cache_hit_ratio": Metric("cache hit ratio", "share", 1),
    "warning_rescue_rate": Metric("finished after a loop warning", "share", 1),
    "recovery_rescue_rate": Metric("finished after a recovery", "share", 1),
}
# Those shown for each group, with headings short enough for a terminal.
GROUP_METRICS = {
    "runs": "RUNS",
    "completion_rate": "COMPLETED",
    "loop_rate": "LOOPED",
    "turns_median": "TURNS",
    "turns_p95": "P95",
    "cost_median_usd": "COST",
    "cost_p95_usd": "P95",
    "cost_per_failure_usd": "PER FAILURE",
    "cost_usd": "TOTAL",
}


class _Row(NamedTuple):
    id: str
    agent: str
    version: str
    environment: str
    start_ns: int
    end_ns: int
    paused_seconds: float
    outcome: str
    cost_usd: float
    cost_incomplete: int
    turns: int
    input_tokens: int
    cache_read_tokens: int
    warnings: int
    recoveries: int
    looped: int
    failures: int


class History:
    """The chosen runs, read once and summed up in any number of ways."""

    def __init__(self, reader: Reader, filters: Filters) -> None:
        self._rows = list(map(_Row._make, reader.columns(_Row._fields, filters)))
        self._failure_types = reader.failure_types(filters)

    @property
    def span_ns(self) -> tuple[int, int]:
        """The first and the last start."""
        starts = [row.start_ns for row in self._rows]
        return min(starts, default=0), max(starts, default=0)

    def total(self) -> Stats:
        return self._stats(self._rows)

    def by(self, key: str) -> dict[str, Stats]:
        """Stats for each value of one of LABELS or PERIODS. Periods are local and in order."""
        groups: defaultdict[str, list[_Row]] = defaultdict(list)
        if key in PERIODS:
            name_of = cache(lambda quarter: period_name(datetime.fromtimestamp(quarter * 900), key))
            for row in self._rows:
                groups[name_of(row.start_ns // _QUARTER_HOUR_NS)].append(row)
            names = sorted(groups)
        elif key in LABELS:
            column = _Row._fields.index(key)
            for row in self._rows:
                groups[str(row[column])].append(row)
            first_seen = {name: min(row.start_ns for row in rows) for name, rows in groups.items()}
            names = sorted(groups, key=first_seen.__getitem__ if key == "version" else str)
        else:
            raise ValueError(f"cannot group by {key!r}: use {', '.join(LABELS + PERIODS)}")
        return {name: self._stats(groups[name]) for name in names}

    def _stats(self, rows: list[_Row]) -> Stats:
        ended = [row for row in rows if row.outcome not in UNDECIDED]
        failed = [row for row in ended if row.outcome not in FINISHED]
        warned = [row.outcome in FINISHED for row in ended if row.warnings]
        recovering = [row.outcome in FINISHED for row in ended if row.recoveries]
        turns = sorted([row.turns for row in ended])
        costs = sorted([row.cost_usd for row in ended])
        seconds = sorted([max(0, (r.end_ns - r.start_ns) / 1e9 - r.paused_seconds) for r in ended])
        types = self._failure_types
        return Stats(
            runs=len(rows),
            completion_rate=_ratio(len(ended) - len(failed), len(ended)),
            loop_rate=_ratio(sum([row.looped for row in ended]), len(ended)),
            turns_median=_percentile(turns, 0.5),
            turns_p95=_percentile(turns, 0.95),
            cost_usd=math.fsum([row.cost_usd for row in rows]),
            cost_median_usd=_percentile(costs, 0.5),
            cost_p95_usd=_percentile(costs, 0.95),
            cost_per_failure_usd=_ratio(sum([row.cost_usd for row in failed]), len(failed)),
            seconds_median=_percentile(seconds, 0.5),
            seconds_p95=_percentile(seconds, 0.95),
            cache_hit_ratio=_ratio(
                sum([row.cache_read_tokens for row in rows]),
                sum([row.input_tokens for row in rows]),
            ),
            warning_rescue_rate=_ratio(sum(warned), len(warned)),
            recovery_rescue_rate=_ratio(sum(recovering), len(recovering)),
            warned_runs=len(warned),
            recovery_runs=len(recovering),
            cost_incomplete=any(row.cost_incomplete for row in rows),
            outcomes=_tally([row.outcome for row in rows]),
            failures_by_type=_tally([t for r in rows if r.failures for t in types.get(r.id, ())]),
        )


def shown(name: str, stats: Stats, currency: Currency) -> str:
    """One of METRICS in words."""
    return METRICS[name].format(getattr(stats, name), currency, stats.cost_incomplete)


def period_name(moment: datetime, period: str) -> str:
    """The local hour, day or week (by its Monday) that holds a moment."""
    if period == "week":
        moment -= timedelta(days=moment.weekday())
    return moment.strftime("%Y-%m-%d %H:00" if period == "hour" else "%Y-%m-%d")


def change(name: str, now: Stats, before: Stats) -> float | None:
    """How a metric moved: the difference of two shares, otherwise the relative change."""
    new: float | None = getattr(now, name)
    old: float | None = getattr(before, name)
    if new is None or old is None:
        return None
    if METRICS[name].unit == "share" or new == old:
        return new - old
    return (new - old) / old if old else math.inf


def _percentile(ordered: Sequence[float], share: float) -> float | None:
    """Interpolated between neighbours, as by NumPy and spreadsheets."""
    if not ordered:
        return None
    index, beyond = divmod((len(ordered) - 1) * share, 1)
    low = ordered[int(index)]
    return low + (ordered[int(index) + 1] - low) * beyond if beyond else low


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _tally(values: list[Any]) -> dict[str, int]:
    return dict(Counter(values).most_common())
