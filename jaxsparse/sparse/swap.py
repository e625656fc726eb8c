"""Rewriting a program so that its products and lookups read sparse weights."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import Axes, extent
from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.positions import collapse, merge_axes, numbering
from jaxsparse.ir.primitives import matrix_axes
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.ir.rewrite import per_step, rewrite
from jaxsparse.ir.uses import Lineage, ParameterUses, Use
from jaxsparse.sparse.matmul import Implementation, sparse_matmuls, take_outputs
from jaxsparse.sparse.weight import DTYPES, SparseWeight


class _NeedsDense(Exception):
    """An operation cannot read a sparse weight. It says why."""


class _Labels(NamedTuple):
    """The layer, the input and the output of the weight that each entry of a value holds.

    Attributes:
        selection: The step, if any, that picks the layer as the program runs.
    """

    layers: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    selection: Step | None


@dataclasses.dataclass(frozen=True, eq=False)
class Product:
    """One use of a weight, in terms of its sparse form.

    Attributes:
        rows: The weight's input for each input of the product.
        columns: The weight's output for each output of the product.
        layers: The layer at each step of the scans round it, or for each value of `index`. None if
            the product multiplies by the whole stack, or there is none.
        index: The step that picks the layer as the program runs.
    """

    use: Use
    rows: np.ndarray
    columns: np.ndarray
    layers: np.ndarray | None
    index: Step | None

    def input_key(self, stack: tuple[int, ...]) -> Hashable:
        """Equal for the products that one call of the kernels can serve."""
        use = self.use
        reading = use.op if use.op.name != "dot_general" else matrix_axes(use.op, 1 - use.operand)
        layers = None if self.layers is None else (self.layers.shape, self.layers.tobytes())
        index = self.index and self.index.operands[1]
        dtype = use.op.outputs[0].dtype
        return (
            use.step.scopes,
            use.activation,
            reading,
            self.rows.tobytes(),
            layers,
            index,
            stack,
            dtype,
        )


class SparseProgram:
    """A program that takes a `SparseWeight` for each parameter whose `axes` are given.

    Attributes:
        products: The products that were swapped, by the path of their weight.
        unpacked: Why a weight is still needed dense, by path.
    """

    def __init__(
        self, uses: ParameterUses, axes: Mapping[str, Axes], implementation: Implementation = None
    ) -> None:
        self._uses, self._axes, self._implementation = uses, axes, implementation
        self._dense = {path: uses.params[path] for path in axes}
        self._sparse = {path: Value(value.aval) for path, value in self._dense.items()}
        self._reasons: dict[str, str] = {}
        self.products = {path: list(self._products(path)) for path in axes}
        edits = dict(self._product_edits()) | dict(self._lookup_edits())
        self._program = drop_dead_code(rewrite(uses.flow.program, edits.get), keep_effects=True)
        self.unpacked = dict(self._dense_readers(self._program))

    def run(self, *arrays: Any) -> list[Any]:
        """The outputs. Weights that are read dense, if only by a derivative, are unpacked."""
        given = dict(zip(self._program.inputs, arrays, strict=True))
        for path, dense in self._dense.items():
            weight = given[self._sparse[path]] = given.pop(dense)
            if dense in self._program.values_read:
                given[dense] = weight.todense().astype(dense.dtype)
        return Program(tuple(given), self._program.ops, self._program.outputs).run(*given.values())

    def _products(self, path: str) -> Iterator[Product]:
        for use in self._uses.usages[path].uses:
            try:
                yield _product(use, self._axes[path], self._dense[path].shape)
            except _NeedsDense as reason:
                self._reasons.setdefault(path, str(reason))

    def _product_edits(self) -> Iterator[tuple[Op, list[Op]]]:
        groups: dict[Hashable, list[Product]] = {}
        every = (product for own in self.products.values() for product in own)
        for product in sorted(every, key=lambda product: product.use.step.number):
            shape = self._dense[product.use.path].shape
            stack = tuple(shape[axis] for axis in self._axes[product.use.path].stack)
            groups.setdefault(product.input_key(stack), []).append(product)
        for group in groups.values():
            first, *others = (product.use for product in group)
            weights = [self._sparse[product.use.path] for product in group]
            function = functools.partial(_multiply, group, self._implementation)
            op = first.op.replaced(function, [first.activation, _layer(group[0]), *weights])
            outputs = tuple(product.use.op.outputs[0] for product in group)
            yield first.op, [dataclasses.replace(op, outputs=outputs)]
            yield from ((use.op, []) for use in others)

    def _lookup_edits(self) -> Iterator[tuple[Op, list[Op]]]:
        for step in self._uses.flow.steps:
            if step.op.name in ("gather", "dynamic_slice"):
                for lineage in self._uses.lineages.get(step.operands[0], ()):
                    path = lineage.path
                    if path in self._axes and _looks_up_outputs(step, lineage, self._axes[path]):
                        function = functools.partial(_look_up, step.op, lineage)
                        inputs = self._sparse[path], *step.operands[1:]
                        yield step.op, [step.op.replaced(function, inputs)]

    def _dense_readers(self, program: Program) -> Iterator[tuple[str, str]]:
        flow = Dataflow(program)
        effects = (s for s in flow.steps if not s.crossing and compat.has_effects(s.op.eqn))
        needed = flow.ancestors([*program.outputs, *(v for step in effects for v in step.operands)])
        last: dict[str, Step] = {}
        for step in flow.steps:
            for value in needed.intersection(step.operands):
                last.update((lineage.path, step) for lineage in self._uses.lineages.get(value, ()))
        for path, value in self._dense.items():
            if value in needed:
                reader = f"the {last[path].op.place} reads it" if path in last else "fn returns it"
                yield path, self._reasons.get(path, f"{reader} other than as a layer's matrix")


def _follow(step: Step, lineage: Lineage, axes: Axes) -> _Labels:
    """Takes the numbers of a weight's layers, inputs and outputs along to an operand of `step`."""
    for scope in step.scopes:
        if not isinstance(scope, Call):
            raise _NeedsDense(f"its product is inside the {scope.place}")
    if lineage.stop is not None:
        raise _NeedsDense(f"the {lineage.stop.op.place} changes it")
    first, *later = lineage.history()
    known = [
        {first: numbering(first.value.shape, own)}
        for own in (axes.stack, axes.inputs, axes.outputs)
    ]
    index, table = None, None
    chosen = extent(first.value.shape, axes.stack)  # The label of whichever layer `index` picks.
    for each in later:
        assert each.step is not None
        move, parent = each.step, next(iter(each.parents.values()))
        if not move.preserves_values or (move.crossing == "exit" and move.op.name != "remat2"):
            raise _NeedsDense(f"the {move.op.place} changes it before it is multiplied")
        moved: Any = [each.labels_from(own) for own in known]
        if moved[0] is None and index is None and _picks_a_layer(move, known[0][parent], step):
            index, table = move, known[0][parent].ravel()
            moved[0] = np.full((1,) * known[0][parent].ndim, chosen, np.int32)
        if any(labels is None for labels in moved):
            raise _NeedsDense(f"the {move.op.place} chooses among its entries as the program runs")
        for own, labels in zip(known, moved, strict=True):
            own[each] = labels
    layers, rows, columns = (own[lineage] for own in known)
    if min(layers.min(), rows.min(), columns.min()) < 0:
        raise _NeedsDense(f"it is joined to other arrays for the {step.op.place}")
    if index is not None and (layers != chosen).any():
        raise _NeedsDense(f"the {step.op.place} reads a chosen layer and a fixed one at once")
    return _Labels(layers if table is None else table, rows, columns, index)


