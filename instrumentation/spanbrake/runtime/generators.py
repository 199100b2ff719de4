"""Wrap a generator so that its body runs inside a scope, and its consumer does not."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from spanbrake.runtime import place
from spanbrake.runtime.steps import Steps, adrive, drive


class Activity(Protocol):
    def begin(self) -> Steps[place.Place]: ...

    def saw(self, item: object) -> None: ...

    def end(self, error: BaseException | None) -> None: ...


def is_generator_function(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


class _Body:
    """Keeps the body's place between its steps, with whatever scopes the body opened itself."""

    def __init__(self, inside: place.Place) -> None:
        self._inside = inside

    @contextmanager
    def step(self) -> Iterator[None]:
        tokens = place.enter(self._inside)
        try:
            yield
        finally:
            self._inside = place.here()
            place.leave(tokens)


def wrap_generator(
    function: Callable[..., Any], start: Callable[[tuple[Any, ...], dict[str, Any]], Activity]
) -> Callable[..., Any]:
    @functools.wraps(function)
    def relay(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        inner, activity = function(*args, **kwargs), start(args, kwargs)
        body = _Body(drive(activity.begin()))
        resume, value = inner.send, None
        while True:
            try:
                with body.step():
                    item = resume(value)
            except StopIteration as done:
                activity.end(None)
                return done.value
            except BaseException as error:
                activity.end(error)
                raise
            activity.saw(item)
            try:
                resume, value = inner.send, (yield item)
            except BaseException as error:
                resume, value = inner.throw, error

    @functools.wraps(function)
    async def arelay(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        inner, activity = function(*args, **kwargs), start(args, kwargs)
        body = _Body(await adrive(activity.begin()))
        resume, value = inner.asend, None
        while True:
            try:
                with body.step():
                    item = await resume(value)
            except StopAsyncIteration:
                activity.end(None)
                return
            except BaseException as error:
                activity.end(error)
                raise
            activity.saw(item)
            try:
                resume, value = inner.asend, (yield item)
            except BaseException as error:
                resume, value = inner.athrow, error

    return arelay if inspect.isasyncgenfunction(function) else relay
