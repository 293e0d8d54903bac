"""The cost of a shorter ping interval, if the cheapest one leaves little time before expiry."""

from dataclasses import replace

from sim.notes import Note
from sim.simulation.evaluator import Infeasible
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.verdict import describe_amount

_SAFE_MARGIN_SHARE, _SAFE_MARGIN_S = 0.1, 30


def describe_safer_pings(evaluator: PolicyEvaluator, best: PolicyEvaluation) -> Note | None:
    """Replay the first policy with an unsafe margin at a safe one, covering the same idle time."""
    for policy in best.plan.all_policies:
        if not (pings := policy.keep_alive):
            continue
        renewals_s = map(evaluator.get_renewal_s, policy.ttls_s)
        ttl_s = min((each for each in renewals_s if each > pings.every_s), default=0.0)
        every_s = round(ttl_s - min(_SAFE_MARGIN_SHARE * ttl_s, _SAFE_MARGIN_S), 3)
        if not 0 < every_s < pings.every_s:
            continue
        min_count, usd_by_count = int(pings.at_most * pings.every_s / every_s), {}
        for count in (min_count, min_count + 1) if min_count else (0,):
            safer = policy.replace_pings(replace(pings, every_s=every_s, at_most=count))
            settings = evaluator.get_settings(best.plan.replace_policy(policy, safer))
            if not isinstance(usd := evaluator.compute_usd(settings), Infeasible):
                usd_by_count[count] = usd
        if usd_by_count:
            count = min(usd_by_count, key=usd_by_count.__getitem__)
            kind = "request.safer_session_pings" if count else "request.safer_prefix_pings"
            return Note(
                "request.ping_margin",
                margin_s=ttl_s - pings.every_s,
                schedule=Note(kind, every_s=every_s, count=count),
                amount=describe_amount(evaluator, max(usd_by_count[count] - best.usd, 0)),
            )
    return None
