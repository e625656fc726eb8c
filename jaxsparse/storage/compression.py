"""A pruned tensor as its kept values and a bitmask."""

import functools
from collections.abc import Iterator

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.host import as_unsigned
from jaxsparse.storage import bits
from jaxsparse.storage.errors import corrupted
from jaxsparse.storage.manifest import Manifest
from jaxsparse.storage.streams import ChunkedArray, LazyArray, in_memory, spans

_RUN = 4096
"""Bytes of the mask between two running counts of the survivors."""


def survivors(name: str, weight: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The kept entries of a flat weight, whose other entries must all be zero."""
    raw = as_unsigned(weight)
    kept = raw.take(np.flatnonzero(mask))  # Several times faster than `raw[mask]`.
    if np.count_nonzero(kept) != np.count_nonzero(raw):
        with np.errstate(invalid="ignore"):
            lost = weight[~mask][weight[~mask] != 0]  # -0.0 has a bit set, but is zero.
        if lost.size:
            raise InputError(
                f"{name!r} has the non-zero weight {lost[0]} at a pruned position, which would be "
                "lost. Zero the pruned weights with `js.apply_masks`, or leave this mask out."
            )
    return kept.view(weight.dtype)


def compress(name: str, weight: LazyArray, mask: LazyArray) -> ChunkedArray:
    """The surviving values of a tensor, in row-major order."""

    def chunks() -> Iterator[np.ndarray]:
        for values, keep in zip(weight.slabs(), mask.slabs(), strict=True):
            yield survivors(name, values, keep)

    count = sum(int(np.count_nonzero(keep)) for keep in mask.slabs())
    return ChunkedArray((count,), weight.dtype, chunks())


class Expander:
    """Reads any part of the compressed tensors of one file, holding one packed mask at a time."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest
        self._indexed = functools.lru_cache(maxsize=1)(self._index)

    def expand(self, name: str, values: LazyArray) -> LazyArray:
        """The dense tensor, with +0.0 at its pruned positions."""
        shape, _ = bits.stored_bits(self.manifest, name)

        def read(start: int, stop: int) -> np.ndarray:
            mask, counts = self._indexed(name, values.size)
            run = start // (8 * _RUN)
            position = int(counts[run]) + int(np.count_nonzero(mask.read(8 * _RUN * run, start)))
            dense = np.zeros(stop - start, values.dtype)
            for first, last in spans(start, stop):
                kept = np.flatnonzero(mask.read(first, last))
                found = values.read(position, position + kept.size)
                position += kept.size
                as_unsigned(dense)[first - start :][kept] = as_unsigned(found)
            return dense

        return LazyArray(shape, values.dtype, read)

    def _index(self, name: str, expected: int) -> tuple[LazyArray, np.ndarray]:
        """A tensor's mask in memory, and the number of survivors before each run of it."""
        shape, stored = bits.stored_bits(self.manifest, name)
        packed = stored.load()
        ones = np.bitwise_count(packed)
        whole = packed.size // _RUN * _RUN
        runs = ones[:whole].reshape(-1, _RUN).sum(1, dtype=np.int64)
        counts = np.cumulative_sum(runs, include_initial=True)
        kept = int(counts[-1]) + int(ones[whole:].sum())
        if kept != expected:
            raise corrupted(
                self.manifest.path,
                f"the mask of {name!r} keeps {kept:,} weights, but there are {expected:,} values",
            )
        return bits.from_bits(shape, in_memory(name, packed)), counts
