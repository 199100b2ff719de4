"""OTLP JSON, which is protobuf's JSON but for its hex ids, as the official message."""

import base64
import json
from collections.abc import Iterator
from typing import Any

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanbrake_exporter.content import valid_text

_ID_SIZES = {
    "traceId": 16,
    "spanId": 8,
    "parentSpanId": 8,
    "trace_id": 16,
    "span_id": 8,
    "parent_span_id": 8,
}


def parse_request(document: str | bytes | dict[str, Any]) -> ExportTraceServiceRequest:
    """Parse one request, or raise ValueError with the cause. A dict is used up: its ids change.

    Unknown fields are ignored, as the protocol requires.
    """
    try:
        parsed = json.loads(document) if isinstance(document, str | bytes) else document
        if not isinstance(parsed, dict):
            raise ValueError("an OTLP request must be a JSON object")
        for resource in _objects(parsed, "resourceSpans", "resource_spans"):
            for scope in _objects(resource, "scopeSpans", "scope_spans"):
                for span in _objects(scope, "spans"):
                    for holder in (span, *_objects(span, "links")):
                        _recode_ids(holder)
        return _to_message(parsed)
    except json_format.ParseError as error:
        # Each level of the message repeats the complaint of the one below it.
        cause = str(error).rpartition("Failed to parse ")[2].rstrip(".")
        raise ValueError(f"not valid OTLP JSON: {cause[:200]}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _to_message(parsed: dict[str, Any]) -> ExportTraceServiceRequest:
    # JavaScript leaves half of an emoji where it cuts a string, and protobuf takes no such text.
    text = json.dumps(parsed, ensure_ascii=False)
    if (mended := valid_text(text)) is not text:
        parsed = json.loads(mended)
    return json_format.ParseDict(parsed, ExportTraceServiceRequest(), ignore_unknown_fields=True)


def _objects(parent: dict[str, Any], *names: str) -> Iterator[dict[str, Any]]:
    for name in names:
        items = parent.get(name) or []
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ValueError(f"not valid OTLP JSON: {name} must be a list of objects")
        yield from items


def _recode_ids(holder: dict[str, Any]) -> None:
    for name, size in _ID_SIZES.items():
        if value := holder.get(name):
            try:
                raw = bytes.fromhex(value)
            except (TypeError, ValueError):
                raw = b""
            if len(raw) != size:
                raise ValueError(
                    f"not valid OTLP JSON: {name} must be {2 * size} hex digits, not {value!r:.60}"
                )
            holder[name] = base64.b64encode(raw).decode()
