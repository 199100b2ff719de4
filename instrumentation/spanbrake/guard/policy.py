"""The policy gate: a user's function that rules on each tool call before it runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Ruling:
    action: Literal["allow", "instruct", "deny"]
    message: str = ""


def allow() -> Ruling:
    """Run the call."""
    return Ruling("allow")


def instruct(message: str) -> Ruling:
    """Skip the call and give the model this message in place of a result. The run goes on."""
    return Ruling("instruct", message)


def deny(message: str = "") -> Ruling:
    """Skip the call and stop the run."""
    return Ruling("deny", message)


type Gate = Callable[[str, Mapping[str, Any]], Ruling | Awaitable[Ruling]]
