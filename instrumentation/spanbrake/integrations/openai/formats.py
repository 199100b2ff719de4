"""What the JSON of Chat Completions and of Responses has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from spanbrake.guard.classify import classify_code
from spanbrake.integrations.body import Body, parse_json
from spanbrake.integrations.receipt import Ending, Problem
from spanbrake.runtime.exchange import Request, ToolResult, ToolUse
from spanbrake.tracing.usage import Usage

_TEXT_FIELDS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_STANDARD_TIERS = ("auto", "default", "scale")


class _Aside(dict[str, Any]):
    """A user message that the application sends along with tool results, such as their images."""


class Api(ABC):
    """One endpoint's requests and replies. It is the ``Format`` of their messages too."""

    text_type: str

    @abstractmethod
    def read_request(self, request: Request, body: Mapping[str, Any]) -> None:
        """Fill in what differs between the APIs. What is malformed is left for the API to name."""

    @abstractmethod
    def with_messages(self, body: Mapping[str, Any], messages: list[Any]) -> dict[str, Any]:
        """A copy of the body, with other messages in place of those that were read from it."""

    @abstractmethod
    def read_whole(self, reply: Mapping[str, Any]) -> Ending: ...

    @abstractmethod
    def read_stream(self, body: Body) -> Ending: ...

    @abstractmethod
    def tool_uses(self, message: Any) -> Sequence[ToolUse]: ...

    @abstractmethod
    def tool_results(self, message: Any) -> Sequence[ToolResult]: ...

    @abstractmethod
    def with_warning(self, message: Any, call_id: str | None, warning: str) -> Any: ...

    @abstractmethod
    def to_genai(self, message: Any) -> dict[str, Any]: ...

    def text(self, message: Any) -> str:
        return text_of(message.get("content"))

    def is_human(self, message: Any) -> bool:
        return message.get("role") == "user" and type(message) is not _Aside

    def means_the_same(self, first: Any, second: Any) -> bool:
        return bool(_plain(first) == _plain(second))

    def system_to_genai(self, system: Any) -> list[Any]:
        if isinstance(system, str):
            return parts_of(system)
        return [part for message in system for part in parts_of(message.get("content"))]

    def tools_to_genai(self, tools: Any) -> list[Any]:
        # Chat Completions nests a tool's fields under its type.
        return [
            {"type": tool.get("type")}
            | {key: fields[key] for key in ("name", "description", "parameters") if key in fields}
            for tool in tools
            for fields in [tool.get(tool.get("type")) or tool]
        ]

    def mark_aside(self, messages: list[Any]) -> list[Any]:
        """Keep such a message from passing for a person's, which would end a loop's history."""
        others = (message for message in reversed(messages) if message.get("role") != "user")
        if messages and self.is_human(messages[-1]) and self.tool_results(next(others, {})):
            messages[-1] = _Aside(messages[-1])
        return messages

    def followed_by(self, content: Any, warning: str) -> Any:
        if isinstance(content, str) or not content:
            return f"{content}\n\n{warning}" if content else warning
        return [*content, {"type": self.text_type, "text": warning}]


def are_messages(value: object) -> bool:
    return type(value) is list and all(isinstance(item, dict) for item in value)


def count_instructions(messages: Sequence[Any]) -> int:
    """How many messages at the start are the system prompt, which many conversations share."""
    for index, message in enumerate(messages):
        if message.get("role") not in ("system", "developer"):
            return index
    return 0


def read_usage(reply: Mapping[str, Any], names: tuple[str, str]) -> Usage | None:
    """``names`` are the API's words for input and output."""
    raw = reply.get("usage")
    if not isinstance(raw, dict):
        return None
    given, made = (raw.get(f"{name}_tokens_details") or {} for name in names)
    tier = reply.get("service_tier")
    return Usage(
        input=raw.get(f"{names[0]}_tokens") or 0,
        output=raw.get(f"{names[1]}_tokens") or 0,
        cache_read=given.get("cached_tokens") or 0,
        cache_write=given.get("cache_write_tokens") or 0,
        reasoning=made.get("reasoning_tokens") or 0,
        speed=None if tier in _STANDARD_TIERS else tier,
    )


def problem_of(error: Any) -> Problem | None:
    """An error that came under status 200: in a stream, or as a response that failed."""
    if not error:
        return None
    fields = error if isinstance(error, dict) else {"message": error}
    code = str(fields.get("code") or fields.get("type") or "error")
    return classify_code(code), code, str(fields.get("message", ""))


def arguments_of(text: Any) -> Any:
    """A call's arguments as values, or as the model wrote them if that is no JSON."""
    if not isinstance(text, str):
        return text
    value = parse_json(text or "{}")
    return text if value is None else value


def text_of(content: Any) -> str:
    if type(content) is not list:
        return content if isinstance(content, str) else ""
    return "".join(
        [
            part.get(field) or ""
            for part in content
            if isinstance(part, dict) and (field := _TEXT_FIELDS.get(part.get("type", "")))
        ]
    )


def parts_of(content: Any) -> list[Any]:
    """A message's content as the GenAI conventions write it. Media is left out, but for a size."""
    if isinstance(content, str):
        return [{"type": "text", "content": content}] if content else []
    parts = [content] if isinstance(content, dict) else content or ()
    return [_part(part) for part in parts if isinstance(part, dict)]


def call_part(use: ToolUse) -> dict[str, Any]:
    return {"type": "tool_call", "id": use.id, "name": use.name, "arguments": use.arguments}


def result_message(result: ToolResult) -> dict[str, Any]:
    response = result.content if isinstance(result.content, str) else parts_of(result.content)
    part = {"type": "tool_call_response", "id": result.id, "response": response}
    return {"role": "tool", "parts": [part]}


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    kind = str(part.get("type"))
    if kind in _TEXT_FIELDS:
        return {"type": "text", "content": part.get(_TEXT_FIELDS[kind])}
    for word, modality in (
        ("image", "image"),
        ("screenshot", "image"),
        ("audio", "audio"),
        ("video", "video"),
        ("file", "document"),
    ):
        if word in kind:
            return _media(modality, part[kind] if isinstance(part.get(kind), dict) else part)
    return dict(part)


def _media(modality: str, source: Mapping[str, Any]) -> dict[str, Any]:
    if source.get("file_id"):
        return {"type": "file", "modality": modality, "file_id": source["file_id"]}
    places = (source.get(key) for key in ("url", "image_url", "video_url", "file_url"))
    address = str(next(filter(None, places), ""))
    if address and not address.startswith("data:"):
        return {"type": "uri", "modality": modality, "uri": address}
    header, _, data = str(address or source.get("file_data") or source.get("data")).rpartition(",")
    mime_type = header.removeprefix("data:").partition(";")[0] or None
    size = len(data) * 3 // 4
    return {"type": "blob", "modality": modality, "mime_type": mime_type, "size": size}


def _plain(value: Any) -> Any:
    """Without nulls and cache markers, which applications move from turn to turn."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _plain(item)
            for key, item in value.items()
            if item is not None and key not in ("prompt_cache_breakpoint", "cache_control")
        }
    return value
