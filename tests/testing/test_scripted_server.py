import asyncio
import itertools
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanbrake.testing import ApiError, Disconnect, Events, Reply, ScriptedServer, ToolCall
from support.tools import missing

MODEL = "claude-sonnet-4-6"
HI = {"role": "user", "content": "Hi"}
ASK = {"model": MODEL, "max_tokens": 64, "messages": [HI]}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
needs_threads = pytest.mark.skipif(anthropic.__version__ < "2", reason="threads came with 2.x")


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def client(server):
    return server.client(max_retries=0)


def streamed(client, **request):
    with client.messages.stream(**{**ASK, **request}) as stream:
        return stream.get_final_message()


def blocks(message):
    return [block.model_dump(exclude_none=True) for block in message.content]


def test_replies_come_in_order_and_requests_are_kept(server, client):
    server.script(Reply("Looking", ToolCall("search", {"q": "x"})), "Done")
    first = client.messages.create(**ASK, extra_headers={"X-Team": "a"})
    second = client.beta.messages.create(**ASK)

    assert (first.stop_reason, first.model) == ("tool_use", MODEL)
    assert (first.content[1].name, first.content[1].input) == ("search", {"q": "x"})
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Done")
    assert server.requests == [ASK, ASK]
    assert server.headers[0]["x-team"] == "a"
    assert [path.partition("?")[0] for path in server.paths] == ["/v1/messages"] * 2


def test_a_reply_served_twice_gets_new_ids():
    with ScriptedServer(itertools.repeat(Reply(ToolCall("search")))) as server:
        first, second = (server.client().messages.create(**ASK) for _ in range(2))
    assert first.id != second.id
    assert first.content[0].id != second.content[0].id


@pytest.mark.parametrize("gzip", [False, True])
def test_a_stream_adds_up_to_the_plain_reply(gzip):
    with ScriptedServer(gzip=gzip) as server:
        client = server.client()

        @settings(max_examples=25)
        @given(st.text(min_size=1), st.dictionaries(st.text(), st.text()), st.integers(1, 20))
        def check(text, arguments, size):
            thinking = {"type": "thinking", "thinking": text, "signature": "s"}
            reply = Reply(thinking, text, ToolCall("f", arguments, id="t"), chunk_size=size)
            server.script(reply, reply)
            plain, joined = client.messages.create(**ASK), streamed(client)
            assert blocks(joined) == blocks(plain)
            assert (joined.usage, joined.stop_reason) == (plain.usage, plain.stop_reason)

        check()
        server.script("Hi")
        headers = client.messages.with_raw_response.create(**ASK).headers
        assert ("content-encoding" in headers) == gzip


def test_usage_is_as_given_or_grows_with_the_conversation(server, client):
    server.script(Reply("a", usage={"input_tokens": 5, "cache_read_input_tokens": 9}), "a", "a")
    given_usage = streamed(client).usage
    assert (given_usage.input_tokens, given_usage.cache_read_input_tokens) == (5, 9)

    short = client.messages.create(**ASK).usage.input_tokens
    assert client.messages.create(**ASK, system="word" * 1000).usage.input_tokens >= short + 999
    assert client.messages.count_tokens(model=MODEL, messages=[HI]).input_tokens == short


def test_the_sdk_retries_errors_and_lost_connections(server):
    server.script(Disconnect(), ApiError(429, retry_after=0.01), "At last")
    assert server.client().messages.create(**ASK).content[0].text == "At last"
    assert len(server.requests) == 3


def test_an_error_has_the_apis_shape(server, client):
    server.script(ApiError(429, message="Slow down", retry_after=7))
    with pytest.raises(anthropic.RateLimitError) as caught:
        client.messages.create(**ASK)
    assert caught.value.body["error"] == {"type": "rate_limit_error", "message": "Slow down"}
    assert caught.value.response.headers["retry-after"] == "7"


@pytest.mark.parametrize(
    ("breaks", "error"),
    [("overloaded", "overloaded_error"), ("cut", "peer closed|Connection error")],
)
def test_a_reply_can_break_midway(server, client, breaks, error):
    server.script(*[Reply("word " * 40, breaks=breaks)] * 2)
    seen = []
    with pytest.raises(Exception, match=error):
        seen.extend(event.type for event in client.messages.create(**ASK, stream=True))
    assert "content_block_delta" in seen
    assert "message_stop" not in seen
    with pytest.raises(anthropic.APIError):
        client.messages.create(**ASK)


def test_raw_events_are_sent_as_given(server, client):
    server.script(Events({"type": "message_stop"}, b": comment\n\n"))
    with client.messages.with_streaming_response.create(**ASK, stream=True) as response:
        body = response.read()
    assert body == b'event: message_stop\ndata: {"type":"message_stop"}\n\n: comment\n\n'


