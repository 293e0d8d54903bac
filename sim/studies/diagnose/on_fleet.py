"""The diagnosis on a fleet, where a miss costs the GPU time of its prefill."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from sim import progress
from sim.catalog.replica import resolve_replica
from sim.notes import Note
from sim.outcome.outcome import MissReason
from sim.scenario.fleet import Fleet
from sim.scenario.units import HOUR_S
from sim.simulation.case import Case
from sim.simulation.fleet_validation import require_static_fleet
from sim.simulation.serve import FleetResult, compute_fleet_cost, serve_case
from sim.studies.diagnose import parts
from sim.studies.diagnose.causes import CauseExtent, MissCause, Misses, map_miss_reasons
from sim.studies.diagnose.diagnosis import Diagnosis, build_diagnosis
from sim.studies.diagnose.fixes import (
    Fix,
    FixCandidate,
    FixEvaluation,
    FixFinder,
    FixKind,
    FixSearch,
    sample_first_days,
)
from sim.studies.diagnose.orders import (
    build_order_settings,
    describe_moves,
    find_best_order,
    get_orders,
)
from sim.studies.diagnose.prefix_matching import count_seen_tokens
from sim.studies.diagnose.repeats import Repeats
from sim.workload.columns import Floats, Ints, Longs
from sim.workload.isolation import isolate_caches
from sim.workload.projection import project_monthly

_TIER_POOLS = 4
# A fix may not raise p95 TTFT by more, as routing all traffic to one replica would.
_TOLERATED_SLOWDOWN = 1.1

_ROUTER_KINDS = {"session": "diagnose.session_router", "prefix": "diagnose.prefix_router"}


def diagnose_fleet(
    case: Case, repeats: Repeats, prompt_finders: list[FixFinder]
) -> tuple[Diagnosis, tuple[str, ...]]:
    """Return the diagnosis, and notes on it."""
    require_static_fleet(case.scenario.fleet, "diagnose")
    progress.report("Serving the traffic")
    served = serve_case(case)
    start = _summarize_fleet(case, served)
    usd_between = _PrefillPrice(served)
    misses = Misses.from_extents(
        served.outcome.usage.read_tokens,
        served.outcome.usage.prompt_tokens,
        [*_list_extents(served), (repeats.cause, repeats.tokens)],
        lambda start, end: (usd := usd_between(start, end), usd),
    )
    request_usd = np.sum([span.billed_usd for span in misses.spans], axis=0)
    gpu_cost = compute_fleet_cost(served.settings, served.replica)
    monthly_cost = replace(gpu_cost, lookups=served.monthly_usd - gpu_cost.total)
    diagnosis = build_diagnosis(start, misses, repeats, served.cost_usd, monthly_cost, request_usd)

    notes = (*served.notes, *([Note("diagnose.overloaded")] if served.overloaded else []))
    if (sample := sample_first_days(case)) is not case:
        notes += (Note("diagnose.sampled", duration_s=sample.scenario.duration),)
    small, prompts = list[FixFinder](), prompt_finders
    if case.workload.source.kind == "scenario":
        small = [parts.find_clock_fixes, parts.find_send_ahead_fixes]
        prompts = [
            parts.find_fixed_order_fixes,
            *[_find_order_fixes] * diagnosis.has_changes,
            *small,
        ]
    first = start if sample is case else _evaluate_fleet(sample)
    search = FixSearch(first, _evaluate_fleet, max_slowdown=_TOLERATED_SLOWDOWN)
    fixes = search.select_fixes(
        [*prompts, _find_router_fixes, _find_no_ttl_fixes, _find_host_tier_fixes]
    )
    others = tuple(_scale_fix(f, first, start) for f in search.evaluate_alternatives(small, fixes))
    fixes = tuple(_scale_fix(fix, first, start) for fix in fixes)
    return replace(diagnosis, fixes=fixes, alternatives=others), notes


def _evaluate_fleet(case: Case) -> FixEvaluation:
    return _summarize_fleet(case, serve_case(case))


def _scale_fix(fix: Fix, sample: FixEvaluation, whole: FixEvaluation) -> Fix:
    factor = whole.usd / sample.usd if sample.usd else 1.0
    monthly_factor = whole.monthly_usd / sample.monthly_usd if sample.monthly_usd else 1.0
    return replace(
        fix,
        saving_usd=fix.saving_usd * factor,
        monthly_saving_usd=fix.monthly_saving_usd * monthly_factor,
        monthly_cost_usd=fix.monthly_cost_usd * monthly_factor,
        cost_usd=fix.cost_usd * factor,
    )


def _compute_prefill_usd(served: FleetResult) -> float:
    replica = served.replica
    return float(
        served.outcome.totals.prefill_s.sum()
        * replica.tensor_parallel
        * replica.gpu_hour_usd
        / HOUR_S
    )


def _summarize_fleet(case: Case, served: FleetResult) -> FixEvaluation:
    price, outcome = _PrefillPrice(served), served.outcome
    monthly_usd = compute_fleet_cost(served.settings, served.replica).storage + sum(
        project_monthly(served.workload, price(usage.read_tokens, usage.prompt_tokens))
        for usage in (outcome.usage, outcome.pings)
        if usage
    )
    return FixEvaluation(
        case, _compute_prefill_usd(served) + served.cost_usd.storage, monthly_usd, outcome
    )


class _PrefillPrice:
    """Attributes the simulated prefill time to missed tokens. Later positions cost more."""

    def __init__(self, served: FleetResult) -> None:
        usage, pings = served.outcome.usage, served.outcome.pings
        self._step = served.replica.step
        work = sum(
            self._compute_work(each.read_tokens, each.prompt_tokens).sum()
            for each in (usage, pings)
            if each
        )
        self._usd_per_unit = _compute_prefill_usd(served) / work if work else 0.0

    def __call__(self, start: Ints | Longs, end: Ints | Longs) -> Floats:
        return self._compute_work(start, end) * self._usd_per_unit

    def _compute_work(self, start: Any, end: Any) -> Floats:
        prefill_s = self._step.compute_marginal_prefill_s(start, end.astype(np.float64))
        return np.asarray(np.maximum(prefill_s, 1e-15 * (end - start)))


def _list_extents(served: FleetResult) -> list[CauseExtent]:
    workload, outcome, replica = served.workload, served.outcome, served.replica
    requests, read = workload.requests, outcome.usage.read_tokens
    as_sent = np.argsort(outcome.sent_s, kind="stable").astype(np.int32)
    computed = requests.prompt_tokens + requests.kept_tokens
    seen = count_seen_tokens(isolate_caches(workload), as_sent, computed)
    # Without a miss reason the blocks were cached, but the model could not resume from them.
    unusable = (
        MissCause.NO_SNAPSHOT
        if replica.state_groups or replica.window_groups
        else MissCause.UNDER_THE_MINIMUM
    )
    limit = np.where(
        outcome.miss_reason == MissReason.NONE, unusable, map_miss_reasons(outcome.miss_reason)
    )
    extents: list[CauseExtent] = [
        (limit, read + outcome.missed_tokens),
        (MissCause.UNDER_THE_MINIMUM, seen),
    ]
    if workload.is_salted:
        extents.append((MissCause.ROUTED_ELSEWHERE, count_seen_tokens(workload, as_sent, computed)))
    return extents


def _find_order_fixes(current: FixEvaluation) -> Iterator[FixCandidate]:
    """A fleet is slow to simulate, so orders are ranked by the misses of an unbounded pool."""

    def compute_mean_new_tokens(case: Case) -> float:
        workload = isolate_caches(case.workload)
        requests = workload.requests
        computed = requests.prompt_tokens + requests.kept_tokens
        seen = count_seen_tokens(workload, workload.in_time_order, computed)
        return float((requests.prompt_tokens - seen).mean())

    best = find_best_order(current.case, compute_mean_new_tokens)
    if settings := build_order_settings(current.case.scenario, get_orders(best.scenario)):
        yield FixCandidate(
            FixKind.ORDER, describe_moves(current.case.scenario, best.scenario), settings
        )


def _has_misses(current: FixEvaluation, *reasons: MissReason) -> bool:
    return bool(np.isin(current.outcome.miss_reason, reasons).any())


def _find_router_fixes(current: FixEvaluation) -> Iterator[FixCandidate]:
    fleet = current.case.scenario.fleet or Fleet()
    if fleet.replicas * fleet.data_parallel > 1 and _has_misses(
        current, MissReason.ROUTED_ELSEWHERE, MissReason.EVICTED
    ):
        for router, kind in _ROUTER_KINDS.items():
            if router != fleet.router:
                yield FixCandidate(FixKind.ROUTER, [Note(kind)], {"fleet.router": router})


def _find_no_ttl_fixes(current: FixEvaluation) -> Iterator[FixCandidate]:
    if _has_misses(current, MissReason.EXPIRED):
        yield FixCandidate(FixKind.TTL, [Note("diagnose.no_ttl")], {"fleet.ttl": None})


def _find_host_tier_fixes(current: FixEvaluation) -> Iterator[FixCandidate]:
    fleet = current.case.scenario.fleet or Fleet()
    if fleet.tier is None and _has_misses(current, MissReason.EVICTED):
        tokens = _TIER_POOLS * resolve_replica(fleet).total_pool_tokens
        clause = Note("diagnose.host_tier", tokens=tokens)
        yield FixCandidate(FixKind.TIER, [clause], {"fleet.tier.tokens": tokens})
