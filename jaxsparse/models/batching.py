"""Examples of many lengths in batches of few shapes, since each shape is compiled."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

Batch = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Batches:
    """A sequence of batches, from the shortest examples to the longest.

    Attributes:
        batches: The model's inputs. A batch may end in rows that are all padding.
        indices: For each batch, which example each of its other rows is.
    """

    batches: list[Batch]
    indices: list[np.ndarray]

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)

    def __len__(self) -> int:
        return len(self.batches)

    def in_order(self, outputs: Sequence[Any]) -> list[np.ndarray]:
        """From an output for each batch, the row of each example, in the examples' order."""
        rows: dict[int, np.ndarray] = {}
        for indices, output in zip(self.indices, outputs, strict=True):
            rows.update(zip(indices.tolist(), np.asarray(output), strict=False))
        return [rows[index] for index in range(len(rows))]


def in_batches(
    model: Any, encoded: Sequence[Any], *, lengths: int = 4, tokens: int = 1024
) -> Batches:
    """Sorts examples by length into batches.

    Args:
        model: The encoder, which pads them.
        encoded: What its `encode` gave for each example.
        lengths: The most lengths to pad to. Each length has one shape.
        tokens: The most tokens in a batch, padding included, unless one example has more.
    """
    sizes = np.array([len(each.ids) for each in encoded])
    order = np.argsort(sizes, kind="stable")
    batches = []
    indices = []
    start = 0
    for length in padded_lengths(sizes, lengths):
        end = int(np.count_nonzero(sizes <= length))
        count = math.ceil((end - start) / max(tokens // length, 1))
        parts = np.array_split(order[start:end], count)  # They differ by one row at most.
        for part in parts:
            batch = model.pad([encoded[index] for index in part.tolist()], length)
            filler = ((0, len(parts[0]) - len(part)), (0, 0))
            batches.append({name: np.pad(array, filler) for name, array in batch.items()})
            indices.append(part)
        start = end
    return Batches(batches, indices)


def padded_lengths(sizes: np.ndarray, most: int) -> list[int]:
    """The `most` lengths that need the least padding, by dynamic programming."""
    distinct, counts = np.unique(sizes, return_counts=True)
    shorter = np.concatenate([[0], np.cumsum(counts)])  # How many are below each distinct size.
    # For the examples below each size: the fewest tokens so far, and the lengths that give them.
    fewest = np.array([0] + [np.inf] * len(distinct))
    chosen: list[list[int]] = [[] for _ in fewest]
    for _ in range(most):
        for end in range(len(distinct), 0, -1):  # Downward, so that a pass adds one length.
            length = int(distinct[end - 1])
            totals = fewest[:end] + (shorter[end] - shorter[:end]) * length
            start = int(np.argmin(totals))
            fewest[end] = totals[start]
            chosen[end] = [*chosen[start], length]
    return chosen[-1]
