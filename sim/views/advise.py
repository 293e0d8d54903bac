"""The page of `advise`: TTL and keep-alive pings."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise, starmap

from sim.formatting import (
    capitalize_first,
    format_duration,
    format_number,
    format_percent,
    format_tokens,
    format_usd,
)
from sim.scenario.settings import apply_overrides
from sim.scenario.toml_text import format_toml
from sim.scenario.units import HOUR_S, MINUTE_S
from sim.studies.advise import AdviseResult, PolicyResult
from sim.studies.advise.descriptions import describe_policy, list_scopes
from sim.studies.advise.ranking import MIN_EXTRAS_SAVING
from sim.studies.advise.request_settings import RequestStep
from sim.studies.advise.verdict import describe_condition
from sim.studies.run import is_ttft_assumed
from sim.views.basis import add_basis
from sim.views.page import (
    Axis,
    Block,
    Chart,
    Code,
    Fact,
    Page,
    ReferenceLine,
    Section,
    Series,
    TextTable,
)

QUICK_REQUESTS = 60_000  # Up to this request count, the replays for the curves are fast.
PART_LABELS = {"plain": "Uncached", "read": "Cache read", "write": "Cache write"}
_MAX_TERMINAL_STEPS = 7
_ASSUMED_TTFT = (
    "These TTFTs are assumed, and probably too slow: log first-token times, or set provider.ttft."
)
_MINOR_RISKS = ("advise.extras", "advise.basic_policy", "advise.no_ttl_alone")


def build_advice_page(result: AdviseResult) -> Page:
    is_slow = result.requests > QUICK_REQUESTS
    minor = [risk for risk in result.risks if risk.kind in _MINOR_RISKS]
    minor += [risk for risk in result.risks if risk.kind == "advise.break_even"][1:]
    sections = [
        Section("Policies, cheapest first", [_build_ranking(result)], partial(_plot_costs, result)),
        *_iter_change_sections(result),
        *[Section("Close alternatives", minor, is_verbose=True)] * bool(minor),
        Section("Cost breakdown", [_build_breakdown(result)], is_verbose=True),
        Section("Pauses", details=partial(_plot_pauses, result)),
        Section(
            "Users who return",
            [_build_return_table(result), *[_ASSUMED_TTFT] * _is_ttft_assumed(result)],
            is_verbose=True,
        ),
        Section("Break-even points", details=partial(_build_break_even_table, result)),
        Section("Other ping counts and traffic", (), partial(_plot_curves, result), slow=is_slow),
        Section("Rate limits", [_build_rate_limits(result)], is_verbose=True),
    ]
    page = Page(
        question="Which TTL and keep-alive policy pays?",
        verdict=result.verdict,
        facts=list(_iter_facts(result)),
        risks=[risk for risk in result.risks if risk not in minor],
        sections=sections,
        not_modelled=[
            "The work of sending keep-alive pings, and pings that come late or fail.",
            "Changes to the prompt itself. Fix what `cachecast diagnose` finds first: savings do "
            "not add up, and a changing prefix can reverse this advice.",
        ],
    )
    return add_basis(page, result, result.price_date, result.logged)


def _format_period(result: AdviseResult) -> str:
    covered = format_duration(result.evaluator.covered_s)
    return f"in {covered}" if result.too_short_for_a_month else "a month"


def _format_change(before: str, after: str) -> str:
    return before if before == after else f"{before} → {after}"


def _format_relative(usd: float, base_usd: float) -> str:
    share = usd / base_usd - 1 if base_usd else 0.0
    return f"{'+' * (share >= 0.0005)}{format_percent(round(share, 3) + 0)}"


def _format_ttft(policy: PolicyResult, statistic: str = "mean") -> str:
    ttft = policy.returning_ttft_s
    return format_duration(getattr(ttft, statistic)) if ttft else "–"


def _format_label(result: AdviseResult, policy: PolicyResult) -> str:
    if policy is result.current:
        return f"{capitalize_first(policy.name)} – now"
    return capitalize_first(policy.name) + " – advised" * (policy is result.best)


def _iter_facts(result: AdviseResult) -> Iterator[Fact]:
    current, best, period = result.current, result.best, _format_period(result)
    current_usd, best_usd = current.evaluation.usd, best.evaluation.usd
    cost = _format_change(format_usd(current_usd), format_usd(best_usd))
    yield Fact(f"Cost {period}", cost, best_usd, "usd")
    saving_usd = current_usd - best_usd
    yield Fact(f"Saving {period}", format_usd(saving_usd), saving_usd, "usd", higher_is_better=True)
    hit_rate = _format_change(format_percent(current.hit_rate), format_percent(best.hit_rate))
    yield Fact("Cache hit rate", hit_rate, best.hit_rate, "share", higher_is_better=True)
    if (ttft := best.returning_ttft_s) and not _is_ttft_assumed(result):
        text = _format_change(_format_ttft(current), _format_ttft(best))
        yield Fact("Time to first token (TTFT) after a pause", text, ttft.mean, "seconds")


def _is_ttft_assumed(result: AdviseResult) -> bool:
    return is_ttft_assumed(result.evaluator.current_replay)


def _build_table(
    result: AdviseResult, columns: Mapping[str, Callable[[PolicyResult], str]]
) -> TextTable:
    """Return a row for each policy. `columns` maps each title to its cell formatter."""
    rows = [
        [_format_label(result, policy), *(format_cell(policy) for format_cell in columns.values())]
        for policy in result.policies
    ]
    return TextTable(["Policy", *columns], rows, result.policies.index(result.best))


def _build_ranking(result: AdviseResult) -> TextTable:
    cost, current_usd = f"Cost {_format_period(result)}", result.current.evaluation.usd
    columns: dict[str, Callable[[PolicyResult], str]] = {
        cost: lambda p: format_usd(p.evaluation.usd),
        "Change": lambda p: (
            "–" if p is result.current else _format_relative(p.evaluation.usd, current_usd)
        ),
        "Hit rate": lambda p: format_percent(p.hit_rate),
    }
    if not result.decided and (bounds := result.bounds):
        columns = {
            f"{cost} if prompts are stable": lambda p: format_usd(
                bounds.usd[p.evaluation].none_broke
            ),
            "If they change": lambda p: format_usd(bounds.usd[p.evaluation].all_broke),
        }
    return _build_table(result, columns)


def _list_cost_parts(result: AdviseResult) -> list[str]:
    costs = [policy.cost_usd.parts for policy in result.policies]
    return [part for part in costs[0] if any(cost[part] for cost in costs)] or ["plain"]


def _build_breakdown(result: AdviseResult) -> TextTable:
    def format_part(part: str, policy: PolicyResult) -> str:
        return format_usd(policy.evaluation.period_cost.parts[part])

    parts = {PART_LABELS.get(part, part.capitalize()): part for part in _list_cost_parts(result)}
    return _build_table(result, {label: partial(format_part, p) for label, p in parts.items()})


def _build_return_table(result: AdviseResult) -> TextTable:
    columns: dict[str, Callable[[PolicyResult], str]] = {
        "Mean TTFT": _format_ttft,
        "p95 TTFT": partial(_format_ttft, statistic="p95"),
        "Wasted on the others": lambda p: format_usd(p.evaluation.period_never_returned_usd),
    }
    return _build_table(result, columns)


def _plot_costs(result: AdviseResult) -> list[Block]:
    labels, period = [_format_label(result, p) for p in result.policies], _format_period(result)
    series = [
        Series(part, labels, [p.evaluation.period_cost.parts[part] for p in result.policies])
        for part in _list_cost_parts(result)
    ]
    ideal, best_usd = result.clairvoyant, result.best.evaluation.usd
    assert ideal is not None
    ideal_usd = ideal.cost_usd if result.too_short_for_a_month else ideal.monthly_usd
    axes = Axis("Policy", "category"), Axis(f"Cost {period}", "usd")
    blocks: list[Block] = [
        Chart("Cost by policy", "rows", *axes, series, [ReferenceLine("oracle", y=ideal_usd)]),
        f"An oracle that knew when each prompt is next needed would pay {format_usd(ideal_usd)} "
        f"{period}. The advice costs {format_percent(ideal.best_is_above_by)} more.",
    ]
    rows = [
        [
            capitalize_first(p.name),
            format_usd(usd := p.evaluation.usd),
            _format_relative(usd, best_usd),
        ]
        for p in result.also_tried
    ]
    rule = (
        "Other breakpoints, minimum prompt sizes and mixes are advised only if they save "
        f"{format_percent(MIN_EXTRAS_SAVING)} more than a TTL and pings. The simplest wins a tie."
    )
    table = TextTable(["Also tried", f"Cost {period}", "Against the advice"], rows)
    return [*blocks, table, rule] if rows else blocks


def _format_steps(steps: Sequence[RequestStep]) -> list[str | Code]:
    blocks: list[str | Code] = []
    for step in steps:
        blocks += [step.do, Code(json.dumps(step.fields), "json")] if step.fields else [step.do]
    return blocks


def _iter_mix_section(result: AdviseResult, mix: PolicyResult, title: str) -> Iterator[Section]:
    evaluator, plan = result.evaluator, mix.evaluation.plan
    if plan.is_mixed:
        rows = [
            [scope, describe_policy(policy, evaluator.current_plan.main, evaluator.is_ttl_assumed)]
            for scope, policy in list_scopes(plan)
        ]
        table = TextTable(["Requests (the first match applies)", "Policy"], rows)
        yield Section(title, [table], is_verbose=len(rows) <= 2)


def _iter_change_sections(result: AdviseResult) -> Iterator[Section]:
    steps = result.request_settings
    if result.best is result.current:
        yield Section("The policy in use", details=partial(_format_steps, steps))
        return
    if result.verdict.kind == "advise.agent_change":
        yield from _iter_mix_section(result, result.best_by_ttl_alone, "TTLs without a proxy")
    yield from _iter_mix_section(result, result.best, "Advised policies")
    own, proxied = _split_proxy_steps(steps)
    toml = Code(format_toml(apply_overrides({}, result.best.settings)))
    summary, is_long = _format_steps(own), len(own) > _MAX_TERMINAL_STEPS
    yield Section("How to apply it", summary, lambda: ["In a scenario:", toml], is_verbose=is_long)
    if proxied:
        yield Section("In the proxy", _format_steps(proxied), is_verbose=True)


def _split_proxy_steps(steps: Sequence[RequestStep]) -> tuple[list[RequestStep], list[RequestStep]]:
    """Separate the steps for a proxy, which follow "request.proxy" within each scope."""
    own, proxied, scope, is_proxied = list[RequestStep](), list[RequestStep](), [], False
    for step in steps:
        if step.do.kind in ("request.scope", "request.unchanged", "request.exception"):
            scope, is_proxied = [step], False
        if step.do.kind == "request.proxy":
            is_proxied = True
            proxied += scope
        else:
            (proxied if is_proxied else own).append(step)
    notice = [step for step in steps if step.do.kind == "request.proxy"][:1]
    return [*own, *notice], proxied


def _build_rate_limits(result: AdviseResult) -> TextTable:
    advised = {peak.model: peak for peak in result.peaks.best}
    rows = [
        [
            now.model,
            _format_change(f"{now.requests_per_minute:,}", f"{best.requests_per_minute:,}"),
            _format_change(*map(format_tokens, (now.tokens_per_minute, best.tokens_per_minute))),
            format_tokens(best.output_tokens_per_minute),
            "included" if now.counts_reads else "exempt",
        ]
        for now in result.peaks.current
        for best in [advised[now.model]]
    ]
    columns = ["Peak minute", "Requests", "Rate-limited tokens", "Output tokens", "Cache reads"]
    return TextTable(columns, rows)


def _build_break_even_table(result: AdviseResult) -> list[Block]:
    if not result.break_evens:
        return ["No other policy is significantly costlier, so there is no break-even point."]
    rows = []
    for each in result.break_evens:
        values = describe_condition([each]).values
        limit = next(iter(values["limits"]), "not found")
        rows.append([capitalize_first(values["quantity"]), values["now"], limit, each.rival or "–"])
    return [
        TextTable(["If only this changed", "Now", "Break-even", "In favour of"], rows),
        "The read price is exact. The other values are accurate to about 10%.",
    ]


def _plot_pauses(result: AdviseResult) -> list[Block]:
    pauses = result.pauses
    if not any(pauses.returned):
        return ["No session returns after a pause."]
    labels = [*starmap(_format_range, pairwise([0, *pauses.edges_s])), "longer"]
    count = len(labels) - (pauses.returned[-1] == 0)
    series = [
        Series("Returned", labels[:count], pauses.returned[:count]),
        Series("Never returned", ["never"], [pauses.never_returned]),
    ]
    lines = [
        ReferenceLine(f"{format_duration(ttl_s)} TTL", x=bisect_left(pauses.edges_s, ttl_s) + 0.5)
        for ttl_s in result.marked_ttls_s
    ]
    idle = Axis("Time from one request’s start to the next", "category")
    return [
        Chart("How long sessions stay idle", "bars", idle, Axis("Pauses"), series, lines),
        "After a pause longer than the TTL, the history is a cache miss unless pings kept it "
        "alive. A client cannot tell which users will never return, and pings for them too.",
    ]


def _format_range(low_s: float, high_s: float) -> str:
    unit, unit_s = ("h", HOUR_S) if low_s >= HOUR_S else ("min", MINUTE_S)
    return f"{format_number(low_s / unit_s)}–{format_number(high_s / unit_s)} {unit}"


def _plot_curves(result: AdviseResult) -> list[Block]:
    by_count, by_rate = (
        [Series(curve.name, curve.x_values, curve.usd) for curve in curves]
        for curves in (result.by_ping_count, result.by_traffic)
    )
    count, cost = Axis("Maximum pings per pause"), Axis(f"Cost {_format_period(result)}", "usd")
    rate, unit_cost = (
        Axis("Requests an hour", log=True),
        Axis("Cost of 1,000 requests", "usd", True),
    )
    now = ReferenceLine("now", x=result.evaluator.requests_per_hour)
    charts = [
        Chart("Cost by ping count", "lines", count, cost, by_count),
        Chart("Cost by traffic", "lines", rate, unit_cost, by_rate, [now]),
    ]
    return [
        *(chart for chart in charts if chart.series),
        "With less traffic, the shared prefix expires between one session and the next.",
    ]
