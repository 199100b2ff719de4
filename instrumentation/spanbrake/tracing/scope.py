"""The run in progress, as far as the span processor needs to know it.

It has a context variable of its own. OpenTelemetry's context would not do: frameworks attach
older ones, and some vendors replace it, and either would switch the guard off.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from spanbrake.tracing.dialects import Step
    from spanbrake.tracing.prices import Cost

SCOPE_NAME = "spanbrake"  # the instrumentation scope of our own spans


class Scope(Protocol):
    """A run. Spans that other libraries make inside one count towards it, once."""

    @property
    def labels(self) -> Mapping[str, Any]: ...

    @property
    def is_ambient(self) -> bool:
        """True for the stand-in that follows calls made outside any ``agent``."""

    def absorb(self, span: Span, step: Step, cost: Cost | None) -> None: ...


current_scope: ContextVar[Scope | None] = ContextVar("spanbrake.scope", default=None)
# The labels of the enclosing ``session``, which also holds outside any ``agent``.
session_labels: ContextVar[Mapping[str, str] | None] = ContextVar("spanbrake.labels", default=None)
