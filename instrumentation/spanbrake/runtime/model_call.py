"""The path of one model request: gate, span, recovery, record."""

from __future__ import annotations

from time import monotonic, time_ns
from typing import ClassVar

from opentelemetry import trace

from spanbrake.guard.budget import Hold
from spanbrake.guard.classify import Diagnosis
from spanbrake.guard.failures import FailureRecord, describe_error
from spanbrake.guard.recovery import Setback
from spanbrake.runtime import reservations
from spanbrake.runtime.conversation import Asked, Conversation
from spanbrake.runtime.current import run_for_call
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.intake import Intake, take_in
from spanbrake.runtime.model_span import record_model_call, start_model_span
from spanbrake.runtime.recover import recover, settle_overdue
from spanbrake.runtime.steps import Steps, current_task, off_loop
from spanbrake.tracing import marks as mark
from spanbrake.tracing.prices import Cost
from spanbrake_exporter.faults import report_fault


class ModelCall:
    """``admit``, then ``start``, then exactly one of ``finish`` and ``fail``.

    Only ``admit`` raises, and only ``Stopped``.
    """

    span: trace.Span = trace.INVALID_SPAN
    intake: Intake | None = None
    turn = 0
    end_time: int | None = None
    _has_prices: ClassVar[bool] = False
    _hold: Hold | None = None
    outcome: str | None = None
    outer_span: trace.Span | None = None
    sdk_marks: mark.Marks | None = None  # what the SDK has for its span, and has left us to write
    owns_span = _has_ended = False
    _attempt = 0
    _failure: tuple[BaseException, FailureRecord] | None = None

    def __init__(self, request: Request) -> None:
        self.request = request
        self.run = run_for_call(request)
        self.model = request.model
        self.started = monotonic()

    def admit(self) -> Steps[None]:
        # Before the SDK starts its span, the current one may be another library's for this call.
        self.outer_span = self.run.open_span("model")
        if self.request.is_async and not ModelCall._has_prices and current_task() is not None:
            # Reading the price list takes a fifth of a second, which an event loop cannot spare.
            ModelCall._has_prices = True
            yield off_loop(
                lambda: self.run.recorder.prices.knows(self.request.provider, self.model)
            )
        yield from self.check(reserve=True)
        self.run.last_call_began = time_ns()
        self._enter_run()

    def check(self, *, reserve: bool = False) -> Steps[None]:
        """The gate alone, for a request that another process may or may not go on to make."""
        run = self.run
        if run.root.stop is not None:
            raise run.stop_error()
        self.read()
        try:
            if run.overdue is not None or run.parent is not None:
                yield from settle_overdue(run)
            if run.limited and reserve:
                held = reservations.reserve(run, self.request, self._conversation)
                self._hold, self.turn = yield from held
            elif run.limited and (spent := run.check_budget(model_call=True)):
                run.halt_for_budget(spent)
            if run.root.stop is not None:
                raise run.stop_error()
        except BaseException:
            self._release()
            raise
        if not reserve:
            self._release()

    def read(self) -> None:
        try:
            if self.request.format is not None:
                self.intake = take_in(self.run, self.request, self.request.format)
        except Exception:
            report_fault("read a request")

    def begin(self, start_time: int | None = None, span: trace.Span | None = None) -> None:
        """In place of ``admit`` and ``start``, for a call that it is too late to refuse."""
        self._enter_run()
        self.start(span, start_time=start_time)

    def report(self, reply: Reply, *, start_time: int | None = None) -> None:
        """Record a call that is over."""
        self.begin(start_time)
        self.finish(reply)

    def start(self, span: trace.Span | None = None, *, start_time: int | None = None) -> None:
        """Add to the SDK's ``span`` or another library's if there is one, or else start ours."""
        self.started = monotonic()
        start_model_span(self, span, start_time)

    @property
    def recovers(self) -> bool:
        """Whether retries are ours to make. The SDK must then make none: there is one cap."""
        can_wait = not self.request.is_async or current_task() is not None  # not under trio
        return self.run.rules.recovery is not None and can_wait

    def recover(
        self, error: Exception, *, is_retryable: bool | None = None, max_retries: int | None = None
    ) -> Steps[bool]:
        """True if the request is to be sent again, to ``self.model``.

        ``is_retryable`` is the SDK's own view, which heeds what the server says.
        """
        run = self.run
        diagnosis = run.diagnose(error)
        record = self._record(error, diagnosis)
        self._attempt += 1
        fallback = run.rules.fallback_model
        setback = Setback(
            type="transient" if is_retryable else diagnosis.type,
            tool=None,
            attempt=self._attempt,
            can_retry=is_retryable is not False or diagnosis.type != "transient",
            has_fallback=fallback is not None
            and fallback != self.model
            and reservations.can_price(run, self.request.provider, fallback),
            retry_after=diagnosis.retry_after,
            max_retries=max_retries,
            error=error,
        )
        context = trace.set_span_in_context(self.span)
        paused = run.ledger.paused_seconds
        action = yield from recover(run, record, setback, context, incident=record.error_type)
        self.started += run.ledger.paused_seconds - paused  # waiting for a person is no latency
        if action == "fallback" and fallback is not None:
            self.model = fallback
        return action in ("retry", "fallback")

    def finish(self, reply: Reply, *, problem: tuple[str, str, str] | None = None) -> None:
        """``problem`` is the type, code and text of an error that came inside the reply."""
        self._end(reply, None, problem)

    def fail(self, error: BaseException, reply: Reply | None = None) -> None:
        """``reply`` is whatever had arrived, and been paid for, by then."""
        self._end(reply or Reply(), error, None)

    def _end(
        self, reply: Reply, error: BaseException | None, problem: tuple[str, str, str] | None
    ) -> None:
        with self.run.lock:
            if self._has_ended:
                return
            self._has_ended = True
        try:
            cost = self._account(reply)
            outcome, record = self._judge(reply, error, problem)
            self.outcome = outcome
            self.run.ending = outcome if record is not None else None
            record_model_call(self, reply, cost, record)
        except Exception:
            report_fault("record a reply")
        finally:
            self._release()
            if self.owns_span:
                self.span.end(self.end_time)
            self.run.close_call()

    @property
    def _conversation(self) -> Conversation | None:
        return None if self.intake is None else self.intake.conversation

    def _release(self) -> None:
        if self.intake is not None:
            self.intake.conversation.is_waiting = False
        if self._hold is not None:
            hold, self._hold = self._hold, None
            reservations.release(self.run, hold)

    def _enter_run(self) -> None:
        run = self.run
        run.provider = self.request.provider
        self.turn = self.turn or run.count_turn()
        run.open_call()

    def _account(self, reply: Reply) -> Cost | None:
        run, provider, usage = self.run, self.request.provider, reply.usage
        cost = None
        if usage is not None:
            names = [reply.model or self.model, self.model]
            if provider == "aws.bedrock":  # only the request says which region's price applies
                names.reverse()
            prices = run.recorder.prices
            cost = prices.cost(provider, names[0], usage) or prices.cost(provider, names[1], usage)
            run.add_usage(names[0], usage, cost, is_estimated=reply.is_estimated)
        if reply.id is not None:
            run.response_ids.append(reply.id)
        if reply.text and not reply.tool_uses and not run.output_is_set:
            run.output = reply.text
        if self.intake is not None and reply.message is not None:
            conversation, total = self.intake.conversation, 0.0 if cost is None else cost.total
            with run.lock:
                conversation.reply, conversation.reply_cost = reply, total
                conversation.context_tokens = usage.input + usage.output if usage else 0
                conversation.detector.new_turn()
                for use in reply.tool_uses:
                    share = total / len(reply.tool_uses)
                    run.conversations.expect(Asked(use, conversation, self.turn, time_ns(), share))
        return cost

    def _judge(
        self, reply: Reply, error: BaseException | None, problem: tuple[str, str, str] | None
    ) -> tuple[str | None, FailureRecord | None]:
        if isinstance(error, Exception):
            return "failed", self._record(error, self.run.diagnose(error))
        if error is not None:
            return "cancelled", None
        if problem is not None:
            kind, code, text = problem
            return "failed", self._fail(kind, f"broke off with {code}", code, text)
        if (why := reply.finish_reason) in mark.BAD_ENDINGS:
            kind = mark.ending_failure_type(why)
            return mark.BAD_ENDINGS[why], self._fail(kind, f"ended with {why}", why, "")
        return "unfinished" if reply.is_partial else None, None

    def _record(self, error: Exception, diagnosis: Diagnosis) -> FailureRecord:
        if self._failure is None or self._failure[0] is not error:
            name = type(error).__name__
            status = f" (HTTP {diagnosis.status})" if diagnosis.status else ""
            what = f"failed with {name}{status}"
            self._failure = (error, self._fail(diagnosis.type, what, name, describe_error(error)))
        return self._failure[1]

    def _fail(self, kind: str, what: str, code: str, text: str) -> FailureRecord:
        reason = f"The call to {self.model} {what}."
        return self.run.fail(kind, reason, code, message=text, conversation=self._conversation)
