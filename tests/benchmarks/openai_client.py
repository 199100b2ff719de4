"""What spanbrake adds to a call of the plain openai client, by the length of its history.

    python tests/benchmarks/openai_client.py

The reply comes from memory. Each run is played bare and then guarded and traced, in turn, and the
figure is the median difference in CPU time.
"""

import gc
import statistics
import sys
from contextlib import nullcontext
from pathlib import Path
from time import process_time

import httpx2
import openai

import spanbrake
from spanbrake.testing import Reply, ToolCall, capture_spans, wire

sys.path[0] = str(Path(__file__).parents[1])

from support import openai_server  # noqa: E402

RESULT = "An article about it. " * 50


def replies(api, turns, stream):
    for turn in range(turns):
        reply = Reply("word " * 100, ToolCall("search", {"query": f"topic{turn}"}, f"call_{turn}"))
        message = wire.message_body(reply, {"model": "gpt-5"})
        if api == "chat":
            whole = openai_server.completion(message)
            events = openai_server.chunks(whole, 5, with_usage=True)
        else:
            whole = openai_server.response(message)
            events = openai_server.response_events(whole, 5)
        yield openai_server.stream(events).chunks if stream else [wire.encode(whole)]


def play(api, turns, stream, *, is_guarded):
    bodies = iter(list(replies(api, turns, stream)))
    headers = {"content-type": "application/json"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=iter(next(bodies)))
    )
    client = openai.OpenAI(
        base_url="http://127.0.0.1", api_key="dummy", http_client=httpx2.Client(transport=transport)
    )
    create = client.chat.completions.create if api == "chat" else client.responses.create
    history = [{"role": "user", "content": "Find it."}]
    with capture_spans() as captured:
        if is_guarded:
            spanbrake.instrument(tracer_provider=captured.provider)
        gc.collect()
        gc.freeze()
        began = process_time()
        with spanbrake.agent("a", budget_usd=1000) if is_guarded else nullcontext():
            for turn in range(turns):
                given = {"messages" if api == "chat" else "input": history}
                reply = create(model="gpt-5", stream=stream, **given)
                if stream:
                    list(reply)
                history += exchange(api, turn)
        seconds = process_time() - began
        spanbrake.shutdown()
    assert len(captured.tools) == (turns - 1 if is_guarded else 0)
    return seconds * 1000 / turns


def exchange(api, turn):
    id, function = f"call_{turn}", {"name": "search", "arguments": f'{{"query": "topic{turn}"}}'}
    said, result = {"role": "assistant", "content": "word " * 100}, f"{RESULT} topic{turn}"
    if api == "chat":
        call = {"id": id, "type": "function", "function": function}
        return [
            {**said, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": result},
        ]
    return [
        said,
        {"type": "function_call", "call_id": id, **function},
        {"type": "function_call_output", "call_id": id, "output": result},
    ]


def main():
    print("| API | Turns | Stream | Bare, ms a call | Added, ms | Added |")
    for api in ("chat", "responses"):
        for turns, stream, rounds in ((5, False, 41), (5, True, 21), (50, False, 5)):
            pairs = [
                [play(api, turns, stream, is_guarded=guarded) for guarded in (False, True)]
                for _ in range(rounds + 1)
            ][1:]  # the first round warms up
            bare = statistics.median(pair[0] for pair in pairs)
            added = statistics.median(pair[1] - pair[0] for pair in pairs)
            print(f"| {api} | {turns} | {stream} | {bare:.2f} | {added:.2f} | {added / bare:.0%} |")


if __name__ == "__main__":
    main()
