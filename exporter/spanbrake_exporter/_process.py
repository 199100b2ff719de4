"""The ways in which a process forks and ends."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn, Protocol

from spanbrake_exporter._bell import wait_until

THREAD_PREFIX = "spanbrake-"
_LONGEST_FORK_WAIT = 2.0
_sections: dict[object, int] = {}  # the process of each open no_fork() section
_forks: dict[int, float] = {}  # for each thread that is forking, when others may stop waiting
_masks: dict[int, set[int | signal.Signals]] = {}  # and its signal mask from before


@contextmanager
def no_fork() -> Iterator[None]:
    """Hold back ``os.fork()`` for a moment.

    A child forked during an import or a SQLite call would inherit locks that nobody releases.
    """
    section = object()
    while True:
        _sections[section] = os.getpid()
        if time.monotonic() >= max(_forks.copy().values(), default=0):
            break
        del _sections[section]
        time.sleep(0.001)
    try:
        yield
    finally:
        _sections.pop(section, None)


def _before_fork() -> None:
    deadline = time.monotonic() + _LONGEST_FORK_WAIT
    _forks[threading.get_ident()] = deadline + 1
    wait_until(lambda: os.getpid() not in _sections.copy().values(), deadline)
    # Python forgets a signal that reaches a child as it starts, and a pool would wait for ever.
    if _exporters:
        _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork() -> None:
    _forks.pop(threading.get_ident(), None)
    if (mask := _masks.pop(threading.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    _forks.clear()
    # Until it has spans of its own, a child has nothing to save and should die as it would have.
    _unwatch_sigterm()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )


def take_no_signals() -> None:
    """Or this thread would take one that the application has blocked, and its handler would run."""
    if hasattr(signal, "pthread_sigmask"):
        faults = {signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)


class Exporter(Protocol):
    def _save(self) -> None:
        """The process may be about to end: make the finished spans safe, and carry on."""

    def shutdown(self) -> None: ...


_exporters: list[Exporter] = []
_exit_hook: "_ExitHook | None" = None


def watch(exporter: Exporter) -> None:
    """Shut ``exporter`` down however the process ends, short of being killed outright."""
    global _exit_hook
    _exporters.append(exporter)
    if _exit_hook is None:
        atexit.register(_shut_down_all)
        # multiprocessing, Celery and plain forks all leave through os._exit, which skips atexit.
        _exit_hook = _ExitHook(os._exit)
        os._exit = _exit_hook
    watch_for_sigterm()


def watch_for_sigterm() -> None:
    """Go before whichever handler is in place. Only the main thread can."""
    previous = signal.getsignal(signal.SIGTERM)
    # None is a handler set outside Python, which could not be called in turn.
    if previous not in (None, signal.SIG_IGN) and not isinstance(previous, _TermHook):
        _set_handler(_TermHook(previous))


def unwatch(exporter: Exporter) -> None:
    global _exit_hook
    if exporter in _exporters:
        _exporters.remove(exporter)
    if _exporters or _exit_hook is None:
        return
    atexit.unregister(_shut_down_all)
    # A hook that someone else has wrapped since must stay. With no exporters, it only passes on.
    if os._exit is _exit_hook:
        os._exit = _exit_hook.previous
    _exit_hook = None
    _unwatch_sigterm()


def _unwatch_sigterm() -> None:
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(handler, _TermHook):
        _set_handler(handler.previous)


def _set_handler(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _shut_down_all() -> None:
    try:
        for exporter in list(_exporters):
            exporter.shutdown()
    except SystemExit:
        # Pools send SIGTERM to a child that is already leaving, and its handler exits again.
        _shut_down_all()


class _ExitHook:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, status: int) -> NoReturn:  # type: ignore[misc]
        try:
            _shut_down_all()
        finally:
            self.previous(status)


class _TermHook:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        gevent = sys.modules.get("gevent")
        # Under gevent, a signal can land in the event loop or in one of the exporter's own threads.
        # Neither can wait for the exporter.
        if gevent is None or not (
            isinstance(gevent.getcurrent(), gevent.hub.Hub)
            or threading.current_thread().name.startswith(THREAD_PREFIX)
        ):
            self._handle(number, frame)
            return

        def handle() -> None:
            try:
                self._handle(number, frame)
            except BaseException as error:
                gevent.kill(gevent.get_hub().parent, error)  # the main greenlet, as the loop does

        gevent.spawn(handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # A later handler that chains to this one has chosen not to die of the signal, and the
        # first process of a container cannot.
        is_fatal = signal.getsignal(number) is self and os.getpid() != 1
        if self.previous == signal.SIG_DFL and is_fatal:
            try:
                _shut_down_all()
            finally:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        try:
            for exporter in list(_exporters):
                exporter._save()
        finally:
            if callable(self.previous):
                self.previous(number, frame)
