"""One way to pause for a person, used by escalation and by tools that need approval."""

from spanbrake.approvals.api import Approvals, decide, lookup, pending, set_default
from spanbrake.approvals.channels import Apprise, Channel, Inbox, Webhook
from spanbrake.approvals.records import (
    Decision,
    Question,
    Receipt,
    Request,
    StoreError,
    UnknownRequest,
)
from spanbrake.approvals.terminal import Terminal

__all__ = [
    "Apprise",
    "Approvals",
    "Channel",
    "Decision",
    "Inbox",
    "Question",
    "Receipt",
    "Request",
    "StoreError",
    "Terminal",
    "UnknownRequest",
    "Webhook",
    "decide",
    "lookup",
    "pending",
    "set_default",
]
