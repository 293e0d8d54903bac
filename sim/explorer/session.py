"""The session state of one browser tab. Widgets display it and queue changes to it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import streamlit as st

from sim.bundled import list_examples
from sim.catalog.hardware import DEFAULT_MODEL
from sim.errors import InputError
from sim.explorer import links
from sim.explorer.layers import FLEET_PROPOSAL, Layers
from sim.explorer.runner import StudyTimeout
from sim.explorer.uploads import Uploads
from sim.scenario.settings import Settings, apply_overrides, parse_toml, read_toml
from sim.scenario.toml_text import format_toml
from sim.simulation.case import Case

ORIGIN = "Scenario"


@dataclass(frozen=True)
class WhatIf:
    """Valid layers, with the case that holds their workload."""

    layers: Layers
    case: Case

    @classmethod
    def from_case(cls, case: Case) -> WhatIf:
        return cls(Layers(case.settings, case.files), case)

    def derive(self, layers: Layers) -> WhatIf:
        """Validate `layers`, keeping the workload if it is unaffected."""
        case = Case.from_settings(layers.settings, layers.files, ORIGIN)
        if case.files == self.case.files:
            case.reuse_workload(self.case)
        return WhatIf(layers, case)


@dataclass
class SessionState:
    current: WhatIf
    baseline: WhatIf | None = None
    before_uploads: WhatIf | None = None
    """What comes back when the last upload is removed."""
    uploads: Uploads = field(default_factory=Uploads)
    draft: str | None = None
    """The editor's text as the user typed it, valid or not."""
    errors: dict[str, str] = field(default_factory=dict)
    """Why the last change was refused, by the location of its widget."""
    page_title: str = ""
    pending: list[tuple[str, Callable[[], object]]] = field(default_factory=list)

    @property
    def case(self) -> Case:
        return self.current.case

    @property
    def layers(self) -> Layers:
        return self.current.layers

    @property
    def example(self) -> str | None:
        """The name of the bundled example that the inputs equal."""
        if self.layers.files:
            return None
        found = (name for name, own in _read_examples().items() if own == self.layers.inputs)
        return next(found, None)

    @property
    def editor_text(self) -> str:
        if self.draft is not None:
            return self.draft
        if self.example and self.case.settings == self.layers.inputs:  # For its comments.
            return list_examples()[self.example].read_text("utf-8")
        return format_toml(self.case.settings)

    def queue_change(self, location: str, change: Callable[[], object]) -> None:
        """Queue a widget's change, since a callback can show neither progress nor a message."""
        self.pending.append((location, change))

    def open_page(self, title: str) -> None:
        """Drop the error of a control that the previous page showed."""
        if title != self.page_title:
            self.errors.pop("page", None)
        self.page_title = title

    def apply_pending_changes(self) -> None:
        if self.pending:
            self.errors.clear()
        while self.pending:
            location, change = self.pending[0]
            try:
                change()
            except (InputError, StudyTimeout) as error:
                self.errors[location] = self.uploads.restore_names(str(error))
            except Exception:
                del self.pending[0]  # Or it would fail again after every click.
                raise
            del self.pending[0]

    def set_layers(self, layers: Layers) -> None:
        self.current, self.draft = self.current.derive(layers), None

    def open_inputs(self, layers: Layers) -> None:
        """Start from other inputs. A baseline is a what-if on the old ones, so it goes."""
        self.set_layers(layers)
        self.baseline = None

    def open_example(self, name: str) -> None:
        self.uploads.clear()
        self.before_uploads = None
        self.open_inputs(Layers(_read_examples()[name]))

    def open_link(self, query: Mapping[str, str]) -> None:
        """Open a link. One that was made on the command line's files gets those again."""
        layers = links.decode_query(query)
        if self.layers.files and layers.inputs == links.remove_traffic(self.layers.inputs):
            layers = replace(layers, inputs=self.layers.inputs, files=self.layers.files)
        self.open_inputs(layers)
        if layers.proposals:
            with suppress(InputError):  # The overrides may be valid only with the proposals.
                self.baseline = self.current.derive(replace(layers, proposals={}))

    def reset_layers(self) -> None:
        self.open_inputs(Layers(self.layers.inputs, self.layers.files))

    def apply_changes(self, changes: Mapping[str, Any]) -> None:
        self.set_layers(self.layers.replace_settings(apply_overrides(self.case.settings, changes)))

    def switch_fleet(self, is_on: bool) -> None:
        """Keep the fleet's keys while it is off.

        A new fleet names only its model, since a GPU or a router would constrain later plans.
        """
        layers = replace(self.layers, is_fleet_off=not is_on)
        if is_on and "fleet" not in layers.settings:
            settings = apply_overrides(layers.settings, {"fleet.model": DEFAULT_MODEL})
            layers = layers.replace_settings(settings)
        self.set_layers(layers)

    def apply_plan_changes(self, changes: Mapping[str, Any]) -> None:
        """Change what a plan starts from, which outdates the fleet on trial."""
        layers = self.layers.remove_proposal(FLEET_PROPOSAL)
        # The model to plan for is a key of [fleet], but naming it does not choose hardware.
        layers = replace(layers, is_fleet_off=not layers.uses_fleet)
        self.set_layers(layers.replace_settings(apply_overrides(layers.settings, changes)))

    def apply_editor_text(self, text: str) -> None:
        self.draft, settings = text, parse_toml(text, ORIGIN)
        is_fleet_unchanged = settings.get("fleet") == self.case.settings.get("fleet")
        layers = replace(self.layers, is_fleet_off=self.layers.is_fleet_off and is_fleet_unchanged)
        self.current = self.current.derive(layers.replace_settings(settings))

    def try_proposal(self, verb: str, steps: Iterable[Mapping[str, Any]]) -> None:
        """Make the changes that a study proposes, so that every page shows what they do."""
        before = self.current
        self.set_layers(self.layers.add_proposal(verb, steps))
        self.baseline = before

    def discard_proposal(self, verb: str) -> None:
        self.set_layers(self.layers.remove_proposal(verb))
        if self.baseline and self.baseline.case.settings == self.case.settings:
            self.baseline = None

    def apply_uploads(self) -> None:
        """Make the files in the drop zones the inputs, or go back to what was there before them."""
        before = self.before_uploads or self.current
        had_logs = self.uploads.log_digests
        scenario, logs = self.uploads.store()
        if scenario is None and not logs:
            if self.before_uploads:
                self.current, self.baseline, self.draft = before, None, None
            self.before_uploads = None
            return
        if scenario is not None:
            layers = Layers(scenario, logs or before.layers.files)
        elif before.case.files:
            layers = Layers(before.layers.inputs, logs)
        elif before.case.scenario.traffic:  # Its scale, model and policy describe other traffic.
            layers = Layers({}, logs)
        else:  # A link or a scenario that was waiting for these logs.
            layers = replace(before.layers, files=logs)
        if had_logs & self.uploads.log_digests and layers.inputs == self.layers.inputs:
            layers = replace(self.layers, files=logs, proposals={})
        self.before_uploads = before
        self.open_inputs(layers)


@cache
def _read_examples() -> dict[str, Settings]:
    return {name: read_toml(path) for name, path in list_examples().items()}


def bind_widget(
    key: str, value: Any, location: str, change: Callable[[Any], object]
) -> dict[str, Any]:
    """Return the arguments with which a widget shows `value` and hands a new one to `change`."""

    def handle_change() -> None:
        chosen = st.session_state[key]
        st.session_state.session.queue_change(location, lambda: change(chosen))

    st.session_state[key] = value
    return {"key": key, "on_change": handle_change}
