"""The same jobs in other tools, each installed from PyPI into an environment of its own."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import (
    Measured,
    Table,
    format_megabytes,
    format_seconds,
    measure_best,
    measure_command,
    measure_process,
)
from benchmarks.targets import BLOCKS_OF_64

VERSIONS = {
    "aisimulate": "0.13.0.dev202610270000000085",  # The stable release downloads from elsewhere.
    "kvcache-simulator": "0.1.3",
    "libcachesim": "0.3.5",
    "tokenbill": "0.2.0",
    "kvleak": "0.12.0",
}
PYTHON_VERSIONS = {"aisimulate": "3.13", "libcachesim": "3.13"}  # The latest with wheels.
ROUTERS = ("round_robin", "random", "least_loaded", "session", "prefix")
REPLICA_BLOCKS = 6400  # Of 64 tokens: about what an H100 has left for Llama 3.1 8B.
POOL_BLOCKS, POOL_GIB = 16_384, 1024  # Of 512 tokens, each of 128 KiB in that model.
SEARCH_TRIALS = 16  # aisimulate's default of 320 would take over an hour.
EVERY_CHOICE = {
    "plan.engines": ["vllm", "sglang", "trtllm"],
    "plan.data_parallel": [1, 2],
    "plan.disaggregation": True,
    "plan.autoscale": True,
}
_MIN_SMALL_RATE, _MAX_REPEATED_S = 2, 10
_AISIMULATE_ENGINE = {"model": "meta-llama/Meta-Llama-3.1-8B", "hardware": "h100_sxm"}


class Result(NamedTuple):
    peer: Measured
    ours: Measured
    answers: str
    """The peer's, then ours."""
    agree: bool


def measure_peers(inputs):
    table = Table(
        "Against other tools",
        [
            "Job",
            "Peer",
            "Peer's time",
            "cachecast",
            "Times faster",
            "CPU time: peer, ours",
            "Memory: peer, ours",
            "Answers",
        ],
        "Wall time of whole processes, with the target in brackets. cachecast's time is that of "
        "its slowest router, of all sizes and TTLs, and of its whole search. Versions: "
        + ", ".join(f"{name} {version}" for name, version in VERSIONS.items())
        + ". The first answer is the peer's.",
    )

    def describe_fleet_job(engine):
        return f"TTFT on 4 {engine} replicas, Mooncake × {{}}", inputs.write_mooncake

    search = (
        f"Fleet search ({SEARCH_TRIALS} trials of the peer), Mooncake × {{}}",
        inputs.write_mooncake,
    )
    curve = "Hit rate at one size, Mooncake × {}", inputs.write_mooncake
    advice = "Policy advice, {:,} calls", inputs.write_transcripts
    for name, compare, (job, make), small, large, min_rate in (
        *(
            (
                "aisimulate",
                partial(_compare_aisimulate, engine),
                describe_fleet_job(engine),
                1,
                10,
                100,
            )
            for engine in ("vllm", "sglang", "trtllm")
        ),
        ("aisimulate", _compare_search, search, 1, 1, 10),
        ("kvcache-simulator", _compare_kvcache_simulator, curve, 2, 100, 10),
        ("libcachesim", _compare_libcachesim, curve, 1, 100, 8),
        ("tokenbill", _compare_tokenbill, advice, 4800, 117_000, 10),
        ("kvleak", _compare_kvleak, advice, 4800, 117_000, 8),
    ):
        for size in [small] if inputs.quick else dict.fromkeys([small, large]):
            with tempfile.TemporaryDirectory(dir=inputs.scratch) as directory:
                found = compare(_install_peer(name, inputs.scratch, Path(directory)), make(size))
            faster = found.peer.wall_s / found.ours.wall_s
            target = min_rate if size == large else _MIN_SMALL_RATE
            table.add(
                job.format(inputs.scale_size(size)),
                name,
                format_seconds(found.peer.wall_s),
                format_seconds(found.ours.wall_s),
                table.check(faster >= target, f"{faster:.1f} ({target})"),
                f"{format_seconds(found.peer.cpu_s)}, {format_seconds(found.ours.cpu_s)}",
                f"{format_megabytes(found.peer.memory_bytes)}, "
                f"{format_megabytes(found.ours.memory_bytes)}",
                table.check(found.agree, found.answers),
            )
    yield table


