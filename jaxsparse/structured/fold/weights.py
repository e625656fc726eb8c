"""The arithmetic of folding: the new kernels and biases, worked out in float64 on the host."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.layout import other_axes
from jaxsparse.core.sharding import place_like
from jaxsparse.ir.affine import compose_affine
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.positions import numbering, source_axes
from jaxsparse.ir.program import Scan, Value
from jaxsparse.structured.fold.finder import FoldFinder
from jaxsparse.structured.fold.fold import Fold, Term, needed_operands, scans_round, sources


class FoldedWeights(NamedTuple):
    """What folding makes of the params.

    Attributes:
        leaves: The leaves that change, by path. Those that are folded away are None.
        constant_biases: By kernel, the biases that only closed-over arrays went into.
        out_of_range: Why some kernels cannot be folded with these values, by path.
    """

    leaves: dict[str, Any]
    constant_biases: dict[str, np.ndarray]
    out_of_range: dict[str, str]


class _AffineMap(NamedTuple):
    """What a fold's terms come to: `scale * x + shift`, for each layer and channel."""

    fold: Fold
    scale: np.ndarray
    shift: np.ndarray


def fold_weights(finder: FoldFinder, leaves: Mapping[str, Any]) -> FoldedWeights:
    """Scales each kernel, and puts each shift in its bias."""
    new = FoldedWeights(dict.fromkeys(finder.freed), {}, {})
    for fold, scale, shift in _affine_maps(finder, list(finder.folds.values()), leaves):
        kernel = leaves[fold.kernel]
        scaled = _scaled_kernel(fold, np.asarray(kernel), scale)
        bias_dtype = fold.terms[-1].vector.dtype if fold.bias is None else leaves[fold.bias].dtype
        too_narrow = _too_narrow_dtype(fold, scaled, kernel)
        if too_narrow is None and _overflows(shift, bias_dtype):
            too_narrow = bias_dtype
        if too_narrow is not None:
            new.out_of_range[fold.kernel] = (
                f"has a kernel or a bias that folding would take out of the range of {too_narrow}"
            )
            continue

        new.leaves[fold.kernel] = place_like(scaled.astype(kernel.dtype), kernel)
        if fold.bias is not None:
            new.leaves[fold.bias] = _as_bias_leaf(fold, shift, leaves[fold.bias])
        elif fold.has_shift:
            new.constant_biases[fold.kernel] = shift.astype(bias_dtype)
    return new


def constant_biases(finder: FoldFinder) -> dict[str, np.ndarray]:
    """`fold_weights(...).constant_biases`, which follow from the program alone."""
    folds = [fold for fold in finder.folds.values() if fold.has_shift and fold.bias is None]
    biases = {}
    for fold, _, shift in _affine_maps(finder, folds, {}):
        biases[fold.kernel] = shift.astype(fold.terms[-1].vector.dtype)
    return biases


def _as_bias_leaf(fold: Fold, shift: np.ndarray, leaf: Any) -> Any:
    if fold.has_channels_first(leaf.shape):
        shift = np.moveaxis(shift, -1, 0)
    return place_like(shift.reshape(leaf.shape).astype(leaf.dtype), leaf)


def _affine_maps(
    finder: FoldFinder, folds: Sequence[Fold], leaves: Mapping[str, Any]
) -> list[_AffineMap]:
    def compute_vectors(leaves: Mapping[str, Any]) -> list[list[jax.Array]]:
        known = {finder.model.params[path]: leaf for path, leaf in leaves.items()}
        return _term_vectors(finder.model.flow, folds, known)

    vectors = jax.device_get(jax.jit(compute_vectors)(dict(leaves)))
    maps = []
    for fold, fold_vectors in zip(folds, vectors, strict=True):
        scale = np.ones(fold.bias_shape)
        shift = np.zeros(fold.bias_shape)
        for term, vector in zip(fold.terms, fold_vectors, strict=True):
            wide = np.asarray(vector, np.float64)
            with np.errstate(all="ignore"):  # `_scaled_kernel` reports what is not finite.
                scale, shift = compose_affine(term.op, term.position, wide, scale, shift)
        maps.append(_AffineMap(fold, scale, shift))
    return maps


def _term_vectors(
    flow: Dataflow, folds: Sequence[Fold], known: dict[Value, Any]
) -> list[list[jax.Array]]:
    """The numbers of each term of each fold, given the leaves that they are computed from."""
    vectors = []
    for fold in folds:
        vectors += [term.vector for term in fold.terms]
    steps = {flow.writers[value] for value in sources(flow, vectors) if value in flow.writers}
    for step in sorted(steps, key=lambda step: step.number):
        known.update(_run_for_all_layers(step, known))

    found = []
    for fold in folds:
        found.append([_per_channel(fold, term, known) for term in fold.terms])
    return found


