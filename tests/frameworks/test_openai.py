"""The plain ``openai`` client, which needs no adapter."""

import asyncio
import gc
import json
import subprocess
import sys

import pytest

import spanbrake
from frameworks.driver import USAGE, needs
from frameworks.scenarios import EXAMPLES, values, warning_for_repeats
from spanbrake.testing import ApiError, Events, Reply, ToolCall, capture_spans
from spanbrake_exporter import attributes as attr
from support.tools import clean_env

openai = needs("openai")

import httpx2  # noqa: E402
import pydantic  # noqa: E402

from support.openai_server import OpenAIServer  # noqa: E402

MODEL = "gpt-5"
COST = 0.00225  # of USAGE
HELLO = [{"role": "user", "content": "Hello"}]
WITH_USAGE = {"stream_options": {"include_usage": True}}
REFUNDS = Reply("Looking", ToolCall("search", {"query": "refunds"}), usage=USAGE)
THOUGHT = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]}


@pytest.fixture
def captured():
    with capture_spans() as spans:
        spanbrake.instrument(tracer_provider=spans.provider, capture="all")
        yield spans


@pytest.fixture
def server():
    with OpenAIServer() as started:
        yield started


@pytest.fixture(params=["chat", "responses"])
def api(request):
    return request.param


def create(client, api, via=None, **options):
    resource = client.chat.completions if api == "chat" else client.responses
    given = {"messages": HELLO} if api == "chat" else {"input": "Hello"}
    if options.get("stream") and api == "chat":
        given |= WITH_USAGE
    return (getattr(resource, via) if via else resource).create(
        **{"model": MODEL, **given, **options}
    )


def content(span, key):
    return json.loads(span.attributes[key])


