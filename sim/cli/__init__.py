"""The command line: exit 0 on success, 1 on a failed check, 2 on bad input, 130 on Ctrl-C."""

import os
import sys
from collections.abc import Sequence

from sim.cli import process
from sim.errors import InputError

_PIPE_CLOSED = 141


def main() -> int:
    """Run as the `cachecast` command, which owns its process."""
    try:
        process.prepare_process()
        status = execute_command(sys.argv[1:])
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        process.stop_interrupted()
    except SystemExit as stop:
        if not isinstance(stop.__context__, BrokenPipeError):  # Which rich turns into status 1.
            raise
        return _PIPE_CLOSED
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush once more on exit.
        if isinstance(error, BrokenPipeError):  # The reader, such as `head`, has what it wants.
            return _PIPE_CLOSED
        sys.stderr.write(f"cachecast: {error}.\n")
        return 2
    finally:
        process.finish_process()


def execute_command(tokens: Sequence[str]) -> int:
    """Carry out one command line and return its exit status."""
    from sim.cli import output, parser, verbs  # noqa: F401 (importing the verbs registers them)

    try:
        command = parser.parse_command(tokens)
        output.COMMAND.set(["cachecast", *tokens])
        return command() or 0
    except InputError as error:
        output.print_message(str(error))
    except MemoryError:
        output.print_message(
            "out of memory. Shorten the duration, lower the scale, or give fewer files."
        )
    return 2
