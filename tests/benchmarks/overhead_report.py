"""overhead.py's results as Markdown: {workload: {library: [one dict for each round]}}."""

from statistics import median, quantiles

from overhead_workloads import LONGEST_RUN
from peers import LIBRARIES, PARTS, PEERS

MOST_ADDED_ON_LONGEST_RUN = 0.05
MOST_GROWTH_IN_BYTES = 1.05


def report(results):
    ratios = [row for workload in results for row in _ratio_rows(workload, results)]
    measured = {name for found in results.values() for name in found} - PARTS.keys()
    names = [name for name in LIBRARIES if name in measured]
    parts = [row for workload, found in results.items() if (row := _parts_row(workload, found))]
    details = [
        [workload.title, _bare(workload, found), *(_cell(workload, found.get(n)) for n in names)]
        for workload, found in results.items()
    ]
    return "\n\n".join(
        [
            _table(["Workload", "spanbrake", "Best peer", "Ratio", "Target", "Met"], ratios),
            _table(["Workload", "Guard", "Spans", "Export", "The target allows"], parts),
            "Added CPU: the median of the rounds ± half their interquartile range, and for runs"
            " the spans and uncompressed bytes exported.",
            _table(["Workload", "Bare client", *names], details),
        ]
    )


def progress(workload, found):
    added = (f"{name} {_time(_median(rounds, 'added'))}" for name, rounds in found.items())
    return f"{workload.title}: {', '.join(added)}"


def _table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _median(rounds, key):
    return median(result[key] for result in rounds)


def _time(seconds):
    if abs(seconds) < 0.002:
        return f"{seconds * 1e6:,.0f} µs"
    return f"{seconds * 1e3:,.{1 if abs(seconds) < 0.1 else 0}f} ms"


def _size(count):
    return f"{count / 1e6:.{2 if count < 1e6 else 1}f} MB"


def _bare(workload, found):
    if workload.kind in ("tool", "set-up"):
        return ""
    return _time(median(_median(rounds, "bare") for rounds in found.values()))


def _cell(workload, rounds):
    if not rounds:
        return ""
    text = _time(_median(rounds, "added"))
    if len(rounds) > 2:
        low, _, high = quantiles([result["added"] for result in rounds], method="inclusive")
        text += f" ± {_time((high - low) / 2)}"
    if workload.is_run:
        text += f", {_median(rounds, 'spans'):.0f} spans, {_size(_median(rounds, 'bytes'))}"
    if workload.kind == "set-up":
        text += f", {_size(_median(rounds, 'memory'))}"
    return text


def _ratio_rows(workload, results):
    found, title = results[workload], workload.title
    if "spanbrake" not in found:
        return
    if workload.size == LONGEST_RUN:
        yield from _longest_run_rows(workload, results)
        return
    yield _compare(title, found, "added", _time, workload.target)
    if workload.bytes_target:
        yield _compare(f"{title}: bytes", found, "bytes", _size, workload.bytes_target)
    if "spanbrake-full" in found:
        yield _compare(f"{title}: full history", found, "added", _time, None, "spanbrake-full")
    if workload.kind == "set-up":
        yield _compare(f"{title}: memory", found, "memory", _size, workload.target)
        yield _compare("Set-up and a first call, delivered", found, "first", _time, None)
        yield _compare("Set-up and a first call: memory", found, "first_memory", _size, None)


def _parts_row(workload, found):
    peers = [_median(found[name], "added") for name in PEERS if name in found]
    if not (peers and found.keys() >= {*PARTS, "spanbrake"}):
        return None
    guard, with_spans, whole = (_median(found[name], "added") for name in (*PARTS, "spanbrake"))
    times = guard, with_spans - guard, whole - with_spans, min(peers) / workload.target
    return [workload.title, *map(_time, times)]


def _compare(title, found, key, show, target, ours="spanbrake"):
    mine = _median(found[ours], key)
    peers = [(_median(found[name], key), name) for name in PEERS if name in found]
    if not peers:
        return [title, show(mine), "", "", "", ""]
    best, name = min(peers)
    row = [title, show(mine), f"{show(best)} ({name})"]
    if min(mine, best) <= 0:
        return [*row, "lost in noise", f"{target}×" if target else "", ""]
    verdict = [f"{target}×", _met(best / mine >= target)] if target else ["", ""]
    return [*row, f"{best / mine:.2f}×", *verdict]


def _longest_run_rows(workload, results):
    rounds = results[workload]["spanbrake"]
    added = _median(rounds, "added")
    share = added / _median(rounds, "bare")
    target = f"under {MOST_ADDED_ON_LONGEST_RUN:.0%}"
    met = _met(share < MOST_ADDED_ON_LONGEST_RUN)
    yield [workload.title, _time(added), "", f"{share:.1%} of bare", target, met]
    for shorter, found in results.items():
        if shorter.name == "run200":
            each = _median(rounds, "bytes") / workload.size
            growth = each / (_median(found["spanbrake"], "bytes") / shorter.size)
            row = [f"{workload.title}: bytes a turn", f"{each:,.0f}", ""]
            yield [*row, f"{growth:.2f}× that of 200", "flat", _met(growth <= MOST_GROWTH_IN_BYTES)]


def _met(met):
    return "yes" if met else "**no**"
