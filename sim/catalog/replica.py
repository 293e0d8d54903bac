"""The configuration of one replica, with all defaults resolved."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from sim.catalog.calibration import CalibrationStatus, resolve_calibration, resolve_step_time
from sim.catalog.deployment import (
    MIN_POOL_TOKENS,
    Deployment,
    DoesNotFitError,
    check_fit,
    resolve_deployment,
)
from sim.catalog.engines import ENGINE_NAMES, compute_engine_defaults
from sim.catalog.hardware import DEFAULT_GPU, DEFAULT_MODEL, find_gpu
from sim.catalog.step_time import StepTime
from sim.errors import InputError
from sim.formatting import format_count
from sim.notes import Note
from sim.scenario.hardware import Engine, Hardware

__all__ = ["CalibrationStatus", "DoesNotFitError", "ReplicaConfig", "resolve_replica"]

_NVLINK_RACK_GPUS = ("gb200", "gb300")  # One NVLink domain has 72 of these, and 8 of any other.


@dataclass(frozen=True)
class ReplicaConfig:
    description: str
    """Such as "llama-3.1-8b (bf16) on 1 × h100"."""
    engine: Engine
    gpus: int
    data_parallel: int
    """Attention ranks. The pool, `batch_tokens` and `max_running` are those of one rank."""
    has_synchronized_ranks: bool
    """Whether the ranks share experts, so that each step lasts as long as the slowest rank's."""
    gpu_hour_usd: float
    """For one GPU."""
    pool_tokens: int
    """Usable, in whole blocks."""
    block_tokens: int
    has_full_attention: bool
    state_groups: int
    window_groups: int
    window_tokens: int
    kv_bytes_per_token: float
    """Of the pool, over all GPUs of a rank."""
    verified_tokens: int
    """The drafted tokens that a decode step verifies for each request."""
    draft_acceptance: float
    batch_tokens: int
    max_running: int
    overlap: bool
    stagger: bool
    step: StepTime
    calibration: CalibrationStatus
    notes: tuple[Note, ...]
    """The assumptions made."""

    @property
    def tensor_parallel(self) -> int:
        return self.gpus // self.data_parallel

    @property
    def total_pool_tokens(self) -> int:
        """Over all ranks."""
        return self.data_parallel * self.pool_tokens

    @property
    def tokens_per_step(self) -> float:
        """The mean output of a request's decode step."""
        return sum(self.draft_acceptance**count for count in range(self.verified_tokens + 1))

    def compute_tpot_s(self, num_requests: float, context_tokens: Any) -> Any:
        """Return the mean TPOT on a rank that only decodes `num_requests` equal requests."""
        step_s = self.step.compute_decode_step_s(num_requests, context_tokens, self.verified_tokens)
        return step_s / self.tokens_per_step

    def compute_unloaded_ttft_s(self, prompt_tokens: int, read_tokens: int = 0) -> float:
        """Return the TTFT of a request on an idle replica."""
        step, block_tokens = self.step, self.block_tokens
        chunk_tokens, snapshot_tokens = self.batch_tokens, read_tokens
        if self.state_groups and self.engine != "sglang":
            # Chunks end on block boundaries, up to the last reusable one.
            chunk_tokens = chunk_tokens - chunk_tokens % block_tokens or chunk_tokens
            snapshot_tokens = max(read_tokens, (prompt_tokens - 1) // block_tokens * block_tokens)
        return float(
            step.compute_frontend_s(prompt_tokens)
            + step.compute_prefill_s(read_tokens, snapshot_tokens, chunk_tokens)
            + step.compute_prefill_s(snapshot_tokens, prompt_tokens, self.batch_tokens)
        )


def resolve_replica(hardware: Hardware) -> ReplicaConfig:
    """Resolve unset settings from the catalog and from the engine's defaults."""
    deployment = resolve_deployment(hardware)
    if hardware.names_gpu or not (hardware.pool_tokens and hardware.gives_speed):
        check_fit(deployment)
    _check_pool_capacity(hardware, deployment)
    defaults = compute_engine_defaults(hardware, deployment)
    has_no_default_pool = defaults.pool_tokens < MIN_POOL_TOKENS / 2 and not hardware.pool_tokens
    if has_no_default_pool:  # The weights fit, so operators raise the engine's memory fraction.
        resized = hardware.model_copy(update={"pool_tokens": deployment.pool_tokens // 2})
        defaults = replace(
            compute_engine_defaults(resized, deployment), pool_tokens=deployment.pool_tokens // 2
        )
    block_tokens = hardware.block_tokens or defaults.block_tokens
    pool_tokens = hardware.pool_tokens or defaults.pool_tokens
    if pool_tokens < block_tokens:
        raise InputError(
            f"fleet.pool_tokens={pool_tokens:,} is less than one block of "
            f"{block_tokens:,} tokens. Increase it, or decrease fleet.block_tokens."
        )
    step, step_notes = resolve_step_time(hardware, deployment)
    calibration = resolve_calibration(hardware, deployment)
    state_groups, hour_usd = hardware.state_groups, hardware.gpu_hour_usd
    if state_groups is None:
        state_groups = deployment.count_state_groups(block_tokens)
    window_groups, window_tokens = _resolve_window(hardware, deployment, state_groups)
    gpus = deployment.gpus * deployment.data_parallel
    if hour_usd is None:
        hour_usd = find_gpu(hardware.gpu or DEFAULT_GPU)[1]
    default_notes = list(_iter_default_notes(hardware, deployment, hour_usd))
    if has_no_default_pool:
        default_notes.append(
            Note("replica.raised_memory_fraction", engine=ENGINE_NAMES[hardware.engine])
        )
    return ReplicaConfig(
        description=f"{format_count(gpus, 'GPU')} of the given speed"
        if hardware.by_numbers
        else deployment.name,
        engine=hardware.engine,
        gpus=gpus,
        data_parallel=deployment.data_parallel,
        has_synchronized_ranks=deployment.data_parallel > 1 and deployment.expert_bytes > 0,
        gpu_hour_usd=hour_usd,
        pool_tokens=pool_tokens - pool_tokens % block_tokens,
        block_tokens=block_tokens,
        has_full_attention=deployment.attention_layers > 0 or not window_groups,
        state_groups=state_groups,
        window_groups=window_groups,
        window_tokens=window_tokens,
        verified_tokens=deployment.verified_tokens,
        draft_acceptance=hardware.draft_acceptance or 0.0,
        kv_bytes_per_token=deployment.kv_bytes * deployment.gpus,
        batch_tokens=hardware.batch_tokens or defaults.batch_tokens,
        max_running=hardware.max_running or defaults.max_running,
        overlap=not hardware.by_numbers if hardware.overlap is None else hardware.overlap,
        stagger=calibration.source != "given" if hardware.stagger is None else hardware.stagger,
        step=step,
        calibration=calibration,
        notes=(*default_notes, *step_notes, *_iter_limitation_notes(hardware, deployment)),
    )


def count_link_domain_gpus(gpu_name: str) -> int:
    return 72 if gpu_name in _NVLINK_RACK_GPUS else 8


def _check_pool_capacity(hardware: Hardware, deployment: Deployment) -> None:
    if _is_pool_too_large(hardware, deployment) and not hardware.is_measured:
        raise DoesNotFitError(
            f"fleet.pool_tokens={hardware.pool_tokens:,} is more than the "
            f"{deployment.max_pool_tokens:,} tokens that fit beside the weights of "
            f"{deployment.name}. Lower or remove it, correct fleet.model, fleet.tensor_parallel "
            "or fleet.kv_precision, or give the server's /metrics page to `cachecast calibrate`."
        )


def _is_pool_too_large(hardware: Hardware, deployment: Deployment) -> bool:
    return hardware.names_gpu and (hardware.pool_tokens or 0) > deployment.max_pool_tokens


def _resolve_window(
    hardware: Hardware, deployment: Deployment, state_groups: int
) -> tuple[int, int]:
    """Return the number of sliding-window groups, and the window's length."""
    groups = hardware.window_groups
    if groups is None:
        groups = 0 if state_groups else deployment.window_groups
    window_tokens = hardware.window_tokens or deployment.model.window_tokens
    if groups and state_groups:
        raise InputError(
            f"fleet.window_groups={groups} cannot be combined with {state_groups} groups of "
            "recurrent layers. Set one of fleet.window_groups and fleet.state_groups to 0."
        )
    if groups and not window_tokens:
        raise InputError(f"fleet.window_groups={groups} needs fleet.window_tokens. Set both.")
    if hardware.window_tokens and not groups:
        raise InputError(
            f"fleet.window_tokens={window_tokens} has no effect without fleet.window_groups. "
            "Set both."
        )
    return groups, window_tokens if groups else 0


def _iter_default_notes(
    hardware: Hardware, deployment: Deployment, hour_usd: float
) -> Iterator[Note]:
    if hardware.by_numbers:
        if not hardware.pool_tokens:
            yield Note("replica.default_pool", deployment=deployment.name)
    elif not (hardware.names_model or hardware.names_gpu):
        yield Note("replica.default_model_and_gpu", model=DEFAULT_MODEL, gpu=DEFAULT_GPU)
    elif not hardware.names_model:
        yield Note("replica.default_model", model=DEFAULT_MODEL)
    elif not hardware.names_gpu:
        yield Note("replica.default_gpu", gpu=DEFAULT_GPU)
    if deployment.gpu.name == "dgx-spark" and not hardware.pool_tokens:
        yield Note("replica.unified_memory_pool")
    if not hardware.kv_precision:
        if deployment.given_kv_precision:
            yield Note("replica.fp8_kv_cache_from_pool")
        elif deployment.kv_precision == "fp8" and not hardware.pool_tokens:
            yield Note("replica.quantized_kv_cache")
        elif deployment.precision != "bf16" and not hardware.pool_tokens:
            yield Note("replica.bf16_kv_cache")
    if hardware.gpu_hour_usd is None:
        yield Note("replica.default_gpu_price", hour_usd=hour_usd)


def _iter_limitation_notes(hardware: Hardware, deployment: Deployment) -> Iterator[Note]:
    if deployment.window_layers < deployment.model.window_layers:
        yield Note("replica.window_as_full_attention", window_tokens=deployment.model.window_tokens)
    if (
        deployment.gpus * deployment.data_parallel > count_link_domain_gpus(deployment.gpu.name)
        and not hardware.gives_speed
    ):
        yield Note("replica.multi_node")
    if _is_pool_too_large(hardware, deployment):
        yield Note(
            "replica.pool_exceeds_memory",
            max_tokens=deployment.max_pool_tokens,
            deployment=deployment.name,
        )
