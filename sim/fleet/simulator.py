"""`simulate_fleet` and its outcome."""

from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from sim.catalog.replica import ReplicaConfig, resolve_replica
from sim.fleet.autoscaler import AutoscaledCluster, ScalingHistory
from sim.fleet.build import build_state, to_ns
from sim.fleet.clients import LoadGenerator, compute_lookup_ns
from sim.fleet.cluster import Cluster
from sim.fleet.disaggregation.cluster import DisaggregatedCluster, Transfers
from sim.fleet.early_stop import EarlyStopCondition
from sim.fleet.records import NS_PER_S, Records
from sim.fleet.requests import FleetRequests, build_fleet_requests
from sim.fleet.stagger import compute_stagger_s
from sim.fleet.state import FleetState
from sim.fleet.timeline import CHECK_COUNT, SAMPLE_COUNT, FleetTimeline, GaugeSampler
from sim.outcome.outcome import Outcome, Usage
from sim.scenario.fleet import Fleet
from sim.workload.columns import Columns, Floats, Ints, Longs
from sim.workload.isolation import isolate_caches
from sim.workload.workload import Workload


@dataclass(frozen=True)
class ReplicaTotals(Columns):
    """One row for each replica, or for each of its data-parallel ranks. Prefill precedes decode."""

    prefill_s: Floats
    """Busy time. The shared cost of a step is split by its prefill and decode token counts."""
    decode_s: Floats
    kv_cache_blocked_s: Floats
    """Time in which a request waited, or was preempted, for lack of free blocks."""
    max_running_blocked_s: Floats
    """Time in which a request waited because `max_running` requests were running."""
    steps: Longs
    pool_s: Floats
    """Time, weighted by the share of the pool that running requests referenced."""
    peak_pool_use: Floats
    evictions: Longs
    """Cached blocks that were reallocated."""
    evicted_age_s: Floats
    """The sum of their idle times."""


@dataclass(frozen=True)
class FleetOutcome(Outcome):
    replica: Ints
    """The replica that finished the request or its prefill, or -1 for a semantic cache hit."""
    queue_s: Floats
    """From its arrival at the replica to the scheduling of its first step, plus any wait for a
    decode rank's blocks or for a link."""
    preemptions: Ints
    """Including interruptions by a restart."""
    missed_tokens: Longs
    """Full blocks that earlier requests had sent and that were not hits. If `miss_reason` is NONE
    they were cached, but after the last state snapshot or in a dropped block."""
    tier_tokens: Longs
    """The part of the cache read that was loaded from the tier."""
    computed_tokens: Longs
    """All scheduled tokens: prefill, decode and recomputation."""
    totals: ReplicaTotals
    timeline: FleetTimeline
    staggered: bool
    """Whether clients with identical requests were desynchronized."""
    store_busy_s: float = 0.0
    """The time that a shared store spent on loads."""
    store_load_s: float = 0.0
    """Their mean duration, including waits but not `fleet.tier.latency`."""
    transfers: Transfers | None = None
    scaling: ScalingHistory | None = None


def simulate_fleet(
    workload: Workload,
    fleet: Fleet,
    replica: ReplicaConfig,
    seed: int,
    early_stop: EarlyStopCondition | None = None,
    decode_replica: ReplicaConfig | None = None,
    *,
    is_timeline_coarse: bool = False,
) -> FleetOutcome:
    """Run every request to completion. The fleet serves one model, whichever the requests name.

    For a disaggregated fleet, `replica` is that of the prefill pool, and `decode_replica` is by
    default resolved from `fleet`. A search should set `is_timeline_coarse`: each sample returns
    from the kernel, and must wait for the GIL.
    """
    workload = isolate_caches(workload)
    requests = build_fleet_requests(workload)
    cluster: Cluster
    if fleet.is_disaggregated:
        decode_pool = fleet.build_pool("decode")
        replicas = [replica, decode_replica or resolve_replica(decode_pool)]
        cluster = DisaggregatedCluster(workload, requests, fleet, replicas, seed)
        stagger_s = compute_stagger_s(workload, replicas[1], decode_pool.replicas)
    else:
        replicas, state = [replica], build_state(workload, requests, fleet, replica, seed)
        cluster = (
            AutoscaledCluster(state, requests, fleet, workload.span_s)
            if fleet.autoscale
            else Cluster(state, requests, fleet)
        )
        ready_count = np.count_nonzero(state.replicas["ready_ns"] == 0) // replica.data_parallel
        stagger_s = compute_stagger_s(workload, replica, int(ready_count))
    frontend_ns = to_ns(replica.step.compute_frontend_s(workload.requests.prompt_tokens))
    stagger_ns = to_ns(stagger_s)
    with closing(cluster):
        LoadGenerator(cluster, workload, frontend_ns + stagger_ns)
        check = partial(early_stop.check, cluster, frontend_ns) if early_stop else lambda: None
        sample_count = CHECK_COUNT if is_timeline_coarse else SAMPLE_COUNT
        sampler = GaugeSampler(cluster, workload.span_s, check, sample_count)
        cluster.run()
        outcome = _build_outcome(cluster, workload, replicas, sampler, frontend_ns, stagger_ns)
        if isinstance(cluster, AutoscaledCluster):
            scaling = cluster.build_history()
            timeline = scaling.rescale_timeline(outcome.timeline, fleet.max_replicas)
            return replace(outcome, scaling=scaling, timeline=timeline)
        return outcome


