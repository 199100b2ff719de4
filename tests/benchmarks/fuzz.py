"""Damaged input for each parser: valid samples, with parts replaced, removed or repeated.

    python tests/benchmarks/fuzz.py [--seconds 20] [--seed N] [TARGET ...]

It prints each distinct fault with the shortest input that showed it, and then exits with 1.
"""

import argparse
import contextlib
import copy
import gzip
import io
import json
import logging
import math
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

import spanbrake
from spanbrake.console.main import main as command
from spanbrake.console.otlp_json import parse_request
from spanbrake.console.receiver import wire as receiver
from spanbrake.testing import Events, Reply, ScriptedServer, ToolCall, capture_spans, wire
from spanbrake.tracing.marking import EndedSpan, Marker
from spanbrake_exporter import DurableSpanProcessor
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Store

sys.path.insert(0, str(Path(__file__).parents[1]))
from dialects import playback
from support import openai_server
from support.agents import HELLO, MODEL, REQUEST
from support.serving import Trace, looping

NUMBERS = [0, -1, 1, 2**31, 2**63 - 1, -(2**63), 1e308, -1.5, 1e-320, math.inf, math.nan]
WORDS = ["", " ", "\x00", "\x1b[2J", "[/x]", "[", "{}", "[1]", "null", "1e999", "NaN", "é" * 300]
FLAT = st.sampled_from([*NUMBERS, *WORDS, True, False, ["a"], [1, 2], []])
ODD = st.one_of(
    FLAT,
    st.sampled_from([None, {}, [[]], [{}], [None], {"type": 1}, "\ud800", 10**30, 10**400]),
    st.text(max_size=8),
)
KEYS = [value for name, value in vars(attr).items() if name.isupper() and isinstance(value, str)]
RECORDINGS = [playback.load(name) for name in playback.NAMES]
MESSAGE = wire.message_body(Reply('Say "} }\n\n', ToolCall("search", {"q": "x"})), REQUEST)


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def damaged(draw, *samples):
    value = copy.deepcopy(draw(st.sampled_from(samples)))
    for _ in range(draw(st.integers(1, 3))):
        if not (found := list(places(value))):
            break
        (holder, key), (other, other_key) = (draw(st.sampled_from(found)) for _ in range(2))
        how = draw(st.sampled_from(["replace", "replace", "remove", "repeat"]))
        if how == "remove":
            del holder[key]
        else:
            holder[key] = copy.deepcopy(draw(ODD) if how == "replace" else other[other_key])
    return value


@st.composite
def spliced(draw, source):
    data = draw(source)
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(data)))
        data = data[:at] + draw(st.binary(max_size=3)) + data[at + draw(st.integers(0, 3)) :]
    return data


@st.composite
def recorded_spans(draw):
    """A real library's spans, with odd values under its own names and under ours."""
    spans = [dict(span) for span in draw(st.sampled_from(RECORDINGS))]
    for _ in range(draw(st.integers(1, 8))):
        span = draw(st.sampled_from(spans))
        key = draw(st.sampled_from(list(span["attributes"]) or KEYS) | st.sampled_from(KEYS))
        span["attributes"] = {**span["attributes"], key: draw(FLAT)}
    return spans


def encoded(value):
    return json.dumps(value).encode()


def sample_request():
    trace = looping(Trace(1), turns=2)
    trace.agent(error="failed", events=[("exception", {"exception.type": "KeyError"})])
    request = encode_spans(trace.spans)
    document = MessageToDict(request)
    written = document["resourceSpans"][0]["scopeSpans"][0]["spans"]
    for text, span in zip(written, request.resource_spans[0].scope_spans[0].spans, strict=True):
        ids = span.trace_id, span.span_id, span.parent_span_id
        text.update(zip(("traceId", "spanId", "parentSpanId"), map(bytes.hex, ids), strict=True))
    return request.SerializeToString(), document


PROTOBUF, OTLP = sample_request()
STEP = {"tool": "search", "args": {"q": "x"}, "result": "none", "is_error": False, "turn": 1}
STEPS = {"id": "a", "success": False, "steps": [{**STEP, "turn": turn} for turn in range(6)]}
ANSWER = {"type": "tool_result", "tool_use_id": MESSAGE["content"][1]["id"], "content": "none"}
TURN = [{"role": "assistant", "content": MESSAGE["content"]}, {"role": "user", "content": [ANSWER]}]


def run_command(*words, allowed=(0,)):
    """Through a real encoder, as a terminal or a pipe has one."""
    screen = io.TextIOWrapper(io.BytesIO(), "utf-8")
    errors = io.StringIO()
    with contextlib.redirect_stdout(screen), contextlib.redirect_stderr(errors):
        code = command([str(word) for word in words])
    assert code in allowed, errors.getvalue()
    return screen.buffer.getvalue()


def replay(data, folder):
    """Any file is judged, or refused with a message."""
    (folder / "runs.json").write_bytes(data)
    for form in ([], ["--json"]):
        run_command("replay", folder / "runs.json", *form, allowed=(0, 2))


def otlp_json(data, _):
    with contextlib.suppress(ValueError):
        parse_request(data).SerializeToString()


def bodies(case, folder):
    """A body is refused, or else can be marked, stored and shown."""
    try:
        records = list(receiver.parse(*case).spans)
    except receiver.Refusal:
        return
    records = [each for each in records if (len(each.trace_id), len(each.span_id)) == (16, 8)]
    marker = Marker()
    for each in records:
        ids = map(int.from_bytes, (each.trace_id, each.span_id, each.parent_id))
        each.attributes.update(marker.mark(EndedSpan(*ids, each.attributes, each.end)))
    processor = DurableSpanProcessor(["local"], home=folder, capture="all")
    try:
        assert processor.submit(records)
        assert processor.force_flush(3000), processor.stats()
    finally:
        processor.shutdown()
    show_everything(folder)


