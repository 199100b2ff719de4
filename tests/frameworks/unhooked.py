"""For adapters that price the calls of a model whose SDK spanbrake has no hook on."""

import itertools

import pytest

import spanbrake
from frameworks.driver import Agent
from frameworks.scenarios import values
from spanbrake.testing import Reply
from spanbrake_exporter import attributes as attr


def unhooked(client):
    """Make a client stand for an SDK that spanbrake has no hook on."""
    request = type(client).request
    client.request = getattr(request, "__wrapped__", request).__get__(client)
    return client


@pytest.mark.parametrize("limit", ["budget_usd", "max_tokens"])
def replies_without_usage_spend_a_budget(scenarios, limit):
    def search(query: str) -> str:
        """Search."""
        return f"{query} " + "word " * 800  # a thousand tokens

    def script(_):
        nothing = {"input_tokens": 0, "output_tokens": 0}
        return Reply(scenarios.call(query=f"topic {next(numbers)}"), usage=nothing)

    # The first three requests carry three results between them, and the fourth three more.
    numbers, budget = itertools.count(), {"budget_usd": 0.0075, "max_tokens": 5500}[limit]
    with pytest.raises(spanbrake.BudgetExceeded, match=f"has used .* of {limit}"):
        scenarios.play(script, Agent([search], {limit: budget}))
    assert values(scenarios.captured.models, attr.USAGE_ESTIMATED) == [True] * 4
    assert scenarios.root().attributes[attr.RUN_COST_INCOMPLETE]
