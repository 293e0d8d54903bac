"""The explorer's pages: each is a user's question, the study that answers it and its view."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from importlib import import_module
from typing import Any

lazy import pandas as pd

import sim
from sim.explorer import runner
from sim.explorer.controls import fleet, hosted, sweep
from sim.explorer.layers import FLEET_PROPOSAL
from sim.explorer.session import SessionState, WhatIf
from sim.simulation.case import Case
from sim.views.page import Page
from sim.views.pages import build_page

# Up to about this many requests, a study runs on every change, without a button.
_QUICK_REQUESTS, _QUICK_FLEET_REQUESTS = 400_000, 100_000


class Scope(Enum):
    """Which of the scenario's targets a page simulates."""

    HOSTED = auto()
    """The hosted API alone, so that a fleet that fails cannot blank the page."""
    FLEET = auto()
    """The fleet alone."""
    BOTH = auto()
    PLANNING = auto()
    """The user's own `[fleet]` keys as constraints, without the fleet on trial."""


@dataclass(frozen=True)
class ExplorerPage:
    title: str
    verb: str
    scope: Scope = Scope.HOSTED
    view: str = ""
    """The function of the verb's view that lays out this page; by default its main page."""
    controls: Callable[[SessionState], None] | None = None
    button: str = ""
    """The label of the button that starts a study which always takes long."""
    description: str = "With this much traffic, the answer takes more than a moment."
    """The text above the button, or in place of a study that lacks a setting."""
    required_key: str = ""
    """The top-level key without which the study has nothing to do."""

    @property
    def url_path(self) -> str:
        return self.title.lower().replace(" ", "-")

    def select_case(self, what_if: WhatIf) -> Case:
        """Return what this page simulates of the settings in force."""
        layers, case = what_if.layers, what_if.case
        if case.has_usage_export:
            return case
        is_log = case.workload.logged is not None  # Loaded here, so that all pages share it.
        if self.scope is Scope.PLANNING:
            case = what_if.derive(layers.remove_proposal(FLEET_PROPOSAL)).case
            if self.verb == "forecast" and not layers.uses_fleet:  # Either table plans a fleet.
                return case.changed({"fleet": None, "plan": None})
            return case
        changes: dict[str, Any] = {}
        if not layers.uses_fleet or (self.scope is Scope.HOSTED and layers.is_hosted):
            changes["fleet"] = None
        if self.scope is Scope.FLEET:
            changes["provider"] = None
        elif layers.is_hosted and "provider" not in case.settings:
            # These two add a default fleet to a scenario that names no target.
            adds_fleet = self.verb in ("run", "sweep") and not is_log
            if adds_fleet or (self.scope is Scope.BOTH and layers.uses_fleet):
                changes["provider"] = {}
        return case.changed(changes)

    def is_ready(self, case: Case) -> bool:
        """Whether the answer is known, or quick enough to need no button."""
        if runner.get_cached_result(runner.compute_cache_key(self.verb, case)):
            return True
        if case.has_usage_export:
            return True
        simulates_fleet = self.verb == "run" and case.scenario.fleet
        max_count = _QUICK_FLEET_REQUESTS if simulates_fleet else _QUICK_REQUESTS
        return not self.button and len(case.workload) <= max_count

    def run_study(self, case: Case) -> runner.CachedResult:
        return runner.get_or_run_study(
            runner.compute_cache_key(self.verb, case), lambda: getattr(sim, self.verb)(case)
        )

    def build_page(self, cached_result: runner.CachedResult) -> Page:
        view: Callable[[Any], Page] = build_page
        if self.view and not cached_result.result.case.has_usage_export:
            view = getattr(import_module(f"sim.views.{self.verb}"), self.view)
        return cached_result.build_page(view)

    def build_table(self, cached_result: runner.CachedResult) -> pd.DataFrame:
        result: Any = cached_result.result
        has_requests = self.verb == "run" and not result.case.has_usage_export
        frame: pd.DataFrame = result.request_table() if has_requests else result.frame
        return frame


PAGE_GROUPS = {
    "Hosted cost": (
        ExplorerPage("TTL and pings", "advise"),
        ExplorerPage(
            "The bill", "run", view="build_bill_page", controls=hosted.render_policy_controls
        ),
        ExplorerPage(
            "The prompt", "run", view="build_prompt_page", controls=hosted.render_prompt_controls
        ),
        ExplorerPage("Why it misses", "diagnose"),
        ExplorerPage(
            "Before and after",
            "diff",
            controls=hosted.render_diff_controls,
            description="Give the time of a change, to see what it saved on each route.",
            required_key="diff",
        ),
    ),
    "Own GPUs": (
        ExplorerPage(
            "Latency", "run", Scope.BOTH, "build_latency_page", fleet.render_fleet_controls
        ),
        ExplorerPage(
            "Fleet misses",
            "diagnose",
            Scope.FLEET,
            controls=fleet.render_fleet_controls,
            description="Switch on your own GPUs, to see why their KV cache misses.",
            required_key="fleet",
        ),
        ExplorerPage("Cache size", "curves", Scope.BOTH, controls=fleet.render_fleet_controls),
        ExplorerPage(
            "Capacity",
            "plan",
            Scope.PLANNING,
            controls=fleet.render_plan_controls,
            button="Plan the fleet",
            description="Find the cheapest GPUs that meet your latency targets, and the traffic "
            "at which they fail.",
        ),
    ),
    "Alternatives": (
        ExplorerPage(
            "Providers",
            "compare",
            Scope.PLANNING,
            controls=hosted.render_compare_controls,
            button="Compare them",
            description="Bill the same traffic on other models, each under its best policy.",
        ),
        ExplorerPage(
            "Forecast",
            "forecast",
            Scope.PLANNING,
            controls=hosted.render_forecast_controls,
            button="Run the forecast",
            description="Simulate each month of growth, with its best policy and fleet.",
        ),
        ExplorerPage(
            "Sweep",
            "sweep",
            Scope.BOTH,
            controls=sweep.render_sweep_controls,
            button="Run the sweep",
            description="Simulate several values of one key or two, with confidence intervals.",
        ),
    ),
}
EXPLORER_PAGES = tuple(page for pages in PAGE_GROUPS.values() for page in pages)


def replace_commands_with_pages(page: Page) -> Page:
    """Where a result names a command, send the reader to the first page that runs it."""
    # A risk names `run` only for the fleet that it simulates.
    risks = [risk.replace("`cachecast run`", "“Latency”") for risk in page.risks]
    for each in EXPLORER_PAGES:
        if each.verb != "run":
            risks = [risk.replace(f"`cachecast {each.verb}`", f"“{each.title}”") for risk in risks]
    return replace(page, risks=risks)
