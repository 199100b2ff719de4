"""What the words of a call or result suggest: a wait, a write, an empty answer, noise.

These are hints, in the common vocabulary of APIs and of several languages. Exact repeats and
errors are found without them.
"""

import re
from functools import cache

_SHORT = 400  # a longer result is content, whatever words it holds


class _Pattern:
    """A regular expression that is compiled when first used, to keep imports quick."""

    def __init__(self, source: str) -> None:
        self._source = source

    @cache  # noqa: B019 (the instances are constants)
    def __call__(self) -> re.Pattern[str]:
        return re.compile(self._source)


_NOTHING = _Pattern(
    r"\b(?:no|0|zero) (?:\w+ ){0,2}?(?:results?|match\w*|hits?|rows?|records?|items?|data|found"
    r"|documents?|entries|files?|available)\b|\bno such\b|\bnothing (?:found|match|relevant)"
    r"|(?:\bnot|n't) (?:be )?(?:found|find|exist|match|return any)|\bnot_found|^empty\b"
    r"|\b(?:sin|ningún|aucun|keine|nessun|nenhum|sem|geen) (?:result|résult|ergebnis|treffer"
    r"|risult)|no se encontr|nicht gefunden|introuvable|não encontr|не найден|нет результат"
    r"|לא נמצא|אין תוצאות|لا توجد|لم يتم العثور|見つかりません|ありません|該当なし|(?<!\d)0 ?件"
    r"|未找到|没有找到|沒有找到|找不到|无结果|없습니다|결과 없음|नहीं मिल|ไม่พบ"
)
_EMPTY_COLLECTION = _Pattern(r"\[\s*\]|^\{\s*\}$|^\(\)$")
_FILLED_COLLECTION = _Pattern(r"\[\s*[^\s\]]")
_FAILURE = _Pattern(
    r"^\W{0,3}(?:\w*error|\w*exception|fatal|failed|failure|traceback)\b(?!\W{1,3}(?:null|none|false"
    r"|0|\"\"|''|\[\]))|[\"'](?:ok|success)[\"']: ?false|[\"']status[\"']: ?[\"'](?:error|failed)"
    r"|[\"']error[\"']: ?(?:\{[\"']|[\"']\w)|^(?:שגיאה|エラー|错误|ошибка|خطأ|오류|fehler|erreur)"
)
_TRANSIENT = _Pattern(
    r"\b(?:429|50[234]|529)\b|rate.?limit|too many requests|timed? ?out|overloaded|temporar"
    r"|unavailable|try again|retry|connection ?(?:reset|refused|error)"
)
_PLAINLY_UNFINISHED = (
    r"\bstill (?:\w+ing|in|being|queued)\b|\bin[ _-]?progress\b|\bnot (?:yet )?(?:ready|finished"
    r"|done|complete)|\bnot yet\b|\bplease wait\b|\bcheck (?:back|again)\b|en cours|en curso"
    r"|en progreso|em andamento|in corso|in bearbeitung|läuft|выполняется|в процессе|עדיין"
    r"|בתהליך|בעיבוד|قيد|実行中|処理中|進行中|待機中|保留中|进行中|处理中|运行中|진행 ?중"
    r"|처리 ?중|실행 ?중"
)
_STATES = (
    r"(?:pending|running|queued|processing|waiting|building|deploying|provisioning|starting"
    r"|initiali[sz]ing|creating|working|pendiente|pendente|ausstehend|en attente|ожида|ממתין)"
)
_STILL = _Pattern(_PLAINLY_UNFINISHED)
_UNFINISHED = _Pattern(
    rf"{_PLAINLY_UNFINISHED}|(?<!no )(?<!not )\b{_STATES}(?! (?:tree|dir))"
    r"|[\"'](?:done|ready|finished|completed?)[\"']: ?false"
)
_UNFINISHED_FIELD = _Pattern(rf"(?:status|state|phase)\W{{1,6}}(?:{_STATES}|in[ _-]?progress)")
_ACKNOWLEDGED = _Pattern(
    r"\b(?:ok|okay|done|true|success\w*|sent|saved|written|wrote|edited|updated|created|deleted"
    r"|removed|added|applied|inserted|moved|renamed|copied|replaced|patched|stored|recorded|logged"
    r"|noted|accepted|affected|committed|uploaded|clicked|pressed|scrolled|typed|slept|waited"
    r"|listo|hecho|enviado|envoyé|gesendet|erledigt)\b|готово|успешно|отправлено|נשלח|בוצע|נשמר"
    r"|הצלחה|完了|成功|しました|已|완료"
)
_BLANK = frozenset(("", "none", "null", '""'))