def _picks_a_layer(step: Step, layers: np.ndarray, reader: Step) -> bool:
    """Whether it is `stack[i]`, for an `i` that the reader can see."""
    shape = step.operands[0].shape
    is_index = step.op.name == "dynamic_slice" and step.results[0].shape == (1, *shape[1:])
    is_visible = reader.scopes[: len(step.scopes)] == step.scopes
    return is_index and is_visible and layers.size == layers.shape[-len(shape)] == shape[0]


def _product(use: Use, axes: Axes, shape: Sequence[int]) -> Product:
    op = use.op
    groups, window, inputs, outputs = matrix_axes(op, use.operand)
    _check_product(use, extent(use.weight.shape, window))
    labels = _follow(use.step, use.lineage, axes)
    loops = labels.rows.ndim - use.weight.ndim
    merged = [[k] for k in range(loops)]
    merged += [[loops + k for k in own] for own in (groups, window + inputs, outputs)]

    def along(each: np.ndarray, kept: Sequence[int]) -> np.ndarray:
        """Labels that may vary only along some of `(*loops, groups, inputs, outputs)`."""
        each = merge_axes(each, (*each.shape[:loops], *use.weight.shape), merged)
        common = collapse(each, (k for k in range(each.ndim) if k not in kept))
        if common is None:
            raise _NeedsDense(f"the {op.place} does not multiply by it as one matrix")
        return common.reshape([common.shape[k] for k in kept])

    rows = np.broadcast_to(along(labels.rows, [loops + 1]), extent(use.weight.shape, inputs))
    columns = np.broadcast_to(along(labels.columns, [loops + 2]), extent(use.weight.shape, outputs))
    if not np.array_equal(np.sort(rows), np.arange(extent(shape, axes.inputs))):
        raise _NeedsDense(f"the {op.place} sums over other axes, or only some of its inputs")
    if labels.selection or not axes.stack:
        return Product(
            use, rows, columns, labels.layers if labels.selection else None, labels.selection
        )
    layers = along(labels.layers, range(loops + 1))
    if layers.shape[-1] == 1:
        return Product(use, rows, columns, layers[..., 0], None)
    if layers.size > layers.shape[-1] or not np.array_equal(
        layers.ravel(), range(extent(shape, axes.stack))
    ):
        raise _NeedsDense(f"the {op.place} multiplies by only some of its layers at once")
    return Product(use, rows, columns, None, None)


