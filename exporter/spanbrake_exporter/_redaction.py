"""Finds credentials, personal data and encoded media in text.

One regular expression over the whole text would cost several times more than this does. The text is
first reduced to two "shapes" of the same length, in which a substring search finds the places worth
a closer look. A pattern then runs only there, and only over a bounded stretch.
"""

import re
import string
from collections.abc import Iterator
from enum import Enum
from functools import cache, lru_cache

REDACTED = "[redacted]"

type Finding = tuple[int, int, str]  # start, end, replacement

# A secret that begins before a cut is seen whole if it ends within this many characters of it.
_MARGIN = 4096
_SHORTEST_TOKEN = 16
_SHORTEST_BLOB = 256
_SHORTEST_BLOB_LINE = 60
_pattern = cache(re.compile)  # compiled on first use, to keep the import light


def _marking(characters: str) -> bytes:
    return bytes(ord("a") if chr(code) in characters else ord(" ") for code in range(256))


_ALPHANUMERIC = string.ascii_letters + string.digits
_WORD_CHARACTERS = _ALPHANUMERIC + "_-"
_SOLID = _marking(_WORD_CHARACTERS + "+/")
_BASE64 = _marking(_ALPHANUMERIC + "+/")
_FOLDED = bytes.maketrans(
    (string.ascii_uppercase + string.digits).encode(), (string.ascii_lowercase + "0" * 10).encode()
)

_TOKEN = (
    r"(?<![A-Za-z0-9])(?:"
    r"(?:sk|rk)[-_](?:ant|lf|proj|live|test|or|svcacct|admin)[-_][\w-]{8,}"
    r"|sk-(?=[\w-]{0,64}[0-9A-Z])[\w-]{17,}"
    r"|(?:gh[pousr]|hf|npm|gsk|whsec|shpat|r8|dop_v1)_[A-Za-z0-9]{20,}"
    r"|(?:github_pat_|glpat-|pypi-AgE|xox[abeprs]-|xapp-\d|xai-(?=\w{32})|GOCSPX-|AIza)[\w-]{12,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}"
    r"|(?:ya29\.|SG\.[\w-]{16,32}\.)[\w-]{20,}"
    r"|eyJ[\w-]{8,2048}+\.[\w-]{2,}+(?:\.[\w-]*)?"
    r")"
)
# Every branch begins with a plain letter, which lets the search skip along.
_TOKEN_PREFIX = (
    r"sk[-_]|rk[-_]|gh[pousr]_|hf_|npm_|gsk_|whsec_|shpat_|r8_|dop_v1|github_|glpat|pypi-|xox|xapp"
    r"|xai-|GOCSPX|AIza|AKIA|ASIA|ya29|SG\.|eyJ"
)
_BLOB = r"[A-Za-z0-9+/]++(?:\r?\n[A-Za-z0-9+/]{60,}+)*+(?:(?:\r?\n[A-Za-z0-9+/]{0,59}+)?==?)?"
_MEDIA_TYPES = {
    "iVBORw0K": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "JVBERi": "application/pdf",
}
_ASSIGNMENT = (
    r"""(?P<close>\\?["']|)\]?"""
    r"""(?P<sign>[ \t]{0,8}(?:=>|:=|=(?!=)|:(?!:))[ \t]{0,8}| is:? | |>)"""
    r"""(?:(?P<open>\\?["'])(?P<quoted>(?:(?!(?P=open))(?:\\.|[^\n])){1,2048}+)"""
    r"""|(?P<bare>(?:(?i:bearer|basic|token) )?[^\s"'\\&,;<(){}\[\]]{1,2048}+)(?![(\[]))"""
)
_KEYWORDS = ("pass", "pwd", "secret", "token", "key", "auth", "cookie", "credential")
_NOT_A_VALUE = frozenset({"none", "null", "nil", "true", "false", "str", "string", "bytes"})
_DIGITS = r"0(?:[ ().-]{0,2}+0){8,}+"  # in folded text
_NUMBER = (
    r"(?<![\w.+/-])(?:"
    r"(?P<card>[2-6]\d{3}(?:\d{9,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5}))"
    r"|(?P<ssn>(?!000|666|9)\d{3}-\d\d-\d{4})"
    r"|(?P<phone>(?:\+?1[ .-])?"
    r"(?:\([2-9]\d\d\) ?\d{3}[ .-]|[2-9]\d\d-\d{3}-|[2-9]\d\d\.\d{3}\.)\d{4}"
    r"|\+[1-9](?:[ -]?\(?\d\)?){9,14})"
    r"|(?P<iban>[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?)"
    r")(?![\w-]|\.\d)"
)
_CARD_ISSUER = r"4\d{15}(?:\d{3})?|(?:5[1-5]|2[2-7]|35|6[0245])\d{14}|3[47]\d{13}|3[068]\d{12}"


