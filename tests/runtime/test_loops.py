"""A loop is warned of and then stopped, however the agent is written."""

import copy
import json
import pickle

import pytest
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

import spanbrake
from spanbrake.testing import Reply, ToolCall, capture_spans
from support.agents import (
    COST,
    HELLO,
    REQUEST,
    STYLES,
    calls,
    repeating,
    results_sent,
    says,
    with_direct_calls,
    with_execute,
    with_undecorated_tools,
)


@pytest.fixture
def search():
    @spanbrake.tool
    def search(query: str) -> str:
        """Search."""
        search.ran.append(query)
        return "three old results"

    search.ran = []
    return search


def is_warned(request):
    return "Loop warning" in json.dumps(request["messages"][-1])


@pytest.mark.parametrize("style", STYLES)
def test_warned_at_the_third_try_and_stopped_by_the_sixth(style, api, traced, search):
    api.script(*repeating("search", query="x"))
    with (
        pytest.raises(spanbrake.LoopDetected) as stopped,
        spanbrake.session("chat-1"),
        spanbrake.agent("a") as run,
    ):
        style(api.client(), run, [search])

    assert [is_warned(request) for request in api.requests[:4]] == [False, False, False, True]
    turns = len(api.requests)
    assert turns <= 6
    assert len(search.ran) == (turns if style is with_undecorated_tools else turns - 1)
    assert len(traced.models) == len(traced.tools) == turns
    assert [s.attributes["spanbrake.loop.count"] for s in traced.tools] == [*range(1, turns + 1)]
    record, agent = stopped.value.record, traced.agents[-1]
    assert (record.type, record.tool, record.input) == ("loop", "search", {"query": "x"})
    assert (record.turn, record.cost_usd) == (turns, pytest.approx(turns * COST))
    assert (record.run_id, record.session_id) == (run.id, "chat-1")
    assert record.trace_id == f"{agent.context.trace_id:032x}"
    assert record.verdict.cost_usd == pytest.approx((turns - 1) * COST)
    assert len(record.context) == 3
    assert traced.tools[-1].attributes["spanbrake.failure.id"] == record.id
    assert run.outcome == agent.attributes["spanbrake.run.outcome"] == "loop"
    assert agent.attributes["spanbrake.loop.action"] == "stop"
    assert run.failures == [record]


@pytest.mark.parametrize("style", STYLES)
def test_a_model_that_heeds_the_warning_finishes(style, api, traced, search):
    api.script(*repeating("search", 3, query="x")[:3], calls("search", query="y"), says("Found"))
    with spanbrake.agent("a") as run:
        style(api.client(), run, [search])
    assert (run.outcome, run.output, search.ran) == ("completed", "Found", [*"xxxy"])
    assert traced.agents[-1].attributes["spanbrake.loop.action"] == "warn"


@pytest.mark.parametrize("style", [with_direct_calls, with_undecorated_tools])
def test_a_warning_goes_on_a_copy_and_stays_for_the_cache(style, api, traced, search):
    api.script(*repeating("search", 3, query="x"), says())
    with spanbrake.agent("a") as run:
        messages = style(api.client(), run, [search])
    messages.append({"role": "user", "content": "Thanks"})
    before = copy.deepcopy(messages)
    with spanbrake.agent("a"):
        api.client().messages.create(**{**REQUEST, "messages": messages})

    assert messages == before
    assert "Loop warning" not in repr(messages)
    assert is_warned(api.requests[3])
    assert api.requests[4]["messages"][:7] == api.requests[3]["messages"]


