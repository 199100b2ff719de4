"""What to do about a failure: one policy, which users can replace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from random import SystemRandom
from typing import Literal, get_args

from spanbrake.guard.budget import is_amount

# Not the shared generator: drawing from it would change the sequence of a seeded application.
_random = SystemRandom()


@dataclass(frozen=True, slots=True, kw_only=True)
class Setback:
    """A failed attempt, as a recovery policy sees it. Budget and policy stops never reach one."""

    type: str
    """transient, schema, permanent, loop or unknown."""
    tool: str | None
    """None for a model call."""
    attempt: int
    """From 1. For a schema failure, how often in a row the model got this tool wrong."""
    can_retry: bool
    has_fallback: bool
    retry_after: float | None = None
    max_retries: int | None = None
    """The number that the SDK's client was given, where it is not the SDK's default."""
    error: BaseException | None = field(default=None, repr=False)


Action = Literal["retry", "correct", "fallback", "escalate", "give_up"]


@dataclass(frozen=True, slots=True)
class Remedy:
    action: Action
    delay: float = 0.0
    """Seconds to wait before a retry."""

    def __post_init__(self) -> None:
        if self.action not in get_args(Action) or not is_amount(self.delay):
            raise ValueError(f"a remedy is one of {get_args(Action)} and a delay of zero or more")


type RecoveryPolicy = Callable[[Setback], Remedy]


@dataclass(frozen=True, slots=True, kw_only=True)
class Recovery:
    """The default policy: retry what is transient, let the model correct its arguments, then
    fall back, then escalate."""

    retries: int = 3
    first_delay: float = 1.0
    """Seconds before the first retry. It doubles for each later one, with jitter."""
    longest_wait: float = 120.0
    """A server that asks for a longer wait than this is not tried again."""
    corrections: int = 3

    def __post_init__(self) -> None:
        for name in ("retries", "first_delay", "longest_wait", "corrections"):
            if not is_amount(getattr(self, name)):
                raise ValueError(f"{name} must be a number, zero or more")

    def __call__(self, setback: Setback) -> Remedy:
        if setback.type == "transient":
            retries = self.retries if setback.max_retries is None else setback.max_retries
            asked = setback.retry_after or 0.0
            if setback.can_retry and setback.attempt <= retries and asked <= self.longest_wait:
                backoff = self.first_delay * 2 ** min(setback.attempt - 1, 20)
                jittered = min(backoff, self.longest_wait) * _random.uniform(0.75, 1.25)
                return Remedy("retry", asked or jittered)
        elif setback.type == "schema":
            if setback.tool is not None and setback.attempt <= self.corrections:
                return Remedy("correct")
        else:
            return Remedy("escalate")
        return Remedy("fallback" if setback.has_fallback else "escalate")


def within_rules(remedy: Remedy, setback: Setback) -> Remedy:
    """Hold any policy to what is safe: no repeat of an unsafe call, no retry sooner than asked."""
    if remedy.action == "retry":
        if not setback.can_retry:
            return Remedy("escalate")
        return Remedy("retry", max(remedy.delay, setback.retry_after or 0.0))
    if remedy.action == "fallback" and not setback.has_fallback:
        return Remedy("escalate")
    return remedy
