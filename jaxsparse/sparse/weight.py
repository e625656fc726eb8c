"""`SparseWeight`, and `to_sparse`, which packs one."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxsparse.core.checks import check_outside_jit
from jaxsparse.core.dtypes import cast_checked, is_floating, parse_dtype
from jaxsparse.core.layout import Axes, Layout, Shape, extent
from jaxsparse.core.sharding import freely_sharded, is_traced, sharding_of
from jaxsparse.core.stored_sparse import DenseAxes, StoredSparse
from jaxsparse.sparse.block_format import Blocks
from jaxsparse.sparse.blocks import by_output
from jaxsparse.sparse.format_choice import FORMATS, Format, capacity_for, choose_format
from jaxsparse.sparse.formats import TILE_OUTPUTS, Arrays
from jaxsparse.sparse.implementation import Implementation, check_implementation, uses_kernels

FLOAT_DTYPES = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
DTYPES = (*FLOAT_DTYPES, np.dtype(jnp.int8))

_CHUNK = 2**17  # Weights packed at a time, so that NumPy's temporaries stay in the cache.


@dataclasses.dataclass(frozen=True)
class Packing:
    """All that is static about a `SparseWeight`."""

    format: Format
    """Of one shard of one layer."""
    shards: int
    """The outputs are packed in this many equal runs, which may live on different devices."""
    dense_axes: DenseAxes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SparseWeight(StoredSparse):
    """A pruned weight that stores only its kept values. `js.to_sparse` makes one.

    It is a pytree of arrays, whose format is private. Each array starts with the weight's stack
    axes, so `jax.lax.scan` and `jax.vmap` take a stacked weight apart into its layers.
    """

    values: jax.Array
    positions: jax.Array
    offsets: jax.Array
    scales: jax.Array | None
    packing: Packing = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> Shape:
        """The shape of the dense array."""
        return self.packing.dense_axes.shape(self.stack)

    @property
    def stack(self) -> Shape:
        """The sizes of the stack axes."""
        return self.values.shape[:-2]

    @property
    def inputs(self) -> int:
        """The size of the input axes together."""
        return self.packing.format.inputs

    @property
    def outputs(self) -> int:
        """The size of the output axes together."""
        return self.packing.format.outputs * self.packing.shards

    def kept_counts(self) -> Any:
        """The number of kept weights in each shard of each layer."""
        arrays = checked_arrays(self)._replace(values=None)
        return self.packing.format.count(arrays if is_traced(arrays) else jax.device_get(arrays))

    def todense(self) -> jax.Array:
        """The dense array, with zeros where it is pruned. Int8 values come back as float32."""
        checked_arrays(self)
        return _todense(self)

    def __repr__(self) -> str:
        if not hasattr(self.values, "shape"):  # A tree of shardings, say.
            return f"SparseWeight({self.values!r}, ...)"
        return f"SparseWeight(shape={self.shape}, {format_name(self)})"

    @property
    def axes(self) -> Axes:
        """The dense array's axes."""
        return self.packing.dense_axes.resolve(len(self.stack))


def _serialize(static: tuple[Packing]) -> bytes:
    (packing,) = static
    return json.dumps([packing.format.name, *dataclasses.astuple(packing)]).encode()


def _deserialize(data: bytes) -> tuple[Packing]:
    name, sizes, shards, dense_axes = json.loads(data)
    return (Packing(FORMATS[name](*sizes), shards, DenseAxes.from_lists(*dense_axes)),)


# An exported program holds the code that reads the arrays, so a new format needs a new name.
jax.export.register_pytree_node_serialization(
    SparseWeight,
    serialized_name="jaxsparse.SparseWeight.1",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)


