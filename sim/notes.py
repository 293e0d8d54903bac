"""Notes: what a result says in words, as data.

Code below `sim.views` names a note by its kind and gives its values. The text is a template in
`sim/views/messages/AREA.toml`, where the kind is `AREA.NAME`. Besides Python's format
specifications, a template may use those of `_FORMATS`, and `count NOUN`, as in `{requests:count
unpriced request}`. A value may be another note.
"""

import tomllib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from string import Formatter
from typing import Any, Self

from sim import formatting
from sim.formatting import (
    format_count,
    format_duration,
    format_number,
    format_percent,
    format_tokens,
    format_ttl,
    format_usd,
)

TEMPLATE_DIRECTORY = Path(__file__).parent / "views" / "messages"

_FORMATS: dict[str, Callable[[Any], str]] = {
    "usd": format_usd,
    "percent": format_percent,
    "duration": format_duration,
    "tokens": format_tokens,
    "number": format_number,
    "ttl": format_ttl,
    "a ttl": partial(format_ttl, has_article=True),
    "capitalized": formatting.capitalize_first,
    "and": formatting.join_series,
    "or": partial(formatting.join_series, conjunction="or"),
    "clauses": "; ".join,
    "list": ", ".join,
}


class _NoteFormatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec.startswith("count "):
            return format_count(value, format_spec.removeprefix("count "))
        if format_spec in _FORMATS:
            return _FORMATS[format_spec](value)
        return format(value, format_spec)


@cache
def load_templates(area: str) -> dict[str, str]:
    """Return an area's templates by name, each on one line."""
    text = (TEMPLATE_DIRECTORY / f"{area}.toml").read_text(encoding="utf-8")
    return {name: " ".join(template.split()) for name, template in tomllib.loads(text).items()}


class Note(str):
    """A `kind` and its `values`. It is also its own text, as results and their JSON promise."""

    kind: str
    values: dict[str, Any]

    def __new__(cls, kind: str, /, **values: Any) -> Self:
        area, name = kind.split(".")
        note = super().__new__(cls, _NoteFormatter().format(load_templates(area)[name], **values))
        note.kind, note.values = kind, values
        return note

    def __reduce__(self) -> tuple[Callable[[], Note], tuple[()]]:
        return partial(Note, self.kind, **self.values), ()
