"""What the page shows of one run. Figures are put into words here, as for the terminal."""

import json
from typing import Any

from spanbrake.console.analysis.cost import Part, Turn, largest
from spanbrake.console.analysis.run import Explanation, Finding, notable_steps, turn_name
from spanbrake.console.analysis.timing import TIME_LABELS
from spanbrake.console.analysis.tree import Node, tone_of
from spanbrake.console.text import (
    Currency,
    duration,
    inert,
    local_time,
    percent,
    plural,
    shorten,
    size,
)
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.content import Scrubber, parse_structure
from spanbrake_exporter.store import Run

_MOST_STEPS, _MOST_SERIES = 1500, 5
_LONGEST_VALUE, _SHORT_VALUE, _TEXT_PER_RUN = 20_000, 300, 1_000_000  # characters
_FINDINGS = {
    "loop": ("bad", "Loop"),
    "failure": ("bad", "Failure"),
    "large_result": ("warn", "Costly result"),
    "cache_break": ("warn", "Cache break"),
    "no_cache": ("warn", "No cache"),
    "cpu_bound": ("note", "CPU-bound"),
    "waiting": ("note", "I/O-bound"),
    "slow_tool": ("note", "Slow tool"),
    "cacheable": ("note", "Cacheable"),
    "unpriced": ("warn", "Unpriced"),
}
_CONTENT = {
    attr.FAILURE_REASON: "Failure",
    attr.FAILURE_MESSAGE: "Error message",
    attr.FAILURE_INPUT: "Input at the failure",
    attr.FAILURE_CONTEXT: "Last messages",
    attr.SYSTEM_INSTRUCTIONS: "System prompt",
    attr.INPUT_MESSAGES: "Input",
    attr.OUTPUT_MESSAGES: "Output",
    attr.TOOL_ARGUMENTS: "Arguments",
    attr.TOOL_RESULT: "Result",
}


def name(text: str, most: int = 120) -> str:
    return inert(shorten(text, most))


def listing(run: Run, currency: Currency) -> dict[str, Any]:
    """A row of the run list. A pair is what is shown and what it is sorted by."""
    tokens = run.input_tokens + run.output_tokens
    return {
        "id": run.id,
        "trace": run.trace_id,
        "agent": name(run.agent),
        "version": name(run.version),
        "environment": name(run.environment),
        "session": name(run.session),
        "user": name(run.user),
        "outcome": name(run.outcome),
        "tone": tone_of(run.outcome),
        "started": [local_time(run.start_ns), run.start_ns / 1e6],
        "turns": [f"{run.turns:,}", run.turns],
        "tools": [f"{run.tool_calls:,}", run.tool_calls],
        "tokens": [f"{tokens:,}", tokens],
        "cost": [currency.format(run.cost_usd, run.cost_incomplete), run.cost_usd],
        "time": [duration(run.seconds), run.seconds],
        "cached": percent(run.cache_read_tokens / run.input_tokens if run.input_tokens else None),
    }


def finding_row(finding: Finding) -> dict[str, Any]:
    tone, title = _FINDINGS[finding.kind]
    return {"tone": tone, "title": title, "text": name(finding.text, 600), "span": finding.span_id}


def cost_bars(parts: list[Part], currency: Currency) -> list[list[Any]]:
    """Label, amount, share in words and share, for the largest parts and the rest together."""
    total = sum(part.cost_usd for part in parts)
    return [
        _bar(name(label), currency.format(cost), cost / total) for label, cost in largest(parts)
    ]


def _bar(label: str, amount: str, share: float) -> list[Any]:
    return [label, amount, percent(share), round(share, 4)]


