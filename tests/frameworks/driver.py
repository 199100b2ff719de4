"""What a framework's test module provides, so that the shared scenarios can run on it."""

import asyncio
import importlib
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pytest

from spanbrake.testing import Reply, ScriptedServer, ToolCall

USAGE = {"input_tokens": 1000, "output_tokens": 100}


def needs(module):
    """Skip where the framework is not installed, except in the environment made for it."""
    if os.environ.get("REQUIRE_FRAMEWORKS"):
        return importlib.import_module(module)
    return pytest.importorskip(module)


@dataclass
class Agent:
    """An agent, in no framework's terms."""

    tools: Sequence[Callable] = ()
    """Plain blocking functions, annotated and with docstrings."""
    options: dict | None = field(default_factory=dict)
    """For ``guard``. None leaves the agent unguarded, as the benchmark's baseline."""
    helpers: Sequence["Agent"] = ()
    """Agents that this one can hand a task to."""
    name: str = "researcher"
    """Its name in the framework. Pass it to ``guard`` only if the framework has no names."""


class Driver:
    """Each method builds the agent as a user would, with room for 200 turns, and runs it."""

    framework: str  # the adapter's module
    model = "claude-haiku-4-5"
    cost_of_a_turn = 0.0015  # of USAGE on that model

    def server(self, script):
        """A model server with ``url`` and ``requests``, to be entered by ``with``."""
        return ScriptedServer(script)

    def environment(self, server):
        """The variables that point the framework's example at the server, and nowhere else."""
        return {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": "dummy"}

    def tool_name(self, name):
        """What the model and the guard call the function of this name."""
        return name

    def delegation(self, helper, task):
        """The tool call that hands a task to a helper."""
        return ToolCall(helper.name, {"task": task})

    def run(self, server, agent, prompt):
        """Return the final answer's text. Override it if the framework has a blocking call."""
        return asyncio.run(self.arun(server, agent, prompt))

    async def arun(self, server, agent, prompt):
        raise NotImplementedError

    async def stream(self, server, agent, prompt):
        """Have the model stream, read the framework's stream to its end, and return the text."""
        raise NotImplementedError


class Model:
    """A script that holds several conversations at once, whatever the provider's wire format.

    Each keyword is a prompt, and its value the turns that answer it; the last turn repeats. A
    turn is a text, a tool call, a tuple of those, an ``ApiError``, or a function that takes the
    request as JSON text and returns one.
    """

    def __init__(self, **turns):
        self._turns = turns
        self.seen = {prompt: [] for prompt in turns}

    def __call__(self, request):
        text = json.dumps(request.get("messages") or request["input"])
        # A helper's prompt also appears in its parent's conversation, but never first.
        prompt = min((prompt for prompt in self._turns if prompt in text), key=text.index)
        turns, seen = self._turns[prompt], self.seen[prompt]
        seen.append(text)
        turn = turns[min(len(seen), len(turns)) - 1]
        turn = turn(text) if callable(turn) else turn
        if isinstance(turn, str | ToolCall):
            turn = (turn,)
        return Reply(*turn, usage=USAGE) if isinstance(turn, tuple) else turn
