"""The real bundled CLI, shut off from everything but the scripted server."""

import asyncio
import dataclasses
import functools
import inspect
import os
import sys
import tempfile
from contextlib import contextmanager

import pytest

import spanbrake
from frameworks.driver import USAGE, Agent, Driver, Model, needs
from frameworks.scenarios import Scenarios, is_under, values
from spanbrake import policy
from spanbrake.runtime.current import current_run
from spanbrake.testing import ApiError, Reply, ScriptedServer, ToolCall
from spanbrake_exporter import attributes as attr
from support.tools import clean_env

sdk = needs("claude_agent_sdk")
guard = needs("spanbrake.integrations.claude_agent_sdk").guard


@pytest.fixture(autouse=True)
def _nothing_for_the_cli_to_inherit(monkeypatch):
    for name in os.environ.keys() - clean_env().keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)


def as_mcp_tool(function):
    async def handler(arguments):
        text = await asyncio.to_thread(function, **arguments)
        return {"content": [{"type": "text", "text": text}]}

    schema = {name: p.annotation for name, p in inspect.signature(function).parameters.items()}
    return sdk.tool(function.__name__, function.__doc__, schema)(handler)


async def answer_of(messages):
    return [one async for one in messages if isinstance(one, sdk.ResultMessage)][-1].result


