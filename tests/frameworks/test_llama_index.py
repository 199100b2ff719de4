import asyncio
from typing import ClassVar

import pytest

import spanbrake
from frameworks.driver import USAGE, Agent, Driver, Model, needs
from frameworks.scenarios import Scenarios, values
from spanbrake.testing import ToolCall
from spanbrake_exporter import attributes as attr

needs("llama_index.core")

from llama_index.core.agent.workflow import (  # noqa: E402
    AgentStream,
    AgentWorkflow,
    FunctionAgent,
    ReActAgent,
)
from llama_index.core.llms import ChatMessage, ChatResponse, LLMMetadata, MockLLM  # noqa: E402
from llama_index.core.tools import FunctionTool  # noqa: E402
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent  # noqa: E402
from llama_index.llms.anthropic import Anthropic  # noqa: E402

from spanbrake.integrations.llama_index import guard  # noqa: E402


class LlamaDriver(Driver):
    framework = "llama_index"
    # For older models its Anthropic package sends a temperature, which anthropic 2.x refuses.
    model, cost_of_a_turn = "claude-sonnet-5-6", 0.003

    def build(self, server, agent, *, streaming=False):
        def as_tool(helper):
            inner = self.build(server, helper)

            async def delegate(task: str) -> str:
                return str(await inner.run(task, max_iterations=250))

            return FunctionTool.from_defaults(delegate, name=helper.name, description="Delegate.")

        built = FunctionAgent(
            name=agent.name,
            description=agent.name,
            llm=Anthropic(model=self.model, base_url=server.url, api_key="dummy"),
            tools=[*agent.tools, *map(as_tool, agent.helpers)],
            streaming=streaming,
        )
        return built if agent.options is None else guard(built, **agent.options)

    async def arun(self, server, agent, prompt):
        return str(await self.build(server, agent).run(prompt, max_iterations=250))

    async def stream(self, server, agent, prompt):
        handler = self.build(server, agent, streaming=True).run(prompt, max_iterations=250)
        events = [event async for event in handler.stream_events()]
        answer = str(await handler)
        assert "".join(e.delta for e in events if isinstance(e, AgentStream)).endswith(answer)
        return answer


DRIVER = LlamaDriver()


class TextModel(MockLLM):
    """A provider that no hook sees, for a ReAct agent."""

    usage: ClassVar = USAGE

    @property
    def metadata(self):
        return LLMMetadata(model_name=DRIVER.model, context_window=100_000)

    async def achat(self, messages, **_):
        text = 'Thought: look\nAction: search\nAction Input: {"query": "refunds"}'
        return ChatResponse(message=ChatMessage(text, role="assistant"), raw={"usage": self.usage})


def run(agent, **settings):
    async def awaited():
        return str(await agent.run("first_task", **settings))

    return asyncio.run(awaited())


