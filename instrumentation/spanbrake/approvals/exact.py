"""What makes two calls the same call, across processes."""

import hashlib
import os
import pickle
from collections.abc import Mapping, Set


def call_key(arguments: object) -> bytes:
    """Equal only for equal arguments, down to bytes and fields that no ``repr`` shows.

    A value that cannot be compared equals nothing, so the person is asked again.
    """
    try:
        return hashlib.sha256(_spell(arguments).encode()).digest()
    except Exception:
        return os.urandom(32)


def _spell(value: object) -> str:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return repr(value)
    if isinstance(value, Mapping):
        parts = sorted(f"{_spell(key)}:{_spell(item)}" for key, item in value.items())
    elif isinstance(value, Set):
        parts = sorted(map(_spell, value))
    elif isinstance(value, list | tuple):
        parts = list(map(_spell, value))
    elif hasattr(kind, "__pydantic_fields__") and hasattr(value, "__iter__"):
        parts = [_spell(dict(value))]  # its pickle holds a set, whose order varies by process
    elif names := getattr(kind, "__dataclass_fields__", None):
        parts = [_spell(getattr(value, name, None)) for name in names]
    else:
        parts = [hashlib.sha256(pickle.dumps(value, protocol=5)).hexdigest()]
    return f"{kind.__qualname__}({','.join(parts)})"
