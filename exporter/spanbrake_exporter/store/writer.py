"""Adding spans, and dropping the oldest runs."""

import math
import os
import socket
import sqlite3
import time
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanbrake_exporter import attributes as attr
from spanbrake_exporter.faults import warn_once
from spanbrake_exporter.store.database import FILE_NAME, connect
from spanbrake_exporter.store.records import Span, decode_attributes
from spanbrake_exporter.store.summary import COLUMNS, NEEDED, Summary, failure_of

_RESOURCE_KEYS = frozenset({"service.name", attr.ENVIRONMENT})
_SAVE_RUN = f"REPLACE INTO runs VALUES ({', '.join('?' * len(COLUMNS))})"
_SAVE_FAILURE = f"""REPLACE INTO failures SELECT {", ".join(f"?{n}" for n in range(1, 16))}
    WHERE NOT EXISTS (SELECT 1 FROM failures WHERE run = ?1 AND id = ?2 AND rank >= ?3)"""
_row_of = attrgetter(*COLUMNS)
# Pruning holds the write lock, so one write does only so much of it, and the next goes on.
_PRUNE_SECONDS = 0.25
_PRUNE_RUNS = 20

_Arrival = tuple[Span, bytes, dict[str, Any]]


class Store:
    """The writing side. It holds nothing open, so threads and forked children may share one.

    ``relay`` says that the spans come from other processes, so that this one's life tells nothing
    of whether their runs go on.
    """

    def __init__(
        self,
        home: str | os.PathLike[str],
        *,
        max_days: float | None = None,
        max_megabytes: float | None = None,
        relay: bool = False,
    ) -> None:
        self.path = Path(home) / FILE_NAME
        self._max_seconds = (max_days or _limit("SPANBRAKE_STORE_DAYS", 30)) * 86400
        self._max_bytes = (max_megabytes or _limit("SPANBRAKE_STORE_MB", 2000)) * 1e6
        self._relay = relay

    def write(self, request: ExportTraceServiceRequest) -> None:
        """Store all of the spans or, raising StoreError, none. One seen before is skipped."""
        runs: defaultdict[str, list[_Arrival]] = defaultdict(list)
        for group in request.resource_spans:
            resource = decode_attributes(group.resource.attributes, _RESOURCE_KEYS)
            for scope in group.scope_spans:
                for message in scope.spans:
                    span = Span.decode(message, NEEDED)
                    run_id = span.text(attr.RUN_ID) or span.trace_id
                    runs[run_id].append((span, message.SerializeToString(), resource))
        if not runs:
            return
        writer = "" if self._relay else f"{os.getpid()}@{socket.gethostname()}"
        with connect(self.path, write=True) as db:
            db.execute("BEGIN IMMEDIATE")
            pruned = self._prune(db)
            for run_id, arrivals in runs.items():
                _add(db, run_id, arrivals, writer)
            db.execute("COMMIT")
            if pruned:
                # Pages that new spans will soon reuse are kept. executescript runs it to its end.
                spare = _pragma(db, "freelist_count") - 256
                if spare > 0:
                    db.executescript(f"PRAGMA incremental_vacuum({spare})")

    def _prune(self, db: sqlite3.Connection) -> bool:
        """Drop whole runs, least lately written first, while any is too old or all too big."""
        deadline = time.monotonic() + _PRUNE_SECONDS
        pruned = False
        while time.monotonic() < deadline:
            pages = _pragma(db, "page_count") - _pragma(db, "freelist_count")
            too_big = pages * _pragma(db, "page_size") > self._max_bytes
            before = math.inf if too_big else time.time() - self._max_seconds
            keys = db.execute(
                "SELECT key FROM runs WHERE written < ? ORDER BY written LIMIT ?",
                (before, _PRUNE_RUNS),
            ).fetchall()
            if not keys:
                break
            db.executemany("DELETE FROM spans WHERE run = ?", keys)
            db.executemany("DELETE FROM failures WHERE run = ?", keys)
            db.executemany("DELETE FROM runs WHERE key = ?", keys)
            pruned = True
        return pruned


def _add(db: sqlite3.Connection, run_id: str, arrivals: list[_Arrival], writer: str) -> None:
    row = db.execute("SELECT * FROM runs WHERE id = ?", (run_id,)).fetchone()
    if row:
        run = Summary(*row)
    else:
        run = Summary(
            db.execute("SELECT coalesce(max(key), 0) + 1 FROM runs").fetchone()[0], run_id
        )
    added = failed = False
    for span, data, resource in arrivals:
        kind = span.kind
        ids = bytes.fromhex(span.trace_id), bytes.fromhex(span.id)
        if db.execute(
            "INSERT OR IGNORE INTO spans VALUES (?, ?, ?, ?, ?, ?)",
            (*ids, run.key, span.start_ns, kind, data),
        ).rowcount:
            added = True
            run.add(span, kind, resource)
            if failure := failure_of(span, kind):
                db.execute(_SAVE_FAILURE, (run.key, *failure))
                failed = True
    if failed:
        counted = db.execute("SELECT count(*) FROM failures WHERE run = ?", (run.key,))
        run.failures = counted.fetchone()[0]
    if added:
        run.settle()
        run.writer, run.written = writer, int(time.time())
        db.execute(_SAVE_RUN, _row_of(run))


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])


def _limit(variable: str, default: float) -> float:
    text = os.environ.get(variable, "").strip()
    try:
        if (value := float(text or default)) > 0:
            return value
    except ValueError:
        pass
    warn_once(f"{variable} must be a number above zero, not {text!r}. Using {default}.")
    return default
