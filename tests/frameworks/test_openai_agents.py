import asyncio
import dataclasses
import json
import sys
from pathlib import Path

import pytest

import spanbrake
from frameworks.driver import USAGE, Driver, Model, needs
from frameworks.scenarios import Scenarios, is_under, values, warning_for_repeats
from spanbrake import policy
from spanbrake.testing import Reply, ToolCall
from spanbrake_exporter import attributes as attr

agents = needs("agents")

from agents.mcp import MCPServerStdio  # noqa: E402

from frameworks.unhooked import replies_without_usage_spend_a_budget, unhooked  # noqa: E402
from spanbrake.integrations.openai_agents import guard  # noqa: E402
from support.openai_server import OpenAIServer  # noqa: E402

agents.set_tracing_disabled(True)


def tell_the_model(_, error):
    return f"Failed: {error}"


class ResponsesDriver(Driver):
    framework = "openai_agents"
    model = "gpt-5"
    cost_of_a_turn = 0.00225

    def server(self, script):
        return OpenAIServer(script)

    def environment(self, server):
        return {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "OPENAI_API_KEY": "dummy",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }

    def delegation(self, helper, task):
        return ToolCall(helper.name, {"input": task})

    def connect(self, client):
        return agents.OpenAIResponsesModel(self.model, client)

    def build(self, client, agent):
        tools = [
            agents.function_tool(tool, failure_error_function=tell_the_model)
            for tool in agent.tools
        ]
        for helper in agent.helpers:
            unguarded = self.build(client, dataclasses.replace(helper, options=None))
            tools.append(unguarded.as_tool(helper.name, "Helps.", max_turns=200))
        settings = agents.ModelSettings(include_usage=True)
        built = agents.Agent(
            name=agent.name, model=self.connect(client), model_settings=settings, tools=tools
        )
        return built if agent.options is None else guard(built, **agent.options)

    def run(self, server, agent, prompt):
        client, loop = server.async_client(), asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        try:
            built = self.build(client, agent)
            return agents.Runner.run_sync(built, prompt, max_turns=250).final_output
        finally:
            loop.run_until_complete(client.close())
            asyncio.set_event_loop(None)
            loop.close()

    async def arun(self, server, agent, prompt):
        async with server.async_client() as client:
            result = await agents.Runner.run(self.build(client, agent), prompt, max_turns=250)
            return result.final_output

    async def stream(self, server, agent, prompt):
        async with server.async_client() as client:
            return (await streamed(self.build(client, agent), prompt, max_turns=250)).final_output


class ChatDriver(ResponsesDriver):
    def connect(self, client):
        return agents.OpenAIChatCompletionsModel(self.model, client)


class UnhookedDriver(ResponsesDriver):
    """As with LiteLLM or a model class of the application's: no hook sees the requests."""

    def connect(self, client):
        return super().connect(unhooked(client))


DRIVER = ResponsesDriver()


async def streamed(agent, prompt, **options):
    result = agents.Runner.run_streamed(agent, prompt, **options)
    async for _ in result.stream_events():
        pass
    return result


@pytest.mark.slow
class TestChatCompletions(Scenarios):
    driver = ChatDriver()
    test_the_example_runs = None  # it is the same for every driver


@pytest.mark.slow
class TestAModelThatNoHookSees(Scenarios):
    driver = UnhookedDriver()
    test_the_example_runs = None
    test_replies_without_usage_spend_a_budget = replies_without_usage_spend_a_budget


