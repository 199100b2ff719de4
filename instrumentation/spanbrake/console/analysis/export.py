"""Results as JSON values: times in ISO 8601 and UTC, costs in US dollars."""

import dataclasses
from typing import Any

from spanbrake.console.analysis.run import Explanation
from spanbrake.console.analysis.tree import Node
from spanbrake.console.text import iso_time
from spanbrake_exporter.store import Run, Span


def to_json(value: Any) -> Any:
    """Any result of the store or the analysis as plain dictionaries, lists and scalars."""
    if isinstance(value, (str, int, float)) or value is None:
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, Node):
        parent = value.parent
        return {**to_json(value.span), "shown_under": parent.span.id if parent else None}
    if isinstance(value, tuple):
        fields = dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    else:
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, (Run, Span)):
        fields["seconds"] = value.seconds
    if isinstance(value, Span):
        fields["kind"] = value.kind
    if isinstance(value, Explanation):
        fields["spans"] = fields.pop("nodes")
    return {
        name.removesuffix("_ns"): iso_time(item) if name.endswith("_ns") else to_json(item)
        for name, item in fields.items()
    }
