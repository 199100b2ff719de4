"""A runtime that reports by explicit events, inside runs that have budgets."""

import pytest

import spanbrake
from spanbrake import event
from support.agents import MODEL


def test_a_response_without_token_counts_is_estimated():
    with spanbrake.agent("a") as run:
        event.model_request(MODEL, messages="word " * 800)
        event.model_response(content="word " * 80)
    assert run.cost_usd == pytest.approx(0.003, rel=0.05)
    assert not run.cost_is_complete
