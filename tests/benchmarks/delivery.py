"""What spanbrake's processor and the stock SDK's lose, and cost, when things go wrong.

    python tests/benchmarks/delivery.py [burst] [outage] [kills] [latency] [throughput] [scrubbing]

With no argument all run, which takes about a quarter of an hour.
"""

import argparse
import inspect
import json
import random
import sqlite3
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1]))
from spanbrake_exporter import Scrubber
from support.otlp import Receiver, Reply
from support.tools import clean_env

KINDS = ("spanbrake", "stock")
SENDER = Path(__file__).with_name("delivery_sender.py")


@contextmanager
def sender(variables, *words, home=None):
    with TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [sys.executable, SENDER, *map(str, words)],
            env=clean_env(**variables, SPANBRAKE_HOME=home or folder),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        with process:
            try:
                yield process
            finally:
                process.kill()


def finish(process, then=lambda: None):
    assert process.stdout.readline() == "emitted\n"
    then()
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline())


def arrived(backend):
    return [
        span.span_id.hex()
        for request in list(backend.requests)
        if request.accepted
        for group in request.message.resource_spans
        for scoped in group.scope_spans
        for span in scoped.spans
    ]


def tally(backend, count):
    ids = arrived(backend)
    return f"{count - len(set(ids)):,} of {count:,} lost, {len(ids) - len(set(ids))} twice"


def burst(_):
    for kind in KINDS:
        with Receiver(default=Reply(delay=0.2)) as backend:
            with sender(backend.otlp_env, kind, "burst", 100_000) as process:
                finish(process)
            print(f"burst to a 200 ms backend, {kind}: {tally(backend, 100_000)}")


def outage(options):
    count = 100_000

    def run(kind):
        with Receiver() as backend:
            backend.stop()
            began = time.monotonic()
            with sender(backend.otlp_env, kind, "burst", count, options.outage / count) as process:
                result = finish(process, then=backend.start)
            return (
                f"outage of {time.monotonic() - began:.0f} s, {kind}: {tally(backend, count)};"
                f" the flush returned {result['flushed']}"
            )

    with ThreadPoolExecutor() as pool:
        print(*pool.map(run, KINDS), sep="\n")


def kills(options):
    for kind in KINDS:
        chance = random.Random(5)
        due = lost = opened = 0
        oldest = 0.0
        with TemporaryDirectory() as home, Receiver() as backend:
            for _ in range(options.kills):
                states = [Reply(), Reply(delay=0.3), Reply(503), Reply(hang=True)]
                backend.default = chance.choice(states)
                with sender(backend.otlp_env, kind, "until_killed", home=home) as process:
                    lines = [process.stdout.readline()]
                    time.sleep(chance.uniform(1.1, 3))
                    killed = time.time()
                    process.kill()
                    lines += process.stdout.readlines()
                backend.default = Reply()
                backend.release()
                if kind == "spanbrake":
                    opened += drain(backend, home)
                got = set(arrived(backend))
                ages = {name: killed - float(ended) for name, ended in map(str.split, lines)}
                due += sum(age > 1 for age in ages.values())
                lost += sum(age > 1 for name, age in ages.items() if name not in got)
                oldest = max([oldest, *(age for name, age in ages.items() if name not in got)])
        print(
            f"{options.kills} kills, {kind}: {lost:,} lost of {due:,} that ended over 1 s before;"
            f" the oldest lost had ended {oldest:.2f} s before"
            + (f"; the spool was sound {opened} times" if kind == "spanbrake" else "")
        )


def drain(backend, home):
    command = [sys.executable, "-m", "spanbrake", "flush", "--wait", "--home", home]
    subprocess.run(command, env=clean_env(**backend.otlp_env), check=True, capture_output=True)
    with closing(sqlite3.connect(Path(home, "spool.db"))) as db:
        is_sound = db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    return is_sound and not Path(home, "spool.damaged").exists()


def latency(_):
    results = {(kind, state): [] for kind in KINDS for state in ("up", "down", "hanging")}
    for _ in range(3):
        for (kind, state), runs in results.items():
            with Receiver(default=Reply(hang=state == "hanging")) as backend:
                if state == "down":
                    backend.stop()
                with sender(backend.otlp_env, kind, "steps", 1700) as process:
                    runs.append(json.loads(process.stdout.readline()))
    for (kind, state), runs in results.items():
        p50, p99 = (statistics.median(run[cut] for run in runs) for cut in ("p50", "p99"))
        print(f"step time, backend {state}, {kind}: p50 {p50:.0f} µs, p99 {p99:.0f} µs")


def throughput(_):
    """Spans delivered for each second of the sender's CPU."""
    count = 50_000
    cases = {
        ("none", "otlp", "direct"): [],
        ("spanbrake", "otlp", "direct"): [],
        ("spanbrake", "otlp", "through the spool"): [],
        ("spanbrake", "langfuse", "through the spool"): [],
        ("stock", "otlp", "direct"): [],
    }
    for _ in range(5):
        for (kind, destination, way), seconds in cases.items():
            with Receiver() as backend:
                if way != "direct":
                    backend.stop()
                # With its usual queue, the stock processor would be quick by dropping most spans.
                queue = {"OTEL_BSP_MAX_QUEUE_SIZE": count}
                variables = getattr(backend, f"{destination}_env") | queue
                with sender(variables, kind, "burst", count) as process:
                    result = finish(process) if way == "direct" else finish(process, backend.start)
                assert kind == "none" or len(set(arrived(backend))) == count
                seconds.append(result["cpu"])
    making, *medians = map(statistics.median, cases.values())
    print(f"the SDK makes a span in {making / count * 1e6:.0f} µs")
    for (kind, destination, way), seconds in zip(list(cases)[1:], medians, strict=True):
        print(
            f"to {destination}, {way}, {kind}: {count / (seconds - making):,.0f} spans/s;"
            f" {count / seconds:,.0f} with their making"
        )


def scrubbing(_):
    """The cost of 2 KB of captured content, over many different pieces of each kind."""
    rows = [
        {"id": n * 1371, "name": f"Item {n}", "at": "2026-03-01T10:00:00Z", "price": n / 8}
        for n in range(2000)
    ]
    samples = {
        "prose": "".join(topics.values()),
        "code": inspect.getsource(argparse),
        "JSON text": json.dumps(rows),
    }
    scrub = Scrubber().text
    for kind, text in samples.items():
        pieces = [text[start : start + 2048] for start in range(0, 40 * 2048, 2048)]
        rounds = []
        for _ in range(50):
            began = time.process_time()
            list(map(scrub, pieces))
            rounds.append((time.process_time() - began) / len(pieces))
        print(f"scrubbing 2 KB of {kind}: {statistics.median(rounds) * 1e6:.0f} µs")


if __name__ == "__main__":
    scenarios = {
        run.__name__: run for run in (burst, outage, kills, latency, throughput, scrubbing)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join(scenarios))
    parser.add_argument("--outage", type=float, default=300, help="its least length in seconds")
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    for name in options.names or scenarios:
        scenarios[name](options)
