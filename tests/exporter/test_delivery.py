import sqlite3
import ssl
import stat
import subprocess
import threading
import time
from contextlib import closing
from email.utils import formatdate

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.trace import StatusCode

from spanbrake_exporter import Langfuse, Local, Otlp
from spanbrake_exporter.store import Filters, Reader
from support.otlp import Reply, names, wait_until
from support.tools import program

CHAT = {"gen_ai.operation.name": "chat"}


def numbered(count):
    return sorted(map(str, range(count)))


def filler(size):
    return {"note": "plain words " * (size // 12)}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_standard_variables_choose_the_backend(export, receiver, monkeypatch, protocol):
    backend = receiver(protocol)
    for name, value in backend.otlp_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "X-Team=a%20b, api-key=k==")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    export().emit("one")
    assert backend.wait_for(1)[0].name == "one"  # with no flush
    headers = backend.requests[0].headers
    assert (headers["x-team"], headers["api-key"]) == ("a b", "k==")


def test_a_prompt_destination_costs_no_disk(export, backend, home):
    sender = export(Otlp(backend.url), flush_interval=120)
    sender.emit(*range(100))
    assert sender.flush()
    sender.processor.shutdown()
    assert names(backend) == numbered(100)
    assert not home.exists()


def test_the_local_store_is_used_when_nothing_is_configured(export, home):
    sender = export()
    run = {
        "gen_ai.operation.name": "invoke_agent",
        "spanbrake.run.id": "r1",
        "spanbrake.root": True,
    }
    sender.emit("invoke_agent a", attributes=run)
    assert sender.flush()
    assert Reader(home).count(Filters()) == 1


def test_no_destination_means_no_thread_and_no_file(export, monkeypatch, home):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    before = set(threading.enumerate())
    sender = export()
    sender.emit("one")
    assert sender.flush()
    assert set(threading.enumerate()) <= before
    assert not home.exists()


def test_a_burst_to_a_slow_backend_arrives_whole(export, receiver):
    backend = receiver(default=Reply(delay=0.2))
    sender = export(Otlp(backend.url))
    sender.emit(*range(10_000))
    assert sender.flush(60)
    assert names(backend) == numbered(10_000)


@pytest.mark.parametrize("status", [413, 500, 503])
def test_a_fault_part_way_through_a_backlog_neither_loses_nor_repeats(export, receiver, status):
    backend = receiver(default=Reply(503))
    sender = export(Otlp(backend.url, max_request_bytes=20_000))
    sender.emit(*range(300), attributes=filler(1000))
    wait_until(lambda: sender.stats.spooled == 300)
    backend.script(Reply(), Reply(), Reply(), Reply(status), Reply(), Reply(), Reply(status))
    backend.default = Reply()
    assert sender.flush()
    assert names(backend) == numbered(300)
    assert max(len(request.body) for request in backend.requests) <= 20_000


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_passing_fault_loses_nothing(export, backend, status):
    backend.script(Reply(status))
    sender = export(Otlp(backend.url))
    sender.emit(*range(3))
    assert sender.flush()
    assert names(backend) == numbered(3)


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_obeyed_even_by_a_flush(export, backend, as_date):
    def busy(_):
        return Reply(
            429, {"Retry-After": formatdate(time.time() + 2, usegmt=True) if as_date else "1"}
        )

    backend.script(busy)
    sender = export(Otlp(backend.url))
    sender.emit("one")
    wait_until(lambda: backend.requests)
    assert sender.flush()
    first, second = backend.requests
    assert second.time - first.time >= 0.99


def test_a_grpc_server_can_ask_for_a_pause(export, receiver):
    detail = Any()
    detail.Pack(RetryInfo(retry_delay={"nanos": 700_000_000}))
    trailers = {"grpc-status-details-bin": Status(code=8, details=[detail]).SerializeToString()}
    backend = receiver("grpc")
    backend.script(Reply(grpc.StatusCode.RESOURCE_EXHAUSTED, trailers))
    sender = export(Otlp(backend.url, protocol="grpc"))
    sender.emit("one")
    assert sender.flush()
    first, second = backend.requests
    assert second.time - first.time >= 0.69


def test_a_partial_success_is_counted_and_not_retried(export, backend, caplog):
    backend.script(Reply.partial(2, "too old"))
    sender = export(Otlp(backend.url), flush_interval=120)
    sender.emit(*range(5))
    assert not sender.flush()
    assert len(backend.requests) == 1
    assert (sender.stats.sent, sender.stats.dropped) == ({"otlp": 3}, {"rejected": 2})
    assert "too old" in caplog.text


def test_one_invalid_span_takes_no_other_with_it(export, receiver):
    backend = receiver(default=lambda request: Reply(400 if b"poison" in request.body else 200))
    sender = export(Otlp(backend.url))
    sender.emit(*range(20), "poison", *range(20, 50))
    assert not sender.flush()
    assert names(backend) == numbered(50)
    assert sender.stats.dropped == {"rejected": 1}
    sender.emit("later")
    assert sender.flush()


@pytest.mark.slow
def test_a_span_that_crashes_the_server_does_not_stall_the_queue(export, receiver):
    backend = receiver(default=lambda request: Reply(500 if b"poison" in request.body else 200))
    sender = export(Otlp(backend.url))
    sender.emit(*range(3), "poison", *range(3, 6))
    backend.wait_for(6)
    wait_until(lambda: sender.emit("later") or sender.stats.dropped)
    assert sender.stats.dropped == {"rejected": 1}
    assert [name for name in names(backend) if name != "later"] == numbered(6)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_large_batch_is_split_by_bytes(export, receiver, protocol):
    backend = receiver(protocol)
    sender = export(Otlp(backend.url, protocol=backend.otlp_env["OTEL_EXPORTER_OTLP_PROTOCOL"]))
    sender.emit(*range(16), attributes=filler(400_000))
    assert sender.flush()
    assert names(backend) == numbered(16)
    assert all(span.attributes == filler(400_000) for span in backend.spans)
    assert max(len(request.body) for request in backend.requests) <= 1_000_000


def test_the_local_store_keeps_a_span_of_up_to_8_mb_whole(export, home):
    sender = export(Local())
    with sender.span("outer") as outer:
        sender.emit("large", attributes=filler(7_000_000))
        sender.emit("huge", attributes=filler(9_000_000))
    assert sender.flush()
    spans = Reader(home).trace(f"{outer.context.trace_id:032x}")
    stored = {span.name: span.attributes for span in spans}
    assert stored["large"] == filler(7_000_000)
    assert stored["huge"]["spanbrake.trimmed"] is True


def test_a_refusal_for_size_splits_again_and_trims_only_the_huge_span(export, receiver):
    backend = receiver(default=lambda request: Reply(413 if len(request.body) > 50_000 else 200))
    sender = export(Otlp(backend.url))
    sender.emit(*range(20), attributes=filler(10_000))
    sender.emit("huge", attributes={**filler(2_000_000), "model": "m"})
    assert sender.flush()
    assert names(backend) == [*numbered(20), "huge"]
    huge = backend.named("huge").attributes
    assert (huge["model"], huge["spanbrake.trimmed"]) == ("m", True)
    assert "shortened" in huge["note"]
    assert backend.named("7").attributes == filler(10_000)


def test_a_grpc_size_limit_is_learnt(export, receiver):
    backend = receiver("grpc")  # takes 4 MiB
    sender = export(Otlp(backend.url, protocol="grpc", max_request_bytes=10**8), flush_interval=120)
    sender.emit(*range(12), attributes=filler(400_000))
    assert sender.flush()
    assert names(backend) == numbered(12)


def test_a_hanging_destination_delays_no_other_and_gets_none_of_its_headers(
    export, receiver, monkeypatch
):
    stuck, healthy, langfuse = receiver(default=Reply(hang=True)), receiver(), receiver()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", stuck.url)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-vendor-key=abc")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    project = Langfuse("pk", "sk", base_url=langfuse.url)
    sender = export("otlp", Otlp(healthy.url, name="second"), project, exit_timeout=0.2)
    for count in range(1, 4):
        sender.emit(count, attributes=CHAT)
        healthy.wait_for(count), langfuse.wait_for(count)
    assert not sender.flush(0.1)
    assert "authorization" not in stuck.requests[0].headers
    assert all("x-vendor-key" not in r.headers for r in healthy.requests + langfuse.requests)
    wait_until(lambda: sender.stats.spooled == 3)