def chat_loop(client, search, *, stream=False):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    while True:
        if stream:
            with client.chat.completions.stream(model=MODEL, messages=messages, **WITH_USAGE) as s:
                reply = s.get_final_completion().choices[0].message
        else:
            reply = create(client, "chat", messages=messages).choices[0].message
        if not reply.tool_calls:
            return reply.content
        messages.append(reply)
        for call in reply.tool_calls:
            result = search(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        assert "Loop warning" not in str(messages)


def responses_loop(client, search, *, stream=False, held=None):
    items, previous = [{"role": "developer", "content": "Be brief."}, *HELLO], {}
    while True:
        previous = {"conversation": "conv_1"} if held == "conversation" else previous
        if stream:
            with client.responses.stream(model=MODEL, input=items, **previous) as events:
                reply = events.get_final_response()
        else:
            reply = create(client, "responses", input=items, **previous)
        calls = [item for item in reply.output if item.type == "function_call"]
        if not calls:
            return reply.output_text
        if held:
            items, previous = [], {"previous_response_id": reply.id}
        else:
            items += reply.output
        for call in calls:
            output = search(**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": output}
            )


@pytest.fixture(
    params=[
        (chat_loop, {}),
        (chat_loop, {"stream": True}),
        (responses_loop, {}),
        (responses_loop, {"stream": True}),
        (responses_loop, {"held": "previous_response_id"}),
        (responses_loop, {"held": "conversation"}),
    ],
    ids=lambda param: "-".join([param[0].__name__, *map(str, param[1].values())]),
)
def loop(request):
    function, options = request.param
    return lambda client, search=lambda query: "No results": function(client, search, **options)


def read_raw(client, api):
    return create(client, api, "with_raw_response").parse()


def read_raw_stream(client, api):
    return list(create(client, api, "with_raw_response", stream=True).parse())


def read_lazily(client, api):
    with create(client, api, "with_streaming_response") as response:
        return response.parse()


def read_stream(client, api):
    return list(create(client, api, stream=True))


@pytest.mark.parametrize("read", [create, read_raw, read_raw_stream, read_lazily, read_stream])
def test_a_call_is_one_priced_span_and_is_otherwise_untouched(server, api, read):
    item = {"type": "message", "role": "assistant", "id": "m", "status": "completed"}
    item["content"] = [{"type": "output_text", "text": "Hi", "annotations": []}]
    server.script(*[Reply("Hi" if api == "chat" else item, usage=USAGE, id="r1")] * 2)
    bare = read(server.client(), api)
    with capture_spans() as captured:
        spanbrake.instrument(tracer_provider=captured.provider)
        with spanbrake.agent("a", budget_usd=1) as run:
            assert read(server.client(), api) == bare
    assert server.requests[0] == server.requests[1]
    (span,) = captured.models
    assert span.name == "chat gpt-5"
    assert span.attributes[attr.PROVIDER] == "openai"
    assert span.attributes[attr.RESPONSE_ID] == "r1"
    assert span.attributes[attr.FINISH_REASONS] == ("stop",)
    assert span.attributes[attr.COST] == run.cost_usd == pytest.approx(COST)
    assert (run.outcome, run.output, run.cost_is_complete) == ("completed", "Hi", True)


@pytest.mark.parametrize("stream", [False, True])
def test_an_async_call_is_priced(server, captured, api, stream):
    async def main():
        async with server.async_client() as client, spanbrake.agent("a") as run:
            reply = await create(client, api, stream=stream)
            if stream:
                assert [event async for event in reply]
            assert run.cost_usd == pytest.approx(COST)

    server.script(Reply("Hi", usage=USAGE))
    asyncio.run(main())
    (span,) = captured.models
    assert (attr.TIME_TO_FIRST_CHUNK in span.attributes) == stream
    assert attr.OUTCOME not in span.attributes


def test_cached_and_reasoning_tokens_are_parts_of_their_totals(server, captured, api):
    details = {"cache_read_input_tokens": 8000, "output_tokens_details": {"thinking_tokens": 60}}
    server.script(Reply("Hi", usage=USAGE | details))
    create(server.client(), api)
    marks = captured.models[0].attributes
    assert (marks[attr.INPUT_TOKENS], marks[attr.CACHE_READ_TOKENS]) == (9000, 8000)
    assert (marks[attr.OUTPUT_TOKENS], marks[attr.REASONING_TOKENS]) == (100, 60)
    assert marks[attr.COST] == pytest.approx(COST + 8000 * 0.125e-6)


@pytest.mark.parametrize(("tier", "factor"), [("default", 1), ("flex", 0.5), ("priority", 2)])
def test_the_service_tier_sets_the_price(server, captured, api, tier, factor):
    server.script(Reply("Hi", usage=USAGE, extra={"service_tier": tier}))
    read_stream(server.client(), api)
    assert captured.models[0].attributes[attr.COST] == pytest.approx(COST * factor)


def test_a_web_search_is_charged(server, captured):
    searches = [
        {"type": "web_search_call", "status": "completed", "action": {"type": kind}}
        for kind in ("search", "open_page")
    ]
    server.script(Reply(*searches, "Hi", usage=USAGE))
    create(server.client(), "responses")
    assert captured.models[0].attributes[attr.COST] == pytest.approx(COST + 0.01)


def test_an_azure_deployment_is_priced_by_the_model_that_answers(server, captured, api):
    client = server.client(openai.AzureOpenAI, azure_endpoint=server.url, api_version="2025-04-01")
    server.script(Reply("Hi", usage=USAGE, model="gpt-5-2025-08-07"))
    with spanbrake.agent("a", budget_usd=1) as run:
        create(client, api, model="support-bot")
    assert run.cost_usd == pytest.approx(COST)
    assert captured.models[0].attributes[attr.PROVIDER] == "azure.ai.openai"


@pytest.mark.parametrize(("model", "cost"), [("gpt-5", COST), ("claude-haiku-4-5", 0.0015)])
def test_a_gateways_route_is_priced_by_the_model_that_answers(server, captured, model, cost):
    server.script(Reply("Hi", usage=USAGE, model=model))
    with spanbrake.agent("a", budget_usd=1) as run:
        create(server.client(), "chat", model="smart")
    assert run.cost_usd == pytest.approx(cost)


def test_a_model_with_no_price_gets_no_second_call_under_a_dollar_budget(server, captured):
    server.script("Hi", "Hi")
    client = server.client()
    with pytest.raises(spanbrake.BudgetExceeded, match="price"), spanbrake.agent("a", budget_usd=1):
        [create(client, "chat", model="home-made") for _ in range(2)]
    assert len(server.requests) == 1


def test_another_vendors_address_gets_that_vendors_price(captured):
    def answer(_):
        usage = {"prompt_tokens": 1000, "completion_tokens": 100}
        return httpx2.Response(200, json={"choices": [], "usage": usage})

    for url, model in (
        ("https://api.groq.com/openai/v1", "openai/gpt-oss-120b"),
        ("https://models.example/v1", "gpt-oss-120b"),
    ):
        http = httpx2.Client(transport=httpx2.MockTransport(answer))
        client = openai.OpenAI(base_url=url, api_key="dummy", http_client=http)
        create(client, "chat", model=model)
    listed, unknown = captured.models
    assert listed.attributes[attr.PROVIDER] == "groq"
    assert listed.attributes[attr.COST] > 0
    assert unknown.attributes[attr.UNPRICED]


def test_a_stream_without_usage_still_spends_the_budget(captured, caplog):
    def chat(client):
        for number in range(100):
            messages = [{"role": "user", "content": f"{number} " + "word " * 800}]
            list(client.chat.completions.create(model=MODEL, messages=messages, stream=True))

    with (
        OpenAIServer(lambda _: "four" * 100) as server,
        pytest.raises(spanbrake.BudgetExceeded),
        spanbrake.agent("a", budget_usd=2.5 * COST) as run,
    ):
        chat(server.client())
    assert len(server.requests) == 3
    assert "stream_options" not in server.requests[0]
    assert values(captured.models, attr.USAGE_ESTIMATED) == [True] * 3
    assert values(captured.models, attr.COST) == pytest.approx([COST] * 3, rel=0.05)
    assert not run.cost_is_complete
    assert caplog.text.count("include_usage") == 1


def test_a_gateways_zeros_are_no_free_reply(server, api):
    server.script(Reply("Hi", usage={"input_tokens": 0, "output_tokens": 0}))
    with spanbrake.agent("a") as run:
        create(server.client(), api)
    assert run.cost_usd > 0
    assert not run.cost_is_complete


def test_an_image_is_neither_exported_nor_estimated_as_text(server, captured):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 400_000}}
    server.script("Hi")
    messages = [{"role": "user", "content": [image]}]
    list(server.client().chat.completions.create(model=MODEL, messages=messages, stream=True))
    (span,) = captured.models
    assert span.attributes[attr.INPUT_TOKENS] < 1000
    assert content(span, attr.INPUT_MESSAGES)[0]["parts"] == [
        {"type": "blob", "modality": "image", "mime_type": "image/png", "size": 300_000}
    ]


