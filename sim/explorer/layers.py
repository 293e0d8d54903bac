"""The explorer's settings in layers: the inputs, the user's overrides, and proposals on trial."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Self

from sim.explorer.scenario_edits import POLICY_KEYS, Changes
from sim.scenario.keys import split_key
from sim.scenario.settings import Settings, apply_overrides
from sim.views.differences import compare_settings

FLEET_PROPOSAL = "plan"
# A proposal also owns the keys that it left at their defaults.
_OWNED_KEYS = {"advise": POLICY_KEYS, FLEET_PROPOSAL: ("fleet",)}
_INDEPENDENT_TABLES = ("provider", "fleet", "log", "trace", "plan", "compare", "forecast")


@dataclass(frozen=True)
class Layers:
    inputs: Settings
    """The settings of the example, the scenario file or the link."""
    files: tuple[Path, ...] = ()
    overrides: Changes = field(default_factory=dict)
    proposals: Mapping[str, Changes] = field(default_factory=dict)
    """The changes that each verb proposed, the earliest first."""
    is_fleet_off: bool = False
    """The switch "On my own GPUs" is off, and `[fleet]` is kept for planning and for later.

    A fleet on trial is simulated regardless, so that discarding it restores the switch.
    """

    @classmethod
    def from_snapshots(cls, snapshots: Iterable[Settings], verbs: Iterable[str]) -> Self:
        """Invert `list_snapshots`. `verbs` names the proposals."""
        inputs, *later = snapshots
        pairs = pairwise([inputs, *later])
        overrides, *proposed = (_list_changes(before, after) for before, after in pairs)
        proposals = {verb: found for verb, found in zip(verbs, proposed, strict=True) if found}
        return cls(inputs, overrides=overrides, proposals=proposals)

    @property
    def settings(self) -> Settings:
        """The settings in force."""
        return self.list_snapshots()[-1]

    @property
    def disables_input_fleet(self) -> bool:
        """The switch is off although the inputs have a fleet, which is an override too."""
        return "fleet" in self.inputs and "fleet" in self.settings and not self.uses_fleet

    @property
    def uses_fleet(self) -> bool:
        is_on = FLEET_PROPOSAL in self.proposals or not self.is_fleet_off
        return "fleet" in self.settings and is_on

    @property
    def is_hosted(self) -> bool:
        """A fleet that was added in the explorer stands beside the hosted API, not in its place."""
        return "provider" in self.settings or not (self.uses_fleet and "fleet" in self.inputs)

    def list_snapshots(self) -> list[Settings]:
        """Return the settings of the inputs, and after each further layer."""
        changes = [self.overrides, *self.proposals.values()]
        return list(accumulate(changes, apply_overrides, initial=self.inputs))

    def replace_settings(self, settings: Settings) -> Layers:
        """Put each changed key into the last proposal that owns it, or else into the overrides."""
        snapshots = self.list_snapshots()
        for key, value in _list_changes(snapshots[-1], settings).items():
            owners = [
                index
                for index, (verb, changes) in enumerate(self.proposals.items(), start=2)
                if any(_is_nested(key, owned) for owned in (*changes, *_OWNED_KEYS.get(verb, ())))
            ]
            start = max(owners, default=1)
            snapshots[start:] = [apply_overrides(each, {key: value}) for each in snapshots[start:]]
        layers = self.from_snapshots(snapshots, self.proposals)
        return replace(self, overrides=layers.overrides, proposals=layers.proposals)

    def add_proposal(self, verb: str, steps: Iterable[Mapping[str, Any]]) -> Layers:
        """Make `steps` in turn, as the last layer. It absorbs an earlier one of the same verb."""
        below = self.remove_proposal(verb)
        start = below if verb == FLEET_PROPOSAL else self
        changes = _list_changes(below.settings, reduce(apply_overrides, steps, start.settings))
        if not changes:
            return below._switch_fleet_on(verb)
        return replace(below, proposals={**below.proposals, verb: changes})

    def remove_proposal(self, verb: str) -> Layers:
        others = {name: changes for name, changes in self.proposals.items() if name != verb}
        return replace(self, proposals=others)

    def keep_proposal(self, verb: str) -> Layers:
        """Turn a proposal into overrides."""
        return self.remove_proposal(verb).replace_settings(self.settings)._switch_fleet_on(verb)

    def remove_override(self, key: str) -> Layers:
        others = {name: value for name, value in self.overrides.items() if name != key}
        return replace(self, overrides=others)

    def _switch_fleet_on(self, verb: str) -> Layers:
        """Keep simulating a proposed fleet that is no layer of its own."""
        return replace(self, is_fleet_off=False) if verb == FLEET_PROPOSAL else self


def _list_changes(before: Settings, after: Settings) -> Changes:
    """List a new table key by key where its keys are independent, so that each is removable."""
    new_tables: Settings = {name: {} for name in _INDEPENDENT_TABLES if after.get(name)}
    return compare_settings(after, new_tables | before)


def _is_nested(key: str, other: str) -> bool:
    """Return whether the dotted keys are equal, or one lies within the other."""
    return all(a == b for a, b in zip(split_key(key), split_key(other), strict=False))
