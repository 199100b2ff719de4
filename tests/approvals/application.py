"""A service that pays invoices, as a user would write it. It saves its state and can be restarted.

Arguments: a folder for its state, and the URL that is told of requests.
"""

import json
import os
import signal
import sys
from pathlib import Path

import anthropic

import spanbrake
from spanbrake.approvals import Webhook

folder, hook = Path(sys.argv[1]), sys.argv[2]
saved = folder / "conversation.json"
spanbrake.instrument(approvals=spanbrake.Approvals([Webhook(hook, os.environ["SECRET"])]))


def note(effect):
    with (folder / "effects").open("a") as effects:
        effects.write(f"{effect}\n")


@spanbrake.tool(approval=["amount"])
def pay(amount: int, memo: str) -> str:
    note(f"paid {amount}")
    if os.environ.get("CRASH_AFTER_PAYING"):
        os.kill(os.getpid(), signal.SIGKILL)
    return f"paid, with the memo {memo}"


@spanbrake.tool
def send(text: str) -> str:
    note("sent")
    return "sent"


@spanbrake.tool(idempotent=True)
def read(path: str) -> str:
    raise PermissionError(f"may not read {path}")


state = {"run": None, "messages": [{"role": "user", "content": "Pay the MARKER invoice."}]}
if saved.exists():
    state = json.loads(saved.read_text())
messages, client = state["messages"], anthropic.Anthropic()

with spanbrake.agent("billing", escalate=True, resume=state["run"]) as run:
    while True:
        if messages[-1]["role"] == "user":
            reply = client.messages.create(
                model="claude-haiku-4-5", max_tokens=100, messages=messages
            )
            if reply.stop_reason != "tool_use":
                break
            messages.append({"role": "assistant", "content": reply.to_dict()["content"]})
            saved.write_text(json.dumps({"run": run.id, "messages": messages}))
        messages.append({"role": "user", "content": run.execute(messages[-1], [pay, send, read])})

print(run.outcome)
