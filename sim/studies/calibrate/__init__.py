"""Fitting the latency model to a user's measurements."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import pandas as pd

from sim.catalog.deployment import resolve_deployment
from sim.catalog.replica import CalibrationStatus, ReplicaConfig, resolve_replica
from sim.errors import InputError
from sim.notes import Note
from sim.readers.measurements import LatencyMeasurements, MeasurementKind
from sim.scenario.fleet import Fleet
from sim.scenario.settings import Settings
from sim.scenario.toml_text import format_toml
from sim.simulation.case import Case, Input, load
from sim.simulation.evaluator import Evaluator
from sim.simulation.fleet_validation import require_static_fleet
from sim.studies.calibrate.experiments import (
    REQUESTS_PER_CLIENT,
    Experiment,
    build_concurrency_experiment,
    build_sequential_experiment,
    build_traced_experiment,
    build_untraced_experiment,
)
from sim.studies.calibrate.fit import TermStatus
from sim.studies.calibrate.initial import estimate_unmeasured_decode, list_initial_replicas
from sim.studies.calibrate.inputs import CalibrationInputs, sort_inputs
from sim.studies.calibrate.server import (
    ServerSummary,
    build_server_settings,
    describe_server,
    list_server_notes,
)
from sim.studies.calibrate.validation import ValidatedFit, cross_validate
from sim.studies.result import Result, exclude_from_json
from sim.workload.columns import Floats


@dataclass(frozen=True)
class ErrorSummary:
    """Of |predicted / measured − 1|."""

    median: float
    mean: float
    p90: float

    @classmethod
    def from_predictions(cls, predicted_s: Floats, measured_s: Floats) -> Self | None:
        errors = np.abs(predicted_s / measured_s - 1)
        if not len(errors := errors[np.isfinite(errors)]):
            return None
        return cls(float(np.median(errors)), float(errors.mean()), float(np.quantile(errors, 0.9)))


@dataclass(frozen=True)
class LatencyErrors:
    """None stands for what was not measured, or could not be held out."""

    ttft: ErrorSummary | None
    tpot: ErrorSummary | None

    @classmethod
    def from_predictions(cls, predicted_s: Floats, measured_s: Floats) -> Self:
        return cls(*map(ErrorSummary.from_predictions, predicted_s.T, measured_s.T, strict=False))


@dataclass(frozen=True)
class MeasurementFile:
    """One file. Times have a row for each of its rows: TTFT, then TPOT."""

    file: str
    kind: MeasurementKind
    rows: int
    """Those that were used."""
    held_out: LatencyErrors
    before: LatencyErrors
    table: LatencyMeasurements = exclude_from_json()
    measured_s: Floats = exclude_from_json()
    held_out_s: Floats = exclude_from_json()
    before_s: Floats = exclude_from_json()


@dataclass(frozen=True)
class FittedTerm:
    name: str
    seconds: float
    before_s: float
    status: TermStatus


@dataclass(frozen=True, kw_only=True)
class CalibrateResult(Result):
    hardware: str | None
    """The replica that was measured, if its model or GPU is named."""
    calibration: CalibrationStatus
    """What every result of the written settings will say of its latency."""
    held_out: LatencyErrors = LatencyErrors(None, None)
    """Each row is predicted by a fit that did not see it."""
    before: LatencyErrors = LatencyErrors(None, None)
    """Of the settings as they were given."""
    terms: tuple[FittedTerm, ...] = ()
    measurements: tuple[MeasurementFile, ...] = ()
    server: ServerSummary | None
    settings: Settings
    """The given settings with the fitted ones added: an input for any other verb."""
    skipped_measurements: Mapping[str, int] = exclude_from_json()

    @property
    def skipped(self) -> dict[str, int]:
        return dict(self.skipped_measurements)

    @property
    def toml(self) -> str:
        return format_toml(self.settings)

    @property
    def overloaded(self) -> bool:
        """Whether the measured TTFTs were mostly queueing."""
        return bool(self.settings["fleet"].get("calibration", {}).get("overloaded"))

    def row_table(self) -> pd.DataFrame:
        """Return each measurement beside its prediction by a fit that did not see it."""
        return pd.DataFrame(
            {"file": file.file}
            | {key: getattr(file.table, key)[row] for key in _SIZES}
            | dict(zip(_TIMES, (*file.measured_s[row], *file.held_out_s[row]), strict=True))
            for file in self.measurements
            for row in range(len(file.table))
        )


_SIZES = ("prompt_tokens", "read_tokens", "output_tokens", "clients")
_TIMES = ("ttft_s", "tpot_s", "predicted_ttft_s", "predicted_tpot_s")


def calibrate(*inputs: Input, settings: Mapping[str, Any] | None = None) -> CalibrateResult:
    """Fit a replica's step time to measurements, and take its pool from a saved /metrics page."""
    given = load(*inputs, settings=settings)
    require_static_fleet(given.scenario.fleet, "calibrate")
    files = sort_inputs(given.files, given.scenario.log)
    case = Case.from_settings({"fleet": {}} | given.settings, tuple(files.traces), given.origin)
    case = case.changed(build_server_settings(files.metrics, case.scenario.fleet))
    fleet = case.scenario.fleet or Fleet()
    by_path = _build_experiments(files, case, fleet)
    fitted: dict[str, Any] = {}
    if experiments := list(by_path.values()):
        starts = list_initial_replicas(fleet, [experiment.kind for experiment in experiments])
        fit = cross_validate(Evaluator(given, "Fitting"), experiments, starts)
        fit = estimate_unmeasured_decode(fit, starts[0].step, fleet)
        held_out = LatencyErrors.from_predictions(fit.held_out_s, fit.measured_s)
        case = case.changed(_build_fitted_settings(fleet, fit.replica, held_out, experiments))
        fitted = {
            "held_out": held_out,
            "before": LatencyErrors.from_predictions(fit.before_s, fit.measured_s),
            "terms": tuple(_list_terms(fit, starts[0])),
            "measurements": tuple(_split_by_file(by_path, fit)),
        }
    return CalibrateResult(
        case=given,
        hardware=_get_hardware_name(fleet),
        calibration=resolve_replica(case.scenario.fleet or fleet).calibration,
        server=describe_server(files.metrics, case) if files.metrics else None,
        settings=case.settings,
        skipped_measurements=+files.skipped,
        notes=(*_list_notes(files, by_path, fleet), *list_server_notes(files.metrics, given)),
        **fitted,
    )


