"""Cost curves for charts. They take many more replays than the verdict."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from sim import progress
from sim.errors import InputError
from sim.simulation.evaluator import Evaluator, require_feasible
from sim.studies.advise.descriptions import describe_policy
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator, compute_monthly_usd
from sim.studies.advise.policies import PolicyPlan
from sim.studies.advise.variations import sample_sessions
from sim.workload.projection import project_monthly

_PING_POINTS, _MIN_PING_RANGE = 13, 8
_TRAFFIC_FACTORS = np.geomspace(1 / 1000, 10, 9)
_MAX_CURVES, _SAMPLE_REQUESTS = 4, 8000


@dataclass(frozen=True)
class CostCurve:
    name: str
    x_values: list[float]
    usd: list[float]


def sweep_ping_counts(evaluator: PolicyEvaluator, plans: Sequence[PolicyPlan]) -> list[CostCurve]:
    """Vary `at_most` of the first pinging policy of each TTL, applied to all traffic."""
    pinging = {
        plan.main.ttl_s: (plan.main, pings)
        for plan in reversed(plans)
        if (pings := plan.main.keep_alive) and pings.at_most
    }
    own_counts = [pings.at_most for _, pings in pinging.values()]
    max_count = max([_MIN_PING_RANGE, *(round(1.5 * count) for count in own_counts)])
    grid = np.linspace(0, max_count, _PING_POINTS).round().astype(int).tolist()
    counts, current, curves = sorted({*grid, *own_counts}), evaluator.current_plan, []
    for _, (policy, pings) in sorted(pinging.items()):
        varied = [replace(pings, at_most=n, min_tokens=pings.min_tokens * (n > 0)) for n in counts]
        settings = [
            evaluator.get_settings(current.apply_to_all(policy.replace_pings(each)))
            for each in varied
        ]
        costs = Evaluator(evaluator.case, "Replaying ping counts").evaluate_each(
            evaluator.cost_function, settings
        )
        name = describe_policy(policy.replace_pings(None), current.main, evaluator.is_ttl_assumed)
        curves.append(CostCurve(name, counts, list(map(require_feasible, costs))))
    return curves


def sweep_request_rates(
    evaluator: PolicyEvaluator, evaluations: Sequence[PolicyEvaluation]
) -> list[CostCurve]:
    """Vary the session arrival rate, under the first few of `evaluations` and no caching."""
    uncached = [each for each in evaluator.evaluations if not each.plan.main.ttl_s][:1]
    cached = [each for each in dict.fromkeys(evaluations) if each not in uncached]
    curves = {each: CostCurve(each.name, [], []) for each in cached[: _MAX_CURVES - 1] + uncached}
    sample = sample_sessions(evaluator.case, _SAMPLE_REQUESTS)
    for index, factor in enumerate(_TRAFFIC_FACTORS.tolist()):
        stage = progress.report_stage("Replaying request rates", index / len(_TRAFFIC_FACTORS))
        with stage, suppress(InputError):  # The scaled traffic exceeds a limit.
            case = sample.scale_request_rate(factor)
            request_count = project_monthly(case.workload, ~case.workload.requests.is_iteration)
            for evaluation, curve in curves.items():
                monthly_usd = Evaluator(case).require(compute_monthly_usd, evaluation.settings)
                curve.usd.append(monthly_usd / request_count * 1000)
                curve.x_values.append(evaluator.requests_per_hour * factor)
    return list(curves.values())
