"""Whether two calls ask one thing in different words, or ask about different things."""

from spanbrake.guard.loops.steps import Call
from spanbrake.guard.loops.wording import words

_OVERLAP = 0.5


def is_rewording(one: Call, other: Call) -> bool:
    """Only the arguments that differ are compared, so a long shared one hides no new recipient."""
    if one.key == other.key:
        return True
    changed = [
        (value, other.fields[path])
        for path, value in one.fields.items()
        if other.fields.get(path, value) != value
    ]
    return bool(one.fields) and all(_alike(first, second) for first, second in changed)


def _alike(first: str, second: str) -> bool:
    if " " not in first + second and first.isascii() and second.isascii():
        return first.lower() == second.lower()  # names, ids and paths: another one is another item
    these, those = set(words(first)), set(words(second))
    return len(these & those) >= _OVERLAP * min(len(these), len(those))
