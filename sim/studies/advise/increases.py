"""The routes, projects and tenants whose bills the advice would raise."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.ranking import NEGLIGIBLE_SHARE


@dataclass(frozen=True)
class BillIncrease:
    """Dollars are for a month, or for all the traffic if that is too short to project."""

    by: Literal["traffic", "project", "tenant"]
    name: str
    increase_usd: float
    share: float


def list_bill_increases(evaluator: PolicyEvaluator, best: PolicyEvaluation) -> list[BillIncrease]:
    """Return the increases, the largest first."""
    workload, requests = evaluator.workload, evaluator.workload.requests
    current_row_usd, best_row_usd = evaluator.current.row_usd, best.row_usd
    increases = []
    for by, codes, names in (
        ("traffic", requests.traffic, workload.traffic_names),
        ("project", requests.project, workload.project_names),
        ("tenant", requests.tenant, workload.tenant_names),
    ):
        current_usd = np.bincount(codes, current_row_usd)
        change_usd = np.bincount(codes, best_row_usd) - current_usd
        increases += [
            BillIncrease(
                by,  # type: ignore[arg-type]
                names[int(code)] if names else str(code),
                float(change_usd[code]),
                float(change_usd[code] / current_usd[code]),
            )
            for code in np.flatnonzero(
                (change_usd > NEGLIGIBLE_SHARE * current_usd) & (current_usd > 0)
            )
        ]
    return sorted(increases, key=lambda each: -each.increase_usd)
