"""The application side of ``delivery.py``: one scenario, in a process of its own."""

import json
import logging
import os
import statistics
import sys
import time

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider


def attributes(number):
    """A priced model span with no content, as spanbrake makes it."""
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "anthropic",
        "gen_ai.agent.name": "researcher",
        "gen_ai.request.model": "claude-sonnet-5-6",
        "gen_ai.request.max_tokens": 1024,
        "gen_ai.response.id": f"msg_{number:024}",
        "gen_ai.usage.input_tokens": 1000 + number % 5000,
        "gen_ai.usage.output_tokens": number % 700,
        "gen_ai.usage.cost": number * 1e-7,
        "spanbrake.run.id": f"{number // 50:016x}",
        "spanbrake.run.name": "researcher",
        "spanbrake.turn": number % 50 + 1,
    }


def make_processor(kind):
    if kind == "none":
        return SpanProcessor()
    if kind == "spanbrake":
        from spanbrake_exporter import DurableSpanProcessor

        return DurableSpanProcessor()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    return BatchSpanProcessor(OTLPSpanExporter())


def emit(number):
    tracer.start_span("chat", attributes=attributes(number)).end()


def burst(count, pause=0.0):
    """Emit, wait for the word to go on, and flush. Reports the CPU time of all three."""
    began = time.process_time()
    for number in range(int(count)):
        emit(number)
        if pause:
            time.sleep(pause)
    print("emitted", flush=True)
    input()
    flushed = provider.force_flush(120_000)
    cpu = time.process_time() - began
    return {"cpu": cpu, "flushed": flushed}


def until_killed():
    """Write each span's id and end time straight to the pipe."""
    while True:
        span = tracer.start_span("chat", attributes=attributes(1))
        span.end()
        os.write(1, f"{span.context.span_id:016x} {time.time()}\n".encode())
        time.sleep(0.01)


def steps(count):
    """A step is a model span and a tool span. The pause stands for the wait for the model."""
    times = []
    for number in range(int(count)):
        began = time.perf_counter()
        emit(number), emit(number)
        times.append(time.perf_counter() - began)
        time.sleep(0.005)
    cuts = statistics.quantiles(times[200:], n=100)
    return {"p50": cuts[49] * 1e6, "p99": cuts[98] * 1e6}


if __name__ == "__main__":
    logging.disable()
    kind, scenario, *numbers = sys.argv[1:]
    provider = TracerProvider(shutdown_on_exit=False)
    processor = make_processor(kind)
    provider.add_span_processor(processor)
    tracer = provider.get_tracer("benchmark")
    print(json.dumps(globals()[scenario](*map(float, numbers))), flush=True)
    input()  # until it is killed: nothing is credited to an exit hook
