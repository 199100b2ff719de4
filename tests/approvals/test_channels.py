import asyncio
import json
import os
import pty
import select
import subprocess
import sys
from pathlib import Path

import pytest
import standardwebhooks
from hypothesis import given
from hypothesis import strategies as st

from spanbrake.approvals import Apprise, Approvals, Webhook, decide, lookup, pending
from spanbrake.approvals.wording import quoted
from support.asking import PATIENCE, SECRET, in_thread, question, until
from support.tools import clean_env


def broken(request):
    raise OSError("cannot reach https://hooks.example/KEY")


def notified(channel, receiver, **changes):
    """Ask through a channel, and approve once the receiver has answered it with a 200."""
    expected = len(receiver.statuses) + 1
    run = in_thread(Approvals([channel]).ask, question(**changes))
    until(lambda: len(receiver.posts) == expected)
    [request] = pending()
    decide(request.id, "approve")
    assert run.result(PATIENCE).choice == "approve"
    return request


@pytest.mark.parametrize("channel", [broken, lambda _: "aprove", lambda _: False])
def test_a_broken_channel_means_no(channel, caplog):
    decision = Approvals([channel, broken]).ask(question())
    assert (decision.reason, decision.choice) == ("channel_failed", None)
    assert not decide(decision.request_id, "approve").applied
    assert "failed" in caplog.text
    assert "KEY" not in caplog.text


def test_one_working_channel_is_enough(person, caplog):
    run = in_thread(Approvals([broken, person]).ask, question())
    until(lambda: "broken failed" in caplog.text)
    decide(person.next().id, "approve")
    assert run.result(PATIENCE).choice == "approve"


def test_true_from_a_sender_is_not_consent():
    assert Approvals([lambda _: True], timeout=0.2).ask(question()).reason == "timeout"


def test_a_channel_that_hangs_cannot_outlast_the_timeout(person):
    assert Approvals([lambda _: person.next()], timeout=0.05).ask(question()).reason == "timeout"
    person.put(None)


def test_a_coroutine_runs_on_the_askers_loop_and_ends_with_the_wait():
    loops = []

    async def answers(request):
        loops.append(asyncio.get_running_loop())
        return "approve"

    async def main():
        started, ended = asyncio.Event(), asyncio.Event()

        async def silent(request):
            started.set()
            try:
                await asyncio.Event().wait()
            finally:
                ended.set()

        async def later(request):
            await started.wait()
            return await answers(request)

        assert (await Approvals([silent, later]).aask(question())).choice == "approve"
        await asyncio.wait_for(ended.wait(), PATIENCE)
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())
    assert Approvals([answers]).ask(question()).choice == "approve"


def test_a_webhook_passes_the_reference_verifier_and_keeps_its_id_over_retries(receiver):
    receiver.statuses = [503, 429]
    request = notified(Webhook(receiver.url, SECRET), receiver, shown={"to": "Zoë"})
    assert [headers["webhook-id"] for headers, _ in receiver.posts] == [request.id] * 3
    headers, body = receiver.posts[-1]
    event = standardwebhooks.Webhook(SECRET).verify(body, headers)
    assert event["type"] == "spanbrake.approval.requested"
    assert event["data"] == request.to_dict()
    assert event["data"]["shown"] == {"to": "Zoë"}


def test_a_plain_secret_is_the_key_itself(receiver):
    notified(Webhook(receiver.url, "sixteen letters!\n"), receiver)
    headers, body = receiver.posts[0]
    assert standardwebhooks.Webhook(b"sixteen letters!").verify(body, headers)


@pytest.mark.parametrize("statuses", [[401], [302], [500] * 4])
def test_a_webhook_that_is_refused_or_redirected_has_failed(receiver, statuses, caplog):
    receiver.statuses = list(statuses)
    decision = Approvals([Webhook(f"{receiver.url}/KEY", SECRET)]).ask(question())
    assert decision.reason == "channel_failed"
    assert len(receiver.posts) == len(statuses)
    assert f"status {statuses[0]}" in caplog.text
    assert "KEY" not in caplog.text


