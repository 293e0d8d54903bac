"""The verdict and its risks, as notes."""

from collections.abc import Iterator, Sequence

import numpy as np

from sim.formatting import format_usd
from sim.notes import Note
from sim.scenario.units import HOUR_S
from sim.studies.advise.agents import list_coding_agents
from sim.studies.advise.bounds import CostBounds
from sim.studies.advise.break_even import PolicyBreakEven
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.increases import BillIncrease
from sim.studies.advise.intervals import SavingInterval
from sim.studies.advise.ranking import NEGLIGIBLE_SHARE, PolicyRanking
from sim.studies.run import CostRange
from sim.workload.workload import NO_INDEX

_MIN_COVERED_TTLS, _MIN_STABLE_SHARE = 3, 0.6
_MAX_NAMED_INCREASES = 5
# The note kinds of each break-even quantity: its name, and its value.
_QUANTITY_KINDS = {
    "return_rate": ("advise.return_rate", "advise.share_value"),
    "median_pause_s": ("advise.median_pause", "advise.duration_value"),
    "read_price": ("advise.read_price", "advise.price_value"),
    "early_loss": ("advise.early_loss", "advise.share_value"),
    "requests_per_hour": ("advise.request_rate", "advise.rate_value"),
}


def describe_amount(
    evaluator: PolicyEvaluator, usd: float, interval: SavingInterval | None = None
) -> Note:
    if interval is None or format_usd(interval.low) == format_usd(interval.high):
        return Note("advise.amount", usd=usd, period=evaluator.period)
    return Note("advise.amount_with_interval", usd=usd, period=evaluator.period, **vars(interval))


def build_verdict(ranking: PolicyRanking, best: PolicyEvaluation) -> Note:
    """For a coding agent, what its user can set comes before a policy that needs a proxy."""
    evaluator, current, ttl_alone = ranking.evaluator, ranking.current, ranking.best_by_ttl_alone
    verdict = _build_policy_verdict(ranking, best)
    if not _needs_proxy(ranking, best):
        return verdict
    with_proxy = verdict[0].lower() + verdict[1:]
    if not ranking.is_significantly_cheaper(ttl_alone, current):
        return Note("advise.agent_keep", with_proxy=with_proxy)
    interval = ranking.intervals.estimate_saving(current, ttl_alone)
    return Note(
        "advise.agent_change",
        action=evaluator.describe_change(ttl_alone),
        amount=describe_amount(evaluator, current.usd - ttl_alone.usd, interval),
        with_proxy=with_proxy,
    )


def _needs_proxy(ranking: PolicyRanking, best: PolicyEvaluation) -> bool:
    is_ttl_alone = best is ranking.current or best.plan.is_ttl_alone(ranking.current.plan)
    return not is_ttl_alone and bool(list_coding_agents(ranking.evaluator.workload))


def _build_policy_verdict(ranking: PolicyRanking, best: PolicyEvaluation) -> Note:
    evaluator, current = ranking.evaluator, ranking.evaluator.current
    tie = next((each for each in ranking.list_ties(best) if each in ranking.list_shown(best)), None)
    if best is current:
        return _build_keep_verdict(ranking, tie)
    action, saving_usd = evaluator.describe_change(best), current.usd - best.usd
    if not ranking.is_significantly_cheaper(best, current):
        amount = describe_amount(evaluator, saving_usd)
        if ranking.get_complexity(best) < ranking.get_complexity(current):
            return Note("advise.tie_simpler", action=action, current=current.phrase, amount=amount)
        return Note("advise.tie_unsettled", best=best.phrase, current=current.phrase, amount=amount)
    return Note(
        "advise.change_with_tie" if tie else "advise.change",
        action=action,
        amount=describe_amount(
            evaluator, saving_usd, ranking.intervals.estimate_saving(current, best)
        ),
        share=saving_usd / current.usd,
        other=tie and tie.phrase,
    )


