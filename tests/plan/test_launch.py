"""The launch commands: their flags, their values and their quoting."""

import json
import shlex
from itertools import product

import pytest

import sim
from sim.catalog.step_time import StepTime
from sim.studies.plan.candidate import build_candidate
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.launch import build_replay_commands, list_launch_commands
from sim.studies.plan.option import build_option
from sim.studies.plan.search import SizedFleet
from sim.studies.plan.target import FleetEvaluation
from sim.views.plan.deployment import format_launch_script
from tests.notes import find_notes
from tests.plan.scenarios import CHAT

VERIFIED_FLAGS = {
    # vllm/engine/arg_utils.py of 0.36.0, where each boolean flag also has a --no- form.
    "vllm": """--tensor-parallel-size --data-parallel-size --enable-expert-parallel --kv-cache-dtype
        --block-size --num-gpu-blocks-override --max-num-batched-tokens --max-num-seqs
        --long-prefill-token-threshold --enable-prefix-caching --prefix-cache-retention-interval
        --async-scheduling --no-async-scheduling --speculative-config --kv-transfer-config""",
    # The fields in sglang/srt/arg_groups/fields/ of 1.0.1.
    "sglang": """--model-path --tp-size --attn-dp-size --ep-size --kv-cache-dtype --page-size
        --max-total-tokens --chunked-prefill-size --max-running-requests --schedule-policy
        --schedule-conservativeness --enable-mixed-chunk --radix-eviction-policy
        --disable-overlap-schedule --enable-hierarchical-cache --hicache-size --hicache-write-policy
        --hicache-storage-backend --disaggregation-mode --disaggregation-decode-enable-radix-cache
        --speculative-algorithm --speculative-num-steps --speculative-eagle-topk
        --speculative-num-draft-tokens""",
    # tensorrt_llm/commands/serve.py at commit 000f4ba of NVIDIA/TensorRT-LLM.
    "trtllm": "--tp_size --ep_size --max_num_tokens --max_batch_size --config",
}
EXPERTS = {"model": "qwen3-30b-a3b", "tensor_parallel": 2, "data_parallel": 2, "expert_parallel": 4}
POOLS = {"prefill": {}, "decode": {}}


def list_commands(**fleet):
    case = sim.load(CHAT, settings={"fleet": {"gpu": "h200"} | fleet})
    evaluator = FleetEvaluator(case, StepTime(token_s=1e-4))
    changes = {f"fleet.{role}": fleet[role] for role in POOLS if role in fleet}
    sized = SizedFleet(build_candidate(evaluator, changes), 2, FleetEvaluation())
    return list_launch_commands(build_option(evaluator, sized), case.workload)


def get_value(launch, flag):
    return launch.command[launch.command.index(flag) + 1]


@pytest.mark.parametrize(
    ("engine", "own_settings"),
    [
        ("vllm", {"chunk_tokens": 512, "model": "gpt-oss-20b", "snapshots": "dense"}),
        (
            "sglang",
            {
                "eviction": "lfu",
                "sglang": {"schedule_conservativeness": 0.5, "enable_mixed_chunk": True},
            },
        ),
        ("trtllm", {}),
    ],
)
def test_printed_flags_are_the_verified_flags(engine, own_settings):
    tiers = [
        {"size": "64GB", "kind": kind, "shared": is_shared}
        for kind, is_shared in product(("host", "disk"), (False, True))
    ]
    fleets = [{"tier": tier} | pools for tier, pools in product(tiers, ({}, POOLS))]
    fleets += [EXPERTS, own_settings, {"pool_tokens": "100k", "overlap": False, "draft_tokens": 2}]
    commands = [c.command for fleet in fleets for c in list_commands(engine=engine, **fleet)]
    flags = {argument for command in commands for argument in command if argument[:2] == "--"}
    assert flags == set(VERIFIED_FLAGS[engine].split())


def test_an_fp8_cache_that_follows_from_the_weights_is_enabled():
    vllm, sglang, trtllm = (list_commands(engine=e, precision="fp4")[0] for e in VERIFIED_FLAGS)
    assert get_value(vllm, "--kv-cache-dtype") == "fp8"
    assert get_value(sglang, "--kv-cache-dtype") == "fp8_e4m3"
    config = json.loads(trtllm.files[get_value(trtllm, "--config")])
    assert config["kv_cache_config"]["dtype"] == "fp8"
    assert find_notes(vllm.requirements, "launch.checkpoint")[0]["precision"] == "fp4"


