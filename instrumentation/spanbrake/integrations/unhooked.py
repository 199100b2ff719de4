"""A framework's model call that may go through an SDK that spanbrake does not hook."""

from __future__ import annotations

from collections.abc import Callable
from time import time_ns

from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps
from spanbrake.tracing.usage import Usage
from spanbrake_exporter.faults import report_fault


class FrameworkRequest:
    """``check`` before the framework calls its model, and ``report`` afterwards."""

    def __init__(self, run: RunState, provider: str | None, model: str) -> None:
        self._run, self._request = run, Request(provider, model)
        self._began = time_ns()

    def check(self) -> Steps[None]:
        """Raises ``Stopped`` if the run may make no further request."""
        return ModelCall(self._request).check()

    def report(self, read_reply: Callable[[], Reply]) -> None:
        """Count the call, unless a hook on the SDK did."""
        run = self._run
        if run.has_counted(None, since=self._began):
            return
        try:
            reply = read_reply()
            ModelCall(self._request).report(reply, start_time=self._began)
            if reply.usage is None:  # unknown is not free, or a budget would never run out
                run.add_usage(self._request.model, Usage(), None)
        except Exception:
            report_fault("record a framework's model call")
