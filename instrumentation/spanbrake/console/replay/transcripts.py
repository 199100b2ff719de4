"""Runs from Anthropic message lists, and from the plain format of one run to a line."""

from typing import Any

from spanbrake.console.replay.runs import HumanMessage, ModelCall, Run, ToolCall


def from_steps(record: dict[str, Any], default_id: str) -> Run:
    success = record.get("success")
    if not isinstance(success, bool | None):
        raise ValueError('"success" must be true, false or null')
    if not isinstance(record["steps"], list):
        raise ValueError('"steps" must be a list')
    run = Run(str(record.get("id", default_id)), success=success)
    turn = None
    for number, step in enumerate(record["steps"], 1):
        if not isinstance(step, dict) or not isinstance(step.get("tool"), str):
            raise ValueError(f'step {number} must be an object with a "tool" name')
        if _flag(step, "user_turn", f"step {number}"):
            run.events.append(HumanMessage())
        if turn is None or step.get("turn") != turn:
            run.events.append(ModelCall())
        turn = step.get("turn")
        is_error = _flag(step, "is_error", f"step {number}")
        comparable = "args" in step and "result" in step
        run.events.append(
            ToolCall(step["tool"], step.get("args"), step.get("result"), is_error, comparable)
        )
    return run


def from_messages(messages: object, run_id: str) -> Run:
    if not isinstance(messages, list):
        raise ValueError('"messages" must be a list')
    run = Run(run_id)
    waiting: dict[str, tuple[int, dict[str, Any]]] = {}  # each tool_use, and its place in the run
    for number, message in enumerate(messages, 1):
        role, blocks = _role(message, number), _blocks(message, number)
        if role == "assistant":
            uses = [block for block in blocks if block.get("type") == "tool_use"]
            text = "".join(str(block["text"]) for block in blocks if "text" in block)
            run.events.append(ModelCall(reply=None if uses or not text else text))
            for use in uses:
                if not isinstance(use.get("name"), str):
                    raise ValueError(f'message {number} has a tool_use block with no "name"')
                waiting[str(use.get("id"))] = len(run.events), use
                run.events.append(ToolCall(use["name"], comparable=False))
        elif role == "user":
            results = [block for block in blocks if block.get("type") == "tool_result"]
            if not results:
                run.events.append(HumanMessage())
            for result in results:
                if found := waiting.pop(str(result.get("tool_use_id")), None):
                    place, use = found
                    run.events[place] = ToolCall(
                        use["name"],
                        use.get("input"),
                        result.get("content", ""),
                        _flag(result, "is_error", f"message {number}"),
                        "input" in use,
                    )
    return run


def _role(message: object, number: int) -> str:
    if isinstance(message, dict) and not message.get("tool_calls"):
        role = str(message.get("role")).strip().lower()
        if role in ("user", "assistant", "system"):
            return role
    raise ValueError(
        f"message {number} is not in Anthropic's format: a user or assistant role, with tool "
        "calls as content blocks"
    )


def _blocks(message: dict[str, Any], number: int) -> list[dict[str, Any]]:
    content = message.get("content")
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list) or not all(isinstance(block, dict) for block in content):
        raise ValueError(f'the "content" of message {number} must be text or a list of blocks')
    return content


def _flag(record: dict[str, Any], name: str, where: str) -> bool:
    value = record.get(name)
    if value not in (None, True, False):
        raise ValueError(f'"{name}" in {where} must be true or false, not {value!r:.40}')
    return bool(value)
