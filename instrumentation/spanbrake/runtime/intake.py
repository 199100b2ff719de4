"""What a request's new messages tell: tool results, a person's words, a reply that repeats."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson

from spanbrake.guard.failures import FailureRecord
from spanbrake.guard.loops import Verdict
from spanbrake.runtime import warnings
from spanbrake.runtime.conversation import Conversation
from spanbrake.runtime.exchange import Format, Request, ToolResult, ToolUse
from spanbrake.runtime.run import RunState
from spanbrake.runtime.tool_call import ToolCall
from spanbrake.tracing import marks as mark
from spanbrake.tracing.marks import Marks
from spanbrake_exporter import attributes as attr


@dataclass(slots=True)
class Intake:
    conversation: Conversation
    offset: int = 0
    new: Sequence[Any] = ()
    changed: Sequence[str] = ()
    is_first: bool = True
    scrubbed: list[str] = field(default_factory=list)
    """The conversation's own list, as it stood for this request."""
    marks: Marks = field(default_factory=dict)
    failure: FailureRecord | None = None
    """One that has no span of its own, and so goes on the model's."""
    outgoing: list[Any] | None = None
    """The messages with warnings added, if there are any."""


def take_in(run: RunState, request: Request, form: Format) -> Intake:
    with run.lock:
        conversation = run.conversations.find(request, form)
        is_first = conversation.form is None
        offset, new, changed = conversation.advance(request, form)
        conversation.is_waiting = True
    intake = Intake(conversation, offset, new, changed, is_first, conversation.scrubbed)
    if conversation.number:
        intake.marks[attr.CONVERSATION] = conversation.number
    if changed:
        intake.marks[attr.INPUT_CHANGED] = changed
    if run.opening is None and new:
        run.opening, run.opening_format = new[-1], form
    answered = _read_results(run, intake, form, len(request.messages) - len(new))
    if not is_first and not answered:
        _read_turn_without_tools(run, intake, form)
    note, run.conversations.note = run.conversations.note, None
    if not run.rules.observe:
        if (
            note is not None
            and request.messages
            and request.messages[-1].get("role") != "assistant"
        ):
            conversation.warn(len(request.messages) - 1, None, note)
        intake.outgoing = conversation.with_warnings(request, form)
    conversation.reply = None
    return intake


def size_of(value: object) -> int:
    """Bytes as JSON, near enough."""
    if type(value) is str:
        return len(value) if value.isascii() else len(value.encode(errors="replace"))
    try:
        return len(orjson.dumps(value, default=str))
    except TypeError:  # a lone surrogate, or nesting too deep
        return len(str(value))


def _read_results(run: RunState, intake: Intake, form: Format, first_index: int) -> bool:
    """Account for the new messages. True if one of them answers a call that we waited for."""
    names: dict[str, str] = {}
    tools, sizes, other_bytes, answered = [], [], 0, False
    results: Sequence[ToolResult] = ()
    for index, message in enumerate(intake.new, first_index):
        results = form.tool_results(message)
        if not results:
            other_bytes += size_of(message.get("content"))
            for use in form.tool_uses(message):
                names[use.id] = use.name
        for result in results:
            if (asked := run.conversations.asked.get(result.id)) is not None:
                answered = True
                if not asked.is_taken:
                    _infer(run, intake, asked.use, result)
                with run.lock:
                    run.conversations.asked.pop(result.id, None)
            tools.append(names.get(result.id, "") if asked is None else asked.use.name)
            sizes.append(size_of(result.content))
            intake.conversation.recall_warning(index, result.id)
    if tools:
        intake.marks[attr.INPUT_TOOLS], intake.marks[attr.INPUT_TOOL_BYTES] = tools, sizes
    if other_bytes:
        intake.marks[attr.INPUT_OTHER_BYTES] = other_bytes
    if answered:
        intake.conversation.replies = None
    if not (intake.is_first or results) and _ends_with_a_person(intake, form, answered):
        with run.lock:
            intake.conversation.detector.reset()
            run.conversations.abandon(intake.conversation)
        run.overdue = None
    return answered


def _ends_with_a_person(intake: Intake, form: Format, answered: bool) -> bool:
    """The same message after each batch of tool results is the application's, and no person's."""
    if not intake.new or not form.is_human(message := intake.new[-1]):
        return False
    conversation = intake.conversation
    before, conversation.reminder = conversation.reminder, message if answered else None
    return not answered or before is None or not form.means_the_same(before, message)


def _infer(run: RunState, intake: Intake, use: ToolUse, result: ToolResult) -> None:
    """A tool that ran out of our sight, between the reply and this request."""
    call = ToolCall(run, use.name, use.arguments, id=use.id)
    call.infer(result.content, result.is_error)
    if call.warning is not None:
        warnings.remember(use.id, call.warning)
    if run.is_ambient:
        # With no agent there is no tree for a tool span to be in.
        if call.verdict is not None and call.verdict.action != "allow":
            intake.marks.update(mark.loop_marks(call.verdict, observed=True))
        intake.failure = intake.failure or call.record


def _read_turn_without_tools(run: RunState, intake: Intake, form: Format) -> None:
    """Judge the last reply, now that the conversation goes on from it.

    New words from a person make it a fresh start. The same nudge as before does not.
    """
    conversation, reply = intake.conversation, intake.conversation.reply
    if reply is None or reply.tool_uses or not reply.text.strip():
        return
    said = form.text(intake.new[-1]) if intake.new else ""
    has_media = bool(intake.new) and size_of(intake.new[-1].get("content")) > 2 * size_of(said) + 99
    if conversation.replies is None or said != conversation.last_human or has_media:
        conversation.replies = conversation.detector.fresh()
    conversation.last_human = said
    verdict = conversation.replies.record_reply(reply.text, cost_usd=conversation.reply_cost)
    if verdict.action != "allow":
        _answer_repeated_reply(run, intake, verdict)


def _answer_repeated_reply(run: RunState, intake: Intake, verdict: Verdict) -> None:
    run.note_verdict(verdict)
    intake.marks.update(mark.loop_marks(verdict, observed=run.rules.observe))
    run.conversations.note = verdict.message
    if verdict.action != "stop":
        return
    if not run.rules.observe:
        run.overdue = run.fail_loop(verdict, conversation=intake.conversation)
    elif run.is_new_incident("reply"):
        intake.failure = run.fail_loop(verdict, conversation=intake.conversation)
