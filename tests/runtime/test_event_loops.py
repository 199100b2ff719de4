"""Loops in runtimes whose callbacks tell little of each model call."""

import pytest

from spanbrake import event
from support.agents import MODEL

WHO = {"session": "chat-81", "agent": "planner"}


def actions(request, stop_reason):
    event.agent_start(**WHO)
    for turn in map(str, range(6)):
        event.model_request(MODEL, **request, **WHO)
        event.model_response(stop_reason=stop_reason, input_tokens=9, output_tokens=1, **WHO)
        yield event.tool_use("search", tool_call_id=turn, input={"q": "x"}, **WHO).action
        event.tool_result(tool_call_id=turn, output="three old results", **WHO)


@pytest.mark.parametrize(
    ("request_", "stop_reason"), [({}, "tool_use"), ({}, None), ({"messages": "Rome?"}, "tool_use")]
)
def test_a_loop_is_found_though_the_history_is_not_reported(traced, request_, stop_reason):
    assert list(actions(request_, stop_reason))[:5] == ["allow", "allow", "warn", "warn", "stop"]


def test_each_final_answer_starts_afresh(traced):
    assert set(actions({}, "end_turn")) == {"allow"}
