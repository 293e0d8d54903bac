"""The figures beside the verdict: intervals, ties, break-evens, the clairvoyant cost and peaks."""

from functools import cache

import numpy as np
import pytest
from pytest import approx

import sim
from sim.studies.advise.evaluator import PolicyEvaluator
from sim.studies.advise.intervals import IntervalEstimator
from sim.studies.advise.policies import RoutePolicy
from tests.advise.workloads import (
    PAUSES,
    build_chat_scenario,
    build_private_scenario,
    build_scenario,
    compute_bill_usd,
    find_policy,
)
from tests.notes import find_notes

AGENTS = build_chat_scenario(PAUSES, sessions=1200, calls_per_turn=1, message_tokens=4000)


@cache
def get_agent_advice():
    return sim.advise(AGENTS)


def list_break_evens(result, quantity):
    return [each for each in result.break_evens if each.quantity == quantity and each.value]


def compute_margin(result, break_even, changes):
    """Return how much more the alternative costs on the scenario regenerated with `changes`."""
    case = result.case.changed(changes)

    return (
        compute_bill_usd(case, break_even.alternative.settings)
        / compute_bill_usd(case, result.best.settings)
        - 1
    )


def test_interval_has_nominal_coverage():
    # A return saves $0.345 on the 1-hour TTL, whose write costs $0.225 more; the mean is 3 returns.
    truth_usd, covered_count = (
        30 * 24 * 30 * (3 * 0.345 - 0.225),
        0,
    )  # A month of 30 sessions an hour.
    settings = build_private_scenario(turns={"geometric": 4}, pause="20m") | {"duration": "8h"}
    del settings["traffic"]["users"]["sessions"]
    for seed in range(60):
        evaluator = PolicyEvaluator(sim.load(settings | {"seed": seed}))
        interval = IntervalEstimator(evaluator).estimate_saving(
            evaluator.current,
            evaluator.evaluate(evaluator.current_plan.apply_to_all(RoutePolicy(3600.0))),
        )
        covered_count += interval.low <= truth_usd <= interval.high
        assert interval.high - interval.low < 0.8 * truth_usd
    assert covered_count >= 51  # Three standard errors below 57 of 60.


def test_deterministic_traffic_has_empty_interval():
    result = sim.advise(build_private_scenario(turns=3, pause="50m", arrivals={"at": [0, 100]}))
    interval = result.saving.monthly_interval_usd
    assert result.saving.usd == approx(2 * (1.125 - 0.66))
    assert (interval.low, interval.high) == approx((result.saving.monthly_usd,) * 2)


def test_simpler_policy_wins_tie():
    # Five pings after each of three calls cost $0.45, of which one more write would be spared.
    # At this price the 1-hour TTL costs a thousandth more than they do.
    price = {"write": {"5m": 1.25, "1h": 2.753}}
    result = sim.advise(
        build_private_scenario({"ttl": "1h", "price": price}, turns=3, pause="27m", sessions=20)
    )
    assert result.policies[0].keep_alive.at_most == 5
    assert result.best is result.current
    assert result.ties == [result.policies[0].name]
    assert result.verdict.kind == "advise.keep_tie"


def test_difference_inside_noise_of_log_is_tie(tmp_path):
    # 17 of 40 sessions return, where the 1-hour TTL and no caching break even at 16.4.
    rows = [f"{n * 9000},{n},100000,0" for n in range(40)]
    rows += [
        f"{n * 9000 + gap_s},{n},100000,0" for n in range(0, 34, 2) for gap_s in (3000, 6000, 8500)
    ]
    path = tmp_path / "calls.csv"
    path.write_text("\n".join(["time,session,prompt_tokens,output_tokens", *rows]))
    result = sim.advise(path, settings={"provider.ttl": "off"})
    assert find_policy(result, 3600).cost_usd.total < 0.97 * result.current.cost_usd.total
    assert result.best is result.current
    assert result.verdict.kind == "advise.keep_tie"


def test_tie_in_scenario_never_costs_half_percent():
    # The 1-hour TTL and no caching break even at 2.11 turns, so each seed has its own winner.
    settings = build_private_scenario(
        {"ttl": "off"}, turns={"geometric": 2.11}, pause="55m", sessions=30
    )
    results = [sim.advise(settings | {"seed": seed}) for seed in (100, 200, 300, 400)]
    for result in results:
        assert result.best.cost_usd.total <= 1.005 * result.policies[0].cost_usd.total
    assert any(result.verdict.kind == "advise.tie_unsettled" for result in results)


