"""``spanbrake replay`` on each format that it reads."""

import gzip
import itertools
import json

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from spanbrake.console.main import main
from spanbrake.console.otlp_json import parse_request

TRACE = "5b8efff798038103d269b633813fc60c"


@pytest.fixture
def replay(tmp_path, capsys):
    """Run the command on files with these contents. Returns its JSON, or its text."""

    def run(*contents, options=("--json",), suffix=".json", code=0):
        paths = [tmp_path / f"runs{index}{suffix}" for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            if isinstance(content, dict | list):
                content = json.dumps(content)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        assert main(["replay", *map(str, paths), *options]) == code
        out, err = capsys.readouterr()
        if code:
            return err
        return json.loads(out) if "--json" in options else out + err

    return run


def steps_run(results, **fields):
    steps = [{"tool": "get", "args": {"id": 1}, "result": result} for result in results]
    return {"id": "r", "steps": steps, **fields}


def conversation(count, ask_again_every=None):
    messages = [{"role": "user", "content": "Find it"}]
    for i in range(count):
        use = {"type": "tool_use", "id": f"t{i}", "name": "get", "input": {"id": 1}}
        result = {"type": "tool_result", "tool_use_id": f"t{i}", "content": "same"}
        messages += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        if ask_again_every and i % ask_again_every:
            messages += [
                {"role": "assistant", "content": "Not yet."},
                {"role": "user", "content": "Look again"},
            ]
    return messages


def lines(*documents):
    return "".join(json.dumps(document) + "\n" for document in documents)


def span(number, parent, attributes):
    values = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return {
        "traceId": TRACE,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": "span",
        "kind": 1,
        "startTimeUnixNano": str(number),
        "attributes": [
            {"key": key, "value": {values[type(value)]: value}} for key, value in attributes.items()
        ],
        "status": {},
    }


def agent_spans(turns, first=1, parent=None, tool=None, model=None):
    """An agent that calls one tool on each turn."""
    if tool is None:
        tool = {"gen_ai.tool.call.arguments": '{"id": 1}', "gen_ai.tool.call.result": "same"}
    operation = "gen_ai.operation.name"
    spans = [span(first, parent, {operation: "invoke_agent", "gen_ai.agent.name": f"a{first}"})]
    for number in range(first + 1, first + 1 + 2 * turns, 2):
        spans += [
            span(number, first, {operation: "chat", **(model or {"gen_ai.usage.cost": 0.5})}),
            span(number + 1, first, {operation: "execute_tool", "gen_ai.tool.name": "get", **tool}),
        ]
    return spans


def request(spans):
    return {"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {}, "spans": spans}]}]}


def test_it_shows_what_would_be_warned_stopped_and_saved(replay):
    runs = lines(
        steps_run(["same"] * 10, id="stuck", success=False),
        steps_run(["same"] * 5, id="lucky", success=True),
        steps_run(range(9), id="healthy", success=True),
    )
    text = replay(runs, options=())
    assert text.index("lucky") < text.index("stuck")
    assert "healthy" not in text
    assert "3 runs with 24 tool calls: 2 would have been warned and 2 stopped." in text
    assert "60.0% would have been saved" in text
    assert "False stops: 1 of 2 runs that succeeded." in text


@pytest.mark.parametrize(
    "spell",
    [
        json.dumps,
        lambda messages: json.dumps({"model": "m", "messages": messages}),
        lambda messages: json.dumps([messages]),
        lambda messages: lines(*messages),
        lambda messages: json.dumps([{**one, "role": one["role"].title()} for one in messages]),
        lambda messages: "\ufeff\r\n" + json.dumps(messages, indent=2).replace("\n", "\r\n"),
        lambda messages: "\n".join(json.dumps(message, indent=1) for message in messages),
    ],
)
def test_a_message_list_reads_the_same_however_it_is_saved(replay, spell):
    (run,) = replay(spell(conversation(8)))["runs"]
    assert (run["calls"], run["warned_at"], run["stopped_at"], run["saved_calls"]) == (8, 3, 5, 4)


def test_a_human_message_starts_afresh(replay):
    assert replay(conversation(12, ask_again_every=2))["runs"] == []
    run = steps_run(["same"] * 12)
    for step in run["steps"][::2]:
        step["user_turn"] = True
    assert replay(run)["runs"] == []


def test_a_repeated_reply_is_found(replay):
    (run,) = replay([{"role": "assistant", "content": "On it."}] * 7)["runs"]
    assert (run["verdict"]["kind"], run["verdict"]["action"]) == ("repeated_reply", "stop")


def test_gzip_is_read(replay):
    packed = gzip.compress(lines(steps_run(["same"] * 6)).encode())
    assert replay(packed, suffix=".jsonl.gz")["totals"]["stopped"] == 1
    assert "cannot read" in replay(packed[:-12], suffix=".jsonl.gz", code=2)


def test_spans_may_be_shuffled_doubled_and_split_across_files(replay):
    spans = agent_spans(8)
    report = replay(lines(request(spans[:3:-1]), {"resourceLogs": []}), lines(request(spans[:9])))
    (run,) = report["runs"]
    assert (run["id"], run["calls"], run["stopped_at"]) == (f"{TRACE} a1", 8, 5)
    assert (run["cost_usd"], run["saved_usd"], run["verdict"]["cost_usd"]) == (4.0, 1.5, 2.0)


def test_a_model_span_without_a_cost_is_priced(replay):
    model = {
        "gen_ai.provider.name": "anthropic",
        "gen_ai.request.model": "claude-haiku-4-5",
        "gen_ai.usage.input_tokens": 100_000,
    }
    assert replay(request(agent_spans(3, model=model)))["totals"]["cost_usd"] == pytest.approx(0.3)


def test_each_sub_agent_is_judged_by_itself(replay):
    children = (agent_spans(2, first=100 * n, parent=1) for n in range(1, 8))
    report = replay(request([*agent_spans(1), *itertools.chain(*children)]))
    assert (report["totals"]["runs"], report["runs"]) == (8, [])


@pytest.mark.parametrize(
    "tool", [{"gen_ai.tool.call.result": "same"}, {"gen_ai.tool.call.arguments": "{}"}]
)
def test_a_span_that_lacks_arguments_or_a_result_is_never_a_repeat(replay, tool):
    text = replay(request(agent_spans(30, tool=tool)), options=())
    assert "0 would have been warned" in text
    assert "for lack of arguments or a result: 30 calls" in text


def test_fingerprints_stand_in_for_content(replay):
    tool = {"spanbrake.tool.fingerprint": "ab12", "spanbrake.tool.result_fingerprint": "cd34"}
    assert replay(request(agent_spans(8, tool=tool)))["totals"]["stopped"] == 1


def test_parents_that_form_a_circle_do_not_hang_it(replay):
    spans = [span(1, 2, {}), span(2, 1, {}), *agent_spans(6)[1:]]
    spans[2]["spanId"] = "f" * 16
    assert replay(request(spans))["totals"]["stopped"] == 1


@pytest.mark.parametrize(
    ("options", "stopped_at"),
    [
        (["--stop-at", "9"], 9),
        (["--preset", "exact"], 6),
        (["--preset", "by-name"], 10),
        (["--polling", "get"], 40),
        (["--detector", "team_loops:LOOPS"], 7),
    ],
)
def test_other_settings_can_be_tried(replay, options, stopped_at, tmp_path, monkeypatch):
    module = "from spanbrake.loops import LoopDetector\nLOOPS = LoopDetector(stop_at=7)\n"
    (tmp_path / "team_loops.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    (run,) = replay(steps_run(["same"] * 50), options=["--json", *options])["runs"]
    assert run["stopped_at"] == stopped_at


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "found no runs"),
        ("tool,args\nget,1\n", "line 1, column 1: not JSON"),
        (lines(steps_run([1])) + "{oops}\n", "line 2, column 2: not JSON"),
        ('{\n"steps": [\n,]}', "line 3"),
        ("[]".encode("utf-16"), "not UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        ({"hello": 1}, "expected OTLP JSON"),
        ({"steps": [{"args": 1}]}, 'step 1 must be an object with a "tool"'),
        ({"steps": [{"tool": "a", "is_error": "false"}]}, "must be true or false"),
        ([{"role": "tool", "content": "x"}], "not in Anthropic's format"),
        (request([{"traceId": "xyz"}]), "traceId must be 32 hex digits"),
        (request([{"startTimeUnixNano": "soon"}]), "startTimeUnixNano"),
        ({"resourceSpans": 3}, "must be a list"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_named(replay, content, words):
    assert words in replay(content, code=2)


def test_a_file_that_is_still_being_written_is_read_up_to_its_last_whole_line(replay):
    text = replay(lines(steps_run(["same"] * 6)) + '{"steps": [{"to', options=())
    assert "line 2 is cut short" in text
    assert "1 stopped" in text


def test_names_cannot_drive_the_terminal_and_content_is_not_printed(replay):
    text = replay(steps_run(["hunter2"] * 6, id="\x1b[2J[red]x"), options=())
    assert "\\x1b[2J[red]x" in text
    assert "hunter2" not in text


def test_a_long_replay_shows_progress(replay, monkeypatch):
    monkeypatch.setattr("time.monotonic", itertools.count(step=5).__next__)
    assert "Reading runs0.json: 100%" in replay(steps_run([1]), options=())


def test_otlp_json_gives_the_request_that_the_sdk_would_send():
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import ReadableSpan
    from opentelemetry.trace import Link, SpanContext

    context = SpanContext(int(TRACE, 16), 0xABCDEF, is_remote=False)
    sent = ReadableSpan("s", context, resource=Resource({}), links=[Link(context)])
    expected = encode_spans([sent]).resource_spans[0].scope_spans[0].spans[0]
    ids = {"traceId": TRACE.upper(), "spanId": "0000000000abcdef"}
    text = json.dumps(request([{**ids, "links": [ids], "futureField": 1}]))
    parsed = parse_request(text).resource_spans[0].scope_spans[0].spans[0]
    assert (parsed.trace_id, parsed.span_id) == (expected.trace_id, expected.span_id)
    assert parsed.links[0].span_id == expected.links[0].span_id
