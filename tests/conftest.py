import os

import pytest
from hypothesis import settings

import spanbrake
from spanbrake.testing import ScriptedServer, capture_spans
from spanbrake_exporter.faults import forget_warnings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_OUTSIDE = ("OTEL_", "LANGFUSE_", "ANTHROPIC_", "OPENAI_", "SPANBRAKE_", "DD_", "AWS_", "GOOGLE_")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    """Every test gets a clean environment, its own home, and telemetry faults that raise."""
    for name in list(os.environ):
        if name.startswith(_OUTSIDE) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SPANBRAKE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("SPANBRAKE_STRICT", "1")
    forget_warnings()
    yield tmp_path / "home"
    spanbrake.shutdown()


@pytest.fixture
def api():
    """A scripted Messages API on loopback."""
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def traced():
    """spanbrake, set up on a provider whose spans the test can read."""
    with capture_spans() as captured:
        spanbrake.instrument(tracer_provider=captured.provider)
        yield captured
