"""The live report, and the approvals that wait on it."""

from html import escape
from pathlib import Path
from urllib.parse import quote

from spanbrake import approvals
from spanbrake.approvals import wording
from spanbrake.console.report import Section, build_page
from spanbrake_exporter.store import Filters, Reader

_MOST_SHOWN = 100


def report(home: Path, filters: Filters) -> str:
    return build_page(Reader(home), filters, extra=_approvals(home))


def notice(text: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>spanbrake</title>'
        '<meta name="color-scheme" content="light dark">'
        f'<p role="status">{escape(text)}</p><p><a href="../">Back to the report</a></p></html>'
    )


def _approvals(home: Path) -> Section:
    try:
        requests = approvals.pending(home=home)
    except approvals.StoreError as error:
        return Section("Approvals", f"<p>{escape(str(error))}</p>")
    if not requests:
        return Section("Approvals", "<p>Nothing waits for a decision.</p>")
    cards = [_card(request) for request in requests[:_MOST_SHOWN]]
    if len(requests) > _MOST_SHOWN:
        cards.append(f"<p>These are the oldest {_MOST_SHOWN} of {len(requests):,}.</p>")
    return Section(f"Approvals ({len(requests):,})", "".join(cards))


def _card(request: approvals.Request) -> str:
    facts = "\n".join([*wording.facts(request), wording.standing(request)])
    buttons = " ".join(
        f'<button name="choice" value="{escape(choice)}">{escape(choice.capitalize())}</button>'
        for choice in request.choices
    )
    # The note is a textarea because Enter in an input would press the first button: approve.
    return (
        f'<form method="post" action="approvals/{quote(request.id, safe="")}">'
        f"<h3>{escape(wording.title(request))}</h3><pre>{escape(facts)}</pre>"
        '<p><textarea name="note" rows="1" cols="50" maxlength="1000" aria-label="Note"'
        f' placeholder="Note (optional)"></textarea></p><p>{buttons}</p></form>'
    )
