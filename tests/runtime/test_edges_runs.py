"""Odd but legal ways to call a model, to share a scope and to listen for failures."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pydantic
import pytest

import spanbrake
from spanbrake import event
from spanbrake.recovery import Recovery
from spanbrake.testing import ApiError, Reply, ToolCall
from support.agents import (
    COST,
    HELLO,
    MODEL,
    REQUEST,
    USAGE,
    needs_new_sdk,
    run_program,
    says,
    total,
)


@pytest.fixture
def client(api, traced):
    with api.client() as client:
        yield client


@pytest.mark.parametrize(
    "messages",
    [
        ["Hello"],
        [{"role": "user", "content": ["Hello"]}],
        [{"role": "user", "content": [{"type": "tool_result"}]}],
        [{"role": "user", "content": [{"type": "text", "text": 5}]}],
    ],
)
def test_a_malformed_request_gets_the_apis_own_error(api, client, traced, monkeypatch, messages):
    monkeypatch.delenv("SPANBRAKE_STRICT")
    api.script(ApiError(400))
    with spanbrake.agent("clerk") as run, pytest.raises(anthropic.APIStatusError):
        client.messages.create(**{**REQUEST, "messages": messages})
    assert (run.outcome, traced.models[0].attributes["spanbrake.outcome"]) == ("failed", "failed")


@pytest.mark.parametrize("kind", [tuple, iter, lambda items: (item for item in items)])
def test_messages_and_blocks_may_be_any_iterable(api, client, traced, kind):
    api.script(Reply(ToolCall("search", {"query": "cats"})), says())
    with spanbrake.agent("clerk") as run:
        reply = client.messages.create(**{**REQUEST, "messages": kind(HELLO)})
        result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "none"}
        history = [
            *HELLO,
            {"role": "assistant", "content": kind(reply.content)},
            {"role": "user", "content": kind([result])},
        ]
        client.messages.create(**{**REQUEST, "messages": kind(history)})
    assert api.requests[1]["messages"][-1]["content"] == [result]
    assert (run.tool_calls, traced.models[1].attributes["spanbrake.input.offset"]) == (1, 2)


def test_an_events_messages_may_be_any_iterable(traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    with spanbrake.agent("clerk"):
        event.model_request(MODEL, messages=(message for message in HELLO))
        event.model_response(content="Hi")
    sent = traced.models[0].attributes["gen_ai.input.messages"]
    assert sent == '[{"role":"user","parts":[{"type":"text","content":"Hello"}]}]'


@needs_new_sdk
def test_a_reply_that_fails_its_schema_is_paid_for_when_the_fallback_answers(api, client, traced):
    class Answer(pydantic.BaseModel):
        count: int

    api.script(says('{"count": "many"}'), Reply('{"count": 3}', usage=USAGE, model=MODEL))
    with spanbrake.agent("clerk", fallback_model="claude-haiku-4-5") as run:
        reply = client.messages.parse(**REQUEST, output_format=Answer)
    assert reply.parsed_output == Answer(count=3)
    assert run.cost_usd == pytest.approx(2 * COST)
    assert total(traced.spans, "gen_ai.usage.cost") == pytest.approx(2 * COST)
    assert (run.outcome, run.output) == ("recovered", '{"count": 3}')


@pytest.mark.parametrize("where", ["task", "thread", "asyncio.run"])
def test_a_call_that_the_reader_of_a_stream_waits_for_is_let_pass(api, client, where):
    api.script(says(), says())
    large = {**REQUEST, "max_tokens": 8000, "stream": True}  # it could use up the budget

    async def ask():
        async with api.async_client() as other:
            await asyncio.wait_for(other.messages.create(**REQUEST), 20)

    async def read():
        async with api.async_client() as other:
            stream = await other.messages.create(**large)
            await asyncio.create_task(ask())
            return [each async for each in stream]

    with spanbrake.agent("clerk", budget_usd=0.05) as run, ThreadPoolExecutor() as pool:
        if where == "task":
            asyncio.run(read())
        else:
            with client.messages.create(**large) as stream:
                if where == "thread":
                    pool.submit(spanbrake.propagate(client.messages.create), **REQUEST).result(20)
                else:
                    asyncio.run(ask())
                list(stream)
    assert (run.outcome, run.cost_usd) == ("completed", pytest.approx(2 * COST))


def test_one_session_object_serves_several_threads(api, client, traced):
    shared = spanbrake.session("job")
    has_entered, has_left = threading.Event(), threading.Event()

    def second():
        with shared:
            has_entered.set()
            has_left.wait(20)
            client.messages.create(**REQUEST)
        client.messages.create(**REQUEST)

    api.script(says(), says(), says())
    with ThreadPoolExecutor() as pool:
        with shared:
            work = pool.submit(second)
            has_entered.wait(20)
        has_left.set()
        work.result()
    with shared:
        client.messages.create(**REQUEST)
    assert [span.attributes.get("session.id") for span in traced.models] == ["job", None, "job"]


def test_a_callback_that_fails_in_its_turn_is_not_called_for_that(api, client):
    heard = []

    def summarise(record):
        heard.append(record)
        with pytest.raises(anthropic.BadRequestError):
            client.messages.create(**REQUEST)

    api.script(*[ApiError(400)] * 3)
    with spanbrake.agent("clerk", on_failure=summarise), pytest.raises(anthropic.BadRequestError):
        client.messages.create(**REQUEST)
    assert (len(heard), len(api.requests)) == (1, 2)


async def never_awaited(_):
    pass


@pytest.mark.parametrize(
    "set_up",
    [
        lambda: spanbrake.instrument(on_failure=never_awaited),
        lambda: spanbrake.agent("clerk", on_failure=never_awaited),
        lambda: spanbrake.agent("clerk", recovery=never_awaited),
    ],
)
def test_an_async_callback_that_would_never_run_is_refused(set_up):
    with pytest.raises(TypeError, match="async"):
        set_up()


@pytest.mark.parametrize("cloud", ["AnthropicBedrock", "AnthropicVertex"])
def test_a_fallback_model_reaches_a_clouds_url(api, traced, cloud):
    options = {
        "AnthropicBedrock": {"base_url": api.url, "aws_region": "us-east-1"}
        | {"aws_access_key": "x", "aws_secret_key": "x"},
        "AnthropicVertex": {"base_url": api.url + "/v1", "region": "global"}
        | {"access_token": "x", "project_id": "p"},
    }
    api.script(ApiError(503), ApiError(503), says())
    recovery = Recovery(retries=1, first_delay=0)
    with (
        getattr(anthropic, cloud)(**options[cloud]) as client,
        spanbrake.agent("clerk", recovery=recovery, fallback_model="claude-haiku-4-5"),
    ):
        client.messages.create(**REQUEST)
    assert [MODEL in path for path in api.paths] == [True, True, False]
    assert "claude-haiku-4-5" in api.paths[-1]


def test_a_forked_child_leaves_its_parents_open_spans_alone():
    done = run_program("""
        import os, sys
        import spanbrake
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        class Printer(SpanProcessor):
            def on_end(self, span):
                print(span.name, flush=True)

        provider = TracerProvider()
        provider.add_span_processor(Printer())
        spanbrake.instrument(tracer_provider=provider)
        spanbrake.event.agent_start(session="job", agent="clerk")
        if os.fork() == 0:
            sys.exit()
        os.wait()
        spanbrake.event.agent_end(session="job", agent="clerk")
    """)
    assert done.stdout == "invoke_agent clerk\n"


def test_a_full_history_is_whole_and_scrubbed_also_after_an_edit(api, client, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all", full_history=True)
    api.script(says(), says(), says())
    page = "word " * 30_000
    sent = [
        [page],
        [page, "Done.", page + "ann@example.com"],
        [page, "Edited.", "Why?", "So.", "Oh"],
    ]
    with spanbrake.agent("clerk"):
        for texts in sent:
            roles = zip(["user", "assistant"] * 3, texts, strict=False)
            messages = [{"role": role, "content": text} for role, text in roles]
            client.messages.create(**{**REQUEST, "messages": messages})
    histories = [json.loads(span.attributes["gen_ai.input.messages"]) for span in traced.models]
    first, second, third = ([m["parts"][0]["content"] for m in each] for each in histories)
    assert (first, second[:2], third) == (sent[0], sent[1][:2], sent[2])
    assert second[2].startswith(page)
    assert "ann@example.com" not in second[2]
