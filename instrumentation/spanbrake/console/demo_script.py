"""What the model says in the demo, with token counts as if the prompt cache were on."""

import json
from typing import Any

from spanbrake.console.demo_agents import BILLING, POLICY, RESEARCH, SUPPORT
from spanbrake.testing import Reply, ToolCall

_SHORTEST_CACHED = 1024  # tokens
_TOOL_USE_TOKENS = 350  # the API's own instructions on tools
# Each agent's replies, by its system prompt. The last is repeated for as long as it is asked.
_REPLIES: dict[str, list[list[str | ToolCall]]] = {
    SUPPORT: [
        ["Let me find your account.", ToolCall("find_customer", {"email": "dana@example.com"})],
        [ToolCall("fetch_orders", {"customer_id": "c-7"})],
        [
            "Your last order arrived 9 days ago. I will check the policy.",
            ToolCall("ask_policy_expert", {"question": "Can a kettle go back after 9 days?"}),
        ],
        ["Yes. Order 1042 arrived 9 days ago, so you have 21 days left to return it unused."],
    ],
    POLICY: [
        [ToolCall("read_policy", {"topic": "returns"})],
        ["Yes, if it is unused: returns are open for 30 days."],
    ],
    RESEARCH: [["I will search the manuals.", ToolCall("search_manuals", {"query": "K-200"})]],
    BILLING: [
        [ToolCall("fetch_invoice", {"order_id": "1042"})],
        [ToolCall("exchange_rate", {"currency": "EUR"})],
        [ToolCall("issue_refund", {"order_id": "1042", "amount_usd": 49.5})],
        ["I refunded $49.50 for order 1042, at yesterday's exchange rate."],
    ],
}


def reply_to(request: dict[str, Any]) -> Reply:
    replies, messages = _REPLIES[request["system"]], request["messages"]
    content = replies[min(len(messages) // 2, len(replies) - 1)]

    def tokens(history: list[Any]) -> int:
        return (
            _TOOL_USE_TOKENS + len(json.dumps([request["system"], request["tools"], history])) // 4
        )

    now, before = tokens(messages), tokens(messages[:-2])
    usage = {"input_tokens": now}
    if now >= _SHORTEST_CACHED:
        read = before if before >= _SHORTEST_CACHED else 0
        usage = {
            "input_tokens": 0,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": now - read,
        }
    return Reply(*content, usage=usage, delay=0.05, chunk_delay=0.004)