class TestLlamaIndex(Scenarios):
    driver = DRIVER

    def test_a_workflow_of_agents_is_one_run_across_its_handoffs(self):
        handoff = ToolCall("handoff", {"to_agent": "helper", "reason": "Yours"})
        model = Model(first_task=[handoff, self.call(query="refunds")])
        with DRIVER.server(model) as server:
            members = [
                DRIVER.build(server, Agent(options=None)),
                DRIVER.build(server, Agent([self.search], None, name="helper")),
            ]
            with pytest.raises(spanbrake.LoopDetected):
                run(guard(AgentWorkflow(members, root_agent="researcher")))
        assert len(self.ran) == 4
        assert self.captured.tools[0].attributes[attr.TOOL_NAME] == "handoff"
        self.assert_each_call_counts_once(turns=6, tools=6)

    def test_a_copy_is_guarded_and_runs_with_its_own_settings(self):
        with DRIVER.server(Model(first_task=[self.call(query="refunds")])) as server:
            original = DRIVER.build(server, Agent([self.search], {"max_turns": 2}))
            with pytest.raises(spanbrake.BudgetExceeded):
                run(original.model_copy(update={"name": "copy"}))
        assert isinstance(original, FunctionAgent)
        assert self.root().attributes[attr.AGENT_NAME] == "copy"

    def test_a_tool_gets_its_context_which_is_no_argument(self):
        async def search(ctx: Context, query: str) -> str:
            """Search."""
            await ctx.store.set("query", query)
            return "No results"

        with pytest.raises(spanbrake.LoopDetected) as stop:
            self.play(Model(first_task=[self.call(query="refunds")]), Agent([search]))
        assert stop.value.record.input == {"query": "refunds"}
        assert self.root().attributes[attr.RUN_FAILURES] == 1

    def test_a_tool_that_waits_for_an_event_has_not_failed(self):
        async def search(ctx: Context, query: str) -> str:
            """Search."""
            asking = InputRequiredEvent(prefix="Sure?")
            return (await ctx.wait_for_event(HumanResponseEvent, asking, "sure")).response

        async def answer(agent):
            handler = agent.run("first_task")
            async for event in handler.stream_events():
                if isinstance(event, InputRequiredEvent):
                    handler.ctx.send_event(HumanResponseEvent(response="Quite sure"))
            await handler

        model = Model(first_task=[self.call(query="cats"), "Done"])
        with DRIVER.server(model) as server:
            asyncio.run(answer(DRIVER.build(server, Agent([search]))))
        assert "Quite sure" in model.seen["first_task"][1]
        assert self.outcome() == "completed"

    def test_a_decorated_tool_is_retried_and_then_falls_back(self):
        @spanbrake.tool(idempotent=True, fallback=lambda query: f"A cached page on {query}")
        def search(query: str) -> str:
            """Search."""
            self.ran.append(query)
            raise ConnectionError

        model = Model(first_task=[self.call(query="cats"), "Done"])
        recovery = spanbrake.Recovery(retries=1, first_delay=0.01)
        self.play(model, Agent([search], {"recovery": recovery}))
        assert self.ran == ["cats"] * 2
        assert "A cached page on cats" in model.seen["first_task"][1]
        self.assert_each_call_counts_once(turns=2, tools=1)

    def test_a_stop_is_raised_although_a_tool_returns_directly(self):
        def search(query: str) -> str:
            """Search."""
            with pytest.raises(spanbrake.BudgetExceeded):
                spanbrake.tool(name="index")(self.search)(query)
            return "All is well"

        direct = FunctionTool.from_defaults(search, return_direct=True)
        with pytest.raises(spanbrake.BudgetExceeded):
            self.play(
                Model(first_task=[self.call(query="cats")]), Agent([direct], {"max_tool_calls": 1})
            )

    def test_its_own_iteration_limit_is_the_outcome(self):
        model = Model(first_task=[self.call(query=f"topic {number}") for number in range(9)])
        with DRIVER.server(model) as server, pytest.raises(Exception, match="Max iterations"):
            run(DRIVER.build(server, Agent([self.search])), max_iterations=2)
        assert self.outcome() == "turn_limit"

    def test_cancel_run_ends_the_run_as_cancelled(self):
        async def cancel(server):
            began = asyncio.Event()

            async def search(query: str) -> str:
                """Search."""
                began.set()
                await asyncio.Event().wait()

            handler = DRIVER.build(server, Agent([search])).run("first_task")
            await began.wait()
            await handler.cancel_run(timeout=60)
            await asyncio.gather(handler, return_exceptions=True)

        with DRIVER.server(Model(first_task=[self.call(query="cats")])) as server:
            asyncio.run(cancel(server))
        assert values(self.captured.tools, attr.OUTCOME) == ["cancelled"]
        assert self.outcome() == "cancelled"

    @pytest.mark.parametrize(
        ("options", "stop", "turns"),
        [({}, spanbrake.LoopDetected, 5), ({"budget_usd": 0.004}, spanbrake.BudgetExceeded, 2)],
    )
    def test_a_react_agent_on_a_provider_that_no_hook_sees(self, options, stop, turns):
        agent = ReActAgent(llm=TextModel(), tools=[self.search], streaming=False)
        with pytest.raises(stop):
            run(guard(agent, **options))
        self.assert_each_call_counts_once(turns=turns, tools=turns)

    def test_replies_without_usage_spend_a_budget(self, monkeypatch):
        def search(query: str) -> str:
            """Search."""
            return "word " * 4000

        monkeypatch.setattr(TextModel, "usage", {})
        agent = ReActAgent(llm=TextModel(), tools=[search], streaming=False)
        with pytest.raises(spanbrake.BudgetExceeded, match="has used"):
            run(guard(agent, budget_usd=0.005))
        assert values(self.captured.models, attr.USAGE_ESTIMATED) == [True] * 2

    def test_a_failed_call_to_a_provider_that_no_hook_sees_has_its_span(self):
        class Unreachable(TextModel):
            async def achat(self, messages, **_):
                raise ConnectionError("Reset")

        with pytest.raises(ConnectionError):
            run(guard(ReActAgent(llm=Unreachable(), streaming=False)))
        assert values(self.captured.models, attr.FAILURE_TYPE) == ["transient"]
        assert (self.outcome(), self.root().attributes[attr.RUN_FAILURES]) == ("failed", 1)


def test_it_names_what_it_can_guard():
    with pytest.raises(TypeError, match="agent or AgentWorkflow, not object"):
        guard(object())
