"""Guard a framework's own object in place, where the framework has no hook around a run.

The object gets a subclass of its class, so it keeps its type, and so do its copies.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Self

from spanbrake.integrations.framework import Guard

_KEY = "_spanbrake_guard"


class _Shared:
    """A deep copy of the object shares its guard, whose options may hold locks and connections."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard

    def __deepcopy__(self, _: object) -> Self:
        return self


def graft[T](target: T, methods: type, guard: Guard | None = None) -> T:
    """Put ``methods`` ahead of the target's own. They reach those through ``super()``."""
    if not isinstance(target, methods):
        base: Any = type(target)
        # Past pydantic, which lets only fields be assigned.
        object.__setattr__(target, "__class__", _subclass(base, methods))
    return target if guard is None else give_guard(target, guard)


def give_guard[T](target: T, guard: Guard) -> T:
    vars(target)[_KEY] = _Shared(guard)
    return target


def has_guard(target: object) -> bool:
    return _KEY in getattr(target, "__dict__", ())


def guard_of(target: object) -> Guard:
    """The guard that it was given, or else one with no options."""
    shared: _Shared | None = vars(target).get(_KEY)
    return Guard({}) if shared is None else shared.guard


@lru_cache(maxsize=256)
def _subclass(base: Any, methods: type) -> Any:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    return type(base)(base.__name__, (methods, base), names)
