"""Send an admitted request through ``anthropic`` or ``openai``, whose clients are built alike.

``options`` is the SDK's ``FinalRequestOptions``.
"""

from __future__ import annotations

from typing import Any

from opentelemetry import context as otel_context
from opentelemetry import trace

from spanbrake.integrations.receipt import Receipt
from spanbrake.runtime.steps import Steps


def send_call(receipt: Receipt, send: Any, options: Any, sdk: Any) -> Steps[Any]:
    """Make the attempts of a call that has started, and hand its ending to ``receipt``."""
    call = receipt.call
    parsed = _keep_parsed_message(options)
    # Spans that the HTTP client makes belong under ours.
    token = otel_context.attach(trace.set_span_in_context(call.span)) if call.owns_span else None
    try:
        result = yield from _attempts(receipt, send, options, sdk, parsed)
    except BaseException as error:
        receipt.fail(error, *parsed[-1:])
        if isinstance(error, Exception) and call.run.root.stop_outcome == "aborted":
            raise call.run.stop_error() from error
        raise
    finally:
        if token is not None:
            otel_context.detach(token)
    receipt.take(result)
    return result


def _attempts(receipt: Receipt, send: Any, options: Any, sdk: Any, parsed: list[Any]) -> Steps[Any]:
    call, client = receipt.call, receipt.client
    if not call.recovers:
        return (yield send, send)
    given = options.get_max_retries(client.max_retries)
    max_retries = None if given == sdk.DEFAULT_MAX_RETRIES else given
    options.max_retries = 0
    is_first = True
    while True:
        try:
            return (yield send, send)
        except Exception as caught:
            error = caught
        model, is_retryable = call.model, _is_retryable(client, error, is_first, sdk)
        if not (yield from call.recover(error, is_retryable=is_retryable, max_retries=max_retries)):
            raise error
        if parsed:
            receipt.discard(parsed.pop(), model)
        if call.model != model:
            options.json_data = {**options.json_data, "model": call.model}
        is_first = False


def _is_retryable(client: Any, error: Exception, is_first: bool, sdk: Any) -> bool | None:
    """What the SDK would have done: it heeds x-should-retry, and renews a token once."""
    response = getattr(error, "response", None)
    if getattr(response, "status_code", None) == 401 and not is_first:
        return False
    if hasattr(client, "_should_retry_exception"):
        return bool(client._should_retry_exception(error)[0])
    if isinstance(error, sdk.APIStatusError) and hasattr(client, "_should_retry"):
        return bool(client._should_retry(response))
    return None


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
