"""Pause a run for a person: the one way, for approvals and for escalation."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from spanbrake.guard.failures import FailureRecord
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps
from spanbrake_exporter import attributes as attr

if TYPE_CHECKING:
    from opentelemetry.context import Context

    from spanbrake.approvals import Approvals, Decision

_SECONDS_BETWEEN_LOOKS = 0.25


def approvals_of(run: RunState) -> Approvals:
    from spanbrake.approvals import Approvals

    return run.rules.approvals or run.setup.approvals or Approvals()


def ask(
    run: RunState,
    context: Context | None,
    *,
    reason: str,
    tool: str | None,
    arguments: object,
    shown: Mapping[str, Any] | None = None,
    failure: FailureRecord | None = None,
    choices: tuple[str, ...] = (),
) -> Steps[Decision | None]:
    """An approval, or an escalation if there is a ``failure``. None if the run stops meanwhile."""
    from spanbrake.approvals import Question
    from spanbrake.approvals.exact import call_key

    kind = "approval" if failure is None else "escalation"
    labels = {**run.labels, attr.KIND: "pause", attr.PAUSE_REASON: kind}
    span = run.setup.start_span(f"await_{kind}", labels, context=context)
    has_detail = failure is not None and failure.message and run.recorder.capture != "off"
    question = Question(
        kind=kind,  # type: ignore[arg-type]
        run_id=run.id or "",
        trace_id=span.get_span_context().trace_id,
        span_id=span.get_span_context().span_id,
        session_id=None if run.session is None else run.session.id,
        agent=run.name,
        tool=tool,
        turn=run.turn,
        cost_usd=run.root.ledger.cost_usd,
        reason=reason,
        failure_type=None if failure is None else failure.type,
        call_key=call_key(arguments),
        shown=shown or {},
        detail=run.recorder.scrubber.text(failure.message, 2000)
        if failure and has_detail
        else None,
        choices=choices,
        resumed=run.root.is_resumed,
    )
    approvals, home = approvals_of(run), run.setup.home
    run.pause()
    try:
        decision: Decision | None = yield (
            lambda: approvals.ask(question, home=home),
            lambda: _unless_stopped(run, approvals.aask(question, home=home)),
        )
        if decision is None:
            span.set_attribute(attr.OUTCOME, "stopped")
            return None
        span.set_attribute(attr.PAUSE_DECISION, decision.choice or decision.reason)
        if decision.request_id:
            span.set_attribute(attr.PAUSE_ID, decision.request_id)
        return decision
    except BaseException:
        span.set_attribute(attr.OUTCOME, "cancelled")
        raise
    finally:
        run.resume()
        span.end()


async def _unless_stopped(run: RunState, asking: Coroutine[Any, Any, Decision]) -> Decision | None:
    """A call beside this one may stop the run, whose caller must not wait hours to hear of it."""
    task = asyncio.create_task(asking)
    try:
        while run.root.stop is None and not task.done():
            await asyncio.wait([task], timeout=_SECONDS_BETWEEN_LOOKS)
        return task.result() if task.done() else None
    finally:
        if task.cancel():
            await asyncio.wait([task])
