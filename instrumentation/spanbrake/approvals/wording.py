"""A request in words.

A model wrote the arguments, so nothing in them may move a cursor, turn text round or pass for a
line of ours.
"""

import json
from datetime import datetime

from spanbrake.approvals.records import Request


def plain(value: object) -> str:
    """One line in which every character can be seen."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else json.dumps(char)[1:-1] for char in text)


def quoted(value: object) -> str:
    return plain(json.dumps(value, ensure_ascii=False))


def title(request: Request) -> str:
    agent = plain(request.agent or "An agent")
    if request.kind == "approval":
        return f"{agent} asks to run {plain(request.tool)}"
    return f"{agent} needs a decision" + (f" on {plain(request.tool)}" if request.tool else "")


def describe(request: Request, longest: int | None = None) -> str:
    return "\n".join([title(request), *facts(request, longest), standing(request)])


def facts(request: Request, longest: int | None = None) -> list[str]:
    """The lines that a person decides on. A value over ``longest`` is cut, and says so."""

    def fitted(value: object) -> str:
        text = quoted(value)
        if longest is None or len(text) <= longest:
            return text
        return f"{text[:longest]} [CUT: read it all with `spanbrake approvals show {request.id}`]"

    lines = []
    if request.ran_before:
        times = "once" if request.ran_before == 1 else f"{request.ran_before} times"
        lines.append(f"WARNING: this exact call ran before, or at least began to ({times}).")
    labelled = {
        "Failure": request.failure_type,
        "Reason": request.reason or None,
        "Error": None if request.detail is None else fitted(request.detail),
        "Turn": request.turn,
        "Cost so far": None if request.cost_usd is None else f"${request.cost_usd:.4f}",
        "Session": request.session_id,
        "Run": request.run_id,
        "Request": request.id,
    }
    lines += [f"  {plain(name)} = {fitted(value)}" for name, value in request.shown.items()]
    return lines + [f"{name}: {plain(v)}" for name, v in labelled.items() if v is not None]


def standing(request: Request) -> str:
    if request.state == "pending":
        return f"Answer {either(request.choices)} by {_when(request.expires_at)}."
    if request.state == "timeout":
        return f"Timed out at {_when(request.expires_at)}, which means no."
    if request.state == "channel_failed":
        return "No channel reached a person, which means no."
    by = f" by {plain(request.by)}" if request.by else ""
    note = f" Note: {quoted(request.note)}" if request.note else ""
    return f"Decided: {request.choice}{by} at {_when(request.decided_at)}.{note}"


def either(words: tuple[str, ...]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _when(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"
