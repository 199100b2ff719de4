"""The JSON of Chat Completions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from spanbrake.integrations.body import Body, server_sent_events
from spanbrake.integrations.openai.formats import (
    Api,
    are_messages,
    arguments_of,
    call_part,
    count_instructions,
    parts_of,
    problem_of,
    read_usage,
    result_message,
    text_of,
)
from spanbrake.integrations.receipt import INCOMPLETE_STREAM, Ending
from spanbrake.runtime.exchange import Reply, Request, ToolResult, ToolUse


class ChatApi(Api):
    text_type = "text"

    def read_request(self, request: Request, body: Mapping[str, Any]) -> None:
        request.max_tokens = body.get("max_completion_tokens") or body.get("max_tokens")
        if are_messages(messages := body.get("messages", ())):
            start = count_instructions(messages)
            request.format, request.messages = self, self.mark_aside(messages[start:])
            request.system = messages[:start] or None

    def with_messages(self, body: Mapping[str, Any], messages: list[Any]) -> dict[str, Any]:
        return {**body, "messages": [*body["messages"][: -len(messages)], *messages]}

    def read_whole(self, reply: Mapping[str, Any]) -> Ending:
        choice = (reply.get("choices") or [{}])[0]
        message = {**(choice.get("message") or {"content": choice.get("text")})}
        message["role"] = "assistant"
        read = Reply(
            reply.get("id"),
            reply.get("model"),
            "refusal" if message.get("refusal") else choice.get("finish_reason"),
            read_usage(reply, ("prompt", "completion")),
            self.text(message),
            self.tool_uses(message),
            message,
        )
        return read, problem_of(reply.get("error"))

    def read_stream(self, body: Body) -> Ending:
        data = b"".join(body.chunks)
        whole: dict[str, Any] = {}
        first = _Choice()
        for chunk in server_sent_events(data):
            # Azure opens with a chunk whose id and model are empty.
            for key in ("id", "model", "usage", "service_tier", "error"):
                if value := chunk.get(key):
                    whole[key] = value
            for choice in chunk.get("choices") or ():
                if not choice.get("index"):
                    first.add(choice)
        reply, problem = self.read_whole({**whole, "choices": [first.whole()]})
        reply.is_partial = first.finish_reason is None and b"[DONE]" not in data[-32:]
        if problem is None and reply.is_partial and body.was_read:
            problem = INCOMPLETE_STREAM
        return reply, problem

    def text(self, message: Any) -> str:
        return text_of(message.get("content")) or message.get("refusal") or ""

    def tool_uses(self, message: Any) -> Sequence[ToolUse]:
        uses = []
        for call in message.get("tool_calls") or ():
            tool = call.get("function") or call.get("custom") or {}
            arguments = tool["input"] if "input" in tool else arguments_of(tool.get("arguments"))
            uses.append(ToolUse(call.get("id") or "", tool.get("name") or "", arguments))
        return uses

    def tool_results(self, message: Any) -> Sequence[ToolResult]:
        if message.get("role") != "tool":
            return ()
        return (ToolResult(message.get("tool_call_id"), message.get("content") or "", False),)

    def with_warning(self, message: Any, call_id: str | None, warning: str) -> Any:
        return {**message, "content": self.followed_by(message.get("content"), warning)}

    def to_genai(self, message: Any) -> dict[str, Any]:
        for result in self.tool_results(message):
            return result_message(result)
        parts = parts_of(message.get("content") or message.get("refusal"))
        parts += map(call_part, self.tool_uses(message))
        return {"role": message.get("role"), "parts": parts}


class _Choice:
    """One choice of a stream, put together from its deltas."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._texts: dict[str, list[str]] = {"content": [], "refusal": []}
        self._calls: dict[object, tuple[dict[str, Any], dict[str, list[str]]]] = {}

    def add(self, choice: Mapping[str, Any]) -> None:
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        delta = choice.get("delta") or {"content": choice.get("text")}
        for field, pieces in self._texts.items():
            if piece := delta.get(field):
                pieces.append(text_of(piece))
        for part in delta.get("tool_calls") or ():
            call, fields = self._calls.setdefault(part.get("index", part.get("id")), ({}, {}))
            call["id"] = call.get("id") or part.get("id")
            for field, piece in (part.get("function") or part.get("custom") or {}).items():
                if piece and field == "name":
                    fields[field] = [piece]
                elif isinstance(piece, str):
                    fields.setdefault(field, []).append(piece)

    def whole(self) -> dict[str, Any]:
        calls = [{**call, "function": _joined(fields)} for call, fields in self._calls.values()]
        message = {**_joined(self._texts), "tool_calls": calls}
        return {"message": message, "finish_reason": self.finish_reason}


def _joined(fields: Mapping[str, list[str]]) -> dict[str, str]:
    return {field: "".join(pieces) for field, pieces in fields.items()}


CHAT = ChatApi()
