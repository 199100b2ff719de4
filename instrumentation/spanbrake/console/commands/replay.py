"""``spanbrake replay``: what the loop detector would have done to recorded runs."""

import argparse
import dataclasses
import pkgutil
import sys
import time
from pathlib import Path
from typing import Any

from spanbrake.console.main import CommandError
from spanbrake.console.replay.files import Reader
from spanbrake.console.replay.runs import Outcome, judge
from spanbrake.console.terminal import Cell, print_json, say, styled, table
from spanbrake.console.text import Currency, percent, plural
from spanbrake.guard.loops import LoopDetector, Thresholds

_PRESETS = {"default": LoopDetector, "exact": LoopDetector.exact, "by-name": LoopDetector.by_name}
_PROGRESS_SECONDS = 2.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="OTLP JSON, Anthropic message lists, or runs with steps; JSON or JSON Lines, or .gz",
    )
    parser.add_argument("--preset", choices=_PRESETS, help="the rules to apply")
    parser.add_argument("--warn-at", type=int, metavar="TRY", help="the try that draws a warning")
    parser.add_argument("--stop-at", type=int, metavar="TRY", help="the try that is stopped")
    parser.add_argument(
        "--polling", action="append", default=[], metavar="TOOL", help="a tool that polls"
    )
    parser.add_argument(
        "--detector", metavar="MODULE:NAME", help="import your own LoopDetector and use that"
    )
    parser.add_argument(
        "--limit", type=int, default=20, metavar="N", help="runs to list (default 20; 0 for all)"
    )
    parser.add_argument("--json", action="store_true", help="print every flagged run as JSON")


def run(args: argparse.Namespace) -> int:
    if args.limit < 0:
        raise CommandError("--limit must be 0 or more")
    detector = _detector(args)
    progress = _Progress()
    reader = Reader(progress.reading, lambda note: say(note, error=True))
    outcomes = []
    for recorded in reader.runs(args.files):
        outcomes.append(judge(recorded, detector.fresh()))
        progress.judged()
    if not outcomes:
        raise CommandError("found no runs: the input has no messages, steps or GenAI spans")
    # A stop in a run that succeeded matters most to someone who is about to enforce.
    flagged = sorted(
        (outcome for outcome in outcomes if outcome.verdict),
        key=lambda o: (o.stopped_at is None, not o.success, -o.saved_usd, -o.saved_calls),
    )
    totals = _totals(outcomes)
    if args.json:
        print_json({"version": 1, "totals": totals, "runs": list(map(dataclasses.asdict, flagged))})
    else:
        _list(flagged, args.limit or len(flagged))
        _summarise(totals)
    return 0


def _detector(args: argparse.Namespace) -> LoopDetector:
    settings: dict[str, Any] = {
        name: value for name in ("warn_at", "stop_at") if (value := getattr(args, name)) is not None
    }
    if args.detector is None:
        tools = dict.fromkeys(args.polling, Thresholds(polling=True))
        try:
            return _PRESETS[args.preset or "default"](tools=tools, **settings)
        except ValueError as error:
            raise CommandError(error) from None
    if settings or args.preset or args.polling:
        raise CommandError("--detector brings its own settings; leave out the other ones")
    sys.path.insert(0, "")
    try:
        detector = pkgutil.resolve_name(args.detector)
    except (ImportError, AttributeError, ValueError) as error:
        raise CommandError(f"cannot import {args.detector}: {error}") from None
    if not isinstance(detector, LoopDetector):
        raise CommandError(f"{args.detector} is not a LoopDetector")
    return detector


class _Progress:
    """A line on stderr every few seconds, so a short replay prints none."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _PROGRESS_SECONDS
        self._runs = 0

    def reading(self, name: str, share: float) -> None:
        if self._is_due():
            say(f"Reading {name}: {percent(share)}", error=True)

    def judged(self) -> None:
        self._runs += 1
        if self._is_due():
            say(f"Replayed {plural(self._runs, 'run')}", error=True)

    def _is_due(self) -> bool:
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + _PROGRESS_SECONDS
        return True


def _totals(outcomes: list[Outcome]) -> dict[str, Any]:
    stopped = [outcome for outcome in outcomes if outcome.stopped_at]
    # Cutting short a run that succeeded saves nothing.
    saving = [outcome for outcome in stopped if not outcome.success]
    return {
        "runs": len(outcomes),
        "calls": sum(outcome.calls for outcome in outcomes),
        "uncompared_calls": sum(outcome.uncompared for outcome in outcomes),
        "cost_usd": sum(outcome.cost_usd for outcome in outcomes),
        "warned": sum(outcome.warned_at is not None for outcome in outcomes),
        "stopped": len(stopped),
        "saved_calls": sum(outcome.saved_calls for outcome in saving),
        "saved_usd": sum(outcome.saved_usd for outcome in saving),
        "successes": sum(outcome.success is True for outcome in outcomes),
        "false_stops": len(stopped) - len(saving),
        "failed_calls": sum(outcome.calls for outcome in outcomes if outcome.success is False),
        "saved_failed_calls": sum(o.saved_calls for o in saving if o.success is False),
    }


def _list(flagged: list[Outcome], limit: int) -> None:
    headers = ["RUN", "ENDED", ">CALLS", ">WARNED AT", ">STOPPED AT", ">SAVED", "RULE", "WHY"]
    table(headers, map(_row, flagged[:limit]))
    if len(flagged) > limit:
        say(styled(f"... and {len(flagged) - limit:,} more; --limit 0 lists all", "dim"))
    if flagged:
        say()


def _row(outcome: Outcome) -> list[Cell]:
    assert outcome.verdict is not None
    saved = ""
    if outcome.stopped_at and not outcome.success:
        saved = plural(outcome.saved_calls, "call")
        saved += f", {Currency().format(outcome.saved_usd)}" if outcome.saved_usd else ""
    return [
        outcome.id,
        styled("succeeded", "red") if outcome.success else "failed" * (outcome.success is False),
        str(outcome.calls),
        str(outcome.warned_at or ""),
        str(outcome.stopped_at or ""),
        saved,
        outcome.verdict.kind,
        outcome.verdict.reason,
    ]


def _summarise(totals: dict[str, Any]) -> None:
    money = Currency().format
    say(
        f"{plural(totals['runs'], 'run')} with {plural(totals['calls'], 'tool call')}: "
        f"{totals['warned']:,} would have been warned and {totals['stopped']:,} stopped."
    )
    if totals["stopped"]:
        cost = f" and {money(totals['saved_usd'])} of {money(totals['cost_usd'])}"
        say(
            f"Saved: {plural(totals['saved_calls'], 'tool call')}{cost * bool(totals['cost_usd'])}."
        )
    if totals["failed_calls"]:
        share = totals["saved_failed_calls"] / totals["failed_calls"]
        say(f"Of the calls in runs that failed, {share:.1%} would have been saved.")
    if totals["successes"]:
        successes = plural(totals["successes"], "run")
        say(f"False stops: {totals['false_stops']:,} of {successes} that succeeded.")
    if totals["uncompared_calls"]:
        calls = plural(totals["uncompared_calls"], "call")
        say(styled(f"Not compared, for lack of arguments or a result: {calls}.", "yellow"))
