"""The explorer and its reports, used in Chromium as a person would."""

import csv
import json
import re
from contextlib import contextmanager

from playwright.sync_api import expect

import sim
from sim.cli import execute_command
from sim.explorer import links
from sim.explorer.pages import EXPLORER_PAGES, PAGE_GROUPS
from sim.formatting import format_usd
from tests.interfaces.scenarios import SMALL

TIMEOUT_MS = 120_000  # The first answer may have kernels to compile.
expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def open_tab(tab, server, path=""):
    """Open a new session, and check that it asked nothing of any other server and had no fault."""
    asked = []
    tab.set_default_timeout(TIMEOUT_MS)
    tab.goto("about:blank")
    tab.on("request", lambda request: asked.append(request.url))
    tab.goto(f"{server.url}/{path}")
    wait_until_idle(tab)
    yield tab
    assert "Traceback" not in server.log.read_text()
    assert [url for url in asked if not url.startswith((server.url, "data:", "blob:"))] == []
    assert not any("fetched" in url for url in asked)


def build_link(page, settings):
    return f"{page}?scenario={links.encode_link(settings)}"


def wait_until_idle(tab):
    tab.wait_for_selector('[data-test-script-state="notRunning"] .cc-name')


def open_page(tab, title):
    (group,) = (name for name, pages in PAGE_GROUPS.items() if title in [p.title for p in pages])
    tab.get_by_test_id("stTopNavSection").filter(has_text=group).first.click()
    tab.get_by_role("menuitem", name=title, exact=True).click()
    tab.wait_for_url(re.compile(r"/(\?|$)" if title == "TTL and pings" else title.lower()[-4:]))
    wait_until_idle(tab)


def locate_fact(tab, label):
    return tab.locator(".cc-fact", has_text=label).first


def assert_cost(tab, *inputs, settings=None):
    usd = sim.run(*inputs, settings=settings).provider.monthly_usd
    expect(locate_fact(tab, "Cost a month").locator(".cc-value")).to_have_text(format_usd(usd))
    wait_until_idle(tab)


def download_file(tab, label, directory):
    button = tab.get_by_role("button", name=label, exact=True)
    if not button.is_visible():
        tab.get_by_role("button", name="Download").click()
    with tab.expect_download() as started:
        button.click()
    path = directory / started.value.suggested_filename
    started.value.save_as(path)
    return path


def remove_upload(tab, name):
    tab.get_by_role("button", name=f"Remove {name}").click()


def submit_editor(tab, text):
    editor = tab.locator(".st-key-editor textarea")
    expect(editor).not_to_have_value("")  # It is drawn empty, and then filled.
    editor.fill(text)
    tab.get_by_role("button", name="Apply").click()


def test_it_opens_on_a_worked_example(browser_tab, streamlit_server):
    with open_tab(browser_tab, streamlit_server) as tab:
        expect(tab.locator(".cc-verdict")).to_contain_text("a month")
        expect(tab.locator(".cc-risks")).to_be_visible()
        expect(tab.get_by_text("Prices as of")).to_be_visible()


def test_every_page_answers_its_question_with_a_chart(browser_tab, explore_server):
    asked = set()
    settings = SMALL | {"diff": {"at": "12h"}, "fleet": {"gpu": "h100"}, "forecast": {"months": 2}}
    with open_tab(browser_tab, explore_server, build_link("", settings)) as tab:
        for question in EXPLORER_PAGES:
            open_page(tab, question.title)
            if question.button:
                tab.get_by_role("button", name=question.button).click()
            tab.wait_for_function(
                "seen => ![undefined, ...seen].includes("
                "document.querySelector('.cc-verdict')?.innerText)",
                arg=list(asked),
            )
            wait_until_idle(tab)
            asked.add(tab.locator(".cc-verdict").inner_text())
            assert tab.locator(".cc-problem").all_inner_texts() == []
            expect(tab.locator(".js-plotly-plot .main-svg").first).to_be_visible()
    assert len(asked) == len(EXPLORER_PAGES)


