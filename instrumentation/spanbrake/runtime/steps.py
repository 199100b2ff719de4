"""Logic that is written once and runs both blocking and under asyncio.

Such logic is a generator. Where it has to wait, it yields the two ways of doing so, and one of
the two drivers here picks its own.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any

type Wait = tuple[Callable[[], Any], Callable[[], Awaitable[Any]]]
type Steps[T] = Generator[Wait, Any, T]


def drive[T](steps: Steps[T]) -> T:
    resume: Callable[[Any], Wait] = steps.send
    value: Any = None
    while True:
        try:
            blocking, _ = resume(value)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            value = None  # an exception that stayed here would hold this frame in a cycle
        try:
            resume, value = steps.send, blocking()
        except BaseException as error:
            resume, value = steps.throw, error


async def adrive[T](steps: Steps[T]) -> T:
    resume: Callable[[Any], Wait] = steps.send
    value: Any = None
    while True:
        try:
            _, awaitable = resume(value)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        finally:
            value = None
        try:
            resume, value = steps.send, await awaitable()
        except BaseException as error:
            resume, value = steps.throw, error


def current_task() -> object:
    """None in blocking code, and under another event loop than asyncio's."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def sleep(seconds: float) -> Wait:
    return lambda: time.sleep(seconds), lambda: asyncio.sleep(seconds)


def off_loop(function: Callable[[], Any]) -> Wait:
    """Call a function that may block."""
    return function, lambda: asyncio.to_thread(function)
