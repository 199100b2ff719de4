"""A `with` scope in a generator whose steps each run in a context of their own."""

import asyncio
import gc
import weakref
from contextlib import ExitStack, contextmanager
from contextvars import copy_context

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import spanbrake
from support.agents import REQUEST, says


def stepwise(items):
    while (item := copy_context().run(next, items, None)) is not None:
        yield item


def labels(spans):
    names = "gen_ai.agent.name", "session.id"
    return [tuple(map(span.attributes.get, names)) for span in spans]


def test_a_limit_holds_through_a_blocking_streaming_response(api, traced):
    client, app = api.client(), FastAPI()
    api.script(*[says("word ")] * 10)

    def words():
        try:
            with spanbrake.session("chat"), spanbrake.agent("talker", max_turns=3):
                for _ in range(9):
                    with client.messages.stream(**REQUEST) as stream:
                        yield from stream.text_stream
        except spanbrake.BudgetExceeded:
            yield "stopped"
        client.messages.create(**REQUEST)

    app.get("/")(lambda: StreamingResponse(words()))
    assert TestClient(app).get("/").text == "word word word stopped"
    (agent,) = traced.agents
    *inside, after = traced.models
    assert [span.parent.span_id for span in inside] == [agent.context.span_id] * 3
    assert labels(inside) == [("talker", "chat")] * 3
    assert labels([after]) == [(None, None)]
    assert after.parent is None or after.parent.span_id != agent.context.span_id


def test_a_limit_holds_when_each_step_of_an_async_generator_is_a_task(api, traced):
    api.script(*[says()] * 9)

    async def replies(client):
        async with spanbrake.session("chat", max_turns=2), spanbrake.agent("talker"):
            while True:
                yield await client.messages.create(**REQUEST)

    async def main():
        async with api.async_client() as client:
            items = replies(client)
            for _ in range(9):
                await asyncio.create_task(anext(items))

    with pytest.raises(spanbrake.BudgetExceeded):
        asyncio.run(main())
    assert labels(traced.models) == [("talker", "chat")] * 2


def test_scopes_nest_and_end_as_written_whichever_step_opens_them(traced):
    @spanbrake.tool
    def note(text): ...

    @contextmanager
    def helper():
        with spanbrake.agent("helper"):
            yield

    def steps():
        with spanbrake.agent("lead"):
            yield 1
            with ExitStack() as stack:
                stack.enter_context(spanbrake.session("inner"))
                yield 2
                with helper():
                    yield 3
                    note("a")
                    yield 4
                note("b")
                yield 5
            note("c")
            yield 6
        note("d")

    with spanbrake.session("outer"):
        for number in stepwise(steps()):
            if number == 3:
                note("the consumer's")
    agents, sessions = zip(*labels(traced.tools), strict=True)
    assert agents == (None, "helper", "lead", "lead", None)
    assert sessions == ("outer", "inner", "outer", "outer", "outer")
    helper_span, lead_span = traced.agents
    assert helper_span.parent.span_id == lead_span.context.span_id


def test_generators_that_take_turns_keep_their_own_runs_and_leave_nothing_behind(traced):
    class Local: ...

    shared, locals_ = spanbrake.session("shared"), weakref.WeakSet()

    @spanbrake.tool
    def note(number): ...

    def steps(name):
        locals_.add(local := Local())
        with shared, spanbrake.agent(name):
            for number in range(3):
                note(number)
                yield local

    first, second = stepwise(steps("a")), stepwise(steps("b"))
    for items in (first, second, first, second, first):
        next(items)
    assert list(first) == []
    del first, second, items  # the second is dropped halfway, as when a client goes away
    gc.collect()
    assert labels(traced.tools) == [(name, "shared") for name in "ababa"]
    outcomes = [span.attributes["spanbrake.run.outcome"] for span in traced.agents]
    assert outcomes == ["completed", "cancelled"]
    assert not locals_
