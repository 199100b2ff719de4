"""What a script is made of."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, get_args

type Json = dict[str, Any]
Break = Literal["overloaded", "cut", "hang"]


@dataclass(frozen=True)
class ToolCall:
    """A ``tool_use`` block. Without an ``id`` it gets a new one each time that it is served."""

    name: str
    input: Mapping[str, Any] = field(default_factory=dict)
    id: str | None = None


class Reply:
    """A model's reply, served streamed or whole as the request asks.

    Args:
        content: Text, tool calls, and any other block as the API spells it.
        stop_reason: By default ``tool_use`` if a tool is called, and otherwise ``end_turn``.
        usage: The API's usage fields. Input and output tokens are estimated if left out.
        model: The model that answers; by default the one that was asked.
        id: The message's id; by default a new one each time.
        delay: Seconds before the first byte.
        chunk_size: Characters in each streamed delta.
        chunk_delay: Seconds between streamed events.
        breaks: What happens halfway: an ``overloaded`` error, a ``cut`` connection, or a ``hang``
            that lasts until the server closes.
        headers: More response headers.
        extra: More top-level fields of the message, such as ``stop_details``.
    """

    def __init__(
        self,
        *content: str | ToolCall | Mapping[str, Any],
        stop_reason: str | None = None,
        usage: Mapping[str, Any] | None = None,
        model: str | None = None,
        id: str | None = None,
        delay: float = 0,
        chunk_size: int = 16,
        chunk_delay: float = 0,
        breaks: Break | None = None,
        headers: Mapping[str, str] | None = None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        for block in content:
            if not isinstance(block, str | ToolCall | Mapping):
                raise TypeError(f"A Reply holds text, ToolCalls and dicts, not {block!r}")
        if breaks not in (None, *get_args(Break)):
            raise ValueError(f"breaks must be one of {get_args(Break)}, not {breaks!r}")
        if chunk_size < 1:
            raise ValueError(f"chunk_size must be at least 1, not {chunk_size!r}")
        self.content = content
        self.stop_reason = stop_reason
        self.usage = usage or {}
        self.model = model
        self.id = id
        self.delay = delay
        self.chunk_size = chunk_size
        self.chunk_delay = chunk_delay
        self.breaks = breaks
        self.headers = headers or {}
        self.extra = extra or {}

    def __repr__(self) -> str:
        return f"Reply({', '.join(map(repr, self.content))})"


@dataclass(frozen=True)
class ApiError:
    """An error status. ``type`` defaults to the API's name for that status."""

    status: int
    message: str | None = None
    _: KW_ONLY
    retry_after: float | str | None = None
    type: str | None = None
    details: Mapping[str, Any] | None = None
    headers: Mapping[str, str] | None = None
    delay: float = 0


@dataclass(frozen=True)
class Disconnect:
    """The connection closes with no answer."""

    delay: float = 0


class Events:
    """A stream of exactly these events. Bytes go out as they are; ``cut`` drops the connection."""

    def __init__(
        self, *events: Mapping[str, Any] | bytes, cut: bool = False, delay: float = 0
    ) -> None:
        self.events = events
        self.cut = cut
        self.delay = delay


Step = Reply | ApiError | Disconnect | Events
type Script = Iterable[Step | str] | Callable[[Json], Step | str]
