"""What the overview and the list of failures show."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from typing import Any

from spanbrake.console.analysis.context import Cause, Shares
from spanbrake.console.analysis.cost import ranked
from spanbrake.console.analysis.failures import FailureGroup
from spanbrake.console.analysis.reliability import (
    GROUP_METRICS,
    LABELS,
    METRICS,
    History,
    Stats,
    period_name,
    shown,
)
from spanbrake.console.analysis.run import Explanation, Finding
from spanbrake.console.analysis.tree import tone_of
from spanbrake.console.report.detail import cost_bars, finding_row, name
from spanbrake.console.text import Currency, local_time, plural
from spanbrake_exporter.store import Run

_MOST_FINDINGS, _MOST_ROWS, _MOST_PERIODS = 6, 100, 120
_HOUR_NS = 3600 * 10**9


class Digest:
    """Findings and causes of cost, added up over the runs that the page holds."""

    def __init__(self) -> None:
        self.causes: Shares = defaultdict(float)
        self.findings: defaultdict[tuple[str, str], list[tuple[Finding, Run]]] = defaultdict(list)

    def add(self, found: Explanation) -> None:
        for part in found.by_cause:
            self.causes[Cause(part.kind, part.name)] += part.cost_usd
        for finding in found.findings:
            if finding.kind not in ("failure", "loop") or found.run.outcome != "loop":
                self.findings[finding.kind, finding.subject].append((finding, found.run))


def overview(
    history: History, total: Stats, groups: list[FailureGroup], digest: Digest, currency: Currency
) -> dict[str, Any]:
    def figure(metric: str, stats: Stats = total) -> str:
        return shown(metric, stats, currency)

    def rows(stats_by: dict[str, Stats]) -> list[list[str]]:
        return [
            [name(key) or "(none)", *(figure(metric, stats) for metric in GROUP_METRICS)]
            for key, stats in list(stats_by.items())[-_MOST_ROWS:]
        ]

    period, trend = _trend(history)
    tables = {key: history.by(key) for key in LABELS}
    return {
        "tiles": [
            ["Runs", figure("runs"), plural(sum(total.failures_by_type.values()), "failure")],
            ["Completed", figure("completion_rate"), f"{figure('loop_rate')} looped"],
            [
                "Total cost",
                figure("cost_usd"),
                f"{figure('cache_hit_ratio')} of input from cache",
            ],
            ["Median cost", figure("cost_median_usd"), f"p95 {figure('cost_p95_usd')}"],
            ["Median time", figure("seconds_median"), f"p95 {figure('seconds_p95')}"],
            ["Median turns", figure("turns_median"), f"p95 {figure('turns_p95')}"],
        ],
        "rescues": [
            [METRICS[metric].label, f"{figure(metric)} of {plural(count, 'run')}"]
            for metric, count in (
                ("warning_rescue_rate", total.warned_runs),
                ("recovery_rescue_rate", total.recovery_runs),
            )
            if count
        ],
        "period": period,
        "trend": [_point(key, stats, currency) for key, stats in trend.items()],
        "findings": _top_findings(groups, digest, currency),
        "causes": cost_bars(ranked(digest.causes), currency),
        "headers": [METRICS[metric].label for metric in GROUP_METRICS],
        "tables": {
            **{key: rows(stats) for key, stats in tables.items() if any(stats)},
            period: rows({key: stats for key, stats in trend.items() if stats}),
        },
    }


def _trend(history: History) -> tuple[str, dict[str, Stats | None]]:
    """The latest periods, with those in which nothing ran."""
    first, last = history.span_ns
    hours = (last - first) / _HOUR_NS
    period, step = ("hour", 1) if hours < 48 else ("day", 24) if hours < 90 * 24 else ("week", 168)
    found = history.by(period)
    end = datetime.fromtimestamp(last // 10**9)
    count = min(_MOST_PERIODS, max(7, int(hours / step) + 2)) if found else 0
    moments = (end - timedelta(hours=step * back) for back in reversed(range(count)))
    names = [period_name(moment, period) for moment in moments]
    return period, {key: found.get(key) for key in names}


def _point(key: str, stats: Stats | None, currency: Currency) -> dict[str, Any]:
    if not stats:
        return {"label": key}
    tones: defaultdict[str, int] = defaultdict(int)
    for outcome, count in stats.outcomes.items():
        tones[tone_of(outcome)] += count
    costs = {"cost": stats.cost_usd, "median": stats.cost_median_usd, "p95": stats.cost_p95_usd}
    return {
        "label": key,
        **tones,
        **{field: cost and cost * currency.factor for field, cost in costs.items()},
        "completion": stats.completion_rate,
        "loops": stats.loop_rate,
    }


def _top_findings(
    groups: list[FailureGroup], digest: Digest, currency: Currency
) -> list[dict[str, Any]]:
    candidates = []
    for group in groups[:3]:
        if group.ended_runs:
            where = f" in {group.tool}" if group.tool else ""
            runs = plural(group.ended_runs, "run")
            what = "a loop" if group.type == "loop" else f"a failure ({group.type})"
            text = f"{runs} ended on {what}{where}, after {currency.format(group.lost_usd)}."
            kind = "loop" if group.type == "loop" else "failure"
            finding = Finding(kind, group.tool, text, group.lost_usd, group.latest.span_id)
            candidates.append((group.lost_usd, finding, group.latest.run_id, group.latest.reason))
    for (kind, _), alike in digest.findings.items():
        if kind != "failure":
            finding, run = max(alike, key=lambda pair: pair[0].cost_usd)
            cost = sum(one.cost_usd for one, _ in alike)
            others = f", and {plural(len(alike) - 1, 'other')} here" if len(alike) > 1 else ""
            note = f"A run of {run.agent}{others}."
            candidates.append((cost, finding, run.id, note))
    candidates.sort(key=lambda candidate: -candidate[0])
    rows = []
    kinds: Counter[str] = Counter()
    for _, finding, run_id, note in candidates:
        kinds[finding.kind] += 1
        if kinds[finding.kind] <= 2:  # so that one kind does not crowd out the others
            rows.append({**finding_row(finding), "run": run_id, "note": name(note, 200)})
    return rows[:_MOST_FINDINGS]


def failure_rows(groups: list[FailureGroup], currency: Currency) -> dict[str, Any]:
    rows = [
        {
            "type": name(group.type),
            "tone": "bad" if group.ended_runs else "warn",
            "tool": name(group.tool),
            "why": name(": ".join(filter(None, (group.error_type, group.latest.reason))), 300),
            "count": f"{group.count:,}",
            "runs": f"{group.runs:,}",
            "finished": f"{group.finished_runs:,}",
            "lost": currency.format(group.lost_usd),
            "last": local_time(group.latest.time_ns, "%Y-%m-%d %H:%M"),
            "run": group.latest.run_id,
            "span": group.latest.span_id,
        }
        for group in groups[:_MOST_ROWS]
    ]
    more = f"These are the costliest {_MOST_ROWS} of {len(groups):,} groups."
    return {"rows": rows, "leftOut": more if len(groups) > _MOST_ROWS else ""}
