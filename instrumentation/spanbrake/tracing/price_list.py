"""Finds a model in the price list that ships with ``genai-prices``, and reads its rates.

Importing this module loads that list, so ``prices`` does it on first use.
"""

import re
from datetime import datetime
from decimal import Decimal

from genai_prices.data_snapshot import find_provider_by_id, get_snapshot
from genai_prices.types import ModelInfo, ModelPrice, Provider, TieredPrices

from spanbrake.tracing.rates import (
    BATCH_FACTOR,
    REGION_FACTOR,
    VERSION_SUFFIX,
    WEB_SEARCH_USD,
    Rates,
    Tiers,
    per_token,
)

# Values of gen_ai.provider.name that the list spells otherwise.
_PROVIDERS = {
    "gcp.gen_ai": "google",
    "x_ai": "x-ai",
    "azure.ai.inference": "azure",
    "azure.ai.openai": "azure",
}
_RESOURCE_PATH = re.compile(r"^arn:[^/]*/|^(?:.*/)?models/")
_BEDROCK_NAME = re.compile(r"arn:aws[\w-]*:bedrock:|(?:[a-z-]+\.)?anthropic\.claude")
_BEFORE_CLAUDE_4_5 = re.compile(r"claude-(?:v1|[234]\b|\w+-4-[01]\b)")


def find_rates(
    provider_name: str, name: str, speed: str | None, batch: bool, region: str | None, at: datetime
) -> Tiers | None:
    """The rates of a model, by its name in lower case, or None if the list has none."""
    if (found := _find(provider_name, name)) is None:
        return None
    provider, model = found
    context = {"speed": speed, "service_tier": speed} if speed else {}
    prices = model.get_prices(at, context)
    if prices.input_mtok is None and prices.output_mtok is None and not model.id.endswith(":free"):
        return None  # sold by the hour or the page, or listed with no price
    claude = "claude" in model.id
    factor = REGION_FACTOR if claude and _pays_for_region(provider.id, model.id, region) else 1.0
    if batch:
        standard, prices = prices, model.get_prices(at, {**context, "processing": "batch"})
        if claude and prices == standard:
            factor *= BATCH_FACTOR
    tiered = [price for price in vars(prices).values() if isinstance(price, TieredPrices)]
    starts = sorted({tier.start for price in tiered for tier in price.tiers}, reverse=True)
    return tuple((start, _rates(prices, start + 1, factor, claude)) for start in [*starts, -1])


def _pays_for_region(provider: str, model: str, region: str | None) -> bool:
    if region in (None, "global") or _BEFORE_CLAUDE_4_5.search(model):
        return False
    if provider == "google":
        return True
    # Bedrock's regional premium is in the list already.
    return provider != "aws" and region == "us" and not model.endswith("-4-5")


def _rates(prices: ModelPrice, input_tokens: int, factor: float, claude: bool) -> Rates:
    def rate(price: Decimal | TieredPrices | None) -> float | None:
        if isinstance(price, TieredPrices):
            reached = [tier.price for tier in price.tiers if input_tokens > tier.start]
            price = reached[-1] if reached else price.base
        return None if price is None else float(price)

    searches = rate(prices.web_searches_kcount)
    return per_token(
        factor,
        input=rate(prices.input_mtok) or 0.0,
        output=rate(prices.output_mtok) or 0.0,
        cache_read=rate(prices.cache_read_mtok),
        cache_write=rate(prices.cache_write_mtok),
        cache_write_1h=rate(prices.cache_write_1h_mtok),
        reasoning=rate(prices.output_reasoning_mtok),
        web_search=(WEB_SEARCH_USD if claude else 0.0) if searches is None else searches / 1000,
        request=(rate(prices.requests_kcount) or 0.0) / 1000,
    )


def _find(provider_name: str, name: str) -> tuple[Provider, ModelInfo] | None:
    # The snapshot's own look-up remembers every name that it is ever asked, without bound.
    providers = get_snapshot().providers
    provider = find_provider_by_id(providers, _PROVIDERS.get(provider_name, provider_name))
    if _BEDROCK_NAME.match(name):
        provider = find_provider_by_id(providers, "aws")
    elif provider is None:
        provider, name = _infer_provider(providers, provider_name, name)
    if provider is None:
        return None
    short = _RESOURCE_PATH.sub("", name)
    spellings = name, short, VERSION_SUFFIX.sub("", short), _with_its_date(provider, short)
    for spelling in dict.fromkeys(spellings):
        model = provider.find_model(spelling, all_providers=providers)
        if model and _is_a_version_of(model, spelling):
            return provider, model
    return None


def _with_its_date(provider: Provider, name: str) -> str:
    """Bedrock Mantle leaves the date out of names that Bedrock's list has only with one."""
    _, vendor, model = name.rpartition("anthropic.")
    for listed in provider.models if vendor else ():
        if date := re.search(rf"\.{re.escape(model)}(-\d{{8}})", listed.id):
            return name + date[1]
    return name


def _infer_provider(
    providers: list[Provider], given: str, name: str
) -> tuple[Provider | None, str]:
    prefix, _, rest = name.partition("/")  # as gateways write it: openai/gpt-5
    if rest and given in ("", "litellm") and (provider := find_provider_by_id(providers, prefix)):
        return provider, rest
    # An unknown provider may be hosting an open model, at any price. Claude is always resold.
    if given in ("", "litellm") or name.startswith("claude"):
        for provider in providers:
            if provider.model_match and provider.model_match.is_match(name):
                return provider, name
    return None, name


def _is_a_version_of(model: ModelInfo, name: str) -> bool:
    """Whether ``name`` is one of the model's own, with at most a date or version after it.

    The list matches many names by their start, so it takes ``claude-opus-4-10`` for Opus 4.1.
    """
    if name == model.id.lower():
        return True
    for end in range(len(name), 0, -1):
        if model.is_match(name[:end]) and not model.is_match(name[: end - 1]):
            # The listed name may itself stop inside the version: claude-sonnet-4-2025.
            suffix = VERSION_SUFFIX.search(name)
            if end >= (suffix.start() if suffix else len(name)):
                return True
    return False