def test_bad_channels_fail_at_set_up():
    with pytest.raises(ValueError, match="http"):
        Webhook("hooks.example/path", SECRET)
    with pytest.raises(ValueError, match="16 bytes"):
        Webhook("http://127.0.0.1", "")
    with pytest.raises(TypeError, match="needs a secret"):
        Webhook("http://127.0.0.1", None)
    with pytest.raises(ValueError, match="URL number 2"):
        Apprise("json://127.0.0.1", "nonsense://127.0.0.1")


def test_apprise_carries_the_facts_and_no_live_markup(receiver):
    shown = {"to": "<!channel> @everyone [bank](http://127.0.0.1)", "body": "x" * 5000, "sum": 5}
    request = notified(Apprise(receiver.url.replace("http", "json")), receiver, shown=shown)
    message = json.loads(receiver.posts[0][1])
    assert message["title"] == "billing asks to run pay"
    for fact in ("sum = 5", "Turn: 3", "$0.2500", "[CUT: ", f"approvals decide {request.id}"):
        assert fact in message["message"]
    for markup in ("<!", "@everyone", "]("):
        assert markup not in message["message"]


def test_apprise_has_failed_when_no_service_takes_the_message(receiver):
    receiver.statuses = [403]
    channel = Apprise(receiver.url.replace("http", "json"))
    assert Approvals([channel]).ask(question()).reason == "channel_failed"


@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_a_shown_value_is_one_visible_line_and_loses_nothing(text):
    assert quoted(text).isprintable()
    assert json.loads(quoted(text)) == text


PROMPTING = """
import os, sys
from spanbrake.approvals import Approvals, Terminal
from support.asking import question
if sys.argv[1:]:
    terminal = open(sys.argv[1], "r+b", buffering=0)  # a session leader's first becomes its own
print(Approvals([Terminal()]).ask(question(shown={"to": "\\x1b[2Jann"}, resumed=True)))
"""


class Console:
    """A process that asks, with a terminal of its own or with none."""

    def __init__(self, terminal=True):
        self.keys, self._other_end = pty.openpty()
        self.child = subprocess.Popen(
            [sys.executable, "-c", PROMPTING, *([os.ttyname(self._other_end)] * terminal)],
            env=clean_env(PYTHONPATH=Path(__file__).parents[1]),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.kill()
        self.child.communicate()
        os.close(self.keys)
        os.close(self._other_end)

    def prompt(self):
        screen = b""
        while not screen.endswith(b"approve/reject> "):
            assert select.select([self.keys], [], [], PATIENCE)[0], screen
            screen += os.read(self.keys, 4096)
        return screen.decode()

    def decision(self):
        return self.child.communicate(timeout=PATIENCE)[0]


def test_the_terminal_asks_until_it_gets_a_fresh_clear_answer():
    with Console() as console:
        os.write(console.keys, b"approve\n")  # typed before the question was there
        assert r'to = "\u001b[2Jann"' in console.prompt()
        os.write(console.keys, b"\n")
        console.prompt()
        os.write(console.keys, b" No\n")
        assert "choice='reject'" in console.decision()


def test_the_terminal_asks_again_after_a_restart_and_yields_to_another_answer():
    with Console() as killed:
        killed.prompt()
    [request] = pending()
    with Console() as console:
        assert request.id in console.prompt()
        decide(request.id, "approve")
        assert "choice='approve'" in console.decision()
    assert lookup(request.id).used


def test_no_terminal_or_the_end_of_its_input_means_no():
    with Console(terminal=False) as console:
        assert "channel_failed" in console.decision()
    with Console() as console:
        console.prompt()
        os.write(console.keys, b"\x04")
        assert "channel_failed" in console.decision()