def _build_outcome(
    cluster: Cluster,
    workload: Workload,
    replicas: list[ReplicaConfig],
    sampler: GaugeSampler,
    frontend_ns: Longs,
    stagger_ns: Longs,
) -> FleetOutcome:
    """Cache results are those of the replicas that prefill, and times those that clients see."""
    states, row_count, block_tokens = cluster.pool_states, len(workload), replicas[0].block_tokens
    pool_records = [state.requests[:row_count] for state in states]
    records, responses, is_served = pool_records[0], pool_records[-1], ~workload.requests.answered
    assert (records["send_count"] == is_served).all(), "a request was never sent"
    assert (responses["num_delivered_tokens"] == responses["max_tokens"]).all(), "one is pending"
    sent_ns = responses["sent_ns"]
    pool_blocks = np.repeat(
        [replica.pool_tokens // replica.block_tokens for replica in replicas],
        [len(state.replicas) for state in states],
    )
    first_token_s, finish_s = (
        np.where(is_served, responses[field] + frontend_ns, sent_ns) / NS_PER_S
        for field in ("first_token_ns", "finish_ns")
    )
    arrival_s = sent_ns / NS_PER_S
    queue_s = (records["admitted_ns"] - sent_ns) * is_served / NS_PER_S
    transfers = None
    if isinstance(cluster, DisaggregatedCluster):
        transfers = cluster.collect_transfers(row_count)
        queue_s += transfers.queue_s
    output_tokens = workload.requests.output_tokens * is_served
    usage = _compute_usage(states[0].requests, cluster.requests, output_tokens, block_tokens)
    max_hit_blocks = (records["num_prompt_tokens"] - 1) // block_tokens
    repeated_tokens = np.minimum(records["num_repeated_blocks"], max_hit_blocks) * block_tokens
    simulation = states[0].simulation[0]
    load_count = max(simulation["store_load_count"], 1)
    return FleetOutcome(
        usage=usage.take(np.arange(row_count)) if workload.pings else usage,
        pings=_sum_ping_usage(usage, cluster.requests, row_count) if workload.pings else None,
        ttls_s=(np.inf,),
        sent_s=(sent_ns - compute_lookup_ns(workload)) / NS_PER_S,
        first_token_s=first_token_s,
        finish_s=finish_s,
        miss_reason=records["miss_reason"].copy(),
        replica=records["replica"] // replicas[0].data_parallel,
        queue_s=queue_s,
        preemptions=np.sum([rows["num_preemptions"] for rows in pool_records], 0, np.int32),
        missed_tokens=np.maximum(repeated_tokens - records["read_tokens"], 0),
        tier_tokens=records["tier_tokens"].copy(),
        computed_tokens=np.sum([rows["scheduled_tokens"] for rows in pool_records], 0),
        totals=_collect_totals(states, pool_blocks),
        timeline=sampler.build_timeline(pool_blocks, (arrival_s, arrival_s + queue_s, finish_s)),
        staggered=bool(stagger_ns.any()),
        store_busy_s=float(simulation["store_busy_ns"]) / NS_PER_S,
        store_load_s=float(simulation["store_load_ns"] / load_count) / NS_PER_S,
        transfers=transfers,
    )


def _compute_usage(
    records: Records, requests: FleetRequests, output_tokens: Ints, block_tokens: int
) -> Usage:
    """Full prompt blocks that were computed count as cache writes, and the rest as uncached."""
    calls, read_tokens = records["send_count"].astype(np.int64), records["read_tokens"].copy()
    cached_tokens = requests.prompt_tokens - requests.prompt_tokens % block_tokens
    return Usage(
        calls=calls.astype(np.int32),
        prompt_tokens=calls * requests.prompt_tokens,
        read_tokens=read_tokens,
        written_tokens=np.maximum(calls * cached_tokens - read_tokens, 0)[:, None],
        output_tokens=np.append(output_tokens, calls[len(output_tokens) :]),
    )


def _sum_ping_usage(usage: Usage, requests: FleetRequests, row_count: int) -> Usage:
    def sum_by_row(column: Longs | Ints) -> Longs:
        return np.bincount(requests.row[row_count:], column[row_count:], row_count).astype(np.int64)

    return Usage(
        calls=sum_by_row(usage.calls).astype(np.int32),
        prompt_tokens=sum_by_row(usage.prompt_tokens),
        read_tokens=sum_by_row(usage.read_tokens),
        written_tokens=sum_by_row(usage.written_tokens[:, 0])[:, None],
        output_tokens=sum_by_row(usage.output_tokens),
    )


def _collect_totals(states: list[FleetState], pool_blocks: Longs) -> ReplicaTotals:
    replicas = np.concatenate([state.replicas for state in states])
    pools = np.concatenate([state.pools[: len(state.replicas)] for state in states])
    return ReplicaTotals(
        prefill_s=replicas["prefill_ns"] / NS_PER_S,
        decode_s=replicas["decode_ns"] / NS_PER_S,
        kv_cache_blocked_s=replicas["kv_cache_blocked_ns"] / NS_PER_S,
        max_running_blocked_s=replicas["max_running_blocked_ns"] / NS_PER_S,
        steps=replicas["finished_steps"].copy(),
        pool_s=replicas["used_block_ns"] / NS_PER_S / pool_blocks,
        peak_pool_use=replicas["max_used_blocks"] / pool_blocks,
        evictions=pools["evictions"].copy(),
        evicted_age_s=pools["evicted_age_ns"] / NS_PER_S,
    )
