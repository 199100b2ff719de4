"""Thresholds, presets and rules of the user's own."""

import pytest

from spanbrake.loops import Finding, LoopDetector, Thresholds


def first(detector, action, tool="get", result="same", is_error=False):
    """The try at which an unchanged call first draws this action."""
    for number in range(1, 200):
        if detector.check(tool, {}).action == action:
            return number
        detector.record(tool, {}, result, is_error)
    return None


@pytest.mark.parametrize("is_error", [False, True])
@pytest.mark.parametrize(
    ("settings", "warn", "stop"),
    [
        ({"warn_at": 5, "stop_at": 9}, 5, 9),
        ({"stop_at": 3}, 2, 3),
        ({"stop_at": 2}, None, 2),
        ({"stop_at": 150}, 3, 150),
    ],
)
def test_thresholds_mean_what_they_say(settings, warn, stop, is_error):
    detector = LoopDetector(**settings)
    assert first(detector.fresh(), "warn", is_error=is_error) == warn
    assert first(detector.fresh(), "stop", is_error=is_error) == stop


def test_a_later_warning_moves_the_stops_with_it():
    assert first(LoopDetector(warn_at=10), "stop") == 12


def test_each_tool_can_have_its_own_thresholds():
    detector = LoopDetector(
        poll_stop_at=25,
        tools={
            "pay": Thresholds(stop_at=2),
            "job": Thresholds(polling=True),
            "beat": Thresholds(exempt=True),
        },
    )
    stops = [first(detector.fresh(), "stop", tool) for tool in ("pay", "job", "beat", "other")]
    assert stops == [2, 25, None, 5]


def test_a_fresh_detector_shares_no_history():
    used = LoopDetector()
    first(used, "stop")
    assert used.fresh().check("get", {}).action == "allow"
    assert used.check("get", {}).action == "stop"


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"warn_at": 1}, ValueError, "warn_at must be 2 or more"),
        ({"stop_at": "6"}, TypeError, "stop_at must be a whole number"),
        ({"stop_at": True}, TypeError, "stop_at must be a whole number"),
        ({"warn_at": 7, "stop_at": 4}, ValueError, "must not be later than stop_at"),
        ({"tools": {"a": 3}}, TypeError, "Thresholds"),
        ({"tools": ["a"]}, TypeError, "Thresholds"),
        ({"rules": [3]}, TypeError, "list of functions"),
        ({"rules": len}, TypeError, "list of functions"),
    ],
)
def test_bad_settings_fail_at_once(settings, error, words):
    with pytest.raises(error, match=words):
        LoopDetector(**settings)


def test_the_exact_preset_skips_the_third_call_and_stops_the_sixth():
    detector = LoopDetector.exact().fresh()
    found = []
    for i in range(6):
        verdict = detector.check("test", {})
        found.append((verdict.action, verdict.skip))
        if not verdict.skip:
            detector.record("test", {}, f"new result {i}")
    assert found == [("allow", False)] * 2 + [("warn", True)] * 3 + [("stop", False)]


def test_the_name_preset_counts_a_tool_whatever_its_arguments():
    detector = LoopDetector.by_name()
    for i in range(9):
        detector.record("page", i, i)
    verdict = detector.check("page", 9)
    assert (verdict.action, verdict.kind, verdict.count) == ("stop", "by_name", 10)
    assert detector.check("other", 9).action == "allow"


def test_a_preset_can_stop_sooner_than_it_would_have_warned():
    assert first(LoopDetector.by_name(stop_at=4), "warn") == 3
    assert first(LoopDetector.by_name(stop_at=4), "stop") == 4


def test_a_rule_of_ones_own_warns_before_it_stops():
    def one_refund_each(call, history):
        earlier = [step for step in history.steps if step.call.args["id"] == call.args["id"]]
        if earlier:
            return Finding(action="stop", kind="refunds", reason="Refunded before.", steps=earlier)
        return None

    detector = LoopDetector(rules=[one_refund_each]).fresh()
    verdicts = []
    for amount in range(3):
        verdicts.append(detector.check("refund", {"id": 1, "amount": amount}))
        detector.record("refund", {"id": 1, "amount": amount}, "ok", cost_usd=2)
    assert [verdict.action for verdict in verdicts] == ["allow", "warn", "stop"]
    assert (verdicts[2].kind, verdicts[2].count, verdicts[2].cost_usd) == ("refunds", 3, 4)


def test_a_firm_finding_stops_at_once():
    never = Finding(action="stop", kind="never", reason="Not allowed.", firm=True)
    assert LoopDetector(rules=[lambda *_: never]).check("get", {}).action == "stop"
