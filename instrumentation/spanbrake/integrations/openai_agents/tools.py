"""Take the SDK's tool calls through the guard. Outside a guarded run, all of this lets them by."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from agents import (
    CustomTool,
    FunctionTool,
    FunctionToolResult,
    LocalShellTool,
    ShellTool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
)

from spanbrake.integrations.framework_calls import (
    admit_tool,
    note_exception,
    postpone,
    warning_to_add,
)
from spanbrake.integrations.openai.formats import arguments_of
from spanbrake.integrations.openai_agents.runs import current_runner
from spanbrake.runtime import place
from spanbrake.runtime.current import run_for_call
from spanbrake.runtime.steps import adrive
from spanbrake.runtime.tool_call import ToolCall

_ALLOW = ToolGuardrailFunctionOutput.allow()


def attach(tool: object) -> None:
    """Safe to call on every turn. The tool stays the same object, which the SDK relies on."""
    if isinstance(tool, FunctionTool):
        before, after = tool.tool_input_guardrails or [], tool.tool_output_guardrails or []
        if not any(isinstance(guardrail, _Admission) for guardrail in before):
            admit = partial(_admit, getattr(tool, "__wrapped__", None))
            tool.tool_input_guardrails = [_Admission(admit, "spanbrake"), *before]
            tool.tool_output_guardrails = [*after, _RECORD]
    elif isinstance(tool, CustomTool) and not isinstance(tool.on_invoke_tool, _Executor):
        tool.on_invoke_tool = _Executor(tool.name, tool.on_invoke_tool)
    elif isinstance(tool, ShellTool | LocalShellTool):
        executor = tool.executor  # None where OpenAI runs the shell
        if executor is not None and not isinstance(executor, _Executor):
            tool.executor = _Executor(tool.name, executor)


def call_of(context: Any) -> ToolCall | None:
    """The open call that a tool's context belongs to."""
    call = place.current_call.get()
    is_open = call is not None and not call.has_ended
    return call if call and is_open and call.id == getattr(context, "tool_call_id", "") else None


class _Admission(ToolInputGuardrail[Any]):
    """Ours, among a tool's guardrails."""


async def _admit(function: object, data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
    context, task = data.context, asyncio.current_task()
    # The SDK can be set to run guardrails both before and after its own approval.
    if current_runner.get() is None or task is None or call_of(context) is not None:
        return _ALLOW
    arguments = arguments_of(context.tool_arguments)
    name, call_id = context.qualified_tool_name, context.tool_call_id
    call = await adrive(admit_tool(name, arguments, call_id, function))
    if call.refusal is not None:
        call.end()
        return ToolGuardrailFunctionOutput.reject_content(call.refusal)
    # Each call has a task of its own, so nothing has to be left again. That task also tells of
    # the endings that reach no guardrail.
    place.enter(call.inside())
    task.add_done_callback(partial(_settle, call))
    return _ALLOW


def _record(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    if (call := call_of(data.context)) is None:
        return _ALLOW
    if call.error is None:
        call.returned(data.output)
    call.end()
    warned = _warned(call, data.output)
    return _ALLOW if warned is data.output else ToolGuardrailFunctionOutput.reject_content(warned)


_RECORD = ToolOutputGuardrail[Any](_record, "spanbrake")


def _settle(call: ToolCall, task: asyncio.Task[Any]) -> None:
    if call.has_ended:
        return
    if task.cancelled():
        call.cancelled(asyncio.CancelledError())
    elif (error := task.exception()) is not None:
        note_exception(call, error)
    elif isinstance(task.result(), FunctionToolResult):  # it waits for the SDK's own approval
        postpone(call)
    elif call.error is None:
        call.returned(task.result())  # what another guardrail put in its place
    call.end()


def _warned(call: ToolCall, output: Any) -> Any:
    warning = warning_to_add(call)
    return output if warning is None else f"{output}\n\n{warning}"


class _Executor:
    """Goes round the function of a shell or a custom tool, which take no guardrails."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self.__wrapped__ = name, function

    def __call__(self, *args: Any) -> Any:
        return self.__wrapped__(*args) if current_runner.get() is None else self._guarded(*args)

    async def _guarded(self, first: Any, *rest: Any) -> Any:
        if rest:  # a custom tool gets a context and its input, and a shell one request
            call_id, arguments = first.tool_call_id, {"input": rest[0]}
        else:
            call_id, action = first.data.call_id, first.data.action
            fields = action.model_dump() if hasattr(action, "model_dump") else asdict(action)
            arguments = {name: value for name, value in fields.items() if value is not None}

        async def run() -> Any:
            result = self.__wrapped__(first, *rest)
            return await result if inspect.isawaitable(result) else result

        call = ToolCall(run_for_call(), self._name, arguments, id=call_id)
        await adrive(call.perform(run, (), {}))
        if call.refusal is not None:
            return call.refusal
        output = _warned(call, call.value)
        if call.error is not None:
            raise call.error
        return output
