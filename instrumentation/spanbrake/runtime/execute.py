"""Run the tool calls of an Anthropic reply, and answer each with a ``tool_result`` block."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from spanbrake.guard.failures import Stopped, describe_error
from spanbrake.runtime import place
from spanbrake.runtime.arguments import UnknownTool, checked, fits
from spanbrake.runtime.attempt import is_async
from spanbrake.runtime.current import current_run
from spanbrake.runtime.exchange import ToolUse
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps, adrive, drive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import PLAIN, options_of
from spanbrake.tracing.marks import BAD_ENDINGS
from spanbrake_exporter.content import to_text, valid_text

type Tools = Iterable[Any] | Mapping[str, Any]
type Block = dict[str, Any]

_CUT_OFF = (
    "This call was not run, because the reply ended early and its input may be incomplete. "
    "If it is still needed, send it again, in smaller parts if it was long."
)
_MAY_HAVE_RUN = (
    "This call may have run before {}, so it was not run again. "
    "Check whether it took effect before you repeat it."
)
_RESULT_BLOCKS = {
    "text": "text",
    "image": "source",
    "document": "source",
    "search_result": "source",
}


def execute(run: RunState, reply: object, tools: Tools) -> list[Block]:
    uses, by_name = _tool_uses(run, reply), _by_name(tools)
    for use, _ in uses:
        function = getattr(by_name.get(use.name), "func", by_name.get(use.name))
        if is_async(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{use.name} is async: use `await run.aexecute(...)`")
    must_raise = _knows_of_stop(run)
    context = _context_of(run)
    results = [context.run(drive, _answer(run, *use, by_name, can_await=False)) for use in uses]
    return _hand_over(run, results, must_raise)


async def aexecute(run: RunState, reply: object, tools: Tools) -> list[Block]:
    uses, by_name = _tool_uses(run, reply), _by_name(tools)
    must_raise = _knows_of_stop(run)
    context = _context_of(run)
    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(adrive(_answer(run, *use, by_name)), context=context.copy())
            for use in uses
        ]
    return _hand_over(run, [task.result() for task in tasks], must_raise)


def result_block(call: ToolCall) -> Block:
    """What the model is to read of a finished call."""
    content: Any
    if call.refusal is not None:
        content = call.refusal
    elif call.error is not None:
        content = getattr(call.error, "content", None) if _is_tool_error(call.error) else None
        content = _as_content(content or describe_error(call.error))
    else:
        flagged = call.is_flagged and isinstance(call.value, dict) and "content" in call.value
        content = _as_content(call.value["content"] if flagged else call.value)
    block = {"type": "tool_result", "tool_use_id": call.id, "content": content}
    if call.refusal is not None or call.error is not None or call.is_flagged:
        block["is_error"] = True
    return block if call.warning is None else with_warning(block, call.warning)


def with_warning(holder: Mapping[str, Any], warning: str) -> Block:
    """A copy of a result block or a message, with a warning after its content."""
    content = holder.get("content")
    if isinstance(content, str) or not content:
        return {**holder, "content": f"{content}\n\n{warning}" if content else warning}
    return {**holder, "content": [*content, {"type": "text", "text": warning}]}


def _answer(
    run: RunState, use: ToolUse, is_whole: bool, tools: Mapping[str, Any], *, can_await: bool = True
) -> Steps[Block]:
    tool, conversations = tools.get(use.name), run.conversations
    declared = options = options_of(tool)
    if (earlier := conversations.executed.get(use.id)) is not None:
        return dict(earlier)  # the application is trying its step again
    arguments = use.arguments if isinstance(use.arguments, Mapping) else {"input": use.arguments}
    if options.approval and not fits(tool, arguments):
        options = PLAIN  # it will not run, so trouble nobody
    function = UnknownTool(use.name, tools) if tool is None else checked(tool, can_await=can_await)
    call = ToolCall(run, use.name, use.arguments, id=use.id, options=options)
    call.fallback = options.fallback and checked(options.fallback, can_await=can_await)
    # Only the ids of a reply that we saw are known to stand for one call each.
    was_seen = call.asked is not None and call.asked.turn > 0
    runs_once = False
    with run.lock:
        if not is_whole:
            call.refuse(_CUT_OFF)
        elif use.id in conversations.executed:
            call.refuse(_MAY_HAVE_RUN.format("an interruption"))
        elif was_seen and not declared.idempotent:
            runs_once = True
            conversations.begin_executing(use.id)
        elif run.root.is_resumed and not (declared.idempotent or declared.approval):
            call.refuse(_MAY_HAVE_RUN.format("a restart"))
    is_admitted = False
    try:
        if is_admitted := (yield from call.admit()):
            yield from call.attempt(function, (), arguments)
    finally:
        if runs_once and not is_admitted:
            conversations.executed.pop(use.id, None)
    call.end()
    block = result_block(call)
    if runs_once and use.id in conversations.executed:
        conversations.executed[use.id] = dict(block)
    return block


def _context_of(run: RunState) -> contextvars.Context:
    """This run's context, even in a thread that was given nothing but the run."""
    context = contextvars.copy_context()
    if current_run() is not run:
        context.run(place.enter, (run, None, run.context or place.here()[2]))
    return context


