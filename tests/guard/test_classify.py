"""Errors as the real clients raise them, against a server on loopback."""

import asyncio
import json
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.request
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlencode

import aiohttp
import anthropic
import grpc
import httpx
import httpx2
import pydantic
import pytest
import requests
import urllib3
from hypothesis import given
from hypothesis import strategies as st

from spanbrake.guard.classify import Diagnosis, classify, classify_code, retry_after
from support.tools import clean_env, program


class Handler(BaseHTTPRequestHandler):
    """Does what the first part of its path says: a status with headers, or a way to break."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        action, _, options = self.path.split("/")[1].partition(";")
        if action == "hang":
            self.rfile.read(1)
        elif action == "cut":
            self.reply(200, b"{", {"content-length": "99", "content-type": "application/json"})
        elif action.endswith("_error"):
            event = json.dumps({"type": "error", "error": {"type": action, "message": "no"}})
            body = f"event: error\ndata: {event}\n\n".encode()
            self.reply(200, body, {"content-type": "text/event-stream"})
        elif action != "drop":
            self.reply(int(action), b"{}", dict(parse_qsl(options)))

    do_POST = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def serve(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def server():
    yield from serve()


@pytest.fixture(scope="module")
def untrusted(tmp_path_factory):
    pem = tmp_path_factory.mktemp("tls") / "self-signed.pem"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    command = [program("openssl"), *options.split(), "-keyout", pem, "-out", pem]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    yield from serve(context)


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound and not listening, so nobody else can take it
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def with_anthropic(url, timeout, **options):
    client = anthropic.Anthropic(api_key="dummy", base_url=url, timeout=timeout, max_retries=0)
    messages = [{"role": "user", "content": "Hi"}]
    with client:
        list(client.messages.create(model="m", max_tokens=1, messages=messages, **options))


def with_httpx(url, timeout):
    httpx.get(url, timeout=timeout).raise_for_status()


def with_httpx2(url, timeout):
    httpx2.get(url, timeout=timeout).raise_for_status()


def with_requests(url, timeout):
    requests.get(url, timeout=timeout).raise_for_status()


def with_urllib(url, timeout):
    with urllib.request.urlopen(url, timeout=timeout) as response:
        response.read()


def with_urllib3(url, timeout):
    urllib3.request("GET", url, timeout=timeout, retries=0)


def with_aiohttp(url, timeout):
    async def get():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
            await (await session.get(url, raise_for_status=True)).read()

    asyncio.run(get())


RAISE_FOR_STATUS = [
    with_anthropic,
    with_httpx,
    with_httpx2,
    with_requests,
    with_urllib,
    with_aiohttp,
]
CLIENTS = [*RAISE_FOR_STATUS, with_urllib3]


def raised(function, *args, **options):
    try:
        function(*args, **options)
    except BaseException as error:
        return error
    pytest.fail("nothing was raised")


def answer(server, status, headers):
    return f"{server}/{status};{urlencode(headers, quote_via=quote)}"


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("client", RAISE_FOR_STATUS)
def test_a_status_gives_the_class_and_the_wait(server, client):
    for status, kind in {401: "permanent", 422: "permanent", 529: "transient"}.items():
        assert classify(raised(client, f"{server}/{status}", 30)) == Diagnosis(kind, status)
    limited = raised(client, answer(server, 429, {"Retry-After": "7"}), 30)
    assert classify(limited) == Diagnosis("transient", 429, 7)


@pytest.mark.parametrize("client", CLIENTS)
def test_timeouts_and_lost_connections_are_transient(server, closed_port, client):
    assert classify(raised(client, f"{server}/hang", 0.05)) == Diagnosis("transient")
    for url in (f"{server}/drop", f"{server}/cut", f"http://127.0.0.1:{closed_port}"):
        assert classify(raised(client, url, 30)) == Diagnosis("transient"), url


@pytest.mark.parametrize("client", CLIENTS)
def test_a_bad_certificate_or_scheme_is_permanent(untrusted, closed_port, client):
    assert classify(raised(client, f"{untrusted}/200", 30)).type == "permanent"
    if client is not with_urllib:  # which says so in words alone
        assert classify(raised(client, f"htp://127.0.0.1:{closed_port}", 30)).type == "permanent"


@pytest.mark.parametrize(
    ("code", "kind"), [("overloaded_error", "transient"), ("invalid_request_error", "permanent")]
)
def test_a_streams_error_event_counts_in_spite_of_status_200(server, code, kind):
    assert classify(raised(with_anthropic, f"{server}/{code}", 30, stream=True)) == Diagnosis(kind)


def test_the_servers_advice_wins_over_its_status(server):
    for status, advice, kind in ((500, "false", "permanent"), (400, "true", "transient")):
        url = answer(server, status, {"x-should-retry": advice})
        assert classify(raised(with_anthropic, url, 30)).type == kind


def test_a_conflict_is_transient_only_from_a_model_api(server):
    assert classify(raised(with_anthropic, f"{server}/409", 30)).type == "transient"
    assert classify(raised(with_requests, f"{server}/409", 30)).type == "permanent"


def test_an_unreachable_grpc_service_is_transient(closed_port):
    with grpc.insecure_channel(f"127.0.0.1:{closed_port}") as channel:
        error = raised(channel.unary_unary("/a/b"), b"", timeout=30)
    assert classify(error).type == "transient"


def test_the_wait_may_be_milliseconds_or_a_date():
    assert retry_after({"retry-after-ms": "1500", "retry-after": "2"}) == 1.5
    assert 500 < retry_after({"retry-after": formatdate(time.time() + 600, usegmt=True)}) <= 600
    assert retry_after({"retry-after": "Sun Nov  6 08:49:37 1994"}) == 0
    for nonsense in ("soon", "", "nan", "inf"):
        assert retry_after({"retry-after": nonsense}) is None


@given(st.text() | st.floats().map(str))
def test_a_wait_is_never_negative_or_endless(value):
    wait = retry_after({"retry-after": value})
    assert wait is None or 0 <= wait < float("inf")


def test_validation_and_standard_errors(tmp_path):
    assert classify(raised(pydantic.TypeAdapter(int).validate_python, "x")).type == "schema"
    assert classify(raised(json.loads, "{")).type == "schema"
    assert classify(raised((tmp_path / "absent").read_text)).type == "permanent"
    assert classify(raised(int, "x")).type == "unknown"
    assert classify(raised(asyncio.run, asyncio.wait_for(asyncio.sleep(9), 0))).type == "transient"


def test_a_wrapper_takes_its_causes_diagnosis(server):
    def tool():
        try:
            with_requests(answer(server, 503, {"retry-after": "3"}), 30)
        except requests.HTTPError:
            raise RuntimeError("search failed")  # noqa: B904

    assert classify(raised(tool)) == Diagnosis("transient", 503, 3)
    assert classify(caused(RuntimeError(), TimeoutError())).type == "transient"
    assert classify(caused(PermissionError(), TimeoutError())).type == "permanent"
    assert classify(caused(KeyboardInterrupt(), TimeoutError())).type == "unknown"


def test_an_unrelated_earlier_error_is_no_cause():
    def buggy_handler():
        try:
            raise TimeoutError
        except TimeoutError:
            return {}["default"]

    assert classify(raised(buggy_handler)).type == "unknown"
    try:
        raise TimeoutError
    except TimeoutError:
        assert classify(raised(int, "x")).type == "unknown"


def test_a_group_is_transient_only_if_every_member_is(server):
    waits = [raised(with_urllib, answer(server, 429, {"retry-after": n}), 30) for n in (1, 9)]
    group = ExceptionGroup("", [waits[0], ExceptionGroup("", [waits[1]])])
    assert classify(group) == Diagnosis("transient", 429, 9)
    assert classify(ExceptionGroup("", [group, ValueError()])).type == "unknown"
    assert classify(ExceptionGroup("", [ValueError(), PermissionError()])).type == "permanent"


def test_cycles_depth_and_broken_errors_end_as_unknown():
    class Broken(Exception):
        def __getattr__(self, name):
            raise RuntimeError

    first = ValueError()
    caused(first, caused(ValueError(), first))
    nested = TimeoutError()
    for _ in range(200):
        nested = ExceptionGroup("", [nested] * 5)
    for error in (first, nested, Broken()):
        assert classify(error).type == "unknown"


def test_rules_come_first_see_causes_and_keep_the_wait(server):
    conflict = raised(with_requests, answer(server, 409, {"retry-after": "2"}), 30)
    rules = [lambda error: "transient" if isinstance(error, requests.HTTPError) else None]
    assert classify(caused(RuntimeError(), conflict), rules) == Diagnosis("transient", 409, 2)
    assert classify(PermissionError(), rules).type == "permanent"


def test_a_broken_rule_is_passed_over_and_logged_once(caplog):
    def raises(error):
        raise error

    def misspells(error):
        return "transeint"

    for _ in range(2):
        assert classify(TimeoutError("private"), [raises, misspells]).type == "transient"
    assert ["raises" in line for line in caplog.messages] == [True, False]
    assert "private" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("transient", ["overloaded_error", 429, "503", "httpx.ReadTimeout", "connection_error"]),
        ("permanent", ["authentication_error", 404, "501", "anthropic.BadRequestError"]),
        ("schema", ["pydantic_core._pydantic_core.ValidationError"]),
        ("unknown", ["tool_error", "_OTHER", "", 200, "ValueError", "9" * 5000]),
    ],
)
def test_codes_found_on_spans(kind, codes):
    assert [classify_code(code) for code in codes] == [kind] * len(codes)


def test_no_client_library_is_imported():
    code = (
        "import sys; from spanbrake.guard.classify import classify; classify(ValueError());"
        "print({'anthropic', 'httpx', 'httpx2', 'requests', 'aiohttp'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], env=clean_env(), text=True)
    assert output.strip() == "set()"
