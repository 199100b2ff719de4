"""What is kept of a failure, and the exceptions that stop a run."""

from __future__ import annotations

import os
import traceback
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from spanbrake.guard.loops import Verdict


@dataclass(frozen=True, slots=True, kw_only=True)
class FailureRecord:
    """One failure. The application gets it whole; spans get what the capture level allows.

    ``message``, ``input`` and ``context`` hold content, so they stay out of the ``repr``.
    """

    type: str
    """transient, schema, permanent, loop, budget, policy or unknown."""
    reason: str
    """What happened, in words that hold no prompt, argument, result or error text."""
    error_type: str
    """The exception's class or the provider's code."""
    tool: str | None = None
    message: str = field(default="", repr=False)
    input: Any = field(default=None, repr=False)
    context: tuple[str, ...] = field(default=(), repr=False)
    """The last three messages, in short."""
    turn: int = 0
    cost_usd: float = 0.0
    """What the whole run had cost so far."""
    agent: str | None = None
    run_id: str | None = None
    session_id: str | None = None
    trace_id: str | None = None
    verdict: Verdict | None = None
    """The evidence for a loop."""
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    id: str = field(default_factory=lambda: os.urandom(8).hex())


class Stopped(Exception):
    """The guard stopped the run. Every later model or tool call in it raises this again."""

    tool_results: list[dict[str, Any]]
    """When ``run.execute`` raised this: the blocks that answer the reply's tool calls."""

    def __init__(self, record: FailureRecord) -> None:
        super().__init__(record)
        self.record = record
        self.tool_results = []

    def __str__(self) -> str:
        return self.record.reason


class LoopDetected(Stopped):
    """The agent went on repeating itself. ``record.verdict`` holds the evidence."""


class BudgetExceeded(Stopped):
    """A limit on dollars, tokens, turns, tool calls or time was reached."""


class PolicyDenied(Stopped):
    """The policy gate denied a call, or a person did not approve it."""


def describe_error(error: BaseException | None) -> str:
    """An exception's class and text. A broken ``__str__`` cannot escape.

    Its notes are left out: frameworks add ids to them as it travels, and it is still one error.
    """
    report = traceback.TracebackException(type(error), error, None, limit=0, compact=True)  # type: ignore[arg-type]
    report.__notes__ = None
    return "".join(report.format_exception_only()).strip()


_EXCEPTIONS = {"loop": LoopDetected, "budget": BudgetExceeded, "policy": PolicyDenied}


def exception_for(record: FailureRecord) -> Stopped:
    """A new exception each time: threads and tasks must not share one traceback."""
    return _EXCEPTIONS.get(record.type, Stopped)(record)
