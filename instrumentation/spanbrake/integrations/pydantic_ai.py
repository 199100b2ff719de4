"""Pydantic AI: ``Agent(..., capabilities=[guard(budget_usd=2)])``."""

from __future__ import annotations

from asyncio import CancelledError
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Unpack

from spanbrake.integrations.framework import AgentOptions, Guard, supported
from spanbrake.integrations.framework_calls import (
    FrameworkCall,
    admit_tool,
    note_exception,
    postpone,
    warning_to_add,
)
from spanbrake.runtime import place
from spanbrake.runtime.current import run_for_call
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.steps import adrive
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_span import start_tool_span
from spanbrake.tracing.dialects import open_span_of
from spanbrake.tracing.usage import Usage

with supported("pydantic_ai"):
    from pydantic_ai import ModelResponse, RunContext, ToolCallPart, ToolReturn
    from pydantic_ai.capabilities import (
        AbstractCapability,
        CapabilityOrdering,
        CombinedCapability,
        Instrumentation,
    )
    from pydantic_ai.exceptions import (
        ApprovalRequired,
        CallDeferred,
        ModelAPIError,
        ModelRetry,
        SkipToolExecution,
        ToolFailed,
        ToolFailedError,
        ToolRetryError,
        UsageLimitExceeded,
    )

__all__ = ["guard"]

# An agent and one of its runs can each have a guard. The inner one then takes the calls.
_inner: ContextVar[Guard | None] = ContextVar("spanbrake.pydantic_ai.guard", default=None)
_model_call: ContextVar[FrameworkCall | None] = ContextVar("spanbrake.pydantic_ai", default=None)


def guard(**options: Unpack[AgentOptions]) -> AbstractCapability[Any]:
    """A capability that traces and guards each run. The options are those of ``spanbrake.agent``.

    An agent that a tool runs is a sub-agent if it has a ``guard()`` too.
    """
    return CombinedCapability([SpanbrakeStop(), Spanbrake(Guard(options))])


@dataclass
class _Capability(AbstractCapability[Any]):
    @classmethod
    def get_serialization_name(cls) -> None:
        """Gates and callbacks cannot be written in an agent spec."""


@dataclass
class SpanbrakeStop(_Capability):
    """Refuses a request before Instrumentation makes a span that would show it as sent."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost", wraps=[Instrumentation])

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, handler: Any
    ) -> Any:
        await adrive(ModelCall(Request(None, request_context.model.model_name)).check())
        return await handler(request_context)


@dataclass
class Spanbrake(_Capability):
    guard: Guard

    def get_ordering(self) -> CapabilityOrdering:
        # Inside Instrumentation's spans, after other wrappers have changed a tool's arguments,
        # and the first to hear of its exception.
        return CapabilityOrdering(position="innermost")

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        invocation = self.guard.invocation(ctx.agent.name if ctx.agent else None)
        span = open_span_of("agent")
        is_its_own = getattr(span, "attributes", {}).get("gen_ai.agent.call.id") == ctx.run_id
        await adrive(invocation.begin(span if is_its_own else None))
        run, token = invocation.run, _inner.set(self.guard)
        try:
            with invocation.entered():
                result = await handler()
        except UsageLimitExceeded as error:
            invocation.note_limit("UsageLimits", error)
            invocation.end(None, "turn_limit" if "request_limit" in str(error) else "budget")
            raise
        except BaseException as error:
            invocation.end(error)
            raise
        finally:
            _inner.reset(token)
        if not run.output_is_set:
            run.output = result.output
        invocation.end(None)
        return result

    async def wrap_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, handler: Any
    ) -> Any:
        if _inner.get() is not self.guard:
            return await handler(request_context)
        model, parts = request_context.model, [each.parts for each in request_context.messages]
        prompt = [request_context.model_request_parameters, parts]
        call = FrameworkCall(model.system, model.model_name, prompt, open_span_of("model"))
        token = _model_call.set(call)
        try:
            return await handler(request_context)
        except (ModelAPIError, CancelledError) as error:
            call.fail(error)
            raise
        finally:
            _model_call.reset(token)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: ModelResponse
    ) -> ModelResponse:
        """Each reply was paid for, also one that another capability goes on to reject."""
        if (call := _model_call.get()) is not None and _inner.get() is self.guard:
            call.request.provider = response.provider_name or request_context.model.system
            call.report(lambda: _read_reply(response), response.parts)
        return response

    async def on_tool_validate_error(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, error: Any
    ) -> Any:
        if _inner.get() is self.guard:
            failed = ToolCall(run_for_call(), call.tool_name, args, id=call.tool_call_id)
            start_tool_span(failed, None)
            failed.raised(error)
            failed.end()
        raise error

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, handler: Any
    ) -> Any:
        if _inner.get() is not self.guard:
            return await handler(args)
        name, function = call.tool_name, _function_of(ctx, call.tool_name)
        ours = await adrive(admit_tool(name, dict(args), call.tool_call_id, function))
        tokens = place.enter(ours.inside())
        try:
            result = None if ours.refusal is not None else await handler(args)
            if ours.error is None:
                ours.returned(result)
        except BaseException as error:
            if ours.refusal is None or not isinstance(error, Exception):
                _record_exception(ours, error)
                if (warning := warning_to_add(ours)) is not None:
                    _add_warning(error, warning)
                raise
        finally:
            place.leave(tokens)
            ours.end()
        # Also after a stop, which the next request raises: the history keeps an answer to it.
        if ours.refusal is not None:
            raise ToolFailed(ours.refusal)
        return _warned(result, warning_to_add(ours))

    async def on_tool_execute_error(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: Any, args: Any, error: Any
    ) -> Any:
        """Record the exception before another capability turns it into a result."""
        ours = place.current_call.get()
        if ours is not None and ours.id == call.tool_call_id:
            ours.raised(error)
        raise error


def _function_of(ctx: RunContext[Any], name: str) -> object:
    """The function behind a tool, if it is one of a function toolset."""
    tool: Any = (getattr(ctx.tool_manager, "tools", None) or {}).get(name)
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None)


def _record_exception(call: ToolCall, error: BaseException) -> None:
    if isinstance(error, CallDeferred | ApprovalRequired):
        postpone(call)
    elif isinstance(error, SkipToolExecution):
        call.returned(error.result)
    elif isinstance(error, ToolRetryError | ToolFailedError):
        note_exception(call, error.__cause__ or error)
    else:
        note_exception(call, error)


def _add_warning(error: BaseException, warning: str) -> None:
    """To an exception whose text the model is going to read."""
    if isinstance(error, ModelRetry | ToolFailed):
        error.message += f"\n\n{warning}"
    elif isinstance(error, ToolRetryError | ToolFailedError):
        part = error.tool_retry if isinstance(error, ToolRetryError) else error.tool_failed
        if isinstance(part.content, str):
            part.content += f"\n\n{warning}"


def _warned(result: Any, warning: str | None) -> Any:
    if warning is None:
        return result
    if isinstance(result, str):
        return f"{result}\n\n{warning}"
    if not isinstance(result, ToolReturn):
        return ToolReturn(result, content=warning)
    more = [result.content] if isinstance(result.content, str) else result.content or ()
    return replace(result, content=[*more, warning])


def _read_reply(response: ModelResponse) -> Reply:
    usage = response.usage
    counts = Usage(
        usage.input_tokens,
        usage.output_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.cache_write_1h_tokens,
        usage.output_reasoning_tokens,
        billed=bool(usage.input_tokens or response.provider_name),  # else a capability wrote it
    )
    return Reply(response.provider_response_id, response.model_name, response.finish_reason, counts)
