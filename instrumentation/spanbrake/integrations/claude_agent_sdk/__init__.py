"""The Claude Agent SDK: ``query = guard(claude_agent_sdk.query, budget_usd=2)``."""

from spanbrake.integrations.framework import supported

with supported("claude_agent_sdk"):
    from spanbrake.integrations.claude_agent_sdk.entry import guard

__all__ = ["guard"]