WRITES = frozenset(
    "write edit patch apply replace create add insert update upsert set put post send save store "  # noqa: SIM905
    "append delete remove drop move rename copy upload publish commit install restart click press "
    "type scroll mv cp rm mkdir touch chmod".split()
)
READS = frozenset(
    "search find lookup look query select grep list ls get fetch read retrieve cat".split()  # noqa: SIM905
)
WAITS = frozenset(("sleep", "wait", "poll"))
PAUSES = WAITS | {"think", "thinking", "thought", "status"}

_HUMPS = _Pattern(r"(?<=[a-z])(?=[A-Z])")
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: spaces, if any, do not mark off the stems.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_WORD = _Pattern(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[\u0300-\u036f\u0591-\u05c7\u0900-\u0dff])+")
_ASCII_WORD = _Pattern(r"[a-z0-9]+")

_ID = r"(?=[\w-]*\d)[\w-]+"
_NOISE = _Pattern(
    # A value, after a label that says it belongs to this one request.
    r"\b(?:(?:request|req|trace|correlation|span|ray|invocation)[ _-]?id\W{1,6}[\w-]+"
    rf"|(?:request|req|trace|ref|nonce)[ :=#_-]{{1,3}}(?=[\w-]{{6}}){_ID}"
    r"|(?:ts|time|timestamp|now|elapsed|duration|latency|took|uptime)(?:_?[a-z]{1,7})?"
    r"\W{1,6}\d[\d.]*+(?![:-]\d)(?: ?(?:[mµun]?s|sec\w*)\b)?"
    r"|(?:mon|tue|wed|thu|fri|sat|sun),? (?:\d\d? \w{3} \d{4}|\w{3} +\d\d?)"
    r"|at 0x[0-9a-f]+)"
    # Dates with a time, clock times, Unix times of this era, and durations.
    r"|(?=\d)(?<![\d.])(?:\d{4}[-/]\d\d[-/]\d\d[t ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"
    r"|\d\d?:\d\d:\d\d(?:[.,]\d+)?"
    r"|1[6-9]\d{8}\.\d+"
    r"|(?<![a-z_-])(?:\d+[hm] ?)*\d+(?:\.\d+)? ?(?:(?:[mµun]?s|(?:milli)?sec(?:ond)?s?)\b|ミリ秒|秒))"
    r"|(?<=_at\":)\d[\d.]*"
)
_ANY_ID = _Pattern(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|1[6-9]\d{8,11})\b"
)
_ALPHANUMERIC = _Pattern(r"[^\W_]")


def without_noise(text: str) -> str:
    """The text with timestamps, request ids and durations masked, unless they are all it says."""
    masked, count = _NOISE().subn("~", text.lower())
    return masked if count and len(_ALPHANUMERIC().findall(masked, 0, 200)) > 1 else text


def without_ids(text: str) -> str:
    return _ANY_ID().sub("~", text)


def words(text: str) -> list[str]:
    """Lower-case words; single characters in scripts that are written without spaces."""
    return (_ASCII_WORD if text.isascii() else _WORD)().findall(text.casefold())


def name_words(name: str) -> list[str]:
    return words(_HUMPS().sub(" ", name))


# The functions below take the start of a result, stripped and in lower case.


def is_blank(text: str) -> bool:
    return text in _BLANK


def says_nothing_found(text: str) -> bool:
    return len(text) <= _SHORT and _NOTHING().search(text) is not None


def is_empty_collection(text: str) -> bool:
    return (
        len(text) <= _SHORT // 2
        and _EMPTY_COLLECTION().search(text) is not None
        and _FILLED_COLLECTION().search(text) is None
    )


def says_failed(text: str) -> bool:
    return _FAILURE().search(text, 0, _SHORT) is not None


def says_transient(text: str) -> bool:
    return _TRANSIENT().search(text, 0, _SHORT) is not None


def says_unfinished(text: str, *, failed: bool) -> bool:
    if failed:  # "error processing the request" is no job in progress
        return _STILL().search(text, 0, _SHORT) is not None
    return (_UNFINISHED if len(text) <= _SHORT else _UNFINISHED_FIELD)().search(text) is not None


def says_acknowledged(text: str) -> bool:
    return _ACKNOWLEDGED().search(text, 0, 120) is not None
