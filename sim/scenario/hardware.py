"""Settings that describe one replica: its model, its GPUs, its pool and its speed."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from sim.scenario.section import SettingsSection
from sim.scenario.units import (
    Bandwidth,
    Bytes,
    Count,
    LargeCount,
    Number,
    PositiveCount,
    Rate,
    Seconds,
    Share,
)

Engine = Literal["vllm", "sglang", "trtllm"]
Precision = Literal["bf16", "fp8", "fp4", "int4"]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Teraflops = Annotated[Number, Field(ge=0.001)]


class Step(SettingsSection):
    """The terms of a scheduler step's duration. Given the first five, the others default to 0."""

    base_s: Seconds | None = None
    """Fixed time of every step."""
    token_s: Seconds | None = None
    """For each token computed."""
    prefill_context_s: Seconds | None = None
    """For each prefilled token and each token before it."""
    decode_context_s: Seconds | None = None
    """For each token in the context of a decoding request."""
    frontend_s: Seconds | None = None
    """Added to every request's response, outside the scheduler."""
    frontend_token_s: Seconds | None = None
    """Added like `frontend_s` for each prompt token, cached or not: the tokenizer's time."""
    decode_s: Seconds | None = None
    """Once in a step that decodes any request."""
    prefill_s: Seconds | None = None
    """Once in a step that prefills any request."""
    request_s: Seconds | None = None
    """For each decoding request."""
    experts_s: Seconds | None = None
    """Reading all the experts of a mixture. A step of t tokens reads 1 − (1 − `expert_share`)^t."""
    expert_share: Share | None = None
    """The share of the experts that one token uses."""
    window_prefill_s: Seconds | None = None
    """For each prefilled token and each token before it, up to `window_tokens`."""
    window_decode_s: Seconds | None = None
    """For each token in the context of a decoding request, up to `window_tokens`."""
    window_tokens: Count | None = None
    """The context that sliding-window or sparse layers attend to."""

    @property
    def terms(self) -> dict[str, Any]:
        """Those that are given."""
        return self.model_dump(exclude_none=True)


class Architecture(SettingsSection):
    """A model in numbers. Its config.json, given as an input, fills this in."""

    name: Name = "own model"
    """What results call the model."""
    precision: Precision = "bf16"
    """The format in which the weights are published."""
    quantizes_experts_only: bool = False
    """Whether all weights outside the experts stay in 16 bits, as gpt-oss's do."""
    wide_parameters: LargeCount | None = None
    """Weights outside the routed experts that a quantized checkpoint keeps in `wide_precision`."""
    wide_precision: Literal["bf16", "fp8"] = "bf16"
    """Their format."""
    kv_precision: Literal["bf16", "fp8"] = "bf16"
    """The format of the KV cache that the checkpoint declares."""
    parameters: LargeCount
    """All weights, such as "8.03B"."""
    embedding_parameters: LargeCount
    """Those of the input embedding: vocabulary × hidden size. The output head is as large."""
    tied_embeddings: bool = False
    """Whether the output head is the input embedding, and so counts once in `parameters`."""
    layers: PositiveCount
    """Layers of all kinds."""
    hidden_size: PositiveCount
    """The width of the residual stream."""
    query_heads: PositiveCount
    """Attention heads."""
    kv_heads: PositiveCount
    """Key and value heads; 1 for latent attention."""
    head_size: PositiveCount
    """The width of a head; the mean where keys and values differ."""
    latent_size: PositiveCount | None = None
    """Values cached for a token in a layer of latent attention (MLA)."""
    window_layers: Count = 0
    """Layers that attend only to a sliding window."""
    window_tokens: Count = 0
    """The length of that window."""
    window_kv_heads: PositiveCount | None = None
    """In those layers, if not `kv_heads`."""
    window_head_size: PositiveCount | None = None
    """In those layers, if not `head_size`."""
    sparse_layers: Count = 0
    """Layers that cache every token, but attend only to those that an indexer selects."""
    sparse_tokens: Count = 0
    """The length of that selection."""
    index_layers: Count = 0
    """Sparse layers with an indexer of their own."""
    index_heads: Count = 0
    """An indexer's query heads."""
    index_size: Count = 0
    """The width of its cached keys."""
    sparse_compression: PositiveCount = 1
    """Tokens in one cache entry of a sparse layer."""
    compression: PositiveCount = 1
    """The same for other full-attention layers. Above 1, every layer also has a sliding window."""
    feed_forward_layers: Count = 0
    """Layers with neither attention nor a state."""
    recurrent_layers: Count = 0
    """Mamba or linear-attention layers."""
    state_bytes: Count = 0
    """The state of one recurrent layer."""
    expert_parameters: LargeCount | None = None
    """The weights in routed experts."""
    expert_share: Share = 0.0
    """The share of the routed experts that one token uses."""
    experts_per_token: PositiveCount = 8
    """Their number in one layer."""

    @property
    def body_parameters(self) -> int:
        """Weights that every token passes through: all but embeddings and routed experts."""
        embeddings = self.embedding_parameters * (1 if self.tied_embeddings else 2)
        return self.parameters - embeddings - (self.expert_parameters or 0)

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        for pair in (
            ("window_layers" if self.compression == 1 else "compression", "window_tokens"),
            ("sparse_layers", "sparse_tokens"),
            ("index_layers", "index_heads"),
            ("index_layers", "index_size"),
            ("recurrent_layers", "state_bytes"),
            ("expert_parameters", "expert_share"),
        ):
            if bool(getattr(self, pair[0])) != bool(getattr(self, pair[1])):
                raise ValueError(f"give {pair[0]} and {pair[1]} together, both above zero")
        attention_layers = max(self.window_layers + self.sparse_layers, 1)
        if self.recurrent_layers + self.feed_forward_layers + attention_layers > self.layers:
            raise ValueError("layers counts all kinds, and at least one must be attention")
        if self.index_layers > self.sparse_layers:
            raise ValueError("index_layers must not exceed sparse_layers")
        if self.body_parameters <= 0:
            raise ValueError("parameters must exceed those of the embeddings and the experts")
        return self


