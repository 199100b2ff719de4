"""What the words of a call or result suggest: a wait, a write, an empty answer.

These are hints, in the common vocabulary of APIs and of several languages. Exact repeats and
flagged errors are found without them. Each branch of a pattern opens with a literal, and checks
the word boundary afterwards, because ``re`` can then skip over text that cannot match.
"""

import re
from collections.abc import Callable
from functools import cache

SHORT = 400  # a longer result is content, whatever words it holds


def lazy(source: str) -> Callable[[], re.Pattern[str]]:
    """A pattern that is compiled when first used, to keep imports quick."""
    return cache(lambda: re.compile(source))


def any_word(*words: str) -> str:
    """A pattern for any of these, where a word begins."""
    return "|".join(rf"{word[0]}(?<![a-z0-9]{word[0]}){word[1:]}" for word in words)


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


WRITES = _set(
    "write edit patch apply replace create add insert update upsert set put post send save store "
    "append delete remove drop move rename copy upload publish commit install restart click press "
    "merge type scroll mv cp rm mkdir touch chmod"
)
SEARCHES = _set("search find lookup grep retrieve")
READS = SEARCHES | _set("query select list ls get fetch read cat")
WAITS = _set("sleep wait poll delay")
MOVES = _set("move walk press key scroll swipe")  # each one starts where the last one ended
CHANCES = _set("roll dice flip toss random")
READINGS = _set("next pop dequeue advance time clock timer benchmark")  # times and ids are the news
PAUSES = WAITS | _set("think")

_THINGS = r"(?:result|match|hit|row|record|item|data|document|entr|file|found|available)"
_NOTHING = lazy(
    any_word(
        rf"no (?:such\b|(?:\w+ ){{0,2}}?{_THINGS}|se encontr)",
        rf"0 {_THINGS}",
        "nothing (?:found|match|relevant)",
        "not[ _](?:be )?(?:found|find|exist|match|return any)",
        "empty(?<=^empty)",
        *("sin resultado", "sem resultado", "ningún resultado", "nenhum resultado", "não encontr"),
        *("aucun résultat", "introuvable", "nessun risultat", "geen resultat"),
        *("keine (?:ergebnis|treffer)", "nicht gefunden", "0 ?件"),
    )
    + r"|n't (?:be )?(?:found|find|exist|match|return any)"
    "|не найден|нет результат|לא נמצא|אין תוצאות|لا توجد|لم يتم العثور|見つかりません"
    "|あ(?<!問題あ)(?<!問題はあ)りません|該当なし"
    "|未找到|没有找到|沒有找到|找不到|无结果|없습니다|결과 없음|नहीं मिल|ไม่พบ"
)
_FILLED_LIST = lazy(r"\[\s*[^\s\]]")
_NO_COMPLAINTS = lazy(r"(?:errors|warnings|failures|failed)\W{1,3}\[\]")
_OPENS_WITH_FAILURE = lazy(
    r"\W{0,3}+(?:\w{0,30}(?:error|exception)(?=[:\"' ]|$)(?!\W{1,3}(?:null|none|false|0)|\W*[,}])"
    r"|(?:wrong|incorrect) \w"  # alone, either may be a grade
    r"|(?:fatal|failed|failure|traceback|fehler|erreur|ошибка|שגיאה|خطأ)\b(?!\W+0)|エラー|错误|오류)"
)
_FAILURE_FIELD = lazy(
    r"[\"'](?:(?:ok|success)[\"']: ?false|status[\"']: ?[\"'](?:error|failed)"
    r"|error[\"']: ?(?:\{[\"']|[\"']\w))"
)
_TRANSIENT = lazy(
    r"\b(?:429|50[234]|529)\b|rate.?limit|too many requests|timed? ?out|overloaded|temporar"
    r"|unavailable|try again (?:later|in)|retry.(?:after|in)|connection ?(?:reset|refused|error)"
    r"|(?:to|n't|not) connect|throttl|slow down|resource.exhausted|más tarde|plus tard|später"
    "|позже|מאוחר יותר|יותר מדי בקשות|しばらく|多すぎ|レート制限|タイムアウト|稍后|잠시 후"
)
_ALREADY_THERE = lazy(r"already|duplicate|ya existe|déjà|bereits|уже|כבר|既に|すでに|已存在|이미")
_SLEEP = lazy(r"sleep[ (]+\d")
_PLAINLY_UNFINISHED = (
    any_word(
        r"still (?:(?!fail|miss)\w+ing|in|queued)\b",
        r"in[ _-]?progress\b",
        r"not (?:yet|ready|finished|done|complete)",
        *("please wait", "check back", "en cours", "en curso", "en progreso", "em andamento"),
        r"progress\W{1,4}(?!100)\d",
        *("in corso", "in bearbeitung", "läuft"),
    )
    + "|выполняется|в процессе|עדיין|בתהליך|בעיבוד|قيد|実行中|処理中|進行中|待機中|保留中|进行中"
    "|处理中|运行中|진행 ?중|처리 ?중|실행 ?중"
)
_STATES = (
    *("pending", "running", "queued", "processing", "waiting", "building", "deploying"),
    *("provisioning", "starting", "initiali[sz]ing", "creating", "working(?! (?:tree|dir))"),
    *("pendiente", "pendente", "ausstehend", "en attente", "ожида", "ממתין"),
)
_STILL = lazy(_PLAINLY_UNFINISHED)
_UNFINISHED = lazy(
    rf"{_PLAINLY_UNFINISHED}|{any_word(*_STATES)}|"
    + any_word(*(rf"{word}[\"']: ?false" for word in ("done", "ready", "finished", "completed?")))
)
_UNFINISHED_FIELD = lazy(
    rf"(?:status|state|phase)\W{{1,6}}(?:{'|'.join(_STATES)}|in[ _-]?progress|started|submitted"
    r"|(?:validat|finaliz|upload|index|compil|train|execut|retry)ing)|still running"
)
_ACKNOWLEDGEMENTS = _set(
    "ok okay done true success successful successfully succeeded sent saved written wrote edited "
    "updated created deleted removed added applied inserted moved renamed copied replaced patched "
    "stored recorded logged noted accepted affected committed uploaded clicked pressed scrolled "
    "typed slept waited listo hecho enviado envoyé gesendet erledigt готово успешно отправлено "
    "נשלח בוצע נשמר בהצלחה"
)
_UNSPACED_ACKNOWLEDGEMENT = lazy("完了|成功|しました|已|완료")
_BLANK = frozenset(("", "none", "null", '""', "{}"))

_HUMPS = lazy(r"(?<=[a-z])(?=[A-Z])")
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: spaces, if any, do not mark off the stems.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_MARKS = r"\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0dff"
_WORD = lazy(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_MARKS}])+")
_ASCII_WORD = lazy(r"[a-z0-9]+")


def words(text: str) -> list[str]:
    """Lower-case words; single characters in scripts that are written without spaces."""
    return (_ASCII_WORD if text.isascii() else _WORD)().findall(text.casefold())


def name_words(name: str) -> list[str]:
    return words(_HUMPS().sub(" ", name))


def sleeps(command: str) -> bool:
    """Whether a short command or script waits, wherever in it."""
    return len(command) <= SHORT // 2 and _SLEEP().search(command) is not None


# The functions below take the start of a result, stripped and in lower case.


def is_blank(text: str) -> bool:
    return text in _BLANK


def says_empty(text: str) -> bool:
    if len(text) > SHORT:
        return False
    if "[]" in text:
        text = _NO_COMPLAINTS().sub("", text)
    if text == "()" or ("[]" in text and not _FILLED_LIST().search(text)):
        return len(text) <= SHORT // 2
    return _NOTHING().search(text) is not None


def says_failed(text: str) -> bool:
    if text[:1] == "{":
        return _FAILURE_FIELD().search(text, 0, SHORT) is not None
    return _OPENS_WITH_FAILURE().match(text) is not None


def says_transient(text: str) -> bool:
    return _TRANSIENT().search(text, 0, SHORT) is not None


def says_unfinished(text: str, *, failed: bool) -> bool:
    if failed:  # "error processing the request" is no job in progress
        return len(text) <= SHORT and _STILL().search(text) is not None
    return bool(
        _UNFINISHED_FIELD().search(text) or (len(text) <= SHORT and _UNFINISHED().search(text))
    )


def says_already_there(text: str) -> bool:
    return _ALREADY_THERE().search(text, 0, SHORT) is not None


def says_acknowledged(text: str) -> bool:
    opening = text[:120]
    if not _ACKNOWLEDGEMENTS.isdisjoint(words(opening)):
        return True
    return not opening.isascii() and _UNSPACED_ACKNOWLEDGEMENT().search(opening) is not None
