"""The SDK's tool runner, and its server-held threads."""

import asyncio
import json

import anthropic
import pytest

import spanbrake
from spanbrake.testing import Reply, ToolCall
from support.agents import (
    COST,
    REQUEST,
    calls,
    needs_new_sdk,
    repeating,
    results_sent,
    says,
    with_runner,
)


def lookup(key: str) -> str:
    """Look a key up."""
    return f"value of {key}" * 10


def test_the_runners_requests_are_what_they_would_be(api, client, traced):
    def fails(key: str) -> str:
        """Fail."""
        raise KeyError(key)

    def script():
        first = Reply(ToolCall("lookup", {"key": "a"}, id="t1"), id="m1")
        api.script(first, Reply(ToolCall("fails", {"key": "b"}, id="t2"), id="m2"), says())

    script()
    with spanbrake.agent("a") as run:
        with_runner(client, run, [lookup, fails])
    tools = traced.tools
    spanbrake.shutdown()
    script()
    with_runner(client, None, [lookup, fails])

    assert api.requests[:3] == api.requests[3:]
    assert tools[1].attributes["spanbrake.failure.error_type"] == "KeyError"
    assert [span.attributes["spanbrake.turn"] for span in tools] == [1, 2]
    assert [(failure.tool, failure.error_type) for failure in run.failures] == [
        ("fails", "KeyError")
    ]


@needs_new_sdk
def test_a_server_held_thread_keeps_turns_sizes_and_offsets(api, client, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    api.script(calls("lookup", key="a"), calls("lookup", key="bb"), says())
    with spanbrake.agent("a") as run:
        with_runner(client, run, [lookup])
    assert [len(request["messages"]) for request in api.requests] == [1, 1, 1]
    assert (run.turns, run.tool_calls, run.cost_usd) == (3, 2, pytest.approx(3 * COST))
    seen = [span.attributes for span in traced.models]
    assert [each.get("spanbrake.input.offset") for each in seen] == [None, 2, 4]
    assert [each.get("spanbrake.input.tool_bytes") for each in seen] == [None, (100,), (110,)]
    assert ["gen_ai.tool.definitions" in each for each in seen] == [True, False, False]
    assert not any("spanbrake.input.changed" in each for each in seen)


@needs_new_sdk
def test_tools_run_in_the_middle_of_a_stream_count_once(api, client, traced):
    both = Reply(ToolCall("lookup", {"key": "a"}), ToolCall("lookup", {"key": "b"}))
    api.script(both, says())
    with spanbrake.agent("a") as run:
        with_runner(client, run, [lookup], stream=True, run_tools_eagerly=True)
    assert (run.tool_calls, len(traced.tools)) == (2, 2)


def test_the_async_runner_is_stopped(api, traced, options):
    ran = []

    @anthropic.beta_async_tool
    async def search(query: str) -> str:
        """Search."""
        ran.append(query)
        return "nothing"

    async def main():
        async with api.async_client(**options) as client, spanbrake.agent("a"):
            await client.beta.messages.tool_runner(**REQUEST, tools=[search]).until_done()

    api.script(*repeating("search", query="x"))
    with pytest.raises(spanbrake.LoopDetected):
        asyncio.run(main())
    assert len(ran) == len(api.requests) - 1 <= 5
    assert len(traced.models) == len(traced.tools) == len(api.requests)
    assert "Loop warning" in json.dumps(results_sent(api.requests[3]))


def test_running_out_of_iterations_is_no_success(api, client):
    api.script(calls("lookup", key="a"), calls("lookup", key="b"), says())
    with spanbrake.agent("a") as run:
        with_runner(client, run, [lookup], max_iterations=2)
    assert run.outcome == "turn_limit"


def test_execute_takes_the_sdks_tool_objects(api, client, traced):
    api.script(calls("lookup", key="a"))
    with spanbrake.agent("a") as run:
        (result,) = run.execute(client.messages.create(**REQUEST), [anthropic.beta_tool(lookup)])
    assert result["content"] == lookup("a")
    assert len(traced.tools) == 1
