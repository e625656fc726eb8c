"""Making params in sparse form, on the host."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxsparse.core.layout import Axes, extent
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import place_like, sharding_of
from jaxsparse.core.stored_sparse import DenseAxes
from jaxsparse.masks.apply import apply_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.sparse.accelerated import Accelerated
from jaxsparse.sparse.blocks import block_shape, by_output
from jaxsparse.sparse.implementation import Implementation, check_implementation
from jaxsparse.sparse.report import WeightReport
from jaxsparse.sparse.swap.swappable import Swappable, analyse_call
from jaxsparse.structured.obstacles import require_concrete
from jaxsparse.training.sparse_form.weights import Grid, MaskedWeight, TrainableWeight

# Above these densities a training step is quicker dense. They are constants, and not measured,
# because the stored layout must not depend on the machine.
_MOST_DENSITY = 0.3
_MOST_DENSITY_OF_LARGE_BLOCKS = 0.5
_LARGE_BLOCK = 64


class KeptBlocks(NamedTuple):
    """The kept blocks of one layer, sorted by row and then by column.

    Attributes:
        rows: Each one's block of outputs.
        columns: Each one's block of inputs.
        values: `(blocks, block's inputs, block's outputs)`.
    """

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


def to_sparse_form(
    fn: Callable[..., Any],
    params: PyTree,
    masks: Mapping[str, Any],
    args: tuple[Any, ...],
    candidates: float,
    only_if_faster: bool,
    implementation: Implementation,
) -> tuple[Accelerated, PyTree]:
    """`accelerate(..., trainable=True)`."""
    check_candidates(candidates)
    check_implementation(implementation)
    leaves = flatten(params)
    require_concrete({path: leaves[path] for path in masks}, "params", "accelerate")
    require_concrete(masks, "masks", "accelerate")
    model = Swappable(fn, params, analyse_call(fn, params, args), masks)
    weights: dict[str, Any] = {}
    reports = {}
    for path in model.paths:
        dense = leaves[path]
        mask = np.asarray(unpack(masks[path]))
        reason = model.reasons.get(path)
        axes = model.axes.get(path)
        block = (1, 1) if axes is None else block_shape(by_output(mask, axes))
        if reason is None and only_if_faster:
            reason = why_slower(mask.mean(), block)
        if reason is None:
            weights[path] = _from_dense(dense, mask, model.axes[path], block, candidates)
        else:
            weights[path] = masked_weight(dense, mask, axes, block)
        reports[path] = weight_report(weights[path], reason)
    return model.accelerated(reports, implementation), replace_leaves(params, weights)


def check_candidates(candidates: Any) -> None:
    """Requires a share, which may be above 1."""
    is_number = isinstance(candidates, numbers.Real) and not isinstance(candidates, bool)
    if not is_number or not 0 <= candidates < math.inf:
        raise ValueError(
            f"candidates is {candidates!r}, but it must be a number from 0 up: how many candidates "
            "js.GSE samples for each kept weight. Give 1.0, or 0 for no room."
        )


def why_slower(density: float, block: tuple[int, int]) -> str | None:
    """Why a weight that could train in sparse form should stay dense, if it should."""
    most = _MOST_DENSITY_OF_LARGE_BLOCKS if min(block) >= _LARGE_BLOCK else _MOST_DENSITY
    if density <= most + 0.001:  # Counts are rounded.
        return None
    return f"it would train more slowly at under {1 - most:.0%} sparsity"


def masked_weight(
    dense: Any, mask: np.ndarray, axes: Axes | None, block: tuple[int, int]
) -> MaskedWeight:
    """A weight that stays dense."""
    values = jax.numpy.asarray(apply_masks({"weight": dense}, {"weight": mask})["weight"])
    dense_axes = None if axes is None else DenseAxes.of(mask.shape, axes)
    return MaskedWeight(values, place_like(mask.astype(np.int8), values), dense_axes, block)


def weight_report(weight: TrainableWeight | MaskedWeight, reason: str | None) -> WeightReport:
    """The line of `fast_fn.report` for a weight."""
    if isinstance(weight, MaskedWeight):
        name = "dense"
    elif weight.grid.area == 1:
        name = f"trainable CSR {weight.dtype}"
    else:
        name = "trainable {}×{} blocks {}".format(*weight.grid.block, weight.dtype)
    dense_nbytes = math.prod(weight.shape) * weight.dtype.itemsize
    return WeightReport(name, weight.density, weight.nbytes, dense_nbytes, reason)


def from_blocks(
    layers: Sequence[KeptBlocks], like: Any, axes: Axes, candidates: float, per_output: bool
) -> TrainableWeight:
    """A trainable weight from each layer of its stack, in row-major order.

    `like` has the dense weight's shape, dtype and sharding. It may be a `jax.ShapeDtypeStruct`.
    With `per_output`, blocks that are equally many in every row stay so.
    """
    grid, kept_slots = _grid(layers, like.shape, axes, candidates, per_output)
    capacity = kept_slots + grid.candidates
    if max(capacity * grid.area, grid.inputs, grid.outputs) >= 2**31 - 2**24:
        raise ValueError(
            f"A layer of {grid.inputs:,} inputs and {grid.outputs:,} outputs would hold "
            f"{capacity * grid.area:,} values, but its indices have 32 bits. Split the layer."
        )
    values = np.zeros((len(layers), capacity * grid.area), jax.typeof(like).dtype)
    indices = np.zeros((len(layers), capacity), np.int32)
    slots = np.zeros_like(indices)
    offsets = np.zeros((len(layers), grid.rows + 1), np.int32)
    for number, layer in enumerate(layers):
        kept = len(layer.rows)
        values[number, : kept * grid.area] = layer.values.ravel()
        indices[number, :kept] = layer.columns
        slots[number, :kept] = np.arange(kept, dtype=np.int32)
        offsets[number, 1:] = np.bincount(layer.rows, minlength=grid.rows).cumsum()
    header = np.array([grid.header(len(layer.rows)) for layer in layers], np.int32)

    stack = tuple(like.shape[axis] for axis in axes.stack)
    arrays = [each.reshape(*stack, -1) for each in (values, indices, offsets, slots, header)]
    of_values, of_pattern = _shardings(like, axes, grid)
    shardings = [of_values, *[of_pattern] * 4]
    values, indices, offsets, slots, header = jax.device_put(arrays, shardings)
    return TrainableWeight(
        values, indices, offsets, slots, header, grid, DenseAxes.of(like.shape, axes)
    )


def _grid(
    layers: Sequence[KeptBlocks],
    shape: tuple[int, ...],
    axes: Axes,
    candidates: float,
    per_output: bool,
) -> tuple[Grid, int]:
    """The grid, and the slots for kept blocks: as many as the fullest layer needs."""
    _, block_inputs, block_outputs = layers[0].values.shape
    sides = extent(shape, axes.inputs), extent(shape, axes.outputs)
    grid = Grid(*sides, (block_inputs, block_outputs), per_output=False, candidates=0)
    kept = max(len(layer.rows) for layer in layers)
    counts = np.array([np.bincount(layer.rows, minlength=grid.rows) for layer in layers])
    if per_output and grid.area > 1 and kept and (counts == counts[0, 0]).all():
        each = kept // grid.rows
        extra = min(math.ceil(candidates * each), grid.columns - each) * grid.rows
        return grid._replace(per_output=True, candidates=extra), kept
    kept = max(kept, 1)
    free = grid.rows * grid.columns - min(len(layer.rows) for layer in layers)
    return grid._replace(candidates=min(math.ceil(candidates * kept), free)), kept


def _shardings(like: Any, axes: Axes, grid: Grid) -> tuple[Any, Any]:
    """Where the values go, and where the pattern. Both follow the weight along its stack.

    Along its outputs, the values can follow only if each row's are a run of equal length.
    """
    sharding = sharding_of(like)
    if not isinstance(sharding, NamedSharding):
        return sharding, sharding
    spec = (*sharding.spec, *[None] * len(like.shape))
    stack = [spec[axis] for axis in axes.stack]
    of_pattern = sharding.update(spec=PartitionSpec(*stack))
    if not grid.per_output or grid.candidates or not axes.outputs:
        return of_pattern, of_pattern
    first = axes.outputs[0]
    shards = like.shape[first] // sharding.shard_shape(like.shape)[first]
    outputs = None if grid.rows % shards else spec[first]
    return sharding.update(spec=PartitionSpec(*stack, outputs)), of_pattern


def _from_dense(
    dense: Any, mask: np.ndarray, axes: Axes, block: tuple[int, int], candidates: float
) -> TrainableWeight:
    block_inputs, block_outputs = block
    layers = []
    matrices = by_output(np.asarray(dense), axes)
    for matrix, flags in zip(matrices, by_output(mask, axes), strict=True):
        rows, columns = np.nonzero(flags[::block_outputs, ::block_inputs])
        blocks = matrix.reshape(len(matrix) // block_outputs, block_outputs, -1, block_inputs)
        layers.append(KeptBlocks(rows, columns, blocks[rows, :, columns].swapaxes(1, 2)))
    return from_blocks(layers, dense, axes, candidates, per_output=True)
