"""Prices in the form that a call is multiplied by, and the rules that no price list holds."""

import re
from typing import NamedTuple

# From https://platform.claude.com/docs/en/about-claude/pricing. Both factors apply to every kind
# of token, and neither to server tools.
BATCH_FACTOR = 0.5
REGION_FACTOR = 1.1
WEB_SEARCH_USD = 0.01

# What may follow a model's name without making it another model.
VERSION_SUFFIX = re.compile(
    r"""(?:
        [-@] (?: \d{8} | \d{4}-\d\d-\d\d | \d\d-(?:\d\d|\d{4}) | \d{4} | 0\d\d )  # dates, revisions
      | [-@] (?: v\d+ | latest | default | preview | instruct )
      | : \d+k?                                                   # Bedrock: -v1:0, -v1:0:200k
      | \[1m\]                                                    # Claude Code's long context
    ){1,4}$""",
    re.VERBOSE,
)


class Rates(NamedTuple):
    """USD for one of each."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    reasoning: float
    web_search: float
    request: float


# The rates that apply above each number of input tokens, highest first, down to -1.
type Tiers = tuple[tuple[int, Rates], ...]


def per_token(
    factor: float,
    *,
    input: float,
    output: float,
    cache_read: float | None,
    cache_write: float | None,
    cache_write_1h: float | None,
    web_search: float,
    reasoning: float | None = None,
    request: float = 0.0,
) -> Rates:
    """Rates from prices per million tokens. A detail with no price costs what its total does."""
    scale = factor / 1_000_000
    cache_write = input if cache_write is None else cache_write
    return Rates(
        input * scale,
        output * scale,
        (input if cache_read is None else cache_read) * scale,
        cache_write * scale,
        (cache_write if cache_write_1h is None else cache_write_1h) * scale,
        (output if reasoning is None else reasoning) * scale,
        web_search,
        request,
    )
