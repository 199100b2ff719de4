"""One request to an OpenAI-compatible API, from its body to its reply."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import openai

from spanbrake.integrations.body import Body
from spanbrake.integrations.estimates import estimate_usage, lacks_usage
from spanbrake.integrations.openai import background
from spanbrake.integrations.openai.formats import Api
from spanbrake.integrations.receipt import Ending, Problem, Receipt
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake_exporter.faults import warn_once

_AZURE, _UNKNOWN = "azure.ai.openai", "_OTHER"
# The price list's providers that the GenAI conventions spell otherwise.
_PROVIDERS = {"azure": _AZURE, "aws": "aws.bedrock", "google": "gcp.gen_ai", "x-ai": "x_ai"}
_OPENAI_MODEL = re.compile(r"(?:ft:)?(?:gpt-(?!oss)|chatgpt-|o\d|codex-|computer-use)")


def read_request(api: Api, client: Any, body: Mapping[str, Any], *, is_async: bool) -> Request:
    model = str(body.get("model") or "")
    provider = _provider_of(client, model)
    request = Request(provider, model, stream=body.get("stream") is True, is_async=is_async)
    request.tools = body.get("tools") or None
    # An Azure deployment or a gateway's route has any name, and a stored prompt names none.
    request.model_is_alias = provider in (_AZURE, _UNKNOWN) or not model
    api.read_request(request, body)
    if type(request.max_tokens) is not int:
        request.max_tokens = None
    return request


def _provider_of(client: Any, model: str) -> str | None:
    if isinstance(client, openai.AzureOpenAI | openai.AsyncAzureOpenAI):
        return _AZURE
    url = client.base_url
    if url.host == "api.openai.com":
        return "openai"
    # At an unknown address, only a model that nobody else can host has OpenAI's price.
    known = _provider_at(f"{url.scheme}://{url.host}{url.path}")
    return known or ("openai" if not model or _OPENAI_MODEL.match(model) else _UNKNOWN)


@lru_cache(maxsize=64)
def _provider_at(url: str) -> str | None:
    from genai_prices.data_snapshot import get_snapshot

    for provider in get_snapshot().providers:
        if re.match(provider.api_pattern, url):
            return _PROVIDERS.get(provider.id, provider.id)
    return None


class ApiReceipt(Receipt):
    def __init__(self, call: ModelCall, client: Any, api: Api, *, is_background: bool) -> None:
        super().__init__(call, client)
        self._api, self._is_background = api, is_background

    def read_whole(self, message: dict[str, Any]) -> Ending:
        return self._with_usage(*self._api.read_whole(message))

    def read_stream(self, body: Body) -> Ending:
        return self._with_usage(*self._api.read_stream(body))

    def read_nothing(self) -> Reply:
        return self._with_usage(Reply(is_partial=True), None)[0]

    def _with_usage(self, reply: Reply, problem: Problem | None) -> Ending:
        if self.call.request.provider == _UNKNOWN and _OPENAI_MODEL.match(reply.model or ""):
            self.call.request.provider = "openai"
        if not lacks_usage(reply) or (problem and not reply.text and not reply.tool_uses):
            return reply, problem
        if self._is_background and reply.id is not None:
            background.expect(reply.id, self.call)
            return reply, problem
        if self.call.run.limited and not reply.is_partial:
            warn_once(
                "A reply reported no usage, so the budget counts an estimate, without reasoning "
                'tokens. For a chat stream, pass stream_options={"include_usage": True}.'
            )
        request, intake = self.call.request, self.call.intake
        answer = [reply.text, *((use.name, use.arguments) for use in reply.tool_uses)]
        usage = estimate_usage(reply, [request.system, request.tools, request.messages], answer)
        if request.continues is not None and intake is not None:
            usage.input += intake.conversation.context_tokens
        return reply, problem
