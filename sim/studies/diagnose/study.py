"""`diagnose`: why requests miss, what each cause costs, and what to fix first."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

import numpy as np
lazy import pandas as pd

from sim import progress
from sim.errors import InputError
from sim.readers import group_files_by_format
from sim.readers.bodies.divergence import PromptComparison
from sim.readers.bodies.prompts import SYSTEM
from sim.simulation.background import start_in_background
from sim.simulation.case import Case, Input, load
from sim.simulation.logs import ReplayCheck, check_replay
from sim.simulation.replay import replay_case
from sim.studies.diagnose import recorded, repeats
from sim.studies.diagnose.causes import MissCause
from sim.studies.diagnose.diagnosis import Diagnosis
from sim.studies.diagnose.fixes import FixFinder
from sim.studies.diagnose.on_provider import diagnose_provider
from sim.studies.result import Result, count_requests, to_frame
from sim.workload.columns import Longs
from sim.workload.rescaling import select_scaled_rows
from sim.workload.time_range import find_rows_in_range
lazy from sim.studies.diagnose.on_fleet import diagnose_fleet


@dataclass(frozen=True, kw_only=True)
class DiagnoseResult(Result):
    requests: int
    hit_rate: float
    """The provider's if there is one, else the fleet's. A log's own, unless a policy is tried."""
    provider: Diagnosis | None
    fleet: Diagnosis | None
    logged: ReplayCheck | None
    price_date: date | str | None

    @property
    def targets(self) -> dict[str, Diagnosis]:
        both = {"provider": self.provider, "fleet": self.fleet}
        return {name: diagnosis for name, diagnosis in both.items() if diagnosis}

    @property
    def frame(self) -> pd.DataFrame:
        return self._build_frame("causes")

    @property
    def fixes_frame(self) -> pd.DataFrame:
        return self._build_frame("fixes")

    @property
    def timeline_frame(self) -> pd.DataFrame:
        return self._build_frame("timeline")

    def request_table(self) -> pd.DataFrame:
        """Return each target's requests in input order, with their missed tokens by cause."""
        tables = []
        for target, diagnosis in self.targets.items():
            outcome = diagnosis.evaluation.outcome
            columns = {
                "target": target,
                "arrival_s": outcome.sent_s - outcome.sent_s.min(),
                "session": self.case.workload.requests.session,
                "prompt_tokens": outcome.usage.prompt_tokens,
                "read_tokens": outcome.usage.read_tokens,
            }
            for cause in MissCause:
                tokens = diagnosis.misses.sum_by_request("tokens", cause)
                columns[f"{cause.name.lower()}_tokens"] = tokens.astype(np.int64)
            tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)

    def _build_frame(self, name: str) -> pd.DataFrame:
        tables = {target: to_frame(getattr(each, name)) for target, each in self.targets.items()}
        return pd.concat(tables, names=["target"]).reset_index("target").reset_index(drop=True)


def diagnose(
    *inputs: Input, settings: Mapping[str, Any] | None = None, show_text: bool = False
) -> DiagnoseResult:
    """Give every missed token a cause and a price, and list the fixes in the order to make them.

    With `show_text`, the result quotes request bodies where they diverge. Otherwise it has no text.
    """
    case = load(*inputs, settings=settings)
    if case.scenario.compaction:
        raise InputError("compaction: diagnose explains the prompts as sent. Remove the table.")
    case.workload.source.require_prefixes()
    scenario, comparison = case.scenario, _compare_bodies(case)
    if show_text and comparison is None:
        raise InputError("--show-text: only request bodies have text to show. Leave it out.")
    with progress.report_stage("Comparing prompts", None):
        repeated = _find_repeats(case, comparison)

    def list_finders() -> list[FixFinder]:
        if comparison:
            return recorded.list_body_finders(comparison)
        return [recorded.find_stable_prefix_fixes]

    provider = fleet = price_date = None
    notes: tuple[str, ...] = ()
    logged = None
    if scenario.provider or not scenario.fleet:
        replayed = replay_case(case)
        get_replay_check = start_in_background(lambda: check_replay(case, replayed), case)
        provider = diagnose_provider(replayed, repeated, list_finders())
        logged = get_replay_check()
        notes, price_date = replayed.notes, replayed.price_schedule.price_date
    if scenario.fleet:
        fleet, fleet_notes = diagnose_fleet(case, repeated, list_finders())
        notes += fleet_notes
    if comparison:
        provider, fleet = (d and _add_examples(d, comparison, show_text) for d in (provider, fleet))
    first = provider or fleet
    assert first is not None
    return DiagnoseResult(
        case=case,
        notes=(*notes, *(logged.notes if logged else ())),
        requests=count_requests(case.workload),
        hit_rate=first.hit_rate,
        provider=provider,
        fleet=fleet,
        logged=logged,
        price_date=price_date,
    )


def _compare_bodies(case: Case) -> PromptComparison | None:
    # Of the inputs with logged breakpoints, only request bodies have a SYSTEM boundary.
    if not (case.workload.logged_breakpoints and SYSTEM in case.workload.boundaries):
        return None
    (files,) = group_files_by_format(case.files, case.scenario).values()
    return PromptComparison.from_files(files)


def _find_repeats(case: Case, comparison: PromptComparison | None) -> repeats.Repeats:
    if not case.files:
        return repeats.find_scenario_repeats(case.scenario)
    read = case.raw_workload
    if comparison:
        return repeats.find_body_repeats(comparison, read).take(_select_source_rows(case))
    find_repeats = repeats.find_log_repeats if read.censored else repeats.find_trace_repeats
    return find_repeats(read).take(_select_source_rows(case))


def _select_source_rows(case: Case) -> Longs:
    scenario, rows = case.scenario, find_rows_in_range(case.raw_workload, case.scenario.log)
    return rows[select_scaled_rows(case.raw_workload.take(rows), scenario.scale, scenario.seed)]


def _add_examples(diagnosis: Diagnosis, comparison: PromptComparison, show_text: bool) -> Diagnosis:
    costliest = [each.costliest_row for each in diagnosis.changes]
    rows = _select_source_rows(diagnosis.evaluation.case)[costliest]
    pairs = zip(diagnosis.changes, comparison.build_examples(rows.tolist(), show_text), strict=True)
    return replace(diagnosis, changes=tuple(replace(each, example=it) for each, it in pairs))
