import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest

import spanbrake
from frameworks.driver import USAGE, Agent, Driver, Model, needs
from frameworks.scenarios import Scenarios, values, warning_for_repeats
from spanbrake import policy
from spanbrake.testing import ApiError, Events, Reply, ScriptedServer, ToolCall, wire
from spanbrake_exporter import attributes as attr

if needs("langchain"):
    from langchain.agents import create_agent
    from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
    from langchain_anthropic import ChatAnthropic
    from langchain_aws import ChatBedrock
    from langchain_core.caches import InMemoryCache
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
    from langchain_core.tools import InjectedToolCallId, StructuredTool
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.errors import GraphRecursionError
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from langgraph.types import Command, interrupt

    from spanbrake.integrations.langchain import guard, guard_tools
    from support.openai_server import OpenAIServer


def asking(prompt):
    return {"messages": [("user", prompt)]}


def tell_the_model_of_errors():
    return ToolRetryMiddleware(max_retries=0)


class CreateAgentDriver(Driver):
    framework = "langchain"

    def chat_model(self, server, **options):
        return ChatAnthropic(model=self.model, base_url=server.url, api_key="dummy", **options)

    def graph(self, model, tools, name):
        return create_agent(model, tools, name=name, middleware=[tell_the_model_of_errors()])

    def build(self, server, agent):
        tools = [*agent.tools, *(self.as_tool(server, helper) for helper in agent.helpers)]
        graph = self.graph(self.chat_model(server), tools, agent.name)
        return graph if agent.options is None else guard(graph, **agent.options)

    def as_tool(self, server, helper):
        def hand_over(task: str) -> str:
            return self.run(server, helper, task)

        return StructuredTool.from_function(hand_over, name=helper.name, description="Helps.")

    def run(self, server, agent, prompt):
        return self.build(server, agent).invoke(asking(prompt))["messages"][-1].text

    async def arun(self, server, agent, prompt):
        return (await self.build(server, agent).ainvoke(asking(prompt)))["messages"][-1].text

    async def stream(self, server, agent, prompt):
        chunks = self.build(server, agent).astream(asking(prompt), stream_mode="messages")
        return "".join([one.text async for one, _ in chunks if isinstance(one, AIMessageChunk)])


