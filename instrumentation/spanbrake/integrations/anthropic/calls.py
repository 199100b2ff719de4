"""One request to the Messages API, from its body to its reply."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opentelemetry import trace

from spanbrake.integrations.anthropic.events import assemble, join_deltas
from spanbrake.integrations.anthropic.messages import FORMAT, read_reply
from spanbrake.integrations.body import Body, server_sent_events
from spanbrake.integrations.receipt import Ending, Receipt
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake.tracing.marks import Marks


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


class MessageReceipt(Receipt):
    def __init__(
        self,
        call: ModelCall,
        client: Any,
        decode_frames: Callable[[Any, list[bytes]], Iterable[Any]],
        held: HeldSpan | None,
    ) -> None:
        super().__init__(call, client)
        self._decode_frames, self._held = decode_frames, held

    def read_whole(self, message: dict[str, Any]) -> Ending:
        return self._locate(read_reply(message)), None

    def read_stream(self, body: Body) -> Ending:
        if "amazon.eventstream" in self.content_type:
            events = self._decode_frames(self.client, body.chunks)
        else:
            events = server_sent_events(join_deltas(b"".join(body.chunks)))
        reply, problem = assemble(events, read_to_end=body.was_read)
        return self._locate(reply), problem

    def ended(self, *, has_raised: bool) -> None:
        if self._held is not None:  # the SDK ends its span itself when it raises
            self._held.release(end=not has_raised, is_clean=self.call.outcome is None)

    def _locate(self, reply: Reply) -> Reply:
        if reply.usage is not None and self.call.request.provider == "gcp.vertex_ai":
            reply.usage.region = getattr(self.client, "region", None)
        return reply


class HeldSpan(trace.Span):
    """The SDK's span as the SDK gets to see it: its ending waits until we have added to it.

    An OK status is final, so that waits too: a refused or truncated reply is no success. The SDK's
    attributes gather in ``marks``, to be written at once with ours.
    """

    def __init__(self, span: trace.Span, marks: Marks) -> None:
        self._span, self._marks = span, marks
        self._status: tuple[Any, Any] | None = None

    def release(self, *, end: bool, is_clean: bool) -> None:
        span, self._span = self._span, trace.NonRecordingSpan(self._span.get_span_context())
        if self._marks and span.is_recording():
            span.set_attributes(self._marks)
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
        self._marks[key] = value

    def set_attributes(self, attributes: Any) -> None:
        self._marks.update(attributes)

    def add_event(self, *args: Any, **kwargs: Any) -> None:
        self._span.add_event(*args, **kwargs)

    def add_link(self, *args: Any, **kwargs: Any) -> None:
        self._span.add_link(*args, **kwargs)

    def update_name(self, name: str) -> None:
        self._span.update_name(name)

    def record_exception(self, *args: Any, **kwargs: Any) -> None:
        self._span.record_exception(*args, **kwargs)
