"""Which of a fleet's settings apply to its engine, and to a verb."""

from collections.abc import Iterator

from sim.catalog.deployment import resolve_deployment
from sim.catalog.replica import ReplicaConfig, resolve_replica
from sim.errors import InputError
from sim.scenario.disaggregation import ROLES, Role
from sim.scenario.fleet import Fleet

ENGINES_BY_KEY = frozendict(
    sglang=("sglang",),
    trtllm=("trtllm",),
    chunk_tokens=("vllm",),
    snapshots=("vllm", "trtllm"),
    drop_last_block=("vllm", "trtllm"),
)


def resolve_fleet_replica(fleet: Fleet) -> ReplicaConfig:
    """Resolve the replica, and refuse the fleet's settings that have no effect on it.

    For a disaggregated fleet, check both pools and return a prefill replica.
    """
    if fleet.is_disaggregated:
        prefill, _ = (_resolve_pool_replica(fleet, role) for role in ROLES)
        _require_equal_kv_precision(fleet)
        return prefill
    replica = resolve_replica(fleet)
    for key, engines in _iter_engine_specific_keys(fleet):
        if fleet.engine not in engines:
            raise InputError(
                f'fleet.{key} has no effect with fleet.engine="{fleet.engine}". Remove it, or set '
                f'fleet.engine = "{engines[0]}".'
            )
    if fleet.list_given("snapshots") and not (replica.state_groups or replica.window_groups):
        raise InputError(
            f"fleet.snapshots={fleet.snapshots!r} has no effect on {replica.description}: only "
            "hybrid and sliding-window models take snapshots. Remove it."
        )
    if fleet.engine == "sglang" and replica.batch_tokens < replica.block_tokens:
        raise InputError(
            f"fleet.batch_tokens={replica.batch_tokens:,} is less than fleet.block_tokens="
            f"{replica.block_tokens:,}, and SGLang prefills whole pages. Increase it."
        )
    return replica


def _require_equal_kv_precision(fleet: Fleet) -> None:
    prefill, decode = (resolve_deployment(pool).kv_precision for pool in fleet.list_pools())
    if prefill != decode:
        raise InputError(
            f"fleet.kv_precision defaults to {prefill} in the prefill pool and to {decode} in the "
            "decode pool, but a KV transfer needs one format. Set fleet.kv_precision."
        )


def _resolve_pool_replica(fleet: Fleet, role: Role) -> ReplicaConfig:
    try:
        return resolve_fleet_replica(fleet.build_pool(role))
    except InputError as error:
        error.args = (f"fleet.{role}: {error}",)
        raise


def require_static_fleet(fleet: Fleet | None, verb: str) -> None:
    """Refuse disaggregation and autoscaling, for a verb that handles neither."""
    for key in ("prefill", "autoscale"):
        if getattr(fleet, key, None):
            keys = "fleet.prefill and fleet.decode" if key == "prefill" else "fleet.autoscale"
            raise InputError(
                f"{verb} does not model {keys}. Remove that from the scenario, or use run or sweep."
            )


def _iter_engine_specific_keys(fleet: Fleet) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each key that differs from its default, with the engines that it applies to."""
    for key, value in fleet.model_dump(include={*ENGINES_BY_KEY}, exclude_defaults=True).items():
        names = [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]
        yield from ((name, ENGINES_BY_KEY[key]) for name in names)
