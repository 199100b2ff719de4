"""Limits on a run or a session, and the ledger that is checked against them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from time import monotonic
from typing import NamedTuple


@dataclass(frozen=True, slots=True)
class Limits:
    """Each field is named after the argument that sets it."""

    budget_usd: float | None = None
    max_tokens: int | None = None
    max_turns: int | None = None
    max_tool_calls: int | None = None
    max_seconds: float | None = None

    @classmethod
    def of(cls, *values: float | None) -> Limits | None:
        """Validated limits from the values in field order, or None if none is set."""
        if values.count(None) == len(values):
            return None
        for limit, value in zip(fields(cls), values, strict=True):
            if value is not None and not is_amount(value):
                raise ValueError(f"{limit.name} must be a number, zero or more, not {value!r}")
        return cls(*values)  # type: ignore[arg-type]


def is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


class Spent(NamedTuple):
    """A limit that allows no further call."""

    limit: str
    reason: str


class Hold:
    """A model call in flight, which reserves the most that it can use.

    That is only worked out if another call starts meanwhile, so sequential runs never pay for it.
    """

    __slots__ = ("_estimate", "_most", "key", "task", "thread")

    def __init__(self, estimate: Callable[[], tuple[float, int]], thread: int, task: object):
        self._estimate = estimate
        self._most: tuple[float, int] | None = None
        self.key = object()  # stands for it without keeping the call alive
        self.thread = thread
        self.task = task

    def most(self) -> tuple[float, int]:
        """Dollars and tokens."""
        if self._most is None:
            self._most = self._estimate()
        return self._most


class Ledger:
    """What one agent or session has used, sub-agents included. The caller locks."""

    __slots__ = (
        "_paused",
        "_paused_since",
        "_pauses",
        "_started",
        "cache_read_tokens",
        "cost_usd",
        "holds",
        "input_tokens",
        "is_estimated",
        "largest_call",
        "limits",
        "output_tokens",
        "owner",
        "tool_calls",
        "turns",
        "unpriced_model",
    )

    def __init__(self, owner: str, limits: Limits | None) -> None:
        self.owner = owner
        self.limits = limits
        self.cost_usd = 0.0
        self.input_tokens = self.output_tokens = self.cache_read_tokens = 0
        self.turns = self.tool_calls = 0
        self.unpriced_model: str | None = None
        self.is_estimated = False
        self.largest_call = (0.0, 0)
        self.holds: tuple[Hold, ...] = ()
        self._started = monotonic()
        self._paused = self._paused_since = 0.0
        self._pauses = 0

    def add(self, model: str, cost: float | None, tokens_in: int, out: int, cached: int) -> None:
        self.input_tokens += tokens_in
        self.output_tokens += out
        self.cache_read_tokens += cached
        if cost is None:
            self.unpriced_model = model
        else:
            self.cost_usd += cost
        if self.limits is not None:
            dollars, tokens = self.largest_call
            self.largest_call = (max(dollars, cost or 0.0), max(tokens, tokens_in + out))

    @property
    def cost_is_complete(self) -> bool:
        return self.unpriced_model is None and not self.is_estimated

    def pause(self) -> None:
        if not self._pauses:
            self._paused_since = monotonic()
        self._pauses += 1

    def resume(self) -> None:
        self._paused = self.paused_seconds if self._pauses == 1 else self._paused
        self._pauses -= 1

    @property
    def paused_seconds(self) -> float:
        """Time spent waiting for people. Waits that overlap count once."""
        return self._paused + (monotonic() - self._paused_since if self._pauses else 0.0)

    @property
    def seconds_left(self) -> float:
        if self.limits is None or self.limits.max_seconds is None:
            return math.inf
        return self.limits.max_seconds - (monotonic() - self._started - self.paused_seconds)

    def spent(self, *, model_call: bool, unpriced_model: str | None = None) -> Spent | None:
        """The limit, if any, that forbids the next model or tool call."""
        limits = self.limits
        if limits is None:
            return None
        unpriced_model = unpriced_model or self.unpriced_model
        if limits.budget_usd is not None and unpriced_model:
            return Spent(
                "budget_usd",
                f"{self.owner} has budget_usd={limits.budget_usd:g}, but {unpriced_model} has no "
                "known price. Give it one with instrument(prices=...), or use max_tokens.",
            )
        for name, used in (
            ("budget_usd", self.cost_usd),
            ("max_tokens", self.input_tokens + self.output_tokens),
            ("max_turns", self.turns) if model_call else ("max_tool_calls", self.tool_calls),
        ):
            limit = getattr(limits, name)
            if limit is not None and used >= limit:
                return Spent(name, f"{self.owner} has used {used:,.10g} of {name}={limit:,.10g}.")
        if self.seconds_left <= 0:
            return Spent("max_seconds", f"{self.owner} has used max_seconds={limits.max_seconds}.")
        return None

    def is_reserved(self) -> bool:
        """Whether the calls in flight could use up what is left, so that the next must wait."""
        limits = self.limits
        if limits is None or not self.holds:
            return False
        dollars, tokens = self.cost_usd, self.input_tokens + self.output_tokens
        for hold in self.holds:
            most_dollars, most_tokens = hold.most()
            # Server tools add input that the request does not show, so heed the past as well.
            dollars += max(most_dollars, self.largest_call[0])
            tokens += max(most_tokens, self.largest_call[1])
        return (limits.budget_usd is not None and dollars >= limits.budget_usd) or (
            limits.max_tokens is not None and tokens >= limits.max_tokens
        )
