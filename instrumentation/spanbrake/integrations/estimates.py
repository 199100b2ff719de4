"""Usage for a reply that reports none. It was billed all the same, and must count in a budget."""

from __future__ import annotations

import math
import re
from dataclasses import replace

import orjson

from spanbrake.runtime.exchange import Reply
from spanbrake.runtime.intake import size_of
from spanbrake.tracing.usage import Usage
from spanbrake_exporter.content import to_text

_BYTES_PER_TOKEN = 4
_BASE64 = re.compile(r"(?:data:[^,]{0,200},)?[A-Za-z0-9+/_-]{1000}")


def lacks_usage(reply: Reply) -> bool:
    """Frameworks and gateways put zeros where a provider reported nothing."""
    return reply.usage is None or (reply.usage.billed and not reply.usage.input)


def estimate_usage(reply: Reply, prompt: object, answer: object) -> Usage:
    """Give the reply a usage from the text in its prompt and answer, whatever their form."""
    known = reply.usage or Usage()
    usage = replace(known, input=_tokens(prompt), output=known.output or _tokens(answer))
    reply.usage, reply.is_estimated = usage, True
    return usage


def _tokens(value: object) -> int:
    return math.ceil(_text_size(value) / _BYTES_PER_TOKEN)


def _text_size(value: object) -> int:
    if isinstance(value, str):
        # An image is not billed by the size of its encoding.
        return 0 if _BASE64.match(value) else size_of(value)
    if isinstance(value, dict):
        return sum(_text_size(key) + size for key, v in value.items() if (size := _text_size(v)))
    if isinstance(value, list | tuple):
        return sum(map(_text_size, value))
    if value is None or isinstance(value, bool):
        return 0
    if isinstance(value, int | float):
        return _BYTES_PER_TOKEN
    return _text_size(orjson.loads(to_text([value])))