def to_sparse(
    array: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    layout: Layout = Layout(),
    dtype: DTypeLike | None = None,
    implementation: Implementation = None,
) -> SparseWeight:
    """Packs the kept values of a weight, for `js.sparse_matmul`. It runs on the host, outside jit.

    Args:
        array: The dense weight. If it is sharded along its outputs or its stack, so is the result.
        mask: True where a weight is kept. By default, zeros are pruned.
        layout: The weight's axes. Any that it does not name must have size 1.
        dtype: What the values are stored in: float32, bfloat16, float16, or int8 with scales.
            By default it is the array's own, or float32 for any other.
        implementation: That of `js.sparse_matmul`, for which the format is chosen. For plain
            JAX, a mask of large blocks is packed so that it saves FLOPs.

    >>> weight = js.to_sparse(jnp.array([[1.0, 0.0], [0.0, 0.0], [2.0, 3.0]]))
    >>> weight.shape, weight.density
    ((3, 2), 0.5)
    """
    check_outside_jit("js.to_sparse", (array, mask), "Call it outside jit, and pass the result in.")
    check_implementation(implementation)
    dense = np.asarray(array)
    if not is_floating(dense.dtype):
        raise TypeError(
            f"to_sparse got {type(array).__name__} of {dense.dtype}, but it needs an array of real "
            "floating-point weights. For int8 values, give those and dtype='int8'."
        )
    dtype = storage_dtype(dense.dtype, dtype)
    axes = _matrix_axes(dense.shape, layout)
    shards, sharding = _placement(array, axes)
    stack = tuple(dense.shape[axis] for axis in axes.stack)

    def as_matrices(whole: np.ndarray) -> np.ndarray:
        inputs = extent(whole.shape, axes.inputs)
        return by_output(whole, axes).reshape(*stack, shards, -1, inputs)

    masks = as_matrices(_checked_mask(dense, mask))
    format = choose_format(masks, plain_jax=not uses_kernels(implementation))
    arrays = _pack(format, as_matrices(dense), masks, dtype)
    packing = Packing(format, shards, DenseAxes.of(dense.shape, axes))
    return SparseWeight(**jax.device_put(arrays, sharding)._asdict(), packing=packing)


def storage_dtype(own: np.dtype, asked: DTypeLike | None) -> np.dtype:
    """What the values of a weight are stored in, given its own dtype and the one asked for."""
    if asked is None:
        return own if own in DTYPES else DTYPES[0]
    dtype = parse_dtype(asked)
    if dtype not in DTYPES:
        raise ValueError(
            f"dtype is {dtype}, but sparse values are one of {', '.join(map(str, DTYPES))}."
        )
    return dtype


def format_name(weight: SparseWeight) -> str:
    """A short name for reports, such as "bitmask int8"."""
    return f"{weight.packing.format.name} {weight.dtype}"


def checked_arrays(weight: SparseWeight) -> Arrays:
    """The weight's arrays, if their shapes and dtypes still fit together."""
    if not isinstance(weight, SparseWeight):
        raise TypeError(
            f"The weight is {type(weight).__name__}, but it must be a SparseWeight. "
            "Make one with js.to_sparse."
        )
    arrays = Arrays(weight.values, weight.positions, weight.offsets, weight.scales)
    if _fit(weight.packing, arrays):
        return arrays
    present = [array for array in arrays if hasattr(array, "dtype")]
    listed = ", ".join(f"{array.dtype}{list(array.shape)}" for array in present)
    raise ValueError(
        f"The arrays of this SparseWeight ({listed}) no longer fit a layer of shape "
        f"{weight.packing.dense_axes.layer_shape}. They were cast, cut, or mapped over an axis "
        "that is not a stack axis. Make it again with js.to_sparse, which takes a dtype and a "
        "layout."
    )


def _fit(packing: Packing, arrays: Arrays) -> bool:
    """Whether arrays have the shapes and the dtypes that a packing gives them."""
    shape, dtype = _type_of(arrays.values)
    if dtype is None or dtype not in DTYPES or shape[-2:-1] != (packing.shards,):
        return False
    leading = shape[:-1]
    capacity = shape[-1]
    if capacity < capacity_for(packing.format, 0) or 0 in shape:
        return False
    types = packing.format.types(capacity)
    wanted = [(leading + each.shape, each.dtype) for each in types[1:]]
    if dtype != np.int8:
        wanted[-1] = _type_of(None)
    return [_type_of(array) for array in arrays[1:]] == wanted


