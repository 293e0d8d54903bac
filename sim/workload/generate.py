"""From a scenario to its workload."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sim import limits, progress
from sim.errors import InputError
from sim.formatting import format_count, format_duration
from sim.notes import Note
from sim.scenario.distributions import Amount, Time, create_rng
from sim.scenario.scenario import Scenario
from sim.scenario.traffic import PROMPT, Traffic
from sim.scenario.units import DAY_S
from sim.workload.arrivals import REDUCE_TRAFFIC_HINT, compute_long_run_rate
from sim.workload.layout import Layout, build_prefix_tree
from sim.workload.parts import ContentRuns, build_part_runs
from sim.workload.popularity import draw_zipf
from sim.workload.prompts import build_prompts, find_shared_parts
from sim.workload.sessions import (
    TYPICAL_SESSION_COUNT,
    compute_session_rate,
    count_mean_requests,
    generate_schedule,
)
from sim.workload.unused_settings import iter_unused_setting_notes
from sim.workload.workload import NO_INDEX, Boundary, Requests, TrafficSource, Workload

_MIN_SESSION_COUNT = 20
_MAX_DEFAULT_DAYS, _MAX_DEFAULT_REQUESTS = 364, 50_000


@dataclass(frozen=True)
class _GeneratedTraffic:
    """The requests of one kind of traffic, before their prefixes are matched."""

    requests: Requests
    runs: list[ContentRuns]
    boundaries: dict[str, Boundary]
    span_s: float
    sessions_per_s: float
    """The long-run rate, which the simulated time may not be typical of."""
    is_past_duration: bool
    """No session starts within `duration`, so the first one after it stands for this kind."""

    def compute_projection_weight(self, span_s: float) -> float:
        session_count = int(self.requests.session[-1] - self.requests.session[0]) + 1
        return self.sessions_per_s * span_s / session_count


def generate_workload(scenario: Scenario) -> Workload:
    return generate_with_layout(scenario)[0]


def generate_with_layout(scenario: Scenario) -> tuple[Workload, Layout]:
    """Return the workload with its prompts' layout, which also shows repeated content outside the
    common prefix."""
    models = tuple(dict.fromkeys(traffic.model or "" for traffic in scenario.traffic.values()))
    kinds: list[_GeneratedTraffic] = []
    for number, name in enumerate(scenario.traffic):
        progress.report("Generating traffic", number / len(scenario.traffic))
        if kind := _generate_traffic(scenario, name, models, kinds):
            kinds.append(kind)
    if all(kind.is_past_duration for kind in kinds):
        raise InputError("duration: no session starts in this time. Lengthen it or raise the rate.")
    layout = _build_layout(kinds)
    prefix_tree, segment_id = build_prefix_tree(layout)
    span_s = max(kind.span_s for kind in kinds) or DAY_S
    weight = np.repeat(
        [kind.compute_projection_weight(span_s) for kind in kinds],
        [len(kind.requests) for kind in kinds],
    )
    requests = Requests.stack([kind.requests for kind in kinds])
    requests = replace(requests, segment_id=segment_id, projection_weight=weight)
    sessions = format_count(int(requests.session[-1]) + 1, "generated session")
    description = f"{sessions} over {format_duration(span_s)} (seed {scenario.seed})"
    workload = Workload(
        requests=requests,
        prefix_tree=prefix_tree,
        boundaries=_stack_boundaries(kinds),
        span_s=span_s,
        source=TrafficSource("scenario", description, _build_notes(scenario, kinds)),
        traffic_names=tuple(scenario.traffic),
        model_names=models,
        is_salted=scenario.tenants.salt,
    )
    return workload, layout


def _resolve_duration_s(scenario: Scenario) -> float:
    arrivals = {name: traffic.arrivals for name, traffic in scenario.traffic.items()}
    last_listed = {name: max(kind.at) for name, kind in arrivals.items() if kind.at}
    if not scenario.list_given("duration"):
        days = [7 if kind.weekly else 1 for kind in arrivals.values()]
        days += [math.ceil(kind.every / DAY_S) for kind in arrivals.values() if kind.every]
        days += [int(last_s // DAY_S) + 1 for last_s in last_listed.values()]
        # Listed times and deploys recur once in each duration, so a longer one would dilute them.
        has_times = last_listed or any(part.deploys for part in scenario.parts.values())
        return float(DAY_S * max(days) * (1 if has_times else _count_repeats(scenario, max(days))))
    for name, last_s in last_listed.items():
        if last_s > scenario.duration:
            raise InputError(f"traffic.{name}.arrivals.at: a time is past duration. Lengthen that.")
    return scenario.duration


def _count_repeats(scenario: Scenario, day_count: int) -> int:
    """Return how often to repeat `day_count` days, so that a few random sessions do not stand for
    a whole month."""
    timed = [kind for kind in scenario.traffic.values() if not kind.sessions]
    if any(kind.arrivals.clients for kind in timed):
        return 1
    repeat_count, request_count = 1.0, 0.0
    for kind in timed:
        session_count = compute_long_run_rate(kind.arrivals) * day_count * DAY_S
        request_count += session_count * count_mean_requests(kind) * scenario.scale
        if _is_random(kind) and session_count < _MIN_SESSION_COUNT:
            repeat_count = max(repeat_count, TYPICAL_SESSION_COUNT / session_count)
    max_count = min(_MAX_DEFAULT_DAYS / day_count, _MAX_DEFAULT_REQUESTS / max(request_count, 1))
    return max(int(min(repeat_count, max_count)), 1)


def _is_random(traffic: Traffic) -> bool:
    quantities = (value for _, value in traffic if isinstance(value, Amount | Time))
    return any(quantity.constant is None for quantity in quantities)


def _generate_traffic(
    scenario: Scenario, name: str, models: tuple[str, ...], earlier: list[_GeneratedTraffic]
) -> _GeneratedTraffic | None:
    def get_rng(quantity: str) -> np.random.Generator:
        return create_rng(scenario.seed, f"{name}: {quantity}")

    traffic, key = scenario.traffic[name], f"traffic.{name}"
    schedule, span_s = generate_schedule(
        traffic, scenario.response, _resolve_duration_s(scenario), scenario.scale, get_rng, key
    )
    if len(schedule) == 0:
        return None
    used = {part: scenario.parts[part] for part in traffic.prompt if part in scenario.parts}
    rows_before = sum(len(kind.requests) for kind in earlier)
    width = sum(part.pieces or part.pick for part in used.values()) + 1
    limits.check_limit("requests", rows_before + len(schedule), key, REDUCE_TRAFFIC_HINT)
    limits.check_limit(
        "prompt_pieces", _count_pieces(earlier) + len(schedule) * width, key, REDUCE_TRAFFIC_HINT
    )

    tenants, sessions = scenario.tenants, int(schedule.session[-1]) + 1
    tenant = draw_zipf(get_rng("tenant"), tenants.count, tenants.zipf, sessions)[schedule.session]
    parts = {
        part: build_part_runs(part, settings, schedule, tenant, name, scenario.seed, get_rng)
        for part, settings in used.items()
    }
    prompts = build_prompts(name, traffic, schedule, parts, find_shared_parts(traffic.order, used))
    requests = Requests.from_columns(
        arrival_s=schedule.arrival_s,
        segment_id=0,
        prompt_tokens=prompts.boundaries[PROMPT].tokens,
        output_tokens=schedule.output_tokens + prompts.summary_tokens,
        kept_tokens=prompts.kept_tokens,
        session=schedule.session + (earlier[-1].requests.session[-1] + 1 if earlier else 0),
        stage=schedule.stage,
        traffic=list(scenario.traffic).index(name),
        tenant=tenant,
        model=models.index(traffic.model or ""),
        wave=schedule.wave + rows_before,
        waits_for=np.where(
            schedule.waits_for == NO_INDEX, NO_INDEX, schedule.waits_for + rows_before
        ),
        pause_s=schedule.pause_s,
        response_started_by_s=_find_next_wave_s(
            schedule.wave, schedule.waits_for, schedule.arrival_s
        ),
        final=traffic.ends_known and np.diff(schedule.session, append=-1) != 0,
    )
    rate_per_s = compute_session_rate(traffic, schedule, span_s, scenario.scale)
    is_late = not (traffic.sessions or traffic.arrivals.at) and schedule.arrival_s[0] >= span_s
    return _GeneratedTraffic(
        requests, prompts.runs, prompts.boundaries, span_s, rate_per_s, bool(is_late)
    )


def _find_next_wave_s(wave: np.ndarray, waits_for: np.ndarray, arrival_s: np.ndarray) -> np.ndarray:
    sent_s = np.full(int(wave[-1]) + 2, np.inf)  # NO_INDEX indexes the extra last element.
    sent_s[waits_for] = arrival_s
    return np.asarray(sent_s[wave])


def _count_run_columns(kind: _GeneratedTraffic) -> int:
    return sum(runs.content.shape[1] for runs in kind.runs)


def _count_pieces(kinds: list[_GeneratedTraffic]) -> int:
    return sum(len(kind.requests) * _count_run_columns(kind) for kind in kinds)


def _build_layout(kinds: list[_GeneratedTraffic]) -> Layout:
    content, tokens = (
        np.empty(_count_pieces(kinds), np.int64),
        np.empty(_count_pieces(kinds), np.int32),
    )
    first_run, start = [np.zeros(1, np.int64)], 0
    for kind in kinds:
        rows, width = len(kind.requests), _count_run_columns(kind)
        stop, column = start + rows * width, 0
        for runs in kind.runs:
            columns = slice(column, column := column + runs.content.shape[1])
            content[start:stop].reshape(rows, width)[:, columns] = runs.content
            tokens[start:stop].reshape(rows, width)[:, columns] = runs.tokens
        kind.runs.clear()  # The largest arrays of a long run; the layout has replaced them.
        first_run.append(np.arange(start + width, stop + 1, width))
        start = stop
    return Layout(np.concatenate(first_run), content, tokens)


def _stack_boundaries(kinds: list[_GeneratedTraffic]) -> dict[str, Boundary]:
    def get_boundary(kind: _GeneratedTraffic, name: str) -> Boundary:
        zeros = np.zeros(len(kind.requests), np.int32)
        return kind.boundaries.get(name, Boundary(zeros, zeros))

    names = dict.fromkeys(name for kind in kinds for name in kind.boundaries)
    return {name: Boundary.stack([get_boundary(kind, name) for kind in kinds]) for name in names}


def _build_notes(scenario: Scenario, kinds: list[_GeneratedTraffic]) -> tuple[str, ...]:
    by_name = {list(scenario.traffic)[kind.requests.traffic[0]]: kind for kind in kinds}
    arrivals_s = {name: kind.requests.arrival_s for name, kind in by_name.items()}
    notes = list(iter_unused_setting_notes(scenario, arrivals_s))
    notes += [
        Note("workload.late_session", traffic=name)
        for name, kind in by_name.items()
        if kind.is_past_duration
    ]
    return tuple(notes)
