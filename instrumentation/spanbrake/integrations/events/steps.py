"""Agents, model calls and tool calls as events. They take the path of any other call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from time import time_ns
from typing import Any, Literal, get_args

import orjson

from spanbrake.guard.budget import is_amount
from spanbrake.guard.loops import Verdict
from spanbrake.integrations.anthropic.messages import FORMAT, read_reply
from spanbrake.integrations.estimates import estimate_usage
from spanbrake.integrations.events.source import Source, require_outcome
from spanbrake.runtime.agent import agent as agent_scope
from spanbrake.runtime.checks import require_name
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.lifetime import Lifetime
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.pairs import Opener, close_pair, open_pair
from spanbrake.runtime.steps import drive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import to_text

AgentOutcome = Literal[
    "completed",
    "failed",
    "cancelled",
    "aborted",
    "interrupted",
    "truncated",
    "refused",
    "turn_limit",
    "loop",
    "budget",
    "policy",
]


def agent_start(
    *,
    goal: str | None = None,
    parent_id: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    """Open a run. ``parent_id`` names the agent that it works for, if not the enclosing one."""
    source = Source("agent_start", session, agent, fields)
    lifetime = _start_agent(source, goal, parent_id)
    opener = Opener(lifetime, lambda: lifetime.end(None, "interrupted", quietly=True))
    open_pair(source.key("agent", source.agent), opener)


def agent_end(
    *,
    outcome: AgentOutcome = "completed",
    summary: Any = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    require_outcome(outcome, get_args(AgentOutcome))
    source = Source("agent_end", session, agent, fields)
    lifetime: Lifetime | None = close_pair(source.key("agent", source.agent))
    if lifetime is None:
        lifetime = _start_agent(source, None, None)
        source.marks[attr.EVENT_UNPAIRED] = True
    run = lifetime.run
    run.span.set_attributes(source.marks)
    if summary is not None:
        run.output = summary
    if outcome not in ("completed", "cancelled", "interrupted") and not run.failures:
        kind = outcome if outcome in ("loop", "budget", "policy") else "unknown"
        run.fail(kind, f"The agent {run.name} ended as {outcome}.", outcome)
    lifetime.end(None, outcome, quietly=True)


def model_request(
    model: str,
    *,
    messages: Iterable[Any] | str | None = None,
    system: Any = None,
    tools: Sequence[Any] | None = None,
    provider: str | None = None,
    request_id: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    """Without a ``request_id``, requests and responses pair in the order of their arrival."""
    require_name("model", model)
    source = Source("model_request", session, agent, fields)
    if not isinstance(messages, Iterable) or isinstance(messages, str | Mapping):
        messages = [] if messages is None else [messages]
    history, system, tools = _snapshot([list(messages), system, tools])
    history = [
        each if isinstance(each, dict) else {"role": "user", "content": each} for each in history
    ]
    call = _start_model_call(
        source, Request(provider, model, FORMAT, history, system, tools), request_id
    )
    open_pair(
        source.key("model", request_id), Opener(call, lambda: call.finish(Reply(is_partial=True)))
    )


def model_response(
    *,
    content: Any = None,
    role: str = "assistant",
    stop_reason: str | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    cache_read_tokens: int | None = None,
    cache_write_tokens: int | None = None,
    duration_ms: float | None = None,
    model: str | None = None,
    request_id: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    """``input_tokens`` leaves out cached tokens. ``duration_ms`` is the provider's own figure."""
    numbers = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_read_tokens": cache_read_tokens,
        "cache_write_tokens": cache_write_tokens,
        "duration_ms": duration_ms,
    }
    for name, number in numbers.items():
        if number is not None and not is_amount(number):
            raise ValueError(f"{name} must be a number, zero or more, not {number!r}")
    source = Source("model_response", session, agent, fields)
    call: ModelCall | None = close_pair(source.key("model", request_id))
    if call is None:
        source.marks[attr.EVENT_UNPAIRED] = True
        began = time_ns() - int((duration_ms or 0) * 1e6)
        call = _start_model_call(source, Request(None, model or "unknown"), request_id, began)
    if duration_ms is not None:
        source.marks[attr.EVENT_PROVIDER_DURATION] = duration_ms
    call.span.set_attributes(source.marks)
    counts = {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cache_read_input_tokens": cache_read_tokens,
        "cache_creation_input_tokens": cache_write_tokens,
    }
    usage = {name: int(count) for name, count in counts.items() if count is not None}
    message = {"model": model, "stop_reason": stop_reason, "usage": usage}
    reply = read_reply({**message, "content": _blocks(_snapshot([content])[0])})
    reply.message["role"] = role
    if reply.usage is None:
        prompt = [call.request.system, call.request.tools, call.request.messages]
        estimate_usage(reply, prompt, reply.message["content"])
    call.finish(reply)


