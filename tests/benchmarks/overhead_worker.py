"""Measures one library, inside its environment, for overhead.py: a JSON line in, a JSON line out.

Before the library is imported, the process forks a twin that stays bare. Both then do the same
work on the same core, taking turns every few milliseconds, so that whatever slows the machine
slows both. The difference of their process CPU times is what the library adds.
"""

import cProfile
import gc
import itertools
import json
import os
import pickle
import sys
import time
from pathlib import Path

import anthropic
import httpx2
from peers import LIBRARIES, Bare, Settings

TOOL_CALLS_IN_A_RUN = 50


class Application:
    """The workloads. The client's transport answers from memory, so no server's time is counted."""

    def __init__(self, library, material, pause):
        self.library, self.material, self.pause = library, material, pause
        self.numbers = itertools.count()
        self.next_reply = ()
        self.client = anthropic.Anthropic(
            api_key="dummy",
            base_url="http://127.0.0.1",
            http_client=httpx2.Client(transport=httpx2.MockTransport(self._answer)),
            **library.client_options(),
        )
        self.decorate = library.tool or (lambda function: function)

    def _answer(self, request):
        first, *rest = self.next_reply
        chunks = [first.replace(b"NUMBER", b"%d" % next(self.numbers)), *rest]
        kind = "text/event-stream" if rest else "application/json"
        return httpx2.Response(200, headers={"content-type": kind}, content=iter(chunks))

    def _ask(self, send, reply, count, between_pauses):
        self.next_reply = self.material[reply]
        for number in range(count):
            messages = [{"role": "user", "content": f"What is {number} plus two?"}]
            send(self.client, model=self.material["model"], max_tokens=256, messages=messages)
            if number % between_pauses == 0:
                self.pause()

    def call(self, count):
        self._ask(self.library.create, "answer", count, 25)

    def events(self, count):
        self._ask(self.library.read_events, "stream", count, 1)

    def text(self, count):
        self._ask(self.library.read_text, "stream", count, 1)

    def tool(self, count):
        @self.decorate
        def look_up(order: int, field: str) -> str:
            return f"The {field} of order {order} is on file"

        for _ in range(count // TOOL_CALLS_IN_A_RUN):
            with self.library.run():
                for number in range(TOOL_CALLS_IN_A_RUN):
                    look_up(order=number, field="status")

    def run(self, turns, decorate=lambda function: function):
        material = self.material

        @decorate
        def read_page(page: int, topic: str) -> str:
            return material["pages"][page]

        request = {key: material[key] for key in ("model", "system", "tools")}
        messages = [{"role": "user", "content": "Read the manual and sum it up."}]
        with self.library.run():
            for turn in range(turns):
                last = turn == turns - 1
                self.next_reply = material["answer"] if last else material["turns"][turn]
                reply = self.library.create(
                    self.client, **request, max_tokens=1024, messages=messages
                )
                results = [
                    {
                        "type": "tool_result",
                        "tool_use_id": use.id,
                        "content": read_page(**use.input),
                    }
                    for use in reply.content
                    if use.type == "tool_use"
                ]
                messages.append({"role": "assistant", "content": reply.content})
                messages.append({"role": "user", "content": results})
                if turn % 5 == 0:
                    self.pause()

    def run_with_tools(self, turns):
        self.run(turns, self.decorate)

    def seconds(self, kind, size):
        gc.collect()
        gc.freeze()  # or one full collection of the imported modules would swamp a small figure
        start = time.process_time()
        getattr(self, kind)(size)
        self.library.flush()
        return time.process_time() - start


class Partner:
    """The other process of the pair. Only one of the two runs at a time."""

    def __init__(self, receive, send):
        self._receive = os.fdopen(receive, "rb")
        self._send = os.fdopen(send, "wb", buffering=0)
        self.last_message = None

    def wait(self):
        self.last_message = pickle.load(self._receive)

    def hand_over(self, message=None):
        self._send.write(pickle.dumps(message))
        self.wait()


def fork_twin(material):
    down, up = os.pipe(), os.pipe()
    if os.fork():
        os.close(down[0])
        os.close(up[1])
        return Partner(up[0], down[1])
    os.close(down[1])
    partner = Partner(down[0], up[1])
    application = Application(Bare(Settings()), material, partner.hand_over)
    try:
        partner.wait()
        while True:
            partner.hand_over(application.seconds(*partner.last_message))
    except EOFError:
        os._exit(0)


def serve(name, settings, material):
    # Load what the client imports lazily, so that both processes share it.
    Application(Bare(Settings()), material, lambda: None).run(2)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    twin = fork_twin(material)
    application = Application(LIBRARIES[name](settings), material, twin.hand_over)
    for line in sys.stdin:
        job = json.loads(line)
        work = job["kind"], job["size"]
        twin.hand_over(work)  # the twin keeps one step ahead, and answers our last with its time
        if job["profile"]:
            with cProfile.Profile() as profile:
                seconds = application.seconds(*work)
            profile.dump_stats(job["profile"])
        else:
            seconds = application.seconds(*work)
        bare = twin.last_message
        print(json.dumps({"added": seconds - bare, "bare": bare}), flush=True)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def set_up(name, settings, material):
    """What importing and starting the library adds to a process that already uses the client."""
    Application(Bare(Settings()), material, lambda: None).call(1)
    start, memory = time.process_time(), resident_bytes()
    library = LIBRARIES[name](settings)
    result = {"added": time.process_time() - start, "memory": resident_bytes() - memory}
    Application(library, material, lambda: None).call(1)
    library.flush()
    result |= {"first": time.process_time() - start, "first_memory": resident_bytes() - memory}
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    mode, name, settings, material = sys.argv[1:]
    {"serve": serve, "set-up": set_up}[mode](
        name, Settings(**json.loads(settings)), pickle.loads(Path(material).read_bytes())
    )
