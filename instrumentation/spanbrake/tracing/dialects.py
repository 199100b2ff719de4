"""Read a span of any instrumentation as a model call, a tool call or an agent run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias

import orjson
from opentelemetry import trace

from spanbrake.tracing.usage import Usage
from spanbrake_exporter import attributes as attr

Kind: TypeAlias = Literal["model", "tool", "agent"]
Attributes: TypeAlias = Mapping[str, Any]

OPERATIONS: Final[Mapping[Kind, str]] = {
    "model": "chat",
    "tool": "execute_tool",
    "agent": "invoke_agent",
}

# The attribute that names a span's kind in each dialect, and what its values mean.
_KINDS: Final[Mapping[str, Mapping[str, Kind]]] = {
    attr.OPERATION: {
        "chat": "model",
        "text_completion": "model",
        "generate_content": "model",
        "embeddings": "model",
        "execute_tool": "tool",
        "invoke_agent": "agent",
    },
}

# Each field's spellings. The first that a span has wins.
_PROVIDER = (attr.PROVIDER, "gen_ai.system")
_MODEL = (attr.RESPONSE_MODEL, attr.REQUEST_MODEL)
_INPUT_TOKENS = (attr.INPUT_TOKENS, "gen_ai.usage.prompt_tokens")
_OUTPUT_TOKENS = (attr.OUTPUT_TOKENS, "gen_ai.usage.completion_tokens")
_CACHE_READ = (attr.CACHE_READ_TOKENS,)
_CACHE_WRITE = (attr.CACHE_WRITE_TOKENS, "gen_ai.usage.cache_creation.input_tokens")
_FINISH_REASON = (attr.FINISH_REASONS, "anthropic.message.stop_reason")
_TOOL_NAME = (attr.TOOL_NAME,)
_CALL_ID = (attr.TOOL_CALL_ID,)
_ARGUMENTS = (attr.TOOL_ARGUMENTS,)
_RESULT = (attr.TOOL_RESULT, "anthropic.tool_result.content")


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
        step = Step(
            kind,
            _text(attributes, _MODEL),
            _text(attributes, (attr.RESPONSE_ID,)),
            _text(attributes, _PROVIDER),
            _usage(attributes),
            _text(attributes, _FINISH_REASON),
        )
    elif kind == "tool":
        step = Step(kind, _text(attributes, _TOOL_NAME), _text(attributes, _CALL_ID))
        step.arguments = _parsed(_first(attributes, _ARGUMENTS))
        step.result = _first(attributes, _RESULT)
    else:
        step = Step(kind, _text(attributes, (attr.AGENT_NAME,)))
    step.error_type = _text(attributes, (attr.ERROR_TYPE,))
    if error is not None:
        step.error_type = step.error_type or "_OTHER"
        step.error_message = error
    return step


def _usage(attributes: Attributes) -> Usage | None:
    if _first(attributes, _INPUT_TOKENS + _OUTPUT_TOKENS) is None:
        return None
    tokens_in = _count(attributes, _INPUT_TOKENS)
    read, write = _count(attributes, _CACHE_READ), _count(attributes, _CACHE_WRITE)
    return Usage(
        # The conventions count cached tokens in. A total below them comes from one who did not.
        input=tokens_in if tokens_in >= read + write else tokens_in + read + write,
        output=_count(attributes, _OUTPUT_TOKENS),
        cache_read=read,
        cache_write=write,
        cache_write_1h=min(write, _count(attributes, (attr.CACHE_WRITE_1H_TOKENS,))),
        reasoning=_count(attributes, (attr.REASONING_TOKENS,)),
        web_searches=_count(attributes, (attr.WEB_SEARCHES,)),
        batch=attributes.get("anthropic.response.service_tier") == "batch",
    )


def _first(attributes: Attributes, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in attributes:
            return attributes[key]
    return None


def _text(attributes: Attributes, keys: tuple[str, ...]) -> str | None:
    value = _first(attributes, keys)
    if isinstance(value, tuple | list) and value:
        value = value[0]
    return value if isinstance(value, str) and value else None


def _count(attributes: Attributes, keys: tuple[str, ...]) -> int:
    value = _first(attributes, keys)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**53 else 0


def _parsed(value: Any) -> Any:
    """JSON text as its value, so that the order of keys makes no difference."""
    if not isinstance(value, str):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        return value
