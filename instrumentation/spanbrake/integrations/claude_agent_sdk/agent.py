"""One agent inside the CLI, the main one or a sub-agent: its model calls and its tool calls."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from time import monotonic, time_ns
from typing import Any

from spanbrake.guard.classify import classify_code
from spanbrake.guard.failures import Stopped
from spanbrake.integrations.anthropic.messages import FORMAT, read_reply
from spanbrake.integrations.claude_agent_sdk.usage import Tally, Transcript
from spanbrake.integrations.framework import Invocation
from spanbrake.runtime.conversation import Conversation
from spanbrake.runtime.exchange import Reply, Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.steps import adrive, drive
from spanbrake.runtime.tool_call import ToolCall


class CliAgent:
    def __init__(
        self, invocation: Invocation, provider: str, tally: Tally, transcript: Transcript | None
    ) -> None:
        self.invocation, self.run = invocation, invocation.run
        self.place = drive(invocation.begin())
        self.model = ""
        self.tools: dict[str | None, ToolCall] = {}  # those that have no result yet
        self._provider, self._tally, self._transcript = provider, tally, transcript
        self._conversation: Conversation | None = None
        self._results: dict[str, Any] = {}  # the blocks that the next request will carry
        self._last_reply = Reply()
        self._checked: ModelCall | None = None  # allowed, though the CLI may never send it
        self._asked_at = (time_ns(), monotonic())
        self._open: tuple[ModelCall, dict[str, Any]] | None = None
        self._first_chunk_seconds: float | None = None
        self._finishing = asyncio.Lock()

    async def before_request(self, prompt: str | None, calls: Iterable[Mapping[str, Any]]) -> None:
        """Put the next request to the guard. If it is refused, the run has a stop."""
        await self.finish_reply()
        for call in calls:  # only a result whose own frame is late
            if (call_id := call["tool_use_id"]) not in self._results:
                block = {"type": "tool_result", "tool_use_id": call_id}
                self.read_results({"content": [{**block, "content": call.get("tool_response")}]})
        content = list(self._results.values()) if prompt is None else prompt
        last = self._last_reply
        request = Request(
            self._provider,
            self.model or last.model or "",
            FORMAT,
            [{"role": "user", "content": content}],
            stream=True,
            continues=last.id,
        )
        with self.invocation.entered(), suppress(Stopped):
            self._checked = checked = ModelCall(request)
            await adrive(checked.check())
        self._conversation = checked.intake.conversation if checked.intake else None
        self._results, self._asked_at = {}, (time_ns(), monotonic())

    async def admit_tool(self, call_id: str, name: str, arguments: object) -> ToolCall:
        with self.invocation.entered():
            self.tools[call_id] = call = ToolCall(self.run, name, arguments, id=call_id)
            # The CLI starts a tool while the reply that asks for it is still streaming.
            call.conversation = self._conversation or call.conversation
            if not await adrive(call.admit()):
                self.tools.pop(call_id, None)
                call.end()
        return call

    def read_results(self, message: Mapping[str, Any]) -> None:
        """Unlike the hooks after a tool, these also tell of a call that someone else denied."""
        for result in FORMAT.tool_results(message):
            block = {"type": "tool_result", "tool_use_id": result.id, "content": result.content}
            self._results[result.id] = {**block, "is_error": result.is_error}
            if (call := self.tools.pop(result.id, None)) is not None:
                if call.error is None:  # else a decorated handler has recorded its exception
                    call.returned(_as_text(result.content), is_error=result.is_error)
                call.end()

    async def read_event(self, event: Mapping[str, Any]) -> None:
        if event["type"] == "message_start":
            await self._begin_reply(event["message"])
            self._first_chunk_seconds = monotonic() - self._asked_at[1]
        elif event["type"] == "message_delta" and self._open is not None:
            message = self._open[1]
            counts = {key: n for key, n in (event.get("usage") or {}).items() if n is not None}
            message.update(event["delta"], usage={**message["usage"], **counts})
        elif event["type"] == "message_stop":
            await self.finish_reply()

    async def read_blocks(self, frame: Mapping[str, Any]) -> None:
        """A reply comes as one frame for each block, with its usage as it was at the start."""
        message = frame["message"]
        if message.get("model") == "<synthetic>":  # the CLI's own words
            if (code := frame.get("error")) and code != "max_output_tokens":
                await self.finish_reply()
                kind = classify_code(str(frame.get("api_error_status") or code))
                self._begin_call("").finish(Reply(), problem=(kind, code, FORMAT.text(message)))
            return
        if message["id"] == self._last_reply.id:
            return
        if self._open is None or self._open[1]["id"] != message["id"]:
            await self._begin_reply(message)
        assert self._open is not None
        call, whole = self._open
        whole["content"] += message["content"]
        call.end_time = None if self._transcript is None else time_ns()

    async def finish_reply(self, error: BaseException | None = None) -> None:
        async with self._finishing:
            if self._open is None:
                return
            (call, message), self._open = self._open, None
            try:
                if self._transcript is not None and message.get("stop_reason") is None:
                    message.update(await self._transcript.ending_of(message["id"]))
            finally:
                self._finish(call, read_reply(message), error)

    def note_retry(self, status: int | None, code: str) -> None:
        reason = f"The call to {self.model or 'the model'} failed with {code}, and was retried."
        reason += f" (HTTP {status})" if status else ""
        self.run.fail("transient", reason, code, conversation=self._conversation)

    def report_unseen(self, reply: Reply) -> None:
        with self.invocation.entered():
            call = ModelCall(Request(self._provider, reply.model or ""))
            call.turn, ending = self.run.turn or 1, self.run.ending  # it is no turn of the agent's
            call.report(reply)
            self.run.ending = ending

    async def end(self, error: BaseException | None, outcome: str | None) -> None:
        try:
            await self.finish_reply(error)
        finally:
            while self.tools:
                self.tools.popitem()[1].cancelled(error or GeneratorExit())
            self.invocation.end_quietly(error, outcome)

    async def _begin_reply(self, message: Mapping[str, Any]) -> None:
        await self.finish_reply()  # the CLI gave up on it, or went on without a hook
        whole = {**message, "content": [], "usage": message.get("usage") or {}}
        self._open, self._first_chunk_seconds = (self._begin_call(message["model"]), whole), None

    def _begin_call(self, model: str) -> ModelCall:
        with self.invocation.entered():
            call, self._checked = self._checked or ModelCall(Request(self._provider, "")), None
            call.model = call.request.model = self.model or model or call.model or "unknown"
            call.begin(self._asked_at[0])
            call.started = self._asked_at[1]
        return call

    def _finish(self, call: ModelCall, reply: Reply, error: BaseException | None) -> None:
        reply.is_partial = reply.finish_reason is None
        reply.first_chunk_seconds = self._first_chunk_seconds
        self._tally.add(reply)
        self._last_reply, self._asked_at = reply, (time_ns(), monotonic())
        if error is None:
            call.finish(reply)
        else:
            call.fail(error, reply)


def _as_text(content: Any) -> Any:
    is_text = isinstance(content, list) and all(block.get("type") == "text" for block in content)
    return FORMAT.text({"content": content}) if is_text else content
