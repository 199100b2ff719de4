"""What the span processor adds to each span of another library, on the recorded runs.

python tests/benchmarks/foreign_spans.py
"""

import sys
from pathlib import Path
from time import process_time

from opentelemetry.sdk.trace import TracerProvider

sys.path.insert(0, str(Path(__file__).parents[1]))

from dialects.playback import NAMES, load, play
from spanbrake import AgentSpanProcessor

ROUNDS, RUNS = 7, 10


def microseconds(recording, provider):
    began = process_time()
    for _ in range(RUNS):
        play(recording, provider)
    return (process_time() - began) / RUNS / len(recording) * 1e6


if __name__ == "__main__":
    bare, marked = TracerProvider(), TracerProvider()
    marked.add_span_processor(AgentSpanProcessor())
    print(f"{'CPU µs a span':24}{'spans':>6}{'SDK alone':>11}{'added':>7}")
    for name in NAMES:
        recording = load(name)
        rounds = [[microseconds(recording, one) for one in (bare, marked)] for _ in range(ROUNDS)]
        alone, both = map(min, zip(*rounds, strict=True))
        print(f"{name:24}{len(recording):6}{alone:11.0f}{both - alone:7.0f}")