def _check_product(use: Use, window: int) -> None:
    op = use.op
    if op.name == "conv_general_dilated":
        groups = op.params["feature_group_count"] * op.params["batch_group_count"]
        if window > 1 or groups > 1 or use.operand != 1:
            raise _NeedsDense("it is the kernel of a convolution that has a window or groups")
    elif op.name != "dot_general":
        raise _NeedsDense(f"the {op.place} has no sparse form")
    if use.meets_weight and not use.meets_data:
        raise _NeedsDense(f"the {op.place} multiplies it by another weight")
    for value in (use.activation, op.outputs[0]):
        if value.dtype not in DTYPES[:3]:
            raise _NeedsDense(f"the {op.place} is in {value.dtype}")


def _layer(product: Product) -> Value:
    """The value that says which layer to multiply by."""
    if product.index is not None:
        return product.index.operands[1]
    layers = np.int32(0) if product.layers is None else product.layers
    scans = [scope for scope in product.use.step.scopes if isinstance(scope, Scan)]
    loops = [scan for scan, size in zip(scans, layers.shape, strict=False) if size > 1]
    return per_step(Value(jax.typeof(layers.squeeze()), layers.squeeze()), loops)


def _multiply(
    group: Sequence[Product], implementation: Implementation, x: Any, layer: Any, *weights: Any
) -> list[jax.Array]:
    """The results of products that share their input."""
    first = group[0]
    x = _as_rows(first.use, jnp.asarray(x))
    leading, x = x.shape[:-1], _take(x, np.argsort(first.rows))
    if first.layers is None:
        layer, stack = None, weights[0].stack
        batch = len(matrix_axes(first.use.op, first.use.operand).stack)
        x = x.reshape(*stack, *x.shape[batch:]) if stack else x
    elif first.index is not None:
        layer = jnp.asarray(first.layers)[jnp.clip(layer, 0, len(first.layers) - 1)]
    # A weight that is cut into queries, keys and values is multiplied once.
    keys = [(product.use.path, _is_frozen(product.use.lineage)) for product in group]
    distinct = {
        key: lax.stop_gradient(w) if key[1] else w for key, w in zip(keys, weights, strict=True)
    }
    results = sparse_matmuls(x, list(distinct.values()), layer=layer, implementation=implementation)
    by_key = dict(zip(distinct, results, strict=True))
    return [
        _as_result(product.use, _take(by_key[key], product.columns), leading)
        for product, key in zip(group, keys, strict=True)
    ]


def _is_frozen(lineage: Lineage) -> bool:
    return any(step.op.name == "stop_gradient" for step in lineage.steps())


def _take(x: jax.Array, positions: np.ndarray) -> jax.Array:
    start, stop = int(positions[0]), int(positions[0]) + len(positions)
    return (
        x[..., start:stop] if np.array_equal(positions, range(start, stop)) else x[..., positions]
    )


def _as_rows(use: Use, x: jax.Array) -> jax.Array:
    """A product's input with its summed axes last and flat, in a dtype as wide as the result's."""
    op = use.op
    x = x.astype(x.dtype if x.dtype == op.outputs[0].dtype else jnp.float32)
    if op.name == "dot_general":
        stack, _, inputs, others = matrix_axes(op, 1 - use.operand)
        x = x.transpose(stack + others + inputs)
        return x.reshape(*x.shape[: len(stack + others)], math.prod(x.shape[len(stack + others) :]))
    batch, features, *spatial = op.params["dimension_numbers"].lhs_spec
    x = x.transpose(batch, *spatial, features)
    edges = zip(op.params["padding"], op.params["lhs_dilation"], strict=True)
    none = 0, 0, 0
    x = lax.pad(x, jnp.zeros((), x.dtype), [none, *((*e, gaps - 1) for e, gaps in edges), none])
    return lax.slice(x, (0,) * x.ndim, x.shape, (1, *op.params["window_strides"], 1))


def _as_result(use: Use, y: jax.Array, leading: tuple[int, ...]) -> jax.Array:
    """Undoes `_as_rows`."""
    op, (result,) = use.op, use.op.outputs
    stack, _, _, outputs = matrix_axes(op, use.operand)
    y = y.reshape(*leading, *(use.weight.shape[axis] for axis in outputs)).astype(result.dtype)
    if op.name == "conv_general_dilated":
        batch, features, *spatial = op.params["dimension_numbers"].out_spec
        y = y.transpose(np.argsort([batch, *spatial, features]).tolist())
    elif use.operand == 0:
        y = jnp.moveaxis(y, range(len(leading), y.ndim), range(len(stack), len(stack + outputs)))
    sharding = result.aval.sharding
    return jax.sharding.reshard(y, sharding) if sharding.mesh.explicit_axes else y


def _looks_up_outputs(step: Step, lineage: Lineage, axes: Axes) -> bool:
    """Whether it reads rows of a table that are the weight's outputs, as for a tied head."""
    op, table = step.op, step.operands[0]
    if axes.stack or table.ndim != 2 or tuple(op.params["slice_sizes"]) != (1, table.shape[1]):
        return False
    if op.name == "gather" and op.params["dimension_numbers"].offset_dims != (
        op.outputs[0].ndim - 1,
    ):
        return False
    try:
        _, rows, columns, _ = _follow(step, lineage, axes)
    except _NeedsDense:
        return False
    whole = lineage.history()[0].value.aval.size == table.aval.size
    pairs = (columns, numbering(table.shape, [0])), (rows, numbering(table.shape, [1]))
    return whole and all(a.shape[-2:] == b.shape and (a == b).all() for a, b in pairs)


def _look_up(op: Op, lineage: Lineage, weight: SparseWeight, *indices: Any) -> list[jax.Array]:
    """Looks up the rows' numbers as the operation would, and then unpacks those rows."""
    numbers = lax.broadcasted_iota(np.int32, (weight.outputs, 1), 0)
    fills = op.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP
    (ids,) = op.bind(numbers, *indices, slice_sizes=(1, 1), **({"fill_value": -1} if fills else {}))
    rows = take_outputs(lax.stop_gradient(weight) if _is_frozen(lineage) else weight, ids[..., 0])
    rows = rows.astype(op.outputs[0].dtype)
    return [
        jnp.where(ids < 0, jnp.asarray(op.params["fill_value"], rows.dtype), rows)
        if fills
        else rows
    ]
