"""What must hold for every adapter. A test module subclasses ``Scenarios`` and sets ``driver``."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import spanbrake
from frameworks.driver import Agent, Driver, Model
from spanbrake import policy
from spanbrake.approvals import Inbox
from spanbrake.testing import ApiError, ToolCall, capture_spans
from spanbrake_exporter import attributes as attr
from support.tools import clean_env

EXAMPLES = Path(__file__).parents[2] / "docs/examples/frameworks"
PATIENCE = 120


def warning_for_repeats(name):
    """The opening of the detector's own words, so that no test depends on their wording."""
    detector = spanbrake.LoopDetector()
    while (verdict := detector.check(name, {})).action == "allow":
        detector.record(name, {}, "Nothing")
    return verdict.message.split('"')[0][:40]


def values(spans, key):
    return [span.attributes.get(key) for span in spans]


def is_under(span, ancestor, spans):
    by_id = {one.context.span_id: one for one in spans}
    while span is not None and span.parent is not None:
        if span.parent.span_id == ancestor.context.span_id:
            return True
        span = by_id.get(span.parent.span_id)
    return False


class Scenarios:
    driver: Driver

    @pytest.fixture(autouse=True)
    def _traced(self):
        self.ran = ran = []

        def search(query: str) -> str:
            """Search the help centre."""
            ran.append(query)
            return "No results" if query == "refunds" else f"An article on {query}"

        self.search = search
        with capture_spans() as self.captured:
            spanbrake.instrument(tracer_provider=self.captured.provider)
            yield

    @pytest.fixture(params=["run", "arun", "stream"])
    def style(self, request):
        return request.param

    def call(self, name="search", **arguments):
        return ToolCall(self.driver.tool_name(name), arguments)

    def play(self, model, agent, style="run", prompt="first_task"):
        with self.driver.server(model) as server:
            result = getattr(self.driver, style)(server, agent, prompt)
            return result if style == "run" else asyncio.run(result)

    def root(self):
        (span,) = [span for span in self.captured.agents if span.attributes.get(attr.ROOT)]
        return span

    def outcome(self):
        return self.root().attributes[attr.RUN_OUTCOME]

    def assert_each_call_counts_once(self, *, turns, tools):
        captured, root, cost = self.captured, self.root(), self.driver.cost_of_a_turn
        assert values(captured.models, attr.COST) == pytest.approx([cost] * turns)
        assert len(captured.tools) == tools
        assert sum(filter(None, values(captured.spans, attr.COST))) == pytest.approx(cost * turns)
        assert root.attributes[attr.RUN_COST] == pytest.approx(cost * turns)
        assert root.attributes[attr.RUN_TURNS] == turns
        assert all(is_under(one, root, captured.spans) for one in captured.models + captured.tools)

    def test_a_healthy_run_has_one_span_and_one_price_for_each_call(self, style):
        model = Model(first_task=[self.call(query="cats"), self.call(query="dogs"), "Both found"])
        assert self.play(model, Agent([self.search]), style) == "Both found"
        assert self.ran == ["cats", "dogs"]
        self.assert_each_call_counts_once(turns=3, tools=2)
        root, tools = self.root(), self.captured.tools
        assert self.captured.agents == [root]
        assert root.attributes[attr.AGENT_NAME] == "researcher"
        assert root.attributes[attr.RUN_TOOL_CALLS] == 2
        assert self.outcome() == "completed"
        assert values(tools, attr.TOOL_NAME) == [self.driver.tool_name("search")] * 2
        assert values(tools, attr.TURN) == [1, 2]
        assert values(tools, attr.TOOL_INFERRED) == [None, None]

    def test_calls_of_one_turn_each_count(self):
        both = (self.call(query="cats"), self.call(query="dogs"))
        assert self.play(Model(first_task=[both, "Done"]), Agent([self.search])) == "Done"
        assert sorted(self.ran) == ["cats", "dogs"]
        self.assert_each_call_counts_once(turns=2, tools=2)

    def test_a_decorated_tool_counts_once(self):
        model = Model(first_task=[self.call(query="cats"), "Done"])
        self.play(model, Agent([spanbrake.tool(self.search)]))
        assert self.ran == ["cats"]
        self.assert_each_call_counts_once(turns=2, tools=1)

    def test_it_joins_an_enclosing_run(self):
        model = Model(first_task=[self.call(query="cats"), "Done"])
        with spanbrake.session("chat-1"), spanbrake.agent("outer") as run:
            self.play(model, Agent([self.search]))
        assert (run.outcome, run.turns, run.tool_calls) == ("completed", 2, 1)
        assert run.output == "Done"
        self.assert_each_call_counts_once(turns=2, tools=1)
        assert set(values(self.captured.tools + self.captured.models, attr.SESSION_ID)) == {
            "chat-1"
        }

    def test_a_warning_rescues_a_loop(self, style):
        warning = warning_for_repeats(self.driver.tool_name("search"))
        model = Model(
            first_task=[lambda seen: "Rescued" if warning in seen else self.call(query="refunds")]
        )
        assert self.play(model, Agent([self.search]), style) == "Rescued"
        assert self.ran == ["refunds"] * 3
        last = model.seen["first_task"][-1]
        assert (last.count(warning), last.count("No results")) == (1, 3)
        assert values(self.captured.tools, attr.LOOP_ACTION) == [None, None, "warn"]
        assert self.outcome() == "completed"

    def test_a_loop_is_stopped_before_the_tool_runs(self, style):
        model, records = Model(first_task=[self.call(query="refunds")]), []
        with pytest.raises(spanbrake.LoopDetected) as stop:
            self.play(model, Agent([self.search], {"on_failure": records.append}), style)
        assert self.ran == ["refunds"] * 4
        assert len(model.seen["first_task"]) == 5
        assert records == [stop.value.record]
        assert stop.value.record.input == {"query": "refunds"}
        self.assert_each_call_counts_once(turns=5, tools=5)
        assert self.captured.tools[-1].attributes[attr.OUTCOME] == "stopped"
        assert self.outcome() == "loop"

    def test_observing_marks_a_loop_and_changes_nothing(self):
        model = Model(first_task=[*[self.call(query="refunds")] * 6, "Done"])
        assert self.play(model, Agent([self.search], {"mode": "observe"})) == "Done"
        assert len(self.ran) == 6
        warning = warning_for_repeats(self.driver.tool_name("search"))
        assert warning not in model.seen["first_task"][-1]
        assert self.root().attributes[attr.LOOP_ACTION] == "stop"

    @pytest.mark.parametrize("is_enclosed", [False, True])
    def test_a_spent_budget_allows_no_further_request(self, is_enclosed):
        model = Model(first_task=[self.call(query=f"topic {number}") for number in range(9)])
        budget = {"budget_usd": 2.5 * self.driver.cost_of_a_turn}
        scope = spanbrake.agent("outer", **budget) if is_enclosed else contextlib.nullcontext()
        with pytest.raises(spanbrake.BudgetExceeded), scope:
            self.play(model, Agent([self.search], {} if is_enclosed else budget))
        assert len(model.seen["first_task"]) == 3
        assert self.outcome() == "budget"

    def test_a_denied_call_never_runs_and_stops_the_run(self, style):
        def gate(tool, arguments):
            assert (tool, arguments) == (self.driver.tool_name("search"), {"query": "salaries"})
            return policy.deny("Salaries are private.")

        model = Model(first_task=[self.call(query="salaries"), "Done"])
        with pytest.raises(spanbrake.PolicyDenied) as stop:
            self.play(model, Agent([self.search], {"policy": gate}), style)
        assert stop.value.record.message == "Salaries are private."
        assert self.ran == []
        assert len(model.seen["first_task"]) == 1
        assert self.outcome() == "policy"

    def test_a_gate_that_raises_denies(self):
        model = Model(first_task=[self.call(query="cats"), "Done"])
        with pytest.raises(spanbrake.PolicyDenied):
            self.play(model, Agent([self.search], {"policy": lambda tool, arguments: 1 / 0}))
        assert self.ran == []

    def test_the_model_reads_a_gates_instruction_and_goes_on(self):
        def gate(tool, arguments):
            is_private = arguments["query"] == "salaries"
            return policy.instruct("Look for perks instead.") if is_private else policy.allow()

        model = Model(first_task=[self.call(query="salaries"), self.call(query="perks"), "Done"])
        assert self.play(model, Agent([self.search], {"policy": gate})) == "Done"
        assert self.ran == ["perks"]
        assert "Look for perks instead." in model.seen["first_task"][1]
        assert values(self.captured.tools, attr.OUTCOME) == ["skipped", None]

    @pytest.mark.parametrize("choice", ["approve", "reject"])
    def test_a_call_waits_for_approval(self, choice):
        def person():
            deadline = time.monotonic() + PATIENCE
            while not (requests := spanbrake.pending()) and time.monotonic() < deadline:
                time.sleep(0.02)
            ran_before = list(self.ran)
            spanbrake.decide(requests[0].id, choice, note="As agreed.")
            return ran_before

        search = spanbrake.tool(approval=["query"])(self.search)
        approvals = spanbrake.Approvals([Inbox()], timeout=PATIENCE)
        model = Model(first_task=[self.call(query="cats"), "Done"])
        with ThreadPoolExecutor() as pool:
            decision = pool.submit(person)
            assert self.play(model, Agent([search], {"approvals": approvals})) == "Done"
        assert decision.result() == []
        assert self.ran == (["cats"] if choice == "approve" else [])
        assert ("rejected" in model.seen["first_task"][1]) == (choice == "reject")
        assert [span.name for span in self.captured.spans].count("await_approval") == 1

    def test_a_tools_error_is_recorded_once_and_the_model_reads_it(self):
        def lookup(order: str) -> str:
            """Find an order."""
            raise LookupError("No such order")

        model, records = Model(first_task=[self.call("lookup", order="7"), "Sorry"]), []
        assert self.play(model, Agent([lookup], {"on_failure": records.append})) == "Sorry"
        assert "No such order" in model.seen["first_task"][1]
        (record,) = records
        assert (record.tool, record.input) == (self.driver.tool_name("lookup"), {"order": "7"})
        assert "No such order" in record.message
        (span,) = self.captured.tools
        assert not span.status.is_ok
        assert span.attributes[attr.FAILURE_TYPE] == record.type
        assert self.outcome() == "recovered"

    def test_by_default_nothing_of_ours_holds_content(self, caplog):
        def lookup(order: str) -> str:
            """Find an order."""
            raise LookupError("No zebracorn")

        helper = Agent([self.search, lookup], name="helper")
        model = Model(
            first_task=[self.driver.delegation(helper, "second_task zebracorn")],
            second_task=[self.call("lookup", order="zebracorn"), self.call(query="zebracorn")],
        )
        with pytest.raises(spanbrake.LoopDetected) as stop:
            self.play(model, Agent(helpers=[helper]), prompt="first_task zebracorn")
        # Pydantic AI's instrumentation writes content on its own spans unless it is told not to.
        spans = [s for s in self.captured.spans if s.instrumentation_scope.name != "pydantic-ai"]
        logged = [record.getMessage() for record in caplog.records if record.name == "spanbrake"]
        assert "zebracorn" in str(stop.value.record.input)
        assert "zebracorn" not in str([stop.value, logged, *(span.to_json() for span in spans)])

    def test_an_api_error_fails_the_run(self):
        with pytest.raises(Exception, match="The request is wrong"):
            self.play(Model(first_task=[ApiError(400, "The request is wrong")]), Agent())
        assert self.outcome() == "failed"

    def test_a_sub_agent_is_in_its_parents_tree_and_totals(self):
        helper = Agent([self.search], name="helper")
        model = Model(
            first_task=[self.driver.delegation(helper, "second_task"), "Done"],
            second_task=[self.call(query="cats"), "Found"],
        )
        assert self.play(model, Agent(helpers=[helper])) == "Done"
        self.assert_each_call_counts_once(turns=4, tools=2)
        (inner,) = [span for span in self.captured.agents if span is not self.root()]
        search, delegation = self.captured.tools
        assert inner.attributes[attr.AGENT_NAME] == "helper"
        assert inner.attributes[attr.RUN_COST] == pytest.approx(2 * self.driver.cost_of_a_turn)
        assert is_under(search, inner, self.captured.spans)
        assert is_under(inner, delegation, self.captured.spans)

    def test_a_loop_in_a_sub_agent_stops_its_parent(self):
        helper = Agent([self.search], name="helper")
        model = Model(
            first_task=[self.driver.delegation(helper, "second_task"), "Done"],
            second_task=[self.call(query="refunds")],
        )
        with pytest.raises(spanbrake.LoopDetected):
            self.play(model, Agent(helpers=[helper]))
        assert len(self.ran) == 4
        assert len(model.seen["first_task"]) == 1
        assert self.outcome() == "loop"

    def test_concurrent_runs_keep_apart(self):
        both_began = threading.Barrier(2, timeout=PATIENCE)

        def together(_):
            both_began.wait()
            return self.call(query="refunds")

        refunds, agent = self.call(query="refunds"), Agent([self.search])
        model = Model(first_task=[together, refunds, "Done"], second_task=[together, refunds])

        async def both(server):
            runs = [self.driver.arun(server, agent, task) for task in model.seen]
            return await asyncio.gather(*runs, return_exceptions=True)

        with self.driver.server(model) as server:
            healthy, looping = asyncio.run(both(server))
        assert healthy == "Done"
        assert isinstance(looping, spanbrake.LoopDetected)
        assert len(self.ran) == 2 + 4
        agents = self.captured.agents
        totals = zip(values(agents, attr.RUN_OUTCOME), values(agents, attr.RUN_TURNS), strict=True)
        assert sorted(totals) == [("completed", 3), ("loop", 5)]
        assert len({span.context.trace_id for span in agents}) == 2

    def test_a_cancelled_run_ends_as_cancelled(self):
        waiting, released = threading.Event(), threading.Event()

        def slow(_):
            waiting.set()
            released.wait(PATIENCE)
            return "Too late"

        async def cancel(server):
            task = asyncio.create_task(self.driver.arun(server, Agent([self.search]), "first_task"))
            assert await asyncio.to_thread(waiting.wait, PATIENCE)
            task.cancel()
            try:
                with pytest.raises(asyncio.CancelledError):
                    await task
            finally:
                released.set()

        with self.driver.server(Model(first_task=[self.call(query="cats"), slow])) as server:
            asyncio.run(cancel(server))
        assert self.outcome() == "cancelled"
        assert self.root().attributes[attr.RUN_COST] >= self.driver.cost_of_a_turn * 0.999
        assert len(self.captured.tools) == 1

    def test_it_guards_without_tracing(self):
        spanbrake.shutdown()
        with pytest.raises(spanbrake.LoopDetected):
            self.play(Model(first_task=[self.call(query="refunds")]), Agent([self.search]))
        assert len(self.ran) == 4

    def test_the_example_runs(self, tmp_path):
        example = EXAMPLES / f"guard_{self.driver.framework}.py"
        with self.driver.server(lambda request: "Hello") as server:
            env = clean_env(**{"HOME": tmp_path, **self.driver.environment(server)})
            done = subprocess.run(
                [sys.executable, example], env=env, cwd=tmp_path, capture_output=True, text=True
            )
        assert done.returncode == 0, done.stderr
        assert "Hello" in done.stdout
