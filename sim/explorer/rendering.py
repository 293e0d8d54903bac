"""A page in Streamlit.

Streamlit reads nearly every label and message as Markdown, with formulas and remote images. Text
that may hold a user's names therefore goes only through the report's escaping templates.
"""

import re
from collections.abc import Mapping
from importlib.resources import files

import streamlit as st
from markupsafe import Markup

from sim.views.arrangement import layout_blocks
from sim.views.differences import Difference
from sim.views.figures import CONFIG, build_figure
from sim.views.page import Block, Code, Page, TextTable
from sim.views.report import load_macros
from sim.views.text import escape_unprintable

_HEIGHT_PX = 310


def configure_page() -> None:
    """Give the browser's tab its title, logo and styles."""
    logo = (files("sim.views") / "templates/logo.svg").read_text("utf-8")
    st.set_page_config("cachecast", logo, layout="wide", initial_sidebar_state=300)
    st.logo(logo)
    sheets = (files("sim.views") / "templates/blocks.css", files("sim.explorer") / "explorer.css")
    st.html(f"<style>{''.join(sheet.read_text('utf-8') for sheet in sheets)}</style>")


def render_paragraph(text: str, style: str = "text") -> None:
    st.html(load_macros().paragraph(text, style))


def render_title(case_name: str, page_title: str) -> None:
    """The menus show only their groups, so this names the open page."""
    paragraph = load_macros().paragraph
    markup = Markup('<div class="cc-heading">{}{}</div>')
    st.html(markup.format(paragraph(case_name, "name"), paragraph(page_title, "page")))


def render_caption(text: str) -> None:
    render_paragraph(text, "small")


def render_error(text: str) -> None:
    text = re.sub(r"Give --vary .*", "Choose a key under “Vary”.", text)
    if "--set" in text:
        text += " (Here, such settings go under “Edit scenario”.)"
    st.html(Markup('<p class="cc-problem" role="alert">{}</p>').format(escape_unprintable(text)))


def build_progress_bar(task: str, share_done: float | None, after_s: float) -> Markup:
    """Return a bar that the browser reveals after a delay, so that quick work shows none."""
    bar = Markup('<progress value="{:.3f}"></progress>').format(share_done) if share_done else "…"
    return Markup(
        '<div class="cc-progress" role="status" style="animation-delay: {:.2f}s">{}{}</div>'
    ).format(max(after_s, 0), escape_unprintable(task), bar)


def render_header(page: Page, differences: Mapping[str, Difference]) -> None:
    st.html(load_macros().head(page, differences))


def render_sections(page: Page, opened: set[str], is_wide: bool) -> None:
    """Draw the sections. A slow one waits for a click, which adds its title to `opened`."""
    known_colors: dict[str, str] = {}
    for number, section in enumerate(page.sections):
        waits = section.slow and section.title not in opened
        rows = layout_blocks(
            section.summary, () if waits else section.details(), is_wide, number == 0
        )
        if rows or waits:
            st.html(
                Markup('<h3 class="cc-section">{}</h3>').format(escape_unprintable(section.title))
            )
        for line, row in enumerate(rows):
            slots = st.columns(2, gap="medium") if len(row) == 2 else [st.container()]
            for column, (location, block) in enumerate(zip(slots, row, strict=True)):
                with location:
                    _render_block(block, f"figure-{number}-{line}-{column}", known_colors)
        if waits:
            st.button("Work it out", f"open-{number}", on_click=opened.add, args=(section.title,))
    if page.inputs or page.notes or page.not_modelled:
        with st.expander("What this rests on"):
            st.html(load_macros().grounds(page))


def escape_markdown(name: str) -> str:
    """Return Markdown that shows a name as it is, for a widget that takes nothing else."""
    return "`{}`".format(" ".join(escape_unprintable(name).replace("`", "'").split()) or " ")


def _render_block(block: Block, key: str, known_colors: dict[str, str]) -> None:
    match block:
        case str():
            render_paragraph(block)
        case TextTable():
            st.html(load_macros().table(block))
        case Code():
            st.code(escape_unprintable(block.text), block.language, wrap_lines=True)
        case _:
            render_paragraph(block.title, "title")
            st.plotly_chart(
                build_figure(block, known_colors, _HEIGHT_PX), theme=None, config=CONFIG, key=key
            )
