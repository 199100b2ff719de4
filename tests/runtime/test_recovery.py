"""Retries, fallbacks, corrections and the policy gate."""

import asyncio
import threading

import anthropic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spanbrake
from spanbrake import policy
from spanbrake.recovery import Recovery, Remedy, Setback
from spanbrake.testing import ApiError, Disconnect
from support.agents import (
    REQUEST,
    STYLES,
    calls,
    repeating,
    results_sent,
    says,
    with_execute,
    with_runner,
    with_undecorated_tools,
)

QUICK = Recovery(first_delay=0.001)
GUARDED_STYLES = [style for style in STYLES if style is not with_undecorated_tools]


def flaky(failures, error=TimeoutError, **options):
    @spanbrake.tool(**options)
    def fetch(key: str) -> str:
        """Fetch."""
        fetch.ran += 1
        if fetch.ran <= failures:
            raise error("the warehouse is slow")
        return "fetched"

    fetch.ran = 0
    return fetch


def recoveries(traced):
    return [span for span in traced.spans if span.attributes.get("spanbrake.kind") == "recovery"]


@pytest.mark.parametrize("style", [with_execute, STYLES[1], with_runner])
def test_an_idempotent_tool_is_retried_and_each_retry_shows(style, api, traced):
    fetch = flaky(2, idempotent=True)
    api.script(calls("fetch", key="a"), says())
    with spanbrake.agent("a", recovery=QUICK) as run:
        style(api.client(), run, [fetch])
    (tool,) = traced.tools
    assert (fetch.ran, run.outcome, run.tool_calls) == (3, "recovered", 1)
    assert results_sent(api.requests[1])[0]["content"] == "fetched"
    assert [span.attributes["spanbrake.recovery.attempt"] for span in recoveries(traced)] == [1, 2]
    assert {span.parent.span_id for span in recoveries(traced)} == {tool.context.span_id}
    assert "spanbrake.failure.type" not in tool.attributes


def test_the_fallback_follows_three_retries(traced):
    fetch = flaky(9, idempotent=True, fallback=lambda key: f"cached {key}")
    with spanbrake.agent("a", recovery=QUICK):
        assert fetch("a") == "cached a"
    assert fetch.ran == 4
    actions = [span.attributes["spanbrake.recovery.action"] for span in recoveries(traced)]
    assert actions == ["retry", "retry", "retry", "fallback"]


@pytest.mark.parametrize("recovery", [QUICK, lambda _: Remedy("retry")])
def test_a_tool_that_is_not_declared_safe_never_runs_twice(recovery, traced):
    pay = flaky(1)
    with spanbrake.agent("a", recovery=recovery), pytest.raises(TimeoutError, match="slow"):
        pay("a")
    assert pay.ran == 1


@pytest.mark.parametrize("error", [PermissionError, RuntimeError, StopIteration])
def test_other_failures_go_back_unretried(error, api, traced):
    fetch = flaky(2, error, idempotent=True, fallback=lambda key: "cached")
    api.script(calls("fetch", key="a"), says())
    heard = []
    with spanbrake.agent("a", recovery=QUICK, on_failure=heard.append) as run:
        with_execute(api.client(), run, [fetch])
        with pytest.raises(error):
            fetch("b")
    (result,) = results_sent(api.requests[1])
    assert (result["is_error"], fetch.ran) == (True, 2)
    assert "the warehouse is slow" in result["content"]
    assert heard == run.failures
    assert [record.input for record in heard] == [{"key": "a"}, {"key": "b"}]


def test_a_users_rule_classifies_first(traced):
    rule = lambda error: "transient" if isinstance(error, KeyError) else None  # noqa: E731
    spanbrake.instrument(tracer_provider=traced.provider, failure_rules=[rule])
    with spanbrake.agent("a", recovery=QUICK):
        assert flaky(1, KeyError, idempotent=True)("a") == "fetched"


def test_the_model_gets_the_exact_error_three_times_and_then_the_fallback(api, traced):
    @spanbrake.tool(fallback=lambda **_: "a guess")
    def page(number: int) -> str:
        return "text"

    api.script(*(calls("page", number=word) for word in ("one", "two", "six", "ten")), says())
    with spanbrake.agent("a") as run:
        with_execute(api.client(), run, [page])
    answers = [results_sent(request)[0]["content"] for request in api.requests[1:]]
    assert all("number: Input should be a valid integer" in answer for answer in answers[:3])
    assert answers[3].startswith("a guess")
    assert {failure.type for failure in run.failures} == {"schema"}


def test_an_unknown_tool_is_a_schema_failure_that_names_the_real_ones(api, traced):
    api.script(calls("fetsh", key="a"), says())
    with spanbrake.agent("a") as run:
        with_execute(api.client(), run, [flaky(0)])
    assert "The tools are: fetch" in results_sent(api.requests[1])[0]["content"]
    assert run.failures[0].type == "schema"


def test_an_error_flag_is_no_clean_success(api, traced):
    def fetch(key):
        return {"is_error": True, "content": "no such key"}

    api.script(calls("fetch", key="a"), says())
    with spanbrake.agent("a") as run:
        with_execute(api.client(), run, [fetch])
    (result,) = results_sent(api.requests[1])
    assert (result["is_error"], result["content"]) == (True, "no such key")
    assert traced.tools[0].attributes["spanbrake.outcome"] == "error_result"
    assert run.outcome == "recovered"


