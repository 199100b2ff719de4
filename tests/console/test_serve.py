"""What ``spanbrake serve`` does with spans, as a real process on a real socket."""

import gzip
import json
import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from spanbrake.console.receiver.ordering import Ordering
from spanbrake_exporter import from_request
from spanbrake_exporter.store import Reader
from support.otlp import Receiver, Reply, wait_until
from support.serving import (
    PATIENCE,
    Serve,
    Trace,
    body_of,
    interleaved,
    looping,
    marked_in_process,
    post,
    send,
    varied_run,
    verdict,
)
from support.tools import clean_env

CALL_COST = (1000 * 3 + 100 * 15) / 1e6
MARKER = "planted-marker-7f3a"
JSON = {"Content-Type": "application/json"}


@pytest.fixture
def backend():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server for the tests that leave it as it was."""
    home = tmp_path_factory.mktemp("serve")
    with Receiver() as backend, Serve("--home", home, **backend.otlp_env) as serve:

        def forwarded(trace):
            def arrived():
                spans = [span for span in backend.spans if span.trace_id == trace.id]
                return len(spans) >= len(trace.spans) and sorted(spans, key=lambda one: one.end)

            return wait_until(arrived, PATIENCE)

        serve.forwarded, serve.home = forwarded, home
        yield serve


def marked(shared, trace):
    send(shared.url, trace.spans)
    return [span.attributes for span in shared.forwarded(trace)]


def test_a_run_is_priced_marked_stored_and_forwarded(shared):
    trace = looping(Trace())
    trace.agent()
    *steps, run = marked(shared, trace)
    assert steps[0]["gen_ai.usage.cost"] == pytest.approx(CALL_COST)
    assert [step.get("spanbrake.failure.type") for step in steps].count("loop") == 1
    assert run["spanbrake.loop.kind"] == "repeat"
    assert run["spanbrake.run.cost_usd"] == pytest.approx(8 * CALL_COST)
    (stored,) = wait_until(lambda: Reader(shared.home).find(trace.id))
    assert (stored.agent, stored.looped, stored.turns) == ("researcher", True, 8)


def test_shuffled_and_repeated_spans_get_the_verdicts_of_in_process_detection(backend):
    traces = [varied_run(seed) for seed in range(60)]
    spans = interleaved(traces)
    jumbled = spans + spans[::3]
    random.Random(1).shuffle(jumbled)
    with Serve(hold=600, **backend.otlp_env) as serve:
        for at in range(0, len(jumbled), 40):
            send(serve.url, jumbled[at : at + 40])
        assert serve.stop() == 0
    expected = {key: verdict(values) for key, values in marked_in_process(traces).items()}
    assert len(backend.spans) == len(spans)
    assert {span.span_id: verdict(span.attributes) for span in backend.spans} == expected


def test_a_span_that_comes_after_its_run_is_still_priced_and_a_repeat_is_dropped(shared):
    trace = Trace()
    late, *rest = trace.chat(), trace.chat(), trace.agent()
    trace.spans = rest
    marked(shared, trace)
    trace.spans = [late, *rest]
    first, *others = marked(shared, trace)
    assert first["gen_ai.usage.cost"] == pytest.approx(CALL_COST)
    assert len(others) == 2
    wait_until(lambda: [run.spans for run in Reader(shared.home).find(trace.id)] == [3])
    assert Reader(shared.home).find(trace.id)[0].cost_usd == pytest.approx(2 * CALL_COST)


def test_spans_that_are_marked_already_are_left_alone(shared):
    trace = Trace()
    trace.chat({"spanbrake.turn": 7, "gen_ai.usage.cost": 5.0})
    for _ in range(8):
        trace.tool("poll", {}, "same", {"spanbrake.turn": 7})
    trace.agent(attributes={"spanbrake.run.outcome": "completed", "spanbrake.run.cost_usd": 5.0})
    found = marked(shared, trace)
    assert [verdict(one) for one in found] == [verdict(span.attributes) for span in trace.spans]


@pytest.mark.slow
def test_the_spans_of_a_guarded_agent_that_shares_its_store_pass_through_unchanged(backend):
    with Receiver() as direct:
        demo = [sys.executable, "-m", "spanbrake", "demo"]
        subprocess.run(demo, env=clean_env(**direct.otlp_env), check=True, capture_output=True)
    with Serve(SPANBRAKE_CAPTURE="all", **backend.otlp_env) as serve:
        for request in direct.requests:
            send(serve.url, request.body)
        serve.stop()
    before = {span.span_id: verdict(span.attributes) for span in direct.spans}
    assert len(before) > 10
    assert {span.span_id: verdict(span.attributes) for span in backend.spans} == before


def test_a_request_that_two_libraries_traced_side_by_side_is_priced_once(shared):
    trace = Trace()
    same_reply = {"gen_ai.response.id": "msg_1"}
    trace.chat(same_reply)
    trace.chat(same_reply)
    trace.agent()
    other = ExportTraceServiceRequest.FromString(body_of(trace.spans[1:2]))
    scoped = other.resource_spans[0].scope_spans[0]
    scoped.scope.name = "another.library"
    scoped.spans[0].start_time_unix_nano = trace.spans[0].start_time - 1
    send(shared.url, body_of(trace.spans[::2]) + other.SerializeToString())
    first, second, run = (span.attributes for span in shared.forwarded(trace))
    assert second["spanbrake.duplicate"] is True
    assert first["gen_ai.usage.cost"] == run["spanbrake.run.cost_usd"] == pytest.approx(CALL_COST)


def test_without_arguments_and_results_it_finds_costs_and_failures_but_no_loop(shared):
    trace = Trace()
    for _ in range(10):
        trace.chat()
        trace.tool("search", None, None)
    raised = [("exception", {"exception.type": "TimeoutError"})]
    trace.tool("pay", None, None, error="", events=raised)
    trace.agent()
    *_, failed, run = marked(shared, trace)
    assert failed["error.type"] == "TimeoutError"
    assert failed["spanbrake.failure.type"] == "transient"
    assert "spanbrake.loop.action" not in run
    assert run["spanbrake.run.cost_usd"] == pytest.approx(10 * CALL_COST)


def test_an_agent_whose_clock_is_behind_still_totals_its_last_call(shared):
    trace = Trace()
    trace.chat()
    trace.agent(skew=-1_500_000)
    run, _ = marked(shared, trace)
    assert run["spanbrake.run.cost_usd"] == pytest.approx(CALL_COST)


def test_sub_agents_that_make_the_same_call_are_no_loop(shared):
    trace = Trace()
    trace.chat()
    helpers = [trace.new_id() for _ in range(8)]
    for helper in helpers:
        looping(trace, turns=1, under=helper)
    for helper in helpers:
        trace.agent("helper", own=helper)
    found = marked(shared, trace)  # the outer agent is still at work
    assert not [one for one in found if "spanbrake.loop.action" in one or "spanbrake.root" in one]


def test_a_loop_is_found_through_the_wrappers_of_each_step_and_inside_a_request(shared):
    trace = Trace()
    agent = trace.new_id()
    for _ in range(8):
        step, before = trace.new_id(), len(trace.spans)
        looping(trace, turns=1, under=step)
        trace.span("step", own=step, under=agent)
        send(shared.url, trace.spans[before:])
        shared.forwarded(trace)
    trace.agent(own=agent)
    trace.span("POST /chat", own=trace.root)
    run = marked(shared, trace)[-2]
    assert (run["spanbrake.loop.action"], run["spanbrake.root"]) == ("stop", True)


@given(st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12), st.integers(0, 5))), st.data())
def test_every_span_is_released_once_and_with_its_request_whatever_the_tree(spans, data):
    requests = [ExportTraceServiceRequest() for _ in range(3)]
    for own, parent, end in spans:
        scope = data.draw(st.sampled_from(requests)).resource_spans.add().scope_spans.add()
        ids = {"span_id": own.to_bytes(8), "parent_span_id": parent.to_bytes(8)}
        span = scope.spans.add(trace_id=b"t" * 16, end_time_unix_nano=end, **ids)
        span.attributes.add(key="gen_ai.operation.name").value.string_value = "execute_tool"
    ordering, released = Ordering(), []
    for batch in [ordering.add(from_request(request)) for request in requests]:
        released += [span.id for span in ordering.release(batch)]
        assert {int.from_bytes(record.span_id) for record in batch.records} <= set(released)
    assert sorted(released) == sorted({own for own, _, _ in spans})


def test_json_and_gzip_are_understood(shared):
    trace = Trace()
    trace.chat()
    values = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "claude-sonnet-4-5"}
    attributes = [{"key": key, "value": {"stringValue": text}} for key, text in values.items()]
    attributes.append({"key": "gen_ai.usage.input_tokens", "value": {"intValue": "1000"}})
    span = {"traceId": trace.id.upper(), "spanId": "00f067aa0ba902b7", "attributes": attributes}
    text = json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]})
    headers = {"Content-Type": "Application/JSON; charset=utf-8", "Content-Encoding": "GZIP"}
    reply = post(shared.url, gzip.compress(text.encode("utf-8-sig")), **headers)
    assert (reply.status_code, reply.json()) == (200, {})
    assert shared.forwarded(trace)[0].attributes["gen_ai.usage.cost"] == pytest.approx(0.003)


def test_a_span_without_ids_is_rejected_and_its_neighbours_are_kept(shared):
    trace = looping(Trace(), turns=1)
    request = ExportTraceServiceRequest.FromString(body_of(trace.spans))
    request.resource_spans[0].scope_spans[0].spans.add(name="no ids")
    reply = post(shared.url, request.SerializeToString())
    assert ExportTraceServiceResponse.FromString(reply.content).partial_success.rejected_spans == 1
    assert len(shared.forwarded(trace)) == 2


def nested(depth):
    request = ExportTraceServiceRequest()
    value = request.resource_spans.add().resource.attributes.add().value
    for _ in range(depth):
        value = value.array_value.values.add()
    return request.SerializeToString()


def empty_spans(count):
    request = ExportTraceServiceRequest()
    request.resource_spans.add().scope_spans.add().MergeFromString(b"\x12\x00" * count)
    return request.SerializeToString()


GZIP = {"Content-Encoding": "gzip"}
BAD_BODIES = {
    "not protobuf": (lambda: b"\xff" * 100, {}, 400),
    "cut short": (lambda: body_of(looping(Trace()).spans)[:-5], {}, 400),
    "not json": (lambda: b"{", JSON, 400),
    "json of another shape": (lambda: b'{"resourceSpans": 5}', JSON, 400),
    "not gzip": (lambda: b"plain", GZIP, 400),
    "gzip cut short": (lambda: gzip.compress(nested(2))[:-9], GZIP, 400),
    "nested protobuf": (lambda: nested(200), {}, 400),
    "nested json": (lambda: b"[" * 100_000 + b"]" * 100_000, JSON, 400),
    "too large": (lambda: b"x" * 17_000_000, {}, 413),
    "too large in chunks": (lambda: (b"x" * 1_000_000 for _ in range(40)), {}, 413),
    "too large unzipped": (lambda: gzip.compress(bytes(20_000_000), 1) * 50, GZIP, 413),
    "too many parts": (lambda: b"\x0a\x00" * 8_000_000, {}, 413),
    "too many json parts": (lambda: b'{"resourceSpans":[' + b"{}," * 5_000_000, JSON, 413),
    "too many spans": (lambda: empty_spans(100_001), {}, 413),
    "a form": (lambda: b"a=1", {"Content-Type": "text/plain"}, 415),
    "brotli": (lambda: b"", {"Content-Encoding": "br"}, 415),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_is_refused_with_its_cause_in_little_memory(shared, case):
    make, headers, status = BAD_BODIES[case]
    reply = post(shared.url, make(), **headers)
    assert reply.status_code == status
    assert len(reply.content) > 20
    if sys.platform == "linux":
        assert shared.megabytes("VmHWM") < 400


def test_content_is_never_on_disk_by_default(backend, home):
    trace = Trace()
    content = {"gen_ai.tool.call.arguments": '{"q": "zebracorn"}', "output.value": "zebracorn"}
    trace.span("held", {"gen_ai.operation.name": "execute_tool", **content})
    with Serve(hold=600, **backend.otlp_env) as serve:
        send(serve.url, trace.spans)
        on_disk = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert b"held" in on_disk
    assert b"zebracorn" not in on_disk


@pytest.mark.slow
def test_what_was_acknowledged_outlives_a_kill(backend):
    trace = looping(Trace())
    trace.agent()
    with Serve(hold=600, **backend.otlp_env) as serve:
        send(serve.url, trace.spans)
    assert not backend.spans
    with Serve(**backend.otlp_env):
        backend.wait_for(len(trace.spans), PATIENCE)
    assert backend.named("invoke_agent researcher").attributes["spanbrake.loop.action"] == "stop"


@pytest.mark.slow
def test_a_request_that_grew_past_the_limits_on_disk_is_still_taken_up_after_a_kill(backend):
    request = ExportTraceServiceRequest()
    spans = request.resource_spans.add().scope_spans.add().spans
    for number in range(100):  # with no status, which each gains when it is written
        spans.add(trace_id=b"t" * 16, span_id=b"%08d" % number)
    padding = spans[0].attributes.add(key="gen_ai.response.id").value
    padding.string_value = "\1" * 1_199_850
    with Serve(hold=600, **backend.otlp_env) as serve:
        send(serve.url, request.SerializeToString())
    with Serve(**backend.otlp_env):
        assert len(backend.wait_for(100, PATIENCE)) == 100


@pytest.mark.slow
def test_a_run_that_spans_a_restart_keeps_its_totals(backend):
    trace = looping(Trace(), turns=3)
    trace.agent()
    for part in (trace.spans[:4], trace.spans[2:]):
        with Serve(**backend.otlp_env) as serve:
            send(serve.url, part)
            serve.stop()
    assert len(backend.spans) == len(trace.spans)
    run = backend.named("invoke_agent researcher").attributes
    assert run["spanbrake.run.cost_usd"] == pytest.approx(3 * CALL_COST)


@pytest.mark.slow
def test_it_pushes_back_when_full_and_loses_nothing_that_it_acknowledged(backend):
    backend.default = Reply(503)
    acknowledged = set()

    def is_refused():
        trace = Trace()
        for _ in range(20):
            trace.span("SELECT", {"db.query.text": os.urandom(1000).hex(" ")})
        reply = post(serve.url, body_of(trace.spans))
        if reply.status_code == 200:
            acknowledged.update(f"{span.context.span_id:016x}" for span in trace.spans)
        return reply.status_code == 503 and reply.headers["Retry-After"]

    with Serve(SPANBRAKE_SPOOL_MAX_MB=1, **backend.otlp_env) as serve:
        wait_until(is_refused, PATIENCE)
        backend.default = Reply()
        wait_until(lambda: {span.span_id for span in backend.spans} == acknowledged, PATIENCE)
        wait_until(lambda: not is_refused(), PATIENCE)


@pytest.mark.slow
def test_a_request_that_is_larger_than_the_spool_still_gets_through(backend):
    trace = Trace()
    for _ in range(1000):
        trace.span("SELECT", {"db.query.text": os.urandom(1000).hex(" ")})
    with Serve(SPANBRAKE_SPOOL_MAX_MB=1, **backend.otlp_env) as serve:
        send(serve.url, trace.spans)
        assert len(backend.wait_for(1000, PATIENCE)) == 1000


@pytest.mark.slow
@pytest.mark.parametrize(("capture", "with_content"), [(None, 0), ("failures", 1), ("all", 3)])
def test_content_is_judged_but_kept_only_as_the_capture_level_allows(
    capture, with_content, backend, home
):
    trace = Trace()
    trace.chat({"gen_ai.input.messages": json.dumps([MARKER])})
    trace.tool("read", {"path": MARKER}, MARKER)
    trace.tool("pay", {"to": MARKER}, None, error=MARKER)
    with Serve(SPANBRAKE_CAPTURE=capture or "", **backend.otlp_env) as serve:
        send(serve.url, trace.spans)
        serve.stop()
    assert len(backend.spans) == 3
    assert sum(MARKER in str(span) for span in backend.spans) == with_content
    on_disk = b"".join(path.read_bytes() for path in home.rglob("*") if path.is_file())
    assert (MARKER.encode() in on_disk) == bool(with_content)


def refusal(*words, **variables):
    command = [sys.executable, "-m", "spanbrake", "serve", "--port", "0", *map(str, words)]
    result = subprocess.run(
        command, env=clean_env(**variables), capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    return result.stderr


def test_it_names_what_stops_it_from_starting(shared):
    assert "another serve has it" in refusal("--home", shared.home)
    assert "in use" in refusal("--port", shared.url.rpartition(":")[2])
    assert "SPANBRAKE_SERVE_TOKEN" in refusal("--host", "0.0.0.0")
    assert "16 characters" in refusal(SPANBRAKE_SERVE_TOKEN="short")


def test_an_inbox_of_a_newer_format_is_left_untouched(home):
    home.mkdir()
    with closing(sqlite3.connect(home / "inbox.db")) as db:
        db.execute("PRAGMA user_version = 2")
    before = (home / "inbox.db").read_bytes()
    assert "format 2" in refusal()
    assert (home / "inbox.db").read_bytes() == before
