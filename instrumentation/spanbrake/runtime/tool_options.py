"""What ``@tool`` declares about a function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

ATTRIBUTE = "__spanbrake_tool__"


@dataclass(frozen=True, slots=True, eq=False)
class ToolOptions:
    name: str = ""
    idempotent: bool = False
    polling: bool = False
    fallback: Callable[..., Any] | None = None
    approval: bool | tuple[str, ...] = False
    timeout: float | None = None
    defaults: dict[str, Any] = field(default_factory=dict)

    def shown(self, arguments: object) -> Mapping[str, Any]:
        """The arguments that a person sees in an approval."""
        if isinstance(self.approval, bool) or not isinstance(arguments, Mapping):
            return {}
        given = {**self.defaults, **arguments}
        return {name: given[name] for name in self.approval if name in given}


PLAIN = ToolOptions()


def options_of(tool: object) -> ToolOptions:
    """The options of a decorated function, or of the one inside a framework's tool object."""
    for holder in (tool, getattr(tool, "func", None)):
        options = getattr(holder, ATTRIBUTE, None)
        if isinstance(options, ToolOptions):
            return options
    return PLAIN
