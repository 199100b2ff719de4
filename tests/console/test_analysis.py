import statistics
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanbrake import analysis
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Store
from support.stored import FRESH, OUTPUT, READ, WRITE, Recording, failure


@pytest.fixture
def explain(home):
    def store_and_explain(run):
        Store(home).write(run.request())
        return analysis.explain(run.id)

    return store_and_explain


def causes(parts):
    return {part.name or part.kind: part.cost_usd for part in parts}


def kinds(found):
    return {(finding.kind, finding.subject) for finding in found.findings}


def test_a_tool_pays_on_every_turn_that_carries_its_result_at_the_rate_paid(explain):
    run = Recording()
    run.model(0, 100, write=2000)
    run.model(0, 50, read=2000, write=10_100, results=[("fetch_orders", 40_000)])
    run.model(250, 80, read=12_100, results=[("search", 800)])
    found = explain(run.end())
    assert causes(found.by_cause) == pytest.approx(
        {
            "fetch_orders": 10_000 * (WRITE + READ),
            "search": 200 * FRESH,
            "prompt": 2000 * (WRITE + 2 * READ),
            "replies": 100 * (WRITE + READ) + 50 * FRESH,
            "output": 230 * OUTPUT,
        }
    )
    assert found.findings[0].text.startswith(
        "Turn 2 cost $0.039 of $0.054, because fetch_orders returned 40 KB."
    )


def test_results_of_one_turn_share_its_growth_by_size(explain):
    run = Recording()
    run.model(1000, 100)
    run.model(5100, 0, results=[("big", 12_000), ("small", 4000)])
    by_cause = causes(explain(run.end()).by_cause)
    assert (by_cause["big"], by_cause["small"]) == pytest.approx((3000 * FRESH, 1000 * FRESH))


def test_a_result_stops_costing_once_it_is_edited_out(explain):
    run = Recording()
    run.model(1000, 100)
    run.model(11_100, 100, results=[("fetch", 40_000)])
    edit = {attr.INPUT_CHANGED: ["history"], attr.INPUT_OFFSET: 0, attr.INPUT_OTHER_BYTES: 900}
    run.model(3200, 100, results=[("search", 8000)], more=edit)
    last = causes(explain(run.end()).turns[2].causes)
    assert "fetch" not in last
    assert last["search"] == pytest.approx(2000 * FRESH, rel=0.01)
    assert last["replies"] == pytest.approx(200 * FRESH)


def test_a_call_that_failed_unbilled_hands_its_results_to_the_next(explain):
    for repeated in (True, False):
        run, results = Recording(), [("fetch", 4000)]
        run.model(1000, 100)
        run.model(0, 0, results=results, more=failure("transient"))
        again = {attr.INPUT_OFFSET: 2 if repeated else 3, attr.INPUT_OTHER_BYTES: 0}
        run.model(2100, 10, results=results if repeated else (), more=again)
        found = explain(run.end())
        assert causes(found.by_cause)["fetch"] == pytest.approx(1000 * FRESH)
        assert found.turns[2].results == {"fetch": 4000}


def test_a_run_that_joins_a_conversation_midway_does_not_blame_the_instructions(explain):
    run = Recording()
    run.model(9000, 0, results=[("fetch", 1000)], more={attr.INPUT_OFFSET: 12})
    assert causes(explain(run.end()).by_cause).keys() == {"earlier", "fetch"}


def test_another_librarys_spans_are_explained_from_the_tools_between_them(explain):
    run = Recording(declared=False)
    plain = dict.fromkeys([attr.INPUT_OFFSET, attr.INPUT_OTHER_BYTES, attr.COST_INPUT])
    plain[attr.COST_OUTPUT] = None
    run.model(1000, 100, more=plain)
    run.tool("fetch")
    run.model(6100, 100, more=plain)
    run.model(7000, 100, more=plain)  # nothing ties this one to the others
    assert causes(explain(run).by_cause)["fetch"] == pytest.approx(5000 * FRESH)


steps = st.fixed_dictionaries(
    {
        "fresh": st.integers(0, 9000),
        "output": st.integers(0, 2000),
        "read": st.integers(0, 9000),
        "write": st.integers(0, 9000),
        "results": st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 50_000)), max_size=3),
        "more": st.fixed_dictionaries(
            {},
            optional={
                attr.INPUT_CHANGED: st.sampled_from([["history"], ["system"], ["model", "tools"]]),
                attr.CONTEXT_TOKENS: st.integers(0, 20_000),
                attr.CONVERSATION: st.integers(1, 2),
                attr.COST_INPUT: st.none(),
                attr.COST_FEES: st.just(0.02),
                attr.AGENT_NAME: st.just("helper"),
            },
        ),
    }
)


