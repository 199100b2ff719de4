"""OTLP spans made by hand, for tests and benchmarks of the store and what reads it."""

import random
import time

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from spanbrake_exporter import attributes as attr

# US dollars a token.
FRESH, READ, WRITE, OUTPUT = 3e-6, 0.3e-6, 3.75e-6, 15e-6
_ids = random.Random()


def any_value(value):
    if isinstance(value, list):
        return AnyValue(array_value=ArrayValue(values=map(any_value, value)))
    field = {bool: "bool", int: "int", float: "double", str: "string", bytes: "bytes"}[type(value)]
    return AnyValue(**{f"{field}_value": value})


def pairs(attributes):
    return [KeyValue(key=k, value=any_value(v)) for k, v in attributes.items() if v is not None]


def request(spans, service="shop"):
    message = ExportTraceServiceRequest()
    group = message.resource_spans.add()
    group.resource.attributes.extend(pairs({"service.name": service}))
    group.scope_spans.add().spans.extend(spans)
    return message


def failure(type="permanent", reason="the tool raised", cost=0.01, **more):
    return {
        attr.FAILURE_ID: _ids.randbytes(8).hex(),
        attr.FAILURE_TYPE: type,
        attr.FAILURE_REASON: reason,
        attr.FAILURE_COST: cost,
        attr.OUTCOME: "failed",
        **{f"spanbrake.failure.{name}": value for name, value in more.items()},
    }


class Recording:
    """One run, written step by step. With ``declared=False`` its spans have no run id."""

    def __init__(self, agent="support", *, ago=60.0, declared=True, common=None):
        self.trace_id = _ids.randbytes(16)
        self.root_id = _ids.randbytes(8)
        self.id = _ids.randbytes(8).hex() if declared else self.trace_id.hex()
        self.agent = agent
        self.start_ns = self.now_ns = time.time_ns() - int(ago * 1e9)
        self.common = {attr.AGENT_NAME: agent, attr.ENVIRONMENT: "prod", **(common or {})}
        if declared:
            self.common |= {attr.RUN_ID: self.id, attr.RUN_NAME: agent}
        self.spans = []
        self.turn = 0
        self.cost = 0.0

    def span(self, name, attributes, *, seconds=0.1, parent=None, at=None, id=None, bare=False):
        start_ns = self.now_ns if at is None else at
        end_ns = start_ns + int(seconds * 1e9)
        self.now_ns = max(self.now_ns, end_ns)
        failed = attributes.get(attr.OUTCOME) == "failed"
        span = Span(
            trace_id=self.trace_id,
            span_id=id or _ids.randbytes(8),
            parent_span_id=self.root_id if parent is None else parent,
            name=name,
            start_time_unix_nano=start_ns,
            end_time_unix_nano=end_ns,
            attributes=pairs(attributes if bare else self.common | attributes),
            status=Status(code=Status.STATUS_CODE_ERROR if failed else Status.STATUS_CODE_UNSET),
        )
        self.spans.append(span)
        return span

    def model(self, fresh=1000, output=100, *, read=0, write=0, results=(), more=None, **where):
        """A model call. ``results`` are the (tool, bytes) that its request added."""
        self.turn += 1
        parts = {
            attr.COST_INPUT: fresh * FRESH,
            attr.COST_CACHE_READ: read * READ,
            attr.COST_CACHE_WRITE: write * WRITE,
            attr.COST_OUTPUT: output * OUTPUT,
        }
        attributes = {
            attr.OPERATION: "chat",
            attr.PROVIDER: "anthropic",
            attr.REQUEST_MODEL: "claude-sonnet-4-5",
            attr.TURN: self.turn,
            attr.INPUT_TOKENS: fresh + read + write,
            attr.OUTPUT_TOKENS: output,
            attr.CACHE_READ_TOKENS: read,
            attr.CACHE_WRITE_TOKENS: write,
            attr.COST: sum(parts.values()),
            **{name: cost for name, cost in parts.items() if cost},
            attr.INPUT_OFFSET: 2 * (self.turn - 1),
            attr.INPUT_TOOLS: [tool for tool, _ in results] or None,
            attr.INPUT_TOOL_BYTES: [size for _, size in results] or None,
            attr.INPUT_OTHER_BYTES: 0 if results else 100,
            **(more or {}),
        }
        self.cost += attributes[attr.COST] or 0
        return self.span("chat claude-sonnet-4-5", attributes, **{"seconds": 1.0, **where})

    def tool(self, name="search", more=None, **where):
        attributes = {attr.OPERATION: "execute_tool", attr.TOOL_NAME: name, attr.TURN: self.turn}
        return self.span(f"execute_tool {name}", attributes | (more or {}), **where)

    def end(self, outcome="completed", more=None):
        attributes = {
            attr.OPERATION: "invoke_agent",
            attr.ROOT: True,
            attr.RUN_OUTCOME: outcome,
            attr.RUN_COST: self.cost,
            attr.RUN_TURNS: self.turn,
            **(more or {}),
        }
        seconds = (self.now_ns - self.start_ns) / 1e9
        name = f"invoke_agent {self.agent}"
        self.span(name, attributes, seconds=seconds, parent=b"", at=self.start_ns, id=self.root_id)
        return self

    def request(self):
        return request(self.spans)
