"""Ask the policy gates about a tool call. One that fails, or gives no ruling, denies."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

from spanbrake.guard.failures import describe_error
from spanbrake.guard.policy import Gate, Ruling
from spanbrake.runtime.steps import Steps, Wait

_WORDING = {"deny": "was denied by the policy gate", "instruct": "was skipped by the policy gate"}


def objection(gates: Iterable[Gate], tool: str, arguments: Any) -> Steps[tuple[Ruling, str] | None]:
    """The first ruling against the call, and what became of it in words that hold no content."""
    for gate in gates:
        try:
            ruling = gate(tool, arguments)
            if inspect.isawaitable(ruling):
                ruling = yield _awaiting(ruling)
            if not isinstance(ruling, Ruling):
                raise TypeError("a gate must return allow(), instruct(...) or deny(...)")
            if ruling.action != "allow":
                return ruling, _WORDING[ruling.action]
        except Exception as error:
            what = f"was denied, because the policy gate raised {type(error).__name__}"
            return Ruling("deny", describe_error(error)), what
    return None


def _awaiting(ruling: Any) -> Wait:
    def refuse() -> None:
        getattr(ruling, "close", lambda: None)()
        raise TypeError("an async gate needs an async caller, such as run.aexecute()")

    return refuse, lambda: ruling
