"""The launch command of TensorRT-LLM, which takes most options from a YAML file."""

import json
from typing import Any

from sim.notes import Note
from sim.studies.plan.launch.server import Command, Server


def build_command(server: Server) -> Command:
    settings, replica, file_name = server.settings, server.replica, f"trtllm-{server.role}.yaml"
    config = json.dumps(_build_config(server))  # JSON is a subset of YAML.
    command = Command(["trtllm-serve", server.checkpoint], {file_name: config})
    command.add_options(
        {
            "--tp_size": replica.gpus,
            "--ep_size": settings.expert_parallel > 1 and settings.expert_parallel,
            "--max_num_tokens": replica.batch_tokens,
            "--max_batch_size": replica.max_running,
            "--config": file_name,
        }
    )
    if server.tier_kind in ("shared", "disk"):
        command.requirements.append(Note("launch.trtllm_connector"))
    if settings.eviction != "lru":
        command.requirements.append(Note("launch.no_flag", key="eviction"))
    return command


def _build_config(server: Server) -> dict[str, Any]:
    settings, replica = server.settings, server.replica
    cache: dict[str, Any] = {
        "dtype": "fp8" if server.has_fp8_cache else "auto",
        "tokens_per_block": replica.block_tokens,
        "enable_block_reuse": True,
    }
    if settings.pool_tokens:
        cache["max_tokens"] = replica.pool_tokens
    if fraction := server.raised_memory_fraction:
        cache["free_gpu_memory_fraction"] = fraction
    if server.tier_kind == "host":
        cache["host_cache_size"] = server.tier_bytes // replica.gpus
    policy = settings.trtllm.capacity_scheduler_policy.upper()
    config = {
        "kv_cache_config": cache,
        "scheduler_config": {"capacity_scheduler_policy": policy},
        "enable_chunked_prefill": _is_prefill_chunked(server),
        "enable_attention_dp": replica.data_parallel > 1,
        "disable_overlap_scheduler": not replica.overlap,
    }
    if server.role != "aggregated":
        config["cache_transceiver_config"] = {"backend": "DEFAULT"}
    if settings.draft_tokens:
        config["speculative_config"] = {
            "decoding_type": "MTP",
            "max_draft_len": settings.draft_tokens,
        }
    return config


def _is_prefill_chunked(server: Server) -> bool:
    """By default, whether the longest prompt cannot share a step with a full batch of decodes."""
    if (is_chunked := server.settings.trtllm.enable_chunked_prefill) is not None:
        return is_chunked
    replica, prompt_tokens = server.replica, server.workload.requests.prompt_tokens
    decode_tokens = (min(replica.max_running, len(prompt_tokens)) - 1) * (
        1 + replica.verified_tokens
    )
    return int(prompt_tokens.max()) + decode_tokens > replica.batch_tokens
