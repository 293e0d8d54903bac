"""What a hosted API charges."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from sim.formatting import format_count, format_duration, format_percent, format_tokens, format_usd
from sim.scenario.units import DAY_S, MONTH_S
from sim.studies.breakdown import spend
from sim.studies.run import AnswerCacheResult, ProviderResult, RunResult
from sim.views.page import Axis, Block, Chart, Fact, Section, Series, TextTable
from sim.views.run.groups import build_daily_blocks, build_group_section, build_top_group_tables

QUESTION = "What does this traffic cost?"
NOT_MODELLED = (
    "The provider’s own queues, outages and refusals at a rate limit.",
    "Taxes, credits, subscriptions, and fees for tools such as web search.",
)
_ITEMS = {
    "plain": "Uncached input",
    "read": "Cache reads",
    "write": "Cache writes",
    "output": "Output",
    "pings": "Pings",
    "storage": "Cache storage",
    "lookups": "Answer lookups",
    "total": "Total",
}
_MONTHS = np.arange(13)
_SAME = 0.005


def format_verdict(provider: ProviderResult) -> str:
    """A log's own bill, or that of a few minutes, says more than the month projected from it."""
    workload, usd = provider.replay.workload, provider.cost_usd.total
    cost = f"{format_usd(provider.monthly_usd)} a month"
    if not workload.can_project_month:
        cost = format_usd(usd)
    elif workload.source.kind == "log" or workload.span_s < DAY_S:
        cost = f"{format_usd(usd)} ({cost})"
    change = usd / provider.without_caching_usd - 1 if provider.without_caching_usd else 0.0
    against = "the same as"
    if abs(change) >= _SAME:
        against = f"{abs(change):.0%} {'more' if change > 0 else 'less'} than"
    has_own_prices = any(each.own_price.model_fields_set for each in provider.replay.endpoints)
    return (
        f"On {_describe_policy(provider)}, this traffic costs {cost} at "
        f"{'your' if has_own_prices else 'list'} prices, {against} without caching."
        f"{_describe_subscription(provider)}"
    )


def _describe_subscription(provider: ProviderResult) -> str:
    if (plan_usd := provider.subscription_usd) is None:
        return ""
    plan = f"your plan’s {format_usd(plan_usd)} a month"
    if not _has_monthly_figures(provider):
        return f" That is {provider.cost_usd.total / plan_usd:.0%} of {plan}." if plan_usd else ""
    difference_usd = provider.monthly_usd - plan_usd
    comparison = "more" if difference_usd >= 0 else "less"
    return (
        f" Paying by the token would cost {format_usd(abs(difference_usd))} {comparison} than "
        f"{plan}."
    )


def _describe_policy(provider: ProviderResult) -> str:
    replay = provider.replay  # A time range can leave a logged model without requests.
    used = np.flatnonzero(np.bincount(replay.workload.requests.model))
    endpoints = [replay.endpoints[index] for index in used]
    models = endpoints[0].name if len(endpoints) == 1 else f"its {len(endpoints)} models"
    ttls = [format_duration(ttl_s) for ttl_s in spend.list_written_ttls_s(provider.replay)]
    is_chosen = ttls and all(endpoint.rules.style in ("markers", "named") for endpoint in endpoints)
    ttl_texts = f"{'TTLs' if len(ttls) > 1 else 'a TTL'} of {' and '.join(ttls)}"
    policy = [ttl_texts] * bool(is_chosen) + ["pings"] * bool(provider.pings)
    return f"{models} with {' and '.join(policy)}" if policy else models


def _has_monthly_figures(provider: ProviderResult) -> bool:
    return provider.replay.workload.can_project_month


def _format_span(provider: ProviderResult) -> str:
    return format_duration(provider.replay.workload.span_s)


def _build_cost_headers(provider: ProviderResult) -> list[str]:
    return [f"In {_format_span(provider)}", *["A month"] * _has_monthly_figures(provider)]


def _format_costs(provider: ProviderResult, line: spend.BillItem) -> list[str]:
    return [format_usd(line.usd), *[format_usd(line.monthly_usd)] * _has_monthly_figures(provider)]


def build_cost_fact(provider: ProviderResult) -> Fact:
    if not _has_monthly_figures(provider):
        usd = provider.cost_usd.total
        return Fact(f"Cost in {_format_span(provider)}", format_usd(usd), usd, "usd")
    return Fact("Cost a month", format_usd(provider.monthly_usd), provider.monthly_usd, "usd")


def build_hit_rate_fact(provider: ProviderResult) -> Fact:
    return Fact("Hit rate", format_percent(provider.hit_rate), provider.hit_rate, "share", True)


def build_facts(provider: ProviderResult) -> list[Fact]:
    without_usd = provider.without_caching_usd
    if _has_monthly_figures(provider):
        without_usd = provider.without_caching_monthly_usd
    without = Fact("Without caching", format_usd(without_usd), without_usd, "usd")
    facts = [build_cost_fact(provider), without, build_hit_rate_fact(provider)]
    if (plan_usd := provider.subscription_usd) is not None:
        facts.append(Fact("Subscription a month", format_usd(plan_usd), plan_usd, "usd"))
    return facts


