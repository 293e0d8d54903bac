"""Lookup of models in the price lists of genai-prices, which is read offline."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from sim.catalog.price_lists import list_price_list_ids, load_price_list

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_RELEASE = re.compile(
    r"(-latest|-exp|-00\d|-\d{8}|-\d{4}-\d\d-\d\d|(?<=-preview)-.*|-[01]\d[0-3]\d|-v\d+:\d+)+$"
)
_PRICE_LIST_OF_PLATFORM = frozendict(
    bedrock="aws", vertex="google", gemini="google", xai="x-ai", moonshot="moonshotai"
)
# For a name without a host, the makers' lists precede OpenRouter's, which precedes all others.
_PREFERRED_PLATFORMS = (
    *("anthropic", "openai", "gemini", "deepseek", "xai", "mistral", "moonshot", "zai"),
    *("minimax", "cohere", "meta", "perplexity", "voyageai", "openrouter", "bedrock"),
)


def find_listing(platform: str, name: str, match_releases: bool = True) -> ModelInfo | None:
    """Return the platform's model of exactly this name or of an alias.

    With `match_releases`, a dated release that is not listed matches its base model.
    """
    if model := _index_models(platform).get(name):
        return model
    price_list = _get_price_list(platform)
    if price_list is None:
        return None
    core = _RELEASE.sub("", name)
    for attempt in (name, core, f"{core}-preview") if match_releases else (name,):
        if model := price_list.find_model(attempt):
            # Many listings match whatever begins like them, which would price a typo or a newer
            # model as an older one.
            is_prefix_match = model.is_match(f"{core}~") and model.is_match(core[:-1])
            return None if is_prefix_match and core != model.id.lower() else model
    return None


def find_any_listing(name: str) -> tuple[str, ModelInfo] | None:
    """Return the first platform that lists the name, and its listing. Exact ids match first."""
    for platform in _iterate_platforms():
        if model := _index_models(platform).get(name):
            return platform, model
    for platform in _PREFERRED_PLATFORMS:
        if model := find_listing(platform, name):
            return platform, model
    return None


def list_model_ids(platform: str) -> list[str]:
    return list(_index_models(platform))


def has_price_list(platform: str) -> bool:
    return _get_price_list(platform) is not None


def list_price_periods(listing: ModelInfo) -> list[dict[str, Any]]:
    """Return the standard prices of each period, by genai-prices' field names."""
    prices = listing.prices
    periods = [period.prices for period in prices] if isinstance(prices, list) else [prices]
    return [{k: v for k, v in vars(period).items() if v is not None} for period in periods]


def has_token_prices(listing: ModelInfo) -> bool:
    """False for a model billed by another unit. A listing without any price is a free model."""
    return all(not prices or "input_mtok" in prices for prices in list_price_periods(listing))


def _iterate_platforms() -> Iterator[str]:
    yield from _PREFERRED_PLATFORMS
    yield from list_price_list_ids()


def _get_price_list(platform: str) -> Provider | None:
    return load_price_list(_PRICE_LIST_OF_PLATFORM.get(platform, platform))


@cache
def _index_models(platform: str) -> dict[str, ModelInfo]:
    price_list = _get_price_list(platform)
    return {model.id.lower(): model for model in price_list.models} if price_list else {}
