"""Scopes that a generator holds open across a ``yield``.

A generator has no context of its own. Starlette takes each step of a blocking one in a new copy
of the request's, and ``wait_for(anext(...))`` in a new task, so what a ``with`` in its body set
is gone after the first ``yield``. Its frame is still on the stack, and leads back to the scope.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType

_holds: dict[FrameType, list[Hold]] = {}  # outermost first


class Hold:
    """``restore`` enters the scope again, if the present context lacks it."""

    def __init__(self, generator: FrameType, restore: Callable[[], None]) -> None:
        self.generator, self.restore = generator, restore
        _holds.setdefault(generator, []).append(self)

    def release(self) -> None:
        _holds[self.generator].remove(self)
        if not _holds[self.generator]:
            del _holds[self.generator]


def generator_of(frame: FrameType | None) -> FrameType | None:
    """The generator that a ``with`` in this frame belongs to, if there is one."""
    while frame is not None:
        is_generator = frame.f_code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR)
        if not (_is_contextlibs(frame) or (is_generator and _is_contextlibs(frame.f_back))):
            return frame if is_generator else None
        frame = frame.f_back  # an ExitStack or a @contextmanager acts for its caller
    return None


def restore_scopes() -> None:
    """Bring back the scopes of the generators that this code runs in."""
    if not _holds:
        return
    found: list[Hold] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if holds := _holds.get(frame):
            found[:0] = holds
        frame = frame.f_back
    for hold in found:
        hold.restore()


def _is_contextlibs(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals is vars(contextlib)
