"""A real service is killed while it waits, and a person answers from another process."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from spanbrake.approvals import decide, pending
from spanbrake.testing import Reply, ScriptedServer, ToolCall
from spanbrake_exporter.store import Reader
from support.asking import PATIENCE, SECRET, cli, until
from support.tools import clean_env

pytestmark = pytest.mark.slow

PAY = ToolCall("pay", {"amount": 120, "memo": "MARKER"})


class Service:
    def __init__(self, folder, model, receiver, url, sql):
        self.model, self._folder, self._receiver, self._sql = model, folder, receiver, sql
        self._variables = {
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": "dummy",
            "SPANBRAKE_APPROVALS_URL": url,
            "SECRET": SECRET,
        }
        self.processes = []

    def start(self, **variables):
        script = Path(__file__).with_name("application.py")
        process = subprocess.Popen(
            [sys.executable, script, self._folder, self._receiver.url],
            env=clean_env(**self._variables, **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.processes.append(process)
        return process

    def request(self, number=1):
        """The request in that notification, once the service knows that it was delivered."""
        until(lambda: len(self._receiver.posts) >= number)
        request = json.loads(self._receiver.posts[number - 1][1])["data"]
        told = f"SELECT 1 FROM spanbrake_approvals WHERE id = '{request['id']}' AND notified = 1"
        until(lambda: self._sql(told))
        return request

    def killed_while_waiting(self):
        process = self.start()
        request = self.request()
        process.kill()
        process.wait()
        return request

    @property
    def effects(self):
        path = self._folder / "effects"
        return path.read_text().splitlines() if path.exists() else []


def output(process):
    return process.communicate(timeout=PATIENCE)[0].strip()


@pytest.fixture
def service(tmp_path, receiver, url, sql):
    with ScriptedServer([]) as model:
        service = Service(tmp_path, model, receiver, url, sql)
        yield service
        for process in service.processes:
            process.kill()
            process.wait()


def test_an_answer_after_a_crash_and_two_clicks_pays_once(service, receiver, url, home):
    service.model.script(Reply(PAY), "Paid.")
    request = service.killed_while_waiting()
    assert service.effects == []

    clicks = [cli("approve", request["id"], "--url", url).stdout for _ in range(2)]
    assert ["Nothing was changed" in click for click in clicks] == [False, True]
    assert output(service.start()) == "completed"
    assert service.effects == ["paid 120"]
    assert len(receiver.posts) == 1

    spans = Reader(home).spans(request["run_id"])
    [pause] = [span for span in spans if span.name == "await_approval"]
    assert pause.attributes["spanbrake.pause.id"] == request["id"]
    assert pause.attributes["spanbrake.pause.decision"] == "approve"
    # The killed process's run may be on record as interrupted. The resumed one is clean.
    errors = {
        (s.trace_id, s.attributes["error.type"]) for s in spans if "error.type" in s.attributes
    }
    assert errors <= {(request["trace_id"], "interrupted")}
    assert pause.trace_id != request["trace_id"]


def test_a_restarted_service_goes_on_waiting_and_only_one_replica_pays(service, receiver):
    service.model.script(Reply(PAY), "Done.", "Done.")
    request = service.killed_while_waiting()
    replicas = [service.start(), service.start()]
    decide(request["id"], "approve")

    # The loser is refused if it was already waiting, and asks anew if it came later.
    def refuse_the_rest():
        for again in pending():
            assert again.ran_before == 1
            decide(again.id, "reject")
        return all(replica.poll() is not None for replica in replicas)

    until(refuse_the_rest)
    assert sorted(map(output, replicas)) == ["completed", "recovered"]
    assert service.effects == ["paid 120"]


def test_a_crash_after_paying_needs_a_new_decision_from_a_warned_person(service, receiver):
    service.model.script(Reply(PAY), "Not paid again.")
    first = service.start(CRASH_AFTER_PAYING=1)
    decide(service.request()["id"], "approve")
    assert first.wait(PATIENCE) == -signal.SIGKILL

    second = service.start()
    again = service.request(2)
    assert "ran before" in json.loads(receiver.posts[1][1])["text"]
    decide(again["id"], "reject", note="It went through.")
    output(second)
    assert service.effects == ["paid 120"]
    [result] = service.model.requests[-1]["messages"][-1]["content"]
    assert result["is_error"]
    assert "It went through." in result["content"]


def test_a_resumed_reply_does_not_repeat_an_unsafe_tool_that_ran_before_the_pause(service):
    service.model.script(Reply(ToolCall("send", {"text": "Paying now."}), PAY), "Paid.")
    decide(service.killed_while_waiting()["id"], "approve")
    output(service.start())
    assert sorted(service.effects) == ["paid 120", "sent"]


def test_an_escalation_is_picked_up_after_a_restart(service, receiver):
    service.model.script(Reply(ToolCall("read", {"path": "ledger"})), "I could not read it.")
    request = service.killed_while_waiting()
    assert (request["failure_type"], request["tool"], request["turn"]) == ("permanent", "read", 1)
    assert request["cost_usd"] > 0
    decide(request["id"], "skip")
    assert output(service.start()) == "recovered"
    assert len(receiver.posts) == 1


def test_by_default_only_named_arguments_reach_a_notification_or_file(service, receiver, home, sql):
    service.model.script(Reply(PAY), Reply(ToolCall("read", {"path": "MARKER"})), "MARKER")
    process = service.start()
    approval = service.request()
    assert approval["shown"] == {"amount": 120}
    decide(approval["id"], "approve")
    decide(service.request(2)["id"], "skip")
    assert output(process) == "recovered"

    assert "MARKER" in str(service.model.requests[-1])
    files = {path.name: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    assert Reader(home).spans(approval["run_id"])
    written = [files, receiver.posts, sql("SELECT * FROM spanbrake_approvals")]
    assert "MARKER" not in str(written)
