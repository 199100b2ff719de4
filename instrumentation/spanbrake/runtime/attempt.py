"""One try at a tool's function, blocking or awaited, within its timeout."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from time import thread_time
from typing import Any

from spanbrake.runtime.steps import Wait


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class Attempt:
    """Holds the result or the exception. Only a cancellation passes through."""

    value: Any = None
    error: Exception | None = None
    cpu_seconds: float | None = None
    """None for a coroutine, whose thread does other tasks' work in between."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        timeout: float | None,
    ) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._timeout = timeout

    @property
    def wait(self) -> Wait:
        return self.run, self._arun

    def run(self) -> None:
        try:
            self.value = self._call() if self._timeout is None else self._call_in_thread()
        except Exception as error:
            self.error = error

    async def _arun(self) -> None:
        try:
            if is_async(self._function):
                value = self._function(*self._args, **self._kwargs)
            else:
                await asyncio.to_thread(self.run)
                value = self.value
            if inspect.isawaitable(value):
                self.value = self.cpu_seconds = None
                self.value = await self._within_timeout(value)
        except Exception as error:
            self.error = error

    async def _within_timeout(self, work: Any) -> Any:
        if self._timeout is None:
            return await work
        try:
            async with asyncio.timeout(self._timeout) as limit:
                return await work
        except TimeoutError as error:
            if limit.expired():
                raise self._too_slow() from error
            raise

    def _call(self) -> Any:
        began = thread_time()
        try:
            return self._function(*self._args, **self._kwargs)
        finally:
            self.cpu_seconds = thread_time() - began

    def _call_in_thread(self) -> Any:
        # Python cannot interrupt a function. It is left to finish, on a thread that does not
        # hold up the exit as a pool's would.
        future: Future[Any] = Future()

        def work() -> None:
            try:
                future.set_result(self._call())
            except BaseException as error:
                future.set_exception(error)

        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(work,), name="spanbrake-tool", daemon=True).start()
        if not wait([future], self._timeout).done:
            raise self._too_slow()
        return future.result()

    def _too_slow(self) -> TimeoutError:
        return TimeoutError(f"The tool took longer than its timeout of {self._timeout:g} s.")
