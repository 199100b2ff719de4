"""The SDK's tool runner has an agent span of its own, which is no sub-agent."""

import anthropic
import pytest
from opentelemetry.sdk.trace import TracerProvider

import spanbrake
from spanbrake import analysis
from spanbrake.console.main import main
from spanbrake.testing import Reply
from support.agents import HELLO, REQUEST, calls, needs_new_sdk

pytestmark = needs_new_sdk


@anthropic.beta_tool
def fetch_orders() -> str:
    """List the orders."""
    return "order 1042, " * 3334


@pytest.fixture
def two_runners(api):
    """One conversation, whose second question still carries the first one's large result."""
    provider = TracerProvider()
    spanbrake.instrument(tracer_provider=provider, destinations=["local"])
    api.script(calls("fetch_orders", usage=None), *[Reply("Done.")] * 2)
    client, messages = api.client(open_telemetry={"tracer_provider": provider}), list(HELLO)
    with spanbrake.agent("support"):
        for _ in range(2):
            request = {**REQUEST, "messages": messages, "tools": [fetch_orders], "thread": False}
            answer = client.beta.messages.tool_runner(**request).until_done()
            said = {"role": "assistant", "content": answer.content}
            messages = [*api.requests[-1]["messages"], said, {"role": "user", "content": "More?"}]
    assert spanbrake.flush(60)


def test_a_runner_is_shown_under_its_own_name(two_runners, capsys):
    assert main(["show"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("tool_runner") == 2
    assert "─ support" not in shown


def test_a_result_is_charged_for_the_turns_of_a_later_runner_too(two_runners):
    found = analysis.explain()
    costs = {part.name: part.cost_usd for part in found.by_cause}
    assert costs["fetch_orders"] > 0.9 * found.run.cost_usd
