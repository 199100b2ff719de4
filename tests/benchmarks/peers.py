"""How each library under comparison is installed and used. Each runs in its own environment."""

import logging
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import wraps

SHARED_PINS = (
    "anthropic==2.25.0",
    "httpx2==2.18.5",
    "opentelemetry-sdk==1.46.2",
    "protobuf==7.37.1",
    "pydantic==2.14.4",
)
STOCK_EXPORTER = "opentelemetry-exporter-otlp-proto-http==1.46.2"


@dataclass(frozen=True)
class Settings:
    content: bool = True
    sdk_tracing: bool = False
    metrics: bool = False


class Bare:
    """The client alone, and what the others override."""

    requirements = ()
    automatic = True  # instruments the client, with no code around each call
    tool = None  # a decorator, where the library has one

    def __init__(self, settings):
        self.settings = settings

    @classmethod
    def supports(cls, settings):
        return True

    def client_options(self):
        return {} if self.settings.sdk_tracing else {"open_telemetry": False}

    def run(self):
        return nullcontext()

    def create(self, client, **request):
        return client.messages.create(**request)

    def read_events(self, client, **request):
        for _ in client.messages.create(**request, stream=True):
            pass

    def read_text(self, client, **request):
        with client.messages.stream(**request) as stream:
            for _ in stream.text_stream:
                pass
            return stream.get_final_message()

    def flush(self):
        pass


def global_provider():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider()
    trace.set_tracer_provider(provider)
    return provider


def metric_readers():
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    return [InMemoryMetricReader()]


def set_up_metrics(settings):
    if settings.metrics:
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider

        metrics.set_meter_provider(MeterProvider(metric_readers()))


class Spanbrake(Bare):
    full_history = False
    destinations = ("otlp",)

    def __init__(self, settings):
        super().__init__(settings)
        import spanbrake

        set_up_metrics(settings)
        if settings.sdk_tracing:
            global_provider()  # without one the SDK would record nothing, and cost less
        spanbrake.instrument(
            destinations=self.destinations,
            capture="all" if settings.content else "off",
            full_history=self.full_history,
        )
        self.spanbrake, self.tool = spanbrake, spanbrake.tool

    def run(self):
        return self.spanbrake.agent("benchmark")

    def flush(self):
        assert self.spanbrake.flush(120)


class SpanbrakeFullHistory(Spanbrake):
    full_history = True


class SpanbrakeUnexported(Spanbrake):
    """Spans are made, and go nowhere. What this saves is the exporter's part."""

    destinations = ()


class SpanbrakeUnsampled(SpanbrakeUnexported):
    """No span is recorded. What is left is the hook, the guard and pricing."""

    def __init__(self, settings):
        os.environ["OTEL_TRACES_SAMPLER"] = "always_off"
        super().__init__(settings)


class StockPipeline(Bare):
    """The OpenTelemetry SDK's batch processor and OTLP exporter, as these libraries advise."""

    def __init__(self, settings):
        super().__init__(settings)
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        set_up_metrics(settings)
        self.provider = global_provider()
        self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self.tracer = self.provider.get_tracer("benchmark")

    def run(self):
        return self.tracer.start_as_current_span("benchmark")

    def flush(self):
        self.provider.force_flush()


class AnthropicTracing(StockPipeline):
    requirements = (STOCK_EXPORTER,)

    def client_options(self):
        mode = "content" if self.settings.content else "metadata_only"
        return {"open_telemetry": {"traces": {"content_mode": mode}}}


class OtelGenAi(StockPipeline):
    requirements = ("opentelemetry-instrumentation-genai-anthropic==1.3b0", STOCK_EXPORTER)

    def __init__(self, settings):
        mode = "SPAN_ONLY" if settings.content else "NO_CONTENT"
        os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = mode
        super().__init__(settings)
        from opentelemetry.instrumentation.genai.anthropic import AnthropicInstrumentor

        AnthropicInstrumentor().instrument()

    def tool(self, function):
        from opentelemetry.util.genai.handler import TelemetryHandler

        handler = TelemetryHandler()

        @wraps(function)
        def traced(**arguments):
            with handler.tool(function.__name__) as invocation:
                invocation.arguments = arguments
                invocation.tool_result = result = function(**arguments)
                return result

        return traced


