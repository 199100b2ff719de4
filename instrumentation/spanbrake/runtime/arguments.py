"""Check a model's arguments against a tool's signature, so that it learns exactly what is wrong."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from spanbrake.runtime.attempt import is_async


class InvalidToolCall(ValueError):
    """The model named a tool that does not exist, or gave arguments that do not fit."""


class UnknownTool:
    def __init__(self, name: str, known: Iterable[str]) -> None:
        self._message = f"There is no tool named {name!r}. The tools are: {', '.join(known)}."

    def __call__(self, /, **_: object) -> None:
        raise InvalidToolCall(self._message)


def checked(tool: Any) -> Callable[..., Any]:
    """A function that takes the model's arguments as keywords and gives the tool's result."""
    call: Callable[..., Any]
    validate: Callable[[dict[str, Any]], dict[str, Any]]
    if hasattr(tool, "to_dict") and hasattr(tool, "call"):  # the SDK's own, which checks for itself
        call, validate = (lambda **arguments: tool.call(arguments)), copy.deepcopy
        awaits = is_async(tool.call)
    else:
        call, awaits = tool, is_async(tool) or inspect.isasyncgenfunction(tool)
        validate = _validator_of(tool)

    def run(**arguments: Any) -> Any:
        result = call(**validate(arguments))
        return list(result) if inspect.isgenerator(result) else result

    async def arun(**arguments: Any) -> Any:
        result = call(**validate(arguments))
        return [item async for item in result] if inspect.isasyncgen(result) else await result

    return arun if awaits else run


def fits(tool: Any, arguments: Mapping[str, Any]) -> bool:
    try:
        _validator_of(tool)(dict(arguments))
    except InvalidToolCall:
        return False
    return True


def _validator_of(tool: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return _validator(tool) if inspect.isroutine(tool) else copy.deepcopy


@functools.lru_cache(maxsize=512)
def _validator(function: Callable[..., Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    import pydantic

    signature = inspect.signature(function)

    def collect(*_: Any, **arguments: Any) -> dict[str, Any]:
        return arguments

    def bind(**arguments: Any) -> dict[str, Any]:
        signature.bind(**arguments)
        return arguments

    check: Callable[..., dict[str, Any]] = bind
    functools.update_wrapper(collect, inspect.unwrap(function), updated=())
    collect.__signature__ = signature  # type: ignore[attr-defined]
    # Where its annotations cannot be resolved from here, only the names are checked.
    with suppress(NameError, pydantic.PydanticUserError):
        check = pydantic.validate_call(config={"arbitrary_types_allowed": True})(collect)

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # A copy, since the originals are part of the caller's history.
            return check(**copy.deepcopy(arguments))
        except pydantic.ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
                for problem in error.errors(include_url=False)
            )
        except TypeError as error:
            problems = str(error)
        raise InvalidToolCall(f"Invalid arguments for {function.__name__}: {problems}")

    return validate
