"""The start and end of a run, and its span."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.context import Context

from spanbrake.guard.budget import Limits
from spanbrake.guard.failures import FailureRecord, Stopped, describe_error
from spanbrake.runtime import hooks, pause, place
from spanbrake.runtime.handoffs import Handoffs
from spanbrake.runtime.run import Rules, RunState
from spanbrake.runtime.steps import Steps, off_loop
from spanbrake.tracing import marks as mark
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import to_text
from spanbrake_exporter.faults import report_fault


class Identity(NamedTuple):
    name: str
    goal: str | None = None
    version: str | None = None
    metadata: Mapping[str, Any] | None = None
    resume: str | None = None


class Lifetime:
    def __init__(
        self, identity: Identity, parent: RunState | None, rules: Rules, limits: Limits | None
    ) -> None:
        hooks.install()
        self._identity = identity
        self.run = RunState(identity.name, parent, rules, limits, identity.resume)
        self.run.is_resumed = identity.resume is not None
        self._started = monotonic()
        self._handoffs: Handoffs | None = None
        self._record: FailureRecord | None = None
        self._is_own_failure = self._owns_span = False

    def begin(
        self,
        context: Context | None = None,
        *,
        start_time: int | None = None,
        span: trace.Span | None = None,
    ) -> Steps[place.Place]:
        """Start the span, or add to a framework's. Returns where the run's code is to run."""
        run, identity, call = self.run, self._identity, place.current_call.get()
        links = []
        if identity.resume is not None and run.setup.pipeline is not None:
            links = yield off_loop(self._links_to_first_trace)
        marks = {attr.OPERATION: "invoke_agent", **run.labels}
        if run.parent is None:
            marks[attr.ROOT] = True
        elif call is None:  # inside a tool, that tool is the parent's step
            with run.lock:
                fresh = run.parent.conversations.latest.detector.fresh
                self._handoffs = run.parent.handoffs = run.parent.handoffs or Handoffs(fresh())
                self._handoffs.started(run)
        if identity.version is not None:
            marks[attr.AGENT_VERSION] = str(identity.version)
        if identity.metadata:
            marks.update(run.recorder.metadata(identity.metadata))
        name = f"invoke_agent {identity.name}"
        self._owns_span = span is None
        if span is None:
            span = run.setup.start_span(
                name, marks, context=context, links=links, start_time=start_time
            )
        else:
            span.set_attributes(marks)
        run.span = span
        run.trace_id = run.span.get_span_context().trace_id
        run.context = self.outside = otel_context.get_current() if context is None else context
        if run.span is not trace.INVALID_SPAN:
            run.context = trace.set_span_in_context(run.span, run.context)
        return run, call, run.context

    def saw(self, item: object) -> None:
        """What a generator yields is its own affair."""

    def end(
        self, error: BaseException | None, outcome: str | None = None, *, quietly: bool = False
    ) -> None:
        """Raises ``Stopped`` if the run was stopped and the application has not yet heard."""
        run, root = self.run, self.run.root
        if run.outcome != "running":
            return
        try:
            run.outcome, self._record = self._judge(error, outcome)
            if self._handoffs is not None and run.parent is not None:
                with run.lock:
                    self._handoffs.ended(run.parent, run, self._identity.goal)
        except Exception:
            report_fault("end a run")
        with run.lock:
            # A reply that is read after the scope is left still belongs in the totals.
            waits = run.open_calls > 0 and error is None and self._owns_span
            run.when_idle = self._end_span if waits else None
        if not waits:
            self._end_span()
        if error is None and root.stop is not None and not (root.stop_was_raised or quietly):
            raise run.stop_error()

    def _judge(
        self, error: BaseException | None, outcome: str | None
    ) -> tuple[str, FailureRecord | None]:
        run, root = self.run, self.run.root
        last = run.failures[-1] if run.failures else None
        if root.stop is not None:
            return root.stop_outcome, root.stop
        if isinstance(error, Stopped):
            return error.record.type, error.record
        if isinstance(error, Exception):
            name, message = type(error).__name__, describe_error(error)
            if last is None or last.message != message:  # else a step has recorded this error
                reason = f"The agent {run.name} failed with {name}."
                last = run.fail(run.diagnose(error).type, reason, name, message=message)
                self._is_own_failure = True
            return "failed", last
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            return "cancelled", None
        ending = outcome or run.ending
        if ending not in (None, "completed"):
            return str(ending), None if ending in ("cancelled", "interrupted") else last
        is_clean = all(record.verdict is not None for record in run.failures) and run.rules.observe
        return "completed" if is_clean or last is None else "recovered", None

    def _end_span(self) -> None:
        run = self.run
        try:
            if run.ending and run.outcome in ("completed", "recovered"):  # it came late
                run.outcome, self._record = run.ending, run.failures[-1]
            if run.span.is_recording():
                self._write()
            if (meters := run.recorder.meters) is not None:
                seconds = monotonic() - self._started - run.ledger.paused_seconds
                meters.run(run.name, run.outcome, seconds, is_root=run.parent is None)
        except Exception:
            report_fault("record a run")
        finally:
            if self._owns_span:
                run.span.end()

    def _write(self) -> None:
        run, record = self.run, self._record
        marks = {attr.RUN_OUTCOME: run.outcome, **mark.total_marks(run.ledger)}
        if run.worst is not None:
            marks.update(mark.loop_marks(run.worst, observed=run.rules.observe))
        for key, value in (
            (attr.PROVIDER, run.provider),
            (attr.RUN_FAILURES, run.failure_count),
            (attr.RUN_WARNINGS, run.warnings),
            (attr.RUN_RECOVERIES, run.recoveries),
            (attr.RUN_PAUSED_SECONDS, run.ledger.paused_seconds),
            (attr.BUDGET_SPENT, run.spent_limit),
        ):
            if value:
                marks[key] = value
        # A stop before a model call has no span of its own to hold its content.
        is_own = self._is_own_failure or (
            record is not None
            and record is run.root.stop
            and record.agent == run.name
            and (record.tool is None or record.tool.startswith("agent:"))
        )
        content = self._content() if run.recorder.wants_content(failed=False) else None
        run.recorder.write(run.span, marks, content, record, is_cause=is_own)

    def _content(self) -> mark.Marks:
        run, goal = self.run, self._identity.goal
        content: mark.Marks = {}
        if goal is None and run.opening is not None and run.opening_format is not None:
            content[attr.INPUT_MESSAGES] = [run.opening_format.to_genai(run.opening)]
        elif goal is not None:
            content[attr.INPUT_MESSAGES] = [_message("user", goal)]
        if run.output is not None:
            answer = {**_message("assistant", run.output), "finish_reason": "stop"}
            content[attr.OUTPUT_MESSAGES] = [answer]
        return content

    def _links_to_first_trace(self) -> list[trace.Link]:
        run = self.run
        try:
            origin = pause.approvals_of(run).origin(run.id or "", home=run.setup.home)
        except Exception:
            report_fault("find the trace that a run resumes")
            return []
        return [] if origin is None else [trace.Link(trace.SpanContext(*origin, is_remote=True))]


def _message(role: str, value: object) -> dict[str, Any]:
    text = value if isinstance(value, str) else to_text(value)
    return {"role": role, "parts": [{"type": "text", "content": text}]}
