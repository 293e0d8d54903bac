"""The summary of one policy's replay, which is all that the search and the ranking keep."""

from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

import numpy as np

from sim.notes import Note
from sim.outcome.billing import Cost
from sim.outcome.price_schedule import PriceSchedule
from sim.scenario.traffic import SHARED
from sim.simulation.replay import Replay
from sim.studies.advise.pauses import SessionPauses
from sim.studies.advise.policies import PolicyPlan
from sim.workload.columns import Floats, Ints, Longs
from sim.workload.projection import project_monthly
from sim.workload.workload import Workload


@dataclass(frozen=True, eq=False)
class PolicyEvaluation:
    """A policy and the summary of its replay.

    Dollars are for the comparison period: a month, or all the traffic if that is too short to
    project. The exceptions are `cost`, `monthly_usd` and `never_returned_usd`.
    """

    plan: PolicyPlan
    name: Note
    settings: dict[str, Any]
    cost: Cost
    """Of all the replayed requests."""
    monthly_usd: float
    period_cost: Cost
    pings: int
    all_reads_usd: float
    """The cache reads of requests and of pings."""
    request_usd: Floats
    ping_usd: Floats
    usd_by_traffic: Floats
    read_tokens: Ints
    cached_tokens: Ints
    """The length of each prompt's cached prefix after its request."""
    returning_ttft_s: Floats
    never_returned_usd: float
    """The pings after each session's last request, and the premium of its cache write."""
    period_never_returned_usd: float
    rates: RequestRates

    @property
    def phrase(self) -> Note:
        """The name, with its article if it takes one."""
        has_article = self.plan.main.ttl_s or self.name.kind.startswith("advise.mix")
        return Note("advise.definite", name=self.name) if has_article else self.name

    @property
    def usd(self) -> float:
        return self.period_cost.total

    @property
    def row_usd(self) -> Floats:
        return self.request_usd + self.ping_usd


@dataclass(frozen=True)
class RequestRates:
    """Each request's rates in USD per token."""

    plain: Floats
    read: Floats
    ping_output_usd: Floats
    write: dict[float, Floats] = field(default_factory=dict)
    """By TTL, like `storage`. A TTL is added when it is first replayed."""
    storage: dict[float, Floats] = field(default_factory=dict)

    def add_ttls(self, schedule: PriceSchedule) -> None:
        for known, columns in (
            (self.write, schedule.rates.write),
            (self.storage, schedule.rates.storage),
        ):
            for ttl_s, rate in zip(schedule.ttls_s, columns.T, strict=True):
                known.setdefault(ttl_s, np.broadcast_to(rate, len(self.plain)))

    def compute_ping_usd(self, rows: np.ndarray, tokens: Ints, cached_tokens: Ints) -> Floats:
        """Return the cost of a ping that reads `cached_tokens` of its `tokens`."""
        unread = (tokens - cached_tokens) * self.plain[rows]
        return np.asarray(cached_tokens * self.read[rows] + unread + self.ping_output_usd[rows])


@dataclass(frozen=True)
class ReplaySummarizer:
    """What the summaries of all policies on one workload have in common."""

    workload: Workload
    weights: Floats
    pauses: SessionPauses
    rates: RequestRates
    has_breakpoints: bool

    def summarize_replay(
        self, plan: PolicyPlan, name: Note, settings: dict[str, Any], replayed: Replay
    ) -> PolicyEvaluation:
        self.rates.add_ttls(replayed.price_schedule)
        requests, outcome = self.workload.requests, replayed.outcome
        usage, pings = outcome.usage, outcome.pings
        parts = dict(replayed.bill.iter_cost_parts())
        cost = Cost(**{part: float(usd.sum()) for part, usd in parts.items()})
        lookups_usd = replayed.bill.lookups_usd
        weights, is_monthly = self.weights, self.workload.can_project_month
        period_cost = Cost(
            **{part: float(usd @ weights) for part, usd in parts.items()},
            lookups=replayed.monthly_lookups_usd if is_monthly else lookups_usd,
        )
        ping_usd = parts.pop("pings", np.broadcast_to(0.0, len(requests)))
        request_usd = reduce(np.add, parts.values())
        row_usd = request_usd + ping_usd
        ping_read_usd = (
            pings.read_tokens * replayed.price_schedule.ping_rates.read if pings else 0.0
        )
        written, kind_count = usage.all_written_tokens, len(self.workload.traffic_names)
        returning, last = self.pauses.returning, np.flatnonzero(self.pauses.never_returned)
        # A write of the shared prefix serves other sessions, so it is excluded.
        own_tokens = (
            usage.read_tokens[last] + written[last] - self.workload.boundaries[SHARED].tokens[last]
        )
        premium = parts["write"][last] / np.maximum(written[last], 1) - self.rates.plain[last]
        never_returned_usd = np.clip(own_tokens, 0, written[last]) * premium
        never_returned_usd += ping_usd[last] * _compute_session_ping_share(replayed, last)
        return PolicyEvaluation(
            plan=plan,
            name=name,
            settings=settings,
            cost=replace(cost, lookups=lookups_usd),
            monthly_usd=project_monthly(self.workload, row_usd) + replayed.monthly_lookups_usd,
            period_cost=period_cost,
            pings=int(pings.calls.sum()) if pings else 0,
            all_reads_usd=period_cost.read + float((ping_read_usd * weights).sum()),
            request_usd=request_usd * weights,
            ping_usd=ping_usd * weights if pings else ping_usd,
            usd_by_traffic=np.bincount(requests.traffic, row_usd * weights, kind_count).astype(
                float
            ),
            read_tokens=usage.read_tokens.astype(np.int32),
            cached_tokens=(
                usage.read_tokens + written if self.has_breakpoints else usage.prompt_tokens
            ).astype(np.int32),
            returning_ttft_s=outcome.first_token_s[returning] - outcome.sent_s[returning],
            never_returned_usd=float(never_returned_usd.sum()),
            period_never_returned_usd=float(never_returned_usd @ weights[last]),
            rates=self.rates,
        )


def _compute_session_ping_share(replayed: Replay, last: Longs) -> Floats:
    """Return the share of the ping tokens after the rows `last` that session pings sent."""
    workload, usage = replayed.workload, replayed.outcome.pings
    if workload.pings is None or usage is None:
        return np.zeros(len(last))
    own_tokens = workload.pings.at_most[last] * workload.requests.prompt_tokens[last].astype(float)
    return np.asarray(np.minimum(own_tokens / np.maximum(usage.prompt_tokens[last], 1), 1))


def build_request_rates(replayed: Replay) -> RequestRates:
    rates, model = replayed.price_schedule.rates, replayed.workload.requests.model
    ping_tokens = np.array([each.rules.ping_output_tokens for each in replayed.endpoints])[model]
    plain, read = (np.broadcast_to(rate, len(model)) for rate in (rates.plain, rates.read))
    return RequestRates(plain, read, ping_tokens * rates.output)
