"""The default limits and KV cache layout of each serving engine."""

import math
from dataclasses import dataclass

from sim.catalog.deployment import GIB, WORKSPACE_BYTES, Deployment
from sim.scenario.hardware import Engine, Hardware

ENGINE_NAMES: dict[Engine, str] = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}

_MIB = 2**20
_SGLANG_CONTEXT_TOKENS = 131_072  # Assumed. The default of max_running_requests depends on it.
_SGLANG_WINDOW_POOL_RATIO = 0.8  # swa_full_tokens_ratio
_SGLANG_STATE_POOL_RATIO = 0.9  # mamba_full_memory_ratio
_SGLANG_STATES_PER_REQUEST = 3
_TRTLLM_MEMORY_FRACTION = 0.9  # free_gpu_memory_fraction
_MAX_MEMORY_FRACTION = 0.99
_CUDA_CONTEXT_BYTES = GIB  # Assumed. SGLang's fraction is of the memory that this leaves.


@dataclass(frozen=True)
class EngineDefaults:
    """The values of unset `fleet` keys, for one data-parallel rank."""

    pool_tokens: int
    block_tokens: int
    batch_tokens: int
    max_running: int


def compute_engine_defaults(hardware: Hardware, deployment: Deployment) -> EngineDefaults:
    match hardware.engine:
        case "vllm":
            return _compute_vllm_defaults(deployment)
        case "sglang":
            return _compute_sglang_defaults(hardware, deployment)
        case "trtllm":
            pool_tokens = int(_TRTLLM_MEMORY_FRACTION * deployment.pool_tokens)
            block_tokens = deployment.block_tokens if deployment.state_tokens else 32
            return EngineDefaults(pool_tokens, block_tokens, 8192, 2048)


def _compute_vllm_defaults(deployment: Deployment) -> EngineDefaults:
    gpu = deployment.gpu
    limits = (16_384 if gpu.memory >= 160 * GIB else 8192), 1024
    if gpu.memory < 70 * GIB or gpu.name in ("a100", "dgx-spark"):
        limits = 2048, 256
    return EngineDefaults(deployment.pool_tokens, deployment.block_tokens, *limits)


def _compute_sglang_defaults(hardware: Hardware, deployment: Deployment) -> EngineDefaults:
    """Follow SGLang 1.0.1, which has separate pools for sliding windows and recurrent states."""
    gpu, model = deployment.gpu, deployment.model
    chunk_tokens = 2048 << sum(gpu.memory >= size * GIB for size in (20, 60, 160))
    chunk_tokens = hardware.batch_tokens or max(chunk_tokens // deployment.data_parallel, 64)
    # The default mem_fraction_static leaves this much for activations and CUDA graphs.
    reserved_bytes = (1536 + 1.5 * max(chunk_tokens, 2048) + 128 * deployment.gpus) * _MIB
    reserved_bytes = max(reserved_bytes, 10 * GIB if gpu.memory > 60 * GIB else WORKSPACE_BYTES)
    memory_tokens = deployment.max_pool_tokens - math.ceil(reserved_bytes / deployment.kv_bytes)
    default_pool_tokens = int(memory_tokens / compute_sglang_pool_ratio(deployment))

    pool_tokens = hardware.pool_tokens or default_pool_tokens
    max_running = min(
        max(512 * pool_tokens // _SGLANG_CONTEXT_TOKENS, 2048), 4096, pool_tokens // 2
    )
    if model.recurrent_layers:
        state_pool_bytes = _SGLANG_STATE_POOL_RATIO * pool_tokens * deployment.kv_bytes
        state_bytes = model.recurrent_layers * model.state_bytes / deployment.gpus
        max_running = min(
            max_running, int(state_pool_bytes / state_bytes / _SGLANG_STATES_PER_REQUEST)
        )
    page_tokens = _get_sglang_page_tokens(deployment)
    return EngineDefaults(default_pool_tokens, page_tokens, chunk_tokens, max(max_running, 1))


def _get_sglang_page_tokens(deployment: Deployment) -> int:
    """The attention kernels of DeepSeek V4, of V3.2 and of data-center Blackwell fix the size."""
    if deployment.model.compression > 1:
        return 256
    return 64 if deployment.has_sparse_latent or deployment.is_data_center_blackwell else 1


def compute_sglang_pool_ratio(deployment: Deployment) -> float:
    """Return the memory of all pools, as a multiple of the full-attention pool's."""
    window_groups = deployment.window_groups * (deployment.attention_layers > 0)
    state_ratio = _SGLANG_STATE_POOL_RATIO * (deployment.model.recurrent_layers > 0)
    return 1 + _SGLANG_WINDOW_POOL_RATIO * window_groups + state_ratio


def compute_raised_memory_fraction(
    hardware: Hardware, deployment: Deployment, pool_tokens: int
) -> float | None:
    """Return SGLang's or TensorRT-LLM's memory fraction for a pool that exceeds the default one.

    Their token limits can only lower what the fraction allows.
    """
    if pool_tokens <= compute_engine_defaults(hardware, deployment).pool_tokens:
        return None
    pool_bytes, memory = pool_tokens * deployment.kv_bytes, deployment.gpu.memory
    if hardware.engine == "sglang":
        pools_bytes = pool_bytes * compute_sglang_pool_ratio(deployment)
        fraction = (deployment.weight_bytes + pools_bytes) / (memory - _CUDA_CONTEXT_BYTES)
    else:
        fraction = pool_tokens / deployment.pool_tokens
    return min(math.ceil(1000 * fraction) / 1000, _MAX_MEMORY_FRACTION)
