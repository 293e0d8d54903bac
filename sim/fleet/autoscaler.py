"""Autoscaling: the rule of Kubernetes' HorizontalPodAutoscaler, or a schedule.

The kernel has a record for every replica that can exist. One that is stopped or draining has a
`ready_ns` of NEVER_NS, so routers skip it, and it still finishes the requests that it has.
At equal times, a decision precedes the requests that the kernel sends.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from sim.fleet.build import to_ns
from sim.fleet.cluster import Cluster
from sim.fleet.records import NEVER_NS, NS_PER_S
from sim.fleet.requests import FleetRequests
from sim.fleet.state import FleetState
from sim.fleet.timeline import FleetTimeline
from sim.scenario.fleet import Fleet
from sim.workload.columns import Columns, Floats, Longs

_TOLERANCE = 0.1  # A metric within this share of its target changes nothing.


@dataclass(frozen=True)
class ScalingHistory(Columns):
    """Step functions: each count holds from its `time_s` to the next."""

    time_s: Floats
    billed: Longs
    """Replicas that are starting, ready or draining."""
    ready: Longs
    """Replicas that are sent requests."""

    def compute_mean_replicas(self, until_s: float) -> float:
        durations_s = np.diff(np.minimum(self.time_s, until_s), append=until_s)
        return float(durations_s @ self.billed / until_s) if until_s else float(self.billed[0])

    def rescale_timeline(self, timeline: FleetTimeline, max_replicas: int) -> FleetTimeline:
        """Convert shares of the blocks of `max_replicas` to shares of the billed replicas'."""
        scale = max_replicas / self.billed[np.searchsorted(self.time_s, timeline.time_s) - 1]
        return replace(
            timeline,
            pool_use=np.minimum(timeline.pool_use * scale, 1),
            pool_cached=timeline.pool_cached * scale,
        )


