"""The ``@tool`` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from spanbrake.guard.budget import is_amount
from spanbrake.guard.failures import Stopped
from spanbrake.runtime import place, warnings
from spanbrake.runtime.arguments import signature_of
from spanbrake.runtime.attempt import is_async
from spanbrake.runtime.checks import require, require_each, require_name
from spanbrake.runtime.current import run_for_call
from spanbrake.runtime.generators import is_generator_function, wrap_generator
from spanbrake.runtime.steps import Steps, adrive, drive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import ATTRIBUTE, PLAIN, ToolOptions

_MOST_ITEMS_KEPT = 1000  # of a generator's, as its result


@overload
def tool[F: Callable[..., Any]](function: F, /) -> F: ...


@overload
def tool[F: Callable[..., Any]](
    *,
    name: str | None = None,
    idempotent: bool = False,
    polling: bool = False,
    fallback: Callable[..., Any] | None = None,
    approval: bool | Sequence[str] = False,
    timeout: float | None = None,
) -> Callable[[F], F]: ...


def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    polling: bool = False,
    fallback: Callable[..., Any] | None = None,
    approval: bool | Sequence[str] = False,
    timeout: float | None = None,
) -> Any:
    """Trace and guard a function, a coroutine function or either kind of generator function.

    ``idempotent`` lets it be run again after a transient failure, and ``fallback`` takes the same
    arguments when that fails too. ``polling`` gives it the larger loop allowance. ``approval``
    makes a person approve each call: give the names of the arguments that they are to see.
    ``timeout`` is in seconds.
    """
    require("fallback", fallback, "a function", has="__call__")
    if timeout is not None and not (is_amount(timeout) and timeout):
        raise ValueError(f"timeout must be a number of seconds above zero, not {timeout!r}")
    if not isinstance(approval, bool):
        approval = require_each("approval", approval, "argument names", has="casefold") or True

    def decorate(function: Any) -> Any:
        if not callable(function):
            raise TypeError(f"@tool decorates a function, not {function!r}. Use name= for a name.")
        label = getattr(function, "__name__", None) if name is None else name
        require_name("the tool's name", label)
        options = ToolOptions(str(label), idempotent, polling, fallback, approval, timeout)
        wrapper = _Tool(function, options).wrapper()
        setattr(wrapper, ATTRIBUTE, options)
        return wrapper

    return decorate if function is None else decorate(function)


class _Tool:
    def __init__(self, function: Callable[..., Any], options: ToolOptions) -> None:
        self._function, self._options = function, options
        parameters = signature_of(function).parameters.values()
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._skips_self = self._names[:1] in (["self"], ["cls"])
        if not isinstance(options.approval, bool):
            known = {p.name for p in parameters}
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
            if (unknown := set(options.approval) - known) and not takes_any:
                raise ValueError(f"approval names {sorted(unknown)}, which {options.name} lacks")
            options.defaults.update(
                {p.name: p.default for p in parameters if p.default is not p.empty}
            )
        if is_generator_function(function) and (options.fallback or options.timeout):
            raise TypeError("a generator can have no fallback or timeout: it may have yielded")
        if options.fallback and is_async(options.fallback) and not is_async(function):
            raise TypeError(f"{options.name} is not async, so its fallback cannot be")

    def wrapper(self) -> Callable[..., Any]:
        function = self._function
        if is_generator_function(function):
            return wrap_generator(function, lambda args, kwargs: _Stream(self, args, kwargs))

        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            call = self.call_for(args, kwargs)
            if call is None:
                return function(*args, **kwargs)
            drive(self._steps(call, args, kwargs))
            return deliver(call)

        @functools.wraps(function)
        async def aguarded(*args: Any, **kwargs: Any) -> Any:
            call = self.call_for(args, kwargs)
            if call is None:
                return await function(*args, **kwargs)
            await adrive(self._steps(call, args, kwargs))
            return deliver(call)

        return aguarded if is_async(function) else guarded

    def call_for(self, args: Sequence[Any], kwargs: dict[str, Any]) -> ToolCall | None:
        """The call to guard, or None if whoever runs this tool has done all of that."""
        options, outer = self._options, place.current_call.get()
        if outer is not None and not outer.is_entered and not outer.has_ended:
            if outer.options is options:
                outer.is_entered = True
                return None
            if outer.options is PLAIN and options.name in (
                outer.name,
                outer.name.rpartition("__")[2],
            ):
                # A framework admitted it without knowing its options, perhaps as mcp__server__name.
                outer.is_entered, outer.options = True, options
                return outer
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        if len(args) > len(self._names):
            arguments["*"] = args[len(self._names) :]
        if self._skips_self:
            arguments.pop(self._names[0], None)
        call = ToolCall(run_for_call(), options.name, arguments, options=options, is_direct=True)
        call.is_entered = True
        return call

    def _steps(self, call: ToolCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Steps[None]:
        if call.is_direct:
            return call.perform(self._function, args, kwargs)
        return self._carry_on(call, args, kwargs)

    def _carry_on(self, call: ToolCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Steps[None]:
        if call.options.approval:
            yield from call.get_approval()
        if call.refusal is None:
            yield from call.attempt(self._function, args, kwargs)


def deliver(call: ToolCall) -> Any:
    """Give a direct caller its result or exception, and leave word for the model."""
    word = call.refusal if call.outcome == "skipped" else call.warning
    if word is not None and call.is_direct and not call.run.is_ambient:
        if call.id is None:
            call.run.conversations.note = word
        else:
            warnings.remember(call.id, word)
    if call.error is None:
        return call.value
    if isinstance(call.error, Stopped) and call.error.record is call.run.root.stop:
        call.run.root.stop_was_raised = True
    raise call.error


class _Stream:
    """A generator's life as a tool call."""

    def __init__(self, tool: _Tool, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._call = tool.call_for(args, kwargs)
        self._items: list[object] = []

    def begin(self) -> Steps[place.Place]:
        call = self._call
        if call is None:
            return place.here()
        if call.is_direct:
            yield from call.admit()
        elif call.options.approval:
            yield from call.get_approval()
        if call.refusal is not None:
            if call.is_direct:
                call.end()
            deliver(call)
        return call.inside()

    def saw(self, item: object) -> None:
        if len(self._items) < _MOST_ITEMS_KEPT:
            self._items.append(item)
        else:
            self._items[-1] = object()  # what we did not keep may have been new

    def end(self, error: BaseException | None) -> None:
        call = self._call
        if call is None or not call.is_direct:
            return
        if error is None:
            call.returned(self._items)
            call.end()
            deliver(call)
        elif isinstance(error, Exception):
            call.raised(error)
            call.end()
        else:
            call.cancelled(error)
