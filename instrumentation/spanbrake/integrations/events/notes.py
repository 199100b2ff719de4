"""Pauses, hooks, people and errors as events: spans with no GenAI operation."""

from __future__ import annotations

from typing import Any, Literal, get_args

from spanbrake.guard.classify import classify_code
from spanbrake.guard.failures import FailureRecord, describe_error
from spanbrake.integrations.events.source import Source, require_outcome
from spanbrake.runtime.checks import require_name
from spanbrake.runtime.pairs import Opener, close_pair, open_pair
from spanbrake.tracing.marks import Marks
from spanbrake_exporter import attributes as attr

HookOutcome = Literal["completed", "failed", "cancelled", "skipped"]


class _Note:
    def __init__(self, source: Source, name: str, kind: str, id: str | None = None) -> None:
        self.run = run = source.run()
        self._is_pause, self._content = kind == "pause", dict[str, Any]()
        marks = {**run.labels, attr.KIND: kind}
        if id is not None:
            marks[attr.EVENT_ID] = id
        self.span = source.within(run, lambda: run.setup.start_span(name, marks))
        if self._is_pause:
            run.pause()

    def add(self, source: Source, user_id: object = None, **content: Any) -> _Note:
        marks: Marks = {} if user_id is None else {attr.EVENT_USER: str(user_id)}
        self.span.set_attributes({**source.marks, **marks})
        given = {attr.CONTENT_PREFIX + key: v for key, v in content.items() if v is not None}
        self._content.update(given)
        return self

    def fail(self, kind: str, reason: str, error_type: str, message: str) -> None:
        self.end("failed", self.run.fail(kind, reason, error_type, message=message))

    def end(self, outcome: str = "completed", record: FailureRecord | None = None) -> None:
        recorder = self.run.recorder
        if self._is_pause:
            self.run.resume()
        if outcome != "completed":
            self.span.set_attribute(attr.OUTCOME, outcome)
        if record is not None:
            recorder.write(self.span, {}, failure=record)
        if recorder.wants_content(failed=record is not None) and self.span.is_recording():
            recorder.write(self.span, {}, self._content)
        self.span.end()


def _open(source: Source, name: str, kind: str, id_name: str, id: str) -> _Note:
    require_name(id_name, id)
    note = _Note(source, name, kind, id)
    open_pair(source.key(id_name, id), Opener(note, lambda: note.end("unfinished")))
    return note


def _close(source: Source, kind: str, id_name: str, id: str) -> _Note:
    require_name(id_name, id)
    note: _Note | None = close_pair(source.key(id_name, id))
    if note is None:
        source.marks[attr.EVENT_UNPAIRED] = True
    return note or _Note(source, source.event, kind, id)


def agent_pause(
    *,
    pause_id: str,
    reason: str | None = None,
    user_id: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    source = Source("agent_pause", session, agent, fields)
    _open(source, "agent_pause", "pause", "pause_id", pause_id).add(source, user_id, reason=reason)


def agent_resume(
    *,
    pause_id: str,
    reason: str | None = None,
    user_id: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    source = Source("agent_resume", session, agent, fields)
    _close(source, "pause", "pause_id", pause_id).add(source, user_id, resume_reason=reason).end()


def hook_triggered(
    hook_name: str,
    *,
    hook_id: str,
    trigger_event: str | None = None,
    input: Any = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    require_name("hook_name", hook_name)
    source = Source("hook_triggered", session, agent, fields)
    if trigger_event is not None:
        source.marks[attr.EVENT_TRIGGER] = str(trigger_event)
    _open(source, f"hook {hook_name}", "hook", "hook_id", hook_id).add(source, input=input)


def hook_completed(
    *,
    hook_id: str,
    outcome: HookOutcome | None = None,
    output: Any = None,
    error: Exception | str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    """``outcome`` is "failed" if there is an ``error``, and otherwise "completed"."""
    if outcome is not None:
        require_outcome(outcome, get_args(HookOutcome))
    source = Source("hook_completed", session, agent, fields)
    note = _close(source, "hook", "hook_id", hook_id).add(source, output=output)
    if isinstance(error, Exception):
        kind, name = note.run.diagnose(error).type, type(error).__name__
        note.fail(kind, f"A hook failed with {name}.", name, describe_error(error))
    elif error or outcome == "failed":
        note.fail("unknown", "A hook failed.", "hook_error", str(error or ""))
    else:
        note.end(outcome or "completed")


def human_wait(
    *,
    input_id: str,
    prompt: Any = None,
    options: Any = None,
    reason: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    source = Source("human_wait", session, agent, fields)
    note = _open(source, "human_wait", "pause", "input_id", input_id)
    note.add(source, prompt=prompt, options=options, reason=reason)


def human_input(
    *,
    input_id: str,
    response: Any = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    """What a person says starts loop detection afresh."""
    source = Source("human_input", session, agent, fields)
    note = _close(source, "pause", "input_id", input_id).add(source, response=response)
    with note.run.lock:
        note.run.conversations.latest.detector.reset()
    note.end()


def error(
    error_type: str,
    message: str = "",
    *,
    traceback: str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    """``error_type`` is an exception's name or a provider's code. It is always recorded."""
    require_name("error_type", error_type)
    source = Source("error", session, agent, fields)
    note = _Note(source, "error", "event").add(source, traceback=traceback)
    reason = f"The agent {source.agent} reported {error_type}."
    note.fail(classify_code(error_type), reason, error_type, str(message))


def human_pause(
    *,
    reason: str | None = None,
    user_id: str | None = None,
    at_step: int | str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    _by_a_person(Source("human_pause", session, agent, fields), reason, user_id, at_step)


def human_interrupt(
    *,
    reason: str | None = None,
    user_id: str | None = None,
    at_step: int | str | None = None,
    session: str | None = None,
    agent: str | None = None,
    **fields: Any,
) -> None:
    _by_a_person(Source("human_interrupt", session, agent, fields), reason, user_id, at_step)


def _by_a_person(source: Source, reason: object, user_id: object, at_step: object) -> None:
    if at_step is not None:
        source.marks[attr.EVENT_STEP] = at_step if isinstance(at_step, int) else str(at_step)
    _Note(source, source.event, "event").add(source, user_id, reason=reason).end()
