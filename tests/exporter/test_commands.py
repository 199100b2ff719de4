import json
import sqlite3
import threading
from contextlib import closing

import pytest

from spanbrake.console.main import main
from spanbrake_exporter import Otlp
from support.otlp import Reply, wait_until


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        code = main(words)
        out, err = capsys.readouterr()
        return code, json.loads(out) if "--json" in words else out + err

    return run


@pytest.fixture
def stranded(export, backend, monkeypatch):
    """Three spans in the spool, saved under the key that the environment holds."""
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=hunter2")
    backend.default = Reply(401)
    sender = export(exit_timeout=30)
    sender.emit(*range(3))
    sender.processor.shutdown()
    backend.default = Reply()
    backend.requests.clear()


def faults(report):
    return [check for check in report["checks"] if check["status"] == "fault"]


def test_on_a_fresh_machine_all_is_well_and_nothing_is_made(command, home):
    assert command("flush") == (0, "The spool is empty.\n")
    code, output = command("doctor")
    assert code == 0
    assert "SPANBRAKE_HOME" in output
    assert not home.exists()


def test_flush_sends_what_another_process_left(command, stranded, backend):
    assert command("flush") == (0, "Sent 3 spans to otlp.\nThe spool is empty.\n")
    assert len(backend.spans) == 3


def test_flush_can_wait_out_an_outage(command, stranded, backend):
    backend.default = Reply(503)
    code, report = command("flush", "--json", "--timeout", "0.3")
    assert (code, report["waiting"]) == (1, 3)
    tried = len(backend.requests)

    def recover():
        wait_until(lambda: len(backend.requests) > tried + 1)
        backend.default = Reply()

    threading.Thread(target=recover).start()
    assert command("flush", "--wait")[0] == 0
    assert len(backend.spans) == 3


def test_flush_does_not_wait_for_a_wrong_key_to_come_right(command, stranded, backend):
    backend.default = Reply(401)
    code, output = command("flush", "--wait")
    assert code == 1
    assert "spanbrake doctor" in output


def test_spans_saved_under_an_old_key_are_sent_only_when_adopted(
    command, stranded, backend, monkeypatch
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=new")
    code, output = command("flush")
    assert (code, backend.spans) == (1, [])
    assert "--adopt" in output
    assert command("flush", "--adopt")[0] == 0
    assert [request.headers["x-key"] for request in backend.requests] == ["new"]


def test_doctor_shows_sources_faults_and_the_spool_but_no_secret(
    command, stranded, receiver, monkeypatch
):
    langfuse = receiver(default=Reply(401, {"Content-Type": "text/plain"}, b"\x1b[2Jno"))
    variables = langfuse.langfuse_env | {
        "SPANBRAKE_CAPTURE": "failures",
        "SPANBRAKE_ENVIRONMENT": "prod eu",
        "SPANBRAKE_APPROVALS_URL": "postgresql://app:hunter2@127.0.0.1:1/db",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    code, report = command("doctor", "--json")
    assert (code, report["ok"], report["spool"]["spans"]) == (1, False, 3)
    assert report["settings"]["capture"] == {"value": "failures", "source": "SPANBRAKE_CAPTURE"}
    assert report["settings"]["destinations"]["value"] == ["langfuse", "otlp"]
    label, keys = faults(report)
    assert "SPANBRAKE_ENVIRONMENT" in label["detail"]
    assert "LANGFUSE_SECRET_KEY" in keys["next_step"]
    output = command("doctor")[1] + json.dumps(report)
    assert "spanbrake flush --wait" in output
    assert not any(secret in output for secret in ("hunter2", "sk-lf-dummy", "\x1b"))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_doctor_tells_a_live_backend_from_a_dead_one(command, receiver, monkeypatch, protocol):
    backend = receiver(protocol)
    for name, value in backend.otlp_env.items():
        monkeypatch.setenv(name, value)
    assert command("doctor")[0] == 0
    assert (len(backend.requests), backend.spans) == (1, [])
    backend.stop()
    (fault,) = faults(command("doctor", "--json")[1])
    assert "running and reachable" in fault["next_step"]


def test_doctor_reports_what_another_process_dropped(command, export, backend):
    backend.default = Reply(400)
    sender = export(Otlp(backend.url), exit_timeout=30)
    sender.emit("one", "two")
    sender.processor.shutdown()
    report = command("doctor", "--json")[1]
    assert [(drop["reason"], drop["spans"]) for drop in report["spool"]["drops"]] == [
        ("rejected", 2)
    ]
    assert len(faults(report)) == 1


def test_a_newer_spool_is_refused_clearly(command, home):
    home.mkdir()
    with closing(sqlite3.connect(home / "spool.db")) as db:
        db.execute("PRAGMA user_version = 99")
    for name, expected in (("flush", 2), ("doctor", 1)):
        code, output = command(name)
        assert code == expected
        assert "newer spanbrake" in output