def mark(recording):
    with capture_spans() as captured:
        captured.provider.add_span_processor(spanbrake.AgentSpanProcessor(capture="all"))
        playback.play(recording, captured.provider)
        assert len(captured.spans) == len(recording)
        return captured.spans


def dialects(recording, _):
    mark(recording)


def store(recording, folder):
    """Whatever attributes were stored, every command can show them."""
    Store(folder).write(encode_spans(mark(recording)))
    show_everything(folder)


def show_everything(folder):
    home = ["--home", folder]
    runs = json.loads(run_command("runs", "--json", *home))
    shown = [["show", run["id"]] for run in runs[:2] if run["id"].isalnum()]
    for words in (["runs"], ["sessions"], ["events"], ["failures"], ["stats"], *shown):
        run_command(*words, *home)
        run_command(*words, "--json", *home)
    run_command("report", "-o", folder / "report.html", *home, allowed=(0,) if runs else (0, 2))


def streams(server, read):
    """The application gets what it would get untraced, and the call has one span, which ends."""

    def outcome(client, frames):
        server.script(Events(*frames))
        try:
            return repr(list(read(client)))
        except Exception as error:
            return type(error).__name__

    def check(frames, _):
        del os.environ["SPANBRAKE_STRICT"]  # a reply that breaks its API's schema may be logged
        try:
            bare = outcome(client, frames)
            with capture_spans() as captured:
                spanbrake.instrument(tracer_provider=captured.provider, capture="all")
                with spanbrake.agent("reader", recovery=False) as run:
                    traced = outcome(client, frames)
                assert traced == bare, "the application saw something else"
                assert (len(captured.models), len(captured.agents)) == (1, 1), "a span is missing"
                assert 0 <= run.cost_usd < math.inf, "the cost is no amount"
        finally:
            spanbrake.shutdown()
            os.environ["SPANBRAKE_STRICT"] = "1"

    client = server.client(max_retries=0)
    return check


def frames_of(events):
    def frame(event):
        name = event.get("type") if isinstance(event, dict) else None
        opening = f"event: {name}\n".encode(errors="replace") if name else b""
        return b"%sdata: %s\n\n" % (opening, wire.encode(event))

    whole = damaged([event for event in events if isinstance(event, dict)])
    data = whole.map(lambda events: b"".join(map(frame, events)))
    return (data | spliced(data)).filter(bool).map(lambda data: [data])


def targets(anthropic, openai):
    chat = {"model": MODEL, "messages": HELLO, "stream": True}
    protobuf, text = spliced(st.just(PROTOBUF)), damaged(OTLP).map(encoded)
    files = damaged(STEPS, HELLO + TURN * 5, {"messages": TURN}, OTLP).map(encoded)
    return {
        "replay": (files | spliced(files), replay),
        "otlp_json": (text | spliced(text), otlp_json),
        "bodies": (
            st.tuples(protobuf, st.just(""), st.just(""))
            | st.tuples(text, st.just(receiver.JSON), st.just(""))
            | st.tuples(spliced(protobuf.map(gzip.compress)), st.just(""), st.just("gzip")),
            bodies,
        ),
        "dialects": (recorded_spans(), dialects),
        "store": (recorded_spans(), store),
        "anthropic": (
            frames_of(wire.stream_events(MESSAGE, 4)),
            streams(anthropic, lambda client: client.messages.create(**REQUEST, stream=True)),
        ),
        "openai_chat": (
            frames_of(openai_server.chunks(openai_server.completion(MESSAGE), 8, True)),
            streams(openai, lambda client: client.chat.completions.create(**chat)),
        ),
        "openai_responses": (
            frames_of(openai_server.response_events(openai_server.response(MESSAGE), 8)),
            streams(openai, lambda c: c.responses.create(model=MODEL, input="Hi", stream=True)),
        ),
    }


def fuzz(strategy, check, seconds, first_seed):
    """How many inputs were tried, and the shortest for each place where one failed."""
    faults, tried, deadline = {}, 0, time.process_time() + seconds

    def attempt(case):
        nonlocal tried
        if time.process_time() > deadline:
            return
        tried += 1
        try:
            with tempfile.TemporaryDirectory() as folder:
                check(case, Path(folder))
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in stack if "/spanbrake" in frame.filename] or stack
            place = f"{type(error).__name__} at {ours[-1].filename}:{ours[-1].lineno}"
            found = f"{error!s:.200}\n    {case!r}"
            faults[place] = min(faults.get(place, found), found, key=len)

    options = settings(
        database=None, deadline=None, phases=[Phase.generate], suppress_health_check=HealthCheck
    )
    while time.process_time() < deadline:
        seed(first_seed + tried)(options(given(strategy)(attempt)))()
    return tried, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("targets", nargs="*", metavar="TARGET")
    parser.add_argument("--seconds", type=float, default=20, help="of CPU time for each target")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["SPANBRAKE_STRICT"] = "1"
    logging.disable()
    warnings.simplefilter("ignore")
    failed = False
    with ScriptedServer(record=False) as one, openai_server.OpenAIServer(record=False) as other:
        known = targets(one, other)
        for name in args.targets or known:
            tried, faults = fuzz(*known[name], args.seconds, args.seed)
            print(f"{name}: {tried:,} inputs, {len(faults)} faults", flush=True)
            for place, found in faults.items():
                print(f"  {place}: {found}", flush=True)
            failed |= bool(faults)
    return failed


if __name__ == "__main__":
    sys.exit(main())
