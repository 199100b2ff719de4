"""The usage that the CLI's stream leaves out."""

from __future__ import annotations

import asyncio
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Any

import orjson

from spanbrake.runtime.exchange import Reply
from spanbrake.tracing.usage import Usage

_LONGEST_WAIT = 2.0  # the CLI writes a transcript every tenth of a second
_FAMILY = re.compile(r"claude(-[a-z]+|-\d\d?(?!\d))+?(?=-\d{8}|-v\d|-latest|[@\[]|$)")
_FIELDS = {
    "input": ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"),
    "output": ("outputTokens",),
    "cache_read": ("cacheReadInputTokens",),
    "cache_write": ("cacheCreationInputTokens",),
    "cache_write_1h": ("cacheCreationEphemeral1hInputTokens",),
    "web_searches": ("webSearchRequests",),
}


class Transcripts:
    """A sub-agent's output tokens are in no frame and no hook, only in its transcript."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.are_missing = False

    def locate(self, main_transcript: str | None) -> None:
        if main_transcript:
            self.folder = Path(main_transcript).with_suffix("") / "subagents"

    def of(self, agent_id: str) -> Transcript:
        return Transcript(self, f"agent-{agent_id}.jsonl")


class Transcript:
    def __init__(self, home: Transcripts, name: str) -> None:
        self._home, self._name = home, name
        self._offset = 0
        self._endings: dict[str, dict[str, Any]] = {}

    async def ending_of(self, message_id: str) -> dict[str, Any]:
        """A reply's final usage and stop reason, or nothing if they do not turn up."""
        home, deadline = self._home, monotonic() + _LONGEST_WAIT
        while home.folder is not None:
            with suppress(OSError):
                await asyncio.to_thread(self._read_on, home.folder / self._name)
            if message_id in self._endings or home.are_missing:
                break
            if monotonic() > deadline:
                home.are_missing = self._offset == 0  # not kept, or kept on another machine
                break
            await asyncio.sleep(0.01)
        return self._endings.pop(message_id, {})

    def _read_on(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with suppress(ValueError, KeyError, TypeError):
                    message = orjson.loads(line)["message"]
                    if message["stop_reason"] is not None:
                        ending = {key: message[key] for key in ("usage", "stop_reason")}
                        self._endings[message["id"]] = ending


class Tally:
    """Finds the calls that the CLI makes for itself, as for compaction and web search.

    They show only in the totals of each result, which count from the start of the session.
    """

    def __init__(self, *, is_resumed: bool) -> None:
        self._counted: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._has_baseline = not is_resumed

    def add(self, reply: Reply) -> None:
        if reply.usage is not None:
            counts = {field: getattr(reply.usage, field) for field in _FIELDS}
            self._counted[_family(reply.model or "")].update(counts)

    def unseen(self, totals: Mapping[str, Mapping[str, Any]]) -> Iterator[Reply]:
        theirs: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for model, usage in totals.items():
            counts = {f: sum(usage.get(key, 0) for key in keys) for f, keys in _FIELDS.items()}
            theirs[_family(usage.get("canonicalModel") or model)].update(counts)
        ours, self._counted = self._counted, theirs
        # Under a name that we cannot match, what we have priced would be priced again.
        is_comparable = self._has_baseline and ours.keys() <= theirs.keys()
        self._has_baseline = True
        for model, total in theirs.items() if is_comparable else ():
            if rest := total - ours[model]:
                yield Reply(model=model, usage=Usage(**rest))  # type: ignore[arg-type]


def _family(model: str) -> str:
    """The name without a date, a cloud's prefix or a context size."""
    found = _FAMILY.search(model)
    return found[0] if found else model
