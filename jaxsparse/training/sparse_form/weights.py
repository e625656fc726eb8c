"""The weights of a model that trains in sparse form, and `to_dense`.

Users checkpoint them, so their arrays are a stored format. docs/formats.md describes it.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.layout import Axes, Shape
from jaxsparse.core.paths import PyTree, flatten, map_leaves
from jaxsparse.core.sharding import freely_sharded, is_traced
from jaxsparse.core.stored_sparse import DenseAxes, StoredSparse
from jaxsparse.masks.apply import Masks
from jaxsparse.patterns.topk.counts import column_axes, count_true
from jaxsparse.training.sparse_form.csr import CSRPattern
from jaxsparse.training.sparse_form.guards import guarded

VERSION = 1

PRUNED = 0
KEPT = 1
CANDIDATE = 2
"""The entries of `MaskedWeight.mask`."""


class Grid(NamedTuple):
    """How one layer's matrix is cut into blocks, and how its slots are used.

    Attributes:
        inputs: The matrix's, in weights.
        outputs: The matrix's, in weights.
        block: The inputs and outputs of a block.
        per_output: Whether every row keeps equally many blocks, in a run of slots of its own.
        candidates: How many slots, at the end, are for the candidates of `js.GSE`.
    """

    inputs: int
    outputs: int
    block: tuple[int, int]
    per_output: bool
    candidates: int

    @property
    def rows(self) -> int:
        return self.outputs // self.block[1]

    @property
    def columns(self) -> int:
        return self.inputs // self.block[0]

    @property
    def area(self) -> int:
        return math.prod(self.block)

    def header(self, kept: int) -> list[int]:
        """What a checkpoint says of a layer that keeps so many blocks."""
        return [VERSION, *self[:2], *self.block, int(self.per_output), self.candidates, kept]


class Trainable(StoredSparse):
    """A weight whose only floating-point array is `values`. The others say where those belong."""

    INTEGER_FIELDS: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        for name in self.INTEGER_FIELDS:
            object.__setattr__(self, name, guarded(getattr(self, name), type(self).__name__))

    @abc.abstractmethod
    def tomask(self) -> jax.Array:
        """A bool array of the dense shape, True where a weight is kept."""

    def check_header(self) -> None:
        """Refuses arrays that were restored from a checkpoint of another layout."""

    def replace(self, **arrays: Any) -> Self:
        """The same weight with other arrays."""
        return dataclasses.replace(self, **arrays)  # type: ignore[type-var]

    def __repr__(self) -> str:
        if not hasattr(self.values, "shape"):  # A tree of shardings, say.
            return f"{type(self).__name__}({self.values!r}, ...)"
        return f"{type(self).__name__}(shape={self.shape}, {self.dtype})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TrainableWeight(Trainable):
    """A pruned weight that holds only its kept values, and can be trained.

    `js.accelerate(..., trainable=True)` and `js.init_sparse` make them. Each array starts with the
    weight's stack axes, so `jax.lax.scan` and `jax.vmap` take a stacked weight apart.
    """

    values: Any
    indices: Any
    offsets: Any
    slots: Any
    header: Any
    grid: Grid = dataclasses.field(metadata={"static": True})
    dense_axes: DenseAxes = dataclasses.field(metadata={"static": True})

    INTEGER_FIELDS = "indices", "offsets", "slots", "header"

    @property
    def shape(self) -> Shape:
        """The shape of the dense array."""
        return self.dense_axes.shape(self.stack)

    @property
    def axes(self) -> Axes:
        """The axes of the dense array."""
        return self.dense_axes.resolve(len(self.stack))

    @property
    def stack(self) -> Shape:
        """The sizes of the stack axes."""
        return self.values.shape[:-1]

    @property
    def inputs(self) -> int:
        """The size of the input axes together."""
        return self.grid.inputs

    @property
    def outputs(self) -> int:
        """The size of the output axes together."""
        return self.grid.outputs

    @property
    def pattern(self) -> CSRPattern:
        return CSRPattern(self.indices, self.offsets, self.slots)

    @property
    def kept_slots(self) -> int:
        """How many of a layer's slots are for kept blocks. A layer of a stack may use fewer."""
        return self.values.shape[-1] // self.grid.area - self.grid.candidates

    @property
    def kept_blocks(self) -> jax.Array:
        """How many blocks each layer keeps, in its first slots."""
        return self.header[..., -1]

    def kept_counts(self) -> Any:
        return self.kept_blocks * self.grid.area

    def todense(self) -> jax.Array:
        """The dense array, with zeros where it is pruned."""
        self.check_header()
        return _unpack(self, self.values)

    def tomask(self) -> jax.Array:
        return _unpack(self, jnp.ones_like(self.values, bool))

    def check_header(self) -> None:
        if is_traced(self.header) or not getattr(self.header, "is_fully_addressable", True):
            return
        if not isinstance(self.header, jax.Array | np.ndarray):
            return
        found = np.asarray(self.header).reshape(-1, self.header.shape[-1])[0, :-1].tolist()
        wanted = self.grid.header(0)[:-1]
        if found[1:] != wanted[1:]:
            raise ValueError(
                f"The arrays of this TrainableWeight are for a layer whose inputs, outputs, block, "
                f"per_output and candidates are {found[1:]}, but this layer's are {wanted[1:]}. "
                "Restore a checkpoint into params that were made as those of its run were, and "
                "use js.map_values for arithmetic on them."
            )
        _check_version(found[0])

    def header_fits(self) -> jax.Array:
        """`check_header` for traced code: whether each layer's header is that of the grid."""
        wanted = np.array(self.grid.header(0)[:-1], np.int32)
        found = self.header[..., :-1]
        return (found == np.broadcast_to(wanted, found.shape)).all(-1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MaskedWeight(Trainable):
    """A pruned weight that stays dense, beside weights that train in sparse form.

    Attributes:
        values: The dense array, with zeros where it is pruned.
        mask: Int8, so that an update can add to it: 1 where a weight is kept.
        dense_axes: Its axes, if the model's program shows them.
        block: The inputs and outputs of the blocks that its mask is made of.
    """

    values: Any
    mask: Any
    dense_axes: DenseAxes | None = dataclasses.field(metadata={"static": True})
    block: tuple[int, int] = dataclasses.field(metadata={"static": True})

    INTEGER_FIELDS = ("mask",)

    @property
    def shape(self) -> Shape:
        """The shape of the dense array."""
        return self.values.shape

    @property
    def axes(self) -> Axes | None:
        """The axes of the dense array, if they are known."""
        if self.dense_axes is None:
            return None
        return self.dense_axes.resolve(len(self.shape) - len(self.dense_axes.layer_shape))

    def kept_counts(self) -> Any:
        kept = jnp.atleast_1d(self.tomask())
        return count_true(kept, column_axes(kept.shape))

    def todense(self) -> jax.Array:
        """The dense array. Pruned entries get no gradient."""
        return _with_masked_derivative(jnp.asarray(self.values), self.mask)

    def tomask(self) -> jax.Array:
        return jnp.asarray(self.mask) == KEPT


@jax.custom_jvp
def _with_masked_derivative(values: jax.Array, mask: jax.Array) -> jax.Array:
    """The values are zero outside the mask already, so only the derivative needs a pass."""
    return values


_with_masked_derivative.defjvps(lambda dot, _, values, mask: jnp.where(mask > PRUNED, dot, 0), None)


def to_dense(fast: PyTree) -> tuple[PyTree, Masks]:
    """Returns the dense params and the masks of a model that was trained in sparse form.

    They suit the model's own code, `js.save`, and `js.accelerate` for inference.

    Example:
        >>> params, masks = {"w": jnp.full((4, 4), 3.0)}, {"w": jnp.eye(4, dtype=bool)}
        >>> fn = lambda p, x: x @ p["w"]
        >>> _, fast = js.accelerate(fn, params, masks, jnp.ones(4), trainable=True)
        >>> params, masks = js.to_dense(fast)
        >>> params["w"][0].tolist(), masks["w"][0].tolist()
        ([3.0, 0.0, 0.0, 0.0], [True, False, False, False])
    """
    weights = trainable_weights(fast)
    if not weights:
        raise ValueError(
            f"This {type(fast).__name__} holds no trainable sparse weight. Give to_dense the "
            "params from js.accelerate(..., trainable=True) or js.init_sparse."
        )
    params = map_weights(lambda _, weight: weight.todense(), fast)
    return params, {path: weight.tomask() for path, weight in weights.items()}


def map_values(fn: Callable[..., Any], tree: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` over the floating-point arrays alone. The others come from `tree`.

    Use it to cast, average or accumulate params and gradients in sparse form, whose indices must
    not take part. Params of different steps cannot be combined once their pattern has changed:
    that is a `ValueError`, or under `jit` gives NaN. Combine their `js.to_dense` instead.

    >>> js.map_values(jnp.add, {"w": 1.5, "index": 7}, {"w": 2.0, "index": 7})
    {'index': 7, 'w': Array(3.5, dtype=float32, weak_type=True)}
    """

    def apply(leaf: Any, *others: Any) -> Any:
        return fn(leaf, *others) if is_inexact(leaf) else leaf

    def apply_to_node(node: Any, *others: Any) -> Any:
        if not is_trainable(node):
            return apply(node, *others)
        result = jax.tree.map(apply, node, *others)
        for other in others:
            result = _require_one_pattern(result, other)
        return result

    return jax.tree.map(apply_to_node, tree, *rest, is_leaf=is_trainable)


def _require_one_pattern(weight: Any, other: Any) -> Any:
    """The weight, unless the other's values belong elsewhere. A gradient has no pattern."""
    is_same: Any = True
    for name in weight.INTEGER_FIELDS:
        arrays = getattr(weight, name), getattr(other, name)
        if all(array is not None and array.dtype != jax.float0 for array in arrays):
            is_same &= (arrays[0] == arrays[1]).all()
    if is_traced(is_same):
        return weight.replace(values=nan_unless(is_same, weight.values))
    if not is_same:
        raise ValueError(
            "map_values got sparse weights with different patterns, so their values do not belong "
            "together. To average params across a change of pattern, average js.to_dense(fast)."
        )
    return weight


def nan_unless(condition: Any, array: jax.Array) -> jax.Array:
    """The array if a scalar is true. Traced code cannot raise, and must not go on in silence."""
    return array * jnp.where(condition, 1.0, jnp.nan).astype(array.dtype)


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf is a floating-point or complex array, or a Python float."""
    dtype = getattr(leaf, "dtype", None)
    return isinstance(leaf, float) if dtype is None else jax.dtypes.issubdtype(dtype, jnp.inexact)


def is_trainable(node: Any) -> bool:
    """Whether a node of a tree is a `TrainableWeight` or a `MaskedWeight`."""
    return isinstance(node, Trainable)


def trainable_weights(tree: PyTree) -> dict[str, Any]:
    """The `TrainableWeight`s and `MaskedWeight`s of a tree, by path."""
    return {path: leaf for path, leaf in flatten(tree, is_trainable).items() if is_trainable(leaf)}


def map_weights(fn: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
    """The tree with `fn(path, weight)` in the place of each of those."""
    return map_leaves(
        lambda path, leaf: fn(path, leaf) if is_trainable(leaf) else leaf, tree, is_trainable
    )


def over_stack(fn: Callable[..., Any], stack: Shape) -> Callable[..., Any]:
    """A function of one layer, for arguments that start with the stack's axes."""
    for _ in stack:
        fn = jax.vmap(fn)
    return fn


def unpack_blocks(grid: Grid, values: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """One layer as (inputs, outputs), from the values and the coordinates of its slots."""
    zeros = jnp.zeros_like(values, shape=(grid.columns, grid.block[0], grid.rows, grid.block[1]))
    blocks = values.reshape(-1, *grid.block)
    dense = zeros.at[columns, :, rows].set(blocks, mode="drop", unique_indices=True)
    return dense.reshape(grid.inputs, grid.outputs)


@jax.jit
def _unpack(weight: TrainableWeight, values: jax.Array) -> jax.Array:
    def one_layer(pattern: CSRPattern, values: jax.Array) -> jax.Array:
        rows, columns = pattern.coordinates()
        kept = weight.kept_slots
        return unpack_blocks(
            weight.grid, values[: kept * weight.grid.area], rows[:kept], columns[:kept]
        )

    def unpack(pattern: CSRPattern, values: jax.Array) -> jax.Array:
        matrices = over_stack(one_layer, weight.stack)(pattern, values)
        return weight.axes.from_matrices(matrices, weight.shape)

    return freely_sharded(unpack, weight.pattern, values)


def _check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(
            f"This checkpoint's trainable layout is version {version}, but this release of "
            f"jaxsparse reads only version {VERSION}. Upgrade jaxsparse."
        )