def _type_of(array: Any) -> tuple[Shape, Any]:
    return getattr(array, "shape", ()), getattr(array, "dtype", None)


@jax.jit
def _todense(weight: SparseWeight) -> jax.Array:
    def unpack(arrays: Arrays) -> jax.Array:
        dtype = np.float32 if weight.dtype == np.int8 else weight.dtype
        each = functools.partial(weight.packing.format.unpack, dtype=dtype)
        for _ in weight.values.shape[:-1]:
            each = jax.vmap(each)
        matrices = each(arrays).reshape(*weight.stack, weight.outputs, weight.inputs)
        return weight.axes.from_matrices(matrices.mT, weight.shape)

    return freely_sharded(unpack, checked_arrays(weight))


def _matrix_axes(shape: Shape, layout: Layout) -> Axes:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout is {layout!r}, but it must be a js.Layout.")
    axes = layout.resolve(len(shape))
    if 0 in shape:
        raise ValueError(f"The weight's shape is {shape}, so it has nothing to pack.")
    if extent(shape, axes.window) > 1:
        raise ValueError(
            f"{layout} leaves the axes {axes.window} of a weight of shape {shape} unnamed, but a "
            "sparse matmul has no window. Name them as inputs, outputs or stack."
        )
    return axes


def _checked_mask(dense: np.ndarray, mask: ArrayLike | None) -> np.ndarray:
    if mask is None:
        return dense != 0
    mask = np.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"The mask is {mask.dtype}, but it must be bool. Give `mask != 0`.")
    if mask.shape != dense.shape:
        raise ValueError(
            f"The mask has shape {mask.shape} and the weight {dense.shape}. They must be the same."
        )
    return mask


def _placement(array: Any, axes: Axes) -> tuple[int, Any]:
    """Into how many shards the outputs are split, and where the packed arrays go."""
    sharding = sharding_of(array)
    if not isinstance(sharding, NamedSharding):
        return 1, sharding
    spec = (*sharding.spec, *[None] * array.ndim)
    leading = [spec[axis] for axis in axes.stack]
    if not axes.outputs:
        return 1, sharding.update(spec=PartitionSpec(*leading))
    first = axes.outputs[0]
    shards = array.shape[first] // sharding.shard_shape(array.shape)[first]
    return shards, sharding.update(spec=PartitionSpec(*leading, spec[first]))


def _pack(format: Format, matrices: np.ndarray, masks: np.ndarray, dtype: np.dtype) -> Arrays:
    """Packs matrices of shape (..., outputs, inputs), with room for the fullest in each."""
    leading = masks.shape[:-2]
    kept = max(int(np.count_nonzero(masks[index])) for index in np.ndindex(leading))
    capacity = capacity_for(format, kept)
    if capacity >= 2**31:
        raise ValueError(
            f"The weight keeps {kept:,} values in one matrix, but offsets have "
            "32 bits. Split it along its outputs."
        )
    quantize = dtype == np.int8
    types = format.types(capacity)._replace(values=jax.ShapeDtypeStruct((capacity,), dtype))
    if not quantize:
        types = types._replace(scales=None)
    arrays = jax.tree.map(lambda each: np.zeros(leading + each.shape, each.dtype), types)
    together = format.block_outputs if isinstance(format, Blocks) else TILE_OUTPUTS
    step = max(_CHUNK // format.inputs // together, 4) * together
    for index in np.ndindex(leading):
        filled = [0] * len(arrays)
        for start in range(0, format.outputs, step):
            run = (*index, slice(start, start + step))
            piece = format.pack(matrices[run], masks[run], quantize, filled[0])
            piece = piece._replace(values=cast_checked("weight", piece.values, dtype))
            for number, (whole, part) in enumerate(zip(arrays, piece, strict=True)):
                if part is not None:
                    end = filled[number] + len(part)
                    whole[index][filled[number] : end] = part
                    filled[number] = end
        counts = arrays.offsets[index].reshape(-1)
        counts[:] = counts.cumsum() - counts  # They become offsets, in place.
    return arrays
