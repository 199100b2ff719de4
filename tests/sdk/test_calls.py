"""Every way to call a model gives one priced span, and what the caller would have got anyway."""

import asyncio
import logging

import anthropic
import pydantic
import pytest
from opentelemetry.trace import SpanKind, StatusCode

import spanbrake
from spanbrake.testing import ApiError, Reply, ScriptedServer
from support.agents import COST, MODEL, REQUEST, USAGE, needs_new_sdk, says, total


def create(messages):
    return messages.create(**REQUEST)


def raw(messages):
    return messages.with_raw_response.create(**REQUEST).parse()


def streaming_response(messages):
    with messages.with_streaming_response.create(**REQUEST) as response:
        return response.parse()


def events(messages):
    return list(messages.create(**REQUEST, stream=True))


def raw_events(messages):
    return list(messages.with_raw_response.create(**REQUEST, stream=True).parse())


def lines(messages):
    with messages.with_streaming_response.create(**REQUEST, stream=True) as response:
        return list(response.iter_lines())


def bytes_of_a_response_that_nothing_else_holds(messages):
    raw = messages.with_raw_response
    return b"".join(raw.create(**REQUEST, stream=True).http_response.iter_bytes())


def stream(messages):
    with messages.stream(**REQUEST) as reply:
        return ["".join(reply.text_stream), reply.get_final_message()]


async def acreate(messages):
    return await messages.create(**REQUEST)


async def araw(messages):
    return (await messages.with_raw_response.create(**REQUEST)).http_response.json()


async def astreaming_response(messages):
    async with messages.with_streaming_response.create(**REQUEST) as response:
        return await response.parse()


async def aevents(messages):
    return [event async for event in await messages.create(**REQUEST, stream=True)]


async def astream(messages):
    async with messages.stream(**REQUEST) as reply:
        return await reply.get_final_message()


BLOCKING = [create, raw, streaming_response, events, raw_events, lines, stream]
BLOCKING += [bytes_of_a_response_that_nothing_else_holds]
AWAITED = [acreate, araw, astreaming_response, aevents, astream]


@pytest.mark.parametrize("beta", [False, True])
@pytest.mark.parametrize("style", BLOCKING + AWAITED)
def test_one_span_and_nothing_else_changes(style, beta, api, traced, options):
    def call():
        api.script(Reply("Hi there", usage=USAGE, id="msg_1"))
        if style in BLOCKING:
            with api.client(**options) as client:
                return style((client.beta if beta else client).messages)

        async def main():
            async with api.async_client(**options) as client:
                return await style((client.beta if beta else client).messages)

        return asyncio.run(main())

    with spanbrake.agent("a") as run:
        watched = call()
    (span,), (agent,) = traced.models, traced.agents
    spanbrake.shutdown()
    bare = call()

    assert (type(watched), repr(watched)) == (type(bare), repr(bare))
    assert api.requests[0] == api.requests[1]
    assert span.parent.span_id == agent.context.span_id
    assert span.kind is SpanKind.CLIENT
    assert span.status.status_code is not StatusCode.ERROR
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(COST)
    assert span.attributes["gen_ai.response.finish_reasons"] == ("end_turn",)
    assert "spanbrake.usage.partial" not in span.attributes
    assert (run.turns, run.outcome, run.output) == (1, "completed", "Hi there")


def test_a_call_outside_any_agent_is_priced(api, client, traced):
    api.script(says())
    create(client.messages)
    (span,) = traced.spans
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(COST)
    assert span.attributes["deployment.environment.name"] == "dev"


def test_setting_up_twice_counts_a_request_once(api, client, traced):
    spanbrake.instrument(tracer_provider=traced.provider)
    spanbrake.instrument()
    spanbrake.instrument(tracer_provider=traced.provider, environment="staging")
    api.script(says())
    create(client.messages)
    (span,) = traced.models
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(COST)
    assert span.attributes["deployment.environment.name"] == "staging"


def test_each_part_of_the_input_is_priced_once(api, client, traced):
    usage = {
        "input_tokens": 5,
        "output_tokens": 10,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 20,
        "cache_creation": {"ephemeral_5m_input_tokens": 12, "ephemeral_1h_input_tokens": 8},
        "server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 0},
    }
    api.script(Reply("Hi", usage=usage))
    create(client.messages)
    seen = traced.models[0].attributes
    assert seen["gen_ai.usage.input_tokens"] == 125
    assert seen["spanbrake.cache.hit_ratio"] == pytest.approx(0.8)
    tokens = (5 * 2 + 100 * 0.1 + 12 * 2.5 + 8 * 4 + 10 * 10) / 1e6
    assert seen["gen_ai.usage.cost"] == pytest.approx(tokens + 0.02)


