import os
import sqlite3
import stat
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanbrake_exporter import Local
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Filters, Reader, Store, StoreError
from support.stored import Recording, failure, request
from support.tools import clean_env


def troubled_run():
    run = Recording(common={attr.SESSION_ID: "chat-1", attr.USER_ID: "u-7"})
    run.model(1000, 50)
    record = failure("transient")
    call = run.tool("search", record)
    run.span("retry", {attr.KIND: "recovery", **record}, parent=call.span_id)
    run.tool("search", {attr.LOOP_ACTION: "warn"})
    run.model(200, 70, read=1000)
    ending = {attr.AGENT_VERSION: "2", attr.LOOP_ACTION: "warn", attr.RUN_TOOL_CALLS: 2}
    return run.end("failed", record | ending)


@settings(max_examples=25)
@given(st.data())
def test_order_batching_and_repeats_change_nothing(data):
    run = troubled_run()
    repeats = data.draw(st.lists(st.sampled_from(run.spans), max_size=4))
    spans = data.draw(st.permutations(run.spans + repeats))
    step = data.draw(st.integers(1, 6))
    with tempfile.TemporaryDirectory() as home:
        for start in range(0, len(spans), step):
            Store(home).write(request(spans[start : start + step]))
        (stored,) = Reader(home).runs()
        (failed,) = Reader(home).failures()
        assert len(Reader(home).spans(run.id)) == stored.spans == 6
    assert (stored.agent, stored.version, stored.outcome) == ("support", "2", "failed")
    assert (stored.session, stored.user, stored.environment) == ("chat-1", "u-7", "prod")
    assert (stored.turns, stored.tool_calls, stored.input_tokens) == (2, 2, 2200)
    assert (stored.failures, stored.warnings, stored.recoveries, stored.looped) == (1, 1, 1, True)
    assert stored.cost_usd == pytest.approx(run.cost)
    assert failed.span_id == run.spans[1].span_id.hex()


def test_a_request_of_many_runs_takes_no_more_statements_than_one_of_few(home, monkeypatch):
    statements, connect = [], sqlite3.connect

    def traced(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(lambda sql: statements.append(sql[:20]))
        return db

    def count_for(number, folder):
        old = [troubled_run() for _ in range(number)]
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: time.time_ns() / 1e9 - 31 * 86400)
            Store(folder).write(request([span for run in old for span in run.spans]))
        runs = [troubled_run() for _ in range(number)]
        statements.clear()
        for part in (slice(3), slice(2, None)):  # the first prunes; the second has repeats
            Store(folder).write(request([span for run in runs for span in run.spans[part]]))
        count = len(statements)
        assert [(run.spans, run.failures) for run in Reader(folder).runs()] == [(6, 1)] * number
        return count

    monkeypatch.setattr(sqlite3, "connect", traced)
    assert 0 < count_for(200, home / "many") == count_for(2, home / "few")


def test_a_request_with_more_values_than_a_statement_takes_is_stored_whole(home, monkeypatch):
    def limited(*args, **options):
        db = connect(*args, **options)
        db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 40)
        return db

    connect, runs = sqlite3.connect, [troubled_run() for _ in range(50)]
    monkeypatch.setattr(sqlite3, "connect", limited)
    for part in (slice(1), slice(None)):
        Store(home).write(request([span for run in runs for span in run.spans[part]]))
    assert [(run.spans, run.failures) for run in Reader(home).runs()] == [(6, 1)] * 50


def test_a_later_request_leaves_a_runs_figures_and_names_exact(home):
    run = Recording('a "name"\0é\n')
    run.model(more={attr.COST: 0.1 + 0.2})
    run.tool()
    for span in run.spans:
        Store(home).write(request([span]))
    (stored,) = Reader(home).runs()
    assert (stored.cost_usd, stored.agent) == (0.1 + 0.2, run.agent)
    assert (stored.start_ns, stored.end_ns) == (run.start_ns, run.now_ns)


