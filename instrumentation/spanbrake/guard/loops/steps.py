"""Calls and finished steps, reduced to what the rules compare.

Only identity is worked out at once. Everything else waits until a rule asks, which in a healthy
run is seldom.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal

import orjson

from spanbrake.guard.loops import wording
from spanbrake.guard.loops.canonical import canonical, digest
from spanbrake.guard.loops.noise import without_noise

_KEPT_ARGUMENTS = 8192
_KEPT_RESULT = 16_384
_OPENING = 1000
# The ends of a long result are cut by field or line, so that a longer duration moves no cut.
_EDGE = re.compile(r"(?:[^,\n]*+[,\n]){0,12}")

type Answer = Literal["failed", "empty", "blank", "acknowledged", "unfinished", "content"]


class Call:
    """A tool and a snapshot of its arguments. ``key`` is equal for equal calls."""

    __slots__ = ("_fields", "_json", "_verbs", "key", "tool")

    def __init__(self, tool: str, args: object) -> None:
        data = canonical(args, is_result=False)
        self.tool = tool
        self._json = data if len(data) <= _KEPT_ARGUMENTS else None
        self.key: bytes = b"%b\0%b" % (
            tool.encode("utf-8", "backslashreplace"),
            self._json or digest(data),
        )
        self._fields: dict[str, str] | None = None
        self._verbs: frozenset[str] | None = None

    def __repr__(self) -> str:
        return f"<Call {self.tool}>"

    @property
    def args(self) -> Any:
        """A copy of the arguments as JSON values, or None if they take more than 8 kB."""
        return orjson.loads(self._json) if self._json else None

    @property
    def fields(self) -> dict[str, str]:
        """Each argument value as text, by its path."""
        if self._fields is None:
            self._fields = dict(_leaves(self.args, ""))
        return self._fields

    @property
    def name_words(self) -> frozenset[str]:
        return _name_words(self.tool)

    @property
    def verbs(self) -> frozenset[str]:
        """The words that may say what the call does: its name, and how a command in it opens."""
        if self._verbs is None:
            self._verbs = self.name_words
            if wording.SEARCHES.isdisjoint(self._verbs):  # a search term is no command
                openings = (wording.words(value[:40])[:2] for value in self.fields.values())
                self._verbs = self._verbs.union(*openings)
                if any(map(wording.sleeps, self.fields.values())):
                    self._verbs |= {"sleep"}
        return self._verbs

    @property
    def is_pause(self) -> bool:
        """Whether it only waits or thinks."""
        return not wording.PAUSES.isdisjoint(self.verbs)

    @property
    def is_move(self) -> bool:
        return not wording.MOVES.isdisjoint(self.verbs)

    @property
    def is_chance(self) -> bool:
        return not wording.CHANCES.isdisjoint(self.name_words)

    @property
    def may_read(self) -> bool:
        return not wording.READS.isdisjoint(self.verbs)

    @property
    def has_payload(self) -> bool:
        """Whether it carries something written at length, such as a file or a script."""
        return self._json is None or any("\n" in value for value in self.fields.values())

    @property
    def may_write(self) -> bool:
        return self.has_payload or not wording.WRITES.isdisjoint(self.verbs)


@lru_cache(maxsize=256)
def _name_words(tool: str) -> frozenset[str]:
    return frozenset(wording.name_words(tool))


def identify(tool: str, args: object) -> Call:
    """Take a call's identity before the tool runs and can change its arguments."""
    return Call(tool, args)


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    elif isinstance(value, list):
        if value:
            yield path, " ".join(map(str, value))
    elif value is not None:
        yield path, str(value)


