"""Printing for the commands. Every string that passes through here is made inert."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from spanbrake.console.text import inert

type Cell = str | Text


def styled(text: object, style: str = "") -> Text:
    return Text(inert(text), style)


def say(*parts: Cell, error: bool = False) -> None:
    """Print one line, with colour only in a terminal and never with markup."""
    _print(Text.assemble(*map(_text, parts)), error=error)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, indent: int = 0) -> None:
    """Print aligned columns, one line to a row. A header that starts with > is right-aligned.

    A column with no text in any row is left out, and so is a header line with none.
    """
    cells = [[_text(cell) for cell in row] for row in rows]
    shown = [n for n in range(len(headers)) if any(row[n].plain for row in cells)]
    if any(header.lstrip(">") for header in headers):
        cells.insert(0, [styled(header.lstrip(">"), "dim") for header in headers])
    widths = {n: max(cell_len(row[n].plain) for row in cells) for n in shown}
    lines = []
    for row in cells:
        line = Text(" " * indent)
        for n in shown:
            padding = " " * (widths[n] - cell_len(row[n].plain))
            for part in (padding, row[n]) if headers[n].startswith(">") else (row[n], padding):
                line.append(part)
            line.append("  ")
        line.rstrip()
        lines.append(line)
    if lines:
        _print(Text("\n").join(lines))


def print_json(value: Any) -> None:
    """Print JSON in ASCII, which is inert in any terminal and the same in any locale."""
    print(json.dumps(value, indent=2))


def _text(cell: object) -> Text:
    return cell if isinstance(cell, Text) else styled(cell)


def _print(text: Text, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    if error:
        sys.stdout.flush()  # keeps the order in a log that takes both
    console = Console(file=stream, soft_wrap=True)
    output = text.plain + "\n"
    if console.is_terminal:
        with console.capture() as captured:
            console.print(text)
        output = captured.get()
    encoding = console.encoding
    stream.write(output.encode(encoding, "replace").decode(encoding))