@pytest.mark.parametrize("count", [-(10**6), float("nan")])
def test_an_impossible_count_is_no_credit(count, api, client):
    api.script(Reply("Hi", usage={"input_tokens": 1000, "output_tokens": count}))
    with spanbrake.agent("a") as run:
        create(client.messages)
    assert run.cost_usd == pytest.approx(0.002)


def test_compaction_is_paid_for_too(api, client, traced):
    compaction = {"type": "compaction", "input_tokens": 5000, "output_tokens": 500}
    api.script(
        Reply("Hi", usage={**USAGE, "iterations": [compaction, {"type": "message", **USAGE}]})
    )
    create(client.beta.messages)
    seen = traced.models[0].attributes
    assert seen["gen_ai.usage.input_tokens"] == 6000
    assert seen["gen_ai.usage.cost"] == pytest.approx(6 * COST)


def test_an_unknown_model_is_unpriced_until_it_is_given_a_price(api, client, traced):
    api.script(says(), says())
    with spanbrake.agent("a") as run:
        client.messages.create(**{**REQUEST, "model": "in-house-7"})
    assert "gen_ai.usage.cost" not in traced.models[0].attributes
    assert traced.models[0].attributes["spanbrake.cost.unpriced"] is True
    assert traced.agents[0].attributes["spanbrake.run.cost_incomplete"] is True
    assert not run.cost_is_complete

    prices = {"in-house-7": spanbrake.Price(input=1, output=5)}
    spanbrake.instrument(tracer_provider=traced.provider, prices=prices)
    client.messages.create(**{**REQUEST, "model": "in-house-7"})
    assert traced.models[1].attributes["gen_ai.usage.cost"] == pytest.approx(0.0015)


class Verdict(pydantic.BaseModel):
    guilty: bool


@needs_new_sdk
def test_parsed_output_is_kept_and_a_reply_that_fails_its_schema_is_still_paid_for(
    api, client, traced
):
    api.script(says('{"guilty": true}'), says("no idea"))
    with spanbrake.agent("a") as run:
        assert client.messages.parse(**REQUEST, output_format=Verdict).parsed_output.guilty
        with pytest.raises(pydantic.ValidationError):
            client.messages.parse(**REQUEST, output_format=Verdict)
    assert total(traced.models, "gen_ai.usage.cost") == pytest.approx(2 * COST)
    assert [failure.type for failure in run.failures] == ["schema"]