def list_risks(provider: ProviderResult) -> Iterator[str]:
    workload, cost = provider.replay.workload, provider.cost_usd
    if (found := provider.range) and found.low_usd < found.high_usd:
        period, low_usd, high_usd = "this traffic", found.low_usd, found.high_usd
        if workload.can_project_month:
            period, low_usd, high_usd = "a month", found.low_monthly_usd, found.high_monthly_usd
        yield (
            f"This provider's cache is best effort, so {period} may cost from "
            f"{format_usd(low_usd)} to {format_usd(high_usd)}. {found.assumption}"
        )
    if cost.total > (1 + _SAME) * provider.without_caching_usd:
        yield "Caching loses money here: too little of what is written is read before it expires."
    elif cost.write > max(cost.read, cost.total / 3):
        yield (
            f"Cache writes are {cost.write / cost.total:.0%} of the bill. Another TTL, pings or "
            "a more stable prefix may cut that."
        )
    elif cost.read > cost.total / 2 and not provider.replay.case.scenario.compaction:
        yield (
            f"Cache reads are {cost.read / cost.total:.0%} of the bill. To price shorter "
            "histories, set compaction.max_tokens."
        )
    if (
        workload.can_project_month
        and workload.source.kind != "scenario"
        and workload.span_s < DAY_S
    ):
        yield (
            f"The month is projected from {format_duration(workload.span_s)} of traffic, as if "
            "that went on day and night."
        )


def build_section(provider: ProviderResult) -> Section:
    return Section("The bill", [_build_table(provider)], lambda: [_build_split_chart(provider)])


def _build_table(provider: ProviderResult) -> TextTable:
    rows = [
        [
            _ITEMS[item.name] + f" ({provider.pings:,})" * (item.name == "pings"),
            "–" if item.tokens is None else format_tokens(item.tokens),
            *_format_costs(provider, item),
            format_percent(item.share),
        ]
        for item in spend.list_bill_items(provider.replay)
    ]
    return TextTable(["", "Tokens", *_build_cost_headers(provider), "Share"], rows, has_total=True)


def _build_split_chart(provider: ProviderResult) -> Chart:
    *items, _ = spend.list_bill_items(provider.replay)
    cost, is_monthly = provider.cost_usd, _has_monthly_figures(provider)
    uncached = {"output": cost.output, "lookups": cost.lookups}
    uncached["plain"] = provider.without_caching_usd - sum(uncached.values())
    uncached = {part: usd for part, usd in uncached.items() if usd}
    if is_monthly:
        uncached = spend.project_uncached_month(provider.replay)
    bills = {
        "As configured": {
            item.name: item.monthly_usd if is_monthly else item.usd for item in items
        },
        "Without caching": uncached,
    }
    series = [
        Series(part, list(bills), [parts.get(part, 0) for parts in bills.values()])
        for part in _ITEMS
        if any(part in parts for parts in bills.values())
    ]
    axes = Axis("", "category"), Axis(build_cost_fact(provider).label, "usd")
    return Chart("Where the money goes", "rows", *axes, series)


def build_detail_sections(result: RunResult) -> list[Section]:
    provider = result.provider
    assert provider
    sections = [build_group_section(result)] if result.groups else []
    if not provider.cost_usd.total:
        return sections

    def build_time_blocks() -> list[Block]:
        history = build_daily_blocks(provider) or [_build_timeline_chart(provider)]
        return [*history, *_build_projection_blocks(provider)]

    return [
        *sections,
        Section("Who spends it", details=lambda: list(build_top_group_tables(provider))),
        Section("Over time", details=build_time_blocks),
    ]


def _build_timeline_chart(provider: ProviderResult) -> Chart:
    timeline = spend.build_cost_timeline(provider.replay)
    middles_s = timeline.start_s + timeline.step_s / 2
    start = "the start"
    if (unix_s := provider.replay.workload.start_unix_s) is not None:
        start = f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%d %H:%M} UTC"
    return Chart(
        "Spending through the traffic",
        "columns",
        Axis(f"Time from {start}", "seconds"),
        Axis(f"Cost in {format_duration(timeline.step_s)}", "usd"),
        [Series(part, middles_s, usd) for part, usd in timeline.usd.items()],
    )


def _build_projection_blocks(provider: ProviderResult) -> list[Block]:
    if not _has_monthly_figures(provider):
        return []
    monthly_usd, without_usd = provider.monthly_usd, provider.without_caching_monthly_usd
    low, high = None, None
    if found := provider.range:
        low, high = _MONTHS * found.low_monthly_usd, _MONTHS * found.high_monthly_usd
    series = [
        Series("with caching", _MONTHS, _MONTHS * monthly_usd, low, high),
        Series("without caching", _MONTHS, _MONTHS * without_usd),
    ]
    rows = [
        [
            period,
            *(
                format_usd(usd * months)
                for usd in (monthly_usd, without_usd, without_usd - monthly_usd)
            ),
        ]
        for period, months in (("A day", DAY_S / MONTH_S), ("A month", 1), ("12 months", 12))
    ]
    axes = Axis("Months of 30 days"), Axis("Spent so far", "usd")
    return [
        Chart("If traffic and prices stay as they are", "lines", *axes, series),
        TextTable(["", "As configured", "Without caching", "Saved"], rows),
    ]


def build_answer_cache_section(answers: AnswerCacheResult, is_monthly: bool) -> Section:
    saving_usd = answers.saving_monthly_usd if is_monthly else answers.saving_usd
    saving = format_usd(abs(saving_usd)) + " a month" * is_monthly
    text = (
        f"It answers {answers.hits:,} of {format_count(answers.lookups, 'question')} and "
        f"{'saves' if saving_usd >= 0 else 'loses'} {saving}. The hit "
        f"rate of the prompt cache behind it is {format_percent(answers.hit_rate_with)}, against "
        f"{format_percent(answers.hit_rate_without)} without it."
    )
    faults = {
        "Wrong": answers.wrong,
        "Stale": answers.stale,
        "Another tenant’s": answers.cross_tenant,
    }
    rows = [
        [fault, f"{count:,}", format_percent(count / max(answers.hits, 1))]
        for fault, count in faults.items()
    ]
    return Section("The answer cache", [text, TextTable(["Answers", "Count", "Of its hits"], rows)])
