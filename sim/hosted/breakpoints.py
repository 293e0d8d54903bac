"""Each request's cache breakpoints and their TTLs, from the workload and the caching policy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import numpy as np

from sim.catalog.providers import ModelEndpoint
from sim.errors import InputError, format_suggestion
from sim.notes import Note
from sim.scenario.provider import NO_CACHING, CachePolicy, Marker, Provider
from sim.scenario.traffic import PREVIOUS, PROMPT, SHARED
from sim.scenario.units import serialize_duration
from sim.workload.columns import Flags, Floats, Ints
from sim.workload.policies import AssignedPolicy, assign_policies
from sim.workload.workload import NO_INDEX, Boundary, PriceModifier, Workload

NO_BREAKPOINT, NO_TTL = -2, -1


class _RequestedBreakpoint(NamedTuple):
    """A breakpoint that some requests carry."""

    boundary: Boundary
    ttl_s: Floats | float
    """Zero where it is left out; NaN where it takes the TTL of the breakpoint after it."""


@dataclass
class Breakpoints:
    """A column for each breakpoint that a request may carry, in any order."""

    ttls_s: tuple[float, ...]
    """Ascending."""
    tokens: list[Ints] = field(default_factory=list)
    position: list[Ints] = field(default_factory=list)
    ttl: list[np.ndarray] = field(default_factory=list)
    """An index into `ttls_s`, NO_TTL or NO_MARKER."""
    notes: list[str] = field(default_factory=list)


def assign_breakpoints(
    workload: Workload, endpoints: Sequence[ModelEndpoint], provider: Provider
) -> Breakpoints:
    requests, notes = workload.requests, []
    groups: list[tuple[Flags | slice, list[_RequestedBreakpoint]]] = []
    policies, policy_index = assign_policies(workload, provider)
    for index, assigned in enumerate(policies):
        policy, is_assigned = assigned.policy, policy_index == index
        models = np.flatnonzero(np.bincount(requests.model[is_assigned])).tolist()
        notes += _validate_policy(
            assigned, [endpoints[number] for number in models], endpoints, workload
        )
        for number in models:
            endpoint = endpoints[number]
            rows: Flags | slice = slice(None)
            if len(endpoints) > 1 or len(policies) > 1:
                rows = is_assigned & (requests.model == number)
            keeps_own = policy.ttl and not _can_use_ttl(endpoint, policy.ttl, endpoints)
            taken = policy.model_copy(update={"ttl": None}) if keeps_own else policy
            groups.append((rows, _resolve_breakpoints(workload, taken, endpoint, provider)))

    all_ttls_s = {ttl_s for endpoint in endpoints for ttl_s in endpoint.rules.ttls}
    for _, requested in groups:
        all_ttls_s.update(
            ttl_s
            for breakpoint in requested
            for ttl_s in _list_distinct_ttls(breakpoint.ttl_s)
            if ttl_s > 0
        )
    if len(all_ttls_s) > np.iinfo(np.int8).max:
        raise InputError(
            f"ttl: the traffic asks for {len(all_ttls_s):,} different TTLs. Use fewer."
        )
    breakpoints = Breakpoints(tuple(sorted(all_ttls_s)), notes=notes)
    for rows, requested in groups:
        for column, breakpoint in enumerate(requested):
            _fill_column(breakpoints, column, rows, breakpoint)
    skips_batches = np.array([not endpoint.terms.caches_in_batch for endpoint in endpoints])
    if skips_batches.any():
        is_batch = (requests.price_modifiers & PriceModifier.BATCH.value) != 0
        for ttl in breakpoints.ttl:
            ttl[is_batch & skips_batches[requests.model]] = NO_BREAKPOINT
    return breakpoints


def _can_use_ttl(endpoint: ModelEndpoint, ttl_s: float, endpoints: Sequence[ModelEndpoint]) -> bool:
    """Return whether `ttl_s` applies. One model's TTL option does not change another's assumed
    TTL."""
    if endpoint.ttl_is_assumed and not all(other.ttl_is_assumed for other in endpoints):
        return ttl_s in endpoint.rules.ttls
    return endpoint.can_use_ttl(ttl_s)


def _list_distinct_ttls(ttl_s: Floats | float) -> list[float]:
    values = np.atleast_1d(ttl_s)
    # A log's TTLs come in long runs, so few are left to hash.
    return list(np.unique(np.append(values[:1], values[1:][values[1:] != values[:-1]])).tolist())


def _fill_column(
    breakpoints: Breakpoints, column: int, rows: Flags | slice, breakpoint: _RequestedBreakpoint
) -> None:
    size = len(breakpoint.boundary)
    if column == len(breakpoints.ttl):
        breakpoints.tokens.append(np.zeros(size, np.int32))
        breakpoints.position.append(np.zeros(size, np.int32))
        breakpoints.ttl.append(np.full(size, NO_BREAKPOINT, np.int8))
    ttl_s = breakpoint.ttl_s[rows] if isinstance(breakpoint.ttl_s, np.ndarray) else breakpoint.ttl_s
    index = np.full(np.shape(ttl_s), NO_TTL, np.int8)
    for code, listed_s in (*enumerate(breakpoints.ttls_s), (NO_BREAKPOINT, NO_CACHING)):
        np.copyto(index, code, where=ttl_s == listed_s)
    breakpoints.ttl[column][rows] = index
    breakpoints.tokens[column][rows] = breakpoint.boundary.tokens[rows]
    breakpoints.position[column][rows] = breakpoint.boundary.position[rows]


def _resolve_breakpoints(
    workload: Workload, policy: CachePolicy, endpoint: ModelEndpoint, provider: Provider
) -> list[_RequestedBreakpoint]:
    rules, boundaries = endpoint.rules, workload.boundaries
    if policy.ttl == NO_CACHING:
        return []
    chosen_s = policy.ttl if policy.ttl and endpoint.can_use_ttl(policy.ttl) else None
    listed = _list_explicit_markers(policy)
    if not (workload.source.shows_prefixes or chosen_s or listed):
        return []
    if listed is not None and rules.style in ("markers", "named"):
        requested = []
        for marker in listed:
            ttl_s = marker.ttl if marker.ttl and endpoint.can_use_ttl(marker.ttl) else chosen_s
            requested.append(
                _RequestedBreakpoint(_get_boundary(workload, marker.after), ttl_s or rules.ttls[0])
            )
    elif rules.style == "named":
        return [_RequestedBreakpoint(boundaries[SHARED], chosen_s or rules.ttls[0])]
    elif rules.style == "markers" and workload.logged_breakpoints:
        requested = _resolve_logged_breakpoints(workload, endpoint, chosen_s)
    else:
        ttl = chosen_s or _resolve_logged_ttl_s(workload, endpoint, provider)
        requested = [
            _RequestedBreakpoint(boundaries[SHARED], ttl),
            _RequestedBreakpoint(boundaries[PROMPT], ttl),
        ]
        if rules.style == "units":
            answered = workload.requests.prompt_tokens + workload.requests.kept_tokens
            requested.append(
                _RequestedBreakpoint(Boundary(answered, boundaries[PROMPT].position), ttl)
            )
            if not (workload.pings and workload.pings.shared_every_s.any()):
                del requested[0]  # Unless it is sent alone, it becomes a unit when seen twice.
    if workload.fork is not None and rules.style != "named":
        requested.append(_RequestedBreakpoint(workload.fork, np.nan))
    return requested


def _list_explicit_markers(policy: CachePolicy) -> list[Marker] | None:
    if not policy.automatic:
        return policy.markers
    return [*(policy.markers or ()), Marker(after=PROMPT)]


def _resolve_logged_breakpoints(
    workload: Workload, endpoint: ModelEndpoint, chosen_s: float | None
) -> list[_RequestedBreakpoint]:
    logged = workload.logged_breakpoints
    if chosen_s is None:
        return [
            _RequestedBreakpoint(column, _replace_unsupported_ttls(column.ttl_s, endpoint))
            for column in logged
        ]
    requested = [
        _RequestedBreakpoint(column, np.where(column.ttl_s > 0, chosen_s, 0)) for column in logged
    ]
    unmarked = ~np.any([(column.ttl_s > 0) & (column.tokens > 0) for column in logged], axis=0)
    if unmarked.any():  # A TTL turns caching on.
        ttl_s = np.where(unmarked, chosen_s, NO_CACHING)
        requested += [
            _RequestedBreakpoint(workload.boundaries[name], ttl_s) for name in (SHARED, PROMPT)
        ]
    return requested


def _resolve_logged_ttl_s(
    workload: Workload, endpoint: ModelEndpoint, provider: Provider
) -> Floats | float:
    default_s = endpoint.rules.ttls[0]
    if workload.logged is None:
        return default_s
    ttl_s = _replace_unsupported_ttls(workload.logged.ttl_s, endpoint)
    if endpoint.rules.style == "markers":
        return ttl_s
    # An automatic cache cannot be turned off, nor does it take another provider's TTL.
    if provider.model and any(workload.model_names):
        return default_s
    return np.where(ttl_s == NO_CACHING, default_s, ttl_s)


def _replace_unsupported_ttls(ttl_s: Floats, endpoint: ModelEndpoint) -> Floats:
    """Replace by the provider's default what it does not offer or a log does not state."""
    kept = ~np.isnan(ttl_s) if endpoint.takes_any_ttl else np.isin(ttl_s, [0, *endpoint.rules.ttls])
    return np.where(kept, ttl_s, endpoint.rules.ttls[0])


