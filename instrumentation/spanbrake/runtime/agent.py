"""``agent()``: one run, from its first call to its outcome."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

from spanbrake.guard.budget import Limits
from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import LoopDetector
from spanbrake.guard.policy import Gate
from spanbrake.guard.recovery import Recovery, RecoveryPolicy
from spanbrake.runtime import place, state, suspended
from spanbrake.runtime.attempt import is_async
from spanbrake.runtime.checks import require, require_callback, require_name
from spanbrake.runtime.current import current_run, reenter
from spanbrake.runtime.execute import Tools, aexecute, execute
from spanbrake.runtime.generators import is_generator_function, wrap_generator
from spanbrake.runtime.lifetime import Identity, Lifetime
from spanbrake.runtime.run import Rules, RunState
from spanbrake.runtime.steps import adrive, drive

if TYPE_CHECKING:
    from spanbrake.approvals import Approvals


_DEFAULT_RULES = Rules(recovery=Recovery())


class Run:
    """A run in progress or finished. Its totals are live and include its sub-agents."""

    def __init__(self, state: RunState) -> None:
        self._state = state

    @property
    def id(self) -> str:
        """The outermost run's id, as ``spanbrake show`` and ``agent(resume=...)`` take it."""
        return self._state.id or ""

    @property
    def outcome(self) -> str:
        """``running``, and then how it ended."""
        run = self._state
        is_stopped = run.outcome == "running" and run.root.stop is not None
        return run.root.stop_outcome if is_stopped else run.outcome

    @property
    def turns(self) -> int:
        return self._state.ledger.turns

    @property
    def tool_calls(self) -> int:
        return self._state.ledger.tool_calls

    @property
    def cost_usd(self) -> float:
        return self._state.ledger.cost_usd

    @property
    def cost_is_complete(self) -> bool:
        """False if a model had no known price, or a call's usage had to be estimated."""
        return self._state.ledger.cost_is_complete

    @property
    def failures(self) -> list[FailureRecord]:
        """The latest 1,000, oldest first."""
        with self._state.lock:
            return list(self._state.failures)

    @property
    def output(self) -> Any:
        """The final answer: the last reply that called no tool, unless you set another."""
        return self._state.output

    @output.setter
    def output(self, value: Any) -> None:
        self._state.output, self._state.output_is_set = value, True

    def execute(self, reply: object, tools: Tools) -> list[Any]:
        """Run the reply's tool calls in order, and return one ``tool_result`` block for each.

        ``tools`` is a list of functions, or a mapping from names to functions. A failed or
        refused call gives an error result. If the run is stopped here, the next call raises.
        """
        return execute(self._state, reply, tools)

    async def aexecute(self, reply: object, tools: Tools) -> list[Any]:
        """``execute`` with the calls side by side. Blocking tools run in threads."""
        return await aexecute(self._state, reply, tools)

    def __repr__(self) -> str:
        return f"<Run {self._state.name} {self.id}: {self.outcome}, ${self.cost_usd:.4f}>"


@dataclass(slots=True)
class Agent:
    """A scope for ``with`` or ``async with``, or a decorator that starts a run for each call."""

    _identity: Identity
    _limits: Limits | None
    _own_rules: dict[str, Any]
    _open: tuple[Lifetime, place.Tokens, suspended.Hold | None] | None = None

    def lifetime(self, parent: RunState | None) -> Lifetime:
        """A new run under ``parent``, for a framework that tells of its start and end by hooks."""
        rules = _DEFAULT_RULES if parent is None else parent.rules
        own = self._own_rules
        if "gates" in own:  # a sub-agent can add a gate, but never lift one
            own = {**own, "gates": rules.gates + own["gates"]}
        if state.operator_forbids_stops():
            own = {**own, "observe": True}
        rules = replace(rules, **own) if own else rules
        return Lifetime(self._identity, parent, rules, self._limits)

    def __enter__(self) -> Run:
        lifetime = self._new_lifetime()
        return self._enter(lifetime, drive(lifetime.begin()))

    async def __aenter__(self) -> Run:
        lifetime = self._new_lifetime()
        return self._enter(lifetime, await adrive(lifetime.begin()))

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._open is not None
        (lifetime, tokens, hold), self._open = self._open, None
        if hold is not None:
            hold.release()
        if not place.leave(tokens):
            lifetime.run.way_out = lifetime.outside
        lifetime.end(error)

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.__exit__(None, error, None)

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        if is_generator_function(function):
            return cast(F, wrap_generator(function, lambda *_: self.lifetime(current_run())))

        @functools.wraps(function)
        def in_run(*args: Any, **kwargs: Any) -> Any:
            with replace(self, _open=None) as run:
                return _as_output(run, function(*args, **kwargs))

        @functools.wraps(function)
        async def ain_run(*args: Any, **kwargs: Any) -> Any:
            async with replace(self, _open=None) as run:
                return _as_output(run, await function(*args, **kwargs))

        return cast(F, ain_run if is_async(function) else in_run)

    def _new_lifetime(self) -> Lifetime:
        if self._open is not None:
            raise RuntimeError("this agent scope is in use: call agent(...) for each run")
        return self.lifetime(current_run())

    def _enter(self, lifetime: Lifetime, inside: place.Place) -> Run:
        hold = None
        if generator := suspended.generator_of(sys._getframe(2)):
            hold = suspended.Hold(generator, functools.partial(reenter, lifetime.run, inside))
        self._open = (lifetime, place.enter(inside), hold)
        return Run(lifetime.run)


def _as_output(run: Run, value: Any) -> Any:
    if value is not None:
        run.output = value
    return value


def agent(
    name: str,
    *,
    goal: str | None = None,
    version: str | None = None,
    metadata: Mapping[str, Any] | None = None,
    budget_usd: float | None = None,
    max_tokens: int | None = None,
    max_turns: int | None = None,
    max_tool_calls: int | None = None,
    max_seconds: float | None = None,
    mode: Literal["enforce", "observe"] | None = None,
    loops: LoopDetector | None = None,
    policy: Gate | None = None,
    recovery: RecoveryPolicy | Literal[False] | None = None,
    fallback_model: str | None = None,
    escalate: bool | None = None,
    approvals: Approvals | None = None,
    on_failure: Callable[[FailureRecord], object] | None = None,
    resume: str | None = None,
) -> Agent:
    """Trace and guard one run. Inside another, it is a sub-agent and has its parent's settings.

    ``docs/reference.md`` describes each option.
    """
    require_name("the agent's name", name)
    if mode not in (None, "enforce", "observe"):
        raise ValueError(f"mode must be 'enforce' or 'observe', not {mode!r}")
    require("metadata", metadata, "a mapping", has="items")
    require("loops", loops, "a LoopDetector", has="fresh")
    require("policy", policy, "a function of (tool, arguments)", has="__call__")
    require_callback("recovery", recovery or None, "a policy such as Recovery(), or False")
    require("approvals", approvals, "an Approvals", has="ask")
    require_callback("on_failure", on_failure)
    for label, text in (("fallback_model", fallback_model), ("resume", resume)):
        if text is not None:
            require_name(label, text)
    given = {
        "observe": mode and mode == "observe",
        "loops": loops,
        "gates": policy and (policy,),
        "recovery": recovery,
        "fallback_model": fallback_model,
        "escalate": escalate,
        "approvals": approvals,
        "on_failure": on_failure,
    }
    own: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if recovery is False:
        own["recovery"] = None
    limits = Limits.of(budget_usd, max_tokens, max_turns, max_tool_calls, max_seconds)
    return Agent(Identity(name, goal, version, metadata, resume), limits, own)
