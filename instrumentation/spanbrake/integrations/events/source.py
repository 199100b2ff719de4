"""Whose event it is: the session and agent, from the scope or as they were passed."""

from __future__ import annotations

import contextvars
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from spanbrake.runtime import pairs, place, state
from spanbrake.runtime.checks import require_name
from spanbrake.runtime.current import current_run
from spanbrake.runtime.forks import hold_across_forks
from spanbrake.runtime.pairs import Key
from spanbrake.runtime.run import Rules, RunState
from spanbrake.runtime.session import current_session
from spanbrake.runtime.session import session as session_scope
from spanbrake.tracing.marks import Marks
from spanbrake_exporter import attributes as attr

_MOST_UNSTARTED = 1000
_lock = threading.RLock()
hold_across_forks(_lock)
# Agents whose start this process never saw, by their key and the run around them. They have no
# span, but their loops are still found.
_unstarted: OrderedDict[tuple[Key, RunState | None], RunState] = OrderedDict()


class Source:
    """Checks an event's common arguments. It raises before anything is opened or closed."""

    def __init__(
        self, event: str, session: str | None, agent: str | None, fields: Mapping[str, Any]
    ) -> None:
        for name in fields:
            if name == "duration" or name.startswith("duration_"):
                raise TypeError(
                    f"{event} takes no {name}: spanbrake measures durations itself. "
                    "Only model_response takes the provider's duration_ms."
                )
        scope, enclosing = current_run(), current_session()
        if session is None and enclosing is not None:
            session = enclosing.id
        if agent is None and scope is not None:
            agent = scope.name
        if agent is None or (session is None and scope is None):
            lacking = "agent" if agent is None else "session"
            raise ValueError(f"{event} needs {lacking}=..., or an enclosing spanbrake.{lacking}()")
        require_name("agent", agent)
        self.event, self.agent = event, agent
        self.marks: Marks = state.current.recorder.metadata(fields)
        self._context = contextvars.copy_context()
        if session is not None and (enclosing is None or enclosing.id != session):
            self._context.run(session_scope(session).__enter__)
            scope = scope if enclosing is None else None  # that run is another session's
        self.scope = scope
        self._session = session or (scope and scope.id) or ""

    def key(self, kind: str, id: object) -> Key:
        return Key(self._session, kind, None if id is None else str(id))

    def started(self, agent: str) -> RunState | None:
        """The run of an agent that an event has started, or that encloses this event."""
        if (lifetime := pairs.find(self.key("agent", agent))) is not None:
            return lifetime.run  # type: ignore[no-any-return]
        enclosing = self.scope.lineage() if self.scope else []
        return next((run for run in enclosing if run.name == agent), None)

    def run(self) -> RunState:
        if (run := self.started(self.agent)) is not None:
            return run
        key = self.key("agent", self.agent), self.scope
        with _lock:
            run = _unstarted.pop(key, None)
            if run is None or run.setup is not state.current:
                run = self.call(RunState, self.agent, self.scope, Rules(observe=True))
                if self.scope is None:  # no agent span will come that these could point to
                    del run.labels[attr.RUN_ID], run.labels[attr.RUN_NAME]
            _unstarted[key] = run
            if len(_unstarted) > _MOST_UNSTARTED:
                _unstarted.popitem(last=False)
        return run

    def call[T](self, function: Callable[..., T], *args: Any) -> T:
        return self._context.run(function, *args)

    def within[T](self, run: RunState, function: Callable[[], T]) -> T:
        """Call a function as if from inside the run."""
        if run is not self.scope:
            self.call(place.enter, (run, None, run.context or place.here()[2]))
        return self.call(function)


def require_outcome(outcome: object, allowed: tuple[str, ...]) -> None:
    """A closed set, so that a misspelt failure cannot count as a success."""
    if outcome not in allowed:
        raise ValueError(f"outcome must be one of {', '.join(allowed)}, not {outcome!r}")
