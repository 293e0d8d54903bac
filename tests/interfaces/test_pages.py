"""The explorer's controls, without a browser."""

import html
import re
from contextlib import suppress

import pytest
from streamlit.testing.v1 import AppTest

import sim
from sim import progress
from sim.explorer import links
from sim.formatting import format_usd
from tests.interfaces.scenarios import SMALL


def run_script(title, case):
    from unittest.mock import patch

    import streamlit as st

    from sim.explorer import main, pages

    title = st.session_state.get("page-title", title)
    groups = {"": [page for page in pages.EXPLORER_PAGES if page.title == title]}
    with patch.object(main, "PAGE_GROUPS", groups):
        main.main(case)


def open_explorer(title, *inputs, settings=None):
    case = sim.load(*inputs or [SMALL], settings=settings)
    return AppTest.from_function(run_script, args=(title, case), default_timeout=300).run()


def get_texts(app, style):
    assert not app.exception
    markup = "".join(element.proto.body for element in app.get("html"))
    return [
        html.unescape(t) for t in re.findall(f'class="cc-{style}(?: [^"]*)?"[^>]*>([^<]*)', markup)
    ]


def find_widget(widgets, label):
    return next(found for found in widgets if found.label == label)


def get_scenario(app):
    assert get_texts(app, "problem") == []
    return app.session_state.session.case.scenario


def test_trying_the_advice_gives_the_advised_bill_against_the_old_one():
    advice, app = sim.advise(SMALL), open_explorer("TTL and pings")
    find_widget(app.button, "Try this policy").click().run()
    session = app.session_state.session
    assert sim.run(session.case).provider.monthly_usd == pytest.approx(advice.best.monthly_usd)
    assert session.baseline.case.settings == SMALL
    assert get_texts(app, "value")[0] == format_usd(advice.best.monthly_usd)


def test_trying_the_fixes_gives_the_bill_after_the_last():
    last, app = sim.diagnose(SMALL).provider.fixes[-1], open_explorer("Why it misses")
    find_widget(app.button, "Try these fixes").click().run()
    fixed = sim.run(app.session_state.session.case)
    assert fixed.provider.cost_usd.total == pytest.approx(last.cost_usd)


def test_pings_follow_the_chosen_ttl_and_reset_undoes_both():
    app = open_explorer("The bill")
    find_widget(app.selectbox, "TTL").set_value(3600.0).run()
    find_widget(app.selectbox, "Keep-alive pings").set_value(2).run()
    assert (get_scenario(app).provider.ttl, get_scenario(app).keep_alive.every) == (3600, 3595)
    find_widget(app.button, "Reset").click().run()
    assert app.session_state.session.case.settings == SMALL


def test_another_model_drops_a_policy_that_it_does_not_offer():
    policy = {"provider.ttl": "1h", "keep_alive": {"every": "50m", "at_most": 1}}
    app = open_explorer("The bill", settings=policy)
    find_widget(app.selectbox, "Hosted model").set_value("claude-opus-5-6").run()
    assert get_scenario(app).provider.ttl == 3600
    find_widget(app.selectbox, "Hosted model").set_value("deepseek-v4-pro").run()
    assert (get_scenario(app).provider.ttl, get_scenario(app).keep_alive) == (None, None)


def test_a_monthly_spend_scales_the_traffic():
    app = open_explorer("The bill")
    find_widget(app.number_input, "or USD a month").set_value(4000).run()
    assert float(get_texts(app, "value")[0].strip("$").replace(",", "")) == pytest.approx(
        4000, rel=0.05
    )


def test_own_gpus_add_load_and_pool_use_to_the_latency_page():
    app = open_explorer("Latency")
    find_widget(app.toggle, "On my own GPUs").set_value(True).run()
    find_widget(app.number_input, "Replicas").set_value(2).run()
    assert get_texts(app, "verdict")[0].startswith("On 2 GPUs")
    titles = " ".join(get_texts(app, "title"))
    assert "Against load" in titles
    assert "KV cache usage" in titles
    find_widget(app.number_input, "Replicas").set_value(1000).run()
    assert "past the limit of 256" in get_texts(app, "problem")[0]


def test_a_long_study_waits_for_its_button():
    app = open_explorer("Sweep", settings={"seed": 77})
    assert get_texts(app, "verdict") == []
    find_widget(app.button, "Run the sweep").click().run()
    assert "1h" in get_texts(app, "verdict")[0]


def test_a_fault_shows_no_traceback_and_keeps_the_toolbar(monkeypatch):
    monkeypatch.setattr("sim.views.run.prompt.format_verdict", lambda uses: 1 / 0)
    app = open_explorer("The prompt", settings={"seed": 78})
    assert "a fault in cachecast" in get_texts(app, "problem")[0]
    assert find_widget(app.button, "Pin as baseline")


def test_the_time_limit_ends_a_muted_search_that_skips_refused_candidates(monkeypatch):
    def format_leniently(case):
        monkeypatch.setattr("sim.explorer.runner.TIMEOUT_S", -1)
        with suppress(Exception), progress.attach_listener(None):
            progress.report("Trying a candidate")
        return advice

    advice = sim.advise(SMALL)
    monkeypatch.setattr("sim.advise", format_leniently)
    app = open_explorer("TTL and pings", settings={"seed": 79})
    assert get_texts(app, "verdict") == []
    assert "the explorer's limit" in get_texts(app, "problem")[0]


