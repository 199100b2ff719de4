"""SQLite and PostgreSQL behind one small interface."""

import os
import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from spanbrake.approvals.records import StoreError

FORMAT = 1
_PATIENCE = 10  # seconds
_SCHEMA = (
    """CREATE TABLE spanbrake_approvals (
        id TEXT PRIMARY KEY,
        run_hash TEXT NOT NULL,
        call_hash TEXT NOT NULL,
        question TEXT NOT NULL,
        created_at DOUBLE PRECISION NOT NULL,
        expires_at DOUBLE PRECISION NOT NULL,
        notified INTEGER NOT NULL DEFAULT 0,
        state TEXT NOT NULL DEFAULT 'pending',
        choice TEXT,
        answer TEXT,
        taken_by TEXT
    )""",
    "CREATE INDEX spanbrake_approvals_run ON spanbrake_approvals (run_hash, created_at)",
    "CREATE INDEX spanbrake_approvals_call ON spanbrake_approvals (call_hash)",
    "CREATE INDEX spanbrake_approvals_expiry ON spanbrake_approvals (expires_at)",
    "CREATE TABLE spanbrake_approvals_format (version INTEGER NOT NULL, salt TEXT NOT NULL)",
)

# A child forked while SQLite holds a lock would believe for ever that the file is locked.
_sqlite_turn = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_sqlite_turn.acquire,
        after_in_parent=_sqlite_turn.release,
        after_in_child=_sqlite_turn.release,
    )


class Database(ABC):
    """One connection, for one thread. Statements mark their values with ``?``."""

    name: str  # for messages; holds no password
    salt: bytes
    _connection: Any
    _errors: tuple[type[Exception], ...]
    _begin_alone: tuple[str, ...]  # starts a transaction that no other creator can share
    _find_schema: str

    def __init__(self) -> None:
        with self._in_use():
            self._connection = self._connect()
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def run(self, statement: str, *values: object) -> Sequence[Sequence[Any]]:
        with self._in_use():
            cursor = self._connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else []

    def change(self, statement: str, *values: object) -> bool:
        """Whether the statement changed a row."""
        with self._in_use():
            return bool(self._connection.execute(statement, values).rowcount)

    def batch(self) -> AbstractContextManager[None]:
        """Statements that may share one commit."""
        return nullcontext()

    def close(self) -> None:
        with suppress(*self._errors):
            self._connection.close()

    @abstractmethod
    def _connect(self) -> Any: ...

    def _turn(self) -> AbstractContextManager[object]:
        return nullcontext()

    def _prepare(self) -> None:
        # Looking first lets a role with no right to create tables use a store that exists.
        if not self.run(self._find_schema):
            self._create()
        [(version, salt)] = self.run("SELECT version, salt FROM spanbrake_approvals_format")
        if version > FORMAT:
            raise StoreError(
                f"{self.name} has format {version} and this spanbrake knows {FORMAT}: upgrade it"
            )
        self.salt = bytes.fromhex(salt)

    def _create(self) -> None:
        with self._alone():
            if not self.run(self._find_schema):
                for statement in _SCHEMA:
                    self.run(statement)
                salt = os.urandom(32).hex()
                self.run("INSERT INTO spanbrake_approvals_format VALUES (?, ?)", FORMAT, salt)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with self._in_use():
            try:
                for statement in self._begin_alone:
                    self.run(statement)
                yield
                self.run("COMMIT")
            except BaseException:
                self.close()
                raise

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        try:
            with self._turn():
                yield
        except self._errors as error:
            raise StoreError(f"cannot use {self.name}: {' '.join(str(error).split())}") from error


class Sqlite(Database):
    _errors = (sqlite3.Error, OSError)
    _begin_alone = ("BEGIN IMMEDIATE",)
    _find_schema = "SELECT 1 FROM sqlite_master WHERE name = 'spanbrake_approvals_format'"

    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path
        super().__init__()

    def batch(self) -> AbstractContextManager[None]:
        return self._alone()  # the disk's flush is nearly all the cost of a write

    def _turn(self) -> AbstractContextManager[object]:
        return _sqlite_turn

    def _connect(self) -> sqlite3.Connection:
        new = not self._path.exists()
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(self._path, timeout=_PATIENCE, isolation_level=None)
        if new:
            self._path.chmod(0o600)
        return connection

    def _prepare(self) -> None:
        super()._prepare()
        # That an approval was used has to outlive a power cut.
        self.run("PRAGMA synchronous = FULL")
        # Not WAL, which holds locks between statements: a fork during a wait could lose writes.
        self.run("PRAGMA journal_mode = TRUNCATE")


class Postgres(Database):
    _begin_alone = (
        "BEGIN ISOLATION LEVEL READ COMMITTED",
        "SELECT pg_advisory_xact_lock(hashtext('spanbrake_approvals'))",
    )
    _find_schema = (
        "SELECT 1 FROM pg_class WHERE relname = 'spanbrake_approvals_format'"
        " AND pg_table_is_visible(oid)"
    )

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError as error:
            raise StoreError("PostgreSQL needs: pip install 'spanbrake[postgres]'") from error
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error:
            # The driver's own message quotes the URL, password and all.
            raise StoreError("the approvals URL is not a valid PostgreSQL URL") from None
        self.name = f"the PostgreSQL database {given.get('dbname', '')}".strip()
        self._errors = (psycopg.Error,)
        # A peer that vanishes must become an error, and not a wait without end.
        self._options: dict[str, Any] = {
            "application_name": "spanbrake",
            "connect_timeout": _PATIENCE,
            "tcp_user_timeout": _PATIENCE * 1000,
            "keepalives_idle": _PATIENCE,
            **given,
        }
        super().__init__()

    def run(self, statement: str, *values: object) -> Sequence[Sequence[Any]]:
        return super().run(statement.replace("?", "%s"), *values)

    def change(self, statement: str, *values: object) -> bool:
        return super().change(statement.replace("?", "%s"), *values)

    def _connect(self) -> Any:
        import psycopg

        # No prepared statements, which a pooler in transaction mode may not keep.
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)


def connect(place: Path | str) -> Database:
    return Sqlite(place) if isinstance(place, Path) else Postgres(place)
