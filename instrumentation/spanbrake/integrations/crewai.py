"""Guard a CrewAI crew or agent: ``guard(crew, budget_usd=2)``.

Its hooks are synchronous and swallow every exception but ``HookAborted``. A refused call gets a
fixed message, which the hook after the call then replaces with the reason.
"""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Unpack

from spanbrake.guard.failures import Stopped
from spanbrake.integrations.framework import AgentOptions, Guard, Invocation, supported
from spanbrake.integrations.framework_calls import FrameworkCall
from spanbrake.integrations.grafting import graft, guard_of
from spanbrake.runtime import place
from spanbrake.runtime.current import current_run, run_for_call
from spanbrake.runtime.exchange import Reply
from spanbrake.runtime.steps import drive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import PLAIN, ToolOptions, options_of
from spanbrake.tracing.usage import Usage
from spanbrake_exporter.faults import warn_once

with supported("crewai"):
    from crewai import Agent, Crew
    from crewai.events import crewai_event_bus
    from crewai.events.types.llm_events import LLMCallCompletedEvent
    from crewai.events.types.tool_usage_events import ToolUsageErrorEvent
    from crewai.hooks.contexts import StepContext
    from crewai.hooks.dispatch import HookAborted, InterceptionPoint, get_scoped_hooks, scoped_hooks
    from crewai.hooks.llm_hooks import LLMCallHookContext
    from crewai.hooks.tool_hooks import ToolCallHookContext
    from crewai.tools.agent_tools.base_agent_tools import BaseAgentTool
    from crewai.tools.tool_failure import ToolFailure
    from crewai.types.usage_metrics import UsageMetrics

__all__ = ["guard"]


def guard[C: Crew | Agent](crew: C, /, **options: Unpack[AgentOptions]) -> C:
    """Make each kickoff of this crew or agent a guarded run, and return it.

    The options are those of ``spanbrake.agent``.
    """
    if not isinstance(crew, Crew | Agent):
        raise TypeError(
            f"guard() takes a Crew or an Agent, not {type(crew).__name__}. For a flow, guard its "
            "crews, and put spanbrake.agent() around its kickoff."
        )
    return graft(crew, _GuardedCrew if isinstance(crew, Crew) else _GuardedAgent, Guard(options))


@dataclass(eq=False)
class _Step:
    """A tool call or a task, from one hook to the other."""

    key: object
    outer: _Step | None
    call: ToolCall | None = None
    agent: Invocation | None = None
    tokens: list[place.Tokens] = field(default_factory=list)

    def start_agent(self, role: str, goal: str | None) -> None:
        self.agent = Guard({"name": role, "goal": goal}).invocation()
        self.tokens.append(place.enter(drive(self.agent.begin())))

    def end_agent(self, error: BaseException | None) -> None:
        if self.agent is not None:
            self.agent.end_quietly(error)


@dataclass(eq=False)
class _Kickoff:
    target: Crew | Agent
    open_steps: list[_Step] = field(default_factory=list)
    is_over: bool = False

    def open(self, key: object) -> _Step:
        step = _Step(key, _step.get())
        self.open_steps.append(step)
        _step.set(step)
        return step

    def close(self, key: object) -> _Step | None:
        """None if the step was never opened, as when an earlier hook refused it."""
        step = _step.get()
        if step is None or step.key != key or step not in self.open_steps:
            return None
        self.open_steps.remove(step)
        _step.set(step.outer)
        for tokens in reversed(step.tokens):
            place.leave(tokens)
        return step

    def end(self, error: BaseException | None) -> None:
        """No hook follows a step that raised. And a cancelled kickoff's thread must not go on."""
        self.is_over = True
        steps, self.open_steps = self.open_steps, []
        for step in reversed(steps):
            step.end_agent(error)
            if step.call is not None:
                step.call.cancelled(error or GeneratorExit())


_kickoff: ContextVar[_Kickoff | None] = ContextVar("spanbrake.crewai.kickoff", default=None)
_step: ContextVar[_Step | None] = ContextVar("spanbrake.crewai.step", default=None)
_request: ContextVar[FrameworkCall | None] = ContextVar("spanbrake.crewai.llm", default=None)


