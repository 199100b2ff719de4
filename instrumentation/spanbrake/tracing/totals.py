"""What the spans beneath a span add up to."""

from __future__ import annotations

from dataclasses import dataclass, field

from spanbrake.guard.budget import Ledger
from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import Verdict
from spanbrake.tracing.dialects import Step
from spanbrake.tracing.marks import worse


@dataclass(slots=True)
class Totals:
    ledger: Ledger = field(default_factory=lambda: Ledger("", None))
    worst: Verdict | None = None
    failures: int = 0
    last_failure: FailureRecord | None = None
    # These three climb no further than the next step.
    has_model_call: bool = False
    tool: tuple[str | None, str | None] | None = None  # the name and call id of the latest
    inner_failure: tuple[str, str] | None = None

    def add(self, call: Step, cost_usd: float | None) -> None:
        if call.kind == "tool":
            self.ledger.tool_calls += 1
            return
        self.ledger.turns += 1
        if (usage := call.usage) is not None:
            self.ledger.add(call.name or "?", cost_usd, usage.input, usage.output, usage.cache_read)

    def holds(self, call: Step) -> bool:
        """Whether a span right beneath this call's span is for the same call."""
        if call.kind == "model":
            return self.has_model_call
        if self.tool is None or self.tool[0] != call.name:
            return False
        return call.id is not None and self.tool[1] in (None, call.id)

    def complete(self, step: Step) -> None:
        if step.kind == "tool" and step.error_type is None and self.inner_failure is not None:
            step.error_type, step.error_message = self.inner_failure

    def pass_through(self, step: Step) -> None:
        self.has_model_call = step.kind == "model"
        self.tool = (step.name, step.id) if step.kind == "tool" else None
        self.inner_failure = None

    def merge(self, other: Totals) -> None:
        mine, theirs = self.ledger, other.ledger
        mine.cost_usd += theirs.cost_usd
        mine.input_tokens += theirs.input_tokens
        mine.output_tokens += theirs.output_tokens
        mine.cache_read_tokens += theirs.cache_read_tokens
        mine.turns += theirs.turns
        mine.tool_calls += theirs.tool_calls
        mine.unpriced_model = mine.unpriced_model or theirs.unpriced_model
        self.worst = worse(self.worst, other.worst)
        self.failures += other.failures
        self.last_failure = other.last_failure or self.last_failure
        self.has_model_call |= other.has_model_call
        self.tool = other.tool or self.tool
        self.inner_failure = other.inner_failure or self.inner_failure
