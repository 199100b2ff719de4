"""``AgentSpanProcessor`` by itself, on spans that some other library makes."""

import gc
import json
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanLimits, TracerProvider

from dialects.playback import NAMES, load
from spanbrake import AgentSpanProcessor, Price
from spanbrake.testing.spans import CapturedSpans
from spanbrake.tracing.marking import EndedSpan, Marker
from spanbrake_exporter import attributes as attr

COST = 0.0015  # of the default call below


class Service:
    def __init__(self, *, first=True, limits=None, **options):
        self.records = []
        self.provider = TracerProvider(shutdown_on_exit=False, span_limits=limits)
        processor = AgentSpanProcessor(on_failure=self.records.append, **options)
        if first:
            self.provider.add_span_processor(processor)
        self.captured = CapturedSpans(self.provider)
        if not first:
            self.provider.add_span_processor(processor)

    def span(self, attributes=None, library="library"):
        return self.provider.get_tracer(library).start_as_current_span("x", attributes=attributes)

    def agent(self, name):
        return self.span({attr.OPERATION: "invoke_agent", attr.AGENT_NAME: name})

    def tool(self, name="search", arguments='{"q": 1}', result="Nothing"):
        given = {attr.TOOL_NAME: name, attr.TOOL_ARGUMENTS: arguments, attr.TOOL_RESULT: result}
        known = {key: value for key, value in given.items() if value is not None}
        return self.span({attr.OPERATION: "execute_tool", **known})

    def model(self, extra=None, library="library"):
        attributes = {
            attr.OPERATION: "chat",
            attr.PROVIDER: "anthropic",
            attr.REQUEST_MODEL: "claude-haiku-4-5",
            attr.INPUT_TOKENS: 1000,
            attr.OUTPUT_TOKENS: 100,
        }
        return self.span(attributes | (extra or {}), library)

    @property
    def last(self):
        return self.captured.spans[-1].attributes

    @property
    def total(self):
        return sum(span.attributes.get(attr.COST, 0) for span in self.captured.spans)

    @property
    def actions(self):
        return [span.attributes.get(attr.LOOP_ACTION) for span in self.captured.tools]


def do(*spans):
    for span in spans:
        with span:
            pass


@pytest.mark.parametrize("first", [True, False])
def test_it_marks_before_the_exporter_sees_whichever_was_added_first(first):
    service = Service(first=first)
    do(service.model())
    assert service.last[attr.COST] == pytest.approx(COST)


@pytest.mark.parametrize("name", ["cache_write", "cache_creation"])
@pytest.mark.parametrize("stated_input", [125, 5])
def test_either_cache_write_spelling_is_priced_at_its_rate(name, stated_input):
    service = Service()
    cached = {attr.CACHE_READ_TOKENS: 100, f"gen_ai.usage.{name}.input_tokens": 20}
    do(service.model({attr.INPUT_TOKENS: stated_input, **cached}))
    assert service.last[attr.COST] == pytest.approx((5 + 100 * 0.1 + 20 * 1.25 + 500) / 1e6)


def test_a_price_comes_from_the_span_the_user_the_list_or_the_library_in_that_order():
    service = Service(prices={"mine": Price(10, 0)})
    for extra, cost in [
        ({attr.COST: 7.0, attr.REQUEST_MODEL: "mine"}, 7.0),
        ({attr.REQUEST_MODEL: "mine", "operation.cost": 3.0}, 0.01),
        ({"operation.cost": 3.0}, COST),
        ({attr.REQUEST_MODEL: "nobodys", "operation.cost": 3.0}, 3.0),
    ]:
        with service.agent("a"):
            do(service.model(extra))
        assert service.last[attr.RUN_COST] == pytest.approx(cost)


def test_an_unknown_model_is_unpriced_and_the_total_incomplete():
    service = Service()
    with service.agent("a"):
        do(service.model({attr.REQUEST_MODEL: "nobodys"}))
        assert (service.last[attr.UNPRICED], service.last.get(attr.COST)) == (True, None)
    assert service.last[attr.RUN_COST_INCOMPLETE]


