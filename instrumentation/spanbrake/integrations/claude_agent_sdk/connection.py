"""One CLI process: its hooks and its frames, handed to the agent that each belongs to."""

from __future__ import annotations

import contextvars
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from claude_agent_sdk import ClaudeAgentOptions, HookMatcher, ResultError

from spanbrake.integrations.claude_agent_sdk.agent import CliAgent
from spanbrake.integrations.claude_agent_sdk.usage import Tally, Transcripts
from spanbrake.integrations.framework import Guard
from spanbrake.runtime import place
from spanbrake.runtime.run import RunState
from spanbrake_exporter.faults import report_fault

type Frame = dict[str, Any]

# A hook may wait for a person. This is 23 days, about the most that the CLI's timers can hold.
_HOOK_TIMEOUT = 2_000_000
_CLOUDS = {"CLAUDE_CODE_USE_BEDROCK": "aws.bedrock", "CLAUDE_CODE_USE_VERTEX": "gcp.vertex_ai"}
_OUTCOMES = {"error_max_turns": "turn_limit", "error_max_budget_usd": "budget"}


class Connection:
    def __init__(self, guard: Guard, options: ClaudeAgentOptions, *, is_one_run: bool) -> None:
        self._guard, self._given, self._is_one_run = guard, options, is_one_run
        self._caller = contextvars.copy_context()
        self._main: CliAgent | None = None
        self._sub_agents: dict[str, CliAgent] = {}
        self._unheard: dict[str | None, RunState] = {}  # stopped runs, by their result's id
        self._ending: str | None = None  # of the run's last result; None while a turn is open
        self._is_closed = False
        self._provider = _provider_of(options)
        self._tally = Tally(is_resumed=bool(options.resume or options.continue_conversation))
        self._transcripts = Transcripts()
        hooks: dict[Any, list[HookMatcher]] = dict(options.hooks or {})
        for event, hook in (
            ("PreToolUse", self._before_tool),
            ("UserPromptSubmit", self._before_request),
            ("PostToolBatch", self._before_request),
        ):
            # Without on_failure, a hook that raises or times out lets the tool run.
            ours = HookMatcher(hooks=[hook], timeout=_HOOK_TIMEOUT, on_failure="block")
            hooks[event] = [*hooks.get(event, ()), ours]
        self.options = replace(
            options, hooks=hooks, include_partial_messages=True, forward_subagent_text=True
        )

    def main(self) -> CliAgent:
        """The main agent. If no run is open, one opens where the last prompt came from."""
        if self._main is None:
            self._main, self._ending = self._caller.run(self._start, self._guard), None
        return self._main

    async def expect_prompt(self) -> None:
        """A prompt starts a run, unless work on the one before is still going on."""
        is_stopped = self._main is not None and self._main.run.root.stop is not None
        if self._ending is not None and (is_stopped or not self._sub_agents):
            await self._end_run(None)
        self._caller = contextvars.copy_context()

    def raise_stop_of(self, result_id: str | None) -> None:
        if (run := self._unheard.pop(result_id, None)) is not None:
            raise run.stop_error()

    async def close(self, error: BaseException | None) -> None:
        """Raises ``Stopped`` if there is a stop that the application has not heard of."""
        self._is_closed = True
        run = None if self._main is None else self._main.run
        is_told_by_result = isinstance(error, ResultError | GeneratorExit) and self._ending
        while self._sub_agents:
            await self._sub_agents.popitem()[1].end(None, "cancelled")
        if run is not None and self._ending is None and run.root.stop is not None:
            self._unheard[None] = run
        await self._end_run(None if is_told_by_result else error)
        if self._unheard and (error is None or isinstance(error, ResultError)):
            self.raise_stop_of(next(iter(self._unheard)))

    async def relay(self, frames: AsyncIterator[Frame]) -> AsyncIterator[Frame]:
        async for frame in frames:
            if self._is_closed:
                return  # the application has left, and the SDK has yet to notice
            is_wanted, inside = True, None
            try:
                is_wanted, inside = self._was_asked_for(frame), self._place_for(frame)
                await self._read(frame)
            except Exception:
                report_fault("read a message of the Claude Agent SDK")
            if self._is_one_run and self._unheard:
                return  # the SDK now shuts the CLI down, with whatever it runs in the background
            if inside is not None:
                # The SDK answers in a new task, which inherits this one's context.
                tokens = place.enter(inside)
                try:
                    yield frame
                finally:
                    place.leave(tokens)
            elif is_wanted:
                yield frame

    async def _before_tool(self, event: Any, *_: object) -> Any:
        agent = self._agent_of(event)
        call = await agent.admit_tool(event["tool_use_id"], event["tool_name"], event["tool_input"])
        answer: dict[str, Any] = {"hookEventName": "PreToolUse"}
        if call.refusal is not None:
            # Saying only that the run is not to continue would still let the tool run.
            answer.update(permissionDecision="deny", permissionDecisionReason=call.refusal)
        elif call.warning is not None:
            answer["additionalContext"] = call.warning
        return {"hookSpecificOutput": answer, **_halt_if_stopped(agent.run)}

    async def _before_request(self, event: Any, *_: object) -> Any:
        agent = self._agent_of(event)
        try:
            self._transcripts.locate(event.get("transcript_path"))
            if "prompt" in event and agent is self._main:
                self._ending = None
            await agent.before_request(event.get("prompt"), event.get("tool_calls", ()))
        except Exception:
            report_fault("check a request of the Claude Agent SDK")
        return _halt_if_stopped(agent.run)

    async def _read(self, frame: Frame) -> None:
        kind = frame.get("type")
        if kind == "stream_event":
            if not frame["event"]["type"].startswith("content_block"):
                await self._agent_of(frame).read_event(frame["event"])
        elif kind == "assistant":
            await self._agent_of(frame).read_blocks(frame)
        elif kind == "user" and self._main is not None:
            self._agent_of(frame).read_results(frame["message"])
        elif kind == "system":
            await self._read_system(frame)
        elif kind == "result":
            await self._read_result(frame)

    async def _read_system(self, frame: Frame) -> None:
        subtype = frame.get("subtype")
        if subtype == "init" and self._main is not None:
            self._main.model = frame.get("model", "").partition("[")[0]  # as in "name[1m]"
        elif subtype == "api_retry":
            self._agent_of(frame).note_retry(frame.get("error_status"), str(frame.get("error")))
        elif subtype == "task_started" and frame.get("task_type") == "local_agent":
            sub_agent = self._sub_agent(frame["task_id"], frame, frame.get("tool_use_id"))
            await sub_agent.before_request(frame.get("prompt"), ())
        elif subtype == "task_notification" and frame.get("task_id") in self._sub_agents:
            outcome = {"failed": "failed", "stopped": "cancelled"}.get(frame.get("status", ""))
            await self._sub_agents[frame["task_id"]].end(None, outcome)
            self._sub_agents.pop(frame["task_id"], None)
        elif frame.get("state") == "idle" and self._ending is not None and not self._is_one_run:
            await self._end_run(None)

    async def _read_result(self, frame: Frame) -> None:
        main = self.main()
        self._ending = _outcome_of(frame)
        if main.run.root.stop is not None:
            self._unheard[frame.get("uuid")] = main.run
        await main.finish_reply()
        if frame.get("structured_output") is not None and not main.run.output_is_set:
            main.run.output = frame["structured_output"]
        if not self._sub_agents:  # else their calls are in its total, and not yet in ours
            for reply in self._tally.unseen(frame.get("modelUsage") or {}):
                main.report_unseen(reply)

    async def _end_run(self, error: BaseException | None) -> None:
        main, self._main = self._main, None
        if main is not None:
            ending, self._ending = self._ending or "cancelled", None
            await main.end(error, None if ending == "completed" else ending)

    def _agent_of(self, source: Frame) -> CliAgent:
        if (agent_id := source.get("agent_id")) is None:
            return self.main()
        return self._sub_agent(agent_id, source, source.get("parent_tool_use_id"))

    def _sub_agent(self, agent_id: str, source: Frame, call_id: str | None) -> CliAgent:
        if agent_id not in self._sub_agents:
            name = source.get("subagent_type") or source.get("agent_type") or "sub-agent"
            tokens = place.enter(self._inside_tool(call_id) or self.main().place)
            try:
                self._sub_agents[agent_id] = self._start(Guard({"name": name}), agent_id)
            finally:
                place.leave(tokens)
        return self._sub_agents[agent_id]

    def _start(self, guard: Guard, agent_id: str | None = None) -> CliAgent:
        transcript = None if agent_id is None else self._transcripts.of(agent_id)
        return CliAgent(guard.invocation("claude"), self._provider, self._tally, transcript)

    def _inside_tool(self, call_id: str | None) -> place.Place | None:
        for agent in (self._main, *self._sub_agents.values()):
            if agent is not None and call_id in agent.tools:
                return agent.tools[call_id].inside()
        return None

    def _place_for(self, frame: Frame) -> place.Place | None:
        """Where the application's tool, hook or permission callback for this frame is to run."""
        if frame.get("type") != "control_request":
            return None
        with suppress(KeyError, TypeError):
            call_id = frame["request"]["message"]["params"]["_meta"]["claudecode/toolUseId"]
            if (inside := self._inside_tool(call_id)) is not None:
                return inside
        return None if self._main is None else self._main.place

    def _was_asked_for(self, frame: Frame) -> bool:
        """The application gets only what its own options would have brought."""
        kind, given = frame.get("type"), self._given
        if kind == "stream_event" or (kind == "system" and frame.get("status") == "requesting"):
            return given.include_partial_messages
        if kind == "assistant" and frame.get("parent_tool_use_id"):
            blocks = frame["message"]["content"]
            return given.forward_subagent_text or any(b["type"] == "tool_use" for b in blocks)
        return True


def _halt_if_stopped(run: RunState) -> dict[str, Any]:
    stop = run.root.stop
    return {} if stop is None else {"continue_": False, "stopReason": stop.reason}


def _outcome_of(result: Frame) -> str:
    if str(result.get("terminal_reason")).startswith("aborted"):
        return "cancelled"
    return _OUTCOMES.get(result.get("subtype", "")) or (
        "failed" if result.get("is_error") else "completed"
    )


def _provider_of(options: ClaudeAgentOptions) -> str:
    variables = {**os.environ, **options.env}
    for name, provider in _CLOUDS.items():
        if variables.get(name, "").strip().lower() in ("1", "true", "yes", "on"):
            return provider
    return "anthropic"
