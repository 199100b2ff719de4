"""Makes captured content safe to export: scrubbed, bounded, and valid as text and as JSON."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import orjson

from spanbrake_exporter._plain import TooLarge, Walk, strings_if_plain
from spanbrake_exporter._redaction import find, redact
from spanbrake_exporter.faults import warn_once

__all__ = ["DEFAULT_LIMIT", "Scrubbed", "Scrubber", "to_text", "valid_text"]

DEFAULT_LIMIT = 65_536  # characters
WITHHELD = "[withheld: a scrubber failed]"

# Ever smaller shapes to try, as (items in a container, levels of nesting).
_SHAPES = (
    (sys.maxsize, 64),
    (512, 24),
    (128, 16),
    (32, 12),
    (12, 8),
    (4, 8),
    (2, 6),
    (1, 3),
    (0, 0),
)
_SHORTEST_STRING = 64  # rather than cut strings shorter than this, keep fewer items
_LONG_STRING = 1024
_MOST_PARTS = 100_000
_MOST_PARTS_FOR_A_MODEL = 2_000_000


class Scrubbed(str):
    """Text that has been scrubbed, so that the exporter need not do it again."""

    __slots__ = ()


class _ScrubberFailed(Exception):
    pass


class Scrubber:
    """Removes credentials, common personal data and media from content.

    Each function in ``extra`` is given every string after the built-in rules, and returns it with
    whatever else must go. If one raises, the whole value is withheld.
    """

    def __init__(self, extra: Sequence[Callable[[str], str]] = ()) -> None:
        self._extra = tuple(extra)
        if not all(map(callable, self._extra)):
            raise ValueError("a scrubber must be a function that takes a string and returns one")

    def text(self, value: str, limit: int = DEFAULT_LIMIT) -> Scrubbed:
        """``value`` scrubbed, in at most ``limit`` characters."""
        try:
            return Scrubbed(_shorten(*self._scrub(value, limit), limit))
        except _ScrubberFailed:
            return Scrubbed(WITHHELD[:limit])

    def json(self, value: object, limit: int = DEFAULT_LIMIT) -> Scrubbed:
        """Any value as scrubbed JSON text, shortened to ``limit`` characters in the same shape."""
        return self.json_each({"": value}, limit)[""]

    def json_each(self, values: Mapping[str, object], limit: int) -> dict[str, Scrubbed]:
        """``json`` of each value. Most need no change, and one look at them all is quicker."""
        strings = None if self._extra else strings_if_plain(list(values.values()))
        are_clean = strings is not None and _are_clean(strings, limit)
        texts = {}
        for key, value in values.items():
            text = _dump_within(value, limit) if are_clean else None
            texts[key] = Scrubbed(text or self._thoroughly(value, limit))
        return texts

    def _thoroughly(self, value: object, limit: int) -> str:
        for items, depth in _SHAPES:
            walk = Walk(items=items, depth=depth, parts=min(limit // 2, _MOST_PARTS), hide=True)
            try:
                plain = walk.plain(value)
                is_clean = not self._extra and _are_clean(walk.strings, limit)
                text = _dump_within(plain, limit) if is_clean else None
                text = text or self._fit(plain, walk.strings, limit)
            except TooLarge:
                continue
            except _ScrubberFailed:
                return _dump(WITHHELD)
            if text is not None:
                return text
        return '"[shortened]"' if limit >= 13 else "0"

    def _fit(self, plain: Any, strings: list[str], limit: int) -> str | None:
        """The JSON text of ``plain``, or None if cutting its strings cannot make it fit."""
        # Scrubbing can shrink a string, so somewhat more is read than could fit.
        readable = max(_fair_length(list(map(len, strings)), 4 * limit), _SHORTEST_STRING)
        scrubbed = {string: self._scrub(string, readable) for string in set(strings)}
        lengths = [len(scrubbed[string][0]) for string in strings]
        room = limit
        while True:
            longest = max(_fair_length(lengths, room), _SHORTEST_STRING)
            cut = {string: _shorten(*done, longest) for string, done in scrubbed.items()}
            text = _dump(_replace(plain, cut))
            if len(text) <= limit:
                return text
            if longest == _SHORTEST_STRING:
                return None
            used = sum(min(length, longest) for length in lengths)
            room = min(room, used) * limit // len(text) - limit // 50 - 1

    def _scrub(self, value: str, limit: int) -> tuple[str, int]:
        text, unread = redact(value, limit)
        for scrub in self._extra:
            try:
                # A cut can fall inside what the function looks for, so the last word goes too.
                text = "".join((scrub(text.rpartition(" ")[0] or text if unread else text),))
            except Exception as error:
                # Neither the message nor the traceback is logged: they may quote the content.
                warn_once(f"A scrubber raised {type(error).__name__}; the content is withheld.")
                raise _ScrubberFailed from None
        return valid_text(text), unread


def _are_clean(strings: list[str], limit: int) -> bool:
    """Whether the strings can stay as they are, with nothing to scrub and no need to shorten."""
    size = sum(map(len, strings))
    if size > limit:
        return False
    if size >= _LONG_STRING:
        # Long strings come again: a system prompt with each run, a result in the next request.
        strings = sorted(strings, key=len)
        while strings and len(strings[-1]) >= _LONG_STRING:
            if not _is_clean(strings.pop()):
                return False
    return not find("\n".join(strings))


def _dump_within(plain: object, limit: int) -> str | None:
    try:
        text = orjson.dumps(plain).decode()
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer past 64 bits
        return None
    return text if len(text) <= limit else None


@lru_cache(maxsize=16)
def _is_clean(text: str) -> bool:
    return not find(text)


def to_text(value: object) -> str:
    """The JSON text of any value, neither scrubbed nor shortened."""
    for items, depth in _SHAPES:  # only a value with millions of parts needs a second shape
        walk = Walk(items=items, depth=depth, parts=_MOST_PARTS_FOR_A_MODEL, hide=False)
        try:
            plain = walk.plain(value)
        except TooLarge:
            continue
        break
    try:
        return _dump(plain)
    except orjson.JSONEncodeError:
        return _dump(_replace(plain, {string: valid_text(string) for string in walk.strings}))


def parse_structure(text: str) -> object:
    """The list or object that ``text`` holds as JSON, else None."""
    if not text.startswith(("[", "{")):
        return None
    try:
        return orjson.loads(valid_text(text))
    except orjson.JSONDecodeError:
        return None


def shorten(text: str, limit: int) -> str:
    """``text`` in at most ``limit`` characters, and still JSON if it was."""
    if len(text) <= limit:
        return text
    structure = parse_structure(text)
    return _shorten(text, 0, limit) if structure is None else Scrubber().json(structure, limit)


def valid_text(text: str) -> str:
    """``text`` itself, or a copy with U+FFFD for each lone surrogate, which UTF-8 cannot hold."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _dump(plain: object) -> str:
    return orjson.dumps(plain).decode()


def _shorten(text: str, unread: int, limit: int) -> str:
    if not unread and len(text) <= limit:
        return text
    mark = f"…[shortened from {len(text) + unread} characters]"
    if len(mark) > limit:
        mark = "…"
    return text[: max(0, limit - len(mark))] + mark


def _fair_length(lengths: list[int], room: int) -> int:
    """The greatest length to which the longer strings can be cut so that all fit in ``room``."""
    left = len(lengths)
    spare = room
    for length in sorted(lengths):
        if length * left > spare:
            return spare // left
        spare -= length
        left -= 1
    return room


def _replace(plain: Any, strings: dict[str, str]) -> Any:
    if type(plain) is str:
        return strings.get(plain, plain)
    if type(plain) is list:
        return [_replace(item, strings) for item in plain]
    if type(plain) is not dict:
        return plain
    result = {}
    for index, (key, item) in enumerate(plain.items()):
        name = strings.get(key, key)
        # Two addresses used as keys both become "[email]".
        result[f"{name} {index}" if name in result else name] = _replace(item, strings)
    return result
