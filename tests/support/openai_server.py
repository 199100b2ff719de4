"""Chat Completions and Responses on loopback, scripted with the replies of spanbrake.testing.

A ``Reply``'s usage and stop reason keep their Messages API spelling and are translated. A raw
block is served as an output item of a response.
"""

import copy
import json

import openai

from spanbrake.testing import ApiError, Disconnect, Events, Reply, ScriptedServer, wire
from spanbrake.testing.api import MessagesApi, Response

FINISH_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length"}
BROKEN = {"type": "error", "code": "server_error", "message": "The server had an error"}


class OpenAIServer(ScriptedServer):
    """A script function sees the whole ``input``, also after ``previous_response_id``."""

    def __init__(self, script=(), **options):
        super().__init__(**options)
        self._api = OpenAIApi(script)

    def client(self, kind=openai.OpenAI, **options):
        self._clients.append(kind(**self._options(options)))
        return self._clients[-1]

    def async_client(self, kind=openai.AsyncOpenAI, **options):
        return kind(**self._options(options))

    def _options(self, options):
        address = {} if "azure_endpoint" in options else {"base_url": f"{self.url}/v1"}
        return {**address, "api_key": "scripted", **options}


class OpenAIApi(MessagesApi):
    def __init__(self, script):
        super().__init__(script)
        self._responses = {}

    def get(self, path):
        if held := self._responses.get(path.rpartition("/")[2]):
            return Response([wire.encode(held[1])])
        return refusal(ApiError(404))

    def post(self, origin, path, body):
        is_chat = path.endswith("/completions")
        if not is_chat:
            if not path.endswith(("/responses", "/responses/compact")):
                return refusal(ApiError(404))
            body = {**body, "input": self._whole_input(body)}
        if unpaired := unpaired_calls(body.get("messages") or body.get("input") or ()):
            return refusal(ApiError(400, f"Calls and outputs do not pair up: {unpaired}"))
        step = self._next_listed() or (self._function or exhausted)(body)
        if isinstance(step, ApiError):
            return refusal(step)
        if isinstance(step, Disconnect):
            return Response(None, delay=step.delay)
        if isinstance(step, Events):
            return stream(step.events, breaks="cut" if step.cut else None)
        return self._reply(Reply(step) if isinstance(step, str) else step, body, is_chat)

    def _whole_input(self, body):
        given = body.get("input", [])
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if previous := body.get("previous_response_id") or body.get("conversation"):
            return self._responses.get(previous, ([],))[0] + items
        return items

    def _reply(self, reply, body, is_chat):
        asked = {"model": body.get("model"), "messages": body.get("messages") or body.get("input")}
        plain = copy.copy(reply)
        plain.extra = {}  # those fields are this API's
        message = wire.message_body(plain, asked)
        whole = {**(completion if is_chat else response)(message), **reply.extra}
        if not is_chat:
            held = (body["input"] + whole["output"], whole)
            self._responses[whole["id"]] = self._responses[body.get("conversation")] = held
        if body.get("background"):
            whole = {**whole, "status": "queued", "output": [], "usage": None}
        if not body.get("stream"):
            return Response([wire.encode(whole)], headers=reply.headers, delay=reply.delay)
        with_usage = (body.get("stream_options") or {}).get("include_usage")
        size = reply.chunk_size
        events = list(chunks(whole, size, with_usage) if is_chat else response_events(whole, size))
        if reply.breaks:
            del events[(len(events) + 1) // 2 :]
        if reply.breaks == "overloaded":
            return stream([*events, {"error": BROKEN} if is_chat else BROKEN])
        return stream(events, breaks=reply.breaks, delay=reply.delay, chunk_delay=reply.chunk_delay)


def exhausted(_):
    return ApiError(400, "The script has no reply left.")


def refusal(error):
    fields = {"message": error.message or "Scripted error", "type": error.type, "code": error.type}
    headers = {} if error.retry_after is None else {"retry-after": str(error.retry_after)}
    headers.update(error.headers or {})
    body = wire.encode({"error": fields})
    return Response([body], error.status, headers=headers, delay=error.delay)


def stream(events, **options):
    frames = [e if isinstance(e, bytes) else b"data: %s\n\n" % wire.encode(e) for e in events]
    return Response(frames, content_type="text/event-stream", streamed=True, **options)


def unpaired_calls(items):
    calls = {call["id"] for item in items for call in item.get("tool_calls") or ()}
    calls |= {item["call_id"] for item in items if item.get("type") == "function_call"}
    outputs = {item["tool_call_id"] for item in items if item.get("role") == "tool"}
    outputs |= {item["call_id"] for item in items if item.get("type") == "function_call_output"}
    return sorted(calls ^ outputs)


def usage_of(message, given, made):
    usage = message["usage"]
    read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
    total = usage["input_tokens"] + read + written
    thinking = usage.get("output_tokens_details", {}).get("thinking_tokens", 0)
    return {
        f"{given}_tokens": total,
        f"{given}_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        f"{made}_tokens": usage["output_tokens"],
        f"{made}_tokens_details": {"reasoning_tokens": thinking},
        "total_tokens": total + usage["output_tokens"],
    }


def function_of(block):
    return {"name": block["name"], "arguments": json.dumps(block["input"])}


def pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)]


