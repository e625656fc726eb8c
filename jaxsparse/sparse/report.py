"""What `accelerate` says that it did with each weight."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from jaxsparse.core.messages import printable
from jaxsparse.core.tables import table_lines


class WeightReport(NamedTuple):
    """What `accelerate` did with one weight.

    Attributes:
        format: Such as "bitmask int8", or "dense".
        density: The share of the weight that its mask keeps.
        nbytes: The bytes that it takes now.
        dense_nbytes: The bytes that it took.
        reason: Why it stayed dense; None if it did not.
    """

    format: str
    density: float
    nbytes: int
    dense_nbytes: int
    reason: str | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class AccelerationReport:
    """The outcome of `accelerate`. It prints as a table.

    Attributes:
        weights: A report for each masked weight, by path.
    """

    weights: Mapping[str, WeightReport]

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    @property
    def dense_nbytes(self) -> int:
        return sum(weight.dense_nbytes for weight in self.weights.values())

    def __repr__(self) -> str:
        rows = []
        for path, weight in self.weights.items():
            sparsity = f"{1 - weight.density:.1%}"
            size = f"{weight.nbytes:,}"
            rows.append((printable(path), sparsity, weight.format, size, weight.reason or ""))
        swapped = sum(weight.reason is None for weight in self.weights.values())
        total = (
            f"{swapped} of {len(rows)} weights are sparse. "
            f"Together they all take {self.nbytes:,} bytes of {self.dense_nbytes:,}."
        )
        header = "path", "sparsity", "format", "bytes", "why it stays dense"
        return "\n".join([*table_lines(header, rows, right=["sparsity"]), total])
