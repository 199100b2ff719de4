"""The calls that a framework reports, whether or not a hook on the model's SDK sees them too."""

from __future__ import annotations

from collections.abc import Callable
from time import time_ns
from typing import Any

from opentelemetry import trace

from spanbrake.integrations.estimates import estimate_usage, lacks_usage
from spanbrake.runtime import warnings
from spanbrake.runtime.current import run_for_call
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.steps import Steps
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.runtime.tool_options import PLAIN, ToolOptions, options_of
from spanbrake_exporter.faults import report_fault

_POLLING = ToolOptions(polling=True)


class FrameworkCall:
    """A model call: make this just before the request, and ``report`` it afterwards.

    Whether a hook sees the request shows only afterwards. If one did, this records nothing.
    """

    def __init__(
        self, provider: str | None, model: str, prompt: object, span: trace.Span | None = None
    ) -> None:
        """``prompt``, in any form, is measured if the reply has no usage. ``span`` is the
        framework's own for this call, if it has one."""
        self.request = Request(provider, model)
        self._call, self._prompt, self._span = ModelCall(self.request), prompt, span
        self._began = time_ns()

    def check(self) -> Steps[None]:
        """Raises ``Stopped`` if the request must not be made."""
        yield from self._call.check()
        self._began = time_ns()

    def report(self, read_reply: Callable[[], Reply], answer: object) -> None:
        """Once for each reply, if the framework makes several attempts.

        ``answer`` is what the model wrote, which is measured like the prompt.
        """
        try:
            reply = read_reply()
            if (call := self._begin_unless_hooked(reply.id)) is not None:
                try:
                    if lacks_usage(reply):
                        estimate_usage(reply, self._prompt, answer)
                finally:
                    call.finish(reply)
        except Exception:
            report_fault("record a framework's model call")

    def fail(self, error: BaseException) -> None:
        was_refused = self._call.run.root.stop is not None
        if not was_refused and (call := self._begin_unless_hooked(None)) is not None:
            call.fail(error)

    def _begin_unless_hooked(self, reply_id: str | None) -> ModelCall | None:
        run, began, self._began = self._call.run, self._began, time_ns()
        span, self._span = self._span, None
        # An id tells best: a hook may have seen another call, or one that this fell back from.
        is_exact = reply_id is not None and not run.open_calls
        if run.has_counted(reply_id, since=None if is_exact else began):
            return None
        with run.lock:
            run.conversations.latest.detector.new_turn()
        call = self._call if self._call.turn == 0 else ModelCall(self.request)
        call.begin(began, span)
        call.started -= (self._began - began) / 1e9
        return call


def admit_tool(name: str, arguments: Any, call_id: str, function: object) -> Steps[ToolCall]:
    """Admit a call that the framework goes on to run, unless it has a ``refusal``.

    A decorated ``function`` then takes the call over, with its approval, timeout and retries.
    """
    options = _POLLING if options_of(function).polling else PLAIN
    call = ToolCall(run_for_call(), name, arguments, id=call_id, options=options)
    yield from call.admit()
    call.options = PLAIN
    return call


def note_exception(call: ToolCall, error: BaseException) -> None:
    """What came out of the framework's tool, unless a hook nearer to it has told the cause."""
    if not isinstance(error, Exception):
        call.cancelled(error)
    elif call.error is None:
        call.raised(error)


def postpone(call: ToolCall) -> None:
    """End a call that the framework will make again, as after its own approval. No failure."""
    call.cancelled(GeneratorExit())


def warning_to_add(call: ToolCall) -> str | None:
    """The warning to add to a tool's result, unless a hook will add it to the next request.

    The hook is better: the result keeps its type, and the stored history stays as it was.
    """
    if call.warning is None or call.asked is None or call.id is None:
        return call.warning
    warnings.remember(call.id, call.warning)
    return None
