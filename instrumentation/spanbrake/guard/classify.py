"""Sort a failure into a class, by rule.

Libraries are known by the names of their exception classes and by the shape of their HTTP errors.
So none is imported, and a client that follows the same habits is understood without being listed.
"""

import errno
import logging
import math
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC
from functools import lru_cache
from typing import Any, Final

TRANSIENT: Final = "transient"
SCHEMA: Final = "schema"
PERMANENT: Final = "permanent"
UNKNOWN: Final = "unknown"

type Rule = Callable[[BaseException], str | None]

# A group takes the class of its least hopeful member: a retry would run all of them again.
_BY_HOPE = (PERMANENT, UNKNOWN, SCHEMA, TRANSIENT)
_LONGEST_CHAIN = 20
_MOST_ERRORS = 1000
_DEEPEST_GROUP = 10

# Clients wrap these in their connection error, but no retry can cure them.
_MISCONFIGURED = frozenset(
    {"SSLCertVerificationError", "UnsupportedProtocol", "LocalProtocolError", "InvalidURL"}
)
_NAMES = {
    TRANSIENT: (
        # The standard library
        "TimeoutError ConnectionError ConnectionResetError ConnectionRefusedError BrokenPipeError "
        "ConnectionAbortedError RemoteDisconnected IncompleteRead IncompleteReadError gaierror "
        "SSLError TimeoutExpired SMTPServerDisconnected "
        # anthropic, and the SDKs that share its generator
        "APIConnectionError APITimeoutError RetryableError RateLimitError RequestTimeoutError "
        "InternalServerError ServiceUnavailableError GatewayTimeoutError OverloadedError "
        # httpx, requests, urllib3, aiohttp and botocore
        "TimeoutException ConnectTimeout ReadTimeout WriteTimeout PoolTimeout NetworkError "
        "ConnectError ReadError WriteError ProxyError RemoteProtocolError Timeout "
        "ChunkedEncodingError ProtocolError MaxRetryError ReadTimeoutError ConnectTimeoutError "
        "NewConnectionError EmptyPoolError ClientConnectionError ClientConnectorError "
        "ClientPayloadError ServerDisconnectedError ServerTimeoutError ConnectionClosedError "
        # Error types of the Messages API and of the SDK's spans, then gRPC's and AWS's codes
        "overloaded_error rate_limit_error api_error timeout_error client_timeout_error "
        "connection_error server_error rate_limit_exceeded timeout "
        "UNAVAILABLE DEADLINE_EXCEEDED RESOURCE_EXHAUSTED Throttling ThrottlingException"
    ),
    SCHEMA: "ValidationError APIResponseValidationError JSONDecodeError",
    PERMANENT: (
        "PermissionError FileNotFoundError FileExistsError IsADirectoryError NotADirectoryError "
        "NotImplementedError ImportError ModuleNotFoundError "
        "BadRequestError AuthenticationError PaymentRequiredError PermissionDeniedError "
        "NotFoundError ContentTooLargeError UnprocessableEntityError CredentialsError "
        "TooManyRedirects MissingSchema InvalidSchema LocationValueError NonHttpUrlClientError "
        "invalid_request_error authentication_error billing_error permission_error "
        "not_found_error request_too_large insufficient_quota "
        "INVALID_ARGUMENT NOT_FOUND ALREADY_EXISTS PERMISSION_DENIED UNAUTHENTICATED UNIMPLEMENTED "
        + " ".join(_MISCONFIGURED)
    ),
}
_BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_NETWORK_DOWN = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH)
# Raised while another error is handled, these are a bug in the handler and not a wrapper.
_SLIPS = (LookupError, TypeError, AttributeError, NameError, AssertionError, ArithmeticError)


@dataclass(frozen=True, slots=True)
class Diagnosis:
    type: str
    status: int | None = None
    retry_after: float | None = None  # seconds that the server asked for, however many


def classify(error: BaseException, rules: Sequence[Rule] = ()) -> Diagnosis:
    """Diagnose an error from itself and its causes. The rules are asked first. Never raises."""
    try:
        return _diagnose(error, rules, iter(range(_MOST_ERRORS)), 0)
    except Exception as fault:
        _warn_once(f"could not classify a {type(error).__name__}: {type(fault).__name__}")
        return Diagnosis(UNKNOWN)


def classify_code(code: str | int) -> str:
    """The class of an API error type, an HTTP status or an exception's name, qualified or not."""
    text = str(code).strip()
    if len(text) == 3 and text.isdecimal():
        return _by_status(int(text))
    return _BY_NAME.get(text.rpartition(".")[2], UNKNOWN)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The wait that a response asks for, in seconds. ``headers`` must ignore letter case."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        seconds = _seconds(headers.get(name), unit)
        if seconds is not None and math.isfinite(seconds):
            return max(seconds, 0.0)
    return None


def _seconds(value: str | None, unit: float) -> float | None:
    if value is None:
        return None
    try:
        return float(value) * unit
    except (TypeError, ValueError):
        return _seconds_until(str(value))


def _seconds_until(date: str) -> float | None:
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    try:
        moment = parsedate_to_datetime(date)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None


