"""A Pydantic AI agent with a budget, a loop guard and one trace for each run."""

from pydantic_ai import Agent

import spanbrake
from spanbrake.integrations.pydantic_ai import guard

spanbrake.instrument()

agent = Agent("anthropic:claude-haiku-4-5", name="support", capabilities=[guard(budget_usd=0.50)])


@agent.tool_plain
def search(query: str) -> str:
    """Search the help centre."""
    return f"No article on {query}."


try:
    print(agent.run_sync("How do I get a refund?").output)
except spanbrake.Stopped as stop:
    print(f"Stopped: {stop}")