def test_totals_climb_through_nested_agents_and_plain_spans():
    service = Service()
    with service.span(), service.agent("outer"):
        do(service.model())
        with service.span(), service.tool("delegate"), service.agent("inner"):
            do(service.model(), service.tool(), service.model())
        do(service.model())
    inner, outer = (span.attributes for span in service.captured.agents)
    assert (inner[attr.RUN_TURNS], inner[attr.RUN_TOOL_CALLS]) == (2, 1)
    assert (outer[attr.RUN_TURNS], outer[attr.RUN_TOOL_CALLS]) == (4, 2)
    assert outer[attr.RUN_COST] == pytest.approx(service.total) == pytest.approx(4 * COST)
    assert (attr.ROOT in inner, attr.ROOT in outer) == (False, True)
    assert [span.attributes[attr.TURN] for span in service.captured.models] == [1, 1, 2, 2]


@pytest.mark.parametrize("seed", range(20))
def test_any_tree_adds_up_to_its_requests(seed):
    service, chance, requests = Service(), random.Random(seed), []

    def grow(depth):
        for _ in range(chance.randint(1, 3)):
            if depth == 4 or chance.random() < 0.4:
                requests.append(1)
                with service.model():
                    do(*[service.model(library="sdk")] * chance.randint(0, 1))
            else:
                with chance.choice([service.span, service.tool, lambda: service.agent("a")])():
                    grow(depth + 1)

    with service.agent("root"):
        grow(0)
    assert service.last[attr.RUN_TURNS] == len(requests)
    assert service.total == pytest.approx(service.last[attr.RUN_COST])
    assert service.total == pytest.approx(COST * len(requests))


def test_a_second_processor_changes_nothing():
    service = Service()
    service.provider.add_span_processor(AgentSpanProcessor(on_failure=service.records.append))
    with service.agent("a"):
        for _ in range(6):
            do(service.model(), service.tool())
    assert service.last[attr.RUN_COST] == pytest.approx(service.total) == pytest.approx(6 * COST)
    assert len(service.records) == 1


@pytest.mark.parametrize("response_id", [{}, {attr.RESPONSE_ID: "one"}])
def test_two_libraries_spans_for_one_request_count_once_also_as_siblings(response_id):
    service = Service()
    with service.agent("a") as agent, service.model(response_id, "other"), trace.use_span(agent):
        do(service.model({attr.RESPONSE_ID: "one"}))
    assert service.captured.models[-1].attributes[attr.DUPLICATE]
    assert service.total == pytest.approx(service.last[attr.RUN_COST]) == pytest.approx(COST)


def test_two_libraries_requests_that_only_look_alike_both_count():
    service = Service()
    with service.agent("a"):
        do(service.model(), service.model(library="other"))
        around = trace.get_current_span()
        with service.model({attr.RESPONSE_ID: "two"}, "other"), trace.use_span(around):
            do(service.model({attr.RESPONSE_ID: "one"}))
    assert service.last[attr.RUN_TURNS] == 4


def test_a_model_inside_a_tool_inside_a_model_span_is_a_request_of_its_own():
    service = Service()
    with service.model(), service.tool():
        do(service.model())
    assert service.total == pytest.approx(2 * COST)


def test_reordered_keys_are_a_repeat_with_one_record_for_the_loop():
    service = Service()
    with service.agent("a"):
        for text in ['{"a": 1, "b": 2}', '{"b": 2, "a": 1}'] * 4:
            do(service.model(), service.tool(arguments=text))
    assert service.actions == [None, None, "warn", "warn", "stop", "stop", "stop", "stop"]
    assert [(record.type, record.turn) for record in service.records] == [("loop", 5)]
    assert (service.last[attr.LOOP_ACTION], service.last[attr.LOOP_OBSERVED]) == ("stop", True)


@pytest.mark.parametrize("arguments", [None, "", "__REDACTED__"])
@pytest.mark.parametrize("fails", [False, True])
def test_a_span_with_no_arguments_is_never_a_repeat(arguments, fails):
    service = Service()
    with service.agent("a"):
        for _ in range(40):
            do(service.model())
            with service.tool(arguments=arguments) as span:
                span.set_status(trace.StatusCode.ERROR if fails else trace.StatusCode.OK)
    assert set(service.actions) == {None}


def test_arguments_cut_by_a_length_limit_are_never_a_repeat():
    service = Service(limits=SpanLimits(max_attribute_length=64))
    with service.agent("a"):
        for page in range(10):
            do(service.tool(arguments=json.dumps({"text": "same " * 20, "page": page})))
    assert set(service.actions) == {None}


