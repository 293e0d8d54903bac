"""Configs are cut down to their sizes. The expected counts are the models' published ones."""

import json

import pytest

from sim import InputError
from sim.catalog.hardware import find_model
from sim.catalog.replica import resolve_replica
from sim.simulation.case import load


def build_config(kind, layers, hidden, heads, kv_heads, vocabulary, **rest):
    return {
        "model_type": kind,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        **rest,
    }


LLAMA = build_config("llama", 32, 4096, 32, 8, 128_256, intermediate_size=14_336)
CONFIGS = {
    "llama-3.1-8b": LLAMA,
    "qwen3-30b-a3b": build_config(
        "qwen3_moe", 48, 2048, 32, 4, 151_936, head_dim=128, num_experts=128
    )
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 768, "intermediate_size": 6144}
    | {"sliding_window": None, "use_sliding_window": False},
    "gpt-oss-120b": build_config(
        "gpt_oss", 36, 2880, 64, 8, 201_088, head_dim=64, sliding_window=128
    )
    | {"num_local_experts": 128, "experts_per_token": 4, "intermediate_size": 2880}
    | {"layer_types": ["sliding_attention", "full_attention"] * 18}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "deepseek-v3": build_config(
        "deepseek_v3", 61, 7168, 128, 128, 129_280, intermediate_size=18_432
    )
    | {"kv_lora_rank": 512, "q_lora_rank": 1536, "v_head_dim": 128}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "first_k_dense_replace": 3}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 2048, "quantization_config": {"quant_method": "fp8"}},
    "qwen3.5-397b-a17b": {
        "model_type": "qwen3_5_moe",
        "vision_config": {"hidden_size": 1152},
        "text_config": build_config("qwen3_5_moe_text", 60, 4096, 32, 2, 248_320, head_dim=256)
        | {"full_attention_interval": 4, "linear_conv_kernel_dim": 4}
        | {"linear_key_head_dim": 128, "linear_num_key_heads": 16}
        | {"linear_value_head_dim": 128, "linear_num_value_heads": 64}
        | {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 1024}
        | {"shared_expert_intermediate_size": 1024},
    },
}


@pytest.fixture
def save_config(tmp_path):
    def save_config(values, name="config.json", encoding="utf-8"):
        (path := tmp_path / name).write_text(json.dumps(values, indent=2), encoding=encoding)
        return path

    return save_config


@pytest.mark.parametrize("name", CONFIGS)
def test_config_gives_the_published_sizes(name, save_config):
    counted = load(save_config(CONFIGS[name])).scenario.fleet.architecture
    for key, published in find_model(name).model_dump(exclude={"name"}).items():
        rounded = key.endswith("parameters") and published
        assert getattr(counted, key) == (
            pytest.approx(published, rel=0.01) if rounded else published
        )


def test_config_replaces_the_scenarios_model(save_config):
    scenario = {"fleet": {"model": "qwen3-32b", "gpu": "h200"}}
    case = load(
        scenario, save_config(LLAMA, encoding="utf-8-sig"), settings={"fleet.precision": "fp8"}
    )
    named = load(scenario, settings={"fleet.model": "llama-3.1-8b", "fleet.precision": "fp8"})
    own, listed = (resolve_replica(c.scenario.fleet) for c in (case, named))
    assert case.files == ()
    assert own.description == "llama 8.0B (fp8) on 1 × h200"
    assert own.pool_tokens == pytest.approx(listed.pool_tokens, rel=0.001)
    assert own.compute_unloaded_ttft_s(8000) == pytest.approx(
        listed.compute_unloaded_ttft_s(8000), rel=0.002
    )


@pytest.mark.parametrize(
    ("declared", "value_bytes"),
    [
        ({"kv_cache_quant_algo": None}, 2),
        ({"kv_cache_quant_algo": "FP8"}, 1),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, 1),
    ],
)
def test_kv_cache_has_the_declared_precision(declared, value_bytes, save_config):
    config = LLAMA | {"quantization_config": {"quant_algo": "NVFP4"} | declared}
    replica = resolve_replica(load(save_config(config)).scenario.fleet)
    assert replica.kv_bytes_per_token == 32 * 2 * 8 * 128 * value_bytes


def test_a_checkpoint_directory_stands_for_its_config(save_config, tmp_path):
    expected = load(save_config(LLAMA)).scenario
    save_config({"model": {}}, "tokenizer.json")
    assert (load(tmp_path).scenario, load(tmp_path).files) == (expected, ())
    (tmp_path / "requests.csv").touch()
    assert load(tmp_path).files == (tmp_path,)
    (tmp_path / "model.safetensors").touch()
    assert load(tmp_path).scenario == expected


def test_four_bit_integers_are_int4(save_config):
    awq = LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert load(save_config(awq)).scenario.fleet.architecture.precision == "int4"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "gives no hidden_size"),
        ({"hidden_size": "4096"}, "not a size"),
        ({"mamba_d_state": 128, "time_step_limit": [0, float("inf")]}, "mamba_d_state"),
        ({"layer_types": ["conv"] * 32}, "'conv' layers"),
        ({"quantization_config": {"bits": 2}}, "neither 4 nor 8 bits"),
        ({"moe_num_experts": 64}, "gives no num_experts_per_tok"),
    ],
)
def test_unsupported_config_is_rejected(changes, message, save_config):
    with pytest.raises(InputError, match=f"config.json: .*{message}.*fleet.architecture"):
        load(save_config(LLAMA | changes))


def test_two_configs_are_rejected_and_other_json_is_traffic(save_config):
    with pytest.raises(InputError, match=r"only one config\.json"):
        load(save_config(LLAMA), save_config(LLAMA, "other.json"))
    assert len(load(save_config([{"time": 0}], "log.json")).files) == 1