def test_a_redirect_is_not_followed(export, receiver):
    elsewhere = receiver()
    backend = receiver(default=Reply(307, {"Location": elsewhere.url}))
    sender = export(Otlp(backend.url, headers={"x-key": "abc"}))
    sender.emit("one")
    assert not sender.flush()
    assert elsewhere.requests == []


def test_rejected_credentials_keep_the_spans_and_say_why(export, receiver, caplog, home):
    backend = receiver(default=Reply(401, {"Content-Type": "text/plain"}, b"bad key hunter2-xyz"))
    sender = export(Otlp(backend.url, headers={"x-key": "hunter2-xyz"}))
    sender.emit("one")
    assert not sender.flush()
    assert sender.stats.spooled == 1
    assert "HTTP 401 bad key [redacted]" in caplog.text
    assert "credentials" in caplog.text
    assert all(b"hunter2" not in file.read_bytes() for file in home.iterdir())
    assert {stat.S_IMODE(file.stat().st_mode) for file in home.iterdir()} == {0o600}
    assert stat.S_IMODE(home.stat().st_mode) == 0o700


def test_an_outage_ends_with_everything_delivered_once(export, backend):
    backend.stop()
    sender = export(Otlp(backend.url))
    sender.emit(*range(50))
    wait_until(lambda: sender.stats.spooled == 50)
    assert not sender.flush(0.1)
    backend.start()
    backend.wait_for(50)  # with no flush
    assert sender.flush()
    assert names(backend) == numbered(50)
    assert sender.stats.spooled == 0


