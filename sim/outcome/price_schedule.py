"""The rates that apply to each request, by its model, price modifiers, date, hour and length."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time

import numpy as np

from sim.catalog.prices import PriceTier, compute_price_tiers, has_hourly_prices
from sim.catalog.providers import ModelEndpoint
from sim.outcome.modifiers import group_by_pricing_options
from sim.scenario.provider import Provider
from sim.scenario.units import DAY_S, HOUR_S
from sim.workload.columns import Columns, Floats, Ints, Longs
from sim.workload.workload import Requests

_SLOT_S = HOUR_S // 2  # Peak hours begin and end on the half hour.
_OFF_PEAK = time(12)


@dataclass(frozen=True)
class TokenRates(Columns):
    """USD for one token. A single row is broadcast to all requests."""

    plain: Floats
    read: Floats
    output: Floats
    write: Floats
    """A column for each of `Tariff.ttls_s`."""
    storage: Floats
    """The same columns: keeping a written token for that TTL."""


@dataclass(frozen=True)
class PriceSchedule:
    rates: TokenRates
    ping_rates: TokenRates
    """Pings of a shared prefix can be short enough for another tier than their request's."""
    ttls_s: tuple[float, ...]
    price_date: str
    """A day, or the first and the last."""


@dataclass(frozen=True)
class PriceTable:
    """The distinct lists of price tiers, and each request's index into them."""

    tier_lists: list[tuple[PriceTier, ...]]
    tier_list_index: Ints | None
    """None if there is only one."""
    price_date: str

    def lookup_rates(self, prompt_tokens: Ints | Longs) -> TokenRates:
        tiers = [tier for tier_list in self.tier_lists for tier in tier_list]
        table = TokenRates(
            *(np.array(column) / 1e6 for column in list(zip(*tiers, strict=True))[1:])
        )
        if len(tiers) == 1:
            return table
        # The list index is in the high bits, so one search finds both the list and its tier.
        starts = [
            n << 32 | t.above_tokens
            for n, tier_list in enumerate(self.tier_lists)
            for t in tier_list
        ]
        position = np.maximum(prompt_tokens.astype(np.int64) - 1, 0)
        if self.tier_list_index is not None:
            position += self.tier_list_index.astype(np.int64) << 32
        tier = np.searchsorted(starts, position, side="right") - 1
        return table.take(tier[:1] if tier.min() == tier.max() else tier)


def build_price_table(
    endpoints: Sequence[ModelEndpoint],
    requests: Requests,
    provider: Provider,
    ttls_s: Sequence[float],
    unix_s: Floats,
    own_dates: bool,
) -> PriceTable:
    """Price each request at `unix_s`; without `own_dates`, only its weekday and hour count."""
    fixed_day = provider.price_date or (None if own_dates else datetime.now(UTC).date())
    step_s = _SLOT_S if any(map(has_hourly_prices, endpoints)) else DAY_S
    first, last = int(unix_s.min() // step_s), int(unix_s.max() // step_s)
    groups, group = group_by_pricing_options(requests)
    if fixed_day and step_s == DAY_S:
        last, price_key = first, group
    else:
        price_key = (np.floor(unix_s / step_s).astype(np.int32) - first) * len(groups) + group

    tier_lists: dict[tuple[PriceTier, ...], int] = {}
    tier_list_of_key = np.zeros((last - first + 1) * len(groups), np.int32)
    for present_key in (
        np.flatnonzero(np.bincount(price_key)).tolist() if len(tier_list_of_key) > 1 else [0]
    ):
        step, index = divmod(present_key, len(groups))
        model, options = groups[index]
        moment = _resolve_price_time(endpoints[model], (first + step) * step_s, fixed_day)
        tiers = compute_price_tiers(endpoints[model], provider, options, moment, ttls_s)
        tier_list_of_key[present_key] = tier_lists.setdefault(tiers, len(tier_lists))
    days = [fixed_day or datetime.fromtimestamp(n * step_s, UTC).date() for n in (first, last)]
    price_date = " to ".join(dict.fromkeys(map(str, days)))
    return PriceTable(
        list(tier_lists), tier_list_of_key[price_key] if len(tier_lists) > 1 else None, price_date
    )


def _resolve_price_time(endpoint: ModelEndpoint, unix_s: float, day: date | None) -> datetime:
    sent = datetime.fromtimestamp(unix_s, UTC)
    on_weekend = endpoint.terms.weekends_off_peak and sent.weekday() >= 5
    return datetime.combine(day or sent.date(), _OFF_PEAK if on_weekend else sent.time(), UTC)
