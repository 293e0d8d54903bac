"""A Case: the settings and the traffic that a study works on, gathered from the user's inputs."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from sim.bundled import list_examples
from sim.errors import InputError, format_suggestion
from sim.notes import Note
from sim.scenario.provider import Provider
from sim.scenario.scenario import Scenario
from sim.scenario.settings import Settings, apply_overrides, read_toml, validate_settings
from sim.simulation import traffic
from sim.workload.workload import Workload
lazy from sim.readers import UsageExportError, read_workload
lazy from sim.readers.data_frames import convert_data_frame
lazy from sim.readers.default_logs import DefaultLogPath, find_default_logs
lazy from sim.readers.model_config import read_model_settings

if TYPE_CHECKING:
    import pandas as pd

# Settings that shape the traffic. A change to any other leaves the workload as it is.
GENERATION_KEYS = ("duration", "parts", "traffic", "tenants")
READING_KEYS = ("seed", "trace", "log")
TRAFFIC_KEYS = (*GENERATION_KEYS, *READING_KEYS, "scale", "response", "compaction")
# Provider keys that are applied after a log is read. Inference may depend on any other.
_REPLAY_KEYS = {
    *("ttl", "markers", "automatic", "traffic", "overrides", "early_loss", "cache_keys"),
    *("price", "prices", "price_date", "subscription_usd", "fast", "regional"),
}
_MODEL_KEYS = {"model", "platform", "token_ratio", "batch"}
# Settings of `provider.model`, which do not apply to the logged models that it replaces.
OTHER_MODEL_KEYS = tuple(
    f"provider.{key}"
    for key in ("model", "platform", "token_ratio", "batch", "fast", "regional", "price.write")
)
# Settings that change a log's policy or traffic, as opposed to describing the log.
_WHAT_IF_KEYS = (
    *("scale", "keep_alive", "answer_cache", "compaction", "trace.clients"),
    *(f"provider.{key}" for key in ("ttl", "markers", "automatic", "traffic", "overrides")),
    *("provider.early_loss", "provider.cache_keys", "provider.rules.miss_chance"),
)


@dataclass(frozen=True)
class Case:
    settings: Settings
    """As the user wrote them, overrides applied. Saved as TOML, they reproduce the result."""
    scenario: Scenario
    files: tuple[Path, ...] = ()
    """Traces and logs, which replace the scenario's own traffic."""
    origin: str = "settings"
    """The name of the settings in error messages."""

    @classmethod
    def from_settings(
        cls, settings: Settings, files: tuple[Path, ...] = (), origin: str = "settings"
    ) -> Self:
        """Validate settings. Nothing in them can name a file or code, so any source will do."""
        return cls(settings, validate_settings(settings, origin), files, origin)

    @property
    def name(self) -> str:
        return self.scenario.name or ", ".join(path.name for path in self.files[:2]) or self.origin

    @cached_property
    def workload(self) -> Workload:
        """The traffic as users send it, before the semantic cache and pings."""
        if not self.files:
            if self.origin == "--set" and self.settings.keys().isdisjoint(GENERATION_KEYS):
                raise InputError(
                    "there is no traffic: no input was given, and no log of Claude Code, Codex, "
                    "Gemini CLI, OpenCode or pi is in its default directory. Name a log, a trace, "
                    "a scenario or an example."
                )
            return traffic.generate_traffic(self.scenario, self.origin)
        workload = self.prepare_workload(self.raw_workload)
        if unused_keys := self.scenario.list_given(*GENERATION_KEYS):
            notes = (*workload.source.notes, Note("simulation.files_replace", keys=unused_keys))
            workload = replace(workload, source=replace(workload.source, notes=notes))
        return workload

    @property
    def loaded_workload(self) -> Workload | None:
        """`workload` if it has been built. Reading this property never builds it."""
        return vars(self).get("workload")

    @cached_property
    def raw_workload(self) -> Workload:
        """The traces or logs, before any rewrite."""
        workload = read_workload(self.files, self.scenario)
        if paths := [str(path) for path in self.files if isinstance(path, DefaultLogPath)]:
            description = f"{workload.source.description} from {paths[0]}"
            description += f" and {len(paths) - 1} more" * (len(paths) > 1)
            notes = (Note("readers.default_logs", paths=paths), *workload.source.notes)
            source = replace(workload.source, description=description, notes=notes)
            return replace(workload, source=source)
        return workload

    @cached_property
    def has_usage_export(self) -> bool:
        """Whether a file holds a provider's sums. If none does, the files are read."""
        if not self.files or self.loaded_workload is not None:
            return False
        try:
            return self.raw_workload is None
        except UsageExportError:
            return True

    def prepare_workload(self, workload: Workload) -> Workload:
        """Apply the scenario's traffic settings to a trace or a log."""
        if workload.logged is not None and workload.external_cache is None:
            workload = traffic.add_external_cache(workload, self.remove_what_ifs(workload).scenario)
        return traffic.rescale_traffic(workload, self.scenario)

    def build_sent_workload(self) -> Workload:
        """Return `workload` after the semantic cache, with its keep-alive pings."""
        return traffic.apply_client_policies(self.workload, self.scenario)

    def remove_what_ifs(self, log: Workload | None = None) -> Case:
        """Return the case under the policy that `log`, by default `workload`, was sent with."""
        provider, log = self.scenario.provider, self.workload if log is None else log
        replaces_model = provider and provider.model and all(log.model_names)
        keys = (*_WHAT_IF_KEYS, *(OTHER_MODEL_KEYS if replaces_model else ()))
        return self.changed(dict.fromkeys(keys))

    @property
    def is_as_logged(self) -> bool:
        """Whether the traffic is a log with its own usage, and no what-if or rule alters it."""
        provider = self.scenario.provider or Provider()
        if self.workload.logged is None or provider.list_given("rules"):
            return False
        return self.remove_what_ifs().scenario == self.scenario

    def changed(self, changes: Mapping[str, Any]) -> Case:
        """Return the case with dotted keys replaced, keeping the workload if it is unaffected."""
        other = Case.from_settings(apply_overrides(self.settings, changes), self.files, self.origin)
        other.reuse_workload(self)
        return other

    def reuse_workload(self, source: Case) -> None:
        """Take over what `source` has read or built, if this case would build the same."""
        if source._has_other_inference_inputs(self):
            return
        for name, keys in (
            ("workload", TRAFFIC_KEYS),
            ("workload_id", TRAFFIC_KEYS),
            ("raw_workload", READING_KEYS),
        ):
            if name in vars(source) and all(
                self.settings.get(key) == source.settings.get(key) for key in keys
            ):
                vars(self).setdefault(name, vars(source)[name])

    @property
    def workload_id(self) -> object:
        """The identity of a workload that `replace_workload` set; None for any other."""
        return vars(self).get("workload_id")

    def _has_other_inference_inputs(self, other: Case) -> bool:
        """A log's sessions, TTLs and prefixes are inferred under the provider's settings."""
        log = vars(self).get("raw_workload", self.loaded_workload)
        if log is None or (log.censored is None and log.logged is None):
            return False
        names_every_model = all(log.model_names)
        own_inputs, other_inputs = (
            _get_inference_inputs(case.scenario.provider or Provider(), names_every_model)
            for case in (self, other)
        )
        return own_inputs != other_inputs

    def replace_workload(self, workload: Workload) -> Case:
        other = replace(self)
        vars(other).update(vars(self), workload=workload, workload_id=object())
        return other


