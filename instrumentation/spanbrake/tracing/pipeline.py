"""Which provider makes our spans, and which of our processors it carries."""

from __future__ import annotations

import threading
import time
from collections import Counter
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider

from spanbrake.tracing.marks import Marks
from spanbrake.tracing.recorder import Recorder
from spanbrake.tracing.scope import SCOPE_NAME
from spanbrake_exporter import DurableSpanProcessor, choose_destinations
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import report_fault, warn_once
from spanbrake_exporter.settings import Settings

if TYPE_CHECKING:
    from spanbrake.tracing.processor import AgentSpanProcessor

# A provider keeps a processor for good, so a later set-up takes the earlier one's over.
_processors: WeakKeyDictionary[TracerProvider, AgentSpanProcessor] = WeakKeyDictionary()


class Pipeline:
    """Joins the application's provider, and runs a private one for as long as there is none.

    The global provider can be set only once. Taking it would silence an application that sets
    its own later.
    """

    def __init__(
        self, provider: trace.TracerProvider | None, settings: Settings, recorder: Recorder
    ) -> None:
        self._settings = settings
        self._recorder = recorder
        self._lock = threading.Lock()
        self._joined: trace.TracerProvider | None = None
        self._exporters: list[DurableSpanProcessor] = []
        self._private_is_used = False
        if settings.content_destinations is not None:
            recorder.attach = self._attach
        provider = provider or _global_provider()
        if provider is not None:
            self._join(provider)
        else:
            self._run_private()

    @property
    def is_shared(self) -> bool:
        """Whether other libraries can make spans beside ours."""
        return self._joined is not None

    def tracer(self) -> trace.Tracer:
        if self._joined is None:
            self._private_is_used = True
        return self._tracer

    def look_for_provider(self) -> None:
        if self._joined is not None or (provider := _global_provider()) is None:
            return
        try:
            with self._lock:
                if self._joined is None:
                    # Spans that are open on the private provider still need their exporter.
                    while self._exporters and not self._private_is_used:
                        self._exporters.pop().shutdown()
                    self._join(provider)
        except Exception:
            report_fault("join the application's tracer provider")

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        flushes = [exporter.force_flush for exporter in self._exporters]
        if self._joined is not None and hasattr(self._joined, "force_flush"):
            flushes.append(self._joined.force_flush)
        results = [flush(max(1, int((deadline - time.monotonic()) * 1000))) for flush in flushes]
        return all(result is not False for result in results)

    def shutdown(self) -> None:
        """Send what is left and fall silent. The application's provider stays in service."""
        if isinstance(self._joined, TracerProvider):
            _processors[self._joined].use(None)
        for exporter in self._exporters:
            exporter.shutdown()

    def count_drops(self) -> dict[str, int]:
        drops: Counter[str] = Counter()
        for exporter in self._exporters:
            drops.update(exporter.stats().dropped)
        return drops

    def _run_private(self) -> None:
        resource = Resource.create()
        self._adopt_environment(resource)
        resource = resource.merge(Resource({attr.ENVIRONMENT: self._recorder.environment}))
        # The exporter sees to its own flush at exit.
        # It needs no marking processor, since no other library can make spans on it.
        private = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._export_from(private, ours=True)
        self._tracer: trace.Tracer = private.get_tracer(SCOPE_NAME)

    def _join(self, provider: trace.TracerProvider) -> None:
        self._adopt_environment(getattr(provider, "resource", None))
        if isinstance(provider, TracerProvider):
            self._export_from(provider, ours=False)
            if provider not in _processors:
                from spanbrake.tracing.processor import AgentSpanProcessor

                _processors[provider] = AgentSpanProcessor()
                provider.add_span_processor(_processors[provider])
            _processors[provider].use(self._recorder)
        else:
            warn_once(
                f"The tracer provider ({type(provider).__module__}) takes no span processors. "
                "Guards work, and spanbrake's spans leave through that provider with their cost "
                "and loop marks. To reach Langfuse, OTLP or the local store instead, pass an "
                "OpenTelemetry SDK provider: instrument(tracer_provider=..., destinations=[...])."
            )
        self._tracer = provider.get_tracer(SCOPE_NAME)
        self._joined = provider

    def _export_from(self, provider: TracerProvider, *, ours: bool) -> None:
        settings = self._settings
        destinations = settings.destinations
        if destinations is None:
            destinations = tuple(choose_destinations(provider, ours=ours))
        if destinations:
            exporter = DurableSpanProcessor(
                destinations,
                home=settings.home,
                capture=settings.capture,
                content_destinations=settings.content_destinations,
                environment=self._recorder.environment,
                scrubber=self._recorder.scrubber,
                flush_interval=settings.flush_interval,
            )
            provider.add_span_processor(exporter)
            self._exporters.append(exporter)

    def _adopt_environment(self, resource: Resource | None) -> None:
        known = {} if resource is None else resource.attributes
        named = known.get(attr.ENVIRONMENT) or known.get("deployment.environment")
        self._recorder.environment = self._settings.environment or str(named or "dev")
        if self._recorder.metrics is not None:
            self._recorder.metrics.environment = self._recorder.environment

    def _attach(self, span: trace.Span, content: Marks) -> None:
        if self._exporters:
            self._exporters[-1].attach(span, content)


def _global_provider() -> trace.TracerProvider | None:
    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider
