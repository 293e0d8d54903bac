"""Simulating a candidate at a peak, and comparing its latency with the target."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from math import inf
from typing import NamedTuple

import numpy as np

from sim.catalog.step_time import StepTime
from sim.fleet import EarlyStopCondition, FleetOutcome, simulate_fleet
from sim.fleet.overload import find_overload
from sim.outcome.summary import compute_ttft_s
from sim.scenario.fleet import FleetEvent
from sim.simulation.case import Case
from sim.simulation.evaluator import Evaluator, Infeasible, InfeasibleCause, raise_if_invalid
from sim.simulation.serve.utilization import compute_eviction_age_s
from sim.studies.plan.candidate import FleetCandidate
from sim.studies.plan.peak import Peak, Peaks
from sim.studies.plan.periods import MAX_WHOLE_RUN_REQUESTS, list_periods
from sim.studies.plan.target import FleetEvaluation, LatencyTarget, select_worst
from sim.workload.columns import Floats, Ints, Longs
from sim.workload.workload import SessionStage, Workload

_GENERATED_REPLICATIONS = 3
_MAX_SCALED_REQUESTS = 500_000  # In one run at a multiple of the traffic.
# Separate pools can keep more than one LRU pool of their joint size, but not one twice as large.
_POOL_BOUND_MULTIPLE = 2
_EARLY_STOP_RATIO = 3.0  # Above this multiple of the target, the exact ratio guides no search.


class WholeRun(NamedTuple):
    """How a fleet served all the traffic from a cold start."""

    overall: FleetEvaluation
    """As `run` reports it."""
    worst_period: FleetEvaluation


class FleetEvaluator(Evaluator):
    """Evaluates candidates on a case's peaks. `step` weights the requests to locate the peak."""

    def __init__(self, case: Case, step: StepTime) -> None:
        super().__init__(case, "Simulating the peak")
        plan = case.scenario.plan
        self.target = LatencyTarget(*plan.targets_s, plan.percentile, plan.headroom)
        self.peaks = Peaks(case, step)
        self.design_load = 1 + plan.headroom
        self.replications = plan.replications or (1 if case.files else _GENERATED_REPLICATIONS)
        self.checks_whole_run = len(self.peaks.whole.workload) <= MAX_WHOLE_RUN_REQUESTS
        """Whether `evaluate_fleet` simulates all the traffic too. A large search defers that."""
        self._history = defaultdict[Hashable, dict[tuple[float, int], FleetEvaluation]](dict)
        """The complete runs of this search: by fleet key, then by load and replication."""
        self._fleet_keys: dict[tuple[FleetCandidate, int], Hashable] = {}
        """Every candidate that shares a key is listed, since threads evaluate them in any order."""
        self._latest_whole_run: dict[Hashable, FleetOutcome] = {}

    def evaluate_fleet(self, candidate: FleetCandidate, replicas: int) -> FleetEvaluation:
        """Return the worst evaluation with headroom on any seed, or without headroom; or the
        first that fails, which may be that of an off-peak period or of the whole run."""
        loads = [(self.design_load, seed) for seed in range(self.replications)] + [(1.0, 0)]
        worst = self.evaluate_peak(candidate, replicas, *loads[0])
        for load in loads[1:]:
            if worst.meets:
                worst = select_worst(worst, self.evaluate_peak(candidate, replicas, *load))
        if worst.meets and self.checks_whole_run:
            whole = self.evaluate_all_periods(candidate, replicas)
            return worst if whole.meets else whole
        return worst

    def evaluate_all_periods(self, candidate: FleetCandidate, replicas: int) -> FleetEvaluation:
        """Return the worst of the whole run and its periods, without the spares or with them."""
        return select_worst(
            *self.evaluate_whole_run(candidate, replicas),
            *self.evaluate_whole_run(*candidate.include_spares(replicas)),
        )

    def evaluate_peak(
        self,
        candidate: FleetCandidate,
        replicas: int,
        load: float,
        replication: int = 0,
        stop_ratio: float | None = None,
    ) -> FleetEvaluation:
        """Simulate the peak at `load` times the traffic. With `stop_ratio`, stop as soon as the
        TTFT is certain to exceed that multiple of its target."""

        def measure_peak() -> FleetEvaluation:
            peak = self.peaks.get_peak(load, replication)
            early_stop = self._build_early_stop(peak, stop_ratio) if stop_ratio else None
            outcome = self.simulate(candidate, replicas, peak, replication, early_stop=early_stop)
            return self._summarize(peak, outcome)

        fleet_key = self._fleet_keys[candidate, replicas] = candidate.build_key(replicas)
        history = self._history[fleet_key]
        if (load, replication) not in history:
            result = self._evaluate(measure_peak, fleet_key, load, replication, stop_ratio)
            if isinstance(result, Infeasible):
                if result.cause is InfeasibleCause.STOPPED_EARLY:
                    return FleetEvaluation(_EARLY_STOP_RATIO, overloaded=True)
                result = FleetEvaluation()
            history[load, replication] = result
        return history[load, replication]

    def probe_peak(self, candidate: FleetCandidate, replicas: int, load: float) -> FleetEvaluation:
        """Evaluate the peak, stopping early if the fleet is far from the target."""
        return self.evaluate_peak(candidate, replicas, load, stop_ratio=_EARLY_STOP_RATIO)

    def can_meet_target(self, candidate: FleetCandidate, replicas: int) -> bool:
        """Whether the fleet passes the lower bound and the first seed."""
        return (
            self.estimate_lower_bound(candidate, replicas).meets
            and self.evaluate_peak(candidate, replicas, self.design_load, stop_ratio=1).meets
        )

    def evaluate_whole_run(self, candidate: FleetCandidate, replicas: int) -> WholeRun:
        def measure_whole_run() -> WholeRun:
            whole, as_run = self.peaks.whole, self.peaks.as_run
            outcome = self.simulate(candidate, replicas, whole)
            ratios = [
                target.compute_ratio(*target.measure_latency(outcome, rows))
                for rows, target in self._periods
            ]
            worst_period = self._summarize(whole, outcome, self._periods[np.argmax(ratios)])
            if as_run is not whole:
                outcome = self.simulate(candidate, replicas, as_run)
            return WholeRun(self._summarize(as_run, outcome), worst_period)

        key = "whole_run", self.peaks.step, candidate.build_key(replicas)
        return self.require(lambda _: measure_whole_run(), key=key)

    def get_load_history(
        self, candidate: FleetCandidate, replicas: int
    ) -> dict[float, FleetEvaluation]:
        """Return a fleet's complete runs so far on the first seed, by ascending load."""
        history = self._history[candidate.build_key(replicas)]
        return {load: history[load, seed] for load, seed in sorted(history) if not seed}

    def iter_simulated_fleets(self) -> Iterator[tuple[FleetCandidate, int, FleetEvaluation]]:
        """Yield each fleet that has served the peak with headroom, and its first seed's result."""
        for (candidate, replicas), key in self._fleet_keys.items():
            if evaluation := self._history[key].get((self.design_load, 0)):
                yield candidate, replicas, evaluation

    def list_simulated_counts(self, candidate: FleetCandidate) -> list[int]:
        """Return the replica counts at which the candidate has served a peak to its end."""
        histories = (
            (replicas, self._history.get(candidate.build_key(replicas), {}))
            for replicas in range(1, self.case.scenario.plan.max_replicas + 1)
        )
        return [n for n, runs in histories if any(run.target_ratio < inf for run in runs.values())]

    def simulate(
        self,
        candidate: FleetCandidate,
        replicas: int,
        peak: Peak,
        replication: int = 0,
        events: Sequence[FleetEvent] = (),
        early_stop: EarlyStopCondition | None = None,
    ) -> FleetOutcome:
        fleet = candidate.build_fleet(replicas).model_copy(update={"events": list(events)})
        seed, (replica, *decode) = self.case.scenario.seed + replication, candidate.pool_replicas
        run = partial(
            simulate_fleet,
            peak.workload,
            fleet,
            replica,
            seed,
            early_stop,
            *decode,
            is_timeline_coarse=True,
        )
        if events or early_stop or peak.workload is not self.peaks.whole.workload:
            return run()
        # The peak of a short trace is all of it, and is evaluated just before the whole run.
        key, latest = (candidate.build_key(replicas), seed), self._latest_whole_run
        if key not in latest:
            latest = self._latest_whole_run = {key: run()}
        return latest[key]

    def can_simulate_load(self, load: float) -> bool:
        """Whether that multiple of the traffic has requests, and few enough for a search."""
        if load > 2 and load * len(self.peaks.today.workload) > _MAX_SCALED_REQUESTS:
            return False
        key = "has_requests", self.peaks.step, load
        result = self.evaluate(lambda _: self.peaks.get_peak(load).measured.any(), key=key)
        return not isinstance(result, Infeasible) and bool(result)

    def can_fit_longest_request(self, candidate: FleetCandidate) -> bool:
        def simulate_longest() -> None:
            simulate_fleet(
                self.peaks.longest,
                candidate.build_fleet(1),
                candidate.replica,
                0,
                is_timeline_coarse=True,
            )

        return self._evaluate(simulate_longest, *candidate.pool_replicas) is None

    def estimate_lower_bound(
        self, candidate: FleetCandidate, replicas: int | None = None
    ) -> FleetEvaluation:
        """Return the latency if each request had an idle replica and read every repeated token,
        or as many as the pools of `replicas` could keep."""
        if not self.can_fit_longest_request(candidate):
            return FleetEvaluation()
        peak, replica = self.peaks.get_peak(self.design_load), candidate.replica
        pool_tokens = inf
        if replicas and not (peak.workload.pings or candidate.fleet.tier):
            pool_tokens = _POOL_BOUND_MULTIPLE * replicas * replica.total_pool_tokens
        decoder = candidate.pool_replicas[-1]
        drafts = decoder.verified_tokens, decoder.draft_acceptance
        key = "bound", self.peaks.step, replica.step, decoder.step, *drafts

        def bound_peak(_: Case) -> FleetEvaluation:
            rows, read_tokens = np.flatnonzero(peak.measured), peak.compute_read_tokens(pool_tokens)
            return _estimate_unloaded(self.target, candidate, peak.workload, rows, read_tokens)

        return select_worst(
            self.require(bound_peak, key=(*key, pool_tokens)),
            self.require(lambda _: self._bound_periods(candidate), key=key),
        )

    def _bound_periods(self, candidate: FleetCandidate) -> FleetEvaluation:
        workload, read_tokens = self.peaks.whole.workload, self._ideal_read_tokens
        return select_worst(
            *(
                _estimate_unloaded(target, candidate, workload, rows, read_tokens[rows])
                for rows, target in self._periods
            )
        )

    def _evaluate[T](self, measure: Callable[[], T], *key: Hashable) -> T | Infeasible:
        key = measure.__name__, self.peaks.step, *key
        return raise_if_invalid(self.evaluate(lambda _: measure(), key=key))

    @cached_property
    def _periods(self) -> list[tuple[Ints, LatencyTarget]]:
        workload, target = self.peaks.whole.workload, self.target
        periods = list_periods(workload, self.peaks.length_s, target.percentile)
        return [(rows, replace(target, percentile=percentile)) for rows, percentile in periods]

    @cached_property
    def _ideal_read_tokens(self) -> Floats:
        """For each row of the whole traffic, from a pool that never evicts."""
        whole = self.peaks.whole
        read_tokens = np.zeros(len(whole.workload))
        read_tokens[whole.measured] = whole.compute_read_tokens()
        return read_tokens

    def _build_early_stop(self, peak: Peak, stop_ratio: float) -> EarlyStopCondition | None:
        if not self.target.ttft_s:
            return None
        measured_count = int(peak.measured.sum())
        later_count = int((peak.workload.requests.arrival_s >= peak.warm_up_s).sum())
        # The factor 1.2 covers warm-up requests that closed-loop sessions delay into the peak.
        max_late = int(1.2 * measured_count * (1 - self.target.percentile / 100)) + 2
        max_late += later_count - measured_count
        return EarlyStopCondition(stop_ratio * self.target.ttft_s, max_late, peak.warm_up_s)

    def _summarize(
        self, peak: Peak, outcome: FleetOutcome, period: tuple[Ints, LatencyTarget] | None = None
    ) -> FleetEvaluation:
        """Summarize the peak's requests, or those of one period within it."""
        requests, usage = peak.workload.requests, outcome.usage
        rows, target = period or (peak.measured, self.target)
        length_s = max(np.ptp(requests.arrival_s[rows]), 1) if period else peak.length_s
        ttft_s, stage = compute_ttft_s(outcome)[rows], requests.stage[rows]
        latency_s = target.measure_latency(outcome, rows)
        is_overloaded = find_overload(peak.workload_at_peak_rate, outcome) is not None
        prompt_tokens, read_tokens = usage.prompt_tokens[rows], usage.read_tokens[rows]
        return FleetEvaluation(
            # A growing queue fails any target, since the fleet cannot sustain the load.
            max(target.compute_ratio(*latency_s), 1.1 if is_overloaded else 0),
            *latency_s,
            first_ttft_s=target.compute_percentile(ttft_s[stage == SessionStage.FIRST]),
            in_turn_ttft_s=target.compute_percentile(ttft_s[stage == SessionStage.IN_TURN]),
            returning_ttft_s=target.compute_percentile(ttft_s[stage == SessionStage.RETURNING]),
            overloaded=is_overloaded,
            hit_rate=float(read_tokens.sum() / max(int(prompt_tokens.sum()), 1)),
            prefill_tokens_per_s=float((prompt_tokens - read_tokens).sum() / length_s),
            eviction_age_s=compute_eviction_age_s(outcome),
        )


def _estimate_unloaded(
    target: LatencyTarget,
    candidate: FleetCandidate,
    workload: Workload,
    rows: Ints | Longs,
    read_tokens: Floats,
) -> FleetEvaluation:
    """Evaluate `rows` as if each had an idle replica, and read `read_tokens`."""
    step = candidate.replica.step
    prompt_tokens = workload.requests.prompt_tokens[rows].astype(float)
    ttft_s = step.compute_marginal_prefill_s(read_tokens, prompt_tokens)
    ttft_s += step.compute_frontend_s(prompt_tokens) + step.base_s
    has_decode = workload.requests.output_tokens[rows] > 1
    tpot_s = candidate.pool_replicas[-1].compute_tpot_s(1, prompt_tokens[has_decode])
    latency_s = target.compute_percentile(ttft_s), target.compute_percentile(tpot_s)
    return FleetEvaluation(target.compute_ratio(*latency_s), *latency_s)
