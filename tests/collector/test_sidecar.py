"""The sidecar, run for real between a sender and scripted backends."""

import base64
import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from collector.servers import SECRETS, Collector, Jaeger
from spanbrake_exporter import DurableSpanProcessor, Langfuse
from spanbrake_exporter import attributes as attr
from spanbrake_exporter._privacy import _CONTENT
from support.otlp import Receiver, Reply, wait_until
from support.serving import PATIENCE, Trace, body_of, http, looping, send
from support.tools import clean_env

pytestmark = pytest.mark.slow

SIDECAR = ["sidecar", "langfuse"]
MARKER = "planted-marker-7f3a"
CONTENT = [*_CONTENT, *(f"{key}.0.text" for key in _CONTENT), "gen_ai.a_name_not_yet_in_use"]
MAPPING = json.loads((Path(__file__).parents[1] / "fixtures/langfuse_mapping.json").read_text())


@pytest.fixture
def apm():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def langfuse():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def sidecar(apm, langfuse):
    with Collector(SIDECAR, apm=apm.url, langfuse=langfuse.url) as collector:
        yield collector


def sent_to(receiver):
    return b"".join(request.body for request in receiver.requests)


def ids(spans):
    return {span.span_id for span in spans}


def test_content_reaches_langfuse_and_never_the_apm(sidecar, apm, langfuse):
    trace = Trace()
    raised = {"exception.type": "KeyError", "exception.message": MARKER}
    events = [
        ("exception", {**raised, "exception.stacktrace": MARKER}),
        ("gen_ai.user.message", {"content": MARKER}),
    ]
    agent = trace.new_id()
    content = dict.fromkeys(CONTENT, MARKER)
    trace.chat({**content, "shop.prompt": MARKER}, under=agent, events=events)
    trace.tool("search", MARKER, MARKER, under=agent, error=MARKER)
    trace.span("SELECT", {**content, "db.query.text": "SELECT 1"}, under=agent)
    trace.agent(attributes={"spanbrake.root": True}, own=agent)
    trace.span("POST /chat", {"http.route": "/chat"}, own=trace.root, error=MARKER, events=events)
    send(sidecar.url, trace.spans)

    chat, tool, query, run, request = sorted(apm.wait_for(5), key=lambda span: span.end)
    assert MARKER.encode() not in sent_to(apm)
    assert chat.attributes == {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in trace.spans[0].attributes.items()
        if value != MARKER
    }
    assert (tool.status, request.status) == ("ERROR", "ERROR")
    assert request.events[0] == ("exception", {"exception.type": "KeyError"})
    assert query.attributes == {"db.query.text": "SELECT 1"}
    assert run.parent_id == request.span_id

    assert ids(langfuse.wait_for(3)) == ids([chat, tool, run])
    assert langfuse.named(run.name).parent_id is None
    assert langfuse.named(tool.name).attributes["langfuse.observation.output"] == MARKER
    first = langfuse.requests[0]
    assert first.path == "/api/public/otel/v1/traces"
    assert first.headers["x-langfuse-ingestion-version"] == "4"
    keys = base64.b64encode(b"pk-lf-dummy:sk-lf-dummy").decode()
    assert first.headers["authorization"] == f"Basic {keys}"
    assert "authorization" not in apm.requests[0].headers


def test_the_apm_gets_every_attribute_of_ours_that_is_not_content(sidecar, apm):
    ours = {
        value for name, value in vars(attr).items() if name.isupper() and isinstance(value, str)
    }
    kept = dict.fromkeys({key for key in ours if not key.endswith(".")} - set(CONTENT), "x")
    send(sidecar.url, [Trace().span("chat", kept)])
    assert apm.wait_for(1)[0].attributes == kept


