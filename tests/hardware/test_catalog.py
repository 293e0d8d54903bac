import numpy as np
import pytest

from sim import InputError
from sim.catalog.calibration import CATALOG_ACCURACY
from sim.catalog.deployment import resolve_deployment
from sim.catalog.hardware import find_gpu, find_model, list_gpu_names, list_model_names
from sim.catalog.replica import DoesNotFitError, resolve_replica
from sim.outcome.summary import compute_ttft_s
from sim.scenario.hardware import Hardware
from sim.simulation.case import load
from sim.simulation.serve import serve_case
from tests.notes import find_notes


def build_replica(**fleet):
    return resolve_replica(load({"fleet": fleet}).scenario.fleet)


def serve_single_request(prompt_tokens, output_tokens=1, **fleet):
    traffic = {
        "arrivals": {"at": [0]},
        "message_tokens": prompt_tokens,
        "output_tokens": output_tokens,
    }
    return serve_case(load({"traffic": {"lone": traffic}, "fleet": fleet}))


def test_every_entry_is_valid_and_named_in_lower_case():
    assert [find_model(name).name for name in list_model_names()] == [
        n.lower() for n in list_model_names()
    ]
    assert [find_gpu(name)[0].name for name in list_gpu_names()] == [
        n.lower() for n in list_gpu_names()
    ]


@pytest.mark.parametrize(
    ("model", "gpus", "published_bytes"),
    [
        ("llama-3.1-8b", 1, 131_072),
        ("llama-3.1-70b", 4, 327_680),
        ("qwen3-32b", 8, 262_144),
        ("qwen3-235b-a22b", 4, 192_512),
        ("qwen3-235b-a22b", 8, 2 * 192_512),  # Four KV heads, each on two GPUs.
        ("qwen3.5-27b", 1, 65_536),
        ("gpt-oss-120b", 1, 36_864),
        ("deepseek-r1", 8, 8 * 70_272),  # The latent is repeated on every GPU.
    ],
)
def test_kv_bytes_of_a_token(model, gpus, published_bytes):
    replica = build_replica(model=model, gpu="b200", tensor_parallel=gpus, kv_precision="bf16")
    assert replica.kv_bytes_per_token == published_bytes


def test_the_pool_is_close_to_one_that_vllm_logged():
    logged_tokens = 2588 * 16  # With gpu_memory_utilization=0.9, which left 10% of 24 GiB unused.
    expected = logged_tokens + 0.1 * 24 * 2**30 / 131_072
    assert build_replica(gpu="rtx-4090").pool_tokens == pytest.approx(expected, rel=0.1)


def test_a_tight_pool_takes_all_free_memory():
    free_bytes = 2 * (80 - 2) * 2**30 - 2 * 70.55e9
    pool_tokens = build_replica(model="llama-3.1-70b", gpu="h100", tensor_parallel=2).pool_tokens
    assert pool_tokens == pytest.approx(free_bytes / 327_680, rel=0.01)


def test_a_pool_larger_than_the_gpu_is_refused():
    # (80 GiB - 16.06 GB of weights) / 131,072 bytes is 532,800 tokens.
    assert build_replica(gpu="h100", pool_tokens=512_000).pool_tokens == 512_000
    with pytest.raises(DoesNotFitError, match=r"fleet.pool_tokens=540,000 .* 532,8\d\d"):
        build_replica(gpu="h100", pool_tokens=540_000)


@pytest.mark.parametrize(
    "measured",
    [
        {"block_tokens": 16, "kv_precision": "bf16"},
        {"step": {"token_s": 1e-5}, "calibration": {"ttft_error": 0.1}},
    ],
)
def test_a_measured_pool_is_accepted_at_any_size(measured):
    assert build_replica(gpu="h100", pool_tokens=1_600_000, **measured).pool_tokens == 1_600_000


def test_quantized_weights_leave_more_kv_cache():
    pools = [
        build_replica(model="qwen3-32b", precision=p).pool_tokens for p in ("bf16", "fp8", "fp4")
    ]
    assert pools[0] * 2 < pools[1] < pools[2]


@pytest.mark.parametrize(
    ("fleet", "value_bytes", "kind"),
    [
        ({"precision": "fp8"}, 2, "bf16_kv_cache"),
        ({"precision": "int4"}, 2, "bf16_kv_cache"),
        ({"precision": "fp4"}, 1, "quantized_kv_cache"),
        # (80 GiB - 9.08 GB of weights) / 131,072 bytes is 586,000 tokens.
        ({"precision": "fp8", "pool_tokens": 600_000}, 1, "fp8_kv_cache_from_pool"),
    ],
)
def test_default_kv_precision_is_the_engines(fleet, value_bytes, kind):
    replica = build_replica(model="llama-3.1-8b", gpu="h100", **fleet)
    assert replica.kv_bytes_per_token == 32 * 2 * 8 * 128 * value_bytes
    assert find_notes(replica.notes, f"replica.{kind}")


