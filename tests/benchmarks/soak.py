"""A long life for one process: many runs, faults, runs never closed, and a backend that flaps.

    python tests/benchmarks/soak.py [--runs 100000] [--turns 5] [--json]

It exits with 1 if a span is lost, if memory, threads, open files or the store grow from the first
sixth of the soak to its end, or if memory is not flat in between. It reads /proc: Linux only.
"""

import argparse
import collections
import contextlib
import contextvars
import gc
import itertools
import json
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import anthropic
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import spanbrake
from spanbrake import event
from spanbrake.testing import ApiError, Disconnect, Reply, ScriptedServer, ToolCall
from spanbrake_exporter import Local, Otlp, _process

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import otlp

MODEL = "claude-sonnet-5-6"
STORE_MB = 20
SAMPLES = 12
SESSIONS = 5000  # with budgets. Each new one is remembered on purpose, up to 100,000
# By how much the end may exceed the beginning.
SLACK = {"memory_mb": 0.05, "objects": 0.03, "threads": 0.5, "files": 0.5, "store_mb": 0.1}
MOST_SPREAD = 0.1  # by how much the highest sample of memory may exceed the lowest
ABANDONED = "invoke_agent abandoned"  # a span that the application never ends
RECOVERY = spanbrake.Recovery(first_delay=0)


class Backend(otlp.Receiver):
    """Keeps only the ids of what it accepts."""

    def __init__(self):
        super().__init__()
        self.ids, self.abandoned, self.arrivals = set(), set(), 0

    def _answer(self, request):
        reply = self.default
        if reply.status == 200:
            groups = request.message.resource_spans
            with self._lock:
                for span in (s for g in groups for scope in g.scope_spans for s in scope.spans):
                    (self.abandoned if span.name == ABANDONED else self.ids).add(span.span_id)
                    self.arrivals += 1
        return None if reply.hang else reply  # it took the spans, and its answer was lost


def model_script(request):
    """Calls a tool until the turn that ``max_tokens`` names, and fails now and then."""
    turn, chance = len(request["messages"]) // 2 + 1, random.random()
    if chance < 0.04:
        return ApiError(529) if chance < 0.02 else Disconnect()
    if turn >= request["max_tokens"]:
        return Reply("Done.", breaks="cut" if chance > 0.95 else None)
    return Reply("Looking.", ToolCall("lookup", {"key": turn * 7919}))


def outside_world(pipe):
    """The model and the backend. The backend is in trouble for 3 s of every 11."""
    troubles = [otlp.Reply(503), None, otlp.Reply(429), otlp.Reply(hang=True), otlp.Reply(500)]
    with Backend() as backend, ScriptedServer(model_script, record=False) as model:
        pipe.send((backend.url, model.url))
        for outages, trouble in enumerate(itertools.cycle(troubles)):  # noqa: B007
            if pipe.poll(8):
                break
            backend.default = trouble or otlp.Reply()
            if trouble is None:
                backend.stop()
            time.sleep(3)
            backend.default = otlp.Reply()
            if trouble is None:
                backend.start()
        pipe.recv(), pipe.recv()  # the runs are over; everything is sent
        checksum = sum(map(int.from_bytes, backend.ids))
        pipe.send((len(backend.ids), checksum, len(backend.abandoned), backend.arrivals, outages))


class Ledger(SpanProcessor):
    """Every span that began, in constant memory."""

    count = checksum = abandoned = 0

    def on_start(self, span, parent_context=None):
        if span.name == ABANDONED:
            self.abandoned += 1
        else:
            self.count += 1
            self.checksum += span.context.span_id


@spanbrake.tool(idempotent=True)
def lookup(key: int) -> str:
    chance = random.random()
    if chance < 0.02 and key:
        raise ConnectionResetError("reset") if chance < 0.015 else PermissionError("no")
    return f"Row {key} belongs to customer {key * 31 % 1009}."


def reported_turn(last, **who):
    event.model_request(MODEL, **who)
    reason = "end_turn" if last else "tool_use"
    event.model_response(stop_reason=reason, input_tokens=900, output_tokens=60, **who)


def steps(turns, key=lambda turn: random.getrandbits(30) + 1):
    for turn in range(1, turns + 1):
        reported_turn(turn == turns)
        if turn < turns:
            lookup(key(turn))


def scope(number, **options):
    return spanbrake.agent(f"agent-{number % 20}", recovery=RECOVERY, **options)


def plain(number, turns, client):
    with spanbrake.session(f"chat-{number // 3 % SESSIONS}", budget_usd=50), scope(number):
        steps(turns)


def with_sub_agent(number, turns, client):
    with scope(number), spanbrake.agent(f"worker-{number}"):  # a name that is never used again
        steps(turns)


def looping(number, turns, client):
    with scope(number):
        steps(12, key=lambda turn: 0)


def over_budget(number, turns, client):
    with scope(number, budget_usd=0.005):
        steps(12)


def crashing(number, turns, client):
    with scope(number):
        steps(turns)
        raise PermissionError(f"order {number}")


def scope_never_left(number, turns, client):
    spanbrake.agent("abandoned", recovery=RECOVERY).__enter__()
    steps(turns)


def events_never_closed(number, turns, client):
    who = {"session": f"gone-{number}", "agent": "planner"}
    event.agent_start(**who)
    for turn in range(turns * 2 - 3):
        reported_turn(False, request_id=str(turn), **who)
    event.model_request(MODEL, **who)
    event.tool_use("flights", tool_call_id="call-1", input={"to": number}, **who)


