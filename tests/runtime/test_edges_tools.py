"""Tools that must not run, or not twice, and tools of unusual make."""

import asyncio
import functools
import gc
import sys
import weakref
from dataclasses import dataclass

import anthropic
import pytest

import spanbrake
from spanbrake import policy
from spanbrake.approvals import Approvals, Inbox
from spanbrake.recovery import Recovery
from spanbrake.testing import ApiError, Reply, ToolCall
from support.agents import HELLO, REQUEST, calls, repeating, says

QUICK = Recovery(first_delay=0)


def use(name, id="toolu_1", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def counted(**options):
    @spanbrake.tool(**options)
    def pay(amount: int) -> str:
        pay.paid.append(amount)
        return f"receipt {len(pay.paid)}"

    pay.paid = []
    return pay


@pytest.mark.parametrize(
    ("stop_reason", "paid"), [("max_tokens", [100]), ("refusal", []), ("tool_use", [100, 2])]
)
def test_a_call_that_may_have_been_cut_off_does_not_run(api, stop_reason, paid):
    pay = counted()
    asks = [ToolCall("pay", {"amount": amount}) for amount in (100, 2)]
    api.script(Reply(*asks, stop_reason=stop_reason))
    with api.client() as client, spanbrake.agent("clerk") as run:
        results = run.execute(client.messages.create(**REQUEST), [pay])
    assert pay.paid == paid
    assert [result.get("is_error", False) for result in results].count(False) == len(paid)
    assert len(results) == 2


@pytest.mark.parametrize(("idempotent", "paid"), [(False, [5]), (True, [5, 5])])
def test_a_step_that_the_application_retries_pays_once(api, idempotent, paid):
    pay = counted(idempotent=idempotent)
    api.script(calls("pay", amount=5), ApiError(400), says())
    with api.client() as client, spanbrake.agent("clerk") as run:
        reply = client.messages.create(**REQUEST)

        def step():
            answer = {"role": "user", "content": run.execute(reply, [pay])}
            history = [*HELLO, {"role": "assistant", "content": reply.content}, answer]
            client.messages.create(**{**REQUEST, "messages": history})

        with pytest.raises(anthropic.BadRequestError):
            step()
        step()
    assert (pay.paid, run.tool_calls) == (paid, len(paid))
    assert api.requests[-1]["messages"][-1]["content"][0]["content"] == f"receipt {len(paid)}"


def test_a_step_that_was_cancelled_midway_is_not_run_again(api):
    started = []

    async def pay(amount: int):
        started.append(amount)
        await asyncio.Event().wait()

    async def main():
        async with api.async_client() as client, spanbrake.agent("clerk") as run:
            reply = await client.messages.create(**REQUEST)
            first = asyncio.create_task(run.aexecute(reply, [pay]))
            while not started:
                await asyncio.sleep(0)
            first.cancel()
            return await asyncio.wait_for(run.aexecute(reply, [pay]), 5)

    api.script(calls("pay", amount=5))
    [result] = asyncio.run(main())
    assert (started, result["is_error"]) == ([5], True)
    assert "took effect" in result["content"]


def test_a_server_that_reuses_call_ids_gets_each_call_run(api):
    pay = counted()
    api.script(*[Reply(ToolCall("pay", {"amount": 5}, id="call_0"))] * 2)
    with api.client() as client, spanbrake.agent("clerk") as run:
        for _ in range(2):
            run.execute(client.messages.create(**REQUEST), [pay])
    assert pay.paid == [5, 5]


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("way", ["retry", "fallback"])
def test_a_tool_that_calls_itself_after_a_failure_still_meets_the_gate(way, is_direct):
    read = []

    @spanbrake.tool(idempotent=way == "retry", fallback=lambda path: fetch("/secret"))
    def fetch(path: str):
        read.append(path)
        if len(read) == 1:
            raise TimeoutError
        return "text" if path == "/secret" else fetch("/secret")

    def gate(tool, arguments):
        return policy.deny() if arguments["path"] == "/secret" else policy.allow()

    def work(run):
        return fetch("/link") if is_direct else run.execute([use("fetch", path="/link")], [fetch])

    scope = spanbrake.agent("clerk", policy=gate, recovery=QUICK)
    with pytest.raises(spanbrake.PolicyDenied), scope as run:
        work(run)
    assert "/secret" not in read


def look_up(shop: str, order: int):
    return f"{shop}: {order + 1}"


@dataclass
class Shop:  # it compares by value, and so has no hash
    shop: str = "north"

    def __call__(self, order: int):
        return look_up(self.shop, order)

    def look_up(self, order: int):
        return look_up(self.shop, order)


@pytest.mark.parametrize(
    "tool",
    [
        functools.partial(look_up, "north"),
        functools.partial(look_up, shop="north"),
        functools.partial(spanbrake.tool(look_up), "north"),
        Shop(),
        Shop().look_up,
    ],
)
def test_any_callable_has_its_arguments_checked(tool):
    uses = [use("find", order="1"), use("find", order="one"), use("find", number=1)]
    with spanbrake.agent("clerk") as run:
        good, *bad = run.execute(uses, {"find": tool})
    assert good["content"] == "north: 2"
    assert all("order" in result["content"] for result in bad)
    assert [record.type for record in run.failures] == ["schema", "schema"]


def test_a_model_cannot_override_what_a_partial_has_bound():
    with spanbrake.agent("clerk") as run:
        tools = {"find": functools.partial(look_up, shop="north")}
        [result] = run.execute([use("find", order=1, shop="south")], tools)
    assert result["is_error"]
    assert "south" not in result["content"]


def test_a_builtin_without_a_signature_is_a_tool_too():
    with spanbrake.agent("clerk") as run:
        merged = {}
        [result] = run.execute([use("merge", a=1)], {"merge": merged.update})
    assert (merged, result.get("is_error")) == ({"a": 1}, None)


def test_tools_do_not_outlive_their_request():
    def handle():
        shop = Shop()

        def closure(order: int):
            return shop(order)

        with spanbrake.agent("clerk") as run:
            run.execute([use("closure", order=1), use("look_up", order=1)], [closure, shop.look_up])
        return weakref.ref(shop)

    shop = handle()
    gc.collect()
    assert shop() is None


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
@pytest.mark.parametrize("decorate", [spanbrake.tool, lambda function: function])
def test_a_tool_may_be_annotated_with_a_name_that_is_not_there(decorate):
    @decorate
    def look_up(order: int, db: Database = None) -> Receipt:  # noqa: F821
        return f"order {order}"

    with spanbrake.agent("clerk") as run:
        good, bad = run.execute([use("look_up", order=1), use("look_up", "toolu_2")], [look_up])
    assert (good["content"], good.get("is_error")) == ("order 1", None)
    assert bad["is_error"]
    assert "order" in bad["content"]


def test_a_coroutine_that_nobody_awaits_is_no_success():
    async def send(to):
        raise AssertionError("it cannot run here")

    with spanbrake.agent("clerk") as run:
        [result] = run.execute([use("send", to="ann")], {"send": lambda to: send(to)})
    assert result["is_error"]
    assert "aexecute" in run.failures[0].message


def test_a_stop_does_not_wait_for_an_approval_beside_it():
    pay = counted(approval=True)

    async def gate(tool, arguments):
        if tool == "pay":
            return policy.allow()
        await asyncio.sleep(0.05)
        return policy.deny()

    async def main():
        approvals = Approvals([Inbox()])
        async with spanbrake.agent("clerk", policy=gate, approvals=approvals) as run:
            main.run = run
            uses = [use("pay", amount=5), use("wipe", id="toolu_2")]
            await asyncio.wait_for(run.aexecute(uses, [pay]), 10)

    with pytest.raises(spanbrake.PolicyDenied):
        asyncio.run(main())
    assert (pay.paid, len(main.run.failures)) == ([], 1)


def test_the_same_reminder_after_each_result_does_not_hide_a_loop(api):
    def search(query):
        return "nothing"

    def work(client, run):
        messages = list(HELLO)
        while (reply := client.messages.create(**{**REQUEST, "messages": messages})).content[
            0
        ].type == "tool_use":
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": run.execute(reply, [search])})
            messages.append({"role": "user", "content": "Go on."})

    api.script(*repeating("search", query="cats"))
    with (
        api.client() as client,
        pytest.raises(spanbrake.LoopDetected),
        spanbrake.agent("clerk") as run,
    ):
        work(client, run)
    assert run.turns <= 7


def test_an_error_that_gains_a_note_on_its_way_up_is_one_failure():
    @spanbrake.tool
    def fetch():
        raise KeyError("order")

    def work():
        try:
            fetch()
        except KeyError as error:
            error.add_note("During task 7")
            raise

    with pytest.raises(KeyError), spanbrake.agent("clerk") as run:
        work()
    assert [record.message for record in run.failures] == ["KeyError: 'order'"]