@pytest.mark.parametrize(
    ("model", "engine", "gpu", "expected"),
    [
        ("deepseek-v3", "sglang", "b200", "bf16"),
        ("deepseek-v3.2", "sglang", "h200", "bf16"),
        ("deepseek-v3.2", "sglang", "b200", "fp8"),
        ("deepseek-v4-pro", "vllm", "h200", "fp8"),
        ("gpt-oss-120b", "vllm", "b200", "bf16"),
    ],
)
def test_default_kv_precision_of_published_checkpoints(model, engine, gpu, expected):
    deployment = resolve_deployment(Hardware(model=model, engine=engine, gpu=gpu))
    assert deployment.kv_precision == expected


def test_hybrid_block_size_matches_vllm():
    spark = build_replica(model="qwen3.8-27b", gpu="dgx-spark", precision="fp4")
    assert (spark.block_tokens, spark.state_groups) == (1600, 3)


@pytest.mark.parametrize(
    ("gpu", "defaults"),
    [("a100", (2048, 256)), ("l40s", (2048, 256)), ("h200", (8192, 1024)), ("b200", (16384, 1024))],
)
def test_server_defaults_follow_the_gpu(gpu, defaults):
    replica = build_replica(gpu=gpu)
    assert (replica.batch_tokens, replica.max_running) == defaults


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"model": "llama-3.1-70b"}, "131 GiB.*tensor_parallel = 2 or 4.*precision = fp8"),
        ({"model": "qwen3-235b-a22b", "gpu": "h200", "precision": "fp8"}, "does not fit"),
        ({"model": "llama-3.1-70b", "gpu": "l40s", "pool_tokens": 9999}, "does not fit"),
        ({"tensor_parallel": 3}, "32 attention heads cannot be divided among 3"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(fleet, message):
    with pytest.raises(DoesNotFitError, match=message):
        build_replica(**fleet)


@pytest.mark.parametrize(
    ("fleet", "message"),
    [
        ({"model": "meta-llama/llama-3.1-8b-instruct"}, "llama-3.1-8b.*config.json"),
        ({"gpu": "h10"}, "h100.*gpu_spec"),
        ({"prefill_rate": "1000/s", "step": {"token_s": 0.001}}, "different latency models"),
        ({"calibration": {"ttft_error": 0.1}}, "step has none"),
        ({"step": {"experts_s": 0.01}}, "expert_share"),
        ({"pool_tokens": 10}, "less than one block"),
    ],
)
def test_invalid_hardware_raises_named_errors(fleet, message):
    with pytest.raises(InputError, match=message):
        build_replica(**fleet)


def test_custom_gpu_spec_matches_catalog_gpu():
    spec = {"memory": "80GiB", "bandwidth": "3350GB/s", "bf16_tflops": 989}
    own, named = build_replica(gpu_spec=spec), build_replica(gpu="h100")
    assert (own.step, own.pool_tokens) == (named.step, named.pool_tokens)


def test_the_price_is_an_assumption_until_it_is_given():
    assert find_notes(build_replica(gpu="h200").notes, "replica.default_gpu_price")
    assert not find_notes(build_replica(gpu_hour_usd=2).notes, "replica.default_gpu_price")


def test_latency_is_above_the_roofline():
    result = serve_single_request(4000, 100, model="llama-3.1-8b", gpu="h100")
    assert 1 < result.tpot_s.mean / (7.5e9 * 2 / 3350e9) < 2
    assert 1 < result.ttft_s.mean / (4000 * 2 * 6.97e9 / 989e12) < 2.5


def test_more_gpus_help_less_than_in_proportion():
    two, eight = (build_replica(model="qwen3-32b", tensor_parallel=n) for n in (2, 8))
    assert 1 < two.compute_unloaded_ttft_s(8000) / eight.compute_unloaded_ttft_s(8000) < 4
    assert (
        1 < two.step.compute_decode_step_s(1, 1000) / eight.step.compute_decode_step_s(1, 1000) < 4
    )


def test_moe_reads_more_experts_as_batch_grows():
    def compute_growth(model):
        step = build_replica(model=model, gpu="h200").step
        return step.compute_decode_step_s(32, 100) / step.compute_decode_step_s(1, 100)

    assert compute_growth("qwen3-32b") < 1.3 < 2 < compute_growth("qwen3-30b-a3b")


def test_unsupported_precision_saves_only_memory():
    bf16, fp8 = (build_replica(gpu="a100", precision=p).step for p in ("bf16", "fp8"))
    assert fp8.token_s == bf16.token_s
    assert fp8.base_s < bf16.base_s


def test_marginal_times_are_differences_of_whole_steps():
    step = build_replica(gpu="h100").step
    prefill_s = step.compute_prefill_s(100, 900, 8192) - step.base_s - step.prefill_s
    decode_s = step.compute_decode_step_s(5, 700) - step.compute_decode_step_s(4, 700)
    assert step.compute_marginal_prefill_s(100, 900) == pytest.approx(prefill_s)
    assert step.compute_marginal_decode_s(700) == pytest.approx(decode_s)


def test_given_rates_are_met_exactly():
    result = serve_single_request(5000, 101, prefill_rate="1000/s", decode_rate="50/s")
    assert (result.ttft_s.mean, result.tpot_s.mean) == pytest.approx((5, 0.02))


@pytest.mark.parametrize("model", ["llama-3.1-8b", "gpt-oss-20b", "qwen3.5-27b"])
@pytest.mark.parametrize("prompt_tokens", [100, 8192, 30_001])
def test_unloaded_ttft_formula_matches_simulator(model, prompt_tokens):
    result = serve_single_request(prompt_tokens, model=model, gpu="h200")
    assert result.replica.compute_unloaded_ttft_s(prompt_tokens) == pytest.approx(
        result.ttft_s.mean, rel=1e-5
    )


@pytest.mark.parametrize(
    ("fleet", "calibrated", "note_kinds"),
    [
        ({}, False, ["replica.catalog_speeds"]),
        ({"prefill_rate": "1000/s"}, False, ["replica.given_speeds"]),
        (
            {"step": {"token_s": 1e-4}, "calibration": {"ttft_error": 0.03}},
            True,
            ["replica.calibrated", "replica.tpot_not_validated"],
        ),
    ],
)
def test_result_reports_calibration_status(fleet, calibrated, note_kinds):
    calibration = serve_single_request(100, **fleet).calibration
    assert calibration.calibrated is calibrated
    assert [note.kind for note in calibration.notes] == note_kinds


def test_a_calibration_is_refused_for_other_hardware():
    measured = {"hardware": "llama-3.1-8b (bf16) on 1 × h100"}
    with pytest.raises(DoesNotFitError, match="were measured for"):
        build_replica(gpu="h200", step={"token_s": 1e-4}, calibration=measured)


def serve_closed_loop(output_tokens=200, **fleet):
    traffic = {
        "arrivals": {"clients": 8},
        "sessions": 80,
        "message_tokens": 1024,
        "output_tokens": output_tokens,
    }
    return serve_case(load({"traffic": {"test": traffic}, "fleet": fleet}))


def test_identical_clients_wait_as_long_as_ones_whose_lengths_vary():
    varied, identical = serve_closed_loop({"uniform": [160, 240]}), serve_closed_loop()
    assert (varied.outcome.staggered, identical.outcome.staggered) == (False, True)
    assert identical.ttft_s.mean == pytest.approx(varied.ttft_s.mean, rel=0.1)
    assert identical.tpot_s.mean == pytest.approx(varied.tpot_s.mean, rel=0.05)
    assert find_notes(identical.notes, "replica.staggered_clients")


@pytest.mark.parametrize("fleet", [{"stagger": False}, {"prefill_rate": "40000/s"}])
def test_without_staggering_each_round_repeats_the_first(fleet):
    rounds = compute_ttft_s(serve_closed_loop(**fleet).outcome).reshape(10, 8)
    assert rounds.mean(axis=1) == pytest.approx(rounds[0].mean(), rel=0.01)


def test_the_clients_of_a_trace_are_staggered_too_and_pause_only_once(tmp_path):
    rows = (
        f'{{"timestamp": 0, "input_length": 1024, "output_length": 200, "hash_ids": {[n, n + 1]}}}'
        for n in range(0, 160, 2)
    )
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(rows))
    result = serve_case(load(trace, settings={"trace.clients": 8}))
    assert result.ttft_s.mean == pytest.approx(serve_closed_loop().ttft_s.mean, rel=0.02)
    sent_s, finish_s = result.outcome.sent_s, result.outcome.finish_s
    assert np.count_nonzero(~np.isin(sent_s[8:], finish_s)) == 7


