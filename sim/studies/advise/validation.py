"""Cross-validation: a policy is chosen on some sessions of a log, and billed on the others.

The folds share one replay of each policy, since removing sessions would cool the shared prefix.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.workload.columns import Floats, Ints

_FOLD_COUNT = 5


def compute_held_out_savings(
    baseline_usd: Floats, candidates_usd: Iterable[Floats], group: Ints, session: Ints
) -> Floats:
    """Return what each group saves on the baseline if each fold takes the candidate that is
    cheapest in the group's other folds. The costs are for each request."""
    shape = int(group.max()) + 1, _FOLD_COUNT
    cell = group.astype(np.int64) * _FOLD_COUNT + session % _FOLD_COUNT
    # The baseline comes first, so that it wins a tie.
    saved = np.array(
        [
            np.bincount(cell, baseline_usd - usd, shape[0] * shape[1]).reshape(shape)
            for usd in (baseline_usd, *candidates_usd)
        ]
    )
    choice = (saved.sum(axis=2, keepdims=True) - saved).round(12).argmax(axis=0)
    return np.asarray(np.take_along_axis(saved, choice[None], axis=0)[0].sum(axis=1))


def validate_by_traffic(
    evaluator: PolicyEvaluator, baseline: PolicyEvaluation, candidates: Sequence[PolicyEvaluation]
) -> Floats:
    """Return the held-out saving of each of `traffic_names`, if each chooses for itself."""
    requests, kind_count = evaluator.workload.requests, len(evaluator.workload.traffic_names)
    costs_usd = (each.row_usd for each in candidates)
    saved = compute_held_out_savings(
        baseline.row_usd, costs_usd, requests.traffic, requests.session
    )
    return np.pad(saved, (0, kind_count - len(saved)))


def is_overfitted(evaluator: PolicyEvaluator, baseline: PolicyEvaluation) -> bool:
    """Whether a log's own choice of policy costs more than `baseline` on held-out sessions."""
    if evaluator.workload.source.kind != "log":
        return False
    candidates = [each for each in evaluator.evaluations if not each.plan.is_mixed]
    return bool(validate_by_traffic(evaluator, baseline, candidates).sum() < 0)
