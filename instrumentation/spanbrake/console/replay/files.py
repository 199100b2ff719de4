"""Files of recorded runs: JSON or JSON Lines, gzipped or not, told apart by what they hold."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from spanbrake.console.main import CommandError
from spanbrake.console.replay.runs import Run
from spanbrake.console.replay.transcripts import from_messages, from_steps

if TYPE_CHECKING:
    from spanbrake.console.replay.traces import Traces

_MOST_CHARACTERS = 2**29  # in one JSON document
_VISIBLE = re.compile(r"\S")


class Reader:
    """``on_progress`` hears each file's name and the share read; ``on_note``, what was left out."""

    def __init__(
        self, on_progress: Callable[[str, float], None], on_note: Callable[[str], None]
    ) -> None:
        self._on_progress = on_progress
        self._on_note = on_note
        self._traces: Traces | None = None

    def runs(self, paths: Sequence[Path]) -> Iterator[Run]:
        for path in paths:
            try:
                yield from self._read(path)
            except UnicodeDecodeError:
                raise CommandError(f"{path} is not UTF-8 text; save it as UTF-8 JSON") from None
            except (OSError, EOFError, zlib.error) as error:
                cause = getattr(error, "strerror", None) or error
                raise CommandError(f"cannot read {path}: {cause}") from None
        if self._traces is not None:  # last, because a trace may go on in the next file
            yield from self._traces.runs()

    def _read(self, path: Path) -> Iterator[Run]:
        loose: list[object] = []  # a conversation that is written one message to a line
        with path.open("rb") as raw:
            size = path.stat().st_size
            data = gzip.GzipFile(fileobj=raw) if path.suffix.lower() == ".gz" else raw
            where = str(path)
            try:
                for line, document in self._documents(io.TextIOWrapper(data, "utf-8-sig"), path):
                    where = f"{path}, line {line}"
                    if isinstance(document, dict) and "role" in document:
                        loose.append(document)
                    else:
                        yield from self._runs_in(document, f"{path.name}:{line}")
                    self._on_progress(path.name, raw.tell() / size if size else 0.0)
                where = str(path)
                if loose:
                    yield from_messages(loose, path.name)
            except UnicodeDecodeError:
                raise
            except RecursionError:
                raise CommandError(f"{path}: the JSON is nested too deeply") from None
            except ValueError as error:
                raise CommandError(f"{where}: {error}") from None

    def _documents(self, text: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
        """Each JSON document with its line number. JSON Lines are read one at a time."""
        number, found = 0, False
        while line := text.readline(_MOST_CHARACTERS):
            number += 1
            if line.isspace():
                continue
            try:
                document = json.loads(line)
            except json.JSONDecodeError as error:
                if not found:
                    yield from _spread_out(line + text.read(_MOST_CHARACTERS), number, path)
                    return
                if line.endswith("\n") or len(line) >= _MOST_CHARACTERS:
                    raise _not_json(path, number, error) from None
                self._on_note(f"{path}, line {number} is cut short and was left out.")
                return
            found = True
            yield number, document

    def _runs_in(self, document: Any, name: str) -> Iterator[Run]:
        if isinstance(document, list):
            if any(isinstance(item, dict) and "role" in item for item in document):
                yield from_messages(document, name)
                return
            for index, item in enumerate(document, 1):
                yield from self._runs_in(item, f"{name}#{index}")
            return
        keys = document.keys() if isinstance(document, dict) else set()
        if keys & {"resourceSpans", "resource_spans"}:
            if self._traces is None:
                from spanbrake.console.replay.traces import Traces

                self._traces = Traces()
            self._traces.add(document)
        elif "steps" in keys:
            yield from_steps(document, name)
        elif "messages" in keys:
            yield from_messages(document["messages"], str(document.get("id", name)))
        elif not keys & {"resourceMetrics", "resourceLogs"}:  # one file may hold every signal
            raise ValueError(
                'expected OTLP JSON ("resourceSpans"), an Anthropic message list, or a run with '
                '"steps"'
            )


def _spread_out(text: str, line: int, path: Path) -> Iterator[tuple[int, Any]]:
    """Documents that take several lines each."""
    if len(text) >= _MOST_CHARACTERS:
        raise CommandError(f"{path} has over 512 MB in one piece; write one run to a line")
    decoder, first, counted, end = json.JSONDecoder(), line, 0, 0
    while start := _VISIBLE.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            document, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            raise _not_json(path, first + error.lineno - 1, error) from None
        yield line, document


def _not_json(path: Path, line: int, error: json.JSONDecodeError) -> CommandError:
    return CommandError(f"{path}, line {line}, column {error.colno}: not JSON ({error.msg})")
