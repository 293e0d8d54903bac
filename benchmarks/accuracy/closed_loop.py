"""The table of fixed-concurrency benchmarks, simulated and approximated in closed form."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from sim.catalog.deployment import resolve_deployment
from sim.catalog.hardware import find_model
from sim.catalog.replica import resolve_replica
from sim.catalog.step_demand import StepDemand, compute_step_demand
from sim.catalog.step_time import StepTime, count_window_pairs
from sim.fleet import simulate_fleet
from sim.outcome.summary import compute_ttft_s
from sim.scenario.fleet import Fleet
from sim.simulation.case import load
from sim.studies.calibrate.experiments import REQUESTS_PER_CLIENT
from sim.workload.columns import Floats
from sim.workload.workload import Workload

DATA = Path(__file__).parents[3] / "shared" / "data" / "latency"
FLEET_KEYS = [
    *("engine", "model", "gpu", "precision"),
    *("tensor_parallel", "data_parallel", "expert_parallel"),
]


def read_table() -> pd.DataFrame:
    table = pd.read_csv(DATA / "closed_loop" / "aggregated.csv")
    # InferenceMAX draws lengths from 80% to 100% of the nominal ones. The other source's are exact.
    has_exact_lengths = table.source_id.str.match("qwen_|meta_llama_|nvidia_")
    return table.assign(
        pair=table.model + " on " + table.gpu,
        has_exact_lengths=has_exact_lengths,
        # In these rows TTFT grows in proportion to the concurrency, as it does in lockstep.
        is_lockstep=has_exact_lengths & (table.engine == "sglang"),
    )


def get_measured_s(table: pd.DataFrame) -> Floats:
    return np.asarray(table[["ttft_ms", "tpot_ms"]].to_numpy() / 1000)


def get_kv_precision(row: Any) -> str:
    """The tables lack it. These are tuned servers, so assume FP8 beside quantized attention."""
    is_quantized = row.precision != "bf16" and not find_model(row.model).quantizes_experts_only
    return "fp8" if is_quantized else "bf16"


def build_fleet(row: Any, **changes: Any) -> Fleet:
    settings = {key: getattr(row, key) for key in FLEET_KEYS}
    return Fleet(**settings | {"kv_precision": get_kv_precision(row)} | changes)


@cache
def build_workload(
    clients: int, input_tokens: int, output_tokens: int, min_share: float
) -> Workload:
    traffic: dict[str, Any] = {"message_tokens": input_tokens, "output_tokens": output_tokens}
    if min_share < 1:
        traffic = {key: {"uniform": [round(min_share * n), n]} for key, n in traffic.items()}
    traffic |= {"arrivals": {"clients": clients}, "sessions": REQUESTS_PER_CLIENT * clients}
    return load({"fleet": {}, "traffic": {"test": traffic}}).build_sent_workload()


def simulate_row(
    row: Any, step: StepTime | None = None, *, stagger: bool = True, min_share: float = 1
) -> Floats:
    """Return mean TTFT and TPOT, with the catalog's step time unless `step` is given."""
    replica = resolve_replica(fleet := build_fleet(row, stagger=stagger))
    workload = build_workload(row.concurrency, row.input_tokens, row.output_tokens, min_share)
    outcome = simulate_fleet(workload, fleet, replace(replica, step=step or replica.step), 0)
    tpot_s = (outcome.finish_s - outcome.first_token_s) / (workload.requests.output_tokens - 1)
    return np.array([compute_ttft_s(outcome).mean(), tpot_s.mean()])


@dataclass(frozen=True)
class ClosedLoopSurrogate:
    """A closed form of `simulate_row`, for solvers. Each field has an element for each row."""

    demand: StepDemand
    input_tokens: Floats
    output_tokens: Floats
    rank_clients: Floats
    rank_capacity: Floats
    """The requests that fit in a rank's pool."""
    ranks: Floats
    has_mixed_steps: Floats
    is_lockstep: Floats

    @classmethod
    def from_table(cls, table: pd.DataFrame) -> Self:
        fleets = [build_fleet(row) for row in table.itertuples()]
        demands = [compute_step_demand(resolve_deployment(fleet)) for fleet in fleets]
        pool_tokens = np.array([resolve_replica(fleet).pool_tokens for fleet in fleets])
        columns = (
            table.input_tokens,
            table.output_tokens,
            np.maximum(table.concurrency / table.data_parallel, 1),
            np.maximum(pool_tokens / (table.input_tokens + table.output_tokens / 2), 1),
            table.data_parallel,
            table.engine != "sglang",
            table.is_lockstep,
        )
        return cls(StepDemand._make(np.array(demands).T), *(np.array(c, float) for c in columns))

    def predict_s(self, step: StepTime) -> Floats:
        """Return mean TTFT and TPOT. The terms of `step` are arrays."""
        prompt, output, window = self.input_tokens, self.output_tokens, step.window_tokens
        running, context = np.minimum(self.rank_clients, self.rank_capacity), prompt + output / 2
        idle_experts_s = step.experts_s * (1 - step.expert_share) ** running
        request_s = step.token_s + step.request_s + step.decode_context_s * context
        request_s += step.window_decode_s * np.minimum(context, window)
        decode_s = step.base_s + step.experts_s - idle_experts_s + running * request_s
        prompt_s = step.token_s * prompt + step.prefill_context_s * prompt**2 / 2
        prompt_s += step.window_prefill_s * count_window_pairs(0, prompt, window)  # type: ignore[arg-type]
        # What a step with a prefill costs beyond its prompts and the decodes that it carries.
        overhead_s = step.prefill_s + np.where(
            self.has_mixed_steps, idle_experts_s, step.base_s + step.experts_s
        )
        stalls = (running * np.sqrt(self.ranks) - 1) * np.where(self.is_lockstep, 0.5, 0.95)
        tpot_s = decode_s + stalls * (prompt_s + overhead_s * (1 - self.is_lockstep)) / output
        # Simultaneous requests wait for half of the others: in the first round, or in every one.
        waves = np.where(self.is_lockstep, 1, 1 / REQUESTS_PER_CLIENT)
        ttft_s = (
            step.compute_frontend_s(prompt) + overhead_s + (1 + self.has_mixed_steps) * decode_s
        )
        ttft_s += prompt_s * (1 + waves * (running - 1) / 2)
        ttft_s += (self.rank_clients / running - 1) * output * tpot_s
        return np.column_stack([ttft_s, tpot_s])
