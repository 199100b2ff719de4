"""Tool calls, through the hook that ``ToolNode`` gives to middleware."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from spanbrake.integrations.framework_calls import admit_tool, note_exception, postpone
from spanbrake.runtime import place
from spanbrake.runtime.current import current_run
from spanbrake.runtime.execute import with_warning
from spanbrake.runtime.steps import Steps, adrive, drive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import PLAIN
from spanbrake_exporter.faults import report_fault

type Handler = Callable[[ToolCallRequest], Any]
type Wrapper = Callable[[ToolCallRequest, Handler], Any]


def guard_tools[N: ToolNode](node: N, /) -> N:
    """Guard a ``ToolNode`` that ``guard`` cannot see, because a function of yours calls it.

    The node is changed in place. Outside a run it behaves as before.
    """
    # Where a node keeps its wrap_tool_call arguments. create_agent() puts all middleware there.
    blocking, awaited = node._wrap_tool_call, node._awrap_tool_call
    if getattr(blocking, "func", None) is not _around:
        node._wrap_tool_call = partial(_around, drive, blocking)
        if awaited is not None or blocking is None:  # else the node uses the blocking one for both
            node._awrap_tool_call = partial(_around, adrive, awaited)
    return node


def _around(
    driver: Callable[[Steps[Any]], Any],
    theirs: Wrapper | None,
    request: ToolCallRequest,
    execute: Handler,
) -> Any:
    def through_theirs(handler: Handler) -> Any:
        return handler(request) if theirs is None else theirs(request, handler)

    if current_run() is None:
        return through_theirs(execute)
    use = _Use(execute)
    return driver(use.whole(lambda: through_theirs(lambda final: driver(use.attempt(final)))))


class _Use:
    """One call that the model asked for, on both sides of the application's middleware.

    The gate is inside, where the arguments are final. The record is outside, so that a retry by
    middleware is not taken for the model's repeat, and the warning goes on the final result.
    """

    def __init__(self, execute: Handler) -> None:
        self._execute, self._place = execute, place.here()
        self._call: ToolCall | None = None

    def whole(self, middleware: Callable[[], Any]) -> Steps[Any]:
        try:
            result = yield middleware, middleware
        except BaseException as error:
            if self._call is not None:
                _end_with(self._call, error)
            raise
        if (call := self._call) is not None:
            try:
                _record(call, result)
            except Exception:
                report_fault("record a LangChain tool call")
            finally:
                call.end()
        return result

    def attempt(self, request: ToolCallRequest) -> Steps[Any]:
        asked, call = request.tool_call, self._call
        if call is None or (call.name, call.arguments) != (asked["name"], asked["args"]):
            if call is not None:
                call.end()
            function = getattr(request.tool, "coroutine", None) or request.tool
            tokens = place.enter(self._place)  # middleware may have moved to a bare thread
            try:
                self._call = call = yield from admit_tool(
                    asked["name"], dict(asked["args"]), asked["id"] or uuid4().hex, function
                )
            finally:
                place.leave(tokens)
        if call.refusal is None:
            # A decorated tool takes the call on from here: approval, timeout, retries, fallback.
            call.options, call.is_entered = PLAIN, False
            work, tokens = partial(self._execute, request), place.enter(call.inside())
            try:
                result = yield work, work
                if call.refusal is None:
                    return result
            except Exception:
                if call.refusal is None:
                    raise
            finally:
                place.leave(tokens)
        # Also after a stop, which the next model call raises: a saved thread must have an answer
        # to each call, or the provider refuses its next request.
        return ToolMessage(call.refusal, name=call.name, tool_call_id=call.id, status="error")


def _end_with(call: ToolCall, error: BaseException) -> None:
    if isinstance(error, ParentCommand):
        call.returned(_value_of(error.args[0]))
    elif isinstance(error, GraphBubbleUp):  # an interrupt: the tool runs again on resuming
        postpone(call)
    else:
        note_exception(call, error)
    call.end()


def _record(call: ToolCall, result: Any) -> None:
    answer = next((one for one in _messages_in(result) if one.tool_call_id == call.id), None)
    is_error = answer is not None and answer.status == "error"
    if not is_error or call.error is None:  # else the exception behind it is on record
        call.returned(_value_of(result), is_error=is_error)
    if call.warning is not None and answer is not None:
        answer.content = with_warning({"content": answer.content}, call.warning)["content"]


def _messages_in(result: Any) -> Iterator[ToolMessage]:
    if isinstance(result, ToolMessage):
        yield result
    elif isinstance(result, Command):
        yield from _messages_in(result.update)
    elif isinstance(result, list | Mapping):
        for part in result.values() if isinstance(result, Mapping) else result:
            yield from _messages_in(part)


def _value_of(result: Any) -> Any:
    """What the tool brought, without the ids that would make each result look new."""
    if isinstance(result, ToolMessage):
        return result.content
    if isinstance(result, Command):
        return {"update": _value_of(result.update), "goto": result.goto}
    if isinstance(result, Mapping):
        return {key: _value_of(value) for key, value in result.items()}
    return [_value_of(part) for part in result] if isinstance(result, list) else result
