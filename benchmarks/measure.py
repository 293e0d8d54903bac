"""Measuring processes, and laying out the figures.

A child's peak memory counts its parent's, so this process never loads cachecast itself.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
CACHECAST = str(Path(sys.executable).with_name("cachecast"))
_REPEAT_BELOW_S = 2.0
_RSS_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclass(frozen=True)
class Measured:
    wall_s: float
    memory_bytes: int
    output: str = ""
    requests: int = 0
    cpu_s: float = 0.0
    """Of all its threads and children."""

    @property
    def json(self):
        return json.loads(self.output)


def measure_process(*command, env=None, cwd=REPOSITORY) -> Measured:
    """Run a command once."""
    command = [*map(str, command)]
    print("$", shlex.join(command)[:200], file=sys.stderr, flush=True)
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start_s = time.perf_counter()
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=out, stderr=errors, env=env, cwd=cwd
        )
        _, status, usage = os.wait4(child.pid, 0)
        wall_s = time.perf_counter() - start_s
        child.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"exit {child.returncode}: {errors.read()[-3000:]}")
        return Measured(
            wall_s, usage.ru_maxrss * _RSS_BYTES, out.read(), cpu_s=usage.ru_utime + usage.ru_stime
        )


def measure_best(measure) -> Measured:
    """Return the best of two runs, or of three short ones: the first may fill caches."""
    runs = [measure(), measure()]
    if runs[1].wall_s < _REPEAT_BELOW_S:
        runs.append(measure())
    return min(runs, key=lambda run: run.wall_s)


def measure_command(verb, *inputs, settings=None, options=(), env=None) -> Measured:
    """Run `cachecast VERB` as a whole process."""
    sets = [f"--set={key}={json.dumps(value)}" for key, value in (settings or {}).items()]
    return measure_process(CACHECAST, verb, *inputs, *sets, *options, env=env)


def measure_call(job, warm_up, given, settings=None, built=False, options=()) -> Measured:
    """Time one call in Python, after one on `warm_up` has loaded the code and the kernels."""
    order = {"job": job, "warm_up": warm_up, "given": given, "settings": settings, "built": built}
    order["options"] = dict(options)
    found = measure_process(
        sys.executable, "-m", "benchmarks.worker", json.dumps(order, default=str)
    ).json
    return Measured(found["wall_s"], found["peak_rss"] * _RSS_BYTES, requests=found["requests"])


@dataclass
class Table:
    title: str
    columns: list[str]
    caption: str = ""
    rows: list[list[str]] = field(default_factory=list)
    passed: bool = True

    def add(self, *cells) -> None:
        self.rows.append([*map(str, cells)])
        print(*cells, sep=" | ", file=sys.stderr, flush=True)

    def check(self, holds: bool, text: str) -> str:
        """Return the cell for a target or an agreement, and remember a failure."""
        self.passed &= bool(holds)
        return text if holds else f"{text}: **missed**"

    def __str__(self) -> str:
        rows = [self.columns, ["---"] * len(self.columns), *self.rows]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join(filter(None, [f"## {self.title}", self.caption, lines]))


def format_seconds(time_s: float) -> str:
    return f"{time_s:.{3 if time_s < 0.1 else 2 if time_s < 1 else 1}f} s"


def format_megabytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.0f} MB"
