"""Faults planted in runs of the real SDK, and what `show` makes of them with capture off."""

import time
from contextlib import suppress

import anthropic
import pytest
import urllib3

import spanbrake
from spanbrake import analysis
from spanbrake.console.main import main
from spanbrake.policy import allow, instruct
from spanbrake.testing import Reply, ScriptedServer, ToolCall
from support.agents import needs_new_sdk

MODEL = "claude-sonnet-4-5"
FRESH, READ, WRITE = 3e-6, 0.3e-6, 3.75e-6
QUESTION = [{"role": "user", "content": "Where is my order?"}]


@pytest.fixture(autouse=True)
def instrumented():
    spanbrake.instrument(destinations=["local"])
    yield
    spanbrake.shutdown()


@pytest.fixture
def show(capsys):
    def run():
        assert spanbrake.flush(60)
        assert main(["show"]) == 0
        return capsys.readouterr().out, analysis.explain()

    return run


def fetch_orders() -> str:
    """List the orders."""
    return "order 1042, " * 3334


def find_customer() -> str:
    """Find the customer."""
    return "c-7"


def reply(tool=None, fresh=0, *, read=0, write=0, output=100, **more):
    usage = {"input_tokens": fresh, "output_tokens": output, **more}
    usage |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": write}
    return Reply(ToolCall(tool) if tool else "Done.", usage=usage)


def drive(replies, tools, edit=lambda turn, request: None, by_hand=False):
    request = {"model": MODEL, "max_tokens": 100, "system": "Help.", "messages": list(QUESTION)}
    with ScriptedServer(replies) as server, spanbrake.agent("support") as run:
        client = server.client()
        for turn in range(1, len(replies) + 1):
            edit(turn, request)
            answer = client.beta.messages.create(**request)
            if answer.stop_reason != "tool_use":
                break
            if by_hand:
                (call,) = answer.content
                content = {tool.__name__: tool for tool in tools}[call.name]()
                results = [{"type": "tool_result", "tool_use_id": call.id, "content": content}]
            else:
                results = run.execute(answer, tools)
            request["messages"].append({"role": "assistant", "content": answer.content})
            request["messages"].append({"role": "user", "content": results})
    return run


def costs(found):
    assert sum(part.cost_usd for part in found.by_cause) == pytest.approx(found.run.cost_usd)
    return {part.name or part.kind: part.cost_usd for part in found.by_cause}


LARGE_RESULT = [
    reply("fetch_orders", write=2000),
    reply("find_customer", read=2000, write=10_100),
    reply(read=12_100, write=110),
]


@pytest.mark.parametrize(
    "how",
    [
        "execute",
        "full history",
        "by hand",
        pytest.param("runner", marks=needs_new_sdk),
        pytest.param("runner on a server-held thread", marks=needs_new_sdk),
    ],
)
def test_a_large_result_is_named_and_charged_for_every_turn_that_carried_it(show, how):
    tools = [fetch_orders, find_customer]
    if how == "full history":
        spanbrake.instrument(destinations=["local"], capture="all", full_history=True)
    if how.startswith("runner"):
        options = {} if "thread" in how else {"thread": False}
        with ScriptedServer(LARGE_RESULT) as server, spanbrake.agent("support") as run:
            server.client().beta.messages.tool_runner(
                model=MODEL,
                max_tokens=100,
                messages=QUESTION,
                tools=list(map(anthropic.beta_tool, tools)),
                **options,
            ).until_done()
        assert len(server.requests[-1]["messages"]) == (1 if "thread" in how else 5)
    else:
        run = drive(LARGE_RESULT, tools, by_hand=how == "by hand")
    shown, found = show()
    assert "Turn 2 cost $0.040 of $0.055, because fetch_orders returned 40 KB." in shown
    assert costs(found)["fetch_orders"] == pytest.approx(10_000 * (WRITE + READ))
    assert (found.run.cost_usd, found.run.turns) == (pytest.approx(run.cost_usd), 3)
    assert len(analysis.runs()) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"system": "Help. It is 12:01."}, "the system prompt changed"),
        ({"tools": [{"name": "new", "input_schema": {}}]}, "the tool definitions changed"),
        (None, "earlier messages were edited"),
    ],
)
def test_a_broken_cache_prefix_is_named_with_its_cause_and_cost(show, change, words):
    def edit(turn, request):
        if turn == 3 and change:
            request.update(change)
        elif turn == 3:
            request["messages"][0] = {"role": "user", "content": "It is 12:01. Where is my order?"}

    replies = [reply("find_customer", write=9890), reply("find_customer", read=9890, write=110)]
    drive([*replies, reply(write=10_120)], [find_customer], edit)
    shown, found = show()
    assert f"broke at turn 3: {words}. Sending 10,000 tokens again cost $0.03" in shown
    assert found.turns[2].cache_break.cost_usd == pytest.approx(10_000 * (WRITE - READ))


