"""The cheapest fleets that meet the latency target, or the reason that none does."""

from collections.abc import Iterator
from math import inf

from sim import progress
from sim.notes import Note
from sim.scenario.fleet import Fleet
from sim.simulation.case import Case
from sim.simulation.serve import list_fleet_notes
from sim.studies.plan.candidate import FleetCandidate
from sim.studies.plan.candidates import (
    allows_autoscaling,
    allows_disaggregation,
    list_candidate_notes,
    list_candidates,
    list_disaggregated_candidates,
)
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.option import FleetOption, build_option
from sim.studies.plan.peak import count_request_tokens
from sim.studies.plan.pools import find_cheapest_pools
from sim.studies.plan.scaling import ScalingSearch
from sim.studies.plan.search import SizedFleet, evaluate_size, find_cheapest_fleets

FINALIST_COUNT = 4  # The plan and its runners-up.
_MAX_DISAGGREGATED_COST = 1.25  # As a multiple of the best aggregated fleet's.


class FleetSelection:
    def __init__(self, case: Case, count: int) -> None:
        """Search for the best fleet and up to `count` − 1 runners-up."""
        self.candidates = list_candidates(case)
        self.disaggregated_candidates: list[FleetCandidate] = []
        with progress.report_stage("Finding the peak", 0.0):
            self.evaluator = evaluator = FleetEvaluator(case, self.candidates[0].replica.step)
        settings = case.scenario.fleet or Fleet(), case.scenario.plan
        self._is_disaggregating = allows_disaggregation(*settings)
        self._is_autoscaling = allows_autoscaling(*settings)
        # Both start from the finalists, so the best fleet must not depend on `count`.
        finalist_count = (
            FINALIST_COUNT if self._is_disaggregating or self._is_autoscaling else count
        )
        fleets = self._search_fleets(finalist_count)
        if not all(evaluator.evaluate_all_periods(f.candidate, f.replicas).meets for f in fleets):
            evaluator.checks_whole_run = True
            fleets = self._search_fleets(finalist_count)
        pairs = zip(fleets, self._add_autoscaling(fleets), strict=True)
        ranked = sorted(pairs, key=lambda pair: pair[1].rank)[:count]
        self.fleets = [static for static, _ in ranked]
        """As sized for the peak."""
        self.deployments = [deployment for _, deployment in ranked]
        """The same fleets, autoscaled where that is allowed and cheaper."""

    def _search_fleets(self, count: int) -> list[SizedFleet]:
        evaluator, candidates = self.evaluator, self.candidates
        if candidates[0].decode_replica:
            best = find_cheapest_pools(evaluator, candidates)
            return [best] if best else []
        routed = candidates
        if not evaluator.case.scenario.plan.routers:
            # The first default router is usually best, so others run on the finalists only.
            routed = [each for each in candidates if each.router == candidates[0].router]
            finalists = find_cheapest_fleets(evaluator, routed, count)
            hardware = {fleet.candidate.hardware_key for fleet in finalists}
            candidates = [
                each for each in candidates if each.hardware_key in hardware
            ] or candidates
        fleets = find_cheapest_fleets(evaluator, candidates, count)
        if self._is_disaggregating and (best := self._search_pools(routed, fleets)):
            return sorted([*fleets[: count - 1], best], key=lambda fleet: fleet.rank)
        return fleets

    def _search_pools(
        self, candidates: list[FleetCandidate], finalists: list[SizedFleet]
    ) -> SizedFleet | None:
        if finalists and not self.evaluator.case.scenario.plan.gpus:
            platforms = {(f.candidate.gpu, f.candidate.replica.engine) for f in finalists}
            candidates = [c for c in candidates if (c.gpu, c.replica.engine) in platforms]
        self.disaggregated_candidates = list_disaggregated_candidates(self.evaluator, candidates)
        max_usd = _MAX_DISAGGREGATED_COST * finalists[0].monthly_usd if finalists else inf
        return find_cheapest_pools(self.evaluator, self.disaggregated_candidates, max_usd)

    def _add_autoscaling(self, fleets: list[SizedFleet]) -> list[SizedFleet]:
        if not self._is_autoscaling:
            return fleets
        search, deployments = ScalingSearch(self.evaluator), list[SizedFleet]()
        for fleet in fleets:
            max_usd = min(each.monthly_usd for each in (*fleets, *deployments))
            deployments.append(search.find_cheapest(fleet, max_usd) or fleet)
        return deployments

    @property
    def options(self) -> list[FleetOption]:
        return [build_option(self.evaluator, fleet) for fleet in self.deployments]

    def list_notes(self) -> Iterator[str]:
        case, peaks = self.evaluator.case, self.evaluator.peaks
        yield from list_candidate_notes(case.scenario.fleet or Fleet(), case.scenario.plan)
        if peaks.case is not case:
            yield Note("plan.duration_extended", span_s=peaks.case.workload.span_s)
        for fleet in self.deployments[:1]:
            if self._is_disaggregating and not fleet.candidate.decode_replica:
                yield Note("plan.disaggregation_not_cheaper")
            if self._is_autoscaling and not fleet.candidate.mean_replicas:
                yield Note("plan.autoscaling_not_cheaper")
            yield from list_fleet_notes(fleet.candidate.fleet, fleet.candidate.replica)

    def explain_failure(self) -> Note:
        """Return why no fleet meets the target."""
        evaluator, target = self.evaluator, self.evaluator.target
        bounds = {each: evaluator.estimate_lower_bound(each) for each in self.candidates}
        fastest = min(bounds, key=lambda candidate: bounds[candidate].target_ratio)
        bound, hardware = bounds[fastest], fastest.replica.description
        if evaluator.can_fit_longest_request(fastest) and not bound.meets:
            if target.compute_ratio(bound.ttft_s, 0) <= 1:
                return Note("plan.decode_too_slow", hardware=hardware, tpot_s=bound.tpot_s)
            return Note(
                "plan.prefill_too_slow", hardware=hardware, ttft_s=bound.ttft_s, name=target.name
            )
        candidates = [each for each in bounds if bounds[each].meets] or self.candidates
        fleets = [
            evaluate_size(evaluator, candidate, replicas)
            for candidate in candidates
            for replicas in evaluator.list_simulated_counts(candidate)
        ]
        peaks, seeds = evaluator.peaks, range(evaluator.replications)
        workloads = [peaks.get_peak(evaluator.design_load, seed).workload for seed in seeds]
        tokens = max(int(count_request_tokens(each).max()) for each in (peaks.longest, *workloads))
        pool_tokens = max(candidate.replica.pool_tokens for candidate in candidates)
        if not fleets or tokens > pool_tokens:
            return Note("plan.request_too_long", tokens=tokens, pool_tokens=pool_tokens)
        closest = min(fleets, key=lambda fleet: (fleet.evaluation.target_ratio, -fleet.replicas))
        plan = evaluator.case.scenario.plan
        is_at_limit = closest.replicas >= plan.max_replicas - plan.spare_replicas
        return Note(
            "plan.replica_limit" if is_at_limit else "plan.misses_too_slow",
            replicas=closest.replicas,
            hardware=closest.candidate.replica.description,
            latency=target.describe_latency(closest.evaluation.ttft_s, closest.evaluation.tpot_s),
        )