def _knows_of_stop(run: RunState) -> bool:
    return run.root.stop is not None and (run.root.stop_was_raised or run.stop_was_answered)


def _hand_over(run: RunState, results: list[Block], must_raise: bool) -> list[Block]:
    """The reply on which a stop falls is still answered, so that the history stays valid."""
    if must_raise:
        error: Stopped = run.stop_error()
        error.tool_results = results
        raise error
    run.stop_was_answered = run.root.stop is not None
    run.root.stop_was_raised = False  # if it was, then inside a tool, and it became a result
    return results


def _tool_uses(run: RunState, reply: Any) -> list[tuple[ToolUse, bool]]:
    """Each call, and whether its input is sure to be whole."""
    content = _field(reply, "content", reply)
    if isinstance(content, str):
        return []
    if not isinstance(content, list | tuple):
        raise TypeError(f"expected a message or its content blocks, not {type(reply).__name__}")
    kinds = [*(_field(block, "type") for block in content), None]
    uses = []
    for block, kind, following in zip(content, kinds, kinds[1:], strict=False):
        if kind == "tool_use":
            use = ToolUse(*(_field(block, name) for name in ("id", "name", "input")))
            ending = BAD_ENDINGS.get(_field(reply, "stop_reason") or _stop_reason_seen(run, use))
            # A fallback block follows a refusal, which may have broken off the call before it.
            is_cut_off = following == "fallback" or (following is None and ending is not None)
            uses.append((use, not is_cut_off and ending != "refused"))
    return uses


def _field(holder: Any, name: str, default: Any = None) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, default)


def _stop_reason_seen(run: RunState, use: ToolUse) -> str:
    asked = run.conversations.asked.get(use.id)
    reply = asked.conversation.reply if asked is not None and asked.turn else None
    return (reply and reply.finish_reason) or ""


def _by_name(tools: Tools) -> Mapping[str, Callable[..., Any]]:
    if isinstance(tools, Mapping):
        return tools
    if callable(tools):
        raise TypeError("tools must be a list of functions, or a mapping from names to functions")
    by_name: dict[str, Any] = {}
    for tool in tools:
        name = getattr(tool, "name", None) or options_of(tool).name or getattr(tool, "__name__", "")
        if not name:
            raise TypeError(f"{tool!r} has no name. Pass a mapping from names to functions.")
        if by_name.setdefault(name, tool) != tool:
            raise ValueError(f"two tools are named {name}")
    return by_name


def _is_tool_error(error: Exception) -> bool:
    return any(kind.__name__ == "ToolError" for kind in type(error).__mro__)


def _as_content(value: Any) -> Any:
    if isinstance(value, str):
        return valid_text(value)
    if isinstance(value, list) and value and all(map(_is_result_block, value)):
        return value
    return "" if value is None else to_text(value)


def _is_result_block(item: object) -> bool:
    kind = item.get("type") if isinstance(item, dict) else None
    return isinstance(kind, str) and isinstance(item, dict) and _RESULT_BLOCKS.get(kind) in item
