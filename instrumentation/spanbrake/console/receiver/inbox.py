"""Requests that were acknowledged and are not yet passed on, kept for the sake of a crash."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

FILE_NAME = "inbox.db"
VERSION = 1


class InboxError(Exception):
    """The inbox cannot be used. The message names the file and the cause."""


class Inbox:
    """One process has it at a time. A request is wiped when it is removed."""

    def __init__(self, home: Path) -> None:
        self._path = home / FILE_NAME
        self._lock = threading.Lock()
        with self._using():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            self._db = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = db.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise InboxError(
                f"the inbox {self._path} has format {version}, and this spanbrake knows only"
                f" format {VERSION}. Upgrade spanbrake, or give another --home."
            )
        # A write-ahead log would keep copies of the content that secure_delete wipes.
        db.executescript(f"""
            PRAGMA page_size = 32768;
            PRAGMA journal_mode = TRUNCATE;
            PRAGMA journal_size_limit = 0;
            PRAGMA synchronous = FULL;
            PRAGMA secure_delete = ON;
            CREATE TABLE IF NOT EXISTS requests (key INTEGER PRIMARY KEY, data BLOB NOT NULL);
            PRAGMA user_version = {VERSION};
        """)

    def add(self, data: bytes) -> int:
        with self._using(), self._db:
            return self._db.execute("INSERT INTO requests VALUES (NULL, ?)", (data,)).lastrowid or 0

    def remove(self, keys: Iterable[int]) -> None:
        with self._using(), self._db:
            self._db.executemany("DELETE FROM requests WHERE key = ?", [(key,) for key in keys])

    def left_over(self) -> Iterator[tuple[int, bytes]]:
        """What an earlier process left, oldest first."""
        with self._using():
            yield from self._db.execute("SELECT key, data FROM requests ORDER BY key")

    def close(self) -> None:
        with self._using():
            self._db.close()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            cause = "another serve has it. Give each its own --home." if busy else error
            raise InboxError(f"cannot use the inbox {self._path}: {cause}") from error
