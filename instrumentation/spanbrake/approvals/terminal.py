"""A prompt on the terminal that the process runs in."""

import getpass
import os
import select
import threading
from collections.abc import Callable
from typing import BinaryIO

from spanbrake.approvals.channels import ChannelError
from spanbrake.approvals.records import Request

_CHECK_EVERY = 0.1
_SHORT = {"y": "approve", "yes": "approve", "n": "reject", "no": "reject"}
_one_at_a_time = threading.Lock()


class Terminal:
    """Asks on the controlling terminal, one request at a time. With none, the channel fails."""

    def __call__(self, request: Request, is_over: Callable[[], bool] = lambda: False) -> str | None:
        with _one_at_a_time:
            if is_over():
                return None
            with _open() as tty:
                tty.write(f"\n{request}\n".encode())
                return _read_choice(tty, request, is_over)


def local_user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None


def _open() -> BinaryIO:
    try:
        import termios

        tty = os.fdopen(os.open("/dev/tty", os.O_RDWR), "r+b", buffering=0)
    except (ImportError, OSError) as error:
        raise ChannelError("the process has no terminal") from error
    if os.tcgetpgrp(tty.fileno()) != os.getpgrp():
        tty.close()  # reading from the background would suspend the whole process
        raise ChannelError("the process runs in the background")
    # What was typed before the question appeared is no answer to it.
    termios.tcflush(tty, termios.TCIFLUSH)
    return tty


def _read_choice(tty: BinaryIO, request: Request, is_over: Callable[[], bool]) -> str | None:
    while True:
        tty.write(f"{'/'.join(request.choices)}> ".encode())
        while not select.select([tty], [], [], _CHECK_EVERY)[0]:
            if is_over():
                tty.write(b"\nThis request no longer waits here.\n")
                return None
        line = tty.read(1024)
        if not line:
            raise ChannelError("the terminal's input ended")
        word = line.decode(errors="replace").strip().lower()
        if (choice := _SHORT.get(word, word)) in request.choices:
            return choice


def _after_fork() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