class GpuSpec(SettingsSection):
    """A GPU in numbers, from its data sheet."""

    name: Name = "own GPU"
    """What results call the GPU."""
    memory: Bytes
    """As nvidia-smi shows it, such as "80GiB"."""
    bandwidth: Annotated[Bandwidth, Field(ge=1e6)]
    """Of that memory, such as "3350GB/s"."""
    bf16_tflops: Teraflops
    """Peak dense 16-bit compute: half the figure quoted "with sparsity"."""
    fp8_tflops: Teraflops | None = None
    """Peak dense FP8 compute, if the GPU has any."""
    fp4_tflops: Teraflops | None = None
    """Peak dense FP4 compute, if the GPU has any."""
    link: Annotated[Bandwidth, Field(ge=1e6)] = 32e9
    """Between the GPUs of a replica, each way. The default is PCIe 4."""


class CalibrationSettings(SettingsSection):
    """What `calibrate` found on measurements that it did not fit. It writes this table."""

    hardware: Name | None = None
    """The model and GPUs that were measured. The fitted terms are refused for any other."""
    engine: Engine | None = None
    """The engine that was measured: vllm if only `hardware` is given."""
    ttft_error: Number | None = None
    """The median relative error of the time to first token."""
    tpot_error: Number | None = None
    """The median relative error of the time per output token."""
    one_at_a_time: bool = False
    """Whether no measurement had several requests running at once."""
    overloaded: bool = False
    """Whether the measured first tokens were mostly queueing, which is easier to predict."""