def test_a_final_answer_ends_a_loop_unless_a_tool_got_it():
    answer = {attr.FINISH_REASONS: ["end_turn"]}
    chat, looping = Service(), Service()
    with chat.agent("a"):
        for _ in range(6):
            do(chat.model(), chat.tool(), chat.model(answer))
    with looping.agent("a"):
        for _ in range(6):
            do(looping.model())
            with looping.tool():
                do(looping.model(answer))
    assert set(chat.actions) == {None}
    assert looping.actions[-1] == "stop"


def test_agents_side_by_side_keep_their_own_history():
    service = Service()

    def run(context):
        with trace.use_span(context), service.agent("worker"):
            for _ in range(2):
                do(service.model(), service.tool())

    with service.agent("boss") as boss, ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [boss] * 50))
    assert set(service.actions) == {None}
    assert service.last[attr.RUN_COST] == pytest.approx(100 * COST)


@pytest.mark.parametrize("capture", ["off", "failures"])
def test_an_error_on_its_way_up_is_one_record(capture):
    service = Service(capture=capture)
    with pytest.raises(TimeoutError), service.agent("a"), service.tool(result=None):
        raise TimeoutError("too slow")
    (record,) = service.records
    assert (record.type, record.tool, record.input) == ("transient", "search", {"q": 1})
    tool, agent = (span.attributes for span in service.captured.spans)
    assert tool[attr.FAILURE_ID] == agent[attr.FAILURE_ID] == record.id
    assert agent[attr.RUN_OUTCOME] == "failed"
    assert ("too slow" in tool.get(attr.FAILURE_MESSAGE, "")) == (capture == "failures")


def test_a_cancellation_is_no_failure_and_a_truncated_reply_is_one():
    service = Service()
    do(service.model({attr.ERROR_TYPE: "asyncio.exceptions.CancelledError"}))
    assert (service.last[attr.OUTCOME], service.records) == ("cancelled", [])
    do(service.model({attr.FINISH_REASONS: ["length"]}))
    assert [record.error_type for record in service.records] == ["length"]


def test_the_services_other_spans_are_left_as_they_are():
    service = Service()
    with pytest.raises(KeyError), service.agent("a"), service.span({"db.system": "sqlite"}):
        raise KeyError
    assert dict(service.captured.spans[0].attributes) == {"db.system": "sqlite"}


SPANS = [span["attributes"] for name in NAMES for span in load(name)[:4]]
VALUES = st.one_of(
    st.text(max_size=5),
    st.sampled_from(['{"input_str": 1, "kwargs": []}', '{"type": "tool", "tool_call_id": {}}']),
    st.integers(),
    st.floats(),
    st.booleans(),
    st.lists(st.integers(), max_size=2),
)


@given(st.sampled_from(SPANS), st.data())
def test_an_attribute_of_any_type_breaks_nothing(attributes, data):
    odd = data.draw(st.dictionaries(st.sampled_from(sorted(attributes)), VALUES, max_size=6))
    marks = Marker().mark(EndedSpan(1, 2, 3, attributes | odd, 1, library="library"))
    assert 0 <= marks.get(attr.COST, 0) < float("inf")


@contextmanager
def measuring():
    def held():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield held
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["traces that never end", "one endless trace"])
def test_state_levels_off(shape):
    marker = Marker(most_traces=100)

    def feed(numbers):
        for n in numbers:
            call = {attr.OPERATION: "execute_tool", attr.TOOL_NAME: "t", attr.TOOL_CALL_ID: str(n)}
            call |= {attr.TOOL_ARGUMENTS: str(n), attr.TOOL_RESULT: "ok"}
            trace_id = n if shape == "traces that never end" else 1
            marker.mark(EndedSpan(trace_id, 2 * n, 2 * n + 1, call, n, agent_id=n, library="l"))

    with measuring() as held:
        feed(range(1, 6000))
        early = held()
        feed(range(6000, 18000))
        assert held() < early * 1.2


def test_an_open_span_does_not_keep_its_ended_ancestors():
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(AgentSpanProcessor())
    tracer = provider.get_tracer("library")
    span = tracer.start_span("first")
    with measuring() as held:
        for _ in range(2000):
            span, parent = tracer.start_span("next", trace.set_span_in_context(span)), span
            parent.end()
        assert held() < 200_000