def _diagnose(
    error: BaseException, rules: Sequence[Rule], allowance: Iterator[int], depth: int
) -> Diagnosis:
    if depth > _DEEPEST_GROUP or next(allowance, None) is None:
        return Diagnosis(UNKNOWN)
    chain = list(_chain(error))
    found = Diagnosis(UNKNOWN)
    for link in chain:
        if isinstance(link, BaseExceptionGroup):
            found = _worst([_diagnose(one, rules, allowance, depth + 1) for one in link.exceptions])
            break
        found = _recognise(link)
        if found.type != UNKNOWN:
            break
    if found.type == TRANSIENT and any(_MISCONFIGURED.intersection(_names(e)) for e in chain):
        found = replace(found, type=PERMANENT)
    ruled = _ask(rules, chain)
    return replace(found, type=ruled) if ruled else found


def _worst(members: list[Diagnosis]) -> Diagnosis:
    waits = [member.retry_after for member in members if member.retry_after is not None]
    worst = min(members, key=lambda member: _BY_HOPE.index(member.type))
    return replace(worst, retry_after=max(waits, default=None))


def _chain(error: BaseException) -> Iterator[BaseException]:
    link: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if link is None:
            return
        yield link
        link = _cause(link)


def _cause(error: BaseException) -> BaseException | None:
    if not isinstance(error, Exception):
        return None  # a cancellation or interrupt is not explained by what it cut short
    if error.__cause__ is not None:
        return error.__cause__
    # urllib, urllib3 and httpcore pass the cause as an argument, and some then hide the context.
    for held in (_attribute(error, "reason"), *error.args[:2]):
        if isinstance(held, BaseException):
            return held
    context = error.__context__
    if context is None or error.__suppress_context__ or isinstance(error, _SLIPS):
        return None
    # An agent started inside an ``except`` block gives every later error that unrelated context.
    # A real wrapper has passed through the frame that caught what it wraps.
    catcher = context.__traceback__ and context.__traceback__.tb_frame
    wraps = any(frame is catcher for frame, _ in traceback.walk_tb(error.__traceback__))
    return context if wraps else None


def _ask(rules: Sequence[Rule], chain: list[BaseException]) -> str | None:
    for link in chain:
        for rule in rules:
            name = getattr(rule, "__qualname__", type(rule).__name__)
            try:
                answer = rule(link)
            except Exception as fault:
                _warn_once(f"passed over the rule {name}, which raised {type(fault).__name__}")
                continue
            if isinstance(answer, str) and answer in _BY_HOPE:
                return answer
            if answer is not None:
                _warn_once(
                    f"passed over the rule {name}: answer None or one of {', '.join(_BY_HOPE)}"
                )
    return None


def _recognise(error: BaseException) -> Diagnosis:
    response = _attribute(error, "response")
    status, headers = _status(error, response), _headers(error, response)
    coded = _first_known(_api_codes(error, response))
    if status is None:
        down = isinstance(error, OSError) and error.errno in _NETWORK_DOWN
        # A stream's error event arrives under status 200, and only its code tells what it is.
        kind = coded or _first_known(_names(error)) or (TRANSIENT if down else UNKNOWN)
    else:
        kind = _by_response(error, status, coded, headers.get("x-should-retry"))
    return Diagnosis(kind, status, retry_after(headers))


def _by_response(error: BaseException, status: int, coded: str | None, advice: str | None) -> str:
    if advice in ("true", "false"):
        return TRANSIENT if advice == "true" else PERMANENT
    if status == 409 and "APIStatusError" in _names(error):
        return TRANSIENT  # a model API's lock timeout, which its SDK retries too
    if status in (400, 429) and coded:
        return coded  # AWS throttles with a 400, and a spent quota can be a 429
    return _by_status(status)


def _by_status(status: int) -> str:
    if status in (408, 425, 429) or (500 <= status < 600 and status not in (501, 505)):
        return TRANSIENT
    return PERMANENT if 400 <= status < 600 else UNKNOWN


def _status(error: BaseException, response: object) -> int | None:
    for value in (
        _attribute(error, "status_code"),
        _attribute(error, "status"),
        _attribute(response, "status_code"),
        _attribute(response, "status"),
        _item(response, "ResponseMetadata", "HTTPStatusCode"),
    ):
        if isinstance(value, int) and 400 <= value < 600:
            return int(value)
    return None


def _headers(error: BaseException, response: object) -> dict[str, str]:
    for headers in (_attribute(response, "headers"), _attribute(error, "headers")):
        if hasattr(headers, "items"):
            return {str(name).lower(): value for name, value in headers.items()}
    return {}


def _api_codes(error: BaseException, response: object) -> list[object]:
    body = _attribute(error, "body")
    code = _attribute(error, "code") if "RpcError" in _names(error) else None
    return [
        _item(body, "error", "type"),
        _item(body, "code"),
        _item(response, "Error", "Code"),
        _attribute(code(), "name") if callable(code) else None,
    ]


def _first_known(names: Sequence[object]) -> str | None:
    return next((_BY_NAME[n] for n in names if isinstance(n, str) and n in _BY_NAME), None)


def _names(error: BaseException) -> list[str]:
    return [base.__name__ for base in type(error).__mro__]


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name, None)
    except Exception:  # some clients' properties raise until they are set
        return None


def _item(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


@lru_cache(maxsize=100)
def _warn_once(message: str) -> None:
    # No traceback: it would carry the text of the failure, which may be private.
    logging.getLogger("spanbrake").warning("spanbrake %s", message)
