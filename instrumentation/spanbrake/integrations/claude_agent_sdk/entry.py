"""Guarded twins of the SDK's two entry points."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any, Unpack, cast

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, Message, ResultMessage, Transport

from spanbrake.integrations.claude_agent_sdk import tap
from spanbrake.integrations.claude_agent_sdk.connection import Connection
from spanbrake.integrations.framework import AgentOptions, Guard

type Prompt = str | AsyncIterable[dict[str, Any]]


def guard[T: Callable[..., AsyncIterator[Message]] | type[ClaudeSDKClient]](
    entry: T, /, **options: Unpack[AgentOptions]
) -> T:
    """Take ``query`` or the class ``ClaudeSDKClient``, and return one to use in its place.

    Each call of ``query`` is a run, and so is each prompt that a client answers. A stopped run
    raises ``Stopped`` in place of its ``ResultMessage``, which would report a success.
    """
    if not callable(entry) or (isinstance(entry, type) and not issubclass(entry, ClaudeSDKClient)):
        raise TypeError(
            f"guard() takes query or the class ClaudeSDKClient, not {type(entry).__name__}"
        )
    tap.install()
    if isinstance(entry, type):
        # A subclass goes first, so that its own constructor and methods lead to the guarded ones.
        bases = (_Client,) if entry is ClaudeSDKClient else (entry, _Client)
        return cast(T, type(entry.__name__, bases, {"_guard": Guard(options)}))
    return cast(T, _guard_query(entry, Guard(options)))


def _guard_query(query: Callable[..., Any], guard: Guard) -> Callable[..., AsyncIterator[Message]]:
    @functools.wraps(query)
    async def guarded(
        *,
        prompt: Prompt,
        options: ClaudeAgentOptions | None = None,
        transport: Transport | None = None,
    ) -> AsyncIterator[Message]:
        connection = Connection(guard, options or ClaudeAgentOptions(), is_one_run=True)
        messages = query(prompt=prompt, options=connection.options, transport=tap.wrap(transport))
        try:
            # The SDK starts the CLI on the way to the first message.
            with connection.main().invocation.entered(), tap.connecting(connection):
                message = await anext(messages, None)
            while message is not None:
                yield message
                message = await anext(messages, None)
        except BaseException as error:
            await connection.close(error)
            raise
        finally:
            await messages.aclose()
        await connection.close(None)

    return guarded


class _Client(ClaudeSDKClient):
    _guard: Guard
    _connection: Connection | None = None

    def __init__(
        self, options: ClaudeAgentOptions | None = None, transport: Transport | None = None
    ) -> None:
        super().__init__(options, tap.wrap(transport))

    async def connect(self, prompt: Prompt | None = None) -> None:
        given = self.options
        connection = Connection(self._guard, given, is_one_run=False)
        self.options = connection.options
        try:
            with tap.connecting(connection):
                await super().connect(prompt)
        finally:
            self.options = given
        self._connection = connection

    async def query(self, prompt: Prompt, session_id: str = "default") -> None:
        if self._connection is not None:
            await self._connection.expect_prompt()
        await super().query(prompt, session_id)

    def receive_messages(self) -> AsyncIterator[Message]:
        return self._with_stops(super().receive_messages())

    def receive_response(self) -> AsyncIterator[Message]:
        return self._with_stops(super().receive_response())

    async def disconnect(self) -> None:
        await self._disconnect(None)

    async def __aexit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> bool:
        await self._disconnect(exc_val)
        return await super().__aexit__(exc_type, exc_val, exc_tb)

    async def _disconnect(self, error: BaseException | None) -> None:
        connection, self._connection = self._connection, None
        try:
            await super().disconnect()
        finally:
            if connection is not None:
                await connection.close(error)

    async def _with_stops(self, messages: AsyncIterator[Message]) -> AsyncIterator[Message]:
        async for message in messages:
            if isinstance(message, ResultMessage) and self._connection is not None:
                self._connection.raise_stop_of(message.uuid)
            yield message
