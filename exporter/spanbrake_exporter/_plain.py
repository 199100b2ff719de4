"""Turns any Python value into one that JSON can hold, within set bounds."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Set
from datetime import date, time
from enum import Enum
from itertools import islice
from typing import Any

from spanbrake_exporter._redaction import (
    REDACTED,
    Secrecy,
    describe_base64,
    describe_media,
    find,
    is_opaque,
    secrecy_of,
)

_SCHEMA_TYPES = ("string", "integer", "number", "object", "array", "boolean")
_HARMLESS = Secrecy.NONE  # looked up once: an enum member is slow to reach
_LONGEST_CHECKED_KEY = 256
_MEDIA_BLOCKS = ("base64", "blob", "image", "audio")
_WHOLE = frozenset({int, bool, type(None)})
_MOST_QUICK_PARTS = 2000  # which also ends the look at a value that refers to itself
_MOST_HARMLESS_KEYS = 4096
_harmless_keys: set[str] = set()


class TooLarge(Exception):
    """The value has more parts than the walk may visit."""


def strings_if_plain(value: object) -> list[str] | None:
    """The text in a small JSON value, or None if it takes a ``Walk``. Nothing is copied."""
    strings: list[str] = []
    values = [value]
    for item in values:  # it grows as we go
        if type(item) is str:
            strings.append(item)
        elif type(item) is dict:
            if len(values) + len(item) > _MOST_QUICK_PARTS or item.get("type") in _MEDIA_BLOCKS:
                return None
            if not _harmless_keys.issuperset(item) and not all(map(_is_harmless, item)):
                return None
            values += item.values()
        elif type(item) is list:
            size = len(item)
            if len(values) + size > _MOST_QUICK_PARTS or (size == 2 and _is_secret_pair(*item)):
                return None
            values += item
        elif type(item) not in _WHOLE and not (type(item) is float and math.isfinite(item)):
            return None
    return strings


def _is_harmless(key: object) -> bool:
    """Whether a key neither names a secret nor holds anything to scrub."""
    if type(key) is not str or len(key) > 64 or secrecy_of(key) is not _HARMLESS or find(key):
        return False
    if len(_harmless_keys) < _MOST_HARMLESS_KEYS:
        _harmless_keys.add(key)
    return True


class Walk:
    """One pass over a value. Iterators are never consumed, and the value is never changed.

    With ``hide``, secrets that a key names and media are replaced. ``strings`` collects all the
    text that remains, so that the caller can scan it in one go.
    """

    __slots__ = ("_budget", "_depth", "_hide", "_items", "_open", "strings")

    def __init__(self, *, items: int, depth: int, parts: int, hide: bool) -> None:
        self._items = items
        self._depth = depth
        self._budget = parts
        self._hide = hide
        self._open: list[int] = []
        self.strings: list[str] = []

    def plain(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            self.strings.append(value)
            return value
        if value is None or kind is bool or (kind is int and -(2**63) <= value < 2**63):
            return value
        if kind is float:
            return value if math.isfinite(value) else str(value)
        ancestors, identity = self._open, id(value)
        if identity in ancestors:
            return "[circular]"
        ancestors.append(identity)
        try:
            if kind is dict:
                return self._mapping(value.items(), len(value))
            return self._list(value) if kind is list else self._other(value)
        except TooLarge:
            raise
        except Exception:
            return f"[unreadable {kind.__name__}]"
        finally:
            ancestors.pop()

    def _room_for(self, size: int) -> int:
        kept = size if size <= self._items else self._items
        if len(self._open) > self._depth:
            kept = 0
        self._budget -= kept + 1
        if self._budget < 0:
            raise TooLarge
        return kept

    def _mapping(self, pairs: Iterable[tuple[Any, Any]], size: int) -> dict[str, Any]:
        kept = self._room_for(size)
        result: dict[str, Any] = {}
        strings = self.strings
        for key, item in pairs if kept == size else islice(pairs, kept):
            name = key if type(key) is str else str(self.plain(key))
            strings.append(name)
            secrecy = secrecy_of(name[-_LONGEST_CHECKED_KEY:])
            if secrecy is not _HARMLESS and self._hide and is_secret(secrecy, item):
                result[name] = REDACTED
            elif type(item) is str:
                strings.append(item)
                result[name] = item
            else:
                result[name] = self.plain(item)
        if self._hide and result.get("type") in _MEDIA_BLOCKS:
            self._hide_media(result)
        if kept < size:
            result["[shortened]"] = f"{size - kept} more keys"
        return result

    def _hide_media(self, block: dict[str, Any]) -> None:
        key = "content" if block["type"] == "blob" else "data"
        data = block.get(key)
        if isinstance(data, str) and not data.startswith("["):
            media_type = block.get("media_type") or block.get("mime_type") or block.get("mimeType")
            block[key] = describe_base64(str(media_type or "base64"), data, 0, len(data))
            self.strings.append(block[key])
            self.strings[self.strings.index(data)] = ""

    def _list(self, items: Collection[Any]) -> list[Any]:
        size = len(items)
        kept = self._room_for(size)
        if kept == size:
            if self._hide and size == 2 and _is_secret_pair(*items):
                return [self.plain(next(iter(items))), REDACTED]
            return [self.plain(item) for item in items]
        # Both ends are kept: a conversation opens with its task and ends with what just happened.
        last = items[size - kept // 2 :] if isinstance(items, list | tuple) else ()
        head = [self.plain(item) for item in islice(items, kept - len(last))]
        note = f"{size - kept} more items"
        mark = {"[shortened]": note} if head and type(head[0]) is dict else f"[shortened: {note}]"
        return [*head, mark, *map(self.plain, last)]

    def _other(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.plain(value.value)
        if isinstance(value, bytes | bytearray | memoryview):
            return describe_media("bytes", memoryview(value).nbytes)
        if isinstance(value, Mapping):
            return self._mapping(value.items(), len(value))
        fields = _fields_of(value)
        if fields is not None:
            return self._mapping(fields, len(fields))
        if isinstance(value, list | tuple | Set | deque):
            return self._list(value)
        return self.plain(_scalar(value))


def _fields_of(value: Any) -> list[tuple[str, Any]] | None:
    kind = type(value)
    if hasattr(kind, "__pydantic_fields__"):
        hidden = {name for name, field in kind.__pydantic_fields__.items() if field.exclude}
        return [(name, item) for name, item in value if name not in hidden]
    if hasattr(kind, "__dataclass_fields__"):
        fields = kind.__dataclass_fields__.values()
        return [(field.name, getattr(value, field.name, None)) for field in fields if field.repr]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return list(zip(kind._fields, value, strict=False))
    return None


def _scalar(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float):
        return float(value)
    if isinstance(value, int) and value.bit_length() < 64:
        return int(value)
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    # The copy makes a plain str of a subclass, whatever its methods do.
    return "".join((value if isinstance(value, str) else str(value), ""))


def is_secret(secrecy: Secrecy, value: object) -> bool:
    if secrecy is Secrecy.NONE:
        return False
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    if secrecy is Secrecy.IF_OPAQUE:
        is_login = isinstance(value, tuple) and len(value) == 2  # auth=("name", "password")
        return is_login or (isinstance(value, str) and is_opaque(value))
    # A tool's schema describes its "password" argument without holding one.
    return not (isinstance(value, dict) and value.get("type") in _SCHEMA_TYPES)


def _is_secret_pair(name: object, value: object) -> bool:
    """Headers often come as a list of (name, value)."""
    if not isinstance(name, str) or not isinstance(value, str) or len(name) > _LONGEST_CHECKED_KEY:
        return False
    return secrecy_of(name) is Secrecy.ALWAYS and (is_opaque(value) or "=" in value)
