"""A sweep's metrics, against single runs and SciPy; and what it refuses."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import sim
from sim import limits, progress
from sim.scenario.sweep import parse_vary
from sim.simulation import traffic
from sim.views.page import Chart, Heatmap
from sim.views.sweep import build_sweep_page
from tests.notes import find_notes
from tests.sweep.scenarios import CHAT, TTLS, write_requests


def list_charts(result):
    return [block for section in build_sweep_page(result).sections for block in section.details()]


def test_intervals_and_paired_changes_are_students():
    def list_costs(ttl):
        runs = (sim.run(CHAT, settings={"provider.ttl": ttl, "seed": s}) for s in range(7, 11))
        return np.array([run.provider.cost_usd.total for run in runs])

    short, long = list_costs("5m"), list_costs("1h")
    result = sim.sweep(CHAT, settings={"seed": 7}, vary=TTLS, replications=4)
    actual = result.points[1].provider["cost_usd"]
    assert actual.mean == pytest.approx(long.mean())
    assert (actual.low, actual.high) == pytest.approx(
        stats.ttest_1samp(long, 0).confidence_interval()
    )
    assert actual.change == pytest.approx(long.mean() - short.mean())
    paired = stats.ttest_rel(long, short).confidence_interval()
    assert (actual.change_low, actual.change_high) == pytest.approx(paired)
    assert result.runs_frame["cost_usd"].tolist() == [*short, *long]
    assert result.frame["cost_usd_change_low"].tolist() == [0, actual.change_low]


def test_a_point_has_the_targets_that_run_has(tmp_path):
    path = tmp_path / "no-reads.csv"
    path.write_text("time,session,prompt_tokens,output_tokens\n0,a,3000,10\n60,a,4000,10\n")
    point, actual = sim.sweep(path, vary={"scale": [1, 2]}).points[0], sim.run(path)
    assert {target: metrics["hit_rate"].mean for target, metrics in point.targets.items()} == {
        "provider": actual.provider.hit_rate,
        "fleet": actual.fleet.hit_rate,
    }


@pytest.mark.parametrize(
    ("vary", "expected"),
    [
        # One GPU for 720 hours at $1.
        ({"fleet.gpu_hour_usd": [2, 1]}, "On the fleet, the lowest monthly cost is $720"),
        ({"fleet.gpu": ["a100", "h100"]}, "On the fleet, the lowest p95 TTFT"),
        ({"fleet.max_running": [500, 600]}, "On the fleet, the p95 TTFT is"),
        (TTLS, "On the hosted API, the lowest monthly cost"),
    ],
)
def test_the_verdict_is_about_the_target_and_metric_that_vary(vary, expected):
    result = sim.sweep(CHAT | {"fleet": {"gpu": "h100"}}, vary=vary, replications=1, jobs=1)
    assert build_sweep_page(result).verdict.startswith(expected)


def test_ticks_name_only_the_keys_that_differ_between_tables():
    vary = {"keep_alive": [{"every": "270s", "at_most": count} for count in (2, 4)]}
    chart = list_charts(sim.sweep(CHAT, vary=vary, replications=1, jobs=1))[0]
    assert chart.series[0].x == ["at_most 2", "at_most 4"]


def test_each_workload_is_built_once(monkeypatch):
    built, build = [], traffic.generate_workload

    def record_build(scenario):
        built.append((scenario.scale, scenario.seed))
        return build(scenario)

    monkeypatch.setattr(traffic, "generate_workload", record_build)
    result = sim.sweep(CHAT, vary=TTLS | {"scale": [1, 2]}, replications=2, jobs=1)
    build_sweep_page(result)
    assert sorted(built) == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_a_table_in_the_scenario_needs_no_quotes_around_keys():
    table = {"replications": 2, "vary": {"provider": {"ttl": ["5m", "1h"]}}}
    in_file = sim.sweep(CHAT | {"sweep": table})
    assert in_file.to_dict() == sim.sweep(CHAT, vary=TTLS, replications=2).to_dict()


def test_values_may_be_tables_arrays_or_unset():
    vary = {"keep_alive": [None, {"every": "270s", "at_most": 2}], "scale": np.arange(1, 3)}
    result = sim.sweep(CHAT, vary=vary, replications=1)
    assert [point.provider["pings"].mean > 0 for point in result.points] == [0, 0, 1, 1]
    assert result.frame["scale"].tolist() == [1, 2, 1, 2]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["confidence"] is None


def test_a_failed_point_is_reported_and_the_others_finish():
    result = sim.sweep(CHAT, vary={"provider.ttl": ["7m", "5m", "1h"]}, replications=2)
    assert (result.failed, result.baseline) == (1, 1)
    assert "provider.ttl" in result.points[0].error
    assert result.frame["error"].isna().tolist() == [False, True, True]
    assert "1 of 3 points failed." in build_sweep_page(result).risks
    assert math.isnan(list_charts(result)[0].series[0].y[0])


def test_settings_that_conflict_only_in_one_combination_fail_only_there():
    settings = {"keep_alive.every": "270s"}
    vary = {"keep_alive.min_tokens": [1000, 0], "keep_alive.at_most": [2, 0]}
    result = sim.sweep(CHAT, settings=settings, vary=vary, replications=1)
    assert [bool(point.error) for point in result.points] == [False, True, False, False]


def test_a_trace_without_randomness_has_no_intervals(tmp_path):
    table = write_requests(tmp_path / "requests.csv")
    result = sim.sweep(table, {"provider": CHAT["provider"]}, vary=TTLS, replications=3)
    assert result.confidence is None
    assert math.isnan(result.points[0].provider["cost_usd"].low)
    assert find_notes(result.caveats, "sweep.deterministic") == [{"replications": 3}]


def test_a_key_that_changes_nothing_is_named():
    vary = TTLS | {"provider.rules.lookback": [20, 30]}
    caveats = sim.sweep(CHAT, vary=vary, replications=1).caveats
    assert find_notes(caveats, "sweep.no_effect") == [{"key": "provider.rules.lookback"}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": {"provider.tll": ["5m", "1h"]}}, "Did you mean ttl"),
        ({"vary": {"scale": [1, 2], "provider.ttl": ["5m", "1x"]}}, "'1x' is not a duration"),
        ({"vary": {"provider.ttl": "5m"}}, "should be a valid list"),
        ({"vary": {"scale": []}}, "at least 1"),
        ({"vary": {"scale": [1, 1]}}, "twice"),
        ({"vary": {"curves.ttl": [1, 2]}}, "changes nothing"),
        ({"vary": {"provider": [{}], **TTLS}}, "lies within"),
        ({"vary": {"seed": [1, 2]}, "replications": 2}, "vary the seed already"),
        ({"vary": {"scale": range(1, 10**12)}}, "past the limit"),
        ({"vary": dict.fromkeys("abcdefgh", range(100))}, "past the limit"),
        ({"vary": TTLS, "replications": 10**9}, "past the limit"),
        ({"vary": TTLS, "replications": 0}, "replications"),
        ({"replications": 1}, "nothing to vary"),
        ({"vary": TTLS, "jobs": 0}, "--jobs 0"),
        ({"vary": TTLS, "scheduler": ""}, "empty"),
        ({"vary": TTLS, "scheduler": "tcp://127.0.0.1:1", "jobs": 2}, "leave it out"),
        ({"vary": TTLS, "out": "no/such/directory/table.csv"}, "cannot be written"),
    ],
)
def test_invalid_options_are_rejected_before_any_run(monkeypatch, options, message):
    monkeypatch.setattr(traffic, "generate_workload", lambda *_: pytest.fail("simulated"))
    with pytest.raises(sim.InputError, match=message):
        sim.sweep(CHAT, **options)


def test_tightened_limits_reach_every_run():
    with limits.override_limits(limits.Limits(requests=2000)):
        result = sim.sweep(CHAT, vary={"scale": [1, 100]}, replications=1)
    assert [bool(point.error) for point in result.points] == [False, True]
    with pytest.raises(sim.InputError, match="Every point"):
        sim.sweep(CHAT, vary={"provider.ttl": ["7m", "8m"]})


def test_progress_counts_runs():
    shares = []
    with progress.attach_listener(lambda task, share: shares.append(share)):
        sim.sweep(CHAT, vary=TTLS, replications=2, jobs=1)
    assert list(dict.fromkeys(shares)) == [0, 0.25, 0.5, 0.75]


def test_one_key_is_drawn_as_lines_and_two_as_a_heat_map():
    result = sim.sweep(CHAT, vary={"scale": [2, 1]}, replications=2)
    line = list_charts(result)[0]
    assert isinstance(line, Chart)
    assert line.series[0].x == [1, 2]
    assert line.series[0].high[0] == result.points[1].provider["monthly_usd"].high
    assert build_sweep_page(result).verdict.startswith("The lowest monthly cost is $")
    assert "with scale = 1:" in build_sweep_page(result).verdict
    result = sim.sweep(CHAT, vary=TTLS | {"scale": [1, 2, 3]}, replications=1)
    heat = list_charts(result)[0]
    assert isinstance(heat, Heatmap)
    assert (heat.y_labels, heat.x_labels) == (["5m", "1h"], ["1", "2", "3"])
    assert heat.values.ravel().tolist() == result.frame["monthly_usd"].tolist()


@pytest.mark.parametrize(
    ("option", "values"),
    [
        ("k=5m,1h", ["5m", "1h"]),
        (" k = 1, 2.5 ,true", [1, 2.5, True]),
        ("k=[1,2]", [1, 2]),
        ('k=["a","b"],["b"]', [["a", "b"], ["b"]]),
        ('k=unset,{every="270s",at_most=8}', ["unset", {"every": "270s", "at_most": 8}]),
        ('k="100,000",30/h', ["100,000", "30/h"]),
    ],
)
def test_vary_is_read_as_typed(option, values):
    assert parse_vary([option]) == {"k": values}


@pytest.mark.parametrize("options", [["k"], ["=1"], ["k=1,,2"], ["k=100,000"], ["k=1", "k=2"]])
def test_a_malformed_vary_is_refused(options):
    with pytest.raises(sim.InputError, match="--vary"):
        parse_vary(options)


def test_overloaded_points_are_marked():
    """A request of one second of prefill arrives every 0.6 s, which one replica cannot serve."""
    scenario = {
        "duration": "2m",
        "traffic": {"a": {"arrivals": {"every": 0.6}, "message_tokens": 1000}},
        "fleet": {"prefill_rate": "1000/s", "pool_tokens": "100k"},
    }
    result = sim.sweep(scenario, vary={"fleet.replicas": [1, 2]}, replications=1, jobs=1)
    assert [point["overloaded"] for point in result.to_dict()["points"]] == [True, False]
    assert result.frame["overloaded"].tolist() == [True, False]
