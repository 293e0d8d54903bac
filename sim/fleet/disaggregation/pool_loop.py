"""The event loop over both pools, and its compiled entry point.

Events with equal times run in this order: steps finish, transfers end, requests arrive, steps are
scheduled. Among steps, the decode pool's go first.
"""

from sim.fleet.arrivals import find_next_arrival, pop_queue, process_responses, remove_arrival
from sim.fleet.disaggregation.state import DisaggregatedState
from sim.fleet.disaggregation.transfer import (
    finish_transfer,
    reserve_next_request,
    route_to_decode,
    start_received_requests,
    start_transfer,
)
from sim.fleet.event_loop import (
    MAX_WORK_PER_CALL,
    PAST_HORIZON,
    PAUSED,
    REACHED_TIME,
    enqueue_request,
    find_next_replica,
    process_event,
    start_request,
)
from sim.fleet.linked_list import append_node
from sim.fleet.records import HORIZON_NS, NONE, Record
from sim.jit import inlined, kernel


@kernel
def run_pools_until(state: DisaggregatedState, until_ns: int) -> int:
    """The counterpart of `sim.fleet.event_loop.run_until`."""
    return _process_events(state, until_ns)


@inlined
def _process_events(state: DisaggregatedState, until_ns: int) -> int:
    prefill, decode, work = state.prefill, state.decode, 0
    transfer_queue = len(state.transfers)
    while work < MAX_WORK_PER_CALL:
        index = pop_queue(prefill, prefill.simulation[0].finished_queue)
        if index != NONE:
            _finish_prefill(state, index)
            continue
        index = process_responses(decode)
        if index != NONE:
            return index
        replica = decode.replicas[find_next_replica(decode)]
        prefill_replica = prefill.replicas[find_next_replica(prefill)]
        is_decode = replica.next_event <= prefill_replica.next_event
        replica = replica if is_decode else prefill_replica
        event, transfer_index = replica.next_event, int(state.transfer_links[transfer_queue].next)
        if transfer_index != transfer_queue:
            event = min(event, 2 * min(state.transfers[transfer_index].end_ns, HORIZON_NS))
        index, send_ns = find_next_arrival(decode)
        is_arrival = send_ns < until_ns and 2 * send_ns < event
        if not is_arrival and event > 2 * until_ns:
            return REACHED_TIME
        if not is_arrival and event >= 2 * HORIZON_NS:
            return PAST_HORIZON
        now_ns = send_ns if is_arrival else event // 2
        prefill.simulation[0].now_ns = decode.simulation[0].now_ns = now_ns
        if is_arrival:
            remove_arrival(decode, index)
            _send_request(state, index)
        elif event < replica.next_event:
            finish_transfer(state, transfer_index)
        else:
            _process_step_event(state, replica, is_decode)
        work += (64 + replica.num_running) * decode.config[0].synchronized_ranks
    return PAUSED


@inlined
def _send_request(state: DisaggregatedState, index: int) -> None:
    start_request(state.decode, state.decode.requests[index])
    start_request(state.prefill, state.prefill.requests[index])
    if state.link_config[0].reserves_before_prefill and state.prefill.requests[index].keeps_blocks:
        route_to_decode(state, index)
    else:
        enqueue_request(state.prefill, index, NONE)


@inlined
def _finish_prefill(state: DisaggregatedState, index: int) -> None:
    decode, request = state.decode, state.decode.requests[index]
    if not state.prefill.requests[index].keeps_blocks:  # Its only output token needs no decode.
        request.first_token_ns = request.finish_ns = decode.simulation[0].now_ns
        request.num_delivered_tokens = request.max_tokens
        if request.is_awaited:
            append_node(decode.queue_links, index, decode.simulation[0].finished_queue)
    elif state.link_config[0].reserves_before_prefill:
        start_transfer(state, index)
    else:
        route_to_decode(state, index)


@inlined
def _process_step_event(state: DisaggregatedState, replica: Record, is_decode: bool) -> None:
    decode, busy_ns = state.decode, replica.prefill_ns + replica.decode_ns
    schedules_decode = is_decode and replica.next_event % 2 == 1
    for index in range(decode.config[0].synchronized_ranks * schedules_decode):
        _admit_requests(state, decode.replicas[replica.index + index])
    # Both pools have one type, so a single call compiles the scheduler once.
    process_event(decode if is_decode else state.prefill, replica)
    step_ns = replica.prefill_ns + replica.decode_ns - busy_ns
    for index in range(decode.config[0].synchronized_ranks * schedules_decode):
        _record_backpressure(state, decode.replicas[replica.index + index], step_ns)


@inlined
def _admit_requests(state: DisaggregatedState, replica: Record) -> None:
    start_received_requests(state, replica)
    while True:
        index = reserve_next_request(state, replica)
        if index == NONE:
            return
        if state.link_config[0].reserves_before_prefill:
            enqueue_request(state.prefill, index, NONE)
        else:
            start_transfer(state, index)


@inlined
def _record_backpressure(state: DisaggregatedState, replica: Record, step_ns: float) -> None:
    """If a request is still pending, count the step as blocked, and retry after every step."""
    if replica.num_incoming == replica.num_held:
        return
    if replica.num_running + replica.num_held >= state.decode.config[0].max_running:
        replica.max_running_blocked_ns += step_ns
    elif replica.blocked_match == NONE and not replica.num_preempted:
        replica.kv_cache_blocked_ns += step_ns
    if replica.fast_forward_steps:
        replica.fast_forward_steps = 0
        replica.next_event = 2 * min(replica.oldest_step_end_ns, HORIZON_NS)