def test_small_ping_margin_reports_cost_of_safe_interval():
    # One ping at 295 s covers a pause of 590 s. At 270 s it takes two, after each of 6 calls.
    result = sim.advise(
        build_private_scenario({"rules": {"ttls": ["5m"]}}, turns=6, pause=589, sessions=20)
    )
    assert (result.best.keep_alive.every_s, result.best.keep_alive.at_most) == (295, 1)
    (note,) = find_notes([step.do for step in result.request_settings], "request.ping_margin")
    assert (note["margin_s"], note["schedule"].values) == (5, {"every_s": 270, "count": 2})
    assert note["amount"].values["usd"] == approx(20 * 6 * 0.03 * 30 * 86_400 / result.span_s)


def test_pings_are_sent_early_where_that_costs_nothing():
    result = sim.advise(
        build_private_scenario({"rules": {"ttls": ["5m"]}}, turns=6, pause="7m", sessions=20)
    )
    assert result.best.keep_alive.every_s == 240
    assert not find_notes([step.do for step in result.request_settings], "request.ping_margin")


def test_at_break_even_read_price_alternative_costs_same():
    (point,) = list_break_evens(get_agent_advice(), "read_price")
    assert point.now == approx(0.1)
    assert compute_margin(
        get_agent_advice(), point, {"provider.price.read": point.value}
    ) == approx(0, abs=1e-9)


def test_at_break_even_early_loss_alternative_costs_same():
    (point,) = list_break_evens(get_agent_advice(), "early_loss")
    assert compute_margin(
        get_agent_advice(), point, {"provider.early_loss": point.value}
    ) == approx(0, abs=0.01)


def test_at_break_even_pauses_alternative_costs_same():
    points = list_break_evens(get_agent_advice(), "median_pause_s")
    assert [point.value > point.now for point in points] == [False, True]
    for point in points:
        assert point.now == approx((120 * 2400) ** 0.5, rel=0.1)
        pause = {"loguniform": [end_s * point.value / point.now for end_s in (120, 2400)]}
        assert compute_margin(get_agent_advice(), point, {"traffic.users.pause": pause}) == approx(
            0, abs=0.015
        )


def test_clock_is_redrawn_with_pauses():
    settings = build_chat_scenario(PAUSES, prompt=["system", "clock"])
    settings["parts"]["clock"] = {"tokens": 10, "changes": "2h"}
    result = sim.advise(settings)
    point = max(list_break_evens(result, "median_pause_s"), key=lambda each: each.value)
    pause = {"loguniform": [end_s * point.value / point.now for end_s in (120, 2400)]}
    assert point.value > point.now
    assert compute_margin(result, point, {"traffic.users.pause": pause}) == approx(0, abs=0.015)


@pytest.mark.parametrize(("turns", "ttl_s"), [(5, 3600), (1.6, 0)])
def test_break_even_return_rate_is_that_of_theory(turns, ttl_s):
    # The 1-hour TTL pays above a hit probability of (w − 1) / (w − r).
    result = sim.advise(
        build_private_scenario(
            {"ttl": "off"}, turns={"geometric": turns}, pause="55m", sessions=3000
        )
    )
    (point,) = list_break_evens(result, "return_rate")
    assert result.best.ttl_s == ttl_s
    assert point.now == approx(1 - 1 / turns, abs=0.02)
    assert point.value == approx(1 / 1.9, abs=0.02)


@pytest.mark.parametrize(("pause", "family"), [("7m", (300, False)), ("1m", (0, False))])
def test_too_few_returns_reverse_pings_and_caching_itself(pause, family):
    calls = 8 if pause == "7m" else 1
    settings = build_private_scenario(
        turns={"geometric": 4}, calls_per_turn=calls, pause=pause, sessions=100
    )
    settings["traffic"]["users"]["message_tokens"] = 20_000 * (pause == "7m")
    fewer = list_break_evens(sim.advise(settings), "return_rate")[0]
    assert (fewer.alternative.plan.family, fewer.value < fewer.now) == (family, True)


