"""The Messages API's JSON: read, compared, and written as the GenAI conventions have it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spanbrake.runtime.exchange import Reply, ToolResult, ToolUse
from spanbrake.runtime.execute import with_warning
from spanbrake.tracing.usage import usage_from_anthropic

_NOT_FOR_THE_MODEL = ("cache_control",)


def read_reply(message: Mapping[str, Any]) -> Reply:
    usage = message.get("usage")
    return Reply(
        message.get("id"),
        message.get("model"),
        message.get("stop_reason"),
        usage_from_anthropic(usage, message) if usage else None,
        FORMAT.text(message),
        FORMAT.tool_uses(message),
        {"role": "assistant", "content": message.get("content") or []},
    )


class MessagesFormat:
    # These three run several times a turn, and a loop is quicker than a comprehension.

    def tool_uses(self, message: Any) -> Sequence[ToolUse]:
        uses = []
        for block in _blocks(message):
            if type(block) is dict and block.get("type") == "tool_use":
                uses.append(ToolUse(block["id"], block["name"], block.get("input")))
        return uses

    def tool_results(self, message: Any) -> Sequence[ToolResult]:
        results = []
        for block in _blocks(message):
            if type(block) is dict and block.get("type") == "tool_result":
                content, is_error = block.get("content", ""), bool(block.get("is_error"))
                results.append(ToolResult(block["tool_use_id"], content, is_error))
        return results

    def text(self, message: Any) -> str:
        if isinstance(content := message.get("content"), str):
            return content
        text = ""
        for block in _blocks(message):
            if type(block) is dict and block.get("type") == "text":
                text += block.get("text") or ""
        return text

    def is_human(self, message: Any) -> bool:
        return bool(message.get("role") == "user" and not self.tool_results(message))

    def means_the_same(self, first: Any, second: Any) -> bool:
        return bool(_plain(first) == _plain(second))

    def with_warning(self, message: Any, call_id: str | None, warning: str) -> Any:
        if call_id is None:
            return with_warning(message, warning)
        content = [
            with_warning(block, warning) if block.get("tool_use_id") == call_id else block
            for block in message["content"]
        ]
        return {**message, "content": content}

    def to_genai(self, message: Any) -> dict[str, Any]:
        return {"role": message.get("role"), "parts": self.system_to_genai(message.get("content"))}

    def system_to_genai(self, system: Any) -> list[Any]:
        if isinstance(system, str):
            return [{"type": "text", "content": system}]
        return [_part(block) for block in system or () if hasattr(block, "get")]

    def tools_to_genai(self, tools: Any) -> list[Any]:
        return [
            {
                "type": "function",
                "name": tool.get("name"),
                "description": tool.get("description"),
                "parameters": tool["input_schema"],
            }
            if "input_schema" in tool
            else {"type": tool.get("type"), "name": tool.get("name")}
            for tool in tools
        ]


FORMAT = MessagesFormat()


def _blocks(message: Any) -> Sequence[Any]:
    return content if type(content := message.get("content")) is list else ()


def _plain(value: Any) -> Any:
    """Without the cache markers, which applications move from turn to turn."""
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _plain(item) if key == "content" else item
            for key, item in value.items()
            if key not in _NOT_FOR_THE_MODEL and item is not None
        }
    return value


def _part(block: Mapping[str, Any]) -> dict[str, Any]:
    kind = str(block.get("type"))
    if kind == "text":
        return {"type": "text", "content": block.get("text")}
    if kind == "tool_result":
        content = block.get("content")
        response = FORMAT.system_to_genai(content) if isinstance(content, list) else content
        return {"type": "tool_call_response", "id": block.get("tool_use_id"), "response": response}
    if kind.endswith("tool_use"):
        return {
            "type": "tool_call" if kind == "tool_use" else "server_tool_call",
            "id": block.get("id"),
            "name": block.get("name"),
            "arguments": block.get("input"),
        }
    if kind.endswith("_tool_result"):
        return {
            "type": "server_tool_call_response",
            "id": block.get("tool_use_id"),
            "response": block.get("content"),
        }
    if kind in ("thinking", "redacted_thinking"):
        return {"type": "reasoning", "content": block.get("thinking", "")}
    if kind in ("image", "document"):
        return _media(kind, block.get("source") or {})
    return dict(block)


def _media(modality: str, source: Mapping[str, Any]) -> dict[str, Any]:
    kind = source.get("type")
    if kind == "url":
        return {"type": "uri", "modality": modality, "uri": source.get("url")}
    if kind == "file":
        return {"type": "file", "modality": modality, "file_id": source.get("file_id")}
    if kind == "base64":
        size = len(source["data"]) * 3 // 4 if isinstance(source.get("data"), str) else 0
        mime_type = source.get("media_type")
        return {"type": "blob", "modality": modality, "mime_type": mime_type, "size": size}
    return {"type": "text", "content": source.get("data") or source.get("content")}