class TestResponses(Scenarios):
    driver = DRIVER

    @pytest.fixture(params=[agents.Runner.run, streamed], ids=["run", "streamed"])
    def runner(self, request):
        return request.param

    def go(self, model, make, runner=agents.Runner.run, **options):
        """``make`` gets a function that builds the SDK's agents, and returns the first."""

        async def main():
            async with server.async_client() as client:

                def new(name="researcher", **fields):
                    return agents.Agent(name=name, model=DRIVER.connect(client), **fields)

                return await runner(make(new), "first_task", **options)

        with OpenAIServer(model) as server:
            return asyncio.run(main())

    def tool(self, **options):
        return agents.function_tool(self.search, **options)

    def test_a_handoff_starts_a_sub_agent(self, runner):
        model = Model(
            first_task=[self.call("transfer_to_billing"), self.call(query="fees"), "Done"]
        )
        self.go(
            model, lambda new: guard(new(handoffs=[new("billing", tools=[self.tool()])])), runner
        )
        billing, root = self.captured.agents
        self.assert_each_call_counts_once(turns=3, tools=1)
        assert values([billing, root], attr.RUN_OUTCOME) == ["completed"] * 2
        assert values(self.captured.models, attr.AGENT_NAME) == ["researcher", "billing", "billing"]
        assert is_under(self.captured.tools[0], billing, self.captured.spans)

    def test_the_gate_holds_after_a_handoff(self, runner):
        def make(new):
            first = new(handoffs=[new("billing", tools=[self.tool()])])
            return guard(first, policy=lambda tool, arguments: policy.deny("No."))

        model = Model(
            first_task=[self.call("transfer_to_billing"), self.call(query="fees"), "Done"]
        )
        with pytest.raises(spanbrake.PolicyDenied):
            self.go(model, make, runner)
        assert self.ran == []
        assert values(self.captured.agents, attr.RUN_OUTCOME) == ["policy"] * 2

    def test_an_agent_that_takes_over_keeps_its_own_limits(self):
        def make(new):
            return guard(new(handoffs=[guard(new("billing", tools=[self.tool()]), max_turns=1)]))

        model = Model(
            first_task=[self.call("transfer_to_billing"), self.call(query="fees"), "Done"]
        )
        with pytest.raises(spanbrake.BudgetExceeded, match="billing"):
            self.go(model, make)

    def back_and_forth(self, new):
        first = new("sales", tools=[self.tool()])
        first.handoffs = [new("billing", handoffs=[first], tools=[self.tool()])]
        return guard(first)

    def test_handing_back_and_forth_in_vain_is_stopped(self, runner):
        turns = [self.call("transfer_to_billing"), self.call("transfer_to_sales")] * 20
        model = Model(first_task=turns)
        with pytest.raises(spanbrake.LoopDetected):
            self.go(model, self.back_and_forth, runner, max_turns=40)
        assert len(model.seen["first_task"]) < 15
        assert self.outcome() == "loop"

    def test_handing_back_and_forth_with_new_work_goes_on(self):
        topics = [
            "cats",
            "dogs",
            "fees",
            "plans",
            "taxes",
            "seats",
            "keys",
            "logs",
            "bills",
            "maps",
        ]
        turns = []
        for number, topic in enumerate(topics):
            to = "sales" if number % 2 else "billing"
            turns += [self.call(f"transfer_to_{to}"), self.call(query=topic)]
        result = self.go(Model(first_task=[*turns, "Done"]), self.back_and_forth, max_turns=40)
        assert result.final_output == "Done"
        assert attr.LOOP_ACTION not in self.root().attributes

    def test_the_runners_turn_limit_is_the_outcome(self, runner):
        model = Model(first_task=[self.call(query="cats"), self.call(query="dogs")])
        with pytest.raises(agents.MaxTurnsExceeded):
            self.go(model, lambda new: guard(new(tools=[self.tool()])), runner, max_turns=2)
        assert self.outcome() == "turn_limit"

    def test_a_stop_is_raised_where_a_tools_output_would_end_the_run(self, runner):
        def make(new):
            agent = new(tools=[self.tool()], tool_use_behavior="stop_on_first_tool")
            return guard(agent, policy=lambda tool, arguments: policy.deny("No."))

        with pytest.raises(spanbrake.PolicyDenied):
            self.go(Model(first_task=[self.call(query="cats")]), make, runner)

    def test_the_default_error_message_hides_no_failure(self):
        @agents.function_tool
        def lookup() -> str:
            raise TimeoutError("Too slow")

        model, records = Model(first_task=[self.call("lookup"), "Sorry"]), []
        self.go(model, lambda new: guard(new(tools=[lookup]), on_failure=records.append))
        assert [(record.type, record.error_type) for record in records] == [
            ("transient", "TimeoutError")
        ]
        assert "Too slow" not in model.seen["first_task"][1]

    def test_an_error_that_ends_the_run_ends_its_tool_span(self):
        @agents.function_tool(failure_error_function=None)
        def lookup() -> str:
            raise LookupError("No such order")

        with pytest.raises(agents.UserError, match="No such order"):
            self.go(Model(first_task=[self.call("lookup")]), lambda new: guard(new(tools=[lookup])))
        assert values(self.captured.tools, attr.ERROR_TYPE) == ["LookupError"]
        assert self.outcome() == "failed"

    def test_a_decorated_tool_is_retried_and_may_poll(self):
        tries = []

        @agents.function_tool
        @spanbrake.tool(idempotent=True, polling=True)
        async def status() -> str:
            tries.append(None)
            if len(tries) == 1:
                raise ConnectionError
            return "Running"

        model = Model(first_task=[*[self.call("status")] * 6, "Done"])
        quick = spanbrake.Recovery(first_delay=0)
        self.go(model, lambda new: guard(new(tools=[status]), recovery=quick))
        assert len(tries) == 7
        assert values(self.captured.tools, attr.OUTCOME) == [None] * 6

    def test_the_applications_hooks_and_guardrails_still_work(self):
        heard = []

        class Hooks(agents.RunHooks):
            async def on_llm_start(self, context, agent, system_prompt, input_items):
                heard.append("model")

            async def on_tool_start(self, context, agent, tool):
                heard.append(tool is search)

            async def on_agent_end(self, context, agent, output):
                heard.append(output)

        @agents.tool_input_guardrail
        def no_dogs(data):
            output = agents.ToolGuardrailFunctionOutput
            is_refused = "dogs" in data.context.tool_arguments
            return output.reject_content("No dogs") if is_refused else output.allow()

        search = self.tool(tool_input_guardrails=[no_dogs])
        model = Model(first_task=[self.call(query="dogs"), self.call(query="cats"), "Done"])
        self.go(model, lambda new: guard(new(tools=[search])), hooks=Hooks())
        assert heard == ["model", "model", True, "model", "Done"]
        assert self.ran == ["cats"]
        self.assert_each_call_counts_once(turns=3, tools=2)

    def test_a_run_that_resumes_after_the_sdks_approval_is_guarded(self):
        async def approve_and_resume(agent, prompt):
            state = (paused := await agents.Runner.run(agent, prompt)).to_state()
            state.approve(*paused.interruptions)
            saved = await agents.RunState.from_json(agent, state.to_json())
            return await agents.Runner.run(agent, saved)

        def make(new):
            agent = new(tools=[self.tool(needs_approval=True)])
            return guard(agent, policy=lambda tool, arguments: policy.instruct("Not today."))

        model = Model(first_task=[self.call(query="cats"), "Done"])
        assert self.go(model, make, approve_and_resume).final_output == "Done"
        assert self.ran == []
        assert "Not today." in model.seen["first_task"][1]

    def test_a_clone_is_guarded_and_an_agent_that_shares_its_tool_is_not(self):
        search, model = self.tool(), Model(first_task=[self.call(query="refunds")])
        with pytest.raises(spanbrake.LoopDetected):
            self.go(model, lambda new: guard(new(tools=[search])).clone(instructions="Be brief."))
        with pytest.raises(agents.MaxTurnsExceeded):
            self.go(model, lambda new: new(tools=[search]), max_turns=6)
        assert len(self.ran) == 4 + 6

    def test_an_agent_in_a_guardrail_is_a_sub_agent(self):
        def make(new):
            @agents.input_guardrail(run_in_parallel=False)
            async def screen(context, agent, given):
                verdict = await agents.Runner.run(new("judge"), "second_task")
                return agents.GuardrailFunctionOutput(None, verdict.final_output != "Fine")

            return guard(new(input_guardrails=[screen]))

        self.go(Model(first_task=["Done"], second_task=["Fine"]), make)
        assert values(self.captured.agents, attr.AGENT_NAME) == ["judge", "researcher"]
        self.assert_each_call_counts_once(turns=2, tools=0)

    def test_a_stream_that_is_cancelled_ends_as_cancelled(self):
        async def cancel(agent, prompt):
            result = agents.Runner.run_streamed(agent, prompt)
            async for event in result.stream_events():
                if event.type == "raw_response_event":
                    result.cancel()

        self.go([Reply("word " * 50, breaks="hang")], lambda new: guard(new()), cancel)
        assert self.outcome() == "cancelled"

    def test_shell_commands_and_custom_tools_pass_the_gate(self):
        def gate(tool, arguments):
            seen.append((tool, arguments))
            return policy.instruct("Too bold.") if "rm" in json.dumps(arguments) else policy.allow()

        def shell(command):
            action = {"commands": [command]}
            return {
                "type": "shell_call",
                "call_id": command,
                "action": action,
                "status": "completed",
            }

        def script(request):
            sent.append(json.dumps(request["input"]))
            return Reply(replies.pop(0), usage=USAGE)

        query = {"type": "custom_tool_call", "call_id": "q", "name": "sql", "input": "select 1"}
        seen, sent, replies = [], [], [shell("rm x"), shell("ls"), query, "Done"]
        tools = [
            agents.ShellTool(lambda request: self.search(*request.data.action.commands)),
            agents.CustomTool("sql", "Runs a query.", lambda context, text: self.search(text)),
        ]
        self.go(script, lambda new: guard(new(tools=tools), policy=gate))
        assert self.ran == ["ls", "select 1"]
        assert seen[1:] == [("shell", {"commands": ["ls"]}), ("sql", {"input": "select 1"})]
        assert "Too bold." in sent[1]
        self.assert_each_call_counts_once(turns=4, tools=3)

    @pytest.mark.slow
    def test_a_loop_on_an_mcp_tool_is_warned_and_stopped(self):
        async def with_shop(agent, prompt):
            command = {
                "command": sys.executable,
                "args": [str(Path(__file__).parent / "mcp_shop.py")],
            }
            async with MCPServerStdio(command, client_session_timeout_seconds=120) as shop:
                agent.mcp_servers = [shop]
                with pytest.raises(spanbrake.LoopDetected):
                    await agents.Runner.run(agent, prompt)

        model = Model(first_task=[self.call(query="refunds")])
        self.go(model, lambda new: guard(new()), with_shop)
        assert warning_for_repeats("search") in model.seen["first_task"][3]
        assert values(self.captured.tools, attr.OUTCOME) == [*[None] * 4, "stopped"]

    def test_a_bad_option_or_agent_fails_at_once(self):
        with pytest.raises(ValueError, match="budget_usd"):
            guard(agents.Agent(name="a"), budget_usd=-1)
        with pytest.raises(TypeError, match="Agent"):
            guard(agents.Runner)