def _get_boundary(workload: Workload, name: str) -> Boundary:
    if name != PREVIOUS:
        return workload.boundaries[name]
    following, end, segment_id = (
        workload.next_request,
        workload.boundaries[PROMPT],
        workload.requests.segment_id,
    )
    earlier = np.flatnonzero(following != NO_INDEX)
    later = following[earlier]
    common = workload.prefix_tree.count_common_tokens(
        segment_id[earlier], end.tokens[earlier], segment_id[later], end.tokens[later]
    )
    previous = Boundary(np.zeros(len(end), np.int32), np.zeros(len(end), np.int32))
    previous.tokens[later] = np.where(common == end.tokens[earlier], common, 0)
    previous.position[later] = end.position[earlier]
    return previous


def _validate_policy(
    assigned: AssignedPolicy,
    used: Sequence[ModelEndpoint],
    all_endpoints: Sequence[ModelEndpoint],
    workload: Workload,
) -> list[str]:
    """Reject a policy that no model takes. Return notes on `used` models that take part of it."""
    policy, key, notes = assigned.policy, assigned.key, list[str]()
    endpoints = list(compress(all_endpoints, assigned.is_model_selected))
    asked = {f"{key}.ttl": policy.ttl} | {
        f"{key}.markers[{index}].ttl": marker.ttl
        for index, marker in enumerate(policy.markers or (), start=1)
    }
    for where, ttl_s in asked.items():
        unsupported = [
            endpoint
            for endpoint in endpoints
            if ttl_s and not _can_use_ttl(endpoint, ttl_s, all_endpoints)
        ]
        if ttl_s and unsupported:
            name, ttl_text = unsupported[0].name, serialize_duration(ttl_s)
            if len(unsupported) == len(endpoints):
                rules = unsupported[0].rules
                offered = ", ".join(map(serialize_duration, rules.ttls))
                assumed = f" {rules.assumption}" if rules.best_effort else ""
                raise InputError(
                    f'{where}: {name} offers no TTL of {ttl_text}. Give {offered} or "off"; to try '
                    f"one that does not exist, list it in provider.rules.ttls.{assumed}"
                )
            names = [endpoint.name for endpoint in unsupported if endpoint in used]
            notes += [Note("run.unsupported_ttl", model=name, ttl=ttl_text) for name in names[:1]]
    if (markers := _list_explicit_markers(policy)) is not None:
        supported = [
            endpoint for endpoint in endpoints if endpoint.rules.style in ("markers", "named")
        ]
        if not supported:
            raise InputError(
                f"{key}.markers: {endpoints[0].name} caches by itself and takes no markers. "
                "Remove them."
            )
        for endpoint in supported:
            _validate_markers(markers, policy, f"{key}.markers", endpoint, workload)
    return notes


