"""Asking, and deciding. The store and the waiting are imported when they are first needed."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from spanbrake.approvals.channels import Channel
from spanbrake.approvals.records import (
    Decision,
    Question,
    Receipt,
    Request,
    StoreError,
    UnknownRequest,
    report_store_fault,
)
from spanbrake_exporter.faults import warn_once
from spanbrake_exporter.settings import Settings

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from concurrent.futures import Future

    from spanbrake.approvals.store import Store

type Home = str | os.PathLike[str] | None

_LONGEST_TIMEOUT = 365 * 24 * 3600
_GRACE = 15.0  # how long after the timeout a store that hangs may hold a run
_default: tuple[str | None, Home] = (None, None)


class _BadUrl(StoreError, ValueError):
    """A bad argument at set-up, and a store that cannot be reached when it is a variable."""


@dataclass(frozen=True)
class Approvals:
    """How a person is reached, how long they have in seconds, and where requests are kept."""

    channels: Sequence[Channel] = ()
    timeout: float = 4 * 3600
    url: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        given = self.channels
        channels = (given,) if callable(given) else tuple(given)
        for channel in channels:
            if isinstance(channel, type) or not callable(channel):
                raise TypeError("each channel must be a function or an object such as Terminal()")
        object.__setattr__(self, "channels", channels)
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError("timeout must be a number of seconds, above 0 and at most a year")
        if self.url and isinstance(_parse(self.url), str) and not find_spec("psycopg"):
            raise ImportError("PostgreSQL needs: pip install 'spanbrake[postgres]'")

    def ask(self, question: Question, *, home: Home = None) -> Decision:
        """Wait for a person. Whatever goes wrong gives a decision with no choice, which is a no."""
        with suppress(TimeoutError), self._asking(question, home, None) as future:
            return future.result(self.timeout + _GRACE)
        return Decision(None, "store_failed")

    async def aask(self, question: Question, *, home: Home = None) -> Decision:
        """Like ``ask``. If it is cancelled, the request stays for a resumed run to pick up."""
        import asyncio

        loop = asyncio.get_running_loop()
        with suppress(TimeoutError), self._asking(question, home, loop) as future:
            async with asyncio.timeout(self.timeout + _GRACE):
                return await asyncio.wrap_future(future)
        return Decision(None, "store_failed")

    def origin(self, run_id: str, *, home: Home = None) -> tuple[int, int] | None:
        """The trace and span in which a run first asked. It reads the store, so it may block."""
        try:
            with opened(self.url, home) as store:
                first = store.first_of(run_id) if store else None
        except Exception as error:
            report_store_fault(error)
            return None
        ids = (int(first.trace_id, 16), int(first.span_id, 16)) if first else (0, 0)
        return ids if all(ids) else None

    @contextmanager
    def _asking(
        self, question: Question, home: Home, loop: AbstractEventLoop | None
    ) -> Iterator[Future[Decision]]:
        from concurrent.futures import Future

        from spanbrake.approvals.waiter import Waiter
        from spanbrake.approvals.watcher import attend

        refused: Future[Decision] = Future()
        if not self.channels and not question.resumed:
            warn_once("spanbrake has no channel to ask a person, so the answer is no.")
            refused.set_result(Decision(None, "no_channel"))
        else:
            try:
                place = _locate(self.url, home)
                waiter = Waiter(question, self.channels, self.timeout, loop)
                attend(place, waiter)
            except Exception as error:
                report_store_fault(error)
                refused.set_result(Decision(None, "store_failed"))
        if refused.done():
            yield refused
            return
        try:
            yield waiter.future
        except BaseException:
            waiter.abandoned = True
            attend(place, waiter)
            raise


def decide(
    request_id: str,
    choice: str,
    *,
    by: str | None = None,
    note: str | None = None,
    url: str | None = None,
    home: Home = None,
) -> Receipt:
    """Answer a request. Only the first answer in time applies; the receipt says what stands.

    Raises ``UnknownRequest``, ``StoreError``, or ``ValueError`` for a choice that is not offered.
    """
    with _holding(request_id, url, home) as (store, known_id):
        return store.decide(known_id, str(choice).strip().lower(), by, note)


def lookup(request_id: str, *, url: str | None = None, home: Home = None) -> Request:
    """One request as it stands. Raises ``UnknownRequest`` or ``StoreError``."""
    with _holding(request_id, url, home) as (store, known_id):
        return store.get(known_id)


def pending(*, url: str | None = None, home: Home = None) -> list[Request]:
    """The requests that wait for an answer, oldest first. Raises ``StoreError``."""
    with opened(url, home) as store:
        return store.pending() if store else []


def set_default(approvals: Approvals | None, home: Home) -> None:
    """Point ``decide``, ``lookup`` and ``pending`` at the store that ``instrument`` was given."""
    global _default
    _default = (approvals.url if approvals else None, home)


@contextmanager
def opened(url: str | None, home: Home) -> Iterator[Store | None]:
    """The store, or None where it is a file that no run has made: a reader makes no file."""
    with _opened_at(_locate_for_reader(url, home)) as store:
        yield store


@contextmanager
def _opened_at(place: Path | str) -> Iterator[Store | None]:
    from spanbrake.approvals.store import Store

    try:
        absent = isinstance(place, Path) and not place.exists()
    except OSError as error:
        raise StoreError(f"cannot use {place}: {error.strerror}") from error
    if absent:
        yield None
    else:
        with closing(Store(place)) as store:
            yield store


@contextmanager
def _holding(request_id: str, url: str | None, home: Home) -> Iterator[tuple[Store, str]]:
    from spanbrake.approvals.watcher import place_of

    request_id = str(request_id).strip().lower()
    place = (None if url or home else place_of(request_id)) or _locate_for_reader(url, home)
    with _opened_at(place) as store:
        if store is None:
            raise UnknownRequest(f"there are no requests: {place} does not exist")
        yield store, request_id


def _locate_for_reader(url: str | None, home: Home) -> Path | str:
    return _locate(url, home) if url or home else _locate(*_default)


def _locate(url: str | None, home: Home) -> Path | str:
    settings = Settings.resolve(home=home, approvals_url=url or None)
    if settings.approvals_url:
        return _parse(settings.approvals_url)
    return settings.home / "approvals.db"


def _parse(url: str) -> Path | str:
    """A SQLite file's path, or a URL that libpq takes."""
    scheme, _, rest = url.strip().partition("://")
    # SQLAlchemy's spelling, postgresql+driver, is what many services have at hand.
    scheme = scheme.lower().partition("+")[0]
    if scheme in ("postgresql", "postgres"):
        return f"postgresql://{rest}"
    if scheme == "sqlite" and rest.startswith("/") and rest not in ("/", "/:memory:"):
        return Path(rest[1:]).expanduser().absolute()
    raise _BadUrl("the approvals URL must be postgresql://... or sqlite:///PATH")
