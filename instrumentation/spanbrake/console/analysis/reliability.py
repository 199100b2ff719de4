"""How runs fare, in all and by agent, version, environment or period."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from spanbrake.console.analysis.failures import FINISHED, UNDECIDED
from spanbrake.console.text import Currency, duration, percent
from spanbrake_exporter.store import Cohort, Filters, Reader

LABELS = ("agent", "version", "environment")
PERIODS = ("hour", "day", "week")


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


class History:
    """The chosen runs, read once, and summed up in all or by any of ``keys``."""

    def __init__(self, reader: Reader, filters: Filters, keys: Collection[str] = ()) -> None:
        if unknown := set(keys) - {*LABELS, *PERIODS}:
            raise ValueError(
                f"cannot group by {unknown.pop()!r}: use {', '.join(LABELS + PERIODS)}"
            )
        labels = {key if key in LABELS else "quarter_hour" for key in keys}
        self._cohorts = reader.cohorts(filters, by=sorted(labels))

    @property
    def span_ns(self) -> tuple[int, int]:
        """The first and the last start."""
        last = max((cohort.last_start_ns for cohort in self._cohorts), default=0)
        return _first_start(self._cohorts), last

    def total(self) -> Stats:
        return _stats(self._cohorts)

    def by(self, key: str) -> dict[str, Stats]:
        """Stats for each value of one of the keys, in order: versions as they first ran."""
        period_of = cache(lambda quarter: period_name(datetime.fromtimestamp(quarter * 900), key))
        groups: defaultdict[str, list[Cohort]] = defaultdict(list)
        for cohort in self._cohorts:
            name = getattr(cohort, key) if key in LABELS else period_of(cohort.quarter_hour)
            groups[name].append(cohort)
        names = sorted(groups)
        if key == "version":
            names.sort(key=lambda name: _first_start(groups[name]))
        return {name: _stats(groups[name]) for name in names}


def _first_start(cohorts: list[Cohort]) -> int:
    return min((cohort.first_start_ns for cohort in cohorts), default=0)


def _stats(cohorts: list[Cohort]) -> Stats:
    ended = [cohort for cohort in cohorts if cohort.outcome not in UNDECIDED]
    finished = [cohort for cohort in ended if cohort.outcome in FINISHED]
    lost = _joined("costs", [cohort for cohort in ended if cohort.outcome not in FINISHED])
    turns, costs, times = (sorted(_joined(name, ended)) for name in ("turns", "costs", "active_ns"))
    warned, recovering = _sum("warned_runs", ended), _sum("recovery_runs", ended)
    outcomes: Counter[str] = Counter()
    for cohort in cohorts:
        outcomes[cohort.outcome] += len(cohort.costs)
    return Stats(
        runs=outcomes.total(),
        completion_rate=_ratio(len(costs) - len(lost), len(costs)),
        loop_rate=_ratio(_sum("looped_runs", ended), len(costs)),
        turns_median=_percentile(turns, 0.5),
        turns_p95=_percentile(turns, 0.95),
        cost_usd=math.fsum(_joined("costs", cohorts)),
        cost_median_usd=_percentile(costs, 0.5),
        cost_p95_usd=_percentile(costs, 0.95),
        cost_per_failure_usd=_ratio(math.fsum(lost), len(lost)),
        seconds_median=_seconds(_percentile(times, 0.5)),
        seconds_p95=_seconds(_percentile(times, 0.95)),
        cache_hit_ratio=_ratio(_sum("cache_read_tokens", cohorts), _sum("input_tokens", cohorts)),
        warning_rescue_rate=_ratio(_sum("warned_runs", finished), warned),
        recovery_rescue_rate=_ratio(_sum("recovery_runs", finished), recovering),
        warned_runs=warned,
        recovery_runs=recovering,
        cost_incomplete=any(cohort.cost_incomplete for cohort in cohorts),
        outcomes=dict(outcomes.most_common()),
        failures_by_type=dict(Counter(_joined("failure_types", cohorts)).most_common()),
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


def _seconds(nanoseconds: float | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / 1e9


def _sum(field: str, cohorts: list[Cohort]) -> Any:
    return sum(map(attrgetter(field), cohorts))


def _joined(field: str, cohorts: list[Cohort]) -> list[Any]:
    return list(chain.from_iterable(map(attrgetter(field), cohorts)))
