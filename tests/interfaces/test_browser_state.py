"""In a browser, the explorer's controls, figures and command agree after each kind of action."""

import json
import shlex

import pytest
from playwright.sync_api import expect

import sim
from sim.cli import execute_command
from sim.formatting import format_usd
from sim.scenario.toml_text import format_toml
from tests.interfaces.scenarios import SMALL
from tests.interfaces.test_browser import (
    assert_cost,
    build_link,
    locate_fact,
    open_page,
    open_tab,
    remove_upload,
    submit_editor,
    wait_until_idle,
)


@pytest.fixture
def transcripts(tmp_path):
    """Three Claude Code sessions in two projects, each with a write and then a read."""
    for number, project in enumerate(("shop", "shop", "blog")):
        (directory := tmp_path / "projects" / project).mkdir(parents=True, exist_ok=True)
        rows = [
            {
                "type": "assistant",
                "sessionId": f"s{number}",
                "uuid": f"u{number}{minute}",
                "timestamp": f"2026-06-0{number + 1}T09:0{minute}:00Z",
                "message": {
                    "id": f"msg_{number}{minute}",
                    "model": "claude-sonnet-4-6",
                    "usage": {"input_tokens": 0, "output_tokens": 0, field: 100_000},
                },
            }
            for minute, field in enumerate(
                ("cache_creation_input_tokens", "cache_read_input_tokens")
            )
        ]
        (directory / f"s{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return sorted(tmp_path.rglob("*.jsonl"))


def assert_verdict_usd(tab, session_count):
    """A session writes and reads 100,000 tokens at $3 a million: 0.3 × (1.25 + 0.1)."""
    expect(tab.locator(".cc-verdict")).to_contain_text(format_usd(session_count * 0.405)[:-1])
    wait_until_idle(tab)


def click_button(tab, name):
    tab.get_by_role("button", name=name, exact=True).click()


def locate_select(tab, label):
    return tab.get_by_test_id("stSelectbox").filter(has=tab.get_by_text(label, exact=True))


def assert_selected(tab, label, text):
    expect(locate_select(tab, label).get_by_role("combobox")).to_have_value(text)
    wait_until_idle(tab)


def select_option(tab, label, text):
    wait_until_idle(tab)  # A rerun would close the list.
    locate_select(tab, label).get_by_role("combobox").fill(text)
    tab.get_by_role("option", name=text, exact=True).click()


def read_command(tab):
    tab.get_by_role("button", name="Download").click()
    command = tab.get_by_test_id("stPopoverBody").locator("code").inner_text()
    tab.keyboard.press("Escape")
    return shlex.split(command)[1:]


def test_an_examples_what_if_survives_a_reload_and_never_reaches_a_log(
    browser_tab, explore_server, transcripts
):
    with open_tab(browser_tab, explore_server, build_link("", SMALL)) as tab:
        tab.get_by_placeholder("Your bill").fill("400")
        tab.get_by_placeholder("Your bill").press("Enter")
        expect(tab.locator(".st-key-overrides")).to_contain_text("scale")
        tab.get_by_role("button", name="Try this policy").click()
        expect(tab.locator(".cc-proposal")).to_contain_text("provider.ttl")
        expect(tab.get_by_role("button", name="Unpin baseline")).to_be_visible()
        wait_until_idle(tab)
        tab.reload()
        expect(tab.locator(".cc-proposal")).to_be_visible()
        open_page(tab, "The bill")
        tab.locator("input[type=file]").first.set_input_files(transcripts)
        assert_verdict_usd(tab, 3)
        expect(tab.locator(".cc-proposal, .st-key-overrides, .cc-baseline")).to_have_count(0)


def test_removed_uploads_leave_nothing_and_the_command_names_the_rest(
    browser_tab, explore_server, transcripts, tmp_path, monkeypatch, capsys
):
    (loose := tmp_path / "loose").mkdir()
    files = [path.copy_into(loose) for path in transcripts]
    (scenario := tmp_path / "free.toml").write_text("provider.price.discount = 1")
    monkeypatch.chdir(loose)
    with open_tab(browser_tab, explore_server, build_link("the-bill", SMALL)) as tab:
        drop_zone = tab.locator("input[type=file]").first
        drop_zone.set_input_files([*files, scenario])
        expect(tab.locator(".cc-verdict")).to_contain_text("$0")
        remove_upload(tab, scenario.name)
        assert_verdict_usd(tab, 3)
        assert execute_command([*read_command(tab), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["requests"] == 6
        tab.get_by_role("button", name="Pin as baseline").click()
        for path in files:
            remove_upload(tab, path.name)
        assert_cost(tab, SMALL)
        expect(tab.get_by_role("button", name="Pin as baseline")).to_be_visible()


def test_a_directory_keeps_its_projects_and_its_link_asks_for_it(
    browser_tab, explore_server, transcripts
):
    directory = transcripts[0].parents[1]
    with open_tab(browser_tab, explore_server, build_link("the-bill", SMALL)) as tab:
        tab.locator("input[type=file]").last.set_input_files(directory)
        assert_verdict_usd(tab, 3)
        for project in ("shop", "blog"):
            expect(tab.get_by_role("cell", name=project, exact=True)).to_be_visible()
        assert read_command(tab) == ["run", "projects"]
        select_option(tab, "TTL", "1 h")
        expect(tab.locator(".st-key-overrides")).to_contain_text("provider.ttl")
        wait_until_idle(tab)
        tab.reload()
        expect(tab.locator(".cc-pitch")).to_contain_text("Drop the logs")
        tab.locator("input[type=file]").last.set_input_files(directory)
        expect(tab.locator(".cc-verdict")).to_contain_text("$1.89")  # 3 × 0.3 × (2 + 0.1)


def test_project_names_do_not_depend_on_the_logs_location(transcripts):
    directory = transcripts[0].parents[1]
    assert set(sim.load(directory).workload.project_names) - {""} == {"shop", "blog"}
    assert set(sim.load(directory / "shop").workload.project_names) - {""} == {"shop"}


def test_a_fleet_on_trial_shows_its_target_and_constrains_no_later_plan(
    browser_tab, explore_server
):
    with open_tab(browser_tab, explore_server, build_link("capacity", SMALL)) as tab:
        click_button(tab, "Plan the fleet")
        verdict = tab.locator(".cc-verdict").inner_text()
        tab.get_by_role("button", name="Try this fleet").click()
        expect(tab.locator(".cc-proposal")).to_contain_text("the planned fleet")
        expect(tab.locator(".cc-verdict")).to_have_text(verdict)
        wait_until_idle(tab)
        assert "fleet=unset" in read_command(tab)
        open_page(tab, "Latency")
        expect(locate_fact(tab, "Target: TTFT p95 within 2 s")).to_contain_text("met")


def test_switching_own_gpus_off_and_on_keeps_the_fleet(browser_tab, explore_server):
    link = build_link("latency", sim.load("dgx-spark").settings)
    with open_tab(browser_tab, explore_server, link) as tab:
        verdict = tab.locator(".cc-verdict").inner_text()
        tab.get_by_text("On my own GPUs").click()
        expect(tab.locator(".cc-verdict")).not_to_contain_text("GPU")
        expect(tab.get_by_text("TTFT on the fleet")).to_have_count(0)
        tab.get_by_text("On my own GPUs").click()
        expect(tab.locator(".cc-verdict")).to_have_text(verdict)


def test_a_model_that_does_not_fit_fails_only_the_fleets_pages(browser_tab, explore_server):
    settings = SMALL | {"fleet": {"model": "llama-3.1-405b", "gpu": "h100"}}
    with open_tab(browser_tab, explore_server, build_link("latency", settings)) as tab:
        expect(tab.locator(".cc-problem")).to_be_visible()
        open_page(tab, "The bill")
        assert_cost(tab, SMALL)
        open_page(tab, "Latency")
        tab.get_by_text("Engine, parallelism").click()
        select_option(tab, "Tensor parallel", "16")
        expect(tab.locator(".cc-verdict")).to_contain_text("On 16 GPUs")


def test_ping_controls_show_every_setting_that_is_billed(browser_tab, explore_server):
    settings = SMALL | {"keep_alive": {"every": "4m", "at_most": 0, "shared": True}}
    with open_tab(browser_tab, explore_server, build_link("the-bill", settings)) as tab:
        assert_selected(tab, "Keep-alive pings", "shared prefix only")
        assert_selected(tab, "A ping every", "4m")
    with open_tab(browser_tab, explore_server, build_link("the-bill", SMALL)) as tab:
        select_option(tab, "Keep-alive pings", "up to 12")
        assert_selected(tab, "A ping every", "295s")
        assert_cost(tab, SMALL, settings={"keep_alive": {"every": 295, "at_most": 12}})


def test_a_clock_moved_last_is_explained_and_gets_a_breakpoint(browser_tab, explore_server):
    changes = {
        "parts.clock": {"tokens": 12, "changes": "1m"},
        "traffic.chat.prompt": ["system", "manual", "history", "message", "clock"],
    }
    link = build_link("the-prompt", sim.load(SMALL, settings=changes).settings)
    with open_tab(browser_tab, explore_server, link) as tab:
        assert_selected(tab, "A clock in the prompt changes", "every minute")
        expect(tab.locator(".cc-baseline")).to_contain_text("breakpoint after “message”")
        tab.locator(".st-key-breakpoints input").fill("message")
        tab.get_by_role("option", name="message", exact=True).click()
        markers = [{"after": name} for name in ("shared", "prompt", "message")]
        assert_cost(tab, SMALL, settings=changes | {"provider.markers": markers})
        expect(tab.locator(".cc-baseline")).to_have_count(0)


def test_the_sweep_suggests_valid_pings_and_names_no_flag(browser_tab, explore_server):
    settings = {key: value for key, value in SMALL.items() if key != "sweep"}
    with open_tab(browser_tab, explore_server, build_link("sweep", settings)) as tab:
        select_option(tab, "Vary", "keep_alive")
        expect(tab.locator(".st-key-overrides")).to_contain_text("sweep")
        click_button(tab, "Run the sweep")
        expect(tab.locator(".cc-verdict")).to_be_visible()
        wait_until_idle(tab)
        tab.get_by_label("Values").first.fill("1,,2")
        tab.get_by_label("Values").first.press("Enter")
        expect(tab.locator(".cc-problem")).to_contain_text("keep_alive")
        expect(tab.locator(".cc-problem")).not_to_contain_text("--")


def test_an_override_is_removed_by_its_button(browser_tab, explore_server):
    with open_tab(browser_tab, explore_server, build_link("the-bill", SMALL)) as tab:
        tab.get_by_text("Edit scenario").click()
        submit_editor(tab, format_toml(SMALL | {"scale": 2, "seed": 5}))
        assert_cost(tab, SMALL, settings={"scale": 2, "seed": 5})
        tab.get_by_role("button", name="scale = 2").click()
        assert_cost(tab, SMALL, settings={"seed": 5})
