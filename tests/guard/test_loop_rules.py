"""What the default detector calls a loop, and what it leaves alone."""

import random
import uuid

import pytest

from spanbrake.loops import LoopDetector


def play(steps, detector=None, **options):
    """The verdict for each (tool, args, result[, is_error]), up to the first stop."""
    detector = detector or LoopDetector()
    verdicts = []
    for tool, args, *outcome in steps:
        verdicts.append(detector.check(tool, args, **options))
        if verdicts[-1].action == "stop":
            break
        detector.record(tool, args, *outcome, cost_usd=0.25)
    return verdicts


def actions(steps, **options):
    return [verdict.action for verdict in play(steps, **options)]


def rounds(count, make):
    return [step for index in range(count) for step in make(index)]


def some_id(seed):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(seed)))


def test_an_unchanged_call_is_warned_then_stopped_with_its_evidence():
    verdicts = play([("read", {"path": "secret.txt"}, "hunter2")] * 9)
    assert [(verdict.action, verdict.count) for verdict in verdicts] == [
        ("allow", 1),
        ("allow", 2),
        ("warn", 3),
        ("warn", 4),
        ("stop", 5),
    ]
    stop = verdicts[-1]
    assert (stop.kind, stop.steps, stop.cost_usd) == ("repeat", (1, 2, 3, 4), 1.0)
    assert "read has returned the same result twice" in verdicts[2].message
    assert "secret" not in repr(verdicts)
    assert "hunter2" not in repr(verdicts)


@pytest.mark.parametrize(
    "result",
    [
        lambda i: f"3 items as of 2026-03-01T10:00:{i:02}.{i}Z",
        lambda i: f"[10:15:{i:02}] disk is full",
        lambda i: f"Date: Mon, 02 Mar 2026 10:00:{i:02} GMT\nhello",
        lambda i: f"1 failed, 3 passed in {i * 7}.{i}s",
        lambda i: f"3 rows, updated {i + 8} minutes ago",
        lambda i: f"3 rows (took {i * 40} ms)",
        lambda i: {"rows": [1], "request_id": some_id(i)},
        lambda i: {"rows": [1], "requestId": f"abc{i}", "elapsed_ms": i * 31},
        lambda i: {"rows": [1], "timestamp": 1772359200 + i, "fetched_at": 1772359200.5 + i},
        lambda i: f"balance 40 (req_01HX{i}ABCDEF)",
        lambda i: f"No results [{some_id(i)}]",
        lambda i: f"結果は3件です（{i}.5秒）",
        lambda i: f"at 10:00:{i:02}\n" + "a line of output\n" * 5000 + f"finished in {i * 7}s\n",
    ],
)
def test_timestamps_request_ids_and_durations_are_not_progress(result):
    assert actions([("get", {"id": 1}, result(i)) for i in range(9)])[2:] == ["warn"] * 2 + ["stop"]


