"""Put hooks on an SDK's methods, one hook for the blocking class and the async one alike."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from spanbrake.runtime.current import is_watching
from spanbrake.runtime.steps import Steps, adrive, drive

# A hook is a generator of steps. It gets the original method, and whether that is async.
type Hook = Callable[..., Steps[Any]]


def find(module: str, *names: str) -> list[type]:
    """The named classes, or none if this version lacks one of them."""
    with suppress(ImportError, AttributeError):
        return [getattr(import_module(module), name) for name in names]
    return []


def patch(classes: list[type], **hooks: Hook) -> bool:
    """Hook all of the named methods, or none if one is missing. Safe to call twice."""
    if not classes or not all(hasattr(owner, name) for owner in classes for name in hooks):
        return False
    for owner in classes:
        for name, hook in hooks.items():
            if not hasattr(getattr(owner, name), "__spanbrake_hook__"):
                setattr(owner, name, _hooked(getattr(owner, name), hook))
    return True


def _hooked(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    @functools.wraps(original)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return original(*args, **kwargs)
        return drive(hook(original, False, *args, **kwargs))

    @functools.wraps(original)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return await original(*args, **kwargs)
        return await adrive(hook(original, True, *args, **kwargs))

    hooked = awaited if inspect.iscoroutinefunction(original) else blocking
    hooked.__spanbrake_hook__ = True  # type: ignore[union-attr]
    return hooked
