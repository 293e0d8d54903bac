"""The load generator: open-loop arrivals, closed-loop sessions and clients, and keep-alive pings.

Columns are held as memory views, whose items are Python ints and much faster to read.
"""

from collections.abc import Callable
from itertools import count

import numpy as np
import simpy

from sim.fleet.build import to_ns
from sim.fleet.cluster import Cluster, Process
from sim.fleet.requests import find_pinged_rows
from sim.fleet.state import ClientState
from sim.workload.columns import Flags, Ints, Longs
from sim.workload.pings import index_shared_prefixes
from sim.workload.workload import NO_INDEX, SessionStage, Workload


def is_open_loop(workload: Workload) -> Flags:
    """Return which requests are sent at fixed times, independently of earlier responses."""
    if workload.clients:
        return np.zeros(len(workload), np.bool_)
    return np.asarray(workload.requests.waits_for == NO_INDEX)


def count_clients(workload: Workload) -> int:
    """Return the number of closed-loop clients, each of which sends one session after another."""
    if workload.clients:
        return min(workload.clients, len(workload))
    requests = workload.requests
    is_later_session = (requests.stage == SessionStage.FIRST) & (requests.waits_for != NO_INDEX)
    is_client_traffic = np.isin(requests.traffic, np.unique(requests.traffic[is_later_session]))
    is_start = is_client_traffic & is_open_loop(workload) & (requests.arrival_s == 0)
    return len(np.unique(requests.session[is_start]))


def compute_lookup_ns(workload: Workload) -> Longs:
    """Return each request's semantic cache lookup time, which precedes its arrival at the fleet."""
    delay_ns = np.zeros(len(workload), np.int64)
    if cache := workload.semantic_cache:
        delay_ns[cache.lookup_rows] = to_ns(cache.lookup_s)
    return delay_ns


class LoadGenerator:
    """Sends every request of a workload to a cluster.

    The kernel sends them itself, unless pings, a user's router or a semantic cache needs Python.
    """

    def __init__(self, cluster: Cluster, workload: Workload, response_delay_ns: Longs) -> None:
        """`response_delay_ns` is the time from each request's finish to its client's reaction."""
        requests, state, row_count = workload.requests, cluster.state, len(workload)
        self._cluster = cluster
        self._pings = PingSender(cluster, workload) if workload.pings else None
        self._is_semantic_hit = requests.answered.data
        self._sent_ns = state.requests["sent_ns"].data
        self._is_awaited = state.requests["is_awaited"].data
        cluster.on_release = self._schedule_send
        needs_simpy = requests.answered | bool(self._pings or cluster.custom_router)
        lookup_ns, client_rows = compute_lookup_ns(workload), state.clients.rows
        if workload.clients:
            first_rows, times_ns = np.arange(min(workload.clients, row_count)), lookup_ns
            state.simulation["next_row"] = len(first_rows)
            state.clients.dependents[:] = np.arange(row_count)
            state.requests["is_awaited"][:row_count] = True
        else:
            first_rows = np.flatnonzero(is_open_loop(workload))
            times_ns = to_ns(requests.arrival_s) + lookup_ns
            if len(client_rows):
                state.requests["is_awaited"][:row_count] = _index_waves(workload, state.clients)
        if len(client_rows):
            pause_ns = 0 if workload.clients else to_ns(requests.pause_s)
            client_rows["send_delay_ns"] = pause_ns + lookup_ns
            client_rows["response_delay_ns"] = response_delay_ns
            client_rows["needs_simpy"] = needs_simpy
        rows = first_rows[np.argsort(times_ns[first_rows], kind="stable")].astype(np.int32)
        kernel_rows, simpy_rows = rows[~needs_simpy[rows]], rows[needs_simpy[rows]]
        cluster.schedule_arrivals(kernel_rows, times_ns[kernel_rows])
        cluster.process(self._send_at_times(simpy_rows, times_ns[simpy_rows]))

    def _send_at_times(self, rows: Ints, times_ns: Longs) -> Process:
        for row, time_ns in zip(rows.data, times_ns.data, strict=True):
            if time_ns > self._cluster.now:
                yield self._cluster.timeout(time_ns - self._cluster.now)
            self._send_row(row)

    def _send_row(self, row: int) -> None:
        if self._pings:
            self._pings.start_pings(row)
        if not self._is_semantic_hit[row]:
            self._cluster.send_request(row)
            return
        self._sent_ns[row] = int(self._cluster.now)
        if self._is_awaited[row]:
            self._cluster.record_response(row)

    def _schedule_send(self, row: int) -> None:
        delay_ns = self._sent_ns[row] - self._cluster.now
        simpy.Timeout(self._cluster, delay_ns, row).callbacks.append(self._handle_timeout)

    def _handle_timeout(self, timeout: simpy.Timeout) -> None:
        self._send_row(timeout.value)  # type: ignore[arg-type]


