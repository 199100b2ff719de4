"""One line of messages within a run: what each request adds to it, and its loop history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spanbrake.guard.loops import LoopDetector
from spanbrake.runtime import warnings
from spanbrake.runtime.exchange import Format, Reply, Request, ToolUse
from spanbrake.tracing.marks import FINAL_ANSWERS

_MOST_CONVERSATIONS = 16  # matched by their first message; a tool call's id finds any other
_MOST_ASKED = 2000
_MOST_EXECUTED = 128
_SUMMARY_CHARACTERS = 200


@dataclass(slots=True)
class Asked:
    """A tool call that the model asked for, until a request brings its result."""

    use: ToolUse
    conversation: Conversation
    turn: int
    time: int
    cost_usd: float
    """Its share of the turn that asked for it."""
    is_taken: bool = False
    """Whether something ran it in our sight, so that it needs no inferring."""


class Conversation:
    """A run can hold several: a tool may call a model, and a loop may work through a list.

    Each has its own detector, so that one neither resets nor trips another's.
    """

    def __init__(self, number: int, detector: LoopDetector) -> None:
        self.number = number
        self.detector = detector
        self.form: Format | None = None  # None until the first request
        self._model, self._system, self._tools = "", None, None  # of the last request
        # Only ever extended. Each request is a fresh copy, and keeping those slows the allocator.
        self.messages: list[Any] = []
        self.scrubbed: list[str] = []  # the JSON of the first messages, for full_history
        self.length = 0  # with a server-held thread, more than we hold
        self.reply: Reply | None = None
        self.reply_cost = 0.0
        self.is_waiting = False
        self.trace_id = self.context_tokens = 0
        self.last_human: str | None = None
        self.reminder: Any = None  # the last message that came along with tool results
        self.replies: LoopDetector | None = None
        self._warned: dict[int, list[tuple[str | None, str]]] = {}

    def advance(self, request: Request, form: Format) -> tuple[int, Sequence[Any], list[str]]:
        """Take the next request: where its new messages begin, which they are, what changed."""
        messages = request.messages
        changed = [] if self.form is None else self._changes(request, form)
        if request.continues is not None:
            offset = self.length + (self.reply is not None)
            new = messages
            self.messages = [*self.tail()[-2:], *messages]
            self.length = offset + len(messages)
            self._warned, self.scrubbed = {}, []
            if self.form is not None:
                request.system, request.tools = self._system, self._tools
        else:
            offset = self._shared(messages, form) if self.length else 0
            if offset < self.length:
                changed.append("history")
                self._warned, self.scrubbed, self.messages, offset = {}, [], [], 0
            elif self.reply and offset < len(messages):
                offset += _is_reply(messages[offset], self.reply, form)
            new = messages[offset:]
            self.messages += messages[len(self.messages) :]
            self.length = len(messages)
        self.form, self._model = form, request.model
        self._system, self._tools = request.system, request.tools
        return offset, new, changed

    def warn(self, index: int, call_id: str | None, text: str) -> None:
        """Add a warning to a message of the present request, and of every later one."""
        self._warned.setdefault(index, []).append((call_id, text))

    def with_warnings(self, request: Request, form: Format) -> list[Any] | None:
        """The messages to send, or None if they are to go as they are."""
        if not self._warned:
            return None
        messages = list(request.messages)
        for index, additions in self._warned.items():
            for call_id, text in additions:
                messages[index] = form.with_warning(messages[index], call_id, text)
        return messages

    def recall_warning(self, index: int, call_id: str) -> None:
        if (text := warnings.by_call_id.get(call_id)) is not None:
            self.warn(index, call_id, text)

    def tail(self) -> list[Any]:
        reply = [] if self.reply is None or self.reply.message is None else [self.reply.message]
        return [*self.messages[-3:], *reply][-3:]

    def summary(self) -> tuple[str, ...]:
        form = self.form
        return tuple(_in_short(message, form) for message in self.tail()) if form else ()

    def is_continued_by(self, request: Request, form: Format) -> bool:
        if request.continues is not None:
            return self.reply is not None and self.reply.id == request.continues
        if self.is_waiting or bool(self.messages) != bool(request.messages):
            return False
        # Events may leave out the messages and the reply's content, and tell only why it ended.
        reason = self.reply and self.reply.finish_reason
        if not request.messages:
            return reason not in FINAL_ANSWERS
        # After a final answer, the same opening again is a new attempt and no continuation.
        has_answered = self.reply and not self.reply.tool_uses and reason != "tool_use"
        if len(request.messages) <= self.length and has_answered:
            return False
        mine, theirs = self.messages[0], request.messages[0]
        return bool(mine == theirs) or form.means_the_same(mine, theirs)

    def _changes(self, request: Request, form: Format) -> list[str]:
        changed = ["model"] if self._model != request.model else []
        if request.continues is None:
            tools, system = request.tools, request.system
            if self._tools != tools and not form.means_the_same(self._tools, tools):
                changed.append("tools")
            if self._system != system and not form.means_the_same(self._system, system):
                changed.append("system")
        return changed

    def _shared(self, messages: Sequence[Any], form: Format) -> int:
        known = self.messages
        if len(known) != self.length:
            return 0
        if messages[: len(known)] == known:
            return len(known)
        for index, (mine, theirs) in enumerate(zip(known, messages, strict=False)):
            if mine != theirs:
                if not form.means_the_same(mine, theirs):
                    return index
                known[index] = theirs  # so that a marker that has moved is compared only once
        return min(len(known), len(messages))


class Conversations:
    """A run's conversations and the tool calls that they wait for. The caller locks."""

    def __init__(self, loops: LoopDetector) -> None:
        self._loops = loops
        self._recent: list[Conversation] = []
        self._count = 0
        self.asked: dict[str, Asked] = {}
        self.executed: dict[str, dict[str, Any] | None] = {}
        """The latest calls that are not safe to repeat, with their results once they have one."""
        self.note: str | None = None
        """A warning that belongs to no tool result. The next request carries it."""

    @property
    def latest(self) -> Conversation:
        return self._recent[-1] if self._recent else self._start()

    def answered_by(self, request: Request) -> Conversation | None:
        if self.asked and request.format is not None:
            for message in reversed(request.messages[-3:]):
                for result in request.format.tool_results(message):
                    if result.id in self.asked:
                        return self.asked[result.id].conversation
        return None

    def find(self, request: Request, form: Format) -> Conversation:
        found = self.answered_by(request)
        if found is None:
            for found in reversed(self._recent):
                if found.form is None or found.is_continued_by(request, form):
                    break
            else:
                return self._start()
        if found is not self._recent[-1]:
            self._recent = [other for other in self._recent if other is not found]
            self._recent = [*self._recent[1 - _MOST_CONVERSATIONS :], found]
        return found

    def expect(self, asked: Asked) -> None:
        # A runner may have begun the call while the reply was still streaming.
        if (early := self.asked.get(asked.use.id)) is not None and early.turn == 0:
            asked.is_taken = True
        if asked.turn:  # a new call, even from a server that uses its ids again
            self.executed.pop(asked.use.id, None)
        self.asked[asked.use.id] = asked
        if len(self.asked) > _MOST_ASKED:
            del self.asked[next(iter(self.asked))]

    def take(self, name: str, arguments: object, call_id: str | None) -> Asked | None:
        """The request behind a call that is about to run: by id, or else the best match."""
        if call_id is not None:
            best = self.asked.get(call_id)
            if best is None:
                self.expect(Asked(ToolUse(call_id, name, arguments), self.latest, 0, 0, 0.0, True))
        else:
            best, best_score = None, 0
            for asked in self.asked.values():
                if not asked.is_taken:
                    same_arguments = bool(arguments) and _equal(asked.use.arguments, arguments)
                    score = 2 * (asked.use.name == name) + same_arguments
                    if score > best_score:
                        best, best_score = asked, score
        if best is not None:
            best.is_taken = True
        return best

    def begin_executing(self, call_id: str) -> None:
        self.executed[call_id] = None
        if len(self.executed) > _MOST_EXECUTED:
            del self.executed[next(iter(self.executed))]

    def is_taken(self, call_id: str | None) -> bool:
        return call_id in self.asked and self.asked[call_id].is_taken

    def abandon(self, conversation: Conversation) -> None:
        """Stop waiting for a conversation's results: it has moved on without them."""
        self.asked = {id: a for id, a in self.asked.items() if a.conversation is not conversation}

    def _start(self) -> Conversation:
        conversation = Conversation(self._count, self._loops.fresh())
        self._count += 1
        self._recent.append(conversation)
        if len(self._recent) > _MOST_CONVERSATIONS:
            del self._recent[0]
        return conversation


