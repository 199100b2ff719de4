"""What a rule finds, and what the detector then answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from spanbrake.guard.loops.history import History
from spanbrake.guard.loops.steps import Call, Step

type Response = Literal["warn", "stop"]
type Action = Literal["allow", "warn", "stop"]


@dataclass(frozen=True, slots=True)
class Verdict:
    """The answer for one pending call. It never holds arguments or results."""

    action: Action = "allow"
    kind: str = ""  # the rule's name
    count: int = 1  # which try this is, from 1
    steps: tuple[int, ...] = ()  # the numbers of the earlier steps that make up the loop
    cost_usd: float = 0.0  # of those steps
    cycle_length: int | None = None
    skip: bool = False  # give the warning in place of running the call
    reason: str = ""  # for people
    message: str = ""  # for the model


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """A rule's evidence against a pending call.

    A stop is turned into a warning until the model has had one, unless it is ``firm``. ``reason``
    and ``advice`` reach spans and logs, so keep arguments and results out of them.
    """

    action: Response
    kind: str
    reason: str
    steps: Sequence[Step] = ()
    count: int | None = None  # by default, one more than there are steps
    advice: str = "Try a different approach, or say what is blocking you."
    cycle_length: int | None = None
    skip: bool = False
    firm: bool = False

    def __post_init__(self) -> None:
        if self.action not in ("warn", "stop"):
            raise ValueError(f"action must be 'warn' or 'stop', not {self.action!r}")

    def verdict(self, action: Action) -> Verdict:
        ending = "The run was stopped." if action == "stop" else self.advice
        return Verdict(
            action,
            self.kind,
            self.count or len(self.steps) + 1,
            tuple(step.number for step in self.steps),
            sum((step.cost_usd for step in self.steps), 0.0),
            self.cycle_length,
            self.skip and action == "warn",
            self.reason,
            f"Loop {'detected' if action == 'stop' else 'warning'}: {self.reason} {ending}",
        )


type Rule = Callable[[Call, History], Finding | None]


def action_at(count: int, warn_at: int, stop_at: int) -> Response | None:
    if count >= stop_at:
        return "stop"
    return "warn" if count >= warn_at else None


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count) or f"{count} times"
