"""The joint search for the order of parts and the breakpoints, which depend on each other."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sim.catalog.providers import ModelEndpoint
from sim.notes import Note
from sim.scenario.provider import NO_CACHING, Provider
from sim.simulation.case import Case
from sim.simulation.evaluator import Evaluator
from sim.simulation.replay import replay_case
from sim.studies.diagnose.breakpoints import (
    BreakpointSearch,
    build_breakpoint_settings,
    compute_usd_per_request,
    describe_breakpoints,
)
from sim.studies.diagnose.fixes import FixCandidate, FixEvaluation, FixKind, sample_first_days
from sim.studies.diagnose.orders import (
    build_order_settings,
    describe_moves,
    find_best_order,
    get_orders,
)
from sim.studies.diagnose.parts import find_fixed_order_fixes

_UNLIMITED_BREAKPOINTS = 64
_MAX_RATIO = 0.99


def find_arrangement_fixes(
    endpoints: Sequence[ModelEndpoint], current: FixEvaluation, may_move: bool
) -> Iterator[FixCandidate]:
    sample = best = sample_first_days(current.case)
    settings, clauses = dict[str, Any](), list[Note]()
    if may_move:
        # If a fixed order of pieces did not pay alone, another change hides what it would save.
        for fixed in find_fixed_order_fixes(current):
            settings, clauses = dict(fixed.settings), [*fixed.clauses]
        best = find_best_order(sample.changed(settings), partial(_evaluate_order, endpoints))
    search = BreakpointSearch(best, endpoints)
    layout = search.prune(search.find_best()[0])
    moves = describe_moves(sample.scenario, best.scenario)
    # Breakpoints do not matter if the last fix turns caching off.
    if not (moves or (layout and search.evaluate(layout) < _compute_uncached_usd(best))):
        return
    clauses += [*moves, *describe_breakpoints(layout)]
    if layout and (sample.scenario.provider or Provider()).ttl == NO_CACHING:
        clauses.insert(0, Note("diagnose.turn_on"))
    # The TTL is left to the last fix, unless this one would not be made without it.
    ttl_s = search.find_best_ttl_s(layout)
    if ttl_s and search.evaluate_ttl(layout, None) < _MAX_RATIO * compute_usd_per_request(sample):
        ttl_s = None
    if ttl_s:
        clauses.append(Note("advise.use_ttl", ttl_s=ttl_s))
    settings |= build_order_settings(sample.scenario, get_orders(best.scenario))
    settings |= build_breakpoint_settings(best, layout, ttl_s)
    yield FixCandidate(FixKind.ORDER if moves else FixKind.BREAKPOINTS, clauses, settings)


def _evaluate_order(endpoints: Sequence[ModelEndpoint], case: Case) -> float:
    """Orders are compared without a limit on breakpoints, which avoids selecting among them."""
    limit = {"max_markers": _UNLIMITED_BREAKPOINTS}
    unlimited = [replace(each, rules=each.rules.model_copy(update=limit)) for each in endpoints]
    case = Evaluator(case).derive_case({"provider.rules.max_markers": _UNLIMITED_BREAKPOINTS})
    return BreakpointSearch(case, unlimited).find_best()[1]


def add_best_breakpoints(
    endpoints: Sequence[ModelEndpoint], base: Case, candidate: FixCandidate
) -> FixCandidate:
    """Add the breakpoints that are best once `candidate` is applied to `base`."""
    case = base.changed(candidate.settings)
    search = BreakpointSearch(case, endpoints, other_ttls=False)
    layout = search.prune(search.find_best()[0])
    settings = {**candidate.settings, **build_breakpoint_settings(case, layout)}
    return FixCandidate(
        candidate.kind, [*candidate.clauses, *describe_breakpoints(layout)], settings
    )


def _compute_uncached_usd(case: Case) -> float:
    """Return the cost per request without caching."""
    return replay_case(case).bill.without_caching_usd / len(case.workload)
