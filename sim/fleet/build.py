"""Validates the settings and the workload, selects the components, and builds the kernel state."""

import numpy as np

from sim.catalog.replica import ReplicaConfig
from sim.errors import InputError, format_suggestion
from sim.fleet import records
from sim.fleet.capacity import build_pools, compute_limit_tokens
from sim.fleet.eviction.selection import create_policy_state, select_policy
from sim.fleet.kv_cache import (
    full_attention,
    hybrid,
    private_tier,
    radix_cache,
    shared_store,
    sliding_window,
)
from sim.fleet.linked_list import create_lists
from sim.fleet.records import HORIZON_NS, NEVER_NS, NONE, NS_PER_S, Records
from sim.fleet.requests import FleetRequests
from sim.fleet.routers import ROUTERS
from sim.fleet.schedulers import sglang, trtllm, vllm
from sim.fleet.state import (
    BlockManager,
    ClientState,
    EvictionPolicy,
    FleetState,
    KVCacheManager,
    Scheduler,
)
from sim.fleet.tier import TierConfig, resolve_tier
from sim.limits import check_limit
from sim.scenario.distributions import create_rng
from sim.scenario.fleet import Fleet
from sim.workload.columns import Floats, Longs
from sim.workload.workload import NO_INDEX, Workload


def to_ns(seconds: Floats | float) -> Longs:
    return np.rint(np.minimum(np.multiply(seconds, NS_PER_S), HORIZON_NS)).astype(np.int64)


def select_components(
    fleet: Fleet, replica: ReplicaConfig
) -> tuple[Scheduler, KVCacheManager, EvictionPolicy]:
    if replica.engine == "sglang":
        return sglang, radix_cache, select_policy(fleet, replica)
    kv_cache: BlockManager = full_attention
    if replica.state_groups:
        kv_cache = hybrid
    elif replica.window_groups:
        kv_cache = sliding_window
    scheduler: Scheduler = trtllm if replica.engine == "trtllm" else vllm
    return scheduler, kv_cache, select_policy(fleet, replica)


def build_state(
    workload: Workload, requests: FleetRequests, fleet: Fleet, replica: ReplicaConfig, seed: int
) -> FleetState:
    rank_count = fleet.max_replicas * replica.data_parallel
    check_limit("replicas", rank_count, "fleet.replicas", "Simulate a share of the traffic.")
    output_tokens = float(requests.output_tokens.sum(dtype=np.int64))
    check_limit("fleet_tokens", output_tokens, "fleet", "Use a shorter run or shorter outputs.")
    scheduler, kv_cache, eviction = select_components(fleet, replica)
    tier = resolve_tier(fleet.tier, replica)
    segments, key_count = _build_segments(workload, requests, replica)
    limit_tokens = compute_limit_tokens(requests, fleet, replica)
    pools, range_count = build_pools(workload, requests, limit_tokens, fleet, replica, tier)
    tier_ttl_s = (fleet.tier and fleet.tier.ttl) or fleet.ttl
    pools["ttl_ns"][:rank_count] = _to_ttl_ns(fleet.ttl)
    pools["ttl_ns"][rank_count:] = _to_ttl_ns(tier_ttl_s)
    config = _build_config(fleet, replica, tier, key_count, seed)

    simulation = np.zeros(1, records.SIMULATION)
    simulation["arrival_queue"], simulation["finished_queue"] = len(requests), len(requests) + 1
    simulation["simpy_queue"] = len(requests) + 2
    simulation["recycled_range"] = simulation["next_row"] = NONE
    replicas = np.zeros(rank_count, records.REPLICA)
    replicas["index"] = replicas["pool"] = indices = np.arange(rank_count)
    replicas["leader"] = indices - indices % config["synchronized_ranks"]
    replicas["next_event"], replicas["blocked_match"] = NEVER_NS, NONE
    replicas["waiting_queue"] = len(requests) + 3 + indices
    replicas["running_queue"] = replicas["waiting_queue"] + rank_count
    replicas["held_queue"] = replicas["running_queue"] + rank_count
    return FleetState(
        scheduler=scheduler,
        kv_cache=kv_cache,
        eviction=eviction,
        store=shared_store if tier.is_shared else private_tier,
        scheduler_state=scheduler.create_state(workload, requests, fleet, replica),
        kv_cache_state=kv_cache.create_state(replica, len(requests), len(segments), range_count),
        eviction_state=create_policy_state(
            workload, requests, fleet, replica, segments, pools, range_count
        ),
        step_coefficients=replica.step.to_coefficients(NS_PER_S),
        config=config,
        simulation=simulation,
        batch=np.zeros(1, records.BATCH),
        segments=segments,
        requests=_build_request_records(workload, requests, limit_tokens),
        queue_links=create_lists(len(requests), 3 + 3 * rank_count),
        clients=_create_client_state(workload),
        session_replicas=np.full(int(workload.requests.session.max()) + 1, NONE, np.int32),
        replicas=replicas,
        pools=pools,
        ranges=np.zeros(range_count, records.BLOCK_RANGE),
        bucket_links=create_lists(range_count, int((pools["bucket_mask"] + 1).sum())),
    )


