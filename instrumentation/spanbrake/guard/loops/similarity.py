"""Whether calls ask one thing in different words, or ask about different things."""

import re

from spanbrake.guard.loops.steps import Call
from spanbrake.guard.loops.wording import words

_NUMBER = re.compile(r"\d+")
_OVERLAP = 0.4
_COMPARED = 2000  # characters of each value


def is_rewording(one: Call, other: Call) -> bool:
    """Only the arguments that differ are compared, so a long shared one hides no new recipient."""
    if one.key == other.key:
        return True
    return not one.fields.keys().isdisjoint(other.fields) and all(
        _alike(first, second) for first, second in _changes(one, other)
    )


def is_next_item(one: Call, other: Call) -> bool:
    """Whether both fill in one template, as when a query is run for each row of a list."""
    changes = _changes(one, other)
    return bool(changes) and all(_one_slot_differs(first, second) for first, second in changes)


def _changes(one: Call, other: Call) -> list[tuple[str, str]]:
    theirs = other.fields
    return [
        (value[:_COMPARED], theirs[path][:_COMPARED])
        for path, value in one.fields.items()
        if theirs.get(path, value) != value
    ]


def _alike(first: str, second: str) -> bool:
    both = first + second
    if " " not in both and both.isascii() and not both.isalpha():
        return words(first) == words(second)  # ids, numbers and paths: another one is another item
    these, those = _pieces(first), _pieces(second)
    return 2 * len(these & those) >= _OVERLAP * (len(these) + len(those))


def _pieces(text: str) -> set[str]:
    """Runs of three letters, which survive the prefixes and endings that grammar adds to a word."""
    return {
        word[start : start + 3] for word in words(text) for start in range(max(1, len(word) - 2))
    }


def _one_slot_differs(first: str, second: str) -> bool:
    these, those = first.split(), second.split()
    if len(these) != len(those):
        return False
    differing = [pair for pair in zip(these, those, strict=True) if pair[0] != pair[1]]
    if len(differing) != 1:  # numbers may fill several slots, as in "cat part7 >> out7"
        return bool(differing) and _NUMBER.sub("", first) == _NUMBER.sub("", second)
    # In a script without spaces, that one piece may be a whole sentence.
    these, those = map(words, differing[0])
    return (first + second).isascii() or len(set(these) ^ set(those)) <= 2 or len(these) <= 4
