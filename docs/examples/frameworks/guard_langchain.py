"""A LangChain agent with a budget and a tool that is retried."""

from langchain.agents import create_agent

import spanbrake
from spanbrake.integrations.langchain import guard

spanbrake.instrument()


@spanbrake.tool(idempotent=True)
def search(query: str) -> str:
    """Search the help centre."""
    return "Refunds take five working days."


agent = guard(create_agent("anthropic:claude-haiku-4-5", [search], name="support"), budget_usd=0.50)

try:
    state = agent.invoke({"messages": [("user", "How long does a refund take?")]})
    print(state["messages"][-1].text)
except spanbrake.Stopped as stop:
    print("Stopped:", stop.record.reason)
