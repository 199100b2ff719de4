"""Sessions, agents and tools as one tree, in blocking code, tasks and threads."""

import asyncio
import functools
import inspect
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pydantic
import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.trace import SpanKind, StatusCode

import spanbrake
from spanbrake.testing import Reply, ScriptedServer, ToolCall
from support.agents import COST, MODEL, REQUEST, calls, says, total, with_execute


def use(name, id="t", /, **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


@pytest.fixture
def tree(api, traced):
    client = api.client()

    @spanbrake.tool
    def delegate(task: str) -> str:
        with spanbrake.agent("helper") as helper:
            client.messages.create(**REQUEST)
        return helper.output

    api.script(calls("delegate", task="x"), says("Part"), says("Whole"))
    with (
        spanbrake.session("chat-81", user="u-7"),
        spanbrake.agent("lead", version="3", metadata={"tier": "gold"}) as run,
    ):
        with_execute(client, run, [delegate])
    return run


def test_a_run_is_one_tree(tree, traced):
    names = {span.context.span_id: span.name for span in traced.spans}
    chat = f"chat {MODEL}"
    assert [(span.name, span.parent and names[span.parent.span_id]) for span in traced.spans] == [
        (chat, "invoke_agent lead"),
        (chat, "invoke_agent helper"),
        ("invoke_agent helper", "execute_tool delegate"),
        ("execute_tool delegate", "invoke_agent lead"),
        (chat, "invoke_agent lead"),
        ("invoke_agent lead", None),
    ]
    for span in traced.spans:
        labels = ("session.id", "user.id", "spanbrake.run.id", "deployment.environment.name")
        assert [span.attributes[key] for key in labels] == ["chat-81", "u-7", tree.id, "dev"]
    assert [span.attributes.get("spanbrake.root") for span in traced.agents] == [None, True]
    assert traced.agents[1].attributes["spanbrake.metadata.tier"] == "gold"
    assert (tree.outcome, tree.turns, tree.tool_calls, tree.output) == ("completed", 3, 1, "Whole")


def test_a_sum_over_all_spans_is_the_true_total(tree, traced):
    assert total(traced.spans, "gen_ai.usage.cost") == pytest.approx(3 * COST)
    assert total(traced.spans, "gen_ai.usage.input_tokens") == 3000
    costs = [span.attributes["spanbrake.run.cost_usd"] for span in traced.agents]
    assert costs == pytest.approx([COST, tree.cost_usd])


def test_spans_follow_the_genai_conventions_of_v1_41(tree, traced):
    rules = {
        "chat": (SpanKind.CLIENT, "gen_ai.request.model", "gen_ai.provider.name"),
        "invoke_agent": (SpanKind.INTERNAL, "gen_ai.agent.name", "gen_ai.provider.name"),
        "execute_tool": (SpanKind.INTERNAL, "gen_ai.tool.name", "gen_ai.tool.call.id"),
    }
    known = {
        *("operation.name", "provider.name", "conversation.id", "agent.name", "agent.version"),
        *("request.model", "request.max_tokens", "response.id", "response.model"),
        *("response.finish_reasons", "tool.name", "tool.call.id"),
        *("usage.input_tokens", "usage.output_tokens", "usage.cost"),  # cost is our addition
    }
    for span in traced.spans:
        operation = span.attributes["gen_ai.operation.name"]
        kind, subject, required = rules[operation]
        assert (span.kind, span.name) == (kind, f"{operation} {span.attributes[subject]}")
        assert span.attributes[required]
        assert {key[7:] for key in span.attributes if key.startswith("gen_ai.")} <= known


def test_a_conversation_id_is_never_made_up(traced):
    with spanbrake.agent("a"):
        pass
    assert "gen_ai.conversation.id" not in traced.agents[0].attributes


def test_fifty_runs_share_one_client(traced):
    def script(request):
        name = request["messages"][0]["content"]
        if len(request["messages"]) > 3:
            return says(name)
        return Reply(ToolCall("in_task", {}), ToolCall("in_thread", {}), usage=says().usage)

    @spanbrake.tool
    async def in_task():
        await asyncio.sleep(0.001)
        return "the same"

    @spanbrake.tool
    def in_thread():
        return "the same"

    async def one(client, name):
        messages = [{"role": "user", "content": name}]
        async with spanbrake.session(name), spanbrake.agent(name) as run:
            for _ in range(3):
                reply = await client.messages.create(**{**REQUEST, "messages": messages})
                messages.append({"role": "assistant", "content": reply.content})
                results = await run.aexecute(reply, [in_task, in_thread])
                messages.append({"role": "user", "content": results})
        return run

    async def main(api):
        async with api.async_client() as client:
            return await asyncio.gather(*(one(client, f"r{number}") for number in range(50)))

    with ScriptedServer(script) as api:
        runs = asyncio.run(main(api))
    assert [run.output for run in runs] == [f"r{number}" for number in range(50)]
    assert [run.cost_usd for run in runs] == pytest.approx([3 * COST] * 50)
    owners = {span.context.span_id: span.attributes["gen_ai.agent.name"] for span in traced.agents}
    assert len(traced.models + traced.tools) == 50 * 7
    for span in traced.models + traced.tools:
        assert owners[span.parent.span_id] == span.attributes["session.id"]
    assert max(span.attributes["spanbrake.loop.count"] for span in traced.tools) == 2


def test_parallel_calls_run_side_by_side_and_answer_in_order(traced):
    barrier = threading.Barrier(3, timeout=30)

    def meet(name):
        barrier.wait()
        return name

    async def main():
        async with spanbrake.agent("a") as run:
            return await run.aexecute([use("meet", name, name=name) for name in "abc"], [meet])

    assert [(b["tool_use_id"], b["content"]) for b in asyncio.run(main())] == [
        (n, n) for n in "abc"
    ]


def test_a_thread_joins_the_run_through_propagate_or_the_run_itself(traced):
    @spanbrake.tool
    def double(n):
        return 2 * n

    with spanbrake.agent("a") as run, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(spanbrake.propagate(double), range(8))) == [*range(0, 16, 2)]
        (block,) = pool.submit(run.execute, [use("double", n=21)], [double]).result()
    assert (block["content"], run.tool_calls) == ("42", 9)
    assert {span.parent.span_id for span in traced.tools} == {traced.agents[0].context.span_id}


