import json

import pytest
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spanbrake_exporter import Langfuse, Otlp, Scrubber
from support.otlp import Reply

MARKER = "marmalade"
KEY = "sk-ant-api03-" + "Zx9" * 12
CHAT = {"gen_ai.operation.name": "chat"}
CONTENT_KEYS = [
    "gen_ai.input.messages",
    "gen_ai.tool.call.result",
    "gen_ai.prompt.0.content",
    "spanbrake.failure.message",
    "spanbrake.content.fields",
    "anthropic.tool_result.content",
    "input.value",
    "llm.input_messages.0.message.content",
    "traceloop.entity.output",
    "ai.toolCall.args",
    "pydantic_ai.all_messages",
    "langfuse.observation.input",
    "unheard_of.library.user_prompt",
]


def everything(backend):
    return b"".join(request.body for request in backend.requests).decode(errors="replace")


def fail(sender, name, attributes):
    with pytest.raises(KeyError), sender.span(name, attributes):
        raise KeyError(MARKER)


def test_by_default_no_content_leaves_or_is_saved(export, receiver, home):
    apm, langfuse = receiver(default=Reply(401)), receiver(default=Reply(401))
    sender = export(Otlp(apm.url), Langfuse("pk", "sk", base_url=langfuse.url), "local")
    with sender.span("chat", CHAT | dict.fromkeys(CONTENT_KEYS, MARKER)) as span:
        span.add_event("gen_ai.user.message", {"content": MARKER})
        span.add_event("own words", {"said": MARKER, "count": 2})
        span.add_link(span.get_span_context(), {"input.value": MARKER})
    fail(sender, "POST /ask", {})
    assert not sender.flush()
    assert "chat" in everything(langfuse)
    assert MARKER not in everything(apm) + everything(langfuse)
    assert b"POST /ask" in (home / "spool.db").read_bytes()
    assert all(MARKER.encode() not in file.read_bytes() for file in home.iterdir())
    apm.default = Reply()
    sender.flush()
    failed = apm.named("POST /ask")
    assert (failed.status, failed.status_message) == ("ERROR", "KeyError")
    assert failed.events[0][1]["exception.type"] == "KeyError"


def test_at_failures_only_the_failed_span_keeps_its_content(export, backend):
    sender = export(Otlp(backend.url), capture="failures")
    said = CHAT | {"input.value": f"{MARKER} {KEY}"}
    sender.emit("healthy", attributes=said)
    fail(sender, "failed", said)
    assert sender.flush()
    assert backend.named("healthy").attributes == CHAT
    assert backend.named("failed").attributes["input.value"] == f"{MARKER} [redacted]"
    assert MARKER in backend.named("failed").status_message


@pytest.mark.parametrize("capture", ["off", "all"])
def test_credentials_never_leave_in_other_libraries_spans(export, backend, capture):
    command = ("app", "--password", "hunter2", f"--key={KEY}", "--verbose")
    resource = Resource({"process.command_args": command})
    sender = export(Otlp(backend.url), capture=capture, resource=resource)
    leaky = {
        "http.request.header.authorization": ("Bearer hunter2",),
        "http.request.header.x-api-key": ("hunter2",),
        "http.request.header.cookie": "sid=hunter2",
        "url.full": "https://me:hunter2@host/path?api_key=hunter2&page=2",
        "client": f"Anthropic(api_key='{KEY}')",
        "nested": {"password": "hunter2"},
        "output.value": json.dumps({"rows": [{"password": "hunter2"}], "note": KEY}),
    }
    with sender.span(f"GET {KEY}", leaky) as span:
        span.record_exception(ValueError(f"bad key {KEY}"))
    assert sender.flush()
    assert "hunter2" not in everything(backend)
    assert KEY not in everything(backend)
    (span,) = backend.spans
    assert (
        span.attributes["url.full"] == "https://me:[redacted]@host/path?api_key=[redacted]&page=2"
    )
    assert span.resource["process.command_args"][-1] == "--verbose"
    if capture == "all":
        assert json.loads(span.attributes["output.value"])["rows"] == [{"password": "[redacted]"}]


@pytest.mark.parametrize("capture", ["off", "all"])
def test_harmless_fields_are_left_as_they_are(export, backend, capture):
    harmless = {
        "gen_ai.usage.input_tokens": 125,
        "gen_ai.request.max_tokens": 1024,
        "gen_ai.conversation.id": "9f1c2e7a-5b1d-4c57-9f0e-0a1b2c3d4e5f",
        "gen_ai.token.type": "input",
        "session.id": "chat-81",
        "user.id": "ada@example.com",
        "auth.method": "oauth",
        "book.author": "Ada",
        "app.next_page_token": "CiAKGjBpNDd2Nmp2Zml2cXRwYjBpOXA",
        "db.query.text": "SELECT token FROM sessions WHERE id = ?",
        "job.result": "done",
    }
    sender = export(Otlp(backend.url), capture=capture)
    sender.emit("one", attributes=harmless)
    assert sender.flush()
    assert backend.named("one").attributes == harmless


def test_content_can_go_to_langfuse_alone(export, receiver):
    apm, langfuse, theirs = receiver(), receiver(), InMemorySpanExporter()
    sender = export(
        Otlp(apm.url),
        Langfuse("pk", "sk", base_url=langfuse.url),
        capture="all",
        content_destinations=["langfuse"],
        scrubber=Scrubber([lambda text: text.replace("ACME-7", "[customer]")]),
    )
    sender.provider.add_span_processor(SimpleSpanProcessor(theirs))
    with sender.span("chat", CHAT) as span:
        sender.processor.attach(span, {"gen_ai.input.messages": f"{MARKER} for ACME-7"})
    assert sender.flush()
    sent = langfuse.named("chat").attributes["langfuse.observation.input"]
    assert sent == f"{MARKER} for [customer]"
    assert apm.named("chat").attributes == theirs.get_finished_spans()[0].attributes == CHAT