def tool_use(
    tool_name: str,
    *,
    tool_call_id: str,
    input: Any = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> Verdict:
    """Returns the loop detector's verdict on the call. Acting on it is up to the runtime."""
    require_name("tool_name", tool_name)
    require_name("tool_call_id", tool_call_id)
    source = Source("tool_use", session, agent, fields)
    call = _start_tool_call(source, tool_name, input, tool_call_id)
    opener = Opener(call, lambda: call.cancelled(GeneratorExit()))
    open_pair(source.key("tool", tool_call_id), opener)
    return call.verdict or Verdict()


def tool_result(
    *,
    tool_call_id: str,
    output: Any = None,
    error: Exception | str | None = None,
    tool_name: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    require_name("tool_call_id", tool_call_id)
    source = Source("tool_result", session, agent, fields)
    call: ToolCall | None = close_pair(source.key("tool", tool_call_id))
    if call is None:
        source.marks[attr.EVENT_UNPAIRED] = True
        call = _start_tool_call(source, tool_name or "unknown", None, tool_call_id)
    call.span.set_attributes(source.marks)
    if isinstance(error, Exception):
        call.raised(error)
    else:
        call.returned(error or output, is_error=bool(error))
    call.end()


def _start_agent(source: Source, goal: str | None, parent_id: str | None) -> Lifetime:
    parent = source.scope if parent_id is None else source.started(parent_id)
    scope = agent_scope(source.agent, goal=goal, mode="observe")
    lifetime = source.call(scope.lifetime, parent)
    is_elsewhere = parent is not None and parent is not source.scope
    source.call(drive, lifetime.begin(parent.context if parent and is_elsewhere else None))
    if parent_id is not None:
        source.marks[attr.EVENT_PARENT] = parent_id
    lifetime.run.span.set_attributes(source.marks)
    return lifetime


def _start_model_call(
    source: Source, request: Request, request_id: str | None, start_time: int | None = None
) -> ModelCall:
    def start() -> ModelCall:
        call = ModelCall(request)
        call.read()
        call.begin(start_time)
        return call

    call = source.within(source.run(), start)
    if request_id is not None:
        source.marks[attr.EVENT_ID] = str(request_id)
    call.span.set_attributes(source.marks)
    return call


def _start_tool_call(source: Source, name: str, arguments: Any, call_id: str) -> ToolCall:
    run = source.run()

    def start() -> ToolCall:
        call = ToolCall(run, name, arguments, id=call_id)
        call.is_judged = call.is_judged and arguments is not None  # else it is no known repeat
        call.watch()
        return call

    call = source.within(run, start)
    call.span.set_attributes(source.marks)
    return call


def _snapshot(values: list[Any]) -> Any:
    """JSON values that the caller's later edits cannot reach."""
    return orjson.loads(to_text(values))


def _blocks(content: Any) -> list[Mapping[str, Any]]:
    items = content if isinstance(content, list) else [] if content is None else [content]
    return [
        item
        if isinstance(item, dict) and _is_block(item)
        else {"type": "text", "text": item if isinstance(item, str) else to_text(item)}
        for item in items
    ]


def _is_block(item: Mapping[str, Any]) -> bool:
    return "type" in item and (item["type"] != "tool_use" or {"id", "name"} <= item.keys())
