"""One attempt to hand a request to a destination, and what came of it."""

import codecs
import gzip
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol
from urllib.parse import unquote, urlsplit

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from spanbrake_exporter._process import no_fork
from spanbrake_exporter.content import Scrubber

if TYPE_CHECKING:
    from spanbrake_exporter.destinations import Otlp

_USER_AGENT = "spanbrake"
_LONGEST_RESPONSE = 4 * 1024 * 1024
_LONGEST_RETRY_AFTER = 3600.0


class Verdict(Enum):
    ACCEPTED = auto()
    UNAVAILABLE = auto()  # try again later
    MISCONFIGURED = auto()  # the address or credentials are at fault, not the spans
    TOO_LARGE = auto()
    INVALID = auto()  # some span in the request is at fault
    SERVER_ERROR = auto()  # either the server or some span is


class Result(NamedTuple):
    verdict: Verdict
    detail: str = ""  # safe to log
    rejected: int = 0  # spans that an accepted request lost
    retry_after: float = 0.0

    @property
    def needs_a_person(self) -> bool:
        return self.verdict is Verdict.MISCONFIGURED


class Transport(Protocol):
    def send(self, body: bytes, *, relayed: bool = False) -> Result:
        """Send a serialised request. ``relayed`` spans may come from another process."""

    def close(self) -> None: ...


class LocalTransport:
    def __init__(self, home: Path) -> None:
        from spanbrake_exporter.store import Store, StoreError

        self._stores = {relay: Store(home, relay=relay) for relay in (False, True)}
        self._error = StoreError

    def send(self, body: bytes, *, relayed: bool = False) -> Result:
        try:
            with no_fork():
                self._stores[relayed].write(ExportTraceServiceRequest.FromString(body))
        except self._error as error:
            return Result(Verdict.UNAVAILABLE, str(error))
        return Result(Verdict.ACCEPTED)

    def close(self) -> None:
        pass


class HttpTransport:
    def __init__(self, destination: "Otlp") -> None:
        from urllib.request import getproxies, proxy_bypass

        import urllib3

        codecs.lookup("idna")  # now, while forks are held back, and not on the first connection
        self._destination = destination
        self._urllib3 = urllib3
        self._headers = {
            "user-agent": _USER_AGENT,
            **destination.headers,
            "content-type": "application/x-protobuf",
        }
        if destination.compression == "gzip":
            self._headers["content-encoding"] = "gzip"
        url = urlsplit(destination.url)
        options: dict[str, Any] = {"timeout": destination.timeout, "retries": False}
        if url.scheme == "https":
            options["ca_certs"] = destination.certificate
            options["cert_file"] = destination.client_certificate
            options["key_file"] = destination.client_key
        proxy = None if proxy_bypass(url.netloc) else getproxies().get(url.scheme)
        if proxy:
            parsed = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            login = urllib3.make_headers(proxy_basic_auth=parsed.auth and unquote(parsed.auth))
            address = parsed._replace(auth=None).url
            self._pool: Any = urllib3.ProxyManager(address, proxy_headers=login, **options)
        else:
            self._pool = urllib3.PoolManager(**options)

    def send(self, body: bytes, *, relayed: bool = False) -> Result:
        if self._destination.compression == "gzip":
            body = gzip.compress(body, compresslevel=1, mtime=0)
        try:
            # A redirect is not followed: it would carry the headers to another host.
            with self._pool.urlopen(
                "POST",
                self._destination.url,
                body=body,
                headers=self._headers,
                redirect=False,
                preload_content=False,
            ) as response:
                answer = response.read(_LONGEST_RESPONSE)
        except (self._urllib3.exceptions.HTTPError, OSError) as error:
            return Result(Verdict.UNAVAILABLE, _safe(_cause(error), self._destination))
        status = response.status
        content_type = response.headers.get("content-type", "")
        if 200 <= status < 300:
            if "html" in content_type:
                return Result(Verdict.MISCONFIGURED, "the answer is a web page, not OTLP")
            return _accepted(answer, self._destination)
        words = _field(answer, 2) if "protobuf" in content_type else None  # Status.message
        words = words if isinstance(words, bytes) else b"" if "html" in content_type else answer
        detail = _safe(f"HTTP {status} {words[:2000].decode(errors='replace')}", self._destination)
        return Result(_verdict_of(status), detail, retry_after=self._retry_after(response))

    def _retry_after(self, response: Any) -> float:
        try:
            seconds: float = self._urllib3.Retry().get_retry_after(response) or 0.0
        except (self._urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
            return 0.0
        return min(seconds, _LONGEST_RETRY_AFTER)

    def close(self) -> None:
        self._pool.clear()


def _verdict_of(status: int) -> Verdict:
    if status in (408, 429, 502, 503, 504):
        return Verdict.UNAVAILABLE
    if status == 413:
        return Verdict.TOO_LARGE
    if status in (400, 422):
        return Verdict.INVALID
    return Verdict.SERVER_ERROR if status >= 500 else Verdict.MISCONFIGURED


class GrpcTransport:
    def __init__(self, destination: "Otlp") -> None:
        import grpc

        self._destination = destination
        self._error = grpc.RpcError
        url = urlsplit(destination.url)
        options = [
            ("grpc.primary_user_agent", _USER_AGENT),
            ("grpc.max_reconnect_backoff_ms", 5000),
        ]
        compression = grpc.Compression.Gzip if destination.compression == "gzip" else None
        if url.scheme == "http":
            self._channel = grpc.insecure_channel(url.netloc, options, compression)
        else:
            files = (
                destination.certificate,
                destination.client_key,
                destination.client_certificate,
            )
            secrets = [Path(file).read_bytes() if file else None for file in files]
            credentials = grpc.ssl_channel_credentials(*secrets)
            self._channel = grpc.secure_channel(url.netloc, credentials, options, compression)
        self._export: Any = self._channel.unary_unary(
            "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
        )

    def send(self, body: bytes, *, relayed: bool = False) -> Result:
        destination = self._destination
        metadata = tuple(destination.headers.items())
        try:
            answer = self._export(body, timeout=destination.timeout, metadata=metadata)
        except self._error as error:
            return self._failure(error)
        return _accepted(answer, destination)

    def _failure(self, error: Any) -> Result:
        code, words = error.code().name, error.details() or ""
        retry_after = _retry_delay(dict(error.trailing_metadata() or ()))
        if code == "RESOURCE_EXHAUSTED" and not retry_after and "larger than max" in words:
            verdict = Verdict.TOO_LARGE
        elif code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "NOT_FOUND"):
            verdict = Verdict.MISCONFIGURED
        elif code == "INVALID_ARGUMENT":
            verdict = Verdict.INVALID
        elif code in ("UNKNOWN", "INTERNAL", "FAILED_PRECONDITION", "ALREADY_EXISTS"):
            verdict = Verdict.SERVER_ERROR
        else:
            verdict = Verdict.UNAVAILABLE
        detail = _safe(f"gRPC {code} {words}", self._destination)
        return Result(verdict, detail, retry_after=min(retry_after, _LONGEST_RETRY_AFTER))

    def close(self) -> None:
        self._channel.close()


