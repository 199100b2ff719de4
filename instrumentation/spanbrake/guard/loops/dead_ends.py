"""The rules for arguments that change while the answer does not."""

from itertools import islice, pairwise

from spanbrake.guard.loops import wording
from spanbrake.guard.loops.history import History, shows_change
from spanbrake.guard.loops.similarity import is_next_item, is_rewording
from spanbrake.guard.loops.steps import Call, Step
from spanbrake.guard.loops.verdicts import Finding, Response, action_at, times

_LABEL = 40  # a result this short may be a grade or a class, which many inputs rightly share
_MOST_BETWEEN = 6  # calls of other tools between two steps of a streak


def repeated_failure(call: Call, history: History) -> Finding | None:
    """One tool keeps giving one error, whatever the arguments."""
    last = history.by_tool.get(call.tool)
    if last is None or not last.echoes or last.answer != "failed" or history.is_poll(last):
        return None
    streak = _streak(call, history)
    limits = history.limits(call.tool)
    warn_at, stop_at = limits.warn_at + 1, 2 * limits.similar_stop_at
    if _was_answered(call, last, history):
        if last.is_transient:
            return None  # a batch that is sent again after an outage: each call counts for itself
        warn_at = limits.warn_at
        stop_at = limits.stop_for(in_a_row=history.in_a_row(streak), failing=True)
    elif last.is_duplicate and is_next_item(call, last.call):
        return None  # an import that is run again skips what it did the first time
    elif not last.is_transient and not call.has_payload:  # a new script may be the fix
        reworded = _rewordings(call, streak, limits.similar_stop_at)
        if len(reworded) >= min(len(streak), limits.similar_stop_at - 1):
            warn_at, stop_at = limits.warn_at, limits.similar_stop_at
    action = action_at(len(streak) + 1, warn_at, stop_at)
    return _failure(action, streak) if action else None


def rephrasing(call: Call, history: History) -> Finding | None:
    """Near-identical arguments keep getting the same empty or unhelpful answer."""
    last = history.by_tool.get(call.tool)
    if last is None or not last.echoes or last.answer not in ("empty", "blank", "content"):
        return None
    tried = _was_answered(call, last, history)
    if not (tried or _is_fruitless(last)) or history.is_poll(last):
        return None
    limits = history.limits(call.tool)
    streak = _rewordings(call, _streak(call, history), 2 * limits.similar_stop_at)
    if len(streak) < 2:
        return None
    if tried:
        stop_at = limits.stop_for(in_a_row=history.in_a_row(streak), failing=False)
    elif all(is_next_item(one.call, other.call) for one, other in pairwise(streak)):
        if not _is_search(call):
            return None
        stop_at = 2 * limits.similar_stop_at
    elif not call.may_read:
        stop_at = 2 * limits.similar_stop_at
    else:
        stop_at = limits.similar_stop_at + 1
    action = action_at(len(streak) + 1, limits.warn_at + 1, stop_at)
    return _no_news(action, streak) if action else None


def circling(call: Call, history: History) -> Finding | None:
    """A call is made again although it, and variations of it, keep leading to one answer."""
    before = history.latest.get(call.key)
    if before is None or before.answer in ("acknowledged", "blank") or not history.tries(call):
        return None
    limits = history.limits(call.tool)
    same = []
    for step in islice(reversed(history.steps), 2 * limits.stop_at):
        if step.call.tool == call.tool and step.same_answer(before):
            same.append(step)
        elif step.is_new and (shows_change(step) or (step.call.tool != call.tool and step.informs)):
            break
    failed = before.answer == "failed"
    if not failed and len(same) >= min(limits.warn_at, limits.streak_stop_at - 1):
        same = _rewordings(call, same, len(same))
    stop_at = limits.stop_at if failed else limits.streak_stop_at
    action = action_at(len(same) + 1, limits.warn_at + 1, stop_at)
    if action is None or all(step.call.key == call.key for step in same):
        return None
    if before.is_transient or history.is_poll(before):
        return None
    return _failure(action, same) if failed else _no_news(action, same)


def _failure(action: Response, steps: list[Step]) -> Finding:
    return Finding(
        action=action,
        kind="repeated_failure",
        reason=f"{steps[0].call.tool} has failed {times(len(steps))} with the same error.",
        advice="Small changes to the arguments are not fixing it. Read the error, check what you "
        "assumed, and try another way or say what is blocking you.",
        steps=steps[::-1],
    )


def _no_news(action: Response, steps: list[Step]) -> Finding:
    return Finding(
        action=action,
        kind="rephrasing",
        reason=f"{steps[0].call.tool} has given the same answer {times(len(steps))} to "
        "near-identical arguments.",
        advice="Rewording is not changing the answer. Try another tool or source, or report what "
        "you could not find.",
        steps=steps[::-1],
    )


def _was_answered(call: Call, last: Step, history: History) -> bool:
    """Whether this very call already got the answer that its tool keeps giving."""
    before = history.latest.get(call.key)
    return before is not None and before.same_answer(last) and history.tries(call) > 0


def _is_search(call: Call) -> bool:
    return not wording.SEARCHES.isdisjoint(call.name_words)


def _is_fruitless(step: Step) -> bool:
    """Whether getting this answer again means finding nothing, and not writing something."""
    call = step.call
    if step.answer == "content":
        if call.tool.startswith("agent:"):
            return True
        if step.result_size < _LABEL and not _is_search(call):
            return False
    if step.answer != "empty" and not call.may_read:
        return False
    return not call.may_write


def _streak(call: Call, history: History) -> list[Step]:
    """This tool's latest steps that all got one answer, newest first, back to any progress.

    Empty where the pending call alone makes the loop, which is a plain repeat.
    """
    last = history.by_tool[call.tool]
    if last.call.key == call.key and last.tries >= history.limits(call.tool).stop_at:
        return []
    streak: list[Step] = []
    between: list[Step] = []
    for step in reversed(history.steps):
        if step.call.tool != call.tool:
            between.append(step)
            continue
        if len(between) > _MOST_BETWEEN or any(map(_is_progress, between)):
            break
        between.clear()
        streak.append(step)
        if not step.echoes:
            break
    return [] if all(step.call.key == call.key for step in streak) else streak


def _is_progress(step: Step) -> bool:
    if not wording.WAITS.isdisjoint(step.call.verbs):
        return True  # backing off
    return step.is_new and (step.informs or shows_change(step))


def _rewordings(call: Call, streak: list[Step], most: int) -> list[Step]:
    """The part of a streak in which the agent asks one question in different words."""
    asked = [call, *(step.call for step in streak[:most])]
    for index in range(1, len(asked)):
        # Against its neighbours only, because the wording drifts.
        if not any(is_rewording(asked[index], other) for other in asked[max(0, index - 3) : index]):
            return streak[: index - 1]
    return streak[:most]
