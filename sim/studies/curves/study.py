"""One pass of the ideal pool over the traffic, and the result that is read from it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
lazy import pandas as pd

from sim import progress
from sim.catalog.replica import ReplicaConfig
from sim.errors import InputError
from sim.notes import Note
from sim.reuse.pool import HitRateGrid, IdealPool
from sim.reuse.survival import SurvivalFunction
from sim.scenario.eviction import get_policy_name
from sim.scenario.fleet import Fleet
from sim.simulation.case import Case, Input, load
from sim.simulation.fleet_validation import require_static_fleet, resolve_fleet_replica
from sim.studies.curves import points
from sim.studies.curves.eviction import EvictionPoint, compare_policies, list_policies
from sim.studies.result import Result, count_requests, exclude_from_json, to_frame
from sim.workload.columns import Floats
lazy from sim.studies.curves.hybrid import HybridPool
lazy from sim.studies.curves.routers import RouterEvaluation, compare_routers

type Pool = IdealPool | HybridPool

NEAR_CEILING = 0.01


@dataclass(frozen=True)
class PoolPoint:
    pool_tokens: int
    hit_rate: float
    prefill_tokens_per_s: float
    eviction_age_s: float
    """The median idle time of tokens when they are evicted; infinity if none is."""
    survival: SurvivalFunction = exclude_from_json()


@dataclass(frozen=True)
class TtlPoint:
    ttl_s: float
    hit_rate: float
    prefill_tokens_per_s: float


@dataclass(frozen=True)
class SufficientSize:
    """The smallest pool, and the shortest TTL, that each come within a point of the ceiling."""

    pool_tokens: int
    ttl_s: float


@dataclass(frozen=True)
class SurvivalCurve:
    pool_tokens: int
    idle_s: Sequence[float]
    share_cached: Floats
    """NaN where nothing was idle for so long."""


@dataclass(frozen=True)
class HitRateCurve:
    """Hit rate and prefill load at many more points than are reported, for charts."""

    x: Floats
    hit_rate: Floats
    prefill_tokens_per_s: Floats


@dataclass(frozen=True, kw_only=True)
class CurvesResult(Result):
    requests: int
    block_tokens: int
    ceiling: float
    """The hit rate of a pool that never evicts."""
    enough: SufficientSize
    by_pool: tuple[PoolPoint, ...]
    """Without a TTL."""
    by_ttl: tuple[TtlPoint, ...]
    """In a pool that is never full."""
    surface: HitRateGrid
    """Both limits at once: a row for each of `by_ttl` and a column for each of `by_pool`."""
    survival: tuple[SurvivalCurve, ...]
    """For each of `by_pool`, at the times of `by_ttl`."""
    fleet: PoolPoint | None
    """The fleet's pools as one. `fleet.ttl` affects only hit rate and load."""
    by_eviction: tuple[EvictionPoint, ...]
    """Each compared policy, without a TTL, at the sizes of `by_pool`. The fleet's size is added
    unless `curves.pool_tokens` is set."""
    pool_curve: HitRateCurve = exclude_from_json()
    ttl_curve: HitRateCurve = exclude_from_json()
    replica: ReplicaConfig = exclude_from_json()

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each pool size."""
        return to_frame(self.by_pool).astype({"eviction_age_s": float})

    @property
    def ttl_frame(self) -> pd.DataFrame:
        """A row for each TTL."""
        return to_frame(self.by_ttl)

    @property
    def eviction_frame(self) -> pd.DataFrame:
        """A row for each eviction policy and pool size."""
        return to_frame(self.by_eviction)

    @property
    def surface_frame(self) -> pd.DataFrame:
        """A row for each TTL and pool size."""
        return to_frame(
            {
                "ttl_s": ttl.ttl_s,
                "pool_tokens": pool.pool_tokens,
                "hit_rate": self.surface.hit_rate[row, column],
                "prefill_tokens_per_s": self.surface.prefill_tokens_per_s[row, column],
            }
            for row, ttl in enumerate(self.by_ttl)
            for column, pool in enumerate(self.by_pool)
        )

    @property
    def survival_frame(self) -> pd.DataFrame:
        """A row for each pool size and idle time."""
        return to_frame(
            {"pool_tokens": curve.pool_tokens, "idle_s": idle_s, "share_cached": share}
            for curve in self.survival
            for idle_s, share in zip(curve.idle_s, curve.share_cached, strict=True)
        )

    @cached_property
    def routers(self) -> tuple[RouterEvaluation, ...]:
        """The fleet simulated once with each router, which takes far longer than the curves did."""
        return compare_routers(self.case)


def curves(*inputs: Input, settings: Mapping[str, Any] | None = None) -> CurvesResult:
    """Return the hit rate and prefill load of an ideal LRU pool at every size and TTL."""
    case = load(*inputs, settings=settings)
    case.workload.source.require_prefixes()
    requested, fleet = case.scenario.curves, case.scenario.fleet
    require_static_fleet(fleet, "curves")
    replica = resolve_fleet_replica(fleet or Fleet())
    pool = _build_pool(case, replica)
    by_size, by_time = _compute_pool_curve(pool), _compute_ttl_curve(pool)
    ceiling = float(by_size.hit_rate[-1])
    sizes = requested.pool_tokens or _select_round_sizes(case, pool, by_size)
    ttls_s = requested.ttl or _select_round_ttls_s(by_time)
    grid = pool.compute_hit_rates([*sizes, inf], [*ttls_s, inf])
    hit_rate, load_per_s = grid.hit_rate, grid.prefill_tokens_per_s
    by_pool, by_ttl = [], (hit_rate[:, -1].tolist(), load_per_s[:, -1].tolist())
    for index, size in enumerate(sizes):
        progress.report("Measuring survival", index / len(sizes))
        by_pool.append(_build_pool_point(pool, size, hit_rate[-1, index], load_per_s[-1, index]))
    fleet_point = _build_fleet_point(pool, fleet, replica) if fleet else None
    return CurvesResult(
        case=case,
        notes=tuple(_list_notes(case, pool)),
        requests=count_requests(case.workload),
        block_tokens=pool.block_tokens,
        ceiling=ceiling,
        enough=SufficientSize(
            int(_find_near_ceiling(by_size, ceiling)), _find_near_ceiling(by_time, ceiling)
        ),
        by_pool=tuple(by_pool),
        by_ttl=tuple(map(TtlPoint, ttls_s, *by_ttl, strict=False)),
        surface=HitRateGrid(hit_rate[:-1, :-1], load_per_s[:-1, :-1]),
        survival=tuple(
            SurvivalCurve(point.pool_tokens, ttls_s, point.survival.share_after(ttls_s))
            for point in by_pool
        ),
        fleet=fleet_point,
        by_eviction=_compare_policies(case, pool, sizes, fleet_point),
        pool_curve=by_size,
        ttl_curve=by_time,
        replica=replica,
    )


def _build_pool(case: Case, replica: ReplicaConfig) -> Pool:
    """Use the trace's block size, or else the replica's. Pings and the semantic cache apply."""
    if case.scenario.trace.clients:
        raise InputError(
            "trace.clients: curves need the trace's arrival times, which this setting discards. "
            "Remove it, or use `cachecast run`."
        )
    # SGLang caches a sliding window at every position, in a separate pool.
    if replica.state_groups or (replica.window_groups and replica.engine != "sglang"):
        if case.scenario.curves.eviction:
            raise InputError(
                "curves.eviction is not modelled for the recurrent or sliding-window layers of "
                f"{replica.description}. Remove it, or choose a model with full attention."
            )
        return HybridPool(case, replica, _should_count_output(case))
    workload = case.build_sent_workload()
    return IdealPool(
        workload, workload.block_tokens or replica.block_tokens, _should_count_output(case)
    )


def _should_count_output(case: Case) -> bool:
    requested = case.scenario.curves.count_output
    return not case.workload.block_tokens if requested is None else requested


def _compute_pool_curve(pool: Pool) -> HitRateCurve:
    sizes = points.list_fine_pool_sizes(pool.block_tokens, pool.distinct_tokens)
    if not isinstance(pool, IdealPool):
        sizes = _select_points(
            sizes, points.ROUND_POOL_SIZES, lambda size: pool.compute_hit_rates([size], [inf])
        )
    grid = pool.compute_hit_rates(sizes.tolist(), [inf])
    return HitRateCurve(sizes, grid.hit_rate[0], grid.prefill_tokens_per_s[0])


def _compute_ttl_curve(pool: Pool) -> HitRateCurve:
    ttls_s = points.list_fine_ttls_s(pool.extent_s)
    if not isinstance(pool, IdealPool):
        ttls_s = _select_points(
            ttls_s, points.ROUND_TTLS_S, lambda ttl_s: pool.compute_hit_rates([inf], [ttl_s])
        )
    grid = pool.compute_hit_rates([inf], ttls_s.tolist())
    return HitRateCurve(ttls_s, grid.hit_rate[:, 0], grid.prefill_tokens_per_s[:, 0])


def _select_points(
    fine: Floats, coarse: Floats, evaluate: Callable[[float], HitRateGrid]
) -> Floats:
    """Return the points that are worth a simulation each: the coarse ones, both ends, and the two
    fine ones between which the hit rate comes within NEAR_CEILING of its ceiling."""
    required = evaluate(inf).hit_rate.item() - NEAR_CEILING
    index = bisect_left(fine.tolist(), required, key=lambda point: evaluate(point).hit_rate.item())
    knee = fine[max(index - 1, 0) : index + 1]
    return np.unique(np.r_[fine[[0, -1]], knee, coarse[(fine[0] < coarse) & (coarse < fine[-1])]])


def _find_near_ceiling(curve: HitRateCurve, ceiling: float) -> float:
    return points.find_first_reaching(curve.x, curve.hit_rate, ceiling - NEAR_CEILING)


def _select_round_sizes(case: Case, pool: Pool, curve: HitRateCurve) -> list[int]:
    min_tokens = max(float(case.workload.requests.prompt_tokens.mean()), pool.block_tokens)
    return list(
        map(
            int,
            points.select_round_points(
                points.ROUND_POOL_SIZES, min_tokens, curve.x, curve.hit_rate
            ),
        )
    )


def _select_round_ttls_s(curve: HitRateCurve) -> list[float]:
    chosen = points.select_round_points(points.ROUND_TTLS_S, 0, curve.x, curve.hit_rate)
    return sorted({*chosen, *map(float, points.COMMON_TTLS_S)})


def _build_pool_point(pool: Pool, size: int, hit_rate: float, load_per_s: float) -> PoolPoint:
    survival = pool.estimate_survival(size)
    return PoolPoint(size, float(hit_rate), float(load_per_s), survival.eviction_age_s, survival)


def _build_fleet_point(pool: Pool, fleet: Fleet, replica: ReplicaConfig) -> PoolPoint:
    size = fleet.replicas * replica.total_pool_tokens
    grid = pool.compute_hit_rates([size], [fleet.ttl or inf])
    return _build_pool_point(pool, size, grid.hit_rate.item(), grid.prefill_tokens_per_s.item())


def _compare_policies(
    case: Case, pool: Pool, sizes: list[int], fleet_point: PoolPoint | None
) -> tuple[EvictionPoint, ...]:
    if not isinstance(pool, IdealPool):
        return ()
    if fleet_point and not case.scenario.curves.pool_tokens:
        sizes = sorted({*sizes, fleet_point.pool_tokens})
    return compare_policies(pool, list_policies(case.scenario), sizes)


def _list_notes(case: Case, pool: Pool) -> Iterator[Note]:
    workload, fleet = case.workload, case.scenario.fleet or Fleet()
    if not _should_count_output(case):
        yield Note("curves.output_not_counted")
    if fleet.block_tokens not in (None, pool.block_tokens):
        yield Note("curves.trace_blocks", block_tokens=pool.block_tokens)
    if fleet.eviction != "lru" and isinstance(pool, IdealPool):
        yield Note("curves.lru_curves", policy=get_policy_name(fleet.eviction))
    if case.scenario.provider:
        yield Note("curves.provider_ignored")
    if len(np.unique(workload.requests.model)) > 1:
        yield Note("curves.several_models")
    if workload.logged:
        yield Note("curves.usage_log")
    if workload.span_s < max(points.COMMON_TTLS_S):
        yield Note("curves.short_traffic", span_s=workload.span_s)
