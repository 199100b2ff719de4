"""A tool call before the loop detector: its verdict, the answer to that, and its result."""

from __future__ import annotations

from typing import TYPE_CHECKING

from spanbrake.guard.failures import describe_error
from spanbrake.guard.loops import Call, Verdict, identify
from spanbrake.runtime.recover import settle_loop
from spanbrake.runtime.steps import Steps
from spanbrake_exporter.faults import report_fault

if TYPE_CHECKING:
    from spanbrake.runtime.tool_call import ToolCall

_DEEPEST_REPEAT = 6  # of one call inside itself, as when agents hand work to each other


def check_for_loop(call: ToolCall) -> Verdict | None:
    """Ask the detector. Returns its verdict if that calls for more than a warning."""
    run = call.run
    if not call.is_judged:
        return None
    try:
        call.identity = identity = identify(call.name, call.arguments)
        with run.lock:
            verdict = call.conversation.detector.check_call(identity, polling=call.options.polling)
            if call.outer is not None:
                verdict = _recursion(call, identity) or verdict
            run.note_verdict(verdict)
    except Exception:
        report_fault("check a tool call for loops")
        return None
    call.verdict = verdict
    if verdict.action == "allow":
        return None
    observe = run.rules.observe
    # Where nothing is stopped, one record stands for the whole loop.
    if verdict.action == "stop" and (not observe or run.is_new_incident(verdict.kind)):
        call.record = call.loop_record = run.fail_loop(
            verdict, tool=call.name, input=call.arguments, conversation=call.conversation
        )
    if observe:
        return None
    call.warning = verdict.message
    return verdict if verdict.action == "stop" or (verdict.skip and not call.is_direct) else None


def answer_loop(call: ToolCall, verdict: Verdict) -> Steps[None]:
    """Skip the call, or stop the run, unless a person lets it go on."""
    action = "skip"
    if call.record is not None:
        action = yield from settle_loop(call.run, call.record, call.context(), call.name)
    if action == "retry":
        call.conversation.detector.reset()
    elif action == "skip":
        call.identity = call.identity if call.record else None
        call.warning = None
        call.refuse(f"This call was not run. {verdict.message}")


def remember_result(call: ToolCall) -> None:
    run, identity = call.run, call.identity
    if identity is None or not (call.has_result or call.outcome in ("failed", "skipped")):
        return
    try:
        answer = call.value if call.has_result else call.refusal or describe_error(call.error)
        is_error = call.is_flagged or not call.has_result
        cost = call.asked.cost_usd if call.asked else 0.0
        with run.lock:
            detector = call.conversation.detector
            call.step = step = detector.record_call(identity, answer, is_error, cost_usd=cost)
            if run.parent is not None:
                run.digest = hash((run.digest, identity.key, step.result_key))
    except Exception:
        report_fault("record a tool call for loop detection")
    call.record = call.record or call.loop_record


def _recursion(call: ToolCall, identity: Call) -> Verdict | None:
    count, outer = 1, call.outer
    while outer is not None:
        count += outer.identity is not None and outer.identity.key == identity.key
        outer = outer.outer
    if count < _DEEPEST_REPEAT:
        return None
    reason = f"The call to {call.name} is nested in itself {count} times."
    return Verdict("stop", "cycle", count, reason=reason, message=reason)