def _per_channel(fold: Fold, term: Term, known: Mapping[Value, Any]) -> jax.Array:
    """A term's numbers, in a shape that broadcasts to that of the fold's bias."""
    everything = slice(None)
    layers = [everything if scan in fold.layer_scans else 0 for scan in fold.scans]
    channels = [everything if axis == term.axis else 0 for axis in range(term.vector.ndim)]
    array = _stacked(term.vector, fold.scans, known)[(*layers, *channels)]
    return array if term.vector.ndim else array[..., None]


def _stacked(value: Value, scans: Sequence[Scan], known: Mapping[Value, Any]) -> jax.Array:
    """A value, with a leading axis for each of these scans."""
    array = value.constant if value.is_constant else known[value]
    lengths = [scan.length for scan in scans]
    return jnp.broadcast_to(jnp.asarray(array, value.dtype), (*lengths, *value.shape))


def _run_for_all_layers(step: Step, known: Mapping[Value, Any]) -> dict[Value, Any]:
    """A step's results, with a leading axis for each scan round them."""
    scans = scans_round(step)
    arrays = [_stacked(value, scans, known) for value in needed_operands(step)]
    if step.crossing == "enter" and isinstance(step.op, Scan):
        return {step.results[0]: jnp.expand_dims(arrays[0], len(scans))}
    if step.crossing in ("enter", "slice"):
        return {step.results[0]: arrays[0]}
    function: Any = step.op.bind
    for scan in reversed(scans):
        function = jax.vmap(function, axis_size=scan.length)
    return dict(zip(step.op.outputs, function(*arrays), strict=True))


def _scaled_kernel(fold: Fold, kernel: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """The kernel in float64 with each output channel scaled, and its zeros still +0.0."""
    # Number the kernel's entries by layer and channel, and see where each meets the scale.
    numbers = numbering(kernel.shape, _layer_and_channel_axes(fold, kernel.ndim))
    operand_numbers = fold.layer.lineage.labels(numbers)
    assert operand_numbers is not None
    layers = [scan.length if scan in fold.layer_scans else 1 for scan in fold.scans]
    channels = [1] * fold.layer.weight.ndim
    channels[fold.axis] = fold.bias_shape[-1]
    operand_numbers, scale = np.broadcast_arrays(operand_numbers, scale.reshape(*layers, *channels))
    factors = np.zeros(numbers.size)
    factors[operand_numbers] = scale

    with np.errstate(all="ignore"):
        scaled = kernel.astype(np.float64) * factors[numbers] + 0.0
    if not np.isfinite(scaled).all():
        raise InputError(
            f"Folding gives {fold.kernel!r} entries that are not finite. Look for NaN or a "
            "negative variance in the statistics."
        )
    return scaled


def _layer_and_channel_axes(fold: Fold, ndim: int) -> tuple[int, ...]:
    """The axes of the kernel's leaf along which the scale may differ."""
    lineage = fold.layer.lineage
    constant_axes: set[int] = set()
    for factors in lineage.origin:
        constant_axes.update(source_axes(factors))
    constant_axes.difference_update(source_axes(lineage.origin[fold.axis]))
    for earlier in lineage.history():
        if earlier.step and earlier.step.crossing == "slice":
            constant_axes.difference_update(source_axes(earlier.parents[0].origin[0]))
    return other_axes(ndim, list(constant_axes))


def _too_narrow_dtype(fold: Fold, scaled: np.ndarray, kernel: Any) -> np.dtype | None:
    """A dtype that the kernel has on its way to the matmul, and that cannot hold it scaled."""
    for dtype in dict.fromkeys(lineage.value.dtype for lineage in fold.layer.lineage.history()):
        if _overflows(scaled, dtype) or _underflows(scaled, kernel, dtype):
            return dtype
    return None


def _overflows(array: np.ndarray, dtype: Any) -> bool:
    return bool(np.abs(array).max(initial=0) > float(jnp.finfo(dtype).max))


def _underflows(scaled: np.ndarray, kernel: Any, dtype: Any) -> bool:
    """Whether weights of a usual size would keep less than half of their precision."""
    limits = jnp.finfo(dtype)
    smallest_precise = float(limits.smallest_normal) * math.sqrt(limits.eps)
    magnitudes = np.abs(scaled)
    is_coarse = (magnitudes > 0) & (magnitudes < smallest_precise)
    if not is_coarse.any():
        return False
    before = np.abs(np.asarray(kernel, np.float64))
    usual = before[before > 0].mean()
    return bool((before[is_coarse] > usual).any())
