"""Runs from OTLP spans: one for each agent, put together from any number of files."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from spanbrake.console.otlp_json import parse_request
from spanbrake.console.replay.runs import Event, HumanMessage, ModelCall, Run, ToolCall
from spanbrake.tracing.dialects import Step, read_step
from spanbrake.tracing.marking import Marker, answer_of
from spanbrake.tracing.marks import FINAL_ANSWERS
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store.records import decode_attributes


class _Node(NamedTuple):
    parent: bytes
    start: int = 0
    kind: str | None = None
    agent: str = ""  # an agent span's own name, or the name that another span gives for its agent
    call_id: str | None = None
    events: tuple[Event, ...] = ()


class Traces:
    """Collects spans, which may come in any order and more than once."""

    def __init__(self) -> None:
        self._traces: dict[bytes, dict[bytes, _Node]] = {}
        self._marker = Marker()

    def add(self, document: dict[str, Any]) -> None:
        for resource in parse_request(document).resource_spans:
            for scope in resource.scope_spans:
                for span in scope.spans:
                    if not span.trace_id or not span.span_id:
                        raise ValueError("a span has no traceId or no spanId")
                    self._traces.setdefault(span.trace_id, {})[span.span_id] = self._node(span)

    def runs(self) -> Iterator[Run]:
        for trace_id, nodes in self._traces.items():
            runs: dict[bytes | str, Run] = {}
            owners: dict[bytes, bytes | None] = {}
            wrappers = {node.parent for node in nodes.values() if node.kind == "model"}
            for span_id, node in sorted(nodes.items(), key=lambda item: item[1].start):
                traced_twice = (
                    span_id in wrappers if node.kind == "model" else _is_inner(node, nodes)
                )
                owner = _owner(node.parent, nodes, owners)
                if not node.events or traced_twice or (node.kind == "agent" and owner is None):
                    continue
                name = nodes[owner].agent if owner else node.agent
                run = runs.setdefault(owner or name, Run(f"{trace_id.hex()} {name}".strip()))
                run.events += node.events
            yield from runs.values()

    def _node(self, span: Span) -> _Node:
        attributes = decode_attributes(span.attributes)
        failed = span.status.code == Status.STATUS_CODE_ERROR
        step = read_step(attributes, error=span.status.message if failed else None)
        if step is None or attr.DUPLICATE in attributes:
            return _Node(span.parent_span_id)
        agent = str(attributes.get(attr.AGENT_NAME, ""))
        events: tuple[Event, ...]
        if step.kind == "model":
            events = self._model_events(step, attributes)
        elif step.kind == "tool":
            events = (_tool_call(step, span.name, attributes),)
        else:
            agent = step.name or span.name
            goal, answer = attributes.get(attr.INPUT_MESSAGES), attributes.get(attr.OUTPUT_MESSAGES)
            events = (ToolCall(f"agent:{agent}", goal, answer, failed, bool(goal and answer)),)
        return _Node(
            span.parent_span_id, span.start_time_unix_nano, step.kind, agent, step.id, events
        )

    def _model_events(self, step: Step, attributes: dict[str, Any]) -> tuple[Event, ...]:
        cost = attributes.get(attr.COST)
        if cost is None:
            cost = self._marker.describe(step, attributes)[0].get(attr.COST)
        call = ModelCall(cost if isinstance(cost, int | float) and 0 < cost < 1e9 else 0.0)
        # Whatever follows a final answer follows a new message.
        return (call, HumanMessage()) if step.finish_reason in FINAL_ANSWERS else (call,)


def _tool_call(step: Step, span_name: str, attributes: dict[str, Any]) -> ToolCall:
    """Where content was not captured, our own spans still have fingerprints to compare."""
    args = attributes.get(attr.TOOL_FINGERPRINT) if step.arguments is None else step.arguments
    failed = step.error_type is not None
    result = attributes.get(attr.TOOL_RESULT_FINGERPRINT) if step.result is None else step.result
    if result is None and failed:
        result = answer_of(step)
    return ToolCall(step.name or span_name, args, result, failed, None not in (args, result))


def _is_inner(node: _Node, nodes: dict[bytes, _Node]) -> bool:
    """Whether this is a second span for the tool call that its parent records."""
    parent = nodes.get(node.parent)
    return (
        parent is not None
        and node.kind == parent.kind == "tool"
        and node.call_id is not None
        and node.call_id == parent.call_id
    )


def _owner(
    span_id: bytes, nodes: dict[bytes, _Node], known: dict[bytes, bytes | None]
) -> bytes | None:
    """The nearest agent span at or above this one."""
    path = []
    while span_id not in known and span_id in nodes and nodes[span_id].kind != "agent":
        known[span_id] = None  # ends the walk if parents form a circle
        path.append(span_id)
        span_id = nodes[span_id].parent
    owner = known.get(span_id, span_id if span_id in nodes else None)
    known.update(dict.fromkeys(path, owner))
    return owner
