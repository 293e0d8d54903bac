"""The record types of the fleet kernel's arrays.

Times are integer nanoseconds, so ties are exact. A request record is a workload request, or a
keep-alive ping that is sent repeatedly.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sim.workload.columns import create_record_type

NONE = -1
NS_PER_S = 1_000_000_000
NEVER_NS = 2**62
HORIZON_NS = 2**60  # 36 years. A sum of a few smaller times cannot overflow.
GROUP_KEY_STRIDE = 2**52  # The offset between the block keys of consecutive KV cache groups.

Records = NDArray[Any]
Record = Any  # One row of `Records`. Its fields are attributes.


CONFIG = create_record_type(
    pool_tokens=np.float64,
    block_tokens=np.int64,
    batch_tokens=np.int64,  # vLLM's max_num_batched_tokens.
    chunk_tokens=np.int64,  # vLLM's long_prefill_token_threshold.
    max_running=np.int64,  # vLLM's max_num_seqs.
    max_steps_in_flight=np.int64,  # 2 with overlap (async) scheduling, otherwise 1.
    dropped_blocks=np.int64,  # Matched blocks that are recomputed for the drafter.
    draft_tokens=np.int64,
    verified_tokens=np.int64,  # `draft_tokens` if drafts are verified, otherwise 0.
    draft_acceptance=np.float64,
    draft_salt=np.int64,
    has_full_attention=np.int64,
    window_groups=np.int64,
    window_tokens=np.int64,  # Of the KV cache,
    step_window_tokens=np.int64,  # and of the step-time model.
    synchronized_ranks=np.int64,  # The number of consecutive replica records that step together.
    state_groups=np.int64,
    has_dense_snapshots=np.int64,
    keys_per_deploy=np.int64,  # The number of block keys that one version of the prompts uses.
    router=np.int64,
    router_salt=np.int64,
    tier_latency_ns=np.float64,
    tier_block_ns=np.float64,
    is_tier_shared=np.int64,
)

# The mutable values that all replicas share.
SIMULATION = create_record_type(
    now_ns=np.int64,
    send_count=np.int64,
    access_count=np.int64,  # The logical clock of `last_access`.
    key_offset=np.int64,  # Of the currently deployed prompts.
    store_idle_ns=np.float64,  # When the shared store's queued loads end.
    store_busy_ns=np.float64,
    store_load_ns=np.float64,  # The sum over its loads, including their waits.
    store_load_count=np.int64,
    arrival_queue=np.int32,  # Requests with fixed send times, in time order.
    finished_queue=np.int32,  # Finished requests that a client awaits.
    simpy_queue=np.int32,  # Released requests that SimPy must send.
    next_row=np.int32,  # With a fixed number of clients, the first unsent row; otherwise NONE.
    heap_size=np.int32,  # Of `ClientState.sends`.
    push_count=np.int32,
    range_count=np.int32,  # The range records used so far. The memory of the rest is untouched.
    recycled_range=np.int32,  # The top of the stack of deleted range records.
)

# The step being scheduled. All but the last field are those of `sim.catalog.step_time.StepBatch`.
BATCH = create_record_type(
    num_tokens=np.int64,
    num_decodes=np.int64,
    decode_context_tokens=np.int64,
    prefill_token_pairs=np.float64,
    load_time=np.float64,  # In nanoseconds.
    decode_window_tokens=np.int64,
    prefill_window_pairs=np.float64,
    is_decode_only=np.bool_,  # No prefill, admission or preemption has occurred in it.
)

# The prefix tree's segments in blocks, then one segment for each request's private output.
SEGMENT = create_record_type(
    key_offset=np.int64,  # A block's key is this plus the block's index in the prompt.
    parent=np.int32,
    first_block=np.int32,
    max_sent_blocks=np.int32,  # The longest prefix that any request sent through this segment,
    max_cached_blocks=np.int32,  # the longest that was cached,
    max_snapshot_position=np.int32,  # and the longest with a state snapshot.
)

REQUEST = create_record_type(
    # The fields that every step uses come first, so that they share a cache line.
    output_step=np.int64,  # The step that outputs the newest token.
    scheduled_tokens=np.int64,  # Including recomputation after a preemption.
    num_prompt_tokens=np.int32,
    max_tokens=np.int32,  # The prompt and the complete output.
    limit_tokens=np.int32,  # The prompt and the output limit that the client sent.
    num_step_tokens=np.int32,  # The output tokens of step `output_step`.
    num_tokens=np.int32,  # The prompt and the output so far, including tokens in flight.
    num_delivered_tokens=np.int32,  # The same, excluding tokens in flight.
    num_computed_tokens=np.int32,  # Scheduled since the last admission, including cache hits.
    num_allocated_blocks=np.int32,
    num_cached_blocks=np.int32,  # The allocated blocks that have a key.
    num_hit_blocks=np.int32,  # The cached blocks that were hits, which are located by key.
    top_range=np.int32,  # The other cached blocks form a stack of ranges.
    segment=np.int32,
    index=np.int32,
    key_offset=np.int64,
    # Recurrent state. Positions are in blocks. A state is a stack of one block for each group.
    divergence_position=np.int32,
    state_range=np.int32,  # NONE at a positive position: a snapshot hit, which is located by key.
    state_position=np.int32,
    previous_state_range=np.int32,
    previous_state_position=np.int32,
    session=np.int32,
    num_repeated_blocks=np.int32,  # The longest prefix that an earlier request had sent.
    # Results.
    sent_ns=np.int64,
    admitted_ns=np.int64,
    first_token_ns=np.int64,
    finish_ns=np.int64,
    read_tokens=np.int64,
    tier_tokens=np.int64,
    send_count=np.int32,
    replica=np.int32,
    num_preemptions=np.int32,
    expected_prefill_tokens=np.int32,  # As estimated when it was routed.
    miss_reason=np.int8,
    is_awaited=np.bool_,
    keeps_blocks=np.bool_,  # After it finishes, until its KV transfer ends.
)

CLIENT_ROW = create_record_type(
    send_delay_ns=np.int64,  # From the response that releases it.
    response_delay_ns=np.int64,  # From its finish to its client's reaction.
    wave=np.int32,
    needs_simpy=np.bool_,
)

# Requests that others wait for together. Those are a slice of `ClientState.dependents`.
WAVE = create_record_type(
    last_response_ns=np.int64,
    pending_count=np.int32,
    first_dependent=np.int32,
    end_dependent=np.int32,
)

SEND = create_record_type(send_ns=np.int64, sequence=np.int32, index=np.int32)

# One scheduler and its pool: a replica, or one of its data-parallel ranks.
REPLICA = create_record_type(
    index=np.int32,
    leader=np.int32,  # The first of its synchronized ranks, which has their `next_event`.
    next_event=np.int64,  # 2 × the event's time, plus 1 if it schedules a step.
    ready_ns=np.int64,  # The end of its downtime.
    last_send=np.int64,  # `send_count` when it last received a request.
    queued_tokens=np.int64,  # The expected prefill of its requests that have no first token yet.
    routed_tokens=np.int64,  # The expected prefill of all its requests so far.
    active_tokens=np.int64,  # The prompt tokens of its running and waiting requests.
    pool=np.int32,
    num_waiting=np.int32,
    num_running=np.int32,
    num_held=np.int32,  # Requests that hold blocks for a KV transfer, and are not running.
    num_incoming=np.int32,  # Requests routed to a decode rank that have yet to run there.
    held_queue=np.int32,  # The held requests of a decode rank.
    waiting_queue=np.int32,
    running_queue=np.int32,
    num_preempted=np.int32,  # By the newest step.
    blocked_match=np.int32,  # Matched blocks of a request refused for lack of blocks, or NONE.
    num_decodes=np.int32,  # In the newest step.
    decode_only_steps=np.int64,  # Consecutive decode-only steps with that `num_decodes`.
    scheduled_steps=np.int64,
    finished_steps=np.int64,
    fast_forward_steps=np.int64,
    oldest_step_end_ns=np.int64,  # Of the steps in flight.
    newest_step_end_ns=np.int64,
    step_ns=np.float64,  # The duration of the newest step.
    step_decode_ns=np.float64,  # Its part that counts as decode time.
    num_growing_windows=np.int64,  # Its decodes whose context is below `step_window_tokens`.
    prefill_ns=np.float64,
    decode_ns=np.float64,
    kv_cache_blocked_ns=np.float64,
    max_running_blocked_ns=np.float64,
    used_block_ns=np.float64,
    max_used_blocks=np.int64,
)

# A replica's KV cache, or its offload tier.
POOL = create_record_type(
    index=np.int32,
    num_blocks=np.int32,
    num_free_blocks=np.int32,  # Blocks with a ref_count of 0, cached or not.
    num_unhashed_blocks=np.int32,  # The free blocks that have no key.
    tier=np.int32,
    first_bucket=np.int32,
    released_hit_count=np.int32,  # The highest `hit_count` in the prefix being released.
    bucket_mask=np.int64,
    ttl_ns=np.int64,
    evictions=np.int64,
    evicted_age_ns=np.float64,
)

# Consecutive blocks of one prefix: a range of the block pool, or a node of the radix cache.
BLOCK_RANGE = create_record_type(
    key=np.int64,  # Of its first block.
    released_ns=np.int64,  # NEVER_NS while its ref_count is positive.
    cached_step=np.int64,
    last_access=np.int64,  # Its last release, or in the radix cache its last lookup or insertion.
    priority=np.float64,  # Under a policy of `sim.eviction`; -inf until its first release.
    first_block=np.int32,  # The index in the prompt of its first block.
    hit_count=np.int32,  # The requests that have used it since it was cached.
    ref_count=np.int32,
    num_blocks=np.int32,
    next_in_stack=np.int32,  # In the stack of the request that allocated it.
)
