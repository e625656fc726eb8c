"""Folding inference batch norm into the kernel before it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.layout import other_axes
from jaxsparse.core.paths import PyTree, flatten, map_leaves, replace_leaves
from jaxsparse.core.sharding import place_like, with_shape
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.program import Program
from jaxsparse.ir.rewritten import Rewritten
from jaxsparse.ir.tracing import Skeleton, trace
from jaxsparse.ir.updates import with_updates
from jaxsparse.structured.folds import Fold, Folds
from jaxsparse.structured.leaves import require_concrete
from jaxsparse.structured.obstacles import Obstacle, warn


def fold_batch_norm(fn: Callable[..., Any], params: PyTree, *args: Any) -> tuple["Folded", PyTree]:
    """Folds each inference batch norm into the convolution or dense layer before it.

        kernel' = kernel · g,   bias' = (bias − mean) · g + offset,   g = scale / √(var + epsilon)

    It is recognised in the program, as a run of sums and products with one number for each channel,
    so any library's batch norm will do. Zeros stay +0.0 and paths stay as they are, so masks and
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
    folds = Folds(traced)
    new: dict[str, Any] = dict.fromkeys(folds.freed)
    baked = {}
    for fold, scale, shift in _affine_maps(folds, list(leaves.values())):
        new[fold.kernel] = place_like(
            _scaled(fold, leaves[fold.kernel], scale), leaves[fold.kernel]
        )
        if fold.home is not None:
            home = leaves[fold.home]
            new[fold.home] = place_like(shift.reshape(home.shape).astype(home.dtype), home)
        elif fold.shifts:
            baked[fold.kernel] = shift.astype(fold.terms[-1].vector.dtype)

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
        folds: Folds,
        baked: Mapping[str, np.ndarray],
        obstacles: tuple[Obstacle, ...],
    ) -> None:
        super().__init__(fn, {p: leaf.shape for p, leaf in shapes.items() if p not in folds.freed})
        self._template, self._baked, self._outline = original, baked, folds.outline()
        self._freed = {path: shapes[path] for path in folds.freed}
        self.biases = {kernel: fold.home for kernel, fold in folds.found.items()}
        self.obstacles = obstacles

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        shapes = self._freed | {path: with_shape(w, np.shape(w)) for path, w in weights.items()}
        if not flatten(params, _is_none).keys() >= shapes.keys():  # A checkpoint may drop Nones.
            params = self._template
        return map_leaves(shapes.get, params, _is_none)

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace(fn, original, call, keep_effects=True)
        folds = Folds(traced)
        program = folds.folded(self._baked)
        if folds.outline() != self._outline or not weights.keys() >= set(traced.read_by(program)):
            raise ValueError(
                "With these arguments the model normalises otherwise than when it was folded. "
                "Only that mode, inference, can run on the folded params, and only with the scales "
                "and shifts that were folded. Fold this call itself."
            )
        arrays = [*map(weights.get, traced.params), *Skeleton.split(call)[0]]
        return program.run(*arrays), traced.result


def _is_none(node: Any) -> bool:
    return node is None


def _affine_maps(folds: Folds, leaves: list[Any]) -> Iterator[tuple[Fold, np.ndarray, np.ndarray]]:
    """Each fold, with the one scale and the one shift for each channel that its terms come to."""
    terms = [term for fold in folds.found.values() for term in fold.terms]
    inputs = folds.program.inputs[: len(leaves)]
    program = drop_dead_code(Program(inputs, folds.program.ops, tuple(t.vector for t in terms)))
    vectors = iter(jax.device_get(jax.jit(program.run)(*leaves)))
    for fold in folds.found.values():
        scale, shift = np.ones(fold.channels), np.zeros(fold.channels)
        for term in fold.terms:
            array = np.asarray(next(vectors), np.float64)
            vector = array[tuple(slice(None) if k == term.axis else 0 for k in range(array.ndim))]
            if term.op.name == "sub" and term.position == 1:
                scale, shift = -scale, vector - shift
            elif term.op.name in ("add", "sub"):
                shift = shift + (vector if term.op.name == "add" else -vector)
            else:
                with np.errstate(all="ignore"):  # `_scaled` reports what is not finite.
                    factor = vector if term.op.name == "mul" else 1 / vector
                    scale, shift = scale * factor, shift * factor
        yield fold, scale, shift


def _scaled(fold: Fold, kernel: Any, scale: np.ndarray) -> np.ndarray:
    """The kernel with each output channel scaled, and its zeros still +0.0."""
    others = other_axes(fold.operand.ndim, [fold.axis])
    factors = np.broadcast_to(np.expand_dims(scale, others), fold.operand.shape)
    for op in reversed(fold.moves):
        if op.name == "transpose":
            factors = factors.transpose(np.argsort(op.params["permutation"]))
        elif op.name == "rev":
            factors = np.flip(factors, op.params["dimensions"])
        else:
            factors = factors.reshape(op.inputs[0].shape)
    kernel = np.asarray(kernel)
    with np.errstate(all="ignore"):
        scaled = (kernel.astype(np.float64) * factors + 0.0).astype(kernel.dtype)
    if not np.isfinite(scaled).all():
        raise ValueError(
            f"Folding gives {fold.kernel!r} entries that are not finite in {kernel.dtype}. Look "
            "for NaN or a negative variance in the statistics, or cast the params to float32."
        )
    return scaled
