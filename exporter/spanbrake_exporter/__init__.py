"""A durable OpenTelemetry span exporter for OTLP backends, Langfuse and a local store."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanbrake_exporter._pipeline import at_capture_level
    from spanbrake_exporter._records import Record, from_request
    from spanbrake_exporter.content import Scrubber
    from spanbrake_exporter.destinations import Langfuse, Local, Otlp, choose_destinations
    from spanbrake_exporter.processor import DurableSpanProcessor, Stats

__all__ = [
    "DurableSpanProcessor",
    "Langfuse",
    "Local",
    "Otlp",
    "Record",
    "Scrubber",
    "Stats",
    "at_capture_level",
    "choose_destinations",
    "from_request",
]

_MODULES = {
    "DurableSpanProcessor": "processor",
    "Stats": "processor",
    "Scrubber": "content",
    "at_capture_level": "_pipeline",
    "Record": "_records",
    "from_request": "_records",
}


def __getattr__(name: str) -> object:
    # On demand, so that reading the local store does not load the OpenTelemetry SDK.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'destinations')}"), name)