class Peer(NamedTuple):
    run: Callable[..., Measured]
    directory: Path
    """Where it runs. It is empty, so that no run finds the last one's files."""

    def run_best(self, *command) -> Measured:
        """Repeat a short command, as cachecast's are repeated."""
        first = self.run(*command)
        return first if first.wall_s > _MAX_REPEATED_S else measure_best(lambda: self.run(*command))


def _install_peer(name, scratch, directory) -> Peer:
    environment, home = scratch / "peers" / name, scratch / "home"
    home.mkdir(exist_ok=True)
    if not (done := environment / f"installed-{VERSIONS[name]}").exists():
        python = PYTHON_VERSIONS.get(name, sys.executable)
        measure_process("uv", "venv", "--clear", "--python", python, environment)
        options = "--python", environment, "--only-binary", ":all:", "--compile-bytecode"
        measure_process("uv", "pip", "install", *options, f"{name}=={VERSIONS[name]}")
        done.touch()
    # Nothing of the user's is passed on: these tools look for logs and settings under HOME.
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "HF_HUB_OFFLINE": "1"}

    def run(program, *arguments):
        return measure_process(environment / "bin" / program, *arguments, env=env, cwd=directory)

    return Peer(run, directory)


def _measure_cachecast(verb, path, settings=None) -> Measured:
    return measure_best(partial(measure_command, verb, path, settings=settings, options=["--json"]))


def _compare_hit_rates(theirs, ours):
    return f"hit rate {theirs:.2%}, {ours:.2%}"


def _describe_traffic(trace):
    source = {"type": "trace", "paths": [str(trace)], "format": "mooncake"}
    return {"source": source, "load": {"type": "trace_timestamps"}}


def _compare_search(peer, trace):
    """It samples fleets on one kind of GPU, and `plan` searches six, so the answers differ."""
    workers = {role: {} for role in ("aggregated", "prefill", "decode")}
    config = {
        "traffic": _describe_traffic(trace),
        "engine": _AISIMULATE_ENGINE | {"workers": workers},
        "evaluation": {"sla": {"ttft_ms": 2000, "itl_ms": 100}},
        "optimization": {"target": "goodput_per_gpu", "constraints": {"max_candidate_gpus": 8}},
        "optimizer": {"max_trials": SEARCH_TRIALS, "parallelism": os.cpu_count()},
    }
    (peer.directory / "job.yaml").write_text(json.dumps(config))
    theirs = peer.run("aisimulate", "recommend", "-c", "job.yaml", "--format", "json")
    return Result(theirs, _measure_cachecast("plan", trace, EVERY_CHOICE), "not compared", True)


def _compare_aisimulate(backend, peer, trace):
    pool = {"block_size": 64, "capacity": {"type": "fixed", "blocks": REPLICA_BLOCKS}}
    workers = {"aggregated": {"parallelism": {"replicas": 4, "tensor": 1}, "kv_cache": pool}}
    engine = _AISIMULATE_ENGINE | {"backend": backend}
    config = {
        "traffic": _describe_traffic(trace),
        "engine": engine | {"mode": "aggregated", "workers": workers},
    }
    (peer.directory / "job.yaml").write_text(json.dumps(config))
    theirs = peer.run("aisimulate", "predict", "-c", "job.yaml", "--format", "json")
    settings = BLOCKS_OF_64 | {"fleet.pool_tokens": 64 * REPLICA_BLOCKS}
    settings |= {"fleet.batch_tokens": 8192, "fleet.max_running": 256, "fleet.engine": backend}
    runs = [
        _measure_cachecast("run", trace, settings | {"fleet.router": router}) for router in ROUTERS
    ]
    fleet, their_rate = runs[0].json["fleet"], theirs.json["prefix_cache_reused_ratio"]
    ttft = f"{theirs.json['median_ttft_ms'] / 1000:.2f} s, {fleet['ttft_s']['p50']:.2f} s"
    return Result(
        theirs,
        max(runs, key=lambda run: run.wall_s),
        f"{_compare_hit_rates(their_rate, fleet['hit_rate'])}; median TTFT {ttft}",
        abs(their_rate - fleet["hit_rate"]) < 0.005,  # The latency models differ by design.
    )


