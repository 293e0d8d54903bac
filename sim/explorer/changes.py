"""Above every page: what differs from the inputs, each with the button that removes it."""

from collections.abc import Callable
from functools import partial

import streamlit as st

from sim.explorer import rendering
from sim.explorer.proposals import PROPOSALS
from sim.explorer.session import SessionState
from sim.views.differences import compare_settings, format_changes


def render_changes(session: SessionState) -> None:
    _render_overrides(session)
    for verb in session.layers.proposals:
        _render_proposal(session, verb)
    if session.baseline:
        before, layers = session.baseline.case.settings, session.layers
        # A proposal's own line lists the same changes.
        if all(layers.remove_proposal(verb).settings != before for verb in layers.proposals):
            changes = format_changes(compare_settings(session.case.settings, before))
            text = f"Against the baseline: {changes}." if changes else "Baseline pinned."
            rendering.render_paragraph(text, "baseline")


def _render_overrides(session: SessionState) -> None:
    def remove_override(key: str) -> None:
        session.set_layers(session.layers.remove_override(key))

    if not (session.layers.overrides or session.layers.disables_input_fleet):
        return
    with st.container(horizontal=True, vertical_alignment="center", gap="xsmall", key="overrides"):
        for key, value in session.layers.overrides.items():
            label = rendering.escape_markdown(format_changes({key: value}))
            render_button(session, label, "close", partial(remove_override, key), f"remove-{key}")
        if session.layers.disables_input_fleet:
            render_button(session, "`own GPUs off`", "close", partial(session.switch_fleet, True))


def _render_proposal(session: SessionState, verb: str) -> None:
    def keep_proposal() -> None:
        session.set_layers(session.layers.keep_proposal(verb))

    subject = PROPOSALS[verb].subject if verb in PROPOSALS else "a proposal"
    changes = format_changes(session.layers.proposals[verb], max_count=20)
    with st.container(horizontal=True, vertical_alignment="center", key=f"proposal-{verb}"):
        rendering.render_paragraph(f"Trying {subject}: {changes}.", "proposal")
        render_button(session, "Keep", "check", keep_proposal, f"keep-{verb}")
        discard = partial(session.discard_proposal, verb)
        render_button(session, "Discard", "close", discard, f"discard-{verb}")


def render_button(
    session: SessionState,
    label: str,
    icon: str,
    change: Callable[[], object],
    key: str | None = None,
) -> None:
    st.button(
        label,
        key,
        icon=f":material/{icon}:",
        type="tertiary",
        on_click=session.queue_change,
        args=("page", change),
    )
