"""`@kernel` and `@inlined`: functions that Numba compiles once, to machine code on disk.

A later process links that code without importing Numba, which would be a third of a short run.

A named tuple argument may hold modules of `@inlined` functions. Numba resolves calls to them at
compile time, so a kernel is compiled and cached separately for each combination of modules.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType, ModuleType
from typing import Any, cast

import numpy as np

lazy from sim.jit.cache import get_machine_code
lazy from sim.jit.compiler import create_callee_type, get_address_call_type
lazy from sim.jit.linker import link_machine_code

IS_DISABLED = os.environ.get("NUMBA_DISABLE_JIT", "") not in ("", "0")
_link_lock = threading.Lock()


class _Callee:
    """A function that a kernel can call."""

    def __init__(self, function: FunctionType, can_allocate: bool) -> None:
        self.py_func = function
        self._can_allocate = can_allocate

    @cached_property
    def _numba_type_(self) -> Any:
        return create_callee_type(self.py_func, self._can_allocate)


class _Kernel(_Callee):
    def __init__(self, function: FunctionType) -> None:
        super().__init__(function, can_allocate=True)
        self._entry_points: dict[object, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        return self.get_entry_point(arguments)(*arguments)

    def get_entry_point(self, arguments: tuple[Any, ...]) -> Callable[..., Any]:
        signature = _describe_type(arguments)
        if signature not in self._entry_points:
            with _link_lock:
                if signature not in self._entry_points:
                    code = get_machine_code(self.py_func, signature, arguments)
                    self._entry_points[signature] = link_machine_code(code, self.py_func)
        return self._entry_points[signature]


class _AddressCall:
    """Calls the C function at an address, which takes doubles and int64s and returns a double."""

    def __call__(self, address: int, values: tuple[float, ...]) -> float:
        c_types = (ctypes.c_double if isinstance(v, float) else ctypes.c_int64 for v in values)
        return float(ctypes.CFUNCTYPE(ctypes.c_double, *c_types)(int(address))(*values))

    @property
    def _numba_type_(self) -> Any:
        return get_address_call_type()


call_address = _AddressCall()


def _describe_type(value: Any) -> object:
    """Return a key that determines the Numba type of `value`. An entry point does not check it."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        layout = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
        return type(value), value.dtype, value.ndim, layout, flags.writeable
    if isinstance(value, tuple):
        return type(value), getattr(value, "_fields", None), *map(_describe_type, value)
    if isinstance(value, np.generic):
        return value.dtype
    if isinstance(value, ModuleType):
        return value
    if isinstance(value, int | float | None):
        return type(value)
    raise TypeError(f"A kernel cannot take an argument of type {type(value).__name__}.")


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop over arrays on first use. Its inputs are validated before the call."""
    return function if IS_DISABLED else cast(Function, _Kernel(cast(FunctionType, function)))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call. It counts no references, so it cannot allocate."""
    if IS_DISABLED:
        return function
    return cast(Function, _Callee(cast(FunctionType, function), can_allocate=False))


def bind_kernel[Result](
    function: Callable[..., Result], state: tuple[Any, ...], *example_arguments: Any
) -> Callable[..., Result]:
    """Bind a kernel's first argument to `state`, and skip the type dispatch on each call.

    Dispatch on a tuple of record arrays takes longer than a short call. The caller guarantees that
    the other arguments have the examples' types.
    """
    if isinstance(function, _Kernel):
        function = function.get_entry_point((state, *example_arguments))
    return partial(function, state)