def _measure_curve(theirs, their_rate, trace, tolerance):
    point = measure_command(
        "curves", trace, settings={"curves.pool_tokens": [512 * POOL_BLOCKS]}, options=["--json"]
    ).json["by_pool"][0]
    agree = abs(their_rate - point["hit_rate"]) < tolerance
    return Result(
        theirs,
        _measure_cachecast("curves", trace),
        _compare_hit_rates(their_rate, point["hit_rate"]),
        agree,
    )


def _compare_kvcache_simulator(peer, trace):
    """It counts the second half of the trace, here whole copies, and stores partial blocks too."""
    options = ["run", "--trace", trace, "--model", "llama-3.1-8b", "--block-size", 512]
    options += ["--policies", "lru", "--budgets-gib", POOL_GIB, "--format", "json"]
    peer.run("kvcache-simulator", *options, "--max-records", 100)  # Compiles its C++ core.
    theirs = peer.run_best("kvcache-simulator", *options)
    return _measure_curve(
        theirs, theirs.json["points"][0]["results"]["lru"]["hitRate"], trace, 0.015
    )


def _compare_libcachesim(peer, trace):
    """It evicts block by block, so a long request can push out its own start."""
    script = Path(__file__).with_name("libcachesim_lru.py")
    theirs = peer.run_best("python", script, trace, POOL_BLOCKS)
    return _measure_curve(theirs, theirs.json["hit_rate"], trace, 0.001)


def _compare_tokenbill(peer, logs):
    peer.run("tokenbill", "init")
    ingest = peer.run("tokenbill", "ingest", "--db", "ledger.db", logs)
    policies = "--policy", "ttl=1h", "--policy", "keepalive=270s,max=2160s"
    whatif = peer.run("tokenbill", "whatif", "--db", "ledger.db", *policies, "--format", "json")
    theirs = Measured(
        ingest.wall_s + whatif.wall_s,
        max(ingest.memory_bytes, whatif.memory_bytes),
        cpu_s=ingest.cpu_s + whatif.cpu_s,
    )
    logged, hour = (float(whatif.json["replays"][0][key]["usd"]) for key in ("baseline", "cost"))
    run = measure_command("run", logs, settings={"provider.ttl": "1h"}, options=["--json"]).json
    our_logged, our_hour = (run[key]["cost_usd"]["total"] for key in ("logged", "provider"))
    return Result(
        theirs,
        _measure_cachecast("advise", logs),
        f"logged ${logged:,.2f}, ${our_logged:,.2f}; on 1 hour ${hour:,.0f}, ${our_hour:,.0f}",
        abs(logged / our_logged - 1) < 1e-6 and abs(hour / our_hour - 1) < 0.02,
    )


def _compare_kvleak(peer, logs):
    """Only the choice is compared: it prices each session as if it were the only one."""
    theirs = peer.run_best("kvleak", "tune", "--path", logs, "--since", "2026-01-01", "--json")
    ours = _measure_cachecast("advise", logs)
    their_ttl = theirs.json["settings"].get("promptCacheTtl", "5m")
    our_ttl = {300: "5m", 3600: "1h"}.get(ours.json["best"]["ttl_s"], "none")
    return Result(theirs, ours, f"TTL {their_ttl}, {our_ttl}", their_ttl == our_ttl)
