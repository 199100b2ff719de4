"""The one place where plain options are resolved.

An argument wins over its ``SPANBRAKE_*`` variable, which wins over a standard variable, which wins
over the default. A bad argument raises ``ValueError``. A bad variable warns once and gives the
default, which is always the safe choice.
"""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from spanbrake_exporter.faults import warn_once

type Capture = Literal["off", "failures", "all"]

DESTINATION_NAMES = ("langfuse", "otlp", "local")
SPOOL_FILE = "spool.db"
OTEL_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def variable(name: str) -> str | None:
    """An environment variable without the spaces around it. An empty one counts as unset."""
    return os.environ.get(name, "").strip() or None


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = value.strip().lower() if isinstance(value, str) else None
        if word not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}")
        return word

    return parse


def _otel_capture(value: str) -> str:
    word = one_of("no_content", "span_only", "event_only", "span_and_event")(value)
    return "all" if word.startswith("span") else "off"


def _switch(value: Any) -> bool:
    words = ("1", "true", "yes", "on", "0", "false", "no", "off")
    return one_of(*words)(str(value)) in words[:4]


def positive(value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError("must be a number above 0")
    return number


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("must be a path")
    # Absolute, so that a later chdir does not move it. os.path tolerates an unknown ~user.
    return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111


def _environment(value: Any) -> str:
    # Langfuse files any other label under "default", or alters it, and does not say so.
    if not isinstance(value, str) or not re.fullmatch(
        r"(?!langfuse)[a-z0-9_-]{1,40}", value.lower()
    ):
        raise ValueError("must be 1 to 40 letters, digits, - or _, and not begin with 'langfuse'")
    return value.lower()


def _destinations(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = [] if value.strip().lower() == "none" else value.replace(",", " ").split()
    chosen = []
    for item in value if isinstance(value, Iterable) else [value]:
        if isinstance(item, str) and item.strip().lower() in DESTINATION_NAMES:
            chosen.append(item.strip().lower())
        elif hasattr(item, "connect"):
            chosen.append(item)
        else:
            raise ValueError(f"must be chosen from {', '.join(DESTINATION_NAMES)}")
    return tuple(dict.fromkeys(chosen))


def _usable_destinations(value: str) -> tuple[Any, ...]:
    from spanbrake_exporter.destinations import configure

    names = _destinations(value)
    try:
        configure(names)
    except ValueError as error:
        raise ValueError(f"cannot be followed, as {error}") from None
    return names


def _names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    if not isinstance(value, Iterable):
        raise ValueError("must be a list of destination names")
    names = (str(getattr(item, "name", item)).strip().lower() for item in value)
    return tuple(name for name in names if name != "none")


def _default_home() -> Path:
    from platformdirs import user_state_path

    return user_state_path("spanbrake", appauthor=False)


class _Option(NamedTuple):
    parse: Callable[[Any], Any]
    default: Any = None
    standard: tuple[str, Callable[[str], Any]] | None = None
    parse_variable: Callable[[str], Any] | None = None
    operators_only: bool = False  # a switch that code cannot override


_OPTIONS = {
    "home": _Option(_path),
    "capture": _Option(one_of("off", "failures", "all"), "off", (OTEL_CAPTURE, _otel_capture)),
    "environment": _Option(_environment, None, ("LANGFUSE_TRACING_ENVIRONMENT", _environment)),
    "destinations": _Option(_destinations, parse_variable=_usable_destinations),
    "content_destinations": _Option(_names),
    "flush_interval": _Option(positive, 0.5),
    "exit_timeout": _Option(positive, 5.0),
    "spool_max_mb": _Option(positive, 512.0),
    "full_history": _Option(_switch, False),
    "approvals_url": _Option(str),
    "mode": _Option(one_of("enforce", "observe"), "enforce", operators_only=True),
    "disabled": _Option(_switch, False, operators_only=True),
}


@dataclass(frozen=True)
class Settings:
    home: Path
    capture: Capture
    environment: str | None
    destinations: tuple[Any, ...] | None  # names or destination objects; None: choose
    content_destinations: tuple[str, ...] | None  # None: all of them
    flush_interval: float
    exit_timeout: float
    spool_max_mb: float
    full_history: bool
    approvals_url: str | None = field(repr=False)  # may hold a password
    mode: Literal["enforce", "observe"]
    disabled: bool
    # For each option: "argument", a variable's name, or "default".
    sources: Mapping[str, str] = field(compare=False, repr=False)
    problems: tuple[str, ...] = field(compare=False, repr=False)  # variables that were ignored

    @classmethod
    def resolve(cls, **arguments: object) -> Self:
        """The settings in force. An argument that is None counts as not given."""
        for name in arguments:
            if name not in _OPTIONS or _OPTIONS[name].operators_only:
                raise ValueError(f"{name} is not an option")
        values: dict[str, Any] = {}
        sources: dict[str, str] = {}
        problems: list[str] = []
        for name, option in _OPTIONS.items():
            given = arguments.get(name)
            if given is None:
                values[name], sources[name] = _from_variables(name, option, problems)
                continue
            try:
                values[name], sources[name] = option.parse(given), "argument"
            except ValueError as error:
                raise ValueError(f"{name} {error}, not {given!r}") from None
        values["home"] = values["home"] or _default_home()
        return cls(**values, sources=sources, problems=tuple(problems))


def _from_variables(name: str, option: _Option, problems: list[str]) -> tuple[Any, str]:
    own = (f"SPANBRAKE_{name.upper()}", option.parse_variable or option.parse)
    for source, parse in filter(None, (own, option.standard)):
        text = variable(source)
        if text is None:
            continue
        try:
            return parse(text), source
        except ValueError as error:
            problems.append(f"{source}={text!r} is ignored: it {error}.")
            warn_once(problems[-1])
            break
    return option.default, "default"
