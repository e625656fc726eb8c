"""Folding inference batch norm into the kernel before it."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten, map_leaves, replace_leaves
from jaxsparse.core.sharding import place_like, with_shape
from jaxsparse.ir.positions import numbering, source_axes
from jaxsparse.ir.rewritten import Rewritten
from jaxsparse.ir.trace import Skeleton, trace
from jaxsparse.structured.fold_finder import Fold, FoldFinder
from jaxsparse.structured.obstacles import Obstacle, require_concrete, warn


def fold_batch_norm(fn: Callable[..., Any], params: PyTree, *args: Any) -> tuple["Folded", PyTree]:
    """Folds each inference batch norm into the convolution or dense layer before it.

        kernel' = kernel · g,   bias' = (bias − mean) · g + offset,   g = scale / √(var + epsilon)

    It is recognised in the program, as a run of sums and products with one number for each channel,
    so any library's batch norm will do, in a loop or a branch too.
    Zeros stay +0.0 and paths stay as they are, so masks and
    patterns still hold.

    Args:
        fn: The model in inference mode, as `fn(params, *args)`.
        params: All its variables, batch statistics too.
        *args: Example arguments. Only their shapes and dtypes matter.

    Returns:
        `folded_fn`, a `Folded`, and `folded_params`: a tree like `params` in which the norm's
        offset holds the new bias, and the leaves that were folded away are None.

    Warns:
        RewriteWarning: A batch norm has to stay, or there is none to fold.

    Example:
        >>> fn = lambda p, x: (x @ p["kernel"] - p["mean"]) / jnp.sqrt(p["var"]) + p["bias"]
        >>> one = jnp.ones(1)
        >>> params = {"kernel": jnp.array([[6.0]]), "mean": one, "var": 4 * one, "bias": one}
        >>> folded_fn, folded = js.fold_batch_norm(fn, params, jnp.ones((5, 1)))
        >>> jax.tree.map(lambda leaf: leaf.item(), folded)
        {'bias': 0.5, 'kernel': 3.0, 'mean': None, 'var': None}
    """
    traced = trace(with_updates(fn), params, *args, keep_effects=True)
    leaves = {path: leaf for path, leaf in flatten(params).items() if path in traced.params}
    require_concrete(leaves, "params", "fold_batch_norm")
    skipped: dict[str, str] = {}
    while True:
        folds = FoldFinder(traced, skipped)
        new, baked, unfit = _folded_leaves(folds, leaves)
        if not unfit:
            break
        skipped |= unfit

    if obstacles := folds.obstacles():
        warn("fold_batch_norm left some normalisations as they are.", obstacles)
    elif not folds.found:
        warn("fold_batch_norm found nothing to fold. Is the model in inference mode?", ())
    shapes = {path: with_shape(leaf, np.shape(leaf)) for path, leaf in leaves.items()}
    folded_fn = Folded(fn, replace_leaves(params, shapes), shapes, folds, baked, obstacles)
    return folded_fn, replace_leaves(params, new)


class Folded(Rewritten):
    """A model without its batch norms, called as `folded_fn(folded_params, *args)`.

    It takes arguments of other shapes, and works under `jit`, `grad`, `vmap` and `jax.export`.

    Attributes:
        biases: For the path of each kernel that was scaled, that of the leaf with its new bias.
            None if it needs no bias, or if only closed-over arrays went into it.
        obstacles: The normalisations that stay, and why.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        original: PyTree,
        shapes: Mapping[str, jax.ShapeDtypeStruct],
        folds: FoldFinder,
        baked: Mapping[str, np.ndarray],
        obstacles: tuple[Obstacle, ...],
    ) -> None:
        super().__init__(fn, {p: leaf.shape for p, leaf in shapes.items() if p not in folds.freed})
        self._template, self._baked, self._outline = original, baked, folds.outline()
        self._freed = {path: shapes[path] for path in folds.freed}
        self.biases = {kernel: fold.bias for kernel, fold in folds.found.items()}
        self.obstacles, self._skipped = obstacles, folds.skipped

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        shapes = self._freed | {path: with_shape(w, np.shape(w)) for path, w in weights.items()}
        if not flatten(params, _is_none).keys() >= shapes.keys():  # A checkpoint may drop Nones.
            params = self._template
        return map_leaves(shapes.get, params, _is_none)

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace(fn, original, call, keep_effects=True)
        folds = FoldFinder(traced, self._skipped)
        program = folds.folded(self._baked)
        if folds.outline() != self._outline or not weights.keys() >= set(traced.read_by(program)):
            raise ValueError(
                "With these arguments the model normalises differently than when it was folded. "
                "Only that mode, inference, can run on the folded params, and only with the scales "
                "and shifts that were folded. Fold this call itself."
            )
        arrays = [*map(weights.get, traced.params), *Skeleton.split(call)[0]]
        return program.run(*arrays), traced.result


