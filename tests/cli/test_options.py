import json
import tomllib

import pandas as pd
import pytest

import sim

VERBS = ("run", "advise", "diagnose", "compare", "curves", "plan", "sweep", "calibrate", "init")


def test_each_verb_is_a_command_and_a_function(cachecast):
    listed = cachecast("--help").out
    for verb in (*VERBS, "explore"):
        assert f" {verb} " in listed
        assert "--set" in cachecast(verb, "--help").out
        assert getattr(sim, verb).__name__ == verb


@pytest.mark.parametrize(("ttl", "reads"), [("5m", 1), ("1h", 2)])
def test_set_reaches_the_study_and_json_is_its_result(cachecast, ttl, reads):
    done = cachecast(
        "run", "--json", "--set", "provider.ttl=off", "s.toml", f"--set=provider.ttl={ttl}"
    )
    assert done.status == 0
    assert json.loads(done.out)["provider"]["tokens"]["read"] == reads * 5000
    assert json.loads(done.out) == sim.run("s.toml", settings={"provider.ttl": ttl}).to_dict()


def test_overrides_apply_in_the_order_typed(cachecast):
    sets = ["parts.system.tokens=2k", "parts.system={tokens=3000}", "parts.system.tokens=4k"]
    done = cachecast("run", "s.toml", "--json", *(f"--set={each}" for each in sets))
    assert json.loads(done.out)["provider"]["tokens"]["read"] == 4000


@pytest.mark.parametrize(("name", "read"), [("r.csv", pd.read_csv), ("r.PARQUET", pd.read_parquet)])
def test_requests_are_written_beside_the_summary(cachecast, name, read):
    assert "Hit rate" in cachecast("run", "s.toml", "--requests", name).out
    assert read(name).read_tokens.tolist() == [0, 5000, 0]


def test_a_report_repeats_its_command(cachecast, tmp_path):
    assert cachecast("run", "s.toml", "--set", "seed=7", "--report", "r.html").status == 0
    assert "cachecast run s.toml --set seed=7" in (tmp_path / "r.html").read_text("utf-8")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.html", "s.toml"]


@pytest.mark.parametrize(("least", "status"), [("0.32", 0), ("33%", 1), ("0", 0), ("1", 1)])
def test_a_hit_rate_below_the_minimum_exits_1(cachecast, least, status):
    done = cachecast("diagnose", "s.toml", "--min-hit-rate", least, "--json")
    assert json.loads(done.out)["hit_rate"] == 5000 / 15_300
    assert done.status == status
    assert ("32.68%" in done.said) == bool(status)


def test_a_sweep_writes_its_table(cachecast):
    options = "--vary", "provider.ttl=5m,1h", "--replications", 1, "--jobs", 1, "--out", "t.csv"
    assert cachecast("sweep", "s.toml", *options).status == 0
    assert pd.read_csv("t.csv").hit_rate.tolist() == pytest.approx([5000 / 15_300, 10_000 / 15_300])


def test_init_prints_a_scenario_and_replaces_a_file_only_by_force(cachecast, tmp_path):
    printed, mine = cachecast("init").out, (tmp_path / "s.toml").read_text()
    assert "traffic" in tomllib.loads(printed)
    refused = cachecast("init", "--out", "s.toml")
    assert (refused.status, (tmp_path / "s.toml").read_text()) == (2, mine)
    assert "--force" in refused.said
    assert cachecast("init", "--out", "s.toml", "--force").out == ""
    assert (tmp_path / "s.toml").read_text("utf-8") == printed


def test_calibrate_writes_settings_that_predict_its_measurements(cachecast, tmp_path):
    rows = "".join(f"{tokens},{tokens / 1000}\n" for tokens in range(1000, 9000, 1000))
    (tmp_path / "m.csv").write_text(f"prompt_tokens,ttft_s\n{rows}")
    assert cachecast("calibrate", "m.csv", "--out", "fit.toml").status == 0
    alone = {"arrivals": {"at": [0]}, "message_tokens": 5500, "output_tokens": 1}
    fleet = sim.run("fit.toml", settings={"traffic.one": alone}).to_dict()["fleet"]
    assert fleet["ttft_s"]["mean"] == pytest.approx(5.5, rel=0.02)


def test_a_link_is_written_through(cachecast, tmp_path):
    (tmp_path / "link.csv").symlink_to("real.csv")
    cachecast("run", "s.toml", "--requests", "link.csv")
    assert len(pd.read_csv("real.csv")) == 3


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("rnu s.toml", "Did you mean run"),
        ("run s.toml --jsno", "Did you mean --json"),
        ("run s.toml --set", "--set: expected one argument"),
        ("run s.toml --jsn", "Did you mean --json"),
        ("run s.toml --report a.html --report b.html", "--report is given more than once"),
        ("run s.toml --set ttl", "KEY=VALUE"),
        ("run s.toml --set provider.tll=1h", "ttl"),
        ("run s.toml --set provider.ttl=5km", "provider.ttl"),
        ("run s.toml --set parts.system.tokens=-5", "negative"),
        ("run suport-agent", "support-agent"),
        ("run \x1b[2Jx.csv", "\\x1b[2Jx.csv: no such file"),
        ("run", "traffic"),
        ("sweep s.toml --jobs some", "--jobs"),
        ("diagnose s.toml --min-hit-rate 80", "80%"),
        ("diagnose s.toml --min-hit-rate nan", "80%"),
        ("explore --port 0", "--port"),
        # The input does not exist, so these show that the output is checked first.
        ("run absent.toml --requests r.xlsx", ".csv or .parquet"),
        ("run absent.toml --report s.toml", ".html"),
        ("run absent.toml --report nowhere/r.html", "nowhere/r.html: cannot be written"),
        ("sweep absent.toml --out directory.csv", "this is a directory"),
        ("run log.csv --requests ./log.csv", "one of the inputs"),
        ("run . --requests log.csv", "one of the inputs"),
    ],
)
def test_bad_input_gets_one_message_and_exit_2(cachecast, tmp_path, line, cause):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "log.csv").write_text("mine")
    done = cachecast(*line.split(" "))
    assert (done.status, done.out) == (2, "")
    assert cause in done.said
    assert done.said.isprintable()
    assert (tmp_path / "log.csv").read_text() == "mine"
