"""A model sharded over GPUs: the memory of its weights and its KV cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sim.catalog.hardware import DEFAULT_GPU, DEFAULT_MODEL, find_gpu, find_model, list_gpu_names
from sim.errors import InputError
from sim.scenario.hardware import Architecture, Engine, GpuSpec, Hardware, Precision

GIB = 2**30
BYTES_PER_VALUE = {"bf16": 2.0, "fp8": 1.0, "fp4": 0.56, "int4": 0.56}  # With their scales.
BLOCK_TOKENS = 64  # vLLM 0.36's default.
# vLLM 0.36 gives the KV cache all free GPU memory. This much is not free: the CUDA context,
# activations and CUDA graphs.
WORKSPACE_BYTES = 2 * GIB
MIN_POOL_TOKENS = 4096


class DoesNotFitError(InputError):
    """The settings cannot be served on these GPUs. A search over hardware skips the candidate."""


@dataclass(frozen=True)
class Deployment:
    """Sizes are per GPU."""

    model: Architecture
    gpu: GpuSpec
    gpus: int
    """Of one data-parallel rank: the tensor-parallel size."""
    precision: Precision
    given_kv_precision: Precision | None = None
    data_parallel: int = 1
    """Each rank has a copy of all weights except the routed experts, which the ranks divide."""
    expert_parallel: int = 1
    engine: Engine = "vllm"
    verified_tokens: int = 0
    """The drafted tokens that a decode step verifies for each request."""

    @property
    def name(self) -> str:
        gpus = f"{self.gpus * self.data_parallel} × {self.gpu.name}"
        ranks = f" in {self.data_parallel} data-parallel ranks" if self.data_parallel > 1 else ""
        experts = f", expert parallel {self.expert_parallel}" if self.expert_parallel > 1 else ""
        return f"{self.model.name} ({self.precision}) on {gpus}{ranks}{experts}"

    @property
    def body_parameters_by_precision(self) -> list[tuple[Precision, int]]:
        """The weights outside the embeddings and routed experts, in one or two formats."""
        model, precision, parameters = self.model, self.precision, self.model.body_parameters
        # Published FP4 conversions of mixtures of experts leave attention in 16 bits.
        is_converted_moe = model.expert_parameters and precision == "fp4" != model.precision
        if model.quantizes_experts_only or is_converted_moe or precision == "bf16":
            return [("bf16", parameters)]
        wide_parameters = min(model.wide_parameters or 0, parameters)
        return [(model.wide_precision, wide_parameters), (precision, parameters - wide_parameters)]

    @property
    def kv_precision(self) -> Precision:
        """Unless it is given, what `kv_cache_dtype="auto"` resolves to."""
        if self.given_kv_precision:
            return self.given_kv_precision
        model = self.model
        # Most of NVIDIA's FP4 conversions declare an FP8 cache. Most FP8 checkpoints do not.
        is_fp4_conversion = self.precision == "fp4" != model.precision
        # DeepSeek V4's cache layout is FP8. On Blackwell, SGLang also chooses it for V3.2's.
        has_fp8_layout = model.compression > 1 or (
            self.engine == "sglang" and self.is_data_center_blackwell and self.has_sparse_latent
        )
        if is_fp4_conversion or has_fp8_layout:
            return "fp8"
        return model.kv_precision if self.precision == model.precision else "bf16"

    @property
    def has_sparse_latent(self) -> bool:
        """Whether the model has DeepSeek Sparse Attention."""
        return bool(self.model.sparse_layers and self.model.latent_size)

    @property
    def is_data_center_blackwell(self) -> bool:
        return self.gpu.name.startswith(("b2", "b3", "gb2", "gb3"))

    @property
    def body_bytes(self) -> float:
        parts = self.body_parameters_by_precision
        return sum(count * BYTES_PER_VALUE[precision] for precision, count in parts) / self.gpus

    @property
    def expert_bytes(self) -> float:
        total_bytes = (self.model.expert_parameters or 0) * BYTES_PER_VALUE[self.precision]
        return total_bytes / (self.gpus * self.data_parallel)

    @property
    def head_bytes(self) -> float:
        """Quantized checkpoints keep the embedding and the output head in 16 bits."""
        return self.model.embedding_parameters * BYTES_PER_VALUE["bf16"] / self.gpus

    @property
    def weight_bytes(self) -> float:
        embeddings = self.head_bytes * (1 if self.model.tied_embeddings else 2)
        return self.body_bytes + self.expert_bytes + embeddings

    @property
    def window_layers(self) -> int:
        """The layers modelled with a sliding window: none if the model has recurrent layers."""
        model = self.model
        if model.recurrent_layers:
            return 0
        return model.window_layers + self.attention_layers * (model.compression > 1)

    @property
    def attention_layers(self) -> int:
        """The layers that cache the whole context: dense or sparse, compressed or not."""
        model = self.model
        other_layers = model.recurrent_layers or model.window_layers
        return model.layers - model.feed_forward_layers - other_layers

    @property
    def dense_entries(self) -> float:
        """The cache entries that a token adds to the layers that read all of their entries."""
        return (self.attention_layers - self.model.sparse_layers) / self.model.compression

    @property
    def sparse_entries(self) -> float:
        return self.model.sparse_layers / self.model.sparse_compression

    @property
    def index_entries(self) -> float:
        return self.model.index_layers / self.model.sparse_compression

    @property
    def group_layers(self) -> int:
        """The layers in a KV cache group. vLLM pads the last group of each kind to this size."""
        return self.attention_layers or self.window_layers

    @property
    def window_groups(self) -> int:
        return math.ceil(round(self.window_layers * self.window_layer_kv_bytes / self.kv_bytes, 6))

    @property
    def layer_kv_bytes(self) -> float:
        """Per cache entry of one layer."""
        return self._compute_entry_bytes(self.model.kv_heads, self.model.head_size)

    @property
    def window_layer_kv_bytes(self) -> float:
        model = self.model
        return self._compute_entry_bytes(
            model.window_kv_heads or model.kv_heads, model.window_head_size or model.head_size
        )

    def _compute_entry_bytes(self, kv_heads: int, head_size: int) -> float:
        """KV heads are replicated if there are more GPUs than heads."""
        values = self.model.latent_size or 2 * head_size * math.ceil(kv_heads / self.gpus)
        return values * BYTES_PER_VALUE[self.kv_precision]

    @property
    def index_entry_bytes(self) -> float:
        """With latent attention, an indexer's key is FP8 with a 32-bit scale."""
        size = self.model.index_size
        return size + 4 if self.model.latent_size else size * BYTES_PER_VALUE[self.kv_precision]

    @property
    def kv_bytes(self) -> float:
        """Per token of the pool, whose blocks each hold one group of layers."""
        if not self.attention_layers:
            return self.window_layers * self.window_layer_kv_bytes
        index_bytes = self.index_entries * self.index_entry_bytes
        return (self.dense_entries + self.sparse_entries) * self.layer_kv_bytes + index_bytes

    @property
    def pool_tokens(self) -> int:
        return self.max_pool_tokens - math.ceil(WORKSPACE_BYTES / self.kv_bytes)

    @property
    def max_pool_tokens(self) -> int:
        """The upper bound for any engine: all the memory that the weights leave."""
        return int((self.gpu.memory - self.weight_bytes) / self.kv_bytes)

    @property
    def state_tokens(self) -> float:
        """The size of one recurrent layer's state, in tokens of one attention layer's KV cache."""
        return self.model.state_bytes / self.gpus / self.layer_kv_bytes

    @property
    def block_tokens(self) -> int:
        """vLLM enlarges a hybrid model's blocks until one holds a layer's recurrent state."""
        return BLOCK_TOKENS * max(1, math.ceil(self.state_tokens / BLOCK_TOKENS))

    def count_state_groups(self, block_tokens: int) -> int:
        """Return the blocks in one snapshot of the recurrent states."""
        layer_groups = math.ceil(self.model.recurrent_layers / self.group_layers)
        return layer_groups * math.ceil(self.state_tokens / block_tokens)

    @property
    def is_gpu_supported(self) -> bool:
        """TensorRT-LLM does not run on AMD's Instinct GPUs."""
        return not (self.engine == "trtllm" and self.gpu.name.lower().startswith("mi3"))

    @property
    def fits(self) -> bool:
        is_divisible = self.model.query_heads % self.gpus == 0
        return self.is_gpu_supported and is_divisible and self.pool_tokens >= MIN_POOL_TOKENS


