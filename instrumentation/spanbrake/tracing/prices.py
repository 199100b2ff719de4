"""What a model call costs, from the user's prices or else those of ``genai-prices``."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, asdict, dataclass, fields, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from time import time

from spanbrake.tracing.rates import (
    BATCH_FACTOR,
    REGION_FACTOR,
    VERSION_SUFFIX,
    WEB_SEARCH_USD,
    Tiers,
    per_token,
)
from spanbrake.tracing.usage import Cost, Usage

__all__ = ["Cost", "Price", "Prices"]

# Listed prices change at midnight UTC or, for off-peak hours, on the half hour.
_PERIOD_SECONDS = 1800
_MOST_MODELS = 1024
_LONGEST_NAME = 256


@dataclass(frozen=True)
class Price:
    """A model's price in USD per million tokens.

    A cache price that is left out is that of ``input``; ``cache_write_1h`` falls back to
    ``cache_write`` first. ``web_search`` is in USD for one search.
    """

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None
    cache_write_1h: float | None = None
    _: KW_ONLY
    web_search: float = WEB_SEARCH_USD

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
                raise TypeError(f"Price.{field.name} must be a number, not {value!r}")
            if not math.isfinite(value) or value < 0:
                raise ValueError(f"Price.{field.name} must be zero or more, not {value!r}")
            object.__setattr__(self, field.name, float(value))


class Prices:
    """Prices calls. ``custom`` maps a model's name to a price that wins over the listed one."""

    def __init__(self, custom: Mapping[str, Price] | None = None) -> None:
        if not isinstance(custom, Mapping | None):
            raise TypeError(f"prices must map model names to Price objects, not {custom!r}")
        self._custom: dict[str, Price] = {}
        for name, price in (custom or {}).items():
            if not isinstance(name, str) or not isinstance(price, Price):
                raise TypeError(f"prices must map model names to Price, not {name!r} to {price!r}")
            self._custom[name.strip().lower()] = price
        self._tiers = lru_cache(_MOST_MODELS)(self._find_tiers)

    def knows(self, provider: str | None, model: str) -> bool:
        return self.cost(provider, model, Usage()) is not None

    def cost(
        self, provider: str | None, model: str, usage: Usage, at: float | None = None
    ) -> Cost | None:
        """The cost of a call made now, or ``at`` a Unix time. None if a model has no price."""
        if usage.passes:
            return self._cost_of_passes(provider, model, usage, at)
        period = (time() if at is None else at) // _PERIOD_SECONDS
        tiers = self._tiers(provider, model, usage.speed, usage.batch, usage.region, period)
        if tiers is None:
            return None
        if not usage.billed:
            return Cost()
        for start, rates in tiers:  # noqa: B007
            if usage.input > start:
                break
        input_rate, output_rate, read_rate, write_rate, hour_rate, thought_rate, search, fee = rates
        fresh_tokens = usage.input - usage.cache_read - usage.cache_write
        fresh = fresh_tokens * input_rate if fresh_tokens > 0 else 0.0
        read = usage.cache_read * read_rate
        written = usage.cache_write * write_rate + usage.cache_write_1h * (hour_rate - write_rate)
        output = usage.output * output_rate + usage.reasoning * (thought_rate - output_rate)
        fees = usage.web_searches * search + fee
        return Cost(fresh + read + written + output + fees, fresh, read, written, output, fees)

    def _cost_of_passes(
        self, provider: str | None, model: str, usage: Usage, at: float | None
    ) -> Cost | None:
        total = Cost()
        for part in (*usage.passes, Usage(web_searches=usage.web_searches)):
            in_context = replace(part, batch=usage.batch, region=usage.region)
            cost = self.cost(provider, part.model or model, in_context, at)
            if cost is None:
                return None
            total += cost
        return total

    def _find_tiers(
        self,
        provider: str | None,
        model: str,
        speed: str | None,
        batch: bool,
        region: str | None,
        period: float,
    ) -> Tiers | None:
        name = model.strip().lower()
        price = self._custom.get(name)
        if price is None and len(name) > _LONGEST_NAME:
            return None
        if price := price or self._custom.get(VERSION_SUFFIX.sub("", name)):
            factor = (BATCH_FACTOR if batch else 1) * (REGION_FACTOR if region == "us" else 1)
            return ((-1, per_token(factor, **asdict(price))),)

        from spanbrake.tracing.price_list import find_rates

        at = datetime.fromtimestamp(period * _PERIOD_SECONDS, UTC)
        return find_rates((provider or "").lower(), name, speed, batch, region, at)