def test_the_demo_reaches_both_backends_once(sidecar, apm, langfuse):
    env = clean_env(
        OTEL_EXPORTER_OTLP_ENDPOINT=sidecar.url,
        SPANBRAKE_DESTINATIONS="otlp",
        SPANBRAKE_CAPTURE="all",
        **langfuse.langfuse_env,
    )
    subprocess.run([sys.executable, "-m", "spanbrake", "demo"], env=env, check=True)
    sidecar.stop()
    assert len(langfuse.spans) == len(ids(langfuse.spans)) > 10
    assert ids(langfuse.spans) <= ids(apm.spans)
    kinds = {span.attributes["langfuse.observation.type"] for span in langfuse.spans}
    assert kinds >= {"agent", "generation", "tool"}
    assert any(span.attributes.get(attr.LOOP_ACTION) == "stop" for span in apm.spans)
    said = [
        parsed(span.attributes["langfuse.observation.input"])[-1]["parts"][0]["content"]
        for span in langfuse.spans
        if span.parent_id is None and "langfuse.observation.input" in span.attributes
    ]
    assert said
    assert not [text for text in said if text.encode() in sent_to(apm)]


def parsed(value):
    return json.loads(value) if isinstance(value, str) and value[:1] in ("{", "[") else value


def with_resource(spans, resource):
    request = ExportTraceServiceRequest.FromString(body_of(spans))
    attributes = request.resource_spans[0].resource.attributes
    del attributes[:]
    for key, value in resource.items():
        attributes.add(key=key).value.string_value = value
    return request


def test_langfuse_gets_what_the_mapping_fixture_expects(sidecar, langfuse):
    trace = Trace()
    for span in MAPPING["spans"]:
        own = int(span["span_id"], 16)
        trace.root = trace.root if span["parent_id"] else own
        under = span["parent_id"] and int(span["parent_id"], 16)
        error = span["status_message"] if span["status"] == "ERROR" else None
        trace.span(span["name"], span["attributes"], own=own, under=under, error=error)
    send(sidecar.url, with_resource(trace.spans, MAPPING["resource"]).SerializeToString())
    sidecar.stop()
    expected = {span["name"]: span["expected"] for span in MAPPING["spans"] if span["expected"]}
    assert {span.name for span in langfuse.spans} == set(expected)
    for name, wanted in expected.items():
        span = langfuse.named(name)
        assert span.parent_id == wanted["parent_id"]
        found = {key: parsed(span.attributes.get(key)) for key in wanted["attributes"]}
        assert found == wanted["attributes"], name
        assert not set(wanted["absent"]) & set(span.attributes), name


def test_the_collector_and_the_exporter_map_the_odd_cases_alike(sidecar, langfuse):
    trace = Trace()
    run = {attr.RUN_NAME: "researcher", attr.CONVERSATION_ID: "chat-81"}
    system = {attr.SYSTEM_INSTRUCTIONS: '[{"type":"text","content":"Hi"}]'}
    for odd in (
        {attr.TIME_TO_FIRST_CHUNK: 0.0005},
        {attr.INPUT_TOKENS: 5, attr.CACHE_READ_TOKENS: 100},
        {attr.INPUT_TOKENS: "12", attr.COST: 1},
        {**system, attr.INPUT_MESSAGES: "[]"},
        {**system, attr.INPUT_MESSAGES: "not a list"},
        system,
        {attr.RUN_ID: "r1", attr.FAILURE_INPUT: "{}", "anthropic.tool_result.content": "no"},
        {"spanbrake.metadata.plan": "pro", attr.BUDGET_SPENT: "usd"},
        {"langfuse.observation.type": "guardrail", attr.OUTCOME: "truncated"},
        {attr.KIND: "recovery", attr.FAILURE_TYPE: "transient", attr.FAILURE_INPUT: "{}"},
        {attr.FAILURE_TYPE: "permanent", attr.FAILURE_REASON: "No.", attr.FAILURE_MESSAGE: "No!"},
    ):
        trace.chat(run | odd)
    trace.tool("pay", {}, None, run, error="declined")
    totals = {attr.ROOT: True, attr.INPUT_TOKENS: 9, attr.RUN_OUTCOME: "budget"}
    trace.agent(attributes={**run, **totals, attr.AGENT_VERSION: "2", "spanbrake.metadata.a": 1})
    request = with_resource(trace.spans, {"deployment.environment": "EU Staging/2"})
    send(sidecar.url, request.SerializeToString())
    with Receiver() as direct:
        processor = DurableSpanProcessor([Langfuse("pk", "sk", base_url=direct.url)], capture="all")
        assert processor.submit(request)
        theirs = direct.wait_for(len(trace.spans))
        processor.shutdown()
    ours = {span.span_id: span for span in langfuse.wait_for(len(trace.spans))}

    def view(span):
        values = {key: parsed(value) for key, value in span.attributes.items()}
        if moment := values.get(key := "langfuse.observation.completion_start_time"):
            waited = datetime.fromisoformat(moment).timestamp() - span.start / 1e9
            values[key] = round(waited, 4)
        return span.parent_id, values

    for span in theirs:
        assert view(ours[span.span_id]) == view(span)


