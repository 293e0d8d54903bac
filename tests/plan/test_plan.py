"""What `plan` says about its fleet, on traffic whose answers can be worked out on paper."""

import json
import math

import pytest

import sim
from sim import progress
from sim.simulation.memo import Memo, share_memo
from sim.views.page import Chart
from sim.views.plan import build_plan_page
from tests.plan.scenarios import CHAT, make_steady_scenario

# Sessions of 10,000 tokens come back every 100 s: ten fit the pool, and cold they take a second.
ROTATION = {
    "duration": "30m",
    "parts": {"own": {"tokens": 10_000, "per": "session"}},
    "traffic": {"a": {"arrivals": {"every": 300}, "prompt": ["own"], "turns": 24, "pause": 100}},
    "fleet": {"prefill_rate": "10k/s", "pool_tokens": "100k", "block_tokens": 1000},
    "plan": {"ttft": 0.5, "percentile": 80, "headroom": 0, "replications": 1, "loads": [1, 5]},
    "compare": {"models": "claude-haiku-4-5"},
}


@pytest.fixture(scope="module")
def steady_plan():
    """Ten requests in three seconds, of a second each: four replicas, which 1.2 times fills."""
    return sim.plan(
        make_steady_scenario(0.3), settings={"plan.ttft": 2.5, "plan.loads": 2, "fleet.replicas": 3}
    )


def test_the_decision_and_its_prices(steady_plan):
    tokens_a_month = 1000 / 0.3 * 30 * 86_400
    assert (steady_plan.fleet.replicas, steady_plan.fleet.monthly_usd) == (4, 2880)
    assert steady_plan.fleet.million_tokens_usd == pytest.approx(2880e6 / tokens_a_month)
    assert (steady_plan.current.replicas, steady_plan.current.peak.meets) == (3, False)
    assert build_plan_page(steady_plan).verdict.startswith(
        "Run 4 × GPU with least loaded routing for $2,880 a month"
    )
    assert sim.run(
        steady_plan.case, settings=steady_plan.fleet.settings
    ).fleet.monthly_usd == pytest.approx(2880)


def test_the_fleet_fails_where_arrivals_outrun_prefill(steady_plan):
    assert 1.1 < steady_plan.limit.holds_to < steady_plan.limit.fails_at < 1.3
    assert steady_plan.gives_out == "prefill"
    assert [(load.multiple, load.replicas) for load in steady_plan.loads] == [(1, 4), (2, 7)]
    assert [load.peak.overloaded for load in steady_plan.loads] == [False, True]
    assert [load.prefill_multiple for load in steady_plan.loads] == pytest.approx([1, 2], rel=0.02)


def test_summary_gives_the_gpus_and_the_apis_price_at_the_higher_load(steady_plan):
    risks = " ".join(build_plan_page(steady_plan).risks)
    assert "2× the traffic needs 7 × GPU at $5,040 a month" in risks
    assert "At 2× the traffic that is $17,280, against $5,040 for GPUs" in risks
    assert "fleet.model is not set" not in risks


def test_default_model_is_the_first_risk():
    fleet = {"gpu": "h100", "tensor_parallel": 1, "router": "prefix"}
    result = sim.plan(make_steady_scenario(2) | {"fleet": fleet}, settings={"plan.tiers": "none"})
    assert (
        build_plan_page(result)
        .risks[0]
        .startswith("fleet.model is not set, so the GPUs run llama-3.1-8b.")
    )


def test_no_fleet_is_planned_that_run_would_show_to_miss_the_target():
    # The first use of each of 20 documents takes 3 s, which is 6% of all requests.
    scenario = make_steady_scenario(10) | {
        "duration": 3200,
        "parts": {"doc": {"tokens": 3000, "variants": 20}},
    }
    scenario["traffic"]["a"] |= {"prompt": ["doc"], "message_tokens": 0}
    assert sim.plan(scenario).fleet is None
    result = sim.plan(scenario, settings={"duration": 6400})
    served = sim.run(result.case, settings=result.fleet.settings).fleet
    assert result.from_cold.ttft_s == served.ttft_s.p95 <= 1.05