@pytest.mark.parametrize("switch", ["argument", "variable"])
@pytest.mark.parametrize("style", STYLES)
def test_observing_marks_the_loop_and_changes_nothing(
    style, switch, api, traced, search, monkeypatch
):
    if switch == "variable":
        monkeypatch.setenv("SPANBRAKE_MODE", "observe")
    api.script(*repeating("search", 8, query="x"))
    with spanbrake.agent("a", mode="observe" if switch == "argument" else "enforce") as run:
        style(api.client(), run, [search])
    assert (run.outcome, len(search.ran)) == ("completed", 8)
    assert not any(map(is_warned, api.requests))
    assert [failure.type for failure in run.failures] == ["loop"]
    assert traced.tools[-1].attributes["spanbrake.loop.action"] == "stop"
    assert traced.tools[-1].attributes["spanbrake.loop.observed"] is True


@pytest.mark.parametrize("style", STYLES[1:])
def test_without_an_agent_a_loop_is_only_marked(style, api, traced, search):
    api.script(*repeating("search", 8, query="x"))
    style(api.client(), None, [search])
    assert len(search.ran) == 8
    assert not any(map(is_warned, api.requests))
    marks = [span.attributes for span in traced.spans]
    assert [m["spanbrake.failure.type"] for m in marks if "spanbrake.failure.type" in m] == ["loop"]
    assert max(m.get("spanbrake.loop.count", 0) for m in marks) == 8


@pytest.mark.parametrize("set_up", ["unsampled", "never"])
def test_a_loop_is_stopped_when_nothing_is_recorded(set_up, api, search):
    api.script(*repeating("search", query="x"))
    with capture_spans(sampler=ALWAYS_OFF) as captured:
        if set_up == "unsampled":
            spanbrake.instrument(tracer_provider=captured.provider)
        with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a") as run:
            with_undecorated_tools(api.client(), run, [search])
    assert captured.spans == []
    assert run.cost_usd == pytest.approx(len(api.requests) * COST)


def test_a_stop_answers_every_call_so_that_the_conversation_can_go_on(api, traced, search):
    last = Reply(ToolCall("search", {"query": "x"}), ToolCall("search", {"query": "new"}))
    api.script(*repeating("search", 4, query="x")[:4], last, says("Resumed"))
    messages = list(HELLO)
    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a") as run:
        with_execute(api.client(), run, [search], messages)
    assert [block["is_error"] for block in messages[-1]["content"]] == [True, True]
    assert "new" not in search.ran
    with spanbrake.agent("a") as later:
        with_execute(api.client(), later, [search], messages)
    assert later.output == "Resumed"


def test_a_stop_in_a_sub_agent_holds_for_the_whole_run(api, traced, search):
    client = api.client()
    api.script(*repeating("search", query="x"))
    with spanbrake.agent("lead") as lead:
        with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("worker") as worker:
            with_execute(client, worker, [search])
        requests, ran = len(api.requests), len(search.ran)
        with pytest.raises(spanbrake.LoopDetected):
            client.messages.create(**REQUEST)
        with pytest.raises(spanbrake.LoopDetected):
            search("anything else")
        with pytest.raises(spanbrake.LoopDetected) as stopped:
            lead.execute([{"type": "tool_use", "id": "t", "name": "search", "input": {}}], [search])
    assert (len(api.requests), len(search.ran)) == (requests, ran)
    assert len(traced.models) == requests
    assert [block["tool_use_id"] for block in stopped.value.tool_results] == ["t"]
    assert lead.outcome == worker.outcome == "loop"
    assert pickle.loads(pickle.dumps(stopped.value)).record == stopped.value.record


def test_a_stop_that_nobody_has_heard_of_is_raised_on_leaving(traced, search):
    use = {"type": "tool_use", "name": "search", "input": {"query": "x"}}

    def work():
        with spanbrake.agent("a") as run:
            for number in range(9):
                if run.execute([{**use, "id": f"t{number}"}], [search])[0].get("is_error"):
                    break

    with pytest.raises(spanbrake.LoopDetected):
        work()


