"""Put a streamed reply together again, once, when its last byte has gone by."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import orjson

from spanbrake.guard.classify import classify_code
from spanbrake.integrations.anthropic.messages import read_reply
from spanbrake.integrations.receipt import INCOMPLETE_STREAM, Ending

_DELTA_FIELDS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("partial_json", "input"),
    "compaction_delta": ("content", "content"),
}

_BLOCK_END = b"event: content_block_stop\n"
_DELTA_OPENING = re.compile(
    rb'(event: content_block_delta\ndata: {"type":"content_block_delta","index")(:\d+,"d)'
    rb'(elta":{"type":"(?:text|thinking|input_json)_delta",)("(?:text|thinking|partial_json)":")'
)


def join_deltas(stream: bytes) -> bytes:
    """The same stream with each block's deltas as one, which is many times quicker to parse.

    Deltas that are not spelt as the API spells them stay as they are.
    """
    return _BLOCK_END.join(map(_join_one_block, stream.split(_BLOCK_END)))


def _join_one_block(events: bytes) -> bytes:
    opening = _DELTA_OPENING.search(events)
    if opening is None or not events.endswith(b"\n"):
        return events
    # The API pads each event with spaces. Of the next opening, only the index and the field's name
    # are compared, each at its exact place: to step over the rest is three times as quick.
    lead, index, middle, field = opening.groups()
    seam = rb'(?s)"} *} *\n\n.{%d}%b.{%d}%b' % (len(lead), index, len(middle), field)
    joined = b"".join(re.split(seam, events[opening.end() :]))
    if b"content_block_" in joined.replace(opening[0], b""):
        return events  # other deltas or blocks came in between
    return events[: opening.end()] + joined


def assemble(events: Iterable[Any], *, read_to_end: bool) -> Ending:
    message: dict[str, Any] = {}
    blocks: dict[int, dict[str, Any]] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    problem, is_final, is_closed = None, False, False
    for event in events:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if fields := _DELTA_FIELDS.get(delta.get("type")):
                pieces.setdefault((event["index"], fields[1]), []).append(delta[fields[0]] or "")
        elif kind == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif kind == "message_start":
            message = event["message"]
        elif kind == "message_delta":
            # Counts are running totals, and a null leaves the earlier one standing.
            counts = {key: n for key, n in (event.get("usage") or {}).items() if n is not None}
            message.update(event.get("delta") or {}, usage={**message.get("usage", {}), **counts})
            is_final = is_final or message.get("stop_reason") is not None
        elif kind == "error":
            error = event.get("error") or {}
            code = str(error.get("type", "api_error"))
            problem = (classify_code(code), code, str(error.get("message", "")))
        is_closed = is_closed or kind == "message_stop"
    _fill(blocks, pieces)
    reply = read_reply({**message, "content": [*(message.get("content") or ()), *blocks.values()]})
    reply.is_partial = not is_final
    if problem is None and read_to_end and not is_closed and not is_final:
        problem = INCOMPLETE_STREAM
    return reply, problem


def _fill(blocks: dict[int, dict[str, Any]], pieces: dict[tuple[int, str], list[str]]) -> None:
    for (index, field), parts in pieces.items():
        block, text = blocks.get(index, {}), "".join(parts)
        if field != "input":
            block[field] = (block.get(field) or "") + text
        else:
            with suppress(orjson.JSONDecodeError):  # empty, or cut short
                block[field] = orjson.loads(text)
