"""What a conversation's prompt is made of, call by call, worked out from usage figures.

A prompt grows at its end, so it is a row of stretches, each with a cause. The growth from one call
to the next is measured. Byte sizes only share that growth out, except where there is nothing to
measure against (a first call, an edited or compacted history), and there they give an estimate.
"""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Span

_TOKENS_PER_BYTE = 0.28  # between prose and JSON
_FEWEST_TOKENS_PER_BYTE = 0.1
_TELLING_BYTES = 500  # a smaller message is mostly its wrapping


class Cause(NamedTuple):
    """Why tokens were paid for. ``name`` is the tool's, for the kind ``tool``."""

    kind: str
    name: str = ""


PROMPT = Cause("prompt")  # system prompt, tool definitions and people's messages
REPLIES = Cause("replies")  # the model's own earlier output, read again
EARLIER = Cause("earlier")  # the conversation before the run's first call in it
COMPACTED = Cause("compacted")
SERVER_TOOLS = Cause("server_tools")
OUTPUT = Cause("output")
UNKNOWN = Cause("unknown")

type Shares = dict[Cause, float]


@dataclass
class Added:
    """What a request added to its conversation."""

    results: list[tuple[str, float]] = field(default_factory=list)  # tool and bytes
    other_bytes: float = 0
    changed: list[str] = field(default_factory=list)
    offset: int = 0  # the messages before these

    def by_cause(self) -> Shares:
        sizes: Shares = defaultdict(float)
        for tool, size in self.results:
            sizes[Cause("tool", tool)] += max(size, 1)
        sizes[PROMPT] += self.other_bytes
        return sizes


class Prompt:
    """Stretches of tokens in order. Any range of it is split by cause in logarithmic time."""

    def __init__(self, *parts: Shares) -> None:
        self.tokens = 0.0
        # For each cause: where its stretches start, and its tokens before and after each.
        self._starts: dict[Cause, list[float]] = {}
        self._sums: dict[Cause, list[float]] = {}
        self.extend(*parts)

    def extend(self, *parts: Shares) -> None:
        for part in parts:
            for cause, tokens in part.items():
                if tokens > 0:
                    self._starts.setdefault(cause, []).append(self.tokens)
                    sums = self._sums.setdefault(cause, [0.0])
                    sums.append(sums[-1] + tokens)
                    self.tokens += tokens

    def first(self, tokens: float) -> Shares:
        """The causes of the first so many tokens."""
        shares = {}
        for cause, starts in self._starts.items():
            if count := bisect_left(starts, tokens):
                sums = self._sums[cause]
                shares[cause] = min(sums[count], sums[count - 1] + tokens - starts[count - 1])
        return shares

    def whole(self) -> Shares:
        return {cause: sums[-1] for cause, sums in self._sums.items()}


class Conversation:
    """Follows one conversation through its calls."""

    def __init__(self) -> None:
        self.prompt = Prompt()
        self.earlier_passes: Shares = {}  # of the latest call, before its last prompt
        self.compacted = False  # by the server, in the latest call
        self._opening = 0.0  # tokens before the first reply: what outlives a compaction
        self._reply = 0.0
        # Results so far, on top of a little of the usual ratio, in bytes and in tokens.
        self._result_bytes, self._result_tokens = 1000.0, 1000 * _TOKENS_PER_BYTE

    def advance(self, span: Span, added: Added) -> None:
        """Take in a call that has usage."""
        billed = span.number(attr.INPUT_TOKENS)
        size = min(span.number(attr.CONTEXT_TOKENS), billed) or billed
        earlier = billed - size
        new = added.by_cause()
        growth = size - self.prompt.tokens
        self.compacted, self.earlier_passes = False, {}
        if not self.prompt.tokens or "history" in added.changed:
            self._restart(size, new, EARLIER if added.offset else PROMPT)
        elif added.changed:
            self._reshape(size, new)
        elif earlier and growth < sum(new.values()) * _FEWEST_TOKENS_PER_BYTE:
            # The server read everything, summed it up, and answered from the summary.
            self._grow(max(earlier - self.prompt.tokens, 0), new)
            self.earlier_passes = scaled(self.prompt.whole(), earlier)
            self._compact(size, {})
        elif growth < -0.05 * self.prompt.tokens:
            self._compact(size, new)
        elif growth < 0:  # a little was dropped, such as the thinking of earlier turns
            self._reshape(size, new)
        else:
            self._grow(growth, new, server_tools=bool(earlier or span.count(attr.WEB_SEARCHES)))
        if earlier and not self.earlier_passes:
            self.earlier_passes = scaled(self.prompt.whole(), earlier)
        self._reply = span.number(attr.OUTPUT_TOKENS)

    def _restart(self, size: float, new: Shares, opening: Cause) -> None:
        history = self._estimate(new, size)
        # After an edit, messages that are not results include what is left of the replies.
        replies = self.prompt.whole().get(REPLIES, 0) + self._reply
        history[REPLIES] = min(history.pop(PROMPT, 0), replies)
        self._opening = size - sum(history.values())
        self.prompt = Prompt({opening: self._opening}, history)

    def _grow(self, growth: float, new: Shares, *, server_tools: bool = False) -> None:
        # Not all of a reply need come back, so the new messages get at least their least size.
        least = sum(new.values()) * _FEWEST_TOKENS_PER_BYTE
        reply = self._reply * min(1, growth / (self._reply + least)) if self._reply else 0
        rest = growth - reply
        part = self._estimate(new, rest) if server_tools else scaled(new, rest)
        left = {SERVER_TOOLS if server_tools else PROMPT: rest - sum(part.values())}
        self.prompt.extend({REPLIES: reply}, part, left)
        if sum(new.values()) >= _TELLING_BYTES:
            self._result_bytes += sum(new.values())
            self._result_tokens += sum(part.values())

    def _reshape(self, size: float, new: Shares) -> None:
        """The history stands, but what comes before it has another size."""
        part = self._estimate(new, size)
        kept = self.prompt.whole()
        kept.pop(PROMPT, None)
        kept[REPLIES] = kept.get(REPLIES, 0) + self._reply
        room = size - sum(part.values())
        kept = scaled(kept, min(room, sum(kept.values())))
        self._opening = room - sum(kept.values())
        self.prompt = Prompt({PROMPT: self._opening}, kept, part)

    def _compact(self, size: float, new: Shares) -> None:
        part = self._estimate(new, size)
        room = size - sum(part.values())
        self._opening = min(self._opening, room)
        self.prompt = Prompt({PROMPT: self._opening, COMPACTED: room - self._opening}, part)
        self.compacted = True

    def _estimate(self, sizes: Shares, most: float) -> Shares:
        ratio = self._result_tokens / self._result_bytes
        return scaled(sizes, min(most, sum(sizes.values()) * ratio))


def scaled(shares: Shares, total: float) -> Shares:
    """The same proportions, summing to ``total``; nothing if there are none."""
    whole = sum(shares.values())
    return {cause: share * total / whole for cause, share in shares.items()} if whole else {}
