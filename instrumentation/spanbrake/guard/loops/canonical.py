"""Any Python value as JSON bytes that are equal when the values are, whatever the key order."""

import dataclasses
import enum
import gc
import itertools
import os
import types
from collections import deque
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from hashlib import sha256
from typing import Any
from uuid import UUID

import orjson

# orjson leaves a dataclass's fields unsorted and skips some, so those take the slower path.
_OPTIONS = orjson.OPT_SORT_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
_MOST_DEPTH = 40
_MOST_VALUES = 50_000
_MOST_PARTS = 3_000_000
_CONTAINERS = frozenset({dict, list, tuple})
_SPELLED_OUT = (date, time, timedelta, Decimal, Fraction, UUID, complex, range, os.PathLike)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_AS_LETTERS = str.maketrans("0123456789", "ghijklmnop")
_unique = itertools.count()


def canonical(value: object, *, is_result: bool) -> bytes:
    """Serialise a value. Never raises, and never consumes an iterator.

    What cannot be read is doubtful, and the doubt must neither hide a loop nor invent one. So an
    unreadable argument stands for its type, while an unreadable result equals no other result.
    """
    try:
        if not gc.is_tracked(value) or _is_bounded(value):
            return orjson.dumps(value, None, _OPTIONS)
    except TypeError:
        pass
    return orjson.dumps(_Simplifier(is_result).simplify(value, 0), None, _OPTIONS)


def _is_bounded(value: object) -> bool:
    """orjson writes a value that holds itself 255 times over before it gives up."""
    level, left = [value], _MOST_PARTS
    for _ in range(_MOST_DEPTH):
        containers = list(
            itertools.compress(level, map(_CONTAINERS.__contains__, map(type, level)))
        )
        left -= sum(map(len, containers))  # type: ignore[arg-type]
        if not containers or left < 0:
            return not containers
        level = gc.get_referents(*containers)  # their items, with no Python code run for each
    return False


def digest(data: bytes | bytearray | memoryview) -> bytes:
    return sha256(data).hexdigest().encode()


def as_letters(fingerprint: str) -> str:
    """The detector passes over what looks like an id or a time, and a fingerprint must count."""
    return fingerprint.translate(_AS_LETTERS)


class _Simplifier:
    """Rebuilds a value from the types that orjson takes, in a bounded number of steps."""

    def __init__(self, is_result: bool) -> None:
        self._is_result = is_result
        self._left = _MOST_VALUES
        self._open: set[int] = set()

    def simplify(self, value: object, depth: int) -> object:
        self._left -= 1
        if id(value) in self._open:
            return "<itself>"
        if depth > _MOST_DEPTH:
            return self._unreadable(value)
        self._open.add(id(value))
        try:
            return self._read(value, depth + 1)
        except Exception:  # a property, __iter__ or __repr__ of the application's
            return self._unreadable(value)
        finally:
            self._open.discard(id(value))

    def _read(self, value: Any, depth: int) -> object:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.simplify(value.value, depth)
        if isinstance(value, str | int | float | bytes | bytearray | memoryview):
            return _scalar(value)
        if isinstance(value, Mapping):
            pairs = self._each(value.items(), depth)
            return dict(map(_entry, pairs))
        if isinstance(value, list | tuple | deque):
            return self._each(value, depth)
        if isinstance(value, set | frozenset):
            return sorted(self._each(value, depth), key=_spell)
        if isinstance(value, _SPELLED_OUT):
            return _scalar(str(value))
        return self._object(value, depth)

    def _object(self, value: Any, depth: int) -> object:
        kind: Any = type(value)
        if isinstance(value, BaseException):
            return _scalar(f"{kind.__name__}: {value}")
        if isinstance(value, _CODE):
            return _scalar(f"<{getattr(value, '__qualname__', value.__name__)}>")
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return self.simplify(fields, depth)
        if hasattr(kind, "model_dump"):  # pydantic; iterating gives fields and extras, uncopied
            return self.simplify(dict(value), depth)
        if hasattr(kind, "tobytes"):  # arrays and images, whose repr leaves out the middle
            return [kind.__name__, str(getattr(value, "shape", "")), _scalar(value.tobytes())]
        state = getattr(value, "__dict__", None)
        if state and not hasattr(kind, "__next__"):
            return [kind.__name__, self.simplify(state, depth)]
        if slots := [name for name in getattr(kind, "__slots__", ()) if hasattr(value, name)]:
            return [kind.__name__, self._each((getattr(value, name) for name in slots), depth)]
        if not self._is_result and kind.__repr__ is not object.__repr__:
            shown = repr(value)
            if " at 0x" not in shown:
                return _scalar(shown)
        return self._unreadable(value)

    def _each(self, values: Iterable[object], depth: int) -> list[Any]:
        simple: list[Any] = []
        for value in values:
            if self._left <= 0:
                # Two long values may differ only in the part that is left unread.
                simple.append(["<more>", next(_unique)])
                break
            simple.append(self.simplify(value, depth))
        return simple

    def _unreadable(self, value: object) -> str:
        name = ascii(type(value).__name__)
        return f"<{name} #{next(_unique)}>" if self._is_result else f"<{name}>"


def _scalar(value: str | int | float | bytes | bytearray | memoryview) -> object:
    if isinstance(value, str):
        return str.encode(value, errors="backslashreplace").decode()  # lone surrogates
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else hex(value)
    if isinstance(value, float):
        return float(value)
    return f"<bytes {digest(value).decode()}>"


def _entry(pair: Any) -> tuple[str, object]:
    key, value = pair
    return (key if isinstance(key, str) else _spell(key).decode()), value


def _spell(simple: object) -> bytes:
    return orjson.dumps(simple, None, _OPTIONS)
