"""The ideal pool: one LRU cache of full blocks, which serves each request instantly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sim.reuse.accesses import list_accesses
from sim.reuse.histograms import IDLE_BIN, IDLE_BIN_COUNT, count_hit_blocks, record_idle_times
from sim.reuse.stack_distance import find_reuses
from sim.reuse.survival import SurvivalFunction
from sim.scenario.units import MONTH_S
from sim.workload.columns import Floats, Longs, to_microseconds
from sim.workload.isolation import isolate_caches
from sim.workload.projection import project_monthly
from sim.workload.workload import Workload
lazy from sim.eviction import priorities
lazy from sim.eviction.priority_function import Callback
lazy from sim.reuse.optimal import count_optimal_hits
lazy from sim.reuse.policy_replay import count_policy_hits


@dataclass(frozen=True)
class HitRateGrid:
    """A row for each TTL and a column for each pool size."""

    hit_rate: Floats
    """Cache-read tokens over prompt tokens, excluding pings."""
    prefill_tokens_per_s: Floats
    """Prompt tokens that must be computed, including those of pings."""


def _compute_long_run_span_s(workload: Workload) -> float:
    """Return the time in which this many prompt tokens arrive at the long-run rate."""
    prompt_tokens = workload.requests.prompt_tokens
    if not (monthly_tokens := project_monthly(workload, prompt_tokens)):
        return workload.span_s
    return MONTH_S * float(prompt_tokens.sum(dtype=float)) / monthly_tokens


class IdealPool:
    """Computes stack distances once, then evaluates any size and TTL. Infinity is no limit."""

    def __init__(self, workload: Workload, block_tokens: int, count_output: bool) -> None:
        workload = isolate_caches(workload)
        self._workload, self.block_tokens = workload, block_tokens
        self.long_run_span_s = _compute_long_run_span_s(workload)
        self._accesses = list_accesses(workload, block_tokens, count_output)
        self._reuses = find_reuses(self._accesses, workload.prefix_tree, block_tokens)

    @property
    def distinct_tokens(self) -> int:
        """The smallest pool size that never evicts."""
        return (
            int(self._accesses["blocks"].sum() - self._reuses["blocks"].sum()) * self.block_tokens
        )

    @property
    def extent_s(self) -> float:
        """The time from the first access to the last, which no idle time exceeds."""
        return float(np.ptp(self._accesses["time_us"])) / 1e6

    def compute_hit_rates(
        self, pool_tokens: Sequence[float], ttls_s: Sequence[float]
    ) -> HitRateGrid:
        """Evaluate each combination of `pool_tokens` and `ttls_s`."""
        ttls_us = np.maximum(to_microseconds(np.array(ttls_s, float)), 1)
        blocks = count_hit_blocks(
            self._accesses, self._reuses, self._to_blocks(pool_tokens), ttls_us
        )
        request_hits, ping_hits = blocks * self.block_tokens
        prompt_tokens = self._accesses["prompt_tokens"]
        all_tokens = prompt_tokens.sum()
        return HitRateGrid(
            hit_rate=request_hits
            / max(all_tokens - prompt_tokens[self._accesses["is_ping"]].sum(), 1),
            prefill_tokens_per_s=(all_tokens - request_hits - ping_hits) / self.long_run_span_s,
        )

    def compute_policy_hit_rate(self, policy: str | Callback, pool_tokens: float) -> float:
        """Return the hit rate without a TTL under an eviction policy, or under "optimal"."""
        if policy == "lru" or pool_tokens >= self.distinct_tokens:
            return float(self.compute_hit_rates([pool_tokens], [np.inf]).hit_rate.item())
        accesses, pool_blocks = self._accesses, self._to_blocks([pool_tokens])
        if policy == "optimal":
            hit_blocks = count_optimal_hits(accesses, self._reuses, pool_blocks[0])
        else:
            state = priorities.create_state(
                policy, self._workload, accesses["row"], self.block_tokens, pool_blocks
            )
            for name in ("prompt_tokens", "shared_blocks", "blocks"):
                state.requests[name] = accesses[name]
            output_tokens = self._workload.requests.output_tokens[accesses["row"]]
            state.requests["output_tokens"] = np.where(accesses["is_ping"], 1, output_tokens)
            hit_blocks = count_policy_hits(accesses, state)
        prompt_tokens = int(accesses["prompt_tokens"][~accesses["is_ping"]].sum())
        return int(hit_blocks) * self.block_tokens / max(prompt_tokens, 1)

    def compute_read_tokens(self, pool_tokens: float) -> Floats:
        """Return the tokens that each access, in time order, reads from a pool of that size."""
        reuses, (pool_blocks,) = self._reuses, self._to_blocks([pool_tokens])
        hit_blocks = np.clip(pool_blocks - reuses["distance"], 0, reuses["prompt_blocks"])
        read_blocks = np.bincount(reuses["access"], hit_blocks, len(self._accesses))
        return np.asarray(read_blocks * self.block_tokens, float)

    def estimate_survival(self, pool_tokens: float) -> SurvivalFunction:
        """Return the survival function of idle tokens in a pool of `pool_tokens`."""
        bins, owned_blocks = (
            np.zeros(IDLE_BIN_COUNT, IDLE_BIN),
            np.empty(len(self._accesses), np.int32),
        )
        (pool_blocks,) = self._to_blocks([pool_tokens])
        record_idle_times(self._accesses, self._reuses, pool_blocks, owned_blocks, bins)
        return SurvivalFunction.from_histogram(bins)

    def _to_blocks(self, pool_tokens: Sequence[float]) -> Longs:
        return np.minimum(pool_tokens, 2**53).astype(np.int64) // self.block_tokens
