"""Simulated latency against real GPUs, always on measurements that the fit did not see.

Arguments choose the parts. `calibrated` and `concurrency` check `calibrate`. `catalog` fits the
catalog's constants and checks them on pairs of model and GPU that were left out, in five minutes.
`clients` compares models of the benchmarks' clients, and `other_sources` tries other sources.
"""

import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import sim
from benchmarks.accuracy.catalog_fit import DEVELOPMENT_MODELS, ENGINES, CatalogFit
from benchmarks.accuracy.closed_loop import (
    DATA,
    FLEET_KEYS,
    get_kv_precision,
    get_measured_s,
    read_table,
    simulate_row,
)
from sim.outcome.summary import compute_ttft_s
from sim.simulation.case import load
from sim.simulation.serve import serve_case
from sim.studies.calibrate import CalibrateResult
from sim.workload.columns import Floats

SPARK = {
    "fleet.model": "qwen3.8-27b",
    "fleet.gpu": "dgx-spark",
    "fleet.precision": "fp4",
    "fleet.block_tokens": 1600,
    "fleet.draft_tokens": 3,
    "fleet.drop_last_block": True,
    "fleet.snapshots": "dense",
}
RUNS = {"rtx4090_llama8b": "rtx-4090", "rtxpro6000_llama8b": "rtx-pro-6000"}
GPUS_28K = {"A100-SXM4-40GB": "a100-40gb", "A100-SXM4-80GB": "a100", "H100": "h100", "H200": "h200"}
DEPLOYMENTS = (
    ("vllm", "llama-3.1-70b", "h100", "fp8", 4, 1, 1),
    ("sglang", "qwen3-32b", "h100", "bf16", 4, 1, 1),
    ("sglang", "deepseek-r1", "h200", "fp8", 8, 1, 1),
    ("trtllm", "gpt-oss-120b", "h200", "fp4", 2, 1, 1),
)


