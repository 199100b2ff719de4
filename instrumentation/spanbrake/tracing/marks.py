"""Verdicts and failure records as span attributes, the same for the guard and the processor."""

from __future__ import annotations

from typing import Any

from spanbrake.guard.budget import Ledger
from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import Verdict
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import Scrubber

type Marks = dict[str, Any]

_SEVERITY = {"allow": 0, "warn": 1, "stop": 2}

FINAL_ANSWERS = frozenset({"end_turn", "stop", "stop_sequence"})
# How a reply that is no clean success ends, by the finish reasons of the providers.
BAD_ENDINGS = {
    "max_tokens": "truncated",
    "model_context_window_exceeded": "truncated",
    "server_timeout": "truncated",
    "length": "truncated",
    "refusal": "refused",
    "content_filter": "refused",
    "schema_enforcement_failed": "failed",
}


def ending_failure_type(finish_reason: str) -> str:
    kinds = {"schema_enforcement_failed": "schema", "server_timeout": "transient"}
    return kinds.get(finish_reason, "permanent")


def worse(first: Verdict | None, second: Verdict | None) -> Verdict | None:
    if first is None or second is None:
        return first or second
    return max(first, second, key=lambda verdict: (_SEVERITY[verdict.action], verdict.count))


def loop_marks(verdict: Verdict, *, observed: bool) -> Marks:
    if verdict.action == "allow":
        return {attr.LOOP_COUNT: verdict.count}
    marks = {
        attr.LOOP_COUNT: verdict.count,
        attr.LOOP_KIND: verdict.kind,
        attr.LOOP_ACTION: verdict.action,
        attr.LOOP_STEPS: verdict.steps,
        attr.LOOP_COST: verdict.cost_usd,
    }
    if observed:
        marks[attr.LOOP_OBSERVED] = True
    return marks


def failure_marks(record: FailureRecord) -> Marks:
    """The part of a record that holds no content."""
    marks = {
        attr.FAILURE_TYPE: record.type,
        attr.FAILURE_ID: record.id,
        attr.FAILURE_REASON: record.reason,
        attr.FAILURE_ERROR: record.error_type,
        attr.FAILURE_TURN: record.turn,
        attr.FAILURE_COST: record.cost_usd,
        attr.FAILURE_TIME: record.time.isoformat(),
    }
    if record.tool is not None:
        marks[attr.FAILURE_TOOL] = record.tool
    return marks


def failure_content(record: FailureRecord, scrubber: Scrubber, limit: int) -> Marks:
    content: Marks = {}
    if record.message:
        content[attr.FAILURE_MESSAGE] = scrubber.text(record.message, limit)
    if record.input is not None:
        content[attr.FAILURE_INPUT] = scrubber.json(record.input, limit)
    if record.context:
        content[attr.FAILURE_CONTEXT] = scrubber.json(list(record.context), limit)
    return content


def total_marks(ledger: Ledger) -> Marks:
    """An agent's totals, under names of their own so that no sum over spans counts them twice."""
    marks: Marks = {
        attr.RUN_COST: ledger.cost_usd,
        attr.RUN_TURNS: ledger.turns,
        attr.RUN_TOOL_CALLS: ledger.tool_calls,
        attr.RUN_INPUT_TOKENS: ledger.input_tokens,
        attr.RUN_OUTPUT_TOKENS: ledger.output_tokens,
    }
    if ledger.input_tokens:
        marks[attr.RUN_CACHE_HIT_RATIO] = ledger.cache_read_tokens / ledger.input_tokens
    if not ledger.cost_is_complete:
        marks[attr.RUN_COST_INCOMPLETE] = True
    return marks
