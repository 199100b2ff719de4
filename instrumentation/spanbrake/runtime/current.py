"""Which run a call belongs to: the enclosing agent's, or an ambient one that only watches."""

from __future__ import annotations

from typing import cast

from opentelemetry import context as otel_context
from opentelemetry import trace

from spanbrake.runtime import place, state
from spanbrake.runtime.exchange import Request
from spanbrake.runtime.run import Rules, RunState
from spanbrake.runtime.session import current_session
from spanbrake.runtime.suspended import restore_scopes
from spanbrake.tracing.scope import current_scope

_AMBIENT_RULES = Rules(observe=True)


def is_watching() -> bool:
    """Whether a hook has anything to do: something is recorded, or some guard is in force."""
    return (
        state.current.pipeline is not None
        or current_run() is not None
        or current_session() is not None
    )


def current_run() -> RunState | None:
    """The enclosing agent's run, if there is one."""
    restore_scopes()
    return _run_in_context()


def reenter(run: RunState, inside: place.Place) -> None:
    """Go into a run again, if this context is where the run began."""
    if _run_in_context() is run.parent and place.current_call.get() is inside[1]:
        place.enter(inside)


def _run_in_context() -> RunState | None:
    run = cast("RunState | None", current_scope.get())
    while run is not None and run.way_out is not None:
        # Another task closed the generator that held this run open, so it was never left here.
        if trace.get_current_span() is run.span:
            otel_context.attach(run.way_out)
        current_scope.set(run := run.parent)
    return None if run is None or run.is_ambient else run


def run_for_call(request: Request | None = None) -> RunState:
    """The run that a model call, or else a tool call, belongs to."""
    if (run := current_run()) is not None:
        return run
    trace_id = trace.get_current_span().get_span_context().trace_id
    last = cast("RunState | None", current_scope.get())
    if (
        last is not None
        and last.is_ambient
        and last.stop is None
        and last.setup is state.current
        and last.session is current_session()
    ):
        if trace_id and trace_id == last.trace_id:
            return last
        if last.conversations.answered_by(request) if request else last.conversations.asked:
            last.trace_id = trace_id
            return last
    run = RunState(None, None, _AMBIENT_RULES)
    run.trace_id = trace_id
    current_scope.set(run)  # it goes with the task, or when the next one takes its place
    return run
