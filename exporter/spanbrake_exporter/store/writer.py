"""Adding spans, and dropping the oldest runs. A request of any size takes a few statements."""

import os
import socket
import sqlite3
import time
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanbrake_exporter import attributes as attr
from spanbrake_exporter._sql import one, select_rows, write_rows
from spanbrake_exporter.faults import warn_once
from spanbrake_exporter.settings import positive, variable
from spanbrake_exporter.store.database import FILE_NAME, connect
from spanbrake_exporter.store.records import Span, decode_attributes
from spanbrake_exporter.store.summary import FAILURE_COLUMNS, NEEDED, Summary, failure_of

_RESOURCE_KEYS = frozenset({"service.name", attr.ENVIRONMENT})
_row_of = attrgetter(*(column.name for column in fields(Summary)))
# SQLite's JSON would round a float to 15 digits.
_SUMMARY = ", ".join(
    f"json(quote({column.name}))" if column.type is float else column.name
    for column in fields(Summary)
)
_SAVE_FAILURES = f"""INSERT INTO failures VALUES {{}} ON CONFLICT (run, id) DO UPDATE
    SET {", ".join(f"{name} = excluded.{name}" for name in FAILURE_COLUMNS)}
    WHERE excluded.rank > rank"""

# Pruning holds the write lock, so one write frees only so much, and the next goes on.
_MOST_PRUNED_BYTES = 32_000_000
_SPARE_PAGES = 256  # left in the file, since new spans will soon reuse them
_STATE = """SELECT (page_count - freelist_count) * page_size, (SELECT min(written) FROM runs)
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
# How many runs lie before the first that may stay. The constants are about what a run and a span
# take beside the spans' data.
_SURPLUS_RUNS = f"""SELECT older FROM (
        SELECT written, count(*) OVER earlier AS older, total(
            300 + (SELECT total(120 + length(data)) FROM spans WHERE run = key)
        ) OVER earlier AS freed FROM runs
        WINDOW earlier AS (ORDER BY written ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
    ) WHERE (written >= :expiry AND freed >= :excess) OR freed >= {_MOST_PRUNED_BYTES} LIMIT 1"""


class _Arrival(NamedTuple):
    run_id: str
    span: Span
    kind: str
    data: bytes
    resource: dict[str, Any]


_Arrivals = dict[tuple[bytes, bytes], _Arrival]  # by trace id and span id


class Store:
    """The writing side. It holds nothing open between writes; hold forks back during one.

    ``relay`` says that the spans come from other processes, so that this one's life tells nothing
    of whether their runs go on.
    """

    def __init__(self, home: str | os.PathLike[str], *, relay: bool = False) -> None:
        self.path = Path(home) / FILE_NAME
        self._max_seconds = _limit("SPANBRAKE_STORE_DAYS", 30) * 86400
        self._max_bytes = _limit("SPANBRAKE_STORE_MB", 2000) * 1e6
        self._relay = relay

    def write(self, request: ExportTraceServiceRequest) -> None:
        """Store all of the spans or, raising StoreError, none. One seen before is skipped."""
        if not (arrivals := _read(request)):
            return
        writer = "" if self._relay else f"{os.getpid()}@{socket.gethostname()}"
        with connect(self.path, write=True) as db:
            db.execute("BEGIN IMMEDIATE")
            pruned = self._prune(db)
            runs = _load_runs(db, arrivals)
            _sum_up(db, runs, _save_spans(db, runs, arrivals), writer)
            db.execute("COMMIT")
            if pruned and (spare := one(db, "PRAGMA freelist_count") - _SPARE_PAGES) > 0:
                db.executescript(f"PRAGMA incremental_vacuum({spare})")  # execute frees one page

    def _prune(self, db: sqlite3.Connection) -> bool:
        """Drop whole runs, least lately written first, if any is too old or all are too big."""
        used, oldest = db.execute(_STATE).fetchone()
        excess, expiry = used - self._max_bytes, time.time() - self._max_seconds
        if oldest is None or (excess <= 0 and oldest >= expiry):
            return False
        found = db.execute(_SURPLUS_RUNS, {"excess": excess, "expiry": expiry}).fetchone()
        surplus = f"SELECT key FROM runs ORDER BY written LIMIT {found[0] if found else -1}"
        for table, column in (("spans", "run"), ("failures", "run"), ("runs", "key")):
            db.execute(f"DELETE FROM {table} WHERE {column} IN ({surplus})")
        return True


def _read(request: ExportTraceServiceRequest) -> _Arrivals:
    arrivals: _Arrivals = {}
    for group in request.resource_spans:
        resource = decode_attributes(group.resource.attributes, _RESOURCE_KEYS)
        for scope in group.scope_spans:
            for message in scope.spans:
                span = Span.decode(message, NEEDED)
                run_id = span.text(attr.RUN_ID) or span.trace_id
                arrival = _Arrival(run_id, span, span.kind, message.SerializeToString(), resource)
                arrivals.setdefault((message.trace_id, message.span_id), arrival)
    return arrivals


def _load_runs(db: sqlite3.Connection, arrivals: _Arrivals) -> dict[str, Summary]:
    """The summary of each run that the spans belong to, as stored or else new."""
    ids = list(dict.fromkeys(arrival.run_id for arrival in arrivals.values()))
    stored = select_rows(db, _SUMMARY, "runs WHERE id IN ({})", ids)
    runs = {run.id: run for run in (Summary(*row) for row in stored)}
    new = [run_id for run_id in ids if run_id not in runs]
    first_key = one(db, "SELECT coalesce(max(key), 0) + 1 FROM runs")
    return runs | {run_id: Summary(key, run_id) for key, run_id in enumerate(new, first_key)}


def _save_spans(
    db: sqlite3.Connection, runs: dict[str, Summary], arrivals: _Arrivals
) -> list[_Arrival]:
    """Returns those that had not been stored before."""
    rows = [
        (*ids, runs[run_id].key, span.start_ns, kind, data)
        for ids, (run_id, span, kind, data, _) in arrivals.items()
    ]
    added = write_rows(db, "INSERT OR IGNORE INTO spans VALUES {}", rows)
    if added == len(rows):
        return list(arrivals.values())
    latest = "spans WHERE rowid > (SELECT max(rowid) FROM spans) - {}"
    new = select_rows(db, "hex(trace_id), hex(span_id)", latest, [added])
    return [arrivals[bytes.fromhex(trace), bytes.fromhex(span)] for trace, span in new]


def _sum_up(
    db: sqlite3.Connection, runs: dict[str, Summary], added: list[_Arrival], writer: str
) -> None:
    changed: dict[int, Summary] = {}
    failures = []
    for run_id, span, kind, _, resource in added:
        run = runs[run_id]
        changed[run.key] = run
        run.add(span, kind, resource)
        if failure := failure_of(span, kind):
            failures.append((run.key, *failure))
    write_rows(db, _SAVE_FAILURES, failures)
    counts = "(SELECT run, count(*) AS n FROM failures WHERE run IN ({}) GROUP BY run)"
    for key, count in select_rows(db, "run, n", counts, list({row[0] for row in failures})):
        changed[key].failures = count
    now = int(time.time())
    for run in changed.values():
        run.settle()
        run.writer, run.written = writer, now
    write_rows(db, "REPLACE INTO runs VALUES {}", list(map(_row_of, changed.values())))


def _limit(name: str, default: float) -> float:
    text = variable(name)
    try:
        return positive(text or default)
    except ValueError as error:
        warn_once(f"{name} {error}, not {text!r}. Using {default}.")
        return default
