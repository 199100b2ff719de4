"""A runtime that reports by explicit events, inside runs that have budgets."""

import pytest

import spanbrake
from spanbrake import event
from support.agents import COST, MODEL, USAGE


def test_a_response_without_token_counts_is_estimated():
    with spanbrake.agent("a") as run:
        event.model_request(MODEL, messages="word " * 800)
        event.model_response(content="word " * 80)
    assert run.cost_usd == pytest.approx(0.003, rel=0.05)
    assert not run.cost_is_complete


def test_an_agent_that_was_never_started_counts_towards_each_run_around_it():
    costs = []
    for _ in range(2):
        with spanbrake.session("chat-1"), spanbrake.agent("lead") as run:
            event.model_request(MODEL, agent="worker")
            event.model_response(agent="worker", **USAGE)
        costs.append(run.cost_usd)
    assert costs == pytest.approx([COST, COST])
