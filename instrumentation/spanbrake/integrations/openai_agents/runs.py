"""One ``Runner.run``: its agents, and the model calls that the ``openai`` hook does not see."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from agents import Agent, MaxTurnsExceeded, ModelResponse, RunHooks
from agents.models import get_default_model

from spanbrake.integrations.framework import Invocation
from spanbrake.integrations.framework_calls import FrameworkCall
from spanbrake.integrations.grafting import guard_of
from spanbrake.runtime import place
from spanbrake.runtime.exchange import Reply
from spanbrake.runtime.steps import Steps, adrive
from spanbrake.tracing.usage import Usage

current_runner: ContextVar[GuardedRunner | None] = ContextVar(
    "spanbrake.openai_agents", default=None
)


class GuardedRunner(RunHooks[Any]):
    """The hooks of one run, which call the application's own.

    The starting agent is the run. Each agent that takes over by a handoff is a sub-agent of it,
    until the next handoff.
    """

    def __init__(self, agent: Agent[Any], hooks: RunHooks[Any] | None, run_config: Any) -> None:
        self._theirs = hooks or RunHooks()
        for name in dir(RunHooks):
            if name.startswith("on_") and name not in vars(GuardedRunner):
                setattr(self, name, getattr(self._theirs, name))
        is_mapping = isinstance(run_config, dict)
        self._model = run_config.get("model") if is_mapping else getattr(run_config, "model", None)
        self._agent = agent
        self._whole = guard_of(agent).invocation(agent.name, may_join=current_runner.get() is None)
        self._sub_agent: Invocation | None = None
        self._call: FrameworkCall | None = None

    def begin(self) -> Steps[place.Place]:
        self._inside = yield from self._whole.begin()
        _, self._outer_call, self._context = self._inside
        return self._inside

    def is_between_tools(self) -> bool:
        call = place.current_call.get()
        return call is None or call is self._outer_call

    def take_turn(self, agent: Agent[Any]) -> Steps[None]:
        """Make ``agent``'s run current in the task that is about to call its model and tools."""
        if agent is not self._agent:
            previous, self._sub_agent, self._agent = self._sub_agent, None, agent
            if previous is not None:
                previous.end(None)
            place.enter((self._whole.run, None, self._context))
            self._sub_agent = guard_of(agent).invocation(agent.name, may_join=False)
            # What tells one handoff from the next is the work done, not the call's id.
            self._sub_agent.run.opening = "handoff"
            self._inside = yield from self._sub_agent.begin()
        if self._sub_agent is not None and place.here()[0] is not self._sub_agent.run:
            place.enter(self._inside)  # undone with the task, or when the whole run is left

    def end(self, error: BaseException | None) -> None:
        """Raises ``Stopped`` if the run was stopped."""
        outcome = None
        if self._call is not None and error is not None:
            self._call.fail(error)
        if isinstance(error, MaxTurnsExceeded):
            (self._sub_agent or self._whole).note_limit("max_turns", error)
            error, outcome = None, "turn_limit"
        try:
            if self._sub_agent is not None:
                self._sub_agent.end(error, outcome)
                outcome = outcome or self._sub_agent.run.ending
        finally:
            self._whole.end(error, outcome)

    async def on_llm_start(self, context: Any, agent: Any, *prompt: Any) -> None:
        call = FrameworkCall(None, _name_of(self._model or agent.model), prompt)
        await adrive(call.check())
        await self._theirs.on_llm_start(context, agent, *prompt)
        self._call = call

    async def on_llm_end(self, context: Any, agent: Any, response: ModelResponse) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.report(lambda: _read_reply(response), response.output)
        await self._theirs.on_llm_end(context, agent, response)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        run = self._whole.run
        if run.root.stop is not None:  # no further request will raise it
            raise run.stop_error()
        if not run.output_is_set:
            run.output = output
        await self._theirs.on_agent_end(context, agent, output)


def _name_of(model: Any) -> str:
    """The provider is left to the price list, which knows ``anthropic/claude-...`` too."""
    name = model if isinstance(model, str) else getattr(model, "model", None)
    if not isinstance(name, str):
        name = get_default_model() if model is None else type(model).__name__
    return name.removeprefix("litellm/").removeprefix("any-llm/")


def _read_reply(response: ModelResponse) -> Reply:
    usage = response.usage
    counts = Usage(
        usage.input_tokens,
        usage.output_tokens,
        usage.input_tokens_details.cached_tokens or 0,
        getattr(usage.input_tokens_details, "cache_write_tokens", 0) or 0,
        reasoning=usage.output_tokens_details.reasoning_tokens or 0,
    )
    return Reply(response.response_id, usage=counts)