@pytest.mark.parametrize(
    "result",
    [
        lambda i: f"{i} rows",
        lambda i: {"id": some_id(i)},
        lambda i: f"Opened pull request #{4100 + i}",
        lambda i: f"commit {some_id(i).replace('-', '')}",
        lambda i: {"status": "running", "percent": i},
        lambda i: {"free_slot": f"2026-03-{i % 28 + 1:02}", "month": i // 28},
        lambda i: f"10:00:{i:02}",
        lambda i: f"The counter is now {i}",
        lambda i: f"{1_700_000_000 + i}.50 IDR",
        lambda i: f"{500 - i} seconds remaining",
        lambda i: f"The driver arrives in {60 - i} minutes",
        lambda i: {"retries": 1, "timeout": i},
        lambda i: "head\n" * 5000 + f"count {i}\n" + "tail\n" * 5000,
    ],
)
def test_a_meaningful_number_or_id_is_progress(result):
    assert set(actions([("get", {}, result(i)) for i in range(50)])) == {"allow"}


@pytest.mark.parametrize("result", ["no results", "the manual, page one"])
def test_looking_elsewhere_does_not_excuse_asking_the_same_question(result):
    steps = rounds(9, lambda i: [("search", {"q": "x"}, result), ("open", {"n": i}, f"text {i}")])
    verdicts = play(steps)[::2]
    assert [verdict.action for verdict in verdicts] == ["allow"] * 2 + ["warn"] * 3 + ["stop"]
    assert verdicts[-1].steps == (1, 3, 5, 7, 9)


def test_reading_other_files_does_not_excuse_reading_one_again():
    steps = rounds(9, lambda i: [("read", {"path": "a"}, "text"), ("read", {"path": i}, f"at {i}")])
    assert actions(steps)[-1] == "stop"


def test_thinking_aloud_does_not_excuse_a_failing_call():
    steps = rounds(
        9, lambda i: [("pay", {"id": 1}, "declined", True), ("think", {"thought": f"idea {i}"}, "")]
    )
    assert actions(steps)[-1] == "stop"


@pytest.mark.parametrize("length", [2, 3, 4, 5, 6])
@pytest.mark.parametrize("name", ["tool", "agent:worker"])
def test_a_cycle_is_reported_with_its_length(length, name):
    verdicts = play([(f"{name}{i}", {"x": 1}, f"answer {i}") for i in range(length)] * 9)
    first = next(verdict for verdict in verdicts if verdict.action != "allow")
    assert verdicts.index(first) == 2 * length
    assert (first.action, first.kind, first.cycle_length) == ("warn", "cycle", length)
    stop = verdicts[-1]
    assert (stop.action, stop.kind, stop.cycle_length, stop.count) == ("stop", "cycle", length, 6)


def test_an_edit_that_is_made_and_undone_again_and_again_is_a_cycle():
    lap = [
        ("edit", {"to": "a"}, "ok"),
        ("test", {}, "test_one failed"),
        ("edit", {"to": "b"}, "ok"),
        ("test", {}, "test_two failed"),
    ]
    stop = play(lap * 9)[-1]
    assert (stop.action, stop.cycle_length) == ("stop", 4)


def test_sub_agents_that_hand_reworded_work_back_and_forth_are_stopped():
    asks = ["", "please ", "now ", "again ", "you must ", "kindly ", "do ", "go and "] * 3
    steps = rounds(
        20,
        lambda i: [
            ("agent:billing", f"{asks[i]}handle the refund for this order", "Ask support."),
            ("agent:support", f"{asks[i]}handle the refund for this order", "Ask billing."),
        ],
    )
    assert actions(steps)[-1] == "stop"


REWORDED = {
    "english": [
        "refund policy for damaged items",
        "damaged items refund policy",
        "refund policy damaged item",
        "policy on refunds for damaged items",
        "damaged item refund rules",
        "refunding damaged items policy",
        "what is the refund policy for damaged items",
    ],
    "hebrew": [
        "מדיניות החזרים למוצר פגום",
        "מדיניות ההחזרים על מוצר פגום",
        "החזר על מוצר פגום מדיניות",
        "מדיניות החזר מוצרים פגומים",
        "מהי מדיניות ההחזר למוצר פגום",
        "מוצר פגום מדיניות החזרים",
        "מדיניות להחזרת מוצר פגום",
    ],
    "japanese": [
        "破損した商品の返金ポリシー",
        "破損商品の返金ポリシー",
        "商品が破損した場合の返金ポリシー",
        "返金ポリシー 破損商品",
        "破損した商品の返金について",
        "破損品の返金ポリシーとは",
        "壊れた商品の返金ポリシー",
    ],
}


@pytest.mark.parametrize("language", REWORDED)
@pytest.mark.parametrize(
    "answer",
    [
        [],
        "",
        {"hits": [], "total": 0},
        "No results for '{}'.",
        "לא נמצאו תוצאות",
        "該当なし",
        "ei tuloksia",
    ],
)
def test_rephrasing_a_fruitless_search_is_warned_then_stopped(language, answer):
    verdicts = play(
        ("search", {"query": query}, answer.format(query) if isinstance(answer, str) else answer)
        for query in REWORDED[language]
    )
    assert [verdict.action for verdict in verdicts[-2:]] == ["warn", "stop"]
    assert verdicts[-1].kind == "rephrasing"


@pytest.mark.parametrize("flagged", [True, False])
@pytest.mark.parametrize(
    "args",
    [
        lambda i: {"sql": f"SELECT name FROM users LIMIT {i}"},
        lambda i: {"path": f"/data/report_{i}.csv"},
        lambda i: {"url": "db", "timeout": i},
    ],
)
def test_one_error_for_varying_arguments_is_a_repeated_failure(args, flagged):
    verdicts = play(("load", args(i), "Error: permission denied", flagged) for i in range(20))
    assert [verdict.action for verdict in verdicts[-2:]] == ["warn", "stop"]
    assert verdicts[-1].kind == "repeated_failure"
    assert len(verdicts) <= 10


def test_a_script_that_is_rewritten_each_time_gets_more_tries():
    scripts = [("run", f"x = {i}\nassert check(x)", "AssertionError", True) for i in range(20)]
    assert actions(scripts) == ["allow"] * 3 + ["warn"] * 6 + ["stop"]


def test_a_different_approach_after_a_warning_is_let_through():
    failing = [("shell", f"pip install some-package=={i}", "no network", True) for i in range(4)]
    verdicts = play([*failing, ("shell", "ls vendor/wheels", "a.whl"), ("shell", "cat x", "y")])
    assert verdicts[3].action == "warn"
    assert verdicts[-1].action == "allow"


def test_coming_back_to_one_error_between_detours_is_stopped():
    steps = rounds(
        9,
        lambda i: [
            ("sql", f"SELECT {'ab'[i % 2]} FROM t", "no table t", True),
            ("sql", f"SELECT * FROM u{i}", f"no table u{i}", True),
        ],
    )
    assert (play(steps)[-1].action, play(steps)[-1].kind) == ("stop", "repeated_failure")


@pytest.mark.parametrize(
    "outage",
    [
        "429 Too Many Requests",
        "ThrottlingException",
        "נסה שוב מאוחר יותר",
        "リクエストが多すぎます",
    ],
)
def test_a_passing_outage_gets_more_tries_than_a_plain_error(outage):
    assert len(play([("get", {}, "bad argument", True)] * 9)) == 4
    assert len(play([("get", {}, outage, True)] * 9)) == 6


def test_guessing_is_a_repeated_failure_but_grading_is_not():
    guesses = [("log_in", {"pin": 1000 + i}, "Incorrect PIN.") for i in range(20)]
    assert play(guesses)[-1].action == "stop"
    grades = [("grade", {"answer": f"it is {i}"}, "incorrect") for i in range(20)]
    assert set(actions(grades)) == {"allow"}


@pytest.mark.parametrize("step", [("press_key", "down", "ok"), ("roll_dice", {}, 4)])
def test_a_move_or_a_throw_that_never_changes_is_stopped_at_the_sixth_try(step):
    assert actions([step] * 9) == ["allow"] * 2 + ["warn"] * 3 + ["stop"]


def test_moves_in_a_game_are_no_repeats_unless_they_go_round():
    route = "NNEESENNWNEESSEENWWNNESSWSEENNEN"
    assert "stop" not in actions(("move", way, "You move.") for way in route)
    assert play(("move", way, "You move.") for way in "NESW" * 9)[-1].action == "stop"


def test_a_run_of_luck_is_no_loop():
    luck = random.Random(0)
    tosses = ["heads", "tails", *luck.choices(["heads", "tails"], k=500)]
    assert set(actions(("flip_coin", {}, toss) for toss in tosses)) == {"allow"}


def test_asking_for_the_next_item_after_the_last_is_a_repeat():
    ends = [("next_page", {}, f"No results at 10:00:{i:02}") for i in range(9)]
    assert actions(ends)[-1] == "stop"


def test_rewording_what_exists_already_is_a_repeated_failure():
    names = ["big team", "the big team", "big team a b", "our big team", "big team", "big big team"]
    assert actions(("create", name, "Error: already exists") for name in names)[-1] == "stop"


HEALTHY = {
    "paging": lambda i: [("list", {"page": i}, [f"row {i}"])],
    "paging by a button": lambda i: [("click", {"on": "next"}, "ok"), ("page", {}, f"rows {i}")],
    "bulk edits": lambda i: [("edit_file", {"path": f"src/m{i}.py", "text": "x"}, "ok")],
    "bulk sends": lambda i: [("notify", {"to": f"u{i}@x.test", "body": "Hi, we moved"}, "ok")],
    "bulk sends by name": lambda i: [("mail", {"text": f"Dear customer {i}, we moved"}, None)],
    "bulk sends in Hebrew": lambda i: [("sms", {"text": f"שלום לקוח {i} ההזמנה יצאה"}, "נשלח")],
    "bulk inserts": lambda i: [("query", {"sql": f"INSERT INTO t VALUES ({i}, 'n{i}')"}, [])],
    "bulk shell work": lambda i: [("shell", {"cmd": f"gzip -9 logs/{i}.log"}, "")],
    "empty look-ups by id": lambda i: [("find_orders", {"customer": f"c-{i}"}, [])],
    "empty look-ups by query": lambda i: [("db", f"SELECT * FROM dues WHERE id = {i}", [])],
    "clean reviews": lambda i: [("agent:review", f"Review src/m{i}.py", "No issues found.")],
    "one grade for many": lambda i: [("get_mood", f"review {i}: great, {i} stars", "positive")],
    "edit and test": lambda i: [("edit", {"n": i}, "ok"), ("test", {}, f"{99 - i} failed", True)],
    "edit and lint": lambda i: [
        ("patch", {"n": i}, f"now at v{i}"),
        ("lint", {"dir": "."}, "clean"),
    ],
    "an advancing job": lambda i: [("job", {"id": 1}, f"running: {i}%"), ("sleep", 5, "")],
    "sleep between reads": lambda i: [("fetch", {"n": i}, f"text {i}"), ("sleep", 1, "1s passed")],
    "think between reads": lambda i: [("fetch", {"n": i}, f"text {i}"), ("think", "go on", "Hm.")],
    "status between reads": lambda i: [("fetch", i, f"text {i}"), ("shell", "git status", "clean")],
    "one shell for all": lambda i: [("shell", f"./step {i}", f"out {i}"), ("shell", "pwd", "/app")],
    "one grep in many files": lambda i: [("shell", f"grep TODO src/m{i}.py", "", True)],
    "sleep between empty look-ups": lambda i: [("get_dues", {"id": i}, []), ("sleep", 1, "")],
    "think between enveloped reads": lambda i: [
        ("get_row", {"id": i}, {"success": True, "row": i}),
        ("think", "go on", ""),
    ],
    "some items fail": lambda i: [("fetch", {"n": i}, "404" if i % 3 else f"text {i}", i % 3 > 0)],
    "an import that is run again": lambda i: [("add", f"team {i}", "Error: already exists")],
    "bulk work that answers {}": lambda i: [("label", {"title": f"Bug number {i}"}, {})],
    "bulk work without errors": lambda i: [("index", f"doc {'ab' * i} {i}", {"errors": []})],
    "bulk checks in Japanese": lambda i: [("kensa", f"ご注文{i}と請求{i}の確認", "問題ありません")],
    "one number in two places": lambda i: [("shell", f"cat part{i} >> out{i}", "")],
    "a cursor over times": lambda i: [("next_slot", {}, f"free at 2026-03-01T10:{i:02}:00Z")],
    "a queue of requests": lambda i: [("pop", {}, {"request_id": f"R-{i}", "kind": "refund"})],
    "a clock": lambda i: [("get_time", {}, f"It is 10:15:{i:02}")],
    "dice": lambda i: [("roll", {}, i * 5 % 6)],
}


@pytest.mark.parametrize("work", HEALTHY)
def test_healthy_work_is_not_flagged(work):
    assert actions(rounds(60, HEALTHY[work])).count("allow") == len(rounds(60, HEALTHY[work]))


def test_edits_that_leave_a_test_failing_draw_a_nudge_but_no_stop():
    found = actions(rounds(30, lambda i: [("edit", i, "ok"), ("test", {}, "1 failed", True)]))
    assert "stop" not in found
    assert found.count("warn") == 4


@pytest.mark.parametrize(
    ("result", "declared"),
    [
        ("nope", True),
        ("pending", False),
        ({"status": "IN_PROGRESS"}, False),
        ({"done": False}, False),
        ({"state": "STARTED"}, False),
        ({"progress": 40}, False),
        ("The job is still running.", False),
        ("Error: the export is not ready", False),
        ("処理中です", False),
        ("המשימה עדיין רצה", False),
    ],
)
def test_polling_has_a_larger_allowance_that_runs_out(result, declared):
    verdicts = play([("job", {"id": 7}, result)] * 99, polling=declared)
    assert [v.action for v in verdicts] == ["allow"] * 19 + ["warn"] * 20 + ["stop"]
    assert verdicts[-1].kind == "polling"


@pytest.mark.parametrize(
    "pause", [("sleep", {"seconds": 5}, "ok"), ("shell", {"command": "sleep 30"}, "")]
)
def test_sleeping_between_tries_is_polling(pause):
    found = actions([("tail", {"file": "build.log"}, "step 3 of 9"), pause] * 99)
    assert found.index("warn") == 38
    assert found[-1] == "stop"


@pytest.mark.parametrize(
    "poll",
    [
        ("shell", "cd /app && sleep 30 && tail -1 build.log", "step 3 of 9"),
        ("python", "import time\ntime.sleep(10)\nprint(job.step)", "3"),
        ("shell", "sleep 5; curl localhost", "curl: (7) Failed to connect", True),
    ],
)
def test_a_command_that_sleeps_is_a_poll(poll):
    assert actions([poll] * 99) == ["allow"] * 19 + ["warn"] * 20 + ["stop"]


def test_a_new_human_message_starts_afresh():
    detector = LoopDetector()
    for _ in range(5):
        assert actions([("get", {}, "same")] * 3, detector=detector) == ["allow", "allow", "warn"]
        detector.reset()


def test_a_parallel_batch_that_fails_is_warned_before_it_is_stopped():
    detector = LoopDetector()
    found = []
    for batch in range(3):
        calls = [{"q": f"rows of the big table, part {batch}{i}"} for i in range(10)]
        found.append({detector.check("load", args).action for args in calls})
        for args in calls:
            detector.record("load", args, "denied", True)
    assert found == [{"allow"}, {"warn"}, {"stop"}]


def test_a_stop_waits_for_the_turn_in_which_the_warning_is_read():
    detector = LoopDetector()
    detector.new_turn()
    batch = [("load", {"n": i}, "denied", True) for i in range(20)]
    assert "stop" not in actions(batch, detector=detector)
    detector.new_turn()
    assert detector.check("load", {"n": 20}).action == "stop"


def test_calls_that_were_only_recorded_still_count():
    detector = LoopDetector()
    for _ in range(5):
        detector.record("get", {}, "same")
    assert detector.check("get", {}).action == "stop"


def test_calls_that_were_only_checked_do_not():
    detector = LoopDetector()
    assert {detector.check("roll", {}).action for _ in range(20)} == {"allow"}


def test_a_model_that_repeats_its_reply_is_warned_then_stopped():
    detector = LoopDetector()
    verdicts = [detector.record_reply("I will do  it now." + " " * i, cost_usd=1) for i in range(6)]
    assert [verdict.action for verdict in verdicts] == ["allow"] * 2 + ["warn"] * 3 + ["stop"]
    assert (verdicts[-1].kind, verdicts[-1].cost_usd) == ("repeated_reply", 6)


def test_two_replies_in_turn_are_a_loop_too():
    detector = LoopDetector()
    assert [detector.record_reply(text).action for text in ["You.", "No, you."] * 6][-1] == "stop"


def test_a_reply_may_recur_between_new_things():
    detector = LoopDetector()
    for i in range(20):
        detector.record("work", i, f"result {i}")
        assert detector.record_reply("Done.").action == "allow"
    for i in range(20):
        assert detector.record_reply(f"Chapter {i}").action == "allow"
        assert detector.record_reply("Next.").action == "allow"
