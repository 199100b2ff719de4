"""Carry out a recovery policy, for model and tool calls alike, and show each step in the trace."""

from __future__ import annotations

from opentelemetry.context import Context

from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.recovery import Remedy, Setback, within_rules
from spanbrake.runtime import pause
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps, sleep
from spanbrake.tracing import marks as mark
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import report_fault


def recover(
    run: RunState,
    record: FailureRecord,
    setback: Setback,
    context: Context | None,
    *,
    policy_applies: bool = True,
    incident: object = None,
) -> Steps[str]:
    """What the caller is to do now: retry, correct, fallback, or give_up.

    Any wait is over by then. If a person aborted the run, it is stopped.
    """
    remedy = _choose(run, setback) if policy_applies else Remedy("escalate")
    if remedy.action == "retry" and remedy.delay >= run.seconds_left:
        remedy = Remedy("fallback" if setback.has_fallback else "give_up")
    if remedy.action == "escalate":
        # A person who chose to skip this very call is not asked about it again.
        was_skipped = ("skipped", incident) in run.incidents
        if not run.rules.escalate or was_skipped:
            return "give_up"
    if remedy.action == "give_up" or run.root.stop is not None:
        return "give_up"
    yield from _take_step(run, record, remedy, setback.attempt, context)
    if run.root.stop is not None:
        return "give_up"
    if remedy.action != "escalate":
        return remedy.action
    return (yield from _escalate(run, record, setback, context, incident))


def settle_loop(
    run: RunState, record: FailureRecord, context: Context | None, incident: object
) -> Steps[str]:
    """Answer a loop that went on after its warning: "retry" or "skip" if a person allows it.

    Anything else stops the run.
    """
    setback = Setback(type="loop", tool=record.tool, attempt=1, can_retry=True, has_fallback=False)
    with run.lock:
        answer, is_first = run.loop_question or ["pending"], run.loop_question is None
        run.loop_question = answer
    if is_first:
        try:
            answer[0] = yield from recover(
                run, record, setback, context, policy_applies=False, incident=("loop", incident)
            )
        finally:
            run.loop_question = None
            answer[0] = "give_up" if answer[0] == "pending" else answer[0]
    while answer[0] == "pending":  # calls side by side are one incident, with one answer
        yield sleep(0.02)
    action = answer[0]
    if action not in ("retry", "skip"):
        run.halt(record)
    return action


def settle_overdue(run: RunState) -> Steps[None]:
    """Act on a loop that only showed once the call had run."""
    for owner in run.lineage():
        record, owner.overdue = owner.overdue, None
        if record is not None:
            action = yield from settle_loop(owner, record, owner.context, record.tool)
            if action == "retry":
                owner.conversations.latest.detector.reset()
                owner.conversations.latest.replies = owner.handoffs = None


def _choose(run: RunState, setback: Setback) -> Remedy:
    policy = run.rules.recovery
    try:
        return Remedy("escalate") if policy is None else within_rules(policy(setback), setback)
    except Exception:
        report_fault("apply the recovery policy")
        return Remedy("give_up")


def _take_step(
    run: RunState, record: FailureRecord, remedy: Remedy, attempt: int, context: Context | None
) -> Steps[None]:
    with run.lock:
        for owner in run.lineage():
            owner.recoveries += 1
    if (meters := run.recorder.meters) is not None:
        meters.recovery(run.name, remedy.action)
    labels = {
        **run.labels,
        attr.KIND: "recovery",
        attr.RECOVERY_ACTION: remedy.action,
        attr.RECOVERY_ATTEMPT: attempt,
        attr.ERROR_TYPE: record.error_type,
        **mark.failure_marks(record),
    }
    span = run.setup.start_span(f"recover {remedy.action}", labels, context=context)
    try:
        if span.is_recording():
            run.recorder.add_failure_content(span, record)
        if remedy.action == "retry":
            yield sleep(remedy.delay)
    finally:
        span.end()


def _escalate(
    run: RunState,
    record: FailureRecord,
    setback: Setback,
    context: Context | None,
    incident: object,
) -> Steps[str]:
    decision = yield from pause.ask(
        run,
        context,
        reason=record.reason,
        tool=record.tool,
        arguments=record.input,
        failure=record,
        choices=("retry", "skip", "abort") if setback.can_retry else ("skip", "abort"),
    )
    if decision is None:
        return "give_up"
    if decision.choice == "skip":
        run.count_incident(("skipped", incident))
    if decision.choice in ("retry", "skip"):
        return decision.choice if run.root.stop is None else "give_up"
    if setback.type == "loop":
        run.halt(record, "aborted" if decision.choice else "loop")
    else:
        why = (
            "A person aborted the run" if decision.choice else f"Nobody decided ({decision.reason})"
        )
        reason = f"{why} after this: {record.reason}"
        run.halt(run.fail("policy", reason, "PolicyDenied", tool=record.tool), "aborted")
    return "give_up"
