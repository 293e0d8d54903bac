"""Controls of the pages on hosted cost."""

from functools import partial

import streamlit as st

from sim.catalog.providers import get_cache_rules, list_current_models
from sim.explorer import rendering, scenario_edits
from sim.explorer.controls.fleet import render_fleet_switch
from sim.explorer.controls.widgets import create_row, make_setter, render_select
from sim.explorer.session import SessionState, bind_widget
from sim.explorer.sidebar import get_traffic_kind
from sim.formatting import format_duration, format_percent, format_tokens
from sim.scenario.provider import CacheRules, Provider
from sim.scenario.units import serialize_duration
from sim.simulation.case import Case
from sim.studies.advise.ping_estimate import list_ping_intervals_s

_PING_COUNTS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24)
_COMPACTION_TOKENS = (50_000, 100_000, 150_000, 200_000, 400_000)
_GROWTHS = (0.0, 0.05, 0.1, 0.15, 0.2, 0.3)
_MIXED = "Varies by traffic"
_REASON = (
    "A cache read needs an earlier write that ended at a breakpoint. “{part}” changes, and no "
    "breakpoint stands directly before it, so only the text up to an earlier breakpoint is read. "
    "Add a breakpoint after “{previous}”."
)


def get_rules(case: Case) -> CacheRules:
    provider = case.scenario.provider or Provider()
    return get_cache_rules("" if provider.model else case.workload.model_names[0], provider)


def render_policy_controls(session: SessionState) -> None:
    if not session.layers.is_hosted:
        return
    scenario, rules = session.case.scenario, get_rules(session.case)
    provider, pings = scenario.provider or Provider(), scenario.keep_alive
    ttl_s = provider.ttl or rules.ttls[0]
    # Any one value would misstate a policy that differs by traffic. A choice applies to all.
    is_mixed = bool(provider.traffic or provider.overrides)
    has_own_ttls = is_mixed or any(marker.ttl for marker in provider.markers or ())
    default_ttl = (
        "As logged" if session.case.workload.logged else f"{format_duration(ttl_s)} (default)"
    )

    def set_pings(at_most: int | None) -> None:
        session.apply_changes(scenario_edits.set_pings(scenario, at_most or 0, ttl_s))

    with create_row():
        render_select(
            "TTL",
            [*rules.ttls, 0.0],
            None if has_own_ttls else provider.ttl,
            lambda chosen_s: session.apply_changes(scenario_edits.set_ttl(scenario, chosen_s)),
            lambda chosen_s: format_duration(chosen_s) if chosen_s else "no caching",
            placeholder=(_MIXED if is_mixed else "By breakpoint") if has_own_ttls else default_ttl,
        )
        idle_label = "shared prefix only" if pings and pings.shared else "none"
        render_select(
            "Keep-alive pings",
            _PING_COUNTS,
            None if is_mixed else pings.at_most if pings else 0,
            set_pings,
            lambda count: f"up to {count}" if count else idle_label,
            disabled=provider.ttl == 0 or not rules.pings,
            **({"placeholder": _MIXED} if is_mixed else {}),
        )
        if pings and not is_mixed:
            render_select(
                "A ping every",
                list_ping_intervals_s(ttl_s),
                pings.every,
                lambda s: session.apply_changes({"keep_alive.every": serialize_duration(s)}),
                serialize_duration,
            )
            if pings.min_tokens:
                set_size = make_setter(session, "keep_alive.min_tokens")
                render_select("For prompts from", [0], pings.min_tokens, set_size, format_tokens)
            set_shared = make_setter(session, "keep_alive.shared")
            bound = bind_widget("ping-shared", pings.shared, "page", set_shared)
            st.toggle("Ping the shared prefix", **bound)
        render_select(
            "Compact sessions at",
            _COMPACTION_TOKENS,
            scenario.compaction.max_tokens if scenario.compaction else None,
            lambda tokens: session.apply_changes(
                {"compaction.max_tokens": tokens} if tokens else {"compaction": None}
            ),
            lambda tokens: f"{format_tokens(tokens)} tokens",
            placeholder="Never",
        )


def render_prompt_controls(session: SessionState) -> None:
    scenario = session.case.scenario
    if session.case.files or not scenario.traffic:
        return
    kind = get_traffic_kind(scenario)
    _render_part_order(session, kind)
    if not session.layers.is_hosted or get_rules(session.case).style != "markers":
        return
    breakpoints = scenario_edits.get_breakpoints(scenario, kind)
    if breakpoints is None:
        return
    st.multiselect(
        "Cache breakpoints, after",
        list(dict.fromkeys([*scenario_edits.list_breakpoint_names(scenario, kind), *breakpoints])),
        placeholder="None",
        **bind_widget(
            "breakpoints",
            breakpoints,
            "page",
            lambda names: session.apply_changes(
                scenario_edits.set_breakpoints(scenario, kind, names)
            ),
        ),
    )
    if found := scenario_edits.find_missing_breakpoint(scenario, kind):
        rendering.render_paragraph(_REASON.format(previous=found[0], part=found[1]), "baseline")


def _render_part_order(session: SessionState, kind: str) -> None:
    scenario = session.case.scenario
    order = scenario.traffic[kind].order
    if st.session_state.get("part") not in order:
        st.session_state["part"] = order[0]
    with create_row():
        part = st.segmented_control(
            "The order of the prompt: pick a part and move it",
            order,
            format_func=rendering.escape_markdown,
            key="part",
        )
        assert part
        for label, icon, step, end in (("Earlier", "up", -1, 0), ("Later", "down", 1, -1)):
            st.button(
                label,
                icon=f":material/arrow_{icon}ward:",
                disabled=part == order[end],
                on_click=session.queue_change,
                args=(
                    "page",
                    partial(
                        session.apply_changes, scenario_edits.move_part(scenario, kind, part, step)
                    ),
                ),
            )


def render_diff_controls(session: SessionState) -> None:
    at = session.case.settings.get("diff", {}).get("at", "")
    st.text_input(
        "The change was made at (a date, a UTC time, or a duration before the end)",
        placeholder="2026-06-15, 2026-06-15 14:00 or 3d",
        width=420,
        **bind_widget(
            "diff-at",
            str(at),
            "page",
            lambda text: session.apply_changes({"diff": {"at": text} if text.strip() else None}),
        ),
    )


def render_forecast_controls(session: SessionState) -> None:
    settings = session.case.scenario.forecast
    with create_row():
        set_growth = make_setter(session, "forecast.growth")
        render_select("Growth a month", _GROWTHS, settings.growth, set_growth, format_percent)
        render_select(
            "Months", (3, 6, 12, 24), settings.months, make_setter(session, "forecast.months")
        )
        render_fleet_switch(session)


def render_compare_controls(session: SessionState) -> None:
    asked = session.case.scenario.compare
    models = list(asked.models or ())
    st.multiselect(
        "Hosted models",
        list(dict.fromkeys([*list_current_models(), *models])),
        placeholder="Each provider’s current models",
        accept_new_options=True,
        **bind_widget(
            "models",
            models,
            "page",
            lambda new: session.apply_changes({"compare.models": new or None}),
        ),
    )
    bound = bind_widget("with-fleet", asked.fleet, "page", make_setter(session, "compare.fleet"))
    st.toggle("Also plan a fleet of my own GPUs", **bound)
