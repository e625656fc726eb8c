import chex
import jax
import numpy as np
import optax
import pytest

import jaxsparse as js
from jaxsparse.embedding import RowGrad, adagrad
from tests.embedding.helpers import (
    NumpyAdagrad,
    assert_close,
    assert_positive_zeros,
    make_step,
    normal,
)

TABLE = normal(16, 8)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(("columns", "row_wise"), [(8, False), (1, False), (8, True)])
def test_a_new_mask_reaches_every_row_without_recompiling(columns, row_wise):
    first, second = normal(2, 16, columns, seed=1) > 0
    mine = jax.device_put(first)
    options = {"row_wise": row_wise, "initial_accumulator_value": 0.1}
    tx = adagrad(0.1, masks={"t": mine}, **options)
    oracle = NumpyAdagrad(TABLE, 0.1, mask=first, **options)
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(make_step(tx), n=1), donate_argnums=(0, 1))
    params = {"t": jax.device_put(TABLE)}
    state, ids = tx.init(params), np.array([0, 3, 3, 1])
    for number in range(4):
        if number == 2:
            state = js.set_masks(state, {"t": second})
            oracle.keep = np.broadcast_to(second, TABLE.shape)
        values = normal(4, 8, seed=number)
        grads = jax.device_put({"t": RowGrad(ids, values)})
        with jax.transfer_guard("disallow"):
            params, state = step(params, state, grads)
        oracle.rows(ids, values)
        assert_close(params["t"], oracle.w)
        assert_close(state.accumulators["t"], oracle.h)
        assert_positive_zeros(np.asarray(params["t"])[~oracle.keep])
    np.testing.assert_array_equal(js.get_masks(state)["t"], second)
    np.testing.assert_array_equal(mine, first)  # Donation has spared it.


def test_ordinary_steps_leave_other_rows_alone():
    tx = adagrad(0.1, masks={"t": np.zeros((16, 8), bool)})
    step, grads = jax.jit(make_step(tx)), {"t": RowGrad(np.array([2]), TABLE[:1])}
    _, state = step({"t": TABLE}, tx.init({"t": TABLE}), grads)
    params, _ = step({"t": TABLE}, state, grads)
    np.testing.assert_array_equal(params["t"], TABLE * (np.arange(16) != 2)[:, None])


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("shape", [(4096, 64), (4096, 10), (4096, 1)])
def test_masks_take_one_bit_and_are_not_constants_of_the_step(shape):
    params = {"t": jax.ShapeDtypeStruct((4096, max(shape[1], 10)), np.float32)}
    tx = adagrad(0.1, masks={"t": normal(*shape) > 0})
    state = jax.eval_shape(tx.init, params)
    assert [(a.size, a.dtype) for a in jax.tree.leaves(state.masks)] == [(np.prod(shape) / 8, "u1")]
    grads = {"t": RowGrad(np.arange(2), normal(2, params["t"].shape[1]))}
    text = jax.jit(make_step(tx)).lower(params, state, grads).as_text()
    assert max(len(line) for line in text.splitlines() if "constant" in line) < 200


@pytest.mark.parametrize("extension", ["sqlite", "npz", "safetensors"])
def test_masks_from_a_store(tmp_path, extension):
    store = tmp_path / f"masks.{extension}"
    masks = {"users": TABLE > 0, "items": TABLE[:, :1] > 0}
    js.save_masks(store, masks)
    params = {"users": TABLE, "items": TABLE}
    chex.assert_trees_all_equal(js.get_masks(adagrad(0.1, masks=store).init(params)), masks)
    tx = adagrad(0.1, masks=str(store), names={"users": "items"})
    chex.assert_trees_all_equal(js.get_masks(tx.init(params)), {"users": masks["items"]})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"t": "usres"}, r"m\.db has no mask named 'usres', which was asked for 't'.*'users'"),
        ({"t": "short"}, r"m\.db for 't' has shape \(4, 8\), but the table has shape \(16, 8\)"),
        (["users"], r"m\.db for 'users' has no leaf of that path.*'t'"),
        ([], "No mask was read"),
    ],
)
def test_a_store_that_does_not_fit(tmp_path, names, message):
    js.save_masks(tmp_path / "m.db", {"users": TABLE > 0, "short": TABLE[:4] > 0}, kind="sqlite")
    with pytest.raises(ValueError, match=message):
        adagrad(0.1, masks=tmp_path / "m.db", names=names, kind="sqlite").init({"t": TABLE})


@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        ({"t": TABLE.T > 0}, ValueError, r"'t' has shape \(8, 16\).*shape \(16, 8\)"),
        ({"t": TABLE[:, 0] > 0}, ValueError, r"shape \(16,\).*or \(16, 1\)"),
        ({"t": TABLE[:1] > 0}, ValueError, r"shape \(1, 8\)"),
        ({"t": TABLE}, TypeError, "a mask is bool"),
        ({"tt": TABLE > 0}, ValueError, "'tt' has no leaf.*'t'"),
    ],
)
def test_masks_that_do_not_fit(masks, error, message):
    with pytest.raises(error, match=message):
        adagrad(0.1, masks=masks).init({"t": TABLE})


def test_one_set_of_masks_serves_the_tables_and_the_rest():
    params = {"table": TABLE, "head": {"kernel": TABLE.T}}
    masks = {"table": TABLE > 0, "head/kernel": TABLE.T < 0}
    tx = js.embedding.partition(
        "table", adagrad(0.1, masks=masks), js.sparsify(optax.sgd(0.1), masks)
    )
    state = tx.init(params)
    chex.assert_trees_all_equal(js.get_masks(state), masks)
    flipped = {path: ~mask for path, mask in masks.items()}
    grads = {"table": RowGrad(np.array([1]), TABLE[:1]), "head": {"kernel": TABLE.T}}
    params, _ = jax.jit(make_step(tx))(params, js.set_masks(state, flipped), grads)
    chex.assert_trees_all_equal({p: w != 0 for p, w in js.state_dict(params).items()}, flipped)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("apply", [js.embedding.apply_updates, optax.apply_updates])
def test_new_masks_reach_tables_of_every_width_and_their_accumulators(apply):
    params = {"wide": TABLE, "narrow": TABLE[:, :1], "vector": TABLE[:, 0]}
    masks = [{p: normal(*w.shape, seed=seed) > 0 for p, w in params.items()} for seed in (1, 2, 3)]
    options = {"initial_accumulator_value": 0.1}
    tx, ids = adagrad(0.1, masks=masks[0], **options), np.array([0, 3, 3])
    oracles = {path: NumpyAdagrad(table, 0.1, **options) for path, table in params.items()}
    grads = {path: RowGrad(ids, table[:3]) for path, table in params.items()}

    @jax.jit
    def step(params, state):
        updates, state = tx.update(grads, state, params)
        return apply(params, updates), state

    state = tx.init(params)
    for now in masks:
        params, state = step(params, state if now is masks[0] else js.set_masks(state, now))
        for path, oracle in oracles.items():
            oracle.keep = now[path]
            oracle.rows(*grads[path])
            assert_close(params[path], oracle.w)
            assert_close(state.accumulators[path], oracle.h)
