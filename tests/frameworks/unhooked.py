"""For adapters that price the calls of a model whose SDK spanbrake has no hook on."""

import pytest

import spanbrake
from frameworks.driver import Agent
from spanbrake.testing import Reply
from spanbrake_exporter import attributes as attr


def unhooked(client):
    """Make a client stand for an SDK that spanbrake has no hook on."""
    request = type(client).request
    client.request = getattr(request, "__wrapped__", request).__get__(client)
    return client


def no_usage_stops_a_dollar_budget(scenarios):
    nothing = {"input_tokens": 0, "output_tokens": 0}
    with pytest.raises(spanbrake.BudgetExceeded):
        scenarios.play(
            lambda _: Reply(scenarios.call(query="cats"), usage=nothing),
            Agent([scenarios.search], {"budget_usd": 1}),
        )
    assert scenarios.root().attributes[attr.RUN_TURNS] == 1
    assert scenarios.root().attributes[attr.RUN_COST_INCOMPLETE]