@pytest.mark.parametrize("how", ["closed", "dropped", "unread"])
def test_a_stream_that_is_left_early_ends_with_an_estimate(server, captured, api, how, request):
    gc.freeze()  # so that collecting looks only at this test's objects
    request.addfinalizer(gc.unfreeze)
    server.script(Reply("word " * 100, breaks="hang"))
    stream = create(server.client(), api, stream=True)
    if how != "unread":
        next(stream)
    if how != "dropped":
        stream.close()
    del stream
    gc.collect()
    spanbrake.shutdown()
    (span,) = captured.models
    assert span.attributes[attr.OUTCOME] == "unfinished"
    assert span.attributes[attr.USAGE_ESTIMATED]
    assert span.attributes[attr.COST] > 0


@pytest.mark.parametrize("breaks", ["cut", "overloaded"])
def test_a_stream_that_breaks_is_a_transient_failure(server, captured, api, breaks):
    server.script(Reply("word " * 100, breaks=breaks))
    if (api, breaks) == ("responses", "overloaded"):
        assert read_stream(server.client(), api)[-1].type == "error"
    else:
        with pytest.raises(openai.APIError):
            read_stream(server.client(), api)
    (span,) = captured.models
    assert span.attributes[attr.FAILURE_TYPE] == "transient"
    assert span.attributes[attr.OUTPUT_TOKENS] > 10


def test_a_stream_that_ends_too_soon_is_a_failure(server, captured, api):
    server.script(Events())
    assert read_stream(server.client(), api) == []
    assert captured.models[0].attributes[attr.ERROR_TYPE] == "incomplete_stream"


