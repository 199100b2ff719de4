"""What is recorded of prompts, arguments and results, at each capture level."""

import base64
import datetime
import json
import uuid
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import SpanLimits

import spanbrake
from spanbrake.testing import ScriptedServer, capture_spans
from support.agents import COST, REQUEST, STYLES, calls, repeating, says, with_execute
from support.otlp import Receiver

MARKER = "zebracorn"


def content(span, key):
    return json.loads(span.attributes[f"gen_ai.{key}"])


def texts(messages):
    return [part["content"] for message in messages for part in message["parts"]]


@spanbrake.tool
def search(query: str) -> str:
    """Search."""
    if query.startswith("fail"):
        raise ValueError(f"cannot find {query}")
    return f"found {query}"


def messy_run(api, style=with_execute):
    api.script(
        calls("search", query=f"good {MARKER}"), *repeating("search", query=f"fail {MARKER}")
    )
    with (
        pytest.raises((spanbrake.Stopped, ValueError)) as caught,
        spanbrake.agent("a", goal=MARKER) as run,
    ):
        style(api.client(), run, [search])
    return run, caught.value


@pytest.mark.parametrize("style", STYLES)
def test_by_default_no_content_is_recorded_stored_or_sent(style, api, traced, home, monkeypatch):
    monkeypatch.setitem(REQUEST, "system", MARKER)
    with Receiver() as receiver:
        for name, value in {**receiver.otlp_env, **receiver.langfuse_env}.items():
            monkeypatch.setenv(name, value)
        destinations = ["otlp", "langfuse", "local"]
        spanbrake.instrument(tracer_provider=traced.provider, destinations=destinations)
        run, error = messy_run(api, style)
        assert spanbrake.flush(30)
    assert len(receiver.spans) == 2 * len(traced.spans) > 0
    written = [span.to_json() for span in traced.spans] + [repr(run.failures)]
    written += [str(request.message) for request in receiver.requests]
    written += [str(path.read_bytes()) for path in home.rglob("*") if path.is_file()]
    written += [str(error), repr(error)] if isinstance(error, spanbrake.Stopped) else []
    assert not [text for text in written if MARKER in text]
    assert MARKER in run.failures[0].message
    assert all(MARKER in failure.input["query"] for failure in run.failures if failure.tool)


def test_the_failures_level_records_the_failing_steps_alone(api, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="failures")
    messy_run(api)
    with_content = [span for span in traced.spans if MARKER in span.to_json()]
    assert with_content == traced.tools[1:]
    assert "cannot find" in with_content[0].attributes["spanbrake.failure.message"]
    assert content(with_content[0], "tool.call.arguments") == {"query": f"fail {MARKER}"}


def test_content_can_go_to_langfuse_and_nowhere_else(api, traced, monkeypatch):
    with Receiver() as langfuse, Receiver() as apm:
        for name, value in {**apm.otlp_env, **langfuse.langfuse_env}.items():
            monkeypatch.setenv(name, value)
        spanbrake.instrument(
            tracer_provider=traced.provider,
            destinations=["otlp", "langfuse"],
            capture="all",
            content_destinations=["langfuse"],
        )
        messy_run(api)
        assert spanbrake.flush(30)
    assert len(apm.spans) == len(langfuse.spans) == len(traced.spans)
    assert all(MARKER in repr(span.attributes) for span in langfuse.spans)
    assert MARKER not in repr([span.attributes for span in apm.spans])
    assert not any(MARKER in span.to_json() for span in traced.spans)


def chat(client, lines, edit=lambda messages: messages):
    messages = []
    with spanbrake.agent("a"):
        for line in lines:
            messages.append({"role": "user", "content": line})
            reply = client.messages.create(
                **{**REQUEST, "messages": edit(messages), "system": "Be"}
            )
            messages.append({"role": "assistant", "content": reply.content})


def mark_the_last_for_caching(messages):
    last = {"type": "text", "text": messages[-1]["content"], "cache_control": {"type": "ephemeral"}}
    return [*messages[:-1], {"role": "user", "content": [last]}]


