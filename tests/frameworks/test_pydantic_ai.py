import asyncio

import pytest

import spanbrake
from frameworks.driver import Agent, Driver, Model, needs
from frameworks.scenarios import Scenarios, values
from spanbrake import policy
from spanbrake.testing import ApiError, Reply, ScriptedServer
from spanbrake_exporter import attributes as attr

pydantic_ai = needs("pydantic_ai")

import pydantic  # noqa: E402
from pydantic_ai import ModelRetry, ToolReturn, UsageLimits  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability, Instrumentation  # noqa: E402
from pydantic_ai.exceptions import ToolFailed, UsageLimitExceeded  # noqa: E402
from pydantic_ai.models.anthropic import AnthropicModel  # noqa: E402
from pydantic_ai.models.fallback import FallbackModel  # noqa: E402
from pydantic_ai.models.instrumented import InstrumentationSettings  # noqa: E402
from pydantic_ai.models.openai import OpenAIResponsesModel  # noqa: E402
from pydantic_ai.providers.anthropic import AnthropicProvider  # noqa: E402
from pydantic_ai.providers.openai import OpenAIProvider  # noqa: E402

from frameworks.unhooked import replies_without_usage_spend_a_budget, unhooked  # noqa: E402
from spanbrake.integrations.pydantic_ai import guard  # noqa: E402
from support.openai_server import OpenAIServer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")

ROOM = UsageLimits(request_limit=250)


class TellTheModel(AbstractCapability):
    async def on_tool_execute_error(self, ctx, *, call, tool_def, args, error):
        raise ToolFailed(str(error))


class AnthropicDriver(Driver):
    framework = "pydantic_ai"

    def __init__(self, *, instrumented=False):
        self.instrumented = instrumented
        self.provider = None

    def environment(self, server):
        return {**super().environment(server), "PYDANTIC_AI_NO_BANNER": "1"}

    def connect(self, client):
        provider = AnthropicProvider(anthropic_client=client)
        return AnthropicModel(self.model, provider=provider, settings={"max_tokens": 1000})

    def build(self, client, agent, **fields):
        capabilities = [] if agent.options is None else [guard(**agent.options)]
        capabilities.append(TellTheModel())
        if self.instrumented:
            settings = InstrumentationSettings(tracer_provider=self.provider)
            capabilities.append(Instrumentation(settings))
        tools = [*agent.tools, *(self.as_tool(client, helper) for helper in agent.helpers)]
        fields = {"model": self.connect(client), "name": agent.name, "tools": tools, **fields}
        return pydantic_ai.Agent(capabilities=capabilities, **fields)

    def as_tool(self, client, helper):
        built = self.build(client, helper)

        async def delegate(task: str) -> str:
            return (await built.run(task, usage_limits=ROOM)).output

        return pydantic_ai.Tool(delegate, name=helper.name)

    def run(self, server, agent, prompt):
        with asyncio.Runner() as runner:
            client = server.async_client()
            asyncio.set_event_loop(runner.get_loop())
            try:
                return self.build(client, agent).run_sync(prompt, usage_limits=ROOM).output
            finally:
                runner.run(client.close())

    async def arun(self, server, agent, prompt):
        async with server.async_client() as client:
            return (await self.build(client, agent).run(prompt, usage_limits=ROOM)).output

    async def stream(self, server, agent, prompt):
        async with (
            server.async_client() as client,
            self.build(client, agent).run_stream(prompt, usage_limits=ROOM) as result,
        ):
            return "".join([piece async for piece in result.stream_text(delta=True)])


class OpenAIDriver(AnthropicDriver):
    model = "gpt-5"
    cost_of_a_turn = 0.00225

    def server(self, script):
        return OpenAIServer(script)

    def connect(self, client):
        return OpenAIResponsesModel(self.model, provider=OpenAIProvider(openai_client=client))


class UnhookedDriver(OpenAIDriver):
    """As with Google, Mistral or Bedrock: no hook sees the requests."""

    def connect(self, client):
        return super().connect(unhooked(client))


DRIVER = AnthropicDriver()


