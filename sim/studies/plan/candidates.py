"""The candidates among which a plan chooses."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from sim.catalog.hardware import DEFAULT_GPU, list_gpu_names
from sim.errors import InputError, format_suggestion
from sim.fleet.routers import ROUTERS
from sim.notes import Note
from sim.scenario.disaggregation import ROLES
from sim.scenario.fleet import Fleet
from sim.scenario.hardware import Engine
from sim.scenario.plan import NO_TIER, PlanSettings
from sim.simulation.case import Case
from sim.simulation.evaluator import (
    Changes,
    Evaluator,
    Infeasible,
    raise_if_invalid,
    require_feasible,
)
from sim.simulation.fleet_validation import ENGINES_BY_KEY
from sim.studies.plan.candidate import AFFINITY_ROUTERS, FleetCandidate, build_candidate

DATACENTER_GPUS = ("h100", "h200", "b200", "a100", "l40s", "rtx-pro-6000")
_TIER_POOL_MULTIPLE = 4  # A tier duplicates the pool, so a smaller one adds little capacity.
_TIER_STEP_GB = 64
# Keys that describe one hardware configuration, and are invalid for another.
_MEASURED_KEYS = ("pool_tokens", "step", "calibration", "prefill_rate", "decode_rate")
_GPU_KEYS = ("gpu", "gpu_spec", "gpu_hour_usd", *_MEASURED_KEYS)
_HARDWARE_LISTS = ("gpus", "tensor_parallel", "data_parallel", "expert_parallel")


class ParallelLayout(NamedTuple):
    tensor_parallel: int
    data_parallel: int
    expert_parallel: int

    @classmethod
    def from_fleet(cls, fleet: Fleet) -> ParallelLayout:
        return cls(fleet.tensor_parallel, fleet.data_parallel, fleet.expert_parallel)


def list_candidates(case: Case) -> list[FleetCandidate]:
    """Return every combination of what `[plan]` lists or, where it does not, `[fleet]` names."""
    fleet, plan = case.scenario.fleet or Fleet(), case.scenario.plan
    _validate_names(fleet, plan)
    routers = [{"fleet.router": router.lower()} for router in plan.routers or AFFINITY_ROUTERS]
    if not plan.routers and fleet.list_given("router"):
        routers = [{}]
    evaluator = Evaluator(case, "Listing candidates")
    pools = {}
    if _keeps_pools(fleet, plan):
        if plan.max_replicas < (min_count := 2 * (1 + plan.spare_replicas)):
            raise InputError(
                f"plan.max_replicas={plan.max_replicas} is less than the {min_count} replicas that "
                "fleet.prefill and fleet.decode need with their spares. Increase it."
            )
        pools = {f"fleet.{role}": case.settings["fleet"][role] for role in ROLES}
    candidates = [
        require_feasible(
            build_candidate(evaluator, {**hardware.changes, **router, **tier, **pools})
        )
        for hardware in _list_hardware(evaluator, fleet, plan)
        for router, tier in product(routers, _list_tiers(case, fleet, hardware))
    ]
    if not all(candidate.compute_monthly_usd(1) for candidate in candidates):
        raise InputError("fleet.gpu_hour_usd=0: free GPUs have no cheapest fleet. Give a price.")
    return candidates


def list_disaggregated_candidates(
    evaluator: Evaluator, aggregated: Sequence[FleetCandidate]
) -> list[FleetCandidate]:
    """Pair each candidate, as the prefill pool, with each layout on its GPU and engine."""
    candidates = []
    for prefill in aggregated:
        layout = ParallelLayout.from_fleet(prefill.fleet)
        # Measured keys would apply to both pools, but describe only one layout.
        decode_layouts = [layout] + [
            ParallelLayout.from_fleet(other.fleet)
            for other in aggregated
            if (other.gpu, other.replica.engine) == (prefill.gpu, prefill.replica.engine)
            and not any(each.fleet.list_given(*_MEASURED_KEYS) for each in (prefill, other))
        ]
        changes = {key: v for key, v in prefill.changes.items() if key != "fleet.kv_transfer"}
        for decode_layout in dict.fromkeys(decode_layouts):
            sizes = decode_layout._asdict().items()
            decode = {key: size for key, size in sizes if size != getattr(layout, key)}
            pools = {"fleet.prefill": {}, "fleet.decode": decode}
            candidates.append(require_feasible(build_candidate(evaluator, changes | pools)))
    return candidates


def allows_disaggregation(fleet: Fleet, plan: PlanSettings) -> bool:
    return fleet.is_disaggregated if plan.disaggregation is None else plan.disaggregation


def allows_autoscaling(fleet: Fleet, plan: PlanSettings) -> bool:
    return bool(fleet.autoscale) if plan.autoscale is None else plan.autoscale


def _keeps_pools(fleet: Fleet, plan: PlanSettings) -> bool:
    """Whether the hardware of the prefill and decode pools is that of `fleet`."""
    is_searched = any(getattr(plan, key) for key in (*_HARDWARE_LISTS, "engines", "autoscale"))
    return fleet.is_disaggregated and plan.disaggregation is None and not is_searched


def build_default_tier(candidate: FleetCandidate) -> dict[str, str]:
    """Return the tier to try by default: on disk for a DGX Spark, whose memory is unified."""
    pool_gb = candidate.replica.pool_tokens * candidate.replica.kv_bytes_per_token / 1e9
    size_gb = math.ceil(_TIER_POOL_MULTIPLE * pool_gb / _TIER_STEP_GB) * _TIER_STEP_GB
    return {"kind": "disk" if candidate.gpu == "dgx-spark" else "host", "size": f"{size_gb}GB"}


def list_candidate_notes(fleet: Fleet, plan: PlanSettings) -> Iterator[Note]:
    """Yield the keys of `fleet` that the plan ignores, or keeps where it could have chosen."""
    if fleet.events:
        yield Note("plan.events_ignored")
    if fleet.autoscale:
        yield Note("plan.autoscale_replaced")
    if fleet.is_disaggregated:
        yield Note("plan.pools_kept" if _keeps_pools(fleet, plan) else "plan.pools_replaced")
    measured_keys = fleet.list_given(*_MEASURED_KEYS, "gpu_hour_usd")
    if measured_keys and any(getattr(plan, key) for key in (*_HARDWARE_LISTS, "engines")):
        yield Note("plan.measured_key", key=measured_keys[0])
    is_fixed = {
        "gpus": fleet.list_given(*_GPU_KEYS),
        "routers": fleet.list_given("router"),
        "tiers": _has_fixed_tier(fleet),
        "tensor_parallel": fleet.list_given("tensor_parallel", *_MEASURED_KEYS),
    }
    if keys := [f"plan.{key}" for key in is_fixed if is_fixed[key] and not getattr(plan, key)]:
        yield Note("plan.fleet_kept", keys=keys)


def _has_fixed_tier(fleet: Fleet) -> bool:
    return bool(fleet.list_given("tier", "pool_tokens") or fleet.by_numbers)


def _list_gpus(fleet: Fleet, plan: PlanSettings) -> list[str | None]:
    """None stands for the GPU of `fleet`."""
    if not plan.gpus and (fleet.list_given(*_GPU_KEYS) or _keeps_pools(fleet, plan)):
        return [None]
    return [name.lower() for name in plan.gpus or DATACENTER_GPUS]


def _get_gpu_name(fleet: Fleet) -> str:
    return "" if fleet.gpu_spec else (fleet.gpu or DEFAULT_GPU).lower()


def _validate_names(fleet: Fleet, plan: PlanSettings) -> None:
    gpus = [gpu or _get_gpu_name(fleet) for gpu in _list_gpus(fleet, plan)]
    for key, known in (("gpus", list_gpu_names()), ("routers", ROUTERS), ("gpu_hour_usd", gpus)):
        for name in getattr(plan, key) or ():
            if name.lower() not in known:
                raise InputError(
                    f"plan.{key}: {name!r:.60} is not a candidate. {format_suggestion(name, known)}"
                )
    if fleet.by_numbers and (keys := [key for key in _HARDWARE_LISTS if getattr(plan, key)]):
        raise InputError(
            f"plan.{keys[0]}: [fleet] gives only speeds, which do not determine those of other "
            f"hardware. Set fleet.model and fleet.gpu, or remove plan.{keys[0]}."
        )


def _list_hardware(evaluator: Evaluator, fleet: Fleet, plan: PlanSettings) -> list[FleetCandidate]:
    """Return a candidate for each GPU, engine and parallel layout that holds the model."""
    candidates, errors = list[FleetCandidate](), list[Exception]()
    engines = plan.engines or [fleet.engine]
    for gpu, engine, layouts in product(
        _list_gpus(fleet, plan), engines, _list_layouts(fleet, plan)
    ):
        feasible = []
        for layout in layouts:
            changes = _build_hardware_changes(fleet, plan, gpu, engine, layout)
            result = raise_if_invalid(build_candidate(evaluator, changes))
            if isinstance(result, Infeasible):
                errors.append(result.error)
            else:
                feasible.append(result)
        # Sixteen GPUs span two nodes, which is worthwhile only if one cannot hold the model.
        single_node = [candidate for candidate in feasible[:3] if candidate.replica.gpus <= 8]
        candidates += feasible if plan.tensor_parallel else single_node or feasible
    if not (candidates or errors):
        raise InputError(
            f"fleet.expert_parallel={fleet.expert_parallel} divides the GPU count of no layout in "
            "[plan]. Remove it, and set plan.expert_parallel = true."
        )
    if not candidates:
        raise errors[0]
    return list({candidate.hardware_key: candidate for candidate in candidates}.values())


def _list_layouts(fleet: Fleet, plan: PlanSettings) -> Iterator[list[ParallelLayout]]:
    """Yield the layouts in groups that differ in tensor parallelism."""
    sizes = plan.tensor_parallel or [1, 2, 4, 8, 16]
    is_fixed = fleet.list_given("tensor_parallel", *_MEASURED_KEYS) or _keeps_pools(fleet, plan)
    if is_fixed and not plan.tensor_parallel:
        sizes = [fleet.tensor_parallel]
    for rank_count in plan.data_parallel or [fleet.data_parallel]:
        divisible = [size for size in sizes if size * rank_count % fleet.expert_parallel == 0]
        yield [ParallelLayout(size, rank_count, fleet.expert_parallel) for size in divisible]
        if plan.expert_parallel:
            yield [ParallelLayout(size, rank_count, size * rank_count) for size in sizes]


def _build_hardware_changes(
    fleet: Fleet, plan: PlanSettings, gpu: str | None, engine: Engine, layout: ParallelLayout
) -> Changes:
    changes: dict[str, Any] = {"fleet.gpu": gpu} if gpu else {}
    changes |= {"fleet.engine": engine} if plan.engines else {}
    changes |= {} if fleet.by_numbers else {"fleet.tensor_parallel": layout.tensor_parallel}
    for key, size in layout._asdict().items():
        changes |= {f"fleet.{key}": size} if size != getattr(fleet, key) else {}
    is_same_gpu = gpu in (None, _get_gpu_name(fleet))
    dropped = ["events", "autoscale", *(() if is_same_gpu else ("gpu_spec", "gpu_hour_usd"))]
    dropped += () if _keeps_pools(fleet, plan) else (*ROLES, "kv_transfer")
    if engine != fleet.engine:
        dropped += [key for key, engines in ENGINES_BY_KEY.items() if engine not in engines]
        dropped += ["calibration"] if fleet.by_numbers else _MEASURED_KEYS
    if not is_same_gpu or layout != ParallelLayout.from_fleet(fleet):
        dropped += _MEASURED_KEYS
    changes |= {f"fleet.{key}": None for key in fleet.list_given(*dropped)}
    prices = {name.lower(): usd for name, usd in plan.gpu_hour_usd.items()}
    if price := prices.get(gpu or _get_gpu_name(fleet)):
        changes["fleet.gpu_hour_usd"] = price
    return changes


def _list_tiers(case: Case, fleet: Fleet, hardware: FleetCandidate) -> list[Changes]:
    if case.scenario.plan.tiers:
        setting = case.settings["plan"]["tiers"]
        tiers = setting if isinstance(setting, list | tuple) else [setting]
        return [{"fleet.tier": None if tier == NO_TIER else tier} for tier in tiers]
    return [{}] if _has_fixed_tier(fleet) else [{}, {"fleet.tier": build_default_tier(hardware)}]