def print_errors(title: str, rows: Iterable[tuple[str, Floats]]) -> None:
    """Print the errors of each named array of predicted / measured, a column for each time."""
    print(f"\n| {title} | Rows | TTFT median | mean | Time per token median | mean |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, ratios in rows:
        cells = [f"{f(np.abs(r - 1)):.1%}" for r in ratios.T for f in (np.median, np.mean)]
        print(f"| {name} | {len(ratios)} | {' | '.join([*cells, '', ''][:4])} |", flush=True)


def calibrate_on_rows(
    rows: pd.DataFrame, *inputs: Path, settings: dict[str, Any]
) -> CalibrateResult:
    with tempfile.TemporaryDirectory() as directory:
        rows.to_csv(table := Path(directory, "measured.csv"), index=False)
        return sim.calibrate(table, *inputs, settings=settings)


def compute_spark_ratios(calibrate: bool) -> Floats:
    """Send each warm request's prompt twice, so that the simulator finds the hit by itself."""
    rows = pd.read_csv(DATA / "single_request" / "spark_qwen38_27b_cold_warm.csv")
    cold, warm = rows[rows.state == "cold"], rows[rows.state != "cold"]
    fleet = load(
        calibrate_on_rows(cold, settings=SPARK).settings if calibrate else {}, settings=SPARK
    ).settings
    twice = {"arrivals": {"at": [0, 600]}, "prompt": ["text"], "output_tokens": 1}
    cases = (
        load(fleet | {"parts": {"text": {"tokens": tokens}}, "traffic": {"twice": twice}})
        for tokens in warm.prompt_tokens.tolist()
    )
    simulated_s = np.array([compute_ttft_s(serve_case(case).outcome)[1] for case in cases])
    return (simulated_s / (warm.ttft_ms.to_numpy() / 1000))[:, None]


def compute_run_ratios(name: str, calibrate: bool) -> Floats:
    """Return the second half of a load test, calibrated on the first half or not at all."""
    directory = DATA / "per_request" / name
    server = json.loads((directory / "settings.json").read_text())
    blocks, trace = server["num_blocks"], directory / "trace.jsonl"
    settings = {
        "trace.block_tokens": server["trace_block_size"],
        "fleet.model": "llama-3.1-8b",
        "fleet.gpu": RUNS[name],
        "fleet.block_tokens": server["block_size"],
        "fleet.pool_tokens": blocks and (blocks - 1) * server["block_size"],
        "fleet.batch_tokens": server["max_num_batched_tokens"],
        "fleet.max_running": server["max_num_seqs"],
    }
    rows = pd.read_csv(directory / "measured.csv")
    half, seen = len(rows) // 2, rows.copy()
    seen.loc[half:, ["first_token_s", "last_token_s"]] = np.nan
    fitted = calibrate_on_rows(seen, trace, settings=settings).settings if calibrate else {}
    outcome = serve_case(load(fitted, trace, settings=settings)).outcome
    first = compute_ttft_s(outcome) / (rows.first_token_s - rows.arrival_s)
    each = (outcome.finish_s - outcome.first_token_s) / (rows.last_token_s - rows.first_token_s)
    return np.column_stack([first, each])[half:]


def iter_hardware_ratios(calibrate: bool) -> Iterator[tuple[str, Floats]]:
    yield "DGX Spark, warm requests", compute_spark_ratios(calibrate)
    for name, gpu in RUNS.items():
        yield f"{gpu}, last 150 requests", compute_run_ratios(name, calibrate)


def report_calibrated() -> None:
    print_errors(
        "Calibrated on the cold or the first 150 requests", iter_hardware_ratios(calibrate=True)
    )


def report_concurrency() -> None:
    def calibrate_deployment(*values: Any) -> tuple[str, Floats]:
        rows = read_table().groupby(FLEET_KEYS).get_group(values)
        fleet = dict(zip(FLEET_KEYS, values, strict=True))
        fleet["kv_precision"] = get_kv_precision(rows.iloc[0])
        result = calibrate_on_rows(rows, settings={"fleet": fleet})
        [file] = result.measurements
        return f"{values[0]}, {result.hardware}", file.held_out_s / file.measured_s

    print_errors(
        "Calibrated on three quarters of the points",
        (calibrate_deployment(*each) for each in DEPLOYMENTS),
    )


def report_other_sources() -> None:
    rows, ratios = pd.read_csv(DATA / "single_request" / "llama8b_28k.csv"), []
    for name, gpu in GPUS_28K.items():
        for row in rows[rows.gpu.str.contains(name)].itertuples():
            lone = {"arrivals": {"at": [0]}, "message_tokens": row.nominal_median_prompt_tokens}
            case = load({"traffic": {"lone": lone}, "fleet": {"model": "llama-3.1-8b", "gpu": gpu}})
            ratios.append([serve_case(case).ttft_s.mean / (row.ttft_p50_ms / 1000)])
    long_prompts = ("28k-token prompts, A100 to H200", np.array(ratios))
    print_errors(
        "Catalog alone, other sources", [long_prompts, *iter_hardware_ratios(calibrate=False)]
    )


def report_clients() -> None:
    """Compare models of the clients on every tenth row, with the shipped constants."""
    sample = read_table()[::10]
    models: dict[str, dict[str, Any]] = {
        "default": {},
        "`stagger = false`": {"stagger": False},
        "lengths from 80% to 100%": {"min_share": 0.8},
    }
    rows = []
    for (has_exact_lengths, engine), table in sample.groupby(["has_exact_lengths", "engine"]):
        source = "exact lengths" if has_exact_lengths else "varied lengths"
        for name, options in models.items():
            simulated_s = np.array([simulate_row(row, **options) for row in table.itertuples()])
            rows.append((f"{source}, {engine}: {name}", simulated_s / get_measured_s(table)))
    print_errors("Models of the clients (fitted rows)", rows)


def report_catalog() -> None:
    table = read_table()
    fit = CatalogFit(table)
    print(f"\nFitted to all rows: {fit.fit_constants(np.ones(len(table), bool))}", flush=True)
    by_pair = {pair: fit.fit_constants((table.pair != pair).to_numpy()) for pair in {*table.pair}}
    default_s, matched_s = np.zeros((2, len(table), 2))
    for index, row in enumerate(table.itertuples()):
        step = by_pair[str(row.pair)].estimate_row_step(row)
        default_s[index] = matched_s[index] = simulate_row(row, step)
        if row.is_lockstep:
            matched_s[index] = simulate_row(row, step, stagger=False)
    groups = {"All": table.pair.notna()} | {name: table.engine == name for name in ENGINES}
    groups["Models that did not choose the form"] = ~table.model.isin(DEVELOPMENT_MODELS)
    ratios = default_s / get_measured_s(table)
    print_errors(
        "Pair left out, default settings", ((name, ratios[rows]) for name, rows in groups.items())
    )
    ratios = matched_s / get_measured_s(table)
    groups |= {pair: table.pair == pair for pair in sorted(by_pair)}
    title = "Pair left out, `stagger = false` for SGLang with exact lengths"
    print_errors(title, ((name, ratios[rows]) for name, rows in groups.items()))
    for engine in ENGINES:
        ranges = np.quantile(1 / ratios[groups[engine]], [0.1, 0.9], axis=0).T.round(2).tolist()
        print(f"{engine}: 10th and 90th percentiles of measured / predicted: {ranges}")


if __name__ == "__main__":
    reports = (
        report_calibrated,
        report_concurrency,
        report_other_sources,
        report_clients,
        report_catalog,
    )
    parts = {report.__name__.removeprefix("report_"): report for report in reports}
    for name in sys.argv[1:] or parts:
        parts[name]()
