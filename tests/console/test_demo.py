import subprocess
import sys

import pytest

from spanbrake import analysis
from spanbrake.console.demo_script import reply_to
from spanbrake.testing import ApiError, ScriptedServer
from spanbrake_exporter import attributes as attr
from support.otlp import Receiver, Reply
from support.tools import clean_env

OUTCOMES = {"support": "completed", "researcher": "loop", "billing": "recovered"}


def demo(*words, code=0, **variables):
    command = [sys.executable, "-m", "spanbrake", "demo", *words]
    done = subprocess.run(command, env=clean_env(**variables), capture_output=True, text=True)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout + done.stderr


def outcomes():
    return {run.agent: run.outcome for run in analysis.runs(environment="demo")}


def test_the_demo_prints_stores_sends_and_reports_three_runs(home):
    with Receiver() as backend:
        shown = demo(**backend.otlp_env)
    for words in [
        "scripted",
        "policy-expert",
        "because fetch_orders returned 40 KB",
        "loop warned",
        "loop stopped",
        "retry 1",
        "fallback",
        "wait for a person",
        "also sent to otlp",
        (home / "demo.html").as_uri(),
    ]:
        assert words in shown
    assert outcomes() == OUTCOMES
    sent = sum(span.attributes.get(attr.COST, 0) for span in backend.spans)
    assert sent == pytest.approx(analysis.stats().cost_usd)
    assert sent > 0
    assert "Refunded $49.50" in (home / "demo.html").read_text("utf-8")


@pytest.mark.slow
def test_the_demo_ends_and_says_so_when_a_backend_refuses_and_stops_are_off():
    with Receiver() as backend:
        backend.default = Reply(401)
        shown = demo(code=1, SPANBRAKE_MODE="observe", **backend.otlp_env)
    assert "loop would be stopped" in shown
    assert "Not all were delivered to otlp" in shown


@pytest.mark.slow
def test_the_live_demo_uses_the_users_key_and_address():
    with ScriptedServer(reply_to) as server:
        shown = demo("--live", ANTHROPIC_API_KEY="dummy", ANTHROPIC_BASE_URL=server.url)
    assert "scripted" not in shown
    assert "dummy" in " ".join(server.headers[0].values())
    assert outcomes() == OUTCOMES


@pytest.mark.slow
def test_what_keeps_the_demo_from_running_is_named():
    with ScriptedServer([ApiError(401, "invalid x-api-key")]) as server:
        live = {"ANTHROPIC_BASE_URL": server.url}
        assert "needs ANTHROPIC_API_KEY" in demo("--live", code=2, **live)
        assert "invalid x-api-key" in demo("--live", code=2, ANTHROPIC_API_KEY="dummy", **live)
    assert "SPANBRAKE_DISABLED" in demo(code=2, SPANBRAKE_DISABLED=1)
    assert "OTEL_TRACES_SAMPLER" in demo(code=2, OTEL_TRACES_SAMPLER="always_off")
