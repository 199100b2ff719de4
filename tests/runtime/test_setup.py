"""Living with a service's own telemetry. The global provider can be set once, so most of these
run in a process of their own."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import spanbrake
from support.agents import COST, REQUEST, repeating, run_program, says, with_execute
from support.otlp import Receiver
from support.tools import missing

AGENT = f"""
        def converse(name="a"):
            with spanbrake.agent(name) as run:
                anthropic.Anthropic().messages.create(**{REQUEST})
            return run
"""


def pointing_at(api):
    return {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "dummy"}


def test_importing_claims_nothing_and_loads_little():
    done = run_program("""
        import signal, sys, threading
        import spanbrake
        print([name for name in ("anthropic", "opentelemetry", "sqlite3") if name in sys.modules])
        spanbrake.instrument(destinations=[])
        from opentelemetry import trace
        print(type(trace.get_tracer_provider()).__name__, threading.active_count())
        print("anthropic" in sys.modules, signal.getsignal(signal.SIGTERM).name)
    """)
    assert done.stdout.split() == ["[]", "ProxyTracerProvider", "1", "False", "SIG_DFL"]


@pytest.mark.parametrize("order", ["provider first", "spanbrake first"])
def test_a_fastapi_service_keeps_its_provider_sampler_resource_and_exporter(order, api, home):
    api.script(says(), says())
    done = run_program(
        f"""
        import importlib.util, json, signal, socket, threading, urllib.request
        import anthropic, fastapi, spanbrake, uvicorn
        from opentelemetry import trace
        from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased
        from spanbrake.testing import capture_spans
        {AGENT}
        resource = Resource({{"service.name": "shop", "deployment.environment.name": "prod"}})
        with capture_spans(resource=resource, sampler=ParentBased(ALWAYS_ON)) as captured:
            steps = [lambda: trace.set_tracer_provider(captured.provider), spanbrake.instrument]
            for step in steps if {order!r} == "provider first" else reversed(steps):
                step()
            assert trace.get_tracer_provider() is captured.provider
            assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            app = fastapi.FastAPI()
            app.get("/ask")(lambda: converse().cost_usd)
            if not importlib.util.find_spec("fastapi.telemetry"):  # later versions trace themselves
                app.add_middleware(OpenTelemetryMiddleware)
            listener = socket.create_server(("127.0.0.1", 0))
            server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            url = f"http://127.0.0.1:{{listener.getsockname()[1]}}/ask"
            unsampled = {{"traceparent": f"00-{{'1' * 32}}-{{'2' * 16}}-00"}}
            requests = [urllib.request.Request(url, headers=h) for h in ({{}}, unsampled)]
            costs = [json.load(urllib.request.urlopen(request)) for request in requests]
            server.should_exit = True
            thread.join()
            print(json.dumps([costs, [json.loads(span.to_json()) for span in captured.spans]]))
        """,
        **pointing_at(api),
    )
    costs, spans = json.loads(done.stdout)
    assert costs == pytest.approx([COST, COST])
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert [span["kind"] for span in spans if span["parent_id"] is None] == ["SpanKind.SERVER"]
    assert {span["resource"]["attributes"]["service.name"] for span in spans} == {"shop"}
    (model,) = [s["attributes"] for s in spans if s["attributes"].get("gen_ai.request.model")]
    assert model["gen_ai.usage.cost"] == pytest.approx(COST)
    assert model["deployment.environment.name"] == "prod"
    assert not home.exists()


def test_a_provider_that_is_set_later_gets_other_libraries_spans_priced():
    done = run_program("""
        import spanbrake
        from opentelemetry.trace import get_tracer, set_tracer_provider
        from spanbrake.testing import capture_spans
        spanbrake.instrument()
        with capture_spans() as captured:
            set_tracer_provider(captured.provider)
            get_tracer("other").start_span("chat", attributes={
                "gen_ai.operation.name": "chat", "gen_ai.request.model": "claude-sonnet-5-6",
                "gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}).end()
            print(captured.spans[0].attributes["gen_ai.usage.cost"])
    """)
    assert float(done.stdout) == pytest.approx(COST)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_standard_variables_send_one_tree_at_exit(protocol, api):
    api.script(says())
    with Receiver(protocol) as receiver:
        run_program(
            f"""
        import spanbrake
        spanbrake.instrument(environment="staging")
        import anthropic
        {AGENT}
        converse()
        """,
            **pointing_at(api),
            **receiver.otlp_env,
        )
    model, agent = sorted(receiver.spans, key=lambda span: span.name)
    assert model.parent_id == agent.span_id
    assert model.attributes["gen_ai.usage.cost"] == pytest.approx(COST)
    assert agent.resource["deployment.environment.name"] == "staging"


def test_opentelemetry_instrument_needs_no_change_to_the_code(api):
    api.script(says())
    with Receiver() as receiver:
        run_program(
            f"import anthropic; anthropic.Anthropic().messages.create(**{REQUEST})",
            command=[Path(sys.executable).with_name("opentelemetry-instrument")],
            **pointing_at(api),
            **{"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", **receiver.otlp_env},
            OTEL_METRICS_EXPORTER="none",
            OTEL_LOGS_EXPORTER="none",
        )
    (span,) = receiver.spans
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(COST)


def test_on_datadogs_provider_guards_work_and_one_message_explains(api):
    if find_spec("ddtrace") is None:
        missing("ddtrace is not installed")
    api.script(*repeating("search", query="x"))
    with Receiver() as agent:
        done = run_program(
            f"""
            import json, sys
            from ddtrace.opentelemetry import TracerProvider
            from ddtrace.trace import TraceFilter, tracer
            from opentelemetry import trace

            class Keep(TraceFilter):
                def process_trace(self, spans):
                    kept.extend({{**s.get_tags(), **s.get_metrics()}} for s in spans)

            kept = []
            tracer.configure(trace_processors=[Keep()])
            trace.set_tracer_provider(TracerProvider())
            import anthropic, spanbrake
            sys.path.append({str(Path(__file__).parents[1])!r})
            from support.agents import with_execute
            spanbrake.instrument()
            spanbrake.instrument()
            try:
                with spanbrake.agent("a") as run:
                    with_execute(anthropic.Anthropic(), run, {{"search": lambda query: "none"}})
            except spanbrake.LoopDetected:
                print(json.dumps(kept))
            """,
            **pointing_at(api),
            DD_TRACE_OTEL_ENABLED="true",
            DD_TRACE_AGENT_URL=agent.url,
            DD_INSTRUMENTATION_TELEMETRY_ENABLED="false",
            DD_REMOTE_CONFIGURATION_ENABLED="false",
            DD_CRASHTRACKING_ENABLED="false",
        )
    spans = json.loads(done.stdout)
    costs = [span["gen_ai.usage.cost"] for span in spans if "gen_ai.usage.cost" in span]
    assert costs == pytest.approx([COST] * len(api.requests))
    assert any(span.get("spanbrake.loop.action") == "stop" for span in spans)
    assert done.stderr.count("takes no span processors") == 1


def test_shutdown_stops_recording_and_leaves_the_provider_in_service(api, traced):
    api.script(says())
    spanbrake.shutdown()
    with spanbrake.agent("a") as run:
        api.client().messages.create(**REQUEST)
    traced.provider.get_tracer("app").start_span("still here").end()
    assert [span.name for span in traced.spans] == ["still here"]
    assert run.cost_usd == pytest.approx(COST)


def test_the_disabled_switch_wins_over_code(api, traced, monkeypatch, home):
    monkeypatch.setenv("SPANBRAKE_DISABLED", "1")
    spanbrake.instrument(tracer_provider=traced.provider, destinations=["local"])
    api.script(*repeating("search", query="x"))
    with spanbrake.agent("a", max_turns=2, mode="enforce") as run:
        with_execute(api.client(), run, {"search": lambda query: "none"})
    assert spanbrake.flush()
    assert (run.outcome, run.turns, traced.spans, home.exists()) == ("completed", 13, [], False)


def test_flush_is_true_only_if_all_was_delivered(monkeypatch):
    with Receiver() as receiver:
        for name, value in {**receiver.otlp_env, "SPANBRAKE_EXIT_TIMEOUT": "0.1"}.items():
            monkeypatch.setenv(name, value)
        spanbrake.instrument()
        with spanbrake.agent("delivered"):
            pass
        assert spanbrake.flush(30)
        assert [span.name for span in receiver.spans] == ["invoke_agent delivered"]
    with spanbrake.agent("stranded"):
        pass
    assert not spanbrake.flush(0.2)
