"""Simulating hosted providers' prompt caches, one model at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sim import progress
from sim.catalog.providers import ModelEndpoint
from sim.hosted import cache
from sim.hosted.breakpoints import Breakpoints
from sim.hosted.entries import NEVER_EXPIRES_S, build_entry_table
from sim.outcome.outcome import Outcome, Usage
from sim.scenario.distributions import create_rng
from sim.scenario.provider import Provider
from sim.scenario.scenario import Scenario
from sim.scenario.traffic import PROMPT, SHARED
from sim.workload.columns import Codes, Floats, Ints, Longs, to_kernel_ints, to_microseconds
from sim.workload.isolation import isolate_caches
from sim.workload.pings import count_planned_pings, expand_pings
from sim.workload.ttft_fit import select_ttft_fits
from sim.workload.workload import SessionStage, Workload

_CALLS_PER_CHUNK = 1 << 19  # Between chunks, progress is reported and Ctrl-C is handled.


@dataclass(frozen=True)
class HostedOutcome(Outcome):
    stored_tokens: Ints
    """The longest entry that earlier calls stored, to which `miss_reason` refers; at least the
    read."""


def simulate_provider(
    workload: Workload,
    endpoints: Sequence[ModelEndpoint],
    breakpoints: Breakpoints,
    scenario: Scenario,
) -> HostedOutcome:
    """`endpoints` has one for each number in `requests.model`."""
    requests, (prompt_ping_count, shared_ping_count) = (
        workload.requests,
        count_planned_pings(workload),
    )
    read, written, limit, stored_tokens = _simulate_caches(
        workload, endpoints, breakpoints, scenario, prompt_ping_count, shared_ping_count
    )
    pings = None
    if workload.pings is not None:
        count, shared_tokens = (
            prompt_ping_count + shared_ping_count,
            workload.boundaries[SHARED].tokens,
        )
        sent_tokens = prompt_ping_count * requests.prompt_tokens + shared_ping_count * shared_tokens
        output = np.array([endpoint.rules.ping_output_tokens for endpoint in endpoints])[
            requests.model
        ]
        pings = Usage(count.astype(np.int32), sent_tokens, read[1], written[1], count * output)
    usage = build_usage(workload, read[0], written[0])
    times_s = compute_response_times(workload, usage, scenario)
    return HostedOutcome(usage, pings, breakpoints.ttls_s, *times_s, limit, stored_tokens)


def _simulate_caches(
    workload: Workload,
    endpoints: Sequence[ModelEndpoint],
    breakpoints: Breakpoints,
    scenario: Scenario,
    prompt_ping_count: Longs,
    shared_ping_count: Longs,
) -> tuple[Longs, Longs, Codes, Ints]:
    """Return the tokens read and written, as `simulate_calls` sums them, the miss reasons and the
    stored tokens."""
    provider, requests = scenario.provider or Provider(), workload.requests
    rules = [_build_kernel_rules(endpoint, provider) for endpoint in endpoints]
    lengths = [
        (each.min_tokens, endpoint.rules.max_tokens or 2**31 - 1)
        for each, endpoint in zip(rules, endpoints, strict=True)
    ]
    timeline = _build_timeline(workload, prompt_ping_count, shared_ping_count)
    table = build_entry_table(
        isolate_caches(workload, requests.session % np.int32(provider.cache_keys)),
        breakpoints,
        np.array(lengths, np.int32),
        _compute_last_call_s(workload, prompt_ping_count, shared_ping_count),
        at_forks=any(each.style >= cache.AUTOMATIC for each in rules),
    )
    calls = _build_call_columns(workload, endpoints, provider, scenario.seed)
    shape = 1 if workload.pings is None else 2, len(workload)
    read = np.zeros(shape, np.int64)
    written = np.zeros((*shape, len(breakpoints.ttls_s)), np.int64)
    ttls_us = np.maximum(to_microseconds(np.array(breakpoints.ttls_s)), 1)
    for index, model_rules in enumerate(rules):
        (now_us, rows, kinds), entries = timeline, table.entries
        if len(endpoints) > 1:  # Models cannot read each other's entries.
            is_of_model = requests.model[rows] == index
            now_us, rows, kinds, entries = (
                now_us[is_of_model],
                rows[is_of_model],
                kinds[is_of_model],
                entries.copy(),
            )
        for start in range(0, len(rows), _CALLS_PER_CHUNK):
            progress.report("Simulating the provider's cache", start / len(rows))
            chunk = slice(start, start + _CALLS_PER_CHUNK)
            cache.simulate_calls(
                *(now_us[chunk], rows[chunk], kinds[chunk], model_rules, ttls_us, calls),
                *(table.breakpoint_entries, table.ttl, entries, table.segments, read, written),
            )
    return read, written, calls.limit, calls.stored_tokens


def build_usage(workload: Workload, read_tokens: Longs, written_tokens: Longs) -> Usage:
    requests = workload.requests
    sent = ~requests.answered
    prompt_tokens, output_tokens = (
        np.multiply(tokens, sent, dtype=np.int64)
        for tokens in (requests.prompt_tokens, requests.output_tokens)
    )
    return Usage(sent.astype(np.int32), prompt_tokens, read_tokens, written_tokens, output_tokens)


def compute_response_times(
    workload: Workload, usage: Usage, scenario: Scenario
) -> tuple[Floats, Floats, Floats]:
    """Return when each request is sent, gets its first token, and gets its last."""
    provider, sent_s = scenario.provider or Provider(), workload.requests.arrival_s
    assumed = provider.ttft.base, 1 / provider.ttft.prefill_rate, 1 / provider.ttft.read_rate
    fits = select_ttft_fits(workload, provider)
    by_model = [(f.base_s, f.uncached_token_s, f.read_token_s) if f else assumed for f in fits]
    model = workload.requests.model if any(fits) else 0
    base_s, uncached_token_s, read_token_s = np.array(by_model).T[:, model]
    first_token_s = sent_s + usage.calls * base_s
    first_token_s += usage.read_tokens * read_token_s
    first_token_s += (usage.prompt_tokens - usage.read_tokens) * uncached_token_s
    if workload.semantic_cache:
        first_token_s[workload.semantic_cache.lookup_rows] += workload.semantic_cache.lookup_s
    decode_s = np.maximum(usage.output_tokens - 1, 0) / scenario.response.output_rate
    return sent_s, first_token_s, first_token_s + decode_s


def _build_kernel_rules(endpoint: ModelEndpoint, provider: Provider) -> cache.KernelRules:
    rules, ttft = endpoint.rules, provider.ttft
    return cache.KernelRules(
        style=cache.STYLES.index(rules.style),
        min_tokens=min(round(rules.min_tokens / provider.token_ratio), 2**31 - 1),
        step_tokens=rules.step_tokens,
        lookback=rules.lookback,
        explicit_lookback=rules.explicit_lookback,
        upgrade_rewrites=rules.upgrade_rewrites,
        renewal=cache.RENEWALS.index(rules.renewal),
        renew_nested=rules.renew_nested,
        shortest_ttl_us=round(min(rules.ttls) * 1e6),
        base_us=ttft.base * 1e6,
        prefill_token_us=1e6 / ttft.prefill_rate,
        read_token_us=1e6 / ttft.read_rate,
    )


def _build_call_columns(
    workload: Workload, endpoints: Sequence[ModelEndpoint], provider: Provider, seed: int
) -> cache.CallColumns:
    requests, row_count, external = workload.requests, len(workload), workload.external_cache
    surviving_tokens, shared_tokens = requests.prompt_tokens, workload.boundaries[SHARED].tokens
    no_tokens = np.zeros(row_count, np.int32)
    warm_from, warm_to = (external.from_tokens, external.to_tokens) if external else [no_tokens] * 2
    if provider.early_loss:
        lost = create_rng(seed, "early loss").random(row_count) < provider.early_loss
        lost &= requests.stage == SessionStage.RETURNING
        surviving_tokens, warm_to = np.where(lost, shared_tokens, surviving_tokens), warm_to * ~lost
    if (chances := np.array([endpoint.rules.miss_chance for endpoint in endpoints])).any():
        served = create_rng(seed, "best effort").random(row_count) >= chances[requests.model]
        surviving_tokens, warm_to = surviving_tokens * served, warm_to * served
    return cache.CallColumns(
        begun_by_us=to_microseconds(requests.response_started_by_s),
        prompt_tokens=to_kernel_ints(requests.prompt_tokens),
        end_tokens=to_kernel_ints(workload.boundaries[PROMPT].tokens),
        shared_tokens=to_kernel_ints(shared_tokens),
        surviving_tokens=to_kernel_ints(surviving_tokens),
        warm_from_tokens=to_kernel_ints(warm_from),
        warm_to_tokens=to_kernel_ints(warm_to),
        stored_tokens=np.zeros(row_count, np.int32),
        limit=np.zeros(row_count, np.int8),
    )


def _compute_last_call_s(
    workload: Workload, prompt_ping_count: Longs, shared_ping_count: Longs
) -> Ints:
    """Return a whole second by which each request and all its pings have been sent."""
    last_s = workload.requests.arrival_s
    if pings := workload.pings:
        last_s = last_s + np.maximum(
            prompt_ping_count * pings.every_s, shared_ping_count * pings.shared_every_s
        )
    return np.minimum(last_s + 2, NEVER_EXPIRES_S).astype(np.int32)


def _build_timeline(
    workload: Workload, prompt_ping_count: Longs, shared_ping_count: Longs
) -> tuple[Longs, Ints, Codes]:
    """Return the time, row and kind of every call. A request comes before a ping of its instant."""
    requests, rows = workload.requests, workload.in_time_order
    if workload.semantic_cache:
        rows = rows[~requests.answered[rows]]
    start_us = to_microseconds(requests.arrival_s[rows])
    if (pings := workload.pings) is None:
        return start_us, rows, np.full(len(rows), cache.REQUEST, np.int8)
    times, sources = [start_us], [rows]
    for counts, every_s in (
        (prompt_ping_count, pings.every_s),
        (shared_ping_count, pings.shared_every_s),
    ):
        request, after_s = expand_pings(counts[rows], every_s[rows])
        times.append(start_us[request] + to_microseconds(after_s))
        sources.append(rows[request])
    kinds = np.array([cache.REQUEST, cache.PROMPT_PING, cache.SHARED_PING], np.int8)
    now_us = np.concatenate(times)
    order = np.argsort(now_us, kind="stable")
    return now_us[order], np.concatenate(sources)[order], kinds.repeat([*map(len, times)])[order]
