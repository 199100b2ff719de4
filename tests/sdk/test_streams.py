"""However a stream ends, exactly one span ends with it and tells the truth."""

import asyncio
import gc
import logging
import time
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.trace import StatusCode

import spanbrake
from spanbrake.integrations.anthropic.events import assemble, join_deltas
from spanbrake.integrations.body import server_sent_events
from spanbrake.testing import Events, Reply, ToolCall, wire
from support.agents import COST, MODEL, REQUEST, USAGE, says
from support.otlp import wait_until

HANGS = Reply("A long answer " * 20, usage=USAGE, breaks="hang")
INTRUDERS = [
    {"type": "ping"},
    {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "else"}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "citations_delta", "text": "x"}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "x"}},
]


def test_running_counts_and_null_counts(api, client, traced):
    def delta(stop_reason, **usage):
        return {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}

    opening = {"id": "m", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    usage = {"input_tokens": 50, "output_tokens": 1}
    api.script(
        Events(
            {"type": "message_start", "message": {**opening, "usage": usage}},
            delta(None, output_tokens=15),
            delta("end_turn", output_tokens=27, input_tokens=None),
            {"type": "message_stop"},
        ),
        Reply("Hi", usage={"input_tokens": 50, "output_tokens": 27}),
    )
    list(client.messages.create(**REQUEST, stream=True))
    client.messages.create(**REQUEST)
    streamed, plain = (span.attributes for span in traced.models)
    assert (streamed["gen_ai.usage.input_tokens"], streamed["gen_ai.usage.output_tokens"]) == (
        50,
        27,
    )
    assert streamed["gen_ai.usage.cost"] == plain["gen_ai.usage.cost"]
    assert streamed["gen_ai.response.time_to_first_chunk"] > 0


@pytest.mark.parametrize("ending", ["break", "close", "drop"])
def test_a_stream_that_is_left_early_is_partial(ending, api, client, traced):
    api.script(HANGS)
    if ending == "break":
        with client.messages.stream(**REQUEST) as stream:
            next(iter(stream))
    else:
        stream = client.messages.create(**REQUEST, stream=True)
        next(stream)
        assert not traced.models
        if ending == "close":
            stream.close()
    del stream
    gc.collect()
    wait_until(lambda: traced.models)
    (span,) = traced.models
    assert span.attributes["spanbrake.usage.partial"] is True
    assert span.attributes["gen_ai.usage.input_tokens"] == 1000
    assert span.attributes["gen_ai.usage.cost"] > 0
    assert span.status.status_code is StatusCode.UNSET


def test_a_stream_that_is_dropped_unread_ends_its_span_and_its_runs(api, client, traced):
    api.script(says())
    with spanbrake.agent("a"):
        client.messages.create(**REQUEST, stream=True)
    gc.collect()
    wait_until(lambda: traced.agents)
    (span,) = traced.models
    assert span.attributes["spanbrake.usage.partial"] is True


def test_shutdown_ends_a_stream_that_is_still_held(api, client, traced):
    api.script(HANGS)
    with spanbrake.agent("a"):
        stream = client.messages.create(**REQUEST, stream=True)
    spanbrake.shutdown()
    stream.close()
    assert (len(traced.models), len(traced.agents)) == (1, 1)


@pytest.mark.parametrize("breaks", ["overloaded", "cut"])
def test_a_stream_that_breaks_is_a_failure_despite_its_200(breaks, api, client, traced):
    api.script(Reply("A long answer " * 20, usage=USAGE, breaks=breaks))
    with spanbrake.agent("a") as run, suppress(Exception):
        list(client.messages.create(**REQUEST, stream=True))
    gc.collect()
    (span,), (failure,) = traced.models, run.failures
    assert (run.outcome, failure.type) == ("failed", "transient")
    assert (failure.error_type == "overloaded_error") is (breaks == "overloaded")
    assert span.status.status_code is StatusCode.ERROR
    assert span.attributes["spanbrake.usage.partial"] is True
    assert span.attributes["gen_ai.usage.input_tokens"] == 1000


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_a_model_call(streamed, api, traced, options):
    api.script(HANGS if streamed else Reply("Hi", delay=5))
    runs, reading = [], asyncio.Event()

    async def work():
        async with api.async_client(**options) as client, spanbrake.agent("a") as run:
            runs.append(run)
            async for _ in await client.messages.create(**REQUEST, stream=streamed):
                reading.set()

    async def main():
        task = asyncio.create_task(work())
        while not (reading.is_set() if streamed else api.requests):
            await asyncio.sleep(0.005)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    (span,) = traced.models
    assert runs[0].outcome == span.attributes["spanbrake.outcome"] == "cancelled"
    assert span.status.status_code is StatusCode.UNSET
    assert runs[0].failures == []


def test_a_stream_read_after_its_handler_and_closed_by_another_task(api, traced, options, caplog):
    api.script(says("Read me later"), says())

    async def handler(client):
        async with spanbrake.agent("handler"):
            return await client.messages.create(**REQUEST, stream=True)

    async def read(stream):
        async for _ in stream:
            read_at = time.time_ns()
        return read_at

    async def main():
        async with api.async_client(**options) as client:
            stream = await handler(client)
            read_at = await asyncio.create_task(read(stream))
            await asyncio.create_task(stream.close())
            async with spanbrake.agent("next"):
                await client.messages.create(**REQUEST)
            return read_at

    with caplog.at_level(logging.WARNING):
        read_at = asyncio.run(main())
    (first, second), (handled, following) = traced.models, traced.agents
    assert first.end_time >= read_at
    assert handled.attributes["spanbrake.run.cost_usd"] == pytest.approx(COST)
    assert (second.parent.span_id, following.parent) == (following.context.span_id, None)
    assert caplog.records == []


@given(
    st.lists(st.text(), min_size=1, max_size=3),
    st.integers(1, 9),
    st.integers(0, 3000),
    st.booleans(),
    st.dictionaries(st.integers(2, 12), st.sampled_from(INTRUDERS), max_size=2),
)
def test_joining_deltas_never_changes_what_a_stream_says(texts, size, length, padded, intruders):
    reply = Reply(*texts, ToolCall("t", {"q": texts[0]}, id="1"), id="m", usage=USAGE)
    events = list(wire.stream_events(wire.message_body(reply, REQUEST), size))
    for place, event in intruders.items():
        events.insert(place, event)
    data = b"".join(map(wire.sse_frame, events))
    data = (data.replace(b"}\n\n", b"   }\n\n") if padded else data)[: length or None]

    def read(data):
        return assemble(server_sent_events(data), read_to_end=True)

    assert read(join_deltas(data)) == read(data)
    assert length or intruders or len(server_sent_events(join_deltas(data))) <= 3 * len(texts) + 7
