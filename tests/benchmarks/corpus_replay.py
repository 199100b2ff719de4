"""Replay recorded agent runs through the real SDK, and check every span and cent that arrives.

    python tests/benchmarks/corpus_replay.py RUNS.jsonl.gz [--capture all] [--limit 20]

Each line of the file is a run: {"id", "steps": [{"turn", "tool", "args", "result", "is_error"}]}.
A child process plays the agents, several at once and in observe mode so that every step runs. This
process is the model, which keeps a ledger of what it served, and the OTLP receiver. The recordings
hold no usage, so it is made up from their sizes. The exit status is 1 if anything is amiss.
"""

import argparse
import gzip
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from pathlib import Path

import anthropic
import genai_prices

import spanbrake
from spanbrake.testing import Reply, ScriptedServer, ToolCall

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support.otlp import Receiver
from support.tools import clean_env

# Runs take turns at these, at streaming, and at leaving their tools undecorated.
MODELS = ("claude-sonnet-4-6", "claude-haiku-5-5", "claude-opus-5-6")
RUNS_AT_ONCE = 4


def read_runs(path, limit):
    """Each run as a list of turns, and each turn as a list of steps."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        records = [json.loads(line) for line in islice(filter(str.strip, lines), limit)]
    return [
        [list(steps) for _, steps in groupby(record["steps"], lambda step: step["turn"])]
        for record in records
    ]


class Model:
    def __init__(self, runs):
        self.runs = runs
        self.ledger = {}  # message id: its model and usage
        self.call_ids = []

    def __call__(self, request):
        number, turn = int(request["system"]), len(request["messages"]) // 2
        turns = self.runs[number]
        calls = [
            ToolCall(step["tool"], step["args"], f"toolu_{number}_{turn}_{position}")
            for position, step in enumerate(turns[turn] if turn < len(turns) else ())
        ]
        written = len(str(request["messages"][-2:])) // 4
        lifetime = "ephemeral_5m_input_tokens" if turn % 4 else "ephemeral_1h_input_tokens"
        usage = {
            "input_tokens": 3,
            "cache_read_input_tokens": 1500 * turn,  # long runs reach the long-context rates
            "cache_creation_input_tokens": written,
            "cache_creation": {lifetime: written},
            "output_tokens": 20 + len(str(calls)) // 4,
        }
        message_id = f"msg_{number}_{turn}"
        self.ledger[message_id] = request["model"], usage
        self.call_ids += [call.id for call in calls]
        return Reply(*calls or ["Done."], id=message_id, usage=usage, chunk_size=200)

    def cost(self):
        """The ledger's total, in decimal arithmetic, by genai-prices alone."""
        return sum(
            genai_prices.calc_price(
                genai_prices.Usage(
                    input_tokens=sum(v for k, v in usage.items() if k.endswith("input_tokens")),
                    output_tokens=usage["output_tokens"],
                    cache_read_tokens=usage["cache_read_input_tokens"],
                    cache_write_tokens=usage["cache_creation_input_tokens"],
                    cache_write_1h_tokens=usage["cache_creation"].get("ephemeral_1h_input_tokens"),
                ),
                model,
                provider_id="anthropic",
            ).total_price
            for model, usage in self.ledger.values()
        )


def recorded_tools(steps):
    """Tools that give what the steps recorded."""

    def make(name):
        answers = (step for step in steps if step["tool"] == name)

        def tool(**arguments):
            step = next(answers)
            if step["is_error"]:
                raise RuntimeError(step["result"])
            return step["result"]

        tool.__name__ = name
        return spanbrake.tool(tool)

    return [make(name) for name in {step["tool"] for step in steps}]


