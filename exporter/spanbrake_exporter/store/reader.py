"""Reading runs, spans and failures. Nothing here creates or changes the store."""

import heapq
import json
import os
import socket
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opentelemetry.proto.trace.v1 import trace_pb2

from spanbrake_exporter._process import no_fork
from spanbrake_exporter.store.database import FILE_NAME, connect
from spanbrake_exporter.store.records import Cohort, Failure, Filters, Run, Session, Span

# A run whose process cannot be looked up counts as interrupted after this long with no span.
# It is longer than the default wait for a person.
_SILENCE_SECONDS = 6 * 3600
_OUTCOME = "CASE outcome WHEN 'running' THEN unfinished(writer, written) ELSE outcome END"
_AGENT = """CASE WHEN agent != '' THEN agent
    WHEN service = '' OR service GLOB 'unknown_service*' THEN 'unnamed' ELSE service END"""
_COMPUTED = {"outcome": _OUTCOME, "agent": _AGENT}
_RUN = ", ".join(_COMPUTED.get(name, f"runs.{name}") for name in Run._fields)
_CONDITIONS = {
    "since_ns": "runs.start_ns >= ?",
    "until_ns": "runs.start_ns < ?",
    "environment": "environment = ?",
    "session": "session = ?",
    "agent": f"{_AGENT} = ?",
    "version": "version = ?",
    "outcome": f"{_OUTCOME} = ?",
}
# The fields of Cohort, in three parts. Its lists come as one JSON text, which is read many times
# faster than a row for each run.
_LABELS = {
    "agent": _AGENT,
    "version": "version",
    "environment": "environment",
    "quarter_hour": f"start_ns / {900 * 10**9}",
}
_SUMS = """min(start_ns), max(start_ns), max(cost_incomplete), total(input_tokens),
    total(cache_read_tokens), sum(looped), sum(warnings > 0), sum(recoveries > 0)"""
_LISTS = """printf('[[%s], [%s], [%s], [%s]]', group_concat(turns), group_concat(cost_usd),
    group_concat(max(0, end_ns - start_ns - CAST(paused_seconds * 1e9 AS INTEGER))),
    group_concat(CASE WHEN failures THEN
        (SELECT group_concat(json_quote(type)) FROM failures WHERE run = key) END))"""
ORDERS = {
    "start": "start_ns",
    "cost": "cost_usd",
    "turns": "turns",
    "time": "end_ns - start_ns",
}
_ALL = Filters()


