"""The steps that apply a decision: for each provider and project, and in Claude Code."""

from collections.abc import Sequence
from dataclasses import replace

from sim.catalog.providers import ModelEndpoint
from sim.notes import Note
from sim.readers.calls import MAIN, SUB_AGENT
from sim.studies.advise.agents import CLAUDE_CODE, list_coding_agents
from sim.studies.advise.decision import PartitionAdvice, PolicyDecision
from sim.studies.advise.descriptions import describe_selector
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.ping_margin import describe_safer_pings
from sim.studies.advise.policies import PolicyPlan
from sim.studies.advise.request_settings import RequestStep, iter_plan_steps

_CLAUDE_CODE_KEYS = {MAIN: "promptCacheTtl", SUB_AGENT: "subagentPromptCacheTtl"}


def build_instructions(decision: PolicyDecision) -> list[RequestStep]:
    evaluator, best, advice = decision.ranking.evaluator, decision.best, decision.by_partition
    overrides = tuple(each for each in best.plan.overrides if not each.selector.tenant)
    plan = replace(best.plan, overrides=overrides)
    # Claude Code's own settings follow the best TTLs, which alone may differ by project.
    has_project_ttls = _is_claude_code(evaluator.endpoints, evaluator) and any(
        each.selector.project for each in decision.best_by_ttl_alone.plan.overrides
    )
    has_models = any(each.partition.provider.model for each in advice)
    if advice and (overrides or has_project_ttls or has_models):
        steps = _build_partition_steps(advice, evaluator, best is not evaluator.current)
    else:
        is_ttl_alone = plan.is_ttl_alone(evaluator.current_plan)
        ttl_alone = plan if is_ttl_alone else decision.best_by_ttl_alone.plan
        steps = _build_steps(plan, ttl_alone, evaluator.endpoints, evaluator)
    for each in best.plan.overrides:
        if each.selector.tenant:
            models = each.selector.model
            endpoints = [e for e in evaluator.endpoints if not models or e.name in models]
            own_steps = iter_plan_steps(plan.apply_to_all(each.choice), endpoints, ())
            scope = describe_selector(each.selector)
            steps += [RequestStep(Note("request.exception", scope=scope)), *own_steps]
    margin = describe_safer_pings(evaluator, best)
    return [*steps, RequestStep(margin)] if margin else steps


def _is_claude_code(endpoints: Sequence[ModelEndpoint], evaluator: PolicyEvaluator) -> bool:
    return list_coding_agents(evaluator.workload) == [CLAUDE_CODE] and all(
        endpoint.name.startswith("claude") for endpoint in endpoints
    )


def _build_steps(
    plan: PolicyPlan,
    ttl_alone: PolicyPlan,
    endpoints: Sequence[ModelEndpoint],
    evaluator: PolicyEvaluator,
) -> list[RequestStep]:
    """`ttl_alone` is the best plan that needs only a TTL setting, which Claude Code has."""
    steps = list(iter_plan_steps(plan, endpoints, evaluator.prefix_parts))
    if not _is_claude_code(endpoints, evaluator):
        return steps
    cached = [(kind, policy) for kind, policy in ttl_alone.by_traffic if policy.ttl_s]
    # Auxiliary calls, such as for titles, have no setting.
    keys = {kind: key for kind, _ in plan.by_traffic if (key := _CLAUDE_CODE_KEYS.get(kind))}
    ttls = {keys[kind]: policy.table["ttl"] for kind, policy in cached if kind in keys}
    if plan == ttl_alone and ttls and len(ttls) == len(keys):
        return [RequestStep(Note("request.claude_code"), ttls)]
    settings = [RequestStep(Note("request.claude_code_ttls"), ttls)] if ttls else []
    return [*settings, RequestStep(Note("request.proxy")), *steps]


def _build_partition_steps(
    advice: Sequence[PartitionAdvice], evaluator: PolicyEvaluator, has_changes: bool
) -> list[RequestStep]:
    """Group the partitions by provider and policy. With `has_changes`, omit unchanged policies."""
    groups: dict[tuple[object, str | None], list[PartitionAdvice]] = {}
    for each in advice:
        is_unchanged = has_changes and each.best is each.partition.evaluator.current
        plans = [each.best.plan]
        if _is_claude_code(each.partition.evaluator.endpoints, evaluator):
            plans.append(each.best_by_ttl_alone.plan)
        settings = None if is_unchanged else repr([plan.settings for plan in plans])
        groups.setdefault((each.partition.provider, settings), []).append(each)
    steps = list[RequestStep]()
    for (_, settings), group in groups.items():
        selector = group[0].partition.provider
        if len(group) < sum(each.partition.provider == selector for each in advice):
            projects = tuple(name for each in group for name in each.partition.projects)
            selector = replace(selector, project=projects)
        kind = "request.scope" if settings else "request.unchanged"
        steps.append(RequestStep(Note(kind, scope=describe_selector(selector))))
        if settings:
            endpoints = {e.name: e for each in group for e in each.partition.evaluator.endpoints}
            plan = _merge_plans([each.best.plan for each in group])
            ttl_alone = _merge_plans([each.best_by_ttl_alone.plan for each in group])
            steps += _build_steps(plan, ttl_alone, [*endpoints.values()], evaluator)
    return steps


def _merge_plans(plans: Sequence[PolicyPlan]) -> PolicyPlan:
    """Give each kind of traffic its policy in the first of `plans` that has that kind."""
    policies = dict(plans[0].by_traffic)
    for plan in plans:
        policies |= dict(plan.by_traffic) | policies
    return PolicyPlan.from_policies(policies)
