"""The compiled entry points that the SimPy model calls, and the event loop over all replicas.

Events with equal times run in this order: steps finish, requests arrive, steps are scheduled. A
request that arrives as a step finishes can therefore join the next step.
"""

import numpy as np

from sim.fleet.arrivals import (
    find_next_arrival,
    process_responses,
    release_requests,
    remove_arrival,
)
from sim.fleet.batch import synchronize_ranks
from sim.fleet.fast_forward import apply_fast_forward, compute_step_end_ns, truncate_fast_forward
from sim.fleet.kv_cache.misses import record_sent_prefix
from sim.fleet.linked_list import append_node, unlink_node
from sim.fleet.records import HORIZON_NS, NEVER_NS, NONE, Record
from sim.fleet.routers import find_first_ready_ns, route_request
from sim.fleet.state import FleetState
from sim.jit import inlined, kernel
from sim.workload.columns import Flags, Ints, Longs

REACHED_TIME, PAUSED, PAST_HORIZON = -1, -2, -3
MAX_WORK_PER_CALL = 20_000_000  # Requests and blocks visited: a few tenths of a second.


@kernel
def run_until(state: FleetState, until_ns: int) -> int:
    """Process the events before the arrivals of `until_ns`, and return REACHED_TIME.

    Return earlier with the index of a released request that SimPy must send, or with PAUSED so that
    Python can report progress and handle signals.
    """
    simulation, work = state.simulation[0], 0
    while work < MAX_WORK_PER_CALL:
        released = process_responses(state)
        if released != NONE:
            return released
        replica = state.replicas[find_next_replica(state)]
        index, send_ns = find_next_arrival(state)
        if send_ns < until_ns and 2 * send_ns < replica.next_event:
            simulation.now_ns, request = send_ns, state.requests[index]
            remove_arrival(state, index)
            start_request(state, request)
            enqueue_request(state, index, NONE)
            work += len(state.replicas) + request.max_tokens // state.config[0].block_tokens
        elif replica.next_event > 2 * until_ns:
            return REACHED_TIME
        elif replica.next_event >= 2 * HORIZON_NS:
            return PAST_HORIZON
        else:
            simulation.now_ns = replica.next_event // 2
            process_event(state, replica)
            work += (8 + replica.num_running) * state.config[0].synchronized_ranks
    return PAUSED


@inlined
def find_next_replica(state: FleetState) -> int:
    first_index, first_event = 0, state.replicas[0].next_event
    for index in range(1, len(state.replicas)):
        if state.replicas[index].next_event < first_event:
            first_index, first_event = index, state.replicas[index].next_event
    return first_index


@inlined
def process_event(state: FleetState, replica: Record) -> None:
    """Finish the oldest step, or schedule steps up to `max_steps_in_flight`, on `replica` and the
    ranks that it leads."""
    config = state.config[0]
    end_index = replica.index + config.synchronized_ranks
    if replica.next_event % 2 == 0:
        apply_fast_forward(state, replica)
        for index in range(replica.index, end_index):
            rank = state.replicas[index]
            state.scheduler.finish_step(state, rank)
            rank.finished_steps += 1
            rank.oldest_step_end_ns = rank.newest_step_end_ns
        replica.next_event += 1
        return
    while replica.scheduled_steps - replica.finished_steps < config.max_steps_in_flight:
        is_launched = False
        for index in range(replica.index, end_index):
            is_launched |= state.scheduler.schedule_step(state, state.replicas[index])
        if not is_launched:
            break
        if config.synchronized_ranks > 1:
            synchronize_ranks(state, replica)
    if replica.scheduled_steps == replica.finished_steps:
        replica.next_event = NEVER_NS
    else:
        replica.fast_forward_steps = state.scheduler.count_fast_forward_steps(state, replica)
        end_ns = compute_step_end_ns(state, replica, replica.fast_forward_steps)
        replica.next_event = 2 * min(end_ns, HORIZON_NS)


@inlined
def start_request(state: FleetState, request: Record) -> None:
    request.sent_ns, request.key_offset = state.simulation[0].now_ns, state.simulation[0].key_offset
    request.num_tokens = request.num_delivered_tokens = request.num_prompt_tokens
    request.admitted_ns = NONE
    request.send_count += 1
    record_sent_prefix(state, request)


