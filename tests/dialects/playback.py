"""Play recorded spans on a provider, and say what spanbrake should have made of them."""

import gzip
import json
from pathlib import Path

import pytest
from opentelemetry import trace

from dialects.services import SEARCHES, SECRET, TURN_COST, TURNS
from spanbrake_exporter import attributes as attr

RECORDINGS = Path(__file__).parent / "recordings"
NAMES = sorted(path.name.removesuffix(".json.gz") for path in RECORDINGS.glob("*.json.gz"))


def load(name):
    return json.loads(gzip.decompress((RECORDINGS / f"{name}.json.gz").read_bytes()))


def shows_arguments(name):
    return not name.endswith("_hidden") and name != "claude_code"


def play(recording, provider):
    started = {}

    def start(number):
        if number not in started:
            saved = recording[number]
            parent = None if saved["parent"] is None else start(saved["parent"])
            context = parent and trace.set_span_in_context(parent)
            tracer = provider.get_tracer(saved["library"])
            started[number] = tracer.start_span(
                saved["name"], context, attributes=saved["attributes"]
            )
        return started[number]

    for number, saved in enumerate(recording):
        span = start(number)
        for name, attributes in saved["events"]:
            span.add_event(name, attributes)
        if saved["error"] is not None:
            span.set_status(trace.StatusCode.ERROR, saved["error"] or None)
        span.end()


def counted(spans):
    return [span for span in spans if attr.DUPLICATE not in span.attributes]


def values(spans, key):
    return [span.attributes.get(key) for span in spans]


def assert_priced_once(captured, turns=TURNS):
    models = counted(captured.models)
    assert values(models, attr.COST) == pytest.approx([TURN_COST] * turns)
    assert sum(filter(None, values(captured.spans, attr.COST))) == pytest.approx(TURN_COST * turns)
    assert set(values(models, attr.INPUT_TOKENS)) == {125}
    assert set(values(models, attr.CACHE_WRITE_TOKENS)) == {20}


def assert_understood(captured, records, *, with_arguments):
    assert_priced_once(captured)
    tools = counted(captured.tools)
    assert values(tools, attr.TOOL_NAME) == ["search"] * SEARCHES + ["fetch"]
    assert values(tools, attr.TURN) == list(range(1, TURNS))
    actions = values(tools[:SEARCHES], attr.LOOP_ACTION)
    if with_arguments:
        assert actions == [None, None, "warn", "warn", *["stop"] * (SEARCHES - 4)]
        assert [(record.type == "loop", record.tool) for record in records] == [
            (True, "search"),
            (False, "fetch"),
        ]
        assert SECRET in str(records[0].input)
        assert f"no answer for {SECRET}" in records[1].message
    else:
        assert actions == [None] * SEARCHES
        assert [record.tool for record in records] == ["fetch"]
    assert tools[-1].attributes[attr.FAILURE_ID] == records[-1].id
    assert records[-1].turn == TURNS - 1
