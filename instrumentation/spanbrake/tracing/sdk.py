"""Everything that spanbrake needs of OpenTelemetry's private names. Each is optional."""

from __future__ import annotations

import functools
from collections.abc import Callable

from opentelemetry import trace


def value_length_limit(span: trace.Span) -> int | None:
    """Where the SDK cuts a long attribute, which would leave JSON content invalid."""
    return getattr(getattr(span, "_limits", None), "max_span_attribute_length", None)


def watch_global_provider(callback: Callable[[], None]) -> Callable[[], None]:
    """Call back whenever the application sets the global provider. Returns the undoing.

    OpenTelemetry announces this to nobody, and spans that only other libraries make would
    otherwise never give us the occasion to look.
    """
    original = getattr(trace, "_set_tracer_provider", None)
    if original is None:
        return lambda: None

    @functools.wraps(original)
    def set_and_tell(*args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        callback()

    def undo() -> None:
        if trace._set_tracer_provider is set_and_tell:
            trace._set_tracer_provider = original

    trace._set_tracer_provider = set_and_tell
    return undo