@pytest.mark.parametrize("edit", [list, mark_the_last_for_caching])
def test_each_message_is_exported_once(edit, api, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    api.script("r1", "r2", "r3")
    chat(api.client(), ["q1", "q2", "q3"], edit)
    models = traced.models
    assert [texts(content(span, "input.messages")) for span in models] == [["q1"], ["q2"], ["q3"]]
    assert [span.attributes.get("spanbrake.input.offset") for span in models] == [None, 2, 4]
    assert ["gen_ai.system_instructions" in s.attributes for s in models] == [True, False, False]
    assert texts(content(traced.agents[0], "output.messages")) == ["r3"]


@settings(max_examples=20)
@given(st.lists(st.none() | st.integers(0, 8), min_size=1, max_size=6))
def test_the_spans_always_add_up_to_the_history_that_was_sent(edits):
    def edit(messages):
        if (index := next(plan)) is not None:
            messages[index % len(messages)]["content"] = f"edit {len(messages)}"
        return messages

    plan = iter(edits)
    with capture_spans() as captured, ScriptedServer(lambda r: f"r{len(r['messages'])}") as api:
        spanbrake.instrument(tracer_provider=captured.provider, capture="all")
        chat(api.client(), [f"q{number}" for number in range(len(edits))], edit)
    known = []
    for span, request in zip(captured.models, api.requests, strict=True):
        offset = span.attributes.get("spanbrake.input.offset", 0)
        known = known[:offset] + texts(content(span, "input.messages"))
        sent = [message["content"] for message in request["messages"]]
        assert known == [each if isinstance(each, str) else each[0]["text"] for each in sent]
        known += texts(content(span, "output.messages"))


def test_full_history_is_an_option(api, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all", full_history=True)
    api.script("r1", "r2")
    chat(api.client(), ["q1", "q2"])
    assert texts(content(traced.models[1], "input.messages")) == ["q1", "r1", "q2"]


def test_what_matters_survives_tight_attribute_limits(api):
    turn = [{"role": "user", "content": "вопрос " * 40}, {"role": "assistant", "content": "答え"}]
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [
        {"name": f"t{n}", "description": "word " * 50, "input_schema": schema} for n in range(50)
    ]
    limits = SpanLimits(max_span_attributes=32, max_span_attribute_length=2000)
    api.script(says())
    with capture_spans(span_limits=limits) as captured:
        spanbrake.instrument(tracer_provider=captured.provider, capture="all")
        with spanbrake.session("s"), spanbrake.agent("a"):
            api.client().messages.create(**{**REQUEST, "messages": turn * 150, "tools": tools})
    (span,) = captured.models
    assert span.attributes["gen_ai.usage.cost"] == pytest.approx(COST)
    assert span.attributes["session.id"] == "s"
    for key in ("input.messages", "tool.definitions"):
        assert content(span, key)
        assert "shortened" in span.attributes[f"gen_ai.{key}"]
    assert "вопрос" in span.attributes["gen_ai.input.messages"]


def test_media_becomes_its_type_and_size(api, traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    data = base64.b64encode(bytes(5_000_000)).decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    api.script(calls("screenshot"), says())
    with spanbrake.agent("a") as run:
        prompt = [{"role": "user", "content": [image]}]
        with_execute(api.client(), run, {"screenshot": lambda: [image]}, prompt)
    assert api.requests[1]["messages"][-1]["content"][0]["content"] == [image]
    assert max(len(span.to_json()) for span in traced.spans) < 5000
    (part,) = content(traced.models[0], "input.messages")[0]["parts"]
    assert (part["mime_type"], part["size"]) == ("image/png", pytest.approx(5e6, rel=1e-3))


class Hostile:
    def __repr__(self):
        raise RuntimeError

    __str__ = __repr__


def test_any_value_is_recorded_and_returned_as_it_is(traced):
    spanbrake.instrument(tracer_provider=traced.provider, capture="all")
    ring = {"items": list(range(1_000_000))}
    ring["self"] = ring
    values = [datetime.date(2027, 1, 4), uuid.UUID(int=7), b"\xff", float("nan"), 10**400]
    values += [ring, Hostile(), "lone \ud800", {1, 2}, {(1, 2): 3}]

    @spanbrake.tool
    def echo(value, fails=False):
        if fails:
            raise ValueError(value)
        return value

    with spanbrake.agent("a") as run:
        assert all(echo(value) is value for value in values)
        for value in values:
            with suppress(ValueError):
                echo(value, fails=True)
    assert len(run.failures) == len(values)
    assert content(traced.tools[0], "tool.call.result") == "2027-01-04"
    for span in traced.tools:
        assert content(span, "tool.call.arguments")
        assert len(span.to_json()) < 1_500_000


def test_credentials_are_scrubbed_from_spans_but_not_from_requests(api, traced):
    key = "sk-ant-api03-" + "Ab3d" * 20
    own = lambda text: text.replace("ACME-7", "[account]")  # noqa: E731
    spanbrake.instrument(tracer_provider=traced.provider, capture="all", scrubbers=[own])
    api.script(*repeating("search", query=f"{'pad ' * 42} {key} ACME-7"))
    with pytest.raises(spanbrake.LoopDetected), spanbrake.agent("a") as run:
        with_execute(api.client(), run, [search])
    recorded = "".join(span.to_json() for span in traced.spans)
    assert "Ab3d" not in recorded
    assert "ACME-7" not in recorded
    assert key in json.dumps(api.requests[1])
