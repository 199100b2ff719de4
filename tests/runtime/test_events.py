"""Explicit events become ordinary spans."""

import datetime
import json
import time

import pytest

import spanbrake
from spanbrake import event
from support.agents import COST, HELLO, MODEL, run_program
from support.otlp import Receiver

WHO = {"session": "s-1", "agent": "planner"}
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


def whole_life(secret="text"):
    event.agent_start(goal=secret, **WHO)
    event.model_request(MODEL, messages=[{"role": "user", "content": secret}], system=secret, **WHO)
    event.model_response(content=secret, stop_reason="tool_use", duration_ms=812, **TOKENS, **WHO)
    event.tool_use("search", tool_call_id="1", input={"q": secret}, **WHO)
    event.hook_triggered("audit", hook_id="1", trigger_event="tool_use", input=secret, **WHO)
    event.hook_completed(hook_id="1", output=secret, **WHO)
    event.tool_result(tool_call_id="1", error=TimeoutError(secret), **WHO)
    event.human_wait(input_id="1", prompt=secret, options=[secret], reason=secret, **WHO)
    event.agent_pause(pause_id="1", reason=secret, user_id="u-7", **WHO)
    time.sleep(0.01)
    event.agent_resume(pause_id="1", **WHO)
    event.human_input(input_id="1", response=secret, **WHO)
    event.error("rate_limit_error", secret, traceback=secret, **WHO)
    event.human_pause(reason=secret, **WHO)
    event.human_interrupt(reason=secret, user_id="u-7", at_step=3, **WHO)
    event.agent_end(summary=secret, **WHO)


def test_a_whole_life_is_one_priced_tree(traced):
    whole_life("zebracorn")
    *steps, agent = traced.spans
    assert [span.name for span in steps] == [
        *(f"chat {MODEL}", "hook audit", "execute_tool search", "agent_pause", "human_wait"),
        *("error", "human_pause", "human_interrupt"),
    ]
    assert {span.parent.span_id for span in steps} == {agent.context.span_id}
    assert {span.attributes["session.id"] for span in traced.spans} == {"s-1"}
    assert steps[0].attributes["gen_ai.usage.cost"] == pytest.approx(COST)
    assert steps[0].attributes["spanbrake.event.provider_duration_ms"] == 812
    assert [steps[n].attributes["spanbrake.failure.type"] for n in (2, 5)] == ["transient"] * 2
    assert agent.attributes["spanbrake.run.outcome"] == "recovered"
    waited = (steps[4].end_time - steps[4].start_time) / 1e9
    assert 0.01 <= agent.attributes["spanbrake.run.paused_seconds"] <= waited
    assert not any("zebracorn" in span.to_json() for span in traced.spans)


