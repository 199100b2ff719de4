"""One question on its way from being asked to being answered."""

import asyncio
import contextvars
import inspect
import json
import os
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from opentelemetry import context

from spanbrake.approvals.channels import Apprise, Channel, ChannelError, Inbox, Webhook
from spanbrake.approvals.records import Decision, Question, Request
from spanbrake.approvals.store import LARGEST_QUESTION, Store, freeze
from spanbrake.approvals.terminal import Terminal, local_user
from spanbrake.approvals.wording import either
from spanbrake_exporter.faults import logger, warn_once


def stop_tracing_here() -> None:
    """Keep other instrumentation from tracing our polls, and notification URLs with their keys."""
    context.attach(context.set_value(context._SUPPRESS_INSTRUMENTATION_KEY, True))


class _Report(NamedTuple):
    channel: Channel
    reached: bool
    choice: str | None = None


class Waiter:
    """The asker makes it and awaits ``future``. All that touches the store runs in the watcher."""

    def __init__(
        self,
        question: Question,
        channels: Sequence[Channel],
        timeout: float,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.future: Future[Decision] = Future()
        self.future.set_running_or_notify_cancel()  # so that only the watcher can end it
        self.request: Request | None = None
        self.deadline = time.time() + timeout
        self.abandoned = False
        self._frozen = freeze(question)
        self._size = len(json.dumps(self._frozen, ensure_ascii=False))
        self._call_key, self._resumed = question.call_key, question.resumed
        self._channels, self._loop = channels, loop
        self._context = contextvars.copy_context()
        self._token = os.urandom(12).hex()
        self._reports: list[_Report] = []
        self._notified = False
        self._ways = 0  # in which a person has been, or may yet be, reached

    def open(self, store: Store, is_watched: Callable[[str], bool]) -> Request | Decision:
        """Pick up the request or store a new one. A decision means that neither can be done."""
        call_hash = store.call_hash(self._frozen, self._call_key)
        if earlier := store.untaken(call_hash) if self._resumed else []:
            # Two equal calls that waited side by side each get their own request back.
            request = min(earlier, key=lambda one: is_watched(one.id))
            self._notified = store.was_notified(request.id)
            return request
        if not self._channels:
            return Decision(None, "no_channel")
        if self._size > LARGEST_QUESTION:
            return Decision(None, "too_large")
        return store.add(self._token, self._frozen, call_hash, self.deadline)

    def begin(self, request: Request, wake: Callable[[], None]) -> None:
        """Send word of a request that is now safely stored."""
        self.request = request
        self.deadline = min(self.deadline, request.expires_at.timestamp())
        # A message outlives the process that sent it. A prompt does not.
        due = [one for one in self._channels if not self._notified or isinstance(one, Terminal)]
        self._ways = len(due) + self._notified
        for channel in due if request.state == "pending" else ():
            threading.Thread(
                target=self._context.copy().run,
                args=(self._deliver, channel, request, wake),
                name="spanbrake-approvals-channel",
                daemon=True,
            ).start()

    def advance(self, store: Store, request_id: str) -> Decision | None:
        """Write down what has happened since the last look, and take the answer if there is one."""
        reports = list(self._reports)
        for report in reports:  # all of them, each time, so that a failed commit loses none
            self._record(store, request_id, report)
        if self.abandoned:
            # The request stays as it is, for a resumed run.
            store.put_back(request_id, self._token)
            return Decision(request_id, "store_failed")
        if time.time() >= self.deadline:
            store.give_up(request_id, "timeout")
        elif sum(not report.reached for report in reports) == self._ways:
            store.give_up(request_id, "channel_failed")
        taken = store.take(request_id, self._token)
        request = store.get(request_id)
        if taken and request.state != "pending":
            return Decision(request_id, request.state, request.choice, request.by, request.note)
        return Decision(request_id, "already_used") if request.used else None

    def _record(self, store: Store, request_id: str, report: _Report) -> None:
        if report.choice:
            by = local_user() if isinstance(report.channel, Terminal) else None
            store.decide(request_id, report.choice, by, None)
        elif report.reached and not isinstance(report.channel, Terminal):
            store.mark_notified(request_id)

    def _deliver(self, channel: Channel, request: Request, wake: Callable[[], None]) -> None:
        name = getattr(channel, "__qualname__", type(channel).__name__)
        try:
            report = _Report(channel, True, _choice(self._call(channel, request), request))
        except BaseException as error:  # nothing above this thread could handle it
            report = _Report(channel, False)
            # Another's message may quote a URL with a key in it.
            why = error if isinstance(error, ChannelError) else f"it raised {type(error).__name__}"
            if not self.future.done():
                logger.warning("spanbrake: the channel %s failed on %s: %s", name, request.id, why)
        if not self.future.done():
            self._reports.append(report)
            wake()

    def _call(self, channel: Channel, request: Request) -> object:
        if isinstance(channel, Terminal):
            return channel(request, self.future.done)
        if isinstance(channel, Webhook | Apprise | Inbox):
            stop_tracing_here()
        answer = channel(request)
        if not inspect.isawaitable(answer):
            return answer
        if self._loop is None:
            return asyncio.run(_awaited(answer))
        # On the asker's loop, to which the application's clients and sockets are tied.
        running = asyncio.run_coroutine_threadsafe(_awaited(answer), self._loop)
        self.future.add_done_callback(lambda _: running.cancel())
        return running.result()


async def _awaited(answer: Awaitable[object]) -> object:
    return await answer


def _choice(answer: object, request: Request) -> str | None:
    if isinstance(answer, str) and answer.strip().lower() in request.choices:
        return answer.strip().lower()
    if isinstance(answer, str) or answer is False:
        raise ChannelError(f"it must return None, {either(request.choices)}")
    if answer is True:
        # Many senders return True for "sent", so it can never be read as consent.
        warn_once("A spanbrake channel returned True, which decides nothing: return a choice.")
    return None
