"""Every place where the Agents SDK is wrapped, since it has no hook there.

Its hooks run in tasks of their own, do not reach the runs that tools start, and tell of neither a
failed run nor a tool's exception. Outside a guarded run, each wrapper only passes the call on.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import agents.tool
import wrapt
from agents import Agent, MaxTurnsExceeded
from agents._public_agent import get_public_agent
from agents.lifecycle import RunHooksBase
from agents.run import AgentRunner
from agents.tool import maybe_invoke_function_tool_failure_error_function as _error_as_output

from spanbrake.guard.failures import Stopped
from spanbrake.integrations.grafting import give_guard, guard_of, has_guard
from spanbrake.integrations.openai_agents import tools
from spanbrake.integrations.openai_agents.runs import GuardedRunner, current_runner
from spanbrake.runtime import place
from spanbrake.runtime.steps import adrive, drive


@functools.cache
def install() -> None:
    _wrap(AgentRunner, "run", _run)
    _wrap(AgentRunner, "run_streamed", _run_streamed)
    _wrap(Agent, "get_all_tools", _get_all_tools)
    _wrap(Agent, "clone", _clone)
    _wrap(agents.tool, _error_as_output.__name__, _tool_failed)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    wrapt.wrap_function_wrapper(
        owner, name, lambda original, this, args, kwargs: hook(original, this, *args, **kwargs)
    )


def _runner_for(agent: Agent[Any], options: dict[str, Any]) -> GuardedRunner | None:
    hooks = options.get("hooks")
    if not isinstance(hooks, RunHooksBase | None):
        return None  # the SDK says what is wrong with them
    if current_runner.get() is None and not has_guard(agent):
        return None
    runner = options["hooks"] = GuardedRunner(agent, hooks, options.get("run_config"))
    return runner


@contextmanager
def _entered(runner: GuardedRunner, inside: place.Place) -> Iterator[None]:
    token, tokens = current_runner.set(runner), place.enter(inside)
    try:
        yield
    except BaseException as error:
        runner.end(error)
        raise
    finally:
        if place.leave(tokens):
            current_runner.reset(token)


async def _run(original: Any, _: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
    if (runner := _runner_for(starting_agent, options)) is None:
        return await original(starting_agent, input, **options)
    with _entered(runner, await adrive(runner.begin())):
        result = await original(starting_agent, input, **options)
    runner.end(None)
    return result


def _run_streamed(original: Any, _: Any, starting_agent: Any, input: Any, **options: Any) -> Any:
    if (runner := _runner_for(starting_agent, options)) is None:
        return original(starting_agent, input, **options)
    with _entered(runner, drive(runner.begin())):
        result = original(starting_agent, input, **options)
    result.run_loop_task.add_done_callback(functools.partial(_end_stream, runner, result))
    return result


def _end_stream(runner: GuardedRunner, result: Any, task: asyncio.Task[Any]) -> None:
    error = asyncio.CancelledError() if task.cancelled() else task.exception()
    is_over_limit = result.max_turns is not None and result.current_turn > result.max_turns
    if error is None and is_over_limit and result.final_output is None:
        error = MaxTurnsExceeded("")  # only the stream raises it
    with suppress(Stopped):  # the stream raises what the task raised
        runner.end(error)


async def _get_all_tools(original: Any, agent: Agent[Any], *args: Any, **kwargs: Any) -> Any:
    """The SDK calls this at the start of each turn, and it covers MCP servers' tools too."""
    found = await original(*args, **kwargs)
    # Not in a tool, where the application may only be asking.
    if (runner := current_runner.get()) is not None and runner.is_between_tools():
        await adrive(runner.take_turn(get_public_agent(agent)))
        for tool in found:
            tools.attach(tool)
    return found


def _clone(original: Any, agent: Agent[Any], **changes: Any) -> Any:
    clone = original(**changes)
    return give_guard(clone, guard_of(agent)) if has_guard(agent) else clone


async def _tool_failed(original: Any, _: Any, **given: Any) -> Any:
    call = tools.call_of(given["context"])
    if call is not None and call.refusal is not None:
        return call.refusal  # a person rejected it
    if call is not None and isinstance(given["error"], Exception):
        call.raised(given["error"])
    return await original(**given)
