"""The scripted API on a loopback socket."""

import json
import socket
import socketserver
import ssl
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING, Any, Self

from spanbrake.testing import wire
from spanbrake.testing.api import MessagesApi, Response, error_response
from spanbrake.testing.replies import ApiError, Json, Script, Step

if TYPE_CHECKING:
    import anthropic

_HOST = "127.0.0.1"


class ScriptedServer:
    """A Messages API on loopback whose replies come from a script.

    Args:
        script: Replies to serve in order, or a function from a request to its reply. The function
            sees the whole conversation, even where the server holds part of it, and is called from
            one thread for each connection.
        gzip: Compress responses.
        record: Keep each request. Turn it off for a long run.

    Attributes:
        requests: The body of each POST, as it was sent.
        headers: The headers of each, with names in lower case.
        paths: The path of each, with its query.
    """

    def __init__(self, script: Script = (), *, gzip: bool = False, record: bool = True) -> None:
        self.requests: list[Json] = []
        self.headers: list[dict[str, str]] = []
        self.paths: list[str] = []
        self._api = MessagesApi(script)
        self._gzip = gzip
        self._record = record
        self._lock = threading.Lock()
        self._listener: _Listener | None = None
        self._clients: list[anthropic.Anthropic] = []

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        """Listen on a free port. ``with`` does this, and ``close()`` afterwards."""
        if self._listener is None or self._listener.closing.is_set():
            self._listener = _Listener(self._respond, self._gzip)
        return self

    def close(self) -> None:
        """Stop listening and drop every connection, even in the middle of a reply."""
        if self._listener is not None:
            self._listener.close()
        while self._clients:
            self._clients.pop().close()

    @property
    def url(self) -> str:
        """The base URL for a client, or for ``ANTHROPIC_BASE_URL``."""
        if self._listener is None:
            raise RuntimeError("The server is not started: use `with ScriptedServer() as server:`")
        return f"http://{_HOST}:{self._listener.server_address[1]}"

    def script(self, *replies: Step | str) -> None:
        """Add replies. They are served before a script function is asked."""
        self._api.extend(replies)

    def client(self, **options: Any) -> "anthropic.Anthropic":
        """A real client for this server, with a dummy key. Options go to its constructor."""
        import anthropic

        client = anthropic.Anthropic(**self._client_options(anthropic.DefaultHttpxClient, options))
        if "http_client" not in options:
            self._clients.append(client)
        return client

    def async_client(self, **options: Any) -> "anthropic.AsyncAnthropic":
        """Like ``client()``, for asyncio."""
        import anthropic

        options = self._client_options(anthropic.DefaultAsyncHttpxClient, options)
        return anthropic.AsyncAnthropic(**options)

    def _client_options(self, http_client: Callable[..., object], options: Json) -> Json:
        options = {"base_url": self.url, "api_key": "scripted", **options}
        if "http_client" not in options:
            options["http_client"] = http_client(
                mounts={f"all://{_HOST}": None},  # a proxy could not reach this machine's loopback
                # It trusts nobody. Loading the usual certificates is most of a client's cost.
                verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            )
        return options

    def _respond(self, target: str, headers: dict[str, str], body: bytes | None) -> Response:
        path = target.partition("?")[0]
        if body is None:
            return self._api.get(path)
        try:
            request = json.loads(body)
            if self._record:
                with self._lock:
                    self.requests.append(request)
                    self.headers.append(headers)
                    self.paths.append(target)
            return self._api.post(self.url, path, request)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            return error_response(ApiError(400, f"Malformed request or reply: {error!r}"))


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(
        self, respond: Callable[[str, dict[str, str], bytes | None], Response], gzip: bool
    ) -> None:
        super().__init__((_HOST, 0), _Handler)
        self.respond = respond
        self.gzip = gzip
        self.closing = threading.Event()
        self._connections: set[socket.socket] = set()
        self._thread = threading.Thread(target=self._accept, name="scripted-server", daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        # Not serve_forever(), which notices a shutdown only by polling.
        while not self.closing.is_set():
            self.handle_request()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._connections.discard(request)
        super().shutdown_request(request)

    def close(self) -> None:
        if self.closing.is_set():
            return
        self.closing.set()
        socket.create_connection((_HOST, self.server_address[1])).close()  # wakes _accept
        self._thread.join()
        self.server_close()
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: _Listener
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1  # headers and body leave together, unless a pause flushes them

    def handle(self) -> None:
        with suppress(OSError):  # clients may hang up at any point
            super().handle()

    def finish(self) -> None:
        with suppress(OSError):
            super().finish()

    def log_message(self, format: str, *args: Any) -> None:
        """Keep the test's output clean."""

    def do_GET(self) -> None:
        self._answer(None)

    def do_POST(self) -> None:
        self._answer(self.rfile.read(int(self.headers.get("content-length", 0))))

    def _answer(self, body: bytes | None) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        response = self.server.respond(self.path, headers, body)
        self._pause(response.delay)
        if response.chunks is None or self.server.closing.is_set():
            self.close_connection = True
            return
        chunks = response.chunks
        fields = {"content-type": response.content_type, "request-id": wire.new_id("req")}
        if self.server.gzip:
            chunks = list(_compressed(chunks, finish=not response.breaks))
            fields["content-encoding"] = "gzip"
        if response.streamed:
            chunks = [b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks if chunk]
            chunks += [] if response.breaks else [b"0\r\n\r\n"]
            fields["transfer-encoding"] = "chunked"
        else:
            fields["content-length"] = str(sum(map(len, chunks)))
        self.send_response_only(response.status)
        for name, value in {**fields, **response.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        for chunk in chunks:
            self.wfile.write(chunk)
            if response.streamed:
                self._pause(response.chunk_delay)
        if response.breaks:
            self.close_connection = True
            self._pause(None if response.breaks == "hang" else 0)

    def _pause(self, seconds: float | None) -> None:
        if seconds != 0:
            self.wfile.flush()
            self.server.closing.wait(seconds)


def _compressed(chunks: Sequence[bytes], *, finish: bool) -> Iterator[bytes]:
    """One gzip stream, flushed after each chunk so that a client can read it as it comes."""
    compressor = zlib.compressobj(wbits=zlib.MAX_WBITS | 16)
    for chunk in chunks:
        yield compressor.compress(chunk) + compressor.flush(zlib.Z_SYNC_FLUSH)
    if finish:
        yield compressor.flush()
