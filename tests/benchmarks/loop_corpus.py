"""Score the loop detector on recorded runs whose outcome is known.

Usage: python tests/benchmarks/loop_corpus.py DIRECTORY [--leave-one-out]

DIRECTORY holds *.jsonl.gz files in the format of docs/loops.md, each run with a "source" and a
"success". A false stop is a stop in a run that succeeded. Saved is the share of the calls in
failed runs that come at or after the stop.
"""

import argparse
import gzip
import itertools
import json
import time
from collections import Counter, defaultdict
from pathlib import Path

from spanbrake.loops import LoopDetector

ALLOWED_FALSE_STOPS = 4 / 1580
GRID = {
    "stop_at": (5, 6),
    "streak_stop_at": (4, 5, 6),
    "error_stop_at": (4, 5),
    "similar_stop_at": (4, 5, 6, 7),
}


def load(directory):
    runs = []
    for path in sorted(directory.glob("*.jsonl.gz")):
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            runs += map(json.loads, lines)
    return runs


def play(detector, steps):
    """Whether the run is warned, and how many of its calls come at or after a stop."""
    warned = False
    for index, step in enumerate(steps):
        if step.get("user_turn"):
            detector.reset()
        action = detector.check(step["tool"], step["args"]).action
        if action == "stop":
            return warned, len(steps) - index
        warned = warned or action == "warn"
        detector.record(step["tool"], step["args"], step["result"], step["is_error"])
    return warned, 0


def score(detector, runs):
    by_source = defaultdict(Counter)
    for run in runs:
        warned, cut = play(detector.fresh(), run["steps"])
        tally = by_source[run["source"]]
        tally.update(stops=cut > 0, unwarned=cut > 0 and not warned, played=len(run["steps"]) - cut)
        if run["success"]:
            tally.update(successes=1, false_stops=cut > 0, warned=warned)
        else:
            tally.update(calls=len(run["steps"]), saved=cut)
    return by_source


def total(by_source, without=None):
    return sum((tally for source, tally in by_source.items() if source != without), Counter())


def cells(tally):
    saved = tally["saved"] / max(tally["calls"], 1)
    return f"{tally['false_stops']} of {tally['successes']:,} | {saved:.1%}"


def leave_one_out(runs, sources):
    """Choose thresholds on all sources but one, and score them on that one."""
    grid = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    scored = [(settings, score(LoopDetector(**settings), runs)) for settings in grid]
    held_out = Counter()
    print(f"\n| Left out | Chosen {', '.join(GRID)} | False stops there | Saved there |")
    print("|---|---|---|---|")
    for source in sources:

        def merit(entry, source=source):
            rest = total(entry[1], without=source)
            excess = rest["false_stops"] - round(ALLOWED_FALSE_STOPS * rest["successes"])
            return -max(excess, 0), rest["saved"], sum(entry[0].values())

        settings, by_source = max(scored, key=merit)
        held_out += by_source[source]
        print(
            f"| {source} | {', '.join(map(str, settings.values()))} | {cells(by_source[source])} |"
        )
    print(f"| All, each held out | | {cells(held_out)} |")


def main():
    parser = argparse.ArgumentParser(description="Score the loop detector on recorded runs.")
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--leave-one-out", action="store_true", help="also tune without each source"
    )
    options = parser.parse_args()
    runs = load(options.directory)
    if not runs:
        parser.error(f"no *.jsonl.gz runs in {options.directory}")

    print("| Detector | False stops | Saved | Without InterCode: false stops | Saved |")
    print("|---|---|---|---|---|")
    for name, detector in {
        "default": LoopDetector(),
        "exact": LoopDetector.exact(),
        "by name": LoopDetector.by_name(),
    }.items():
        found = score(detector, runs)
        print(f"| {name} | {cells(total(found))} | {cells(total(found, 'intercode'))} |")

    start = time.process_time()
    found = score(LoopDetector(), runs)
    elapsed, everything = time.process_time() - start, total(found)
    print("\n| Source | False stops | Saved | Successful runs warned |\n|---|---|---|---|")
    for source, tally in found.items():
        print(f"| {source} | {cells(tally)} | {tally['warned']} |")
    print(f"\n{everything['unwarned']} of {everything['stops']} stops came with no warning.")
    print(f"{elapsed / everything['played'] * 1e6:.1f} µs for each check and record.")
    if options.leave_one_out:
        leave_one_out(runs, list(found))


if __name__ == "__main__":
    main()