def _build_keep_verdict(ranking: PolicyRanking, tie: PolicyEvaluation | None) -> Note:
    evaluator, current = ranking.evaluator, ranking.evaluator.current
    if not any(each.read_tokens.any() for each in evaluator.evaluations):
        min_tokens = min(endpoint.rules.min_tokens for endpoint in evaluator.endpoints)
        if evaluator.workload.requests.prompt_tokens.max() < min_tokens:
            return Note("advise.keep_short_prompts", current=current.phrase, min_tokens=min_tokens)
        return Note("advise.keep_no_reuse", current=current.phrase)
    if evaluator.is_ttl_assumed and not evaluator.can_ping:
        uncached_usd = evaluator.current_replay.bill.compute_uncached_costs() @ evaluator.weights
        effect = _describe_effect(float(uncached_usd) + current.period_cost.lookups - current.usd)
        model = evaluator.endpoints[0].name
        return Note("advise.keep_automatic", model=model, effect=effect, period=evaluator.period)
    if not (other := tie or next(iter(ranking.list_alternatives(current)), None)):
        return Note("advise.keep_no_saving", current=current.phrase)
    interval = None if tie else ranking.intervals.estimate_saving(other, current)
    amount = describe_amount(evaluator, abs(other.usd - current.usd), interval)
    kind = "advise.keep_tie" if tie else "advise.keep"
    return Note(kind, current=current.phrase, other=other.phrase, amount=amount)


def iter_increase_risks(
    evaluator: PolicyEvaluator, increases: Sequence[BillIncrease]
) -> Iterator[Note]:
    """Name those whose bills would rise."""
    named = [
        Note(
            "advise.increase",
            by="route" if each.by == "traffic" else each.by,
            name=each.name or Note("advise.unnamed_project"),
            usd=each.increase_usd,
            share=each.share,
        )
        for each in increases[:_MAX_NAMED_INCREASES]
    ]
    if other_count := len(increases) - len(named):
        named.append(Note("advise.other_increases", count=other_count))
    if named:
        yield Note("advise.increases", increases=named, period=evaluator.period)


def iter_prefix_risks(evaluator: PolicyEvaluator) -> Iterator[Note]:
    """Warn if prompts mostly change over a pause."""
    requests, following = evaluator.workload.requests, evaluator.workload.next_request
    rows = np.flatnonzero((following != NO_INDEX) & (evaluator.pauses.pause_s[following] > 0))
    rows = rows[~requests.answered[following[rows]]]
    sent = requests.prompt_tokens[rows]
    kept = np.minimum(evaluator.reuse.seen_tokens[following[rows]], sent)
    if kept.sum() < _MIN_STABLE_SHARE * sent.sum():
        yield Note("advise.prefix_changes", share=round(1 - kept.sum() / sent.sum(), 2))


def iter_break_even_risks(break_evens: Sequence[PolicyBreakEven]) -> Iterator[Note]:
    """Yield a note for each alternative that can win, or one that says that none can."""
    groups: dict[PolicyEvaluation, dict[str, list[PolicyBreakEven]]] = {}
    for each in break_evens:
        if each.alternative:
            groups.setdefault(each.alternative, {}).setdefault(each.quantity, []).append(each)
    for alternative, by_quantity in groups.items():
        conditions = list(map(describe_condition, by_quantity.values()))
        yield Note("advise.break_even", alternative=alternative.phrase, conditions=conditions)
    if break_evens and not groups:
        quantities = [Note(_QUANTITY_KINDS[each.quantity][0]) for each in break_evens]
        yield Note("advise.no_break_even", quantities=quantities)


