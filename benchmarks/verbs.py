"""Every verb on a small and a large input, as a command and as a function."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import shapes
from benchmarks.measure import (
    Table,
    format_megabytes,
    format_seconds,
    measure_best,
    measure_call,
    measure_command,
)


class Job(NamedTuple):
    verb: str
    small: tuple[str, Path]
    large: tuple[str, Path]
    max_s: float | None = None
    """The target for the command on the large input."""
    options: frozendict = frozendict()
    """The function's keyword arguments, which the command takes as options."""
    max_memory_bytes: float | None = None


def list_jobs(inputs):
    def make_agents(requests, shape=shapes.build_agents):
        return f"{requests:,} agent requests", inputs.write_scenario(shape, requests)

    def make_transcripts(calls):
        return f"{calls:,} calls in {calls // 24:,} transcripts", inputs.write_transcripts(calls)

    def make_table(calls):
        return f"CSV of {calls:,} calls", inputs.write_table(calls)

    def make_measurements(rows):
        return f"{rows:,} measurements", inputs.write_measurements(rows)

    mooncake = "Mooncake conversation", inputs.trace
    chat = "2,000 chat requests", inputs.write_scenario(shapes.build_chat, 2000)
    return [
        Job("run", make_agents(5000), make_agents(1_000_000)),
        Job(
            "run", make_table(100_000), make_table(1_000_000), 10, frozendict(by="day,model"), 1.5e9
        ),
        Job("diff", make_table(100_000), make_table(1_000_000), 10, frozendict(at="1h"), 1.5e9),
        Job("forecast", make_table(4800), make_table(20_000)),
        Job("advise", make_transcripts(4800), make_transcripts(117_000), 5),
        *(
            Job(verb, make_table(4800), make_table(780_000), 7, max_memory_bytes=1e9)
            for verb in ("advise", "diagnose")
        ),
        Job("compare", make_agents(5000), mooncake, 3),
        Job("curves", mooncake, ("Mooncake × 10", inputs.write_mooncake(10))),
        Job("plan", chat, mooncake, 3),
        Job("sweep", make_agents(5000, shapes.sweep), make_agents(117_000, shapes.sweep)),
        Job("calibrate", make_measurements(20), make_measurements(2000)),
        Job("init", make_table(4800), make_table(117_000)),
    ]


def measure_verbs(inputs):
    table = Table(
        "Every verb",
        ["Verb", "Input", "Command", "Its CPU time", "Its memory", "Python", "Target"],
        "Wall time. The command is a whole process; Python is a later call in a running one, "
        "reading or generating the traffic included. The sweep has 4 points and 5 replications.",
    )
    for job in list_jobs(inputs):
        for name, path in (job.small, job.large):
            in_python = measure_call(
                job.verb, job.small[1], path, options=job.options
            )  # First, as it compiles what is needed.
            options = [f"--{key}={value}" for key, value in job.options.items()]
            whole = measure_best(partial(measure_command, job.verb, path, options=options))
            target = ""
            if job.max_s and path == job.large[1]:
                target = table.check(whole.wall_s < job.max_s, f"under {job.max_s} s")
                if max_bytes := job.max_memory_bytes:
                    limit = f", {format_megabytes(max_bytes)}"
                    target += table.check(whole.memory_bytes < max_bytes, limit)
            figures = (
                format_seconds(whole.wall_s),
                format_seconds(whole.cpu_s),
                format_megabytes(whole.memory_bytes),
                format_seconds(in_python.wall_s),
            )
            table.add(f"`{' '.join([job.verb, *options])}`", name, *figures, target)
    yield table
