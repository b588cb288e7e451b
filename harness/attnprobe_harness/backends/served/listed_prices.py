"""Looks up a hosted model's price in the table that comes with the package genai-prices. Nothing is downloaded."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from attnprobe_harness.config.price import Price, Tier

PRICES_PACKAGE = "genai-prices"
# These are the table's keys for each of our rates. Where it has several, the highest counts.
RATE_KEYS = {
    "input": ("input_mtok",),
    "output": ("output_mtok", "output_reasoning_mtok"),
    "cached_input": ("cache_read_mtok",),
    "cache_write": ("cache_write_mtok",),
}
# These request parameters choose another price list.
PRICED_PARAMS = ("service_tier", "speed", "inference_geo", "search_type")
OPEN_MODELS = "gpt-oss"  # The table lists these under OpenAI, but they run on other servers.


def gateway_price(
    url: str, hosted_url: str, model: str, params: Mapping[str, Any], now: datetime
) -> Price | None:
    """Return the price at `hosted_url`, if `url` can be taken for a gateway to it.

    It cannot if it is another provider's address, or if the model's weights are open.
    """
    from genai_prices.data import providers

    if model.lower().startswith(OPEN_MODELS) or any(
        re.match(provider.api_pattern, url) for provider in providers
    ):
        return None
    return listed_price(hosted_url, model, params, now)


def listed_price(url: str, model: str, params: Mapping[str, Any], now: datetime) -> Price | None:
    """Return the model's price at that address, or None if the table lacks it or it could be higher than listed.

    Where the rates change in the 24 hours from `now`, the highest are taken, so that a cost limit holds at any hour.
    """
    # The table takes a quarter of a second to load.
    from genai_prices.data import providers
    from genai_prices.data_snapshot import DataSnapshot

    if any(params.get(name) not in (None, "auto", "default", "standard") for name in PRICED_PARAMS):
        return None
    try:
        _, listed = DataSnapshot(providers, from_auto_update=False).find_provider_model(
            model, None, None, url
        )
    except LookupError:
        return None
    price_lists = [vars(listed.get_prices(now + timedelta(minutes=30 * step))) for step in range(48)]
    for prices in price_lists:
        if None in (prices.get("input_mtok"), prices.get("output_mtok")) or prices.get("requests_kcount"):
            return None
    values = [prices.get(key) for prices in price_lists for keys in RATE_KEYS.values() for key in keys]
    tier_starts = sorted({tier.start for value in values for tier in getattr(value, "tiers", ())})
    tiers = tuple(Tier(above=start, **_rates(price_lists, start + 1)) for start in tier_starts)
    return Price(**_rates(price_lists, 0), tiers=tiers or None)


def _rates(price_lists: list[dict[str, Any]], prompt_tokens: int) -> dict[str, float]:
    """Return the highest of each rate in the lists, for a prompt of that length."""
    rates = {}
    for name, keys in RATE_KEYS.items():
        values = [prices[key] for prices in price_lists for key in keys if prices.get(key) is not None]
        if values:
            rates[name] = max(_rate_at(value, prompt_tokens) for value in values)
    # Some providers list only what a write adds to the price of the input.
    if "cache_write" in rates and rates["cache_write"] < rates["input"]:
        rates["cache_write"] += rates["input"]
    return rates


def _rate_at(value: Any, prompt_tokens: int) -> float:
    """Return one of the table's rates, which is a number or has tiers."""
    reached = [tier.price for tier in getattr(value, "tiers", ()) if prompt_tokens > tier.start]
    return float(reached[-1] if reached else getattr(value, "base", value))