def _validate_markers(
    markers: list[Marker],
    policy: CachePolicy,
    key: str,
    endpoint: ModelEndpoint,
    workload: Workload,
) -> None:
    rules, known = endpoint.rules, [*workload.boundaries, PREVIOUS]
    for marker in markers:
        if marker.after not in known:
            raise InputError(
                f"{key}: these prompts have no boundary {marker.after!r}. "
                f"{format_suggestion(marker.after, known)}"
            )
    if len(markers) > rules.max_markers:
        counting = ", the automatic one included" if policy.automatic else ""
        raise InputError(
            f"{key}: {endpoint.name} takes at most {rules.max_markers} markers{counting}, and "
            f"would refuse {len(markers)}. Remove one."
        )
    if not rules.longest_ttl_first:
        return
    requested = [(m, m.ttl or policy.ttl or rules.ttls[0]) for m in markers]
    for short, short_s in requested:
        for long, long_s in requested:
            if short_s < long_s and endpoint.can_use_ttl(short_s) and endpoint.can_use_ttl(long_s):
                before, after = (_get_boundary(workload, m.after).tokens for m in (short, long))
                if short.after == long.after or ((before > 0) & (before < after)).any():
                    raise InputError(
                        f"{key}: {endpoint.name} refuses a {serialize_duration(short_s)} marker "
                        f"(after {short.after}) that is not behind a {serialize_duration(long_s)} "
                        f"one (after {long.after}). Put the longer TTL first."
                    )
