"""Each policy's priority for a released block. The victim has the lowest, then the oldest use.

A simulator visits a request's blocks from last to first, and gives each the maximum of its old
priority, its new one and that of the block after it. So the victim is always a leaf of the prefix
tree. The policy is a value, so all of them share one compiled kernel.

S3-FIFO (Yang et al., SOSP 2023) has its small queue at negative priorities. In its main queue, a
priority is the lap in which the block will be evicted: a hit adds a reinsertion, up to three.
"""

import math
import weakref

import numpy as np

from sim.eviction import history, session_aware
from sim.eviction import state as layout
from sim.eviction.priority_function import Callback, EvictionContext, call_priority_function
from sim.eviction.state import Policy, PolicyState
from sim.jit import inlined
from sim.workload.columns import Ints, Longs
from sim.workload.workload import Workload

UNRANKED = -math.inf
"""The priority of a block that has never been released."""
_SMALL_QUEUE_OFFSET = -(2.0**52)
_SMALL_QUEUE_DIVISOR = 10
_MAX_REINSERTIONS = 3


def create_state(
    policy: str | Callback, workload: Workload, rows: Ints, block_tokens: int, pool_blocks: Longs
) -> PolicyState:
    """`rows` has each request's row in `workload`. The caller sets the requests' lengths."""
    tree, summary = workload.prefix_tree, np.zeros(1, layout.SUMMARY)
    summary["block_tokens"], summary["total_pool_blocks"] = block_tokens, pool_blocks.sum()
    summary["available_blocks"], summary["shadow_head"] = pool_blocks.sum(), layout.NO_REQUEST
    if isinstance(policy, str):
        summary["policy"] = Policy[policy.upper()]
    else:
        summary["policy"], summary["function_address"] = Policy.CUSTOM, policy.address
        weakref.finalize(summary, id, policy)  # Keeps the address valid while the state exists.
    pools = np.zeros(len(pool_blocks), layout.POOL)
    pools["num_blocks"] = pools["available_blocks"] = pool_blocks
    requests = np.zeros(len(rows), layout.REQUEST)
    requests["segment"] = workload.requests.segment_id[rows]
    for name in ("session", "tenant", "traffic"):
        requests[name] = getattr(workload.requests, name)[rows]
    segments = np.zeros(len(tree), layout.SEGMENT)
    segments["parent"] = tree.parent_segment_id
    segments["first_block"] = tree.fork_tokens // block_tokens
    # An extent ends where its request does or at a fork, and no two end at the same block.
    extents = np.zeros(len(rows) + len(tree) + 2, layout.EXTENT)
    extents["next"][:-1] = np.arange(1, len(extents))
    shape = layout.CLASS_COUNT + layout.GROUP_COUNT + 1, layout.AGE_BIN_COUNT
    age_bins, class_columns = np.zeros(shape, layout.AGE_BIN), np.zeros((2, layout.CLASS_COUNT))
    return PolicyState(summary, pools, requests, segments, extents, age_bins, *class_columns)


@inlined
def record_finish(
    state: PolicyState,
    index: int,
    pool_index: int,
    available_blocks: int,
    sent_s: float,
    now_s: float,
) -> int:
    """Learn from request `index`. Return the length of the prefix that is in the ghost queue."""
    summary, request, pool = state.summary[0], state.requests[index], state.pools[pool_index]
    if summary.release_count == 0:
        summary.first_release_s = now_s
    summary.release_count += 1
    summary.available_blocks += available_blocks - pool.available_blocks
    request.pool, pool.available_blocks = pool_index, available_blocks
    history.record_request(state, index, sent_s)
    pool.small_queue_start = pool.small_queue_clock
    pool.small_queue_clock += request.blocks - request.ghost_blocks
    request.released_s, request.small_queue_clock = now_s, pool.small_queue_clock
    if summary.policy == Policy.SESSION_AWARE.value:
        session_aware.classify_request(state, request)
        session_aware.update_retention(state, now_s)
    return int(request.ghost_blocks) if summary.policy == Policy.S3FIFO.value else 0


@inlined
def compute_priority(
    state: PolicyState,
    index: int,
    pool_index: int,
    now_s: float,
    old_priority: float,
    hit_count: int,
    is_ghost: bool,
) -> float:
    """Return the priority of a block that request `index` releases, at least `old_priority`."""
    summary, request, pool = state.summary[0], state.requests[index], state.pools[pool_index]
    priority = 0.0
    if summary.policy == Policy.LFU.value:
        priority = float(hit_count)
    elif summary.policy == Policy.FIFO.value:
        priority = float(summary.release_count) if old_priority == UNRANKED else old_priority
    elif summary.policy == Policy.S3FIFO.value:
        if old_priority > 0:
            max_lap = pool.main_queue_lap + 1 + _MAX_REINSERTIONS
            priority = min(max(old_priority, pool.main_queue_lap) + 1, max_lap)
        elif is_ghost or hit_count > 1:
            priority = pool.main_queue_lap + 1
        else:
            priority = _SMALL_QUEUE_OFFSET + pool.small_queue_start
    elif summary.policy == Policy.SESSION_AWARE.value:
        priority = session_aware.compute_priority(state, request, now_s)
    elif summary.policy == Policy.CUSTOM.value:
        context = EvictionContext(
            now_s,
            request.gap_s,
            hit_count,
            request.turn,
            request.prompt_tokens,
            request.output_tokens,
            request.session,
            request.tenant,
            request.traffic,
        )
        priority = call_priority_function(summary.function_address, context)
    return max(priority, old_priority)


@inlined
def is_in_small_queue(state: PolicyState, priority: float) -> bool:
    return bool(state.summary[0].policy == Policy.S3FIFO.value and priority < 0)


@inlined
def should_evict_small(
    state: PolicyState, pool_index: int, small_priority: float, is_small_older: bool
) -> bool:
    """Choose between the heads of both queues. If the small queue's was used earlier, the main
    queue's may be its predecessor, and so must stay."""
    pool = state.pools[pool_index]
    inserted_blocks = pool.small_queue_clock - (small_priority - _SMALL_QUEUE_OFFSET)
    return bool(is_small_older or inserted_blocks * _SMALL_QUEUE_DIVISOR >= pool.num_blocks)


@inlined
def record_victim(state: PolicyState, pool_index: int, priority: float) -> None:
    pool = state.pools[pool_index]
    pool.main_queue_lap = max(pool.main_queue_lap, priority)
