"""Time series of the fleet's gauges."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sim.fleet.build import to_ns
from sim.fleet.cluster import Cluster, Process
from sim.fleet.records import NS_PER_S, POOL, REPLICA, Records
from sim.workload.columns import Columns, Floats, Longs

SAMPLE_COUNT, CHECK_COUNT = 160, 16


@dataclass(frozen=True)
class FleetTimeline(Columns):
    """One row for each of several equal intervals, with means over it and over the replicas."""

    time_s: Floats
    """The end of the interval."""
    pool_use: Floats
    """The share of blocks that running requests reference, as in vLLM's KV cache usage gauge."""
    pool_cached: Floats
    """The share of blocks that are cached and unreferenced, at the end of the interval."""
    waiting: Floats
    """Requests in the whole fleet that have not yet been admitted."""
    running: Floats
    eviction_age_s: Floats
    """The mean idle time of evicted blocks, or NaN if none was evicted."""


class GaugeSampler:
    """The run's duration is unknown, so the sampling interval doubles when the buffer is full."""

    def __init__(
        self, cluster: Cluster, expected_s: float, check: Callable[[], None], sample_count: int
    ) -> None:
        """`check` is called `CHECK_COUNT` times in `expected_s`, and may raise to stop the run."""
        self._cluster, self._check, self._sample_count = cluster, check, sample_count
        self._interval_ns = int(to_ns(expected_s / sample_count)) + 1
        self._samples: list[tuple[bytes, bytes]] = []
        cluster.process(self._sample_gauges())

    def _sample_gauges(self) -> Process:
        cluster, states = self._cluster, self._cluster.pool_states
        while not cluster.is_idle:
            if len(self._samples) == self._sample_count:
                self._samples, self._interval_ns = self._samples[1::2], 2 * self._interval_ns
            yield cluster.timeout(self._interval_ns)
            replicas = b"".join(state.replicas.tobytes() for state in states)
            pools = b"".join(state.pools[: len(state.replicas)].tobytes() for state in states)
            self._samples.append((replicas, pools))
            if len(self._samples) % 2 == 0:
                cluster.report_progress()
            if len(self._samples) % (self._sample_count // CHECK_COUNT) == 0:
                self._check()

    def build_timeline(
        self, pool_blocks: Longs, times_s: tuple[Floats, Floats, Floats]
    ) -> FleetTimeline:
        """`pool_blocks` has each rank's size, and `times_s` each request's arrival, admission and
        finish times."""
        interval_s, total_blocks = self._interval_ns / NS_PER_S, pool_blocks.sum()
        replicas = self._concatenate_samples(0, REPLICA).reshape(-1, len(pool_blocks))
        pools = self._concatenate_samples(1, POOL).reshape(-1, len(pool_blocks))
        time_s = np.arange(1, len(replicas) + 1, dtype=np.float64) * interval_s
        # `used_block_ns` is accumulated to the end of the newest step, not to the sample's time.
        offset_ns = time_s[:, None] * NS_PER_S - replicas["newest_step_end_ns"]
        used_blocks = pools["num_blocks"] - pools["num_free_blocks"]
        used_block_ns = replicas["used_block_ns"] + used_blocks * offset_ns
        mean_used_blocks = np.diff(used_block_ns.sum(axis=1), prepend=0) / self._interval_ns
        cached_blocks = pools["num_free_blocks"] - pools["num_unhashed_blocks"]
        evictions = np.diff(pools["evictions"].sum(axis=1), prepend=0)
        age_s = np.diff(pools["evicted_age_ns"].sum(axis=1), prepend=0) / NS_PER_S
        sent, admitted, finished = (
            _compute_mean_counts(column_s / interval_s, len(time_s)) for column_s in times_s
        )
        return FleetTimeline(
            time_s=time_s,
            pool_use=np.clip(mean_used_blocks / total_blocks, 0, 1),
            pool_cached=cached_blocks.sum(axis=1) / total_blocks,
            waiting=np.maximum(sent - admitted, 0),
            running=np.maximum(admitted - finished, 0),
            eviction_age_s=age_s / np.where(evictions, evictions, np.nan),
        ).take(time_s - interval_s < times_s[-1].max())

    def _concatenate_samples(self, index: int, dtype: np.dtype[Any]) -> Records:
        buffer = b"".join(sample[index] for sample in self._samples)
        return np.frombuffer(buffer, dtype)


def _compute_mean_counts(times: Floats, interval_count: int) -> Floats:
    """Return the mean number of `times` that have passed, over each unit interval."""
    intervals = np.clip(times, 0, interval_count).astype(np.int64)
    counts = np.bincount(intervals, minlength=interval_count + 1)
    offsets = np.bincount(intervals, times - intervals, interval_count + 1)
    return np.asarray(np.cumsum(counts) - offsets)[:interval_count]
