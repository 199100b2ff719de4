"""Runs as the terminal shows them."""

from collections.abc import Iterator

from rich.text import Text

from spanbrake.console.analysis.cost import largest
from spanbrake.console.analysis.run import Explanation, notable_steps
from spanbrake.console.analysis.timing import TIME_LABELS
from spanbrake.console.analysis.tree import Node, tone_of
from spanbrake.console.terminal import Cell, say, styled, table
from spanbrake.console.text import Currency, duration, local_time, percent, plural, shorten, size
from spanbrake_exporter import attributes as attr

_TONES = {"good": "green", "note": "cyan", "warn": "yellow", "bad": "red"}
_KINDS = {"agent": "bold magenta", "model": "blue", "tool": "cyan", "other": "dim"}
_ENDS, _DEEPEST = 25, 20


def short_id(run_id: str) -> str:
    return run_id[:12]


def name_cell(name: str) -> str:
    return shorten(name, 48)


def outcome_cell(outcome: str) -> Text:
    return styled(name_cell(outcome), _TONES[tone_of(outcome)])


def marks_cell(node: Node) -> Text:
    return Text(", ").join(styled(shorten(text, 80), _TONES[tone]) for tone, text in node.marks)


def footnote(*sentences: str) -> None:
    if text := " ".join(filter(None, sentences)):
        say()
        say(styled(text, "dim"))


def print_tree(found: Explanation, currency: Currency, *, whole: bool = False) -> None:
    """A run's heading and its steps. Unless ``whole``, the middle of a long run is left out."""
    run = found.run
    version = f" {name_cell(run.version)}" if run.version else ""
    title = styled(name_cell(run.agent) + version, "bold")
    say(title, "  ", outcome_cell(run.outcome), "  ", styled(f"run {run.id}", "dim"))
    facts = [
        currency.format(run.cost_usd, run.cost_incomplete),
        plural(run.turns, "turn"),
        plural(run.tool_calls, "tool call"),
        duration(run.seconds),
        local_time(run.start_ns),
        name_cell(run.environment),
        run.session and f"session {name_cell(run.session)}",
    ]
    say(" · ".join(filter(None, facts)))
    say()
    headers = ["STEP", ">TURN", ">TIME", ">IN", ">CACHED", ">OUT", ">COST", ""]
    table(headers, _rows(found, currency, whole))


def print_findings(found: Explanation) -> None:
    if found.findings:
        _heading("Findings")
        for finding in found.findings:
            say("  • ", shorten(finding.text, 600))


def print_breakdown(found: Explanation, currency: Currency) -> None:
    run = found.run
    for title, parts, fewest in (
        ("Cost by cause", found.by_cause, 1),
        ("Cost by model", found.by_model, 2),
        ("Cost by agent", found.by_agent, 2),
    ):
        if len(parts) >= fewest:
            _heading(title)
            rows = [
                [currency.format(cost), *_share(cost, run.cost_usd), shorten(label, 64)]
                for label, cost in largest(parts)
            ]
            table([">", ">", "", ""], rows, indent=2)
    timing = found.timing
    if timing.seconds and run.seconds:
        labels = dict(TIME_LABELS)
        if timing.first_token_seconds is not None:
            labels["model"] += (
                f" (first token after {duration(timing.first_token_seconds)}, median)"
            )
        _heading("Time")
        rows = [
            [duration(s), *_share(s, run.seconds), labels[k]] for k, s in timing.seconds.items()
        ]
        table([">", ">", "", ""], rows, indent=2)


def _heading(title: str) -> None:
    say()
    say(styled(title, "bold"))


def _share(part: float, whole: float) -> tuple[Cell, Cell]:
    share = min(1.0, part / whole) if whole else 0.0
    return percent(share), styled("▇" * round(share * 16), "blue")


def _rows(found: Explanation, currency: Currency, whole: bool) -> Iterator[list[Cell]]:
    nodes = found.nodes
    turns = {turn.span_id: turn for turn in found.turns}
    shown = set(nodes) if whole or len(nodes) <= 3 * _ENDS else notable_steps(found, _ENDS)
    rails: dict[Node | None, str] = {}
    skipped = 0
    for node in nodes:
        if node not in shown:
            skipped += 1
            continue
        branch = rail = ""
        if parent := node.parent:
            last = node is parent.children[-1]
            branch = rails[parent] + ("└─ " if last else "├─ ")
            rail = (rails[parent] + ("   " if last else "│  "))[-3 * _DEEPEST :]
        rails[node] = rail
        if skipped:
            yield [styled(f"⋮  {plural(skipped, 'more step')} (--all)", "dim"), *[""] * 7]
            skipped = 0
        span, marks = node.span, marks_cell(node)
        usage = ["", "", ""]
        if (turn := turns.get(span.id)) and turn.input_tokens:
            cached = percent(turn.cache_hit_ratio) if found.run.cache_read_tokens else ""
            usage = [f"{turn.input_tokens:,}", cached, f"{turn.output_tokens:,}"]
        if turn and turn.cache_break:
            broke = styled(turn.cache_break.mark, "yellow")
            marks = Text(", ").join(filter(None, (marks, broke)))
        if not marks and (returned := span.count(attr.TOOL_RESULT_BYTES)) >= 1000:
            marks = styled(f"returned {size(returned)}", "dim")
        label = styled(name_cell(node.label), _KINDS.get(node.kind, "yellow"))
        yield [
            Text.assemble(styled(branch, "dim"), label),
            str(turn.number) if turn else "",
            duration(span.seconds),
            *usage,
            currency.format(node.cost_usd, node.unpriced) if node.cost_usd or node.unpriced else "",
            marks,
        ]
