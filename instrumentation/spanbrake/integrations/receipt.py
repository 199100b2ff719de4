"""End a model call with whatever its SDK returned: an object, a raw response or a stream."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from typing import Any

import orjson

from spanbrake.integrations.body import Body, parse_json
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake_exporter.faults import report_fault

# The type, code and text of an error that came inside a reply.
type Problem = tuple[str, str, str]
type Ending = tuple[Reply, Problem | None]

INCOMPLETE_STREAM = ("transient", "incomplete_stream", "The stream ended before its last event.")


class Receipt(ABC):
    """Ends the call now, or when its body has been read. A subclass knows one API's JSON."""

    content_type = ""

    def __init__(self, call: ModelCall, client: Any) -> None:
        self.call, self.client = call, client

    @abstractmethod
    def read_whole(self, message: dict[str, Any]) -> Ending: ...

    @abstractmethod
    def read_stream(self, body: Body) -> Ending: ...

    def read_nothing(self) -> Reply:
        """The reply of a request that was accepted, but whose body was not read."""
        return Reply(is_partial=True)

    def ended(self, *, has_raised: bool) -> None:  # noqa: B027
        """Runs after the call has ended. ``has_raised`` if the SDK raised and returned nothing."""

    def take(self, result: Any) -> None:
        try:
            response = _response_of(result)
            if response is None:
                self._end(*self._whole(as_json(result)))
            elif response.is_closed and not self.call.request.stream:
                self._end(*self._whole(parse_json(response.content)))
            else:
                self.content_type = response.headers.get("content-type", "")
                Body(self._read).watch(response)
        except Exception:
            self._end(Reply(), None)
            report_fault("read a reply")

    def fail(self, error: BaseException, message: Any = None) -> None:
        """``message`` is a reply that arrived, but that the SDK could not parse as asked."""
        reply = None
        try:
            reply = None if message is None else self._whole(as_json(message))[0]
        except Exception:
            report_fault("read a reply")
        finally:
            self.call.fail(error, reply)
            self.ended(has_raised=True)

    def discard(self, message: Any, model: str) -> None:
        """A reply that could not be parsed and is asked for again. It was still paid for."""
        try:
            reply, _ = self._whole(as_json(message))
            ModelCall(Request(self.call.request.provider, model)).report(reply)
        except Exception:
            report_fault("read a reply")

    def _read(self, body: Body) -> None:
        reply, problem = Reply(is_partial=True), None
        try:
            if self.call.request.stream and (body.chunks or body.was_read):
                reply, problem = self.read_stream(body)
                if body.first_chunk_at is not None:
                    reply.first_chunk_seconds = body.first_chunk_at - self.call.started
            elif message := parse_json(b"".join(body.chunks)):
                reply, problem = self._whole(message)
            else:
                reply = self.read_nothing()
        finally:
            if body.error is not None and problem is None:
                self.call.fail(body.error, reply)
            self._end(reply, problem)

    def _whole(self, message: Any) -> Ending:
        return self.read_whole(message) if isinstance(message, dict) else (Reply(), None)

    def _end(self, reply: Reply, problem: Problem | None) -> None:
        self.call.finish(reply, problem=problem)
        self.ended(has_raised=False)


def _response_of(result: Any) -> Any:
    if hasattr(type(result), "__pydantic_fields__"):
        return None
    response = getattr(result, "http_response", None) or getattr(result, "response", result)
    # An SDK returns the bare text of a reply that is no JSON, such as a proxy's page.
    return response if hasattr(response, "is_closed") else None


def as_json(value: Any) -> Any:
    """A copy of one of the SDK's models as JSON values. Many times as fast as ``to_dict()``."""
    try:
        return orjson.loads(orjson.dumps(value, _fields_of))
    except orjson.JSONEncodeError:  # a lone surrogate, or odd keys in what ``parse()`` made
        return json.loads(json.dumps(value, default=_fields_of, skipkeys=True))


def _fields_of(model: Any) -> Any:
    """None for what is no model: the application's own objects, which nothing here reads."""
    if not hasattr(type(model), "__pydantic_fields__"):
        return None
    return model.__dict__ | extra if (extra := model.__pydantic_extra__) else model.__dict__
