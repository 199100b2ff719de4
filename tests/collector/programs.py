"""The outside programs that these tests run. Run this file to build them.

Each is kept in the user's cache under a hash of what pins it, so it is built once per machine.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_cache_path

HERE = Path(__file__).parent
CONFIGS = HERE.parents[1] / "collector-config"
BUILDER = "go.opentelemetry.io/collector/cmd/builder@v0.165.0"
JAEGER = "github.com/jaegertracing/jaeger/cmd/jaeger"
JAEGER_VERSION = "v1.75.0"  # the module's version; cmd/jaeger is Jaeger v2


def _run(folder, *command, **variables):
    env = {**os.environ, "CGO_ENABLED": "0", **variables}
    subprocess.run([str(word) for word in command], cwd=folder, env=env, check=True)


def _build_collector(folder):
    with tempfile.TemporaryDirectory() as sources:
        output = {"dist.output_path": sources}
        _run(sources, "go", "run", BUILDER, "--config", CONFIGS / "builder.yaml", **output)
        shutil.move(Path(sources, "otelcol-spanbrake"), folder / "otelcol")


def _build_jaeger(folder):
    _run(folder, "go", "mod", "init", "jaeger-for-tests")
    _run(folder, "go", "get", "-tool", f"{JAEGER}@{JAEGER_VERSION}")
    _run(folder, "go", "build", "-ldflags=-s -w", "-o", "jaeger", JAEGER)


def _fetch_kafka(folder):
    shutil.copy(HERE / "kafka.pom.xml", folder / "pom.xml")
    _run(folder, "mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=libs")


def _fetch_js_sdk(folder):
    shutil.copy(HERE / "node/package.json", folder)
    _run(folder, "npm", "install", "--ignore-scripts", "--no-audit", "--no-fund")


@dataclass(frozen=True)
class Program:
    name: str
    pin: str
    needs: str
    build: Callable[[Path], None]

    @property
    def folder(self):
        digest = hashlib.sha256(self.pin.encode()).hexdigest()[:12]
        return user_cache_path("spanbrake-tests") / f"{self.name}-{digest}"

    def install(self):
        if self.folder.exists():
            return
        if not shutil.which(self.needs):
            print(f"{self.name} was not built: {self.needs} is not on PATH", file=sys.stderr)
            return
        # An interrupted build must not look like a finished one.
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.folder.parent) as scratch:
            built = Path(scratch, "built")
            built.mkdir()
            self.build(built)
            built.rename(self.folder)


PROGRAMS = {
    program.name: program
    for program in (
        Program(
            "collector", BUILDER + (CONFIGS / "builder.yaml").read_text(), "go", _build_collector
        ),
        Program("kafka", (HERE / "kafka.pom.xml").read_text(), "mvn", _fetch_kafka),
        Program("js-sdk", (HERE / "node/package.json").read_text(), "npm", _fetch_js_sdk),
        Program("jaeger", JAEGER + JAEGER_VERSION, "go", _build_jaeger),
    )
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PROGRAMS:
        PROGRAMS[name].install()
