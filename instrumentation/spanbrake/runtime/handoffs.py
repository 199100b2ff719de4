"""Sub-agents as steps of their parent, to see work that is handed back and forth in vain."""

from __future__ import annotations

from spanbrake.guard.loops import LoopDetector, identify
from spanbrake.guard.loops.canonical import as_letters
from spanbrake.runtime.run import RunState


class Handoffs:
    def __init__(self, detector: LoopDetector) -> None:
        self._detector = detector
        self._running = 0
        self._overlapped = False
        self._last_name: str | None = None
        self._warning: str | None = None

    def started(self, child: RunState) -> None:
        self._overlapped = self._running > 0
        self._running += 1
        child.conversations.note, self._warning = self._warning, None

    def ended(self, parent: RunState, child: RunState, goal: str | None) -> None:
        self._running -= 1
        alternates, self._last_name = self._last_name not in (None, child.name), child.name
        did_work = child.ledger.tool_calls or (alternates and child.ledger.turns)
        # Workers side by side, or one judge asked several times, agree by design.
        if self._overlapped or not did_work:
            return
        call = identify(f"agent:{child.name}", [goal, child.opening])
        verdict = self._detector.check_call(call)
        work = [as_letters(str(child.digest)), child.output]
        self._detector.record_call(call, work, cost_usd=child.ledger.cost_usd)
        if verdict.action == "allow":
            return
        parent.note_verdict(verdict)
        if not parent.rules.observe:
            self._warning = verdict.message
            if verdict.action == "stop":
                parent.overdue = parent.fail_loop(verdict, tool=call.tool, input=goal)
