import asyncio
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

import spanbrake
from spanbrake.testing import Reply, ScriptedServer, capture_spans
from support.agents import COST, REQUEST, STYLES, USAGE, calls, says, with_execute


@spanbrake.tool
def page(number: int) -> str:
    """Read a page."""
    return f"the text of page {number}"


def paging():
    return [*(calls("page", number=number) for number in range(10)), says()]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("limit", "requests", "outcome"),
    [
        ({"budget_usd": 2.5 * COST}, 3, "budget"),
        ({"max_tokens": 2000}, 2, "budget"),
        ({"max_turns": 4}, 4, "turn_limit"),
        ({"max_tool_calls": 2}, 3, "budget"),
    ],
)
def test_each_limit_stops_the_run_even_unsampled(style, limit, requests, outcome, api):
    api.script(*paging())
    with capture_spans(sampler=ALWAYS_OFF) as captured:
        spanbrake.instrument(tracer_provider=captured.provider)
        with (
            pytest.raises(spanbrake.BudgetExceeded, match=next(iter(limit))),
            spanbrake.agent("a", **limit) as run,
        ):
            style(api.client(), run, [page])
    assert (len(api.requests), run.outcome) == (requests, outcome)


def test_wall_time(traced):
    with spanbrake.agent("a", max_seconds=0.02) as run:
        time.sleep(0.03)
        with pytest.raises(spanbrake.BudgetExceeded, match="max_seconds"):
            page(1)
    assert traced.agents[0].attributes["spanbrake.budget.spent"] == "max_seconds"
    assert run.tool_calls == 0


def test_observing_only_marks_a_spent_budget(api, traced):
    api.script(*paging())
    with spanbrake.agent("a", budget_usd=COST, mode="observe") as run:
        with_execute(api.client(), run, [page])
    assert (run.outcome, run.turns) == ("completed", 11)
    assert traced.agents[0].attributes["spanbrake.budget.spent"] == "budget_usd"


def test_a_dollar_budget_refuses_a_model_that_has_no_price(api):
    with spanbrake.agent("a", budget_usd=5), pytest.raises(spanbrake.BudgetExceeded, match="price"):
        api.client().messages.create(**{**REQUEST, "model": "in-house-7"})
    assert api.requests == []


def test_a_session_budget_spans_its_runs_and_bare_calls(api):
    client, name = api.client(), str(uuid.uuid4())
    api.script(*[says()] * 5)
    with spanbrake.session(name, budget_usd=2.5 * COST), spanbrake.agent("a"):
        client.messages.create(**REQUEST)
    with spanbrake.session(name):
        client.messages.create(**REQUEST)
        with spanbrake.agent("b"):
            client.messages.create(**REQUEST)
        with pytest.raises(spanbrake.BudgetExceeded, match="session"):
            client.messages.create(**REQUEST)
    with spanbrake.session("another"):
        client.messages.create(**REQUEST)
    assert len(api.requests) == 4


@pytest.mark.parametrize("kind", ["tasks", "threads"])
def test_parallel_sub_agents_overshoot_by_one_call_at_most(kind, traced):
    budget = 10.5 * COST

    def work(client):
        with spanbrake.agent("worker"):
            while True:
                client.messages.create(**REQUEST)

    async def awork(client):
        async with spanbrake.agent("worker"):
            while True:
                await client.messages.create(**REQUEST)

    async def gather():
        async with api.async_client() as client:
            return await asyncio.gather(*(awork(client) for _ in range(30)), return_exceptions=True)

    with (
        ScriptedServer(lambda _: Reply("Hi", usage=USAGE, delay=0.02)) as api,
        spanbrake.agent("lead", budget_usd=budget) as run,
    ):
        if kind == "tasks":
            errors = asyncio.run(gather())
        else:
            with ThreadPoolExecutor(30) as pool, api.client() as client:
                jobs = [pool.submit(spanbrake.propagate(work), client) for _ in range(30)]
                errors = [job.exception() for job in jobs]
    assert all(isinstance(error, spanbrake.BudgetExceeded) for error in errors)
    assert budget <= run.cost_usd <= budget + COST
    assert len(run.failures) == 1


def test_calls_wait_for_a_reservation_and_are_not_refused_for_it(traced):
    async def main(api):
        async with api.async_client() as client, spanbrake.agent("a", budget_usd=0.1) as run:
            large = {**REQUEST, "max_tokens": 20_000}  # each could cost twice the budget
            await asyncio.gather(*(client.messages.create(**large) for _ in range(5)))
        return run

    with ScriptedServer(lambda _: says()) as api:
        run = asyncio.run(main(api))
    assert (run.outcome, run.turns) == ("completed", 5)


def test_a_call_made_while_reading_a_stream_does_not_wait_for_it(api, traced):
    api.script(says(), says())
    client = api.client()
    with (
        spanbrake.agent("a", budget_usd=0.1) as run,
        client.messages.stream(**{**REQUEST, "max_tokens": 20_000}) as stream,
    ):
        client.messages.create(**REQUEST)
        stream.until_done()
    assert (run.outcome, run.cost_usd) == ("completed", pytest.approx(2 * COST))


@pytest.mark.parametrize("value", [-1, float("nan"), "2", True])
def test_a_bad_limit_is_refused_by_name(value):
    with pytest.raises(ValueError, match="budget_usd"):
        spanbrake.agent("a", budget_usd=value)
