"""Chat models that use neither the ``anthropic`` nor the ``openai`` SDK, and tools' exceptions.

Calls through those two SDKs are guarded by the hooks on them, which know more.
"""

from __future__ import annotations

import functools
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from time import monotonic, time_ns
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.errors import GraphBubbleUp

from spanbrake.guard.failures import Stopped
from spanbrake.integrations.anthropic.messages import FORMAT
from spanbrake.integrations.estimates import estimate_usage, lacks_usage
from spanbrake.runtime import place
from spanbrake.runtime.current import current_run
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.intake import take_in
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.steps import drive
from spanbrake.tracing.usage import Usage
from spanbrake_exporter.faults import report_fault

# Many providers' chat models derive from one of these.
_ON_HOOKED_SDKS = {
    "langchain_anthropic.chat_models": "ChatAnthropic",
    "langchain_openai.chat_models.base": "BaseChatOpenAI",
}
# LangChain's names for providers, where the GenAI conventions have another.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "google_genai": "gcp.gen_ai",
    "google_vertexai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_ENDINGS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_MOST_OPEN = 10_000  # a stream that is dropped unread never reports its end


@functools.cache
def install() -> None:
    """Put the handler on every LangChain call. Outside a run it does nothing."""
    shared = _Handler()
    everywhere = ContextVar[BaseCallbackHandler | None]("spanbrake.langchain", default=shared)
    register_configure_hook(everywhere, inheritable=True)


class _Open(NamedTuple):
    call: ModelCall
    messages: Sequence[BaseMessage]
    place: place.Place
    start_time: int


class _Handler(BaseCallbackHandler):
    raise_error = run_inline = True
    ignore_chain = ignore_retriever = ignore_custom_event = ignore_retry = True

    def __init__(self) -> None:
        self._open: OrderedDict[UUID, _Open] = OrderedDict()

    def on_chat_model_start(
        self,
        serialized: dict[str, Any],
        messages: list[list[BaseMessage]],
        *,
        run_id: UUID,
        metadata: dict[str, Any] | None = None,
        **_: Any,
    ) -> None:
        run, metadata = current_run(), metadata or {}
        if run is None or _is_on_hooked_sdk((serialized.get("id") or [""])[-1]):
            return
        provider, model = metadata.get("ls_provider"), metadata.get("ls_model_name") or "unknown"
        call = ModelCall(Request(_PROVIDERS.get(provider or "", provider), model))
        # This may be an event loop's thread, which must not wait for a person. A loop that is
        # to be escalated is left for the next tool call.
        if not (run.rules.escalate and run.overdue):
            drive(call.check())
        run.last_call_began = now = time_ns()  # another library's span for this call is a twin
        self._open[run_id] = _Open(call, messages[0], place.here(), now)
        if len(self._open) > _MOST_OPEN:
            self._open.popitem(last=False)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if (opened := self._open.pop(run_id, None)) is None:
            return
        try:
            message = getattr(response.generations[0][0], "message", None)
            if isinstance(message, AIMessage) and not _costs_nothing_more(opened.call, message):
                reply, call = _read_reply(message), _begin(opened)
                if lacks_usage(reply):
                    prompt = [call.request.system, call.request.messages]
                    estimate_usage(reply, prompt, reply.message["content"])
                call.finish(reply)
        except Exception:
            report_fault("record a LangChain model call")

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        opened = self._open.pop(run_id, None)
        packages = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
        if opened is None or isinstance(error, Stopped) or packages & {"anthropic", "openai"}:
            return  # the call was refused, or a hook on its SDK has recorded the failure
        try:
            _begin(opened).fail(error)
        except Exception:
            report_fault("record a LangChain model call")

    def on_tool_error(self, error: BaseException, **details: Any) -> None:
        """The exception itself, which a ``ToolNode`` may go on to turn into text."""
        if not isinstance(error, Exception) or isinstance(error, GraphBubbleUp):
            return
        call = place.current_call.get()
        if call and call.id and call.id == details.get("tool_call_id"):
            call.raised(error)


def _is_on_hooked_sdk(class_name: str) -> bool:
    """A callback is told only the name of the model's class."""

    def names(kind: type[object]) -> Iterator[str]:
        yield kind.__name__
        for child in kind.__subclasses__():
            yield from names(child)

    bases = (getattr(sys.modules.get(home), name, None) for home, name in _ON_HOOKED_SDKS.items())
    return any(class_name in names(base) for base in bases if base is not None)


def _costs_nothing_more(call: ModelCall, message: AIMessage) -> bool:
    """It came from LangChain's cache, or through a hooked SDK by some other way."""
    usage: Mapping[str, Any] = message.usage_metadata or {}
    ids = (message.id, message.response_metadata.get("id"))
    return usage.get("total_cost") == 0 or any(call.run.has_counted(id, since=None) for id in ids)


def _begin(opened: _Open) -> ModelCall:
    call, request = opened.call, opened.call.request
    request.format = FORMAT
    request.system = "\n".join(one.text for one in opened.messages if one.type == "system") or None
    request.messages = _as_messages(opened.messages)
    tokens = place.enter(opened.place)
    try:
        call.intake = take_in(call.run, request, FORMAT)
        call.begin(opened.start_time)
    finally:
        place.leave(tokens)
    call.started = monotonic() - (time_ns() - opened.start_time) / 1e9
    return call


def _read_reply(message: AIMessage) -> Reply:
    facts, content = message.response_metadata, _as_message(message)
    ending = next((facts[key] for key in _ENDINGS if facts.get(key)), None)
    usage = None
    if counts := message.usage_metadata:
        cache: Mapping[str, Any] = counts.get("input_token_details") or {}
        # Where a provider tells writes by their lifetime, LangChain sets their total to zero.
        brief, long = (cache.get(f"ephemeral_{life}_input_tokens") or 0 for life in ("5m", "1h"))
        usage = Usage(
            counts["input_tokens"],
            counts["output_tokens"],
            cache_read=cache.get("cache_read") or 0,
            cache_write=cache.get("cache_creation") or brief + long,
            cache_write_1h=long,
            reasoning=(counts.get("output_token_details") or {}).get("reasoning") or 0,
        )
    return Reply(
        facts.get("id"),
        facts.get("model_name") or facts.get("model"),
        ending and str(ending).lower(),
        usage,
        FORMAT.text(content),
        FORMAT.tool_uses(content),
        content,
    )


def _as_messages(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    """In the Messages API's form, which the runtime can already read."""
    converted: list[dict[str, Any]] = []
    was_result = False
    for message in messages:
        is_result = isinstance(message, ToolMessage)
        if is_result and was_result:
            converted[-1]["content"] += _as_message(message)["content"]
        elif message.type != "system":
            converted.append(_as_message(message))
        was_result = is_result
    return converted


def _as_message(message: BaseMessage) -> dict[str, Any]:
    blocks: list[dict[str, Any]]
    if isinstance(message, ToolMessage):
        result = {"content": message.content, "is_error": message.status == "error"}
        blocks = [{"type": "tool_result", "tool_use_id": message.tool_call_id, **result}]
    else:
        blocks = [{"type": "text", "text": str(message.text)}] if message.text else []
    if not isinstance(message, AIMessage):
        return {"role": "user", "content": blocks}
    for call in message.tool_calls:
        use = {"id": call["id"], "name": call["name"], "input": call["args"]}
        blocks.append({"type": "tool_use", **use})
    return {"role": "assistant", "content": blocks}