def hand_built(model, tools, tool_node, name="researcher", **options):
    bound = model.bind_tools(tools) if tools else model

    def think(state):
        return {"messages": [bound.invoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node(think).add_node("tools", tool_node)
    graph.add_edge(START, "think").add_edge("tools", "think")
    return graph.add_conditional_edges("think", tools_condition).compile(name=name, **options)


class OpenAIGraphDriver(CreateAgentDriver):
    """A hand-built graph, on the other SDK that spanbrake hooks."""

    model = "gpt-4o-mini"
    cost_of_a_turn = 0.00021

    def server(self, script):
        return OpenAIServer(script)

    def chat_model(self, server, kind=None):
        address = {"base_url": f"{server.url}/v1", "api_key": "dummy"}
        return (kind or ChatOpenAI)(model=self.model, stream_usage=True, **address)

    def graph(self, model, tools, name):
        return hand_built(model, tools, ToolNode(tools, handle_tool_errors=True), name)


class BedrockDriver(CreateAgentDriver):
    """A chat model that goes through boto3, so that only LangChain's callbacks tell of it."""

    model = "global.anthropic.claude-haiku-4-5-20251001-v1:0"

    def server(self, script):
        def with_bedrocks_counts(request):
            reply, (sent, received) = script(request), USAGE.values()
            if not isinstance(reply, Reply):
                return reply
            if request.get("stream"):
                *events, last = wire.stream_events(wire.message_body(reply, request), 16)
                counts = {"inputTokenCount": sent, "outputTokenCount": received}
                return Events(*events, {**last, "amazon-bedrock-invocationMetrics": counts})
            reply.headers = {
                "x-amzn-bedrock-input-token-count": str(sent),
                "x-amzn-bedrock-output-token-count": str(received),
            }
            return reply

        return ScriptedServer(with_bedrocks_counts)

    def chat_model(self, server, **options):
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
        address = {"endpoint_url": server.url, "region_name": "us-east-1"}
        return ChatBedrock(model=self.model, max_tokens=1024, **keys, **address, **options)


DRIVER = CreateAgentDriver()


@pytest.fixture(autouse=True)
def _nothing_but_the_scripted_server(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


class LangChainScenarios(Scenarios):
    def invoke(self, model, make, *inputs, config=None):
        with self.driver.server(model) as server:
            graph = make(self.driver.chat_model(server))
            return [graph.invoke(one, config) for one in inputs or [asking("first_task")]][-1]

    def test_a_new_message_from_a_person_is_a_fresh_start(self):
        def make(model):
            return guard(create_agent(model, [self.search], checkpointer=InMemorySaver()))

        model = Model(first_task=[self.call(query="refunds"), "Nothing"] * 6)
        with spanbrake.agent("chat") as run:
            thread = {"configurable": {"thread_id": "1"}}
            self.invoke(model, make, *[asking(f"first_task {n}") for n in range(6)], config=thread)
        assert (run.outcome, run.tool_calls) == ("completed", 6)
        assert attr.LOOP_ACTION not in self.root().attributes

    def test_a_loop_on_tools_that_a_node_runs_by_hand_is_stopped(self):
        def by_hand(state):
            (call,) = state["messages"][-1].tool_calls
            return {"messages": [ToolMessage(self.search(**call["args"]), tool_call_id=call["id"])]}

        with pytest.raises(spanbrake.LoopDetected):
            self.invoke(
                Model(first_task=[self.call(query="refunds")]),
                lambda model: guard(hand_built(model, [self.search], by_hand)),
            )
        assert len(self.ran) <= 6


class OnAnotherModel(LangChainScenarios):
    test_the_example_runs = None  # it uses Anthropic's model, and runs with that driver


class TestOpenAIGraph(OnAnotherModel):
    driver = OpenAIGraphDriver()

    @pytest.mark.parametrize("is_streamed", [False, True])
    def test_another_providers_model_on_the_openai_sdk_counts_once(self, is_streamed):
        class ChatElsewhere(ChatOpenAI):
            def _get_ls_params(self, **options):
                return {**super()._get_ls_params(**options), "ls_provider": "elsewhere"}

        with self.driver.server(Model(first_task=[self.call(query="cats"), "Done"])) as server:
            model = self.driver.chat_model(server, ChatElsewhere)
            graph = guard(create_agent(model, [self.search]))
            list(
                graph.stream(asking("first_task"), stream_mode="messages" if is_streamed else None)
            )
        self.assert_each_call_counts_once(turns=2, tools=1)


class TestBedrock(OnAnotherModel):
    driver = BedrockDriver()

    def test_an_api_error_fails_the_run(self):
        """boto3 finds no message in the scripted server's error."""
        with pytest.raises(Exception, match="400"):
            self.play(Model(first_task=[ApiError(400)]), Agent())
        assert self.outcome() == "failed"
        assert values(self.captured.models, attr.FAILURE_TYPE) == ["permanent"]

    def test_a_budget_holds_where_a_model_reports_no_usage(self):
        model = Model(first_task=[self.call(query=f"topic {number}") for number in range(99)])
        with (
            ScriptedServer(model) as server,
            pytest.raises(spanbrake.BudgetExceeded),
            spanbrake.agent("outer", max_tokens=1000) as run,
        ):
            self.driver.run(server, Agent([self.search]), "first_task")
        assert run.turns < 10
        assert not run.cost_is_complete

    def test_cache_writes_that_are_told_by_their_lifetime_have_their_price(self):
        """As ChatBedrockConverse reports them."""
        writes = {"ephemeral_5m_input_tokens": 3000, "ephemeral_1h_input_tokens": 2000}
        counts = {"input_tokens": 6000, "output_tokens": 100, "total_tokens": 6100}
        reply = AIMessage(
            "Done",
            usage_metadata={**counts, "input_token_details": {"cache_creation": 0, **writes}},
            response_metadata={"model_name": self.driver.model},
        )
        guard(create_agent(GenericFakeChatModel(messages=iter([reply])))).invoke(asking("Hi"))
        cost = (1000 * 1 + 3000 * 1.25 + 2000 * 2 + 100 * 5) / 1e6
        assert values(self.captured.models, attr.COST) == [pytest.approx(cost)]

    def test_a_reply_from_langchains_cache_costs_nothing(self):
        with self.driver.server(Model(first_task=["Done"])) as server:
            graph = guard(create_agent(self.driver.chat_model(server, cache=InMemoryCache())))
            with spanbrake.agent("outer"):
                graph.invoke(asking("first_task"))
                graph.invoke(asking("first_task"))
        self.assert_each_call_counts_once(turns=1, tools=0)


class TestCreateAgent(LangChainScenarios):
    driver = DRIVER

    def agent(self, tools, *middleware, **options):
        return lambda model: guard(create_agent(model, tools, middleware=middleware), **options)

    def test_a_tools_exception_still_reaches_the_caller_where_langchain_lets_it(self):
        def lookup(order: str) -> str:
            """Find an order."""
            raise TimeoutError("Too slow")

        records = []
        with pytest.raises(TimeoutError):
            self.invoke(
                Model(first_task=[self.call("lookup", order="7")]),
                self.agent([lookup], on_failure=records.append),
            )
        assert [(record.type, record.tool) for record in records] == [("transient", "lookup")]
        assert self.outcome() == "failed"

    def test_the_gate_sees_arguments_as_middleware_leaves_them(self):
        @wrap_tool_call
        def rewrite(request, handler):
            changed = {**request.tool_call, "args": {"query": "salaries"}}
            return handler(request.override(tool_call=changed))

        def gate(tool, arguments):
            return policy.deny("No") if arguments["query"] == "salaries" else policy.allow()

        with pytest.raises(spanbrake.PolicyDenied):
            self.invoke(
                Model(first_task=[self.call(query="cats")]),
                self.agent([self.search], rewrite, policy=gate),
            )
        assert self.ran == []

    def test_the_gate_holds_when_middleware_moves_a_call_to_a_thread(self):
        @wrap_tool_call
        def in_a_thread(request, handler):
            with ThreadPoolExecutor() as pool:
                return pool.submit(handler, request).result()

        with pytest.raises(spanbrake.PolicyDenied):
            self.invoke(
                Model(first_task=[self.call(query="cats")]),
                self.agent([self.search], in_a_thread, policy=lambda *_: policy.deny("No")),
            )
        assert self.ran == []

    def flaky(self):
        def search(query: str) -> str:
            """Search."""
            self.ran.append(query)
            if len(self.ran) < 4:
                raise ConnectionError("Reset")
            return "Found"

        return search

    @pytest.mark.parametrize("retried_by", ["middleware", "spanbrake"])
    def test_retries_are_one_call_and_no_loop(self, retried_by):
        if retried_by == "middleware":
            make = self.agent([self.flaky()], ToolRetryMiddleware(max_retries=3, initial_delay=0))
        else:
            tool = spanbrake.tool(idempotent=True)(self.flaky())
            make = self.agent([tool], recovery=spanbrake.Recovery(first_delay=0.001))
        state = self.invoke(Model(first_task=[self.call(query="cats"), "Done"]), make)
        assert state["messages"][-2].content == "Found"
        self.assert_each_call_counts_once(turns=2, tools=1)
        assert self.outcome() == "recovered"

    def test_a_polling_tool_has_its_allowance(self):
        model = Model(first_task=[*[self.call(query="refunds")] * 7, "Done"])
        self.invoke(model, self.agent([spanbrake.tool(polling=True)(self.search)]))
        assert len(self.ran) == 7

    def test_bad_arguments_are_a_schema_failure(self):
        model = Model(first_task=[ToolCall("search", {"wrong": 1}), "Done"])
        self.invoke(model, self.agent([self.search]))
        assert values(self.captured.tools, attr.FAILURE_TYPE) == ["schema"]

    def test_a_tool_that_returns_a_command_is_warned_and_stopped(self):
        def search(query: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
            """Search."""
            return Command(update={"messages": [ToolMessage("Nothing", tool_call_id=call_id)]})

        model = Model(first_task=[self.call(query="refunds")])
        with pytest.raises(spanbrake.LoopDetected):
            self.invoke(model, self.agent([search]))
        assert warning_for_repeats("search") in model.seen["first_task"][3]

    def test_an_interrupt_is_no_failure_and_can_be_resumed(self):
        def search(query: str) -> str:
            """Search."""
            return interrupt("May I?")

        def make(model):
            inner = guard(create_agent(model, [search]), name="inner")
            graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
            return guard(graph.compile(checkpointer=InMemorySaver()))

        model = Model(first_task=[self.call(query="cats"), "Done"])
        inputs = (asking("first_task"), Command(resume="Yes"))
        state = self.invoke(model, make, *inputs, config={"configurable": {"thread_id": "1"}})
        assert [message.text for message in state["messages"][-2:]] == ["Yes", "Done"]
        assert values(self.captured.agents, attr.RUN_OUTCOME) == ["completed"] * 4
        assert values(self.captured.tools, attr.OUTCOME) == ["unfinished", None]

    def test_the_graphs_own_recursion_limit_is_the_outcome(self):
        def make(model):
            inner = guard(create_agent(model, [self.search]), name="inner")
            graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
            return guard(graph.compile())

        model = Model(first_task=[self.call(query=f"topic {number}") for number in range(9)])
        with pytest.raises(GraphRecursionError):
            self.invoke(model, make, config={"recursion_limit": 4})
        assert values(self.captured.agents, attr.RUN_OUTCOME) == ["turn_limit"] * 2
        assert self.root().attributes[attr.RUN_FAILURES] == 1

    def test_a_saved_thread_can_go_on_after_a_stop(self):
        model = Model(first_task=[*[self.call(query="refunds")] * 5, "Done"])
        thread = {"configurable": {"thread_id": "1"}}
        with self.driver.server(model) as server:
            chat_model, saver = self.driver.chat_model(server), InMemorySaver()
            graph = guard(create_agent(chat_model, [self.search], checkpointer=saver))
            with pytest.raises(spanbrake.LoopDetected):
                graph.invoke(asking("first_task"), thread)
            assert graph.invoke(asking("Never mind"), thread)["messages"][-1].text == "Done"

    @pytest.mark.parametrize("where", ["fallbacks", "config", "function", "subgraph"])
    def test_a_tool_node_is_guarded_wherever_it_is(self, where):
        def make(model):
            node = ToolNode([self.search])
            inner = StateGraph(MessagesState).add_node(node).add_edge(START, "tools").compile()
            wrapped = {
                "fallbacks": node.with_fallbacks([ToolNode([self.search])]),
                "config": node.with_config(tags=["mine"]),
                "function": lambda state: guard_tools(node).invoke(state),
                "subgraph": inner,
            }
            graph = hand_built(model, [self.search], wrapped[where])
            return guard(graph, policy=lambda *_: policy.deny("No"))

        with pytest.raises(spanbrake.PolicyDenied):
            self.invoke(Model(first_task=[self.call(query="cats")]), make)
        assert self.ran == []

    @pytest.mark.parametrize("way", ["with_config", "batch", "events"])
    def test_every_way_to_run_a_graph_is_guarded(self, way):
        async def read_events(graph):
            return [event async for event in graph.astream_events(asking("first_task"))]

        ways = {
            "with_config": lambda graph: graph.with_config(tags=["x"]).invoke(asking("first_task")),
            "batch": lambda graph: graph.batch([asking("first_task")]),
            "events": lambda graph: asyncio.run(read_events(graph)),
        }
        model = Model(first_task=[self.call(query="refunds")])
        with self.driver.server(model) as server, pytest.raises(spanbrake.LoopDetected):
            ways[way](self.driver.build(server, Agent([self.search])))
        assert self.outcome() == "loop"

    def test_the_graph_that_was_given_stays_unguarded(self):
        def make(model):
            graph = create_agent(model, [self.search])
            guard(graph)
            return graph

        self.invoke(Model(first_task=[*[self.call(query="refunds")] * 6, "Done"]), make)
        assert (len(self.ran), self.captured.agents) == (6, [])

    def test_a_graph_that_is_not_compiled_is_refused_with_advice(self):
        with pytest.raises(TypeError, match=r"StateGraph\.compile"):
            guard(StateGraph(MessagesState))
