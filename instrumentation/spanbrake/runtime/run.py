"""One agent's run: its totals, its failures and its stop."""

from __future__ import annotations

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import orjson
from opentelemetry import baggage, trace
from opentelemetry.context import Context

from spanbrake.guard.budget import Ledger, Limits, Spent
from spanbrake.guard.classify import Diagnosis, classify
from spanbrake.guard.failures import FailureRecord, Stopped, exception_for
from spanbrake.guard.loops import LoopDetector, Verdict
from spanbrake.guard.policy import Gate
from spanbrake.guard.recovery import RecoveryPolicy
from spanbrake.runtime import state
from spanbrake.runtime.arguments import InvalidToolCall
from spanbrake.runtime.conversation import Conversation, Conversations
from spanbrake.runtime.exchange import Format
from spanbrake.runtime.session import budget_lock, current_session
from spanbrake.tracing import marks as mark
from spanbrake.tracing.dialects import Kind, Step, open_span_of
from spanbrake.tracing.prices import Cost
from spanbrake.tracing.usage import Usage
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import to_text
from spanbrake_exporter.faults import report_fault

if TYPE_CHECKING:
    from spanbrake.approvals import Approvals
    from spanbrake.runtime.handoffs import Handoffs

MOST_FAILURES_KEPT = 1000


@dataclass(frozen=True, slots=True)
class Rules:
    """How a run is guarded. A sub-agent has its parent's, but for those that it sets itself."""

    observe: bool = False
    loops: LoopDetector | None = None
    gates: tuple[Gate, ...] = ()
    recovery: RecoveryPolicy | None = None
    fallback_model: str | None = None
    escalate: bool = False
    approvals: Approvals | None = None
    on_failure: Callable[[FailureRecord], object] | None = None