def test_nothing_is_lost_when_it_is_killed_during_an_outage(sidecar, apm, langfuse):
    apm.default = langfuse.default = Reply(503)
    traces = [looping(Trace(seed)) for seed in range(100)]
    for trace in traces:
        send(sidecar.url, trace.spans)
    wait_until(lambda: apm.requests and langfuse.requests, PATIENCE)
    sidecar.kill()
    assert not apm.spans
    assert not langfuse.spans

    apm.default = langfuse.default = Reply()
    sidecar.start()
    expected = {f"{span.context.span_id:016x}" for trace in traces for span in trace.spans}
    wait_until(lambda: ids(apm.spans) == ids(langfuse.spans) == expected, PATIENCE)


def test_what_it_holds_is_sent_when_it_is_told_to_stop(sidecar, apm, langfuse):
    trace = looping(Trace())
    send(sidecar.url, trace.spans)
    assert sidecar.stop() == 0
    assert len(apm.spans) == len(langfuse.spans) == len(trace.spans)


def test_large_spans_reach_langfuse_in_requests_that_it_takes(sidecar, langfuse):
    trace = Trace()
    for size in [900_000] * 6 + [6_000_000]:
        trace.tool("read", {}, "x" * size)
    trace.chat({f"llm.input_messages.{n}.message.content": "x" * 500_000 for n in range(12)})
    send(sidecar.url, trace.spans)
    assert len(langfuse.wait_for(8, PATIENCE)) == 8
    assert max(len(request.body) for request in langfuse.requests) < 5_000_000


@pytest.mark.parametrize(
    ("vendor", "header", "value", "longest_value", "largest_request"),
    [
        ("datadog", "dd-api-key", SECRETS["DD_API_KEY"], 25_000, 3_200_000),
        ("honeycomb", "x-honeycomb-team", SECRETS["HONEYCOMB_API_KEY"], 64_000, 3_200_000),
        ("grafana", "authorization", f"Basic {SECRETS['GRAFANA_OTLP_AUTH']}", 2048, 3_200_000),
        ("newrelic", "api-key", SECRETS["NEW_RELIC_LICENSE_KEY"], 4095, 1_000_000),
    ],
)
def test_each_vendor_gets_its_key_and_its_limits(
    vendor, header, value, longest_value, largest_request, apm
):
    trace = Trace()
    for size in [100_000] + [2000] * 2000:
        trace.span("SELECT", {"db.query.text": "x" * size, "input.value": MARKER})
    with Collector(["sidecar", f"apm/{vendor}"], apm=apm.url) as sidecar:
        send(sidecar.url, body_of(trace.spans))
        spans = apm.wait_for(len(trace.spans), PATIENCE)
    assert {request.headers[header] for request in apm.requests} == {value}
    assert max(len(span.attributes["db.query.text"]) for span in spans) == longest_value
    assert max(len(request.body) for request in apm.requests) <= largest_request
    assert MARKER.encode() not in sent_to(apm)


def test_jaeger_shows_the_trace():
    trace = looping(Trace())
    trace.agent()
    with Jaeger() as jaeger, Collector(["sidecar", "apm/jaeger"], apm=jaeger.url) as sidecar:
        send(sidecar.url, trace.spans)
        url = f"{jaeger.query}/api/traces/{trace.id}"
        (shown,) = wait_until(lambda: http("GET", url).json()["data"], PATIENCE)
    assert sorted(span["operationName"] for span in shown["spans"]) == sorted(
        span.name for span in trace.spans
    )
    assert "opening hours" not in str(shown)
