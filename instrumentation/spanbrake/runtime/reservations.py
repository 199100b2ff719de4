"""Keep model calls that run side by side from overspending a budget between them."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from functools import partial
from time import monotonic

from spanbrake.guard.budget import Hold, Spent
from spanbrake.runtime.conversation import Conversation
from spanbrake.runtime.exchange import Request
from spanbrake.runtime.intake import size_of
from spanbrake.runtime.run import RunState
from spanbrake.runtime.steps import Steps, current_task, sleep
from spanbrake.tracing.usage import Usage

_LONGEST_WAIT_FOR_BUDGET = 600.0  # the SDKs' own timeout for a request
_LONGEST_WAIT_FOR_A_PARENT = 1.0
_UNSTATED_MAX_TOKENS = 32_000

# The keys of the holds that this code, or the code that started its task or thread, has taken.
_inherited: ContextVar[frozenset[object]] = ContextVar("spanbrake.holds", default=frozenset())


def reserve(
    run: RunState, request: Request, conversation: Conversation | None
) -> Steps[tuple[Hold | None, int]]:
    """A hold on the budgets and the call's turn, or no hold if the run is stopped instead.

    It waits while the calls in flight could use up a budget, which they seldom do.
    """
    is_known = request.model_is_alias or can_price(run, request.provider, request.model)
    unpriced = None if is_known else request.model
    hold = Hold(partial(_most, run, request, conversation), threading.get_ident(), current_task())
    inherited, began, delay = _inherited.get(), monotonic(), 0.002
    while run.root.stop is None:
        waited = monotonic() - began
        with run.lock:
            spent = run.check_budget(model_call=True, unpriced_model=unpriced)
            full = [ledger for ledger, hard in run.limited if hard and ledger.is_reserved()]
            ahead = {other for ledger in full for other in ledger.holds}
            is_stuck = all(_waits_on(hold, other, request.is_async) for other in ahead)
            # A stream that this very code holds open cannot end while we wait, and perhaps nor
            # can one that the code which started us holds. One is let pass, since a tool may call
            # a model in the middle of a reply.
            may_be_stuck = waited > _LONGEST_WAIT_FOR_A_PARENT and all(
                other.key in inherited for other in ahead
            )
            if spent is None and len(ahead) <= 1 and (is_stuck or may_be_stuck):
                _take(run, hold, inherited)
                return hold, run.count_turn()
        if spent is None and (is_stuck or waited > _LONGEST_WAIT_FOR_BUDGET):
            spent = Spent("reserved", "Replies that are still unread could use up the budget.")
        if spent is not None:
            run.halt_for_budget(spent, conversation=conversation)
        else:
            yield sleep(delay := min(delay * 2, 0.1))
    return None, 0


def release(run: RunState, hold: Hold) -> None:
    with run.lock:
        for ledger, _ in run.limited:
            ledger.holds = tuple(other for other in ledger.holds if other is not hold)


def can_price(run: RunState, provider: str | None, model: str) -> bool:
    """Whether the model has a price, or else no budget depends on one."""
    if all(ledger.limits and ledger.limits.budget_usd is None for ledger, _ in run.limited):
        return True
    return run.recorder.prices.knows(provider, model)


def _take(run: RunState, hold: Hold, inherited: frozenset[object]) -> None:
    keys = {hold.key}
    for ledger, _ in run.limited:
        keys.update(other.key for other in ledger.holds if other.key in inherited)
        ledger.holds += (hold,)
    _inherited.set(frozenset(keys))


def _most(run: RunState, request: Request, conversation: Conversation | None) -> tuple[float, int]:
    """The dollars and tokens that a request can use."""
    # A token is seldom under three bytes. The margin covers the prompt that tools add.
    tokens_in = size_of([request.system, request.tools, list(request.messages)]) // 2 + 1000
    if request.continues is not None and conversation is not None:
        tokens_in += conversation.context_tokens
    usage = Usage(tokens_in, request.max_tokens or _UNSTATED_MAX_TOKENS, 0, tokens_in)
    cost = run.recorder.prices.cost(request.provider, request.model, usage)
    return 0.0 if cost is None else cost.total, usage.input + usage.output


def _waits_on(waiter: Hold, holder: Hold, is_async: bool) -> bool:
    """Whether the holder cannot go on while the waiter waits."""
    return waiter.task is holder.task if is_async else waiter.thread == holder.thread
