"""Take a tool runner's calls through the guard.

A runner turns every exception into a result and goes on. So a refusal here is a result too, and
the stop is raised by the runner's next request.
"""

from __future__ import annotations

import functools
from typing import Any

from spanbrake.runtime import place, warnings
from spanbrake.runtime.current import run_for_call
from spanbrake.runtime.execute import result_block, with_warning
from spanbrake.runtime.steps import Steps
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import options_of


class _Settled:
    """Stands in for a tool whose call is over, so that the SDK words the result its own way."""

    def __init__(self, name: str, call: ToolCall, is_async: bool) -> None:
        self.name, self._call = name, call
        self.call = self._later if is_async else self._now

    def _now(self, _: object) -> Any:
        if self._call.error is not None:
            raise self._call.error
        return self._call.value

    async def _later(self, arguments: object) -> Any:
        return self._now(arguments)


def run_in_runner(original: Any, is_async: bool, runner: Any, tool: Any, use: Any) -> Steps[Any]:
    call = ToolCall(run_for_call(), use.name, use.input, id=use.id, options=options_of(tool))
    yield from _perform(call, functools.partial(tool.call, use.input), is_async)
    if call.refusal is not None:
        return result_block(call)
    finish = functools.partial(original, runner, _Settled(tool.name, call, is_async), use)
    block = yield finish, finish
    return block if call.warning is None else with_warning(block, call.warning)


def run_member(original: Any, _: bool, runner: Any, use: Any) -> Steps[Any]:
    """A toolset's member, such as the browser's. The SDK makes its span inside."""
    call = ToolCall(run_for_call(), use.name, use.input, id=use.id)
    if (yield from call.admit()):
        run = functools.partial(original, runner, use)
        tokens = place.enter(call.inside())
        try:
            block = yield run, run
        except BaseException as error:
            call.raised(error) if isinstance(error, Exception) else call.cancelled(error)
            call.end()
            raise
        finally:
            place.leave(tokens)
        call.returned(block.get("content"), is_error=bool(block.get("is_error")))
        block = block if call.warning is None else with_warning(block, call.warning)
    else:
        block = {**result_block(call), "toolset_name": use.toolset_name}
    call.end()
    return block


def run_legacy_tool(original: Any, is_async: bool, tool: Any, input: Any) -> Steps[Any]:
    """Before 2.x a runner has no method for one call, so the hook is on the tool."""
    run, outer = functools.partial(original, tool, input), place.current_call.get()
    if outer is not None and outer.name == tool.name and not outer.has_ended:
        return (yield run, run)  # run.execute() is already guarding it
    call = ToolCall(run_for_call(), tool.name, input, options=options_of(tool))
    yield from _perform(call, run, is_async)
    if call.warning is not None and call.id is not None:
        warnings.remember(call.id, call.warning)
    if call.refusal is not None:
        raise RuntimeError(call.refusal)  # the runner hands its repr to the model
    if call.error is not None:
        raise call.error
    return call.value


def _perform(call: ToolCall, run: Any, is_async: bool) -> Steps[None]:
    # The tool takes its input as one object, and a fallback takes it as keywords.
    async def later(**_: Any) -> Any:
        return await run()

    arguments = call.arguments if isinstance(call.arguments, dict) else {}
    return call.perform(later if is_async else lambda **_: run(), (), arguments)