def _create_client_state(workload: Workload) -> ClientState:
    is_closed_loop = workload.clients or (workload.requests.waits_for != NO_INDEX).any()
    dtypes = records.CLIENT_ROW, records.WAVE, np.dtype(np.int32), records.SEND
    return ClientState(*(np.zeros(len(workload) if is_closed_loop else 0, each) for each in dtypes))


def _to_ttl_ns(ttl_s: float | None) -> int:
    return max(int(to_ns(ttl_s)), 1) if ttl_s else NEVER_NS


def _build_config(
    fleet: Fleet, replica: ReplicaConfig, tier: TierConfig, key_count: int, seed: int
) -> Records:
    if isinstance(fleet.router, str) and fleet.router not in ROUTERS:
        hint = format_suggestion(fleet.router, ROUTERS)
        raise InputError(f"fleet.router={fleet.router!r:.60} is not a built-in router. {hint}")
    values = {
        "pool_tokens": replica.pool_tokens,
        "block_tokens": replica.block_tokens,
        "batch_tokens": replica.batch_tokens,
        "chunk_tokens": fleet.chunk_tokens or replica.batch_tokens,
        "max_running": replica.max_running,
        "max_steps_in_flight": 2 if replica.overlap else 1,
        "dropped_blocks": fleet.drop_last_block,
        "draft_tokens": fleet.draft_tokens,
        "verified_tokens": replica.verified_tokens,
        "draft_acceptance": replica.draft_acceptance,
        "draft_salt": create_rng(seed, "drafts").integers(2**61),
        "has_full_attention": replica.has_full_attention,
        "window_groups": replica.window_groups,
        "window_tokens": replica.window_tokens,
        "step_window_tokens": replica.step.window_tokens,
        "synchronized_ranks": replica.data_parallel if replica.has_synchronized_ranks else 1,
        "state_groups": replica.state_groups,
        "has_dense_snapshots": fleet.snapshots == "dense" or not replica.has_full_attention,
        "keys_per_deploy": key_count,
        "router": ROUTERS.index(fleet.router) if isinstance(fleet.router, str) else NONE,
        "router_salt": create_rng(seed, "router").integers(2**62),
        "tier_latency_ns": tier.latency_s * NS_PER_S,
        "is_tier_shared": tier.is_shared,
        "tier_block_ns": tier.block_s * NS_PER_S,
    }
    config = np.zeros(1, records.CONFIG)
    for name, value in values.items():
        config[name] = value
    return config


def _build_segments(
    workload: Workload, requests: FleetRequests, replica: ReplicaConfig
) -> tuple[Records, int]:
    """Return the segment records, and the number of block keys that they use."""
    tree, rows, block_tokens = workload.prefix_tree, requests.row, replica.block_tokens
    kept_tokens = requests.kept_tokens
    if replica.engine == "sglang":  # It may cache the last token, an EOS that no prompt repeats.
        kept_tokens = np.minimum(kept_tokens, requests.output_tokens - 1)
    # The token that was added to an empty prompt is private.
    shared_tokens = np.minimum(requests.prompt_tokens, workload.requests.prompt_tokens[rows])
    fork_tokens = np.append(tree.fork_tokens, shared_tokens + kept_tokens)
    end_tokens = np.append(tree.end_tokens, requests.prompt_tokens + requests.output_tokens)
    first_block, end_block = fork_tokens // block_tokens, end_tokens // block_tokens
    end_key = np.cumsum(end_block - first_block, dtype=np.int64)
    segments = np.zeros(len(end_key), records.SEGMENT)
    segments["key_offset"], segments["first_block"] = end_key - end_block, first_block
    segments["parent"] = np.append(tree.parent_segment_id, workload.requests.segment_id[rows])
    return segments, int(end_key[-1])


def _build_request_records(
    workload: Workload, requests: FleetRequests, limit_tokens: Longs
) -> Records:
    rows = np.zeros(len(requests), records.REQUEST)
    rows["index"], rows["limit_tokens"] = np.arange(len(requests)), limit_tokens
    rows["num_prompt_tokens"] = requests.prompt_tokens
    rows["max_tokens"] = requests.prompt_tokens + requests.output_tokens
    rows["num_delivered_tokens"] = rows["max_tokens"]  # Marks a request that is not in progress.
    rows["segment"] = np.arange(len(requests)) + len(workload.prefix_tree)
    rows["session"] = workload.requests.session[requests.row]
    for field in ("top_range", "state_range", "previous_state_range", "replica"):
        rows[field] = NONE
    return rows
