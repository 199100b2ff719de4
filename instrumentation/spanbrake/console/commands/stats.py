"""``spanbrake stats``."""

import argparse
import math
import operator
import re
import time
from dataclasses import dataclass, replace

from spanbrake.console import options
from spanbrake.console.analysis.export import to_json
from spanbrake.console.analysis.reliability import (
    GROUP_METRICS,
    LABELS,
    METRICS,
    PERIODS,
    History,
    Stats,
    change,
    shown,
)
from spanbrake.console.main import CommandError
from spanbrake.console.terminal import Cell, print_json, say, styled, table
from spanbrake.console.text import Currency, percent
from spanbrake.console.views import footnote, name_cell
from spanbrake_exporter.store import Filters, Reader

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_CONDITION = re.compile(r"(\w+?)(_change)?\s*([<>]=?)\s*([-+]?\d*\.?\d+)\s*(%?)")
_EPILOG = f"""\
metrics:
  {", ".join(list(METRICS)[:6])},
  {", ".join(list(METRICS)[6:10])},
  {", ".join(list(METRICS)[10:])}
  With --against, METRIC_change is the difference of a rate, or else the relative change.

examples:
  spanbrake stats --since 30d --by day
  spanbrake stats --since 7d --against previous
  spanbrake stats --fail-if 'completion_rate<95%' --fail-if 'cost_p95_usd>0.50'
  spanbrake stats --agent-version 2 --against 1 --fail-if 'cost_median_usd_change>10%'

The exit code is 1 if a --fail-if condition holds, or if there are no runs to judge."""


@dataclass(frozen=True)
class _Condition:
    text: str
    metric: str
    of_change: bool
    comparison: str
    limit: float

    @classmethod
    def parse(cls, text: str) -> "_Condition":
        if not (match := _CONDITION.fullmatch(text.strip().lower())):
            raise argparse.ArgumentTypeError(f"{text!r} is not like 'completion_rate<95%'")
        metric, of_change, comparison, number, percent_sign = match.groups()
        if metric not in METRICS:
            raise argparse.ArgumentTypeError(f"{metric!r} is not one of {', '.join(METRICS)}")
        limit = float(number) / (100 if percent_sign else 1)
        is_share = METRICS[metric].unit == "share"
        if is_share and abs(limit) > 1:
            raise argparse.ArgumentTypeError(f"{metric} is at most 1, or 100%, not {number}")
        if of_change and limit and not is_share and not percent_sign:
            raise argparse.ArgumentTypeError(f"the change in {metric} is relative: give it in %")
        if percent_sign and not is_share and not of_change:
            raise argparse.ArgumentTypeError(f"{metric} is not a percentage")
        return cls(text, metric, bool(of_change), comparison, limit)

    def breach(self, stats: Stats, baseline: Stats | None) -> str | None:
        """Why the job fails, if it does."""
        if stats.completion_rate is None or (baseline and baseline.completion_rate is None):
            return f"{self.text}: there are no ended runs to judge"
        metric = METRICS[self.metric]
        if metric.unit == "money" and any(s and s.cost_incomplete for s in (stats, baseline)):
            return f"{self.text}: some calls have no price, so the cost is not known"
        if self.of_change and baseline:
            value = change(self.metric, stats, baseline)
        else:
            value = getattr(stats, self.metric)
        # Rounded, so that 19 of 20 is not below 95%.
        if value is None or not _COMPARISONS[self.comparison](
            round(value, 9), round(self.limit, 9)
        ):
            return None
        words = f"{value:+.1%}" if self.of_change else metric.format(value, Currency())
        return f"{self.text}: it is {words}"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by", choices=LABELS + PERIODS, help="add a row for each")
    parser.add_argument(
        "--against",
        metavar="BASELINE",
        help="compare with 'previous', the period of the same length before --since,"
        " or with another version than --agent-version",
    )
    parser.add_argument(
        "--fail-if",
        type=_Condition.parse,
        action="append",
        default=[],
        metavar="CONDITION",
        help="exit with 1 if this holds; costs are in USD; may be repeated",
    )
    options.add_reading(parser)
    parser.epilog = _EPILOG
    parser.formatter_class = argparse.RawDescriptionHelpFormatter


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    filters, currency = options.filters_of(args), options.currency_of(args)
    if not args.against and any(condition.of_change for condition in args.fail_if):
        raise CommandError("a condition on a change needs --against")
    baseline = History(reader, _baseline(filters, args.against)).total() if args.against else None
    history = History(reader, filters, [args.by] if args.by else [])
    stats = history.total()
    groups = history.by(args.by) if args.by else {}
    breaches = [text for test in args.fail_if if (text := test.breach(stats, baseline))]
    if args.json:
        print_json(
            to_json({"total": stats, "groups": groups, "baseline": baseline, "failed": breaches})
        )
    elif not stats.runs:
        options.say_none(reader, filters)
    else:
        names = ("NOW", "BEFORE") if args.against == "previous" else (filters.version, args.against)
        _print_totals(stats, baseline, names, currency)
        if groups:
            _print_groups(args.by, groups, currency)
        footnote("Some calls have no price." if stats.cost_incomplete else "", currency.note)
    for breach in breaches:
        say(styled(f"failed: {breach}", "red"), error=True)
    return 1 if breaches else 0


def _baseline(filters: Filters, against: str) -> Filters:
    if against != "previous":
        if filters.version is None:
            raise CommandError(f"name the version to set beside {against!r} with --agent-version")
        return replace(filters, version=against)
    if filters.since_ns is None:
        raise CommandError("--against previous needs --since")
    length = (filters.until_ns or time.time_ns()) - filters.since_ns
    return replace(filters, since_ns=max(0, filters.since_ns - length), until_ns=filters.since_ns)


def _print_totals(
    stats: Stats, baseline: Stats | None, names: tuple[str | None, str], currency: Currency
) -> None:
    sides = [stats, baseline] if baseline else [stats]
    rows: list[list[Cell]] = [
        [
            metric.label,
            *(shown(name, side, currency) for side in sides),
            _change_cell(name, stats, baseline) if baseline else "",
        ]
        for name, metric in METRICS.items()
    ]
    for title, tallies in (
        ("outcome", [side.outcomes for side in sides]),
        ("failures", [side.failures_by_type for side in sides]),
    ):
        keys = dict.fromkeys(key for tally in tallies for key in tally)
        rows += [[""] * (len(sides) + 2)] if keys else []
        rows += [
            [f"{title}: {name_cell(key)}", *(f"{tally.get(key, 0):,}" for tally in tallies), ""]
            for key in keys
        ]
    table(["", *(f">{name}" for name in names), ">CHANGE"] if baseline else ["", ">", ""], rows)


def _change_cell(name: str, stats: Stats, baseline: Stats) -> Cell:
    moved, metric = change(name, stats, baseline), METRICS[name]
    if not moved or math.isinf(moved):
        return ""
    if metric.unit == "share":
        text = f"{moved * 100:+.1f} points"
    else:
        text = f"{'+' if moved > 0 else '-'}{percent(abs(moved))}"
    direction = moved * metric.better
    return styled(text, "green" if direction > 0 else "red" if direction < 0 else "")


def _print_groups(key: str, groups: dict[str, Stats], currency: Currency) -> None:
    say()
    table(
        [key.upper(), *(f">{header}" for header in GROUP_METRICS.values())],
        (
            [name_cell(name) or "(none)"]
            + [shown(metric, stats, currency) for metric in GROUP_METRICS]
            for name, stats in groups.items()
        ),
    )
