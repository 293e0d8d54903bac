"""The verbs and their options. The help must cost no imports."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from sim import progress
from sim.cli import output, status
from sim.cli.parser import Option, register_verb
from sim.errors import InputError
lazy from sim.views.diff import describe_regression
lazy from sim.views.pages import build_page

if TYPE_CHECKING:
    from sim.studies.result import Result

TABLE, SCENARIO, REPORT = (".csv", ".parquet"), (".toml",), (".html", ".htm")


_SET = Option("--set", "Override a scenario key, as in --set provider.ttl=1h.", list, "KEY=VALUE")
_FORCE = Option("--force", "Let --out replace a file that exists.", bool)
_COMMON = (
    _SET,
    Option("--json", "Print the result as JSON.", bool),
    Option("--verbose", "Also print the details of the result.", bool),
    Option("--report", "Also write a report, as one .html file.", Path),
)


class CommonOptions(TypedDict):
    set: list[str]
    json: bool
    verbose: bool
    report: Path | None


@register_verb(
    *_COMMON,
    Option(
        "--by",
        "Group the bill by these keys, joined by commas: day, week, month, model, project, "
        "tenant, traffic, session, source; and key, for a provider's usage export.",
        list,
        "KEYS",
    ),
    Option("--requests", "Also write a row for each request, as .csv or .parquet.", Path),
    Option(
        "--trace",
        "Also write the traffic as a Mooncake block trace (.jsonl), for load testers.",
        Path,
    ),
)
def run(
    inputs: Sequence[str],
    by: Sequence[str],
    requests: Path | None,
    trace: Path | None,
    **common: Unpack[CommonOptions],
) -> None:
    """Cost, hit rate and latency of this traffic as configured."""
    trace_path = trace and output.validate_output_path("--trace", trace, (".jsonl",), inputs)
    table = requests and output.validate_output_path("--requests", requests, TABLE, inputs)
    with _run_study("run", inputs, common, by=by) as result:
        if trace_path:
            result.write_trace(trace_path)
        if table:
            _write_table(result.request_table(), table)


@register_verb(*_COMMON)
def advise(inputs: Sequence[str], **common: Unpack[CommonOptions]) -> None:
    """Which TTL and keep-alive policy is cheapest, and what would reverse that?"""
    _print_study("advise", inputs, common)


@register_verb(
    *_COMMON,
    Option(
        "--min-hit-rate", "Exit 1 if the hit rate is below this, such as 0.8 or 80%.", str, "SHARE"
    ),
    Option(
        "--show-text",
        "Quote the text at which request bodies diverge. Without it no result holds any.",
        bool,
    ),
    Option(
        "--requests", "Also write each request's missed tokens by cause, as .csv or .parquet.", Path
    ),
)
def diagnose(
    inputs: Sequence[str],
    min_hit_rate: str | None,
    show_text: bool,
    requests: Path | None,
    **common: Unpack[CommonOptions],
) -> int:
    """Why do requests miss, what does each cause cost, and what do I fix first?"""
    min_share = 0.0 if min_hit_rate is None else _parse_share("--min-hit-rate", min_hit_rate)
    table = requests and output.validate_output_path("--requests", requests, TABLE, inputs)
    with _run_study("diagnose", inputs, common, show_text=show_text) as result:
        if table:
            _write_table(result.request_table(), table)
    if result.hit_rate >= min_share:
        return 0
    output.print_message(
        f"the hit rate, {result.hit_rate:.2%}, is below --min-hit-rate {min_share:.2%}."
    )
    return 1


@register_verb(*_COMMON)
def compare(inputs: Sequence[str], **common: Unpack[CommonOptions]) -> None:
    """What does the same traffic cost on other models, providers and my own GPUs?"""
    _print_study("compare", inputs, common)


@register_verb(*_COMMON)
def forecast(inputs: Sequence[str], **common: Unpack[CommonOptions]) -> None:
    """The bill, best policy and fleet for each month of growth (forecast.growth)."""
    _print_study("forecast", inputs, common)


@register_verb(
    *_COMMON,
    Option(
        "--at",
        "Split the inputs at this date or time (UTC unless it has a zone), or this long before "
        "the last request, such as 7d.",
        str,
        "TIME",
    ),
    Option(
        "--max-increase",
        "Exit 1 if caching made any route more expensive by more than this share, such as 0.05 "
        "or 5%. Sampling noise does not count.",
        str,
        "SHARE",
    ),
)
def diff(
    inputs: Sequence[str], at: str | None, max_increase: str | None, **common: Unpack[CommonOptions]
) -> int:
    """What did a change save? Give two logs or scenarios, BEFORE and AFTER, or --at."""
    max_share = None if max_increase is None else _parse_share("--max-increase", max_increase)
    with _run_study("diff", inputs, common, at=at) as result:
        regressions = [] if max_share is None else result.list_regressions(max_share)
    for route in regressions:
        output.print_message(f"{describe_regression(route)}, above --max-increase {max_increase}.")
    return 1 if regressions else 0


@register_verb(*_COMMON)
def curves(inputs: Sequence[str], **common: Unpack[CommonOptions]) -> None:
    """Hit rate against pool size and TTL, and how long a prefix survives."""
    _print_study("curves", inputs, common)


@register_verb(*_COMMON)
def plan(inputs: Sequence[str], **common: Unpack[CommonOptions]) -> None:
    """The cheapest fleet that meets a latency target, and the traffic at which it fails."""
    _print_study("plan", inputs, common)


@register_verb(
    *_COMMON,
    Option(
        "--vary",
        "A key and its values, as in --vary provider.ttl=5m,1h. Repeat it for more keys.",
        list,
        "KEY=VALUES",
    ),
    Option(
        "--replications",
        "Runs of each point: 5 for generated traffic and 1 for files, by default.",
        int,
    ),
    Option(
        "--out",
        "Write a row for each point, as .csv or .parquet. An interrupted sweep then resumes.",
        Path,
    ),
    Option("--jobs", "Processes on this machine; by default one for each core.", int),
    Option("--scheduler", "Address of a Dask scheduler to run on instead.", str, "ADDRESS"),
)
def sweep(
    inputs: Sequence[str],
    vary: Sequence[str],
    replications: int | None,
    out: Path | None,
    jobs: int | None,
    scheduler: str | None,
    **common: Unpack[CommonOptions],
) -> None:
    """Any keys against any values, with confidence intervals."""
    from sim.scenario.sweep import parse_vary

    table = out and output.validate_output_path("--out", out, TABLE, inputs)
    options: dict[str, Any] = {"vary": parse_vary(vary), "replications": replications}
    options |= {"out": table, "jobs": jobs, "scheduler": scheduler}
    with _run_study("sweep", inputs, common, **options) as result:
        if table:
            _write_table(result.frame, table)


@register_verb(
    *_COMMON, Option("--out", "Write the fitted settings to this .toml file.", Path), _FORCE
)
def calibrate(
    inputs: Sequence[str], out: Path | None, force: bool, **common: Unpack[CommonOptions]
) -> None:
    """Fit the latency model to my measurements."""
    scenario = out and output.validate_output_path("--out", out, SCENARIO, (), replace=force)
    with _run_study("calibrate", inputs, common) as result:
        if scenario:
            output.write_text(result.toml, scenario)


@register_verb(
    *_COMMON, Option("--out", "Write it to this .toml file, not to standard output.", Path), _FORCE
)
def init(
    inputs: Sequence[str], out: Path | None, force: bool, **common: Unpack[CommonOptions]
) -> None:
    """Write a commented scenario: a starter, an example, or one fitted to logs."""
    scenario = out and output.validate_output_path("--out", out, SCENARIO, (), replace=force)
    with _run_study("init", inputs, common, summary=False) as result:
        if scenario:
            output.write_text(result.toml, scenario)
    if not (scenario or common["json"]):
        sys.stdout.write(result.toml)
    if result.fit:
        output.print_message(build_page(result).verdict)
    for reason, skipped_count in result.skipped.items():
        output.print_message(f"skipped {reason}: {skipped_count:,}.")
    if scenario:
        output.print_message(f"wrote {out}. Edit it, then try `cachecast run {out}`.")


@register_verb(_SET, Option("--port", "Serve on this port of 127.0.0.1; 8501 by default.", int))
def explore(inputs: Sequence[str], port: int | None, set: list[str]) -> None:
    """Open the what-if explorer in a browser."""
    from sim.explorer import launch

    launch.explore(*inputs, settings=_parse_settings(set), port=8501 if port is None else port)


@contextmanager
def _run_study(
    verb: str, inputs: Sequence[str], common: CommonOptions, summary: bool = True, **options: Any
) -> Iterator[Any]:
    """Yield the verb's result for its own files to be written, and then print it."""
    report = common["report"] and output.validate_output_path(
        "--report", common["report"], REPORT, inputs
    )
    with status.show_progress():
        settings = _parse_settings(common["set"])
        study = getattr(import_module(f"sim.studies.{verb}"), verb)
        result: Result = study(*inputs, settings=settings, **options)
        yield result
        if report:
            progress.report("Writing the report")
            output.write_report(result, report)
        page = build_page(result) if summary and not common["json"] else None
    if common["json"]:
        output.print_json(result)
    elif page:
        from sim.views import terminal

        terminal.print_page(page, is_verbose=common["verbose"])


def _print_study(verb: str, inputs: Sequence[str], common: CommonOptions) -> None:
    with _run_study(verb, inputs, common):
        pass


def _parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    from sim.scenario.settings import parse_assignment

    settings: dict[str, Any] = {}
    for key, value in map(parse_assignment, assignments):
        settings.pop(key, None)  # Overrides apply in order, and a table may replace an earlier key.
        settings[key] = value
    return settings


def _parse_share(option: str, text: str) -> float:
    number = text.strip()
    try:
        share = float(number.removesuffix("%")) / (100 if number.endswith("%") else 1)
        if 0 <= share <= 1:
            return share
    except ValueError:
        pass
    raise InputError(f"{option} {text}: give a share from 0 to 1, such as 0.8 or 80%.")


def _write_table(frame: Any, path: Path) -> None:
    from sim.views.tables import write_table

    progress.report(f"Writing {len(frame):,} rows")
    write_table(frame, path)
