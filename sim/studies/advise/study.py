"""`advise`: choose a policy, and assemble the result."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from sim import progress
from sim.notes import Note
from sim.scenario.units import MONTH_S
from sim.simulation.background import start_in_background
from sim.simulation.case import Case, Input, load
from sim.simulation.logs import ReplayCheck, check_replay
from sim.simulation.replay import Replay
from sim.studies.advise import verdict
from sim.studies.advise.bounds import CostBounds
from sim.studies.advise.break_even import BreakEvenSearch
from sim.studies.advise.clairvoyant import compute_clairvoyant_cost
from sim.studies.advise.decision import PolicyDecision, choose_policy
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.increases import list_bill_increases
from sim.studies.advise.instructions import build_instructions
from sim.studies.advise.peaks import compute_peak_rates
from sim.studies.advise.ranking import PolicyRanking
from sim.studies.advise.result import AdviseResult, PeakComparison, PolicyResult, PolicySaving
from sim.studies.result import count_requests
from sim.studies.run import compute_best_effort_range
lazy from sim.studies.usage_export import UsageExportResult, advise_on_export


def advise(
    *inputs: Input, settings: Mapping[str, Any] | None = None
) -> AdviseResult | UsageExportResult:
    """Which TTL and keep-alive policy is cheapest, by how much, and what would reverse that?"""
    case = load(*inputs, settings=settings)
    if case.has_usage_export:
        with progress.attach_preview(None):
            return advise_on_export(case, advise)
    case.workload.source.require_prefixes()
    evaluator = PolicyEvaluator(case)
    check = partial(check_replay, case, evaluator.current_replay)
    get_replay_check = start_in_background(check, case)
    decision = choose_policy(evaluator)
    with progress.report_stage("Finding break-even points", None):
        logged = get_replay_check()
        get_clairvoyant = start_in_background(
            partial(compute_clairvoyant_cost, evaluator, decision.best), case
        )
        result, replayed = _build_result(decision, logged)
        progress.report_preview(result)  # The details take longer than the choice.
        peaks = PeakComparison(*map(compute_peak_rates, (evaluator.current_replay, replayed)))
        del replayed
        return replace(
            _add_break_evens(result, decision), peaks=peaks, clairvoyant=get_clairvoyant()
        )


def find_best_policy(case: Case) -> PolicyResult:
    """Return the policy that `advise` chooses, ignoring the bounds of a log."""
    evaluator = PolicyEvaluator(case.replace_workload(replace(case.workload, censored=None)))
    return PolicyResult.from_evaluation(choose_policy(evaluator).best, evaluator)


def is_undecidable(case: Case) -> bool:
    """Whether the two bounds of a log favour different policies."""
    censored = case.workload.censored
    is_inconclusive = censored is not None and censored.is_inconclusive
    return is_inconclusive and not choose_policy(PolicyEvaluator(case)).is_made


def _build_result(
    decision: PolicyDecision, logged: ReplayCheck | None
) -> tuple[AdviseResult, Replay]:
    """Return the result without break-evens, peaks and clairvoyant cost, and the best replay."""
    ranking, best, is_decided = decision.ranking, decision.best, decision.is_made
    evaluator, current = ranking.evaluator, ranking.evaluator.current
    case, workload = evaluator.case, evaluator.workload
    ties = ranking.list_ties(best) if is_decided else []
    alternatives = ranking.list_alternatives(best) if is_decided else []
    shown = ranking.list_shown(best)
    # The bounds are those of the advised change, or else of the alternative with the longest TTL.
    longest = max(
        alternatives, key=lambda each: (each.plan.main.ttl_s, not each.pings), default=best
    )
    bounded = [current, longest if best is current else best]
    bounds = decision.bounds or CostBounds.from_evaluations(evaluator, bounded)
    bounds_usd = bounds.total_usd if bounds else {}
    policies = {
        each: PolicyResult.from_evaluation(each, evaluator, bounds_usd.get(each))
        for each in ranking.contenders
    }
    replayed = evaluator.get_replay(best)
    cost_range = compute_best_effort_range(replayed)
    increases, saving = list_bill_increases(evaluator, best), _compute_saving(decision)
    risks = [
        *verdict.iter_increase_risks(evaluator, increases),
        *verdict.iter_prefix_risks(evaluator),
        *(verdict.iter_effort_risks(ranking, best) if is_decided else ()),
        *(verdict.iter_bound_risks(evaluator, bounds, best) if bounds else ()),
        *verdict.iter_input_risks(evaluator, cost_range),
    ]
    notes = [
        *_describe_interval(ranking, alternatives[0] if alternatives else current, best),
        *_describe_validation(evaluator, saving),
        *replayed.notes,
        *(logged.notes if logged else ()),
    ]
    return AdviseResult(
        case=case,
        verdict=verdict.build_verdict(ranking, best) if is_decided else _describe_doubt(decision),
        decided=is_decided,
        current=policies[current],
        best=policies[best],
        best_by_ttl_alone=policies[decision.best_by_ttl_alone],
        policies=[policies[each] for each in shown],
        also_tried=[policy for each, policy in policies.items() if each not in shown],
        ties=[each.name for each in ties],
        saving=saving,
        increases=increases,
        break_evens=[],
        risks=risks,
        clairvoyant=None,
        range=cost_range,
        request_settings=build_instructions(decision),
        peaks=PeakComparison([], []),
        requests=count_requests(workload),
        span_s=workload.span_s,
        too_short_for_a_month=not workload.can_project_month,
        price_date=replayed.price_schedule.price_date,
        logged=logged,
        notes=(*notes, *workload.source.notes),
        evaluator=evaluator,
        bounds=bounds,
        charted=[best, current, *ties[:1], *alternatives],
    ), replayed


def _add_break_evens(result: AdviseResult, decision: PolicyDecision) -> AdviseResult:
    ranking, best, evaluator = decision.ranking, decision.best, decision.ranking.evaluator
    alternatives = ranking.list_alternatives(best) if decision.is_made else []
    break_evens = BreakEvenSearch(evaluator, best, alternatives).find_break_evens()
    if decision.is_made and set(ranking.list_ties(best)) & set(ranking.list_shown(best)):
        # Any small change reverses a tie.
        break_evens = [each for each in break_evens if each.value is not None]
    first_risks = [
        *verdict.iter_increase_risks(evaluator, result.increases),
        *verdict.iter_prefix_risks(evaluator),
        *verdict.iter_break_even_risks(break_evens),
    ]
    risks = list(dict.fromkeys([*first_risks, *result.risks]))
    return replace(result, break_evens=break_evens, risks=risks)


def _describe_doubt(decision: PolicyDecision) -> Note:
    censored = decision.ranking.evaluator.case.workload.censored
    assert decision.bounds and censored  # noqa: PT018
    changed, stable = (each.phrase for each in decision.bounds.cheapest_by_bound)
    return Note("advise.undecided", if_stable=stable, if_changed=changed, remedy=censored.remedy)


def _describe_interval(
    ranking: PolicyRanking, other: PolicyEvaluation, best: PolicyEvaluation
) -> list[Note]:
    if (interval := ranking.intervals.estimate_saving(other, best)) is None:
        return [Note("advise.no_interval")]
    return [Note("advise.interval", unit=interval.over)] if interval.low < interval.high else []


def _describe_validation(evaluator: PolicyEvaluator, saving: PolicySaving) -> list[Note]:
    if saving.held_out_usd is None:
        return []
    return [Note("advise.held_out", amount=verdict.describe_amount(evaluator, saving.held_out_usd))]


def _compute_saving(decision: PolicyDecision) -> PolicySaving:
    ranking, best = decision.ranking, decision.best
    evaluator, current = ranking.evaluator, ranking.evaluator.current
    interval = ranking.intervals.estimate_saving(current, best)
    if interval and not evaluator.workload.can_project_month:
        factor = MONTH_S / evaluator.covered_s
        interval = replace(interval, low=interval.low * factor, high=interval.high * factor)
    return PolicySaving(
        usd=current.cost.total - best.cost.total,
        monthly_usd=current.monthly_usd - best.monthly_usd,
        share=(current.usd - best.usd) / (current.usd or 1),
        monthly_interval_usd=interval,
        held_out_usd=decision.compute_held_out_saving(),
    )