def leave_in_spool(export, backend, *spans, **options):
    backend.default = Reply(401)
    sender = export(Otlp(backend.url, **options), exit_timeout=30)
    sender.emit(*spans)
    sender.processor.shutdown()
    backend.default = Reply()


def test_saved_spans_never_go_to_another_tenant(export, backend):
    leave_in_spool(export, backend, "of a", headers={"x-tenant": "a"})
    other = export(Otlp(backend.url, headers={"x-tenant": "b"}))
    other.emit("of b")
    assert other.flush()
    assert names(backend) == ["of b"]
    export(Otlp(backend.url, headers={"x-tenant": "a"}))
    assert backend.wait_for(2)[1].name == "of a"


def test_past_the_cap_healthy_traces_go_before_failed_ones(export, backend, home):
    backend.default = Reply(401)
    sender = export(Otlp(backend.url), spool_max_mb=0.3)
    with sender.span("failed run") as run:
        sender.emit("step before the failure")
        assert not sender.flush()
        run.set_status(StatusCode.ERROR)
    for first in range(0, 200, 10):
        sender.emit(*range(first, first + 10), attributes=filler(5000))
        assert not sender.flush()
    stats = sender.stats
    assert stats.spooled_bytes <= 300_000
    assert stats.spooled + stats.dropped["spool_full"] == 202
    assert (home / "spool.db").stat().st_size < 500_000
    backend.default = Reply()
    assert sender.flush()
    assert {"failed run", "step before the failure", "199"} <= set(names(backend))
    assert "0" not in names(backend)


def test_an_unusable_disk_is_said_once_and_memory_takes_over(export, backend, tmp_path, caplog):
    (tmp_path / "file").touch()
    backend.default = Reply(503)
    sender = export(Otlp(backend.url), home=tmp_path / "file" / "home")
    for name in range(3):
        sender.emit(name)
        assert not sender.flush(0.1)
    wait_until(lambda: sender.stats.spooled == 3)
    backend.default = Reply()
    assert sender.flush()
    assert names(backend) == numbered(3)
    assert caplog.text.count("wait in memory") == 1


def test_a_newer_spool_is_left_untouched(export, backend, home, caplog):
    home.mkdir()
    with closing(sqlite3.connect(home / "spool.db")) as db:
        db.execute("PRAGMA user_version = 99")
    before = (home / "spool.db").read_bytes()
    backend.script(Reply(503))
    sender = export(Otlp(backend.url))
    sender.emit("one")
    backend.wait_for(1)
    assert "newer spanbrake" in caplog.text
    assert (home / "spool.db").read_bytes() == before


def test_a_damaged_spool_is_set_aside(export, backend, home):
    home.mkdir()
    (home / "spool.db").write_bytes(b"not a database" * 500)
    leave_in_spool(export, backend, "one")
    assert (home / "spool.damaged").exists()
    assert export(Otlp(backend.url)).flush()
    assert names(backend) == ["one"]


def test_submitted_spans_are_filtered_and_refused_when_there_is_no_room(export, receiver):
    source, backend = receiver(), receiver(default=Reply(401))
    first = export(Otlp(source.url), capture="all", flush_interval=120)
    first.emit("one", attributes={**filler(60_000), "gen_ai.input.messages": "private"})
    assert first.flush()
    relay = export(Otlp(backend.url), spool_max_mb=0.1)
    request = source.requests[0].message
    assert relay.processor.submit(request)
    assert not relay.processor.submit(request)
    assert (relay.stats.spooled, relay.stats.dropped) == (1, {})
    wait_until(lambda: relay.stats.troubles)
    backend.default = Reply()
    assert relay.flush()
    assert backend.named("one").attributes == filler(60_000)


def test_https_trusts_only_the_named_certificate(export, receiver, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([program("openssl"), *request.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    backend = receiver(tls=context)
    wary = export(Otlp(backend.url), home=tmp_path / "wary")
    wary.emit("refused")
    assert "certificate verify failed" in wait_until(lambda: wary.stats.troubles)["otlp"]
    trusting = export(Otlp(backend.url, certificate=str(certificate)))
    trusting.emit("trusted")
    assert trusting.flush()
    assert names(backend) == ["trusted"]


def test_the_proxy_variables_are_honoured(export, receiver, monkeypatch):
    backend, proxy = receiver(), receiver()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    sender = export(Otlp(backend.url))
    sender.emit("one")
    assert sender.flush()
    assert [request.path for request in proxy.requests] == [f"{backend.url}/v1/traces"]


def test_too_many_open_runs_draw_one_warning_and_lose_no_span(export, backend, caplog):
    sender = export(Otlp(backend.url), flush_interval=600)
    marks = {"gen_ai.operation.name": "invoke_agent", "spanbrake.run.id": "r1"}
    runs = [sender.tracer.start_span("run", attributes=marks) for _ in range(6000)]
    for run in runs:
        run.end()
    assert sender.flush()
    assert len(backend.spans) == 6000
    assert caplog.text.count("4,096 runs are open") == 1
