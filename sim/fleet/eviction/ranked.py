"""What the block pool and the radix cache share to run the policies of `sim.eviction`.

Each pool has two heaps, the second for S3-FIFO's small queue. A tier's blocks are never ranked, so
it evicts in LRU order.
"""

from typing import NamedTuple

import numpy as np

from sim.eviction import priorities, session_aware
from sim.eviction.priorities import UNRANKED
from sim.eviction.priority_function import Callback
from sim.eviction.state import PolicyState
from sim.fleet.eviction import priority_queue
from sim.fleet.records import NONE, NS_PER_S, Record, Records
from sim.fleet.requests import FleetRequests
from sim.fleet.state import FleetState
from sim.jit import inlined
from sim.workload.columns import Ints
from sim.workload.workload import Workload


class RankedCandidates(NamedTuple):
    nodes: Records
    roots: Ints
    policy: PolicyState


def create_state(
    policy: str | Callback,
    workload: Workload,
    requests: FleetRequests,
    block_tokens: int,
    segments: Records,
    pools: Records,
    range_count: int,
) -> RankedCandidates:
    is_tier = np.isin(pools["index"], pools["tier"])
    pool_blocks = np.where(is_tier, 0, pools["num_blocks"]).astype(np.int64)
    policy_state = priorities.create_state(
        policy, workload, requests.row, block_tokens, pool_blocks
    )
    rows = policy_state.requests
    rows["prompt_tokens"], rows["output_tokens"] = requests.prompt_tokens, requests.output_tokens
    # The last output token is never an input, so it is never cached.
    rows["blocks"] = (requests.prompt_tokens + requests.output_tokens - 1) // block_tokens
    private_segments = segments[len(workload.prefix_tree) :]
    rows["shared_blocks"] = np.minimum(private_segments["first_block"], rows["blocks"])
    return RankedCandidates(*priority_queue.create_state(range_count, 2 * len(pools)), policy_state)


@inlined
def _get_heap(state: FleetState, pool: Record, index: int) -> int:
    priority = state.ranges[index].priority
    return int(2 * pool.index + priorities.is_in_small_queue(state.eviction_state.policy, priority))


@inlined
def add_candidate(state: FleetState, pool: Record, index: int) -> None:
    heap = _get_heap(state, pool, index)
    priority_queue.push_node(state, heap, index, state.ranges[index].priority)


@inlined
def remove_candidate(state: FleetState, pool: Record, index: int) -> None:
    priority_queue.remove_node(state, _get_heap(state, pool, index), index)


@inlined
def select_victim(state: FleetState, pool: Record) -> int:
    roots, policy, ranges = state.eviction_state.roots, state.eviction_state.policy, state.ranges
    main, small = int(roots[2 * pool.index]), int(roots[2 * pool.index + 1])
    if main == NONE:
        return small
    if small != NONE:
        is_small_older = ranges[small].last_access < ranges[main].last_access
        if priorities.should_evict_small(
            policy, pool.index, ranges[small].priority, is_small_older
        ):
            return small
    priorities.record_victim(policy, pool.index, ranges[main].priority)
    return main


@inlined
def record_request(state: FleetState, pool: Record, request: Record) -> int:
    """Return the length of the prefix that is in the ghost queue. A preemption teaches nothing."""
    if request.num_delivered_tokens < request.max_tokens:
        return 0
    sent_s, now_s = request.sent_ns / NS_PER_S, state.simulation[0].now_ns / NS_PER_S
    policy = state.eviction_state.policy
    available_blocks = min(pool.num_free_blocks + request.num_allocated_blocks, pool.num_blocks)
    ghost_blocks = priorities.record_finish(
        policy, request.index, pool.index, available_blocks, sent_s, now_s
    )
    if request.send_count == 1:  # The cache reads of a repeated ping are a sum.
        hit_tokens = request.read_tokens - request.tier_tokens
        session_aware.record_hit(policy, request.index, hit_tokens // state.config[0].block_tokens)
    return ghost_blocks


@inlined
def is_split_by_ghost(blocks: Record, ghost_blocks: int) -> bool:
    end_block = blocks.first_block + blocks.num_blocks
    return bool(blocks.priority == UNRANKED and blocks.first_block < ghost_blocks < end_block)


@inlined
def rank_range(
    state: FleetState,
    pool: Record,
    request: Record,
    blocks: Record,
    ghost_blocks: int,
    min_priority: float,
) -> float:
    """Set and return the priority of a range that `request` still references."""
    priority = priorities.compute_priority(
        state.eviction_state.policy,
        request.index,
        pool.index,
        state.simulation[0].now_ns / NS_PER_S,
        blocks.priority,
        blocks.hit_count,
        blocks.first_block < ghost_blocks,
    )
    blocks.priority = max(priority, min_priority)
    return float(blocks.priority)
