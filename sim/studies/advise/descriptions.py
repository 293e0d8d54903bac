"""Notes that name a policy, the requests that it applies to, and the change that leads to it."""

from collections.abc import Sequence
from functools import reduce

from sim.notes import Note
from sim.scenario.traffic import HISTORY, MESSAGE, PREVIOUS, PROMPT, SHARED
from sim.studies.advise.policies import PingPolicy, PolicyPlan, RequestSelector, RoutePolicy
from sim.workload.workload import Workload

_MAX_LISTED_NAMES, _MAX_DESCRIBED_SCOPES = 3, 2
_BOUNDARY_KINDS = {
    SHARED: "advise.shared_prefix",
    PROMPT: "advise.prompt",
    PREVIOUS: "advise.previous_prompt",
    HISTORY: "advise.history",
    MESSAGE: "advise.message",
}


def list_prefix_parts(workload: Workload) -> list[str]:
    """Return the names of the scenario's parts that are in a shared prefix."""
    if workload.source.kind != "scenario":
        return []
    shared_tokens = workload.boundaries[SHARED].tokens
    return [
        name
        for name, boundary in workload.boundaries.items()
        if name not in _BOUNDARY_KINDS
        and (is_used := boundary.tokens > 0).any()
        and (boundary.tokens <= shared_tokens)[is_used].all()
    ]


def describe_boundary(name: str, prefix_parts: Sequence[str] = ()) -> str:
    if name == SHARED and prefix_parts:
        return Note("advise.named_shared_prefix", parts=prefix_parts)
    return Note(_BOUNDARY_KINDS[name]) if name in _BOUNDARY_KINDS else name


def describe_selector(selector: RequestSelector) -> str:
    scopes = [_list_names(n) for n in (selector.traffic, selector.model, selector.platform) if n]
    if projects := [name or Note("advise.unnamed_project") for name in selector.project]:
        kind = "advise.projects" if len(projects) > 1 else "advise.project"
        scopes.insert(0, Note(kind, names=_list_names(projects)))
    if tenants := [name or Note("advise.unnamed_project") for name in selector.tenant]:
        kind = "advise.tenants" if len(tenants) > 1 else "advise.tenant"
        scopes.insert(0, Note(kind, names=_list_names(tenants)))
    if not scopes:
        return Note("advise.all_requests")
    return reduce(lambda scope, target: Note("advise.scope_on", scope=scope, target=target), scopes)


def list_scopes(plan: PolicyPlan) -> list[tuple[str, RoutePolicy]]:
    """Return the requests that each policy of `plan` applies to, in order of precedence."""
    scopes = [(describe_selector(each.selector), each.choice) for each in plan.overrides]
    scopes += [(_list_names(plan.list_kinds(each)), each) for each in plan.policies]
    if not plan.exceptions:
        scopes[-1] = Note("advise.other_requests"), plan.main
    return scopes


def describe_plan(plan: PolicyPlan, current: PolicyPlan, is_ttl_assumed: bool) -> Note:
    """Name `plan`, with its breakpoints and ping interval if they can differ from `current`."""
    name = describe_policy(plan.main, current.main, is_ttl_assumed)
    if not plan.is_mixed:
        return name
    scopes = list_scopes(plan)
    if len(scopes) > _MAX_DESCRIBED_SCOPES:
        choices = Note("advise.ttl_choices" if plan.is_ttl_alone(current) else "advise.any_choices")
        if any(each.selector.tenant for each in plan.overrides):
            return Note("advise.mix_by_tenant", choices=choices)
        if any(each.selector.project for each in plan.overrides):
            return Note("advise.mix_by_project", choices=choices)
        if not plan.overrides:
            return Note("advise.mix_by_traffic", choices=choices)
        return Note(
            "advise.mix_by_route" if plan.exceptions else "advise.mix_by_model", choices=choices
        )
    scope, policy = scopes[0 if plan.overrides else 1]
    before = current.get_policy(next(iter(plan.exceptions), ""))
    other = describe_policy(policy, before, is_ttl_assumed)
    return Note("advise.with_exception", policy=name, scope=scope, other=other)


