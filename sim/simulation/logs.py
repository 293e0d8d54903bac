"""Checks on the replay of a usage log: its error, and the bounds from censored invalidations."""

from dataclasses import dataclass, replace

from sim.notes import Note
from sim.outcome.billing import Cost
from sim.simulation.case import Case
from sim.simulation.replay import Replay, compute_logged_bill, replay_case
from sim.workload.censoring import Interpretation
from sim.workload.time_range import select_time_range
from sim.workload.workload import Workload

_NOTABLE_SHARE = 0.01


@dataclass(frozen=True, kw_only=True)
class ReplayCheck:
    """The log's own figures, and how well the simulation repeats them. Errors are signed shares."""

    hit_rate: float
    cost_usd: Cost
    replay_usd: float
    """The logged policy, with the invalidations that the log shows. This checks the accounting."""
    replay_error: float
    blind_usd: float
    """The same from times and sizes, and only the first read of each chain: a prediction."""
    blind_error: float
    outside_warmth_usd: float
    """What was saved by reads that the logged requests cannot explain."""
    hidden_gaps: int
    hidden_token_share: float

    @property
    def notes(self) -> tuple[str, ...]:
        if self.outside_warmth_usd < _NOTABLE_SHARE * self.cost_usd.total:
            return ()
        return (Note("simulation.external_reads", saved_usd=self.outside_warmth_usd),)


def check_replay(case: Case, replayed: Replay | None = None) -> ReplayCheck | None:
    """Return None unless the traffic is a log that reports its reads.

    `replayed` is the replay of `case`, if the caller has it.
    """
    if case.workload.logged is None:
        return None
    given, case = case, case.remove_what_ifs()
    workload, censored = case.workload, case.workload.censored
    assert workload.logged is not None

    def compute_cost_usd(variant: Workload) -> float:
        return replay_case(case.replace_workload(variant)).bill.cost.total

    if replayed is None or case.scenario != given.scenario:
        replayed = replay_case(case)
    replay_usd = without_external_usd = replayed.bill.cost.total
    del replayed
    cost, external = compute_logged_bill(case).cost, workload.external_cache
    if external is not None and external.to_tokens.any():
        without_external_usd = compute_cost_usd(replace(workload, external_cache=None))
    # Request bodies give their own prefixes, so only their external cache depends on reads.
    blind_usd = without_external_usd
    if censored:
        blind = censored.build_workload(Interpretation.WITHOUT_READS)
        if case.scenario.log.list_given("since", "until"):
            blind = select_time_range(blind, case.scenario.log)
        blind_usd = compute_cost_usd(blind)
    return ReplayCheck(
        hit_rate=float(workload.logged.read_tokens.sum() / workload.requests.prompt_tokens.sum()),
        cost_usd=cost,
        replay_usd=replay_usd,
        replay_error=replay_usd / cost.total - 1 if cost.total else 0.0,
        blind_usd=blind_usd,
        blind_error=blind_usd / cost.total - 1 if cost.total else 0.0,
        outside_warmth_usd=without_external_usd - replay_usd,
        hidden_gaps=censored.gap_count if censored else 0,
        hidden_token_share=censored.token_share if censored else 0.0,
    )


def build_bound_cases(case: Case) -> tuple[Case, Case] | None:
    """Return the case as if the prompt had changed in all censored gaps, and as if in none."""
    censored = case.workload.censored
    if censored is None or not censored.gap_count:
        return None

    def build_case(interpretation: Interpretation) -> Case:
        return case.replace_workload(case.prepare_workload(censored.build_workload(interpretation)))

    none_invalidated = case
    if censored.has_invalidations:
        none_invalidated = build_case(Interpretation.NONE_INVALIDATED)
    return build_case(Interpretation.ALL_INVALIDATED), none_invalidated
