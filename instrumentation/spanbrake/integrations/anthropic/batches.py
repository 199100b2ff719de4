"""A batch's results: one model span for each, at the batch price, when it is first read."""

from __future__ import annotations

from collections import OrderedDict

from spanbrake.integrations.anthropic.messages import read_reply
from spanbrake.integrations.body import Body, parse_json
from spanbrake.runtime.exchange import Request
from spanbrake.runtime.model_call import ModelCall
from spanbrake.runtime.place import propagate
from spanbrake_exporter.faults import report_fault

_MOST_REMEMBERED = 200_000  # two batches of the largest size
_seen: OrderedDict[int, None] = OrderedDict()


class BatchResults(Body):
    """Takes the lines one at a time, since a batch's results can be hundreds of megabytes."""

    def __init__(self, provider: str) -> None:
        super().__init__(lambda _: self._record(b"".join(self.chunks)))
        self._provider = provider
        self._record = propagate(self._record_line)
        self.add = self._split

    def _split(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(self.chunks).split(b"\n")
            self.chunks = [rest]
            for line in lines:
                self._record(line)

    def _record_line(self, line: bytes) -> None:
        try:
            message = ((parse_json(line) or {}).get("result") or {}).get("message")
            if not message or (key := hash(message.get("id"))) in _seen:
                return  # not billed, or read before
            _seen[key] = None
            if len(_seen) > _MOST_REMEMBERED:
                _seen.popitem(last=False)
            reply = read_reply(message)
            if reply.usage is not None:
                reply.usage.batch = True
            ModelCall(Request(self._provider, reply.model or "")).report(reply)
        except Exception:
            report_fault("record a batch result")
