"""Every private name of the ``anthropic`` SDK that spanbrake relies on. Each is looked for first.

Hooks go on the base classes, so they cover every client, also those that were made earlier.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import anthropic
from opentelemetry import context as otel_context
from opentelemetry import trace

from spanbrake.integrations.anthropic.batches import BatchResults
from spanbrake.integrations.anthropic.calls import HeldSpan, Receipt, provider_of, read_request
from spanbrake.integrations.anthropic.runner import run_in_runner, run_legacy_tool, run_member
from spanbrake.integrations.body import parse_json
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.run import current_run, is_watching
from spanbrake.runtime.steps import Steps, adrive, drive
from spanbrake_exporter.faults import report_fault, warn_once

# A hook is a generator of steps. It gets the original method, and whether that is async.
Hook = Callable[..., Steps[Any]]

_admitted: ContextVar[ModelCall | None] = ContextVar("spanbrake.admitted", default=None)
_MESSAGES = frozenset({"/v1/messages", "/v1/messages?beta=true"})


def install() -> list[str]:
    """Hook what this version has. Returns, and warns of, what it leaves uncovered."""
    missing = []
    clients = _find("_base_client", "SyncAPIClient", "AsyncAPIClient")
    # From 2.x the body is prepared and the SDK's span is started between these two. A stop has
    # to come before that span, or it would show a request that was never made.
    if not (
        _patch(clients, _copy_and_prepare=_prepare, _request=_send_prepared)
        or _patch(clients, request=_request)
    ):
        missing.append("model calls")
    runners = _find("lib.tools._beta_runner", "BaseSyncToolRunner", "BaseAsyncToolRunner")
    tools = _find("lib.tools._beta_functions", "BetaFunctionTool", "BetaAsyncFunctionTool")
    if _patch(runners, _run_tool=run_in_runner):
        _patch(runners, _run_toolset_member=run_member)
    elif not _patch(tools, call=run_legacy_tool):
        missing.append("refusing a tool runner's tools")
    _patch(_find("lib.tools._beta_runner", "BaseToolRunner"), _should_stop=_should_stop)
    if missing:
        warn_once(f"With anthropic {anthropic.__version__}, spanbrake does not cover: {missing}.")
    return missing


def _find(module: str, *names: str) -> list[type]:
    with suppress(ImportError, AttributeError):
        return [getattr(import_module(f"anthropic.{module}"), name) for name in names]
    return []


def _patch(classes: list[type], **hooks: Hook) -> bool:
    if not classes or not all(hasattr(owner, name) for owner in classes for name in hooks):
        return False
    for owner in classes:
        for name, hook in hooks.items():
            if not hasattr(getattr(owner, name), "__spanbrake_hook__"):
                setattr(owner, name, _hooked(getattr(owner, name), hook))
    return True


def _hooked(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    @functools.wraps(original)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return original(*args, **kwargs)
        return drive(hook(original, False, *args, **kwargs))

    @functools.wraps(original)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if not is_watching():
            return await original(*args, **kwargs)
        return await adrive(hook(original, True, *args, **kwargs))

    hooked = awaited if inspect.iscoroutinefunction(original) else blocking
    hooked.__spanbrake_hook__ = True  # type: ignore[union-attr]
    return hooked


def _prepare(original: Any, is_async: bool, client: Any, options: Any) -> Steps[Any]:
    prepare = functools.partial(original, client, options)
    options = yield prepare, prepare
    _admitted.set((yield from _admit(client, options, is_async)))
    return options


def _send_prepared(original: Any, _: bool, client: Any, *args: Any, **kwargs: Any) -> Steps[Any]:
    call = _admitted.get()
    _admitted.set(None)
    return _send(call, functools.partial(original, client, *args, **kwargs), client, args[1])


def _request(
    original: Any, is_async: bool, client: Any, cast_to: Any, options: Any, **kwargs: Any
) -> Steps[Any]:
    call = yield from _admit(client, options, is_async)
    send = functools.partial(original, client, cast_to, options, **kwargs)
    return (yield from _send(call, send, client, options))


def _admit(client: Any, options: Any, is_async: bool) -> Steps[ModelCall | None]:
    body = options.json_data
    if options.url not in _MESSAGES or type(body) is not dict:
        run = current_run()
        is_batch = options.url.partition("?")[0] == "/v1/messages/batches"
        if run and run.root.stop and is_batch and options.method == "post":
            raise run.stop_error()
        return None
    try:
        call = ModelCall(read_request(client, body, is_async=is_async))
    except Exception:
        report_fault("read a request")
        return None
    yield from call.admit()
    if call.intake is not None and call.intake.outgoing is not None:
        options.json_data = {**body, "messages": call.intake.outgoing}
    return call


def _send(call: ModelCall | None, send: Any, client: Any, options: Any) -> Steps[Any]:
    if call is None:
        result = yield send, send
        if "/messages/batches/" in options.url and "/results" in options.url:
            _watch_batch(client, result)
        return result
    held = _hold_sdk_span(send.keywords.get("call"), call)
    sdk_ends_span = False

    def after() -> None:
        if held is not None:
            held.release(end=not sdk_ends_span, is_clean=call.outcome is None)

    receipt = Receipt(call, client, _decode_frames, after)
    parsed = _keep_parsed_message(options)
    # Spans that the HTTP client makes belong under ours.
    token = otel_context.attach(trace.set_span_in_context(call.span)) if call.owns_span else None
    try:
        result = yield from _attempts(call, send, client, options)
    except BaseException as error:
        sdk_ends_span = True
        receipt.fail(error, *parsed[-1:])
        if isinstance(error, Exception) and call.run.root.stop_outcome == "aborted":
            raise call.run.stop_error() from error
        raise
    finally:
        if token is not None:
            otel_context.detach(token)
    receipt.take(result)
    return result


def _attempts(call: ModelCall, send: Any, client: Any, options: Any) -> Steps[Any]:
    if not call.recovers:
        return (yield send, send)
    given = options.get_max_retries(client.max_retries)
    max_retries = None if given == anthropic.DEFAULT_MAX_RETRIES else given
    options.max_retries = 0
    is_first = True
    while True:
        try:
            return (yield send, send)
        except Exception as caught:
            error = caught
        is_retryable = _is_retryable(client, error, is_first)
        if not (yield from call.recover(error, is_retryable=is_retryable, max_retries=max_retries)):
            raise error
        options.json_data = {**options.json_data, "model": call.model}
        is_first = False


def _is_retryable(client: Any, error: Exception, is_first: bool) -> bool | None:
    """What the SDK would have done: it heeds x-should-retry, and renews a token once."""
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) == 401 and not is_first:
        return False
    if hasattr(client, "_should_retry_exception"):
        return bool(client._should_retry_exception(error)[0])
    if isinstance(error, anthropic.APIStatusError) and hasattr(client, "_should_retry"):
        return bool(client._should_retry(response))
    return None


def _hold_sdk_span(sdk_call: Any, call: ModelCall) -> HeldSpan | None:
    span = getattr(sdk_call, "span", None)
    call.start(span)
    if span is None or call.span is not span:
        return None
    sdk_call.span = held = HeldSpan(span)
    return held


def _keep_parsed_message(options: Any) -> list[Any]:
    """``parse()`` raises on output that fails its schema, although the reply was paid for."""
    messages: list[Any] = []
    parser = options.post_parser
    if callable(parser):

        def keep(message: Any) -> Any:
            messages.append(message)
            return parser(message)

        options.post_parser = keep
    return messages


def _decode_frames(client: Any, chunks: list[bytes]) -> Iterator[Any]:
    """Bedrock's binary framing, by the SDK's own decoder."""
    try:
        for event in client._make_sse_decoder().iter_bytes(iter(chunks)):
            yield parse_json(event.data) or {}
    except ValueError as error:  # how 0.x reports an exception frame
        yield {"type": "error", "error": {"type": "api_error", "message": str(error)}}


def _watch_batch(client: Any, result: Any) -> None:
    try:
        results = BatchResults(provider_of(client))
        chunks = getattr(result, "_raw_iterator", None)
        if chunks is None:
            results.watch(result.http_response)
        else:
            relay = results.arelay if hasattr(chunks, "__anext__") else results.relay
            result._raw_iterator = relay(chunks)
    except Exception:
        report_fault("watch a batch's results")


def _should_stop(original: Any, _: bool, runner: Any) -> Steps[Any]:
    """A runner that reaches ``max_iterations`` returns as if it were done."""
    check = functools.partial(original, runner)
    stops = yield check, check
    run = current_run()
    is_cut_off = stops and not getattr(runner, "_closed", False)
    if is_cut_off and run and run.conversations.asked and run.ending is None:
        reason = "The tool runner reached max_iterations with work left to do."
        run.fail("budget", reason, "max_iterations", message=reason)
        run.ending = "turn_limit"
    return stops
