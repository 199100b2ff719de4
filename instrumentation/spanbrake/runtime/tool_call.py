"""The path of one tool call: gate, run, record, recover."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from types import NoneType
from typing import Any

from opentelemetry import trace

from spanbrake.guard.failures import FailureRecord, Stopped, describe_error, exception_for
from spanbrake.guard.loops import Call, Step, Verdict
from spanbrake.guard.recovery import Setback
from spanbrake.runtime import pause, place
from spanbrake.runtime.attempt import Attempt
from spanbrake.runtime.gates import objection
from spanbrake.runtime.recover import recover, settle_overdue
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps
from spanbrake.runtime.tool_loops import answer_loop, check_for_loop, remember_result
from spanbrake.runtime.tool_options import PLAIN, ToolOptions
from spanbrake.runtime.tool_span import end_tool_span, start_tool_span
from spanbrake_exporter.content import to_text
from spanbrake_exporter.faults import warn_once


class ToolCall:
    """``perform`` takes a call all the way. Where a framework runs the tool between two hooks,
    call ``admit`` in the first, and ``returned`` or ``raised`` and then ``end`` in the second.

    Nothing here raises but a cancellation. Afterwards, ``refusal`` is set if the tool did not
    run, ``error`` is what a direct caller is to get, and ``warning`` is for the model to read.
    """

    span: trace.Span = trace.INVALID_SPAN
    owns_span = False
    fallback: Callable[..., Any] | None = None  # in place of the options' own
    is_inferred = False  # known only from the messages around it
    is_entered = False  # by the tool's decorator, which joins a call only once
    has_ended = False

    # How it went.
    has_result = False
    value: Any = None
    is_flagged = False  # the value says that it is an error
    error: Exception | None = None
    refusal: str | None = None
    outcome: str | None = None
    record: FailureRecord | None = None
    cpu_seconds: float | None = None

    # What the loop detector made of it.
    identity: Call | None = None
    verdict: Verdict | None = None
    warning: str | None = None
    loop_record: FailureRecord | None = None
    step: Step | None = None

    def __init__(
        self,
        run: RunState,
        name: str,
        arguments: Any,
        *,
        id: str | None = None,
        options: ToolOptions = PLAIN,
        is_direct: bool = False,
    ) -> None:
        self.run, self.name, self.arguments, self.options = run, name, arguments, options
        self.is_direct = is_direct
        self.started = monotonic()
        outer = place.current_call.get()
        self.outer = None if outer is None or outer.has_ended else outer
        conversations = run.conversations
        with run.lock:
            # A helper that a tool calls is not what the model asked for.
            is_helper = id is None and self.outer is not None and self.outer.run is run
            self.asked = None if is_helper else conversations.take(name, arguments, id)
            self.conversation = self.asked.conversation if self.asked else conversations.latest
        self.id: str | None = self.asked.use.id if self.asked else id
        self.is_judged = not is_helper and bool(not run.is_ambient or run.trace_id or self.asked)

    def perform(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Steps[None]:
        if (yield from self.admit()):
            yield from self.attempt(function, args, kwargs)
        self.end()

    def admit(self, span: trace.Span | None = None) -> Steps[bool]:
        """Start the span, or add to another library's, and decide whether the tool may run."""
        run, root = self.run, self.run.root
        start_tool_span(self, span)
        try:
            if run.overdue is not None or run.parent is not None:
                yield from settle_overdue(run)
            if self.refusal is not None:
                self._check_loop_after_refusal()
            elif run.rules.gates and root.stop is None:
                yield from self._pass_gates()
            if self.refusal is None and root.stop is None and (verdict := check_for_loop(self)):
                yield from answer_loop(self, verdict)
            if self.refusal is None and root.stop is None:
                self._count()
            if self.options.approval and self.refusal is None and root.stop is None:
                yield from self.get_approval()
        except BaseException as error:
            self.cancelled(error)
            raise
        if root.stop is not None:
            self._stopped()
        return self.refusal is None

    def attempt(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Steps[None]:
        """Run the tool, and recover as the policy says."""
        fallback, is_safe = self.fallback or self.options.fallback, self.options.idempotent
        tries, was_entered = 0, self.is_entered
        while True:
            attempt = Attempt(function, args, kwargs, self.options.timeout)
            tokens = place.enter(self.inside())
            try:
                yield attempt.wait
            except BaseException as error:
                self.cancelled(error)
                raise
            finally:
                place.leave(tokens)
            if attempt.cpu_seconds is not None:
                self.cpu_seconds = (self.cpu_seconds or 0.0) + attempt.cpu_seconds
            if attempt.error is None:
                self.returned(attempt.value)
                return
            tries += 1
            paused = self.run.ledger.paused_seconds
            action = yield from self.recover(attempt.error, tries, is_safe, fallback is not None)
            self.started += self.run.ledger.paused_seconds - paused
            if action == "fallback" and fallback is not None:
                function, fallback, is_safe = fallback, None, False
            elif action != "retry":
                return
            # Only a retry may join this call again. Any other use of the tool is a call of its own.
            self.is_entered = was_entered or action == "fallback"

    def recover(
        self, error: Exception, tries: int, is_safe: bool, has_fallback: bool
    ) -> Steps[str]:
        """Record an exception, and carry out the policy as far as the next attempt."""
        run = self.run
        if error is self.error or isinstance(error, Stopped):
            self.raised(error)  # the decorator inside, or the guard, has dealt with it
            return "give_up"
        retry_after = self.raised(error)
        assert self.record is not None
        if self.record.type == "schema":
            tries = run.count_incident(("schema", self.name))
        setback = Setback(
            type=self.record.type,
            tool=self.name,
            attempt=tries,
            can_retry=is_safe,
            has_fallback=has_fallback,
            retry_after=retry_after,
            error=error,
        )
        try:
            incident = self.identity and self.identity.key
            action = yield from recover(
                run, self.record, setback, self.context(), incident=incident
            )
        except BaseException as interruption:
            self.cancelled(interruption)
            raise
        if run.root.stop is not None:
            self.error = exception_for(run.root.stop)
        return action

    def returned(self, value: Any, *, is_error: bool = False) -> None:
        if self.refusal is not None:
            return  # a framework hands our refusal back as the tool's result
        self.value, self.has_result, self.error = value, True, None
        self.is_flagged = is_error or _says_error(value)
        if not self.is_flagged:
            self.outcome = self.record = None
            if self.run.incidents:
                self.run.incidents.pop(("schema", self.name), None)
        elif self.record is None:
            self.outcome = "error_result"
            text = value if isinstance(value, str) else to_text(value)
            self._fail("unknown", "returned an error", "tool_error", text)

    def raised(self, error: Exception) -> float | None:
        """Record an exception. Returns how long its source asks us to wait, if it does."""
        if error is self.error:
            return None
        self.error = error
        if isinstance(error, Stopped):
            self.outcome, self.record = "stopped", error.record
            return None
        diagnosis, name = self.run.diagnose(error), type(error).__name__
        self.outcome = "failed"
        self._fail(diagnosis.type, f"failed with {name}", name, describe_error(error))
        return diagnosis.retry_after

    def cancelled(self, cause: BaseException) -> None:
        self.outcome = "unfinished" if isinstance(cause, GeneratorExit) else "cancelled"
        self.record = self.error = None
        self.end()

    def infer(self, result: Any, is_error: bool, span: trace.Span | None = None) -> None:
        """Record a call that has already run. A stop is too late for it, but not for the next."""
        self.is_inferred = span is None
        self.watch(span)
        loop = self.record
        self.returned(result, is_error=is_error)
        self.record = loop or self.record
        self.end()

    def watch(self, span: trace.Span | None = None) -> None:
        """In place of ``admit``, for a call that we have no means to refuse."""
        run = self.run
        start_tool_span(self, span)
        if run.rules.gates:
            warn_once(
                f"The tool {self.name} ran without passing the policy gate. Decorate it with "
                "@spanbrake.tool, or run it with run.execute()."
            )
        if check_for_loop(self):
            run.overdue = self.record
        self._count(runs_anyway=True)

    def end(self) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        remember_result(self)
        end_tool_span(self)

    def context(self) -> Any:
        return trace.set_span_in_context(self.span) if self.span is not trace.INVALID_SPAN else None

    def inside(self) -> place.Place:
        return self.run, self, self.context() or place.here()[2]

    def get_approval(self) -> Steps[None]:
        decision = yield from pause.ask(
            self.run,
            self.context(),
            reason=f"The tool {self.name} needs approval.",
            tool=self.name,
            arguments=self.arguments,
            shown=self.options.shown(self.arguments),
        )
        self.started = monotonic()  # the wait is not the tool's time
        if self.run.root.stop is not None:
            self._stopped()
        elif decision is not None and decision.choice != "approve":
            what = "was rejected by a person" if decision.choice else "was not approved"
            what += "" if decision.choice else f" ({decision.reason})"
            self._fail("policy", what, "PolicyDenied", decision.note or "")
            self.refuse(f"This call {what}, and was not run. {decision.note or ''}".strip())

    def _pass_gates(self) -> Steps[None]:
        if found := (yield from objection(self.run.rules.gates, self.name, self.arguments)):
            ruling, what = found
            if ruling.action == "deny":
                self.run.halt(self._fail("policy", what, "PolicyDenied", ruling.message))
            else:
                self._check_loop_after_refusal()
                self._fail("policy", what, "PolicyDenied", ruling.message)
                self.refuse(ruling.message)

    def _check_loop_after_refusal(self) -> None:
        """A model that keeps trying what it was told not to is in a loop as well."""
        if check_for_loop(self) and self.record is not None:
            self.run.overdue = self.record

    def _count(self, *, runs_anyway: bool = False) -> None:
        run = self.run
        with run.lock:
            spent = run.check_budget(model_call=False) if run.limited else None
            if spent is None or runs_anyway:
                for ledger in run.ledgers:
                    ledger.tool_calls += 1
        if spent is not None:
            details = {"tool": self.name, "input": self.arguments}
            run.halt_for_budget(spent, conversation=self.conversation, **details)

    def _fail(self, kind: str, what: str, error_type: str, message: str) -> FailureRecord:
        self.record = self.run.fail(
            kind,
            f"The tool {self.name} {what}.",
            error_type,
            tool=self.name,
            message=message,
            input=self.arguments,
            conversation=self.conversation,
        )
        return self.record

    def refuse(self, message: str) -> None:
        """Leave this call out. The run goes on."""
        self.refusal, self.outcome = message, "skipped"
        self.error = None if self.record is None else exception_for(self.record)

    def _stopped(self) -> None:
        self.record = record = self.run.root.stop
        assert record is not None
        self.refusal = f"This call was not run, because the run was stopped. {record.reason}"
        self.outcome, self.error, self.warning = "stopped", exception_for(record), None


def _says_error(value: object) -> bool:
    """The flag of a tool_result block, or of an MCP result."""
    if type(value) in (str, list, int, float, bool, NoneType):  # the look below is slow
        return False
    if isinstance(value, dict):
        return value.get("is_error") is True or value.get("isError") is True
    flags = (inspect.getattr_static(value, name, None) for name in ("is_error", "isError"))
    return any(flag is True for flag in flags)
