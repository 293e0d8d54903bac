"""Machine code on disk, one file for each kernel and signature.

Numba's own cache is invalidated only when a function's own file changes, so it would keep running a
stale callee or constant from another file. Here the stamp covers all that a kernel refers to.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from enum import EnumType
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from sim import progress
from sim.disk_cache import read_or_create
from sim.jit.linker import MachineCode, describe_target
lazy from sim.jit.compiler import compile_kernel

_COMPILER_SETTING = re.compile("NUMBA_(?!CACHE_DIR|NUM_THREADS|DISABLE_JIT)")


def get_machine_code(
    function: FunctionType, signature: object, arguments: tuple[Any, ...]
) -> MachineCode:
    """Read the kernel's machine code for `arguments`, or else compile and store it."""

    def compile_with_progress() -> MachineCode:
        progress.report(progress.COMPILING)
        return compile_kernel(function, arguments)

    settings = [item for item in os.environ.items() if _COMPILER_SETTING.match(item[0])]
    return read_or_create(
        f"{Path(function.__code__.co_filename).stem}.{function.__name__}",
        (function.__module__, signature, describe_target()),
        (sorted(settings), _compute_stamp(function, [*_iter_modules(arguments)])),
        compile_with_progress,
    )


@cache
def _hash_source(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)


def _describe_bytecode(code: CodeType) -> str:
    """After an upgrade or an edit, a running process has older code than its source files."""
    constants = [value for value in code.co_consts if isinstance(value, int | float | tuple)]
    return repr((code.co_code.hex(), code.co_names, constants))


def _iter_referenced_values(function: FunctionType) -> Iterator[Any]:
    """Yield the globals and the attributes of `sim` modules that `function` names."""
    codes = _iter_code_objects(function.__code__)
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if not isinstance(value, ModuleType):
            yield value
        elif value.__name__.startswith("sim."):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _iter_modules(values: tuple[Any, ...]) -> Iterator[ModuleType]:
    for value in values:
        if isinstance(value, ModuleType):
            yield value
        elif isinstance(value, tuple):
            yield from _iter_modules(value)


def _compute_stamp(function: FunctionType, modules: list[ModuleType]) -> list[str]:
    """List the source hashes, bytecode and constants that `function` or `modules` reach."""
    functions = [function]
    parts = [_hash_source(str(path)) for path in sorted(Path(__file__).parent.glob("*.py"))]
    for module in modules:
        parts.append(_hash_source(str(module.__file__)))
        functions += [v.py_func for v in vars(module).values() if hasattr(v, "py_func")]
    for caller in functions:
        parts.append(_hash_source(caller.__code__.co_filename))
        parts += map(_describe_bytecode, _iter_code_objects(caller.__code__))
        for value in _iter_referenced_values(caller):
            callee = getattr(value, "py_func", None)
            if callee and callee not in functions:
                functions.append(callee)
            elif isinstance(value, int | float | tuple | np.dtype):
                parts.append(repr(value))
            elif isinstance(value, np.ndarray):
                parts.append(repr((value.dtype, value.shape, value.tobytes())))
            elif isinstance(value, EnumType):
                parts.append(repr(value.__members__))
            elif isinstance(value, type):
                parts.append(repr(getattr(value, "_fields", None)))
    return parts
