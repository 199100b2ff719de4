import asyncio
import os
import tempfile
import threading

import pytest

import spanbrake
from frameworks.driver import USAGE, Agent, Driver, Model, needs
from frameworks.scenarios import PATIENCE, Scenarios, is_under, values, warning_for_repeats
from spanbrake import policy
from spanbrake.testing import ApiError, ToolCall
from spanbrake_exporter import attributes as attr

# CrewAI reads these as it is imported.
_storage = tempfile.TemporaryDirectory()
QUIET = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_TESTING": "true",
    "CREWAI_STORAGE_DIR": _storage.name,
}
os.environ.update(QUIET)
crewai = needs("crewai")

from crewai import hooks  # noqa: E402
from crewai.events.types.llm_events import LLMCallType  # noqa: E402
from crewai.flow.flow import Flow, start  # noqa: E402
from crewai.tools import tool  # noqa: E402
from crewai.tools.tool_failure import ToolFailure  # noqa: E402

from spanbrake.integrations.crewai import guard  # noqa: E402


class CrewDriver(Driver):
    framework = "crewai"

    def environment(self, server):
        return super().environment(server) | QUIET

    def delegation(self, helper, task):
        arguments = {"task": task, "context": "None", "coworker": helper.name}
        return ToolCall("delegate_work_to_coworker", arguments)

    def member(self, server, agent, llm=None):
        return crewai.Agent(
            role=agent.name,
            goal="Help",
            backstory="None",
            llm=llm or crewai.LLM(f"anthropic/{self.model}", base_url=server.url, api_key="dummy"),
            tools=[one if hasattr(one, "args_schema") else tool(one) for one in agent.tools],
            allow_delegation=bool(agent.helpers),
            max_iter=250,
        )

    def crew(self, server, agent, prompt, llm=None, **settings):
        members = [self.member(server, one, llm) for one in (agent, *agent.helpers)]
        task = crewai.Task(description=prompt, expected_output="An answer", agent=members[0])
        crew = crewai.Crew(agents=members, tasks=[task], **settings)
        return crew if agent.options is None else guard(crew, **agent.options)

    def run(self, server, agent, prompt):
        return self.crew(server, agent, prompt).kickoff().raw

    async def arun(self, server, agent, prompt):
        return (await self.crew(server, agent, prompt).akickoff()).raw

    async def stream(self, server, agent, prompt):
        stream = await self.crew(server, agent, prompt, stream=True).akickoff()
        async for _ in stream:
            pass
        assert any(request.get("stream") for request in server.requests)
        return stream.result.raw


DRIVER = CrewDriver()


class TextModel(crewai.BaseLLM):
    """A provider that no hook sees, and that has no tool calling: CrewAI parses its text."""

    usage: dict | None = None
    requests: list = []  # noqa: RUF012

    def call(self, messages, **_):
        self.requests.append(str(messages))
        text = 'Thought: look\nAction: search\nAction Input: {"query": "refunds"}'
        self._emit_call_completed_event(text, LLMCallType.LLM_CALL, usage=self.usage)
        return text


