"""``session()``: one conversation or job, across any number of runs."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from contextvars import ContextVar, Token
from types import FrameType
from typing import Any, Self

from spanbrake.guard.budget import Ledger, Limits
from spanbrake.runtime import hooks, suspended
from spanbrake.runtime.checks import require_name
from spanbrake.runtime.forks import hold_across_forks
from spanbrake.tracing.scope import session_labels
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import warn_once

MOST_BUDGETED_SESSIONS = 100_000

_current: ContextVar[Session | None] = ContextVar("spanbrake.session", default=None)
# Runs that share a session's ledger must share a lock as well.
budget_lock = threading.RLock()
_ledgers: OrderedDict[str, Ledger] = OrderedDict()
hold_across_forks(budget_lock)


class Session:
    """One stay in a session's scope."""

    def __init__(self, id: str, labels: dict[str, str], ledger: Ledger | None) -> None:
        self.id, self.labels, self.ledger = id, labels, ledger
        self.outer = current_session()
        self.is_left_behind = False
        self.hold: suspended.Hold | None = None

    def enter(self) -> tuple[Token[Any], Token[Any]]:
        return _current.set(self), session_labels.set(self.labels)

    def reenter(self) -> None:
        if current_session() is self.outer:
            self.enter()


class SessionScope:
    """Any number of threads and tasks may be inside one at once."""

    def __init__(self, id: str, user: str | None, limits: Limits | None) -> None:
        self.id = id
        self._labels = {attr.SESSION_ID: id, attr.CONVERSATION_ID: id}
        if user is not None:
            self._labels[attr.USER_ID] = user
        self._limits = limits
        self._stays: dict[Session, tuple[Token[Any], Token[Any]]] = {}

    def __enter__(self) -> Self:
        return self._enter(sys._getframe(1))

    async def __aenter__(self) -> Self:
        return self._enter(sys._getframe(1))

    def __exit__(self, *_: object) -> None:
        self._leave(sys._getframe(1))

    async def __aexit__(self, *_: object) -> None:
        self._leave(sys._getframe(1))

    def _enter(self, caller: FrameType) -> Self:
        suspended.restore_scopes()
        stay = Session(self.id, self._labels, _ledger_of(self.id, self._limits))
        self._stays[stay] = stay.enter()
        if generator := suspended.generator_of(caller):
            stay.hold = suspended.Hold(generator, stay.reenter)
        return self

    def _leave(self, caller: FrameType) -> None:
        stays = self._stays.copy()
        for stay, (session_token, labels_token) in reversed(stays.items()):
            with suppress(ValueError, RuntimeError):  # another task's or thread's
                _current.reset(session_token)
                session_labels.reset(labels_token)
                return self._forget(stay)
        # The generator that entered has gone on in another context, or is closed from one.
        generator = suspended.generator_of(caller)
        for stay in reversed(stays):
            if len(stays) == 1 or (stay.hold and stay.hold.generator is generator):
                stay.is_left_behind = True
                return self._forget(stay)
        return None

    def _forget(self, stay: Session) -> None:
        del self._stays[stay]
        if stay.hold is not None:
            stay.hold.release()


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
) -> SessionScope:
    """Label everything inside with a session and a user. Use it with ``with`` or ``async with``.

    Limits count every run of this session in this process, also in later ``session`` blocks.
    """
    require_name("the session's id", id)
    limits = Limits.of(budget_usd, max_tokens, max_turns, max_tool_calls, max_seconds)
    return SessionScope(id, None if user is None else str(user), limits)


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
