import csv
import io
import json
import os
import pty
import stat
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from spanbrake.console.main import main
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Store
from support.stored import Recording, failure
from support.tools import clean_env

READERS = ["runs", "show", "sessions", "events", "failures", "stats"]
HOSTILE = "=1+1\x1b]0;title\x07\x9b2J\r\n[red]x[/red]\u202e"


@pytest.fixture
def cli(capsys):
    def run(*words, code=0):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        assert status == code, err
        return out + err if code or "--json" not in words else json.loads(out)

    return run


@pytest.fixture
def runs(home):
    old = Recording("support", ago=10 * 86400, common={attr.SESSION_ID: "chat-1"})
    old.model(100_000, 0)
    old.end(more={attr.AGENT_VERSION: "1"})
    new = Recording("support", ago=120, common={attr.SESSION_ID: "chat-1"})
    new.model(200_000, 0)
    new.tool("search", failure("loop", "it went round", 0.6, message="הזמנה\nlost"))
    new.end("loop", {attr.AGENT_VERSION: "2"})
    other = Recording("billing", common={attr.ENVIRONMENT: "staging"})
    other.model(10_000, 0)
    other.end()
    for run in (old, new, other):
        Store(home).write(run.request())
    return old, new, other


def test_filters_choose_runs(cli, runs):
    old, new, other = (run.id for run in runs)
    two_days_ago = datetime.now() - timedelta(days=2)
    for words, expected in [
        ([], [other, new, old]),
        (["--sort", "cost", "-n", 2], [new, old]),
        (["--env", "staging"], [other]),
        (["--session", "chat-1"], [new, old]),
        (["--agent", "support", "--agent-version", "1"], [old]),
        (["--outcome", "LOOP"], [new]),
        (["--agent", "x' OR 1 --"], []),
        (["--until", "yesterday"], [old]),
        *(
            (["--since", since], [other, new])
            for since in ["2d", " 48H ", "1 week", "3 days ago", f"{two_days_ago:%Y-%m-%d}"]
        ),
        (["--since", two_days_ago.astimezone().isoformat()], [other, new]),
    ]:
        assert [run["id"] for run in cli("runs", "--json", *words)] == expected, words


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["runs", "--since", "01/02/2026"], "year first"),
        (["runs", "--since", "1 month"], "not a time"),
        (["runs", "--since", "1d", "--until", "2d"], "earlier than"),
        (["runs", "-n", "0"], "above zero"),
        (["runs", "--currency", "EUR"], "needs a rate"),
        (["runs", "--rate", "3.7"], "needs a currency"),
        (["runs", "--currency", "EUR", "--rate", "0,9"], "not a number"),
        (["runs", "--agent", "caf\udce9"], "not valid text"),
        (["show", "caf\udce9"], "not valid text"),
        (["show", "nope"], "starts with 'nope'"),
        (["stats", "--against", "previous"], "needs --since"),
        (["stats", "--fail-if", "completion_rate<95"], "at most 1"),
        (["stats", "--fail-if", "speed>1"], "not one of"),
        (["stats", "--fail-if", "cost_usd_change>5%"], "needs --against"),
        (["failures", "--csv", "--jsonl"], "only one"),
        (["report", "-o", "no/such/folder/r.html"], "cannot write"),
    ],
)
def test_bad_input_names_its_cause(cli, runs, words, cause):
    assert cause in cli(*words, code=2)


def test_show_takes_the_start_of_an_id_or_the_last_match(cli, runs):
    _, new, other = runs
    assert cli("show", "--json")["run"]["id"] == other.id
    for words in ([new.id[:7].upper()], [new.trace_id.hex()], ["--outcome", "loop"]):
        shown = cli("show", *words)
        assert f"run {new.id}" in shown
        assert "└─ search" in shown


def test_show_refuses_an_id_that_could_mean_two_runs(cli, home):
    for name in ("job-1", "job-12"):
        run = Recording()
        run.common[attr.RUN_ID] = name
        Store(home).write(run.end().request())
    assert "job-1 or job-12" in cli("show", "job", code=2)
    assert cli("show", "job-1", "--json")["run"]["id"] == "job-1"


def test_a_long_run_is_shortened_but_keeps_its_marked_steps(cli, home):
    run = Recording()
    for turn in range(200):
        run.tool(f"step-{turn}", failure() if turn == 100 else None)
    Store(home).write(run.end().request())
    short = cli("show")
    assert "step-100 " in short
    assert "step-99 " not in short
    assert "76 more steps" in short
    assert "step-99 " in cli("show", "--all")


def test_sessions_and_events(cli, runs):
    (session,) = cli("sessions", "--json")
    assert (session["id"], session["runs"], session["failures"]) == ("chat-1", 2, 1)
    assert session["cost_usd"] == pytest.approx(0.9)
    events = cli("events", "--json", "--session", "chat-1", "--kind", "model", "--kind", "tool")
    assert [event["kind"] for event in events] == ["model", "model", "tool"]


def test_costs_are_shown_in_another_currency_with_vat(cli, runs):
    words = "--currency", "ils", "--rate", 3.5, "--vat", "18%", "--agent-version", 1
    for command in ("runs", "show", "sessions", "events", "stats"):
        shown = cli(command, *words)
        assert "₪1.24" in shown
        assert "$" not in shown
        assert "in ILS at 3.5 to the dollar, with 18% VAT" in shown