def _get_hardware_name(fleet: Fleet) -> str | None:
    return resolve_deployment(fleet).name if fleet.names_model or fleet.names_gpu else None


def _build_experiments(
    files: CalibrationInputs, case: Case, fleet: Fleet
) -> dict[Path, Experiment]:
    """A trace belongs to the measurements that need one, or else to the /metrics page."""
    experiments, is_trace_used = {}, False
    for path, rows in files.measured.items():
        if rows.kind is MeasurementKind.POINTS:
            experiments[path] = build_concurrency_experiment(rows, fleet)
        elif case.files and (rows.kind is MeasurementKind.LOAD or len(rows) == len(case.workload)):
            experiments[path] = build_traced_experiment(str(path), rows, case.workload, fleet)
            is_trace_used = True
        elif rows.kind is MeasurementKind.LOAD:
            experiments[path] = build_untraced_experiment(str(path), rows, fleet)
        else:
            experiments[path] = build_sequential_experiment(rows)
    if case.files and not (is_trace_used or files.metrics):
        raise InputError(
            f"{case.files[0]}: this traffic has no measured times, and no load test or /metrics "
            "page goes with it. Leave it out."
        )
    return experiments


def _build_fitted_settings(
    fleet: Fleet, replica: ReplicaConfig, held_out: LatencyErrors, experiments: Sequence[Experiment]
) -> dict[str, Any]:
    terms, kinds = asdict(replica.step), {experiment.kind for experiment in experiments}
    calibration = {
        "hardware": _get_hardware_name(fleet),
        "engine": fleet.engine,
        "ttft_error": held_out.ttft and round(held_out.ttft.median, 4),
        "tpot_error": held_out.tpot and round(held_out.tpot.median, 4),
        "one_at_a_time": kinds == {MeasurementKind.SEQUENTIAL} or None,
        "overloaded": all(experiment.is_overloaded(replica) for experiment in experiments) or None,
    }
    return {
        "fleet.prefill_rate": None,
        "fleet.decode_rate": None,
        "fleet.overlap": replica.overlap,
        "fleet.stagger": fleet.stagger if replica.stagger else False,
        "fleet.step": {
            term: value if isinstance(value, int) else float(f"{value:.5g}")
            for term, value in terms.items()
            if value or term in fleet.step.terms
        },
        "fleet.calibration": {
            key: value for key, value in calibration.items() if value is not None
        },
    }


def _list_terms(fit: ValidatedFit, start: ReplicaConfig) -> Iterator[FittedTerm]:
    for name, status in fit.status.items():
        if seconds := getattr(fit.replica.step, name):
            yield FittedTerm(name, seconds, getattr(start.step, name), status)


def _split_by_file(
    experiments: Mapping[Path, Experiment], fit: ValidatedFit
) -> Iterator[MeasurementFile]:
    ends = np.cumsum([len(experiment.rows) for experiment in experiments.values()])
    for (path, experiment), end in zip(experiments.items(), ends, strict=True):
        rows = slice(end - len(experiment.rows), end)
        measured_s, held_out_s, before_s = (
            times_s[rows] for times_s in (fit.measured_s, fit.held_out_s, fit.before_s)
        )
        yield MeasurementFile(
            file=str(path),
            kind=experiment.kind,
            rows=int(np.isfinite(measured_s).any(axis=1).sum()),
            held_out=LatencyErrors.from_predictions(held_out_s, measured_s),
            before=LatencyErrors.from_predictions(before_s, measured_s),
            table=experiment.rows,
            measured_s=measured_s,
            held_out_s=held_out_s,
            before_s=before_s,
        )


def _list_notes(
    inputs: CalibrationInputs, experiments: Mapping[Path, Experiment], fleet: Fleet
) -> Iterator[Note]:
    for reason, count in (+inputs.skipped).items():
        yield Note("calibrate.skipped", reason=reason, count=count)
    for path, experiment in experiments.items():
        if (used := len(experiment.rows)) < (total := len(inputs.measured[path])):
            is_load = experiment.kind is MeasurementKind.LOAD
            kind = "calibrate.first_rows" if is_load else "calibrate.sampled_rows"
            yield Note(kind, file=path.name, used=used, total=total)
        if count := int(np.isnan(experiment.measured_s).all(axis=1).sum()):
            yield Note("calibrate.untimed_rows", file=path.name, count=count)
        if experiment.kind is MeasurementKind.POINTS and np.isnan(experiment.rows.requests).any():
            yield Note("calibrate.requests_assumed", file=path.name, count=REQUESTS_PER_CLIENT)
    if experiments and fleet.replicas > 1:
        yield Note("calibrate.one_replica", replicas=fleet.replicas)
    if experiments and (fleet.prefill_rate or fleet.decode_rate):
        yield Note("calibrate.rates_replaced")
