"""Serving a case's traffic on its own GPUs: the fleet's half of `run`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
lazy import pandas as pd

from sim.catalog.replica import CalibrationStatus, ReplicaConfig
from sim.errors import InputError
from sim.fleet import FleetOutcome, simulate_fleet
from sim.fleet.overload import Overload, compute_load_reached, find_overload
from sim.formatting import format_duration
from sim.notes import Note
from sim.outcome.billing import Cost
from sim.outcome.summary import Percentiles, Summary, compute_ttft_s, summarize_outcome
from sim.scenario.fleet import Fleet
from sim.scenario.units import HOUR_S, MONTH_S
from sim.simulation.case import Case
from sim.simulation.fleet_validation import resolve_fleet_replica
from sim.simulation.serve.autoscaling import AutoscalingSummary, summarize_autoscaling
from sim.simulation.serve.cost import compute_billed_time_s, compute_fleet_cost
from sim.simulation.serve.disaggregation import DisaggregationSummary, summarize_disaggregation
from sim.simulation.serve.engine import list_fleet_notes
from sim.simulation.serve.events import EventEffect, measure_event_effects
from sim.simulation.serve.shared_store import SharedStoreSummary, summarize_shared_store
from sim.simulation.serve.utilization import (
    Bottleneck,
    BusyShare,
    IdleBucket,
    MissedTokens,
    PoolUse,
    ReplicaUsage,
    compute_eviction_age_s,
    find_bottleneck,
    measure_survival,
    summarize_replicas,
)
from sim.simulation.traffic import project_monthly_lookups_usd
from sim.workload.projection import project_monthly
from sim.workload.workload import SessionStage, Workload
lazy from sim.simulation.replay import compute_hosted_bill

__all__ = ["FleetResult", "compute_fleet_cost", "list_fleet_notes", "serve_case"]


@dataclass(frozen=True, kw_only=True)
class FleetResult(Summary):
    hardware: str
    """One replica, such as "llama-3.1-8b (bf16) on 1 × h100". If disaggregated, one that
    prefills; `data_parallel`, `router`, `pool_tokens` and `by_replica` are then also theirs."""
    engine: str
    replicas: int
    """Over all pools. If autoscaled, the most at once, as is `gpus`."""
    data_parallel: int
    gpus: int
    gpu_hours: float
    """As billed in `cost_usd`."""
    router: str
    pool_tokens: int
    """Of one replica, or of one of its data-parallel ranks."""
    overloaded: bool
    """If so, the latencies depend on the length of the run."""
    overload: Overload | None
    bottleneck: Bottleneck
    """The exhausted resource, or the one that takes most of the replicas' time."""
    load_reached: float
    """Below 1 if the run is too short for its sessions to build up their steady load."""
    calibration: CalibrationStatus
    million_tokens_usd: float
    """The long-run cost over prompt and output tokens together."""
    at_provider_prices_usd: Cost | None
    """The tokens that the fleet read, wrote and generated, at the prices of `[provider]`."""
    queue_s: Percentiles
    ttft_by_stage_s: dict[str, Percentiles]
    """For "first", "in_turn" and "returning" requests, where there are any."""
    busy: BusyShare
    pool_use: PoolUse
    preemptions: int
    evictions: int
    """Cached blocks that were reallocated."""
    eviction_age_s: float | None
    """How long those had been idle, on average."""
    missed_tokens: MissedTokens
    tier_tokens: int
    """The part of the tokens read that was loaded from the tier."""
    survival: tuple[IdleBucket, ...]
    by_replica: tuple[ReplicaUsage, ...]
    events: tuple[EventEffect, ...]
    disaggregation: DisaggregationSummary | None
    shared_store: SharedStoreSummary | None
    autoscaling: AutoscalingSummary | None
    notes: tuple[str, ...]
    settings: Fleet = field(repr=False, compare=False)
    replica: ReplicaConfig = field(repr=False, compare=False)
    workload: Workload = field(repr=False, compare=False)
    """After the semantic cache, with keep-alive pings."""
    outcome: FleetOutcome = field(repr=False, compare=False)

    def timeline(self) -> pd.DataFrame:
        """Return pool use, queue length and eviction age at even intervals."""
        return pd.DataFrame(vars(self.outcome.timeline))


