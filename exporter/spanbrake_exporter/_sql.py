"""Many rows in few SQLite statements.

Python gives up the GIL for each statement, each row of ``executemany`` and each value that it
reads, and a busy application then keeps it for up to 5 ms. So many rows go in with each statement,
and they come out as one JSON value.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

_MOST_VALUES = 32_766  # in one statement, which bounds the memory that SQLite takes to parse it


def write_rows(db: sqlite3.Connection, sql: str, rows: Sequence[tuple[Any, ...]]) -> int:
    """Run ``sql`` with the rows in place of its braces. Returns how many it changed."""
    if not rows:
        return 0
    width = len(rows[0])
    blank = f"({_blanks('?', width)})"
    return sum(
        db.execute(sql.format(_blanks(blank, len(part))), [*chain.from_iterable(part)]).rowcount
        for part in _parts(db, rows, width)
    )


def select_rows(
    db: sqlite3.Connection, columns: str, source: str, values: Sequence[Any]
) -> list[Any]:
    """The rows of ``source``, with the values in place of its braces."""
    sql = f"SELECT json_group_array(json_array({columns})) FROM {source}"
    return [
        row
        for part in _parts(db, values, 1)
        for row in json.loads(one(db, sql.format(_blanks("?", len(part))), part))
    ]


def one(db: sqlite3.Connection, sql: str, values: Sequence[Any] = ()) -> Any:
    return db.execute(sql, values).fetchone()[0]


def _parts(db: sqlite3.Connection, rows: Sequence[Any], width: int) -> Iterator[Sequence[Any]]:
    most = min(db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER), _MOST_VALUES) // width
    return (rows[start : start + most] for start in range(0, len(rows), most))


def _blanks(blank: str, count: int) -> str:
    return ",".join([blank] * count)