def test_a_failed_response_is_a_failure(server, captured):
    failed = {"status": "failed", "error": {"code": "server_error", "message": "Oh"}, "usage": None}
    server.script(Reply(extra=failed))
    assert create(server.client(), "responses").status == "failed"
    assert captured.models[0].attributes[attr.FAILURE_TYPE] == "transient"


@pytest.mark.parametrize(
    ("why", "outcome"), [("max_tokens", "truncated"), ("content_filter", "refused")]
)
def test_a_reply_that_was_cut_off_is_no_success(server, captured, api, why, outcome):
    server.script(Reply("Hi", stop_reason=why))
    with spanbrake.agent("a") as run:
        create(server.client(), api)
    assert run.outcome == outcome


def test_output_that_fails_its_schema_was_still_paid_for(server, captured):
    class Answer(pydantic.BaseModel):
        count: int

    server.script(Reply('{"count": "many"}', usage=USAGE))
    with pytest.raises(pydantic.ValidationError):
        server.client().chat.completions.parse(model=MODEL, messages=HELLO, response_format=Answer)
    marks = captured.models[0].attributes
    assert (marks[attr.FAILURE_TYPE], marks[attr.COST]) == ("schema", pytest.approx(COST))


def test_a_page_in_place_of_a_reply_reaches_the_application(server, captured):
    server.script(Events(b"<html>Sign in</html>"))
    assert create(server.client(), "chat") == "<html>Sign in</html>"
    assert len(captured.models) == 1


def test_a_malformed_request_gets_the_apis_own_error(server, captured):
    with pytest.raises(openai.BadRequestError), spanbrake.agent("a"):
        create(server.client(), "chat", messages="Hello")


def test_a_background_response_is_priced_once_when_it_is_fetched(server, captured):
    server.script(Reply("Hi", usage=USAGE))
    client = server.client()
    with spanbrake.agent("a") as run:
        queued = create(client, "responses", background=True)
        assert run.cost_usd == 0
        client.responses.retrieve(queued.id)
        client.responses.retrieve(queued.id)
    assert (run.cost_usd, run.turns, run.output) == (pytest.approx(COST), 1, "Hi")


@pytest.mark.parametrize("usage", [None, USAGE])
def test_a_background_response_that_fails_is_a_failure(usage):
    def answer(request):
        queued = {"id": "resp_1", "status": "queued"}
        failed = {**queued, "status": "failed", "error": {"code": "server_error"}, "usage": usage}
        return httpx2.Response(200, json=queued if request.method == "POST" else failed)

    http = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="dummy", http_client=http)
    with spanbrake.agent("a") as run:
        client.responses.retrieve(create(client, "responses", background=True).id)
    assert ([one.type for one in run.failures], run.outcome) == (["transient"], "failed")
    assert run.cost_usd == pytest.approx(COST if usage else 0)


def test_retries_have_one_cap_and_end_in_the_fallback_model(server, captured, api):
    server.script(*[ApiError(503, retry_after=0.001)] * 2, Reply("Hi", usage=USAGE))
    with spanbrake.agent("a", fallback_model="gpt-5-mini") as run:
        create(server.client(max_retries=1), api)
    assert [body["model"] for body in server.requests] == [MODEL, MODEL, "gpt-5-mini"]
    assert (run.outcome, run.turns, len(captured.models)) == ("recovered", 1, 1)


def test_a_retry_names_no_model_if_the_request_named_none(server, captured):
    server.script(ApiError(503, retry_after=0.001), Reply("Hi", usage=USAGE))
    with spanbrake.agent("a"):
        server.client().responses.create(prompt={"id": "pmpt_1"}, input="Hello")
    assert server.requests == [{"prompt": {"id": "pmpt_1"}, "input": "Hello"}] * 2


def test_a_warning_rescues_a_loop_of_undecorated_tools(captured, loop):
    warning, seen = warning_for_repeats("search"), []

    def script(request):
        seen.append(json.dumps(request))
        return "Rescued" if warning in seen[-1] else REFUNDS

    with OpenAIServer(script) as server, spanbrake.agent("a") as run:
        assert loop(server.client()) == "Rescued"
    assert (seen[-1].count(warning), seen[-1].count("Be brief.")) == (1, 1)
    assert (run.turns, run.tool_calls) == (4, 3)
    assert values(captured.tools, attr.TOOL_INFERRED) == [True] * 3
    assert values(captured.tools, attr.LOOP_ACTION) == [None, None, "warn"]
    assert values(captured.models, attr.INPUT_CHANGED) == [None] * 4


