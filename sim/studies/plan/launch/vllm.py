"""The launch command of vLLM 0.36, whose limits are those of one data-parallel rank."""

from typing import Any

from sim.notes import Note
from sim.studies.plan.launch.server import CACHE_DIRECTORY, Command, Server

_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_STAGING_BYTES = 8 * 2**30  # The host buffer through which blocks reach a disk.


def build_command(server: Server) -> Command:
    settings, replica = server.settings, server.replica
    command = Command(["vllm", "serve", server.checkpoint])
    draft_tokens = settings.draft_tokens
    # One more block than the usable ones is the null block.
    block_count = settings.pool_tokens and replica.pool_tokens // replica.block_tokens + 1
    drafter = {"method": "mtp", "num_speculative_tokens": draft_tokens} if draft_tokens else None
    command.add_options(
        {
            "--tensor-parallel-size": replica.tensor_parallel,
            "--data-parallel-size": replica.data_parallel > 1 and replica.data_parallel,
            "--enable-expert-parallel": settings.expert_parallel > 1,
            "--kv-cache-dtype": "fp8" if server.has_fp8_cache else "bfloat16",
            "--block-size": replica.block_tokens,
            "--num-gpu-blocks-override": block_count,
            "--max-num-batched-tokens": replica.batch_tokens,
            "--max-num-seqs": replica.max_running,
            "--long-prefill-token-threshold": settings.chunk_tokens or None,
            "--enable-prefix-caching": True,
            "--prefix-cache-retention-interval": settings.snapshots == "dense" and "None",
            "--async-scheduling": replica.overlap,
            "--no-async-scheduling": not replica.overlap,
            "--speculative-config": drafter,
            "--kv-transfer-config": _build_transfer_config(server),
        }
    )
    if server.tier_kind == "shared":
        command.requirements.append(Note("launch.mooncake_config"))
    if settings.expert_parallel not in (1, replica.gpus):
        command.requirements.append(Note("launch.no_flag", key="expert_parallel"))
    if settings.eviction != "lru":
        command.requirements.append(Note("launch.no_flag", key="eviction"))
    return command


def _build_transfer_config(server: Server) -> dict[str, Any] | None:
    """`--kv-offloading-size` is avoided, since it would replace the disaggregation connector."""
    connectors = []
    if kv_role := _KV_ROLES.get(server.role):
        connectors.append(_build_connector("NixlConnector", kv_role))
    match server.tier_kind:
        case "shared":
            connectors.append(_build_connector("MooncakeStoreConnector", save_decode_cache=True))
        case "host":
            rank_bytes = server.tier_bytes // server.replica.data_parallel
            connectors.append(_build_offloading_connector(cpu_bytes_to_use=rank_bytes))
        case "disk":
            offloading = _build_offloading_connector(
                spec_name="TieringOffloadingSpec",
                cpu_bytes_to_use=_STAGING_BYTES,
                secondary_tiers=[{"type": "fs", "root_dir": CACHE_DIRECTORY}],
            )
            connectors.append(offloading)
    if len(connectors) > 1:
        return _build_connector("MultiConnector", connectors=connectors)
    return next(iter(connectors), None)


def _build_offloading_connector(**options: Any) -> dict[str, Any]:
    """The simulated tier keeps outputs too, which vLLM does not offload by default."""
    return _build_connector("OffloadingConnector", offload_prompt_only=False, **options)


def _build_connector(name: str, kv_role: str = "kv_both", **options: object) -> dict[str, Any]:
    extra = {"kv_connector_extra_config": options} if options else {}
    return {"kv_connector": name, "kv_role": kv_role, **extra}