def describe_condition(break_evens: Sequence[PolicyBreakEven]) -> Note:
    """`break_evens` are those of one quantity."""
    name_kind, value_kind = _QUANTITY_KINDS[break_evens[0].quantity]

    def describe_value(value: float) -> Note:
        if value_kind == "advise.share_value":
            return Note(value_kind, value=round(value, 2 if 0.05 < value < 0.95 else 3))
        return Note(value_kind, value=float(f"{value:.2g}"))

    now = break_evens[0].now
    limits = [
        Note(
            "advise.below" if each.value < now else "advise.above", value=describe_value(each.value)
        )
        for each in break_evens
        if each.value is not None
    ]
    quantity = Note(name_kind)
    return Note("advise.condition", quantity=quantity, limits=limits, now=describe_value(now))


def iter_effort_risks(ranking: PolicyRanking, best: PolicyEvaluation) -> Iterator[Note]:
    """Say what simpler policies than `best` save, and what a more complex one would."""
    evaluator, ttl_alone, basic = ranking.evaluator, ranking.best_by_ttl_alone, ranking.best_basic
    current, period = evaluator.current, evaluator.period
    if best is not current and not best.plan.is_ttl_alone(current.plan):
        kind = "advise.no_ttl_alone" if ttl_alone is current else "advise.ttl_alone"
        effect = _describe_effect(current.usd - ttl_alone.usd)
        if not _needs_proxy(ranking, best):  # The verdict then says it.
            yield Note(kind, policy=ttl_alone.phrase, effect=effect, period=period)
        is_useful = basic.usd < current.usd and not best.plan.is_basic(current.plan)
        if is_useful and ranking.is_significantly_cheaper(basic, ttl_alone):
            amount = describe_amount(evaluator, current.usd - basic.usd)
            yield Note("advise.basic_policy", policy=basic.phrase, amount=amount)
    if cheaper := ranking.find_cheaper_with_extras(best):
        amount = describe_amount(evaluator, best.usd - cheaper.usd)
        yield Note("advise.extras", policy=cheaper.phrase, amount=amount)


def iter_bound_risks(
    evaluator: PolicyEvaluator, bounds: CostBounds, best: PolicyEvaluation
) -> Iterator[Note]:
    """Bound the saving of the advised change or, if there is none, of the one that could pay."""
    current, censored = evaluator.current, evaluator.case.workload.censored
    candidates = (best, *reversed(bounds.cheapest_by_bound))
    changed = next((each for each in candidates if each is not current), current)
    if_stable, if_changed = bounds.compute_savings(changed, current)
    if censored and abs(if_stable - if_changed) > NEGLIGIBLE_SHARE * current.usd:
        yield Note(
            "advise.bounds",
            gap_count=censored.gap_count,
            policy=changed.phrase,
            if_stable=_describe_effect(if_stable),
            if_changed=_describe_effect(if_changed),
            period=evaluator.period,
        )


def iter_input_risks(evaluator: PolicyEvaluator, cost_range: CostRange | None) -> Iterator[Note]:
    """Yield the risks of a best-effort cache, a named cache and a short log."""
    rates, source, ttl_s = evaluator.rates, evaluator.workload.source.kind, evaluator.ttls_s[-1]
    if cost_range:
        low, high = cost_range.low_usd, cost_range.high_usd
        if evaluator.workload.can_project_month:
            low, high = cost_range.low_monthly_usd, cost_range.high_monthly_usd
        yield Note("advise.best_effort", low_usd=low, high_usd=high, period=evaluator.period)
    if evaluator.is_named and (read_saving_usd := (rates.plain - rates.read).mean()) > 0:
        stored_s, storage_usd = next(iter(rates.storage.items()))
        hourly_usd = storage_usd.mean() / stored_s * HOUR_S
        yield Note("advise.storage", read_count=float(hourly_usd / read_saving_usd))
    is_short = source != "scenario" and evaluator.covered_s < _MIN_COVERED_TTLS * ttl_s
    if is_short and not evaluator.is_ttl_assumed:
        yield Note("advise.short_log", source=source, span_s=evaluator.covered_s, ttl_s=ttl_s)


def _describe_effect(saving_usd: float) -> Note:
    return Note("advise.saves" if saving_usd >= 0 else "advise.loses", usd=abs(saving_usd))
