"""Start-up, the kernels' rates, and the largest runs, each against its target."""

import os
import tempfile
from functools import partial

from benchmarks import shapes
from benchmarks.measure import (
    REPOSITORY,
    Table,
    format_megabytes,
    format_seconds,
    measure_best,
    measure_call,
    measure_command,
)

FLEET = {"fleet.model": "llama-3.1-8b", "fleet.gpu": "h100", "fleet.replicas": 4}
BLOCKS_OF_64 = FLEET | {"fleet.block_tokens": 64}


def measure_startup(inputs):
    table = Table("Start-up", ["Command", "Time", "Target"], "Whole processes.")

    def add_row(name, wall_s, max_s):
        table.add(name, format_seconds(wall_s), table.check(wall_s < max_s, f"under {max_s} s"))

    add_row("`--help`", measure_best(partial(measure_command, "--help")).wall_s, 0.3)
    for example in sorted(path.stem for path in REPOSITORY.glob("configs/*.toml")):
        add_row(
            f"`run {example}`", measure_best(partial(measure_command, "run", example)).wall_s, 0.4
        )
    if not inputs.quick:
        with tempfile.TemporaryDirectory() as empty:
            first = measure_command(
                "run", inputs.trace, env=os.environ | {"NUMBA_CACHE_DIR": empty}
            )
        add_row("The first `run` of a trace, hosted and on a fleet, compiling", first.wall_s, 10)
    yield table


def measure_kernels(inputs):
    caption = "One core, in Python, with the traffic already built (but for generating it)."
    table = Table("Kernels", ["Job", "Requests", "Time", "Requests a second", "Target"], caption)
    few, week, many = (
        inputs.write_scenario(shapes.build_agents, n) for n in (5000, 117_000, 2_000_000)
    )

    def add_row(name, found, holds, target):
        rate = f"{float(f'{found.requests / found.wall_s:.2g}'):,.0f}"
        table.add(
            name,
            f"{found.requests:,}",
            format_seconds(found.wall_s),
            rate,
            table.check(holds, target),
        )

    for name, found, min_rate in (
        ("Generating", measure_call("generate", few, many), 2_000_000),
        ("Hosted cache and bill", measure_call("hosted", few, many, built=True), 2_000_000),
        (
            "Fleet: Mooncake, 4 replicas, 64-token blocks",
            measure_call("fleet", inputs.trace, inputs.trace, BLOCKS_OF_64, built=True),
            50_000,
        ),
    ):
        add_row(name, found, found.requests / found.wall_s >= min_rate, f"{min_rate:,} a second")
    search = measure_call("advise", few, week, built=True)
    add_row("The search of `advise`", search, search.wall_s < 3, "under 3 s")
    yield table


def measure_scale(inputs):
    table = Table("At scale", ["Job", "Requests", "Time", "Memory", "Target"], "Whole processes.")
    for name, shape, requests, max_s, max_gb in (
        ("A month of agents, billed", shapes.build_month, 10_000_000, 15, 3),
        ("Chat on 64 replicas with prefix routing", shapes.build_many_replicas, 1_000_000, 60, 2),
        ("Chat on 24 prefill and 40 decode replicas", shapes.build_disaggregated, 1_000_000, 30, 2),
    ):
        measure_command("run", inputs.write_scenario(shape, 5000))
        found = measure_command("run", inputs.write_scenario(shape, requests), options=["--json"])
        holds = found.wall_s < max_s and found.memory_bytes < max_gb * 1e9
        table.add(
            name,
            f"{found.json['requests']:,}",
            format_seconds(found.wall_s),
            format_megabytes(found.memory_bytes),
            table.check(holds, f"under {max_s} s and {max_gb} GB"),
        )
    yield table