def detail(found: Explanation, currency: Currency) -> dict[str, Any]:
    run, timing = found.run, found.timing
    nodes = found.nodes
    if len(nodes) > _MOST_STEPS:
        kept = notable_steps(found, _MOST_STEPS // 3)
        nodes = [node for node in nodes if node in kept]
    steps = _Steps(found, currency)
    left_out = len(found.nodes) - len(nodes)
    note = f"{plural(left_out, 'step')} in the middle of this run left out. " if left_out else ""
    rows = [steps.row(node) for node in nodes]
    first_token = timing.first_token_seconds
    return {
        "findings": [finding_row(finding) for finding in found.findings],
        "ticks": [duration(run.seconds * n / 4) if n else "0" for n in range(4)],
        "keys": list(steps.keys),
        "steps": rows,
        "leftOut": note and f"{note}`spanbrake show {name(run.id)} --json` has everything.",
        "byTurn": _by_turn(found, currency),
        "byCause": cost_bars(found.by_cause, currency),
        "byModel": cost_bars(found.by_model, currency),
        "byAgent": cost_bars(found.by_agent, currency),
        "time": [
            _bar(TIME_LABELS[key], duration(seconds), seconds / sum(timing.seconds.values()))
            for key, seconds in timing.seconds.items()
        ],
        "firstToken": None if first_token is None else duration(first_token),
    }


def _by_turn(found: Explanation, currency: Currency) -> dict[str, Any]:
    labels = [part.label for part in found.by_cause if part.kind != "unknown"][:_MOST_SERIES]
    series = {label: [0.0] * len(found.turns) for label in [*labels, "the rest"]}
    for index, turn in enumerate(found.turns):
        for part in turn.causes:
            series.get(part.label, series["the rest"])[index] += part.cost_usd * currency.factor
    return {
        "labels": [name(turn_name(turn, found.run), 40) for turn in found.turns],
        "spans": [turn.span_id for turn in found.turns],
        "cached": [turn.cache_hit_ratio and round(turn.cache_hit_ratio, 3) for turn in found.turns],
        "series": [
            [name(label, 60), [round(cost, 7) for cost in costs]]
            for label, costs in series.items()
            if any(costs)
        ],
    }


class _Steps:
    """Rows of the waterfall. Attribute names are numbered, as they are most of a span's bytes."""

    def __init__(self, found: Explanation, currency: Currency) -> None:
        self.keys: dict[str, int] = {}
        self._run, self._currency = found.run, currency
        self._turns = {turn.span_id: turn for turn in found.turns}
        self._text_left = _TEXT_PER_RUN

    def row(self, node: Node) -> dict[str, Any]:
        span, run = node.span, self._run
        turn = self._turns.get(span.id)
        length = max(1, run.end_ns - run.start_ns)
        priced = node.cost_usd or node.unpriced
        marks = [(tone, name(text)) for tone, text in node.marks]
        if turn and turn.cache_break:
            marks.append(("warn", name(turn.cache_break.mark)))
        values = {**span.attributes, "status": span.status_message, "events": span.events}
        return {
            "id": span.id,
            "kind": node.kind,
            "label": name(node.label),
            "turn": f"turn {turn.number}" if turn else "",
            "depth": node.depth,
            "from": round(min(1, max(0, (span.start_ns - run.start_ns) / length)), 5),
            "to": round(min(1, max(0, (span.end_ns - run.start_ns) / length)), 5),
            "time": duration(span.seconds),
            "cost": self._currency.format(node.cost_usd, node.unpriced) if priced else "",
            "marks": marks,
            "facts": [(label, value) for label, value in self._facts(node, turn).items() if value],
            "causes": cost_bars(turn.causes, self._currency) if turn else [],
            "content": [
                (title, self._text(values.pop(key)))
                for key, title in _CONTENT.items()
                if key in values
            ],
            "attributes": [
                (self.keys.setdefault(name(key), len(self.keys)), self._text(value))
                for key, value in sorted(values.items())
                if value not in ("", [])
            ],
        }

    def _facts(self, node: Node, turn: Turn | None) -> dict[str, Any]:
        span = node.span
        since_start = max(0, span.start_ns - self._run.start_ns) / 1e9
        facts: dict[str, Any] = {"Starts at": duration(since_start)}
        for label, key in (
            ("First token", attr.TIME_TO_FIRST_CHUNK),
            ("CPU time", attr.TOOL_CPU_SECONDS),
        ):
            facts[label] = key in span.attributes and duration(span.number(key))
        if attr.TOOL_RESULT_BYTES in span.attributes:
            facts["Result size"] = size(span.number(attr.TOOL_RESULT_BYTES))
        if turn:
            facts["Tokens in"] = f"{turn.input_tokens:,}"
            facts["From cache"] = percent(turn.cache_hit_ratio)
            facts["Tokens out"] = f"{turn.output_tokens:,}"
        return facts

    def _text(self, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) <= _SHORT_VALUE:
            return text
        most = _LONGEST_VALUE if self._text_left > 0 else _SHORT_VALUE
        self._text_left -= min(most, len(text))
        if len(text) <= most:
            return text
        if (structure := parse_structure(text)) is not None:
            return Scrubber().json(structure, most)  # still JSON, so messages show as messages
        return f"{text[:most]}… ({len(text) - most:,} more characters in `show --json`)"
