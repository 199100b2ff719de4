"""Completion rate and cost under injected faults, with recovery on and off.

Usage: python tests/benchmarks/recovery.py [--runs 1000] [--seed 1] [--fault-rate 0.1]

Each run searches, reads an invoice, pays it and reports, through the real SDK and a scripted
server. Faults depend on the seed, the run and the step alone, so every arm meets the same ones.
Waits are real. The exit code is 1 if a payment ran twice, or if the control shows none that did.
"""

import argparse
import asyncio
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from random import Random

import anthropic

import spanbrake
from spanbrake.testing import ApiError, Disconnect, Reply, ScriptedServer, ToolCall

# At one price, so that falling back does not flatter the cost.
MODEL, FALLBACK_MODEL = "claude-sonnet-4-6", "claude-sonnet-4-5"
STEPS = ("search", "read_invoice", "pay")
MODEL_TRIES = 3  # the scripted model asks this often for a safe tool before it gives up
SYSTEM = "You settle invoices. " * 200
AT_ONCE = 100


@dataclass(frozen=True)
class Arm:
    name: str
    options: dict = field(default_factory=dict)
    client: dict = field(default_factory=dict)
    has_fallbacks: bool = False
    pay_is_idempotent: bool = False


ARMS = (
    Arm("off, no SDK retries", {"recovery": False}, {"max_retries": 0}),
    Arm("off, the SDK's 2 retries", {"recovery": False}),
    Arm("on"),
    Arm("on, with fallbacks", {"fallback_model": FALLBACK_MODEL}, has_fallbacks=True),
    Arm("control: pay marked idempotent", pay_is_idempotent=True),
)


class World:
    """The model and the services behind the tools, for one arm."""

    def __init__(self, seed, fault_rate):
        self._seed, self._fault_rate = seed, fault_rate
        self._attempts = Counter()
        self.pay_calls = Counter()
        self.requests = 0

    def fault(self, *step):
        """Dice for choosing the fault if this attempt at the step fails, else None."""
        dice = Random(repr((self._seed, *step)))
        self._attempts[step] += 1
        if dice.random() >= self._fault_rate:
            return None
        # One outage in ten outlasts the run. The others end after each attempt with even odds.
        length = math.inf if dice.random() < 0.1 else 1 + int(-math.log2(1 - dice.random()))
        return dice if self._attempts[step] <= length else None

    def answer(self, request):
        self.requests += 1
        task = int(request["messages"][0]["content"])
        results = [message["content"][0] for message in request["messages"][2::2]]
        done = sum(not result.get("is_error") for result in results)
        if dice := self.fault(task, request["model"], len(results)):
            faults = [ApiError(529), ApiError(500), ApiError(429, retry_after=1), Disconnect()]
            return dice.choice(faults) if dice.random() < 0.95 else ApiError(400)
        if done == len(STEPS):
            return "Settled."
        last_success = max((n for n, r in enumerate(results) if not r.get("is_error")), default=-1)
        errors = [result["content"] for result in results[last_success + 1 :]]
        failures = sum("Invalid arguments" not in error for error in errors)
        if failures >= (1 if STEPS[done] == "pay" else MODEL_TRIES):
            return "I could not finish."
        slips = Random(repr((self._seed, task, done))).random() < self._fault_rate / 2
        return Reply(ToolCall(STEPS[done], {"task": "?" if slips and not errors else task}))

    def tools(self, arm):
        def serve(task, service):
            if dice := self.fault(task, service):
                errors = [TimeoutError, ConnectionResetError]
                raise dice.choice(errors) if dice.random() < 0.95 else PermissionError
            return f"{service} for {task}: " + "a line of the result\n" * 50

        async def search_mirror(task: int):
            return serve(task, "mirror")

        @spanbrake.tool(idempotent=True, fallback=search_mirror if arm.has_fallbacks else None)
        async def search(task: int):
            return serve(task, "index")

        @spanbrake.tool(idempotent=True)
        async def read_invoice(task: int):
            return serve(task, "archive")

        @spanbrake.tool(idempotent=arm.pay_is_idempotent)
        async def pay(task: int):
            self.pay_calls[task] += 1  # the money moves, and then the reply may be lost
            return serve(task, "bank")

        return [search, read_invoice, pay]


async def settle(task, client, tools, arm):
    messages = [{"role": "user", "content": str(task)}]
    try:
        async with spanbrake.agent("clerk", **arm.options) as run:
            while True:
                reply = await client.messages.create(
                    model=MODEL, max_tokens=200, system=SYSTEM, messages=messages
                )
                if reply.stop_reason != "tool_use":
                    break
                messages.append({"role": "assistant", "content": reply.content})
                messages.append({"role": "user", "content": await run.aexecute(reply, tools)})
    except (anthropic.APIError, spanbrake.Stopped):
        pass
    assert run.cost_is_complete
    return run


async def measure(arm, runs, seed, fault_rate):
    world, room = World(seed, fault_rate), asyncio.Semaphore(AT_ONCE)
    tools = world.tools(arm)

    async def one(task):
        async with room:
            return await settle(task, client, tools, arm)

    with ScriptedServer(world.answer, record=False) as server:
        # On a busy machine the SDK's 5 s to connect would add faults that the seed did not choose.
        async with server.async_client(timeout=600, **arm.client) as client:
            finished = await asyncio.gather(*map(one, range(runs)))
    return {
        "completed": sum(run.output == "Settled." for run in finished),
        "cost": sum(run.cost_usd for run in finished),
        "requests": world.requests,
        "paid_twice": sum(calls > 1 for calls in world.pay_calls.values()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--fault-rate", type=float, default=0.1)
    args = parser.parse_args()
    spanbrake.instrument(destinations=[])
    print("| Recovery | Completed | Cost | Per completed run | API requests | Paid twice |")
    print("|---|--:|--:|--:|--:|--:|")
    is_sound = True
    for arm in ARMS:
        found = asyncio.run(measure(arm, args.runs, args.seed, args.fault_rate))
        each = found["cost"] / found["completed"] if found["completed"] else math.nan
        print(
            f"| {arm.name} | {found['completed'] / args.runs:.1%} | ${found['cost']:.2f} "
            f"| ${each:.4f} | {found['requests']:,} | {found['paid_twice']} |",
            flush=True,
        )
        is_sound &= bool(found["paid_twice"]) == arm.pay_is_idempotent
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