def describe_policy(policy: RoutePolicy, current: RoutePolicy, is_ttl_assumed: bool) -> Note:
    if not policy.ttl_s:
        return Note("advise.no_caching")
    name = Note("advise.automatic_cache" if is_ttl_assumed else "advise.ttl", ttl_s=policy.ttl_s)
    for ttl_s, after in policy.other_ttls.items():
        name = Note(
            "advise.longer_ttl", policy=name, ttl_s=ttl_s, boundary=describe_boundary(after)
        )
    boundaries = [describe_boundary(each.after) for each in policy.breakpoints]
    if policy.layout != current.layout and policy.breakpoints[-1].after == SHARED:
        name = Note("advise.prefix_only", policy=name)
    elif policy.layout != current.layout:
        name = Note("advise.breakpoints", policy=name, boundaries=boundaries)
    if pings := policy.keep_alive:
        kinds = [_describe_ping_count(pings)] if pings.at_most else []
        is_implied = name.kind == "advise.prefix_only" and not kinds
        kinds += [Note("advise.only_pings" if is_implied else "advise.prefix_pings")] * pings.shared
        name = Note("advise.with_pings", policy=name, pings=kinds)
        if current.keep_alive:
            name = Note("advise.with_ping_interval", policy=name, every_s=pings.every_s)
    return name


def describe_change(
    plan: PolicyPlan, current: PolicyPlan, current_name: Note, prefix_parts: Sequence[str]
) -> Note:
    """Return the imperative clause that turns `current` into `plan`."""
    scopes = list_scopes(plan)
    if len(scopes) > _MAX_DESCRIBED_SCOPES:
        return Note("advise.use_mix", name=describe_plan(plan, current, False))
    had_pings = any(each.keep_alive for each in current.all_policies)
    has_one_ttl = not current.is_mixed and current_name.kind != "advise.mix_as_logged"
    changes = []
    for scope, policy in scopes:
        before = current.get_policy(next(iter(plan.list_kinds(policy)), ""))
        old_s = before.ttl_s if has_one_ttl and len(before.ttls_s) == 1 else None
        change = _describe_caching_change(policy, before, old_s, prefix_parts)
        if current_name.kind == "advise.automatic_cache" and policy.ttl_s:
            change = Note("advise.use_automatic_cache")
        for clause in _list_ping_changes(policy.keep_alive, had_pings):
            change = Note("advise.both", first=change, second=clause)
        changes.append(Note("advise.scoped", scope=scope, change=change) if scopes[1:] else change)
    return Note("advise.changes", changes=changes) if changes[1:] else changes[0]


def _describe_caching_change(
    policy: RoutePolicy, before: RoutePolicy, old_s: float | None, prefix_parts: Sequence[str]
) -> Note:
    """`old_s` is the TTL that `policy` replaces, or None if there are several."""
    ttl_s = policy.ttl_s
    if not ttl_s:
        return Note("advise.leave_off" if old_s == 0 else "advise.turn_off")
    boundaries = [describe_boundary(each.after, prefix_parts) for each in policy.breakpoints]
    if policy.layout != before.layout and [each.after for each in policy.breakpoints] == [SHARED]:
        return Note("advise.cache_prefix_only", boundary=boundaries[-1], ttl_s=ttl_s)
    kinds = {None: "advise.use_ttl", 0: "advise.turn_on", ttl_s: "advise.keep_ttl"}
    change = Note(kinds.get(old_s, "advise.replace_ttl"), ttl_s=ttl_s, old_s=old_s)
    for long_s, after in policy.other_ttls.items():
        boundary = describe_boundary(after, prefix_parts)
        change = Note("advise.use_two_ttls", long_s=long_s, boundary=boundary, ttl_s=ttl_s)
    if policy.layout != before.layout:
        return Note("advise.place_breakpoints", change=change, boundaries=boundaries)
    return change


def _list_ping_changes(pings: PingPolicy | None, had_pings: bool) -> list[Note]:
    if pings is None:
        return [Note("advise.stop_pings")] if had_pings else []
    of_session = Note("advise.send_pings", pings=_describe_ping_count(pings), every_s=pings.every_s)
    of_prefix = Note("advise.send_prefix_pings", every_s=pings.every_s)
    return [of_session] * bool(pings.at_most) + [of_prefix] * pings.shared


def _describe_ping_count(pings: PingPolicy) -> Note:
    kind = "advise.sized_pings" if pings.min_tokens else "advise.pings"
    return Note(kind, count=pings.at_most, min_tokens=pings.min_tokens)


def _list_names(names: Sequence[str]) -> str:
    if len(names) > _MAX_LISTED_NAMES:
        return Note("advise.many_names", names=names[:2], other_count=len(names) - 2)
    return ", ".join(names)
