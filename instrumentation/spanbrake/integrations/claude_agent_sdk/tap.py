"""Read what the CLI writes, in its order and before the SDK does.

Hooks carry no usage. The SDK's messages do, but they wait in a queue for the application while
the hooks go on, so a budget that relied on them would lag behind. ``read_messages`` is part of
the public ``Transport``; the one private name here is the class of the default transport.
"""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import wrapt
from claude_agent_sdk import Transport
from claude_agent_sdk._internal.transport.subprocess_cli import SubprocessCLITransport

from spanbrake.integrations.claude_agent_sdk.connection import Connection

Frames = AsyncIterator[dict[str, Any]]

# A list, so that the first reader can empty it for every task that inherits it.
_connecting: ContextVar[list[Connection] | None] = ContextVar("spanbrake.claude", default=None)


@functools.cache
def install() -> None:
    def read_messages(original: Any, _: object, args: Any, kwargs: Any) -> Frames:
        return _tapped(original(*args, **kwargs))

    wrapt.wrap_function_wrapper(SubprocessCLITransport, "read_messages", read_messages)


@contextmanager
def connecting(connection: Connection) -> Iterator[None]:
    """The transport that begins to be read in this block is the connection's."""
    token = _connecting.set([connection])
    try:
        yield
    finally:
        _connecting.reset(token)


def wrap(transport: Transport | None) -> Any:
    """The application's own transport, if it has one, tapped in the same way."""
    return None if transport is None else _Tapped(transport)


class _Tapped:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def read_messages(self) -> Frames:
        return _tapped(self._transport.read_messages())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


def _tapped(frames: Frames) -> Frames:
    waiting = _connecting.get()
    return waiting.pop().relay(frames) if waiting else frames