def resolve_deployment(hardware: Hardware) -> Deployment:
    model = hardware.architecture or find_model(hardware.model or DEFAULT_MODEL)
    gpu = hardware.gpu_spec or find_gpu(hardware.gpu or DEFAULT_GPU)[0]
    precision = hardware.precision or model.precision
    if hardware.expert_parallel > 1 and not model.expert_parameters:
        raise InputError(
            f"fleet.expert_parallel={hardware.expert_parallel} has no effect: {model.name} has no "
            "routed experts. Remove it."
        )
    deployment = Deployment(
        model,
        gpu,
        hardware.tensor_parallel,
        precision,
        hardware.kv_precision,
        data_parallel=hardware.data_parallel,
        expert_parallel=hardware.expert_parallel,
        engine=hardware.engine,
        verified_tokens=0 if hardware.draft_acceptance is None else hardware.draft_tokens,
    )
    # A quantized model's pool that exceeds the memory in 16 bits was measured with an FP8 cache.
    can_be_fp8 = precision != "bf16" and hardware.names_gpu and not hardware.kv_precision
    if can_be_fp8 and (hardware.pool_tokens or 0) > max(deployment.max_pool_tokens, 0):
        return replace(deployment, given_kv_precision="fp8")
    return deployment


def check_fit(deployment: Deployment) -> None:
    """Raise DoesNotFitError, naming each single setting that would fit, unless the model fits."""
    if deployment.fits:
        return
    if not deployment.is_gpu_supported:
        raise DoesNotFitError(
            f'fleet.engine="trtllm" runs only on NVIDIA GPUs, not on {deployment.gpu.name}. Set '
            'fleet.engine = "vllm" or "sglang", or another fleet.gpu.'
        )
    query_heads, gpus = deployment.model.query_heads, deployment.gpus
    cause = (
        f"its {query_heads} attention heads cannot be divided among {gpus} GPUs"
        if query_heads % gpus
        else f"its weights take {deployment.weight_bytes / GIB:,.0f} GiB of each GPU's "
        f"{deployment.gpu.memory / GIB:,.0f}, which leaves no memory for the KV cache"
    )
    precisions: tuple[Precision, ...] = ("fp8", "fp4")
    fitting_values: dict[str, Sequence[object]] = {
        "tensor_parallel": [n for n in (1, 2, 4, 8, 16, 32) if replace(deployment, gpus=n).fits][
            :2
        ],
        "precision": [name for name in precisions if replace(deployment, precision=name).fits],
        "gpu": [n for n in list_gpu_names() if replace(deployment, gpu=find_gpu(n)[0]).fits],
    }
    options = [
        f"fleet.{key} = {' or '.join(map(str, values))}"
        for key, values in fitting_values.items()
        if values
    ]
    remedy = f"It fits with {', or with '.join(options)}" if options else "Choose a smaller model"
    raise DoesNotFitError(f"fleet: {deployment.name} does not fit: {cause}. {remedy}.")
