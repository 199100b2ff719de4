"""Background responses, whose usage and ending come only when the application fetches them."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

from spanbrake.integrations.body import parse_json
from spanbrake.integrations.openai.responses import RESPONSES
from spanbrake.integrations.receipt import as_json
from spanbrake.runtime.model_call import ModelCall

_MOST_AWAITED = 1000
_awaited: OrderedDict[str, ModelCall] = OrderedDict()


def expect(response_id: str, call: ModelCall) -> None:
    _awaited[response_id] = call
    if len(_awaited) > _MOST_AWAITED:
        _awaited.popitem(last=False)


def record(fetched: Any) -> None:
    """Record a response that was expected, the first time that it has its usage or has failed."""
    if not _awaited:
        return
    raw = getattr(fetched, "http_response", None)
    response = parse_json(raw.content) if raw is not None and raw.is_closed else as_json(fetched)
    if not isinstance(response, dict) or response.get("id") not in _awaited:
        return
    reply, problem = RESPONSES.read_whole(response)
    is_over = problem is not None or (reply.usage is not None and reply.usage.input > 0)
    if is_over and (first := _awaited.pop(response["id"], None)) is not None:
        call = ModelCall(first.request)
        if call.run is first.run:  # the same turn, and its tool calls belong to that conversation
            call.turn, call.intake = first.turn, first.intake
        call.begin()
        call.finish(reply, problem=problem)
