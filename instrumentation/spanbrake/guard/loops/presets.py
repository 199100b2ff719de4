"""The textbook rules, which count calls and never look at results."""

from dataclasses import dataclass

from spanbrake.guard.loops.history import History
from spanbrake.guard.loops.steps import Call
from spanbrake.guard.loops.verdicts import Finding, action_at

_MOST_KEYS = 10_000


@dataclass(frozen=True)
class Textbook:
    """Counts the tries of each call, or of each tool.

    Its tally lives in the detector, because a skipped call is checked but never recorded.
    """

    by_name: bool

    def tally(self, call: Call, counts: dict[object, list[int]]) -> list[int]:
        """The checks and the records so far."""
        key = call.tool if self.by_name else call.key
        entry = counts[key] = counts.pop(key, [0, 0])
        if len(counts) > _MOST_KEYS:
            del counts[next(iter(counts))]
        return entry

    def judge(self, call: Call, count: int, history: History) -> Finding | None:
        limits = history.limits(call.tool)
        if call.tool in history.polled or limits.polling:
            action = action_at(count, limits.poll_warn_at, limits.poll_stop_at)
        else:
            action = action_at(count, limits.warn_at, limits.stop_at)
        if action is None:
            return None
        if self.by_name:
            return Finding(
                action=action,
                kind="by_name",
                reason=f"{call.tool} has been called {count} times.",
                advice="Use what you have so far, or try another tool.",
                steps=[step for step in history.steps if step.call.tool == call.tool],
                count=count,
                firm=True,
            )
        return Finding(
            action=action,
            kind="exact",
            reason=f"{call.tool} has been called {count} times with the same arguments.",
            advice="Use the earlier result, or try something else.",
            steps=history.steps_of(call, count),
            count=count,
            skip=True,
            firm=True,
        )
