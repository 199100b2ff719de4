"""Warnings for results that the application hands to the model itself, by tool call id.

They outlive their run. A chat goes on in later runs, and a warning that fell out of its history
would change the prefix and break the prompt cache.
"""

from __future__ import annotations

from collections import OrderedDict

_MOST = 10_000
by_call_id: OrderedDict[str, str] = OrderedDict()


def remember(call_id: str, text: str) -> None:
    by_call_id[call_id] = text
    if len(by_call_id) > _MOST:
        by_call_id.popitem(last=False)


def forget() -> None:
    by_call_id.clear()