def completion(message):
    blocks, why = message["content"], message["stop_reason"]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    answer = {"role": "assistant", "content": text or None, "refusal": None}
    if uses := [block for block in blocks if block["type"] == "tool_use"]:
        answer["tool_calls"] = [
            {"id": use["id"], "type": "function", "function": function_of(use)} for use in uses
        ]
    return {
        "id": message["id"].replace("msg_", "chatcmpl-"),
        "object": "chat.completion",
        "created": 1,
        "model": message["model"],
        "choices": [{"index": 0, "message": answer, "finish_reason": FINISH_REASONS.get(why, why)}],
        "usage": usage_of(message, "prompt", "completion"),
    }


def chunks(whole, size, with_usage):
    (choice,) = whole["choices"]
    base = {**whole, "object": "chat.completion.chunk", "usage": None}
    deltas = [{"role": "assistant"}]
    deltas += [{"content": piece} for piece in pieces(choice["message"]["content"] or "", size)]
    for index, call in enumerate(choice["message"].get("tool_calls", ())):
        parts = [{**call, "function": {**call["function"], "arguments": ""}}]
        parts += [
            {"function": {"arguments": p}} for p in pieces(call["function"]["arguments"], size)
        ]
        deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
    for delta in deltas:
        yield {**base, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield {**base, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield {**base, "choices": [], "usage": whole["usage"]}
    yield b"data: [DONE]\n\n"


def output_item(block):
    done = {"id": wire.new_id("item"), "status": "completed"}
    if block["type"] == "tool_use":
        return {**done, "type": "function_call", "call_id": block["id"], **function_of(block)}
    if block["type"] == "text":
        content = [{"type": "output_text", "text": block["text"], "annotations": []}]
        return {**done, "type": "message", "role": "assistant", "content": content}
    return {"id": done["id"], **block}


def response(message):
    why = {"max_tokens": "max_output_tokens", "content_filter": "content_filter"}
    why = why.get(message["stop_reason"])
    return {
        "id": message["id"].replace("msg_", "resp_"),
        "object": "response",
        "created_at": 1,
        "model": message["model"],
        "status": "incomplete" if why else "completed",
        "incomplete_details": why and {"reason": why},
        "output": [output_item(block) for block in message["content"]],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": usage_of(message, "input", "output"),
    }


def response_events(whole, size):
    opening = {**whole, "status": "in_progress", "output": [], "usage": None}
    events = [("created", {"response": opening})]
    for index, item in enumerate(whole["output"]):
        empty, steps = item, []
        if item["type"] == "function_call":
            empty, parts = {**item, "arguments": ""}, pieces(item["arguments"], size)
            steps = [("function_call_arguments.delta", {"delta": part}) for part in parts]
        elif item["type"] == "message":
            empty, (part,) = {**item, "content": []}, item["content"]
            at = {"content_index": 0, "logprobs": []}
            steps = [("content_part.added", {"content_index": 0, "part": {**part, "text": ""}})]
            steps += [("output_text.delta", {**at, "delta": p}) for p in pieces(part["text"], size)]
        events.append(("output_item.added", {"output_index": index, "item": empty}))
        place = {"output_index": index, "item_id": item["id"]}
        events += [(kind, {**place, **fields}) for kind, fields in steps]
        events.append(("output_item.done", {"output_index": index, "item": item}))
    events.append((whole["status"], {"response": whole}))
    for number, (kind, fields) in enumerate(events):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}
