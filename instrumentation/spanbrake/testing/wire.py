"""Replies as the API spells them: messages, stream events, errors, and the framing of streams."""

import base64
import json
import secrets
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from spanbrake.testing.replies import ApiError, Json, Reply, ToolCall

_CHARACTERS_PER_TOKEN = 4
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
# Usage that the API knows only once the reply is finished, and usage that it sends only at first.
_CLOSING_USAGE = ("iterations", "server_tool_use", "output_tokens_details")
_OPENING_USAGE = ("cache_creation", "service_tier", "inference_geo", "speed")


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def estimate_tokens(value: object) -> int:
    return max(1, len(json.dumps(value, ensure_ascii=False)) // _CHARACTERS_PER_TOKEN)


def estimate_input_tokens(request: Json) -> int:
    return estimate_tokens([request.get(key) for key in ("system", "tools", "messages")])


def error_body(error: ApiError) -> Json:
    kind = error.type or _ERROR_TYPES.get(error.status, "api_error")
    details = {"details": dict(error.details)} if error.details else {}
    message = error.message or f"Scripted {kind}"
    return {"type": "error", "error": {"type": kind, "message": message, **details}}


def message_body(reply: Reply, request: Json) -> Json:
    content = [_block(part) for part in reply.content]
    calls_tools = any(block.get("type") == "tool_use" for block in content)
    usage = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, **reply.usage}
    if "input_tokens" not in usage:
        usage["input_tokens"] = estimate_input_tokens(request)
    if "output_tokens" not in usage:
        usage["output_tokens"] = estimate_tokens(content)
    return {
        "id": reply.id or new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": reply.model or request.get("model"),
        "content": content,
        "stop_reason": reply.stop_reason or ("tool_use" if calls_tools else "end_turn"),
        "stop_sequence": None,
        "usage": usage,
        **reply.extra,
    }


def _block(part: str | ToolCall | Mapping[str, Any]) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, ToolCall):
        call_id = part.id or new_id("toolu")
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": dict(part.input)}
    return dict(part)


def stream_events(message: Json, chunk_size: int) -> Iterator[Json]:
    """The events from which a client builds ``message``."""
    usage = message["usage"]
    ending = {key: value for key, value in message.items() if key.startswith("stop_")}
    opening_usage = {**_without(usage, _CLOSING_USAGE), "output_tokens": 1}
    opening = {**message, **dict.fromkeys(ending), "content": [], "usage": opening_usage}
    yield {"type": "message_start", "message": opening}
    for index, block in enumerate(message["content"]):
        empty, deltas = _split_block(block, chunk_size)
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": _without(usage, _OPENING_USAGE)}
    yield {"type": "message_stop"}


def _without(fields: Json, keys: tuple[str, ...]) -> Json:
    return {key: value for key, value in fields.items() if key not in keys}


def _split_block(block: Json, size: int) -> tuple[Json, list[Json]]:
    def deltas(kind: str, key: str, text: str) -> list[Json]:
        return [{"type": kind, key: text[at : at + size]} for at in range(0, len(text), size)]

    match block:
        case {"type": "text", "text": text}:
            return {**block, "text": ""}, deltas("text_delta", "text", text)
        case {"type": "thinking", "thinking": text}:
            signature = {"type": "signature_delta", "signature": block.get("signature", "")}
            empty = {**block, "thinking": "", "signature": ""}
            return empty, [*deltas("thinking_delta", "thinking", text), signature]
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "input": arguments}:
            text = json.dumps(arguments)
            return {**block, "input": {}}, deltas("input_json_delta", "partial_json", text)
    return block, []


def sse_frame(event: Mapping[str, Any]) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (str(event.get("type")).encode(), encode(dict(event)))


def bedrock_frame(event: Mapping[str, Any]) -> bytes:
    """One message of AWS's binary event stream, in which Bedrock wraps each event."""
    if event.get("type") == "error":
        names = {":message-type": "exception", ":exception-type": "serviceUnavailableException"}
        payload = encode({"message": event["error"]["message"]})
    else:
        names = {":message-type": "event", ":event-type": "chunk"}
        payload = encode({"bytes": base64.b64encode(encode(dict(event))).decode()})
    string_type = 7
    headers = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s",
            *(len(name), name.encode(), string_type, len(value), value.encode()),
        )
        for name, value in {**names, ":content-type": "application/json"}.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    return _with_checksum(_with_checksum(prelude) + headers + payload)


def _with_checksum(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))
