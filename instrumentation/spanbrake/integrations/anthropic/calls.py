"""One request to the Messages API, from its body to its reply."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opentelemetry import trace

from spanbrake.integrations.anthropic.events import assemble
from spanbrake.integrations.anthropic.messages import FORMAT, read_reply
from spanbrake.integrations.body import Body, parse_json, server_sent_events
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake_exporter.faults import report_fault


def read_request(client: object, body: Mapping[str, Any], *, is_async: bool) -> Request:
    messages, thread = body.get("messages"), body.get("thread")
    max_tokens = body.get("max_tokens")
    return Request(
        provider_of(client),
        str(body.get("model")),
        # What is malformed goes to the API unread, which says what is wrong with it.
        FORMAT if type(messages) is list else None,
        messages if type(messages) is list else (),
        body.get("system") or None,
        body.get("tools") or None,
        max_tokens if type(max_tokens) is int else None,
        body.get("stream") is True,
        thread.get("previous_message_id") if type(thread) is dict else None,
        is_async,
    )


_providers: dict[type, str] = {}


def provider_of(client: object) -> str:
    kind = type(client)
    if kind not in _providers:
        names = " ".join(base.__name__ for base in kind.__mro__)
        cloud = (
            "aws.bedrock" if "Bedrock" in names else "gcp.vertex_ai" if "Vertex" in names else ""
        )
        _providers[kind] = cloud or "anthropic"
    return _providers[kind]


class Receipt:
    """Ends a model call with whatever the SDK returned, now or when its body has been read."""

    def __init__(
        self,
        call: ModelCall,
        client: Any,
        decode_frames: Callable[[Any, list[bytes]], Iterable[Any]],
        after: Callable[[], None],
    ) -> None:
        self._call, self._client, self._decode_frames, self._after = (
            call,
            client,
            decode_frames,
            after,
        )
        self._content_type = ""

    def take(self, result: Any) -> None:
        try:
            response = _response_of(result)
            if response is None:
                self._end(self._reply(as_json(result)))
            elif response.is_closed and not self._call.request.stream:
                self._end(self._reply(parse_json(response.content)))
            else:
                self._content_type = response.headers.get("content-type", "")
                Body(self._read).watch(response)
        except Exception:
            self._end(Reply())
            report_fault("read a reply")

    def fail(self, error: BaseException, message: Any = None) -> None:
        """``message`` is a reply that arrived, but that the SDK could not parse as asked."""
        try:
            self._call.fail(error, None if message is None else self._reply(as_json(message)))
        finally:
            self._after()

    def _read(self, body: Body) -> None:
        reply, problem = Reply(is_partial=True), None
        try:
            if not self._call.request.stream:
                message = parse_json(b"".join(body.chunks))
                reply = self._reply(message) if message else reply
            elif body.chunks or body.was_read:
                if "amazon.eventstream" in self._content_type:
                    events = self._decode_frames(self._client, body.chunks)
                else:
                    events = server_sent_events(b"".join(body.chunks))
                reply, problem = assemble(events, read_to_end=body.was_read)
                self._locate(reply)
                if body.first_chunk_at is not None:
                    reply.first_chunk_seconds = body.first_chunk_at - self._call.started
        finally:
            if body.error is not None and problem is None:
                self._call.fail(body.error, reply)
            self._call.finish(reply, problem=problem)
            self._after()

    def _reply(self, message: Any) -> Reply:
        return self._locate(read_reply(message)) if isinstance(message, dict) else Reply()

    def _locate(self, reply: Reply) -> Reply:
        if reply.usage is not None and self._call.request.provider == "gcp.vertex_ai":
            reply.usage.region = getattr(self._client, "region", None)
        return reply

    def _end(self, reply: Reply) -> None:
        self._call.finish(reply)
        self._after()


def _response_of(result: Any) -> Any:
    if hasattr(type(result), "__pydantic_fields__"):
        return None
    return getattr(result, "http_response", None) or getattr(result, "response", result)


def as_json(value: Any) -> Any:
    """A copy of one of the SDK's models as JSON values. Four times as fast as ``to_dict()``."""
    kind = type(value)
    if kind is list:
        return [as_json(item) for item in value]
    if kind is not dict:
        if not hasattr(kind, "__pydantic_fields__"):
            return value
        value = value.__dict__ | extra if (extra := value.__pydantic_extra__) else value.__dict__
    return {
        key: item if type(item) in (str, int) else as_json(item)
        for key, item in value.items()
        if item is not None or kind is dict
    }


class HeldSpan(trace.Span):
    """The SDK's span as the SDK gets to see it: its ending waits until we have added to it.

    An OK status is final, so that waits too: a refused or truncated reply is no success.
    """

    def __init__(self, span: trace.Span) -> None:
        self._span = span
        self._status: tuple[Any, Any] | None = None

    def release(self, *, end: bool, is_clean: bool) -> None:
        span, self._span = self._span, trace.NonRecordingSpan(self._span.get_span_context())
        if end and span.is_recording():
            if is_clean:
                span.set_status(*self._status or (trace.StatusCode.OK,))
            span.end()

    def end(self, end_time: int | None = None) -> None:
        """Put off until ``release``."""

    def set_status(self, status: Any, description: str | None = None) -> None:
        self._status = (status, description)

    def get_span_context(self) -> trace.SpanContext:
        return self._span.get_span_context()

    def is_recording(self) -> bool:
        return self._span.is_recording()

    def set_attribute(self, key: str, value: Any) -> None:
        self._span.set_attribute(key, value)

    def set_attributes(self, attributes: Any) -> None:
        self._span.set_attributes(attributes)

    def add_event(self, *args: Any, **kwargs: Any) -> None:
        self._span.add_event(*args, **kwargs)

    def add_link(self, *args: Any, **kwargs: Any) -> None:
        self._span.add_link(*args, **kwargs)

    def update_name(self, name: str) -> None:
        self._span.update_name(name)

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        self._span.record_exception(*args, **kwargs)
