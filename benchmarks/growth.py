"""Whether time and memory grow linearly, from a usual size to ten times that."""

from functools import partial

from benchmarks import shapes
from benchmarks.measure import Table, format_megabytes, format_seconds, measure_call

# Sorting and the processor's caches make ten times the work cost a little more than ten times.
MOST_GROWTH = 1.6
# Below these, the allocator and the clock decide the figure.
_LEAST_S, _LEAST_BYTES = 0.02, 20e6


def _list_jobs(inputs):
    def make_scenario(shape):
        return partial(inputs.write_scenario, shape)

    return [
        ("run", "100 long agent sessions", make_scenario(shapes.build_long_sessions), 100_000),
        ("run", "Sessions of one request", make_scenario(shapes.build_short_sessions), 100_000),
        ("run", "Forks 24 deep", make_scenario(shapes.build_deep_forks), 50_000),
        ("run", "A clock per request", make_scenario(shapes.build_clock_per_request), 100_000),
        ("run", "Fleet with 16-token blocks", make_scenario(shapes.build_small_blocks), 20_000),
        ("run", "Fleet of 64 replicas", make_scenario(shapes.build_many_replicas), 20_000),
        ("run", "An overloaded fleet", make_scenario(shapes.build_overloaded), 20_000),
        ("run", "Small transcripts", inputs.write_transcripts, 11_700),
        ("run", "A usage table", inputs.write_table, 117_000),
        ("advise", "Agents", make_scenario(shapes.build_agents), 117_000),
        ("diagnose", "A clock per request", make_scenario(shapes.build_clock_per_request), 20_000),
        ("curves", "Forks 24 deep", make_scenario(shapes.build_deep_forks), 50_000),
        ("curves", "100 long agent sessions", make_scenario(shapes.build_long_sessions), 100_000),
    ]


def measure_growth(inputs):
    table = Table(
        "Growth",
        ["Verb", "Shape", "Requests", "Time", "Added memory", "Growth: time, memory"],
        "In Python, at a usual size and at ten times that. Growth is the cost of a request in the "
        f"large run over that in the usual one: 1 is linear, and {MOST_GROWTH} is the limit.",
    )
    for verb, name, make, requests in _list_jobs(inputs):
        usual, large = (measure_call(verb, make(2400), make(n)) for n in (requests, 10 * requests))
        more = large.requests / usual.requests
        time = large.wall_s / max(usual.wall_s, _LEAST_S) / more
        memory = large.memory_bytes / max(usual.memory_bytes, _LEAST_BYTES) / more
        table.add(
            f"`{verb}`",
            name,
            f"{usual.requests:,} → {large.requests:,}",
            f"{format_seconds(usual.wall_s)} → {format_seconds(large.wall_s)}",
            f"{format_megabytes(usual.memory_bytes)} → {format_megabytes(large.memory_bytes)}",
            table.check(max(time, memory) <= MOST_GROWTH, f"{time:.1f}, {memory:.1f}"),
        )
    yield table
