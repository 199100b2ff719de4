"""``session()``: one conversation or job, across any number of runs."""

from __future__ import annotations

import threading
from collections import OrderedDict
from contextvars import ContextVar, Token
from typing import Any, Self

from spanbrake.guard.budget import Ledger, Limits
from spanbrake.runtime import hooks
from spanbrake.runtime.checks import require_name
from spanbrake.tracing.scope import session_labels
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import warn_once

MOST_BUDGETED_SESSIONS = 100_000

_current: ContextVar[Session | None] = ContextVar("spanbrake.session", default=None)
# Runs that share a session's ledger must share a lock as well.
budget_lock = threading.RLock()
_ledgers: OrderedDict[str, Ledger] = OrderedDict()


class Session:
    def __init__(self, id: str, user: str | None, limits: Limits | None) -> None:
        self.id = id
        self.labels = {attr.SESSION_ID: id, attr.CONVERSATION_ID: id}
        if user is not None:
            self.labels[attr.USER_ID] = user
        self.ledger: Ledger | None = None
        self.outer: Session | None = None
        self.is_left_behind = False
        self._limits = limits
        self._tokens: list[tuple[Token[Any], Token[Any]]] = []

    def __enter__(self) -> Self:
        self.ledger = _ledger_of(self.id, self._limits)
        self.outer = current_session()
        self._tokens.append((_current.set(self), session_labels.set(self.labels)))
        return self

    def __exit__(self, *_: object) -> None:
        session_token, labels_token = self._tokens.pop()
        try:
            _current.reset(session_token)
            session_labels.reset(labels_token)
        except ValueError:  # another task is closing the generator that entered
            self.is_left_behind = True

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


def current_session() -> Session | None:
    found = _current.get()
    while found is not None and found.is_left_behind:
        _current.set(found := found.outer)
        session_labels.set(None if found is None else found.labels)
    return found


def session(
    id: str,
    *,
    user: str | None = None,
    budget_usd: float | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    max_tool_calls: int | None = None,
    max_seconds: float | None = None,
) -> Session:
    """Label everything inside with a session and a user. Use it with ``with`` or ``async with``.

    Limits count every run of this session in this process, also in later ``session`` blocks.
    """
    require_name("the session's id", id)
    limits = Limits.of(budget_usd, max_tokens, max_turns, max_tool_calls, max_seconds)
    return Session(id, None if user is None else str(user), limits)


def _ledger_of(id: str, limits: Limits | None) -> Ledger | None:
    if limits is None and id not in _ledgers:
        return None
    hooks.install()
    with budget_lock:
        ledger = _ledgers.pop(id, None) or Ledger("The session", limits)
        ledger.limits = limits or ledger.limits
        _ledgers[id] = ledger
        if len(_ledgers) > MOST_BUDGETED_SESSIONS:
            _ledgers.popitem(last=False)
            warn_once(
                f"More than {MOST_BUDGETED_SESSIONS:,} sessions have limits. The longest idle "
                "are forgotten, and would start from zero if they came back."
            )
    return ledger