class Reader:
    """The reading side. Each call sees what was written before it; any may raise StoreError."""

    def __init__(self, home: str | os.PathLike[str]) -> None:
        self.path = Path(home) / FILE_NAME

    def runs(
        self, filters: Filters = _ALL, *, limit: int | None = None, order: str = "start"
    ) -> list[Run]:
        """Runs, largest first by ``order``: start, cost, turns or time."""
        where, values = _where(filters)
        # Sorting keys alone keeps a long list's rows out of the sorter.
        rows = self._query(
            f"SELECT {_RUN} FROM runs WHERE key IN (SELECT key FROM runs WHERE {where}"
            f" ORDER BY {ORDERS[order]} DESC LIMIT ?) ORDER BY {ORDERS[order]} DESC",
            (*values, -1 if limit is None else limit),
        )
        return [_run(row) for row in rows]

    def cohorts(self, filters: Filters = _ALL, *, by: Collection[str] = ()) -> list[Cohort]:
        """The chosen runs, summed up for each outcome and each value of the labels in ``by``."""
        where, values = _where(filters)
        labels = ", ".join(sql if name in by else "NULL" for name, sql in _LABELS.items())
        keys = [_LABELS[name] for name in by]
        rows: list[Any] = []
        with self._open() as db:
            # Grouping sorts. With no labels, the many runs that completed need none.
            for test, grouped in (("=", keys), ("!=", [*keys, _OUTCOME])):
                rows += db.execute(
                    f"SELECT {labels}, {_OUTCOME}, {_SUMS}, {_LISTS} FROM runs NOT INDEXED"
                    f" WHERE outcome {test} 'completed' AND {where}"
                    + (f" GROUP BY {', '.join(grouped)}" if grouped else ""),
                    values,
                )
        cohorts = (Cohort._make((*sums, *json.loads(lists))) for *sums, lists in rows)
        return [cohort for cohort in cohorts if cohort.costs]

    def latest_traces(self, limit: int) -> list[str]:
        """The trace ids of so many runs that ended last, the latest first."""
        sql = "SELECT trace_id FROM runs WHERE listed ORDER BY end_ns DESC LIMIT ?"
        return list(dict.fromkeys(trace_id for (trace_id,) in self._query(sql, (limit,))))

    def count(self, filters: Filters = _ALL) -> int:
        where, values = _where(filters)
        return int(self._query(f"SELECT count(*) FROM runs WHERE {where}", values)[0][0])

    def find(self, prefix: str, *, limit: int = 10) -> list[Run]:
        """The run with this id, or else those whose id or trace id begins so."""
        for condition in (
            "id = ?1",
            "id > ?1 AND id < ?1 || char(1114111)",
            "substr(trace_id, 1, length(?1)) = ?1",
        ):
            sql = f"SELECT {_RUN} FROM runs WHERE listed AND {condition} LIMIT ?2"
            if rows := self._query(sql, (prefix, limit)):
                return [_run(row) for row in rows]
        return []

    def spans(self, run_id: str) -> list[Span]:
        """A run's spans by start, with those of no run that lie under them, such as HTTP calls."""
        with self._open() as db:
            rows = db.execute(
                "SELECT data FROM spans WHERE run = (SELECT key FROM runs WHERE id = ?)",
                (run_id,),
            ).fetchall()
            # A trace's row also holds whatever else the trace did.
            spans = [_span(data) for (data,) in rows]
            own = [s for s in spans if s.kind != "other" or s.trace_id != run_id]
            loose = [s for s in spans if s.kind == "other" and s.trace_id == run_id]
            for trace_id in {span.trace_id for span in own} - {run_id}:
                rows = db.execute(
                    "SELECT data FROM spans JOIN runs ON run = key"
                    " WHERE id = ? AND (kind = 'other' OR NOT listed)",
                    (trace_id,),
                ).fetchall()
                loose += [_span(data) for (data,) in rows]
        return sorted(_with_descendants(own, loose), key=lambda s: (s.start_ns, -s.end_ns))

    def trace(self, trace_id: str) -> list[Span]:
        """Every stored span of a trace, by start."""
        sql = "SELECT data FROM spans WHERE trace_id = ? ORDER BY start_ns"
        return [_span(data) for (data,) in self._query(sql, (bytes.fromhex(trace_id),))]

    def latest_spans(
        self, filters: Filters = _ALL, *, limit: int, kinds: Collection[str] = ()
    ) -> list[tuple[str, Span]]:
        """The last spans to start in the chosen runs, oldest first, each with its run's id."""
        where, values = _where(filters)
        of_kind = f"kind IN ({', '.join('?' * len(kinds))})" if kinds else "kind != 'other'"
        latest: list[tuple[int, int, str]] = []
        with self._open() as db:
            for key, run_id, end_ns in db.execute(
                f"SELECT key, id, end_ns FROM runs WHERE {where} ORDER BY end_ns DESC", values
            ):
                if len(latest) == limit and end_ns < latest[0][0]:
                    break
                for start_ns, rowid in db.execute(
                    f"SELECT start_ns, rowid FROM spans WHERE run = ? AND {of_kind}", (key, *kinds)
                ):
                    push = heapq.heappush if len(latest) < limit else heapq.heappushpop
                    push(latest, (start_ns, rowid, run_id))
            one = "SELECT data FROM spans WHERE rowid = ?"
            return [
                (run_id, _span(db.execute(one, (rowid,)).fetchone()[0]))
                for _, rowid, run_id in sorted(latest)
            ]

    def sessions(self, filters: Filters = _ALL, *, limit: int | None = None) -> list[Session]:
        """Sessions with the totals of their chosen runs, last active first."""
        where, values = _where(filters)
        rows = self._query(
            "SELECT session, max(user), min(start_ns), max(end_ns), count(*), sum(turns),"
            " total(cost_usd), max(cost_incomplete), sum(input_tokens), sum(output_tokens),"
            f" sum(failures) FROM runs WHERE {where} AND session != ''"
            " GROUP BY session ORDER BY max(end_ns) DESC LIMIT ?",
            (*values, -1 if limit is None else limit),
        )
        return [Session._make((*row[:7], bool(row[7]), *row[8:])) for row in rows]

    def failures(self, filters: Filters = _ALL, *, content: bool = True) -> list[Failure]:
        """Every failure of the chosen runs, newest first, with or without its content."""
        where, values = _where(filters)
        texts = "message, input, context" if content else "'', '', ''"
        rows = self._query(
            f"SELECT f.id, runs.id, f.trace_id, span_id, {_AGENT}, version, environment, session,"
            f" {_OUTCOME}, time_ns, type, tool, error_type, reason, turn, f.cost_usd, {texts}"
            f" FROM failures f CROSS JOIN runs ON run = key WHERE {where} ORDER BY time_ns DESC",
            values,
        )
        return list(map(Failure._make, rows))

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with no_fork(), connect(self.path, write=False) as db:
            db.create_function("unfinished", 2, _unfinished)
            db.execute("BEGIN")  # one snapshot, whatever is pruned meanwhile
            yield db

    def _query(self, sql: str, values: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        with self._open() as db:
            return db.execute(sql, values).fetchall()


def _where(filters: Filters) -> tuple[str, tuple[Any, ...]]:
    given = {name: value for name, value in vars(filters).items() if value is not None}
    return " AND ".join(["listed", *map(_CONDITIONS.__getitem__, given)]), tuple(given.values())


def _run(row: tuple[Any, ...]) -> Run:
    run = Run._make(row)
    return run._replace(cost_incomplete=bool(run.cost_incomplete), looped=bool(run.looped))


def _span(data: bytes) -> Span:
    return Span.decode(trace_pb2.Span.FromString(data))


def _with_descendants(own: list[Span], loose: list[Span]) -> list[Span]:
    children: dict[str, list[Span]] = {}
    for span in loose:
        children.setdefault(span.parent_id, []).append(span)
    for span in own:  # grows as it is read
        own += children.pop(span.id, [])
    return own


def _unfinished(writer: str, written: int) -> str:
    """The outcome of a run whose root span has not come."""
    pid, _, host = writer.partition("@")
    if host == socket.gethostname() and os.name == "posix":
        try:
            os.kill(int(pid), 0)
        except (ProcessLookupError, PermissionError):  # another user's process has the id now
            return "interrupted"
    return "interrupted" if time.time() - written > _SILENCE_SECONDS else "running"
