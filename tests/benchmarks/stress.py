"""Added CPU on inputs that nothing was tuned to, each at two sizes, and the time of each command.

    python tests/benchmarks/stress.py [--rounds 3] [WORKLOAD ... | commands]

Each figure is from a fresh process with the export included, less the same work with no spanbrake.
The model and the backend are in this process, so their CPU is not counted.
"""

import argparse
import asyncio
import contextlib
import functools
import gc
import itertools
import json
import multiprocessing
import random
import resource
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import anthropic

import spanbrake
from spanbrake import event
from spanbrake.testing import Reply, ScriptedServer, ToolCall

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.otlp import Receiver
from support.tools import clean_env

MODEL = "claude-sonnet-5-6"
REQUEST = {"model": MODEL, "max_tokens": 100}
HELLO = [{"role": "user", "content": "Hello"}]
THREADED_CALLS = 4000
rng = random.Random(1)
WORDS = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(5000)]


class Bare:
    """Stands for spanbrake in the process that measures the work alone."""

    def agent(self, name):
        return contextlib.nullcontext()

    def tool(self, function):
        return function

    def propagate(self, function):
        return function


def prose(size):
    return " ".join(rng.choices(WORDS, k=size // 6))[:size]


def rows(size):
    notes = [prose(40) for _ in range(1009)]
    return [
        {"id": n, "note": notes[n % 1009], "at": "2026-03-01T10:00:00Z", "ok": True}
        for n in range(size // 100)
    ]


def one_after_another(lib, size):
    async def work():
        async with anthropic.AsyncAnthropic() as client:
            with lib.agent("caller"):
                for number in range(size):
                    ask = [{"role": "user", "content": f"Question {number}"}]
                    await client.messages.create(**REQUEST, messages=ask)

    return lambda: asyncio.run(work())


def concurrent_runs(lib, size):
    @lib.tool
    async def fetch(page):
        await asyncio.sleep(0)
        return f"Page {page}"

    async def one(client, gate, everyone):
        async with lib.agent("caller"):
            await everyone.wait()
            async with gate:
                await client.messages.create(**REQUEST, messages=HELLO)
            for page in range(4):
                await fetch(page)
            await everyone.wait()

    async def work():
        gate, everyone = asyncio.Semaphore(4), asyncio.Barrier(size)
        async with anthropic.AsyncAnthropic() as client:
            await asyncio.gather(*(one(client, gate, everyone) for _ in range(size)))

    return lambda: asyncio.run(work())


def threads(lib, size):
    fetch = lib.tool(lambda page: f"Page {page}")

    def work():
        with lib.agent("caller"), ThreadPoolExecutor(size) as pool:
            list(pool.map(lib.propagate(fetch), range(THREADED_CALLS)))

    return work


def many_tools(lib, size):
    fetch = lib.tool(lambda query: f"Nothing about {query}")
    queries = [prose(60) for _ in range(size)]

    def work():
        with lib.agent("caller"):
            for query in queries:
                fetch(query)

    return work


def sub_agents(lib, size):
    fetch = lib.tool(lambda page: f"Page {page}")

    def work():
        with lib.agent("caller"):
            for number in range(size):
                with lib.agent(f"worker-{number}"):
                    fetch(number)

    return work


def nested_agents(lib, size):
    fetch = lib.tool(lambda page: f"Page {page}")

    def work():
        with contextlib.ExitStack() as scopes:
            for number in range(size):
                scopes.enter_context(lib.agent(f"worker-{number}"))
                fetch(number)

    return work


def large(make, lib, size, as_argument=False):
    values = [make(size * 10**6) for _ in range(3)]
    read, write = lib.tool(lambda page: values[page]), lib.tool(lambda value: "Saved.")

    def work():
        with lib.agent("caller"):
            for page, value in enumerate(values):
                write(value) if as_argument else read(page)

    return work


def large_history(lib, size):
    """One large result, and ten turns that carry it."""
    client, text = anthropic.Anthropic(), prose(size * 10**6)

    def work():
        messages = list(HELLO)
        with lib.agent("caller"):
            for turn in range(10):
                reply = client.messages.create(**REQUEST, messages=messages, system="Use tools.")
                result = {"type": "tool_result", "tool_use_id": reply.content[0].id}
                result["content"] = f"Row {turn}" if turn else text
                messages.append({"role": "assistant", "content": reply.content})
                messages.append({"role": "user", "content": [result]})

    return work


ALL, GRPC = {"capture": "all"}, {"protocol": "grpc"}
text, records = functools.partial(large, prose), functools.partial(large, rows)
argument = functools.partial(large, prose, as_argument=True)
# The work, its two sizes, what a size counts, how many units a size makes, and the settings.
WORKLOADS = {
    "async": (one_after_another, (100, 1000), "calls", 1, {}),
    "concurrent": (concurrent_runs, (100, 1000), "runs", 1, {}),
    "threads": (threads, (4, 64), "threads", None, {}),
    "http": (many_tools, (1000, 10_000), "tool calls", 1, {}),
    "grpc": (many_tools, (1000, 10_000), "tool calls", 1, GRPC),
    "sub-agents": (sub_agents, (500, 5000), "sub-agents", 1, {}),
    "nested": (nested_agents, (50, 500), "levels", 1, {}),
    "text": (text, (1, 10), "MB", 3, {}),
    "text-captured": (text, (1, 10), "MB", 3, ALL),
    "records": (records, (1, 10), "MB", 3, {}),
    "records-captured": (records, (1, 10), "MB", 3, ALL),
    "argument": (argument, (1, 10), "MB", 3, {}),
    "argument-captured": (argument, (1, 10), "MB", 3, ALL),
    "history": (large_history, (1, 10), "MB", 1, {}),
    "history-captured": (large_history, (1, 10), "MB", 1, ALL),
}


def measure(name, size, traced):
    """The CPU seconds of one workload, after a small one has loaded everything."""
    build, _, _, _, options = WORKLOADS[name]
    if traced:
        spanbrake.instrument(destinations=["otlp"], capture=options.get("capture"))
    lib = spanbrake if traced else Bare()
    one_after_another(lib, 2)()
    assert spanbrake.flush(60)
    work = build(lib, size)
    gc.collect()
    began = time.process_time()
    work()
    assert spanbrake.flush(120)
    return time.process_time() - began


def time_workload(name, rounds):
    """In the child, which has no threads and so can fork for each figure."""
    _, sizes, unit, units, _ = WORKLOADS[name]
    one_after_another(Bare(), 2)()
    cells, each = [], []
    for size in sizes:
        times = {False: [], True: []}
        for _, traced in itertools.product(range(rounds), times):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
                times[traced].append(fresh.submit(measure, name, size, traced).result())
        added, bare = min(times[True]) - min(times[False]), min(times[False])
        each.append(added / (size * units if units else THREADED_CALLS))
        cells += [f"{size:,} {unit}", f"{each[-1] * 1e3:.2f} ms", f"{bare:.2f} s"]
    print(f"| {name} | {' | '.join(cells)} |")


def model_script(request):
    if "system" in request:
        return Reply(
            ToolCall("read", {"page": len(request["messages"])}), usage={"input_tokens": 9}
        )
    return Reply(prose(80))


def child(*words, **variables):
    with tempfile.TemporaryDirectory() as home:
        env = clean_env(**{"SPANBRAKE_HOME": home, "ANTHROPIC_API_KEY": "dummy", **variables})
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout


def time_workloads(names, rounds):
    print("| Workload |" + " Size | Added a unit | All the work, bare |" * 2)
    print("|---|" + "---:|" * 6)
    for name in names:
        protocol = WORKLOADS[name][-1].get("protocol", "http")
        with ScriptedServer(model_script, record=False) as model, Receiver(protocol) as backend:
            variables = {**backend.otlp_env, "ANTHROPIC_BASE_URL": model.url}
            row = child(__file__, "--measure", name, "--rounds", rounds, **variables)
        print(row.decode(), end="", flush=True)


def fill(runs):
    """In the child: a store of runs with five turns each, and one with ``runs`` turns."""
    spanbrake.instrument(destinations=["local"])
    fetch = spanbrake.tool(lambda page: f"Page {page}")
    for number, turns in enumerate([5] * runs + [runs]):
        with spanbrake.session(f"chat-{number // 3}"), spanbrake.agent(f"a{number % 9}") as run:
            for page in range(turns):
                event.model_request(MODEL)
                event.model_response(stop_reason="tool_use", input_tokens=900, output_tokens=60)
                fetch(page)
    assert spanbrake.flush(300)
    print(run.id)


def time_commands():
    times = {}
    for runs in (200, 2000):
        with tempfile.TemporaryDirectory() as home:
            longest = child(__file__, "--fill", runs, SPANBRAKE_HOME=home).decode().strip()
            steps = [{"tool": "fetch", "args": prose(60), "result": prose(400)} for _ in range(5)]
            Path(home, "runs.jsonl").write_text((json.dumps({"steps": steps}) + "\n") * runs)
            plain = ("--help", "runs", "sessions", "events", "failures", "stats", "doctor", "flush")
            for words in (
                *([name] for name in plain),
                ["approvals", "list"],
                ["show", longest],
                ["report", "-o", f"{home}/report.html"],
                ["replay", f"{home}/runs.jsonl"],
            ):
                began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                child("-m", "spanbrake", *words, SPANBRAKE_HOME=home)
                spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - began
                times.setdefault(words[0], []).append(f"{spent:.2f} s")
    print("\n| Command | 200 runs | 2,000 runs |\n|---|---:|---:|")
    for name, cells in times.items():
        print(f"| `{name}` | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=[*WORKLOADS, "commands"], metavar="WORKLOAD")
    parser.add_argument("--rounds", type=int, default=3, help="the quickest of these counts")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    parser.add_argument("--fill", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        time_workload(args.measure, args.rounds)
    elif args.fill:
        fill(args.fill)
    else:
        time_workloads([name for name in args.names if name != "commands"], args.rounds)
        if "commands" in args.names:
            time_commands()


if __name__ == "__main__":
    main()
