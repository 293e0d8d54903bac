"""The catalog's error on benchmarks of separate prefill and decode pools.

    python -m benchmarks.accuracy.disaggregated

The step times were fitted to aggregated benchmarks only. The default transfer latency is fitted
here, and each GPU's rows are simulated with the value fitted to the other GPUs. Its form, linear in
the clients, was the best of nine by that same error, which is therefore somewhat optimistic.
"""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.accuracy.closed_loop import DATA, build_workload, get_kv_precision, get_measured_s
from benchmarks.accuracy.latency import print_errors
from sim.fleet import simulate_fleet
from sim.fleet.disaggregation.link import MAX_LATENCY_CLIENTS
from sim.outcome.summary import compute_ttft_s
from sim.scenario.disaggregation import ROLES
from sim.scenario.fleet import Fleet
from sim.simulation.fleet_validation import resolve_fleet_replica
from sim.workload.columns import Floats

POOL_KEYS = ("tensor_parallel", "data_parallel", "expert_parallel", "replicas")
CLIENT_LATENCIES_S = np.arange(0, 0.003, 0.00001)
MAX_FITTED_TOKENS = 1100 * 1024  # Concurrency × output. Larger tests saturate, which hides latency.


def read_table() -> pd.DataFrame:
    return pd.read_csv(DATA / "closed_loop" / "disaggregated.csv")


def simulate_row(row: Any, **changes: Any) -> Floats:
    """Return mean TTFT and TPOT."""
    settings = {key: getattr(row, key) for key in ("engine", "model", "gpu", "precision")}
    settings |= {role: {key: getattr(row, f"{role}_{key}") for key in POOL_KEYS} for role in ROLES}
    fleet = Fleet(**settings | {"kv_precision": get_kv_precision(row)} | changes)
    workload = build_workload(row.concurrency, row.input_tokens, row.output_tokens, 1)
    outcome = simulate_fleet(workload, fleet, resolve_fleet_replica(fleet), 0)
    tpot_s = (outcome.finish_s - outcome.first_token_s) / (workload.requests.output_tokens - 1)
    return np.array([compute_ttft_s(outcome).mean(), tpot_s.mean()])


def fit_client_latency_s(table: pd.DataFrame) -> float:
    """Minimize the mean absolute log error, as if the latency added to `base_ttft_s`."""
    predicted_s = np.outer(CLIENT_LATENCIES_S, table.concurrency) + table.base_ttft_s.to_numpy()
    errors = np.abs(np.log(predicted_s / get_measured_s(table)[:, 0]))
    # Capped, because some rows have seconds of TTFT at a concurrency below 10.
    return float(CLIENT_LATENCIES_S[np.minimum(errors, 0.7).mean(1).argmin()])


def main() -> None:
    table = read_table()
    fitted = table[table.concurrency * table.output_tokens <= MAX_FITTED_TOKENS].copy()
    fitted["base_ttft_s"] = [
        simulate_row(row, kv_transfer={"latency": 0})[0] for row in fitted.itertuples()
    ]
    print(f"Latency for each client, from all GPUs: {fit_client_latency_s(fitted):.5f} s")
    client_s = {gpu: fit_client_latency_s(fitted[fitted.gpu != gpu]) for gpu in table.gpu.unique()}
    latencies_s = table.gpu.map(client_s) * table.concurrency.clip(upper=MAX_LATENCY_CLIENTS)
    ratios = [
        simulate_row(row, kv_transfer={"latency": latency_s})
        for row, latency_s in zip(table.itertuples(), latencies_s, strict=True)
    ] / get_measured_s(table)
    groups = [*table.groupby("gpu").indices.items(), *table.groupby("engine").indices.items()]
    print_errors("GPU left out", [("All", ratios), *((str(k), ratios[rows]) for k, rows in groups)])


if __name__ == "__main__":
    main()
