"""The dialects, from recordings. frameworks/test_dialects.py runs the same libraries live."""

import pytest

import spanbrake
from dialects.playback import (
    NAMES,
    assert_priced_once,
    assert_understood,
    counted,
    load,
    play,
    shows_arguments,
    values,
)
from dialects.services import SECRET, TURN_COST, TURNS
from spanbrake.testing import capture_spans
from spanbrake_exporter import attributes as attr
from support.otlp import Receiver


@pytest.fixture
def captured():
    with capture_spans() as captured:
        yield captured


@pytest.mark.parametrize("name", NAMES)
def test_instrument_alone_gives_cost_loop_marks_and_failure_records(name, captured):
    records = []
    spanbrake.instrument(tracer_provider=captured.provider, on_failure=records.append)
    play(load(name), captured.provider)
    assert_understood(captured, records, with_arguments=shows_arguments(name))


# OpenInference records a LangChain agent as a mere chain.
@pytest.mark.parametrize("name", [name for name in NAMES if "openinference" not in name])
def test_the_librarys_agent_span_gets_the_totals(name, captured):
    spanbrake.instrument(tracer_provider=captured.provider)
    play(load(name), captured.provider)
    (root,) = [span.attributes for span in captured.agents if attr.ROOT in span.attributes]
    assert root[attr.RUN_COST] == pytest.approx(TURN_COST * TURNS)
    assert (root[attr.RUN_TURNS], root[attr.RUN_TOOL_CALLS]) == (TURNS, TURNS - 1)
    assert root[attr.RUN_OUTCOME] == "recovered"
    assert attr.COST not in root


@pytest.mark.parametrize("name", NAMES)
def test_inside_a_run_each_call_counts_once(name, captured):
    spanbrake.instrument(tracer_provider=captured.provider)
    with spanbrake.agent("outer", mode="observe") as run:
        play(load(name), captured.provider)
    assert (run.turns, run.tool_calls) == (TURNS, TURNS - 1)
    assert run.cost_usd == pytest.approx(TURN_COST * TURNS)
    loops = ["search"] if shows_arguments(name) else []
    assert [record.tool for record in run.failures] == [*loops, "fetch"]
    assert_priced_once(captured)
    assert set(values(counted(captured.models + captured.tools), attr.RUN_ID)) == {run.id}


@pytest.mark.parametrize("name", NAMES)
def test_no_dialects_content_is_exported_by_default(name, captured, monkeypatch):
    with Receiver() as backend:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
        spanbrake.instrument(tracer_provider=captured.provider, destinations=["otlp"])
        play(load(name), captured.provider)
        assert spanbrake.flush(30)
    assert len(backend.spans) == len(captured.spans)
    leaks = {
        key
        for span in backend.spans
        for key, value in [*span.attributes.items(), (span.name, span.status_message), *span.events]
        if SECRET in str(value)
    }
    assert leaks == set()
