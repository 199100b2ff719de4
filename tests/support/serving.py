"""Servers as child processes, and the spans of an agent that is traced by someone else."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, Status, StatusCode

from support.otlp import wait_until
from support.tools import clean_env

MODEL = "claude-sonnet-4-5"
TOKEN = "a-token-for-tests-only"
PROTOBUF = {"Content-Type": "application/x-protobuf"}
PATIENCE = 120
_RESOURCE = Resource({"service.name": "shop"})
_SCOPE = InstrumentationScope("some.agent.library")
_CLIENT = httpx.Client(trust_env=False, timeout=PATIENCE, verify=False)  # loopback HTTP only


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def http(method, url, **options):
    return _CLIENT.request(method, url, **options)


def answers(url):
    try:
        return http("GET", url).is_success
    except httpx.TransportError:
        return False


class Process:
    """A server with a clean environment. Subclasses say when it is ready."""

    def __init__(self, command, **variables):
        self.command, self.env = [str(word) for word in command], clean_env(**variables)
        self.child = None
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.kill()
        if "PYTEST_CURRENT_TEST" in os.environ:  # which shows it if the test fails
            print(*[line[:250] for line in self.output.splitlines()[-12:]], sep="\n")
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def ready(self):
        raise NotImplementedError

    def start(self):
        with self._log.open("wb") as log:
            self.child = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log)
        wait_until(lambda: self.child.poll() is not None or self.ready(), PATIENCE)
        assert self.child.poll() is None, self.output
        return self

    def stop(self):
        self.child.terminate()
        return self.child.wait(PATIENCE)

    def kill(self):
        if self.child:
            self.child.kill()
            self.child.wait()

    def megabytes(self, field="VmRSS"):
        status = Path(f"/proc/{self.child.pid}/status").read_text()
        return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


class Serve(Process):
    """``spanbrake serve`` on a port of its own choice."""

    def __init__(self, *words, hold=0.05, **variables):
        command = [sys.executable, "-m", "spanbrake", "serve", "--port", 0, "--hold", hold, *words]
        super().__init__(command, **variables)
        self.url = None

    def ready(self):
        if port := re.search(r"Send OTLP to \S+:(\d+)/", self.output):
            self.url = f"http://127.0.0.1:{port[1]}"
        return port and answers(f"{self.url}/healthz")


def body_of(spans):
    return encode_spans(spans).SerializeToString()


def post(url, body, **headers):
    return http("POST", f"{url}/v1/traces", content=body, headers={**PROTOBUF, **headers})


def send(url, spans, **headers):
    """Send spans as an exporter does: again, for as long as the server pushes back."""
    body = spans if isinstance(spans, bytes) else body_of(spans)
    deadline = time.monotonic() + PATIENCE
    while (reply := post(url, body, **headers)).status_code == 503 and time.monotonic() < deadline:
        time.sleep(0.1)
    assert reply.status_code == 200, reply.content


class Trace:
    """Makes one trace's spans, each ending later than the last. ``spans`` is in that order."""

    def __init__(self, seed=None):
        self._random = random.Random(seed)
        self.trace_id = self._random.getrandbits(128)
        self.id = f"{self.trace_id:032x}"
        self.root = self.new_id()
        self.spans = []
        self._began = self._now = time.time_ns()

    def new_id(self):
        return self._random.getrandbits(64)

    def span(self, name, attributes=(), *, own=None, under=None, error=None, events=(), skew=0):
        """A span under the root, unless it is the root or ``under`` says otherwise."""
        own = own or self.new_id()
        parent = under or (None if own == self.root else self.root)
        start, self._now = (self._now if parent else self._began), self._now + 1_000_000
        span = ReadableSpan(
            name,
            SpanContext(self.trace_id, own, is_remote=False),
            parent and SpanContext(self.trace_id, parent, is_remote=False),
            _RESOURCE,
            dict(attributes),
            [Event(title, values, start) for title, values in events],
            status=Status() if error is None else Status(StatusCode.ERROR, error),
            start_time=start,
            end_time=self._now + skew,
            instrumentation_scope=_SCOPE,
        )
        self.spans.append(span)
        return span

    def chat(self, attributes=(), **options):
        usual = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "anthropic",
            "gen_ai.request.model": MODEL,
            "gen_ai.response.finish_reasons": ["tool_use"],
            "gen_ai.usage.input_tokens": 1000,
            "gen_ai.usage.output_tokens": 100,
        }
        return self.span(f"chat {MODEL}", usual | dict(attributes), **options)

    def tool(self, name, arguments, result, attributes=(), **options):
        usual = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        if arguments is not None:
            usual["gen_ai.tool.call.arguments"] = json.dumps(arguments)
        if result is not None:
            usual["gen_ai.tool.call.result"] = result
        return self.span(f"execute_tool {name}", usual | dict(attributes), **options)

    def agent(self, name="researcher", attributes=(), own=None, **options):
        usual = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
        own = own or self.root
        return self.span(f"invoke_agent {name}", usual | dict(attributes), own=own, **options)


