"""Watch an HTTP response's body go by, without changing how the application reads it."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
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
        self._is_reading = False

    def add(self, chunk: bytes) -> None:
        if not self.chunks:
            self.first_chunk_at = monotonic()
        self.chunks.append(chunk)

    def watch(self, response: Any) -> None:
        """Shadow the methods of this one httpx response. It keeps its type and its identity."""
        kind = type(response)
        # Weakly, since a cycle would keep a dropped response and its connection alive.
        alive: Callable[[], Any] = weakref.ref(response)

        def close() -> None:
            kind.close(alive())
            self._closed()

        async def aclose() -> None:
            await kind.aclose(alive())
            self._closed()

        response.iter_bytes = lambda *a, **k: self.relay(kind.iter_bytes(alive(), *a, **k))
        response.aiter_bytes = lambda *a, **k: self.arelay(kind.aiter_bytes(alive(), *a, **k))
        response.close, response.aclose = close, aclose
        unread.watch(response, self.end)

    def relay(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            self._is_reading = True
            for chunk in chunks:
                self.add(chunk)
                self._is_reading = False
                yield chunk
                self._is_reading = True
            self.was_read = True
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.end()

    async def arelay(self, chunks: Any) -> AsyncIterator[bytes]:
        try:
            self._is_reading = True
            async with aclosing(chunks):
                async for chunk in chunks:
                    self.add(chunk)
                    self._is_reading = False
                    yield chunk
                    self._is_reading = True
            self.was_read = True
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
            raise
        finally:
            self.end()

    def end(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            unread.unwatch(self.end)
            try:
                on_end(self)
            except Exception:
                report_fault("read a response")
            finally:
                self.chunks, self.error = [], None

    def _closed(self) -> None:
        # httpx closes the response from inside a read, before we learn how that read ends.
        if not self._is_reading:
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
