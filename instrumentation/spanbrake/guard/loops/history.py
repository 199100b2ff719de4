"""The recent steps of one run, and what among them counts as progress."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from spanbrake.guard.loops import wording
from spanbrake.guard.loops.steps import Call, Step
from spanbrake.guard.loops.thresholds import Limits

WINDOW = 128
_RESULTS_PER_CALL = 6
_MOST_LOOKUPS_BETWEEN = 3


class History:
    """The last 128 steps since the last human message, oldest first, in ``steps``."""

    __slots__ = ("_limits", "_tool_limits", "by_tool", "last_new", "latest", "polled", "steps")

    def __init__(self, limits: Limits, tool_limits: Mapping[str, Limits]) -> None:
        self._limits = limits
        self._tool_limits = tool_limits
        self.steps: deque[Step] = deque()
        self.latest: dict[bytes, Step] = {}  # by call key
        self.by_tool: dict[str, Step] = {}  # the latest step of each tool
        self.polled: set[str] = set()  # tools that were checked as polling
        self.last_new = 0  # the number of the last step that was new

    def limits(self, tool: str) -> Limits:
        """The thresholds in force for a tool."""
        return self._tool_limits.get(tool, self._limits)

    def add(self, step: Step) -> None:
        key, tool = step.call.key, step.call.tool
        before, previous = self.latest.get(key), self.by_tool.get(tool)
        if previous is not None and previous is not before:
            step.echoes = step.same_answer(previous)
        self.by_tool[tool] = step
        if before is None:
            self.last_new = step.number
        elif step.same_result(before):
            step.is_new = False
            step.echoes = step.echoes or previous is before
            step.tries = self.tries(step.call) + 1
            step.unchanged = before.unchanged + 1
            step.earlier_results = before.earlier_results
        else:
            step.earlier_results = (before.steady_key, *before.earlier_results[:_RESULTS_PER_CALL])
            step.is_new = step.steady_key not in step.earlier_results
            if step.is_new:
                self.last_new = step.number
        self.latest[key] = step
        self.steps.append(step)
        if len(self.steps) > WINDOW:
            oldest = self.steps.popleft()
            if self.latest[oldest.call.key] is oldest:
                del self.latest[oldest.call.key]
                if self.by_tool[oldest.call.tool] is oldest:
                    del self.by_tool[oldest.call.tool]

    def is_moving(self, call: Call) -> bool:
        """The usual case, and quick to tell: nothing about this call or its tool has recurred."""
        last = self.by_tool.get(call.tool)
        if last is None:
            return True
        before = self.latest.get(call.key)
        return not last.echoes and (
            before is None or (before.is_new and bool(before.earlier_results))
        )

    def tries(self, call: Call) -> int:
        """How often this call has given its latest result, with no progress since the first."""
        before = self.latest.get(call.key)
        if before is None:
            return 0
        if before is self.steps[-1]:
            return before.tries
        if self.last_new > before.number and self._excused(before):
            return 0
        return 0 if self._has_moved(before) else before.tries

    def steps_of(self, call: Call, count: int) -> list[Step]:
        """The last ``count`` steps of this very call, oldest first."""
        same = (step for step in reversed(self.steps) if step.call.key == call.key)
        return list(islice(same, count))[::-1]

    def since(self, step: Step) -> Iterator[Step]:
        """The steps after this one, newest first."""
        return islice(reversed(self.steps), self.steps[-1].number - step.number)

    def in_a_row(self, steps: Sequence[Step]) -> bool:
        """Whether these are the very last steps, with nothing else tried between them."""
        return all(self.steps[-1].number - step.number < len(steps) for step in steps)

    def is_poll(self, step: Step) -> bool:
        call = step.call
        return (
            call.tool in self.polled
            or self.limits(call.tool).polling
            or step.answer == "unfinished"
            or bool(call.verbs & wording.WAITS and (step.answer != "failed" or step.is_transient))
            or (call.is_chance and bool(step.earlier_results))
        )

    def _has_moved(self, before: Step) -> bool:
        """Whether other moves came since this one, so that it now starts from another place."""
        return before.call.is_move and any(
            step.call.is_move and step.answer != "failed" for step in self.since(before)
        )

    def _excused(self, before: Step) -> bool:
        """Whether what happened since ``before`` is good reason to make its call again.

        Anything that may have changed the world is. A few look-ups with other tools are not, as
        they cannot have changed the answer, unless the call is routine between real steps.
        """
        lookups = 0
        for step in self.since(before):
            if not step.is_new or step.answer == "failed":
                continue
            if shows_change(step):
                return True
            if (step.informs or not step.call.is_pause) and self._is_routine(before):
                return True
            if step.informs:
                lookups += 1
                if lookups > _MOST_LOOKUPS_BETWEEN or _may_have_changed(step.call, before):
                    return True
        return False

    def _is_routine(self, step: Step) -> bool:
        call = step.call
        if self.is_poll(step):
            return True
        return step.answer != "failed" and (
            step.answer in ("blank", "acknowledged")
            or not call.fields
            or call.may_write
            or call.is_pause
            or "status" in call.verbs
        )


def _may_have_changed(call: Call, before: Step) -> bool:
    """A tool that does everything, such as a shell, may have written without showing it."""
    return (
        call.tool == before.call.tool
        and before.answer not in ("failed", "empty")
        and wording.READS.isdisjoint(call.name_words)
    )


def shows_change(step: Step) -> bool:
    """Whether a new step wrote something, or saw that something had changed."""
    if step.earlier_results:
        return True
    if step.is_error or step.answer == "failed":
        return False
    call = step.call
    if call.may_write:
        return "think" not in call.verbs
    return step.answer in ("blank", "acknowledged") and not (call.is_pause or call.may_read)
