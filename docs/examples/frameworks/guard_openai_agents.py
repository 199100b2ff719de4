"""An OpenAI Agents SDK agent with a budget, a loop guard and one trace for each run."""

from agents import Agent, Runner, function_tool, set_tracing_disabled

import spanbrake
from spanbrake.integrations.openai_agents import guard

spanbrake.instrument()
set_tracing_disabled(True)  # the SDK's own tracer, which uploads to OpenAI


@function_tool
def search(query: str) -> str:
    """Search the help centre."""
    return f"No article on {query}."


agent = guard(Agent(name="support", model="gpt-6-luna", tools=[search]), budget_usd=0.50)

try:
    print(Runner.run_sync(agent, "How do I get a refund?").final_output)
except spanbrake.Stopped as stop:
    print(f"Stopped: {stop}")
