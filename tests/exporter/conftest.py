import subprocess
import sys
import textwrap
from contextlib import ExitStack

import pytest
from opentelemetry.sdk.trace import TracerProvider

from spanbrake_exporter import DurableSpanProcessor
from support.otlp import Receiver
from support.tools import clean_env


@pytest.fixture
def receiver():
    """Makes running receivers."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Receiver(*args, **options))


@pytest.fixture
def backend(receiver):
    return receiver()


class Export:
    """A processor alone on a provider of its own."""

    def __init__(self, *destinations, resource=None, **options):
        options = {"flush_interval": 0.05, "exit_timeout": 1, **options}
        self.processor = DurableSpanProcessor(destinations or None, **options)
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self.provider.add_span_processor(self.processor)
        self.tracer = self.provider.get_tracer("tests")

    def span(self, name, attributes=None):
        return self.tracer.start_as_current_span(name, attributes=attributes)

    def emit(self, *names, attributes=None):
        for name in names:
            self.tracer.start_span(str(name), attributes=attributes).end()

    def flush(self, seconds=30):
        return self.processor.force_flush(seconds * 1000)

    @property
    def stats(self):
        return self.processor.stats()


@pytest.fixture
def export(receiver):
    made = []

    def make(*destinations, **options):
        made.append(Export(*destinations, **options))
        return made[-1]

    yield make
    for each in made:
        each.processor.shutdown()


PRELUDE = """\
import os, signal, sys, time
from opentelemetry.sdk.trace import TracerProvider
from spanbrake_exporter import DurableSpanProcessor

def set_up(**options):
    global processor, tracer
    processor = DurableSpanProcessor(**options)
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    tracer = provider.get_tracer("app")

def emit(name):
    tracer.start_span(name).end()

def ready():
    print("ready", flush=True)

RUN = {"gen_ai.operation.name": "invoke_agent", "spanbrake.run.id": "r1", "spanbrake.root": True,
       "spanbrake.run.name": "worker"}
"""


@pytest.fixture
def launch(tmp_path, receiver):
    """Writes `app.py` and starts it, or the given Python command that imports it."""
    started = []

    def start(source, variables, command=("app.py",), **options):
        (tmp_path / "app.py").write_text(PRELUDE + textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=tmp_path,
            env=clean_env(HOME=tmp_path, **variables),
            stdout=subprocess.PIPE,
            text=True,
            **options,
        )
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()
