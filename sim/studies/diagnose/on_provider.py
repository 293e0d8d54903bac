"""The diagnosis on a hosted API, where a miss costs its price minus that of a cache read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from sim.catalog.providers import ModelEndpoint
from sim.notes import Note
from sim.outcome.billing import Cost, compute_charges
from sim.outcome.outcome import Usage
from sim.scenario.keys import get_setting
from sim.scenario.provider import Provider
from sim.scenario.traffic import PROMPT
from sim.simulation.case import Case
from sim.simulation.replay import Replay, replay_case, select_billed_replay
from sim.studies.advise import find_best_policy, is_undecidable
from sim.studies.diagnose import parts, recorded
from sim.studies.diagnose.arrangement import add_best_breakpoints, find_arrangement_fixes
from sim.studies.diagnose.causes import CauseExtent, MissCause, Misses, map_miss_reasons
from sim.studies.diagnose.diagnosis import ChangeCost, Diagnosis, build_diagnosis
from sim.studies.diagnose.fixes import (
    FixCandidate,
    FixEvaluation,
    FixFinder,
    FixKind,
    FixSearch,
    is_untimed,
)
from sim.studies.diagnose.prefix_matching import count_seen_tokens
from sim.studies.diagnose.repeats import PART, Repeats
from sim.workload.columns import Floats, Ints
from sim.workload.isolation import isolate_caches
from sim.workload.projection import project_monthly

_NOTABLE_SHARE = 0.01
_MAX_PRICED_CHANGES = 3


def diagnose_provider(
    replayed: Replay, repeats: Repeats, prompt_finders: list[FixFinder]
) -> Diagnosis:
    """`prompt_finders` apply to recorded traffic only."""
    case, billed = replayed.case, select_billed_replay(replayed)
    usage, cost, endpoints = billed.outcome.usage, billed.bill.cost, replayed.endpoints
    # Tokens that the replay reads and the provider did not serve have no known cause.
    extents = [(MissCause.UNKNOWN, replayed.outcome.usage.read_tokens), *_iter_extents(replayed)]
    extents.append((repeats.cause, repeats.tokens))
    price = partial(_compute_span_usd, billed)
    misses = Misses.from_extents(usage.read_tokens, usage.prompt_tokens, extents, price)
    start = FixEvaluation(case, cost.total, billed.monthly_usd, billed.outcome)
    monthly_cost, request_usd = _project_monthly_cost(billed), billed.bill.compute_request_costs()
    diagnosis = build_diagnosis(start, misses, repeats, cost, monthly_cost, request_usd)

    offset_usd = cost.total - replayed.bill.cost.total, billed.monthly_usd - replayed.monthly_usd
    search = FixSearch(replace(start, outcome=replayed.outcome), _evaluate_replay, offset_usd)
    is_undecided, minor = is_undecidable(case), list[FixFinder]()
    if case.workload.source.kind == "scenario":
        prompt_finders, paddings = (
            [parts.find_fixed_order_fixes],
            partial(_find_padding_fixes, endpoints),
        )
        minor = [parts.find_clock_fixes, paddings, parts.find_send_ahead_fixes]
    may_move = diagnosis.has_changes and not case.files
    arrange: FixFinder = partial(find_arrangement_fixes, endpoints, may_move=may_move)
    finders = [*prompt_finders, arrange, *minor, recorded.find_delay_fixes]
    fixes = search.select_fixes(finders if is_undecided else [*finders, _find_policy_fixes])
    priced = [_add_saving(each, search) for each in diagnosis.changes[:_MAX_PRICED_CHANGES]]
    return replace(
        diagnosis,
        changes=(*priced, *diagnosis.changes[_MAX_PRICED_CHANGES:]),
        fixes=fixes,
        alternatives=search.evaluate_alternatives(minor, fixes),
        doubts=tuple(_iter_uncertainties(case, diagnosis, is_undecided)),
    )


def _evaluate_replay(case: Case) -> FixEvaluation:
    replayed = replay_case(case)
    return FixEvaluation(case, replayed.bill.cost.total, replayed.monthly_usd, replayed.outcome)


def _project_monthly_cost(billed: Replay) -> Cost:
    parts = {
        part: project_monthly(billed.workload, usd) for part, usd in billed.bill.iter_cost_parts()
    }
    return Cost(**parts, lookups=billed.monthly_lookups_usd)


def _iter_extents(replayed: Replay) -> Iterator[CauseExtent]:
    workload, outcome, case = replayed.workload, replayed.outcome, replayed.case
    provider = case.scenario.provider or Provider()
    requests, usage, in_order = workload.requests, outcome.usage, workload.in_time_order
    yield map_miss_reasons(outcome.miss_reason), outcome.stored_tokens

    keys = requests.session % np.int32(provider.cache_keys)
    own_cache = isolate_caches(workload, requests.model, keys)
    seen = count_seen_tokens(own_cache, in_order)
    by_model = [
        (_get_min_tokens(case, e), e.rules.step_tokens, e.rules.style in ("automatic", "units"))
        for e in replayed.endpoints
    ]
    minimum, step, is_automatic = np.array(by_model).T[:, requests.model]
    is_short = (seen < minimum) | (seen - seen % step <= usage.read_tokens)
    yield MissCause.UNDER_THE_MINIMUM, seen * is_short
    # An automatic cache stores whole prompts, though it reports no writes.
    stored = usage.read_tokens + usage.all_written_tokens
    cached = np.where(
        is_automatic * (provider.ttl != 0), workload.boundaries[PROMPT].tokens, stored
    )
    inside_entry = np.minimum(count_seen_tokens(own_cache, in_order, cached), cached)
    yield MissCause.MARKER_BEHIND_CHANGING_CONTENT, inside_entry
    yield MissCause.NO_MARKER, seen

    if workload.is_salted or keys.any():
        one_cache = isolate_caches(replace(workload, is_salted=False), requests.model)
        yield MissCause.ROUTED_ELSEWHERE, count_seen_tokens(one_cache, in_order)
    # A scenario's sessions keep their model, so what two models both get is new to each.
    if requests.model.any() and workload.source.kind != "scenario":
        yield MissCause.MODEL_SWITCH, count_seen_tokens(workload, in_order)


def _get_min_tokens(case: Case, endpoint: ModelEndpoint) -> int:
    return round(endpoint.rules.min_tokens / (case.scenario.provider or Provider()).token_ratio)


def _compute_span_usd(replayed: Replay, start: Ints, end: Ints) -> tuple[Floats, Floats]:
    """After the cache read come the cache writes, the longest TTL first, then uncached tokens."""
    usage, rates = replayed.outcome.usage, replayed.price_schedule.rates
    tokens = (end - start).astype(np.int64)
    written, offset = np.zeros_like(usage.written_tokens), usage.read_tokens
    for column in reversed(range(written.shape[1])):
        until = offset + usage.written_tokens[:, column]
        written[:, column] = np.maximum(np.minimum(until, end) - np.maximum(offset, start), 0)
        offset = until
    none = np.zeros_like(tokens)
    as_billed = dict(compute_charges(Usage(usage.calls, tokens, none, written, none), rates))
    billed_usd = as_billed["plain"] + as_billed["write"]
    return billed_usd, billed_usd - tokens * rates.read


def _add_saving(change: ChangeCost, search: FixSearch) -> ChangeCost:
    """Add what the bill would fall by if the changing part were constant."""
    start = search.start
    settings = change.kind == PART and parts.build_constant_settings(
        start.case.scenario, change.place
    )
    if not (settings and (constant := search.evaluate(start.case, settings))):
        return change
    monthly_usd = start.monthly_usd - constant.monthly_usd
    return replace(change, saving_usd=start.usd - constant.usd, monthly_saving_usd=monthly_usd)


def _find_padding_fixes(
    endpoints: Sequence[ModelEndpoint], current: FixEvaluation
) -> Iterator[FixCandidate]:
    for min_tokens in sorted({_get_min_tokens(current.case, endpoint) for endpoint in endpoints}):
        for candidate in parts.find_padding_fixes(current, min_tokens):
            yield add_best_breakpoints(endpoints, current.case, candidate)


def _find_policy_fixes(current: FixEvaluation) -> Iterator[FixCandidate]:
    best, given = find_best_policy(current.case), current.case.settings
    settings = {key: new for key, new in best.settings.items() if new != get_setting(given, key)}
    if settings and not (best.ttl_s and is_untimed(current.case)):
        yield FixCandidate(FixKind.TTL, [best.action], settings)


def _iter_uncertainties(case: Case, diagnosis: Diagnosis, is_undecided: bool) -> Iterator[Note]:
    if (censored := case.workload.censored) is None or not censored.gap_count:
        return
    expired_usd = sum(c.cost_usd for c in diagnosis.causes if c.kind is MissCause.EXPIRED)
    if is_undecided:
        yield Note("diagnose.undecided", remedy=censored.remedy)
    elif expired_usd > _NOTABLE_SHARE * diagnosis.at_stake_usd:
        kind = (
            "diagnose.ambiguous_expiry"
            if censored.is_inconclusive
            else "diagnose.estimated_changes"
        )
        yield Note(kind, remedy=censored.remedy)
