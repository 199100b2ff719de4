"""The life of a request, the same on every database.

A request leaves ``pending`` once, and its answer is taken once. Each of those steps is a single
conditional UPDATE, so any number of processes can race for it and one wins.
"""

import hmac
import json
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from spanbrake.approvals.databases import connect
from spanbrake.approvals.records import CHOICES, Question, Receipt, Request, State, UnknownRequest
from spanbrake.approvals.wording import either, plain

KEPT_SECONDS = 30 * 24 * 3600  # after a request's deadline
LARGEST_QUESTION = 1_000_000  # characters of JSON
_LONGEST_NOTE = 10_000
_IDS_AT_ONCE = 500
_SELECT = (
    "SELECT id, question, created_at, expires_at, state, choice, answer, taken_by"
    " FROM spanbrake_approvals"
)
_UPDATE = "UPDATE spanbrake_approvals SET"


def freeze(question: Question) -> dict[str, Any]:
    """The storable part of a question, copied so that the caller's objects are free to change."""
    names = "kind run_id session_id agent tool turn cost_usd reason failure_type detail"
    return {
        **{name: getattr(question, name) for name in names.split()},
        "trace_id": f"{question.trace_id:032x}",
        "span_id": f"{question.span_id:016x}",
        "choices": list(question.choices or CHOICES[question.kind]),
        "shown": {name: _as_json(value) for name, value in question.shown.items()},
    }


