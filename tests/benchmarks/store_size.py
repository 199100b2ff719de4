"""The commands on a large store, and what a span costs to write.

    python tests/benchmarks/store_size.py [--spans 1000000] [--turns 8] [--home DIR]

Commands run as fresh processes. A --home that already holds a store is reused.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Reader, Store
from support.stored import Recording, failure, request

AGENTS = {
    "support": ["find_customer", "fetch_orders", "search_help"],
    "researcher": ["web_search", "read_page"],
    "billing": ["fetch_invoice", "issue_refund"],
}


def made_up_run(chance, age, turns):
    """``age`` is from 1, four weeks ago, to 0. Later runs fail less."""
    agent = chance.choice(list(AGENTS))
    common = {
        attr.SESSION_ID: f"chat-{chance.randrange(10**5)}",
        attr.ENVIRONMENT: chance.choice(["prod", "prod", "staging"]),
    }
    run = Recording(agent, ago=600 + age * 28 * 86400, common=common)
    outcome, cached, new, results = "completed", 0, 2500, []
    for _ in range(turns - 1):
        run.model(5, 90, read=cached, write=new, results=results, seconds=chance.uniform(0.5, 3))
        tool, size = chance.choice(AGENTS[agent]), int(chance.lognormvariate(7, 1.2))
        more = {attr.TOOL_RESULT_BYTES: size, attr.TOOL_CPU_SECONDS: 0.004}
        if chance.random() < 0.02:
            more |= failure("transient", "the call timed out", run.cost, tool=tool)
            outcome = "recovered"
        run.tool(tool, more, seconds=chance.expovariate(2))
        cached, new, results = cached + new, 90 + size // 4, [(tool, size)]
    run.model(5, 300, read=cached, write=new, results=results)
    ending = {attr.AGENT_VERSION: "1.4" if age > 0.4 else "1.5"}
    if chance.random() < 0.03 + 0.1 * age:
        outcome, tool = "loop", AGENTS[agent][0]
        record = failure("loop", "the same call gave the same result 5 times", run.cost, tool=tool)
        run.tool(tool, {**record, attr.LOOP_ACTION: "stop", attr.LOOP_COUNT: 6})
        ending |= record
    return run.end(outcome, ending)


def fill(home, total, turns):
    chance, store = random.Random(1), Store(home)
    written, seconds = 0, 0.0
    batch = made_up_run(chance, 1, min(1000, total // 20)).spans
    while written < total:
        while len(batch) < 512:
            age = max(0, 1 - (written + len(batch)) / total)
            batch += made_up_run(chance, age, chance.randint(1, 2 * turns - 1)).spans
        message = request(batch)
        started = time.process_time()
        store.write(message)
        seconds += time.process_time() - started
        written, batch = written + len(batch), []
    print(f"write: {seconds / written * 1e6:.0f} µs of CPU a span, in batches of 512")


def timed(home, *words):
    best = (float("inf"), 0.0)
    for _ in range(3):
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        command = [sys.executable, "-m", "spanbrake", *words, "--home", home]
        subprocess.run(command, check=True, capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        best = min(best, (cpu, time.perf_counter() - started))
    return f"{best[0]:5.2f} s CPU  {best[1]:5.2f} s elapsed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=8, help="the mean number in a run")
    parser.add_argument("--home")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home, page = args.home or scratch, Path(scratch, "report.html")
        reader = Reader(home)
        if not reader.path.exists():
            fill(home, args.spans, args.turns)
        spans = sum(run.spans for run in reader.runs())
        print(
            f"{spans:,} spans, {reader.count():,} runs, {reader.path.stat().st_size / 1e6:.0f} MB"
        )
        (longest,) = reader.runs(order="turns", limit=1)
        for name, words in {
            "runs": ["runs"],
            "runs --sort cost": ["runs", "--sort", "cost"],
            "show": ["show"],
            f"show, {longest.turns:,} turns": ["show", longest.id],
            "sessions": ["sessions"],
            "events": ["events"],
            "failures": ["failures"],
            "stats": ["stats"],
            "stats --by day": ["stats", "--by", "day"],
            "report": ["report", "-o", str(page)],
        }.items():
            print(f"{name:20} {timed(home, *words)}", flush=True)
        print(f"the report is {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
