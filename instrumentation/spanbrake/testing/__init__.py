"""A scripted Messages API on loopback, and span capture, for testing agents without a key."""

from spanbrake.testing.replies import ApiError, Disconnect, Events, Reply, ToolCall
from spanbrake.testing.server import ScriptedServer
from spanbrake.testing.spans import CapturedSpans, capture_spans

__all__ = [
    "ApiError",
    "CapturedSpans",
    "Disconnect",
    "Events",
    "Reply",
    "ScriptedServer",
    "ToolCall",
    "capture_spans",
]