def test_a_higher_load_is_sized_with_the_same_headroom():
    settings = {"plan.ttft": 2.5, "plan.headroom": 0.4, "plan.loads": 2}
    assert sim.plan(make_steady_scenario(0.3), settings=settings).loads[-1].replicas == math.ceil(
        2 * 1.4 / 0.3
    )


def test_break_even_is_the_fleets_price_over_the_apis(steady_plan):
    api_usd = 1.0 * 1000 / 0.3 * 30 * 86_400 / 1e6  # Haiku's $1 for a million uncached tokens.
    (actual,) = steady_plan.break_even
    assert actual.monthly_usd == pytest.approx(api_usd)
    assert (actual.multiple, actual.within_capacity) == (pytest.approx(2880 / api_usd), True)


def test_a_lost_replica_is_never_recovered_from_if_the_rest_cannot_keep_up(steady_plan):
    failures = {failure.kind: failure for failure in steady_plan.shocks}
    assert (failures["lose"].meets, failures["lose"].recovery_s) == (False, math.inf)
    assert (failures["deploy"].meets, failures["deploy"].recovery_s) == (True, 0)


def test_a_slower_model_changes_the_plan():
    # In flight: 1 / 0.3 as modelled, 1.2 / 0.3 + a little when slower, 0.8 / 0.3 when faster.
    actual = sim.plan(make_steady_scenario(0.29), settings={"plan.ttft": 1.25}).sensitivity
    assert (actual.faster.fleet.replicas, actual.slower.fleet.replicas) == (3, 5)
    assert not actual.slower.peak.meets


def test_an_uncalibrated_plan_is_sized_at_both_ends_of_its_engines_error_range():
    traffic = {"arrivals": {"every": 0.1}, "message_tokens": 8000, "output_tokens": 2}
    plan = {"ttft": 1, "headroom": 0, "replications": 1, "loads": [1], "routers": ["round_robin"]}
    scenario = {"duration": "2m", "traffic": {"a": traffic}, "fleet": {"gpu": "h100"}, "plan": plan}
    result = sim.plan(scenario)
    faster, slower = result.sensitivity.faster, result.sensitivity.slower
    assert (faster.prefill_factor, slower.prefill_factor) == result.calibration.ttft_range
    assert faster.fleet.gpus < slower.fleet.gpus


def test_on_a_fixed_pool_prefill_grows_far_faster_than_traffic():
    result = sim.plan(ROTATION)
    today, grown = result.loads
    assert result.fleet.replicas == 1
    assert today.peak.hit_rate > 0.85
    assert grown.prefill_multiple > 25
    assert result.gives_out == "pool"
    assert grown.replicas == 3  # Thirty sessions at once.
    failures = {failure.kind: failure for failure in result.shocks}
    assert failures["lose"].ttft_s == math.inf
    for kind in ("restart", "deploy"):  # Each session under way is computed once more.
        assert 40_000 <= failures[kind].extra_prefill_tokens <= 60_000
        assert 0 < failures[kind].recovery_s < 200


def test_each_variant_is_priced_by_the_replicas_that_it_saves():
    result = sim.plan(ROTATION, settings={"scale": 3, "plan.loads": 1, "fleet.gpu_hour_usd": 1})
    variants = {variant.name: variant for variant in result.levers}
    assert result.fleet.replicas == 2  # Eighteen sessions at once.
    assert (variants["fp8_cache"].replicas, variants["fp8_cache"].change_usd) == (1, -720)
    assert (variants["one_more_replica"].replicas, variants["one_more_replica"].change_usd) == (
        3,
        720,
    )
    assert variants["affinity"].in_plan
    assert variants["affinity"].peak.hit_rate < result.fleet.peak.hit_rate - 0.2
    assert (variants["tier"].replicas, variants["tier"].change_usd) == (1, -720 + 64 * 3)


def test_decode_can_be_the_bottleneck():
    scenario = make_steady_scenario(
        1, 10, 100, prefill_rate=None, step={"token_s": 1e-6, "request_s": 0.003}
    )
    scenario["fleet"].pop("prefill_rate")
    result = sim.plan(scenario, settings={"plan.ttft": None, "plan.tpot": "10ms"})
    assert result.gives_out == "decode"


