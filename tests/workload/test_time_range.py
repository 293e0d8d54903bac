"""`log.since` and `log.until`."""

import pytest
from pytest import approx

import sim
from sim.views.run import build_run_page
from tests.logs.generate import build_agent_scenario, simulate_logged_calls, write_table

ROWS = [
    "2027-01-03T23:50:00Z,a,10000,0,0,10000",
    "2027-01-04T00:20:00Z,a,11000,0,0,11000",
    "2027-01-04T00:21:00Z,a,12000,0,11000,1000",
    "2027-01-05T00:00:00Z,b,5000,0,0,5000",
]


@pytest.fixture
def log(tmp_path):
    header = "time,session,prompt_tokens,output_tokens,read_tokens,written_tokens"
    (path := tmp_path / "log.csv").write_text("\n".join([header, *ROWS]))
    return path


@pytest.mark.parametrize(
    ("settings", "prompt_tokens"),
    [
        ({"since": "2027-01-04"}, 28_000),
        ({"until": "2027-01-04"}, 33_000),
        ({"until": "2027-01-04T00:21:00"}, 21_000),
        ({"since": "2027-01-04 01:21+01:00"}, 17_000),
        ({"since": "1h"}, 5000),
        ({"since": "1d", "until": "1h"}, 23_000),
    ],
)
def test_range_selects_requests(log, settings, prompt_tokens):
    result = sim.run(log, settings={"log": settings})
    assert result.provider.tokens.prompt == prompt_tokens


@pytest.mark.parametrize(("ttl", "read_tokens"), [("5m", 11_000), ("1h", 21_000)])
def test_earlier_requests_warm_the_cache_under_each_policy(log, ttl, read_tokens):
    settings = {"log.since": "2027-01-04", "log.until": "2027-01-04", "provider.ttl": ttl}
    assert sim.run(log, settings=settings).provider.tokens.read == read_tokens


@pytest.mark.parametrize("policy", [{}, {"provider.ttl": "1h"}])
def test_two_ranges_sum_to_the_whole_log(tmp_path, policy):
    calls = simulate_logged_calls(
        sim.load(build_agent_scenario(duration="6h"), settings={"provider.ttl": "5m"})
    )
    log = write_table(tmp_path / "log.csv", calls)
    ranges = {}, {"log.until": "2026-06-01T03:00"}, {"log.since": "2026-06-01T03:00"}
    whole, *parts = (
        sim.run(log, settings=policy | each).provider.cost_usd.total for each in ranges
    )
    assert sum(parts) == approx(whole)
    for verb in (sim.advise, sim.diagnose):
        check = verb(log, settings=ranges[2]).logged
        assert check.replay_error == approx(0, abs=1e-6)
        assert check.blind_error == approx(0, abs=0.1)


@pytest.mark.parametrize("since", ["2028-01-01", "yesterday", "2027-13-01"])
def test_empty_or_invalid_range_is_an_error(log, since):
    with pytest.raises(sim.InputError, match=r"log\.since"):
        sim.run(log, settings={"log.since": since})


def test_the_verdict_names_only_the_models_in_the_range(tmp_path):
    rows = "2027-01-01,claude-haiku-4-5,5000,10", "2027-01-05,claude-sonnet-4-6,5000,10"
    (log := tmp_path / "log.csv").write_text(
        "\n".join(["time,model,prompt_tokens,output_tokens", *rows])
    )
    verdict = build_run_page(sim.run(log, settings={"log.since": "1d"})).verdict
    assert verdict.startswith("On claude-sonnet-4-6")