def test_an_unpriced_call_is_never_shown_as_free_and_fails_a_cost_gate(cli, home):
    run = Recording()
    run.model(more={attr.COST: None, attr.UNPRICED: True})
    Store(home).write(run.end().request())
    assert "unpriced" in cli("runs")
    assert "No price is known for claude-sonnet-4-5" in cli("show")
    assert "$0.00" not in cli("stats")
    assert "no price" in cli("stats", "--fail-if", "cost_usd>1", code=1)


def test_stats_fails_a_job_on_a_threshold(cli, runs):
    assert "67%" in cli("stats", "--fail-if", "completion_rate<60%", "--fail-if", "cost_usd>1")
    failed = cli("stats", "--fail-if", "completion_rate < 0.95", code=1)
    assert "failed: completion_rate < 0.95: it is 67%" in failed
    assert "no ended runs" in cli("stats", "--env", "prd", "--fail-if", "loop_rate>5%", code=1)


def test_stats_sets_one_version_or_period_beside_another(cli, runs):
    gate = "--fail-if", "cost_median_usd_change>50%"
    assert "it is +100.0%" in cli("stats", "--agent-version", 2, "--against", 1, *gate, code=1)
    assert "-50%" in cli("stats", "--agent-version", 1, "--against", 2, *gate)
    both = cli("stats", "--since", "7d", "--against", "previous", "--by", "agent", "--json")
    assert (both["total"]["runs"], both["baseline"]["runs"]) == (2, 1)
    assert list(both["groups"]) == ["billing", "support"]


def test_failures_are_exported_whole_to_private_files(cli, runs, tmp_path):
    lines, sheet = tmp_path / "f.jsonl", tmp_path / "f.csv"
    cli("failures", "--jsonl", lines, "--csv", sheet)
    (record,) = map(json.loads, lines.read_text().splitlines())
    assert (record["run_id"], record["type"], record["tool"]) == (runs[1].id, "loop", "search")
    (row,) = csv.DictReader(io.StringIO(sheet.read_text("utf-8-sig")))
    assert row == {key: str(value) for key, value in record.items()}
    assert row["message"] == "הזמנה\nlost"
    assert stat.S_IMODE(lines.stat().st_mode) == 0o600
    assert cli("failures", "--jsonl", "--type", "budget") == ""


def test_choosing_failures_does_not_blame_them_for_a_run_that_another_ended(cli, home):
    run = Recording()
    run.tool("search", failure("transient", cost=0.1))
    run.tool("pay", failure("permanent", cost=0.5))
    Store(home).write(run.end("failed").request())
    for words in (["--type", "transient"], ["--tool", "search"]):
        (group,) = cli("failures", "--json", *words)
        assert (group["tool"], group["ended_runs"], group["lost_usd"]) == ("search", 0, 0)
        assert json.loads(cli("failures", "--jsonl", *words))["tool"] == "search"


def test_a_loop_mark_on_a_span_of_any_kind_is_explained(cli, home):
    run = Recording()
    run.span("await", {attr.KIND: "pause", attr.LOOP_ACTION: "warn", attr.LOOP_COUNT: 3})
    Store(home).write(run.end().request())
    assert "Loop warned (repeat ×3) in wait for a person" in cli("show")


def test_users_text_stays_text_in_a_terminal_and_a_spreadsheet(cli, home):
    names = attr.SESSION_ID, attr.USER_ID, attr.ENVIRONMENT, attr.ERROR_TYPE, attr.RESPONSE_MODEL
    run = Recording(HOSTILE, common=dict.fromkeys(names, HOSTILE))
    run.model()
    run.model(9000, results=[(HOSTILE, 30_000)])
    run.tool(HOSTILE, failure(HOSTILE, HOSTILE, message=HOSTILE))
    Store(home).write(run.end(HOSTILE).request())
    for command in READERS:
        for shown in (cli(command), json.dumps(cli(command, "--json"))):
            assert "[red]x[/red]" in shown
            assert shown.replace("\n", "").isprintable()
    (row,) = csv.DictReader(io.StringIO(cli("failures", "--csv")))
    assert not any(cell.startswith("=") or "\x1b" in cell for cell in row.values())
    assert row["message"].startswith("'=1+1")


def test_an_empty_store_says_what_to_try(cli, home):
    for command in set(READERS) - {"show"}:
        assert "spanbrake demo" in cli(command)
    assert cli("runs", "--json") == []
    assert not home.exists()


def test_filters_that_match_nothing_say_so(cli, runs):
    assert "lists 3 runs" in cli("runs", "--env", "prd")
    assert "No failures in 1 run." in cli("failures", "--env", "staging")


def test_a_damaged_store_is_an_error_with_no_traceback(cli, home):
    home.mkdir()
    (home / "runs.db").write_text("not a database, " * 100)
    assert "runs.db: file is not a database" in cli("runs", code=2)


def test_colour_is_for_terminals_and_any_encoding_will_do(runs):
    command = [sys.executable, "-m", "spanbrake", "show"]
    piped = subprocess.check_output(command, env=clean_env(TERM="xterm", PYTHONIOENCODING="ascii"))
    assert b"billing" in piped
    assert b"\x1b" not in piped
    ours, theirs = pty.openpty()
    try:
        subprocess.run(command, stdout=theirs, env=clean_env(TERM="xterm"), check=True)
        assert b"\x1b[32mcompleted" in os.read(ours, 4096)
    finally:
        os.close(ours)
        os.close(theirs)
