"""What the compiled step does with a large table: it never copies it, and never gathers it."""

import contextlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from jaxsparse.embedding import adagrad, lookup, value_and_grad
from tests.embedding.helpers import NumpyAdagrad, assert_close, make_step, normal

ROWS = 2**16


def whole_step(tx, loss):
    def step(params, state, ids):
        value, grads = value_and_grad(loss, "**")(params, ids)
        return *make_step(tx)(params, state, grads), value

    return jax.jit(step, donate_argnums=(0, 1))


def squares(params, ids):
    return (lookup(params["t"], ids) ** 2).sum() / 2


def product(params, ids):
    """Neither table's gradient depends on its own rows, so nothing orders its read and write."""
    return (params["t"][ids] * params["u"][ids + 1]).sum()


def in_half_precision(params, ids):
    layer = nn.Embed(*params["t"].shape, dtype=jnp.bfloat16)
    rows = [layer.apply({"params": {"embedding": params["t"]}}, i) for i in (ids, ids + 1)]
    return jnp.tanh(rows[0] * rows[1]).astype(jnp.float32).sum()


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize(
    ("loss", "mask_columns", "options"),
    [
        (squares, None, {}),
        (squares, 16, {"weight_decay": 0.1}),
        (squares, 1, {"row_wise": True, "dedup": "mean"}),
        (squares, 1, {"dedup": None}),
        (squares, 16, {"dedup": None, "weight_decay": 0.1}),
        (product, None, {}),
        (product, 16, {}),
        (in_half_precision, 16, {}),
    ],
)
def test_scratch_memory_does_not_follow_the_table(loss, mask_columns, options):
    masks = mask_columns and {"t": np.ones((ROWS, mask_columns), bool)}
    tx, table = adagrad(0.1, masks=masks, **options), jax.ShapeDtypeStruct((ROWS, 16), np.float32)
    params = dict.fromkeys("tu" if loss is product else "t", table)
    step = whole_step(tx, loss).lower(params, jax.eval_shape(tx.init, params), np.arange(4))
    compiled = step.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS / 8
    assert not re.search(rf"\[({ROWS}|{ROWS // 8}),\d+\]\S* copy\(", compiled.as_text())


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only the CPU compiler widens.")
def test_a_bfloat16_table_is_written_in_place_or_there_is_a_warning():
    tx, params = adagrad(0.1), {"t": jax.ShapeDtypeStruct((ROWS, 64), jnp.bfloat16)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step = whole_step(tx, squares).lower(params, jax.eval_shape(tx.init, params), np.arange(4))
    widened = step.compile().memory_analysis().temp_size_in_bytes > ROWS
    assert ["whole bfloat16 table" in str(each.message) for each in caught] == [True] * widened


def largest_collective(text):
    """The most elements that the compiled program sends between devices at once."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{kinds})(?:-start)?\(", text)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max(np.prod([int(size) for size in shape.split(",")]) for shape in shapes)


def indexed(params, ids):
    return (params["t"][ids] ** 2).sum() / 2


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    ("kind", "loss", "mask_columns", "row_wise", "jit_init"),
    [
        (AxisType.Auto, squares, 8, False, False),
        (AxisType.Auto, indexed, 1, True, True),
        (AxisType.Explicit, squares, 8, False, True),
        (AxisType.Explicit, squares, 1, True, False),
    ],
)
def test_a_table_sharded_by_row(kind, loss, mask_columns, row_wise, jit_init):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    by_row = NamedSharding(mesh, P("x"))
    table, (first, second) = normal(1024, 8), normal(2, 1024, mask_columns, seed=1) > 0
    ids = np.array([0, 1023, 255, 256, 256, 700, 3, 3])
    params, batch = jax.device_put(({"t": table}, ids), by_row)
    tx = adagrad(0.1, masks={"t": first}, row_wise=row_wise)
    oracle = NumpyAdagrad(table, 0.1, mask=first, row_wise=row_wise)
    with jax.set_mesh(mesh) if jit_init else contextlib.nullcontext():
        state = (jax.jit(tx.init) if jit_init else tx.init)(params)
    step = whole_step(tx, loss).lower(params, state, batch).compile()
    if not jit_init:  # Else the second step of a plain `jit` would compile again.
        assert all(leaf.sharding.mesh == mesh for leaf in jax.tree.leaves(state))
    assert largest_collective(step.as_text()) <= ids.size * 8
    for _ in range(2):
        for array in (params["t"], state.accumulators["t"], state.masks["t"].bits):
            assert array.sharding.is_equivalent_to(by_row, 2)
        params, state, _ = step(params, state, batch)
        oracle.rows(ids, oracle.w[ids])
        assert_close(params["t"], oracle.w)
        assert_close(state.accumulators["t"], oracle.h)
        state = js.set_masks(state, {"t": second})
        oracle.keep = np.broadcast_to(second, table.shape)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_dense_leaves_and_rows_that_split_a_byte(kind):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(kind,))
    table, ids = normal(12, 3), np.array([11, -1, 12, 0])
    masks = {"t": table[:, :1] > 0, "w": table > 0}
    tx = js.embedding.partition("**", adagrad(0.1, masks=masks), optax.identity())
    with jax.set_mesh(mesh):
        params = jax.device_put({"t": table, "w": table}, P("x"))
        grads = jax.device_put({"t": js.embedding.RowGrad(ids, table[:4]), "w": table}, P("x"))
        params, _ = jax.jit(make_step(tx))(params, tx.init(params), grads)
    rows, dense = (NumpyAdagrad(table, 0.1, mask=masks[path]) for path in "tw")
    rows.rows(ids, table[:4])
    dense.dense(table)
    for path, oracle in (("t", rows), ("w", dense)):
        assert_close(params[path], oracle.w)
        assert params[path].sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)


def test_row_gradients_of_a_sharded_table_outside_jit():
    table, ids = normal(8, 2), np.array([7, 0])
    by_row = NamedSharding(jax.make_mesh((4,), ("x",)), P("x"))
    _, grads = value_and_grad(squares, "t")({"t": jax.device_put(table, by_row)}, ids)
    np.testing.assert_array_equal(grads["t"].values, table[ids])


def test_row_gradients_are_local_inside_shard_map():
    table, ids = normal(8, 2), np.array([7, 0, 0, 3])
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    gradient = jax.shard_map(
        lambda *args: value_and_grad(indexed, "t")(*args)[1]["t"],
        mesh=mesh,
        in_specs=(P(), P("x")),
        out_specs=P("x"),
    )
    np.testing.assert_array_equal(jax.jit(gradient)({"t": table}, ids).values, table[ids])