class OpenLlmetry(StockPipeline):
    requirements = ("opentelemetry-instrumentation-anthropic==0.64.2", STOCK_EXPORTER)

    def __init__(self, settings):
        os.environ["TRACELOOP_TRACE_CONTENT"] = str(settings.content).lower()
        os.environ["TRACELOOP_TELEMETRY"] = "false"
        super().__init__(settings)
        from opentelemetry.instrumentation.anthropic import AnthropicInstrumentor

        AnthropicInstrumentor().instrument()


class OpenInference(StockPipeline):
    requirements = (
        "openinference-instrumentation-anthropic==3.1.0",
        "openinference-instrumentation==0.1.87",
        STOCK_EXPORTER,
    )

    def __init__(self, settings):
        super().__init__(settings)
        from openinference.instrumentation import OITracer, TraceConfig
        from openinference.instrumentation.anthropic import AnthropicInstrumentor

        # It passes the SDK's limit of 128 attributes on long runs, which warns of each one.
        logging.getLogger("opentelemetry.attributes").setLevel(logging.ERROR)
        config = TraceConfig(hide_inputs=not settings.content, hide_outputs=not settings.content)
        AnthropicInstrumentor().instrument(config=config)
        self._tools = OITracer(self.tracer, config)

    def tool(self, function):
        return self._tools.tool(function)


class Logfire(Bare):
    requirements = ("logfire==6.3.0", STOCK_EXPORTER)

    @classmethod
    def supports(cls, settings):
        return settings.content

    def __init__(self, settings):
        super().__init__(settings)
        import logfire

        metrics = settings.metrics and logfire.MetricsOptions(additional_readers=metric_readers())
        logfire.configure(send_to_logfire=False, console=False, fleet=False, metrics=metrics)
        logfire.instrument_anthropic()
        self.logfire = logfire

    def tool(self, function):
        return self.logfire.instrument(record_return=True)(function)

    def run(self):
        return self.logfire.span("benchmark")

    def flush(self):
        self.logfire.force_flush(120_000)


class Langfuse(Bare):
    requirements = ("langfuse==5.4.0", STOCK_EXPORTER)
    automatic = False

    def __init__(self, settings):
        super().__init__(settings)
        import langfuse

        set_up_metrics(settings)
        self.langfuse = langfuse.Langfuse(timeout=120)
        self._observe = langfuse.observe

    def tool(self, function):
        return self._observe(as_type="tool")(function)

    def run(self):
        return self.langfuse.start_as_current_observation(name="benchmark", as_type="agent")

    def _generation(self, call, client, request):
        content = self.settings.content
        with self.langfuse.start_as_current_observation(
            name="chat",
            as_type="generation",
            model=request["model"],
            input=request if content else None,
        ) as generation:
            reply = call(client, **request)
            if reply is not None:
                usage = {"input": reply.usage.input_tokens, "output": reply.usage.output_tokens}
                generation.update(output=reply.content if content else None, usage_details=usage)
            return reply

    def create(self, client, **request):
        return self._generation(super().create, client, request)

    def read_events(self, client, **request):
        return self._generation(super().read_events, client, request)

    def read_text(self, client, **request):
        return self._generation(super().read_text, client, request)

    def flush(self):
        self.langfuse.flush()


PARTS = {"spanbrake-unsampled": SpanbrakeUnsampled, "spanbrake-unexported": SpanbrakeUnexported}
OURS = {"spanbrake": Spanbrake, "spanbrake-full": SpanbrakeFullHistory, **PARTS}
PEERS = {
    "anthropic": AnthropicTracing,
    "otel-genai": OtelGenAi,
    "openllmetry": OpenLlmetry,
    "openinference": OpenInference,
    "logfire": Logfire,
    "langfuse": Langfuse,
}
LIBRARIES = OURS | PEERS
