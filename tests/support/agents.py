"""The ways in which people write an agent's loop, and scripts for the model."""

import itertools
import subprocess
import sys
import textwrap

import anthropic
import pytest

from spanbrake.testing import Reply, ToolCall
from support.tools import clean_env

MODEL = "claude-sonnet-5-6"  # dollars a million tokens: 2 in, 10 out, 0.1 read, 2.5 and 4 written
USAGE = {"input_tokens": 1000, "output_tokens": 100}
COST = 0.003
HELLO = [{"role": "user", "content": "Hello"}]
REQUEST = {"model": MODEL, "max_tokens": 100, "messages": HELLO}
HAS_OWN_TRACING = int(anthropic.__version__.split(".")[0]) >= 2
needs_new_sdk = pytest.mark.skipif(not HAS_OWN_TRACING, reason="anthropic 0.x lacks this")


def calls(tool, usage=USAGE, **arguments):
    return Reply(ToolCall(tool, arguments), usage=usage)


def says(text="Done."):
    return Reply(text, usage=USAGE)


def repeating(tool, times=12, **arguments):
    return [*(calls(tool, **arguments) for _ in range(times)), says()]


def _by_hand(client, answer, messages):
    for _ in itertools.repeat(None, 200):
        reply = client.messages.create(**{**REQUEST, "messages": messages})
        messages.append({"role": "assistant", "content": reply.content})
        if reply.stop_reason != "tool_use":
            return messages
        messages.append({"role": "user", "content": answer(reply)})
    raise AssertionError("the agent never finished")


def with_execute(client, run, tools, messages=None):
    return _by_hand(client, lambda reply: run.execute(reply, tools), messages or list(HELLO))


def with_direct_calls(client, run, tools, messages=None):
    by_name = {tool.__name__: tool for tool in tools}

    def answer(reply):
        return [
            {
                "type": "tool_result",
                "tool_use_id": use.id,
                "content": by_name[use.name](**use.input),
            }
            for use in reply.content
            if use.type == "tool_use"
        ]

    return _by_hand(client, answer, messages or list(HELLO))


def with_undecorated_tools(client, run, tools, messages=None):
    bare = [getattr(tool, "__wrapped__", tool) for tool in tools]
    return with_direct_calls(client, run, bare, messages)


def with_runner(client, run, tools, **options):
    runnable = [anthropic.beta_tool(tool) for tool in tools]
    return client.beta.messages.tool_runner(**REQUEST, tools=runnable, **options).until_done()


def with_runner_and_undecorated_tools(client, run, tools):
    return with_runner(client, run, [tool.__wrapped__ for tool in tools])


def with_streaming_runner(client, run, tools):
    return with_runner(client, run, tools, stream=True)


STYLES = [
    with_execute,
    with_direct_calls,
    with_undecorated_tools,
    with_runner,
    with_runner_and_undecorated_tools,
    with_streaming_runner,
]


def results_sent(request):
    """The tool results in a request's last message."""
    return [b for b in request["messages"][-1]["content"] if b["type"] == "tool_result"]


def total(spans, key):
    return sum(span.attributes.get(key, 0) for span in spans)


def run_program(source, *, command=(), **variables):
    """Run Python source in a clean process, for what can be set only once in one."""
    done = subprocess.run(
        [*command, sys.executable, "-c", textwrap.dedent(source)],
        env=clean_env(**variables),
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    return done
