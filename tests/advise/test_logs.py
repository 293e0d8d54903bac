"""Advice from the usage log of simulated traffic, whose true bills are known."""

import pytest
from pytest import approx

import sim
from sim.studies.advise import is_undecidable
from sim.views.advise import build_advice_page
from tests.advise.workloads import compute_bill_usd, find_policy
from tests.logs.generate import (
    build_agent_scenario,
    simulate_logged_calls,
    write_table,
    write_transcripts,
)
from tests.notes import find_notes


def simulate_calls(ttl="5m", **shape):
    truth = sim.load(build_agent_scenario(duration="8h", **shape), settings={"provider.ttl": ttl})
    return truth, simulate_logged_calls(truth)


@pytest.mark.parametrize(
    ("ttl", "clock", "best_s"), [("5m", False, 3600), ("1h", False, 3600), ("5m", True, 300)]
)
def test_log_gives_advice_of_its_traffic(tmp_path, ttl, clock, best_s):
    truth, calls = simulate_calls(ttl, clock=clock)
    result = sim.advise(write_table(tmp_path / "log.csv", calls))
    assert result.decided
    assert bool(find_notes(result.risks, "advise.prefix_changes")) == clock
    assert (result.best.ttl_s, result.best.keep_alive) == (best_s, None)
    assert result.logged.cost_usd.total == approx(compute_bill_usd(truth, {}))
    assert len(result.policies) == 5
    for policy in result.policies:
        assert policy.cost_usd.total == approx(compute_bill_usd(truth, policy.settings), rel=0.02)


@pytest.mark.parametrize("clock", [False, True])
def test_log_without_pause_inside_its_ttl_cannot_decide(tmp_path, clock):
    truth, calls = simulate_calls(clock=clock, pause=("6m", "40m"))
    result = sim.advise(write_table(tmp_path / "log.csv", calls))
    assert result.verdict.kind == "advise.undecided"
    assert result.verdict.values["remedy"] == result.case.workload.censored.remedy
    assert is_undecidable(result.case)
    assert (result.decided, result.best, result.break_evens) == (False, result.current, [])
    for policy in result.policies:
        bounds = policy.bounds_usd
        assert (
            0.999 * bounds.none_broke
            <= compute_bill_usd(truth, policy.settings)
            <= 1.001 * bounds.all_broke
        )
    assert "If they change" in build_advice_page(result).sections[0].summary[0].columns


def test_short_log_is_not_projected_to_month(tmp_path):
    result = sim.advise(write_transcripts(tmp_path, simulate_calls()[1]))
    shown = build_advice_page(result)
    assert "a month" not in result.verdict + "".join(fact.label for fact in shown.facts)
    assert result.too_short_for_a_month
    assert shown.facts[0].number == approx(result.best.cost_usd.total)
    assert [step.fields for step in result.request_settings] == [{"promptCacheTtl": "1h"}]


def test_claude_code_is_told_its_own_settings_before_proxy(tmp_path):
    calls = simulate_calls("1h", pause=("4m", "8m"))[1]
    result = sim.advise(write_transcripts(tmp_path, calls))
    assert result.best.keep_alive
    assert result.verdict.kind in ("advise.agent_change", "advise.agent_keep")
    fields = [key for step in result.request_settings for key in step.fields or ()]
    assert fields == ["promptCacheTtl", "cache_control", "max_tokens", "stream"]


def test_claude_code_settings_follow_each_projects_best_ttl(shared_data):
    projects = "marot_spotter", "entireio_cli", "entireio_git-sync"
    result = sim.advise(*(shared_data / "claude-code" / name for name in projects))
    assert result.verdict.kind == "advise.agent_change"
    assert result.best.name != result.best_by_ttl_alone.name
    section = next(s for s in build_advice_page(result).sections if s.title == "How to apply it")
    for ttl in ("5m", "1h"):
        assert f'"promptCacheTtl": "{ttl}"' in str(section.summary)


def test_session_known_to_be_over_gets_no_pings():
    settings = build_agent_scenario(duration="4h", pause=("4m", "9m"))
    settings["traffic"]["agents"] |= {"ends_known": True, "turns": 2, "pause": "7m"}
    result = sim.advise(settings)
    assert find_policy(result, 300, pings=True).pings == sum(result.pauses.returned)
    assert result.pauses.never_returned == 0


def test_ttl_for_one_provider_leaves_assumed_ttl_of_another_alone(tmp_path):
    rows = [
        f"{n * 5000 + turn * 1800},{model}-{n},{model},100000,0"
        for model in ("claude-sonnet-4-6", "gemini-3.8-flash")
        for n in range(30)
        for turn in range(4)
    ]
    path = tmp_path / "calls.csv"
    path.write_text("\n".join(["time,session,model,prompt_tokens,output_tokens", *rows]))
    result = sim.advise(path, settings={"provider.price_date": "2027-01-02"})
    assert result.best.ttl_s == 3600
    assert result.best.cost_usd.total == approx(30 * (0.60 + 3 * 0.03) + 120 * 0.15)
    assert {peak.model for peak in result.peaks.best} == {"claude-sonnet-4-6", "gemini-3.8-flash"}


def test_real_transcripts_with_several_models_and_sub_agents(shared_data):
    result = sim.advise(shared_data / "claude-code" / "packmindhub_context-evaluator")
    assert result.current.cost_usd.total == approx(result.logged.cost_usd.total, rel=0.01)
    assert result.clairvoyant.cost_usd < result.best.cost_usd.total < result.current.cost_usd.total
    assert len(result.peaks.best) == 3
    assert len(result.verdict.split()) <= 45
