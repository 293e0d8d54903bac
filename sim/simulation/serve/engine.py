"""What the models of a fleet's engine and topology assume."""

from collections.abc import Iterator

from sim.catalog.engines import ENGINE_NAMES
from sim.catalog.replica import ReplicaConfig, resolve_replica
from sim.fleet.disaggregation.link import CATALOG_ERRORS, CLIENT_LATENCY_S, resolve_link
from sim.fleet.tier import resolve_tier
from sim.notes import Note
from sim.scenario.eviction import ENGINES_BY_POLICY, get_policy_name
from sim.scenario.fleet import Fleet


def list_fleet_notes(fleet: Fleet, replica: ReplicaConfig) -> tuple[str, ...]:
    """Return what was assumed about a fleet, whatever its traffic."""
    tier_notes = resolve_tier(fleet.tier, replica).notes
    notes = [*_iter_engine_notes(fleet, replica), *replica.notes, *tier_notes]
    for pool in fleet.list_pools()[1:]:
        notes += list_fleet_notes(pool, resolve_replica(pool))  # type: ignore[arg-type]
    return tuple(dict.fromkeys((*notes, *_iter_topology_notes(fleet, replica))))


def _iter_topology_notes(fleet: Fleet, replica: ReplicaConfig) -> Iterator[Note]:
    has_replicas = bool(fleet.list_given("replicas"))
    if fleet.prefill and fleet.decode:
        link = resolve_link(fleet)
        if not fleet.kv_transfer.bandwidth:
            gb_per_s = min(link.send_bytes_per_s, link.receive_bytes_per_s) / 1e9
            yield Note("topology.default_bandwidth", gb_per_s=gb_per_s)
        if fleet.kv_transfer.latency is None and not fleet.by_numbers:
            yield Note("topology.default_latency", client_s=CLIENT_LATENCY_S)
        if replica.calibration.source == "catalog":
            ttft_error, tpot_error = CATALOG_ERRORS
            yield Note(
                "topology.disaggregated_accuracy", ttft_error=ttft_error, tpot_error=tpot_error
            )
        if fleet.tier:
            yield Note("topology.prefill_tier")
        if has_replicas and fleet.prefill.replicas and fleet.decode.replicas:
            yield Note("topology.replicas_replaced", keys="each pool")
    if scaling := fleet.autoscale:
        if not (scaling.schedule or scaling.target):
            yield Note("topology.default_target", target=scaling.metric_target)
        if not scaling.list_given("startup"):
            yield Note("topology.default_startup", startup_s=scaling.startup)
        if has_replicas and scaling.compute_initial_replicas(fleet.replicas) != fleet.replicas:
            yield Note("topology.replicas_replaced", keys="fleet.autoscale")


def _iter_engine_notes(fleet: Fleet, replica: ReplicaConfig) -> Iterator[Note]:
    engine, name = replica.engine, ENGINE_NAMES[replica.engine]
    if engine == "trtllm":
        yield Note("engine.trtllm_unchecked")
    if engine != "vllm" and (replica.state_groups or replica.window_groups):
        yield Note("engine.approximate_layer_groups", engine=name)
    policy = get_policy_name(fleet.eviction)
    if engine not in ENGINES_BY_POLICY.get(policy, ()):
        yield Note("engine.eviction_not_offered", engine=name, policy=policy)
    if fleet.tier and policy not in ("lru", "lfu"):
        yield Note("engine.lru_tier", policy=policy)
    reserves_output = engine == "sglang" or (
        engine == "trtllm" and fleet.trtllm.capacity_scheduler_policy == "guaranteed_no_evict"
    )
    if reserves_output and not (fleet.max_new_tokens or fleet.ignore_eos):
        yield Note("engine.default_output_limit", engine=name)
    if fleet.max_new_tokens and not reserves_output:
        yield Note("engine.unused_client_setting", key="max_new_tokens", engine=name)
    if fleet.ignore_eos and engine != "sglang":
        yield Note("engine.unused_client_setting", key="ignore_eos", engine=name)
    if replica.data_parallel > 1:
        yield Note("engine.routed_ranks", ranks=replica.data_parallel)
    if replica.verified_tokens:
        yield Note("engine.drafts", tokens=replica.tokens_per_step, drafts=replica.verified_tokens)