def _get_inference_inputs(provider: Provider, names_every_model: bool) -> dict[str, Any]:
    """Return the provider's settings that can change how a log is read."""
    # If every row names its model, provider.model is a what-if and not the logged model.
    excluded = _REPLAY_KEYS | (_MODEL_KEYS if provider.model and names_every_model else set())
    defaults = Provider()
    inputs = {key: getattr(defaults if key in excluded else provider, key) for key, _ in provider}
    inputs["rules"] = provider.rules.model_dump(exclude_unset=True, exclude={"miss_chance"})
    if not (provider.model or names_every_model):  # An input price replaces the default model.
        inputs["has_own_model"] = provider.price.input is not None
    return inputs


type Input = str | os.PathLike[str] | Mapping[str, Any] | Case | pd.DataFrame


def load(*inputs: Input, settings: Mapping[str, Any] | None = None) -> Case:
    """Gather scenario files, example names, tables of settings, traces and logs into a case.

    A model's config.json or checkpoint directory becomes the fleet's model, and a DataFrame is a
    request table.
    Without inputs or settings of traffic, the coding agents' default directories are read.
    `settings` overrides dotted keys, as `--set` does.
    """
    scenarios: list[tuple[str, Settings]] = []
    files: list[Path] = []
    own_model: Settings = {}
    for given in inputs:
        if isinstance(given, Case):
            if len(inputs) == 1:
                return given.changed(settings) if settings else given
            scenarios.append((given.origin, given.settings))
            files += given.files
        elif isinstance(given, Mapping):
            scenarios.append(("settings", dict(given)))
        elif not isinstance(given, str | os.PathLike):
            files.append(_convert_table(given))
        elif (path := _resolve_input_path(given)).suffix.lower() == ".toml":
            scenarios.append((os.fspath(given), read_toml(path)))
        elif _can_be_model(path) and (model := read_model_settings(path)):
            if own_model:
                raise InputError(f"{path}: a fleet runs one model. Give only one config.json.")
            own_model = model
        else:
            files.append(path)
    if len(scenarios) > 1:
        names = " and ".join(name for name, _ in scenarios)
        raise InputError(f"{names}: only one scenario can be simulated at a time. Merge them.")
    origin, written = scenarios[0] if scenarios else ("--set", {})
    if scenarios and settings:
        origin += " with --set"
    merged = apply_overrides(apply_overrides(written, own_model), settings or {})
    if not inputs and merged.keys().isdisjoint(GENERATION_KEYS):
        files += find_default_logs()
    return Case.from_settings(merged, tuple(files), origin)


def _can_be_model(path: Path) -> bool:
    return path.suffix.lower() == ".json" or (path / "config.json").is_file()


def _convert_table(given: Any) -> Path:
    if not ((pandas := sys.modules.get("pandas")) and isinstance(given, pandas.DataFrame)):
        raise InputError(
            f"an input is a {type(given).__name__}. Give a path, an example's name, a table of "
            "settings or a pandas DataFrame."
        )
    return convert_data_frame(given)


def _resolve_input_path(given: str | os.PathLike[str]) -> Path:
    name = os.fspath(given)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on ~nobody)
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name too long)
        return path
    if name in list_examples():
        return list_examples()[name]
    hint = (
        "Check the path."
        if path.suffix or os.sep in name
        else format_suggestion(name, list_examples())
    )
    raise InputError(f"{name}: no such file, directory or example. {hint}")
