"""One server of a planned fleet, and what its command needs under any engine."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from sim.catalog.deployment import Deployment
from sim.catalog.engines import compute_raised_memory_fraction
from sim.catalog.replica import ReplicaConfig
from sim.notes import Note
from sim.scenario.fleet import Fleet
from sim.studies.plan.option import PoolRole
from sim.workload.workload import Workload

CACHE_DIRECTORY = "KV_CACHE_DIRECTORY"
_NODE_GPUS = 8


@dataclass
class Command:
    arguments: list[object]
    files: dict[str, str] = field(default_factory=dict)
    requirements: list[Note] = field(default_factory=list)

    def add_options(self, options: dict[str, object]) -> None:
        """True adds a bare flag, False and None add nothing, and a dict is written as JSON."""
        for flag, value in options.items():
            if value is True:
                self.arguments.append(flag)
            elif isinstance(value, dict):
                self.arguments += flag, json.dumps(value, separators=(",", ":"))
            elif value is not None and value is not False:
                self.arguments += flag, value


@dataclass(frozen=True)
class Server:
    role: PoolRole
    settings: Fleet
    """Those of its pool."""
    replica: ReplicaConfig
    deployment: Deployment
    workload: Workload

    @property
    def checkpoint(self) -> str:
        # A name from a config.json could otherwise be parsed as an option.
        return f"{self.deployment.model.name}-{self.deployment.precision}".lstrip("-")

    @property
    def has_fp8_cache(self) -> bool:
        return self.deployment.kv_precision == "fp8"

    @property
    def raised_memory_fraction(self) -> float | None:
        pool_tokens = self.replica.pool_tokens
        return compute_raised_memory_fraction(self.settings, self.deployment, pool_tokens)

    @property
    def tier_bytes(self) -> int:
        """Of one replica, or of the shared store."""
        tier = self.settings.tier
        return int(tier.size or (tier.tokens or 0) * self.replica.kv_bytes_per_token) if tier else 0

    @property
    def tier_kind(self) -> str | None:
        if not (tier := self.settings.tier):
            return None
        return "shared" if tier.shared else tier.kind

    def iter_requirements(self, replicas: int) -> Iterator[Note]:
        settings, deployment = self.settings, self.deployment
        precision = deployment.precision
        yield Note("launch.checkpoint", name=self.checkpoint, precision=precision)
        if self.role != "aggregated":
            yield Note("launch.disaggregated_router")
        if replicas * self.replica.data_parallel > 1 and isinstance(settings.router, str):
            yield Note("launch.router", router=settings.router)
        if settings.autoscale:
            yield Note("launch.autoscaler", target=settings.autoscale.metric_target)
        if self.tier_kind == "shared":
            yield Note("launch.shared_store", size_gb=self.tier_bytes / 1e9)
        if self.tier_kind == "disk":
            yield Note("launch.disk", directory=CACHE_DIRECTORY, size_gb=self.tier_bytes / 1e9)
        if settings.draft_tokens:
            yield Note("launch.drafter")
        if self.replica.gpus > _NODE_GPUS:
            yield Note("launch.multi_node", gpus=self.replica.gpus)
        if settings.ttl:
            yield Note("launch.no_flag", key="ttl")
        if settings.tier and settings.tier.ttl:
            yield Note("launch.no_flag", key="tier.ttl")
