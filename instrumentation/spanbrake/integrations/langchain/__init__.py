"""LangChain and LangGraph: ``agent = guard(create_agent(...), budget_usd=2)``."""

from spanbrake.integrations.framework import supported

with supported("langchain"):
    from spanbrake.integrations.langchain.graph import guard
    from spanbrake.integrations.langchain.tools import guard_tools

__all__ = ["guard", "guard_tools"]
