"""The launch command of SGLang 1.0.1, which divides its limits among the attention ranks."""

import math

from sim.catalog.engines import compute_sglang_pool_ratio
from sim.notes import Note
from sim.studies.plan.launch.server import CACHE_DIRECTORY, Command, Server

_STORAGE_BACKENDS = {"shared": "mooncake", "disk": "file"}


def build_command(server: Server) -> Command:
    settings, replica, tier_kind = server.settings, server.replica, server.tier_kind
    command = Command(["python", "-m", "sglang.launch_server", "--model-path", server.checkpoint])
    if tier_kind == "disk":
        command.arguments[:0] = "env", f"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR={CACHE_DIRECTORY}"
    rank_count, scheduler = replica.data_parallel, settings.sglang
    is_hybrid = bool(replica.state_groups or replica.window_groups)
    conservativeness = scheduler.schedule_conservativeness
    command.add_options(
        {
            "--tp-size": replica.gpus,
            "--attn-dp-size": rank_count > 1 and rank_count,
            "--ep-size": settings.expert_parallel > 1 and settings.expert_parallel,
            "--kv-cache-dtype": "fp8_e4m3" if server.has_fp8_cache else "bf16",
            "--page-size": replica.block_tokens,
            "--mem-fraction-static": server.raised_memory_fraction,
            "--max-total-tokens": settings.pool_tokens and replica.pool_tokens,
            "--chunked-prefill-size": rank_count * replica.batch_tokens,
            "--max-running-requests": rank_count * replica.max_running,
            "--schedule-policy": scheduler.schedule_policy,
            "--schedule-conservativeness": conservativeness != 1 and conservativeness,
            "--enable-mixed-chunk": scheduler.enable_mixed_chunk,
            "--radix-eviction-policy": settings.eviction == "lfu" and "lfu",
            "--disable-overlap-schedule": not replica.overlap,
            "--enable-hierarchical-cache": bool(tier_kind),
            **(_build_host_size_option(server) if tier_kind == "host" else {}),
            "--hicache-write-policy": tier_kind and "write_through",
            "--hicache-storage-backend": _STORAGE_BACKENDS.get(tier_kind or ""),
            "--disaggregation-mode": server.role != "aggregated" and server.role,
            "--disaggregation-decode-enable-radix-cache": server.role == "decode" and not is_hybrid,
        }
    )
    if draft_tokens := settings.draft_tokens:
        command.add_options(
            {
                "--speculative-algorithm": "EAGLE",
                "--speculative-num-steps": draft_tokens,
                "--speculative-eagle-topk": 1,
                "--speculative-num-draft-tokens": draft_tokens + 1,
            }
        )
    if server.role == "decode" and is_hybrid:
        command.requirements.append(Note("launch.no_decode_cache"))
    if settings.eviction not in ("lru", "lfu"):
        command.requirements.append(Note("launch.no_flag", key="eviction"))
    return command


def _build_host_size_option(server: Server) -> dict[str, float]:
    """The size is in decimal gigabytes for each GPU. DeepSeek V4 takes only a ratio to the pool."""
    replica = server.replica
    if server.deployment.model.compression == 1:
        return {"--hicache-size": math.ceil(server.tier_bytes / replica.gpus / 1e9)}
    # The ratio applies to the sliding-window pool too, so the divisor is all of the KV memory.
    pool_bytes = replica.total_pool_tokens * replica.kv_bytes_per_token
    pool_bytes *= compute_sglang_pool_ratio(server.deployment)
    return {"--hicache-ratio": float(f"{server.tier_bytes / pool_bytes:.3g}")}
