"""The Messages API's behaviour, apart from HTTP: routes, rules, threads and batches."""

import base64
import json
import re
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any
from urllib.parse import unquote

from spanbrake.testing import wire
from spanbrake.testing.replies import ApiError, Disconnect, Events, Json, Reply, Script, Step

_BEDROCK = re.compile(r"/model/(.+)/(invoke|invoke-with-response-stream|count-tokens)$")
_VERTEX = re.compile(r"/publishers/anthropic/models/(.+):(?:rawPredict|streamRawPredict)$")
_BATCH = re.compile(r"/v1/messages/batches/([^/]+)(/results)?$")
_OVERLOADED = ApiError(529, "Overloaded")


@dataclass
class Response:
    """What to put on the socket. With no ``chunks``, the connection just closes."""

    chunks: Sequence[bytes] | None
    status: int = 200
    content_type: str = "application/json"
    headers: Mapping[str, str] = field(default_factory=dict)
    streamed: bool = False
    delay: float = 0
    chunk_delay: float = 0
    breaks: str | None = None  # "cut" or "hang", in place of the body's proper end


class MessagesApi:
    def __init__(self, script: Script) -> None:
        if isinstance(script, str | Step):
            script = [script]
        self._function = script if callable(script) else None
        self._steps: deque[Iterator[Step | str]] = deque([] if callable(script) else [iter(script)])
        self._lock = threading.Lock()  # a generator cannot be advanced by two threads at once
        self._threads: dict[str, Json] = {}
        self._batches: dict[str, tuple[Json, list[Json]]] = {}

    def extend(self, steps: Sequence[Step | str]) -> None:
        self._steps.append(iter(steps))

    def post(self, origin: str, path: str, body: Json) -> Response:
        if path.endswith(("/v1/messages/count_tokens", "/count-tokens:rawPredict")):
            return _json({"input_tokens": wire.estimate_input_tokens(body)})
        if path.endswith("/v1/messages"):
            return self._message(body)
        if path.endswith("/v1/messages/batches"):
            return self._create_batch(origin + path, body)
        if match := _VERTEX.search(path):
            return self._message({**body, "model": unquote(match[1])})
        if match := _BEDROCK.search(path):
            if match[2] == "count-tokens":
                request = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
                return _json({"inputTokens": wire.estimate_input_tokens(request)})
            request = {**body, "model": unquote(match[1]), "stream": match[2] != "invoke"}
            return self._message(request, bedrock=True)
        return error_response(ApiError(404, f"The scripted server has no route POST {path}"))

    def get(self, path: str) -> Response:
        match = _BATCH.search(path)
        if not match or match[1] not in self._batches:
            return error_response(ApiError(404, f"The scripted server has nothing at {path}"))
        batch, results = self._batches[match[1]]
        if not match[2]:
            return _json(batch)
        lines = [wire.encode(result) + b"\n" for result in results]
        return Response(lines, content_type="application/x-jsonl", streamed=True)

    def _message(self, request: Json, *, bedrock: bool = False) -> Response:
        previous = (request.get("thread") or {}).get("previous_message_id")
        if previous is not None:
            if (held := self._threads.get(previous)) is None:
                details = {"error_code": "thread_not_found"}
                return error_response(ApiError(404, f"No thread at {previous}", details=details))
            request = {**held, **request, "messages": held["messages"] + request["messages"]}
        step = self._next_step(request)
        if isinstance(step, ApiError):
            return error_response(step)
        if isinstance(step, Disconnect):
            return Response(None, delay=step.delay)
        if isinstance(step, Events):
            response = _stream(step.events, bedrock)
            response.delay, response.breaks = step.delay, "cut" if step.cut else None
            return response
        message = wire.message_body(step, request)
        if request.get("thread") and not step.breaks:
            self._threads.pop(previous or "", None)  # a thread goes on from its last reply only
            turn = {"role": "assistant", "content": message["content"]}
            kept: Json = {key: request[key] for key in ("system", "tools") if key in request}
            self._threads[message["id"]] = {**kept, "messages": [*request["messages"], turn]}
        return _reply_response(step, message, bool(request.get("stream")), bedrock)

    def _next_step(self, request: Json) -> Step:
        if problem := _pairing_problem(request["messages"]):
            return ApiError(400, problem)
        try:
            step = self._next_listed()
            if step is None:
                step = (self._function or _exhausted)(request)
        except Exception:
            return ApiError(400, f"The script raised an exception:\n{traceback.format_exc()}")
        if isinstance(step, str):
            return Reply(step)
        if not isinstance(step, Step):
            return ApiError(400, f"The script gave {step!r}, which is not a reply.")
        return step

    def _next_listed(self) -> Step | str | None:
        with self._lock:
            while self._steps:
                for step in self._steps[0]:
                    return step
                self._steps.popleft()
        return None

    def _create_batch(self, url: str, body: Json) -> Response:
        results: list[Json] = [
            {"custom_id": item["custom_id"], "result": self._batch_result(item["params"])}
            for item in body["requests"]
        ]
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for result in results:
            counts[result["result"]["type"]] += 1
        batch_id, now = wire.new_id("msgbatch"), datetime.now(UTC)
        batch = {
            "id": batch_id,
            "type": "message_batch",
            "processing_status": "ended",
            "request_counts": counts,
            "created_at": now.isoformat(),
            "ended_at": now.isoformat(),
            "expires_at": (now + timedelta(days=1)).isoformat(),
            "results_url": f"{url}/{batch_id}/results",
        }
        self._batches[batch_id] = batch, results
        return _json(batch)

    def _batch_result(self, request: Json) -> Json:
        step = self._next_step(request)
        if isinstance(step, ApiError):
            return {"type": "errored", "error": wire.error_body(step)}
        if not isinstance(step, Reply):
            return {"type": "expired"}
        message = wire.message_body(step, request)
        message["usage"].setdefault("service_tier", "batch")
        return {"type": "succeeded", "message": message}