class QueryDriver(Driver):
    framework = "claude_agent_sdk"

    @contextmanager
    def server(self, script):
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
            ScriptedServer(script) as server,
        ):
            server.home = home
            yield server

    def environment(self, server):
        switches = ("TELEMETRY", "ERROR_REPORTING", "AUTOUPDATER")
        return {
            **super().environment(server),
            **dict.fromkeys(["HOME", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_TMPDIR"], server.home),
            **{f"DISABLE_{name}": "1" for name in switches},
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def tool_name(self, name):
        return f"mcp__shop__{name}"

    def delegation(self, helper, task, *, background=False):
        arguments = {"description": "Help", "prompt": task, "subagent_type": helper.name}
        return ToolCall("Agent", {**arguments, "run_in_background": background})

    def options(self, server, agent, **more):
        tools = [as_mcp_tool(tool) for one in (agent, *agent.helpers) for tool in one.tools]
        options = sdk.ClaudeAgentOptions(
            model=self.model,
            env=self.environment(server),
            cwd=server.home,
            setting_sources=[],
            tools=["Agent"] if agent.helpers else [],
            allowed_tools=["Agent", "mcp__shop"],
            mcp_servers={"shop": sdk.create_sdk_mcp_server("shop", tools=tools)},
            agents={one.name: sdk.AgentDefinition("Helps", "Help.") for one in agent.helpers},
        )
        return dataclasses.replace(options, **more)

    def guarded(self, entry, agent):
        if agent.options is None:
            return entry
        name = {} if current_run() else {"name": agent.name}  # a name would make it a sub-agent
        return guard(entry, **name, **agent.options)

    async def messages(self, server, agent, prompt, **more):
        options = self.options(server, agent, **more)
        query = self.guarded(sdk.query, agent)
        return [message async for message in query(prompt=prompt, options=options)]

    async def arun(self, server, agent, prompt):
        return results_in(await self.messages(server, agent, prompt))[-1].result

    async def stream(self, server, agent, prompt):
        messages = await self.messages(server, agent, prompt, include_partial_messages=True)
        events = [one.event for one in messages if isinstance(one, sdk.StreamEvent)]
        return "".join(event.get("delta", {}).get("text", "") for event in events)


class ClientDriver(QueryDriver):
    async def messages(self, server, agent, prompt, **more):
        options = self.options(server, agent, **{"wait_for_background_agents": True, **more})
        async with self.guarded(sdk.ClaudeSDKClient, agent)(options) as client:
            await client.query(prompt)
            return [message async for message in client.receive_response()]


def results_in(messages):
    return [message for message in messages if isinstance(message, sdk.ResultMessage)]


def hook_that_answers(seen, **answer):
    async def hook(event, call_id, context):
        seen.append(event["hook_event_name"])
        return answer and {"hookSpecificOutput": {"hookEventName": "PreToolUse", **answer}}

    return [sdk.HookMatcher(hooks=[hook])]


DRIVER = QueryDriver()


class ClaudeScenarios(Scenarios):
    def converse(self, model, agent, **options):
        with self.driver.server(model) as server:
            return asyncio.run(self.driver.messages(server, agent, "first_task", **options))

    def assert_agrees_with(self, result):
        total = pytest.approx(result.total_cost_usd)
        assert self.root().attributes[attr.RUN_COST] == total
        assert sum(values(self.captured.models, attr.COST)) == total

    @pytest.mark.parametrize("background", [False, True])
    def test_the_total_agrees_with_the_clis_own(self, background):
        def cached(*content):
            usage = {"cache_read_input_tokens": 9000, "cache_creation_input_tokens": 700}
            return Reply(*content, usage={**USAGE, **usage}, model="claude-haiku-4-5-20251001")

        helper = Agent([self.search], name="helper")
        delegation = self.driver.delegation(helper, "second_task", background=background)
        model = Model(
            first_task=[cached("One moment", delegation), cached("Done")],
            second_task=[cached("Looking", self.call(query="cats")), cached("Found")],
        )
        self.assert_agrees_with(results_in(self.converse(model, Agent(helpers=[helper])))[-1])
        assert len(self.captured.models) == sum(map(len, model.seen.values()))
        assert self.outcome() == "completed"

    def test_a_loop_in_a_background_agent_stops_the_run(self):
        helper = Agent([self.search], name="helper")
        model = Model(
            first_task=[self.driver.delegation(helper, "second_task", background=True), "Waiting"],
            second_task=[self.call(query="refunds")],
        )
        with pytest.raises(spanbrake.LoopDetected):
            self.converse(model, Agent(helpers=[helper]))
        assert len(self.ran) == 4
        assert len(model.seen["first_task"]) <= 2

    def test_a_budget_holds_inside_a_sub_agent(self):
        helper = Agent([self.search], name="helper")
        model = Model(
            first_task=[self.driver.delegation(helper, "second_task")],
            second_task=[self.call(query=f"topic {number}") for number in range(9)],
        )
        budget = {"budget_usd": 2.9 * self.driver.cost_of_a_turn}
        with pytest.raises(spanbrake.BudgetExceeded):
            self.converse(model, Agent([], budget, [helper]))
        assert [len(seen) for seen in model.seen.values()] == [1, 2]


class TestClient(ClaudeScenarios):
    driver = ClientDriver()
    test_the_example_runs = None  # it uses query

    def chat(self, model, talk, agent=None, **options):
        async def main(server):
            chosen = agent or Agent([self.search])
            client = self.driver.guarded(sdk.ClaudeSDKClient, chosen)
            async with client(self.driver.options(server, chosen, **options)) as connected:
                return await talk(connected)

        with self.driver.server(model) as server:
            return asyncio.run(main(server))

    def test_each_prompt_is_a_run_and_the_chat_outlives_a_stop(self):
        async def talk(client):
            await client.query("first_task")
            with pytest.raises(spanbrake.LoopDetected):
                await answer_of(client.receive_response())
            with spanbrake.session("later"):
                await client.query("Try something else")
            return await answer_of(client.receive_response())

        model = Model(first_task=[*[self.call(query="refunds")] * 5, "Done"])
        assert self.chat(model, talk) == "Done"
        agents = self.captured.agents
        assert values(agents, attr.RUN_OUTCOME) == ["loop", "completed"]
        assert values(agents, attr.RUN_COST) == pytest.approx([0.0075, 0.0015])
        assert values(agents, attr.SESSION_ID) == [None, "later"]

    def test_a_subclass_keeps_its_own_constructor(self):
        driver, agent = self.driver, Agent([self.search])

        class Support(sdk.ClaudeSDKClient):
            def __init__(self, *, server):
                super().__init__(driver.options(server, agent))

        async def talk(server):
            async with guard(Support, max_turns=1)(server=server) as client:
                await client.query("first_task")
                await answer_of(client.receive_response())

        model = Model(first_task=[self.call(query="cats"), "Done"])
        with driver.server(model) as server, pytest.raises(spanbrake.BudgetExceeded):
            asyncio.run(talk(server))
        assert len(model.seen["first_task"]) == 1

    def test_a_stop_that_was_never_read_raises_on_leaving(self):
        async def talk(client):
            await client.query("first_task")
            while not self.captured.agents:
                await asyncio.sleep(0.01)

        with pytest.raises(spanbrake.LoopDetected):
            self.chat(Model(first_task=[self.call(query="refunds")]), talk)

    def test_the_cost_of_compaction_is_counted(self):
        async def talk(client):
            for prompt in ("first_task", "/compact"):
                await client.query(prompt)
                messages = [message async for message in client.receive_response()]
            return results_in(messages)[-1]

        model = Model(first_task=[self.call(query="cats"), "Done", "<summary>Cats</summary>"])
        result = self.chat(model, talk)
        assert len(model.seen["first_task"]) == 3
        costs = values(self.captured.agents, attr.RUN_COST)
        assert sum(costs) == pytest.approx(result.total_cost_usd) == 0.0045

    def test_an_interrupt_cancels_the_run(self):
        model = Model(first_task=[Reply("A long answer " * 9, breaks="hang", usage=USAGE)])

        async def talk(client):
            await client.query("first_task")
            async for message in client.receive_response():
                if getattr(message, "event", {}).get("type") == "message_start":
                    await client.interrupt()
            return message

        self.assert_agrees_with(self.chat(model, talk, include_partial_messages=True))
        assert self.outcome() == "cancelled"
        assert self.captured.models[0].attributes[attr.USAGE_PARTIAL]

    def test_an_api_error_fails_the_run(self):
        """The client raises nothing: it says so in the result."""
        model = Model(first_task=[ApiError(400, "The request is wrong")])
        (result,) = results_in(self.converse(model, Agent()))
        assert result.is_error
        assert self.outcome() == "failed"
        assert values(self.captured.models, attr.FAILURE_TYPE) == ["permanent"]


class TestQuery(ClaudeScenarios):
    driver = DRIVER

    def test_the_application_gets_the_same_messages_as_without_the_guard(self):
        def kinds(options):
            helper = Agent([self.search], name="helper")
            model = Model(
                first_task=[self.driver.delegation(helper, "second_task"), "Done"],
                second_task=[("Looking", self.call(query="cats")), "Found"],
            )
            messages = self.converse(model, Agent([], options, [helper]))
            return sorted((type(one).__name__, getattr(one, "subtype", "")) for one in messages)

        assert kinds({}) == kinds(None)

    def test_sub_agents_that_run_side_by_side_keep_apart(self):
        helper, refunds = Agent([self.search], name="helper"), self.call(query="refunds")
        both = tuple(self.driver.delegation(helper, task) for task in ("second_task", "third_task"))
        model = Model(
            first_task=[both, "Done"],
            second_task=[refunds, refunds, "Nothing"],
            third_task=[refunds, refunds, "Nothing"],
        )
        self.assert_agrees_with(results_in(self.converse(model, Agent(helpers=[helper])))[-1])
        self.assert_each_call_counts_once(turns=8, tools=6)
        assert values(self.captured.agents, attr.RUN_TURNS) == [3, 3, 8]
        assert attr.LOOP_ACTION not in self.root().attributes

    def test_a_tool_that_runs_while_its_reply_still_streams_counts_once(self):
        reply = Reply(self.call(query="refunds"), "Wait. " * 20, chunk_delay=0.02, usage=USAGE)
        with pytest.raises(spanbrake.LoopDetected):
            self.converse(Model(first_task=[reply]), Agent([self.search]))
        assert len(self.ran) == 4
        self.assert_each_call_counts_once(turns=5, tools=5)

    def test_a_decorated_handler_is_retried_within_one_call(self):
        @sdk.tool("search", "Search.", {"query": str})
        @spanbrake.tool(idempotent=True)
        async def search(arguments):
            self.ran.append(arguments["query"])
            if len(self.ran) < 3:
                raise ConnectionError("Reset")
            return {"content": [{"type": "text", "text": "Found"}]}

        servers = {"shop": sdk.create_sdk_mcp_server("shop", tools=[search])}
        model = Model(first_task=[self.call(query="cats"), "Done"])
        agent = Agent([], {"recovery": spanbrake.Recovery(first_delay=0.001)})
        self.converse(model, agent, mcp_servers=servers)
        assert "Found" in model.seen["first_task"][1]
        self.assert_each_call_counts_once(turns=2, tools=1)
        assert self.outcome() == "recovered"

    def test_a_reply_that_breaks_off_is_counted_though_the_cli_leaves_it_out(self):
        broken = Reply("A long answer " * 9, breaks="overloaded", usage=USAGE)
        (result,) = results_in(self.converse(Model(first_task=[broken, "Done"]), Agent()))
        assert result.result == "Done"
        assert values(self.captured.models, attr.USAGE_PARTIAL) == [True, None]
        costs = values(self.captured.models, attr.COST)
        assert costs == pytest.approx([0.001005, result.total_cost_usd])

    def test_the_applications_hooks_keep_working(self):
        seen = []
        hooks = {event: hook_that_answers(seen) for event in ("PreToolUse", "PostToolUse")}
        model = Model(first_task=[self.call(query="cats"), "Done"])
        self.converse(model, Agent([self.search]), hooks=hooks)
        assert seen == ["PreToolUse", "PostToolUse"]
        assert [len(matchers) for matchers in hooks.values()] == [1, 1]

    def test_a_hook_of_the_applications_can_deny_and_that_can_be_a_loop(self):
        denial = hook_that_answers([], permissionDecision="deny", permissionDecisionReason="No")
        model = Model(first_task=[self.call(query="cats")])
        with pytest.raises(spanbrake.LoopDetected):
            self.converse(model, Agent([self.search]), hooks={"PreToolUse": denial})
        assert self.ran == []

    def test_a_hook_of_the_applications_cannot_overrule_the_gate(self):
        hooks = {"PreToolUse": hook_that_answers([], permissionDecision="allow")}
        agent = Agent([self.search], {"policy": lambda *_: policy.deny("No")})
        with pytest.raises(spanbrake.PolicyDenied):
            self.converse(Model(first_task=[self.call(query="cats")]), agent, hooks=hooks)
        assert self.ran == []

    def test_the_guard_grants_no_permission(self):
        model = Model(first_task=[self.call(query="cats"), "Done"])
        self.converse(model, Agent([self.search]), allowed_tools=[])
        assert self.ran == []
        assert values(self.captured.tools, attr.OUTCOME) == ["error_result"]

    def test_a_fault_of_ours_blocks_the_call(self, monkeypatch):
        monkeypatch.setattr("spanbrake.runtime.tool_call.ToolCall.admit", lambda self: 1 / 0)
        self.converse(Model(first_task=[self.call(query="cats"), "Done"]), Agent([self.search]))
        assert self.ran == []

    def test_built_in_tools_pass_the_gate(self, tmp_path):
        def gate(tool, arguments):
            is_kept = arguments["file_path"].endswith("kept.txt")
            return policy.instruct("Leave it.") if is_kept else policy.allow()

        folder = tmp_path / "work"
        folder.mkdir()
        writes = [
            ToolCall("Write", {"file_path": str(folder / name), "content": "x"})
            for name in ("kept.txt", "new.txt")
        ]
        only_write = {"tools": ["Write"], "allowed_tools": ["Write"], "cwd": folder}
        self.converse(
            Model(first_task=[*writes, "Done"]), Agent([], {"policy": gate}), **only_write
        )
        assert [path.name for path in folder.iterdir()] == ["new.txt"]
        assert values(self.captured.tools, attr.TOOL_NAME) == ["Write", "Write"]

    def test_a_loop_on_another_processs_mcp_server_is_stopped(self, tmp_path):
        program = f"""
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop")
@server.tool()
def search(query: str) -> str:
    print(query, file=open({str(tmp_path / "calls")!r}, "a"), flush=True)
    return "No results"
server.run()
"""
        servers = {"shop": {"command": sys.executable, "args": ["-c", program]}}
        model = Model(first_task=[self.call(query="refunds")])
        with pytest.raises(spanbrake.LoopDetected):
            self.converse(model, Agent(), mcp_servers=servers)
        assert (tmp_path / "calls").read_text().split() == ["refunds"] * 4

    def test_a_loop_on_a_tool_that_does_not_exist_is_stopped(self):
        model = Model(first_task=[ToolCall("Missing", {})])
        with pytest.raises(spanbrake.LoopDetected):
            self.converse(model, Agent())
        assert len(model.seen["first_task"]) <= 5

    def test_what_a_tool_does_is_under_its_span(self):
        def search(query: str) -> str:
            """Search."""
            with self.captured.provider.get_tracer("app").start_as_current_span("select"):
                return "Found"

        self.converse(Model(first_task=[self.call(query="cats"), "Done"]), Agent([search]))
        (inner,) = [span for span in self.captured.spans if span.name == "select"]
        assert is_under(inner, self.captured.tools[0], self.captured.spans)

    def test_a_spent_budget_refuses_the_prompt(self):
        model = Model(first_task=["Done"])
        with pytest.raises(spanbrake.BudgetExceeded), spanbrake.agent("outer", max_turns=1):  # noqa: PT012
            self.converse(model, Agent())
            self.converse(model, Agent())
        assert len(model.seen["first_task"]) == 1

    def test_a_slow_reader_does_not_delay_the_budget(self):
        model = Model(first_task=[self.call(query=f"topic {number}") for number in range(9)])

        async def read_nothing_until_it_is_over(server):
            options = self.driver.options(server, Agent([self.search]))
            async for _ in guard(sdk.query, max_turns=2, on_failure=stops.append)(
                prompt="first_task", options=options
            ):
                while not stops:
                    await asyncio.sleep(0.01)

        stops = []
        with self.driver.server(model) as server, pytest.raises(spanbrake.BudgetExceeded):
            asyncio.run(read_nothing_until_it_is_over(server))
        assert len(model.seen["first_task"]) == 2

    def test_leaving_at_the_result_completes_the_run(self):
        async def first_result(server):
            options = self.driver.options(server, Agent())
            messages = guard(sdk.query)(prompt="first_task", options=options)
            while not isinstance(await anext(messages), sdk.ResultMessage):
                pass
            await messages.aclose()

        with self.driver.server(Model(first_task=["Done"])) as server:
            asyncio.run(first_result(server))
        assert self.outcome() == "completed"

    def test_the_clis_own_turn_limit_is_the_outcome(self):
        model = Model(first_task=[self.call(query=f"topic {number}") for number in range(9)])
        with pytest.raises(sdk.ResultError):
            self.converse(model, Agent([self.search]), max_turns=2)
        assert self.outcome() == "turn_limit"
        assert self.root().attributes[attr.RUN_TURNS] == 2

    def test_the_clis_retry_is_recorded(self):
        records = []
        model = Model(first_task=[ApiError(429, retry_after=0.01), "Done"])
        (result,) = results_in(self.converse(model, Agent([], {"on_failure": records.append})))
        assert [record.type for record in records] == ["transient"]
        assert self.outcome() == "recovered"
        self.assert_agrees_with(result)

    def test_a_resumed_session_is_charged_only_for_what_is_new(self):
        with self.driver.server(Model(first_task=["Done"])) as server:
            messages = functools.partial(self.driver.messages, server, Agent(), "first_task")
            (first,) = results_in(asyncio.run(messages()))
            asyncio.run(messages(resume=first.session_id))
        assert values(self.captured.agents, attr.RUN_COST) == pytest.approx([0.0015] * 2)

    def test_the_total_agrees_where_no_transcript_is_kept(self):
        helper = Agent([self.search], name="helper")
        model = Model(
            first_task=[self.driver.delegation(helper, "second_task"), "Done"],
            second_task=[self.call(query="cats"), "Found"],
        )
        no_files = {"extra_args": {"no-session-persistence": None}}
        (result,) = results_in(self.converse(model, Agent(helpers=[helper]), **no_files))
        self.assert_agrees_with(result)
        assert self.root().attributes[attr.RUN_TURNS] == 4

    def test_a_transport_of_the_applications_is_guarded(self):
        from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

        async def run(server):
            options = self.driver.options(server, Agent([self.search]))
            streaming = dataclasses.replace(options, include_partial_messages=True)
            transport = SubprocessCLITransport("", streaming)
            query = guard(sdk.query)
            return await answer_of(query(prompt="first_task", options=options, transport=transport))

        with self.driver.server(Model(first_task=[self.call(query="cats"), "Done"])) as server:
            assert asyncio.run(run(server)) == "Done"
        self.assert_each_call_counts_once(turns=2, tools=1)

    def test_content_is_captured_when_asked_for(self):
        spanbrake.instrument(tracer_provider=self.captured.provider, capture="all")
        self.converse(Model(first_task=[self.call(query="cats"), "Done"]), Agent([self.search]))
        first, second = values(self.captured.models, attr.INPUT_MESSAGES)
        assert "first_task" in first
        assert "An article on cats" in second
        assert "Done" in self.root().attributes[attr.OUTPUT_MESSAGES]

    def test_an_instance_is_refused_with_advice(self):
        with pytest.raises(TypeError, match="the class ClaudeSDKClient"):
            guard(sdk.ClaudeSDKClient())
