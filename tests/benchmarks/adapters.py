"""What each framework adapter adds to a tool call and the model call that asks for it.

    python tests/benchmarks/adapters.py [ADAPTER ...]

It runs in the environments that .ci/steps/frameworks.check makes. Each round plays one run with
no spanbrake and one that is guarded and traced, in turn, through the drivers of the tests. The
figure is the median difference in CPU time, with that of any child process.
"""

import argparse
import gc
import importlib
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
NO_TELEMETRY = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
sys.path[0] = str(TESTS)


def cpu_seconds():
    uses = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(use.ru_utime + use.ru_stime for use in uses)


def search(query: str) -> str:
    """Search the help centre."""
    return " ".join(f"{word}-{query}" for word in ("an", "article", "about") * 20)


def play(driver, calls, *, is_guarded):
    import spanbrake
    from frameworks.driver import Agent, Model
    from spanbrake.testing import ToolCall, capture_spans

    turns = [ToolCall(driver.tool_name("search"), {"query": f"topic{n}"}) for n in range(calls)]
    with driver.server(Model(first_task=[*turns, "Done"])) as server, capture_spans() as captured:
        if is_guarded:
            spanbrake.instrument(tracer_provider=captured.provider)
        agent = Agent([search], {"budget_usd": 1000} if is_guarded else None)
        gc.collect()
        gc.freeze()  # a full collection of the framework's modules would swamp the difference
        began = cpu_seconds()
        answer = driver.run(server, agent, "first_task")
        seconds = cpu_seconds() - began
        spanbrake.shutdown()
    assert answer == "Done"
    assert len(captured.tools) == (calls if is_guarded else 0)
    return seconds * 1000 / calls


def measure(adapter, calls, rounds):
    driver = importlib.import_module(f"frameworks.test_{adapter}").DRIVER
    pairs = []
    for number in range(rounds + 1):
        order = (True, False) if number % 2 else (False, True)
        pairs.append({guarded: play(driver, calls, is_guarded=guarded) for guarded in order})
    bare = statistics.median(pair[False] for pair in pairs[1:])  # the first round warms up
    low, added, high = statistics.quantiles(pair[True] - pair[False] for pair in pairs[1:])
    print(
        f"| {adapter} | {bare:.1f} | {added:.2f} | {low:.2f} to {high:.2f} | {added / bare:.0%} |"
    )


def main():
    from spanbrake.integrations.framework import SUPPORTED
    from support.tools import clean_env

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("adapters", nargs="*", default=list(SUPPORTED))
    parser.add_argument("--calls", type=int, default=20, help="tool calls in a run")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--here", action="store_true", help="use this Python environment")
    options = parser.parse_args()
    if options.here:
        for adapter in options.adapters:
            measure(adapter, options.calls, options.rounds)
        return
    homes = {
        adapter: pins.stem
        for pins in TESTS.glob("frameworks/envs/*.txt")
        for adapter in pins.read_text().splitlines()[0].split()
    }
    print("| Adapter | Unguarded, ms | Added, ms | Middle half of rounds | Added |", flush=True)
    for adapter in options.adapters:
        python = CACHE / "spanbrake-tests/frameworks" / homes[adapter] / "bin/python"
        sizes = [f"--calls={options.calls}", f"--rounds={options.rounds}"]
        with tempfile.TemporaryDirectory() as home:
            env = clean_env(HOME=home, REQUIRE_FRAMEWORKS=1, **NO_TELEMETRY)
            subprocess.run([python, __file__, adapter, "--here", *sizes], env=env, check=True)


if __name__ == "__main__":
    main()
