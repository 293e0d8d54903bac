"""A user's priority function, as kernels call it: through a C function pointer."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

from sim.errors import InputError
from sim.jit import call_address, inlined


class EvictionContext(NamedTuple):
    """The argument of a user's priority function: a block, and the request that releases it."""

    now_s: float
    gap_s: float
    """The idle time before this turn; 0 in a first turn."""
    hit_count: int
    """The requests that have used the block since it was cached, including this one."""
    turn: int
    """How many earlier requests this one continues, as inferred from their prefixes."""
    prompt_tokens: int
    output_tokens: int
    session: int
    tenant: int
    traffic: int


type PriorityFunction = Callable[[EvictionContext], float]

last_failure = threading.local()


class PriorityFunctionError(InputError):
    """A kernel raises this without arguments, since no exception can cross a C call."""

    def __init__(self, message: str = "") -> None:
        super().__init__(message or last_failure.message)


class Callback(NamedTuple):
    address: int
    is_compiled: bool
    owners: tuple[object, ...]
    """`address` is valid while these exist."""


@inlined
def call_priority_function(address: int, context: EvictionContext) -> float:
    priority = call_address(address, context)
    if math.isnan(priority):
        raise PriorityFunctionError
    return float(priority)
