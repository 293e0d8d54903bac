"""Values that are slow to derive from installed code, kept on disk as Python keeps its bytecode."""

import hashlib
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import cast

lazy from platformdirs import user_cache_path

from sim import files
from sim.errors import InputError


def read_or_create[Value](
    name: str, variant: object, stamp: object, create: Callable[[], Value]
) -> Value:
    """Return the stored value if it has this `stamp`. Otherwise create it, and store it if any
    directory is writable. Each `variant` and each installation has its own file."""
    file_name = f"{name}-{_hash_value((__file__, variant))[:16]}.pickle"
    header = _hash_value(stamp).encode()
    for directory in _iter_directories():
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            content = (directory / file_name).read_bytes()
            if content.startswith(header):
                return cast(Value, pickle.loads(content[len(header) :]))
    value = create()
    for directory in _iter_directories():
        with suppress(OSError, InputError):
            directory.mkdir(parents=True, exist_ok=True)
            with files.write_atomically(directory / file_name) as temporary_path:
                temporary_path.write_bytes(header + pickle.dumps(value))
            break
    return value


def _hash_value(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _iter_directories() -> Iterator[Path]:
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(configured)
    else:
        yield Path(__file__).with_name("__pycache__")
        yield user_cache_path("cachecast")
