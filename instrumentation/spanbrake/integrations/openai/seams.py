"""Every private name of the ``openai`` SDK that spanbrake relies on. Each is looked for first.

The hook goes on the base classes, so it covers every client, also those that were made earlier.
"""

from __future__ import annotations

import functools
from typing import Any

import openai

from spanbrake.integrations.openai import background
from spanbrake.integrations.openai.calls import ApiReceipt, read_request
from spanbrake.integrations.openai.chat import CHAT
from spanbrake.integrations.openai.formats import Api
from spanbrake.integrations.openai.responses import RESPONSES
from spanbrake.integrations.patching import find, patch
from spanbrake.integrations.sending import send_call
from spanbrake.runtime.current import current_run
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.steps import Steps
from spanbrake_exporter.faults import report_fault, warn_once

_APIS: dict[str, Api] = {
    "/chat/completions": CHAT,
    "/completions": CHAT,
    "/responses": RESPONSES,
    "/responses/compact": RESPONSES,
}


def install() -> list[str]:
    """Returns, and warns of, what this version leaves uncovered."""
    if patch(find("openai._base_client", "SyncAPIClient", "AsyncAPIClient"), request=_request):
        return []
    warn_once(f"With openai {openai.__version__}, spanbrake does not cover model calls.")
    return ["model calls"]


def _request(
    original: Any, is_async: bool, client: Any, cast_to: Any, options: Any, **kwargs: Any
) -> Steps[Any]:
    send = functools.partial(original, client, cast_to, options, **kwargs)
    path, body = options.url.partition("?")[0], options.json_data
    api = _APIS.get(path) if type(body) is dict else None
    if api is None:
        return (yield from _other_request(send, path, options.method))
    try:
        fields = {**body, **options.extra_json} if options.extra_json else body
        call = ModelCall(read_request(api, client, fields, is_async=is_async))
    except Exception:
        report_fault("read a request")
        return (yield send, send)
    yield from call.admit()
    if call.intake is not None and call.intake.outgoing is not None:
        options.json_data = api.with_messages(fields, call.intake.outgoing)
    call.start()
    receipt = ApiReceipt(call, client, api, is_background=fields.get("background") is True)
    return (yield from send_call(receipt, send, options, openai))


def _other_request(send: Any, path: str, method: str) -> Steps[Any]:
    run = current_run()
    if run and run.root.stop and path == "/batches" and method == "post":
        raise run.stop_error()
    result = yield send, send
    if path.startswith("/responses/"):
        try:
            background.record(result)
        except Exception:
            report_fault("record a background response")
    return result
