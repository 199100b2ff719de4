"""From the body of an OTLP/HTTP request to its spans, within limits of size and memory."""

import gzip
import io
import zlib
from typing import Final, NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanbrake.console.otlp_json import parse_request
from spanbrake_exporter import Record, from_request

PROTOBUF: Final = "application/x-protobuf"
JSON: Final = "application/json"
MOST_BYTES: Final = 16 << 20  # before and after gzip
_MOST_SPANS: Final = 100_000
_MOST_PARTS: Final = 1_200_000  # 16 MiB of small, real spans have about 800,000
# Two bytes on the wire can be a message of a hundred in memory. The length of so small a part is a
# byte below 9, which text does not hold, so counting those bounds the cost of parsing beforehand.
_SMALL_LENGTHS: Final = bytes(range(9))


class Refusal(Exception):
    """A request that is not taken, with the HTTP status that says whether to send it again."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Parsed(NamedTuple):
    spans: list[Record]
    data: bytes
    """The request as protobuf."""
    weight: int
    """About how many bytes of memory it takes to hold."""


def parse(body: bytes, media_type: str, encoding: str) -> Parsed:
    if encoding == "gzip":
        body = _unzip(body)
    elif encoding not in ("", "identity"):
        raise Refusal(415, "Content-Encoding must be gzip or absent")
    if media_type == JSON:
        _limit(body.count(b"{") + body.count(b"["), _MOST_PARTS, "parts")
        try:
            body = parse_request(body).SerializeToString()
        except ValueError as error:
            raise Refusal(400, str(error)) from error
    _limit(parts := _parts_in(body), _MOST_PARTS, "parts")
    try:
        request = ExportTraceServiceRequest.FromString(body)
    except DecodeError as error:
        raise Refusal(400, f"the body is not OTLP protobuf: {error}") from error
    spans = sum(len(scope.spans) for group in request.resource_spans for scope in group.scope_spans)
    _limit(spans, _MOST_SPANS, "spans")
    return _parsed(request, body, parts)


def reread(data: bytes) -> Parsed:
    """A request that was taken before. No limit applies: it may have grown as it was written."""
    return _parsed(ExportTraceServiceRequest.FromString(data), data, _parts_in(data))


def _parsed(request: ExportTraceServiceRequest, data: bytes, parts: int) -> Parsed:
    spans = list(from_request(request))
    return Parsed(spans, data, 3 * len(data) + 100 * parts + 1000 * (len(spans) + 1))


def _parts_in(data: bytes) -> int:
    return len(data) - len(data.translate(None, _SMALL_LENGTHS))


def _limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise Refusal(413, f"the body has more than {most:,} {what}; send smaller batches")


def _unzip(body: bytes) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as stream:
            data = stream.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Refusal(400, f"the body is not gzip: {error}") from error
    if len(data) > MOST_BYTES:
        raise Refusal(413, f"the body is larger than {MOST_BYTES >> 20} MiB when unzipped")
    return data
