"""Bad arguments fail where they are given, with a message that names them."""

from __future__ import annotations

from collections.abc import Iterable

from spanbrake.runtime.attempt import is_async


def require(name: str, value: object, what: str, *, has: str) -> None:
    """An optional argument must have the attribute through which it will be used."""
    if value is not None and (isinstance(value, type) or not hasattr(value, has)):
        raise TypeError(f"{name} must be {what}, not {value!r}")


def require_callback(name: str, value: object, what: str = "a function") -> None:
    """For a function that is called where nothing can be awaited."""
    require(name, value, what, has="__call__")
    if value is not None and is_async(value):
        raise TypeError(f"{name} cannot be async. Have a plain function start a task.")


def require_each[T](name: str, values: Iterable[T], what: str, *, has: str) -> tuple[T, ...]:
    if isinstance(values, Iterable) and not isinstance(values, str):
        items = tuple(values)
        if all(hasattr(item, has) for item in items):
            return items
    raise TypeError(f"{name} must be a list of {what}, not {values!r}")


def require_name(name: str, value: object) -> None:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"{name} must be a non-empty string, not {value!r}")