def through_the_sdk(number, turns, client):
    request = {"model": MODEL, "max_tokens": turns}
    messages = [{"role": "user", "content": f"Order {number}?"}]
    with scope(number) as run:
        while len(messages) < 2 * turns:
            if number % 2:
                reply = client.messages.create(**request, messages=messages)
            else:
                with client.messages.stream(**request, messages=messages) as stream:
                    reply = stream.get_final_message()
            if reply.stop_reason == "tool_use":
                messages.append({"role": "assistant", "content": reply.content})
                messages.append({"role": "user", "content": run.execute(reply, [lookup])})
            else:
                break


MIX = {
    plain: 58,
    with_sub_agent: 10,
    events_never_closed: 10,
    scope_never_left: 13,
    crashing: 3,
    looping: 2,
    over_budget: 2,
    through_the_sdk: 2,
}
# Short runs that come first, and fill what is remembered on purpose: the sessions, the 4,096 open
# runs that the exporter follows, and the 10,000 events that wait, three for each run.
FILLING = {plain: SESSIONS, scope_never_left: 4100, events_never_closed: 3400}


def schedule(runs, turns, small):
    """The kind, number and turns of each run. Those that fill have numbers below zero."""
    for step in range(max(FILLING.values())):
        yield from ((kind, -3 * (step + 1), 1) for kind, count in FILLING.items() if step < count)
    kinds = [kind for kind in MIX if not small or kind is not through_the_sdk]
    weights = [MIX[kind] for kind in kinds]
    for number in range(1, runs + 1):
        yield random.choices(kinds, weights)[0], number, turns


def sample(runs, home):
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())

    def megabytes(name):
        return round((home / name).stat().st_size / 1e6, 1) if (home / name).exists() else 0

    return {
        "runs": runs,
        "memory_mb": round(int(status["VmRSS"].split()[0]) / 1024, 1),
        # Not gc.get_objects(): it misses strings, and its list would add to the memory measured.
        "objects": sys.getallocatedblocks(),
        "threads": int(status["Threads"]),
        "files": len(list(Path("/proc/self/fd").iterdir())),
        "store_mb": megabytes("runs.db"),
        "spool_mb": megabytes("spool.db"),
        "cpu_s": round(time.process_time()),
    }


def still_growing(samples):
    """The lowest of the last three counts, so that a passing backlog is not taken for a leak."""
    first, last = samples[:2], samples[-3:]
    return [
        name
        for name, slack in SLACK.items()
        if min(each[name] for each in last) > (1 + slack) * max(each[name] for each in first)
    ]


def let_the_exporter_catch_up():
    """Or one stall of the machine would lengthen the queue, whose peak stays in resident memory."""
    (exporter,) = _process._exporters
    exporter.force_flush(50)
    while exporter.stats().queued:
        exporter.force_flush(50)


def soak(runs, turns, home, small):
    os.environ.update(SPANBRAKE_STORE_MB=str(STORE_MB), SPANBRAKE_EXIT_TIMEOUT="120")
    pipe, far_end = multiprocessing.Pipe()
    world = multiprocessing.get_context("spawn").Process(
        target=outside_world, args=(far_end,), daemon=True
    )
    world.start()
    backend_url, model_url = pipe.recv()
    ledger, provider = Ledger(), TracerProvider()
    provider.add_span_processor(ledger)
    destinations = [Otlp(backend_url)] if small else [Otlp(backend_url), Local()]
    spanbrake.instrument(
        tracer_provider=provider, destinations=destinations, home=home, capture="failures"
    )
    client = anthropic.Anthropic(base_url=model_url, api_key="dummy")
    samples, errors = [], collections.Counter()
    for done, (kind, number, length) in enumerate(schedule(runs, turns, small), 1):
        try:
            contextvars.Context().run(kind, number, length, client)
        except Exception as error:
            errors[type(error).__name__] += 1
        if small and done % 250 == 0:
            let_the_exporter_catch_up()
        if number > 0 and number % (runs // SAMPLES) == 0:
            samples.append(sample(number, home))
            print(samples[-1], file=sys.stderr, flush=True)
    pipe.send("over")
    spanbrake.flush(300)
    spanbrake.shutdown()
    pipe.send("sent")
    received, checksum, interrupted, arrivals, outages = pipe.recv()
    world.join()
    memory = [each["memory_mb"] for each in samples]
    return {
        "spans": ledger.count,
        "lost": ledger.count - received,
        "same_ids": checksum == ledger.checksum,
        "sent_twice": arrivals - received - interrupted,
        "scopes_never_left": ledger.abandoned,
        "sent_as_interrupted": interrupted,
        "outages": outages,
        "raised": dict(errors),
        "still_growing": still_growing(samples),
        "memory_spread": round(max(memory) / min(memory) - 1, 3),
        "samples": samples,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--turns", type=int, default=5, help="model calls in an ordinary run")
    parser.add_argument(
        "--small", action="store_true", help="with no SDK or local store, and with pauses"
    )
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    for name in list(os.environ):
        if name.startswith(("OTEL_", "LANGFUSE_", "SPANBRAKE_")) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    logging.getLogger("spanbrake").addHandler(logging.StreamHandler())
    random.seed(9)
    with tempfile.TemporaryDirectory() as home, contextlib.redirect_stdout(sys.stderr):
        result = soak(args.runs, args.turns, Path(home), args.small)
    if args.json:
        print(json.dumps(result))
    else:
        samples = result.pop("samples")
        for row in (samples[0], ["---:"] * len(samples[0]), *(each.values() for each in samples)):
            print("|", " | ".join(map(str, row)), "|")
        print(*(f"{name}: {value}" for name, value in result.items()), sep="\n")
    is_level = not result["still_growing"] and result["memory_spread"] <= MOST_SPREAD
    return not (is_level and result["same_ids"])


if __name__ == "__main__":
    sys.exit(main())
