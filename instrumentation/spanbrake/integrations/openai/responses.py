"""The JSON of the Responses API.

The model's turn is several items there: reasoning, text and each call. Here they are gathered
into one message, as in the other APIs.
"""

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

# The calls that the application runs, and the field that holds their arguments.
_CALLS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "computer_call": "action",
    "shell_call": "action",
    "local_shell_call": "action",
    "apply_patch_call": "operation",
}
_OUTPUTS = frozenset(f"{kind}_output" for kind in _CALLS)
_TAKE_TEXT = ("function_call_output", "custom_tool_call_output")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_FINISH_REASONS = {"max_output_tokens": "length", "max_messages": "length"}


class _Turn(dict[str, Any]):
    """A message whose content is the items that the model made in one turn."""


class ResponsesApi(Api):
    text_type = "input_text"

    def read_request(self, request: Request, body: Mapping[str, Any]) -> None:
        request.max_tokens = body.get("max_output_tokens")
        held = body.get("previous_response_id") or body.get("conversation")
        request.continues = held.get("id") if isinstance(held, dict) else held
        if are_messages(items := _items(body)):
            start = count_instructions(items)
            request.format, request.messages = self, self.mark_aside(_gathered(items[start:]))
            instructions = [{"content": body["instructions"]}] if body.get("instructions") else []
            request.system = instructions + items[:start] or None

    def with_messages(self, body: Mapping[str, Any], messages: list[Any]) -> dict[str, Any]:
        items = _items(body)[: count_instructions(_items(body))]
        for message in messages:
            items += message["content"] if type(message) is _Turn else [message]
        return {**body, "input": items}

    def read_whole(self, reply: Mapping[str, Any]) -> Ending:
        turn = _Turn(role="assistant", content=reply.get("output") or [])
        uses, status = self.tool_uses(turn), reply.get("status")
        why = None
        if status == "incomplete":
            why = (reply.get("incomplete_details") or {}).get("reason") or status
            why = _FINISH_REASONS.get(why, why)
        elif status == "completed":
            why = "refusal" if _refuses(turn) else "tool_calls" if uses else "stop"
        usage = read_usage(reply, ("input", "output"))
        if usage is not None:
            usage.web_searches = _count_searches(reply, turn)
        read = Reply(reply.get("id"), reply.get("model"), why, usage, self.text(turn), uses, turn)
        return read, problem_of(reply.get("error") or (status == "failed" and {"code": status}))

    def read_stream(self, body: Body) -> Ending:
        response: dict[str, Any] = {}
        items, pieces, error, is_final = [], [], None, False
        for event in server_sent_events(b"".join(body.chunks)):
            kind = event.get("type")
            if kind == "response.output_text.delta":
                pieces.append(event.get("delta") or "")
            elif kind == "response.output_item.done":
                items.append(event["item"])
                pieces.clear()
            elif kind == "error" or event.get("error"):
                error = event.get("error") or event
            elif "response" in event:
                response, is_final = event["response"], kind in _LAST_EVENTS
        if pieces:
            items.append({"type": "message", "role": "assistant", "content": "".join(pieces)})
        reply, problem = self.read_whole({**response, "output": response.get("output") or items})
        reply.is_partial = not is_final
        problem = problem or problem_of(error)
        return reply, problem or (INCOMPLETE_STREAM if body.was_read and not is_final else None)

    def text(self, message: Any) -> str:
        if type(message) is not _Turn:
            return text_of(message.get("content"))
        return "".join([text_of(item.get("content")) for item in message["content"]])

    def tool_uses(self, message: Any) -> Sequence[ToolUse]:
        if type(message) is not _Turn:
            return ()
        uses = {}
        for item in message["content"]:
            if (kind := item.get("type")) in _CALLS:
                uses[item.get("call_id")] = _use(item)
            elif kind in _OUTPUTS:  # the server ran it
                uses.pop(item.get("call_id"), None)
        return list(uses.values())

    def tool_results(self, message: Any) -> Sequence[ToolResult]:
        if message.get("type") not in _OUTPUTS:
            return ()
        call_id = message.get("call_id") or message.get("id")
        return (
            ToolResult(call_id, message.get("output") or "", message.get("status") == "failed"),
        )

    def with_warning(self, message: Any, call_id: str | None, warning: str) -> Any:
        if message.get("type") in _TAKE_TEXT:
            return {**message, "output": self.followed_by(message.get("output"), warning)}
        if message.get("role") == "user":
            return {**message, "content": self.followed_by(message.get("content"), warning)}
        # A screenshot or a shell's output has no place for text.
        items = message["content"] if type(message) is _Turn else [message]
        return _Turn(content=[*items, {"role": "developer", "content": warning}])

    def to_genai(self, message: Any) -> dict[str, Any]:
        for result in self.tool_results(message):
            return result_message(result)
        items = message["content"] if type(message) is _Turn else [message]
        parts = [part for item in items for part in _parts(item)]
        return {"role": message.get("role", "user"), "parts": parts}


def _items(body: Mapping[str, Any]) -> Any:
    given = body.get("input", [])
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _gathered(items: Sequence[Any]) -> list[Any]:
    messages: list[Any] = []
    for item in items:
        role = item.get("role")
        if role != "assistant" and (role is not None or item.get("type") in _OUTPUTS):
            messages.append(item)
        elif messages and type(messages[-1]) is _Turn:
            messages[-1]["content"].append(item)
        else:
            messages.append(_Turn(role="assistant", content=[item]))
    return messages


def _use(item: Mapping[str, Any]) -> ToolUse:
    kind = item["type"]
    arguments = item.get(_CALLS[kind]) or item.get("actions")
    if kind == "function_call":
        arguments = arguments_of(arguments or "")
    return ToolUse(item.get("call_id", ""), item.get("name") or kind[: -len("_call")], arguments)


def _parts(item: Mapping[str, Any]) -> list[Any]:
    kind = item.get("type", "message")
    if kind == "message":
        return parts_of(item.get("content"))
    if kind in _CALLS:
        return [call_part(_use(item))]
    if kind == "reasoning":
        thoughts = item.get("summary") or item.get("content") or ()
        return [{"type": "reasoning", "content": thought.get("text")} for thought in thoughts]
    # The rest of a hosted tool's item can be a whole image.
    arguments = item.get("action") or item.get("arguments") or item.get("code")
    part = {"id": item.get("id"), "name": item.get("name") or kind, "arguments": arguments}
    return [{"type": "server_tool_call" if kind.endswith("_call") else kind, **part}]


def _refuses(turn: _Turn) -> bool:
    contents = (item.get("content") for item in turn["content"] if item.get("type") == "message")
    return any(
        part.get("type") == "refusal"
        for content in contents
        if type(content) is list
        for part in content
    )


def _count_searches(reply: Mapping[str, Any], turn: _Turn) -> int:
    if counted := (reply.get("tool_usage") or {}).get("web_search"):
        return int(counted.get("num_requests") or 0)
    return sum(
        item.get("type") == "web_search_call"
        and (item.get("action") or {}).get("type", "search") == "search"
        for item in turn["content"]
    )


RESPONSES = ResponsesApi()
