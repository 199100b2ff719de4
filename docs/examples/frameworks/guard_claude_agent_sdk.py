"""A Claude Agent SDK agent with a budget and a policy gate."""

import asyncio

import claude_agent_sdk
from claude_agent_sdk import ClaudeAgentOptions, ResultMessage

import spanbrake
from spanbrake import policy
from spanbrake.integrations.claude_agent_sdk import guard


def no_secrets(tool, arguments):
    if arguments.get("file_path", "").endswith(".env"):
        return policy.instruct("That file holds secrets. Do without it.")
    return policy.allow()


spanbrake.instrument()
query = guard(claude_agent_sdk.query, name="reviewer", budget_usd=0.50, policy=no_secrets)


async def main():
    options = ClaudeAgentOptions(model="claude-haiku-4-5", tools=["Read"], setting_sources=[])
    try:
        async for message in query(prompt="Sum up README.md.", options=options):
            if isinstance(message, ResultMessage):
                print(message.result)
    except spanbrake.Stopped as stop:
        print("Stopped:", stop.record.reason)


asyncio.run(main())