@pytest.mark.parametrize("step", [1, -1])
def test_a_run_with_no_totals_counts_the_tool_calls_that_were_not_refused(home, step):
    run = Recording()
    for outcome in (None, "failed", "skipped", "stopped"):
        run.tool(more={attr.OUTCOME: outcome})
    Store(home).write(request(run.end("interrupted").spans[::step]))
    assert Reader(home).runs()[0].tool_calls == 2


def test_spans_of_no_declared_run_form_a_run_for_each_trace(home):
    run = Recording("crew", declared=False)
    run.model()
    run.tool("search", {attr.OUTCOME: "failed"})
    run.model(more={attr.COST: None})
    run.span("GET /", {}, bare=True, seconds=30)
    Store(home).write(run.request())
    (stored,) = Reader(home).runs()
    assert (stored.id, stored.agent, stored.outcome) == (run.id, "crew", "recovered")
    assert (stored.turns, stored.failures, stored.cost_incomplete) == (2, 1, True)
    assert stored.cost_usd == pytest.approx(run.cost)
    assert stored.seconds == pytest.approx(2.1)
    assert "GET /" not in [span.name for span in Reader(home).spans(run.id)]


def test_spans_between_ours_join_the_run_and_make_none_of_their_own(home):
    run = Recording()
    runner = run.span("tool_runner", {attr.OPERATION: "invoke_agent"}, bare=True)
    call = run.model(parent=runner.span_id)
    run.span("POST", {}, bare=True, parent=call.span_id)
    run.span("SELECT", {}, bare=True, parent=b"elsewher")
    Store(home).write(run.end().request())
    assert [stored.id for stored in Reader(home).runs()] == [run.id]
    assert len(Reader(home).trace(run.trace_id.hex())) == 5
    names = {span.name for span in Reader(home).spans(run.id)}
    assert names == {"invoke_agent support", "tool_runner", "chat claude-sonnet-4-5", "POST"}


def test_a_run_with_no_root_is_running_until_its_process_is_gone(home):
    mine, theirs = Recording("mine"), Recording("theirs")
    mine.model()
    theirs.model()
    Store(home).write(mine.request())
    writer(home, [theirs]).wait()
    assert {run.agent: run.outcome for run in Reader(home).runs()} == {
        "mine": "running",
        "theirs": "interrupted",
    }
    assert Reader(home).count(Filters(outcome="interrupted")) == 1


def writer(home, runs):
    code = """
import sys
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest as R
from spanbrake_exporter.store import Store
for line in sys.stdin.readlines():
    Store(sys.argv[1]).write(R.FromString(bytes.fromhex(line)))
"""
    process = subprocess.Popen(
        [sys.executable, "-c", code, home], stdin=subprocess.PIPE, text=True, env=clean_env()
    )
    with process.stdin:
        process.stdin.writelines(run.request().SerializeToString().hex() + "\n" for run in runs)
    return process


def test_processes_that_start_together_lose_and_double_nothing(home):
    shared = [troubled_run() for _ in range(5)]
    processes = [writer(home, shared + [troubled_run() for _ in range(5)]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert [run.spans for run in Reader(home).runs()] == [6] * 25


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_in_the_middle_of_writes_can_write(home):
    store, done = Local().connect(home), threading.Event()

    def keep_writing():
        while not done.wait(0.001):
            store.send(troubled_run().request().SerializeToString())

    thread = threading.Thread(target=keep_writing)
    thread.start()
    try:
        for number in range(5):
            run = Recording(f"child-{number}").end()
            if not (pid := os.fork()):
                try:
                    store.send(run.request().SerializeToString())
                finally:
                    os._exit(0)
            os.waitpid(pid, 0)
            assert Reader(home).count(Filters(agent=run.agent)) == 1
    finally:
        done.set()
        thread.join()


def test_the_store_is_private_and_reading_creates_nothing(home):
    assert Reader(home).runs() == []
    assert not home.exists()
    Store(home).write(troubled_run().request())
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.iterdir()} == {0o600}


def test_a_newer_format_is_refused_and_left_untouched(home):
    store = Store(home)
    store.write(troubled_run().request())
    with closing(sqlite3.connect(store.path)) as db:
        db.execute("PRAGMA user_version = 99")
    before = store.path.read_bytes()
    with pytest.raises(StoreError, match="format 99"):
        store.write(troubled_run().request())
    with pytest.raises(StoreError, match="Upgrade"):
        Reader(home).runs()
    assert store.path.read_bytes() == before


def test_a_damaged_file_is_named(home):
    home.mkdir()
    (home / "runs.db").write_text("not a database, " * 100)
    with pytest.raises(StoreError, match=r"runs\.db: file is not a database"):
        Reader(home).runs()


def test_runs_go_when_they_were_written_too_long_ago(home, monkeypatch):
    old, imported = troubled_run(), Recording(ago=400 * 86400).end()
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: time.time_ns() / 1e9 - 31 * 86400)
        Store(home).write(old.request())
    Store(home).write(imported.request())
    Store(home).write(imported.request())
    assert [run.id for run in Reader(home).runs()] == [imported.id]
    assert Reader(home).failures() == Reader(home).spans(old.id) == []


