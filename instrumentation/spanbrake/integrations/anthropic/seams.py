"""Every private name of the ``anthropic`` SDK that spanbrake relies on. Each is looked for first.

Hooks go on the base classes, so they cover every client, also those that were made earlier.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import anthropic

from spanbrake.integrations.anthropic.batches import BatchResults
from spanbrake.integrations.anthropic.calls import (
    HeldSpan,
    MessageReceipt,
    provider_of,
    read_request,
)
from spanbrake.integrations.anthropic.runner import run_in_runner, run_legacy_tool, run_member
from spanbrake.integrations.body import parse_json
from spanbrake.integrations.patching import find, patch
from spanbrake.integrations.sending import send_call
from spanbrake.runtime.current import current_run
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.steps import Steps
from spanbrake_exporter.faults import report_fault, warn_once

_admitted: ContextVar[ModelCall | None] = ContextVar("spanbrake.admitted", default=None)
_MESSAGES = frozenset({"/v1/messages", "/v1/messages?beta=true"})


def install() -> list[str]:
    """Hook what this version has. Returns, and warns of, what it leaves uncovered."""
    missing = []
    clients = find("anthropic._base_client", "SyncAPIClient", "AsyncAPIClient")
    # From 2.x the body is prepared and the SDK's span is started between these two. A stop has
    # to come before that span, or it would show a request that was never made.
    if not (
        patch(clients, _copy_and_prepare=_prepare, _request=_send_prepared)
        or patch(clients, request=_request)
    ):
        missing.append("model calls")
    runners = find("anthropic.lib.tools._beta_runner", "BaseSyncToolRunner", "BaseAsyncToolRunner")
    tools = find("anthropic.lib.tools._beta_functions", "BetaFunctionTool", "BetaAsyncFunctionTool")
    if patch(runners, _run_tool=run_in_runner):
        patch(runners, _run_toolset_member=run_member)
    elif not patch(tools, call=run_legacy_tool):
        missing.append("refusing a tool runner's tools")
    patch(find("anthropic.lib.tools._beta_runner", "BaseToolRunner"), _should_stop=_should_stop)
    if missing:
        warn_once(f"With anthropic {anthropic.__version__}, spanbrake does not cover: {missing}.")
    return missing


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
    receipt = MessageReceipt(call, client, _decode_frames, held)
    return (yield from send_call(receipt, send, options, anthropic))


def _hold_sdk_span(sdk_call: Any, call: ModelCall) -> HeldSpan | None:
    span = getattr(sdk_call, "span", None)
    call.start(span)
    if span is None or call.span is not span:
        return None
    call.sdk_marks = {}
    sdk_call.span = held = HeldSpan(span, call.sdk_marks)
    return held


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