def test_token_time_includes_all_reduces():
    def get_token_s(link):
        gpu = {"memory": "80GiB", "bandwidth": "3TB/s", "bf16_tflops": 1000, "link": link}
        return build_replica(gpu_spec=gpu, tensor_parallel=4).step.token_s

    sent_bytes = 8 * 32 * 4096 * 3 / 4  # Llama-3.1-8B's layers and width.
    assert get_token_s("1GB/s") - get_token_s("2GB/s") == pytest.approx(sent_bytes / 0.8 / 2e9)


def test_spark_pool_has_unified_memory_note():
    assert find_notes(build_replica(gpu="dgx-spark").notes, "replica.unified_memory_pool")


@pytest.mark.parametrize(
    ("engine", "gpu", "is_measured"),
    [
        ("vllm", "h200", True),
        ("trtllm", "gb200", True),
        ("vllm", "gb200", False),
        ("sglang", "mi300x", False),
    ],
)
def test_result_carries_its_engines_error_and_labels_an_unmeasured_gpu(engine, gpu, is_measured):
    status = build_replica(engine=engine, gpu=gpu).calibration
    assert (status.ttft_error, status.tpot_error, status.ttft_range) == CATALOG_ACCURACY[engine][:3]
    assert status.gpu_measured is is_measured
    assert bool(find_notes(status.notes, "replica.unmeasured_gpu")) is not is_measured


def test_a_calibration_is_refused_for_another_engine():
    with pytest.raises(DoesNotFitError, match="measured for sglang"):
        build_replica(step={"token_s": 1e-4}, calibration={"engine": "sglang"})
