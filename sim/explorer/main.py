"""The explorer's script, which Streamlit runs anew after every click."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from sim import progress
from sim.bundled import list_examples
from sim.errors import InputError
from sim.explorer import changes, links, rendering, runner, sidebar, toolbar
from sim.explorer.pages import PAGE_GROUPS, ExplorerPage, replace_commands_with_pages
from sim.explorer.proposals import PROPOSALS
from sim.explorer.session import SessionState, WhatIf
from sim.simulation.case import Case, load
from sim.views.differences import Difference, compare_facts
from sim.views.page import Page
from sim.views.pages import build_page

OPENING_EXAMPLE = "support-agent"
_INTERNAL_ERROR = (
    "This page failed through a fault in cachecast, which the server's log describes. "
    "Your settings are kept, and the other pages may still work."
)
_IF_HOSTED = (
    "This scenario runs on your own GPUs, for which see “Latency”. This page shows the same "
    "traffic on a hosted API, with the default model unless you choose one at the side."
)
_NO_TRAFFIC = (
    "These settings have no traffic: a link never holds files. Drop the logs or the trace in at "
    "the side, and the settings apply to them."
)


def main(opening: Case | None = None) -> None:
    rendering.configure_page()
    if "session" not in st.session_state:
        st.session_state.session = _create_session(
            opening or load(list_examples()[OPENING_EXAMPLE])
        )
    session: SessionState = st.session_state.session
    groups = {
        group: [
            st.Page(partial(_render_page, session, each), title=each.title, url_path=each.url_path)
            for each in pages
        ]
        for group, pages in PAGE_GROUPS.items()
    }
    page = st.navigation(groups, position="top")
    session.open_page(page.title)
    with runner.limit_work():
        session.apply_pending_changes()
        with st.sidebar:
            sidebar.render_sidebar(session)
        page.run()


def _create_session(opening: Case) -> SessionState:
    session = SessionState(WhatIf.from_case(opening))
    if links.SETTINGS_PARAMETER in st.query_params:
        session.queue_change("page", partial(session.open_link, st.query_params.to_dict()))
    return session


def _render_page(session: SessionState, explorer_page: ExplorerPage) -> None:
    bar = st.container(horizontal=True, vertical_alignment="center", gap="medium", key="toolbar")
    with bar:
        toolbar.render_actions(session)
    location = st.container()
    if st.session_state.editing:
        location, beside = location.columns([3, 2], gap="medium")
        with beside:
            toolbar.render_editor(session)
    with location:
        cached_result = None
        try:
            cached_result = _render_study(session, explorer_page)
        except (InputError, runner.StudyTimeout) as error:
            rendering.render_error(session.uploads.restore_names(str(error)))
        except Exception:
            logging.getLogger(__name__).exception("The page %r failed.", explorer_page.title)
            rendering.render_error(_INTERNAL_ERROR)
    with bar:
        toolbar.render_downloads(session, explorer_page, cached_result)


def _render_study(session: SessionState, explorer_page: ExplorerPage) -> runner.CachedResult | None:
    with st.container():
        if "page" in session.errors:
            rendering.render_error(session.errors["page"])
        changes.render_changes(session)
        if not (session.case.files or session.case.scenario.traffic):
            rendering.render_paragraph(_NO_TRAFFIC, "pitch")
            return None
        if explorer_page.verb == "advise" and not session.layers.is_hosted:
            rendering.render_paragraph(_IF_HOSTED, "baseline")
    # What shapes a long study stands above its button; other controls stand under the verdict.
    pitch = st.empty()
    above, head, below = st.container(key="brief"), st.container(), st.container()
    if explorer_page.controls and not session.case.has_usage_export:
        with above if explorer_page.button else below:
            explorer_page.controls(session)
    case = explorer_page.select_case(session.current)
    with head:
        if explorer_page.required_key and explorer_page.required_key not in case.settings:
            rendering.render_paragraph(explorer_page.description, "pitch")
            return None
        # Always created: if the verdict's index changed, the old verdict would show beside it.
        button_slot = st.empty()
        is_started = not explorer_page.is_ready(case)
        if is_started:
            with pitch:
                rendering.render_paragraph(explorer_page.description, "pitch")
            if not _render_start_button(explorer_page, button_slot):
                return None
        cached_result, page = _render_header(session, explorer_page, case, is_started)
        pitch.empty()
        _render_proposal(session, explorer_page.verb, cached_result)
    rendering.render_sections(page, cached_result.opened, is_wide=not st.session_state.editing)
    return cached_result


def _render_header(
    session: SessionState, explorer_page: ExplorerPage, case: Case, is_started: bool
) -> tuple[runner.CachedResult, Page]:
    """Run the study, and draw its verdict as soon as that is known."""
    slots: list[Any] = []

    def render_page_header(page: Page, differences: Mapping[str, Difference]) -> None:
        slots[:] = slots or [st.empty()]  # Created late, so that the old verdict stays until now.
        with slots[0]:
            rendering.render_header(replace_commands_with_pages(page), differences)

    with progress.attach_preview(lambda result: render_page_header(build_page(result), {})):
        cached_result = explorer_page.run_study(case)
    page = explorer_page.build_page(cached_result)
    render_page_header(page, _compute_differences(session, explorer_page, page, is_started))
    return cached_result, page


def _render_proposal(session: SessionState, verb: str, cached_result: runner.CachedResult) -> None:
    if session.case.has_usage_export or not (proposal := PROPOSALS.get(verb)):
        return
    steps = proposal.list_steps(cached_result.result)
    if steps and session.layers.add_proposal(verb, steps).settings != session.case.settings:
        st.button(
            proposal.button,
            icon=":material/check:",
            help="Shows it on every page, against the present settings as the baseline.",
            on_click=session.queue_change,
            args=("page", partial(session.try_proposal, verb, steps)),
        )


def _render_start_button(explorer_page: ExplorerPage, slot: DeltaGenerator) -> bool:
    is_pressed = slot.button(explorer_page.button or "Work it out", type="primary", key="start")
    if is_pressed:
        slot.empty()
    return is_pressed


def _compute_differences(
    session: SessionState, explorer_page: ExplorerPage, page: Page, is_started: bool
) -> dict[str, Difference]:
    if session.baseline is None:
        return {}
    try:
        baseline = explorer_page.select_case(session.baseline)
        is_complete = explorer_page.required_key in ("", *baseline.settings)
        if not (is_complete and (is_started or explorer_page.is_ready(baseline))):
            return {}
        return compare_facts(page, explorer_page.build_page(explorer_page.run_study(baseline)))
    except InputError:
        return {fact.label: Difference("the baseline has none") for fact in page.facts}