class PydanticScenarios(Scenarios):
    test_the_example_runs = None  # it needs no driver, and runs once below

    @pytest.fixture(autouse=True)
    def _share_the_provider(self, _traced):
        self.driver.provider = self.captured.provider

    def go(self, model, agent, fields=None, use=None):
        async def main():
            async with server.async_client() as client:
                built = self.driver.build(client, agent, **fields or {})
                return await (use or pydantic_ai.Agent.run)(built, "first_task")

        with self.driver.server(model) as server:
            return asyncio.run(main())

    @pytest.mark.parametrize(
        "answer",
        [{"found": 0}, ToolReturn("None", content="More"), ModelRetry("No"), ToolFailed("No")],
        ids=lambda answer: type(answer).__name__,
    )
    def test_a_warning_goes_with_any_kind_of_result(self, answer):
        def lookup() -> object:
            if isinstance(answer, Exception):
                raise type(answer)(answer.message)
            return answer

        warning = "Loop warning"
        model = Model(
            first_task=[lambda seen: "Rescued" if warning in seen else self.call("lookup")]
        )
        assert self.go(model, Agent([lookup]), {"retries": 10}).output == "Rescued"
        assert model.seen["first_task"][-1].count(warning) == 1

    def test_arguments_that_fail_validation_are_one_schema_failure(self, caplog):
        model, records = Model(first_task=[self.call(topic="x"), self.call(query="x"), "Done"]), []
        options = {"on_failure": records.append, "policy": lambda tool, arguments: policy.allow()}
        self.go(model, Agent([self.search], options))
        assert [(record.type, record.tool) for record in records] == [("schema", "search")]
        assert values(self.captured.tools, attr.DUPLICATE).count(None) == 2
        assert "policy gate" not in caplog.text

    def test_a_reply_that_a_capability_rejects_is_paid_for(self):
        class Picky(AbstractCapability):
            async def after_model_request(self, ctx, *, request_context, response):
                if response.text == "Meh":
                    raise ModelRetry("Try harder.")
                return response

        def picky(agent, prompt):
            return agent.run(prompt, capabilities=[Picky()])

        assert self.go(Model(first_task=["Meh", "Done"]), Agent(), use=picky).output == "Done"
        self.assert_each_call_counts_once(turns=2, tools=0)

    def test_one_run_can_have_a_tighter_guard_than_its_agent(self):
        def tighter(agent, prompt):
            return agent.run(prompt, capabilities=[guard(max_turns=2)])

        model = Model(first_task=[self.call(query="cats"), self.call(query="dogs"), "Done"])
        with pytest.raises(spanbrake.BudgetExceeded):
            self.go(model, Agent([self.search], {"max_turns": 9}), use=tighter)
        self.assert_each_call_counts_once(turns=2, tools=2)

    def test_driving_the_graph_by_hand_is_guarded(self):
        async def by_hand(agent, prompt):
            async with agent.iter(prompt) as run:
                return [node async for node in run]

        model = Model(first_task=[self.call(query="refunds")])
        with pytest.raises(spanbrake.LoopDetected):
            self.go(model, Agent([self.search]), use=by_hand)
        self.assert_each_call_counts_once(turns=5, tools=5)

    def test_structured_output_is_the_runs_output(self):
        class Answer(pydantic.BaseModel):
            count: int

        model = Model(first_task=[self.call("final_result", count=3)])
        with spanbrake.agent("outer") as run:
            self.go(model, Agent(), {"output_type": Answer})
        assert (run.output, run.outcome, run.tool_calls) == (Answer(count=3), "completed", 0)


@pytest.mark.slow
class TestOpenAI(PydanticScenarios):
    driver = OpenAIDriver()


@pytest.mark.slow
class TestAModelThatNoHookSees(PydanticScenarios):
    driver = UnhookedDriver()
    test_replies_without_usage_spend_a_budget = replies_without_usage_spend_a_budget

    def test_an_image_is_not_estimated_as_text(self):
        def with_an_image(agent, prompt):
            image = pydantic_ai.BinaryContent(b"\x89" * 400_000, media_type="image/png")
            return agent.run([prompt, image])

        nothing = {"input_tokens": 0, "output_tokens": 0}
        self.go([Reply("A cat", usage=nothing)], Agent(), use=with_an_image)
        assert 0 < self.captured.models[0].attributes[attr.INPUT_TOKENS] < 1000


@pytest.mark.slow
class TestInstrumentationOfAModelThatNoHookSees(PydanticScenarios):
    driver = UnhookedDriver(instrumented=True)