def looping(trace, turns=8, **options):
    for _ in range(turns):
        trace.chat(**options)
        trace.tool("search", {"query": "opening hours"}, "nothing found", **options)
    return trace


def varied_run(seed):
    """A whole run: healthy, repeating, cycling or failing, as the seed has it."""
    trace, pick = Trace(seed), random.Random(f"{seed} steps")
    habit = pick.choice(["healthy", "healthy", "healthy", "repeat", "cycle", "failure"])
    topic = f"order {pick.randrange(10**6)}"
    for turn in range(pick.randint(1, 3) if habit == "healthy" else pick.randint(2, 8)):
        trace.chat({"gen_ai.usage.input_tokens": pick.randrange(500, 9000)})
        if habit == "healthy":
            found = " ".join(f"item {pick.getrandbits(32):x} is in stock." for _ in range(8))
            trace.tool("search", {"query": topic, "page": turn}, found)
        elif habit == "repeat":
            trace.tool("search", {"query": topic}, "nothing found")
        elif habit == "cycle":
            trace.tool(("open", "close")[turn % 2], {"ticket": topic}, f"state {turn % 2}")
        else:
            failed = {"error.type": "PermissionError"}
            trace.tool("refund", {"order": topic, "try": turn}, None, failed, error="not allowed")
    trace.agent()
    return trace


def interleaved(traces):
    """The spans of many runs that go on at once."""
    steps = [(at, span) for trace in traces for at, span in enumerate(trace.spans)]
    return [span for _, span in sorted(steps, key=lambda step: step[0])]


def marked_in_process(traces):
    """By span id, the attributes that the same spans end with under ``AgentSpanProcessor``."""
    from opentelemetry import trace as api
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    from spanbrake.tracing.processor import AgentSpanProcessor

    ids = RandomIdGenerator()
    provider = TracerProvider(id_generator=ids, shutdown_on_exit=False)
    provider.add_span_processor(AgentSpanProcessor())
    tracer, marked = provider.get_tracer(_SCOPE.name), {}
    for trace in traces:
        live = {}
        for span in reversed(trace.spans):  # parents first
            ids.generate_span_id = lambda span=span: span.context.span_id
            above = span.parent and api.set_span_in_context(live[span.parent.span_id])
            live[span.context.span_id] = tracer.start_span(span.name, above)
        for span in trace.spans:
            twin = live[span.context.span_id]
            twin.set_attributes(span.attributes)
            twin.set_status(span.status)
            twin.end(span.end_time)
            marked[f"{span.context.span_id:016x}"] = dict(twin.attributes)
    return marked


def verdict(attributes):
    """What spanbrake concluded about a span."""
    ours = ("spanbrake.loop.", "spanbrake.failure.", "spanbrake.run.", "spanbrake.turn")
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in attributes.items()
        if key.startswith((*ours, "spanbrake.root", "gen_ai.usage.cost"))
    }