def test_fp8_weights_alone_keep_a_16_bit_cache():
    vllm, sglang = (list_commands(engine=e, precision="fp8")[0] for e in ("vllm", "sglang"))
    assert [get_value(each, "--kv-cache-dtype") for each in (vllm, sglang)] == ["bfloat16", "bf16"]


def test_sizes_follow_each_engines_unit():
    fleet = EXPERTS | {"batch_tokens": 4096, "max_running": 100, "tier": {"size": "400GB"}}
    vllm, sglang, trtllm = (list_commands(engine=e, **fleet)[0] for e in VERIFIED_FLAGS)
    # vLLM counts by rank, SGLang's limits are by server, and both others' host pools by GPU.
    flags = ("--tensor-parallel-size", "--data-parallel-size", "--max-num-seqs")
    assert [get_value(vllm, flag) for flag in flags] == ["2", "2", "100"]
    connector = json.loads(get_value(vllm, "--kv-transfer-config"))
    assert connector["kv_connector_extra_config"] == {
        "cpu_bytes_to_use": 200e9,
        "offload_prompt_only": False,
    }
    flags = ("--tp-size", "--chunked-prefill-size", "--max-running-requests", "--hicache-size")
    assert [get_value(sglang, flag) for flag in flags] == ["4", "8192", "200", "100"]
    (config,) = map(json.loads, trtllm.files.values())
    assert (config["enable_attention_dp"], get_value(trtllm, "--tp_size")) == (True, "4")
    assert config["kv_cache_config"]["host_cache_size"] == 100e9


def test_a_pool_above_the_engines_default_raises_its_memory_fraction():
    sglang, trtllm = (
        list_commands(engine=engine, gpu="h100", pool_tokens=499_968)[0]
        for engine in ("sglang", "trtllm")
    )
    pool_bytes, weight_bytes = 499_968 * 131_072, 16.06e9
    fraction = float(get_value(sglang, "--mem-fraction-static"))
    assert fraction == pytest.approx((weight_bytes + pool_bytes) / (79 * 2**30), abs=0.001)
    cache = json.loads(*trtllm.files.values())["kv_cache_config"]
    expected = pool_bytes / (78 * 2**30 - weight_bytes)
    assert cache["free_gpu_memory_fraction"] == pytest.approx(expected, abs=0.001)


def test_deepseek_v4_has_the_options_that_sglang_accepts_for_it():
    fleet = {"model": "deepseek-v4-pro", "gpu": "b300", "tensor_parallel": 8}
    (launch,) = list_commands(engine="sglang", tier={"size": "2TB"}, **fleet)
    assert "--hicache-size" not in launch.command
    # Each GPU has 250 GB of the tier, and 288 GB less an eighth of 890 GB of weights, less 26 GiB.
    assert float(get_value(launch, "--hicache-ratio")) == pytest.approx(250 / 149, rel=0.05)
    assert get_value(launch, "--page-size") == "256"
    assert get_value(launch, "--kv-cache-dtype") == "fp8_e4m3"


def test_each_role_has_its_layout_and_connector():
    prefill, decode = list_commands(prefill={}, decode={"tensor_parallel": 2}, tier={"size": "1TB"})
    assert [get_value(each, "--tensor-parallel-size") for each in (prefill, decode)] == ["1", "2"]
    producer, consumer = (
        json.loads(get_value(c, "--kv-transfer-config")) for c in (prefill, decode)
    )
    assert consumer == {"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}
    connectors = producer["kv_connector_extra_config"]["connectors"]
    assert [(each["kv_connector"], each["kv_role"]) for each in connectors] == [
        ("NixlConnector", "kv_producer"),
        ("OffloadingConnector", "kv_both"),
    ]


def test_a_model_name_stays_one_shell_argument():
    sizes = {"parameters": "1B", "embedding_parameters": "0.1B", "layers": 16, "hidden_size": 2048}
    heads = {"query_heads": 16, "kv_heads": 4, "head_size": 128}
    architecture = {"name": "--it's $(a) model; b"} | sizes | heads
    (launch,) = list_commands(architecture=architecture, tier={"size": "64GB"})
    assert shlex.split(format_launch_script(launch), comments=True) == list(launch.command)
    assert launch.command[:3] == ("vllm", "serve", "it's $(a) model; b-bf16")


def test_the_replay_command_reads_the_exported_file():
    export, replay = build_replay_commands(sim.load(CHAT), list_commands())
    assert export[export.index("--trace") + 1] == replay[replay.index("--input-file") + 1]
