"""The file, its schema and its version."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

FILE_NAME = "runs.db"
VERSION = 1
_WAIT_SECONDS = 10.0

_SCHEMA = (
    # A summary of each run, kept up as its spans arrive, so that no list or trend reads spans.
    # Spans of no run, such as HTTP calls, belong to an unlisted row for their trace.
    """CREATE TABLE runs (
        key INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, listed INTEGER, trace_id TEXT,
        agent TEXT, version TEXT, environment TEXT, session TEXT, user TEXT, service TEXT,
        start_ns INTEGER, end_ns INTEGER, outcome TEXT, cost_usd REAL, cost_incomplete INTEGER,
        turns INTEGER, tool_calls INTEGER, input_tokens INTEGER, output_tokens INTEGER,
        cache_read_tokens INTEGER, failures INTEGER, warnings INTEGER, recoveries INTEGER,
        looped INTEGER, paused_seconds REAL, spans INTEGER,
        summed_cost REAL, model_calls INTEGER, root_end_ns INTEGER, named_ns INTEGER,
        last_outcome TEXT, writer TEXT, written INTEGER)""",
    "CREATE INDEX runs_by_start ON runs (start_ns)",
    "CREATE INDEX runs_by_written ON runs (written)",
    # data is the OTLP Span message as it came.
    """CREATE TABLE spans (
        trace_id BLOB NOT NULL, span_id BLOB NOT NULL, run INTEGER NOT NULL,
        start_ns INTEGER NOT NULL, kind TEXT NOT NULL, data BLOB NOT NULL,
        UNIQUE (trace_id, span_id))""",
    "CREATE INDEX spans_by_run ON spans (run, start_ns)",
    """CREATE TABLE failures (
        run INTEGER NOT NULL, id TEXT NOT NULL, rank INTEGER, trace_id TEXT, span_id TEXT,
        time_ns INTEGER, type TEXT, tool TEXT, error_type TEXT, reason TEXT, turn INTEGER,
        cost_usd REAL, message TEXT, input TEXT, context TEXT, UNIQUE (run, id))""",
)


class StoreError(Exception):
    """The store cannot be read or written. The message names the file and the cause."""


@contextmanager
def connect(path: Path, *, write: bool) -> Iterator[sqlite3.Connection]:
    """One short-lived connection. Reading a store that does not exist finds an empty one.

    Use it within ``no_fork()``: SQLite's locks do not survive a fork.
    """
    try:
        with closing(_open(path, write)) as db:
            yield db
    except (sqlite3.Error, OSError) as error:
        action = "write" if write else "read"
        raise StoreError(f"cannot {action} the local store {path}: {error}") from error


def _open(path: Path, write: bool) -> sqlite3.Connection:
    if not path.exists():
        if not write:
            return _empty()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # SQLite gives its side files the same mode
    db = sqlite3.connect(path, timeout=_WAIT_SECONDS, isolation_level=None)
    try:
        version = _version(db)
        if version > VERSION:
            raise StoreError(
                f"the local store {path} has format {version}, and this spanbrake knows only"
                f" format {VERSION}. Upgrade spanbrake, or set SPANBRAKE_HOME to another folder."
            )
        if not write and not version:
            db.close()
            return _empty()
        db.execute("PRAGMA synchronous = NORMAL")
        if not version:
            _create(db)
    except BaseException:
        db.close()
        raise
    return db


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _empty() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None)
    _create(db)
    return db


def _create(db: sqlite3.Connection) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            db.execute("PRAGMA page_size = 16384")
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # A change of journal mode fails at once, without waiting, if another process is at it.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    db.execute("BEGIN IMMEDIATE")
    if not _version(db):
        for statement in _SCHEMA:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {VERSION}")
    db.execute("COMMIT")
