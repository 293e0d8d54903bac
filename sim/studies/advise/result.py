"""What `advise` returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

lazy import pandas as pd

from sim.notes import Note
from sim.outcome.billing import Cost
from sim.outcome.summary import Percentiles
from sim.simulation.logs import ReplayCheck
from sim.studies.advise import charts
from sim.studies.advise.bounds import BoundedCost, CostBounds
from sim.studies.advise.break_even import PolicyBreakEven
from sim.studies.advise.clairvoyant import ClairvoyantCost
from sim.studies.advise.evaluation import PolicyEvaluation
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.increases import BillIncrease
from sim.studies.advise.intervals import SavingInterval
from sim.studies.advise.pauses import PauseHistogram
from sim.studies.advise.peaks import PeakRate
from sim.studies.advise.policies import PingPolicy, PolicyBreakpoint, RoutePolicy, SelectedPolicy
from sim.studies.advise.request_settings import RequestStep
from sim.studies.result import Result, exclude_from_json, to_frame
from sim.studies.run import CostRange


@dataclass(frozen=True, kw_only=True)
class PolicySaving:
    """What the best policy saves against the current one."""

    usd: float
    monthly_usd: float
    share: float
    monthly_interval_usd: SavingInterval | None
    """The 95% confidence interval; None if there are too few requests to resample."""
    held_out_usd: float | None
    """For a mix of policies on a log: the cross-validated saving, a month if that is projected."""


@dataclass(frozen=True, kw_only=True)
class PolicyResult:
    name: str
    ttl_s: float
    """Of the last breakpoint, where `by_traffic` and `overrides` do not apply. 0 is no caching."""
    keep_alive: PingPolicy | None
    markers: tuple[PolicyBreakpoint, ...] | None
    """None is the default breakpoints, or a log's own."""
    by_traffic: dict[str, RoutePolicy]
    """The kinds of traffic that have another policy."""
    overrides: tuple[SelectedPolicy, ...]
    """The models, projects and tenants that have another policy. The first match applies."""
    settings: dict[str, Any]
    """The keys to change, as `--set` does; None removes one. Empty for the current policy."""
    cost_usd: Cost
    monthly_usd: float
    hit_rate: float
    pings: int
    returning_ttft_s: Percentiles | None
    """Of the requests that end a pause, if there are any."""
    never_returned_usd: float
    """The pings after each session's last request, and the premium of its cache write."""
    bounds_usd: BoundedCost | None = None
    action: Note = exclude_from_json()
    """The change from the current policy to this one."""
    evaluation: PolicyEvaluation = exclude_from_json()

    @classmethod
    def from_evaluation(
        cls,
        evaluation: PolicyEvaluation,
        evaluator: PolicyEvaluator,
        bounds: BoundedCost | None = None,
    ) -> Self:
        plan, requests = evaluation.plan, evaluator.workload.requests
        prompt_tokens = requests.prompt_tokens.sum(where=~requests.answered)
        ttft_s = evaluation.returning_ttft_s[~requests.answered[evaluator.pauses.returning]]
        return cls(
            name=evaluation.name,
            ttl_s=plan.main.ttl_s,
            keep_alive=plan.main.keep_alive,
            markers=plan.main.markers,
            by_traffic=plan.exceptions,
            overrides=plan.overrides,
            settings=evaluation.settings,
            cost_usd=evaluation.cost,
            monthly_usd=evaluation.monthly_usd,
            hit_rate=float(evaluation.read_tokens.sum() / (prompt_tokens or 1)),
            pings=evaluation.pings,
            returning_ttft_s=Percentiles.from_values(ttft_s) if len(ttft_s) else None,
            never_returned_usd=evaluation.never_returned_usd,
            bounds_usd=bounds,
            action=evaluator.describe_change(evaluation),
            evaluation=evaluation,
        )


@dataclass(frozen=True)
class PeakComparison:
    current: list[PeakRate]
    best: list[PeakRate]


@dataclass(frozen=True, kw_only=True)
class AdviseResult(Result):
    verdict: Note
    decided: bool
    """False if a log cannot tell which policy is best. `best` then saves under both bounds."""
    current: PolicyResult
    best: PolicyResult
    """The current policy, or one that costs less."""
    best_by_ttl_alone: PolicyResult
    """The best policy that needs neither pings nor other breakpoints."""
    policies: list[PolicyResult]
    """The cheapest first. `best` is the simplest that no other is significantly cheaper than."""
    also_tried: list[PolicyResult]
    """Other breakpoints, minimum prompt sizes and mixes, which save too little or nothing."""
    ties: list[str]
    """The policies whose cost does not differ significantly from that of `best`."""
    saving: PolicySaving
    increases: list[BillIncrease]
    """The routes, projects and tenants whose bills `best` raises."""
    break_evens: list[PolicyBreakEven]
    risks: list[Note]
    """What would reverse the verdict, and how far it can be trusted."""
    clairvoyant: ClairvoyantCost | None
    """None only in a preview."""
    range: CostRange | None
    """The cost range of `best` on a best-effort cache."""
    request_settings: list[RequestStep]
    peaks: PeakComparison
    requests: int
    span_s: float
    too_short_for_a_month: bool
    price_date: str
    logged: ReplayCheck | None
    evaluator: PolicyEvaluator = exclude_from_json()
    bounds: CostBounds | None = exclude_from_json()
    charted: list[PolicyEvaluation] = exclude_from_json()

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each policy."""
        table = to_frame(self.policies)
        nested = table.columns.str.match(r"(settings|by_traffic|overrides|markers)\b|keep_alive$")
        return table.loc[:, ~nested].dropna(axis="columns", how="all")

    @cached_property
    def pauses(self) -> PauseHistogram:
        return self.evaluator.pauses.build_histogram(self.marked_ttls_s)

    @property
    def marked_ttls_s(self) -> list[float]:
        return [] if self.evaluator.is_named else self.evaluator.ttls_s

    @cached_property
    def by_ping_count(self) -> list[charts.CostCurve]:
        """The bill against `at_most`, replayed when first asked for."""
        return charts.sweep_ping_counts(self.evaluator, [p.evaluation.plan for p in self.policies])

    @cached_property
    def by_traffic(self) -> list[charts.CostCurve]:
        """The cost of 1,000 requests against requests an hour, replayed when first asked for."""
        return charts.sweep_request_rates(self.evaluator, self.charted)
