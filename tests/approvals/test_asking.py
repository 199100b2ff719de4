"""From question to decision, on each store."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal

import pytest

from spanbrake.approvals import (
    Approvals,
    Decision,
    Inbox,
    StoreError,
    UnknownRequest,
    decide,
    lookup,
    pending,
    set_default,
)
from spanbrake.approvals.watcher import place_of
from support.asking import PATIENCE, in_thread, question, until


def approve(request):
    return "approve"


def interrupted(person, sql, **changes):
    """Ask, and be cancelled once the person has been told, as at a shutdown."""

    async def main():
        task = asyncio.create_task(Approvals([person]).aask(question(**changes)))
        request = await asyncio.to_thread(person.next)
        told = f"SELECT 1 FROM spanbrake_approvals WHERE id = '{request.id}' AND notified = 1"
        await asyncio.to_thread(until, lambda: sql(told))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(until, lambda: place_of(request.id) is None)  # its last write
        return request

    return asyncio.run(main())


def test_a_person_sees_the_request_and_the_run_gets_their_answer(url, person):
    run = in_thread(Approvals([person]).ask, question())
    request = person.next()
    assert (request.tool, request.turn, request.cost_usd) == ("pay", 3, 0.25)
    assert (request.shown, request.choices) == ({"amount": 5}, ("approve", "reject"))
    assert timedelta(hours=3.9) < request.expires_at - request.created_at <= timedelta(hours=4)
    assert pending() == [request]

    assert decide(request.id, " Reject", by="ann\0", note="zu viel – 5 €").applied
    expected = Decision(request.id, "decided", "reject", "ann\0", "zu viel – 5 €")
    assert run.result(PATIENCE) == expected
    assert pending() == []
    assert person.empty()


def test_of_many_clicks_one_applies_and_all_learn_what_stands(url, person):
    run = in_thread(Approvals([person]).ask, question())
    request = person.next()
    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(lambda c: decide(request.id, c), ["approve", "reject"] * 4))
    assert sum(receipt.applied for receipt in receipts) == 1
    assert {receipt.request.choice for receipt in receipts} == {run.result(PATIENCE).choice}


def test_a_timeout_means_no_and_a_late_answer_changes_nothing(url):
    decision = Approvals([Inbox()], timeout=0.05).ask(question())
    assert (decision.reason, decision.choice) == ("timeout", None)
    late = decide(decision.request_id, "approve")
    assert (late.applied, late.request.state, late.request.choice) == (False, "timeout", None)


def test_no_channel_means_no_and_writes_no_file(home):
    assert Approvals().ask(question()) == Decision(None, "no_channel")
    assert asyncio.run(Approvals().aask(question())) == Decision(None, "no_channel")
    assert pending() == []
    assert Approvals().origin("run-1") is None
    assert not home.exists()


def test_an_escalation_takes_only_the_choices_that_it_offers(url, person):
    run = in_thread(Approvals([person]).ask, question(kind="escalation", choices=("skip", "abort")))
    request = person.next()
    with pytest.raises(ValueError, match="takes skip or abort, not 'retry'"):
        decide(request.id, "retry")
    with pytest.raises(ValueError, match="note must be text of at most"):
        decide(request.id, "skip", note="x" * 10_001)
    for unknown in ("0" * 24, "", "a\0", "'; --"):
        with pytest.raises(UnknownRequest):
            decide(unknown, "skip")
    decide(request.id, "skip")
    assert run.result(PATIENCE).choice == "skip"


def test_a_resumed_run_takes_an_earlier_answer_once(url, person, sql):
    first = interrupted(person, sql)
    decide(first.id, "approve")
    approvals = Approvals([person])
    assert approvals.origin("run-1") == (question().trace_id, question().span_id)
    assert approvals.origin("run-2") is None
    assert approvals.ask(question(resumed=True)) == Decision(first.id, "decided", "approve")
    assert person.empty()

    again = in_thread(approvals.ask, question(resumed=True, trace_id=7))
    second = person.next()
    assert (first.ran_before, second.ran_before) == (0, 1)
    assert "ran before" in str(second)
    decide(second.id, "reject")
    assert again.result(PATIENCE).choice == "reject"
    assert approvals.origin("run-1")[0] == question().trace_id


@pytest.mark.parametrize(
    "other",
    [{"call_key": b"pay 500 to ann"}, {"tool": "refund"}, {"run_id": "run-2"}, {"resumed": False}],
)
def test_an_approval_holds_for_no_other_call(url, person, sql, other):
    first = interrupted(person, sql)
    decide(first.id, "approve")
    decision = Approvals([lambda _: "reject"]).ask(question(**{"resumed": True, **other}))
    assert decision.choice == "reject"
    assert not lookup(first.id).used


def test_an_answer_given_in_ignorance_of_a_later_run_of_the_call_is_not_used(url, person, sql):
    left_over = interrupted(person, sql)
    assert Approvals([approve]).ask(question()).choice == "approve"
    decide(left_over.id, "approve")
    decision = Approvals([lambda _: "reject"]).ask(question(resumed=True))
    assert (decision.choice, lookup(decision.request_id).ran_before) == ("reject", 1)


def test_two_resumed_runs_cannot_share_one_approval(url, person, sql):
    first = interrupted(person, sql)

    async def main():
        runs = [Approvals([person]).aask(question(resumed=True)) for _ in range(2)]
        both = asyncio.gather(*runs)
        # Questions are served in order, so both are waiting once a later one has its answer.
        await asyncio.create_task(Approvals([approve]).aask(question(run_id="later")))
        await asyncio.to_thread(decide, first.id, "approve")
        return await both

    decisions = {(one.reason, one.choice) for one in asyncio.run(main())}
    assert decisions == {("decided", "approve"), ("already_used", None)}
    assert person.empty()


def test_time_runs_out_while_no_process_waits(url, person, sql):
    first = interrupted(person, sql)
    sql("UPDATE spanbrake_approvals SET expires_at = created_at")
    assert pending() == []
    assert not decide(first.id, "approve").applied
    assert Approvals([approve]).ask(question(resumed=True)) == Decision(first.id, "timeout")
    assert Approvals([approve]).ask(question(resumed=True)).choice == "approve"


def test_a_request_that_nobody_heard_of_is_sent_on_resume(url, person, sql):
    first = interrupted(person, sql)
    sql("UPDATE spanbrake_approvals SET notified = 0")
    decision = Approvals([approve]).ask(question(resumed=True))
    assert decision == Decision(first.id, "decided", "approve")


def test_an_approval_that_a_cancelled_task_never_heard_is_not_spent(url, person):
    async def main():
        task = asyncio.create_task(Approvals([person]).aask(question()))
        request = await asyncio.to_thread(person.next)
        decide(request.id, "approve")
        until(lambda: lookup(request.id).used)  # holds the loop, so the task cannot wake
        task.cancel()
        await asyncio.wait([task])
        return request

    request = asyncio.run(main())
    until(lambda: not lookup(request.id).used)
    assert Approvals().ask(question(resumed=True)) == Decision(request.id, "decided", "approve")


def test_many_tasks_wait_on_one_thread_and_each_gets_its_own_answer(url):
    choices = ["approve", "reject"] * 30

    async def main():
        before = set(threading.enumerate())
        asks = [Approvals([Inbox()]).aask(question(turn=turn)) for turn in range(len(choices))]
        answers = asyncio.gather(*asks)
        await asyncio.sleep(0)
        until(lambda: len(pending()) == len(choices))
        until(lambda: len(set(threading.enumerate()) - before) == 1)
        for request in pending():
            decide(request.id, choices[request.turn])
        return await answers

    assert [decision.choice for decision in asyncio.run(main())] == choices


def ask_in_child(run_id):
    return Approvals([approve]).ask(question(run_id=run_id)).choice


def test_forked_workers_create_and_share_one_store(url):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    workers = [context.Process(target=lambda: results.put(ask_in_child("r"))) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert [results.get(timeout=PATIENCE) for _ in workers] == ["approve"] * 4
    for worker in workers:
        worker.join()


def test_a_fork_during_a_wait_leaves_both_sides_working(url, person, sql):
    run = in_thread(Approvals([person]).ask, question())
    request = person.next()
    until(lambda: sql("SELECT 1 FROM spanbrake_approvals WHERE notified = 1"))
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(ask_in_child("child")))
    child.start()
    assert results.get(timeout=PATIENCE) == "approve"
    child.join()
    decide(request.id, "reject")
    assert run.result(PATIENCE).choice == "reject"


def test_only_shown_arguments_are_stored_and_any_value_can_be_shown(url, sql):
    cycle = []
    cycle.append(cycle)
    shown = {"sum": Decimal("1.10"), "nan": float("nan"), "keys": {(1,): 2}, "odd": "\0\ud800"}
    decision = Approvals([approve]).ask(question(call_key=b"MARKER", shown={**shown, "c": cycle}))
    stored = {"sum": "1.10", "nan": "nan", "keys": "{(1,): 2}", "odd": "\0\ud800", "c": "[[...]]"}
    assert lookup(decision.request_id).shown == stored
    assert "MARKER" not in str(sql("SELECT * FROM spanbrake_approvals"))


def test_more_than_a_person_can_be_shown_is_refused():
    decision = Approvals([approve]).ask(question(shown={"body": "x" * 1_000_000}))
    assert decision == Decision(None, "too_large")


def test_old_requests_are_pruned(url, sql):
    old, recent = (Approvals([approve]).ask(question()).request_id for _ in range(2))
    for request_id, days in ((old, 31), (recent, 29)):
        moved = f"expires_at - {days * 86400}"
        sql(f"UPDATE spanbrake_approvals SET expires_at = {moved} WHERE id = '{request_id}'")
    restarted = multiprocessing.get_context("fork").Process(
        target=lambda: [ask_in_child("later") for _ in range(2)]
    )
    restarted.start()
    restarted.join()
    assert lookup(recent).choice == "approve"
    with pytest.raises(UnknownRequest):
        lookup(old)


def test_a_newer_store_is_refused_and_left_alone(url, sql):
    Approvals([approve]).ask(question())
    sql("UPDATE spanbrake_approvals_format SET version = 2")
    before = sql("SELECT * FROM spanbrake_approvals")
    with pytest.raises(StoreError, match="has format 2 and this spanbrake knows 1"):
        pending()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    context.Process(target=lambda: results.put(ask_in_child("later"))).start()
    assert results.get(timeout=PATIENCE) is None
    assert sql("SELECT * FROM spanbrake_approvals") == before


def test_a_broken_store_means_no_and_nobody_is_asked(home, person, caplog, monkeypatch):
    home.mkdir()
    (home / "approvals.db").write_text("something else entirely")
    assert Approvals([person]).ask(question()) == Decision(None, "store_failed")
    assert "not a database" in caplog.text
    assert (home / "approvals.db").read_text() == "something else entirely"
    assert Approvals().origin("run-1") is None

    # A mistyped URL must not send one replica's requests to a file that nobody watches.
    monkeypatch.setenv("SPANBRAKE_APPROVALS_URL", "postgress://app:hunter2@127.0.0.1/app")
    assert Approvals([person]).ask(question(), home=home / "other").reason == "store_failed"
    assert "hunter2" not in caplog.text
    assert person.empty()


@pytest.mark.slow
def test_a_wait_outlives_a_database_restart(postgres, person, caplog):
    url = postgres.new_database()
    approvals = Approvals([person], url=url)
    run = in_thread(approvals.ask, question())
    request = person.next()
    postgres.stop()
    try:
        assert approvals.ask(question(run_id="during")) == Decision(None, "store_failed")
        with pytest.raises(StoreError):
            decide(request.id, "approve", url=url)
    finally:
        postgres.start()
    decide(request.id, "approve", url=url.replace("postgresql", "postgresql+psycopg"))
    assert run.result(PATIENCE).choice == "approve"


def test_the_local_store_is_private_to_its_user(home):
    Approvals([approve]).ask(question())
    assert {file.stat().st_mode & 0o777 for file in home.iterdir()} == {0o600}


def test_decide_finds_the_store_that_the_process_was_set_up_with(tmp_path, person):
    approvals = Approvals([person], url=f"sqlite:///{tmp_path}/elsewhere.db")
    run = in_thread(approvals.ask, question())
    request = person.next()
    set_default(approvals, None)
    try:
        assert pending() == [request]
    finally:
        set_default(None, None)
    assert pending() == []
    assert decide(request.id, "approve").applied
    assert run.result(PATIENCE).choice == "approve"


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": 0},
        {"timeout": float("nan")},
        {"timeout": None},
        {"channels": [Inbox]},
        {"channels": ["slack://token"]},
        {"url": "mysql://db"},
        {"url": "sqlite:///:memory:"},
    ],
)
def test_bad_settings_fail_at_set_up(options):
    with pytest.raises((TypeError, ValueError), match="must be"):
        Approvals(**options)
