"""Cache and state sizes of each family, worked out by hand from its paper or model code."""

import json
import re

import pytest

from sim import InputError
from sim.catalog.hardware import find_model
from sim.catalog.replica import resolve_replica
from sim.simulation.case import load
from tests.hardware.test_catalog import build_replica, serve_single_request
from tests.hardware.test_model_config import CONFIGS, LLAMA, build_config

# Billions, from the model cards and technical reports, without vision towers and drafters.
PUBLISHED_PARAMETERS = {
    "DeepSeek-(R1|V3)": 671,
    "DeepSeek-V4-Pro": 1600,
    "GLM-5": 744,
    "Gemma-4-31B": 30.7,
    "gpt-oss-120b": 116.8,
    "gpt-oss-20b": 20.9,
    "Kimi-K2": 1040,
    "Kimi-K3": 2800,
    "Llama-3.1-405B": 405,
    "Llama-3.1-70B": 70.6,
    "Llama-3.1-8B": 8.03,
    "Maverick": 400,
    "Scout": 109,
    "MiMo-7B": 7.83 - 0.21,  # The checkpoint includes one MTP layer.
    "MiMo-V2-Flash": 309,
    "MiniMax-M2.5": 229,
    "MiniMax-M3": 428,
    "Mixtral-8x22B": 141,
    "Mixtral-8x7B": 46.7,
    "Nemotron-3.*-30B": 31.6,
    "Nemotron-3-Ultra": 550,
    "Nemotron-H-56B": 56,
    "Nemotron-Super-49B": 49.9,
    "Qwen3-0.6B": 0.6,
    "Qwen3-(1.7B|VL-2B)": 1.7,
    "Qwen3-VL-4B": 4.0,
    "Qwen3-(VL-)?8B": 8.2,
    "Qwen3-(VL-)?30B": 30.5,
    "Qwen3-(VL-)?32B": 32.8,
    "Qwen3-(VL-)?235B": 235,
    "Qwen3-Coder-480B": 480,
    r"Qwen3\.\d-27B": 27,
    "Qwen3.5-35B": 35,
    "Qwen3.5-122B": 122,
    "Qwen3.5-397B": 397,
    "Step-3.7": 196,
}
NEMOTRON_NANO = build_config("nemotron_h", 52, 2688, 32, 2, 131_072, head_dim=128) | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "mlp_hidden_act": "relu2",
    "moe_intermediate_size": 1856,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_shared_expert_intermediate_size": 3712,
}
V4_FLASH = build_config("deepseek_v4", 43, 4096, 64, 1, 129_280, head_dim=512) | {
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "q_lora_rank": 1024,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
}
GEMMA_MOE = build_config("gemma4_text", 30, 2816, 16, 8, 262_144, head_dim=256) | {
    "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 5,
    "sliding_window": 1024,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "intermediate_size": 2112,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
V32 = CONFIGS["deepseek-v3"] | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}


@pytest.fixture
def read_architecture(tmp_path):
    def read_architecture(values, directory="model"):
        (tmp_path / directory).mkdir(exist_ok=True)
        (path := tmp_path / directory / "config.json").write_text(json.dumps(values))
        return load(path).scenario.fleet.architecture

    return read_architecture


def test_every_shared_config_runs_and_has_its_published_size(shared_data):
    paths = sorted(shared_data.glob("model-configs/*/config.json"))
    assert len(paths) == 72
    for path in paths:
        name, model = path.parent.name, load(path).scenario.fleet.architecture
        [billions] = (n for key, n in PUBLISHED_PARAMETERS.items() if re.search(key, name))
        assert model.parameters == pytest.approx(billions * 1e9, rel=0.02), name
        fleet = {"architecture": model.model_dump(), "gpu": "gb300", "tensor_parallel": 8}
        assert 0 < serve_single_request(3000, 4, **fleet).ttft_s.mean < 2, name


@pytest.mark.parametrize(
    ("config", "total_billions", "active_billions"),
    [(NEMOTRON_NANO, 31.6, 3.2), (V4_FLASH, 284, 13), (GEMMA_MOE, 25.2, 3.8), (V32, 671, 37)],
)
def test_total_and_active_parameters(config, total_billions, active_billions, read_architecture):
    model = read_architecture(config)
    active = model.body_parameters + model.embedding_parameters
    active += model.expert_parameters * model.expert_share
    assert model.parameters == pytest.approx(total_billions * 1e9, rel=0.01)
    assert active == pytest.approx(active_billions * 1e9, rel=0.03)


