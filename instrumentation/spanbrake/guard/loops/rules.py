"""The rules for calls that come back unchanged, and the list of all the default rules."""

from itertools import islice

from spanbrake.guard.loops import wording
from spanbrake.guard.loops.dead_ends import circling, repeated_failure, rephrasing
from spanbrake.guard.loops.history import History
from spanbrake.guard.loops.steps import Call
from spanbrake.guard.loops.verdicts import Finding, Rule, action_at, times

_LONGEST_CYCLE = 6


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
            firm=True,
        )
    return None


def repeat(call: Call, history: History) -> Finding | None:
    """The same call with the same result, and no progress between the tries."""
    tries = history.tries(call)
    limits = history.limits(call.tool)
    if tries + 1 < limits.first_at:
        return None
    last = history.latest[call.key]
    steps = history.steps_of(call, tries)
    failed = last.answer == "failed"
    kind, warn_at = "repeat", limits.warn_at
    stop_at = limits.stop_for(in_a_row=history.in_a_row(steps), failing=failed)
    if last.is_transient or (not failed and (call.is_move or call.is_chance)):
        stop_at = limits.stop_at
    if history.is_poll(last) or _waits_between(call, history):
        kind, warn_at, stop_at = "polling", limits.poll_warn_at, limits.poll_stop_at
        reason = f"{call.tool} has been polled {times(tries)} with no change."
        advice = "Wait longer between checks, do other work, or report that it has not finished."
    elif failed:
        reason = f"{call.tool} has failed {times(tries)} with the same arguments and error."
        advice = "Read the error and change what it points to, or say what is blocking you."
    else:
        reason = f"{call.tool} has returned the same result {times(tries)} for the same arguments."
        advice = (
            "Calling it again will not help. Use the result that you have, change the arguments "
            "or the tool, or say what is blocking you."
        )
    action = action_at(tries + 1, warn_at, stop_at)
    if action is None:
        return None
    return Finding(
        action=action,
        kind=kind,
        reason=reason,
        advice=advice,
        steps=steps,
        count=tries + 1,
        firm=tries + 1 >= max(stop_at, limits.stop_at),
    )


def _waits_between(call: Call, history: History) -> bool:
    """Whether the agent slept between its last two tries, or looked in on a job."""
    failed = history.latest[call.key].answer == "failed"
    return any(
        history.is_poll(step) and not (failed and wording.WAITS.isdisjoint(step.call.verbs))
        for step in history.since(history.steps_of(call, 2)[0])
    )


def unfixed_error(call: Call, history: History) -> Finding | None:
    """A call still gives one error after several changes. That may yet work out: warn only."""
    last = history.latest.get(call.key)
    if last is None or last.unchanged % history.limits(call.tool).stop_at:
        return None
    if last.answer != "failed" or history.is_poll(last):
        return None
    return Finding(
        action="warn",
        kind="repeated_failure",
        reason=f"{call.tool} has failed {times(last.unchanged)} with the same error, in spite of "
        "the steps in between.",
        advice="Check that those steps address the cause of this error.",
        steps=history.steps_of(call, last.unchanged),
        count=last.unchanged + 1,
    )


DEFAULT_RULES: tuple[Rule, ...] = (
    cycle,
    repeat,
    repeated_failure,
    rephrasing,
    circling,
    unfixed_error,
)