def error_response(error: ApiError) -> Response:
    headers = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    headers.update(error.headers or {})
    body = wire.encode(wire.error_body(error))
    return Response([body], error.status, headers=headers, delay=error.delay)


def _exhausted(request: Json) -> ApiError:
    last = json.dumps(request["messages"][-1:])[:200]
    return ApiError(400, f"The script has no reply left for the request that ends with {last}")


def _json(body: Json) -> Response:
    return Response([wire.encode(body)])


def _stream(events: Sequence[Mapping[str, Any] | bytes], bedrock: bool) -> Response:
    frame: Callable[[Mapping[str, Any]], bytes] = wire.bedrock_frame if bedrock else wire.sse_frame
    kind = "application/vnd.amazon.eventstream" if bedrock else "text/event-stream"
    chunks = [event if isinstance(event, bytes) else frame(event) for event in events]
    return Response(chunks, content_type=kind, streamed=True)


def _reply_response(reply: Reply, message: Json, streamed: bool, bedrock: bool) -> Response:
    if streamed:
        events = list(wire.stream_events(message, reply.chunk_size))
        if reply.breaks:
            del events[(len(events) + 1) // 2 :]
        if reply.breaks == "overloaded":
            events.append(wire.error_body(_OVERLOADED))
        response = _stream(events, bedrock)
    elif reply.breaks == "overloaded":
        response = error_response(_OVERLOADED)
    elif reply.breaks:
        body = wire.encode(message)
        response = Response([body[: len(body) // 2]], streamed=True)
    else:
        response = _json(message)
    response.headers = reply.headers
    response.delay, response.chunk_delay = reply.delay, reply.chunk_delay
    response.breaks = None if reply.breaks == "overloaded" else reply.breaks
    return response


def _pairing_problem(messages: list[Json]) -> str | None:
    """Why the API would refuse this history's tool calls and results, if it would."""
    waiting: list[str] = []
    spoken = (message for message in messages if message["role"] != "system")
    # The API joins neighbouring messages of one role into a single turn.
    for role, turn in groupby(spoken, key=lambda message: message["role"]):
        blocks = [block for message in turn for block in _blocks(message)]
        if role == "assistant":
            waiting = [block["id"] for block in blocks if block.get("type") == "tool_use"]
            continue
        for position, block in enumerate(blocks):
            if block.get("type") != "tool_result":
                continue
            if block["tool_use_id"] not in waiting:
                return f"`tool_result` {block['tool_use_id']} answers no `tool_use` just before it."
            if position and blocks[position - 1].get("type") != "tool_result":
                return "`tool_result` blocks must come first in their message."
            waiting.remove(block["tool_use_id"])
        if waiting:
            break
    if waiting:
        return f"`tool_use` ids have no `tool_result` right after them: {', '.join(waiting)}"
    return None


def _blocks(message: Json) -> list[Json]:
    content = message["content"]
    return [{"type": "text"}] if isinstance(content, str) else list(content)