def test_cancelling_a_tool_call(traced):
    started = asyncio.Event()

    @spanbrake.tool
    async def waits():
        started.set()
        await asyncio.sleep(30)

    @spanbrake.agent("a")
    async def work():
        await waits()

    async def main():
        task = asyncio.create_task(work())
        await started.wait()
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert traced.tools[0].attributes["spanbrake.outcome"] == "cancelled"
    assert traced.agents[0].attributes["spanbrake.run.outcome"] == "cancelled"
    assert {span.status.status_code for span in traced.spans} == {StatusCode.UNSET}


def test_an_exception_fails_the_run_once_and_reaches_the_caller(traced):
    @spanbrake.tool
    def breaks():
        raise LookupError("gone")

    with pytest.raises(LookupError), spanbrake.agent("a") as run:
        breaks()
    assert (run.outcome, len(run.failures)) == ("failed", 1)


def test_a_tool_keeps_its_kind_and_signature(traced):
    def plain(a: int, *, b: str = "x") -> str:
        """Docs."""
        return b * a

    async def coroutine(a):
        return a

    def generator(a):
        received = yield a
        return received

    async def async_generator(a):
        yield a
        yield trace.get_current_span().name

    async def drain(items):
        return [(item, trace.get_current_span().is_recording()) async for item in items]

    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    tools = {f: spanbrake.tool(f) for f in (plain, coroutine, generator, async_generator)}
    for function, tool in tools.items():
        assert inspect.signature(tool) == inspect.signature(function)
        assert (tool.__name__, tool.__doc__) == (function.__name__, function.__doc__)
        assert [is_kind(tool) for is_kind in kinds] == [is_kind(function) for is_kind in kinds]

    assert (tools[plain](2, b="y"), asyncio.run(tools[coroutine](1))) == ("yy", 1)
    items = tools[generator](1)
    assert next(items) == 1
    with pytest.raises(StopIteration, match="sent"):
        items.send("sent")
    seen = asyncio.run(drain(tools[async_generator](1)))
    assert seen == [(1, False), ("execute_tool async_generator", False)]
    assert len(traced.tools) == 4


