"""A loss and its gradients, with `RowGrad`s for the tables, from ordinary lookup code."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.dtypes import is_floating
from jaxsparse.core.nnx_state import Updated, holds_variables, with_updates
from jaxsparse.core.paths import PyTree, map_leaves
from jaxsparse.core.selectors import Selector, match, selected_paths
from jaxsparse.core.sharding import is_traced, on_mesh, replicated
from jaxsparse.embedding.lookups import find_lookups
from jaxsparse.embedding.rows import RowGrad, as_ids
from jaxsparse.ir.compat import is_ref
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.lookups import Lookup
from jaxsparse.ir.program import Program, Value, read
from jaxsparse.ir.trace import Traced, trace


def value_and_grad(
    fn: Callable[..., Any], tables: Selector, *, has_aux: bool = False
) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad` that gives each table a `RowGrad`, and never builds its dense gradient.

    `fn` reads its tables as usual: `table[ids]`, `jnp.take`, `js.embedding.lookup`, or the
    embedding layer of Flax, Equinox or Haiku, any number of times. Its value is not changed. Any
    other use of a table, such as a tied output layer, is an error. What `fn` changes in NNX
    objects, such as batch statistics or an `Rngs` argument, is kept, as by `nnx.value_and_grad`.

    Args:
        fn: `fn(params, *args, **kwargs)`, which returns a scalar loss.
        tables: Selects the tables among the params.
        has_aux: Whether `fn` returns `(loss, aux)`.

    Returns:
        A function of the same arguments that returns `fn`'s result and the gradients. Those of
        the tables have flat ids. Leaves that are not floating-point arrays get None.

    Example:
        >>> def loss(params, ids):
        ...     return (params["table"][ids] ** 2).sum()
        >>> params = {"table": jnp.array([[1.0], [2.0], [3.0]])}
        >>> value, grads = js.embedding.value_and_grad(loss, "table")(params, jnp.array([2, 0]))
        >>> float(value), grads["table"].ids.tolist(), grads["table"].values.tolist()
        (10.0, [2, 0], [[6.0], [2.0]])
    """
    is_table = match(tables)

    @functools.wraps(fn)
    def with_gradients(params: PyTree, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        args, kwargs = (
            tuple(map(_keep_padding, args)),
            {k: _keep_padding(kwargs[k]) for k in kwargs},
        )

        # Other arguments are closed over, so that Python control flow can read them.
        stateful = {k: v for k, v in (*enumerate(args), *kwargs.items()) if holds_variables(v)}
        names, states = list(stateful), list(stateful.values())

        def with_states(params: PyTree, *states: Any) -> Any:
            given = dict(zip(names, states, strict=True))
            positional = (given.get(k, value) for k, value in enumerate(args))
            return fn(params, *positional, **{k: given.get(k, kwargs[k]) for k in kwargs})

        def call(params: PyTree, *states: Any) -> tuple[Any, Updated]:
            updated = with_updates(with_states, may_add=True)(params, *states)
            return _loss_in(updated.result, has_aux), updated

        traced = trace(call, params, *states, inline={"jit"}, keep_effects=True)
        inputs = _table_inputs(traced, selected_paths(params, is_table, "tables"))
        arrays, run = traced.arrays(params, *states), functools.partial(_run, traced, inputs)
        # Outside `jit`, an operation on the ids alone would not find the devices of the mesh.
        compiled = on_mesh(arrays) and not is_traced(arrays)
        updated, grads = (jax.jit(run) if compiled else run)(arrays)
        updated.write(params, states)
        return updated.result, map_leaves(lambda path, _: grads.get(path), params)

    return with_gradients


def _keep_padding(argument: Any) -> Any:
    """Makes JAX arrays of NumPy ids with padding, whose -1 indexing would wrap before tracing."""

    def is_padded(leaf: Any) -> bool:
        if not (isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind == "i"):
            return False
        return bool(np.less(leaf, 0).any() and (leaf.astype(np.int32) == leaf).all())

    if not any(map(is_padded, jax.tree.leaves(argument))):
        return argument
    return jax.tree.map(lambda leaf: jax.device_put(leaf) if is_padded(leaf) else leaf, argument)


def _loss_in(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True the function returns (loss, aux), not {result!r}.")
    return result[0] if has_aux else result


def _run(
    traced: Traced, tables: Mapping[str, Value], arrays: Sequence[Any]
) -> tuple[Any, dict[str, Any]]:
    """What the traced function returns beside its loss, and the gradients by path."""
    lookups = find_lookups(traced.program, tables)
    known = _run_lookups(traced.program, arrays, lookups)
    result, grads, row_grads = _differentiate(traced, known, tables, lookups)
    for path, table in tables.items():
        found = [(each, row_grads[each]) for each in lookups if each.path == path]
        grads[path] = _collect(traced.program, known, found, known[table])
    return result, grads


def _table_inputs(traced: Traced, paths: Sequence[str]) -> dict[str, Value]:
    for path in paths:
        value = traced.params.get(path)
        if value is None or not value.ndim or not is_floating(value.dtype):
            raise ValueError(
                f"`tables` selects {path!r}, which is not a floating-point array with rows. "
                "Narrow the selector."
            )
    return {path: traced.params[path] for path in paths}


def _run_lookups(
    program: Program, arrays: Sequence[Any], lookups: Sequence[Lookup]
) -> dict[Value, Any]:
    """The inputs, the looked-up rows, and only what is computed on the way to them."""
    by_op = {each.op: each for each in lookups}
    needed, ops = {op.outputs[0] for op in by_op}, []
    for op in reversed(program.ops):
        if needed.intersection(op.outputs):
            needed.update(by_op[op].operands(program) if op in by_op else op.inputs)
            ops.append(op)
    known = dict(zip(program.inputs, arrays, strict=True))
    for op in reversed(ops):
        if any(is_ref(value.aval) for value in op.inputs):
            raise ValueError(
                f"The ids of a lookup depend on a mutable array, read at {op.source}. Compute the "
                "ids outside the loss function, and pass them in."
            )
        if op in by_op:
            known[op.outputs[0]] = by_op[op].rows(program, known)
        else:
            known.update(zip(op.outputs, op.bind(*read(known, op.inputs)), strict=True))
    return known


def _differentiate(
    traced: Traced,
    known: Mapping[Value, Any],
    tables: Mapping[str, Value],
    lookups: Sequence[Lookup],
) -> tuple[Any, dict[str, Any], dict[Lookup, jax.Array]]:
    """Treats the looked-up rows as inputs. Returns the result, and the two kinds of gradient."""
    program, cut = traced.program, {each.op for each in lookups}
    rows = [each.op.outputs[0] for each in lookups]
    dense = {p: v for p, v in traced.params.items() if p not in tables and is_floating(v.dtype)}
    ops = tuple(op for op in program.ops if op not in cut)
    rest = Program((*program.inputs, *rows), ops, program.outputs)
    rest = drop_dead_code(rest, keep_effects=True)
    varied = [*dense.values(), *rows]

    def loss(arrays: list[Any]) -> Any:
        given = {**known, **dict(zip(varied, arrays, strict=True))}
        return traced.result.fill(rest.run(*read(given, rest.inputs)))

    grads, result = jax.grad(loss, has_aux=True)(read(known, varied))
    by_path = dict(zip(dense, grads, strict=False))
    return result, by_path, dict(zip(lookups, grads[len(dense) :], strict=True))


def _collect(
    program: Program,
    known: Mapping[Value, Any],
    found: Sequence[tuple[Lookup, jax.Array]],
    table: jax.Array,
) -> RowGrad:
    """Joins the gradients of a table's lookups, of which there may be none."""
    row = table.shape[1:]
    if not found:
        return RowGrad(jnp.zeros(0, jnp.int32), jnp.zeros((0, *row), table.dtype))
    parts = []
    for lookup, grad in found:
        ids = replicated(as_ids(lookup.ids(program, known), "The ids"), table)
        ids = (ids if lookup.id_column is None else ids[..., lookup.id_column]).ravel()
        values = _after(replicated(known[lookup.op.outputs[0]], table), replicated(grad, table))
        parts.append(RowGrad(ids, values.reshape(len(ids), *row).astype(table.dtype)))
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)


def _after(rows: jax.Array, grad: jax.Array) -> jax.Array:
    """`grad`, made to wait for `rows` by a condition that never holds.

    In a dot product of two tables, neither gradient depends on its own rows. XLA then cannot tell
    that a table is read before it is written, and copies all of it at every step.
    """
    return jnp.where(rows > jnp.inf, 0, grad)
