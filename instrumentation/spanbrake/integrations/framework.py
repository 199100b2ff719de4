"""What every framework adapter shares: the supported versions, and the run that it guards."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypedDict

from spanbrake.guard.failures import FailureRecord, describe_error
from spanbrake.guard.loops import LoopDetector
from spanbrake.guard.policy import Gate
from spanbrake.guard.recovery import RecoveryPolicy
from spanbrake.runtime import place
from spanbrake.runtime.agent import Agent, agent
from spanbrake.runtime.current import current_run
from spanbrake.runtime.lifetime import Lifetime
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps, drive
from spanbrake_exporter.faults import is_on, warn_once

if TYPE_CHECKING:
    from opentelemetry.trace import Span

    from spanbrake.approvals import Approvals


class Range(NamedTuple):
    package: str
    oldest: str
    below: str

    def __str__(self) -> str:
        return f"{self.package}>={self.oldest},<{self.below}"


# By the adapter's module. Its extra has the same name, with hyphens.
SUPPORTED = {
    "claude_agent_sdk": Range("claude-agent-sdk", "0.2.205", "0.3"),
    "crewai": Range("crewai", "1.15", "2"),
    "langchain": Range("langchain", "1.7", "2"),
    "llama_index": Range("llama-index-core", "0.14.26", "0.15"),
    "openai_agents": Range("openai-agents", "0.30", "1"),
    "pydantic_ai": Range("pydantic-ai-slim", "2.85", "3"),
}


@contextmanager
def supported(framework: str) -> Iterator[None]:
    """Goes round an adapter's imports of its framework, and checks the version."""
    wanted = SUPPORTED[framework]
    advice = f"Install a supported one with: pip install 'spanbrake[{framework.replace('_', '-')}]'"
    try:
        version = metadata.version(wanted.package)
    except metadata.PackageNotFoundError:
        version = None  # a frozen application has the code without its metadata
    message = f"spanbrake supports {wanted}, but {version or 'no version'} is installed. {advice}"
    fits = version is not None and (
        _release(wanted.oldest) <= _release(version) < _release(wanted.below)
    )
    if not fits and is_on("SPANBRAKE_STRICT_INTEGRATIONS"):
        raise ImportError(message)
    try:
        yield
    except ImportError as error:
        if fits:
            raise
        raise ImportError(message) from error
    if not fits:
        warn_once(message)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


class AgentOptions(TypedDict, total=False):
    """The arguments of ``spanbrake.agent``, which every ``guard`` takes by keyword."""

    name: str
    goal: str | None
    version: str | None
    metadata: Mapping[str, Any] | None
    budget_usd: float | None
    max_tokens: int | None
    max_turns: int | None
    max_tool_calls: int | None
    max_seconds: float | None
    mode: Literal["enforce", "observe"] | None
    loops: LoopDetector | None
    policy: Gate | None
    recovery: RecoveryPolicy | Literal[False] | None
    fallback_model: str | None
    escalate: bool | None
    approvals: Approvals | None
    on_failure: Callable[[FailureRecord], object] | None
    resume: str | None


class Guard:
    """The options of one ``guard(...)`` line. It holds no state, so runs may share it."""

    def __init__(self, options: AgentOptions) -> None:
        self._options = options
        self._agent = self._named("agent")  # a bad option fails here, at set-up

    def invocation(self, name: str | None = None, *, may_join: bool = True) -> Invocation:
        """One use of the framework's agent, which the framework calls ``name``.

        It joins the enclosing run if it has nothing of its own to say: no options were given,
        and no tool of that run started it. Otherwise it is a run, or a sub-agent, of its own.
        """
        parent, call = current_run(), place.current_call.get()
        is_in_tool = call is not None and call.run is parent
        if parent is not None and may_join and not self._options and not is_in_tool:
            return Invocation(parent, None)
        named = self._named(name) if name and "name" not in self._options else self._agent
        lifetime = named.lifetime(parent)
        return Invocation(lifetime.run, lifetime)

    def _named(self, default: str) -> Agent:
        options: dict[str, Any] = {"name": default, **self._options}
        return agent(**options)


class Invocation:
    """A scope for ``with``. Where a framework tells of the start and the end by separate hooks,
    use ``begin``, ``entered`` and ``end``.
    """

    def __init__(self, run: RunState, lifetime: Lifetime | None) -> None:
        self.run = run
        self._lifetime = lifetime
        self._place = place.here()

    def begin(self, span: Span | None = None) -> Steps[place.Place]:
        """``span`` is the framework's own for the agent, if it makes one."""
        if self._lifetime is not None:
            self._place = yield from self._lifetime.begin(span=span)
        return self._place

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Make the run current, in whichever task or thread the framework calls a hook."""
        tokens = place.enter(self._place)
        try:
            yield
        finally:
            place.leave(tokens)

    def note_limit(self, limit: str, error: BaseException) -> None:
        """The framework gave up at a ``limit`` of its own. End the run with an outcome next."""
        run, message = self.run, describe_error(error)
        was_noted = bool(run.failures) and run.failures[-1].message == message  # by a sub-agent
        if run.root.stop is None and not was_noted:
            reason = f"The agent {run.name} reached {limit} with work left to do."
            run.fail("budget", reason, limit, message=message)

    def end(self, error: BaseException | None, outcome: str | None = None) -> None:
        """If the run was stopped, raises ``Stopped``, whatever the framework made of it.

        Frameworks wrap the exception, or swallow it and answer as if all were well. A
        cancellation, or a stop that came through as it was, is left for the caller to re-raise.
        """
        root = self.run.root
        stop = None
        if root.stop is not None and (error is None or isinstance(error, Exception)):
            is_ours = getattr(error, "record", None) is root.stop
            stop = None if is_ours else self.run.stop_error()
        if self._lifetime is not None:
            self._lifetime.end(stop or error, outcome)
        if stop is not None:
            raise stop from error

    def end_quietly(self, error: BaseException | None, outcome: str | None = None) -> None:
        """``end`` where the application would not see an exception. A stop stays to be raised."""
        if self._lifetime is not None:
            self._lifetime.end(error, outcome, quietly=True)

    def __enter__(self) -> Self:
        self._tokens = place.enter(drive(self.begin()))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not place.leave(self._tokens) and self._lifetime is not None:
            self.run.way_out = self._lifetime.outside
        self.end(error)
