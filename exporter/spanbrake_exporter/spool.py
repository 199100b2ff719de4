"""Requests that wait for their destination, in a SQLite file that many processes share."""

import hashlib
import json
import os
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from spanbrake_exporter._batches import Batch, ending_at, keep
from spanbrake_exporter._owners import Owner
from spanbrake_exporter._process import no_fork
from spanbrake_exporter._sql import write_rows
from spanbrake_exporter.destinations import Destination
from spanbrake_exporter.faults import warn_once
from spanbrake_exporter.settings import SPOOL_FILE

VERSION = 1
_BUSY_SECONDS = 1.5
_LEASE_SECONDS = 300  # only for a holder that is frozen; a dead one is noticed at once
_COARSEST_FILE_TIME = 2.1  # seconds
_MOST_FAILED_TRACES = 50_000

_SCHEMA = (
    # `sifted` batches have already lost their healthy traces to the size cap.
    """CREATE TABLE batches (id INTEGER PRIMARY KEY AUTOINCREMENT, address, account, spans, size,
       created, refusals, sifted DEFAULT 0, owner, leased_until)""",
    "CREATE INDEX in_turn ON batches (address, account, refusals, id)",
    "CREATE INDEX by_age ON batches (address, account, created)",
    "CREATE INDEX in_flight ON batches (owner) WHERE owner IS NOT NULL",
    # Apart from the rest, so that taking a lease does not rewrite a body.
    "CREATE TABLE bodies (id INTEGER PRIMARY KEY, body)",
    "CREATE TABLE total AS SELECT 0 AS size",
    """CREATE TRIGGER added AFTER INSERT ON batches
       BEGIN UPDATE total SET size = size + new.size; END""",
    """CREATE TRIGGER removed AFTER DELETE ON batches
       BEGIN UPDATE total SET size = size - old.size; DELETE FROM bodies WHERE id = old.id; END""",
    "CREATE TABLE failed_traces (trace_id UNIQUE)",
    """CREATE TABLE runs (owner, span_id, address, account, body,
       UNIQUE (owner, span_id, address, account))""",
    "CREATE TABLE heartbeats (owner INTEGER PRIMARY KEY, time)",
    "CREATE TABLE drops (address, reason, spans, time, PRIMARY KEY (address, reason))",
    f"PRAGMA user_version = {VERSION}",
)
_FOR_ROUTE = "address = ? AND account = ?"
_AMONG = "id IN (SELECT value FROM json_each(?))"


class SpoolError(Exception):
    """The spool cannot be read or written. The message names the file and the cause."""


class SpoolFull(Exception):
    pass


class Route(NamedTuple):
    """Whose a batch is. Spans saved for one tenant of an address never go to another."""

    address: str
    account: str

    @classmethod
    def to(cls, destination: Destination) -> "Route":
        return cls(destination.address, _digest(destination.address, destination.account))


