"""Approvals and escalation inside a run, through the real SDK."""

import asyncio
import time
from dataclasses import dataclass, field

import pytest
from opentelemetry.trace import StatusCode

import spanbrake
from spanbrake.approvals import Approvals, Inbox, Webhook
from spanbrake.testing import Reply, ScriptedServer, ToolCall
from support.asking import SECRET

ASK = {"model": "claude-haiku-4-5", "max_tokens": 100}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @spanbrake.tool(approval=["amount"])
    def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    return pay


class Answering(list):
    """A channel that always gives one answer, and keeps the requests."""

    def __init__(self, choice):
        self.choice = choice

    def __call__(self, request):
        self.append(request)
        return self.choice


def converse(server, run, tools):
    async def main():
        messages = [{"role": "user", "content": "Go."}]
        async with server.async_client() as client:
            while True:
                reply = await client.messages.create(**ASK, messages=messages)
                if reply.stop_reason != "tool_use":
                    return messages
                messages.append({"role": "assistant", "content": reply.content})
                messages.append({"role": "user", "content": await run.aexecute(reply, tools)})

    return asyncio.run(main())


def pauses(traced):
    return [span for span in traced.spans if span.name.startswith("await_")]


@pytest.mark.parametrize("reason", ["timeout", "channel_failed", "no_channel"])
def test_an_unanswered_approval_does_not_run_and_says_why(url, traced, receiver, pay, paid, reason):
    receiver.statuses = [403]
    approvals = {
        "timeout": Approvals([Inbox()], timeout=0.05),
        "channel_failed": Approvals([Webhook(receiver.url, SECRET)]),
        "no_channel": None,
    }[reason]
    script = [Reply(ToolCall("pay", {"amount": 5})), "I could not pay."]
    with ScriptedServer(script) as server, spanbrake.agent("billing", approvals=approvals) as run:
        [result] = converse(server, run, [pay])[-1]["content"]
    assert paid == []
    assert result["is_error"]
    assert reason in result["content"]
    assert [(one.type, reason in one.reason) for one in run.failures] == [("policy", True)]
    assert [span.attributes["spanbrake.pause.decision"] for span in pauses(traced)] == [reason]
    assert reason in traced.tools[0].attributes["spanbrake.failure.reason"]


@pytest.mark.parametrize("switch", [("SPANBRAKE_MODE", "observe"), ("SPANBRAKE_DISABLED", "1")])
def test_no_operator_switch_lifts_an_approval(monkeypatch, pay, paid, switch):
    monkeypatch.setenv(*switch)
    spanbrake.instrument(approvals=Approvals([Answering("reject")]))
    with pytest.raises(spanbrake.PolicyDenied):
        pay(1)
    with spanbrake.agent("billing"), pytest.raises(spanbrake.PolicyDenied):
        pay(2)
    with spanbrake.agent("billing", approvals=Approvals([Answering("approve")])):
        pay(3)
    assert paid == [3]


@pytest.mark.parametrize("side_by_side", [1, 3])
@pytest.mark.parametrize("choice", ["abort", "skip", False])
def test_a_loop_that_ignores_its_warning_reaches_a_person_once(traced, choice, side_by_side):
    @spanbrake.tool
    def search(query: str) -> str:
        return "nothing"

    person = Answering(choice)
    reply = Reply(*[ToolCall("search", {"query": f"q{n}"}) for n in range(side_by_side)])
    agent = spanbrake.agent("looper", escalate=True, approvals=Approvals([person]))
    with (
        ScriptedServer([reply] * 30) as server,
        pytest.raises(spanbrake.LoopDetected),
        agent as run,
    ):
        converse(server, run, [search])
    actions = [span.attributes.get("spanbrake.loop.action") for span in traced.tools]
    assert actions.index("warn") < actions.index("stop")
    assert [(one.failure_type, one.tool) for one in person] == [("loop", "search")]
    assert run.outcome == ("aborted" if choice == "abort" else "loop")


def test_a_person_can_have_a_safe_tool_tried_again_but_not_an_unsafe_one(traced):
    calls = []

    def flaky():
        calls.append(1)
        if len(calls) != 2:
            raise PermissionError
        return "fine"

    person = Answering("retry")
    with spanbrake.agent("worker", escalate=True, approvals=Approvals([person])):
        assert spanbrake.tool(idempotent=True)(flaky)() == "fine"
        person.choice = "skip"
        with pytest.raises(PermissionError):
            spanbrake.tool(name="unsafe")(flaky)()
    assert [one.choices for one in person] == [("retry", "skip", "abort"), ("skip", "abort")]
    assert len(calls) == 3


def test_a_wait_is_no_error_and_spends_no_time_budget(traced, pay, paid, monkeypatch):
    def slow(request):
        monkeypatch.setattr("spanbrake.guard.budget.monotonic", lambda: time.monotonic() + 3600)
        return "approve"

    with spanbrake.agent("billing", max_seconds=600, approvals=Approvals([slow])) as run:
        pay(5)
        spanbrake.tool(name="next")(lambda: None)()
    assert (paid, run.outcome) == ([5], "completed")
    assert traced.agents[0].attributes["spanbrake.run.paused_seconds"] >= 3600
    assert StatusCode.ERROR not in {span.status.status_code for span in traced.spans}


def paused(call):
    """Start a run, and cancel it once its call waits. Returns the request."""

    async def main():
        heard = asyncio.Queue()
        approvals = Approvals([heard.put])

        async def work():
            async with spanbrake.agent("billing", approvals=approvals):
                await call()

        task = asyncio.create_task(work())
        request = await heard.get()
        task.cancel()
        await asyncio.wait([task])
        return request

    return asyncio.run(main())


def resume(request, call):
    async def main():
        refuser = Approvals([Answering("reject")])
        async with spanbrake.agent("billing", approvals=refuser, resume=request.run_id) as run:
            await call()
        return run

    return asyncio.run(main())


@spanbrake.tool(approval=True)
async def upload(content):
    return "uploaded"


def test_a_resumed_run_keeps_its_id_and_links_to_the_first_trace(url, traced):
    request = paused(lambda: upload({"a": b"1", "b": 2}))
    spanbrake.decide(request.id, "approve")
    run = resume(request, lambda: upload({"b": 2, "a": b"1"}))
    first, second = traced.agents
    assert (run.id, run.outcome) == (request.run_id, "completed")
    assert second.context.trace_id != first.context.trace_id
    assert [link.context.trace_id for link in second.links] == [first.context.trace_id]


@dataclass
class Transfer:
    account: str = field(repr=False)


@pytest.mark.parametrize(
    ("shown", "other"), [(b"report", b"secret"), (Transfer("ann"), Transfer("eve")), (1, "1")]
)
def test_an_approval_does_not_pass_to_a_call_that_only_looks_the_same(traced, shown, other):
    request = paused(lambda: upload(shown))
    spanbrake.decide(request.id, "approve")
    with pytest.raises(spanbrake.PolicyDenied):
        resume(request, lambda: upload(other))


def test_a_failure_is_shown_scrubbed_when_capture_allows_it():
    spanbrake.instrument(capture="failures")
    key = "sk-ant-api03-" + "aB3x" * 20

    @spanbrake.tool
    def read():
        raise PermissionError(f"the key {key} may not read the ledger")

    person = Answering("abort")
    agent = spanbrake.agent("worker", escalate=True, approvals=Approvals([person]))
    with pytest.raises(spanbrake.Stopped), agent as run:
        read()
    assert run.outcome == "aborted"
    assert "may not read the ledger" in str(person[0])
    assert key not in str(person[0].to_dict())