class Secrecy(Enum):
    """What a field's name says about its value."""

    NONE = 0
    IF_OPAQUE = 1  # "token" also names words, coins and counts
    ALWAYS = 2


@lru_cache(maxsize=4096)
def secrecy_of(name: str) -> Secrecy:
    words = _pattern(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])").findall(name[-64:])
    spaced = " ".join(words).lower()
    if _pattern(
        r"(?:password|passwd|passphrase|secret|apikey|(?:^| )(?:authorization|cookies?|credentials?"
        r"|(?:api|access|secret|private|signing|encryption|account|subscription|license) keys?"
        r"|(?:access|refresh|auth|api|id|bearer|session|security|bot) ?token|secret key base"
        r"|ssn|cvv|cvc|card number|credit card)|(?:db|smtp|mysql) (?:pass|pwd))$"
    ).search(spaced):
        return Secrecy.ALWAYS
    if _pattern(r"(?:page|next|continuation|cursor|sync|pagination|[be]os|stop) token$").search(
        spaced
    ):
        return Secrecy.NONE
    return (
        Secrecy.IF_OPAQUE if spaced.endswith(("token", "pwd")) or spaced == "auth" else Secrecy.NONE
    )


def is_opaque(value: str) -> bool:
    """Whether a value looks made by a machine, as credentials do."""
    if value[:7].lower().startswith(("bearer ", "basic ", "token ")):
        return True
    if len(value) < 7 or " " in value[:64] or value.startswith("/"):
        return False
    return len(value) >= 20 or _pattern(r"[\d-]").search(value) is not None


def describe_media(media_type: str, size: int) -> str:
    return f"[{media_type}, {size} bytes]"


