"""What overhead.py measures, the targets, and the text that the workloads send and receive."""

import random
import re
from dataclasses import dataclass
from pydoc_data.topics import topics

from peers import LIBRARIES, OURS, PARTS, Settings

from spanbrake.testing import Reply, ToolCall, wire

MODEL = "claude-sonnet-4-6"
LONGEST_RUN = 2000
CONTENT_OFF = Settings(content=False)
SDK_ON = Settings(sdk_tracing=True)
METRICS = Settings(metrics=True)


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    kind: str  # a method of the worker's Application
    size: int  # calls or turns in a round
    rounds: int
    target: float | None = None  # the best peer's added CPU over ours
    settings: Settings = Settings()  # noqa: RUF009
    bytes_target: float | None = None

    @property
    def is_run(self):
        return self.kind.startswith("run")

    def applies_to(self, name):
        library = LIBRARIES[name]
        if self.size == LONGEST_RUN:
            return name == "spanbrake"  # the peers would each send 5 GB
        if name in PARTS:
            return bool(self.target) and self.kind != "set-up" and not self.settings.sdk_tracing
        if name == "spanbrake-full":
            return self.kind == "run" and self.settings.content and not self.settings.metrics
        if "tool" in self.kind:
            return name in OURS or library.tool is not None
        if self.kind in ("events", "text") and not library.automatic:
            return False
        return library.supports(self.settings)


WORKLOADS = [
    Workload("call", "One call", "call", 300, 15, 1.5),
    Workload("stream", "500 deltas, `stream=True`", "events", 10, 15, 2),
    Workload("stream-helper", "500 deltas, `.stream()`", "text", 10, 15, 1),
    Workload("tool", "One tool call", "tool", 500, 15, 1.5),
    Workload("run50", "50 turns", "run", 50, 15, 4),
    Workload("run50-tools", "50 turns, decorated tools", "run_with_tools", 50, 7),
    Workload("run200", "200 turns", "run", 200, 5, 10, bytes_target=60),
    Workload("run2000", "2,000 turns", "run", LONGEST_RUN, 1),
    Workload("call-off", "One call, content off", "call", 300, 15, 1.5, CONTENT_OFF),
    Workload("run50-off", "50 turns, content off", "run", 50, 15, 1.5, CONTENT_OFF),
    Workload("run50-sdk", "50 turns, SDK tracing on", "run", 50, 15, 2.5, SDK_ON),
    Workload("run200-sdk", "200 turns, SDK tracing on", "run", 200, 5, 7, SDK_ON, 60),
    Workload("call-metrics", "One call, MeterProvider", "call", 300, 7, None, METRICS),
    Workload("tool-metrics", "One tool call, MeterProvider", "tool", 500, 7, None, METRICS),
    Workload("run50-metrics", "50 turns, MeterProvider", "run", 50, 7, None, METRICS),
    Workload("setup", "Import and set-up", "set-up", 1, 5, 1),
]


def material():
    """A 4 KB system prompt, 10 tools, 2 KB results and replies, cut from Python's own manual."""
    manual = "\n".join(topics.values())
    words = sorted(set(re.findall(r"\b[a-z]{5,}\b", manual)))
    chance = random.Random(0)

    def prose(length):
        start = chance.randrange(len(manual) - length)
        return manual[start : start + length]

    def message(*content):
        usage = {"input_tokens": 600, "cache_read_input_tokens": 4000, "service_tier": "standard"}
        return wire.message_body(Reply(*content, id="msg_NUMBER", usage=usage), {"model": MODEL})

    def turn(page):
        call = ToolCall("read_page", {"page": page, "topic": " ".join(chance.sample(words, 2))})
        return [wire.encode(message(prose(100), call))]

    schema = {
        "type": "object",
        "properties": {"page": {"type": "integer"}, "topic": {"type": "string"}},
        "required": ["page", "topic"],
    }
    names = ["read_page", *(f"search_{word}" for word in chance.sample(words, 9))]
    return {
        "model": MODEL,
        "system": prose(4096),
        "tools": [{"name": n, "description": prose(200), "input_schema": schema} for n in names],
        "pages": [prose(2048) for _ in range(LONGEST_RUN)],
        "turns": [turn(page) for page in range(LONGEST_RUN)],
        "answer": [wire.encode(message(prose(100)))],
        "stream": list(map(wire.sse_frame, wire.stream_events(message(prose(500 * 5)), 5))),
    }