class TestCrewAI(Scenarios):
    driver = DRIVER

    def looping(self):
        return Model(first_task=[self.call(query="refunds")])

    def test_observing_marks_a_loop_and_changes_nothing(self):
        """CrewAI itself demands a final answer after five identical calls in a row."""
        model = Model(first_task=[*[self.call(query="refunds")] * 5, "Done"])
        assert self.play(model, Agent([self.search], {"mode": "observe"})) == "Done"
        assert len(self.ran) == 5
        assert warning_for_repeats("search") not in model.seen["first_task"][-1]
        assert self.root().attributes[attr.LOOP_ACTION] == "stop"

    @pytest.mark.parametrize(
        "kick_off",
        [
            lambda crew: asyncio.run(crew.kickoff_async()),
            lambda crew: crew.kickoff_for_each([{}]),
            lambda crew: asyncio.run(crew.akickoff_for_each([{}])),
            lambda crew: (setattr(crew, "stream", True), list(crew.kickoff())),
        ],
    )
    def test_every_way_to_kick_off_is_guarded(self, kick_off):
        with DRIVER.server(self.looping()) as server, pytest.raises(spanbrake.LoopDetected):
            kick_off(DRIVER.crew(server, Agent([self.search]), "first_task"))
        assert len(self.ran) == 4
        assert self.captured.agents == [self.root()]

    @pytest.mark.parametrize("how", ["kickoff", "in a loop", "in a crew", "in a copied crew"])
    def test_an_agent_can_be_guarded_by_itself(self, how):
        async def in_a_loop(agent):
            await agent.kickoff("first_task")

        with DRIVER.server(self.looping()) as server:
            agent = guard(DRIVER.member(server, Agent([self.search])), max_tool_calls=2)
            task = crewai.Task(description="first_task", expected_output="Any", agent=agent)
            crew = crewai.Crew(agents=[agent], tasks=[task])
            ways = {
                "kickoff": lambda: agent.kickoff("first_task"),
                "in a loop": lambda: asyncio.run(in_a_loop(agent)),
                "in a crew": crew.kickoff,
                "in a copied crew": lambda: crew.copy().kickoff(),
            }
            with pytest.raises(spanbrake.BudgetExceeded):
                ways[how]()
        assert len(self.ran) == 2
        assert self.captured.agents == [self.root()]

    def test_another_crew_in_the_process_is_left_alone(self):
        spanbrake.shutdown()
        model = Model(first_task=[*[self.call(query="refunds")] * 5, "Done"])
        with DRIVER.server(model) as server:
            DRIVER.crew(server, Agent([self.search]), "second_task")
            assert DRIVER.run(server, Agent([self.search], None), "first_task") == "Done"
        assert len(self.ran) == 5

    def two_tasks(self, server, **first):
        members = [DRIVER.member(server, Agent([self.search], name=name)) for name in "AB"]
        tasks = [
            crewai.Task(description="first_task", expected_output="Any", agent=members[0], **first),
            crewai.Task(description="second_task", expected_output="Any", agent=members[1]),
        ]
        return guard(crewai.Crew(name="desk", agents=members, tasks=tasks))

    @pytest.mark.parametrize("async_execution", [False, True])
    def test_each_of_several_tasks_is_a_sub_agent(self, async_execution):
        model = Model(first_task=[self.call(query="cats"), "Found"], second_task=["Done"])
        with DRIVER.server(model) as server:
            assert self.two_tasks(server, async_execution=async_execution).kickoff().raw == "Done"
        agents = self.captured.agents
        assert values(agents, attr.AGENT_NAME) == ["A", "B", "desk"]
        assert values(agents, attr.RUN_TURNS) == [2, 1, 3]
        assert not is_under(agents[1], agents[0], self.captured.spans)
        self.assert_each_call_counts_once(turns=3, tools=1)

    def test_a_managers_coworker_is_a_sub_agent(self):
        worker = Agent([self.search], name="worker")
        model = Model(
            first_task=[DRIVER.delegation(worker, "second_task"), "Done"],
            second_task=[self.call(query="cats"), "Found"],
        )
        with DRIVER.server(model) as server:
            member = DRIVER.member(server, worker)
            task = crewai.Task(description="first_task", expected_output="Any")
            managed = {"process": crewai.Process.hierarchical, "manager_llm": member.llm}
            guard(crewai.Crew(agents=[member], tasks=[task], **managed)).kickoff()
        assert values(self.captured.agents, attr.AGENT_NAME) == ["worker", "crew"]
        self.assert_each_call_counts_once(turns=4, tools=2)

    def test_a_task_that_fails_ends_its_span(self):
        model = Model(first_task=[ApiError(400, "The request is wrong")])
        with DRIVER.server(model) as server, pytest.raises(Exception, match="is wrong"):
            self.two_tasks(server).kickoff()
        assert values(self.captured.agents, attr.RUN_OUTCOME) == ["failed", "failed"]

    def test_a_flows_crews_share_the_run_around_it(self):
        model = Model(first_task=[self.call(query="cats"), "Done"])
        with DRIVER.server(model) as server, spanbrake.agent("flow") as run:
            crew = DRIVER.crew(server, Agent([self.search]), "first_task")

            class Desk(Flow):
                @start()
                def research(self):
                    return crew.kickoff().raw

            assert Desk().kickoff() == "Done"
        assert (run.turns, run.tool_calls) == (2, 1)
        self.assert_each_call_counts_once(turns=2, tools=1)

    def test_the_users_hooks_run_and_the_gate_sees_what_they_changed(self):
        def before(context):
            context.tool_input["query"] += "!"
            return context.tool_input["query"] != "dogs!"

        def after(context):
            return context.tool_result.upper()

        seen = []
        options = {"policy": lambda _, arguments: seen.append(arguments) or policy.allow()}
        model = Model(first_task=[self.call(query="cats"), self.call(query="dogs"), "Done"])
        hooks.register_before_tool_call_hook(before)
        hooks.register_after_tool_call_hook(after)
        try:
            assert self.play(model, Agent([self.search], options)) == "Done"
        finally:
            hooks.clear_all_tool_call_hooks()
        assert (self.ran, seen) == (["cats!"], [{"query": "cats!"}])
        assert "AN ARTICLE ON CATS!" in model.seen["first_task"][1]

    def test_a_tools_exception_keeps_its_type_and_a_reported_failure_counts(self):
        def search(query: str) -> str:
            """Search."""
            if query == "cats":
                raise TimeoutError("Too slow")
            return ToolFailure(message="No index")

        model = Model(first_task=[self.call(query="cats"), self.call(query="dogs"), "Sorry"])
        records = []
        self.play(model, Agent([search], {"on_failure": records.append}))
        assert [(record.type, record.error_type) for record in records] == [
            ("transient", "TimeoutError"),
            ("unknown", "tool_error"),
        ]

    def test_a_decorated_tool_is_retried(self):
        @spanbrake.tool(idempotent=True)
        def search(query: str) -> str:
            """Search."""
            self.ran.append(query)
            if len(self.ran) == 1:
                raise ConnectionError
            return "An article"

        model = Model(first_task=[self.call(query="cats"), "Done"])
        self.play(model, Agent([search], {"recovery": spanbrake.Recovery(first_delay=0.01)}))
        assert "An article" in model.seen["first_task"][1]
        self.assert_each_call_counts_once(turns=2, tools=1)

    @pytest.mark.parametrize("name", ["search", "Search the site"])
    def test_a_polling_tool_has_its_allowance_under_any_name(self, name):
        polling = tool(name)(spanbrake.tool(polling=True)(self.search))
        call = self.call(name.lower().replace(" ", "_"), query="refunds")
        assert self.play(Model(first_task=[*[call] * 5, "Done"]), Agent([polling])) == "Done"
        self.assert_each_call_counts_once(turns=6, tools=5)
        assert set(values(self.captured.tools, attr.LOOP_ACTION)) == {None}

    def test_a_cancelled_kickoffs_thread_runs_no_further_tool(self):
        waiting, released = threading.Event(), threading.Event()

        def slow(_):
            waiting.set()
            released.wait(PATIENCE)
            return self.call(query="cats")

        async def cancel(crew):
            task = asyncio.create_task(crew.kickoff_async())
            await asyncio.to_thread(waiting.wait, PATIENCE)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            released.set()

        with DRIVER.server(model := Model(first_task=[slow])) as server:
            asyncio.run(cancel(DRIVER.crew(server, Agent([self.search]), "first_task")))
        assert (self.ran, len(model.seen["first_task"]), self.outcome()) == ([], 1, "cancelled")

    @pytest.mark.parametrize("usage", [USAGE, None])
    def test_a_budget_holds_for_a_provider_that_no_hook_sees(self, usage):
        llm = TextModel(model=DRIVER.model, provider="anthropic", usage=usage)
        agent = Agent([self.search], {"budget_usd": 1.5 * DRIVER.cost_of_a_turn})
        with pytest.raises(spanbrake.BudgetExceeded, match="has used"):
            DRIVER.crew(None, agent, "word " * 800, llm).kickoff()
        assert len(llm.requests) == 2
        assert values(self.captured.models, attr.USAGE_ESTIMATED) == [None if usage else True] * 2

    def test_a_loop_in_parsed_text_is_stopped(self):
        llm = TextModel(model=DRIVER.model, provider="anthropic", usage=USAGE)
        with pytest.raises(spanbrake.LoopDetected):
            DRIVER.crew(None, Agent([self.search]), "first_task", llm).kickoff()
        assert len(llm.requests) <= 6
        assert self.outcome() == "loop"


def test_it_names_what_it_can_guard():
    with pytest.raises(TypeError, match="a Crew or an Agent, not Flow"):
        guard(Flow())
