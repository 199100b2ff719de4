"""A model request and its reply, in terms that belong to no one provider."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from spanbrake.tracing.usage import Usage


class ToolUse(NamedTuple):
    id: str
    name: str
    arguments: Any


class ToolResult(NamedTuple):
    id: str
    content: Any
    is_error: bool


@dataclass(slots=True)
class Reply:
    id: str | None = None
    model: str | None = None
    finish_reason: str | None = None
    usage: Usage | None = None
    text: str = ""
    tool_uses: Sequence[ToolUse] = ()
    message: Any = None
    """In the provider's own form, as a request would carry it."""
    is_partial: bool = False
    is_estimated: bool = False
    """The provider reported no usage, so ``usage`` is a guess from the sizes."""
    first_chunk_seconds: float | None = None


class Format(Protocol):
    """How to read and edit one provider's messages. No method changes its arguments."""

    def tool_uses(self, message: Any) -> Sequence[ToolUse]: ...

    def tool_results(self, message: Any) -> Sequence[ToolResult]: ...

    def text(self, message: Any) -> str: ...

    def is_human(self, message: Any) -> bool: ...

    def means_the_same(self, first: Any, second: Any) -> bool:
        """For messages, system prompts or tool lists that differ: is it only in cache markers?"""

    def with_warning(self, message: Any, call_id: str | None, warning: str) -> Any:
        """A copy with the warning after one tool's result, or at the end if no id is given."""

    def to_genai(self, message: Any) -> dict[str, Any]:
        """A new dictionary with the message as the GenAI conventions write it: role and parts."""

    def system_to_genai(self, system: Any) -> list[Any]: ...

    def tools_to_genai(self, tools: Any) -> list[Any]: ...


@dataclass(slots=True)
class Request:
    provider: str | None
    model: str
    format: Format | None = None
    """None where the messages are not known. The call is then only counted and priced."""
    messages: Sequence[Any] = ()
    system: Any = None
    tools: Any = None
    max_tokens: int | None = None
    stream: bool = False
    continues: str | None = None
    """The reply that the server continues from. ``messages`` then holds only what is new."""
    is_async: bool = False
    model_is_alias: bool = False
    """A deployment's name, say: only the reply will tell which model it is."""
