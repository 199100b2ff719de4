"""The OpenAI Agents SDK: ``agent = guard(Agent(...), budget_usd=2)``, then ``Runner`` as ever."""

from __future__ import annotations

from typing import Any, Unpack

from spanbrake.integrations.framework import AgentOptions, Guard, supported
from spanbrake.integrations.grafting import give_guard

with supported("openai_agents"):
    from agents import Agent

    from spanbrake.integrations.openai_agents import seams

__all__ = ["guard"]


def guard[A: Agent[Any]](agent: A, /, **options: Unpack[AgentOptions]) -> A:
    """Trace and guard every run of ``agent`` and of its clones. Returns the same agent.

    The options are those of ``spanbrake.agent``. Agents that it hands off to or calls as tools
    are its sub-agents, and need a ``guard`` only for options of their own.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"guard() takes an agents.Agent, not {type(agent).__name__}")
    seams.install()
    return give_guard(agent, Guard(options))