@inlined
def assign_replica(state: FleetState, request: Record, replica_index: int) -> Record:
    """Add `request` to the load of `replica_index`, or of the router's choice if that is NONE."""
    simulation = state.simulation[0]
    if replica_index == NONE:
        replica_index = route_request(state, request)
    replica = state.replicas[replica_index]
    simulation.send_count += 1
    replica.last_send = simulation.send_count
    request.replica = state.session_replicas[request.session] = replica_index
    if request.num_delivered_tokens == request.num_prompt_tokens:
        matched_tokens = _count_matched_tokens(state, replica, request)
        request.expected_prefill_tokens = request.num_prompt_tokens - matched_tokens
        replica.queued_tokens += request.expected_prefill_tokens
        replica.routed_tokens += request.expected_prefill_tokens
    replica.active_tokens += request.num_prompt_tokens
    return replica


@inlined
def wake_replica(state: FleetState, replica: Record) -> None:
    """Have the replica run its scheduler at the next step boundary, or now if it is idle."""
    leader, now_ns = state.replicas[replica.leader], state.simulation[0].now_ns
    if leader.next_event == NEVER_NS:
        leader.next_event = 2 * min(max(now_ns, replica.ready_ns), HORIZON_NS) + 1
    elif replica.fast_forward_steps:
        truncate_fast_forward(state, replica)
        replica.next_event = 2 * compute_step_end_ns(state, replica, replica.fast_forward_steps)


@inlined
def enqueue_request(state: FleetState, index: int, replica_index: int) -> None:
    replica = assign_replica(state, state.requests[index], replica_index)
    if not (replica.fast_forward_steps and replica.num_waiting):
        wake_replica(state, replica)
    append_node(state.queue_links, index, replica.waiting_queue)
    replica.num_waiting += 1


@inlined
def _count_matched_tokens(state: FleetState, replica: Record, request: Record) -> int:
    matched_blocks = state.kv_cache.probe_prefix(state, replica, request, 0)
    return int(matched_blocks * state.config[0].block_tokens)


@kernel
def send_request(state: FleetState, now_ns: int, index: int, replica_index: int) -> None:
    """Send request `index` to `replica_index`, or through the built-in router if that is NONE.

    A request that a restart interrupted keeps its delivered output.
    """
    request = state.requests[index]
    state.simulation[0].now_ns = now_ns
    if request.num_delivered_tokens == request.max_tokens:
        start_request(state, request)
    enqueue_request(state, index, replica_index)


@kernel
def record_response(state: FleetState, now_ns: int, index: int) -> None:
    """Release the requests that wait for request `index`, which a semantic cache answered."""
    release_requests(state, index, now_ns)


@kernel
def probe_replicas(
    state: FleetState, now_ns: int, index: int, load: Longs, matched_tokens: Longs, is_ready: Flags
) -> None:
    """Fill `load`, `matched_tokens` and `is_ready`, the inputs of a user's router."""
    simulation, request = state.simulation[0], state.requests[index]
    simulation.now_ns, num_tokens = now_ns, request.num_tokens
    if request.num_delivered_tokens == request.max_tokens:
        request.num_tokens, request.key_offset = request.num_prompt_tokens, simulation.key_offset
    ready_ns = find_first_ready_ns(state)
    for replica_index in range(len(state.replicas)):
        replica = state.replicas[replica_index]
        load[replica_index] = replica.num_running + replica.num_waiting
        matched_tokens[replica_index] = _count_matched_tokens(state, replica, request)
        is_ready[replica_index] = replica.ready_ns <= ready_ns
    request.num_tokens = num_tokens


@kernel
def stop_replica(
    state: FleetState, now_ns: int, replica_index: int, ready_ns: int, should_reset_tier: bool
) -> Ints:
    """Empty a replica and keep it down until `ready_ns`. Return its requests, to be resent."""
    replica = state.replicas[replica_index]
    state.simulation[0].now_ns = now_ns
    truncate_fast_forward(state, replica)
    apply_fast_forward(state, replica)
    interrupted = np.empty(replica.num_running + replica.num_waiting, np.int32)
    for count in range(len(interrupted)):
        queue = replica.running_queue if replica.num_running else replica.waiting_queue
        index = interrupted[count] = state.queue_links[queue].next
        state.requests[index].num_tokens = state.requests[index].num_delivered_tokens
        if replica.num_running:
            state.scheduler.preempt_request(state, replica, index)
        unlink_node(state.queue_links, index)
    pool = state.pools[replica.pool]
    state.kv_cache.reset_cache(state, pool)
    if should_reset_tier and pool.tier != NONE:
        state.kv_cache.reset_cache(state, state.pools[pool.tier])
    replica.num_waiting = replica.num_preempted = replica.decode_only_steps = 0
    replica.queued_tokens = replica.active_tokens = 0
    replica.finished_steps, replica.newest_step_end_ns = replica.scheduled_steps, now_ns
    replica.next_event, replica.ready_ns = NEVER_NS, max(replica.ready_ns, ready_ns)
    return interrupted