def test_content_follows_the_capture_level(traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    whole_life("zebracorn")
    assert all("zebracorn" in span.to_json() for span in traced.spans)


def test_loops_are_found_and_a_persons_answer_starts_afresh(traced):
    def search(number):
        verdict = event.tool_use("search", tool_call_id=str(number), input={"q": "x"}, **WHO)
        event.tool_result(tool_call_id=str(number), output="three old results", **WHO)
        return verdict.action

    actions = [search(number) for number in range(6)]
    assert (actions[:3], actions[-1]) == (["allow", "allow", "warn"], "stop")
    assert traced.tools[-1].attributes["spanbrake.loop.action"] == "stop"
    event.human_input(input_id="i", response="Try again", **WHO)
    assert search(7) == "allow"


def test_events_join_the_enclosing_scopes(traced):
    with spanbrake.session("s-2", user="u"), spanbrake.agent("lead") as run:
        event.model_request(MODEL, messages=HELLO)
        event.model_response(**TOKENS)
        event.agent_start(agent="worker")
        event.agent_start(agent="helper", parent_id="worker")
        event.model_request(MODEL, agent="helper")
        event.model_response(agent="helper", **TOKENS)
        event.agent_end(agent="helper")
        event.agent_end(agent="worker", outcome="failed")
    helper, worker, lead = traced.agents
    assert (helper.parent, worker.parent) == (worker.context, lead.context)
    assert worker.attributes["spanbrake.run.outcome"] == "failed"
    assert (run.cost_usd, run.outcome) == (pytest.approx(2 * COST), "recovered")


def test_requests_pair_by_id_or_else_in_order(traced):
    for name, request_id in (("first", None), ("named", "r"), ("second", None)):
        event.model_request(name, request_id=request_id, **WHO)
    for tokens, request_id in ((1, None), (2, None), (3, "r")):
        event.model_response(output_tokens=tokens, request_id=request_id, **WHO)
    seen = {s.name: s.attributes["gen_ai.usage.output_tokens"] for s in traced.models}
    assert seen == {"chat first": 1, "chat second": 2, "chat named": 3}


def test_ids_belong_to_a_kind_and_a_session_but_not_to_an_agent(traced):
    event.tool_use("mine", tool_call_id="1", session="a", agent="opens")
    event.tool_use("theirs", tool_call_id="1", session="b", agent="opens")
    event.hook_triggered("hook", hook_id="1", session="a", agent="opens")
    event.tool_result(tool_call_id="1", session="a", agent="closes")
    (span,) = traced.spans
    assert span.name == "execute_tool mine"
    assert "spanbrake.event.unpaired" not in span.attributes


def test_halves_in_two_processes_are_each_exported_with_their_id():
    with Receiver() as receiver:
        for half in ("human_wait", "human_input"):
            program = f"import spanbrake; spanbrake.instrument(); spanbrake.event.{half}"
            run_program(f"{program}(input_id='q-9', **{WHO})", **receiver.otlp_env)
    opener, closer = (span.attributes for span in receiver.spans)
    assert opener["spanbrake.event.id"] == closer["spanbrake.event.id"] == "q-9"
    assert (opener["spanbrake.outcome"], closer["spanbrake.event.unpaired"]) == ("unfinished", True)


def test_past_ten_thousand_openers_the_oldest_is_exported_as_unfinished(traced):
    for number in range(10_001):
        event.hook_triggered("h", hook_id=str(number), **WHO)
    (span,) = traced.spans
    assert (span.attributes["spanbrake.event.id"], span.attributes["spanbrake.outcome"]) == (
        "0",
        "unfinished",
    )
    spanbrake.shutdown()
    assert len(traced.spans) == 10_001


def test_custom_fields_keep_to_their_prefix_and_become_text(traced):
    fields = {"session.id": "forged", "day": datetime.date(2027, 1, 4), "n": 3, "tags": ["a"]}
    event.human_pause(**WHO, **fields)
    seen = traced.spans[0].attributes
    assert (seen["session.id"], seen["spanbrake.metadata.session.id"]) == ("s-1", "forged")
    assert (seen["spanbrake.metadata.day"], seen["spanbrake.metadata.n"]) == ("2027-01-04", 3)
    assert json.loads(seen["spanbrake.metadata.tags"]) == ["a"]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: event.agent_end(outcome="faild", **WHO), "faild"),
        (lambda: event.hook_completed(hook_id="1", outcome="ok", **WHO), "outcome"),
        (lambda: event.agent_end(duration_ms=5, **WHO), "measures durations"),
        (lambda: event.agent_end(session="s-1"), "agent="),
        (lambda: event.agent_end(agent="planner"), "session="),
        (lambda: event.model_response(input_tokens=-1, **WHO), "input_tokens"),
    ],
)
def test_a_mistake_is_a_clear_error_and_closes_nothing(mistake, cause, traced):
    event.agent_start(**WHO)
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake()
    assert traced.spans == []
    event.agent_end(**WHO)
    assert "spanbrake.event.unpaired" not in traced.agents[0].attributes
