"""Read a span of any instrumentation as a model call, a tool call or an agent run.

The dialects: the GenAI conventions (as Pydantic AI, the Vercel AI SDK and Claude Code write them
too), OpenInference, OpenLLMetry, and Vercel's older ``ai.*`` names.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

import orjson
from opentelemetry import trace

from spanbrake.tracing.usage import Usage
from spanbrake_exporter import attributes as attr

type Kind = Literal["model", "tool", "agent"]
type Attributes = Mapping[str, Any]

OPERATIONS: Final[Mapping[Kind, str]] = {
    "model": "chat",
    "tool": "execute_tool",
    "agent": "invoke_agent",
}

VERCEL_OPERATION: Final = "ai.operationId"

# The attribute that names a span's kind in each dialect, and what its values mean.
_KINDS: Final[Mapping[str, Mapping[str, Kind]]] = {
    attr.OPERATION: attr.STEP_KINDS,
    "openinference.span.kind": {
        "LLM": "model",
        "EMBEDDING": "model",
        "TOOL": "tool",
        "AGENT": "agent",
    },
    "traceloop.span.kind": {"tool": "tool", "agent": "agent"},
    "llm.request.type": {"chat": "model", "completion": "model", "embedding": "model"},
    VERCEL_OPERATION: {
        "ai.generateText.doGenerate": "model",
        "ai.streamText.doStream": "model",
        "ai.generateObject.doGenerate": "model",
        "ai.streamObject.doStream": "model",
        "ai.embed.doEmbed": "model",
        "ai.embedMany.doEmbed": "model",
        "ai.toolCall": "tool",
        "ai.generateText": "agent",
        "ai.streamText": "agent",
    },
}

# Each field's spellings. The first that a span has wins.
_PROVIDER = (attr.PROVIDER, "gen_ai.system", "llm.provider", "llm.system", "ai.model.provider")
_MODEL = (attr.RESPONSE_MODEL, "llm.response.model_name", "llm.model_name", "ai.response.model")
_REQUEST_MODEL = (
    attr.REQUEST_MODEL,
    "llm.request.model_name",
    "ai.model.id",
    "embedding.model_name",
)
_RESPONSE_ID = (attr.RESPONSE_ID, "ai.response.id")
_INPUT_TOKENS = (
    attr.INPUT_TOKENS,
    "gen_ai.usage.prompt_tokens",
    "llm.token_count.prompt",
    "ai.usage.inputTokens",
    "ai.usage.promptTokens",
    "ai.usage.tokens",
)
_OUTPUT_TOKENS = (
    attr.OUTPUT_TOKENS,
    "gen_ai.usage.completion_tokens",
    "llm.token_count.completion",
    "ai.usage.outputTokens",
    "ai.usage.completionTokens",
)
_CACHE_READ = (
    attr.CACHE_READ_TOKENS,
    "gen_ai.usage.cache_read_input_tokens",
    "gen_ai.usage.details.cache_read_tokens",
    "llm.token_count.prompt_details.cache_read",
    "ai.usage.cachedInputTokens",
)
_CACHE_WRITE = (
    attr.CACHE_WRITE_TOKENS,
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_creation_input_tokens",
    "gen_ai.usage.details.cache_write_tokens",
    "llm.token_count.prompt_details.cache_write",
    "ai.usage.inputTokenDetails.cacheWriteTokens",
)
_REASONING = (
    attr.REASONING_TOKENS,
    "llm.token_count.completion_details.reasoning",
    "ai.usage.reasoningTokens",
)
_STATED_COST = (attr.COST, "llm.cost.total", "operation.cost", "cost_usd")
_FINISH_REASON = (
    attr.FINISH_REASONS,
    "anthropic.message.stop_reason",
    "llm.finish_reason",
    "gen_ai.completion.0.finish_reason",
    "ai.response.finishReason",
)
_AGENT_NAME = (attr.AGENT_NAME, "agent.name", "traceloop.entity.name", "ai.telemetry.functionId")
_TOOL_NAME = (attr.TOOL_NAME, "tool.name", "traceloop.entity.name", "ai.toolCall.name")
_CALL_ID = (attr.TOOL_CALL_ID, "tool.id", "tool_call.id", "ai.toolCall.id")
_ARGUMENTS = (
    attr.TOOL_ARGUMENTS,
    "input.value",
    "traceloop.entity.input",
    "ai.toolCall.args",
    "tool_arguments",
)
_RESULT = (
    attr.TOOL_RESULT,
    "anthropic.tool_result.content",
    "output.value",
    "traceloop.entity.output",
    "ai.toolCall.result",
    "tool_response",
)

# What libraries write in place of content that they were told to hide.
_HIDDEN = frozenset({"__REDACTED__", "<REDACTED>", "[REDACTED]"})
_INTERRUPTIONS = frozenset(
    {"CancelledError", "GeneratorExit", "KeyboardInterrupt", "AbortError", "GraphInterrupt"}
)


@dataclass(slots=True)
class Step:
    """What a span tells. None means that it does not say."""

    kind: Kind
    name: str | None = None
    """Of the model, tool or agent."""
    id: str | None = None
    """Of the response or the tool call."""
    provider: str | None = None
    usage: Usage | None = None
    finish_reason: str | None = None
    arguments: Any = None
    result: Any = None
    error_type: str | None = None
    """Set if and only if the step failed."""
    error_message: str = ""
    is_cancelled: bool = False
    request_model: str | None = None
    stated_cost: float | None = None
    """In USD, as the library itself worked it out."""


def kind_of(attributes: Attributes) -> Kind | None:
    for key, kinds in _KINDS.items():
        value = attributes.get(key)
        if isinstance(value, str) and value in kinds:
            return kinds[value]
    return None


def open_span_of(kind: Kind, name: str | None = None) -> trace.Span | None:
    """The current span, if another library has it open for such a step and it is still unmarked."""
    span = trace.get_current_span()
    attributes = getattr(span, "attributes", None)
    if not attributes or attr.TURN in attributes or attr.ROOT in attributes:
        return None
    if kind_of(attributes) != kind or not span.is_recording():
        return None
    return span if name is None or _text(attributes, _TOOL_NAME) in (None, name) else None


def read_step(attributes: Attributes, *, error: str | None = None) -> Step | None:
    """The step that a span records, if it is one.

    ``error`` is the status message of a span whose status is an error, and None for any other.
    Attributes come from outside, so a value of the wrong type counts as absent.
    """
    kind = kind_of(attributes)
    if kind is None:
        return None
    if kind == "model":
        step = _model_call(attributes)
    elif kind == "agent":
        step = Step(kind, _text(attributes, _AGENT_NAME))
    elif "pydantic_ai.tool.deferral.name" in attributes:
        return None  # it did not run, and gets another span if it ever does
    else:
        step = _tool_call(attributes)
    step.error_type = _text(attributes, (attr.ERROR_TYPE,)) or step.error_type
    if error is not None:
        step.error_type = step.error_type or "_OTHER"
        step.error_message = error
    if step.error_type and step.error_type.rpartition(".")[2] in _INTERRUPTIONS:
        step.error_type, step.is_cancelled = None, True
    return step


def read_inner_failure(attributes: Attributes, error: str | None) -> tuple[str, str] | None:
    """The error type and text from a span that fails on behalf of the tool call above it.

    Claude Code leaves a tool's own span clean, and marks the child that ran the tool.
    """
    if error is None or attributes.get("span.type") != "tool.execution":
        return None
    return _text(attributes, (attr.ERROR_TYPE,)) or "tool_error", error


def _model_call(attributes: Attributes) -> Step:
    asked_for, provider = _text(attributes, _REQUEST_MODEL), _text(attributes, _PROVIDER)
    if provider is not None and VERCEL_OPERATION in attributes:
        provider = provider.partition(".")[0]  # as in anthropic.messages
    reason, cost = _text(attributes, _FINISH_REASON), _first(attributes, _STATED_COST)
    return Step(
        "model",
        _text(attributes, _MODEL) or asked_for,
        _text(attributes, _RESPONSE_ID),
        provider,
        _usage(attributes),
        reason and reason.lower().replace("-", "_"),
        request_model=asked_for,
        stated_cost=float(cost) if _is_amount(cost) else None,
    )


def _tool_call(attributes: Attributes) -> Step:
    step = Step("tool", _text(attributes, _TOOL_NAME), _text(attributes, _CALL_ID))
    step.arguments = _parsed(_content(attributes, _ARGUMENTS) or None)
    step.result = _content(attributes, _RESULT)
    if "openinference.span.kind" in attributes or "traceloop.span.kind" in attributes:
        _unwrap_langchain(step)
    return step


def _unwrap_langchain(step: Step) -> None:
    """Both dialects record LangChain's envelopes, whose ids would make every call look new."""
    if isinstance(step.arguments, dict) and {"input_str", "kwargs"} <= step.arguments.keys():
        step.id = step.id or _dig(step.arguments, "kwargs", "tool_call_id")
        inputs = step.arguments.get("inputs")
        step.arguments = step.arguments["input_str"] if inputs is None else inputs
        if isinstance(result := _parsed(step.result), dict) and "output" in result:
            step.result = result["output"]
    result = step.result
    if isinstance(result, str):
        result = _parsed(result) if '"tool_call_id"' in result else None
    for message in (_dig(result, "kwargs"), _dig(result, "data"), result):
        if _dig(message, "type") == "tool" and "tool_call_id" in message:
            step.id, step.result = step.id or message["tool_call_id"], message.get("content")
            if message.get("status") == "error":
                step.error_type = "tool_error"
            break
    if not isinstance(step.id, str):
        step.id = None