def test_an_unknown_block_type_does_no_harm(api, client, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    api.script(Reply({"type": "hologram", "depth": 3}, "Hi", usage=USAGE))
    assert create(client.messages).content[0].depth == 3
    assert "hologram" in traced.models[0].attributes["gen_ai.output.messages"]


def test_a_fault_in_recording_is_logged_once_and_the_reply_arrives(
    api, client, traced, monkeypatch, caplog
):
    broken = Reply("Hi", usage={"input_tokens": "many", "output_tokens": 1})
    api.script(broken, broken, broken)
    with pytest.raises(TypeError):
        create(client.messages)
    monkeypatch.delenv("SPANBRAKE_STRICT")
    with caplog.at_level(logging.WARNING, "spanbrake"):
        assert [create(client.messages).content[0].text for _ in range(2)] == ["Hi", "Hi"]
    assert len([record for record in caplog.records if record.name == "spanbrake"]) == 1
    assert len(traced.models) == 3


def test_an_api_error_reaches_the_caller_and_marks_the_span(api, client, traced):
    api.script(ApiError(400, message="prompt is too long"))
    with pytest.raises(anthropic.BadRequestError):
        create(client.messages)
    (span,) = traced.models
    assert span.status.status_code is StatusCode.ERROR
    assert span.attributes["spanbrake.failure.type"] == "permanent"
    assert "too long" not in span.to_json()


@pytest.mark.parametrize(
    ("stop_reason", "outcome"), [("max_tokens", "truncated"), ("refusal", "refused")]
)
def test_a_cut_or_refused_reply_is_no_success(stop_reason, outcome, api, client, traced):
    api.script(Reply("I was about to", stop_reason=stop_reason))
    with spanbrake.agent("a") as run:
        create(client.messages)
    assert run.outcome == traced.models[0].attributes["spanbrake.outcome"] == outcome
    assert traced.models[0].status.status_code is StatusCode.ERROR


def test_counting_tokens_is_no_turn(api, client, traced):
    with spanbrake.agent("a") as run:
        client.messages.count_tokens(model=MODEL, messages=REQUEST["messages"])
    assert (run.turns, traced.models) == (0, [])


@pytest.mark.parametrize("style", [create, stream])
def test_gzipped_replies_are_read(style, traced, options):
    with ScriptedServer([says()], gzip=True) as api, api.client(**options) as client:
        style(client.messages)
    assert total(traced.models, "gen_ai.usage.cost") == pytest.approx(COST)


@pytest.mark.parametrize("style", [create, stream])
def test_bedrock(style, api, traced, options, monkeypatch):
    monkeypatch.setitem(REQUEST, "model", "global.anthropic.claude-sonnet-4-5-20250929-v1:0")
    keys = {"aws_access_key": "x", "aws_secret_key": "x", "aws_region": "us-east-1"}
    api.script(says())
    with anthropic.AnthropicBedrock(base_url=api.url, **keys, **options) as client:
        style(client.messages)
    (span,) = traced.models
    assert span.attributes["gen_ai.provider.name"] == "aws.bedrock"
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(0.0045)


@pytest.mark.parametrize("style", [create, stream])
def test_vertex(style, api, traced, options, monkeypatch):
    monkeypatch.setitem(REQUEST, "model", "claude-sonnet-4-5@20250929")
    keys = {"access_token": "x", "project_id": "p", "region": "global"}
    api.script(says())
    with anthropic.AnthropicVertex(base_url=api.url + "/v1", **keys, **options) as client:
        style(client.messages)
    (span,) = traced.models
    assert span.attributes["gen_ai.provider.name"] == "gcp.vertex_ai"
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(0.0045)


def test_foundry(api, traced, options):
    if not hasattr(anthropic, "AnthropicFoundry"):
        pytest.skip("this version has no Foundry client")
    api.script(says())
    with anthropic.AnthropicFoundry(base_url=api.url, api_key="x", **options) as client:
        create(client.messages)
    assert total(traced.models, "gen_ai.usage.cost") == pytest.approx(COST)


# Each has a key or a token of its own, so that it looks for no cloud's credentials.
PLATFORMS = {
    "AnthropicBedrockMantle": {"api_key": "x", "aws_region": "us-east-1"},
    "AnthropicAWS": {"api_key": "x", "aws_region": "us-east-1", "workspace_id": "w"},
    "AnthropicGoogleCloud": {"token_provider": lambda: "x", "project": "p", "workspace_id": "w"},
}


@needs_new_sdk
@pytest.mark.parametrize("style", [create, stream, acreate])
@pytest.mark.parametrize(
    ("platform", "model", "provider", "cost"),
    [
        ("AnthropicBedrockMantle", f"anthropic.{MODEL}", "aws.bedrock", 1.1 * COST),  # regional
        ("AnthropicAWS", MODEL, "anthropic", COST),
        ("AnthropicGoogleCloud", MODEL, "anthropic", COST),
    ],
)
def test_other_platforms(platform, model, provider, cost, style, api, traced, options, monkeypatch):
    monkeypatch.setitem(REQUEST, "model", model)
    settings = {"base_url": api.url, **PLATFORMS[platform], **options}

    async def awaited():
        async with getattr(anthropic, f"Async{platform}")(**settings) as client:
            await style(client.messages)

    api.script(ApiError(529, retry_after=0.001), says())
    with spanbrake.agent("a", budget_usd=1) as run:
        if style in AWAITED:
            asyncio.run(awaited())
        else:
            with getattr(anthropic, platform)(**settings) as client:
                style(client.messages)
    (span,) = traced.models
    assert span.attributes["gen_ai.provider.name"] == provider
    assert span.attributes["gen_ai.usage.cost"] == run.cost_usd == pytest.approx(cost)
    assert run.outcome == "recovered"


@pytest.mark.parametrize("is_async", [False, True])
def test_batch_results_cost_half_and_count_once(is_async, api, client, traced, options):
    api.script(says("one"), says("two"))
    requests = [{"custom_id": name, "params": REQUEST} for name in "ab"]
    batch = client.messages.batches.create(requests=requests)

    async def read():
        async with api.async_client(**options) as other:
            return [result async for result in await other.messages.batches.results(batch.id)]

    with spanbrake.agent("a") as run:
        for _ in range(2):
            results = asyncio.run(read()) if is_async else client.messages.batches.results(batch.id)
            assert [r.result.message.content[0].text for r in results] == ["one", "two"]
    assert [s.attributes["gen_ai.usage.cost"] for s in traced.models] == pytest.approx(
        [COST / 2] * 2
    )
    assert run.cost_usd == pytest.approx(COST)


@needs_new_sdk
def test_middleware_still_sees_the_call(api, traced, options):
    seen = []

    def middleware(request, call_next):
        seen.append(request.json["model"])
        return call_next(request)

    api.script(says(), says())
    with api.client(middleware=[middleware], **options) as client, spanbrake.agent("a") as run:
        create(client.messages)
        stream(client.messages)
    assert seen == [MODEL, MODEL]
    assert (len(traced.models), run.cost_usd) == (2, pytest.approx(2 * COST))
