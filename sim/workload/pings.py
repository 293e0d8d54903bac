"""Keep-alive pings: which requests are followed by pings, and how many."""

from collections.abc import Sequence

import numpy as np

from sim import limits
from sim.scenario.keep_alive import KeepAlive
from sim.scenario.traffic import SHARED
from sim.workload.columns import Floats, Ints, Longs, encode_pairs
from sim.workload.policy_function import PING_INTERVAL_SHARE
from sim.workload.workload import NO_INDEX, PingSchedule, Workload, find_next_in_group

REDUCE_PINGS_HINT = "Ping less often, lower at_most, or shorten duration."


def add_pings(
    workload: Workload, keep_alives: Sequence[KeepAlive | None], policy_index: Ints | None = None
) -> Workload:
    """Give each request the entry of `keep_alives` at its `policy_index`, by default the first.

    The keep-alive scheduler knows only the past and `requests.final`.
    """
    chosen = workload.request_policies
    if not (any(keep_alives) or (chosen is not None and chosen.ping_count.any())):
        return workload
    requests = workload.requests
    every_s, at_most, min_tokens, shared = np.array(
        [(k.every, k.at_most, k.min_tokens, k.shared) if k else (1, 0, 0, 0) for k in keep_alives],
        float,
    ).T[:, [0] if policy_index is None or len(keep_alives) == 1 else policy_index]
    if chosen is not None:
        every_s = np.where(chosen.ping_count, PING_INTERVAL_SHARE * chosen.ttl_s, every_s)
        at_most = np.maximum(at_most, chosen.ping_count)
    sent = ~requests.answered & ~requests.is_iteration
    pinged = sent & ~requests.final & (requests.prompt_tokens >= min_tokens)
    shared_every_s = every_s * shared * (sent & (workload.boundaries[SHARED].tokens > 0))
    pings = PingSchedule(
        np.full(len(requests), every_s), (at_most * pinged).astype(np.int32), shared_every_s
    )
    pinging = workload.replace_preserving_order(pings=pings)
    planned = sum(float(counts.sum(dtype=float)) for counts in count_planned_pings(pinging))
    limits.check_limit("pings", planned, "keep_alive", REDUCE_PINGS_HINT)
    return pinging


def count_planned_pings(workload: Workload) -> tuple[Longs, Longs]:
    """Return how many pings follow each request: of its prompt, and of its shared prefix."""
    pings, none = workload.pings, np.zeros(len(workload), np.int64)
    if pings is None:
        return none, none
    prompt_ping_count = np.minimum(
        count_pings_within(compute_session_idle_s(workload), pings.every_s), pings.at_most
    )
    if not pings.shared_every_s.any():
        return prompt_ping_count, none
    pings_shared_prefix = pings.shared_every_s > 0
    every_s = np.where(pings_shared_prefix, pings.shared_every_s, 1)
    return prompt_ping_count, count_pings_within(
        compute_shared_idle_s(workload), every_s
    ) * pings_shared_prefix


def expand_pings(counts: Longs, every_s: Floats) -> tuple[Longs, Floats]:
    """Return for each ping the row that it follows, and how long after that row's start it is."""
    rows = np.repeat(np.arange(len(counts)), counts)
    nth = np.arange(1, len(rows) + 1) - (counts.cumsum() - counts)[rows]
    return rows, nth * every_s[rows]


def count_pings_within(gap_s: Floats, every_s: Floats | float) -> Longs:
    """Count the pings that are due before the gap ends. One due just as it ends is not sent."""
    return np.asarray(np.clip(np.ceil(gap_s / every_s - 1e-9) - 1, 0, 2**40), np.int64)


def compute_session_idle_s(workload: Workload) -> Floats:
    """Return the time from each request's start to that of its session's next, or infinity."""
    requests, following = workload.requests, workload.next_request
    if requests.is_iteration.any():  # The client sees one request, whatever its iterations.
        order = workload.in_time_order
        following = find_next_in_group(order[~requests.is_iteration[order]], requests.session)
    return _compute_time_until(workload, following, np.inf)


def compute_shared_idle_s(workload: Workload) -> Floats:
    """Return the time until each request's shared prefix is next used, or the traffic ends."""
    following = find_next_in_group(workload.in_time_order, index_shared_prefixes(workload))
    weight, span_s = workload.requests.projection_weight, workload.span_s
    if workload.source.kind == "scenario":
        # A kind of traffic with a weight above 1 was generated for that much less time.
        return _compute_time_until(workload, following, span_s / np.maximum(weight, 1))
    idle_s = _compute_time_until(workload, following, span_s)
    # A gap longer than the time that a log covers ends at an outlier row, and is not idle time.
    return np.where(idle_s * weight.max() > span_s, 0.0, idle_s)


def index_shared_prefixes(workload: Workload) -> Ints:
    """Return an index for each shared prefix that has its own keep-alive scheduler."""
    requests, tokens = workload.requests, workload.boundaries[SHARED].tokens
    # A scenario's client knows that a new clock or deploy has replaced the prefix that it pinged.
    start = requests.traffic
    if workload.source.kind != "scenario":
        start = workload.prefix_tree.find_owner_segment(requests.segment_id, tokens)
    group = encode_pairs(encode_pairs(start, requests.model), requests.tenant * workload.is_salted)
    group[requests.answered | requests.is_iteration] = NO_INDEX
    return group


def _compute_time_until(workload: Workload, following: Ints, end_s: Floats | float) -> Floats:
    arrival_s = workload.requests.arrival_s
    return np.where(following == NO_INDEX, end_s, arrival_s[following]) - arrival_s