def _retry_delay(trailers: dict[str, bytes]) -> float:
    """The seconds in a ``google.rpc.RetryInfo`` among the details of a ``google.rpc.Status``."""
    info = trailers.get("google.rpc.retryinfo-bin")
    for detail in _fields(trailers.get("grpc-status-details-bin"), 3):
        if _field(detail, 1) == b"type.googleapis.com/google.rpc.RetryInfo":
            info = _field(detail, 2)
    duration = _field(info, 1)
    return float(_field(duration, 1) or 0) + float(_field(duration, 2) or 0) / 1e9


def _fields(message: bytes | None, number: int) -> list[Any]:
    """Read by number, which spares a dependency on the google.rpc classes."""
    try:
        fields: Any = UnknownFieldSet(Empty.FromString(message or b""))
    except DecodeError:
        return []
    return [field.data for field in fields if field.field_number == number]


def _field(message: bytes | None, number: int) -> Any:
    return next(iter(_fields(message, number)), None)


def _accepted(answer: bytes, destination: "Otlp") -> Result:
    try:
        partial = ExportTraceServiceResponse.FromString(answer).partial_success
    except DecodeError:  # Langfuse answers in JSON
        return Result(Verdict.ACCEPTED)
    detail = partial.error_message and _safe(partial.error_message, destination)
    return Result(Verdict.ACCEPTED, detail, max(partial.rejected_spans, 0))


def _cause(error: BaseException) -> str:
    """The innermost error, which is the one that says what happened and holds no URL."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {error}"


def _safe(words: str, destination: "Otlp") -> str:
    """A server's words on one printable line, without any credential that it echoes."""
    for value in destination.headers.values():
        secret = value.rpartition(" ")[2]
        if len(secret) >= 6:
            words = words.replace(secret, "[redacted]")
    printable = "".join(sign if sign.isprintable() else " " for sign in words[:2000])
    return str(Scrubber().text(printable.strip(), 300))
