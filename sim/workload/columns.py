"""Array types, and tables that are dataclasses of equally long arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Codes = NDArray[np.int8]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def create_record_type(**fields: type) -> np.dtype[Any]:
    return np.dtype((np.record, np.dtype(list(fields.items()), align=True)))


def to_microseconds(seconds: Floats) -> Longs:
    """Convert to integers, so that ties are exact, such as a request at the end of a TTL."""
    return np.rint(np.minimum(seconds, 1e12) * 1e6).astype(np.int64)


def to_kernel_ints(values: NDArray[Any]) -> Ints:
    """Return `values` as one array type, so that a kernel is compiled once."""
    return np.require(values, np.int32, ("C", "W"))


def encode_pairs(first: Ints, second: Ints) -> Ints:
    """Return a dense code for each distinct pair of values in two columns."""
    if not first.any() and len(second) and second.min() == second.max():
        return np.zeros(len(first), np.int32)
    codes = np.unique(first.astype(np.int64) << 32 | second, return_inverse=True)[1]
    return np.asarray(codes, np.int32)


@dataclass(frozen=True)
class Columns:
    """A table with a row for each request."""

    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self, rows: NDArray[Any]) -> Self:
        """Return the rows that an index array or a mask selects."""
        return replace(self, **{f.name: getattr(self, f.name)[rows] for f in fields(self)})

    @classmethod
    def stack(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        return cls(
            **{f.name: np.concatenate([getattr(t, f.name) for t in tables]) for f in fields(cls)}
        )