@pytest.mark.parametrize("reply", [Reply("a", delay=600), Reply("a", breaks="hang")])
def test_a_slow_reply_times_out_and_does_not_hold_up_closing(server, client, reply):
    server.script(reply)
    with pytest.raises(anthropic.APITimeoutError):
        client.messages.create(**ASK, timeout=0.1)
    server.close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", client.base_url.port))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ([], "no reply left"),
        (lambda request: 1 / 0, "ZeroDivisionError"),
        (lambda request: None, "not a reply"),
    ],
)
def test_a_faulty_script_is_named_and_not_retried(script, words):
    with ScriptedServer(script) as server, pytest.raises(anthropic.BadRequestError, match=words):
        server.client().messages.create(**ASK)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "messages",
    [
        [HI, CALL],
        [HI, CALL, HI],
        [HI, CALL, {"role": "user", "content": [{"type": "text", "text": "a"}, RESULT]}],
        [HI, CALL, {"role": "user", "content": [RESULT, RESULT]}],
        [{"role": "user", "content": [RESULT]}],
    ],
)
def test_unpaired_tool_calls_are_refused_without_using_a_reply(server, client, messages):
    server.script("Fine")
    with pytest.raises(anthropic.BadRequestError, match="tool_result"):
        client.messages.create(**{**ASK, "messages": messages})
    paired = [HI, CALL, {"role": "user", "content": [RESULT]}, HI]
    assert client.messages.create(**{**ASK, "messages": paired}).content[0].text == "Fine"


def test_a_script_function_serves_requests_at_the_same_time():
    everyone = threading.Barrier(8)

    def echo(request):
        everyone.wait(60)
        return request["system"]

    with ScriptedServer(echo) as server, ThreadPoolExecutor(8) as pool:
        client = server.client()
        replies = pool.map(lambda name: client.messages.create(**ASK, system=name), "abcdefgh")
        assert "".join(reply.content[0].text for reply in replies) == "abcdefgh"


def test_clients_reach_the_server_in_spite_of_a_proxy(server, monkeypatch):
    async def ask():
        async with server.async_client() as client:
            return await client.messages.create(**ASK)

    with ScriptedServer() as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        server.script("Sync", "Async")
        assert server.client().messages.create(**ASK).content[0].text == "Sync"
        assert asyncio.run(ask()).content[0].text == "Async"
    assert proxy.requests == []


@needs_threads
@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_continues_a_thread_that_the_server_holds(stream):
    @anthropic.beta_tool
    def search(q: str) -> str:
        """Search."""
        return q.upper()

    seen = []

    def model(request):
        seen.append((len(request["messages"]), request["system"]))
        return Reply(ToolCall("search", {"q": "x"})) if len(seen) < 3 else "Done"

    with ScriptedServer(model) as server:
        messages = server.client().beta.messages
        runner = messages.tool_runner(**ASK, system="Be brief", tools=[search], stream=stream)
        assert runner.until_done().content[0].text == "Done"
    assert seen == [(1, "Be brief"), (3, "Be brief"), (5, "Be brief")]
    assert [len(request["messages"]) for request in server.requests] == [1, 1, 1]


def test_an_unknown_thread_is_reported_with_its_code(client):
    thread = {"type": "continue", "previous_message_id": "msg_gone"}
    with pytest.raises(anthropic.NotFoundError, match="thread_not_found"):
        client.beta.messages.create(**ASK, extra_body={"thread": thread})


@pytest.mark.parametrize("beta", [False, True])
def test_a_batch_takes_one_reply_for_each_request(server, client, beta):
    server.script("One", ApiError(400), Disconnect())
    batches = (client.beta if beta else client).messages.batches
    batch = batches.create(requests=[{"custom_id": name, "params": ASK} for name in "abc"])
    assert batches.retrieve(batch.id).request_counts.succeeded == 1

    results = {entry.custom_id: entry.result for entry in batches.results(batch.id)}
    assert [results[name].type for name in "abc"] == ["succeeded", "errored", "expired"]
    assert results["a"].message.usage.service_tier == "batch"


def test_vertex_routes(server):
    client = anthropic.AnthropicVertex(
        base_url=f"{server.url}/v1", access_token="dummy", project_id="p", region="global"
    )
    server.script("Plain", "Streamed")
    model = "claude-haiku-4-5@20251001"
    assert client.messages.create(**{**ASK, "model": model}).model == model
    assert streamed(client).content[0].text == "Streamed"
    assert client.messages.count_tokens(model=model, messages=[HI]).input_tokens > 0


def test_bedrock_routes_and_framing(server):
    try:
        import botocore  # noqa: F401
    except ImportError:
        missing("botocore is not installed")
    keys = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
    client = anthropic.AnthropicBedrock(base_url=server.url, **keys)
    server.script("Plain", "Streamed", Reply("word " * 40, breaks="overloaded"))
    model = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-6"
    assert client.messages.create(**{**ASK, "model": model}).model == model
    assert streamed(client).content[0].text == "Streamed"
    with pytest.raises(Exception, match="Overloaded"):
        streamed(client)
    if anthropic.__version__ >= "2":
        assert client.messages.count_tokens(model=model, messages=[HI]).input_tokens > 0


def test_a_malformed_request_gets_a_clear_answer(client):
    with pytest.raises(anthropic.BadRequestError, match=r"Malformed.*messages"):
        client.post("/v1/messages", cast_to=object, body={})


def test_mistakes_in_a_reply_are_refused_where_it_is_written():
    with pytest.raises(ValueError, match="breaks"):
        Reply("a", breaks="overload")
    with pytest.raises(TypeError, match="ToolCall"):
        Reply(["a", "b"])