def test_a_lost_replica_is_reported_by_the_tpot_that_it_misses():
    scenario = make_steady_scenario(0.25, 10, 100, step={"token_s": 1e-6, "request_s": 0.003})
    scenario["fleet"].pop("prefill_rate")
    result = sim.plan(scenario, settings={"plan.ttft": None, "plan.tpot": "10ms"})
    (risk,) = (risk for risk in build_plan_page(result).risks if "replica lost" in risk)
    assert "with a p95 TPOT of" in risk


@pytest.mark.parametrize(
    ("scenario", "settings", "kind", "expected"),
    [
        (make_steady_scenario(9, 5000), {}, "prefill_too_slow", {"ttft_s": 5}),
        (
            make_steady_scenario(9, 10, 10, decode_rate="5/s"),
            {"plan.tpot": 0.1},
            "decode_too_slow",
            {"tpot_s": 0.2},
        ),
        (make_steady_scenario(0.1), {"plan.max_replicas": 4}, "replica_limit", {"replicas": 4}),
        (
            make_steady_scenario(9, 900, 900, pool_tokens=1000),
            {},
            "request_too_long",
            {"tokens": 1800},
        ),
        (  # Seed 4 draws no long prompt, and seed 5 does.
            make_steady_scenario(
                9, {"choice": {"values": [100, 1800], "weights": [200, 1]}}, pool_tokens=1000
            ),
            {"seed": 4, "plan.replications": 2},
            "request_too_long",
            {"tokens": 1800},
        ),
    ],
)
def test_reason_that_no_fleet_meets_the_target(scenario, settings, kind, expected):
    result = sim.plan(scenario, settings=settings)
    assert result.fleet is None
    assert result.reason.kind == f"plan.{kind}"
    assert {key: result.reason.values[key] for key in expected} == pytest.approx(expected, rel=0.01)
    assert result.reason in build_plan_page(result).risks
    assert result.frame.empty


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plan.gpus": "h10"}, "Did you mean h100"),
        ({"plan.routers": "prefixes"}, "Did you mean prefix"),
        ({"plan.gpus": "h100", "plan.gpu_hour_usd.b200": 3}, "plan.gpu_hour_usd"),
        ({"plan.percentile": 0.95}, "percentile from 50 to 100"),
        ({"plan.headroom": 20}, "not a share"),
        ({"plan.loads": [2, 2]}, "twice"),
        ({"fleet.gpu": "rtx-4090", "plan.tensor_parallel": 1}, "does not fit"),
        ({"fleet": {"prefill_rate": "9/s"}, "plan.gpus": "h100"}, "only speeds"),
        ({"fleet.gpu_hour_usd": 0}, "Give a price"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(sim.InputError, match=message):
        sim.plan(CHAT, settings=settings)


def test_the_report_has_its_sections_in_order_and_progress_never_goes_back():
    extras = {"keep_alive": {"every": 20, "at_most": 1}, "answer_cache": {"intents": 1000}}
    settings = extras | {"plan.gpus": "h200", "plan.loads": 2, "plan.replications": 1}
    shares = []
    with progress.attach_listener(lambda task, share: shares.append(share)):
        result = sim.plan(CHAT, settings=settings)
    later = shares[max(index for index, share in enumerate(shares) if not share) :]
    assert later == sorted(later)
    costs = [option.monthly_usd for option in (result.fleet, *result.runners_up)]
    assert len(costs) == 3
    assert costs == sorted(costs)
    sections = build_plan_page(result).sections
    assert [section.title.split()[0] for section in sections] == [
        *("Set", "Launch", "The", "The", "Cost", "The", "KV", "More", "Single", "Against"),
        *("Restart,", "If", "Replay"),
    ]
    charts = {b.title: b for s in sections for b in s.details() if isinstance(b, Chart)}
    assert [series.name for series in charts["TTFT against load"].series] == [
        "first in a session",
        "after a pause",
        "all requests",
    ]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["fleet"]["gpu"] == "h200"
    frames = (result.frame, result.load_frame, result.lever_frame, result.shock_frame)
    assert [len(frame) for frame in frames] == [3, 2, 4, 3]


def test_shared_memo_does_not_change_the_plan(steady_plan):
    with share_memo(Memo()):
        sim.compare(steady_plan.case)
        results = [sim.plan(steady_plan.case) for _ in range(2)]
    for result in results:
        assert result.to_dict() == steady_plan.to_dict()
        assert result.curve.keys() == steady_plan.curve.keys()
