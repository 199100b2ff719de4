"""A LlamaIndex agent with a budget.

Needs: pip install '.[llama-index]' llama-index-llms-anthropic
"""

import asyncio

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.llms.anthropic import Anthropic

import spanbrake
from spanbrake.integrations.llama_index import guard

spanbrake.instrument()


def search(query: str) -> str:
    """Search the help centre."""
    return "Refunds take five working days."


llm = Anthropic(model="claude-sonnet-5-6")
agent = guard(FunctionAgent(name="researcher", llm=llm, tools=[search]), budget_usd=0.50)


async def main() -> None:
    try:
        print(await agent.run("How long do refunds take?"))
    except spanbrake.Stopped as stop:
        print("Stopped:", stop)


asyncio.run(main())
