"""Waiting without locks: the exporter's threads for work, and the application for them."""

import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import suppress

_LONGEST_SLEEP = 3600.0  # selectors overflow at about 24 days
_SHORTEST_POLL, _LONGEST_POLL = 0.0005, 0.02


def wait_until(is_done: Callable[[], object], deadline: float) -> None:
    """Polls, which is safe in a signal handler, and between a greenlet and a real thread."""
    began = time.monotonic()
    while not is_done() and (now := time.monotonic()) < deadline:
        time.sleep(min(_SHORTEST_POLL + (now - began) / 8, _LONGEST_POLL, deadline - now))


class Bell:
    """One thread waits, and any thread or signal handler rings. A wait may end early.

    Not an Event or a queue: CPython links a thread that waits on a lock into a global table through
    that thread's stack. After a fork that runs none of Python's hooks, as in uWSGI, the child keeps
    the links and reuses the stack, and then crashes on some other lock.
    """

    def __init__(self) -> None:
        self._process = os.getpid()
        self._is_rung = False
        self._is_asleep = False
        self._ends: tuple[socket.socket, ...] = ()
        self._selector: selectors.BaseSelector | None = None

    def ring(self) -> None:
        self._is_rung = True
        if self._is_asleep:  # or the system call would give up the GIL for nothing
            with suppress(OSError):
                self._ends[0].send(b".")

    def wait(self, seconds: float) -> None:
        if seconds > 0 and not self._is_rung:
            try:
                self._sleep(min(seconds, _LONGEST_SLEEP))
            except Exception:  # no descriptor is free, or a test suite forbids sockets
                time.sleep(min(seconds, _LONGEST_POLL))
        self._halt_if_forked()
        self._is_rung = False

    def close(self) -> None:
        """For the thread that waits, as it ends."""
        for each in (*self._ends, self._selector):
            if each is not None:
                each.close()

    def _sleep(self, seconds: float) -> None:
        if self._selector is None:
            self._ends = self._ends or socket.socketpair()
            for end in self._ends:
                end.setblocking(False)
            selector = selectors.DefaultSelector()
            selector.register(self._ends[1], selectors.EVENT_READ)
            self._selector = selector
        self._is_asleep = True
        try:
            is_ready = not self._is_rung and self._selector.select(seconds)
        finally:
            self._is_asleep = False
        self._halt_if_forked()  # before it takes a ring that is meant for the parent
        if is_ready:
            self._ends[1].recv(4096)

    def _halt_if_forked(self) -> None:
        """Under gevent a thread outlives a fork, and would do its parent's work again.

        It must not end either: ``threading`` has forgotten it, and would print a traceback.
        """
        while os.getpid() != self._process:
            time.sleep(_LONGEST_SLEEP)