@settings(max_examples=60)
@given(st.lists(steps, min_size=1, max_size=8), st.integers(0, 9))
def test_the_parts_sum_to_the_total_whatever_happened(turns, lost):
    run = Recording()
    for turn in turns:
        run.model(**turn)
        run.tool(at=run.now_ns - 400_000_000, seconds=0.7)
    run.end()
    del run.spans[2 * lost : min(2 * lost + 1, len(run.spans) - 1)]
    with tempfile.TemporaryDirectory() as home:
        Store(home).write(run.request())
        found = analysis.explain(home=home)
    for parts in (found.by_cause, found.by_model, found.by_agent):
        assert sum(part.cost_usd for part in parts) == pytest.approx(run.cost, abs=2e-6)
    assert sum(found.timing.seconds.values()) == pytest.approx(found.run.seconds)


@pytest.mark.parametrize(
    ("changed", "idle", "cause"),
    [
        (["system"], 0, "system"),
        (["tools"], 0, "tools"),
        (None, 400, "expired"),
        (None, 0, "unknown"),
    ],
)
def test_a_cache_break_has_its_cause_and_its_price(explain, changed, idle, cause):
    run = Recording(ago=1000)
    run.model(0, 10, write=8000)
    run.model(0, 10, read=8000, write=50)
    run.tool(seconds=idle)
    run.model(0, 10, write=8100, more={attr.INPUT_CHANGED: changed})
    run.model(0, 10, read=8100, write=50)
    found = explain(run.end())
    assert [turn.cache_break for turn in found.turns] == [
        None,
        None,
        analysis.CacheBreak(cause, 8050, pytest.approx(8050 * (WRITE - READ))),
        None,
    ]
    assert ("cache_break", cause) in kinds(found)


def test_a_long_prompt_sent_again_and_again_uncached_is_pointed_out(explain):
    run = Recording()
    for turn in range(5):
        run.model(10_000 + 100 * turn, 50)
    (finding,) = explain(run.end()).findings
    cached = 10_400 * WRITE + (10_000 + 10_100 + 10_200 + 10_300) * READ
    assert (finding.kind, finding.cost_usd) == ("no_cache", pytest.approx(51_000 * FRESH - cached))


def test_time_is_split_once_among_parallel_nested_and_waiting_steps(explain):
    run = Recording()
    run.model(seconds=2, more={attr.TIME_TO_FIRST_CHUNK: 0.4})
    together = run.now_ns
    run.tool("crunch", {attr.TOOL_CPU_SECONDS: 3.0}, seconds=4, at=together)
    run.tool("coroutine", seconds=4, at=together)
    start = run.now_ns
    call = run.tool("refund", {attr.TOOL_CPU_SECONDS: 0.0}, seconds=13)
    run.span("pause", {attr.KIND: "pause"}, parent=call.span_id, at=start, seconds=10)
    run.span(
        "retry", {attr.KIND: "recovery"}, parent=call.span_id, at=start + 11 * 10**9, seconds=1
    )
    run.now_ns += 10**9
    found = explain(run.end())
    assert found.timing.seconds == pytest.approx(
        {"people": 10, "tool_waiting": 2.5, "model": 2, "tool": 2, "tool_cpu": 1.5}
        | {"retries": 1, "other": 1}
    )
    assert found.timing.first_token_seconds == 0.4
    assert kinds(found) == {("cpu_bound", "crunch"), ("waiting", "refund")}


def test_a_tool_that_may_have_shared_a_processor_is_not_called_io_bound(explain):
    run = Recording()
    run.tool("crunch", {attr.TOOL_CPU_SECONDS: 1.0}, seconds=4)
    assert kinds(explain(run.end())) == {("slow_tool", "crunch")}


def test_a_resumed_run_is_one_run_and_the_wait_is_not_its_time(explain):
    first, second = Recording(ago=1000), Recording(ago=100)
    second.id = second.common[attr.RUN_ID] = first.id
    first.model()
    second.model()
    explain(first.end("interrupted"))
    found = explain(second.end())
    assert (found.run.outcome, found.run.turns) == ("completed", 2)
    assert found.run.cost_usd == pytest.approx(first.cost + second.cost)
    assert found.timing.seconds["resume"] == pytest.approx(899, abs=1)
    assert analysis.stats().seconds_median == pytest.approx(2)


