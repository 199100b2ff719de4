"""Watch an HTTP response's body go by, without changing how the application reads it."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from itertools import filterfalse
from time import monotonic
from typing import Any

import orjson

from spanbrake.runtime import unread
from spanbrake_exporter.faults import report_fault

_DATA = re.compile(rb"^data: ?(\{[^\n]*)\n", re.MULTILINE)


class Body:
    """Gathers the decoded bytes, and reports them once: when the application has read, closed or
    dropped the response, or when reading fails."""

    def __init__(self, on_end: Callable[[Body], None]) -> None:
        self._on_end: Callable[[Body], None] | None = on_end
        self.chunks: list[bytes] = []
        self.first_chunk_at: float | None = None
        self.was_read = False
        self.error: BaseException | None = None
        self.add: Callable[[bytes], None] = self.chunks.append
        self._reader: Callable[[], object] = lambda: None
        self._response: Callable[[], Any] = lambda: None

    def watch(self, response: Any) -> None:
        """Shadow the methods of this one httpx response. It keeps its type and its identity."""
        iter_bytes, aiter_bytes = response.iter_bytes, response.aiter_bytes
        close, aclose = response.close, response.aclose

        def close_and_end() -> None:
            close()
            self._closed()

        async def aclose_and_end() -> None:
            await aclose()
            self._closed()

        response.iter_bytes = lambda *args, **kwargs: self.relay(iter_bytes(*args, **kwargs))
        response.aiter_bytes = lambda *args, **kwargs: self.arelay(aiter_bytes(*args, **kwargs))
        response.close, response.aclose = close_and_end, aclose_and_end
        self._response = weakref.ref(response)
        unread.watch(response, self.end)

    def relay(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        reader = self._relay(chunks)
        self._reader = weakref.ref(reader)
        return reader

    def arelay(self, chunks: Any) -> AsyncIterator[bytes]:
        reader = self._arelay(chunks)
        self._reader = weakref.ref(reader)
        return reader

    def _relay(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        with self._reading():
            for first in chunks:
                self.first_chunk_at = monotonic()
                self.add(first)
                yield first
                # add() returns None, so every chunk passes, and with no Python code run for it.
                yield from filterfalse(self.add, chunks)

    async def _arelay(self, chunks: Any) -> AsyncIterator[bytes]:
        with self._reading():
            async with aclosing(chunks):
                async for chunk in chunks:
                    self.first_chunk_at = self.first_chunk_at or monotonic()
                    self.add(chunk)
                    yield chunk

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
            self.was_read = True
        except BaseException as error:
            self.error = None if isinstance(error, GeneratorExit) else error
            raise
        finally:
            self.end()

    def end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            unread.unwatch(self.end)
            if (response := self._response()) is not None:  # our methods hold it in a cycle
                del response.iter_bytes, response.aiter_bytes, response.close, response.aclose
            try:
                on_end(self)
            except Exception:
                report_fault("read a response")
            finally:
                self.chunks.clear()
                self.error = None

    def _closed(self) -> None:
        # httpx closes the response from inside a read, before we learn how that read ends.
        reader = self._reader()
        if not (getattr(reader, "gi_running", False) or getattr(reader, "ag_running", False)):
            self.end()


def server_sent_events(data: bytes) -> list[Any]:
    """The JSON objects of an event stream. A last line that was cut short is left out."""
    lines = _DATA.findall(data)
    try:
        events: list[Any] = orjson.loads(b"[%b]" % b",".join(lines))
    except orjson.JSONDecodeError:
        events = [event for line in lines if (event := parse_json(line))]
    return events


def parse_json(data: bytes | str) -> Any:
    """A JSON value, or None if it is cut short or no JSON."""
    try:
        return json.loads(data)  # unlike orjson, it takes a lone surrogate
    except (ValueError, RecursionError):
        return None
