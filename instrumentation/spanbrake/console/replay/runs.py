"""A recorded run in any format, and what the detector would have done to it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from spanbrake.guard.loops import LoopDetector, Verdict, identify
from spanbrake.tracing.marking import record_unseen


class ToolCall(NamedTuple):
    tool: str
    args: object = None
    result: object = None
    is_error: bool = False
    comparable: bool = True  # False if the record lacks the arguments or the result


class ModelCall(NamedTuple):
    cost_usd: float = 0.0
    reply: str | None = None  # its text, if it called no tool


class HumanMessage(NamedTuple):
    pass


type Event = ToolCall | ModelCall | HumanMessage


@dataclass
class Run:
    id: str
    events: list[Event] = field(default_factory=list)
    success: bool | None = None


@dataclass
class Outcome:
    """``warned_at`` and ``stopped_at`` count tool calls from 1."""

    id: str
    success: bool | None
    calls: int = 0
    uncompared: int = 0
    cost_usd: float = 0.0
    warned_at: int | None = None
    stopped_at: int | None = None
    verdict: Verdict | None = None  # the stop, or else the first warning
    saved_calls: int = 0
    saved_usd: float = 0.0

    def note(self, verdict: Verdict) -> None:
        """Take the verdict on what comes after the calls counted so far."""
        if verdict.action == "stop":
            self.stopped_at, self.verdict = self.calls + 1, verdict
        elif verdict.action == "warn" and self.warned_at is None:
            self.warned_at, self.verdict = self.calls + 1, verdict


def judge(run: Run, detector: LoopDetector) -> Outcome:
    outcome = Outcome(run.id, run.success)
    turn_cost = 0.0
    for event in run.events:
        running = outcome.stopped_at is None
        if isinstance(event, ModelCall):
            outcome.cost_usd += event.cost_usd
            turn_cost = event.cost_usd
            detector.new_turn()
            if not running:
                outcome.saved_usd += event.cost_usd
            elif event.reply is not None:
                outcome.note(detector.record_reply(event.reply, cost_usd=event.cost_usd))
        elif isinstance(event, ToolCall):
            if running:
                outcome.note(_check_and_record(event, turn_cost, detector))
                turn_cost = 0.0
            outcome.calls += 1
            outcome.uncompared += not event.comparable
            outcome.saved_calls += outcome.stopped_at is not None
        else:
            detector.reset()
    return outcome


def _check_and_record(event: ToolCall, cost: float, detector: LoopDetector) -> Verdict:
    if not event.comparable:
        record_unseen(detector, event.tool)
        return Verdict()
    call = identify(event.tool, event.args)
    verdict = detector.check_call(call)
    detector.record_call(call, event.result, event.is_error, cost_usd=cost)
    return verdict