class Store:
    def __init__(self, place: Path | str) -> None:
        self._db = connect(place)
        self.name, self.batch = self._db.name, self._db.batch

    def close(self) -> None:
        self._db.close()

    def call_hash(self, frozen: Mapping[str, Any], call_key: bytes) -> str:
        """What an answer is tied to: this run, this sort of question and this exact call."""
        about = [frozen[name] for name in ("run_id", "kind", "tool", "choices")]
        return self._hash(json.dumps(about).encode() + call_key)

    def add(
        self, request_id: str, frozen: Mapping[str, Any], call_hash: str, deadline: float
    ) -> Request:
        now = time.time()
        question = json.dumps({**frozen, "ran_before": self._times_run(call_hash)})
        self._db.run(
            "INSERT INTO spanbrake_approvals"
            " (id, run_hash, call_hash, question, created_at, expires_at)"
            " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(request_id, self._run_hash(frozen["run_id"]), call_hash),
            *(question, now, deadline),
        )
        return _request((request_id, question, now, deadline, "pending", None, None, None))

    def untaken(self, call_hash: str) -> list[Request]:
        """Earlier requests for a call whose answer no run has taken, oldest first."""
        found = self._select("call_hash = ? AND taken_by IS NULL ORDER BY created_at", call_hash)
        # If the call has run since a request was made, its reader was not told so.
        times_run = self._times_run(call_hash)
        return [request for request in found if request.ran_before == times_run]

    def get(self, request_id: str) -> Request:
        found = request_id.isalnum() and self._select("id = ?", request_id)
        if not found:
            raise UnknownRequest(f"there is no request {plain(request_id[:80])} in {self.name}")
        return found[0]

    def pending(self) -> list[Request]:
        return self._select("expires_at > ? AND state = 'pending' ORDER BY created_at", time.time())

    def latest(self, limit: int) -> list[Request]:
        return self._select("TRUE ORDER BY created_at DESC LIMIT ?", limit)[::-1]

    def first_of(self, run_id: str) -> Request | None:
        found = self._select("run_hash = ? ORDER BY created_at LIMIT 1", self._run_hash(run_id))
        return found[0] if found else None

    def still_pending(self, ids: Collection[str]) -> set[str]:
        found: set[str] = set()
        listed = list(ids)
        for start in range(0, len(listed), _IDS_AT_ONCE):
            some = listed[start : start + _IDS_AT_ONCE]
            rows = self._db.run(
                "SELECT id FROM spanbrake_approvals"
                f" WHERE state = 'pending' AND id IN ({','.join('?' * len(some))})",
                *some,
            )
            found.update(request_id for (request_id,) in rows)
        return found

    def was_notified(self, request_id: str) -> bool:
        statement = "SELECT 1 FROM spanbrake_approvals WHERE id = ? AND notified = 1"
        return bool(self._db.run(statement, request_id))

    def mark_notified(self, request_id: str) -> None:
        self._db.change(f"{_UPDATE} notified = 1 WHERE id = ? AND notified = 0", request_id)

    def decide(self, request_id: str, choice: str, by: str | None, note: str | None) -> Receipt:
        choices = self.get(request_id).choices
        if choice not in choices:
            raise ValueError(f"this request takes {either(choices)}, not {choice[:80]!r}")
        for name, text in (("by", by), ("note", note)):
            if text is not None and not (isinstance(text, str) and len(text) <= _LONGEST_NOTE):
                raise ValueError(f"{name} must be text of at most {_LONGEST_NOTE} characters")
        now = time.time()
        applied = self._db.change(
            f"{_UPDATE} state = 'decided', choice = ?, answer = ?"
            " WHERE id = ? AND state = 'pending' AND expires_at > ?",
            *(choice, json.dumps({"by": by, "note": note, "at": now}), request_id, now),
        )
        return Receipt(applied, self.get(request_id))

    def give_up(self, request_id: str, state: State) -> None:
        """Close a request, unless a decision got there first."""
        self._db.change(
            f"{_UPDATE} state = ? WHERE id = ? AND state = 'pending'", state, request_id
        )

    def take(self, request_id: str, taker: str) -> bool:
        """Claim the answer. The same taker may try again, as it must when a reply is lost."""
        return self._db.change(
            f"{_UPDATE} taken_by = ?"
            " WHERE id = ? AND state <> 'pending' AND (taken_by IS NULL OR taken_by = ?)",
            *(taker, request_id, taker),
        )

    def put_back(self, request_id: str, taker: str) -> None:
        self._db.change(
            f"{_UPDATE} taken_by = NULL WHERE id = ? AND taken_by = ?", request_id, taker
        )

    def prune(self) -> None:
        oldest = time.time() - KEPT_SECONDS
        self._db.change("DELETE FROM spanbrake_approvals WHERE expires_at < ?", oldest)

    def _times_run(self, call_hash: str) -> int:
        [(count,)] = self._db.run(
            "SELECT count(*) FROM spanbrake_approvals"
            " WHERE call_hash = ? AND choice = 'approve' AND taken_by IS NOT NULL",
            call_hash,
        )
        return int(count)

    def _select(self, condition: str, *values: object) -> list[Request]:
        return [_request(row) for row in self._db.run(f"{_SELECT} WHERE {condition}", *values)]

    def _run_hash(self, run_id: str) -> str:
        # Hashed only so that any id, whatever its length or characters, can be indexed.
        return self._hash(json.dumps(run_id).encode())

    def _hash(self, data: bytes) -> str:
        return hmac.digest(self._db.salt, data, "sha256").hex()


def _request(row: Sequence[Any]) -> Request:
    request_id, question, created_at, expires_at, state, choice, answer, taken_by = row
    asked, answered = json.loads(question), json.loads(answer or "{}")
    return Request(
        **{**asked, "choices": tuple(asked["choices"])},
        id=request_id,
        # With its run dead, nobody was there to write that the time is up.
        state="timeout" if state == "pending" and expires_at <= time.time() else state,
        created_at=datetime.fromtimestamp(created_at, UTC),
        expires_at=datetime.fromtimestamp(expires_at, UTC),
        choice=choice,
        by=answered.get("by"),
        note=answered.get("note"),
        decided_at=datetime.fromtimestamp(answered["at"], UTC) if answered else None,
        used=taken_by is not None,
    )


def _as_json(value: object) -> Any:
    try:
        return json.loads(json.dumps(value, default=str, allow_nan=False))
    except (TypeError, ValueError):  # odd keys, a cycle, or a number that JSON lacks
        return str(value)