def test_a_plan_can_be_kept_to_one_gpu():
    app = open_explorer("Capacity")
    find_widget(app.selectbox, "GPUs to choose from").set_value(("h200",)).run()
    assert list(get_scenario(app).plan.gpus) == ["h200"]
    find_widget(app.selectbox, "GPUs to choose from").set_value(None).run()
    assert not get_scenario(app).plan.gpus


def test_advice_on_a_fleets_traffic_says_that_it_is_about_a_hosted_api():
    assert (
        "on a hosted API" in get_texts(open_explorer("TTL and pings", "dgx-spark"), "baseline")[0]
    )
    assert get_texts(open_explorer("TTL and pings"), "baseline") == []


def test_a_risk_names_the_page_and_not_the_command():
    app = open_explorer("TTL and pings", "clock-in-prompt", settings={"duration": "1d"})
    assert "“Why it misses”" in "".join(element.proto.body for element in app.get("html"))


def test_a_link_without_its_log_does_not_fall_back_on_generated_traffic(tmp_path):
    (log := tmp_path / "log.csv").write_text(
        "time,prompt_tokens,output_tokens\n0,5000,9\n9,6000,9\n"
    )
    app = open_explorer("The bill", SMALL, log)
    (link,) = (code.value for code in app.code if "scenario=" in code.value)
    assert "traffic" not in links.decode_link(link.split("scenario=")[1].split("&")[0])


def test_the_verdict_is_drawn_before_the_break_evens_and_then_stays():
    previews = []
    with progress.attach_preview(previews.append):
        advice = sim.advise(SMALL)
    assert [(each.verdict, each.break_evens) for each in previews] == [(advice.verdict, [])]
    assert advice.break_evens


def test_naming_a_model_to_plan_for_switches_no_gpus_on():
    app = open_explorer("Capacity")
    find_widget(app.selectbox, "Open model").set_value("llama-3.1-8b").run()
    app.session_state["page-title"] = "Latency"
    assert "GPU" not in get_texts(app.run(), "verdict")[0]


@pytest.mark.parametrize(
    ("label", "key"),
    [
        ("Separate prefill and decode", "prefill"),
        ("KV cache tier", "tier"),
        ("Autoscale", "autoscale"),
    ],
)
def test_a_topology_is_switched_on_and_off(label, key):
    app = open_explorer("Latency", settings={"fleet.gpu": "h100"})
    find_widget(app.toggle, label).set_value(True).run()
    assert getattr(get_scenario(app).fleet, key) is not None
    assert get_texts(app, "verdict")
    find_widget(app.toggle, label).set_value(False).run()
    assert app.session_state.session.layers.overrides == {}


def switch_page(app, title):
    app.session_state["page-title"] = title
    return app.run()


def get_command(app):
    (command,) = (code.value for code in app.code if code.value.startswith("cachecast "))
    return command


def test_switching_own_gpus_on_constrains_no_plan():
    app = open_explorer("Latency")
    find_widget(app.toggle, "On my own GPUs").set_value(True).run()
    assert list(app.session_state.session.case.settings["fleet"]) == ["model"]


def test_a_fleet_that_is_switched_off_is_a_removable_override():
    app = open_explorer("Latency", settings={"fleet.gpu": "h100"})
    for label in ("`own GPUs off`", "Reset"):
        find_widget(app.toggle, "On my own GPUs").set_value(False).run()
        find_widget(app.button, label).click().run()
        assert get_texts(app, "verdict")[0].startswith("On 1 GPU")


def test_the_forecast_plans_a_fleet_only_with_own_gpus_on():
    app = open_explorer("Forecast", settings={"fleet.gpu": "h100", "forecast.months": 1})
    find_widget(app.button, "Run the forecast").click().run()
    assert "Throughout" in get_texts(app, "verdict")[0]
    find_widget(app.toggle, "On my own GPUs").set_value(False).run()
    find_widget(app.button, "Run the forecast").click().run()
    assert "Throughout" not in get_texts(app, "verdict")[0]
    assert get_command(app).endswith("--set plan=unset --set fleet=unset")


def test_an_error_of_a_control_stays_on_its_page():
    app = open_explorer("Before and after")
    assert get_texts(app.text_input[0].set_value("soon").run(), "problem")
    assert get_texts(switch_page(app, "The bill"), "problem") == []
    assert get_texts(app, "page") == ["The bill"]


def test_each_suggested_time_of_a_change_is_valid():
    app = open_explorer("Before and after")
    for text in re.split(", | or ", app.text_input[0].placeholder):
        app.text_input[0].set_value(text).run()
        assert app.session_state.session.case.settings["diff"] == {"at": text}


def test_the_ttl_control_shows_the_default_in_force():
    assert find_widget(open_explorer("The bill").selectbox, "TTL").placeholder == "5 min (default)"


def test_a_fleet_on_trial_is_listed_once_and_whole_and_locks_the_switch():
    app = open_explorer("Capacity")
    find_widget(app.button, "Plan the fleet").click().run()
    find_widget(app.button, "Try this fleet").click().run()
    assert "fleet.replicas = 1" in get_texts(app, "proposal")[0]
    assert get_texts(app, "baseline") == []
    assert find_widget(switch_page(app, "Latency").toggle, "On my own GPUs").disabled
