"""`plan` against exhaustive simulation and fresh seeds, and the agent week on a fixed pool."""

from itertools import product
from math import inf

import numpy as np

import sim
from sim.simulation.case import Case
from sim.studies.plan.selection import FleetSelection

CHAT = {
    "duration": "30m",
    "parts": {"system": {"tokens": 2000}},
    "traffic": {
        "chat": {
            "arrivals": {"poisson": "40/m"},
            "prompt": ["system"],
            "turns": {"geometric": 4},
            "pause": {"uniform": [5, 60]},
            "message_tokens": {"uniform": [500, 3000]},
            "output_tokens": {"uniform": [20, 100]},
        }
    },
    "fleet": {
        "model": "qwen3-32b",
        "precision": "fp8",
        "kv_precision": "fp8",
        "tensor_parallel": 1,
    },
}
AGENT_WEEK = {
    "duration": "7d",
    "parts": {"system": {"tokens": "15k"}},
    "traffic": {
        "agent": {
            "arrivals": {"poisson": "700/d"},
            "prompt": ["system"],
            "turns": {"geometric": 6},
            "calls_per_turn": {"geometric": 4},
            "pause": {"loguniform": ["2m", "40m"]},
            "tool_pause": {"uniform": ["1s", "5s"]},
            "message_tokens": {"uniform": [200, 3000]},
            "output_tokens": {"uniform": [100, 700]},
        }
    },
    "fleet": {"pool_tokens": "4M"},
}
GRID = {"gpus": ["h100", "h200"], "routers": ["round_robin", "session", "prefix"]}
MOST_REPLICAS, FRESH_SEEDS = 6, range(1000, 1010)


def measure_p95_s(case: Case, settings: dict, judged: np.ndarray) -> tuple[float, float]:
    fleet = sim.run(case, settings=settings).fleet
    waits_s = (fleet.outcome.first_token_s - fleet.outcome.sent_s)[judged]
    worst_s = max(np.percentile(waits_s, 95), fleet.ttft_s.p95)  # The peak, and the whole run.
    return inf if fleet.overloaded else worst_s, fleet.monthly_usd


def compare_with_exhaustive(targets_s=(0.4, 0.5, 0.7, 1.0, 2.0), seeds=(1, 2)) -> str:
    same = 0
    for seed in seeds:
        plan = GRID | {"tiers": "none", "max_replicas": MOST_REPLICAS, "headroom": 0}
        case = sim.load(CHAT, settings={"seed": seed, "plan": plan | {"replications": 1}})
        decisions = [FleetSelection(case.changed({"plan.ttft": s}), 1) for s in targets_s]
        peak = decisions[0].evaluator.peaks.today
        into_s = case.workload.requests.arrival_s - peak.start_s
        judged = (into_s >= 0) & (into_s <= peak.length_s)
        replayed = [
            measure_p95_s(
                case, {"fleet.gpu": gpu, "fleet.router": router, "fleet.replicas": n}, judged
            )
            for gpu, router, n in product(*GRID.values(), range(1, MOST_REPLICAS + 1))
        ]
        for target_s, decision in zip(targets_s, decisions, strict=True):
            least_usd = min((usd for wait_s, usd in replayed if wait_s <= target_s), default=0)
            same += abs(sum(option.monthly_usd for option in decision.options) - least_usd) < 1
    return f"{same} of {len(seeds) * len(targets_s)}"


def check_fresh_seeds(headroom: float, fewer: int, targets_s=(0.5, 0.7, 1.5)) -> str:
    meets = 0
    for target_s in targets_s:
        plan = {"ttft": target_s, "headroom": headroom, "gpus": "h100", "tiers": "none"}
        (chosen,) = FleetSelection(sim.load(CHAT, settings={"plan": plan}), 1).options
        for seed in FRESH_SEEDS:
            changes = {"seed": seed, "fleet.replicas": chosen.replicas - fewer}
            meets += sim.run(CHAT, settings=chosen.settings | changes).fleet.ttft_s.p95 <= target_s
    return f"{meets} of {len(targets_s) * len(FRESH_SEEDS)}"


def measure_scaled_prefill() -> list[str]:
    once, five = (sim.curves(AGENT_WEEK, settings={"scale": n}).fleet for n in (1, 5))
    planned = sim.plan(AGENT_WEEK, settings={"plan.loads": 5}).loads[-1]
    ideal = five.prefill_tokens_per_s / once.prefill_tokens_per_s
    return [f"{multiple:.0f} times" for multiple in (ideal, planned.prefill_multiple)]


if __name__ == "__main__":
    checks = (
        "Grids of 36 fleets on which `plan` finds the exhaustive search's cost",
        "Fresh seeds on which the planned fleet meets its target, without headroom",
        "The same with one replica fewer",
        "The same as planned with the default headroom",
        "Agent week, 4M pool, 5 times the traffic: prefill in an ideal pool, over the week",
        "The same on the planned replica, at the peak",
    )
    fresh = (check_fresh_seeds(*each) for each in ((0, 0), (0, 1), (0.2, 0)))
    figures = (compare_with_exhaustive(), *fresh, *measure_scaled_prefill())
    print("| Check | Result |\n|---|---|")
    for check, figure in zip(checks, figures, strict=True):
        print(f"| {check} | {figure} |")