def _index_waves(workload: Workload, clients: ClientState) -> Flags:
    """Index the requests that wait for each wave, and return which requests are awaited."""
    requests, wave_count = workload.requests, len(workload) + 1  # The last one is NO_INDEX.
    dependent_counts = np.bincount(requests.waits_for % wave_count, minlength=wave_count)
    dependent_counts[NO_INDEX] = 0
    clients.dependents[:] = np.argsort(requests.waits_for % wave_count, kind="stable")
    clients.rows["wave"], waves = requests.wave, clients.waves
    waves["end_dependent"] = np.cumsum(dependent_counts[:-1])
    waves["first_dependent"] = waves["end_dependent"] - dependent_counts[:-1]
    waves["pending_count"] = np.bincount(requests.wave % wave_count, minlength=wave_count)[:-1]
    return dependent_counts[requests.wave] > 0


class PingSender:
    """Sends keep-alive pings for a prompt or a shared prefix until another request uses it."""

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        assert workload.pings is not None
        self._cluster, self._end_ns = cluster, int(to_ns(workload.span_s))
        self._delivered_tokens = cluster.state.requests["num_delivered_tokens"].data
        self._max_tokens = cluster.state.requests["max_tokens"].data
        self._session = workload.requests.session.data
        self._prefix = index_shared_prefixes(workload).data
        self._last_row_by_session: dict[int, int] = {}
        self._last_row_by_prefix: dict[int, int] = {}
        self._max_pings = workload.pings.at_most.data
        self._interval_ns = np.maximum(to_ns(workload.pings.every_s), 1).data
        self._shared_interval_ns = np.maximum(to_ns(workload.pings.shared_every_s), 1).data
        ping_indices = count(len(workload))
        self._prompt_pings, self._shared_pings = (
            dict(zip(rows.tolist(), ping_indices, strict=False))
            for rows in find_pinged_rows(workload)
        )

    def start_pings(self, row: int) -> None:
        """Cancel the pings that request `row` supersedes, and start those that follow it."""
        session, prefix = self._session[row], self._prefix[row]
        self._last_row_by_session[session] = self._last_row_by_prefix[prefix] = row
        if index := self._prompt_pings.get(row):
            is_idle = lambda: self._last_row_by_session[session] == row  # noqa: E731
            interval_ns, max_pings = self._interval_ns[row], self._max_pings[row]
            self._cluster.process(self._send_pings(index, interval_ns, max_pings, is_idle))
        if index := self._shared_pings.get(row):
            is_idle = lambda: self._last_row_by_prefix[prefix] == row  # noqa: E731
            interval_ns = self._shared_interval_ns[row]
            max_pings = int(self._end_ns - self._cluster.now - 1) // interval_ns
            self._cluster.process(self._send_pings(index, interval_ns, max_pings, is_idle))

    def _send_pings(
        self, index: int, interval_ns: int, max_pings: int, is_idle: Callable[[], bool]
    ) -> Process:
        for _ in range(max_pings):
            yield self._cluster.timeout(interval_ns)
            if is_idle() and self._cluster.peek() == self._cluster.now:
                yield self._cluster.timeout(0)  # A request with the same time is sent first.
            if not is_idle():
                return
            if self._delivered_tokens[index] == self._max_tokens[index]:  # The last ping finished.
                self._cluster.send_request(index)
