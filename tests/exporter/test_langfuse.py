import json
from base64 import b64decode
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from spanbrake_exporter import Langfuse, Otlp

MAPPING = json.loads((Path(__file__).parents[1] / "fixtures/langfuse_mapping.json").read_text())
CHAT = {"gen_ai.operation.name": "chat"}
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "helper"}


@pytest.fixture
def project(backend):
    return Langfuse("pk-lf-dummy", "sk-lf-dummy", base_url=backend.url)


def context_of(span_id, is_remote=False):
    trace_id = int(MAPPING["trace_id"], 16)
    return span_id and trace.SpanContext(trace_id, int(span_id, 16), is_remote, trace.TraceFlags(1))


def end_the_fixtures_spans(processor):
    resource = Resource(MAPPING["resource"])
    for span in MAPPING["spans"]:
        processor.on_end(
            ReadableSpan(
                span["name"],
                context_of(span["span_id"]),
                context_of(span["parent_id"]),
                resource,
                span["attributes"],
                status=trace.Status(
                    trace.StatusCode[span["status"]], span["status_message"] or None
                ),
                start_time=1,
                end_time=2,
            )
        )


@pytest.mark.parametrize("relayed", [False, True])
def test_a_trace_is_mapped_as_the_fixture_says(export, project, backend, receiver, relayed):
    apm = receiver()
    sender = export(Otlp(apm.url), *[project][relayed:], capture="all")
    end_the_fixtures_spans(sender.processor)
    assert sender.flush()
    if relayed:
        relay = export(project, capture="all")
        assert all(relay.processor.submit(request.message) for request in apm.requests)
        assert relay.flush()

    expected = {span["name"]: span["expected"] for span in MAPPING["spans"] if span["expected"]}
    assert sorted(span.name for span in backend.spans) == sorted(expected)
    for name, wanted in expected.items():
        span = backend.named(name)
        got = {
            key: json.loads(span.attributes[key])
            if isinstance(value, list | dict)
            else span.attributes.get(key)
            for key, value in wanted["attributes"].items()
        }
        assert (name, span.parent_id, got) == (name, wanted["parent_id"], wanted["attributes"])
        assert span.attributes.keys().isdisjoint(wanted["absent"])
    for span in MAPPING["spans"]:
        whole = apm.named(span["name"])
        assert (whole.parent_id, whole.attributes) == (span["parent_id"], span["attributes"])


def test_requests_are_addressed_and_signed_as_langfuse_asks(export, backend, monkeypatch):
    for name, value in backend.langfuse_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LANGFUSE_RELEASE", "r9")
    backend.default.body, backend.default.headers = b"{}", {"Content-Type": "application/json"}
    sender = export()
    sender.emit("chat", attributes=CHAT)
    assert sender.flush()
    (request,) = backend.requests
    assert request.path == "/api/public/otel/v1/traces"
    assert b64decode(request.headers["authorization"][6:]) == b"pk-lf-dummy:sk-lf-dummy"
    assert request.headers["x-langfuse-ingestion-version"] == "4"
    assert backend.named("chat").attributes["langfuse.release"] == "r9"


def test_agent_spans_close_ranks_over_the_services_own(export, project, backend):
    sender = export(project)
    with (
        sender.span("POST /ask", {"session.id": "s1"}),
        sender.span("agent", AGENT),
        sender.span("retrieve"),
        sender.span("SELECT") as innermost,
    ):
        sender.emit("early", attributes=CHAT)
        assert sender.flush()  # while its ancestors are still open
    background = trace.set_span_in_context(innermost)
    assert sender.flush()
    sender.tracer.start_span("late", background, attributes=CHAT).end()
    assert sender.flush()
    agent = backend.named("agent")
    assert {span.name: span.parent_id for span in backend.spans} == {
        "agent": None,
        "early": agent.span_id,
        "late": agent.span_id,
    }
    assert {span.attributes["langfuse.trace.name"] for span in backend.spans} == {"helper"}
    assert {span.attributes["session.id"] for span in backend.spans} == {"s1"}


def test_a_span_under_a_remote_parent_becomes_a_root(export, project, backend):
    sender = export(project)
    caller = trace.set_span_in_context(trace.NonRecordingSpan(context_of("ab", is_remote=True)))
    sender.tracer.start_span("chat m", caller, attributes=CHAT).end()
    assert sender.flush()
    assert backend.named("chat m").parent_id is None


def test_the_first_chunk_becomes_the_completion_start(export, project, backend):
    sender = export(project)
    streamed = CHAT | {"gen_ai.response.time_to_first_chunk": 1.5}
    sender.tracer.start_span("chat", attributes=streamed, start_time=10**9).end(5 * 10**9)
    assert sender.flush()
    moment = backend.named("chat").attributes["langfuse.observation.completion_start_time"]
    assert moment == "1970-01-01T00:00:02.500000+00:00"


def test_a_resources_odd_environment_is_respelt_with_a_warning(export, project, backend, caplog):
    sender = export(project, resource=Resource({"deployment.environment.name": "Prod EU.1"}))
    sender.emit("chat", attributes=CHAT)
    assert sender.flush()
    assert backend.named("chat").attributes["langfuse.environment"] == "prod-eu-1"
    assert "'Prod EU.1'" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("sdk_first", [True, False])
def test_beside_langfuses_own_sdk_each_span_arrives_once(launch, backend, sdk_first):
    source = f"""
    from langfuse import Langfuse
    from spanbrake_exporter import choose_destinations
    provider = TracerProvider()
    chat = lambda name: provider.get_tracer("app").start_span(name, attributes=RUN).end()
    if {sdk_first}:
        Langfuse(tracer_provider=provider)
    chosen = choose_destinations(provider, ours=False)
    assert chosen == ([] if {sdk_first} else ["langfuse"])
    provider.add_span_processor(DurableSpanProcessor(chosen))
    chat("before")
    Langfuse(tracer_provider=provider)
    chat("after")
    assert provider.force_flush()
    """
    assert launch(source, backend.langfuse_env).wait() == 0
    assert sorted(span.name for span in backend.spans) == ["after", "before"]