class Hardware(SettingsSection):
    """`model` and `gpu` only supply defaults for the other keys."""

    model: Name | None = None
    """A model of the catalog; llama-3.1-8b by default."""
    gpu: Name | None = None
    """A GPU of the catalog; h100 by default."""
    architecture: Architecture | None = None
    """A model that the catalog lacks, in place of `model`."""
    gpu_spec: GpuSpec | None = None
    """A GPU that the catalog lacks, in place of `gpu`."""
    engine: Engine = "vllm"
    """The serving engine: its scheduler, prefix cache, defaults and latency constants."""
    tensor_parallel: Annotated[PositiveCount, Field(le=1024)] = 1
    """GPUs in a replica, or in each of its data-parallel ranks."""
    data_parallel: Annotated[PositiveCount, Field(le=1024)] = 1
    """Attention ranks in a replica. Each has its own scheduler and pool, to which `pool_tokens`,
    `batch_tokens` and `max_running` apply."""
    expert_parallel: Annotated[PositiveCount, Field(le=1024)] = 1
    """Groups of a replica's GPUs that each hold whole experts. With 1, every expert is sharded over
    all the GPUs."""
    precision: Precision | None = None
    """The format of the weights; by default the one in which the model is published."""
    kv_precision: Literal["bf16", "fp8"] | None = None
    """The format of the KV cache; by default bf16, unless the checkpoint or the model needs fp8."""
    pool_tokens: LargeCount | None = None
    """The usable KV pool of one replica. More than the named GPU can hold is refused, unless
    `calibrate` wrote it."""
    block_tokens: PositiveCount | None = None
    """Tokens in a block of the pool."""
    batch_tokens: PositiveCount | None = None
    """Tokens computed in one step at most: vLLM's `max_num_batched_tokens`."""
    max_running: PositiveCount | None = None
    """Requests running at once at most: vLLM's `max_num_seqs`."""
    overlap: bool | None = None
    """Plan each step while the one before runs: vLLM's async scheduling."""
    stagger: bool | None = None
    """Let closed-loop clients with identical requests fall out of step, by one pause each. On by
    default, unless the speeds are given."""
    state_groups: Annotated[Count, Field(le=1024)] | None = None
    """Groups of recurrent layers in a hybrid model. A state snapshot takes a block in each."""
    window_groups: Annotated[Count, Field(le=64)] | None = None
    """Groups of sliding-window layers, each as large as the group of full-attention layers."""
    window_tokens: PositiveCount | None = None
    """The length of their window."""
    draft_tokens: Annotated[Count, Field(le=64)] = 0
    """A drafter's speculative tokens in each step. Without `draft_acceptance` they only take pool
    space."""
    draft_acceptance: Share | None = None
    """The probability that a drafted token is accepted, if those before it were."""
    prefill_rate: Annotated[Rate, Field(ge=0.001)] | None = None
    """The simple latency model: prompt tokens computed, such as "1000/s"."""
    decode_rate: Annotated[Rate, Field(ge=0.001)] | None = None
    """The simple latency model: output tokens of a request that runs alone."""
    step: Step = Step()
    """The full latency model."""
    calibration: CalibrationSettings | None = None
    """Marks `step` as fitted to measurements, and says how well."""
    gpu_hour_usd: Number | None = None
    """The price of one GPU for an hour."""

    @property
    def names_model(self) -> bool:
        return bool(self.model or self.architecture)

    @property
    def names_gpu(self) -> bool:
        return bool(self.gpu or self.gpu_spec)

    @property
    def gives_speed(self) -> bool:
        return bool(self.step.terms or self.prefill_rate or self.decode_rate)

    @property
    def is_measured(self) -> bool:
        """Whether `calibrate` wrote this: its table, or the three keys from a /metrics page."""
        return bool(
            self.calibration or (self.pool_tokens and self.block_tokens and self.kv_precision)
        )

    @property
    def by_numbers(self) -> bool:
        """Whether the user's own figures are all there is to the latency model."""
        return self.gives_speed and not (self.names_model or self.names_gpu)

    @model_validator(mode="after")
    def _reject_conflicts(self) -> Self:
        for name, numbers in (("model", "architecture"), ("gpu", "gpu_spec")):
            if getattr(self, name) and getattr(self, numbers):
                raise ValueError(f"{name} and {numbers} describe the same thing; remove one")
        if self.draft_acceptance is not None and not self.draft_tokens:
            raise ValueError("draft_acceptance has no effect without draft_tokens; set both")
        if (gpus := self.tensor_parallel * self.data_parallel) % self.expert_parallel:
            raise ValueError(
                f"expert_parallel={self.expert_parallel} must divide tensor_parallel × "
                f"data_parallel, which is {gpus}"
            )
        terms = self.step.terms
        rates = [key for key in ("prefill_rate", "decode_rate") if getattr(self, key)]
        if rates and (others := [term for term in terms if not term.startswith("frontend")]):
            raise ValueError(
                f"{rates[0]} and step.{others[0]} belong to different latency models; "
                "give either the rates or the step terms"
            )
        if self.calibration and not terms:
            raise ValueError(
                "calibration describes fitted step terms, but step has none; "
                "remove it, or copy all that calibrate wrote"
            )
        return self