@pytest.mark.slow
class TestWithItsOwnInstrumentation(PydanticScenarios):
    driver = AnthropicDriver(instrumented=True)

    def test_it_works_when_every_agent_is_instrumented(self):
        pydantic_ai.Agent.instrument_all(
            InstrumentationSettings(tracer_provider=self.captured.provider)
        )
        self.driver = DRIVER
        try:
            with pytest.raises(spanbrake.LoopDetected):
                self.play(Model(first_task=[self.call(query="refunds")]), Agent([self.search]))
        finally:
            pydantic_ai.Agent.instrument_all(False)
        self.assert_each_call_counts_once(turns=5, tools=5)
        assert self.captured.agents == [self.root()]

    def test_every_span_is_the_frameworks_own(self):
        self.play(Model(first_task=[self.call(query="cats"), "Done"]), Agent([self.search]))
        assert [span.instrumentation_scope.name for span in self.captured.spans] == [
            "pydantic-ai"
        ] * 4


class TestAnthropic(PydanticScenarios):
    driver = DRIVER
    test_the_example_runs = Scenarios.test_the_example_runs

    def test_its_own_request_limit_is_the_outcome(self):
        def limited(agent, prompt):
            return agent.run(prompt, usage_limits=UsageLimits(request_limit=1))

        with pytest.raises(UsageLimitExceeded):
            self.go(Model(first_task=[self.call(query="cats")]), Agent([self.search]), use=limited)
        assert self.outcome() == "turn_limit"

    def test_a_decorated_tool_is_retried_and_may_poll(self):
        tries = []

        @spanbrake.tool(idempotent=True, polling=True)
        def status() -> str:
            tries.append(None)
            if len(tries) == 1:
                raise ConnectionError
            return "Running"

        model = Model(first_task=[*[self.call("status")] * 6, "Done"])
        self.go(model, Agent([status], {"recovery": spanbrake.Recovery(first_delay=0)}))
        assert len(tries) == 7
        assert values(self.captured.tools, attr.OUTCOME) == [None] * 6

    def test_the_gate_sees_validated_arguments(self):
        def pay(amount: int) -> str:
            return "Paid"

        def gate(tool, arguments):
            seen.append(arguments)
            return policy.allow()

        seen = []
        self.go(
            Model(first_task=[self.call("pay", amount="50"), "Done"]),
            Agent([pay], {"policy": gate}),
        )
        assert seen == [{"amount": 50}]

    def test_a_stopped_run_leaves_a_history_that_can_go_on(self):
        async def stop_and_go_on(agent, prompt):
            with pydantic_ai.capture_run_messages() as history, pytest.raises(spanbrake.Stopped):
                await agent.run(prompt)
            return await agent.run("Answer without tools.", message_history=history)

        model = Model(first_task=[self.call(query="cats"), "Done"])
        agent = Agent([self.search], {"policy": lambda tool, arguments: policy.deny("No.")})
        assert self.go(model, agent, use=stop_and_go_on).output == "Done"
        assert "was not run" in model.seen["first_task"][1]

    def test_a_deferred_call_is_no_failure_and_is_guarded_when_it_resumes(self):
        async def approve_and_resume(agent, prompt):
            paused = await agent.run(prompt)
            results = paused.output.build_results(approve_all=True)
            history = paused.all_messages()
            return await agent.run(message_history=history, deferred_tool_results=results)

        tool = pydantic_ai.Tool(self.search, requires_approval=True)
        agent = Agent([tool], {"policy": lambda tool, arguments: policy.instruct("Not today.")})
        model = Model(first_task=[self.call(query="cats"), "Done"])
        fields = {"output_type": [str, pydantic_ai.DeferredToolRequests]}
        assert self.go(model, agent, fields, approve_and_resume).output == "Done"
        assert self.ran == []
        assert self.captured.agents[0].attributes[attr.RUN_OUTCOME] == "completed"

    def test_a_fallback_to_a_model_that_no_hook_sees_is_priced(self):
        async def main():
            async with first.async_client() as refusing, second.async_client() as answering:
                models = DRIVER.connect(refusing), UnhookedDriver().connect(answering)
                await pydantic_ai.Agent(FallbackModel(*models), capabilities=[guard()]).run("Hi")

        usage = {"input_tokens": 1000, "output_tokens": 100}
        with (
            ScriptedServer([ApiError(400)]) as first,
            OpenAIServer([Reply("Hello", usage=usage)]) as second,
        ):
            asyncio.run(main())
        assert self.root().attributes[attr.RUN_COST] == pytest.approx(0.00225)
        assert self.outcome() == "recovered"

    def test_a_bad_option_fails_at_once(self):
        with pytest.raises(ValueError, match="budget_usd"):
            guard(budget_usd=-1)