@contextmanager
def _guarded(target: Any) -> Iterator[None]:
    outer = _kickoff.get()
    # A streaming crew returns at once, and kicks itself off again when the stream is read.
    is_deferred = isinstance(target, Crew) and target.stream
    if is_deferred or (outer is not None and outer.target is target and not outer.is_over):
        yield
        return
    hooks = {point: get_scoped_hooks(point) for point in InterceptionPoint}
    for point, hook in _HOOKS.items():
        hooks[point] = [*(other for other in hooks[point] if other is not hook), hook]
    kickoff, error = _Kickoff(target), None
    with guard_of(target).invocation(_name_of(target)), scoped_hooks(hooks):
        tokens = _kickoff.set(kickoff), _step.set(None), _request.set(None)
        try:
            yield
        except BaseException as caught:
            error = caught
            raise
        finally:
            kickoff.end(error)
            _kickoff.reset(tokens[0])
            _step.reset(tokens[1])
            _request.reset(tokens[2])


def _name_of(target: Crew | Agent) -> str:
    if isinstance(target, Agent):
        return target.role.strip()
    if target.name in (None, "crew") and len(target.tasks) == 1 and target.tasks[0].agent:
        return target.tasks[0].agent.role.strip()
    return target.name or "crew"


class _Guarded:
    def kickoff(self, *args: Any, **kwargs: Any) -> Any:
        with _guarded(self):
            return super().kickoff(*args, **kwargs)  # type: ignore[misc]

    async def kickoff_async(self, *args: Any, **kwargs: Any) -> Any:
        with _guarded(self):
            return await super().kickoff_async(*args, **kwargs)  # type: ignore[misc]

    async def akickoff(self, *args: Any, **kwargs: Any) -> Any:
        with _guarded(self):
            return await super().akickoff(*args, **kwargs)  # type: ignore[misc]


class _GuardedCrew(_Guarded):
    def copy(self) -> Any:
        """``kickoff_for_each`` runs copies."""
        return graft(super().copy(), _GuardedCrew, guard_of(self))  # type: ignore[misc]


class _GuardedAgent(_Guarded):
    def kickoff(self, *args: Any, **kwargs: Any) -> Any:
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # CrewAI returns the coroutine of kickoff_async, which is guarded
            return super(_Guarded, self).kickoff(*args, **kwargs)  # type: ignore[misc]
        return super().kickoff(*args, **kwargs)

    def execute_task(self, *args: Any, **kwargs: Any) -> Any:
        with _guarded(self):
            return super().execute_task(*args, **kwargs)  # type: ignore[misc]

    async def aexecute_task(self, *args: Any, **kwargs: Any) -> Any:
        with _guarded(self):
            return await super().aexecute_task(*args, **kwargs)  # type: ignore[misc]

    def copy(self) -> Any:
        return graft(super().copy(), _GuardedAgent, guard_of(self))  # type: ignore[misc]


def _running() -> _Kickoff:
    kickoff = _kickoff.get()
    if kickoff is None or kickoff.is_over:
        raise HookAborted("The run has ended.", "spanbrake")
    return kickoff


def _before_model(context: LLMCallHookContext) -> None:
    _running()
    llm = context.llm
    model = str(getattr(llm, "model", llm))
    request = FrameworkCall(getattr(llm, "provider", None), model, context.messages)
    try:
        drive(request.check())
    except Stopped as stop:  # any other exception, CrewAI answers by trying the task again
        raise HookAborted(str(stop), "spanbrake") from stop
    _request.set(request)


def _after_model(_: object, event: LLMCallCompletedEvent) -> None:
    if (request := _request.get()) is not None and current_run() is not None:
        _request.set(None)
        request.report(lambda: _read_reply(event), event.response)


def _read_reply(event: LLMCallCompletedEvent) -> Reply:
    text = event.response if isinstance(event.response, str) else ""
    # With no id, it is matched to a hooked request by time: a gateway may have changed the id.
    reply = Reply(finish_reason=event.finish_reason, text=text)
    if used := UsageMetrics.from_provider_dict(event.usage):
        cached = used.cached_prompt_tokens, used.cache_creation_tokens
        reply.usage = Usage(used.prompt_tokens, used.completion_tokens, *cached)
    return reply