@pytest.mark.parametrize(
    ("model", "bytes_per_gpu", "window_groups"),
    [
        ("deepseek-v3.2", 61 * (576 * 2 + 132), 0),
        ("glm-5", 78 * (576 * 2 + 132), 0),
        ("deepseek-v4-pro", 30 * (512 * 2 + 132) / 4 + 31 * 512 * 2 / 128, 8),
        ("minimax-m3", 60 * 2 * 128 * 2 + 57 * 128 * 2, 0),
        ("kimi-k3", 24 * 576 * 2, 0),
        ("nemotron-3-ultra", 12 * 2 * 128 * 2, 0),
        # A global layer has one head of 512 on each GPU, and a window layer two of 256.
        ("gemma-4-31b", 10 * 2 * 512 * 2, 5),
    ],
)
def test_kv_bytes_on_eight_gpus(model, bytes_per_gpu, window_groups):
    replica = build_replica(model=model, gpu="b300", tensor_parallel=8, kv_precision="bf16")
    assert (replica.kv_bytes_per_token, replica.window_groups) == (8 * bytes_per_gpu, window_groups)


def test_state_bytes_are_the_matrices_and_the_convolution_inputs(read_architecture):
    assert read_architecture(NEMOTRON_NANO).state_bytes == 64 * 64 * 128 * 4 + 6144 * 3 * 2
    assert find_model("kimi-k3").state_bytes == 96 * 128 * 128 * 4 + 3 * 96 * 128 * 3 * 2


def test_sparse_attention_grows_only_by_its_indexer_beyond_top_k():
    def compute_growth_s(model):
        step = build_replica(model=model, gpu="h200", tensor_parallel=8).step
        return step.compute_decode_step_s(1, 100_000) - step.compute_decode_step_s(1, 4096)

    assert compute_growth_s("deepseek-v3.2") / compute_growth_s("deepseek-v3") == pytest.approx(
        132 / (2 * 576)  # An FP8 index key with its scale, and a 16-bit latent.
    )


def test_layers_that_share_an_indexer_cache_no_index_keys(read_architecture):
    model = read_architecture(V32 | {"indexer_types": ["full", *["shared"] * 3] * 15 + ["full"]})
    assert (model.sparse_layers, model.index_layers) == (61, 16)


def test_checkpoint_size_matches_the_published_files(shared_data):
    path = shared_data / "model-configs" / "moonshotai--Kimi-K2.5" / "config.json"
    replica = resolve_replica(
        load(path, settings={"fleet.gpu": "b200", "fleet.tensor_parallel": 8}).scenario.fleet
    )
    weight_bytes = 8 * (179 - 2) * 2**30 - replica.pool_tokens * replica.kv_bytes_per_token
    assert weight_bytes == pytest.approx(595e9, rel=0.01)


def test_excluded_attention_stays_in_16_bits(read_architecture):
    ignored = [f"model.layers.{index}.self_attn*" for index in range(32)]
    scheme = {"quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8}, "ignore": ignored}
    model = read_architecture(LLAMA | {"quantization_config": scheme})
    assert (model.precision, model.wide_precision) == ("fp4", "bf16")
    assert model.wide_parameters == 32 * 4096 * (2 * 4096 + 2 * 1024)


def test_a_separate_scheme_precedes_the_directory_name(read_architecture, tmp_path):
    assert read_architecture(LLAMA, "Llama-NVFP4").precision == "fp4"
    scheme = json.dumps({"quantization": {"quant_algo": "FP8"}})
    (tmp_path / "Llama-NVFP4" / "hf_quant_config.json").write_text(scheme)
    assert read_architecture(LLAMA, "Llama-NVFP4").precision == "fp8"


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (LLAMA, {"attn_layer_period": 8}),
        (LLAMA, {"kv_sharing_factor": 2}),
        (LLAMA, {"memory_bank_size": 4096}),
        (LLAMA, {"attn_type_list": [0, 1] * 16}),
        (LLAMA, {"layer_types": ["full_attention"] * 8}),
        (GEMMA_MOE, {"num_kv_shared_layers": 18}),
        (V4_FLASH, {"compress_ratios": [16] * 43}),
        (NEMOTRON_NANO, {"hybrid_override_pattern": "M*X"}),
    ],
)
def test_an_unknown_structure_is_refused_by_its_field(config, changes, read_architecture):
    with pytest.raises(InputError, match=rf"config\.json: {next(iter(changes))}"):
        read_architecture(config | changes)