def test_an_agent_generator_may_be_closed_by_another_task(traced, caplog):
    @spanbrake.agent("decorated")
    async def decorated():
        yield 1
        yield 2

    async def scoped():
        async with spanbrake.session("s"), spanbrake.agent("scoped"):
            yield 1
            yield 2

    async def main():
        for items in (decorated(), scoped()):
            await anext(items)
            await asyncio.create_task(items.aclose())
        with spanbrake.agent("later"):
            pass

    with caplog.at_level(logging.WARNING):
        asyncio.run(main())
    assert [span.parent for span in traced.agents] == [None, None, None]
    assert "session.id" not in traced.agents[2].attributes
    assert caplog.records == []


def test_methods_and_outer_decorators_are_respected(traced):
    def audited(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return "audited " + function(*args, **kwargs)

        return wrapper

    class Shop:
        @audited
        @spanbrake.tool
        def price(self, item: str) -> str:
            return item

    with spanbrake.agent("a") as run:
        (block,) = run.execute([use("price", item="tea")], [Shop().price])
    assert (block["content"], len(traced.tools)) == ("audited tea", 1)


class Order(pydantic.BaseModel):
    items: list[str]


def test_execute_converts_arguments_and_results_and_leaves_the_reply_alone(traced):
    def place(order: Order, notes: list):
        notes.append("changed")
        return {"count": len(order.items), "note": "תודה"}

    reply = [use("place", order={"items": ["tea"]}, notes=[])]
    with spanbrake.agent("a") as run:
        (block,) = run.execute(reply, {"place": place})
    assert block["content"] == '{"count":1,"note":"תודה"}'
    assert reply[0]["input"]["notes"] == []


def test_the_user_stays_out_of_headers_and_only_allowed_baggage_is_copied(api, traced):
    spanbrake.instrument(tracer_provider=traced.provider, baggage=["tenant"])
    incoming = baggage.set_baggage("tenant", "acme", baggage.set_baggage("cookie", "crumb"))
    api.script(says())
    token = context.attach(incoming)
    with spanbrake.session("s", user="user-4711"), spanbrake.agent("a"):
        api.client().messages.create(**REQUEST)
    context.detach(token)
    assert "user-4711" not in repr(api.headers)
    for span in traced.spans:
        assert span.attributes["spanbrake.metadata.tenant"] == "acme"
        assert "crumb" not in span.to_json()


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: spanbrake.agent(""), "name"),
        (lambda: spanbrake.agent(print), "name"),
        (lambda: spanbrake.agent("a", mode="observer"), "mode"),
        (lambda: spanbrake.agent("a", policy="deny"), "policy"),
        (lambda: spanbrake.agent("a", loops=spanbrake.LoopDetector), "loops"),
        (lambda: spanbrake.session(None), "id"),
        (lambda: spanbrake.tool("search"), "name="),
        (lambda: spanbrake.tool(timeout=0), "timeout"),
        (lambda: spanbrake.tool(approval="amount"), "approval"),
        (lambda: spanbrake.tool(approval=["amuont"])(lambda amount: 1), "amuont"),
        (lambda: spanbrake.instrument(capture="everything"), "capture"),
        (lambda: spanbrake.instrument(tracer_provider="global"), "tracer_provider"),
        (lambda: spanbrake.instrument(destinations=["langfuse"]), "LANGFUSE_PUBLIC_KEY"),
    ],
)
def test_a_bad_argument_fails_at_once_and_names_itself(mistake, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        mistake()


def test_execute_refuses_an_async_tool_before_any_tool_runs():
    async def later():
        return "x"

    with spanbrake.agent("a") as run, pytest.raises(TypeError, match="aexecute"):
        run.execute([use("len", obj="a"), use("later")], [len, later])
    assert run.tool_calls == 0