def test_a_loop_is_stopped_and_stays_stopped(captured, loop):
    ran = []

    @spanbrake.tool
    def search(query):
        ran.append(query)
        return "No results"

    def run_and_go_on(client):
        with pytest.raises(spanbrake.LoopDetected):
            loop(client, search)
        create(client, "chat")

    with (
        OpenAIServer(lambda _: REFUNDS) as server,
        pytest.raises(spanbrake.LoopDetected),
        spanbrake.agent("a"),
    ):
        run_and_go_on(server.client())
    assert (len(ran), len(server.requests), len(captured.tools)) == (4, 5, 5)


def test_a_user_message_after_each_result_hides_no_loop(captured):
    def chat(client):
        messages = list(HELLO)
        for _ in range(9):
            reply = create(client, "chat", messages=messages).choices[0].message
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "None"}
            messages += [reply, result, {"role": "user", "content": "Here is the screenshot."}]

    with (
        OpenAIServer(lambda _: REFUNDS) as server,
        pytest.raises(spanbrake.LoopDetected),
        spanbrake.agent("a"),
    ):
        chat(server.client())
    assert len(server.requests) == 5


def test_observing_changes_no_request(server, captured, loop):
    server.script(*[REFUNDS] * 6, "Done")
    with spanbrake.agent("a", mode="observe"):
        assert loop(server.client()) == "Done"
    assert "Loop warning" not in json.dumps(server.requests)
    assert captured.agents[0].attributes[attr.LOOP_ACTION] == "stop"


def test_each_message_is_exported_once(server, captured, loop):
    both = [ToolCall("search", {"query": query}, id=query) for query in ("cats", "dogs")]
    server.script(Reply(THOUGHT, "Looking", *both), "Done")
    with spanbrake.agent("a"):
        loop(server.client(), lambda query: f"On {query}")
    first, second = captured.models
    assert content(first, attr.SYSTEM_INSTRUCTIONS) == [{"type": "text", "content": "Be brief."}]
    assert content(first, attr.INPUT_MESSAGES) == [
        {"role": "user", "parts": [{"type": "text", "content": "Hello"}]}
    ]
    assert content(first, attr.OUTPUT_MESSAGES)[0]["parts"][-2:] == [
        {"type": "tool_call", "id": call.id, "name": "search", "arguments": call.input}
        for call in both
    ]
    assert second.attributes[attr.INPUT_OFFSET] == 2
    assert [message["parts"] for message in content(second, attr.INPUT_MESSAGES)] == [
        [{"type": "tool_call_response", "id": query, "response": f"On {query}"}]
        for query in ("cats", "dogs")
    ]


def test_a_warning_follows_an_output_that_has_no_place_for_text(captured):
    def script(request):
        call_id = f"call_{len(request['input'])}"
        return Reply({"type": "shell_call", "call_id": call_id, "action": {"commands": ["ls"]}})

    output = {"type": "shell_call_output", "output": [{"stdout": "", "stderr": "Denied"}]}
    with OpenAIServer(script) as server, spanbrake.agent("a"):
        items = list(HELLO)
        for _ in range(4):
            (call,) = create(server.client(), "responses", input=items).output
            items += [call, {**output, "call_id": call.call_id}]
    *_, answer, note = server.requests[-1]["input"]
    assert answer["output"] == output["output"]
    assert note["role"] == "developer"
    assert warning_for_repeats("shell") in note["content"]


def test_the_hook_finds_the_sdks_seam():
    from spanbrake.integrations.openai import install

    assert install() == []


def test_the_example_runs(tmp_path):
    with OpenAIServer(["Hello"]) as server:
        env = clean_env(HOME=tmp_path, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="dummy")
        command = [sys.executable, EXAMPLES / "guard_openai.py"]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Hello" in done.stdout
    assert "1 turn" in done.stdout
