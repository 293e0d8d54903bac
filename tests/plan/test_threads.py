"""The order and the cancellation of a plan's overlapped stages."""

from concurrent.futures import CancelledError
from functools import partial
from threading import Event

import pytest

import sim
from sim import progress
from sim.studies.plan.background import iter_overlapped
from sim.studies.plan.evaluation import FleetEvaluator
from sim.studies.plan.frontier import find_frontier
from sim.studies.plan.search import evaluate_size
from sim.studies.plan.selection import FleetSelection
from tests.plan.scenarios import make_steady_scenario

TIMEOUT_S = 20


def report_until_cancelled(errors):
    try:
        for _ in range(100 * TIMEOUT_S):
            progress.report("Working")
            Event().wait(0.01)
    except BaseException as error:
        errors.append(type(error))
        raise


def test_results_are_in_stage_order_and_a_stage_sees_all_but_the_previous_result():
    finished, results, visible_counts = [Event() for _ in range(6)], [], []

    def run_stage(index):
        if index % 2 == 0:  # Each pair of stages finishes in reverse order.
            assert finished[index + 1].wait(TIMEOUT_S)
        finished[index].set()
        return index

    def iter_stages():
        for index in range(6):
            visible_counts.append(len(results))
            yield partial(run_stage, index)

    for result in iter_overlapped(iter_stages(), 6, "Working", 1.0):
        results.append(result)
    assert results == [0, 1, 2, 3, 4, 5]
    assert visible_counts == [0, 0, 1, 2, 3, 4]


def test_a_stage_error_cancels_the_running_stage_and_starts_no_other():
    errors = []
    stages = [lambda: 1 / 0, partial(report_until_cancelled, errors), partial(errors.append, None)]
    with pytest.raises(ZeroDivisionError):
        list(iter_overlapped(stages, 3, "Working", 1.0))
    assert errors == [CancelledError]


def test_an_interrupt_in_the_listener_cancels_both_stages():
    def raise_interrupt(task, share_done):
        raise KeyboardInterrupt

    errors = []
    with progress.attach_listener(raise_interrupt), pytest.raises(KeyboardInterrupt):
        list(iter_overlapped([partial(report_until_cancelled, errors)] * 2, 2, "Working", 1.0))
    assert errors == [CancelledError] * 2


def test_the_frontier_is_independent_of_the_evaluation_order():
    scenario = make_steady_scenario(every_s=2)
    del scenario["fleet"]["router"]
    case = sim.load(scenario)
    candidates = FleetSelection(case, count=1).candidates
    assert len({candidate.router for candidate in candidates}) > 1
    for order in (candidates, candidates[::-1]):
        evaluator = FleetEvaluator(case, candidates[0].replica.step)
        for candidate in order:  # One replica ignores its router, so all are tied.
            evaluator.evaluate_peak(candidate, 1, evaluator.design_load)
        frontier = find_frontier(evaluator, evaluate_size(evaluator, candidates[0], 1))
        assert (frontier[0].gpus, frontier[0].router) == (1, candidates[0].router)
