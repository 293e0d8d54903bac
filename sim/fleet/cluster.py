"""The SimPy environment that drives the compiled replicas."""

import operator
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import simpy

from sim import progress
from sim.errors import InputError
from sim.fleet import event_loop
from sim.fleet.build import to_ns
from sim.fleet.linked_list import fill_list
from sim.fleet.records import HORIZON_NS, NEVER_NS, NONE, NS_PER_S
from sim.fleet.requests import FleetRequests
from sim.fleet.state import FleetState
from sim.jit import bind_kernel
from sim.scenario.fleet import Fleet, FleetEvent
from sim.workload.columns import Flags, Ints, Longs

Process = Generator[simpy.Event]

TASK = "Simulating the fleet"


@dataclass(frozen=True)
class RoutingContext:
    """The argument of a user's router, which returns the index of a replica that is up.

    With `fleet.data_parallel`, every rank counts as a replica here.
    """

    now_s: float
    row: int
    """The request's row in the workload. A ping has the row of the request that it follows."""
    session: int
    prompt_tokens: int
    load: Longs
    """For each replica, the number of running and waiting requests."""
    matched_tokens: Longs
    """For each replica, the length of the prompt's prefix that is in its pool or own tier."""
    up: Flags


class Cluster(simpy.Environment):
    """Time is in nanoseconds. Before each SimPy event, the replicas run up to its time."""

    def __init__(self, state: FleetState, requests: FleetRequests, fleet: Fleet) -> None:
        super().__init__()
        self.state, self.requests, self._fleet = state, requests, fleet
        self.pool_states = [state]
        """The state of each role's replicas. The last is `state`, which clients observe."""
        self.custom_router = None if isinstance(fleet.router, str) else fleet.router
        self.on_release: Callable[[int], None] = lambda _: None
        """Called with the index of each request that SimPy must send, at its `sent_ns`."""
        if fleet.events:
            self.process(self._apply_events(sorted(fleet.events, key=lambda event: event.at)))

    def close(self) -> None:
        """Free the arrays now. A SimPy environment is in reference cycles, so a search would keep
        those of many runs until the next garbage collection."""
        vars(self).clear()

    def step(self) -> None:
        result = self._run_until(min(self.peek(), HORIZON_NS))
        if result >= 0:
            self.on_release(result)
        elif result == event_loop.PAUSED:
            self.report_progress()
        elif result == event_loop.PAST_HORIZON or HORIZON_NS <= self.peek() < np.inf:
            raise InputError(
                "fleet: the run exceeds the limit of 36 simulated years. Check the units of "
                "fleet.prefill_rate, fleet.decode_rate, fleet.step and the traffic's pauses."
            )
        else:
            super().step()

    def report_progress(self) -> None:
        send_count = int(self.pool_states[0].simulation["send_count"][0])
        progress.report(TASK, min(send_count / len(self.requests), 1.0))

    @property
    def is_idle(self) -> bool:
        """Whether no event, step or arrival is pending."""
        return bool(
            self.peek() == np.inf
            and all(state.replicas["next_event"].min() == NEVER_NS for state in self.pool_states)
            and self.get_next_send_ns() == NEVER_NS
        )

    def get_next_send_ns(self) -> int:
        """Return the time of the kernel's next arrival, or NEVER_NS."""
        state, simulation = self.state, self.state.simulation[0]
        times_ns = [NEVER_NS, *state.clients.sends["send_ns"][: min(simulation.heap_size, 1)]]
        for queue in (simulation.arrival_queue, simulation.simpy_queue):
            if (index := state.queue_links["next"][queue]) != queue:
                times_ns.append(state.requests["sent_ns"][index])
        return int(min(times_ns))

    def schedule_arrivals(self, indices: Ints, times_ns: Longs) -> None:
        """Have the kernel send and route these requests without SimPy. `times_ns` is sorted."""
        self.state.requests["sent_ns"][indices] = times_ns
        fill_list(self.state.queue_links, self.state.simulation["arrival_queue"][0], indices)

    def send_request(self, index: int) -> None:
        router = self.custom_router
        self._send_request(self.now, index, self._call_router(router, index) if router else NONE)

    def record_response(self, index: int) -> None:
        self._record_response(int(self.now), index)

    # These kernels are compiled on first use, since many runs need none of them.

    @cached_property
    def _run_until(self) -> Callable[..., int]:
        return bind_kernel(event_loop.run_until, self.state, 0)

    @cached_property
    def _send_request(self) -> Callable[..., None]:
        return bind_kernel(event_loop.send_request, self.state, 0, 0, 0)

    @cached_property
    def _record_response(self) -> Callable[..., None]:
        return bind_kernel(event_loop.record_response, self.state, 0, 0)

    @cached_property
    def _probe_replicas(self) -> Callable[..., None]:
        return bind_kernel(event_loop.probe_replicas, self.state, 0, 0, *self._create_probe())

    @cached_property
    def _stop_replica(self) -> Callable[..., Ints]:
        return bind_kernel(event_loop.stop_replica, self.state, 0, 0, 0, False)

    def _create_probe(self) -> list[Any]:
        return [
            np.empty(len(self.state.replicas), dtype) for dtype in (np.int64, np.int64, np.bool_)
        ]

    def _call_router(self, router: Callable[[RoutingContext], int], index: int) -> int:
        load, matched_tokens, is_up = self._create_probe()
        self._probe_replicas(self.now, index, load, matched_tokens, is_up)
        context = RoutingContext(
            now_s=self.now / NS_PER_S,
            row=int(self.requests.row[index]),
            session=int(self.state.requests["session"][index]),
            prompt_tokens=int(self.requests.prompt_tokens[index]),
            load=load,
            matched_tokens=matched_tokens,
            up=is_up.copy(),
        )
        replica = router(context)
        is_index = isinstance(replica, int | np.integer) and 0 <= replica < len(is_up)
        if not (is_index and is_up[replica]):
            raise InputError(
                f"fleet.router: the function returned {replica!r:.60}. It must return the index "
                f"of a replica that is up: one of {np.flatnonzero(is_up).tolist()!s:.200}."
            )
        return operator.index(replica)

    def _apply_events(self, events: list[FleetEvent]) -> Process:
        for event in events:
            yield self.timeout(int(to_ns(event.at)) - self.now)
            if event.kind == "deploy":
                self._deploy_prompts()
            else:
                self._stop_replicas(event)

    def _deploy_prompts(self) -> None:
        """Give all later prompts new block keys. The old blocks stay until they are evicted."""
        for state in self.pool_states:
            state.simulation["key_offset"] += state.config["keys_per_deploy"]
            state.segments[["max_sent_blocks", "max_cached_blocks", "max_snapshot_position"]] = 0

    def _stop_replicas(self, event: FleetEvent) -> None:
        rank_count = len(self.state.replicas) // self._fleet.replicas
        alive = np.flatnonzero(self.state.replicas["ready_ns"][::rank_count] < NEVER_NS).tolist()
        is_lost, tier = event.kind == "lose", self._fleet.tier
        targets = [event.replica] if event.replica is not None else alive[-1:] if is_lost else alive
        ready_ns = NEVER_NS if is_lost else self.now + int(to_ns(event.down))
        should_reset_tier = bool(tier and not tier.shared and (is_lost or tier.kind != "disk"))
        ranks = [target * rank_count + rank for target in targets for rank in range(rank_count)]
        interrupted = np.concatenate(
            [self._stop_replica(self.now, index, ready_ns, should_reset_tier) for index in ranks]
        )
        order = np.argsort(self.state.requests["sent_ns"][interrupted], kind="stable")
        for index in interrupted[order].tolist():
            self.send_request(index)