def _is_reply(message: Any, reply: Reply, form: Format) -> bool:
    """Whether a message is the given reply, handed back as history."""
    return bool(
        message.get("role") == "assistant"
        and form.text(message) == reply.text
        and form.tool_uses(message) == reply.tool_uses
    )


def _equal(first: object, second: object) -> bool:
    try:
        return bool(first == second)
    except Exception:  # an array among the arguments has no truth value
        return False


def _in_short(message: Any, form: Format) -> str:
    parts = [form.text(message)]
    parts += [f"[calls {use.name}]" for use in form.tool_uses(message)]
    for result in form.tool_results(message):
        text = result.content if isinstance(result.content, str) else ""
        text = text or form.text({"content": result.content})
        parts.append(f"[{'error' if result.is_error else 'result'}] {text[:_SUMMARY_CHARACTERS]}")
    whole = " ".join(part for part in parts if part)
    if len(whole) > _SUMMARY_CHARACTERS:
        # Cut between words: half a credential would no longer be recognised and scrubbed.
        whole = whole[:_SUMMARY_CHARACTERS].rstrip(_TOKEN_CHARACTERS) + "…"
    return f"{message.get('role', 'tool')}: {whole}"


_TOKEN_CHARACTERS = "".join(map(chr, range(33, 127)))