class AutoscaledCluster(Cluster):
    """Decisions are not a SimPy process, which would keep the run from ending."""

    def __init__(
        self, state: FleetState, requests: FleetRequests, fleet: Fleet, span_s: float
    ) -> None:
        super().__init__(state, requests, fleet)
        assert fleet.autoscale is not None
        self._settings, self._span_ns = fleet.autoscale, int(to_ns(span_s))
        self._interval_ns, self._startup_ns, self._cooldown_ns = (
            int(to_ns(getattr(self._settings, key))) for key in ("interval", "startup", "cooldown")
        )
        self._ranks = state.replicas.reshape(fleet.max_replicas, -1)
        self._pools = state.pools[: len(state.replicas)]
        self._replica_count = self._settings.compute_initial_replicas(fleet.replicas)
        self._ranks["ready_ns"][self._replica_count :] = NEVER_NS
        self._drain_start_ns: dict[int, int] = {}
        self._changes = [(0, self._replica_count, self._replica_count)]
        """The time, and the differences in billed and ready replicas."""
        self._recommendations = deque([(0, self._replica_count)])
        """The time and the count of those within the cooldown, in decreasing order of count."""
        self._send_count = 0
        self._schedule = self._iter_schedule()
        self._decision_ns, self._scheduled_count = next(self._schedule, (NEVER_NS, 0))
        if not self._settings.schedule:
            self._decision_ns = self._interval_ns

    def step(self) -> None:
        if self._decision_ns < self.peek() < np.inf:
            self.timeout(self._decision_ns - self.now).callbacks.append(self._handle_timeout)
        super().step()

    def build_history(self) -> ScalingHistory:
        """Scale the idle fleet to the end of the traffic's span, and return all changes."""
        while self._decision_ns < self._span_ns:
            self._apply_decision(self._decision_ns, self._span_ns)
        self._stop_drained_replicas(int(self.now))
        time_ns, billed, ready = np.array(sorted(self._changes)).T
        is_last = np.append(time_ns[1:] != time_ns[:-1], True)
        billed, ready = billed.cumsum()[is_last], ready.cumsum()[is_last]
        is_change = (np.diff(billed, prepend=0) != 0) | (np.diff(ready, prepend=0) != 0)
        time_s = time_ns[is_last][is_change] / NS_PER_S
        return ScalingHistory(time_s, billed[is_change], ready[is_change])

    def _iter_schedule(self) -> Iterator[tuple[int, int]]:
        period_s = self._settings.period
        for start_s in count(0, period_s) if period_s else [0.0]:
            for entry in self._settings.schedule:
                yield int(to_ns(start_s + entry.at)), entry.replicas

    def _handle_timeout(self, _: object) -> None:
        self._apply_decision(int(self.now), int(min(self.peek(), self.get_next_send_ns())))

    def _apply_decision(self, now_ns: int, next_send_ns: int) -> None:
        """No request is sent before `next_send_ns`, unless a running one finishes."""
        self._stop_drained_replicas(now_ns)
        if self._settings.schedule:
            self._scale_to(now_ns, self._scheduled_count)
            self._decision_ns, self._scheduled_count = next(self._schedule, (NEVER_NS, 0))
            return
        self._scale_to(now_ns, self._recommend_replicas(now_ns))
        self._decision_ns = now_ns + self._interval_ns
        is_at_minimum = self._replica_count == self._settings.min_replicas
        if is_at_minimum and self._ranks["next_event"].min() == NEVER_NS:
            idle_until_ns = next_send_ns - next_send_ns % self._interval_ns
            self._decision_ns = max(self._decision_ns, idle_until_ns)

    def _measure_metric(self) -> float:
        """Return the metric's sum over the replicas."""
        ranks = self._ranks
        match self._settings.metric:
            case "concurrency":
                return float(ranks["num_running"].sum() + ranks["num_waiting"].sum())
            case "waiting":
                return float(ranks["num_waiting"].sum())
            case "request_rate":
                previous_count = self._send_count
                self._send_count = int(self.state.simulation["send_count"][0])
                return (self._send_count - previous_count) / self._settings.interval
            case "kv_cache_usage":
                used_blocks = (self._pools["num_blocks"] - self._pools["num_free_blocks"]).sum()
                pool_tokens, block_tokens = self.state.config[["pool_tokens", "block_tokens"]][0]
                return float(used_blocks * block_tokens / pool_tokens / ranks.shape[1])

    def _recommend_replicas(self, now_ns: int) -> int:
        """Return the highest recommendation within the cooldown."""
        settings, recommendations = self._settings, self._recommendations
        required = self._measure_metric() / settings.metric_target
        if abs(required / self._replica_count - 1) <= _TOLERANCE:
            required = self._replica_count
        replica_count = max(math.ceil(min(required, len(self._ranks))), settings.min_replicas)
        while recommendations and recommendations[-1][1] <= replica_count:
            recommendations.pop()
        recommendations.append((now_ns, replica_count))
        while recommendations[0][0] < now_ns - self._cooldown_ns:
            recommendations.popleft()
        return recommendations[0][1]

    def _scale_to(self, now_ns: int, replica_count: int) -> None:
        """The newest replicas are removed first. One that is still draining is reused, warm."""
        ready_ns = self._ranks["ready_ns"]
        for index in range(self._replica_count, replica_count):
            is_new = self._drain_start_ns.pop(index, None) is None
            ready_ns[index] = start_ns = now_ns + self._startup_ns * is_new
            self._changes += [(now_ns, is_new, 0), (start_ns, 0, 1)]
        for index in range(replica_count, self._replica_count):
            self._changes.append((max(now_ns, int(ready_ns[index, 0])), 0, -1))
            ready_ns[index], self._drain_start_ns[index] = NEVER_NS, now_ns
        self._replica_count = replica_count
        self._stop_drained_replicas(now_ns)

    def _stop_drained_replicas(self, now_ns: int) -> None:
        for index, start_ns in list(self._drain_start_ns.items()):
            ranks = self._ranks[index]
            if ranks["next_event"].min() == NEVER_NS:
                self._changes.append((max(start_ns, int(ranks["newest_step_end_ns"].max())), -1, 0))
                del self._drain_start_ns[index]
                tier = self._fleet.tier
                for rank in ranks["index"].tolist():
                    self._stop_replica(now_ns, rank, NEVER_NS, bool(tier and not tier.shared))