def _before_tool(context: ToolCallHookContext) -> bool:
    kickoff, name = _running(), context.tool_name
    # The hook gets a wrapper of the tool's run method. The decorator is on that, or on a function.
    method = getattr(context.tool, "func", None)
    tool = getattr(method, "__self__", method)
    if (options := options_of(tool)) is PLAIN:
        options = options_of(method)
    # A decorated function of this name carries the call on, with its approval and its recovery.
    is_carried_on = options.name == name
    admitted_as = ToolOptions(polling=options.polling) if is_carried_on else options
    call = ToolCall(run_for_call(), name, dict(context.tool_input), options=admitted_as)
    step = kickoff.open((id(context.agent), name))
    step.call = call
    if not drive(call.admit()):
        return False
    call.options = PLAIN if is_carried_on else options
    step.tokens.append(place.enter(call.inside()))
    coworker = _coworker_of(tool, context.tool_input)
    if coworker is not None and not isinstance(coworker, _Guarded):  # else it starts its own run
        step.start_agent(coworker.role.strip(), None)
    return True


def _coworker_of(tool: object, arguments: dict[str, Any]) -> Any:
    """The agent to which this call hands work, if it is a delegation."""
    if not isinstance(tool, BaseAgentTool):
        return None
    asked = tool.sanitize_agent_name(str(arguments.get("coworker")))
    return next((one for one in tool.agents if tool.sanitize_agent_name(one.role) == asked), None)


def _on_tool_error(_: object, event: ToolUsageErrorEvent) -> None:
    """The hook after a call gets only an exception's text, and this event the exception."""
    step = _step.get()
    if step and step.call and step.call.error is None and isinstance(event.error, Exception):
        step.call.raised(event.error)


def _after_tool(context: ToolCallHookContext) -> str | None:
    kickoff = _kickoff.get()
    step = None if kickoff is None else kickoff.close((id(context.agent), context.tool_name))
    if step is None or (call := step.call) is None:
        return None
    step.end_agent(None)
    result = context.raw_tool_result
    if call.error is None and not call.has_result:
        failure = result if isinstance(result, ToolFailure) else None
        call.returned(failure.message if failure else result, is_error=failure is not None)
    call.end()
    if call.refusal is None and call.warning is not None:
        return f"{context.tool_result}\n\n{call.warning}"
    return call.refusal


def _before_step(context: StepContext) -> None:
    """Each task is a sub-agent, unless it is its crew's only one."""
    kickoff, agent = _running(), context.agent
    if context.kind != "task" or agent is None or isinstance(agent, _Guarded):
        return
    if not (isinstance(kickoff.target, Crew) and len(kickoff.target.tasks) == 1):
        goal = getattr(context.task, "description", None)
        kickoff.open(id(context.task)).start_agent(agent.role.strip(), goal)


def _after_step(context: StepContext) -> None:
    kickoff = _kickoff.get()
    if kickoff is not None and (step := kickoff.close(id(context.task))) is not None:
        step.end_agent(None)


_HOOKS: dict[InterceptionPoint, Any] = {
    InterceptionPoint.PRE_MODEL_CALL: _before_model,
    InterceptionPoint.PRE_TOOL_CALL: _before_tool,
    InterceptionPoint.POST_TOOL_CALL: _after_tool,
    InterceptionPoint.PRE_STEP: _before_step,
    InterceptionPoint.POST_STEP: _after_step,
}

# The one private name. Public listeners run later, in a pool, when the call is long over.
if (_listen := getattr(crewai_event_bus, "_register_inline_handler", None)) is not None:
    _listen(LLMCallCompletedEvent, _after_model)
    _listen(ToolUsageErrorEvent, _on_tool_error)
else:
    warn_once(
        "With this version of CrewAI, spanbrake sees neither the exceptions of undecorated tools, "
        "nor the cost of models other than those of the anthropic and openai SDKs."
    )
