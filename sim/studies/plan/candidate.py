"""A candidate of a plan: a fleet with everything chosen but the replica count."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from sim.catalog.deployment import resolve_deployment
from sim.catalog.replica import ReplicaConfig
from sim.formatting import format_number, format_tokens
from sim.notes import Note
from sim.outcome.billing import Cost
from sim.scenario.disaggregation import ROLES
from sim.scenario.fleet import Fleet
from sim.scenario.units import MONTH_S
from sim.simulation.case import Case
from sim.simulation.evaluator import Changes, Evaluator, Infeasible
from sim.simulation.fleet_validation import resolve_fleet_replica
from sim.simulation.serve import compute_fleet_cost

AFFINITY_ROUTERS = ("prefix", "session")
_PREFILL_TERMS = (
    "token_s",
    "prefill_s",
    "prefill_context_s",
    "window_prefill_s",
    "frontend_s",
    "frontend_token_s",
)


@dataclass(frozen=True, eq=False)
class FleetCandidate:
    """A replica count is that of all pools together, without the spares."""

    changes: Changes
    """The changes to the case that give this fleet."""
    fleet: Fleet
    replica: ReplicaConfig
    """That of the prefill pool, if there is one."""
    decode_replica: ReplicaConfig | None = None
    prefill_share: float = 0.5
    """Of the replicas, if the fleet is disaggregated."""
    spare_replicas: int = 0
    """In each pool. They are priced, but not simulated."""
    mean_replicas: float | None = None
    """The billed count, if the fleet is autoscaled."""

    @property
    def pool_replicas(self) -> list[ReplicaConfig]:
        return [self.replica, self.decode_replica] if self.decode_replica else [self.replica]

    @property
    def hardware_key(self) -> Hashable:
        """Equal for candidates that differ only in router and tier."""
        return tuple((replica.description, replica.engine) for replica in self.pool_replicas)

    @cached_property
    def first_pool(self) -> Fleet:
        return self.fleet.list_pools()[0]

    @property
    def gpu(self) -> str:
        return get_gpu_name(self.first_pool)

    @property
    def model(self) -> str | None:
        """None if the fleet is given by its speeds alone."""
        return None if self.fleet.by_numbers else resolve_deployment(self.fleet).model.name

    @property
    def router(self) -> str:
        router = self.first_pool.router
        return router if isinstance(router, str) else "your own"

    @property
    def tier(self) -> str | None:
        """Such as "256 GB of host memory"."""
        if not (tier := self.fleet.tier):
            return None
        size = f"{format_tokens(tier.tokens or 0)} tokens"
        if tier.size:
            size = f"{format_number(tier.size / 1e9)} GB"
        note = Note("plan.host_tier" if tier.kind == "host" else "plan.disk_tier", size=size)
        return Note("plan.shared_tier", tier=note) if tier.shared else note

    @cached_property
    def _replica_key(self) -> Hashable:
        changes = {key: value for key, value in self.changes.items() if key != "fleet.router"}
        return repr(changes), self.replica, self.decode_replica

    def build_key(self, replicas: int) -> Hashable:
        """Identify the fleet of this size within one case. One replica ignores its router."""
        is_routed = self.decode_replica or replicas * self.replica.data_parallel > 1
        router = self.fleet.router if is_routed else None
        return self._replica_key, self.split_replicas(replicas), router

    def split_replicas(self, replicas: int) -> tuple[int, ...]:
        """Return the count of each pool, which is at least 1."""
        if not self.decode_replica:
            return (replicas,)
        prefill_count = max(min(round(replicas * self.prefill_share), replicas - 1), 1)
        return prefill_count, max(replicas - prefill_count, 1)

    def resize_pools(self, *counts: int) -> tuple[FleetCandidate, int]:
        """Return the candidate and the replica count that give each pool its count."""
        return replace(self, prefill_share=counts[0] / sum(counts)), sum(counts)

    def include_spares(self, replicas: int) -> tuple[FleetCandidate, int]:
        """Return the candidate and the replica count in which the spares serve too."""
        if not self.spare_replicas:
            return self, replicas
        counts = (count + self.spare_replicas for count in self.split_replicas(replicas))
        return replace(self, spare_replicas=0).resize_pools(*counts)

    def count_replicas(self, replicas: int) -> int:
        """Return the replicas of all pools, spares included."""
        return sum(count + self.spare_replicas for count in self.split_replicas(replicas))

    def count_gpus(self, replicas: int) -> int:
        """Return the GPUs of all pools, spares included."""
        pools = zip(self.split_replicas(replicas), self.pool_replicas, strict=True)
        return sum((count + self.spare_replicas) * replica.gpus for count, replica in pools)

    def build_fleet(self, replicas: int) -> Fleet:
        update: dict[str, Any] = {"replicas": replicas}
        if self.decode_replica:
            update = {
                role: getattr(self.fleet, role).model_copy(update={"replicas": count})
                for role, count in zip(ROLES, self.split_replicas(replicas), strict=True)
            }
        return self.fleet.model_copy(update=update)

    def build_size_changes(self, replicas: int) -> Changes:
        """Return the changes that set the replica counts, spares included."""
        counts = [count + self.spare_replicas for count in self.split_replicas(replicas)]
        if not self.decode_replica:
            return {"fleet.replicas": counts[0]}
        return {
            f"fleet.{role}": {**self.changes[f"fleet.{role}"], "replicas": count}
            for role, count in zip(ROLES, counts, strict=True)
        }

    def compute_monthly_cost(self, replicas: int, lookups_usd: float = 0.0) -> Cost:
        candidate, replicas = self.include_spares(replicas)
        fleet = candidate.build_fleet(replicas)
        return compute_fleet_cost(fleet, self.replica, MONTH_S, lookups_usd, self.mean_replicas)

    def compute_monthly_usd(self, replicas: int) -> float:
        return self.compute_monthly_cost(replicas).total

    def scale_step_time(self, prefill: float, decode: float) -> FleetCandidate:
        """Multiply the step time's prefill terms by `prefill`, and the others by `decode`."""

        def scale_replica(replica: ReplicaConfig) -> ReplicaConfig:
            step = replica.step
            terms = {
                term: seconds * (prefill if term in _PREFILL_TERMS else decode)
                for term, seconds in vars(step).items()
                if term.endswith("_s")
            }
            # `token_s` is charged for decoded tokens too; `request_s` makes up the difference.
            terms["request_s"] += step.token_s * (decode - prefill)
            return replace(replica, step=replace(step, **terms))

        return self.map_replicas(scale_replica)

    def map_replicas(self, transform: Callable[[ReplicaConfig], ReplicaConfig]) -> FleetCandidate:
        decode_replica = self.decode_replica and transform(self.decode_replica)
        return replace(self, replica=transform(self.replica), decode_replica=decode_replica)


def get_gpu_name(pool: Fleet) -> str:
    return "GPU" if pool.by_numbers else resolve_deployment(pool).gpu.name


def build_candidate(evaluator: Evaluator, changes: Changes) -> FleetCandidate | Infeasible:
    def resolve_candidate(case: Case) -> FleetCandidate:
        fleet = case.scenario.fleet or Fleet()
        replica, decode_pools = resolve_fleet_replica(fleet), fleet.list_pools()[1:]
        decode_replica = next(map(resolve_fleet_replica, decode_pools), None)
        spare_replicas = case.scenario.plan.spare_replicas
        return FleetCandidate(changes, fleet, replica, decode_replica, 0.5, spare_replicas)

    return evaluator.evaluate(
        resolve_candidate, {**changes, "fleet.replicas": None}, key="candidate"
    )
