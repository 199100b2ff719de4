"""Record each library's spans for the agent in services.py, for the quick tests to play back.

Run it in the dialects environment of .ci/steps/frameworks.check, with Node on the PATH:

    cd tests && python -m dialects.record
"""

import gzip
import json
import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from dialects import services
from dialects.playback import RECORDINGS
from spanbrake.console.otlp_json import parse_request
from spanbrake.testing import ScriptedServer, capture_spans
from support.otlp import Receiver, spans_of
from support.tools import clean_env, program

VERCEL = Path(__file__).parent / "vercel"


def in_process(service, server, **settings):
    with capture_spans() as captured:
        service(captured.provider, server, **settings)
    return spans_of(encode_spans(captured.spans))


def vercel(*arguments):
    def run(server):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = shutil.copytree(VERCEL, cache / "spanbrake-tests/vercel", dirs_exist_ok=True)
        install = [program("npm"), "install", "--silent", "--ignore-scripts", "--no-audit"]
        subprocess.run(install, cwd=folder, check=True)
        env = clean_env(MODEL_URL=f"{server.url}/v1", MODEL=services.MODEL, PROMPT=services.PROMPT)
        command = [program("node"), "agent.mjs", *arguments]
        printed = subprocess.check_output(command, cwd=folder, env=env)
        return spans_of(parse_request(json.loads(printed)))

    return run


def claude_code(server):
    content = dict.fromkeys(
        ("OTEL_LOG_TOOL_DETAILS", "OTEL_LOG_TOOL_CONTENT", "OTEL_LOG_USER_PROMPTS"), "1"
    )
    with Receiver() as receiver, tempfile.TemporaryDirectory() as home:
        where = {"HOME": home, "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.url}
        services.claude_code(server, where | content)
        return receiver.spans


SOURCES = {
    "openinference": partial(in_process, services.openinference),
    "openinference_hidden": partial(
        in_process, services.openinference, hide_inputs=True, hide_outputs=True
    ),
    "openllmetry": partial(in_process, services.openllmetry),
    "pydantic_ai": partial(in_process, services.pydantic_ai),
    "pydantic_ai_format_2": partial(in_process, services.pydantic_ai, version=2),
    "pydantic_ai_hidden": partial(in_process, services.pydantic_ai, include_content=False),
    "vercel": vercel("OpenTelemetry"),
    "vercel_legacy": vercel("LegacyOpenTelemetry"),
    "vercel_legacy_stream": vercel("LegacyOpenTelemetry", "stream"),
    "claude_code": claude_code,
}


def record(name):
    """A source's spans in the order of their ending, as ``playback.play`` takes them."""
    with ScriptedServer(services.script) as server:
        spans = SOURCES[name](server)
    # The SDK's own spans are in traces of their own, and no part of a dialect.
    spans = [span for span in spans if not span.scope.startswith("com.anthropic.sdk")]
    numbers = {span.span_id: number for number, span in enumerate(spans)}
    return [
        {
            "name": span.name,
            "library": span.scope,
            "parent": numbers.get(span.parent_id),
            "attributes": _compact(
                span.attributes, keep="tool" in span.name or span.name == "search"
            ),
            "error": span.status_message.partition("\n")[0] if span.status == "ERROR" else None,
            "events": [(name, _compact(values, keep=False)) for name, values in span.events],
        }
        for span in spans
    ]


def _compact(attributes, *, keep):
    """Histories and stack traces shrink to whether they held the marker."""

    def short(key, value):
        is_long = key == "exception.stacktrace" or len(str(value)) > (1000 if keep else 200)
        return value if not is_long else services.SECRET if services.SECRET in str(value) else "…"

    return {key: short(key, value) for key, value in attributes.items()}


if __name__ == "__main__":
    for name in SOURCES:
        text = json.dumps(record(name))
        (RECORDINGS / f"{name}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