def play(client, number, turns):
    messages = [{"role": "user", "content": "Solve the task."}]
    request = {"model": MODELS[number % 3], "max_tokens": 1024, "system": str(number)}
    with spanbrake.session(f"run-{number}"), spanbrake.agent("replay", mode="observe") as run:
        for steps in [*turns, ()]:
            if number % 2:
                with client.messages.stream(**request, messages=messages) as stream:
                    reply = stream.get_final_message()
            else:
                reply = client.messages.create(**request, messages=messages)
            if not steps:
                return
            if number % 4 < 2:
                results = run.execute(reply, recorded_tools(steps))
            else:
                results = [
                    {"type": "tool_result", "tool_use_id": use.id, "content": step["result"]}
                    | {"is_error": step["is_error"]}
                    for use, step in zip(reply.content, steps, strict=True)
                ]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})


def play_all(runs):
    spanbrake.instrument()
    client = anthropic.Anthropic(max_retries=0)
    with ThreadPoolExecutor(RUNS_AT_ONCE) as pool:
        list(pool.map(play, [client] * len(runs), range(len(runs)), runs))
    if not spanbrake.flush(120):
        sys.exit("flush() could not deliver everything.")


def check(spans, model):
    """Yield (what, expected, found)."""
    by_operation = defaultdict(list)
    for span in spans:
        by_operation[span.attributes.get("gen_ai.operation.name")].append(span)
    sessions = [f"run-{number}" for number in range(len(model.runs))]
    for operation, key, expected in (
        ("invoke_agent", "session.id", sessions),
        ("chat", "gen_ai.response.id", model.ledger),
        ("execute_tool", "gen_ai.tool.call.id", model.call_ids),
    ):
        found = Counter(span.attributes.get(key) for span in by_operation[operation])
        yield f"{operation} spans", len(expected), found.total()
        yield (
            f"{operation} spans that came once",
            len(expected),
            sum(found[i] == 1 for i in expected),
        )
    ids = {(span.trace_id, span.span_id) for span in spans}
    yield "Distinct span ids", len(spans), len(ids)
    roots = [span for span in spans if (span.trace_id, span.parent_id) not in ids]
    yield "Trees", len(sessions), len(roots)
    session_of = {root.trace_id: root.attributes.get("session.id") for root in roots}
    at_home = sum(span.attributes.get("session.id") == session_of[span.trace_id] for span in spans)
    yield "Spans in their own run's trace", len(spans), at_home
    cost = float(model.cost())
    for what, key, among in (
        ("USD over all spans", "gen_ai.usage.cost", spans),
        ("USD over run totals", "spanbrake.run.cost_usd", roots),
    ):
        yield what, cost, math.fsum(span.attributes.get(key, 0) for span in among)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("path", type=Path)
    parser.add_argument("--capture", default="off", choices=["off", "failures", "all"])
    parser.add_argument("--limit", type=int, help="replay only the first runs")
    parser.add_argument("--play", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    runs = read_runs(options.path, options.limit)
    if options.play:
        return play_all(runs)

    model, start = Model(runs), time.monotonic()
    with (
        tempfile.TemporaryDirectory() as home,
        ScriptedServer(model, record=False) as server,
        Receiver() as receiver,
    ):
        environment = clean_env(
            ANTHROPIC_BASE_URL=server.url,
            ANTHROPIC_API_KEY="dummy",
            SPANBRAKE_HOME=home,
            SPANBRAKE_CAPTURE=options.capture,
            SPANBRAKE_STRICT=1,
            **receiver.otlp_env,
        )
        subprocess.run([sys.executable, *sys.argv, "--play"], env=environment, check=True)
    megabytes = sum(len(request.body) for request in receiver.requests) / 1e6
    print(f"{len(runs)} runs in {time.monotonic() - start:.0f} s, {megabytes:.1f} MB of OTLP.\n")
    print("| Check | Expected | Found | Agrees |\n| --- | --- | --- | --- |")
    failed = False
    for what, expected, found in check(receiver.spans, model):
        agrees = math.isclose(expected, found, rel_tol=1e-9)
        failed |= not agrees
        print(f"| {what} | {expected:,.10g} | {found:,.10g} | {'yes' if agrees else '**no**'} |")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
