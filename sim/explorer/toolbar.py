"""Above every page: the editor, the baseline's button, the link and the downloads."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlencode, urlsplit

import streamlit as st

from sim import limits
from sim.explorer import links, rendering
from sim.explorer.changes import render_button
from sim.explorer.pages import ExplorerPage
from sim.explorer.runner import LIMITS, CachedResult
from sim.explorer.session import SessionState, bind_widget
from sim.scenario.sweep import UNSET
from sim.scenario.toml_text import format_toml, format_toml_value
from sim.simulation.case import Case
from sim.views.differences import compare_settings
from sim.views.pages import build_page
from sim.views.report import SCENARIO_FILE, format_command, render_report
from sim.views.tables import encode_csv


def render_actions(session: SessionState) -> None:
    rendering.render_title(session.case.name, session.page_title)
    st.toggle("Edit scenario", key="editing")
    layers = session.layers
    if layers.overrides or layers.proposals or layers.disables_input_fleet:
        render_button(session, "Reset", "undo", session.reset_layers)
    pinned = None if session.baseline else session.current
    label = "Unpin baseline" if session.baseline else "Pin as baseline"
    render_button(session, label, "keep", lambda: setattr(session, "baseline", pinned))
    _render_share(session)


def _render_share(session: SessionState) -> None:
    query = links.encode_query(session.layers)
    fits = len(urlencode(query)) <= links.MAX_LINK_CHARACTERS
    # The address bar follows, so that a reload loses no setting.
    st.query_params.from_dict(query if fits else {})
    with st.popover("Share", icon=":material/link:", type="tertiary"):
        if not fits:
            rendering.render_caption(
                "These settings are too long for a link. Download the scenario."
            )
            return
        address = urlsplit(st.context.url or "")._replace(query=urlencode(query))
        st.code(address.geturl(), language=None, width=420)
        without = ", but not your files, for which it asks" if session.case.files else ""
        rendering.render_caption(
            f"The link holds every setting{without}. It opens in anyone's own explorer."
        )


def render_downloads(
    session: SessionState, explorer_page: ExplorerPage, cached_result: CachedResult | None
) -> None:
    verb, settings = explorer_page.verb, session.case.settings
    with st.popover("Download", icon=":material/download:", type="tertiary"):
        _render_download("Scenario", SCENARIO_FILE, lambda: format_toml(settings))
        if not cached_result:
            return
        case = cached_result.result.case
        arguments = session.uploads.list_arguments(case)

        def build_report() -> str:
            with limits.override_limits(LIMITS):
                command = format_command(verb, case, arguments)
                return render_report(cached_result.build_page(build_page), case, command)

        _render_download("Report", f"{verb}.html", build_report)
        build_table = partial(explorer_page.build_table, cached_result)
        _render_download("Table", f"{verb}.csv", lambda: encode_csv(build_table()))
        rendering.render_caption("With that scenario, this command gives the same numbers:")
        page_case = explorer_page.select_case(session.current)
        command = _format_page_command(verb, session.case, page_case, arguments)
        st.code(command, language=None, wrap_lines=True, width=340)


def _format_page_command(verb: str, whole: Case, page_case: Case, arguments: list[str]) -> str:
    """The scenario file holds every setting, so `--set` removes what this page leaves out."""
    options = [
        argument
        for key, value in compare_settings(page_case.settings, whole.settings).items()
        for argument in ("--set", f"{key}={UNSET if value is None else format_toml_value(value)}")
    ]
    return f"{format_command(verb, whole, arguments)} {shlex.join(options)}".rstrip()


def _render_download(label: str, name: str, content: Callable[[], Any]) -> None:
    st.download_button(label, content, name, on_click="ignore", width="stretch")


def render_editor(session: SessionState) -> None:
    with st.container(horizontal=True, vertical_alignment="center"):
        rendering.render_caption("Any key of a scenario. Ctrl+Enter applies it too.")
        st.button("Apply", type="primary")  # The click commits the text, by taking its focus.
    with st.container():
        if "editor" in session.errors:
            rendering.render_error(session.errors["editor"])
    st.text_area(
        "Scenario",
        height=560,
        label_visibility="collapsed",
        **bind_widget("editor", session.editor_text, "editor", session.apply_editor_text),
    )
