"""Measure the CPU that spanbrake and its peers add to an Anthropic client, export included.

    python tests/benchmarks/overhead.py [--quick] [--workload run50 ...] [--library logfire ...]

Needs Linux, and uv (on PATH, or named by $UV) to build a pinned environment for each library.
Those are kept in the user's cache folder. The libraries take turns round by round, and export to
an OTLP receiver in this process. Progress goes to stderr and Markdown tables to stdout.
"""

import argparse
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import platformdirs

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
sys.path.insert(0, str(HERE.parent))

from overhead_report import progress, report  # noqa: E402
from overhead_workloads import LONGEST_RUN, WORKLOADS, material  # noqa: E402
from peers import LIBRARIES, OURS, PARTS, SHARED_PINS  # noqa: E402

from support.otlp import Receiver  # noqa: E402
from support.tools import clean_env  # noqa: E402

WARM_UP_SIZE = {"call": 50, "events": 2, "text": 2, "tool": 100, "run": 10, "run_with_tools": 10}


def python_for(name):
    """The interpreter of a library's environment, which is built the first time."""
    requirements = [*SHARED_PINS, *LIBRARIES[name].requirements]
    identity = [sys.version]
    if name in OURS:
        requirements += ["--editable", str(REPOSITORY)]
        identity.append((REPOSITORY / "pyproject.toml").read_text())
    digest = hashlib.sha256(repr([identity, requirements]).encode()).hexdigest()[:12]
    folder = platformdirs.user_cache_path("spanbrake-benchmarks") / digest
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        uv = os.environ.get("UV") or shutil.which("uv") or sys.exit("Put uv on PATH, or set $UV.")
        print(f"Installing {name} in {folder}", file=sys.stderr)
        subprocess.run([uv, "venv", "-q", "--clear", "-p", sys.executable, folder], check=True)
        install = [uv, "pip", "install", "-q", "--compile-bytecode", "-p", python]
        subprocess.run([*install, *requirements], check=True)
        (folder / "ready").touch()
    return python


class Bench:
    def __init__(self, scratch, receiver):
        self.scratch, self.receiver = scratch, receiver
        self.material = scratch / "material.pickle"
        self.material.write_bytes(pickle.dumps(material()))
        self.received = Counter()
        receiver.default = self._count

    def _count(self, request):
        scopes = [scope for group in request.message.resource_spans for scope in group.scope_spans]
        self.received.update(bytes=len(request.body), spans=sum(len(s.spans) for s in scopes))
        request.body = b""  # the receiver would keep gigabytes

    @contextmanager
    def worker(self, mode, name, settings):
        home = tempfile.mkdtemp(dir=self.scratch)
        environment = clean_env(
            HOME=home,
            SPANBRAKE_HOME=home,
            SPANBRAKE_STRICT=1,  # a swallowed fault would pass for speed
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{self.receiver.url}/v1/traces",
            OTEL_EXPORTER_OTLP_TIMEOUT=120,
            PYDANTIC_DISABLE_PLUGINS="__all__",  # or importing the client would import Logfire
            LOGFIRE_BASE_URL=self.receiver.url,
            **self.receiver.langfuse_env,
        )
        arguments = [mode, name, json.dumps(asdict(settings)), self.material]
        with subprocess.Popen(
            [python_for(name), HERE / "overhead_worker.py", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            cwd=home,
        ) as process:
            yield process

    def measure(self, name, worker, workload, size, profile=None):
        self.received.clear()
        job = {"kind": workload.kind, "size": size, "profile": profile}
        print(json.dumps(job), file=worker.stdin, flush=True)
        result = read_result(name, worker)
        if self.received["spans"] < size and name not in PARTS:
            sys.exit(f"{name} delivered {self.received['spans']} spans of at least {size}.")
        each = 1 if workload.is_run else size
        return {key: value / each for key, value in (result | self.received).items()}

    def measure_set_up(self, name, workload):
        with self.worker("set-up", name, workload.settings) as worker:
            return read_result(name, worker)


def read_result(name, worker):
    return json.loads(worker.stdout.readline() or sys.exit(f"The worker for {name} failed."))


def run_workload(bench, workload, workers, options):
    names = [name for name in options.library if workload.applies_to(name)]
    rounds = options.rounds or (max(workload.rounds // 2, 1) if options.quick else workload.rounds)

    def measure(name, size):
        if workload.kind == "set-up":
            return bench.measure_set_up(name, workload)
        return bench.measure(name, workers(name), workload, size)

    for name in names:
        measure(name, WARM_UP_SIZE.get(workload.kind))
    results = defaultdict(list)
    for _ in range(rounds):
        for name in names:
            results[name].append(measure(name, workload.size))
        names = names[1:] + names[:1]
        if workload.is_run and workload.size >= 200:
            names = contenders(names, results)
    worth_profiling = workload.kind != "set-up" and workload.size != LONGEST_RUN
    if options.profile and "spanbrake" in names and worth_profiling:
        options.profile.mkdir(parents=True, exist_ok=True)
        path = str(options.profile.resolve() / f"{workload.name}.prof")
        bench.measure("spanbrake", workers("spanbrake"), workload, workload.size, path)
    return dict(results)


def contenders(names, results):
    """Long runs take seconds each, so a peer far behind the best gets one round only."""
    first = {name: results[name][0]["added"] for name in names if name not in OURS}
    return [name for name in names if name in OURS or first[name] <= 1.3 * min(first.values())]


def run_all(bench, workloads, options):
    for settings, group in groupby(workloads, key=lambda workload: workload.settings):
        with ExitStack() as stack:
            started = {}

            def workers(name, settings=settings, stack=stack, started=started):
                if name not in started:
                    started[name] = stack.enter_context(bench.worker("serve", name, settings))
                return started[name]

            for workload in group:
                if results := run_workload(bench, workload, workers, options):
                    print(progress(workload, results), file=sys.stderr)
                    yield workload, results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="fewer rounds, no 2,000-turn run")
    parser.add_argument("--workload", nargs="+", choices=[w.name for w in WORKLOADS])
    parser.add_argument("--library", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--rounds", type=int, help="rounds of every workload")
    parser.add_argument("--profile", type=Path, help="a folder for cProfile files of spanbrake")
    options = parser.parse_args()
    if options.workload:
        workloads = [w for w in WORKLOADS if w.name in options.workload]
    else:
        workloads = [w for w in WORKLOADS if not (options.quick and w.size == LONGEST_RUN)]
    with tempfile.TemporaryDirectory() as scratch, Receiver() as receiver:
        print(report(dict(run_all(Bench(Path(scratch), receiver), workloads, options))))


if __name__ == "__main__":
    main()