def test_timeouts(traced):
    released = threading.Event()

    @spanbrake.tool(timeout=0.01)
    def blocks():
        released.wait(30)

    @spanbrake.tool(timeout=0.01, fallback=lambda: "instead")
    async def waits():
        await asyncio.sleep(30)

    with spanbrake.agent("a") as run:
        with pytest.raises(TimeoutError, match=r"0\.01 s"):
            blocks()
        assert asyncio.run(waits()) == "instead"
    released.set()
    assert [failure.type for failure in run.failures] == ["transient", "transient"]


def test_our_retries_and_the_sdks_share_one_cap_and_obey_the_server(api, traced):
    api.script(*[ApiError(429, retry_after=0.03)] * 9)
    with pytest.raises(anthropic.RateLimitError), spanbrake.agent("a", recovery=QUICK) as run:
        api.client().messages.create(**REQUEST)
    assert (len(api.requests), len(traced.models), run.outcome) == (4, 1, "failed")
    assert all(span.end_time - span.start_time >= 0.03e9 for span in recoveries(traced))
    assert len(run.failures) == 4


@pytest.mark.parametrize("max_retries", [0, 5])
def test_a_cap_that_the_client_was_given_is_the_cap(max_retries, api):
    api.script(*[ApiError(529)] * 9)
    with pytest.raises(anthropic.APIStatusError), spanbrake.agent("a", recovery=QUICK):
        api.client(max_retries=max_retries).messages.create(**REQUEST)
    assert len(api.requests) == 1 + max_retries


@pytest.mark.parametrize(
    "error", [ApiError(401), ApiError(400), ApiError(500, headers={"x-should-retry": "false"})]
)
def test_what_cannot_succeed_is_not_sent_again(error, api):
    api.script(error, says())
    with pytest.raises(anthropic.APIStatusError), spanbrake.agent("a", recovery=QUICK):
        api.client().messages.create(**REQUEST)
    assert len(api.requests) == 1


def test_a_fallback_model_takes_over_and_is_the_one_priced(api, traced):
    async def main():
        async with api.async_client() as client:
            return await client.messages.create(**REQUEST)

    api.script(Disconnect(), *[ApiError(529)] * 3, says())
    with spanbrake.agent("a", recovery=QUICK, fallback_model="claude-haiku-4-5") as run:
        assert asyncio.run(main()).model == "claude-haiku-4-5"
    assert (run.outcome, run.turns, run.cost_usd) == ("recovered", 1, pytest.approx(0.0015))


@given(st.integers(1, 3))
def test_the_default_waits_are_1_2_and_4_seconds_with_jitter(attempt):
    setback = Setback(
        type="transient", tool="t", attempt=attempt, can_retry=True, has_fallback=False
    )
    assert Recovery()(setback).delay == pytest.approx(2 ** (attempt - 1), rel=0.25)


@pytest.mark.parametrize("switch", [None, "SPANBRAKE_MODE=observe", "SPANBRAKE_DISABLED=1"])
@pytest.mark.parametrize("style", GUARDED_STYLES)
def test_a_denied_call_never_runs_whatever_the_switches(style, switch, api, monkeypatch):
    if switch:
        monkeypatch.setenv(*switch.split("="))
    spanbrake.instrument()
    fetch, seen = flaky(0, fallback=lambda key: "worked round"), []

    def gate(tool, arguments):
        seen.append((tool, arguments))
        return policy.deny("secret keys are off limits")

    api.script(calls("fetch", key="secret"), says())
    with pytest.raises(spanbrake.PolicyDenied) as denied, spanbrake.agent("a", policy=gate) as run:
        style(api.client(), run, [fetch])
    assert (fetch.ran, len(api.requests), run.outcome) == (0, 1, "policy")
    assert seen == [("fetch", {"key": "secret"})]
    assert denied.value.record.message == "secret keys are off limits"
    assert "secret" not in str(denied.value)


@pytest.mark.parametrize("style", [with_execute, with_runner])
def test_an_instruction_skips_the_call_and_the_run_goes_on(style, api):
    fetch = flaky(0)
    api.script(calls("fetch", key="a"), says())
    with spanbrake.agent("a", policy=lambda *_: policy.instruct("Ask for the id first.")) as run:
        style(api.client(), run, [fetch])
    assert "Ask for the id first." in results_sent(api.requests[1])[0]["content"]
    assert (fetch.ran, run.output) == (0, "Done.")


def test_a_model_that_ignores_an_instruction_is_in_a_loop(api):
    api.script(*repeating("fetch", key="a"))
    gate = lambda *_: policy.instruct("No.")  # noqa: E731
    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a", policy=gate) as run:
        with_execute(api.client(), run, [flaky(0)])


async def async_gate(tool, arguments):
    return policy.allow()


@pytest.mark.parametrize("gate", [lambda *_: 1 / 0, lambda *_: None, lambda *_: True, async_gate])
def test_a_gate_that_fails_or_gives_no_ruling_denies(gate):
    fetch = flaky(0)
    with spanbrake.agent("a", policy=gate), pytest.raises(spanbrake.PolicyDenied):
        fetch("a")
    assert fetch.ran == 0


def test_an_async_gate_is_awaited():
    @spanbrake.tool
    async def fetch():
        return "fetched"

    with spanbrake.agent("a", policy=async_gate):
        assert asyncio.run(fetch()) == "fetched"


def test_a_sub_agent_cannot_lift_its_parents_gate():
    with (
        spanbrake.agent("lead", policy=lambda *_: policy.deny()),
        spanbrake.agent("worker", policy=lambda *_: policy.allow()),
        pytest.raises(spanbrake.PolicyDenied),
    ):
        flaky(0)("a")