def describe_base64(media_type: str, text: str, start: int, end: int) -> str:
    padding = text.count("=", max(start, end - 2), end)
    length = end - start - text.count("\n", start, end)
    return describe_media(media_type, length * 3 // 4 - padding)


def find(text: str, *, personal: bool = True) -> list[Finding]:
    """Every stretch of ``text`` that must be replaced. Stretches may overlap."""
    if "\\" in text:  # the letter of an escaped line break must not join the word after it
        text = text.replace("\\n", "\\\0").replace("\\r", "\\\0").replace("\\t", "\\\0")
    raw = text.encode("ascii", "replace")  # one byte for each character, so offsets carry over
    folded = raw.translate(_FOLDED).decode()  # as text, in which ``in`` is quicker
    found: list[Finding] = []
    if runs := _runs(raw.translate(_SOLID), _SHORTEST_TOKEN):
        found += _tokens(text, runs)
        if len(text) >= _SHORTEST_BLOB:
            found += _blobs(text, raw, runs)
    for keyword in filter(folded.__contains__, _KEYWORDS):
        found += _assignments(text, folded, keyword)
    if "bearer " in folded:
        found += _matches(text, r"(?i:bearer) ((?=[\w.~+/-]{0,40}[\d_-])[\w.~+/-]{8,}=*)")
    if personal and "@" in text:
        found += _addresses(text)
    if personal and "0" in folded and _pattern(_DIGITS).search(folded):
        found += _numbers(text, folded)
    if "K" in text and "PRIVATE KEY" in text:  # a search for one character is far quicker
        found += _matches(
            text, r"(?s)(-----BEGIN [A-Z ]{0,20}PRIVATE KEY.*?(?:-----END [A-Z ]+-----|\Z))"
        )
    if "/" in text:
        found += _links(text)
    return found


def redact(text: str, limit: int, *, personal: bool = True) -> tuple[str, int]:
    """The redacted start of ``text``, and how many characters past ``limit`` were left unread."""
    window = text[: limit + _MARGIN]
    parts: list[str] = []
    position = 0
    for start, end, replacement in sorted(
        find(window, personal=personal), key=lambda found: (found[0], -found[1])
    ):
        if start >= limit:
            break
        if start < position:
            position = max(position, end)
            continue
        parts.append(text[position:start])
        if end == len(window) < len(text) and replacement.endswith(" bytes]"):
            # Media runs on past the window. Its size is wanted, and so is the text after it.
            _, end, replacement = _media_at(text, start)
            rest, unread = redact(text[end : end + limit + _MARGIN], limit // 2, personal=personal)
            unread += max(0, len(text) - end - limit - _MARGIN)
            return "".join([*parts, replacement, rest]), unread
        parts.append(replacement)
        position = end
    parts.append(text[position:limit])
    return "".join(parts), max(0, len(text) - max(position, limit))


def _places(text: str, needle: str) -> Iterator[int]:
    place = text.find(needle)
    while place >= 0:
        yield place
        place = text.find(needle, place + len(needle))


def _runs(shape: bytes, shortest: int) -> list[tuple[int, int]]:
    needle, runs, end = b"a" * shortest, [], 0
    while (start := shape.find(needle, end)) >= 0:
        end = shape.find(b" ", start)
        end = len(shape) if end < 0 else end
        runs.append((start, end))
    return runs


def _matches(text: str, pattern: str) -> list[Finding]:
    return [(*match.span(1), REDACTED) for match in _pattern(pattern).finditer(text)]


def _tokens(text: str, runs: list[tuple[int, int]]) -> Iterator[Finding]:
    find_prefix = _pattern(_TOKEN_PREFIX).search
    reached = 0
    for start, end in runs:
        # A token can begin just before its run (ya29.) or within it (KEY_sk-), and end after it.
        while prefix := find_prefix(text, max(reached, start - 5), end):
            match = _pattern(_TOKEN, re.ASCII).match(text, prefix.start())
            reached = (match or prefix).end()
            if match:
                yield match.start(), reached, REDACTED


def _media_at(text: str, start: int) -> Finding:
    """The data URI or bare base64 that begins at ``start``."""
    uri = _pattern(r"data:([\w.+/-]{0,80})(?:;[\w=.-]{1,40}){0,4};base64,").match(text, start)
    data = uri.end() if uri else start
    blob = _pattern(_BLOB).match(text, data)
    end = blob.end() if blob else data
    known = (kind for prefix, kind in _MEDIA_TYPES.items() if text.startswith(prefix, data))
    media_type = (uri and uri[1]) or next(known, "base64")
    return start, end, describe_base64(media_type, text, data, end)


def _blobs(text: str, raw: bytes, runs: list[tuple[int, int]]) -> Iterator[Finding]:
    starts = [
        first + start
        for first, last in runs
        if last - first >= _SHORTEST_BLOB_LINE
        for start, _ in _runs(raw[first:last].translate(_BASE64), _SHORTEST_BLOB_LINE)
    ]
    reached = 0
    for start in starts:
        if start < reached:
            continue
        _, reached, description = _media_at(text, start)
        sample = text[start : start + _SHORTEST_BLOB]
        mixed = _pattern(r"(?=.*?[a-z])(?=.*?[A-Z])(?=.*?\d)").match(sample)
        if reached - start >= _SHORTEST_BLOB and (mixed or sample.startswith(tuple(_MEDIA_TYPES))):
            yield start, reached, description


def _links(text: str) -> Iterator[Finding]:
    if ";" in text and ";base64," in text:
        for uri in _pattern(r"data:[\w.+/;=-]{0,160}base64,").finditer(text):
            yield _media_at(text, uri.start())
    if "://" in text:
        yield from _matches(text, r"://[^\s/:@\"']{0,128}+:([^\s/\"']{1,256})@")
        yield from _matches(
            text, r"[?&](?i:key|sig|(?:x-amz-|x-goog-)?signature)=([\w%.~+/=-]{16,})"
        )
        yield from _matches(text, r"hooks\.slack\.com/\w+/([\w/]{16,})")


def _assignments(text: str, folded: str, keyword: str) -> Iterator[Finding]:
    to_end_of_word = _pattern(r"[\w-]{0,23}+(?=[^\w-])", re.ASCII).match
    reached = 0
    for place in _places(folded, keyword):
        if place < reached or not (rest := to_end_of_word(text, place)):
            continue
        window = max(0, place - 64)
        first = window + len(text[window:place].rstrip(_WORD_CHARACTERS))
        if keyword == "key" and folded.endswith("api ", 0, place):
            first = place - 4
        name = text[first : rest.end()]
        is_telling = secrecy_of(name) is not Secrecy.NONE
        if not (match := is_telling and _pattern(_ASSIGNMENT).match(text, rest.end())):
            continue
        value = "quoted" if match["open"] else "bare"
        if not _is_assigned_secret(name, match["sign"], match[value], bare=value == "bare"):
            continue
        start, reached = match.span(value)
        if keyword in ("cookie", "auth") and value == "bare" and match["sign"].strip() == ":":
            line = _pattern(r"""[^\r\n"'\\]*""").match(text, start)  # a header's value has spaces
            reached = line.end() if line and not match["close"] else reached
        quote = match["close"] if value == "bare" else ""  # a number in JSON becomes a string
        yield start, reached, f"{quote}{REDACTED}{quote}"


def _is_assigned_secret(name: str, sign: str, value: str, *, bare: bool) -> bool:
    if value == REDACTED or (bare and value.lower() in _NOT_A_VALUE):
        return False
    if sign == " " and not name.startswith("--"):
        return False
    if sign.startswith(" is"):  # prose: "the password is wrong" gives nothing away
        return not bare or not value.rstrip(".!?:").isalpha()
    return secrecy_of(name) is Secrecy.ALWAYS or is_opaque(value)


def _addresses(text: str) -> Iterator[Finding]:
    for place in _places(text, "@"):
        domain = _pattern(r"(?:[A-Za-z0-9-]{1,63}+\.){1,8}[A-Za-z]{2,24}\b", re.ASCII).match(
            text, place + 1
        )
        # The name is read backwards from the @, which keeps the search linear.
        before = text[max(0, place - 64) : place][::-1]
        name = domain and _pattern(r"[\w.%+-]+", re.ASCII).match(before)
        if domain and name and not domain[0].endswith((".png", ".jpg", ".svg", ".js", ".py")):
            yield place - name.end(), domain.end(), "[email]"


def _numbers(text: str, folded: str) -> Iterator[Finding]:
    reached = 0
    for candidate in _pattern(_DIGITS).finditer(folded):
        start, end = candidate.span()
        # An IBAN has letters before and among its digits.
        for match in _pattern(_NUMBER, re.ASCII).finditer(text, max(reached, start - 10), end + 24):
            if match.start() < end and _is_real(match.lastgroup, match[0]):
                reached = match.end()
                yield match.start(), reached, f"[{match.lastgroup}]"


def _is_real(kind: str | None, number: str) -> bool:
    """Cards and IBANs carry a checksum, which tells them from order numbers and timestamps."""
    compact = number.replace(" ", "").replace("-", "")
    if kind == "card":
        doubled = sum(sum(divmod(int(digit) * 2, 10)) for digit in compact[-2::-2])
        luhn = (doubled + sum(map(int, compact[::-2]))) % 10 == 0
        return luhn and _pattern(_CARD_ISSUER).fullmatch(compact) is not None
    if kind == "iban":
        return int("".join(str(int(sign, 36)) for sign in compact[4:] + compact[:4])) % 97 == 1
    return True