class RunState:
    """The state behind ``agent()``. With no name it is ambient: it follows calls that are made
    outside any agent, has no span, and only marks what it finds."""

    # Most runs never change these, and starting a run is on the hot path.
    span: trace.Span = trace.INVALID_SPAN
    context: Context | None = None
    way_out: Context | None = None  # set if the scope could not be left where it was entered
    outcome = "running"
    ending: str | None = None  # how the last model call went, unless well
    output: Any = None
    provider: str | None = None
    turn = failure_count = warnings = recoveries = open_calls = 0
    worst: Verdict | None = None
    spent_limit: str | None = None
    overdue: FailureRecord | None = None  # a loop that was seen too late to refuse the call
    stop: FailureRecord | None = None  # on the root, for the whole tree
    stop_outcome = ""
    stop_was_raised = stop_was_answered = is_resumed = output_is_set = False
    loop_question: list[str] | None = None  # gets the answer, while a person is being asked
    handoffs: Handoffs | None = None
    opening: object = None  # the first request's last message
    opening_format: Format | None = None
    digest = 0  # of every call and result so far
    trace_id = 0
    last_call_began = 0
    when_idle: Callable[[], None] | None = None

    def __init__(
        self,
        name: str | None,
        parent: RunState | None,
        rules: Rules,
        limits: Limits | None = None,
        id: str | None = None,
    ) -> None:
        self.name = name
        self.is_ambient = name is None
        self.parent = parent
        self.rules = rules
        self.setup = setup = state.current
        if setup.must_look:
            state.look_for_providers()
        self.recorder = setup.recorder
        self.session = session = current_session()
        self.ledger = ledger = Ledger(f"The agent {name}", limits)
        self.conversations = Conversations(rules.loops or setup.recorder.loops)
        self.failures: deque[FailureRecord] = deque(maxlen=MOST_FAILURES_KEPT)
        self.response_ids: deque[str] = deque(maxlen=64)
        self.incidents: dict[object, int] = {}
        self.labels: dict[str, Any] = {attr.ENVIRONMENT: setup.recorder.environment}
        self.ledgers: tuple[Ledger, ...] = (ledger,)
        # Each ledger that has limits, and whether they are enforced or only marked.
        self.limited: tuple[tuple[Ledger, bool], ...] = ()
        if limits is not None:
            self.limited = ((ledger, not rules.observe),)
        shared = session and session.ledger
        if parent is None:
            self._above: tuple[RunState, ...] = ()
            self.lock: threading.RLock = budget_lock if shared else threading.RLock()
            self.id: str | None = id or (None if name is None else os.urandom(8).hex())
            self.salt: bytes = b""
        else:
            self._above = parent.lineage()
            self.lock, self.id = parent.lock, parent.id
            self.labels.update(parent.labels)
            self.ledgers += parent.ledgers
            self.limited += parent.limited
        if shared and shared not in self.ledgers:
            observes = state.operator_forbids_stops() if name is None else rules.observe
            self.ledgers += (shared,)
            self.limited += ((shared, not observes),)
        self._label()

    def _label(self) -> None:
        labels = self.labels
        if self.session is not None:
            labels.update(self.session.labels)
        for key in self.setup.baggage:
            if (value := baggage.get_baggage(key)) is not None:
                labels[attr.METADATA_PREFIX + key] = str(value)
        if self.name is not None:
            labels[attr.RUN_ID] = self.id
            labels[attr.RUN_NAME] = self.root.name
            labels[attr.AGENT_NAME] = self.name

    @property
    def root(self) -> RunState:
        return self._above[-1] if self._above else self

    def open_span(self, kind: Kind, name: str | None = None) -> trace.Span | None:
        """The span that another library has open for the call that is about to start."""
        pipeline = self.setup.pipeline
        if pipeline is None or not pipeline.is_shared or trace.get_current_span() is self.span:
            return None
        return open_span_of(kind, name)

    def lineage(self) -> tuple[RunState, ...]:
        """This run and those that it is part of, from the inside out."""
        return (self, *self._above)

    def fingerprint(self, data: bytes) -> str:
        """Equal for equal data within one run, and of no use for guessing the data."""
        root = self.root
        root.salt = root.salt or os.urandom(16)
        return f"{hash(root.salt + data) & 0xFFFFFFFFFFFFFFFF:016x}"

    def add_usage(
        self, model: str, usage: Usage, cost: Cost | None, *, is_estimated: bool = False
    ) -> None:
        total = None if cost is None else cost.total
        with self.lock:
            for ledger in self.ledgers:
                ledger.add(model, total, usage.input, usage.output, usage.cache_read)
                ledger.is_estimated |= is_estimated

    def count_turn(self) -> int:
        with self.lock:
            for ledger in self.ledgers:
                ledger.turns += 1
            self.turn += 1
            return self.turn

    def open_call(self) -> None:
        """A model call is in flight, so the run's span must wait for it."""
        with self.lock:
            for run in self.lineage():
                run.open_calls += 1

    def close_call(self) -> None:
        for run in self.lineage():
            with run.lock:
                run.open_calls -= 1
                if run.open_calls or run.when_idle is None:
                    continue
                finish, run.when_idle = run.when_idle, None
            finish()

    def has_counted(self, response_id: str | None, *, since: int | None) -> bool:
        """Whether a hook on the SDK saw the model call that a framework or a span now reports.

        Where the report has no id, it did if it saw any call begin ``since`` that one began.
        """
        if response_id in self.response_ids:
            return True
        return since is not None and self.last_call_began >= since

    def check_budget(self, *, model_call: bool, unpriced_model: str | None = None) -> Spent | None:
        """The enforced limit that forbids the next call, if any. The caller locks."""
        for ledger, is_enforced in self.limited:
            spent = ledger.spent(model_call=model_call, unpriced_model=unpriced_model)
            if spent is not None:
                for run in self.lineage():
                    run.spent_limit = run.spent_limit or spent.limit
                if is_enforced:
                    return spent
        return None

    def pause(self) -> None:
        """Stop the clocks, until ``resume``: waiting for a person is not the agent's time."""
        with self.lock:
            for ledger in self.ledgers:
                ledger.pause()

    def resume(self) -> None:
        with self.lock:
            for ledger in self.ledgers:
                ledger.resume()

    @property
    def seconds_left(self) -> float:
        enforced = (ledger.seconds_left for ledger, is_enforced in self.limited if is_enforced)
        return min(enforced, default=math.inf)

    def note_verdict(self, verdict: Verdict) -> None:
        if verdict.action == "allow" and verdict.count <= (self.worst.count if self.worst else 0):
            return
        for run in self.lineage():
            run.worst = mark.worse(run.worst, verdict)
            run.warnings += verdict.action == "warn"
        if verdict.action != "allow" and (meters := self.recorder.meters) is not None:
            meters.loop(self.name, verdict.kind, verdict.action)

    def is_new_incident(self, key: object) -> bool:
        return self.count_incident(key) == 1

    def count_incident(self, key: object) -> int:
        if len(self.incidents) >= MOST_FAILURES_KEPT and key not in self.incidents:
            self.incidents.pop(next(iter(self.incidents)), None)
        count = self.incidents[key] = self.incidents.get(key, 0) + 1
        return count

    def diagnose(self, error: BaseException) -> Diagnosis:
        return classify(error, (*self.setup.failure_rules, _own_errors))

    def fail(self, type: str, reason: str, error_type: str, **details: Any) -> FailureRecord:
        """Make the record of a failure, keep it, and tell the application."""
        record = self._keep(type, reason, error_type, **details)
        self.recorder.announce(record, self.rules.on_failure)
        return record

    def _keep(
        self,
        type: str,
        reason: str,
        error_type: str,
        *,
        tool: str | None = None,
        message: str = "",
        input: object = None,
        verdict: Verdict | None = None,
        conversation: Conversation | None = None,
    ) -> FailureRecord:
        trace_id = self.trace_id or trace.get_current_span().get_span_context().trace_id
        snapshot, context = None, tuple[str, ...]()
        try:
            snapshot = None if input is None else orjson.loads(to_text([input]))[0]
            context = (conversation or self.conversations.latest).summary()
        except Exception:  # a malformed message is often the very cause of the failure
            report_fault("sum up what led to a failure")
        record = FailureRecord(
            type=type,
            reason=reason,
            error_type=error_type,
            tool=tool,
            message=message,
            input=snapshot,
            context=context,
            turn=self.turn,
            cost_usd=self.root.ledger.cost_usd,
            agent=self.name,
            run_id=self.id,
            session_id=None if self.session is None else self.session.id,
            trace_id=f"{trace_id:032x}" if trace_id else None,
            verdict=verdict,
        )
        with self.lock:
            for run in self.lineage():
                run.failures.append(record)
                run.failure_count += 1
        return record

    def fail_loop(self, verdict: Verdict, **details: Any) -> FailureRecord:
        return self.fail(
            "loop",
            verdict.reason,
            "LoopDetected",
            message=verdict.reason,
            verdict=verdict,
            **details,
        )

    def halt(self, record: FailureRecord, outcome: str | None = None) -> None:
        """Stop the whole tree for good. Runners swallow a tool's exception and go on, so it is
        every later call that has to refuse."""
        root = self.root
        with self.lock:
            if root.stop is None:
                root.stop, root.stop_outcome = record, outcome or record.type

    def halt_for_budget(self, spent: Spent, **details: Any) -> None:
        with self.lock:  # every parallel call arrives here at once, and one record is enough
            if self.root.stop is not None:
                return
            reason = spent.reason
            record = self._keep("budget", reason, "BudgetExceeded", message=reason, **details)
            self.halt(record, "turn_limit" if spent.limit == "max_turns" else "budget")
        self.recorder.announce(record, self.rules.on_failure)

    def stop_error(self) -> Stopped:
        """The exception for a stopped run, on its way to the application."""
        root = self.root
        assert root.stop is not None
        root.stop_was_raised = True
        return exception_for(root.stop)

    def absorb(self, span: trace.Span, step: Step, cost: Cost | None) -> None:
        from spanbrake.runtime.foreign import absorb  # it builds on this module

        absorb(self, span, step, cost)


def _own_errors(error: BaseException) -> str | None:
    return "schema" if isinstance(error, InvalidToolCall) else None
