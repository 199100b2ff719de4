"""A scriptable OTLP receiver on loopback, over HTTP or gRPC.

with Receiver() as backend:
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", backend.url)
    backend.script(Reply(503), Reply(429, {"Retry-After": "1"}))  # and then 200
    ...
    span = backend.wait_for(1)[0]
    assert span.attributes["gen_ai.operation.name"] == "chat"
"""

import gzip
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


@dataclass
class Reply:
    """An answer. Over gRPC, ``status`` is a ``grpc.StatusCode`` and headers are trailers."""

    status: object = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    delay: float = 0
    hang: bool = False  # no answer until `release()` or the end; the spans are not kept

    @classmethod
    def partial(cls, rejected, message=""):
        response = ExportTraceServiceResponse()
        response.partial_success.rejected_spans = rejected
        response.partial_success.error_message = message
        return cls(body=response.SerializeToString())


@dataclass
class Span:
    """A received span in plain Python. Ids are hex; ``parent_id`` is None for a root."""

    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    attributes: dict
    status: str  # UNSET, OK or ERROR
    status_message: str
    events: list  # of (name, attributes)
    start: int
    end: int
    resource: dict
    scope: str
    proto: object = field(repr=False)


@dataclass
class Request:
    path: str
    headers: dict  # with lower-case names
    body: bytes = field(repr=False)  # after decompression
    time: float = field(default_factory=time.monotonic)
    accepted: bool = False

    @property
    def message(self):
        return ExportTraceServiceRequest.FromString(self.body)

    @property
    def spans(self):
        return spans_of(self.message)


def _plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return _attributes(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


def _attributes(pairs):
    return {pair.key: _plain(pair.value) for pair in pairs}


def spans_of(request):
    """The spans of an ``ExportTraceServiceRequest``."""
    return [
        Span(
            name=span.name,
            trace_id=span.trace_id.hex(),
            span_id=span.span_id.hex(),
            parent_id=span.parent_span_id.hex() or None,
            attributes=_attributes(span.attributes),
            status=("UNSET", "OK", "ERROR")[span.status.code],
            status_message=span.status.message,
            events=[(event.name, _attributes(event.attributes)) for event in span.events],
            start=span.start_time_unix_nano,
            end=span.end_time_unix_nano,
            resource=resource,
            scope=scoped.scope.name,
            proto=span,
        )
        for group in request.resource_spans
        for resource in [_attributes(group.resource.attributes)]
        for scoped in group.scope_spans
        for span in scoped.spans
    ]


def names(backend):
    return sorted(span.name for span in backend.spans)


def wait_until(condition, timeout=30, message="the condition never held"):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, message
        time.sleep(0.01)
    return result


class Receiver:
    """Accepts traces on any path, so it also stands in for Langfuse.

    Each request gets the next scripted reply, else ``default``: a ``Reply``, or a function from
    the ``Request`` to one. ``requests`` holds every attempt, ``spans`` only what was accepted.
    ``stop()`` and ``start()`` make an outage; the port stays the same.
    """

    def __init__(self, protocol="http", default=None, port=0, tls=None):
        self.protocol = protocol
        self.default = default or Reply()
        self.port = port
        self.requests = []
        self._tls = tls  # an ssl.SSLContext, for HTTP
        self._script = deque()
        self._spans = []
        self._decoded = 0
        self._accepted = []
        self._lock = threading.Lock()
        self._released = threading.Event()
        self._stop = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self._close()

    @property
    def url(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self.port}"

    @property
    def otlp_env(self):
        protocol = "grpc" if self.protocol == "grpc" else "http/protobuf"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    @property
    def langfuse_env(self):
        return {
            "LANGFUSE_BASE_URL": self.url,
            "LANGFUSE_PUBLIC_KEY": "pk-lf-dummy",
            "LANGFUSE_SECRET_KEY": "sk-lf-dummy",
        }

    @property
    def spans(self):
        with self._lock:
            for request in self._accepted[self._decoded :]:
                self._spans += request.spans
                self._decoded += 1
            return list(self._spans)

    def named(self, name):
        """The one accepted span with this name."""
        (span,) = [span for span in self.spans if span.name == name]
        return span

    def wait_for(self, count, timeout=30):
        """The accepted spans, once there are at least ``count``."""
        wait_until(lambda: len(self.spans) >= count, timeout, f"fewer than {count} spans arrived")
        return self.spans

    def script(self, *replies):
        self._script.extend(replies)

    def release(self):
        """End the requests that hang, without accepting them."""
        released, self._released = self._released, threading.Event()
        released.set()

    def start(self):
        self._close()
        self._stop = self._serve_grpc() if self.protocol == "grpc" else self._serve_http()
        return self

    def stop(self):
        self._close()
        # Bound but not listening: connections are refused, and no other server gets the port.
        placeholder = socket.socket()
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._stop = placeholder.close

        def bind():
            with suppress(OSError):  # a child that is being started holds the listener briefly
                placeholder.bind(("127.0.0.1", self.port))
                return True
            return False

        wait_until(bind, message="the port was taken")

    def _close(self):
        self.release()
        if self._stop:
            self._stop()
            self._stop = None

    def _answer(self, request):
        released = self._released
        with self._lock:
            self.requests.append(request)
            reply = self._script.popleft() if self._script else self.default
        if callable(reply):
            reply = reply(request) or Reply()
        if reply.hang:
            released.wait()
            return None
        time.sleep(reply.delay)
        if reply.status == 200:
            request.accepted = True
            with self._lock:
                self._accepted.append(request)
        return reply

    def _serve_http(self):
        server = _Server(("127.0.0.1", self.port), _Handler)
        server.answer, server.connections = self._answer, set()
        if self._tls:
            server.socket = self._tls.wrap_socket(server.socket, server_side=True)
        self.port = server.server_port
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

        def stop():
            server.shutdown()
            server.server_close()
            for connection in list(server.connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

        return stop

    def _serve_grpc(self):
        from concurrent.futures import ThreadPoolExecutor

        import grpc

        def export(body, context):
            reply = self._answer(Request("Export", dict(context.invocation_metadata()), body))
            reply = reply or Reply(grpc.StatusCode.UNAVAILABLE)
            if reply.status != 200:
                context.set_trailing_metadata(tuple(reply.headers.items()))
                context.abort(reply.status, reply.body.decode())
            return reply.body

        service = grpc.method_handlers_generic_handler(
            "opentelemetry.proto.collector.trace.v1.TraceService",
            {"Export": grpc.unary_unary_rpc_method_handler(export)},
        )
        server = grpc.server(ThreadPoolExecutor(8), [service])
        self.port = server.add_insecure_port(f"127.0.0.1:{self.port}")
        server.start()
        return lambda: server.stop(0).wait()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Senders are killed and time out on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def do_POST(self):
        length = int(self.headers["Content-Length"])
        body = self.rfile.read(length)
        reply = None
        if len(body) == length:
            if self.headers["Content-Encoding"] == "gzip":
                body = gzip.decompress(body)
            headers = {name.lower(): value for name, value in self.headers.items()}
            is_traces = not self.path.endswith(("/v1/metrics", "/v1/logs"))
            reply = self.server.answer(Request(self.path, headers, body)) if is_traces else Reply()
        if reply is None:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in {"Content-Type": "application/x-protobuf", **reply.headers}.items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    def log_message(self, *_):
        pass
