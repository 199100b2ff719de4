"""Masks for the parts of a result that change although nothing else has."""

from spanbrake.guard.loops.wording import any_word, lazy

_TIME_LABELS = (
    "ts",
    "time",
    "timestamp",
    "elapsed",
    "duration",
    "latency",
    "took",
    "uptime",
)
_ID_LABELS = ("request", "req", "trace", "correlation", "span", "ray", "invocation")
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_UNIT = r"(?:(?:[mµun]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?)\b|ミリ秒|秒|שניות)"

_DIGIT = lazy(r"\d")
# Dates with a time, clock times, Unix times with a fraction, and durations that are no countdown.
_TIMES = lazy(
    r"\d(?<![\d.]\d)(?:\d{3}[-/]\d\d[-/]\d\d[t ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
    r"|\d?:\d\d:\d\d(?:[.,]\d+)?"
    r"|(?<=1)[6-9]\d{8}\.\d{3,}"
    r"|(?<![a-z_-]\d)(?!(?<=in \d)\d* min)"
    rf"\d*+(?:[hm] ?\d++){{0,2}}(?:\.\d++)? ?{_UNIT}(?! (?:left|remain|to go)))"
)
# Values after a label which says that they belong to this one request.
_LABELLED = lazy(
    any_word(
        *(rf"{label}[ _-]?id\W{{1,6}}[\w-]+" for label in _ID_LABELS),
        r"req(?:uest)?[ :=_-]{1,3}(?=[\w-]{0,40}\d)[\w-]{8,}",
        r"now\W{1,6}1[6-9]\d{8}[\d.]*",
        r"nonce\W{1,6}[\w-]+",
        *(rf"{label}(?:_?(?:[mun]?s|sec\w*|taken))?\W{{1,6}}\d[\d.e+-]*" for label in _TIME_LABELS),
        *(rf"{day},? (?:\d\d? \w{{3}} \d{{4}}|\w{{3}} +\d\d?)(?= ~)" for day in _DAYS),
        "at 0x[0-9a-f]+",
    )
    + r"|_(?:at|ms)[\"']?[:=] ?\d[\d.]*"
)
_ANY_ID = lazy(r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|1[6-9]\d{8,11})\b")
_TWO_LETTERS = lazy(r"[^\W_][\W_]*+[^\W_]")


def without_noise(text: str, *, any_id: bool) -> str:
    """Mask timestamps, request ids and durations, unless they are all that the text says."""
    if not _DIGIT().search(text):
        return text
    lowered = text.lower()
    masked = _LABELLED().sub("~", _TIMES().sub("~", lowered))
    if any_id:
        masked = _ANY_ID().sub("~", masked)
    return masked if masked != lowered and _TWO_LETTERS().search(masked) else text
