"""Guard a LlamaIndex agent, or a workflow of agents: ``guard(agent, budget_usd=2)``.

LlamaIndex has no hook for a tool call, so the agent's ``get_tools`` hands out wrapped tools.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Unpack

import wrapt

from spanbrake.guard.failures import describe_error
from spanbrake.integrations.framework import AgentOptions, Guard, Invocation, supported
from spanbrake.integrations.framework_calls import FrameworkCall
from spanbrake.integrations.grafting import graft, guard_of
from spanbrake.runtime.current import current_run, run_for_call
from spanbrake.runtime.exchange import Reply
from spanbrake.runtime.steps import adrive, drive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import options_of
from spanbrake.tracing.usage import Usage

with supported("llama_index"):
    from llama_index.core.agent.workflow import AgentOutput, AgentWorkflow, BaseWorkflowAgent
    from llama_index.core.callbacks.token_counting import get_tokens_from_response
    from llama_index.core.llms import ChatResponse, TextBlock
    from llama_index.core.tools import AsyncBaseTool, FunctionTool, ToolOutput
    from workflows.errors import WorkflowCancelledByUser, WorkflowRuntimeError
    from workflows.handler import WorkflowHandler
    from workflows.runtime.types.results import WaitingForEvent

__all__ = ["guard"]


def guard[A: BaseWorkflowAgent | AgentWorkflow](agent: A, /, **options: Unpack[AgentOptions]) -> A:
    """Make each ``run`` of this agent or ``AgentWorkflow`` a guarded run, and return it.

    The options are those of ``spanbrake.agent``.
    """
    if isinstance(agent, AgentWorkflow):
        members = list(agent.agents.values())
    elif isinstance(agent, BaseWorkflowAgent):
        members = [agent]
    else:
        raise TypeError(
            f"guard() takes a LlamaIndex agent or AgentWorkflow, not {type(agent).__name__}"
        )
    checked = Guard(options)
    for member in members:
        graft(member, _GuardedSteps)
    return graft(agent, _GuardedRuns, checked)


class _GuardedRuns:
    def run(self: Any, *args: Any, **kwargs: Any) -> WorkflowHandler:
        name = self.root_agent if isinstance(self, AgentWorkflow) else self.name
        invocation = guard_of(self).invocation(name)
        drive(invocation.begin())
        try:
            with invocation.entered():  # the workflow's tasks start here, and inherit the run
                handler: WorkflowHandler = super().run(*args, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            invocation.end(error)
            raise
        _end_with(handler, invocation)
        return handler

    async def get_tools(self, *args: Any, **kwargs: Any) -> list[Any]:
        tools = await super().get_tools(*args, **kwargs)  # type: ignore[misc]
        return [_GuardedTool(tool) for tool in tools]


def _end_with(handler: WorkflowHandler, invocation: Invocation) -> None:
    """End the run when the workflow ends, awaited or not. Whoever awaits it hears of a stop."""
    result = handler.stop_event_result

    async def finish() -> Any:
        try:
            event = await result()
        except BaseException as error:
            _end_on(error, invocation)
            raise
        invocation.end(None)
        return event

    def settle(task: asyncio.Task[Any]) -> None:
        if task.cancelled():  # perhaps before its first step
            invocation.end(asyncio.CancelledError())
        else:
            task.exception()  # nobody has to await a handler

    finished = asyncio.create_task(finish())
    finished.add_done_callback(settle)
    handler.stop_event_result = lambda: finished  # type: ignore[assignment,method-assign,return-value]


def _end_on(error: BaseException, invocation: Invocation) -> None:
    if isinstance(error, WorkflowCancelledByUser):
        invocation.end(asyncio.CancelledError())
    elif isinstance(error, WorkflowRuntimeError) and str(error).startswith("Max iterations"):
        invocation.note_limit("max_iterations", error)
        invocation.end(None, "turn_limit")
    else:
        invocation.end(error)


class _GuardedSteps:
    async def take_step(
        self: Any, ctx: Any, llm_input: list[Any], *args: Any, **kwargs: Any
    ) -> AgentOutput:
        step: Callable[..., Awaitable[AgentOutput]] = super().take_step  # type: ignore[misc]
        if current_run() is None:
            return await step(ctx, llm_input, *args, **kwargs)
        # The agent keeps this run's calls and results apart, and adds them to the input itself.
        key = getattr(self, "scratchpad_key", None) or getattr(self, "reasoning_key", None)
        work = await ctx.store.get(key, default=[]) if key else []
        call = FrameworkCall(None, self.llm.metadata.model_name, [*llm_input, *work])
        await adrive(call.check())
        try:
            output = await step(ctx, llm_input, *args, **kwargs)
        except BaseException as error:
            call.fail(error)
            raise
        call.report(lambda: _read_reply(output), output.response)
        return output


def _read_reply(output: AgentOutput) -> Reply:
    tokens = get_tokens_from_response(ChatResponse(message=output.response, raw=output.raw))
    text = "" if output.tool_calls else output.response.content or ""
    return Reply(usage=Usage(*tokens), text=text)


class _Paused(BaseException):
    """Takes a tool's wait for an event past recovery: the workflow will run the tool again."""


class _GuardedTool(wrapt.ObjectProxy):  # type: ignore[type-arg,unused-ignore]
    """A proxy, since the agent looks at a tool's type to decide what to pass it."""

    async def acall(self, **kwargs: Any) -> ToolOutput:
        tool: AsyncBaseTool = self.__wrapped__
        function, context = None, None
        if isinstance(tool, FunctionTool):
            function, context = tool.real_fn, tool.ctx_param_name
        arguments = {name: value for name, value in kwargs.items() if name != context}
        name = tool.metadata.get_name()
        call = ToolCall(run_for_call(), name, arguments, options=options_of(function))
        output: ToolOutput | None = None

        async def attempt(**_: Any) -> Any:
            nonlocal output
            try:
                output = await tool.acall(**kwargs)
            except WaitingForEvent as wait:
                raise _Paused(wait) from None
            is_text = all(isinstance(block, TextBlock) for block in output.blocks)
            return output.content if is_text else output.blocks

        try:
            if await adrive(call.admit()):
                await adrive(call.attempt(attempt, (), kwargs))
        except _Paused as paused:
            raise paused.args[0] from None
        if output is not None and output.is_error:
            call.returned(call.value, is_error=True)
        call.end()
        return _worded(call, output)


def _worded(call: ToolCall, output: ToolOutput | None) -> ToolOutput:
    """What the model is to read: the tool's own output, or a refusal, error or fallback."""
    if output is None:
        error = call.error
        failure = call.refusal or (error and (str(error) or describe_error(error)))
        output = ToolOutput(
            call.name,
            failure or str(call.value),
            raw_input=call.arguments,
            raw_output=failure or call.value,
            is_error=failure is not None,
            exception=error,
        )
    if call.warning is not None:
        output = output.model_copy(
            update={"blocks": [*output.blocks, TextBlock(text=call.warning)]}
        )
    return output