@lru_cache(maxsize=64)
def _digest(address: str, account: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", account.encode(), address.encode(), 5000, 6).hex()


class Lease(NamedTuple):
    spool: "Spool"
    ids: list[int]


class Depth(NamedTuple):
    route: Route
    spans: int
    size: int
    oldest: float


class Drop(NamedTuple):
    address: str
    reason: str
    spans: int
    last: float


class Spool:
    """With no ``home``, the same thing in memory.

    No connection to the file outlives a call, so that a forked child inherits none.
    """

    def __init__(self, home: Path | None, max_bytes: int) -> None:
        self.path = None if home is None else home / SPOOL_FILE
        self.evicted: Counter[str] = Counter()  # spans by address, since this object was made
        self.has_written = False
        self._max_bytes = max_bytes
        self._owner = Owner((home or Path()) / "spool.owners")
        self._memory: sqlite3.Connection | None = None
        self._answers: dict[tuple[str, object], tuple[object, list[Any]]] = {}
        self._lock = threading.RLock()

    def exists(self) -> bool:
        # os.path, because Path.exists raises when the folder may not be read.
        return os.path.exists(self.path) if self.path else self._memory is not None  # noqa: PTH110

    def put(
        self,
        batches: Iterable[tuple[Route, Batch]],
        *,
        leased: bool = False,
        closed_runs: Iterable[tuple[Route, bytes]] = (),
        evict: bool = True,
    ) -> Lease:
        """Save batches. Without ``evict``, raise ``SpoolFull`` rather than make room for them."""
        with self._transaction() as db:
            ids = [self._insert(db, route, batch, leased=leased) for route, batch in batches]
            write_rows(
                db,
                "DELETE FROM runs"
                " WHERE (owner, span_id, address, account) IN (SELECT * FROM (VALUES {}))",
                [(self._owner.id, span_id, *route) for route, span_id in closed_runs],
            )
            if not evict and self._is_over_cap(db):
                raise SpoolFull
            evicted = self._make_room(db)
        self.has_written = True
        self.evicted.update(evicted)
        return Lease(self, ids)

    def lease(self, route: Route, limit: int) -> tuple[list[Batch], Lease] | None:
        """The next batches that no live process is sending, up to ``limit`` bytes."""
        if not self.waits(route):
            return None
        with self._transaction() as db:
            held = db.execute("SELECT DISTINCT owner FROM batches WHERE owner IS NOT NULL")
            for owner in self._dead(held.fetchall()):
                db.execute("UPDATE batches SET owner = NULL WHERE owner = ?", (owner,))
            rows = db.execute(
                f"SELECT id, size, refusals FROM batches WHERE {_FOR_ROUTE}"
                " AND (owner IS NULL OR leased_until < ?) ORDER BY refusals, id LIMIT 2000",
                (*route, time.time()),
            )
            ids: list[int] = []
            for row, size, refusals in rows:
                limit -= size
                if ids and (limit < 0 or refusals):  # a suspect batch travels alone
                    break
                ids.append(row)
            rows.close()
            db.execute(
                f"UPDATE batches SET owner = ?, leased_until = ? WHERE {_AMONG}",
                (self._owner.id, time.time() + _LEASE_SECONDS, json.dumps(ids)),
            )
            return ([self._read(db, row) for row in ids], Lease(self, ids)) if ids else None

    def settle(self, lease: Lease, route: Route, rest: Sequence[Batch] = ()) -> None:
        """Remove leased batches, leaving ``rest`` in their place."""
        with self._transaction() as db:
            db.execute(f"DELETE FROM batches WHERE {_AMONG}", (json.dumps(lease.ids),))
            for batch in rest:
                self._insert(db, route, batch)

    def release(self, lease: Lease) -> None:
        with self._transaction() as db:
            db.execute(f"UPDATE batches SET owner = NULL WHERE {_AMONG}", (json.dumps(lease.ids),))

    def waits(self, route: Route, made_by: float = float("inf")) -> bool:
        rows = self._query(f"SELECT min(created) FROM batches WHERE {_FOR_ROUTE}", *route)
        return any(oldest is not None and oldest <= made_by for (oldest,) in rows)

    def depths(self) -> list[Depth]:
        rows = self._query(
            "SELECT address, account, sum(spans), sum(size), min(created)"
            " FROM batches GROUP BY address, account"
        )
        return [Depth(Route(*row[:2]), *row[2:]) for row in rows]

    def failed_traces(self) -> frozenset[bytes]:
        return frozenset(row[0] for row in self._query("SELECT trace_id FROM failed_traces"))

    def drops(self) -> list[Drop]:
        return [Drop(*row) for row in self._query("SELECT * FROM drops ORDER BY time DESC")]

    def count_drops(self, drops: Mapping[tuple[str, str], int]) -> None:
        with self._transaction() as db:
            for (address, reason), spans in drops.items():
                self._count_drop(db, address, reason, spans)

    def adopt(self, route: Route) -> None:
        """Give ``route`` whatever waits for its address under other credentials."""
        if self.exists():
            self.close_dead_runs()
            with self._transaction() as db:
                db.execute("UPDATE batches SET account = ? WHERE address = ?", route[::-1])

    def journal(self, runs: Iterable[tuple[Route, bytes, Batch]]) -> None:
        """Save what to send for each open run should this process die, and note that it lives."""
        with self._transaction() as db:
            write_rows(
                db,
                "INSERT OR REPLACE INTO runs VALUES {}",
                [(self._owner.id, span_id, *route, batch.body) for route, span_id, batch in runs],
            )
            db.execute(
                "INSERT OR REPLACE INTO heartbeats VALUES (?, ?)", (self._owner.id, time.time())
            )

    def close_dead_runs(self) -> None:
        """Queue the journalled runs of dead processes, ending when each was last known alive."""
        for owner in self._dead(self._query("SELECT owner FROM heartbeats")):
            with self._transaction() as db:
                for address, account, body, seen in db.execute(
                    "SELECT address, account, body, time FROM runs JOIN heartbeats USING (owner)"
                    " WHERE owner = ?",
                    (owner,),
                ).fetchall():
                    batch = ending_at(Batch(body, 1, created=seen), seen)
                    self._insert(db, Route(address, account), batch, sifted=True)
                db.execute("DELETE FROM runs WHERE owner = ?", (owner,))
                db.execute("DELETE FROM heartbeats WHERE owner = ?", (owner,))

    def close(self) -> None:
        """Let other processes take over whatever this one still holds."""
        self._owner.leave()

    def _dead(self, owners: Iterable[tuple[int]]) -> list[int]:
        try:
            return [owner for (owner,) in owners if self.path and not self._owner.is_alive(owner)]
        except OSError as error:
            raise SpoolError(f"{self.path}: {error}") from error

    def _insert(
        self,
        db: sqlite3.Connection,
        route: Route,
        batch: Batch,
        *,
        leased: bool = False,
        sifted: bool = False,
    ) -> int:
        holder = (self._owner.id, time.time() + _LEASE_SECONDS) if leased else (None, None)
        row = db.execute(
            "INSERT INTO batches VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (*route, batch.spans, len(batch.body), batch.created, batch.refusals, sifted, *holder),
        ).lastrowid
        db.execute("INSERT INTO bodies VALUES (?, ?)", (row, batch.body))
        if batch.failed_traces:
            traces = [(trace_id,) for trace_id in batch.failed_traces]
            write_rows(db, "INSERT OR IGNORE INTO failed_traces VALUES {}", traces)
            db.execute(
                "DELETE FROM failed_traces"
                " WHERE rowid <= (SELECT max(rowid) FROM failed_traces) - ?",
                (_MOST_FAILED_TRACES,),
            )
        return row or 0

    def _read(self, db: sqlite3.Connection, row: int) -> Batch:
        body, spans, created, refusals = db.execute(
            "SELECT body, spans, created, refusals"
            " FROM batches JOIN bodies USING (id) WHERE id = ?",
            (row,),
        ).fetchone()
        return Batch(body, spans, created=created, refusals=refusals)

    def _is_over_cap(self, db: sqlite3.Connection) -> bool:
        return bool(db.execute("SELECT size > ? FROM total", (self._max_bytes,)).fetchone()[0])

    def _make_room(self, db: sqlite3.Connection) -> Counter[str]:
        """Drop healthy traces, oldest first; then, if that is not enough, failed ones."""

        @cache
        def has_failed(trace_id: bytes) -> bool:
            query = "SELECT 1 FROM failed_traces WHERE trace_id = ?"
            return db.execute(query, (trace_id,)).fetchone() is not None

        evicted: Counter[str] = Counter()
        for sifted in (False, True):
            while self._is_over_cap(db):
                oldest = db.execute(
                    "SELECT id, address, account FROM batches"
                    " WHERE sifted = ? AND owner IS NULL ORDER BY id LIMIT 1",
                    (sifted,),
                ).fetchone()
                if oldest is None:
                    break
                row, address, account = oldest
                batch = self._read(db, row)
                db.execute("DELETE FROM batches WHERE id = ?", (row,))
                evicted[address] += batch.spans
                if not sifted and (failures := keep(batch, has_failed)).spans:
                    self._insert(db, Route(address, account), failures, sifted=True)
                    evicted[address] -= failures.spans
        for address, spans in (+evicted).items():
            self._count_drop(db, address, "spool_full", spans)
        return +evicted

    def _count_drop(self, db: sqlite3.Connection, address: str, reason: str, spans: int) -> None:
        db.execute(
            "INSERT INTO drops VALUES (?, ?, ?, ?) ON CONFLICT (address, reason)"
            " DO UPDATE SET spans = spans + excluded.spans, time = excluded.time",
            (address, reason, spans, time.time()),
        )

    def _query(self, query: str, *parameters: object) -> list[Any]:
        """Opening the file costs far more than a query, so answers are kept until it changes."""
        if not self.exists():
            return []
        stamp = self._stamp()
        known = self._answers.get((query, parameters))
        if stamp is not None and known is not None and known[0] == stamp:
            return known[1]
        with self._connection() as db:
            rows = db.execute(query, parameters).fetchall() if self._version(db) else []
        self._answers[query, parameters] = (stamp, rows)
        return rows

    def _stamp(self) -> tuple[int, int, int] | None:
        """None if the file changed so lately that another change could leave the same time."""
        try:
            status = self.path.stat() if self.path else None
        except OSError:
            return None
        if status is None or time.time() - status.st_mtime < _COARSEST_FILE_TIME:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as db:
            is_new = not self._version(db)
            if is_new:
                db.execute("PRAGMA auto_vacuum = FULL")  # the file shrinks as it drains
            if self.path:
                self._owner.appear()
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("BEGIN IMMEDIATE")
            with db:
                # Asked again, since another process may have been first.
                for statement in _SCHEMA if is_new and not self._version(db) else ():
                    db.execute(statement)
                yield db

    def _version(self, db: sqlite3.Connection) -> int:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise SpoolError(f"{self.path} was written by a newer spanbrake (format {version})")
        return version

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._lock, no_fork():
            if self.path is None:
                self._memory = self._memory or sqlite3.connect(
                    ":memory:", isolation_level=None, check_same_thread=False
                )
                yield self._memory
                return
            try:
                if not self.exists():
                    self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
                with closing(
                    sqlite3.connect(self.path, timeout=_BUSY_SECONDS, isolation_level=None)
                ) as db:
                    yield db
            except (OSError, sqlite3.Error) as error:
                if getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                    _set_aside(self.path)
                raise SpoolError(f"{self.path}: {error}") from error


def _set_aside(path: Path) -> None:
    try:
        aside = path.replace(path.with_suffix(".damaged"))
    except OSError:
        return
    warn_once(f"The spool was damaged. It is now {aside}, and a new one takes its place.")
