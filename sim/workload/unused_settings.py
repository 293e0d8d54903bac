"""Notes on the settings of generated traffic that cannot change its requests."""

from collections.abc import Iterator, Mapping

from sim.notes import Note
from sim.scenario.keys import join_key
from sim.scenario.scenario import Scenario
from sim.scenario.traffic import PromptPart, Traffic
from sim.workload.columns import Floats

# Each key acts between the requests that one of these counts adds to a session.
_COUNTS_BY_KEY = frozendict(
    pause=("turns",),
    tool_pause=("calls_per_turn",),
    tool_result_tokens=("calls_per_turn",),
    send_ahead=("fan_out",),
    compaction=("turns", "calls_per_turn"),
    blocks_per_call=("turns", "calls_per_turn"),
)


def iter_unused_setting_notes(
    scenario: Scenario, arrivals_s: Mapping[str, Floats]
) -> Iterator[Note]:
    """`arrivals_s` has the request times of each kind of traffic, by name."""
    kinds = scenario.traffic.values()
    has_only_counts = all(kind.sessions and not kind.arrivals.at for kind in kinds)
    if has_only_counts and scenario.list_given("duration"):
        yield Note("workload.unused_duration")
    for name, traffic in scenario.traffic.items():
        yield from _iter_traffic_notes(name, traffic)
    has_one_tenant = scenario.tenants.count == 1
    if has_one_tenant and scenario.tenants.salt:
        yield Note("workload.single_tenant", key="tenants.salt")
    for name, part in scenario.parts.items():
        times_s = [s for kind, s in arrivals_s.items() if name in scenario.traffic[kind].prompt]
        if not any(name in kind.prompt for kind in kinds):
            yield Note("workload.unused_part", part=name)
        if not times_s:
            continue
        if has_one_tenant and part.per == "tenant":
            yield Note("workload.single_tenant", key=join_key("parts", name, "per"))
        first_s, last_s = min(s.min() for s in times_s), max(s.max() for s in times_s)
        yield from _iter_revision_notes(name, part, float(first_s), float(last_s))


def _iter_traffic_notes(name: str, traffic: Traffic) -> Iterator[Note]:
    for key in traffic.list_given(*_COUNTS_BY_KEY):
        counts = _COUNTS_BY_KEY[key]
        separates_sessions = key == "pause" and traffic.arrivals.clients
        is_single = all(getattr(traffic, count).constant == 1 for count in counts)
        if getattr(traffic, key) and is_single and not separates_sessions:
            yield Note("workload.needs_count", key=join_key("traffic", name, key), counts=counts)


def _iter_revision_notes(
    name: str, part: PromptPart, first_s: float, last_s: float
) -> Iterator[Note]:
    """The part is sent from `first_s` to `last_s`."""
    if times_s := [time_s for time_s in part.deploys if not first_s < time_s <= last_s]:
        key = join_key("parts", name, "deploys")
        yield Note("workload.unused_deploy", key=key, at_s=times_s[0], end_s=last_s)
    if part.period_s and part.period_s > last_s:
        key = join_key("parts", name, "changes")
        yield Note("workload.unused_period", key=key, period_s=part.period_s, end_s=last_s)