def test_a_person_may_ask_the_same_again_and_again(api, traced, search):
    client, messages = api.client(), []
    with spanbrake.agent("a") as run:
        for _ in range(8):
            api.script(calls("search", query="x"), says("No change."))
            messages.append({"role": "user", "content": "And now?"})
            with_execute(client, run, [search], messages)
    assert run.outcome == "completed"
    assert not any(map(is_warned, api.requests))


def test_each_item_of_a_list_has_its_own_history(api, traced, search):
    client = api.client()
    with spanbrake.agent("a") as run:
        for item in [*"abcdefgh", *"zzzzzzzz"]:
            api.script(calls("search", query="rules"), says("spam"))
            with_execute(client, run, [search], [{"role": "user", "content": item}])
    assert run.outcome == "completed"
    assert not any(map(is_warned, api.requests))


def test_a_tool_that_calls_a_model_does_not_hide_the_loop(api, traced):
    client = api.client()

    def ask(question):
        side = [{"role": "user", "content": f"side question {len(api.requests)}"}]
        return client.messages.create(**{**REQUEST, "messages": side}).content[0].text

    for _ in range(9):
        api.script(calls("ask", question="x"), says("I do not know."))
    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a") as run:
        with_direct_calls(client, run, [ask])


def test_a_model_that_repeats_itself_is_warned_and_stopped(api, traced):
    client, messages = api.client(), list(HELLO)
    api.script(*[says("I will now run the tests.")] * 12)

    def nudge():
        for _ in range(12):
            reply = client.messages.create(**{**REQUEST, "messages": messages})
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": "Continue."})

    with pytest.raises(spanbrake.LoopDetected) as stopped, spanbrake.agent("a"):
        nudge()
    assert stopped.value.record.verdict.kind == "repeated_reply"
    assert [is_warned(request) for request in api.requests[:4]] == [False, False, False, True]
    assert len(traced.models) == len(api.requests) == 6


def test_sub_agents_that_hand_work_back_and_forth_are_stopped(api, traced):
    client = api.client()
    api.script(*[says("Here is the draft."), says("Not good enough.")] * 12)

    def hand_over():
        text = "Write it."
        for name in ["writer", "critic"] * 12:
            with spanbrake.agent(name) as run:
                client.messages.create(
                    **{**REQUEST, "messages": [{"role": "user", "content": text}]}
                )
            text = run.output

    with pytest.raises(spanbrake.LoopDetected) as stopped, spanbrake.agent("lead"):
        hand_over()
    assert stopped.value.record.tool.startswith("agent:")
    assert any(map(is_warned, api.requests))
    assert len(api.requests) <= 14


def test_sub_agents_with_new_work_are_left_alone(api, traced):
    client = api.client()
    with spanbrake.agent("lead") as lead:
        for number in range(10):
            for name in ("classifier", "checker"):
                api.script(says("fine"))
                with spanbrake.agent(name):
                    item = [{"role": "user", "content": f"item {number}"}]
                    client.messages.create(**{**REQUEST, "messages": item})
    assert (lead.outcome, lead.failures) == ("completed", [])


def test_agents_that_delegate_to_each_other_without_end_are_stopped(traced):
    @spanbrake.tool
    def delegate(to):
        with spanbrake.agent(to):
            return delegate("b" if to == "a" else "a")

    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("lead") as run:
        delegate("a")
    assert run.tool_calls == 10


def test_a_polling_tool_has_its_larger_allowance(api, traced):
    @spanbrake.tool(polling=True)
    def status(job):
        return "state 2"

    api.script(*repeating("status", 60, job="j"))
    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a") as run:
        with_execute(api.client(), run, [status])
    assert 20 < run.tool_calls < 60


def test_the_exact_preset_skips_the_third_call(api, traced, search):
    api.script(*repeating("search", query="x"))
    exact = spanbrake.LoopDetector.exact()
    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a", loops=exact) as run:
        with_execute(api.client(), run, [search])
    assert (len(search.ran), len(api.requests)) == (2, 6)
    assert "was not run" in results_sent(api.requests[3])[0]["content"]
