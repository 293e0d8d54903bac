"""The capacity report names each fleet unambiguously."""

from dataclasses import replace

import pytest

import sim
from sim.views.plan import build_plan_page
from tests.interfaces.scenarios import SMALL


@pytest.fixture(scope="module")
def plan():
    return sim.plan(SMALL)


def get_frontier_section(plan):
    return next(s for s in build_plan_page(plan).sections if s.title == "Cost against latency")


def test_a_fleet_cheaper_than_the_plan_is_not_shown_as_passing(plan):
    cheaper = replace(plan.frontier[0], monthly_usd=900, settings={})
    rows = get_frontier_section(replace(plan, frontier=(cheaper, *plan.frontier))).summary[0].rows
    assert [row[-1] for row in rows[:2]] == ["not in every seed and period", "yes"]


def test_the_frontier_marks_the_plan(plan):
    section = get_frontier_section(plan)
    table, (chart,) = section.summary[0], section.details()
    row = dict(zip(table.columns, table.rows[table.chosen_row], strict=True))
    assert (row["Fleet"], row["Tier"], row["A month"]) == ("1 × h100", "none", "$1,800")  # $2.50/h.
    assert [mark.x for mark in chart.marks if mark.label == "the plan"] == [1800]


def test_faster_gpus_are_mentioned_only_if_they_change_the_plan(plan):
    assert plan.fleet.gpus == 1
    (risk,) = (risk for risk in build_plan_page(plan).risks if risk.startswith("If prefill"))
    assert risk.endswith("this fleet still meets the target.")
