"""Spans kept in memory, for assertions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanbrake_exporter.attributes import OPERATION


class CapturedSpans:
    """A tracer provider and the spans that have ended on it, in the order of their ending."""

    def __init__(self, provider: TracerProvider) -> None:
        self.provider = provider
        self._exporter = InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))

    @property
    def spans(self) -> list[ReadableSpan]:
        return list(self._exporter.get_finished_spans())

    @property
    def models(self) -> list[ReadableSpan]:
        return self._with_operation("chat")

    @property
    def tools(self) -> list[ReadableSpan]:
        return self._with_operation("execute_tool")

    @property
    def agents(self) -> list[ReadableSpan]:
        return self._with_operation("invoke_agent")

    def clear(self) -> None:
        self._exporter.clear()

    def _with_operation(self, name: str) -> list[ReadableSpan]:
        return [span for span in self.spans if (span.attributes or {}).get(OPERATION) == name]


@contextmanager
def capture_spans(**provider_options: Any) -> Iterator[CapturedSpans]:
    """Make a provider that keeps its spans, for ``instrument(tracer_provider=...)``.

    Options, such as ``sampler``, go to ``TracerProvider``. The global provider is left alone, and
    the spans stay readable after the block.
    """
    provider = TracerProvider(**{"shutdown_on_exit": False, **provider_options})
    try:
        yield CapturedSpans(provider)
    finally:
        provider.shutdown()
