"""Other libraries' spans, made live, while spanbrake's own hook sees the same requests."""

import asyncio
import contextlib
from importlib import import_module

import pytest

import spanbrake
from dialects import services
from dialects.playback import (
    NAMES,
    assert_priced_once,
    assert_understood,
    counted,
    play,
    shows_arguments,
    values,
)
from dialects.services import MODEL, SEARCHES, TURN_COST, TURNS, USAGE
from frameworks.driver import needs
from spanbrake.testing import ApiError, Reply, ScriptedServer, capture_spans
from spanbrake_exporter import attributes as attr

needs("openinference.instrumentation.anthropic")
anthropic = needs("anthropic")

INSTRUMENTORS = [
    "openinference.instrumentation.anthropic",
    "opentelemetry.instrumentation.anthropic",
]
REQUEST = {"model": MODEL, "max_tokens": 100, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def records():
    return []


@pytest.fixture
def captured(records):
    with capture_spans() as captured:
        spanbrake.instrument(tracer_provider=captured.provider, on_failure=records.append)
        yield captured


@pytest.fixture(params=["alone", "in a request", "in a run"])
def scope(request, captured):
    if request.param == "in a run":
        return spanbrake.agent("outer", mode="observe", recovery=False)
    if request.param == "in a request":
        return captured.provider.get_tracer("web").start_as_current_span("GET /")
    return contextlib.nullcontext()


def assert_totals(run, turns):
    if isinstance(run, spanbrake.Run):
        assert (run.turns, run.cost_usd) == (turns, pytest.approx(TURN_COST * turns))


@pytest.mark.parametrize("name", NAMES)
def test_the_pinned_libraries_still_speak_as_recorded(name, records):
    recording = import_module("dialects.record").record(name)
    with capture_spans() as captured:
        spanbrake.instrument(tracer_provider=captured.provider, on_failure=records.append)
        play(recording, captured.provider)
    assert_understood(captured, records, with_arguments=shows_arguments(name))


@pytest.mark.parametrize("service", ["openinference", "openllmetry", "pydantic_ai"])
def test_a_traced_framework_counts_once_beside_the_hook(service, scope, captured, records):
    with ScriptedServer(services.script) as server, scope as run:
        getattr(services, service)(captured.provider, server)
    assert_priced_once(captured)
    assert_totals(run, TURNS)
    tools = counted(captured.tools)
    assert values(tools, attr.TOOL_NAME) == ["search"] * SEARCHES + ["fetch"]
    assert values(tools, attr.TURN) == list(range(1, TURNS))
    assert tools[4].attributes[attr.LOOP_ACTION] == "stop"
    assert [record.tool for record in records] == ["search", "fetch"]


@pytest.mark.parametrize("service", ["openinference", "openllmetry", "pydantic_ai"])
def test_a_run_stops_a_traced_frameworks_loop(service, captured):
    with (
        ScriptedServer(services.script) as server,
        pytest.raises(spanbrake.LoopDetected),
        spanbrake.agent("outer") as run,
    ):
        getattr(services, service)(captured.provider, server)
    assert (len(server.requests), run.turns, run.tool_calls) == (5, 5, 5)
    assert [record.type for record in run.failures] == ["loop"]


@pytest.mark.parametrize(
    ("service", "settings"),
    [
        (services.pydantic_ai, {"include_content": False}),
        (services.openinference, {"hide_inputs": True, "hide_outputs": True}),
    ],
)
def test_where_spans_hide_their_content_a_run_reads_the_messages(service, settings, captured):
    with ScriptedServer(services.script) as server, spanbrake.agent("outer", mode="observe") as run:
        service(captured.provider, server, **settings)
    assert run.tool_calls == len(counted(captured.tools)) == TURNS - 1
    assert [record.tool for record in run.failures] == ["search", "fetch"]


def create(client):
    client.messages.create(**REQUEST)


def raw_stream(client):
    list(client.messages.create(**REQUEST, stream=True))


def helper_stream(client):
    with client.messages.stream(**REQUEST) as stream:
        list(stream.text_stream)


async def async_create(client):
    await client.messages.create(**REQUEST)


async def async_stream(client):
    async with client.messages.stream(**REQUEST) as stream:
        await stream.get_final_message()


@pytest.mark.parametrize("instrumentor", INSTRUMENTORS)
@pytest.mark.parametrize("sdk_traces", [True, False])
class TestASecondAnthropicInstrumentor:
    @pytest.fixture(autouse=True)
    def _active(self, instrumentor, sdk_traces, captured):
        tracing = sdk_traces and {"tracer_provider": captured.provider}
        self.options = {"open_telemetry": tracing, "max_retries": 0}
        with (
            ScriptedServer(lambda _: Reply("Hello there", usage=USAGE)) as self.server,
            services.active(import_module(instrumentor).AnthropicInstrumentor(), captured.provider),
        ):
            yield

    @pytest.mark.parametrize("send", [create, raw_stream, helper_stream])
    def test_each_request_is_counted_and_priced_once(self, send, scope, captured):
        with scope as run:
            for _ in range(3):
                send(self.server.client(**self.options))
        assert_priced_once(captured, turns=3)
        assert_totals(run, 3)

    @pytest.mark.parametrize("send", [async_create, async_stream])
    def test_so_are_identical_requests_side_by_side(self, send, scope, captured):
        async def many():
            async with self.server.async_client(**self.options) as client:
                await asyncio.gather(*(send(client) for _ in range(8)))

        with scope as run:
            asyncio.run(many())
        assert_priced_once(captured, turns=8)
        assert_totals(run, 8)

    def test_so_is_a_stream_that_is_left_early(self, scope, captured):
        with scope as run, self.server.client(**self.options).messages.stream(**REQUEST) as stream:
            next(iter(stream))
        assert len(counted(captured.models)) == 1
        assert len(list(filter(None, values(captured.spans, attr.COST)))) == 1
        assert getattr(run, "turns", 1) == 1

    @pytest.mark.parametrize("send", [create, helper_stream])
    def test_a_failed_request_has_one_record(self, send, scope, records):
        self.server.script(ApiError(400))
        with scope, pytest.raises(anthropic.BadRequestError):
            send(self.server.client(**self.options))
        assert [record.error_type for record in records] == ["BadRequestError"]
