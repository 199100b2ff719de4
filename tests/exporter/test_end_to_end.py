"""A real client and agent, from ``spanbrake.instrument()`` to the backends."""

import json
import signal

import pytest
from opentelemetry.sdk.trace import TracerProvider

import spanbrake
from spanbrake.testing import Reply, ScriptedServer, ToolCall
from spanbrake_exporter import Langfuse, Otlp
from support import otlp

KEY = "sk-ant-api03-" + "Zx9" * 12
ASK = {"model": "claude-sonnet-5-6", "max_tokens": 100}


def converse(client, tool):
    messages = [{"role": "user", "content": "Где заказ? marmalade"}]
    while (reply := client.messages.create(**ASK, messages=messages)).stop_reason == "tool_use":
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": tool(reply)})


@pytest.mark.parametrize("content_destinations", [None, ["langfuse"]])
def test_the_apm_gets_the_whole_request_and_langfuse_the_agent(receiver, content_destinations):
    apm, langfuse = receiver(), receiver()
    provider = TracerProvider(shutdown_on_exit=False)
    tracer = provider.get_tracer("shop")
    spanbrake.instrument(
        tracer_provider=provider,
        destinations=[Otlp(apm.url), Langfuse("pk", "sk", base_url=langfuse.url)],
        capture="all",
        content_destinations=content_destinations,
        environment="staging",
    )

    @spanbrake.tool
    def find_order(number: int) -> dict:
        with tracer.start_as_current_span("SELECT orders"):
            return {"state": "в пути \ud800", "api_key": "hunter2", "note": f"use {KEY}"}

    with (
        ScriptedServer([Reply(ToolCall("find_order", {"number": 7})), "On its way."]) as server,
        tracer.start_as_current_span("POST /ask"),
        spanbrake.session("chat-81", user="u-7"),
        spanbrake.agent("support") as run,
    ):
        converse(server.client(api_key=KEY), lambda reply: run.execute(reply, [find_order]))
    assert spanbrake.flush(30)

    assert apm.named("invoke_agent support").parent_id == apm.named("POST /ask").span_id
    assert apm.named("SELECT orders").parent_id == apm.named("execute_tool find_order").span_id
    assert not any(key.startswith("langfuse.") for span in apm.spans for key in span.attributes)

    seen = [span.attributes for span in langfuse.spans]
    types = [each["langfuse.observation.type"] for each in seen]
    assert sorted(types) == ["agent", "generation", "generation", "tool"]
    root = langfuse.named("invoke_agent support")
    assert {span.parent_id for span in langfuse.spans if span is not root} == {root.span_id}
    assert root.parent_id is None
    labels = ("langfuse.trace.name", "session.id", "user.id", "langfuse.environment")
    assert {tuple(map(each.get, labels)) for each in seen} == {
        ("support", "chat-81", "u-7", "staging")
    }
    costs = [json.loads(each.get("langfuse.observation.cost_details", "{}")) for each in seen]
    assert sum(cost.get("total", 0) for cost in costs) == pytest.approx(run.cost_usd)
    assert run.cost_usd > 0
    assert "Где заказ?" in seen[types.index("generation")]["langfuse.observation.input"]
    assert "в пути \ufffd" in seen[types.index("tool")]["langfuse.observation.output"]

    to_apm, to_langfuse = (b"".join(r.body for r in each.requests) for each in (apm, langfuse))
    assert (b"marmalade" in to_apm) == (content_destinations is None)
    assert not any(secret in to_apm + to_langfuse for secret in (b"hunter2", KEY.encode()))


@pytest.mark.parametrize("reply", [otlp.Reply(401), otlp.Reply(503), otlp.Reply(hang=True)])
def test_a_failing_backend_fails_the_flush_and_not_the_agent(receiver, monkeypatch, reply):
    backend = receiver(default=reply)
    monkeypatch.setenv("SPANBRAKE_EXIT_TIMEOUT", "0.4")
    spanbrake.instrument(destinations=[Otlp(backend.url, timeout=600)], flush_interval=0.05)
    with ScriptedServer(["Hello", "Hello"]) as server, spanbrake.agent("support") as run:
        converse(server.client(), None)
        otlp.wait_until(lambda: backend.requests)
        converse(server.client(), None)
    assert (run.outcome, run.turns) == ("completed", 2)
    assert spanbrake.flush(0.2) is False


@pytest.mark.slow
@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL])
def test_an_agent_that_is_stopped_mid_run_shows_as_interrupted(launch, backend, death):
    source = """
    import contextlib, sqlite3, spanbrake
    def is_journalled():
        with contextlib.suppress(sqlite3.Error):
            spool = sqlite3.connect("file:home/spool.db?mode=ro", uri=True)
            with contextlib.closing(spool):
                return spool.execute("SELECT 1 FROM runs").fetchall()
    spanbrake.instrument(flush_interval=0.05)
    with spanbrake.agent("worker"):
        spanbrake.tool(lambda: None, name="step")()
        while not spanbrake.flush(30) or not is_journalled():
            time.sleep(0.05)
        spanbrake.flush(30); ready(); time.sleep(600)
    """
    process = launch(source, backend.otlp_env)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(death)
    assert process.wait() == -death
    assert launch("", backend.otlp_env, ["-m", "spanbrake", "flush", "--wait"]).wait() == 0
    step, run = backend.spans
    assert step.parent_id == run.span_id
    assert run.attributes["spanbrake.run.outcome"] == "interrupted"
