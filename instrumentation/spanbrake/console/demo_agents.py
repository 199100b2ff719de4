"""The demo's application: three agents of a made-up shop, written as a user would write them."""

import itertools
import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from inspect import signature
from typing import Any

import anthropic

import spanbrake

MODEL, SMALL_MODEL = "claude-sonnet-5-6", "claude-haiku-5-5"
SUPPORT = "You help a shop's customers. Look up their orders, and ask the policy expert on returns."
POLICY = "You know the shop's policies. Read the policy, then answer in a sentence."
RESEARCH = "You find manuals. Repeat the same search until it finds one: the index may be slow."
BILLING = "You handle refunds. Fetch the invoice and the exchange rate, then refund in US dollars."
BUDGET_USD = 0.25
_MOST_TURNS = 12  # holds even where an operator has turned every stop off


class Shop:
    def __init__(self, client: anthropic.Anthropic) -> None:
        self._client = client

    def answer_a_customer(self) -> None:
        """A healthy run, with a sub-agent and one needlessly large result."""

        @spanbrake.tool(idempotent=True)
        def find_customer(email: str) -> str:
            """Find a customer by email address."""
            time.sleep(0.03)
            return json.dumps({"customer_id": "c-7", "email": email, "since": 2021})

        @spanbrake.tool(idempotent=True)
        def fetch_orders(customer_id: str) -> str:
            """List a customer's orders, newest first."""
            time.sleep(0.2)
            order = {"customer_id": customer_id, "item": "kettle", "status": "delivered"}
            return json.dumps([{"id": 1042 - n, "days_ago": 9 + n, **order} for n in range(430)])

        @spanbrake.tool(idempotent=True)
        def read_policy(topic: str) -> str:
            """Read the shop's policy on a topic."""
            time.sleep(0.02)
            return f"Policy on {topic}: unused goods may be returned within 30 days of delivery."

        @spanbrake.tool
        def ask_policy_expert(question: str) -> str:
            """Ask a colleague about the shop's policies."""
            return self._work("policy-expert", POLICY, question, [read_policy], model=SMALL_MODEL)

        goal = "I am dana@example.com. Can I still return my last order?"
        self._work("support", SUPPORT, goal, [find_customer, fetch_orders, ask_policy_expert])

    def search_in_circles(self) -> None:
        """A run that repeats itself, is warned, goes on and is stopped."""

        @spanbrake.tool(idempotent=True)
        def search_manuals(query: str) -> str:
            """Search the product manuals."""
            time.sleep(0.03)
            return f"No manual matches {query!r}."

        self._work("researcher", RESEARCH, "Find the manual of the K-200 kettle.", [search_manuals])

    def refund_an_order(self) -> None:
        """A run that needs a retry, a fallback and an approval."""
        attempts = itertools.count()

        @spanbrake.tool(idempotent=True)
        def fetch_invoice(order_id: str) -> str:
            """Fetch the invoice of an order."""
            time.sleep(0.04)
            if next(attempts) == 0:
                raise TimeoutError("the invoice service did not answer")
            return json.dumps({"order_id": order_id, "total": 45, "currency": "EUR"})

        def yesterdays_rate(currency: str) -> str:
            return f"1 {currency} was 1.10 USD yesterday."

        @spanbrake.tool(idempotent=True, fallback=yesterdays_rate)
        def exchange_rate(currency: str) -> str:
            """Get a currency's rate to the US dollar."""
            time.sleep(0.02)
            raise ConnectionError("the rate service is down")

        @spanbrake.tool(approval=["order_id", "amount_usd"])
        def issue_refund(order_id: str, amount_usd: float) -> str:
            """Refund an order."""
            time.sleep(0.03)
            return f"Refunded ${amount_usd:.2f} for order {order_id}."

        self._work(
            "billing",
            BILLING,
            "Refund order 1042.",
            [fetch_invoice, exchange_rate, issue_refund],
            recovery=spanbrake.Recovery(retries=1, first_delay=0.15),
            approvals=spanbrake.Approvals([_stand_in_for_a_person], timeout=30),
        )

    def _work(
        self,
        name: str,
        system: str,
        goal: str,
        tools: Sequence[Callable[..., str]],
        *,
        model: str = MODEL,
        **rules: Any,
    ) -> str:
        messages: list[Any] = [{"role": "user", "content": goal}]
        scope = spanbrake.agent(name, goal=goal, version="1.0", budget_usd=BUDGET_USD, **rules)
        with suppress(spanbrake.Stopped), scope as run:
            for _ in range(_MOST_TURNS):
                with self._client.messages.stream(
                    model=model,
                    max_tokens=1024,
                    system=system,
                    tools=[_definition(tool) for tool in tools],
                    messages=messages,
                    extra_body={"cache_control": {"type": "ephemeral"}},
                ) as stream:
                    reply = stream.get_final_message()
                if reply.stop_reason != "tool_use":
                    return "".join(block.text for block in reply.content if block.type == "text")
                messages.append({"role": "assistant", "content": reply.content})
                messages.append({"role": "user", "content": run.execute(reply, tools)})
        return "No answer."


def _stand_in_for_a_person(request: object) -> str:
    time.sleep(0.4)
    return "approve"


def _definition(tool: Callable[..., str]) -> Any:
    types = {
        name: {"type": "number" if parameter.annotation is float else "string"}
        for name, parameter in signature(tool).parameters.items()
    }
    schema = {"type": "object", "properties": types, "required": list(types)}
    return {"name": tool.__name__, "description": tool.__doc__, "input_schema": schema}
