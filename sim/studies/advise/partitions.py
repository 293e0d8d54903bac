"""Partitions of the traffic that share no cache entries, so that each can have its own policy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.policies import PolicyPlan, RequestSelector, RoutePolicy, SelectedPolicy
from sim.workload.columns import Flags, Floats, Ints, encode_pairs
from sim.workload.policies import index_providers

# Each partition needs a search, and a policy would overfit a few sessions.
_MAX_PROJECT_COUNT, _MIN_SESSION_COUNT = 8, 10
_MIN_T_STATISTIC = 3.0
MAX_SELECTED_NAMES = 1000  # The limit of a selector in `provider.overrides`.


@dataclass(frozen=True)
class TrafficPartition:
    provider: RequestSelector
    """Empty if the traffic has one provider."""
    projects: tuple[str, ...]
    is_default: bool
    """Whether it also covers the provider's projects that no other partition names."""
    evaluator: PolicyEvaluator

    @property
    def selector(self) -> RequestSelector:
        return replace(self.provider, project=() if self.is_default else self.projects)


def split_traffic(evaluator: PolicyEvaluator) -> list[TrafficPartition]:
    """Split by provider, the largest first, and then by project. Return [] if that gives one part.

    Each provider's default partition comes before its others.
    """
    requests, all_endpoints = evaluator.workload.requests, evaluator.current_replay.endpoints
    provider_of_model = index_providers(all_endpoints)
    provider = provider_of_model[requests.model]
    is_priced = np.array([endpoint.is_priced for endpoint in all_endpoints])[requests.model]
    tokens = np.bincount(provider, evaluator.weights * requests.prompt_tokens * is_priced)
    numbers = np.argsort(-tokens, kind="stable")[: np.count_nonzero(tokens)]
    groups = [
        (number, index == 0, projects)
        for number in numbers
        for index, projects in enumerate(
            _group_projects(evaluator, (provider == number) & is_priced)
        )
    ]
    if len(groups) < 2:
        return []
    return [
        TrafficPartition(
            select_provider(evaluator, provider_of_model == number)
            if provider.any()
            else RequestSelector(),
            tuple(evaluator.workload.project_names[project] for project in projects),
            is_default,
            evaluator.take((provider == number) & np.isin(requests.project, projects)),
        )
        for number, is_default, projects in groups
    ]


def combine_plans(
    current: PolicyPlan, partitions: Sequence[TrafficPartition], plans: Sequence[PolicyPlan]
) -> PolicyPlan:
    """Return the plan that gives each partition its own, without redundant overrides."""
    project_overrides, provider_overrides = list[SelectedPolicy](), list[SelectedPolicy]()
    default = plans[0]
    for partition, plan in zip(partitions, plans, strict=True):
        inherited = plans[0] if partition.is_default else default
        overrides = provider_overrides if partition.is_default else project_overrides
        default = plan if partition.is_default else default
        differs = any(inherited.get_policy(kind) != policy for kind, policy in plan.by_traffic)
        overrides += [
            SelectedPolicy(partition.selector.merge(each.selector), each.choice)
            for each in plan.overrides
        ]
        if differs or (inherited.overrides and plan is not inherited):
            overrides += _build_overrides(partition.selector, plan)
    by_traffic = tuple((kind, plans[0].get_policy(kind)) for kind, _ in current.by_traffic)
    return PolicyPlan(by_traffic, (*project_overrides, *provider_overrides))


def _build_overrides(selector: RequestSelector, plan: PolicyPlan) -> Iterator[SelectedPolicy]:
    for kind, policy in plan.exceptions.items():
        yield SelectedPolicy(replace(selector, traffic=(kind,)), policy)
    yield SelectedPolicy(selector, plan.main)


def select_provider(evaluator: PolicyEvaluator, is_selected: Flags) -> RequestSelector:
    endpoints = evaluator.current_replay.endpoints
    own = [endpoint for endpoint, selected in zip(endpoints, is_selected, strict=True) if selected]
    names = tuple(sorted({endpoint.name for endpoint in own}))
    is_ambiguous = sum(endpoint.name in names for endpoint in endpoints) > len(own)
    return RequestSelector(model=names, platform=(own[0].platform,) * is_ambiguous)


def _group_projects(evaluator: PolicyEvaluator, rows: Flags) -> list[Ints]:
    """Return the projects of each partition of `rows`, the default partition first.

    The largest projects stand alone. The others are pooled, by the TTL that they clearly prefer.
    """
    requests = evaluator.workload.requests
    projects = np.unique(requests.project[rows])
    if len(projects) == 1:
        return [projects]
    rows = rows & (evaluator.weights > 0)
    project, project_count = requests.project[rows], len(evaluator.workload.project_names)
    session = encode_pairs(project, requests.session[rows])
    project_of_session = np.zeros(session.max() + 1, np.int32)
    project_of_session[session] = project
    session_count = np.bincount(project_of_session, minlength=project_count)
    tokens = np.bincount(project, (evaluator.weights * requests.prompt_tokens)[rows], project_count)
    by_size = projects[np.argsort(-tokens[projects], kind="stable")]
    largest = by_size[session_count[by_size] >= _MIN_SESSION_COUNT][:_MAX_PROJECT_COUNT]
    pooled = by_size[~np.isin(by_size, largest)]
    groups = [largest[index : index + 1] for index in range(len(largest))]
    if not tokens[pooled].any():
        return [np.append(groups[0], pooled), *groups[1:]]

    evaluations = [
        evaluator.evaluate(evaluator.current_plan.apply_to_all(RoutePolicy(ttl_s)))
        for ttl_s in evaluator.ttls_s
    ]
    costs_usd = [evaluation.row_usd[rows] for evaluation in evaluations]
    is_pooled = np.isin(project, pooled)
    pooled_best = int(np.argmin([usd[is_pooled].sum() for usd in costs_usd]))
    saving = find_clear_savings(costs_usd[pooled_best], costs_usd, project, session)
    saving = np.pad(saving, ((0, 0), (0, project_count - saving.shape[1])))
    preferred = np.where(saving.any(axis=0), saving.argmax(axis=0), pooled_best)
    others = [
        pooled[preferred[pooled] == index][:MAX_SELECTED_NAMES]
        for index in np.unique(preferred[pooled])
        if index != pooled_best
    ]
    default = np.setdiff1d(pooled, np.concatenate([largest, *others]))
    return [default, *others, *groups] if tokens[default].any() else [*others, *groups]


def find_clear_savings(
    baseline_usd: Floats, candidates_usd: Sequence[Floats], group: Ints, session: Ints
) -> Floats:
    """Return each candidate's saving in each group, or zero where a paired t-test of the group's
    sessions does not confirm it. The costs are for each request."""
    unit = encode_pairs(group, session)
    group_of_unit = np.zeros(unit.max() + 1, np.int32)
    group_of_unit[unit] = group
    session_count = np.bincount(group_of_unit)
    saved = np.array([np.bincount(unit, baseline_usd - usd) for usd in candidates_usd])
    saving, square = (
        np.array([np.bincount(group_of_unit, each) for each in values])
        for values in (saved, saved**2)
    )
    variance = (square - saving**2 / session_count.clip(1)).clip(0)
    is_clear = (saving > _MIN_T_STATISTIC * np.sqrt(variance)) & (square > 0)
    return np.asarray(saving * (is_clear & (session_count >= _MIN_SESSION_COUNT)))
