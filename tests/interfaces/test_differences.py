from sim.scenario.settings import apply_overrides
from sim.views.differences import Difference, compare_facts, compare_settings
from sim.views.page import Fact, Page


def compute_difference(before, after):
    pages = (Page("", "", [Fact("x", *fact)]) for fact in (after, before))
    return compare_facts(*pages)["x"]


def test_less_money_and_more_hits_are_better():
    cheaper = compute_difference(("$400", 400, "usd"), ("$300", 300, "usd"))
    assert cheaper == Difference("−$100 (−25%)", "better")
    colder = compute_difference(("90%", 0.9, "share", True), ("85%", 0.85, "share", True))
    assert colder == Difference("−5 points", "worse")


def test_a_fact_without_a_number_shows_what_it_was():
    assert compute_difference(("5 min",), ("1 h",)) == Difference("was 5 min")
    assert compute_difference(("5 min",), ("5 min",)) == Difference("no change")


def test_taken_advice_is_compared_with_the_cost_before_it():
    actual = compute_difference(("$400 → $300", 300, "usd"), ("$300", 300, "usd"))
    assert actual == Difference("was $400")


def test_the_changes_turn_the_baseline_into_the_what_if():
    before = {"seed": 1, "parts": {"a.b": {"tokens": 1}, "c": {"tokens": 2}}}
    after = {"scale": 2, "parts": {"a.b": {"tokens": 5}, "c": {"tokens": 2}}}
    changes = compare_settings(after, before)
    assert changes == {"scale": 2, 'parts."a.b".tokens': 5, "seed": None}
    assert apply_overrides(before, changes) == after
