"""Events that have opened and wait for their other half. None is ever lost."""

from __future__ import annotations

import itertools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from spanbrake.runtime.forks import after_fork
from spanbrake_exporter.faults import report_fault, warn_once

MOST_WAITING = 10_000


class Key(NamedTuple):
    session: str
    kind: str
    id: object


class Opener(NamedTuple):
    subject: Any
    give_up: Callable[[], None]
    """Exports it as unfinished."""


_lock = threading.Lock()
_waiting: OrderedDict[Key, Opener] = OrderedDict()
# Openers without an id, in order of arrival, and the queue in which each stands.
_queues: dict[Key, dict[Key, None]] = {}
_numbers = itertools.count()


def open_pair(key: Key, opener: Opener) -> None:
    """A key with no id joins the queue of its session and kind."""
    with _lock:
        displaced = _take(key)
        if displaced is not None:
            warn_once(f"Two {key.kind} events had one id. The first is exported as unfinished.")
        elif len(_waiting) >= MOST_WAITING:
            displaced = _take(next(iter(_waiting)))
        if key.id is None:
            queue, key = _queues.setdefault(key, {}), key._replace(id=(next(_numbers),))
            queue[key] = None
        _waiting[key] = opener
    _give_up(displaced)


def find(key: Key) -> Any:
    opener = _waiting.get(key)
    return opener and opener.subject


def close_pair(key: Key) -> Any:
    """What was opened under this key, or None if that happened in another process."""
    with _lock:
        opener = _take(next(iter(_queues.get(key, ())), key))
    return opener and opener.subject


def give_up_all() -> None:
    while _waiting:
        with _lock:  # newest first, so that steps end before the agents that they are in
            opener = _take(next(reversed(_waiting))) if _waiting else None
        _give_up(opener)


def _take(key: Key) -> Opener | None:
    line = key._replace(id=None)
    if key in _queues.get(line, ()):
        del _queues[line][key]
        if not _queues[line]:
            del _queues[line]
    return _waiting.pop(key, None)


def _give_up(opener: Opener | None) -> None:
    try:
        if opener is not None:
            opener.give_up()
    except Exception:
        report_fault("export an unfinished event")


def _leave_to_the_parent() -> None:
    global _lock
    _lock = threading.Lock()
    _waiting.clear()
    _queues.clear()


after_fork(_leave_to_the_parent)