def _usage(attributes: Attributes) -> Usage | None:
    if _first(attributes, _INPUT_TOKENS + _OUTPUT_TOKENS) is None:
        return None
    tokens_in = _count(attributes, _INPUT_TOKENS)
    read, write = _count(attributes, _CACHE_READ), _count(attributes, _CACHE_WRITE)
    # Claude Code gives no split by lifetime, only the lifetime that it asked for.
    is_long = attributes.get("cache_ttl") == "1h"
    for_an_hour = write if is_long else _count(attributes, (attr.CACHE_WRITE_1H_TOKENS,))
    return Usage(
        # The conventions count cached tokens in. A total below them comes from one who did not.
        input=tokens_in if tokens_in >= read + write else tokens_in + read + write,
        output=_count(attributes, _OUTPUT_TOKENS),
        cache_read=read,
        cache_write=write,
        cache_write_1h=min(write, for_an_hour),
        reasoning=_count(attributes, _REASONING),
        web_searches=_count(attributes, (attr.WEB_SEARCHES,)),
        speed="fast" if attributes.get("speed") == "fast" else None,
        batch=attributes.get("anthropic.response.service_tier") == "batch",
    )


def _first(attributes: Attributes, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in attributes:
            return attributes[key]
    return None


def _text(attributes: Attributes, keys: tuple[str, ...]) -> str | None:
    value = _first(attributes, keys)
    if isinstance(value, (tuple, list)) and value:
        value = value[0]
    return value if isinstance(value, str) and value else None


def _count(attributes: Attributes, keys: tuple[str, ...]) -> int:
    value = _first(attributes, keys)
    return int(value) if _is_amount(value) else 0


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**53


def _content(attributes: Attributes, keys: tuple[str, ...]) -> Any:
    value = _first(attributes, keys)
    return None if isinstance(value, str) and value in _HIDDEN else value


def _dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _parsed(value: Any) -> Any:
    """JSON text as its value, so that the order of keys makes no difference."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return value
