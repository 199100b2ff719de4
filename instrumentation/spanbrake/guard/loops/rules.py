"""The default rules. Each takes the pending call and the history, and may return a finding."""

from itertools import islice

from spanbrake.guard.loops import wording
from spanbrake.guard.loops.history import History, shows_change
from spanbrake.guard.loops.similarity import is_rewording
from spanbrake.guard.loops.steps import Call, Step
from spanbrake.guard.loops.verdicts import Finding, Rule, action_at, times

_LONGEST_CYCLE = 6
_FIRM_AT = 6  # an unchanged call is stopped by this try even if nobody asked for a warning
_LOOK_BACK = 64


def cycle(call: Call, history: History) -> Finding | None:
    """Two to six calls that come round in order, with unchanged results."""
    steps = history.steps
    if call.key not in history.latest or steps[-1].is_new:
        return None
    limits = history.limits(call.tool)
    depth = _LONGEST_CYCLE * limits.stop_at
    recent = list(islice(reversed(steps), depth))
    for length in range(2, min(_LONGEST_CYCLE, len(recent) // 2) + 1):
        if recent[length - 1].call.key != call.key:
            continue
        lap = recent[:length]
        if all(step.call.key == call.key for step in lap):
            continue
        matched = length
        for later, earlier in zip(recent, recent[length:], strict=False):
            if later.call.key != earlier.call.key or not later.same_result(earlier):
                break
            matched += 1
        laps = matched // length
        action = action_at(laps + 1, limits.warn_at, limits.stop_at)
        if action is None or laps < 2 or any(map(history.is_poll, lap)):
            continue
        names = ", ".join(step.call.tool for step in reversed(lap))
        return Finding(
            action=action,
            kind="cycle",
            reason=f"A cycle of {length} calls ({names}) has run {times(laps)} with the same "
            "results.",
            advice="Another round will give the same again. Use the results that you have, take "
            "a different approach, or say what is blocking you.",
            steps=recent[:matched][::-1],
            count=laps + 1,
            cycle_length=length,
        )
    return None


def repeat(call: Call, history: History) -> Finding | None:
    """The same call with the same result, and no progress between the tries."""
    tries = history.tries(call)
    limits = history.limits(call.tool)
    if tries + 1 < min(limits.warn_at, limits.poll_warn_at, limits.error_stop_at):
        return None
    last = history.latest[call.key]
    if history.is_poll(last) or _waits_between(call, history):
        kind, outcome = "polling", "has been polled {} with no change"
        advice = "Wait longer between checks, do other work, or report that it has not finished."
        warn_at, stop_at = limits.poll_warn_at, limits.poll_stop_at
    elif last.answer == "failed":
        kind, outcome = "repeat", "has failed {} with the same arguments and the same error"
        advice = "Read the error and change what it points to, or say what is blocking you."
        warn_at = limits.warn_at
        stop_at = limits.stop_at if last.is_transient else limits.error_stop_at
    else:
        kind, outcome = "repeat", "has returned the same result {} for the same arguments"
        advice = (
            "Calling it again will not help. Use the result that you have, change the arguments "
            "or the tool, or say what is blocking you."
        )
        warn_at, stop_at = limits.warn_at, limits.stop_at
    action = action_at(tries + 1, warn_at, stop_at)
    if action is None:
        return None
    return Finding(
        action=action,
        kind=kind,
        reason=f"{call.tool} {outcome.format(times(tries))}.",
        advice=advice,
        steps=history.steps_of(call, tries),
        count=tries + 1,
        firm=tries + 1 >= max(stop_at, _FIRM_AT) or warn_at >= stop_at,
    )


def _waits_between(call: Call, history: History) -> bool:
    """Whether the agent polled or slept between its last two tries."""
    earlier = history.steps_of(call, 2)[0]
    return (
        history.latest[call.key].answer != "failed"
        and any(map(history.is_poll, history.since(earlier)))
        or any(
            not wording.WAITS.isdisjoint(step.call.verbs) and step.answer != "failed"
            for step in history.since(earlier)
        )
    )


def dead_end(call: Call, history: History) -> Finding | None:
    """Changing arguments that keep getting the same error, or the same empty answer."""
    streak = _same_answers(call, history)
    if len(streak) < 2 or all(step.call.key == call.key for step in streak):
        return None
    last, limits = streak[0], history.limits(call.tool)
    if history.is_poll(last):
        return None
    before = history.latest.get(call.key)
    tried = before is not None and before.gist == last.gist
    if last.answer == "failed":
        kind, outcome = "repeated_failure", "has failed {} with the same error"
        advice = (
            "Small changes to the arguments are not fixing it. Read the error, check what you "
            "assumed, and try another way or say what is blocking you."
        )
        stop_at = (
            limits.error_stop_at if tried and not last.is_transient else limits.similar_stop_at
        )
    else:
        streak = _rewordings(call, streak)
        kind, outcome = "rephrasing", "has given the same answer {} to near-identical arguments"
        advice = (
            "Rewording is not changing the answer. Try another tool or source, or report what "
            "you could not find."
        )
        stop_at = limits.stop_at if tried else limits.similar_stop_at
    action = action_at(len(streak) + 1, limits.warn_at + (not tried), stop_at)
    if action is None:
        return None
    return Finding(
        action=action,
        kind=kind,
        reason=f"{call.tool} {outcome.format(times(len(streak)))}.",
        advice=advice,
        steps=streak[::-1],
    )


def _same_answers(call: Call, history: History) -> list[Step]:
    """This tool's latest steps that all got one answer, newest first, back to any progress."""
    streak: list[Step] = []
    others: list[Step] = []
    for step in islice(reversed(history.steps), _LOOK_BACK):
        if step.call.tool != call.tool:
            others.append(step)
            if len(others) > _LONGEST_CYCLE:
                break
            continue
        if streak and not _same_answer(streak[0], step):
            break
        if streak and any(map(_is_progress, others)):
            break
        if streak:
            others.clear()
        streak.append(step)
    return streak


def _is_progress(step: Step) -> bool:
    return step.is_new and (step.answer == "content" or shows_change(step))


def _same_answer(one: Step, other: Step) -> bool:
    if one.is_error != other.is_error:
        return False
    if one.result_key == other.result_key:
        return True
    return (
        one.answer in ("failed", "empty") and one.answer == other.answer and one.gist == other.gist
    )


def _rewordings(call: Call, streak: list[Step]) -> list[Step]:
    """The part of a streak in which the agent asks one question in different words."""
    last = streak[0]
    if last.answer == "acknowledged" or last.call.may_write:
        return []
    if last.answer == "blank" and wording.READS.isdisjoint(last.call.verbs):
        return []
    if last.answer == "content" and all(step.call.key != call.key for step in streak):
        return []
    asked = [call]
    for step in streak:
        if not any(is_rewording(step.call, other) for other in asked[-3:]):
            break
        asked.append(step.call)
    return streak[: len(asked) - 1]


DEFAULT_RULES: tuple[Rule, ...] = (cycle, repeat, dead_end)
