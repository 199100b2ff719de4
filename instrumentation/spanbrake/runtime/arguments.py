"""Check a model's arguments against a tool's signature, so that it learns exactly what is wrong."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, get_type_hints
from weakref import WeakKeyDictionary

from spanbrake.runtime.attempt import is_async

type Validator = Callable[[dict[str, Any]], dict[str, Any]]

# By function, and then by how much of it is bound. Weakly, since a tool is often a closure or a
# method that holds one request's objects.
_validators: WeakKeyDictionary[Any, dict[tuple[int, frozenset[str]], Validator]] = (
    WeakKeyDictionary()
)


class InvalidToolCall(ValueError):
    """The model named a tool that does not exist, or gave arguments that do not fit."""


class UnknownTool:
    def __init__(self, name: str, known: Iterable[str]) -> None:
        self._message = f"There is no tool named {name!r}. The tools are: {', '.join(known)}."

    def __call__(self, /, **_: object) -> None:
        raise InvalidToolCall(self._message)


def checked(tool: Any, *, can_await: bool = True) -> Callable[..., Any]:
    """A function that takes the model's arguments as keywords and gives the tool's result."""
    call: Callable[..., Any]
    validate: Validator
    if hasattr(tool, "to_dict") and hasattr(tool, "call"):  # the SDK's own, which checks for itself
        call, validate = (lambda **arguments: tool.call(arguments)), copy.deepcopy
        awaits = is_async(tool.call)
    else:
        call, awaits = tool, is_async(tool) or inspect.isasyncgenfunction(tool)
        validate = _validator_of(tool)

    def run(**arguments: Any) -> Any:
        result = call(**validate(arguments))
        if inspect.iscoroutine(result) and not can_await:
            result.close()
            raise TypeError("This tool is async, and did not run: use `await run.aexecute(...)`.")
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


def signature_of(tool: Any) -> inspect.Signature:
    """It may be annotated with names that only a type checker knows, or that come later."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(tool, annotation_format=Format.FORWARDREF)
    return inspect.signature(tool)


def _validator_of(tool: Any) -> Validator:
    function, count, names = _unbound(tool)
    if not inspect.isfunction(function):
        return copy.deepcopy
    known = _validators.setdefault(function, {})
    if (count, names) not in known:
        whole = signature_of(tool)
        free = whole.replace(
            parameters=[p for p in whole.parameters.values() if p.name not in names]
        )
        known[count, names] = _validator(function.__name__, free, _hints_of(function), names)
    return known[count, names]


def _unbound(tool: Any) -> tuple[Any, int, frozenset[str]]:
    """The function behind a callable, and the count and the names of the arguments it is given."""
    if isinstance(tool, functools.partial):
        function, count, names = _unbound(tool.func)
        return function, count + len(tool.args), names.union(tool.keywords)
    if inspect.ismethod(tool):
        return tool.__func__, 1, frozenset()
    if inspect.isfunction(tool):
        return tool, 0, frozenset()
    if hasattr(tool, "__wrapped__"):  # a decorator that is an object, such as a cache
        return _unbound(tool.__wrapped__)
    return type(tool).__call__, 1, frozenset()


def _hints_of(function: Any) -> dict[str, Any]:
    try:
        return get_type_hints(inspect.unwrap(function), include_extras=True)
    except Exception:  # where they cannot be resolved from here, only the names are checked
        return {}


def _validator(
    name: str, signature: inspect.Signature, hints: dict[str, Any], bound: frozenset[str]
) -> Validator:
    """It holds nothing of the function, or its entry in `_validators` would never go."""
    import pydantic

    def collect(*_: Any, **arguments: Any) -> dict[str, Any]:
        return arguments

    def bind(arguments: dict[str, Any]) -> dict[str, Any]:
        signature.bind(**arguments)
        return arguments

    check: Validator = bind
    bare = [p.replace(annotation=hints.get(p.name, p.empty)) for p in signature.parameters.values()]
    signature = inspect.Signature(bare)
    collect.__signature__ = signature  # type: ignore[attr-defined]
    collect.__annotations__ = hints
    with suppress(Exception):  # a type that pydantic cannot check
        config = pydantic.ConfigDict(arbitrary_types_allowed=True)
        adapter = pydantic.TypeAdapter[Any](collect, config=config)  # type: ignore[arg-type]
        adapter.rebuild()  # raises if a type is not fully defined
        # Not the adapter or `validate_call`: they keep this frame, and with it all its callers'.
        check = adapter.validator.validate_python

    def validate(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # What the application has bound, such as a user's id, is not the model's to change.
            if bound and (taken := bound.intersection(arguments)):
                raise TypeError(f"unexpected {', '.join(sorted(taken))}")
            # A copy, since the originals are part of the caller's history.
            return check(copy.deepcopy(arguments))
        except pydantic.ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
                for problem in error.errors(include_url=False)
            )
        except TypeError as error:
            problems = str(error)
        raise InvalidToolCall(f"Invalid arguments for {name}: {problems}")

    return validate
