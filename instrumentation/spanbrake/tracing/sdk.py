"""Everything that spanbrake needs of OpenTelemetry's private names. Each is optional."""

from __future__ import annotations

import functools
from collections.abc import Callable

from opentelemetry import metrics, trace

_SETTERS = (
    (trace, "_set_tracer_provider"),
    (getattr(metrics, "_internal", None), "_set_meter_provider"),
)


def value_length_limit(span: trace.Span) -> int | None:
    """Where the SDK cuts a long attribute, which would leave JSON content invalid."""
    return getattr(getattr(span, "_limits", None), "max_span_attribute_length", None)


def watch_global_providers(callback: Callable[[], None]) -> bool:
    """From now on, call back whenever the application sets a global provider.

    OpenTelemetry announces this to nobody, and spans that only other libraries make would
    otherwise never give us the occasion to look. False if this version cannot be watched.
    """
    if not all(hasattr(module, name) for module, name in _SETTERS):
        return False
    for module, name in _SETTERS:
        setattr(module, name, _followed_by(getattr(module, name), callback))
    return True


def _followed_by(setter: Callable[..., None], callback: Callable[[], None]) -> Callable[..., None]:
    @functools.wraps(setter)
    def set_and_tell(*args: object, **kwargs: object) -> None:
        setter(*args, **kwargs)
        callback()

    return set_and_tell