def test_a_what_if_is_compared_shared_and_downloaded(browser_tab, explore_server, tmp_path, capsys):
    changes = {"traffic.chat.turns": {"geometric": 4}}
    with open_tab(browser_tab, explore_server, build_link("the-bill", SMALL)) as tab:
        tab.get_by_role("button", name="Pin as baseline").click()
        expect(tab.get_by_text("Baseline pinned")).to_be_visible()
        tab.get_by_role("slider", name="Turns a session").press("ArrowRight")
        assert_cost(tab, SMALL, settings=changes)
        before, after = (sim.run(SMALL, settings=s).provider.monthly_usd for s in ({}, changes))
        expect(locate_fact(tab, "Cost a month")).to_contain_text(f"+{format_usd(after - before)}")
        scenario, table, report = (
            download_file(tab, label, tmp_path) for label in ("Scenario", "Table", "Report")
        )
        tab.keyboard.press("Escape")
        tab.get_by_role("button", name="Share").click()
        shared = tab.locator("code", has_text="?scenario=").inner_text()

    with open_tab(browser_tab, explore_server, shared.split("/", 3)[3]) as tab:
        assert_cost(tab, SMALL, settings=changes)

    assert execute_command(["run", str(scenario), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["provider"]["monthly_usd"] == after
    assert len(list(csv.DictReader(table.read_text().splitlines()))) == printed["requests"]

    tab.context.set_offline(True)
    try:
        tab.goto(report.as_uri())
    finally:
        tab.context.set_offline(False)
    expect(tab.locator(".cc-verdict")).to_contain_text(format_usd(after))
    assert tab.locator(".chart:has(.main-svg)").count() == tab.locator(".chart").count() > 3
    expect(tab.locator("pre.scenario")).to_contain_text("turns = { geometric = 4 }")


def test_logs_are_dropped_in_and_a_bad_file_loses_nothing(browser_tab, explore_server, tmp_path):
    header = "time,session,prompt_tokens,output_tokens,read_tokens,written_tokens,model\n"
    logs = [tmp_path / f"day {number}.csv" for number in range(3)]
    for number, log in enumerate(logs):
        start = f"2026-06-0{number + 1}T09:0"
        log.write_text(
            f"{header}{start}0:00Z,s{number},100000,0,0,100000,claude-sonnet-4-6\n"
            f"{start}1:00Z,s{number},100000,0,100000,0,claude-sonnet-4-6\n"
        )
    (tmp_path / "notes.csv").write_text("shopping,list\nmilk,2\n")
    with open_tab(browser_tab, explore_server, build_link("the-bill", SMALL)) as tab:
        drop_zone = tab.locator("input[type=file]").first
        drop_zone.set_input_files(tmp_path / "notes.csv")
        problem = tab.locator(".cc-problem")
        expect(problem).to_contain_text("notes.csv")
        assert str(explore_server.directory) not in problem.inner_text()
        remove_upload(tab, "notes.csv")
        assert_cost(tab, SMALL)
        drop_zone.set_input_files(logs)
        # Three times a write and a read of 100,000 tokens at $3 a million: 3 × 0.3 × 1.35.
        expect(tab.locator(".cc-verdict")).to_contain_text(re.compile(r"\$1\.2[12]"))
        expect(tab.get_by_text("Model check").first).to_be_visible()


def test_editor_shows_errors_inline_and_escapes_names(browser_tab, explore_server):
    name = "$1 and $2 **b** <img src=/fetched> ![x](/fetched) :smile:"
    scenario = (
        f'name = "{name}"\nduration = "1h"\n[parts]\n"{name}" = {{ tokens = 2000 }}\n[provider]\n'
        f'[traffic.chat]\nprompt = ["{name}"]\narrivals = {{ poisson = "60/h" }}\n'
    )
    with open_tab(browser_tab, explore_server, build_link("the-prompt", SMALL)) as tab:
        tab.get_by_text("Edit scenario").click()
        submit_editor(tab, 'durration = "1h"')
        expect(tab.locator(".cc-problem")).to_contain_text("Did you mean duration?")
        assert_cost(tab, SMALL)
        submit_editor(tab, scenario.replace("60/h", "1e9/s"))
        expect(tab.locator(".cc-problem")).to_contain_text("past the limit of 3,000,000")
        submit_editor(tab, scenario)
        for location in (".cc-name", ".st-key-part button", ".cc-table td"):
            expect(tab.locator(location).first).to_have_text(name)
        expect(tab.locator(".ytick").first).to_contain_text("$1 and $2 **b** <img")


def test_a_chart_with_long_labels_keeps_its_bars_on_a_phone(browser_tab, explore_server):
    desktop_size = browser_tab.viewport_size
    browser_tab.set_viewport_size({"width": 390, "height": 800})
    try:
        with open_tab(browser_tab, explore_server, "why-it-misses") as tab:
            assert tab.locator(".barlayer .point").first.bounding_box()["width"] > 80
    finally:
        browser_tab.set_viewport_size(desktop_size)