def test_break_even_traffic_is_that_of_theory():
    provider = {"rules": {"ttls": ["5m"], "pings": False}}
    result = sim.advise(build_scenario({"system": {"tokens": 100_000}}, provider, sessions=5000))
    (point,) = list_break_evens(result, "requests_per_hour")
    assert point.value == approx(2.94, rel=0.1)


def test_clairvoyant_pings_just_enough_and_skips_unread_writes():
    result = sim.advise(
        build_private_scenario(turns=2, pause="7m", sessions=5, message_tokens=10_000)
    )
    write, ping, read, last_message = 110_000 * 1.25, 11_000, 11_000, 10_000
    assert result.clairvoyant.cost_usd == approx(5 * 3e-6 * (write + ping + read + last_message))


def test_clairvoyant_takes_long_ttl_only_before_long_pause():
    settings = build_private_scenario(
        turns=2, calls_per_turn=2, tool_pause=20, pause="50m", message_tokens=2000
    )
    first, before_pause, after_pause = 102_000 * 1.25, 10_200 + 2000 * 2, 10_400 + 2000 * 1.25
    tokens = first + before_pause + after_pause + 10_600 + 2000
    assert sim.advise(settings).clairvoyant.cost_usd == approx(400 * 3e-6 * tokens)


def test_money_spent_on_users_who_never_return():
    result = sim.advise(build_private_scenario(turns=4, pause="12m", sessions=10))
    pinging = find_policy(result, 300, pings=True)
    assert pinging.keep_alive.at_most == 2
    assert pinging.never_returned_usd == approx(10 * 0.06)
    assert find_policy(result, 300).never_returned_usd == approx(10 * 0.075)
    assert find_policy(result, 0).never_returned_usd == 0
    assert (sum(result.pauses.returned), result.pauses.never_returned) == (30, 10)
    # Anthropic's own figures for 100,000 tokens.
    assert pinging.returning_ttft_s.mean == approx(2.4)
    assert find_policy(result, 300).returning_ttft_s.mean == approx(11.5)


@pytest.mark.parametrize(
    ("provider", "pause", "counted"),
    [
        ({}, "7m", 100_000),
        ({"platform": "bedrock"}, "7m", 100_000 + 5 * 100),
        ({"model": "gpt-6-sol"}, "40m", 200_000),
    ],
)
def test_peaks_count_pings_and_follow_providers_rules(provider, pause, counted):
    # The second session starts within a minute of the first one's ping, wherever that is due.
    first = sim.advise(
        build_private_scenario(provider, turns=4, pause=pause, output_tokens=100, sessions=1)
    )
    arrivals = {"at": [0, first.best.keep_alive.every_s - 10]}
    result = sim.advise(
        first.case, settings={"traffic.users.arrivals": arrivals, "traffic.users.sessions": 2}
    )
    (now,), (advised,) = result.peaks.current, result.peaks.best
    assert (now.requests_per_minute, advised.requests_per_minute) == (1, 2)
    assert advised.tokens_per_minute == approx(counted, rel=0.004)


def test_each_ping_counts_in_its_own_minute():
    settings = build_private_scenario(arrivals={"at": [0]}) | {
        "keep_alive": {"every": "25s", "at_most": 9}
    }
    (peak,) = sim.advise(settings).peaks.current
    assert peak.requests_per_minute == 3


def test_shared_prefix_is_excluded_from_never_returned_cost():
    parts = {"system": {"tokens": 50_000}, "files": {"tokens": 100_000, "per": "session"}}
    result = sim.advise(build_scenario(parts, arrivals={"every": "2h"}, sessions=10))
    assert find_policy(result, 300).never_returned_usd == approx(10 * 0.075)


def test_curves_are_replays():
    result = get_agent_advice()
    short, _ = result.by_ping_count
    pinging = find_policy(result, 300, pings=True)
    assert short.usd[0] == approx(find_policy(result, 300).monthly_usd)
    assert min(short.usd) == approx(pinging.monthly_usd)
    assert short.x_values[np.argmin(short.usd)] == pinging.keep_alive.at_most
    curves = {curve.name: curve.usd for curve in result.by_traffic}
    assert np.ptp(curves["no caching"]) == approx(0, abs=1e-9)
    assert curves["1-hour TTL"][0] > curves["1-hour TTL"][-1]  # The shared prefix expires.
