"""Warnings of a model or of batches that would give misleading statistics."""

import warnings
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from jaxsparse.core.messages import PruningWarning, listing, printable
from jaxsparse.ir.program import Program
from jaxsparse.oneshot.calibration.collect import Calibration


def warn_of_mistakes(program: Program, params: Any, calibration: Calibration) -> None:
    """Warns of training mode, and of one `valid` mask for sequences that are not aligned."""
    if signs := _training_signs(program, params):
        warnings.warn(
            f"fn seems to run the model in training mode: {', and '.join(signs)}. The weights "
            "would be fitted to other activations than those of inference. Call model.eval() "
            "first, or pass deterministic=True and use_running_average=True in fn.",
            PruningWarning,
            stacklevel=3,
        )
    if streams := calibration.streams():
        names = printable("; ".join(" and ".join(sorted(each)) for each in streams))
        warnings.warn(
            "valid gave one mask, and it is applied to sequences that fn does not align: "
            f"{names}. If each has its own padding, return a dict with a mask under each of those "
            "keys of the batch.",
            PruningWarning,
            stacklevel=3,
        )


def warn_of_few_tokens(counts: Iterable[tuple[str, int, int]]) -> None:
    """Warns of layers that can learn the batches by heart, given `(path, tokens, inputs)`."""
    few = {p: f"{p}: {tokens:,} for {n:,} inputs" for p, tokens, n in counts if 0 < tokens < n}
    if few:
        warnings.warn(
            "Some layers saw fewer tokens than they have inputs. They can fit those tokens however "
            "they do on others, so their errors on them mean little. Give more batches."
            + listing(few.values(), limit=3),
            PruningWarning,
            stacklevel=3,
        )


def _training_signs(program: Program, params: Any) -> list[str]:
    """Why the activations may not be those of inference. An NNX model starts in training mode."""
    signs = []
    if draw := next((op for op in program.walk() if op.name == "random_bits"), None):
        signs.append("it draws random numbers, as dropout does" + _place(draw.source))
    if any(getattr(layer, "use_running_average", None) is False for layer in _layers(params)):
        signs.append("it has a batch norm with use_running_average=False")
    return signs


def _place(source: str) -> str:
    return f", at {source}" if source else ""


def _layers(params: Any) -> list[nnx.Module]:
    roots = jax.tree.leaves(params, lambda node: isinstance(node, nnx.Module))
    modules = [root for root in roots if isinstance(root, nnx.Module)]
    return [layer for module in modules for _, layer in nnx.iter_modules(module)]
