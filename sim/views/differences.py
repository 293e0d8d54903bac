"""How a what-if differs from a baseline: in its settings, and in its headline figures."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from sim.formatting import format_percent
from sim.scenario.settings import join_key
from sim.scenario.toml_text import format_toml_value
from sim.views.page import Fact, Page
from sim.views.text import format_quantity

_MAX_VALUE_LENGTH = 70


@dataclass(frozen=True)
class Difference:
    text: str
    sense: Literal["better", "worse", "neither"] = "neither"


def compare_facts(page: Page, baseline: Page) -> dict[str, Difference]:
    """Return, by label, the difference of each fact that both pages have."""
    before = {fact.label: fact for fact in baseline.facts}
    return {
        fact.label: _compare_fact(fact, before[fact.label])
        for fact in page.facts
        if fact.label in before
    }


def _compare_fact(fact: Fact, before: Fact) -> Difference:
    if " → " not in fact.text:  # Advice that was taken has no second figure.
        before = replace(before, text=before.text.partition(" → ")[0])
    if fact.text == before.text:
        return Difference("no change")
    if fact.number is None or before.number is None:
        return Difference(f"was {before.text}")
    change = fact.number - before.number
    if not change or not math.isfinite(change):
        return Difference(f"was {before.text}")
    sign, size = "+" if change > 0 else "−", abs(change)
    if fact.unit == "share":
        text = f"{sign}{format_percent(size).removesuffix('%')} points"
    else:
        share = f" ({sign}{size / before.number:,.0%})" if before.number > 0 else ""
        text = f"{sign}{format_quantity(size, fact.unit)}{share}"
    # A saving still on offer shrinks when it is taken, which is neither good nor bad.
    is_potential_saving = fact.unit == "usd" and fact.higher_is_better
    if is_potential_saving or (fact.unit in ("number", "tokens") and not fact.higher_is_better):
        return Difference(text)
    return Difference(text, "better" if (change > 0) == fact.higher_is_better else "worse")


def compare_settings(
    settings: Mapping[str, Any], before: Mapping[str, Any], *path: str
) -> dict[str, Any]:
    """Return the dotted overrides that turn `before` into `settings`. None removes a key."""
    changes: dict[str, Any] = {}
    for key in dict.fromkeys([*settings, *before]):
        new, old = settings.get(key), before.get(key)
        if isinstance(new, Mapping) and isinstance(old, Mapping):
            changes |= compare_settings(new, old, *path, key)
        elif new != old:
            changes[join_key(*path, key)] = new
    return changes


def format_changes(changes: Mapping[str, Any], max_count: int = 6) -> str:
    formatted = [
        f"no {key}" if value is None else f"{key} = {_shorten_value(format_toml_value(value))}"
        for key, value in changes.items()
    ]
    more = f"; and {len(formatted) - max_count} more" if len(formatted) > max_count else ""
    return "; ".join(formatted[:max_count]) + more


def _shorten_value(text: str) -> str:
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 1]}…"
