"""Replies that the application still holds unread, and whose spans must end all the same."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from spanbrake.runtime.forks import after_fork

_open: dict[Callable[[], None], weakref.finalize[..., Any]] = {}


def watch(response: object, finish: Callable[[], None]) -> None:
    """Call ``finish`` when the response is dropped, or at exit. It must not hold the response."""
    finalizer = _open[finish] = weakref.finalize(response, _finish_dropped, finish)
    finalizer.atexit = False


def unwatch(finish: Callable[[], None]) -> None:
    if (finalizer := _open.pop(finish, None)) is not None:
        finalizer.detach()


def finish_unread() -> None:
    for finish in list(_open):
        finish()


def _finish_dropped(finish: Callable[[], None]) -> None:
    # The collector can interrupt code that holds a lock which ending a span needs. On a thread
    # of its own, that costs a short wait and not a deadlock.
    thread = threading.Thread(target=finish, name="spanbrake-dropped-stream", daemon=True)
    with suppress(RuntimeError):  # no thread starts once the interpreter is shutting down
        thread.start()
        thread.join(0.2)


def _leave_to_the_parent() -> None:
    for finish in list(_open):
        unwatch(finish)


after_fork(_leave_to_the_parent)