def _is_none(node: Any) -> bool:
    return node is None


def _folded_leaves(
    folds: FoldFinder, leaves: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, np.ndarray], dict[str, str]]:
    """The new leaves, the shifts that have no leaf, and why some kernels cannot be folded."""
    new: dict[str, Any] = dict.fromkeys(folds.freed)
    baked, unfit = {}, {}
    for fold, scale, shift in _affine_maps(folds, list(leaves.values())):
        kernel = leaves[fold.kernel]
        scaled = _scaled(fold, np.asarray(kernel), scale)
        bias_dtype = (fold.terms[-1].vector if fold.bias is None else leaves[fold.bias]).dtype
        dtypes = dict.fromkeys(lineage.value.dtype for lineage in fold.use.lineage.history())
        lossy = [
            dtype
            for dtype in dtypes
            if _overflows(scaled, dtype) or _underflows(scaled, kernel, dtype)
        ]
        if lossy := lossy or [bias_dtype] * _overflows(shift, bias_dtype):
            unfit[fold.kernel] = (
                f"has a kernel or a bias that folding would take out of the range of {lossy[0]}"
            )
            continue
        new[fold.kernel] = place_like(scaled.astype(kernel.dtype), kernel)
        if fold.bias is not None:
            bias = leaves[fold.bias]
            shift = np.moveaxis(shift, -1, 0) if fold.has_channels_first(bias.shape) else shift
            new[fold.bias] = place_like(shift.reshape(bias.shape).astype(bias.dtype), bias)
        elif fold.shifts:
            baked[fold.kernel] = shift.astype(bias_dtype)
    return new, baked, unfit


def _affine_maps(
    folds: FoldFinder, leaves: list[Any]
) -> Iterator[tuple[Fold, np.ndarray, np.ndarray]]:
    """Each fold, with the one scale and the one shift for each channel that its terms come to."""
    vectors = iter(jax.device_get(jax.jit(folds.vectors)(*leaves)))
    for fold in folds.found.values():
        scale, shift = np.ones(fold.shape), np.zeros(fold.shape)
        for term in fold.terms:
            vector = np.asarray(next(vectors), np.float64)
            if term.op.name == "sub" and term.position == 1:
                scale, shift = -scale, vector - shift
            elif term.op.name in ("add", "sub"):
                shift = shift + (vector if term.op.name == "add" else -vector)
            else:
                with np.errstate(all="ignore"):  # `_scaled` reports what is not finite.
                    factor = vector if term.op.name == "mul" else 1 / vector
                    scale, shift = scale * factor, shift * factor
        yield fold, scale, shift


def _scaled(fold: Fold, kernel: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The kernel in float64 with each output channel scaled, and its zeros still +0.0."""
    lineage = fold.use.lineage
    others = (*lineage.origin[: fold.axis], *lineage.origin[fold.axis + 1 :])
    unrelated = set(source_axes(sum(others, ()))) - set(source_axes(lineage.origin[fold.axis]))
    stacked = {
        k
        for each in lineage.history()
        if each.step and each.step.crossing == "slice"
        for k in source_axes(each.parents[0].origin[0])
    }
    own = numbering(kernel.shape, other_axes(kernel.ndim, [*unrelated - stacked]))
    places = lineage.labels(own)
    assert places is not None
    loops = [scan.length if scan in fold.loops else 1 for scan in fold.scans]
    sizes = [fold.shape[-1] if k == fold.axis else 1 for k in range(lineage.value.ndim)]
    places, scale = np.broadcast_arrays(places, scale.reshape(*loops, *sizes))
    factors = np.zeros(own.size)
    factors[places] = scale
    with np.errstate(all="ignore"):
        scaled = kernel.astype(np.float64) * factors[own] + 0.0
    if not np.isfinite(scaled).all():
        raise ValueError(
            f"Folding gives {fold.kernel!r} entries that are not finite. Look for NaN or a "
            "negative variance in the statistics."
        )
    return scaled


def _overflows(array: np.ndarray, dtype: Any) -> bool:
    return bool(np.abs(array).max(initial=0) > float(jnp.finfo(dtype).max))


def _underflows(scaled: np.ndarray, kernel: Any, dtype: Any) -> bool:
    """Whether weights of a usual size would keep less than half of their precision."""
    limits, sizes = jnp.finfo(dtype), np.abs(scaled)
    coarse = (sizes > 0) & (sizes < float(limits.smallest_normal) * math.sqrt(limits.eps))
    if not coarse.any():
        return False
    before = np.abs(np.asarray(kernel, np.float64))
    return bool((before[coarse] > before[before > 0].mean()).any())
