"""Putting the page together.

Span text reaches the page only as JSON, which its script shows only as text. Should that ever
fail, the page's own policy lets no other script run and nothing be fetched.
"""

import base64
import hashlib
import json
import time
from functools import cache
from html import escape
from importlib.resources import files
from itertools import chain, zip_longest
from string import Template
from typing import Any, NamedTuple

from spanbrake.console.analysis.failures import FINISHED, FailureGroup, group_failures
from spanbrake.console.analysis.reliability import LABELS, PERIODS, History
from spanbrake.console.analysis.run import explain
from spanbrake.console.report.detail import detail, listing
from spanbrake.console.report.overview import Digest, failure_rows, overview
from spanbrake.console.text import Currency, inert, local_time, plural
from spanbrake_exporter.store import Failure, Filters, Reader, Run

DEFAULT_MAX_RUNS = 200
# Runs are added until either is reached, so that the page builds quickly and opens at once.
_SPANS_PER_RUN_ALLOWED = 150
_BYTES_PER_RUN_ALLOWED = 75_000
_ALL, _DOLLARS = Filters(), Currency()


class Section(NamedTuple):
    """One more tab. ``html`` is trusted as it is; forms in it may post to the page's origin."""

    title: str
    html: str


def build_page(
    reader: Reader,
    filters: Filters = _ALL,
    *,
    currency: Currency = _DOLLARS,
    max_runs: int = DEFAULT_MAX_RUNS,
    extra: Section | None = None,
) -> str:
    """The report. Totals and trends cover every chosen run; at most ``max_runs`` are listed."""
    history = History(reader, filters, LABELS + PERIODS)
    total = history.total()
    failures = reader.failures(filters, content=False)
    groups = group_failures(failures)
    digest = Digest()
    listed: list[Run] = []
    blocks = []
    room = max(max_runs, DEFAULT_MAX_RUNS)
    spans_left, bytes_left = room * _SPANS_PER_RUN_ALLOWED, room * _BYTES_PER_RUN_ALLOWED
    for run in _choose(reader, filters, max_runs, failures, groups):
        if listed and (run.spans > spans_left or bytes_left <= 0):
            continue
        found = explain(reader, run, currency)
        digest.add(found)
        blocks.append(_data_block(f"run-{len(listed)}", detail(found, currency)))
        listed.append(run)
        spans_left -= run.spans
        bytes_left -= len(blocks[-1])
    left_out = ""
    if len(listed) < total.runs:
        left_out = (
            f"This page holds {len(listed):,} of {plural(total.runs, 'run')}: the latest, the"
            " costliest and the latest that failed. Totals, trends and failures cover all of them."
            " To see others, filter, or use `spanbrake show RUN`."
        )
    data = {
        "scope": _scope(filters),
        "made": f"Made {time.strftime('%Y-%m-%d %H:%M %Z')}. {currency.note}".strip(),
        "symbol": currency.symbol,
        "leftOut": left_out,
        "runs": [listing(run, currency) for run in listed],
        "failures": failure_rows(groups, currency),
        "overview": overview(history, total, groups, digest, currency),
    }
    script, script_hash = _script()
    return Template(_asset("page.html")).substitute(
        policy=(
            f"default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'unsafe-inline';"
            " img-src data:; form-action 'self'; base-uri 'none'"
        ),
        style=_asset("page.css"),
        extra_tab=f'<a href="#extra">{escape(extra.title)}</a>' if extra else "",
        extra=extra.html if extra else "",
        data="\n".join([_data_block("data", data), *blocks]),
        script=script,
    )


def _choose(
    reader: Reader, filters: Filters, most: int, failures: list[Failure], groups: list[FailureGroup]
) -> list[Run]:
    """The runs worth listing, most wanted first: by turns the latest, costliest and failed."""
    latest = reader.runs(filters, limit=most + 1)
    if len(latest) <= most:
        return latest
    costliest = reader.runs(filters, limit=most // 4, order="cost")
    failed_ids = dict.fromkeys(
        chain(
            (group.latest.run_id for group in groups[:20]),
            (failure.run_id for failure in failures if failure.run_outcome not in FINISHED),
        )
    )
    failed = [run for run_id in list(failed_ids)[: most // 4] for run in reader.find(run_id)]
    by_turns = chain.from_iterable(zip_longest(latest, costliest, failed))
    return list({run.id: run for run in by_turns if run}.values())[:most]


def _scope(filters: Filters) -> str:
    words = []
    for name, value in vars(filters).items():
        if value is not None:
            shown = local_time(value, "%Y-%m-%d %H:%M") if name.endswith("_ns") else inert(value)
            words.append(f"{name.removesuffix('_ns')} {shown}")
    return " · ".join(words)


def _data_block(name: str, value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="application/json" id="{name}">{text}</script>'


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


@cache
def _script() -> tuple[str, str]:
    """The page's script and its hash. Chart.js comes from the package that carries it."""
    charts = files("chartkick").joinpath("django/static/chartkick/Chart.bundle.js")
    own = [_asset(name) for name in ("parts.js", "run.js", "page.js")]
    script = "\n".join([charts.read_text("utf-8"), '(() => { "use strict";', *own, "})();"])
    return script, base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
