"""Every page of the explorer in a real browser, on a small and a large input."""

import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import shapes
from benchmarks.measure import Table, format_seconds

_GROUPS = '[data-testid="stTopNavSection"]'
_TITLES = (
    *("The bill", "The prompt", "Why it misses", "Before and after", "Latency", "Cache size"),
    *("Capacity", "Providers", "Forecast", "Sweep"),
)
_ANSWER = ".cc-verdict, .cc-problem"
_BUTTON = ".st-key-start button"
_IDLE = '[data-test-script-state="notRunning"]'
_OPTIONS = ("--set", "diff.at=1d", "--set", "forecast.months=3")
_TIMEOUT_MS = 600_000


def measure_explorer(inputs):
    # Here, so that the other groups do not count their memory.
    from playwright.sync_api import sync_playwright

    from tests.interfaces.conftest import BROWSER_FLAGS, start_server

    given = {
        "`support-agent`": "support-agent",
        "117,000 agent requests": inputs.write_scenario(shapes.build_agents, 117_000),
    }
    table = Table(
        "The explorer",
        ["Page", *given],
        "Seconds on the clock, from the click to the verdict and then to the last figure, with the "
        "browser on the same machine. The first row includes loading the page and the kernels.",
    )
    chromium = shutil.which("chromium") or sys.exit("The explorer's benchmark needs chromium.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS)
        walks = [_visit_pages(browser, start_server, path) for path in given.values()]
    for page in walks[0]:
        table.add(page, *(table.check("→" in walk[page], walk[page]) for walk in walks))
    yield table


def _visit_pages(browser, start_server, given):
    with (
        tempfile.TemporaryDirectory() as directory,
        start_server(Path(directory), "-m", "sim", "explore", given, *_OPTIONS, "--port") as server,
        browser.new_page(viewport={"width": 1900, "height": 1000}) as page,
    ):
        page.set_default_timeout(_TIMEOUT_MS)
        times = {"Opening": _time_action(page, lambda: page.goto(server.url, wait_until="commit"))}
        control = page.get_by_role("slider", name="Turns a session")
        control.focus()  # Waits for the browser, which is still drawing the charts.
        page.evaluate("new Promise(requestIdleCallback)")
        times["A control on that page"] = _time_action(page, lambda: control.press("ArrowRight"))
        for title in _TITLES:
            link = page.get_by_role("menuitem", name=title, exact=True)
            for group in page.locator(_GROUPS).all():
                page.keyboard.press("Escape")
                group.click()
                page.get_by_role("menuitem").first.wait_for()
                if link.count():
                    break
            times[title] = _time_action(page, link.click)
        return times


def _wait_for(page, selector):
    """A locator's own wait looks only twice a second after the first moments."""
    page.wait_for_function("css => document.querySelector(css)", arg=selector, polling=20)


def _time_action(page, act):
    page.evaluate(f"document.querySelectorAll('{_ANSWER}').forEach(e => e.className = '')")
    start_s = time.monotonic()
    act()
    _wait_for(page, f"{_ANSWER}, {_BUTTON}")
    if page.locator(_BUTTON).count():
        start_s = time.monotonic()
        page.locator(_BUTTON).click()
        _wait_for(page, _ANSWER)
    verdict_s = time.monotonic() - start_s
    _wait_for(page, _IDLE)
    if page.locator(".cc-problem").count():
        return page.locator(".cc-problem").first.inner_text()
    return f"{format_seconds(verdict_s)} → {format_seconds(time.monotonic() - start_s)}"