class Step:
    """A finished call.

    ``number`` counts from 1 for the detector's life. ``text`` is the result, less the middle of
    one over 16 kB. ``result_key`` is equal for equal results within one process, and
    ``result_size`` counts characters or bytes. ``is_new`` says that this call had not given this
    result before, and ``echoes`` that the tool's previous step got the same answer.
    """

    __slots__ = (
        "_answer",
        "_gist",
        "_refusal",
        "_steady_key",
        "call",
        "cost_usd",
        "earlier_results",
        "echoes",
        "is_error",
        "is_new",
        "number",
        "result_key",
        "result_size",
        "text",
        "tries",
        "unchanged",
    )

    def __init__(
        self, number: int, call: Call, result: object, is_error: bool, cost_usd: float
    ) -> None:
        if type(result) is str:
            text = result
        elif type(result) is bytes:
            text = result.decode("latin-1") if len(result) <= _KEPT_RESULT else _stand_in(result)
        else:
            text = _text_of(result)
        self.result_size = len(result if type(result) is bytes else text)
        self.text = text = text if len(text) <= _KEPT_RESULT else _abridge(text)
        self.result_key = hash(text)
        self.number = number
        self.call = call
        self.is_error = is_error
        self.cost_usd = cost_usd
        self.is_new = True
        self.echoes = False
        self.tries = 1  # of this call with this result, with no progress between them
        self.unchanged = 1  # the same, whatever came between them
        self.earlier_results: tuple[int, ...] = ()
        self._answer: Answer | None = None
        self._steady_key: int | None = None
        self._refusal: bool | None = None
        self._gist: int | None = None

    def __repr__(self) -> str:
        return f"<Step {self.number} {self.call.tool}>"

    @property
    def answer(self) -> Answer:
        """What sort of result this is."""
        if self._answer is None:
            self._answer = self._classify()
        return self._answer

    @property
    def informs(self) -> bool:
        """Whether the result says something that the tool had not just said."""
        if self.echoes or self.answer in ("failed", "empty", "blank"):
            return False
        return self.answer == "content" or not self.call.is_pause

    @property
    def is_transient(self) -> bool:
        """Whether this is a failure that trying again may cure."""
        return self.answer == "failed" and wording.says_transient(self.text[:_OPENING].lower())

    @property
    def is_duplicate(self) -> bool:
        """Whether this is a refusal to do what has been done already."""
        return self.answer == "failed" and wording.says_already_there(self.text[:_OPENING].lower())

    @property
    def steady_key(self) -> int:
        """Like ``result_key``, but blind to timestamps, request ids and durations."""
        if self._steady_key is None:
            self._steady_key = hash(self._steady(self.text))
        return self._steady_key

    @property
    def gist(self) -> int:
        """Like ``steady_key``, and blind to arguments that the result quotes back."""
        if self._gist is None:
            text = self.text
            for value in self.call.fields.values():
                if len(value) > 3 and not value.isdigit() and len(value) < len(text):
                    text = text.replace(value, "~")
            self._gist = self.steady_key if text == self.text else hash(self._steady(text))
        return self._gist

    def same_result(self, other: "Step") -> bool:
        return self.is_error == other.is_error and (
            self.result_key == other.result_key or self.steady_key == other.steady_key
        )

    def same_answer(self, other: "Step") -> bool:
        """Whether two calls got one result, or one refusal that quotes each call's arguments."""
        if self.is_error != other.is_error:
            return False
        if self.result_key == other.result_key:
            self._answer = other._answer = self._answer or other._answer
            return True
        mine, theirs = self.text, other.text
        return (
            (mine[:2] == theirs[:2] or mine[-2:] == theirs[-2:])  # cheap, and nearly always enough
            and self._is_refusal()
            and other._is_refusal()
            and self.gist == other.gist
        )

    def _is_refusal(self) -> bool:
        if self._refusal is None:
            text = self.text.strip().lower() if self.result_size <= wording.SHORT else ""
            self._refusal = self.is_error or wording.says_empty(text) or wording.says_failed(text)
        return self._refusal

    def _steady(self, text: str) -> str:
        if self.call.name_words & wording.READINGS and not self._is_refusal():
            return text
        # An id in a good result may be the very thing that was asked for.
        return without_noise(text, any_id=len(text) > 16 and self._is_refusal())

    def _classify(self) -> Answer:
        text = self.text[:_OPENING].strip().lower()
        if self.is_error and not text:
            return "empty"  # how grep and its kind say that nothing matched
        failed = self.is_error or wording.says_failed(text)
        if wording.says_unfinished(text, failed=failed):
            return "unfinished"
        if failed:
            return "failed"
        if wording.is_blank(text):
            return "blank"
        if wording.says_empty(text):
            return "empty"
        return "acknowledged" if wording.says_acknowledged(text) else "content"


def _text_of(result: Any) -> str:
    if type(result) is list and result:
        # Content blocks that hold only text say the same as that text.
        texts = [
            block.get("text") if type(block) is dict and block.get("type") == "text" else None
            for block in result
        ]
        if all(type(text) is str for text in texts):
            return "\n".join(texts)  # type: ignore[arg-type]
    return canonical(result, is_result=True).decode()


def _abridge(text: str) -> str:
    """Both ends, where timestamps and durations gather, around a hash of the rest."""
    head = _EDGE.match(text, 0, _OPENING)
    tail = _EDGE.match(text[:-_OPENING:-1])
    start, end = head.end() if head else 0, len(text) - (tail.end() if tail else 0)
    return text[:start] + _stand_in(text[start:end]) + text[end:]


def _stand_in(data: str | bytes) -> str:
    """A hash, padded so that a long result does not read as a short one."""
    return f"<#{hash(data) % 2**64:o}{'.' * _OPENING}>"
