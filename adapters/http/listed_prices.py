"""Prices from the `prices` extra: the list that genai-prices was released with, in US dollars."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import httpx

from fanjoin.kernel.models.price import RATES, Price
from fanjoin.kernel.records import Usage


@dataclass(frozen=True, kw_only=True)
class _ListedPrice(Price):
    """A price from the list, whose rates may vary with the hour and the prompt's size.

    The fields hold the highest rates, which budgets use.
    """

    listing: Any = field(repr=False, compare=False)

    def of(self, usage: Usage) -> float:
        import genai_prices

        if usage.cost is not None:
            return usage.cost  # the provider knows better than a list
        counts = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens),
            cache_read_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=usage.output_tokens,
        )
        return float(self.listing.get_prices(datetime.now(UTC)).calc_price(counts)["total_price"])


def listed_price(name: str, url: httpx.URL) -> Price | None:
    """The listed price, only for a model at its provider's own address: others may charge anything."""
    if url.scheme != "https":
        return None
    try:
        from genai_prices.data import providers  # not its snapshot, which a host may have set to update
    except ImportError:
        return None
    origin = f"https://{url.host}"
    for provider in providers:
        found = re.match(provider.api_pattern, origin + url.path)
        if found and found.end() >= len(origin):
            listing = provider.find_model(name.lower(), all_providers=providers)
            return None if listing is None else _price(listing)
    return None


def _price(listing: Any) -> Price | None:
    now = datetime.now(UTC)
    dated = listing.prices if isinstance(listing.prices, list) else []
    sheets = [listing.get_prices(now)]
    if any(hasattr(each.constraint, "start_time") for each in dated):
        sheets += [each.prices for each in dated]
    rates: dict[str, Any] = {name: _highest(sheets, f"{name}_mtok") for name in RATES}
    return None if None in (rates["input"], rates["output"]) else _ListedPrice(**rates, listing=listing)


def _highest(sheets: list[Any], key: str) -> float | None:
    rates = []
    for sheet in sheets:
        if (rate := getattr(sheet, key)) is not None:
            rates += [rate.base, *(tier.price for tier in rate.tiers)] if hasattr(rate, "tiers") else [rate]
    return max(map(float, rates), default=None)
