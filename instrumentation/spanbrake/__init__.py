"""Trace AI agents with OpenTelemetry, and stop the ones that run away."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanbrake.approvals import Approvals, decide, pending
    from spanbrake.guard.failures import (
        BudgetExceeded,
        FailureRecord,
        LoopDetected,
        PolicyDenied,
        Stopped,
    )
    from spanbrake.guard.loops import LoopDetector, Verdict
    from spanbrake.guard.recovery import Recovery
    from spanbrake.runtime.agent import Run, agent
    from spanbrake.runtime.place import propagate
    from spanbrake.runtime.session import session
    from spanbrake.runtime.setup import flush, instrument, shutdown
    from spanbrake.runtime.tool import tool
    from spanbrake.tracing.prices import Price
    from spanbrake.tracing.processor import AgentSpanProcessor

__all__ = [
    "AgentSpanProcessor",
    "Approvals",
    "BudgetExceeded",
    "FailureRecord",
    "LoopDetected",
    "LoopDetector",
    "PolicyDenied",
    "Price",
    "Recovery",
    "Run",
    "Stopped",
    "Verdict",
    "agent",
    "decide",
    "flush",
    "instrument",
    "pending",
    "propagate",
    "session",
    "shutdown",
    "tool",
]

# Each name is imported on first use, so that the command line never loads the tracing SDK.
_HOMES = {
    "approvals": ("Approvals", "decide", "pending"),
    "guard.failures": (
        "BudgetExceeded",
        "FailureRecord",
        "LoopDetected",
        "PolicyDenied",
        "Stopped",
    ),
    "guard.loops": ("LoopDetector", "Verdict"),
    "guard.recovery": ("Recovery",),
    "runtime.agent": ("Run", "agent"),
    "runtime.place": ("propagate",),
    "runtime.session": ("session",),
    "runtime.setup": ("flush", "instrument", "shutdown"),
    "runtime.tool": ("tool",),
    "tracing.prices": ("Price",),
    "tracing.processor": ("AgentSpanProcessor",),
}
_MODULES = ("analysis", "approvals", "event", "loops", "policy", "recovery", "testing")

if not TYPE_CHECKING:  # so that a type checker still catches a misspelt name

    def __getattr__(name):
        if name in _MODULES:
            return import_module(f"spanbrake.{name}")
        for module, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"spanbrake.{module}"), name)
                return value
        raise AttributeError(f"module 'spanbrake' has no attribute {name!r}")

    def __dir__():
        return [*__all__, *_MODULES]
