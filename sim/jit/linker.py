"""Links a kernel's machine code into the process, with LLVM and Numba's C runtime alone."""

import builtins
import ctypes
import pickle
import sys
from collections.abc import Callable
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, cast

import llvmlite
import numpy as np
from llvmlite import binding as llvm

UNPICKLE_SYMBOL = "cachecast_pickle_loads"


class MachineCode(NamedTuple):
    object_file: bytes
    wrapper_symbol: str
    """A CPython function, which converts the arguments and the result."""
    environment_symbol: str
    constants: list[Any]
    """The Python objects that the wrapper reads from its environment, such as result dtypes."""


@cache
def describe_target() -> str:
    """Return all that machine code depends on, apart from the kernel's source and signature."""
    numba_version = (_find_numba_directory() / "_version.py").read_text(encoding="utf-8")
    cpu = llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    return repr((sys.version, np.__version__, llvmlite.__version__, numba_version, cpu))


def link_machine_code(code: MachineCode, function: FunctionType) -> Callable[..., Any]:
    dynamic_functions = _load_runtime()
    # An engine for each kernel, because symbols from separate compilations can have equal names.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    environment = dynamic_functions.Environment(function.__globals__)
    environment.consts[:] = code.constants
    environment_address = engine.get_global_value_address(code.environment_symbol)
    ctypes.c_void_p.from_address(environment_address).value = id(environment)
    address = engine.get_function_address(code.wrapper_symbol)
    entry_point = dynamic_functions.make_function(
        sys.modules[__name__], function.__name__, "", address, environment, (engine,)
    )
    return cast(Callable[..., Any], entry_point)


@cache
def _find_numba_directory() -> Path:
    return Path(cast(Any, find_spec("numba")).origin).parent


def _load_extension(name: str) -> Any:
    """Load one of Numba's C modules without running the package's `__init__`."""
    if name in sys.modules:
        return sys.modules[name]
    directory = _find_numba_directory().joinpath(*name.split(".")[1:-1])
    return module_from_spec(cast(Any, PathFinder.find_spec(name, [str(directory)])))


@cache
def _load_runtime() -> Any:
    """Define the symbols that Numba's compiler defines at start-up, and return `numba._dynfunc`."""
    helpers, dynamic_functions, memory = map(
        _load_extension, ("numba._helperlib", "numba._dynfunc", "numba.core.runtime._nrt_python")
    )
    memory.memsys_use_cpython_allocator()
    symbols = {"_Py_NoneStruct": id(None), UNPICKLE_SYMBOL: id(pickle.loads)}
    for name, address in (helpers.c_helpers | dynamic_functions.c_helpers).items():
        symbols[f"numba_{name}"] = address
    for name, address in memory.c_helpers.items():
        symbols[name if name.startswith("_") else f"NRT_{name}"] = address
    for value in vars(builtins).values():
        if isinstance(value, type) and issubclass(value, BaseException):
            symbols[f"PyExc_{value.__name__}"] = id(value)
    for name, address in symbols.items():
        llvm.add_symbol(name, address)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return dynamic_functions
