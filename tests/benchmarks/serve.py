"""Spans per CPU second and memory of ``spanbrake serve`` under a steady load. Linux only.

    python tests/benchmarks/serve.py [--spans N] [--rate N] [--open N] [--collector] [-- --no-store]

The runs are unmarked and carry tool arguments and results; half of them repeat themselves.
``--open`` runs begin together. ``--collector`` times the sidecar on the same spans instead.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from collector.servers import Collector
from support.otlp import Receiver, wait_until
from support.serving import Serve, body_of, interleaved, send, varied_run

BATCH = 512  # an SDK's default


def spans_in(request):
    groups = request.resource_spans
    return [span for group in groups for scope in group.scope_spans for span in scope.spans]


def bodies(runs):
    """The same runs over and over, each time under new trace ids."""
    spans = interleaved([varied_run(seed) for seed in range(runs)])
    requests = [
        ExportTraceServiceRequest.FromString(body_of(spans[at : at + BATCH]))
        for at in range(0, len(spans), BATCH)
    ]
    while True:
        prefix = os.urandom(8)
        for request in requests:
            batch = spans_in(request)
            for span in batch:
                span.trace_id = prefix + span.trace_id[8:]
            yield request.SerializeToString(), len(batch)


def cpu_seconds(server):
    fields = Path(f"/proc/{server.child.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def is_idle(server):
    before = cpu_seconds(server)
    time.sleep(1)
    return cpu_seconds(server) - before < 0.05


def drain(backend):
    """How many spans have come since the last call."""
    count = 0
    while backend.requests:
        request = backend.requests.pop(0)
        count += len(spans_in(request.message))
        request.body = b""
    return count


def measure(server, backend, load, count, rate):
    sent = size = arrived = 0
    memory = []
    next(load)  # makes the runs, which is not to be timed
    cpu, began = cpu_seconds(server), time.monotonic()
    for body, spans in load:
        time.sleep(max(0, began + sent / rate - time.monotonic()))
        send(server.url, body)
        sent, size, arrived = sent + spans, size + len(body), arrived + drain(backend)
        if sent >= count * (len(memory) + 1) / 10:
            memory.append(round(server.megabytes()))
        if sent >= count:
            break
    sending = time.monotonic() - began

    def all_arrived():
        nonlocal arrived
        arrived += drain(backend)
        return arrived >= sent

    wait_until(all_arrived, 600)
    wait_until(lambda: is_idle(server), 600)  # the store may be behind the backend
    cpu = cpu_seconds(server) - cpu
    print(f"{sent:,} spans of {size / sent:.0f} bytes, taken at {sent / sending:,.0f} a second")
    print(f"{sent / cpu:,.0f} spans per CPU second ({cpu / sent * 1e6:.0f} us each)")
    print(f"MB resident after each tenth: {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=1_000_000)
    parser.add_argument("--rate", type=float, default=10_000)
    parser.add_argument("--open", type=int, default=1000)
    parser.add_argument("--collector", action="store_true")
    parser.add_argument("options", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home, Receiver() as backend, Receiver() as langfuse:
        if args.collector:
            server = Collector(["sidecar", "langfuse"], apm=backend.url, langfuse=langfuse.url)
        else:
            server = Serve("--home", home, *args.options, hold=10, **backend.otlp_env)
        with server:
            measure(server, backend, bodies(args.open), args.spans, args.rate)


if __name__ == "__main__":
    main()