def test_only_repeats_with_an_unchanging_result_and_no_loop_are_cacheable(explain):
    run = Recording()
    for name, results, last in [
        ("rates", "aa", {}),
        ("status", "abb", {}),
        ("stuck", "aaa", {attr.LOOP_ACTION: "warn"}),
    ]:
        for number, result in enumerate(results, 1):
            call = {attr.TOOL_FINGERPRINT: name, attr.TOOL_RESULT_FINGERPRINT: result}
            run.tool(name, call | (last if number == len(results) else {}))
    assert kinds(explain(run.end())) == {("cacheable", "rates"), ("loop", "stuck")}


def test_steps_whose_parent_was_not_stored_sit_under_their_agent(explain):
    run = Recording()
    run.model(parent=b"not here")
    start = run.now_ns
    inner = {attr.AGENT_NAME: "helper"}
    run.model(parent=b"nor here", more=inner)
    agent = {**inner, attr.OPERATION: "invoke_agent", attr.RUN_OUTCOME: "completed"}
    run.span("invoke_agent helper", agent, at=start - 1, seconds=1.1, parent=b"gone too")
    found = explain(run.end())
    assert [(node.depth, node.kind) for node in found.nodes] == [
        (0, "agent"),
        (1, "model"),
        (1, "agent"),
        (2, "model"),
    ]
    assert causes(found.by_agent).keys() == {"support", "helper"}


def test_spans_that_are_each_others_parents_are_all_shown(explain):
    run = Recording()
    run.model(id=b"aaaaaaaa", parent=b"bbbbbbbb")
    run.model(id=b"bbbbbbbb", parent=b"aaaaaaaa")
    run.tool(id=b"cccccccc", parent=b"cccccccc")
    run.tool(parent=b"aaaaaaaa", at=run.start_ns - 5)
    assert len(explain(run).nodes) == 4


def test_rates_leave_out_runs_that_are_going_or_were_cancelled(home):
    costs = []
    plan = ["completed"] * 5 + ["recovered", "loop", "failed", "cancelled", None]
    for number, outcome in enumerate(plan):
        run = Recording(common={attr.ENVIRONMENT: "prod" if number % 2 else "dev"})
        for _ in range(number + 1):
            run.model()
        if number in (4, 6):
            run.tool(more={attr.LOOP_ACTION: "warn"})
        if number in (5, 7):
            run.span("retry", {attr.KIND: "recovery", **failure("transient")})
        costs.append(run.cost)
        Store(home).write((run.end(outcome) if outcome else run).request())
    stats = analysis.stats()
    assert (stats.runs, stats.completion_rate, stats.loop_rate) == (10, 6 / 8, 2 / 8)
    assert (stats.warning_rescue_rate, stats.recovery_rescue_rate) == (0.5, 0.5)
    assert (stats.turns_median, stats.failures_by_type) == (4.5, {"transient": 2})
    p95 = statistics.quantiles(costs[:8], n=20, method="inclusive")[-1]
    assert (stats.cost_usd, stats.cost_p95_usd) == pytest.approx((sum(costs), p95))
    assert stats.cost_per_failure_usd == pytest.approx(statistics.mean(costs[6:8]))
    assert analysis.stats_by("environment")["prod"] == analysis.stats(environment="prod")


def test_like_failures_are_grouped_and_ranked_by_what_they_lost(home):
    for seconds in (5, 30):
        run = Recording()
        run.tool("search", failure("transient", f"no answer in {seconds} s", 9.0))
        Store(home).write(run.end("recovered").request())
    run = Recording()
    run.tool("search", failure("transient", "no answer in 1.5 s", 0.1))
    run.tool("pay", failure("permanent", "refused", 0.2))
    run.tool("pay", failure("permanent", "refused", 0.5))
    Store(home).write(run.end("failed").request())
    groups = analysis.group_failures(analysis.failures())
    assert [(g.tool, g.count, g.runs, g.finished_runs, g.lost_usd) for g in groups] == [
        ("pay", 2, 1, 0, 0.5),
        ("search", 3, 3, 2, 0),
    ]


def test_bad_arguments_name_the_cause():
    with pytest.raises(TypeError, match="'env' is not an option"):
        analysis.runs(env="prod")
    with pytest.raises(ValueError, match="cannot group by 'month'"):
        analysis.stats_by("month")
    with pytest.raises(LookupError, match="no run"):
        analysis.explain()
