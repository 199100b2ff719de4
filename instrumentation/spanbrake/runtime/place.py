"""Where code is running: in which run, which tool call and which span."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from opentelemetry import context as otel_context
from opentelemetry.context import Context

from spanbrake.tracing.scope import Scope, current_scope

if TYPE_CHECKING:
    from spanbrake.runtime.tool_call import ToolCall


current_call: ContextVar[ToolCall | None] = ContextVar("spanbrake.call", default=None)

type Place = tuple[Scope | None, ToolCall | None, Context]
type Tokens = tuple[Any, Any, Any]


def here() -> Place:
    return current_scope.get(), current_call.get(), otel_context.get_current()


def enter(place: Place) -> Tokens:
    scope, call, context = place
    return current_scope.set(scope), current_call.set(call), otel_context.attach(context)


def leave(tokens: Tokens) -> bool:
    """Go back. False if this is not the task that entered, as when another closes a generator."""
    try:
        current_scope.reset(tokens[0])
    except ValueError:
        return False
    current_call.reset(tokens[1])
    otel_context.detach(tokens[2])
    return True


def propagate[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Carry the present session, run and span to wherever ``function`` is called later.

    Threads do not inherit them: ``pool.submit(spanbrake.propagate(search), query)``.
    """
    context = contextvars.copy_context()

    @functools.wraps(function)
    def in_context(*args: P.args, **kwargs: P.kwargs) -> R:
        # A copy for each call, since one context cannot be entered by two threads at once.
        return context.copy().run(function, *args, **kwargs)

    @functools.wraps(function)
    async def in_task(*args: P.args, **kwargs: P.kwargs) -> Any:
        work = cast(Any, function(*args, **kwargs))
        return await asyncio.create_task(work, context=context.copy())

    return cast(Callable[P, R], in_task) if inspect.iscoroutinefunction(function) else in_context
