"""The command line's grammar, on argparse: other parsers add an eighth to a short run's time."""

import argparse
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn
lazy from importlib.metadata import version

from sim.bundled import list_examples
from sim.errors import InputError, format_suggestion

type Command = Callable[[], int | None]

_METAVARS: dict[type, str] = {Path: "FILE", int: "N"}
_HELP_WIDTH = 80
_INPUT_HELP = (
    "A scenario file, the name of a bundled example, or trace and log files and directories. "
    "Given with a scenario, the logs are its traffic. By default, the coding agents' logs in their "
    "default directories."
)
_KEYS_HELP = (
    "A --set key is a scenario's table and key, joined by a dot: ttl under [provider] is "
    "provider.ttl. `cachecast init EXAMPLE` prints a scenario with its keys, and "
    "docs/scenario-reference.md lists all."
)


@dataclass(frozen=True)
class Option:
    flag: str
    help: str
    type: type = str
    """`bool` is a switch, and `list` may be repeated."""
    metavar: str = ""


_verbs: dict[str, tuple[Callable[..., int | None], Sequence[Option]]] = {}


def register_verb[Verb: Callable[..., int | None]](*options: Option) -> Callable[[Verb], Verb]:
    """The function takes the inputs, and each option as a keyword. Its docstring is its help."""

    def register(function: Verb) -> Verb:
        _verbs[function.__name__] = function, options
        return function

    return register


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message.rstrip('.')}. See `{self.prog} --help`.".replace("?.", "?"))


class _StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{flag} is given more than once")
        setattr(namespace, self.dest, value)


def parse_command(tokens: Sequence[str]) -> Command:
    name, *arguments = tokens or ["--help"]
    if name in ("--help", "-h"):
        return partial(_print_text, _format_overview())
    if name == "--version":
        return partial(_print_text, f"{version('cachecast')}\n")
    if name not in _verbs:
        _Parser("cachecast").error(f"unknown verb {name!r:.60}. {format_suggestion(name, _verbs)}")
    function, options = _verbs[name]
    parser = _create_verb_parser(name)
    namespace, unknown = parser.parse_known_intermixed_args(arguments)
    values = vars(namespace)
    if values.pop("help"):
        return partial(_print_text, f"{parser.format_help()}\n{_format_epilogue()}")
    for flag in unknown:
        hint = format_suggestion(flag.partition("=")[0], [option.flag for option in options])
        parser.error(f"unknown option {flag:.60}. {hint}")
    return partial(function, values.pop("inputs"), **values)


def _create_verb_parser(name: str) -> _Parser:
    function, options = _verbs[name]
    parser = _Parser(
        f"cachecast {name}",
        usage="%(prog)s INPUT... [OPTION]...",
        description=function.__doc__,
        add_help=False,
        allow_abbrev=False,
    )
    parser.add_argument("inputs", nargs="*", metavar="INPUT", help=_INPUT_HELP)
    for option in (*options, Option("--help", "Show this help.", bool)):
        flags = [option.flag, *["-h"] * (option.flag == "--help")]
        add_option = partial(parser.add_argument, *flags, help=option.help.replace("%", "%%"))
        metavar = option.metavar or _METAVARS.get(option.type)
        if option.type is bool:
            add_option(action="store_true")
        elif option.type is list:
            add_option(action="append", default=[], metavar=metavar)
        else:
            add_option(action=_StoreOnce, type=option.type, metavar=metavar)
    return parser


def _format_overview() -> str:
    rows = (
        textwrap.fill(f"  {name:<11}{function.__doc__}", _HELP_WIDTH, subsequent_indent=" " * 13)
        for name, (function, _) in _verbs.items()
    )
    return (
        "usage: cachecast VERB INPUT... [--set KEY=VALUE]... [--json] [--report FILE]\n"
        "       cachecast [VERB] --help | --version\n\n"
        "What LLM prompt caching costs, and how long users wait.\n\n"
        f"verbs:\n{'\n'.join(rows)}\n\n{_format_epilogue()}"
    )


def _format_epilogue() -> str:
    examples = f"Bundled examples: {', '.join(list_examples())}."
    lines = examples, "Try: cachecast advise support-agent", "", _KEYS_HELP
    return "".join(
        f"{textwrap.fill(line, _HELP_WIDTH, break_on_hyphens=False)}\n" for line in lines
    )


def _print_text(text: str) -> None:
    sys.stdout.write(text)
