"""Checks for a model or batches that would give misleading statistics."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

from jaxsparse.calibration.stages import Calibration
from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.ir.primitives import RANDOM_DRAWS
from jaxsparse.ir.program import Program
from jaxsparse.ir.trace import is_array
from jaxsparse.masks.apply import require_no_nan

FEW_TOKENS = "Some layers saw fewer tokens than they have inputs"


class TokenCount(NamedTuple):
    """How many tokens a layer was fitted to, and how many inputs it has."""

    path: str
    tokens: int
    inputs: int


def require_no_nan_leaves(params: PyTree) -> None:
    """Refuses NaN in any leaf, even after the last pruned layer, where no statistic shows it.

    Infinity passes, as a leaf may be a mask for logits.
    """
    floating = {}
    for path, leaf in flatten(params).items():
        if is_array(leaf) and is_floating(leaf.dtype):
            floating[path] = leaf
    require_no_nan(floating, consequence="the model's results mean nothing")


def warn_of_mistakes(program: Program, calibration: Calibration, stacklevel: int = 3) -> None:
    """Warns of training mode, and of one `valid` mask for sequences that are not aligned."""
    draws = [op for op in program.walk() if op.name in RANDOM_DRAWS]
    if draws:
        place = f", at {draws[0].source}" if draws[0].source else ""
        warnings.warn(
            "fn seems to run the model in training mode: it draws random numbers, as dropout "
            f"does{place}. The weights would be fitted to other activations than those of "
            "inference. Pass deterministic=True and use_running_average=True in fn.",
            PruningWarning,
            stacklevel=stacklevel,
        )
    sequences = [" and ".join(sorted(arrays)) for arrays in calibration.unaligned_sequences()]
    if sequences:
        warnings.warn(
            "valid gave one mask, and it is applied to sequences that fn does not align: "
            f"{printable('; '.join(sequences))}. If each has its own padding, return a dict with a "
            "mask under each of those keys of the batch.",
            PruningWarning,
            stacklevel=stacklevel,
        )


def warn_of_few_tokens(counts: Iterable[TokenCount]) -> None:
    """Warns of layers that can fit the batches exactly, however they do on other data."""
    few = {}
    for path, tokens, inputs in counts:
        if 0 < tokens < inputs:
            few[path] = f"{path}: {tokens:,} for {inputs:,} inputs"
    if few:
        warnings.warn(
            f"{FEW_TOKENS}. They can fit those tokens however they do on others, so their errors "
            "on them mean little. Give more batches." + listing(few.values(), limit=3),
            PruningWarning,
            stacklevel=3,
        )
