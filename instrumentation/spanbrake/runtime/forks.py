"""A forked child has its parent's locks and open spans, but none of its threads."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

_CAN_FORK = hasattr(os, "register_at_fork")


def after_fork(function: Callable[[], None]) -> None:
    if _CAN_FORK:
        os.register_at_fork(after_in_child=function)


def hold_across_forks(lock: threading.RLock) -> None:
    """So that no child is born with the lock held by a thread that it lacks."""
    if _CAN_FORK:
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
