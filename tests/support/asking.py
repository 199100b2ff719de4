"""What the approvals tests share: a question, a run that waits, and a receiver of notifications."""

import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from spanbrake.approvals import Question
from support.tools import clean_env

PATIENCE = 60
SECRET = "whsec_c3BhbmJyYWtlIHRlc3RzIG9ubHkgMDEyMzQ1Njc4OQ=="


def question(**changes):
    fields = {
        "kind": "approval",
        "run_id": "run-1",
        "trace_id": 2**127 + 1,
        "span_id": 2**63 + 2,
        "agent": "billing",
        "tool": "pay",
        "turn": 3,
        "cost_usd": 0.25,
        "call_key": b"pay 5 to ann",
        "shown": {"amount": 5},
    }
    return Question(**{**fields, **changes})


def in_thread(function, *args):
    future = Future()
    threading.Thread(target=lambda: future.set_result(function(*args)), daemon=True).start()
    return future


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def cli(*words, **variables):
    command = [sys.executable, "-m", "spanbrake", "approvals", *words]
    return subprocess.run(command, env=clean_env(**variables), capture_output=True, text=True)


class Person(queue.Queue):
    """A channel that keeps what it is sent."""

    def __call__(self, request):
        self.put(request)

    def next(self):
        return self.get(timeout=PATIENCE)


class Receiver(ThreadingHTTPServer):
    """Keeps the headers and body of each request. Answers with ``statuses``, then with 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts, self.statuses = [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.posts.append(({k.lower(): v for k, v in self.headers.items()}, body))
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("retry-after", "0.01")
        self.send_header("location", "/login")
        self.send_header("content-length", "0")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass
