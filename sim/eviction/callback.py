"""Converts a user's priority function to a C function pointer.

Kernels get the pointer as data, so their disk cache never holds a user's code. The function is
compiled anew for each simulation, because Numba freezes its globals and closure cells.
"""

import ctypes
import math
import warnings
from typing import Any

from numba import cfunc, njit, types

from sim.eviction.priority_function import Callback, EvictionContext, PriorityFunction, last_failure
from sim.jit import IS_DISABLED, call_address

_ARGUMENT_TYPES = (types.float64,) * 2 + (types.int64,) * 7
_C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * 2, *[ctypes.c_int64] * 7)


def create_callback(function: PriorityFunction) -> Callback:
    def call_interpreted(*values: Any) -> float:
        context = EvictionContext(*values)
        try:
            if not math.isnan(priority := function(context)):
                return float(priority)
            problem = "it returned NaN"
        except BaseException as error:  # ctypes would print and discard even a KeyboardInterrupt.
            problem = f"{error!r:.200}"
        last_failure.message = (
            f"eviction: the priority function must return a number, but for {context}: {problem}"
        )
        return math.nan

    interpreted = _C_FUNCTION(call_interpreted)
    address = ctypes.cast(interpreted, ctypes.c_void_p).value or 0
    if not IS_DISABLED:
        try:
            compiled = _compile_function(function, address)
        except Exception:  # Numba raises many types for code that it does not support.
            return Callback(address, False, (interpreted,))
        return Callback(compiled.address, True, (interpreted, compiled))
    return Callback(address, False, (interpreted,))


def _compile_function(function: PriorityFunction, interpreted_address: int) -> Any:
    compiled = njit(boundscheck=True)(getattr(function, "py_func", function))

    def call_compiled(
        a: float, b: float, c: int, d: int, e: int, f: int, g: int, h: int, i: int
    ) -> float:
        context = EvictionContext(a, b, c, d, e, f, g, h, i)
        try:
            priority = compiled(context) + 0.0
        except Exception:
            priority = math.nan
        if math.isnan(priority):  # The interpreter describes the failure.
            return float(call_address(interpreted_address, context))
        return float(priority)

    with warnings.catch_warnings(action="ignore"):
        return cfunc(types.float64(*_ARGUMENT_TYPES))(call_compiled)