def serve_case(case: Case) -> FleetResult:
    fleet, seed = case.scenario.fleet or Fleet(), case.scenario.seed
    replica, workload = resolve_fleet_replica(fleet), case.build_sent_workload()
    outcome = simulate_fleet(workload, fleet, replica, seed)
    _check_event_times(fleet, outcome)
    time_s, totals = compute_billed_time_s(case, workload, outcome), outcome.totals
    lookups_usd = workload.semantic_cache.lookups_usd if workload.semantic_cache else 0.0
    mean_replicas = outcome.scaling.compute_mean_replicas(time_s) if outcome.scaling else None
    cost = compute_fleet_cost(fleet, replica, time_s, lookups_usd, mean_replicas)
    rate_ratio = workload.span_s / time_s  # The served rate of requests, over the planned rate.
    monthly_lookups_usd = rate_ratio * project_monthly_lookups_usd(workload)
    monthly_usd = compute_fleet_cost(
        fleet, replica, MONTH_S, monthly_lookups_usd, mean_replicas
    ).total
    tokens = outcome.usage.prompt_tokens + outcome.usage.output_tokens
    summary = summarize_outcome(outcome, cost, monthly_usd)
    run_s, first_pool = max(time_s, float(outcome.finish_s.max())), fleet.list_pools()[0]
    replica_s = run_s * (mean_replicas * replica.data_parallel if mean_replicas else len(totals))
    pools = summarize_disaggregation(fleet, outcome, run_s)
    scaling = summarize_autoscaling(
        workload, fleet, replica, seed, outcome, time_s, monthly_lookups_usd
    )
    replica_count = scaling.max_replicas if scaling else first_pool.replicas
    decode_replicas, decode_gpus = (pools.decode.replicas, pools.decode.gpus) if pools else (0, 0)
    overload, evictions = find_overload(workload, outcome), int(totals.evictions.sum())
    events: tuple[EventEffect, ...] = ()
    if fleet.events:
        baseline = simulate_fleet(workload, fleet.model_copy(update={"events": []}), replica, seed)
        events = measure_event_effects(
            fleet.events, outcome, baseline, np.inf if workload.clients else workload.span_s
        )
    hosted_bill = compute_hosted_bill(case, workload, outcome) if case.scenario.provider else None
    return FleetResult(
        **vars(summary),
        hardware=replica.description,
        engine=replica.engine,
        replicas=replica_count + decode_replicas,
        data_parallel=replica.data_parallel,
        gpus=replica_count * replica.gpus + decode_gpus,
        gpu_hours=((mean_replicas or replica_count) * replica.gpus + decode_gpus) * time_s / HOUR_S,
        router=first_pool.router if isinstance(first_pool.router, str) else "own",
        pool_tokens=replica.pool_tokens,
        overloaded=overload is not None,
        overload=overload,
        bottleneck=find_bottleneck(outcome),
        load_reached=compute_load_reached(workload),
        calibration=replica.calibration,
        million_tokens_usd=1e6
        * monthly_usd
        / max(rate_ratio * project_monthly(workload, tokens), 1),
        at_provider_prices_usd=hosted_bill.cost if hosted_bill else None,
        queue_s=Percentiles.from_values(outcome.queue_s[~workload.requests.answered]),
        ttft_by_stage_s=_summarize_ttft_by_stage(workload, outcome),
        busy=BusyShare(*(float(s.sum()) / replica_s for s in (totals.prefill_s, totals.decode_s))),
        pool_use=PoolUse(float(totals.pool_s.sum()) / replica_s, float(totals.peak_pool_use.max())),
        preemptions=int(outcome.preemptions.sum()),
        evictions=evictions,
        eviction_age_s=compute_eviction_age_s(outcome) if evictions else None,
        missed_tokens=MissedTokens.from_outcome(outcome),
        tier_tokens=int(outcome.tier_tokens.sum()),
        survival=measure_survival(workload, outcome),
        by_replica=summarize_replicas(outcome, first_pool.max_replicas)[:replica_count],
        events=events,
        disaggregation=pools,
        shared_store=summarize_shared_store(workload, fleet, replica, seed, outcome, run_s),
        autoscaling=scaling,
        notes=(
            *list_fleet_notes(fleet, replica),
            *_list_run_notes(fleet, replica, workload, outcome),
        ),
        settings=fleet,
        replica=replica,
        workload=workload,
        outcome=outcome,
    )


def _check_event_times(fleet: Fleet, outcome: FleetOutcome) -> None:
    end_s = float(outcome.finish_s.max())
    for event in fleet.events:
        if event.at > end_s:
            raise InputError(
                f'fleet.events: the "{event.kind}" event at {format_duration(event.at)} has no '
                f"effect, since the last request finishes at {format_duration(end_s)}. Move or "
                "remove it, or increase duration."
            )


def _list_run_notes(
    fleet: Fleet, replica: ReplicaConfig, workload: Workload, outcome: FleetOutcome
) -> Iterator[str]:
    if outcome.staggered:
        yield Note("replica.staggered_clients")
    longest_output = int(workload.requests.output_tokens.max())
    if replica.engine != "vllm" and (fleet.max_new_tokens or np.inf) < longest_output:
        yield Note("engine.output_above_limit", limit=fleet.max_new_tokens, tokens=longest_output)
    if len(np.unique(workload.requests.model)) > 1:
        yield Note("simulation.fleet_one_model")
    if (trace_tokens := workload.block_tokens) > (block_tokens := replica.block_tokens):
        yield Note("simulation.trace_blocks", trace_tokens=trace_tokens, block_tokens=block_tokens)


def _summarize_ttft_by_stage(workload: Workload, outcome: FleetOutcome) -> dict[str, Percentiles]:
    ttft_s, stages = compute_ttft_s(outcome), workload.requests.stage
    by_stage = {stage.name.lower(): ttft_s[stages == stage] for stage in SessionStage}
    return {
        name: Percentiles.from_values(values) for name, values in by_stage.items() if len(values)
    }