def test_a_result_costs_nothing_after_the_server_compacts_it(show):
    passes = [
        {"type": "compaction", "input_tokens": 12_210, "output_tokens": 500},
        {"type": "message", "input_tokens": 2500, "output_tokens": 100},
    ]
    replies = [
        reply("fetch_orders", 2000),
        reply("find_customer", 12_100),
        reply("find_customer", 2500, iterations=passes),
        reply(None, 2610),
    ]
    run = drive(replies, [fetch_orders, find_customer])
    _, found = show()
    assert found.run.cost_usd == pytest.approx(run.cost_usd)
    assert costs(found)["fetch_orders"] == pytest.approx(2 * 10_000 * FRESH)
    assert costs(found)["compacted"] == pytest.approx(2 * 500 * FRESH)


def test_a_tool_that_waits_on_the_network_is_named(show):
    with ScriptedServer([Reply("shipped", delay=0.5)]) as remote:

        @spanbrake.tool
        def track_parcel():
            body = {"model": MODEL, "max_tokens": 1, "messages": QUESTION}
            return urllib3.request("POST", f"{remote.url}/v1/messages", json=body).status

        drive([reply("track_parcel", 10), reply(None, 20)], [track_parcel])
    shown, _ = show()
    assert "track_parcel is I/O-bound" in shown


def test_a_tool_that_computes_is_named(show):
    shares = []

    @spanbrake.tool
    def rank_results():
        started, used = time.perf_counter(), time.thread_time()
        while time.thread_time() - used < 0.2:
            pass
        shares.append(0.2 / (time.perf_counter() - started))

    # On a crowded machine the tool does wait, for a processor. Try until it got one.
    while len(shares) < 20 and max(shares, default=0) < 0.7:
        drive([reply("rank_results", 10), reply(None, 20)], [rank_results])
    shown, found = show()
    assert found.timing.tools[0].cpu_seconds == pytest.approx(0.2, abs=0.05)
    if shares[-1] < 0.7:
        pytest.skip("this machine never gave the tool a processor to itself")
    assert "rank_results is CPU-bound" in shown


def test_the_store_counts_tool_calls_as_the_run_does(show):
    def gate(tool, arguments):
        return instruct("Not today.") if tool == "wipe" else allow()

    @spanbrake.tool
    def search(): ...

    @spanbrake.tool
    def wipe(): ...

    @spanbrake.tool(approval=True)
    def refund(): ...

    rules = {"policy": gate, "approvals": spanbrake.Approvals([lambda request: "reject"])}
    with suppress(spanbrake.Stopped), spanbrake.agent("a", max_tool_calls=3, **rules) as run:
        for tool in (search, wipe, refund, search, search, search):
            with suppress(spanbrake.Stopped):
                tool()
    shown, found = show()
    assert sum(node.kind == "tool" for node in found.nodes) == 6
    assert found.run.tool_calls == run.tool_calls == 3
    assert "3 tool calls" in shown


def test_model_calls_outside_any_agent_are_stored_with_their_cost(show):
    with ScriptedServer([reply(None, 1000, output=0)]) as server:
        server.client().messages.create(model=MODEL, max_tokens=100, messages=QUESTION)
    _, found = show()
    assert (found.run.outcome, costs(found)) == ("completed", {"prompt": pytest.approx(0.003)})
