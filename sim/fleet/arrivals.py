"""The clients inside the kernel: which requests a response releases, and which arrives next.

Open-loop arrivals are a sorted list, and closed-loop sends a heap, which goes first at equal times.
"""

from sim.fleet.linked_list import append_node, unlink_node
from sim.fleet.records import NEVER_NS, NONE, Record
from sim.fleet.state import FleetState
from sim.jit import inlined


@inlined
def find_next_arrival(state: FleetState) -> tuple[int, int]:
    """Return the request that is sent next and its time, or NONE and NEVER_NS."""
    simulation, index, send_ns = state.simulation[0], NONE, NEVER_NS
    first = int(state.queue_links[simulation.arrival_queue].next)
    if first != simulation.arrival_queue:
        index, send_ns = first, int(state.requests[first].sent_ns)
    if simulation.heap_size and state.clients.sends[0].send_ns <= send_ns:
        return int(state.clients.sends[0].index), int(state.clients.sends[0].send_ns)
    return index, send_ns


@inlined
def remove_arrival(state: FleetState, index: int) -> None:
    """Remove the result of `find_next_arrival`."""
    simulation, sends = state.simulation[0], state.clients.sends
    if not (simulation.heap_size and sends[0].index == index):
        unlink_node(state.queue_links, index)
        return
    simulation.heap_size -= 1
    last, position, child = sends[simulation.heap_size], 0, 1
    while child < simulation.heap_size:
        child += child + 1 < simulation.heap_size and _is_sent_before(
            sends[child + 1], sends[child]
        )
        if _is_sent_before(last, sends[child]):
            break
        sends[position], position, child = sends[child], child, 2 * child + 1
    sends[position] = last


@inlined
def _is_sent_before(first: Record, second: Record) -> bool:
    return bool((first.send_ns, first.sequence) < (second.send_ns, second.sequence))


@inlined
def release_requests(state: FleetState, index: int, response_ns: int) -> None:
    """Count the response to request `index`, and schedule the requests that it releases."""
    simulation, clients = state.simulation[0], state.clients
    start = end = int(simulation.next_row)
    if start == NONE:
        wave = clients.waves[clients.rows[index].wave]
        wave.pending_count -= 1
        wave.last_response_ns = response_ns = max(response_ns, wave.last_response_ns)
        if wave.pending_count == 0:
            start, end = int(wave.first_dependent), int(wave.end_dependent)
    elif start < len(clients.rows):
        simulation.next_row = end = start + 1
    for position in range(start, end):
        row = int(clients.dependents[position])
        state.requests[row].sent_ns = response_ns + clients.rows[row].send_delay_ns
        if clients.rows[row].needs_simpy:
            append_node(state.queue_links, row, simulation.simpy_queue)
        else:
            _push_send(state, row)


@inlined
def _push_send(state: FleetState, index: int) -> None:
    simulation, sends = state.simulation[0], state.clients.sends
    position, send_ns = int(simulation.heap_size), state.requests[index].sent_ns
    while position and send_ns < sends[(position - 1) // 2].send_ns:
        sends[position], position = sends[(position - 1) // 2], (position - 1) // 2
    send = sends[position]
    send.send_ns, send.sequence, send.index = send_ns, simulation.push_count, index
    simulation.heap_size += 1
    simulation.push_count += 1


@inlined
def pop_queue(state: FleetState, queue: int) -> int:
    """Remove and return the first request of a queue, or NONE."""
    index = int(state.queue_links[queue].next)
    if index == queue:
        return NONE
    unlink_node(state.queue_links, index)
    return index


@inlined
def process_responses(state: FleetState) -> int:
    """Release requests for those that have finished. Return one that SimPy must send, or NONE."""
    simulation = state.simulation[0]
    while True:
        released = pop_queue(state, simulation.simpy_queue)
        if released != NONE:
            return released
        index = pop_queue(state, simulation.finished_queue)
        if index == NONE:
            return NONE
        delay_ns = state.clients.rows[index].response_delay_ns
        release_requests(state, index, state.requests[index].finish_ns + delay_ns)
