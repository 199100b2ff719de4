import pytest
from opentelemetry.sdk.trace import TracerProvider

from spanbrake_exporter import DurableSpanProcessor, Otlp, choose_destinations
from spanbrake_exporter.health import check_destinations
from spanbrake_exporter.settings import Settings

OTEL_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
KEYS = {"LANGFUSE_PUBLIC_KEY": "pk", "LANGFUSE_SECRET_KEY": "sk"}
OTLP = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}


def test_an_argument_beats_our_variable_which_beats_the_standard_one(monkeypatch):
    def capture(**arguments):
        settings = Settings.resolve(**arguments)
        return settings.capture, settings.sources["capture"]

    assert capture() == ("off", "default")
    monkeypatch.setenv(OTEL_CAPTURE, "span_only")
    assert capture() == ("all", OTEL_CAPTURE)
    monkeypatch.setenv("SPANBRAKE_CAPTURE", " Failures\r")
    assert capture(capture=None) == ("failures", "SPANBRAKE_CAPTURE")
    assert capture(capture="off") == ("off", "argument")


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("capture", "yes please"),
        ("environment", "prod eu"),
        ("environment", "langfuse-test"),
        ("environment", "e" * 41),
        ("flush_interval", "0"),
        ("spool_max_mb", "nan"),
        ("destinations", "langfuze"),
    ],
)
def test_a_bad_argument_raises_and_a_bad_variable_warns_once(monkeypatch, caplog, name, bad):
    default = Settings.resolve()
    with pytest.raises(ValueError, match=f"^{name} must"):
        DurableSpanProcessor(**{name: bad})
    monkeypatch.setenv(f"SPANBRAKE_{name.upper()}", bad)
    assert Settings.resolve() == Settings.resolve() == default
    assert caplog.text.count(f"SPANBRAKE_{name.upper()}") == 1


def test_a_mistyped_capture_level_does_not_fall_through_to_a_looser_one(monkeypatch):
    monkeypatch.setenv("SPANBRAKE_CAPTURE", "of")
    monkeypatch.setenv(OTEL_CAPTURE, "SPAN_ONLY")
    assert Settings.resolve().capture == "off"


@pytest.mark.parametrize(
    ("name", "lacking"),
    [("langfuse", "LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY"), ("otlp", *OTLP)],
)
def test_a_destination_without_its_settings_names_them(monkeypatch, caplog, name, lacking):
    with pytest.raises(ValueError, match=lacking):
        DurableSpanProcessor([name])
    monkeypatch.setenv("SPANBRAKE_DESTINATIONS", name)
    assert Settings.resolve().destinations is None
    assert lacking in caplog.text


def test_a_mistyped_content_destination_is_refused():
    with pytest.raises(ValueError, match="langfuze"):
        DurableSpanProcessor(content_destinations=["langfuze"])


@pytest.mark.parametrize(
    ("variables", "ours", "joined"),
    [
        ({}, ["local"], []),
        (KEYS, ["langfuse"], ["langfuse"]),
        (OTLP, ["otlp"], []),
        (KEYS | OTLP, ["langfuse", "otlp"], ["langfuse"]),
        ({"LANGFUSE_PUBLIC_KEY": "pk"}, ["local"], []),
        (KEYS | {"LANGFUSE_TRACING_ENABLED": "False"}, ["local"], []),
        (KEYS | OTLP | {"OTEL_TRACES_EXPORTER": "none"}, [], []),
        (KEYS | OTLP | {"OTEL_SDK_DISABLED": "TRUE"}, [], []),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, ["otlp"], []),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "127.0.0.1:4318"}, ["local"], []),
        (
            KEYS | {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1/api/public/otel"},
            ["langfuse"],
            ["langfuse"],
        ),
    ],
)
def test_the_environment_chooses_so_that_nothing_is_sent_twice(
    monkeypatch, variables, ours, joined
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    provider = TracerProvider(shutdown_on_exit=False)
    assert choose_destinations(provider, ours=True) == ours
    assert choose_destinations(provider, ours=False) == joined


def test_endpoints_follow_the_standard_rules(monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1/base/")
    assert Otlp().address == "http://127.0.0.1:1/base/v1/traces"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:2/exact")
    assert Otlp().address == "http://127.0.0.1:2/exact"
    assert repr(Otlp("http://me:pw@127.0.0.1:3?key=k")) == "otlp (http://127.0.0.1:3/v1/traces)"


def test_bad_headers_are_reported_without_being_quoted(monkeypatch, caplog):
    monkeypatch.setenv(*OTLP.copy().popitem())
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hunter2")
    assert Otlp().headers == {}
    assert "name=value" in caplog.text
    assert "hunter2" not in caplog.text
    with pytest.raises(ValueError, match="printable"):
        Otlp(headers={"x-key": "a\r\nInjected: b"})


def test_a_proxy_that_cannot_be_used_is_a_fault_and_no_crash(monkeypatch, backend, home):
    monkeypatch.setenv("HTTP_PROXY", "socks5://ann:hunter2@127.0.0.1")
    (check,) = check_destinations([Otlp(backend.url)], home)
    assert check.status == "fault"
    assert "HTTP_PROXY" in check.next_step
    assert "hunter2" not in str(check)
