"""What passes between a run, the store and a person."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Final, Literal

from spanbrake_exporter.faults import logger

type Kind = Literal["approval", "escalation"]
type State = Literal["pending", "decided", "timeout", "channel_failed"]
type Reason = Literal[
    "decided",
    "timeout",
    "no_channel",
    "channel_failed",
    "store_failed",
    "already_used",  # another run with the same id took the answer first
    "too_large",  # the arguments to show are more than a person can be shown
]

CHOICES: Final[Mapping[Kind, tuple[str, ...]]] = {
    "approval": ("approve", "reject"),
    "escalation": ("retry", "skip", "abort"),
}


class StoreError(Exception):
    """The store of requests cannot be reached or read."""


def report_store_fault(error: Exception) -> None:
    # Only our own message is known to hold no password.
    why = error if isinstance(error, StoreError) else type(error).__name__
    logger.warning("spanbrake could not use the approvals store: %s", why)


class UnknownRequest(LookupError):
    """The store holds no request with that id."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Question:
    """What a run wants to ask."""

    kind: Kind
    run_id: str
    trace_id: int = 0
    span_id: int = 0
    session_id: str | None = None
    agent: str | None = None
    tool: str | None = None
    turn: int | None = None
    cost_usd: float | None = None
    reason: str = ""  # never holds content
    failure_type: str | None = None
    call_key: bytes = field(default=b"", repr=False)  # the exact call; only its hash is stored
    shown: Mapping[str, object] = field(default_factory=dict, repr=False)
    detail: str | None = field(default=None, repr=False)
    choices: tuple[str, ...] = ()  # empty means all of the kind's
    resumed: bool = False


@dataclass(frozen=True, slots=True)
class Decision:
    """What the run is told. With no ``choice`` nobody decided, and that means no."""

    request_id: str | None
    reason: Reason
    choice: str | None = None
    by: str | None = None
    note: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """A question as it is stored and as a person sees it."""

    id: str
    kind: Kind
    state: State
    choices: tuple[str, ...]
    run_id: str
    trace_id: str
    span_id: str
    session_id: str | None
    agent: str | None
    tool: str | None
    turn: int | None
    cost_usd: float | None
    reason: str
    failure_type: str | None
    detail: str | None
    shown: Mapping[str, Any]
    ran_before: int  # approvals of this exact call that the run has already used
    created_at: datetime
    expires_at: datetime
    choice: str | None = None
    by: str | None = None
    note: str | None = None
    decided_at: datetime | None = None
    used: bool = False  # a run has taken the answer

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, with times in ISO 8601."""
        values = {one.name: getattr(self, one.name) for one in fields(self)}
        times = {name: v.isoformat() for name, v in values.items() if isinstance(v, datetime)}
        return {**values, **times, "choices": list(self.choices)}

    def __str__(self) -> str:
        from spanbrake.approvals.wording import describe

        return describe(self)


@dataclass(frozen=True, slots=True)
class Receipt:
    """The result of ``decide``: whether this call made the decision, and what stands."""

    applied: bool
    request: Request

    def __str__(self) -> str:
        from spanbrake.approvals.wording import standing

        return standing(self.request) + ("" if self.applied else " Nothing was changed.")