def test_the_file_stays_near_its_size_limit_and_keeps_the_newest_runs_whole(home, monkeypatch):
    monkeypatch.setenv("SPANBRAKE_STORE_MB", "2")
    store = Store(home)
    for _ in range(40):
        runs = [Recording() for _ in range(10)]
        for run in runs:
            run.tool("read", {attr.TOOL_RESULT: "x" * 30_000})
        store.write(request([span for run in runs for span in run.end().spans]))
    assert store.path.stat().st_size < 3e6
    kept = Reader(home).runs()
    assert {run.id for run in runs} < {run.id for run in kept}
    assert all(len(Reader(home).spans(run.id)) == 2 for run in kept)


def test_no_more_runs_go_than_make_room(home, monkeypatch):
    monkeypatch.setenv("SPANBRAKE_STORE_MB", "2")
    large, small = [Recording() for _ in range(5)], [Recording() for _ in range(200)]
    for run in large:
        run.tool("read", {attr.TOOL_RESULT: "x" * 400_000})
    Store(home).write(request([span for run in large + small for span in run.end().spans]))
    Store(home).write(Recording().end().request())
    kept = {run.id for run in Reader(home).runs()}
    assert [run.id in kept for run in large] == [False, True, True, True, True]
    assert len(kept) == 205


def test_a_bad_limit_warns_and_falls_back(home, monkeypatch, caplog):
    monkeypatch.setenv("SPANBRAKE_STORE_DAYS", "soon")
    for _ in range(2):
        Store(home).write(troubled_run().request())
    assert Reader(home).count() == 2
    assert "SPANBRAKE_STORE_DAYS must be a number" in caplog.text


def test_attributes_of_the_wrong_type_count_as_absent(home):
    run = Recording()
    odd = {attr.INPUT_TOKENS: "many", attr.OUTPUT_TOKENS: 2**63 - 1, attr.KIND: ["a"]}
    span = run.model(more={**odd, attr.COST: float("nan"), attr.SESSION_ID: 7})
    span.end_time_unix_nano = 2**64 - 1
    Store(home).write(run.request())
    (stored,) = Reader(home).runs()
    assert (stored.cost_usd, stored.input_tokens, stored.output_tokens) == (0, 0, 0)
    assert stored.session == "7"


def test_the_latest_spans_come_from_every_run_that_overlaps(home):
    long, short = Recording("long", ago=100), Recording("short", ago=50)
    long.tool("first", seconds=49)
    long.tool("second", seconds=10)
    long.tool("fourth")
    short.tool("third")
    Store(home).write(request(long.spans + short.spans))
    latest = Reader(home).latest_spans(limit=3)
    assert [span.text(attr.TOOL_NAME) for _, span in latest] == ["second", "third", "fourth"]


def test_another_librarys_span_around_a_request_is_not_counted_again(home):
    run = Recording(declared=False)
    outer = run.model(more={attr.DUPLICATE: True})
    run.model(parent=outer.span_id)
    Store(home).write(run.request())
    (stored,) = Reader(home).runs()
    assert (stored.turns, stored.input_tokens) == (1, 1000)
