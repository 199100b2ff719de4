"""Explicit events, for runtimes that only offer callbacks. ``docs/events.md`` describes them.

Each takes ``session=`` and ``agent=``, or finds them in the enclosing scopes. Any other keyword is
a custom field.
"""

from spanbrake.integrations.events.notes import (
    agent_pause,
    agent_resume,
    error,
    hook_completed,
    hook_triggered,
    human_input,
    human_interrupt,
    human_pause,
    human_wait,
)
from spanbrake.integrations.events.steps import (
    agent_end,
    agent_start,
    model_request,
    model_response,
    tool_result,
    tool_use,
)

__all__ = [
    "agent_end",
    "agent_pause",
    "agent_resume",
    "agent_start",
    "error",
    "hook_completed",
    "hook_triggered",
    "human_input",
    "human_interrupt",
    "human_pause",
    "human_wait",
    "model_request",
    "model_response",
    "tool_result",
    "tool_use",
]
