"""The detector: it keeps a run's history, asks the rules, and warns before it stops."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Self

from spanbrake.guard.loops.history import History
from spanbrake.guard.loops.presets import Textbook
from spanbrake.guard.loops.rules import DEFAULT_RULES
from spanbrake.guard.loops.steps import Call, Step
from spanbrake.guard.loops.thresholds import Limits, Thresholds
from spanbrake.guard.loops.verdicts import Finding, Rule, Verdict, action_at

_ALLOW = tuple(Verdict(count=count) for count in range(1, 65))
_REPLY = Call("reply", None)
_MOST_REPLIES = 64


class LoopDetector:
    """Judges whether an agent still makes progress. One detector follows one run.

    Call ``check`` before each tool call, ``record`` after it, and ``reset`` on a new human
    message. The numbers are those of ``Thresholds``; ``tools`` overrides them by tool name, and
    ``rules`` run beside the default rules. Not thread-safe.
    """

    __slots__ = (
        "_by_tool",
        "_counts",
        "_history",
        "_limits",
        "_number",
        "_own_rules",
        "_replies",
        "_rules",
        "_textbook",
        "_turn",
        "_warned",
    )

    def __init__(
        self,
        *,
        warn_at: int | None = None,
        stop_at: int | None = None,
        streak_stop_at: int | None = None,
        error_stop_at: int | None = None,
        similar_stop_at: int | None = None,
        poll_warn_at: int | None = None,
        poll_stop_at: int | None = None,
        tools: Mapping[str, Thresholds] | None = None,
        rules: Iterable[Rule] = (),
    ) -> None:
        self._limits = Thresholds(
            warn_at=warn_at,
            stop_at=stop_at,
            streak_stop_at=streak_stop_at,
            error_stop_at=error_stop_at,
            similar_stop_at=similar_stop_at,
            poll_warn_at=poll_warn_at,
            poll_stop_at=poll_stop_at,
        ).over(Limits())
        self._by_tool = _limits_by_tool({} if tools is None else tools, self._limits)
        self._own_rules = _checked_rules(rules)
        self._rules = (*DEFAULT_RULES, *self._own_rules)
        self._textbook: Textbook | None = None
        self._number = self._turn = 0
        self.reset()

    @classmethod
    def exact(
        cls,
        *,
        warn_at: int | None = None,
        stop_at: int | None = None,
        tools: Mapping[str, Thresholds] | None = None,
    ) -> Self:
        """Count identical calls, whatever they return: skip the 3rd, and stop at the 6th."""
        return cls._counting(Textbook(by_name=False), Limits(3, 6), warn_at, stop_at, tools)

    @classmethod
    def by_name(
        cls,
        *,
        warn_at: int | None = None,
        stop_at: int | None = None,
        tools: Mapping[str, Thresholds] | None = None,
    ) -> Self:
        """Count calls to each tool, whatever their arguments: warn at the 5th, stop at the 10th."""
        return cls._counting(Textbook(by_name=True), Limits(5, 10), warn_at, stop_at, tools)

    def fresh(self) -> Self:
        """An empty detector with the same settings."""
        twin = object.__new__(type(self))
        twin._limits = self._limits
        twin._by_tool = self._by_tool
        twin._own_rules = self._own_rules
        twin._rules = self._rules
        twin._textbook = self._textbook
        twin._number = twin._turn = 0
        twin.reset()
        return twin

    def reset(self) -> None:
        """Forget what happened so far, as after a new human message. Step numbers go on."""
        self._history = History(self._limits, self._by_tool)
        self._warned: tuple[int, int, int] | None = None  # first step, its turn, latest step
        self._replies: deque[Step] | None = None
        self._counts: dict[object, list[int]] = {}

    def new_turn(self) -> None:
        """Say that the model was called again, and so has read any warning.

        Optional. Without it, a warning counts as read once a step is recorded after it, which is
        too soon where the calls of one reply are checked and recorded one by one.
        """
        self._turn += 1

    def check(self, tool: str, args: object, *, polling: bool = False) -> Verdict:
        """Judge a call that is about to run. ``polling`` gives it the polling allowance."""
        return self.check_call(Call(tool, args), polling=polling)

    def record(
        self,
        tool: str,
        args: object,
        result: object,
        is_error: bool = False,
        *,
        cost_usd: float = 0.0,
    ) -> None:
        """Note what a call returned. ``cost_usd`` is what the step cost, for the evidence."""
        self.record_call(Call(tool, args), result, is_error, cost_usd=cost_usd)

    def check_call(self, call: Call, *, polling: bool = False) -> Verdict:
        """``check``, for a call from ``identify``."""
        history = self._history
        if polling:
            history.polled.add(call.tool)
        if self._by_tool and history.limits(call.tool).exempt:
            return _ALLOW[0]
        found = None
        if self._textbook:
            tally = self._textbook.tally(call, self._counts)
            count = tally[0] = max(tally) + 1
            found = self._textbook.judge(call, count, history)
        else:
            if history.is_moving(call):
                count, rules = 1, self._own_rules
            else:
                count, rules = history.tries(call) + 1, self._rules
            for rule in rules:
                finding = rule(call, history)
                if finding and (found is None or _weight(finding) > _weight(found)):
                    found = finding
        if found:
            return self._respond(found)
        return _ALLOW[count - 1] if count <= len(_ALLOW) else Verdict(count=count)

    def record_call(
        self, call: Call, result: object, is_error: bool = False, *, cost_usd: float = 0.0
    ) -> Step:
        """``record``, for a call from ``identify``."""
        self._number += 1
        step = Step(self._number, call, result, is_error, cost_usd)
        self._history.add(step)
        if self._textbook:
            self._textbook.tally(call, self._counts)[1] += 1
        if self._replies and step.is_new:
            self._replies = None
        return step

    def record_reply(self, text: str, *, cost_usd: float = 0.0) -> Verdict:
        """Note a model reply that calls no tool. The verdict is for the next model call.

        ``steps`` in it number the replies since the last new tool result, not tool calls.
        """
        if self._textbook:
            return _ALLOW[0]
        if self._replies is None:
            self._replies = deque(maxlen=max(_MOST_REPLIES, self._limits.stop_at))
        number = self._replies[-1].number + 1 if self._replies else 1
        reply = Step(number, _REPLY, " ".join(text.lower().split()), False, cost_usd)
        same = []
        for earlier in reversed(self._replies):
            if earlier.same_result(reply):
                reply.is_new = False
                same.append(earlier)
            elif earlier.is_new and same:
                break
        self._replies.append(reply)
        count = len(same) + 1
        action = action_at(count, self._limits.warn_at, self._limits.stop_at)
        if action is None:
            return Verdict(count=count)
        return Finding(
            action=action,
            kind="repeated_reply",
            reason=f"The model has given the same reply {count} times without calling a tool.",
            advice="Take the next step, or say what is blocking you.",
            steps=[*reversed(same), reply],
            count=count,
        ).verdict(action)

    def _respond(self, finding: Finding) -> Verdict:
        """Stop only a model that has read a warning in the course of this loop."""
        began = finding.steps[0].number if finding.steps else 0
        if self._warned is None or self._warned[2] < began:
            self._warned = (self._number, self._turn, self._number)
        number, turn, _ = self._warned
        self._warned = (number, turn, self._number)
        was_read = self._turn > turn if self._turn else self._number > number
        return finding.verdict(finding.action if was_read or finding.firm else "warn")

    @classmethod
    def _counting(
        cls,
        textbook: Textbook,
        defaults: Limits,
        warn_at: int | None,
        stop_at: int | None,
        tools: Mapping[str, Thresholds] | None,
    ) -> Self:
        limits = Thresholds(warn_at=warn_at, stop_at=stop_at).over(defaults)
        detector = cls(warn_at=limits.warn_at, stop_at=limits.stop_at, tools=tools)
        detector._textbook = textbook
        return detector


def _weight(finding: Finding) -> int:
    return (finding.action == "stop") * (1 + finding.firm)


def _limits_by_tool(tools: Mapping[str, Thresholds], base: Limits) -> dict[str, Limits]:
    if not isinstance(tools, Mapping):
        raise TypeError(f"tools must map tool names to Thresholds, not {tools!r}")
    for name, thresholds in tools.items():
        if not isinstance(name, str) or not isinstance(thresholds, Thresholds):
            raise TypeError(
                "tools must map tool names to spanbrake.loops.Thresholds, "
                f"not {name!r} to {thresholds!r}"
            )
    return {name: thresholds.over(base) for name, thresholds in tools.items()}


def _checked_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    found = tuple(rules) if isinstance(rules, Iterable) else None
    if found is None or not all(map(callable, found)):
        raise TypeError(f"rules must be a list of functions of (call, history), not {rules!r}")
    return found
