import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training.train_state import TrainState

import jaxsparse as js
from jaxsparse.embedding import RowGrad, adagrad
from tests.embedding.helpers import (
    NumpyAdagrad,
    assert_close,
    assert_positive_zeros,
    make_step,
    normal,
    train,
)
from tests.reference import cases

TABLE = normal(11, 8)


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize(
    ("index", "dedup"), [(i, "sum") for i in range(14)] + [(i, None) for i in (10, 11, 12)]
)
@pytest.mark.accelerator
def test_matches_pytorch(index, dedup):
    case = vars(cases("adagrad")[index])
    options = {k: float(case[k]) for k in ("eps", "weight_decay", "initial_accumulator_value")}
    tx = adagrad(lambda t: case["lr"] / (1 + t * case["lr_decay"]), dedup=dedup, **options)
    grads = RowGrad(case["ids"], case["grads"]) if case["kind"] == "sparse" else case["grads"]
    weights, states = train(tx, {"w": case["weight"]}, {"w": grads})
    suffix = "" if dedup else "_sequential"
    assert_close(weights["w"], case["weights" + suffix])
    assert_close(states.accumulators["w"], case["accums" + suffix])


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize(
    ("shape", "mask_shape", "options"),
    [
        ((11, 8), (11, 8), {"initial_accumulator_value": 0.1}),
        ((11, 8), (11, 1), {"dedup": "mean", "weight_decay": 0.1}),
        ((11, 8), None, {"row_wise": True}),
        ((16, 3), (16, 3), {"row_wise": True, "dedup": "mean", "weight_decay": 0.1}),
        ((11, 8), (11, 8), {"dedup": None, "initial_accumulator_value": 0.1}),
        ((11, 2, 8), (11, 1, 1), {"row_wise": True, "dedup": None}),
        ((11, 7), (11, 7), {"dedup": None, "weight_decay": 0.1}),
        ((11, 8), None, {"row_wise": True, "dedup": None, "weight_decay": 0.1}),
        ((11,), (11,), {}),
    ],
)
def test_row_steps_match_numpy(shape, mask_shape, options):
    table = normal(*shape)
    mask = normal(*mask_shape, seed=1) > 0 if mask_shape else None
    ids = np.random.default_rng(2).integers(-2, 8, (4, 2, 3))
    ids[:, 0, 0] = 20
    values = normal(*ids.shape, *shape[1:], seed=3)
    tx = adagrad(0.1, masks=mask_shape and {"t": mask}, **options)
    params, states = train(tx, {"t": table}, {"t": RowGrad(ids, values)})
    oracle = NumpyAdagrad(table, 0.1, mask=mask, **options)
    for step in range(4):
        oracle.rows(ids[step], values[step])
        assert_close(params["t"][step], oracle.w)
        assert_close(states.accumulators["t"][step], oracle.h)
    assert states.out_of_range.tolist() == [1, 2, 3, 4]
    if mask_shape:
        assert_positive_zeros(params["t"][:, ~oracle.keep])
    if mask_shape and not options.get("row_wise"):
        assert_positive_zeros(states.accumulators["t"][:, ~oracle.keep])


@pytest.mark.parametrize(
    ("mask_shape", "options"),
    [
        (None, {"lars": 0.5, "decay": 0.9}),
        ((11, 8), {"lars": 0.0}),
        ((11, 1), {"decay": 0.9, "weight_decay": 0.1, "initial_accumulator_value": 0.1}),
    ],
)
def test_dense_steps_match_numpy(mask_shape, options):
    mask, grads = mask_shape and normal(*mask_shape, seed=1) > 0, normal(3, 11, 8, seed=2)
    tx = adagrad(0.1, masks=mask_shape and {"w": mask}, **options)
    params, states = train(tx, {"w": TABLE}, {"w": grads})
    oracle = NumpyAdagrad(TABLE, 0.1, mask=mask, **options)
    for step in range(3):
        oracle.dense(grads[step])
        assert_close(params["w"][step], oracle.w)
        assert_close(states.accumulators["w"][step], oracle.h)
    last = jax.tree.map(lambda leaf: leaf[-1], states)
    rates = jax.jit(js.embedding.effective_learning_rate, static_argnums=1)(last, "w")
    assert_close(rates[oracle.keep], oracle.effective_rate[oracle.keep])
    if mask_shape:
        assert_positive_zeros(params["w"][:, ~oracle.keep])


def test_lars_with_zero_weights_or_a_zero_gradient():
    params = {"zero": np.zeros(2, np.float32), "still": np.ones(2, np.float32)}
    grads = {"zero": np.ones((1, 2), np.float32), "still": np.zeros((1, 2), np.float32)}
    params, _ = train(adagrad(0.5, lars=0.0, eps=0.0), params, grads)
    assert params["zero"].tolist() == [[-0.5, -0.5]]
    assert params["still"].tolist() == [[1, 1]]


def test_only_the_named_rows_change():
    table = np.array([[1.0], [-0.0], [np.nan]], np.float32)
    grad = RowGrad(np.array([[0, 0]]), np.ones((1, 2, 1), np.float32))
    params, states = train(adagrad(0.1), {"t": table}, {"t": grad})
    assert_close(params["t"][0, 0], 0.9)
    assert states.accumulators["t"][0].ravel().tolist() == [4, 0, 0]
    assert params["t"][0, 1:].tobytes() == table[1:].tobytes()


@pytest.mark.parametrize("dedup", ["sum", None])
@pytest.mark.accelerator
def test_padding_and_ids_out_of_range_touch_nothing(dedup):
    ids = np.array([[-1, 3, -11, 11, 2**31 - 1, -(2**31), 0, 99]], np.int32)
    values = np.where((ids == 3)[..., None], np.ones(8, np.float32), np.nan)
    tx = adagrad(0.1, padding_id=0, dedup=dedup, weight_decay=0.5 if dedup else 0.0)
    params, states = train(tx, {"t": TABLE}, {"t": RowGrad(ids, values)})
    assert np.flatnonzero((params["t"][0] != TABLE).any(1)).tolist() == [3]
    assert np.flatnonzero(states.accumulators["t"][0].any(1)).tolist() == [3]
    assert np.isfinite(params["t"]).all()
    assert optax.tree.get(states, "out_of_range").tolist() == [3]


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    ("ids", "touched"),
    [
        (np.array([2**32 + 1, 2, 1 - 2**32]), [2]),  # As int32 these would be 1, 2, 1.
        (np.array([2**31 + 1, 2, 299], np.uint32), [2, 299]),
        (np.array([255, 2, 44], np.uint8), [2, 44, 255]),  # 300 rows do not fit this dtype.
        ([7, 7, -1], [7]),
        (np.zeros(0, int), []),
    ],
)
def test_ids_of_any_integer_type_outside_jit(ids, touched):
    params, tx = {"t": np.zeros((300, 2), np.float32)}, adagrad(0.1)
    updates, _ = tx.update({"t": RowGrad(ids, np.ones((len(ids), 2)))}, tx.init(params))
    new = js.embedding.apply_updates(params, updates)
    assert np.flatnonzero(np.asarray(new["t"]).any(1)).tolist() == touched


def test_nan_at_a_pruned_position_does_not_spread():
    mask, params = np.array([[True, False]]), dict.fromkeys("tw", np.ones((1, 2), np.float32))
    grad = np.array([[[1, np.nan]]], np.float32)
    masks = dict.fromkeys("tw", mask)
    tx = js.embedding.partition(
        "t", adagrad(0.1, masks=masks, row_wise=True), adagrad(0.1, masks=masks, lars=0.1)
    )
    params, _ = train(tx, params, {"t": RowGrad(np.zeros((1, 1), int), grad), "w": grad})
    for kept, pruned in (params["t"].ravel(), params["w"].ravel()):
        assert 0 < kept < 1
        assert pruned == 0


def test_dense_and_row_gradients_side_by_side_with_a_schedule():
    params = {"table": nn.Partitioned(TABLE, (None, None)), "kernel": TABLE.T}
    ids, values, dense = np.array([[1, 1], [1, 4]]), normal(2, 2, 8), normal(2, 8, 11)
    grads = {"table": params["table"].replace(value=RowGrad(ids, values)), "kernel": dense}
    tx = optax.chain(adagrad(optax.linear_schedule(0.4, 0.0, 4), row_wise="table"))
    params, states = train(tx, params, grads)
    table, kernel = NumpyAdagrad(TABLE, 0.4, row_wise=True), NumpyAdagrad(TABLE.T, 0.4)
    for step, rate in enumerate([0.4, 0.3]):
        table.rate = kernel.rate = rate
        table.rows(ids[step], values[step])
        kernel.dense(dense[step])
    assert_close(params["table"].value[-1], table.w)
    assert_close(params["kernel"][-1], kernel.w)
    last = jax.tree.map(lambda leaf: leaf[-1], states)
    read = jax.jit(js.embedding.effective_learning_rate, static_argnums=1)
    rates = np.asarray(read(last, "table", np.array([4, 1, -1, 11])))
    assert_close(rates[:2], 0.3 / (np.sqrt(table.h[[4, 1]]) + 1e-4))
    assert not rates[2:].any()
    with pytest.raises(ValueError, match=r"no leaf 'tabel'.*'table'"):
        js.embedding.effective_learning_rate(last, "tabel")


def test_half_precision_tables_keep_their_dtype_and_sum_in_float32():
    table = np.ones((2, 2), jnp.bfloat16)
    grad = np.ones((300, 2, 2), jnp.bfloat16)  # A bfloat16 sum would stop at 256.
    grads = {"t": RowGrad(np.tile([0, 1], (300, 1)), grad), "w": grad}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        params, states = train(adagrad(0.1), {"t": table, "w": table}, grads)
    for path in "tw":
        assert params[path].dtype == jnp.bfloat16
        assert (states.accumulators[path][-1] == 300).all()


def test_a_train_state_applies_row_updates_and_resumes_from_a_checkpoint():
    tx = adagrad(0.1, masks={"t": TABLE > 0})
    grads = {"t": RowGrad(np.array([1, 5]), normal(2, 8))}
    step = jax.jit(lambda state: state.apply_gradients(grads=grads))
    fresh = TrainState.create(apply_fn=None, params={"t": TABLE}, tx=tx).replace(step=np.int32(0))
    halfway = js.set_masks(step(fresh), {"t": TABLE > 0.5})
    resumed = step(serialization.from_bytes(fresh, serialization.to_bytes(halfway)))
    np.testing.assert_array_equal(resumed.params["t"], step(halfway).params["t"])
    np.testing.assert_array_equal(resumed.params["t"] != 0, TABLE > 0.5)


def test_under_an_nnx_optimizer():
    @nnx.jit
    def step(model, optimizer, ids):
        loss = lambda model: model(ids).sum()  # noqa: E731
        optimizer.update(model, js.embedding.value_and_grad(loss, "embedding")(model)[1])

    model = nnx.Embed(11, 8, embedding_init=lambda *_: jnp.asarray(TABLE), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, adagrad(0.5, masks={"embedding": TABLE > 0}), wrt=nnx.Param)
    step(model, optimizer, np.array([2]))
    expected = np.where(TABLE > 0, TABLE - 0.5 * (np.arange(11) == 2)[:, None], 0)
    assert_close(model.embedding[...], expected, 1e-4)
    np.testing.assert_array_equal(js.get_masks(optimizer)["embedding"], TABLE > 0)
    assert_close(js.embedding.effective_learning_rate(optimizer, "embedding")[2].min(), 0.5, 1e-4)


def test_injected_hyperparameters():
    tx = optax.inject_hyperparams(adagrad, static_args="decay")(0.5, eps=0.0)
    grad = RowGrad(np.array([[1]]), np.ones((1, 1, 8), np.float32))
    params, _ = train(tx, {"t": TABLE}, {"t": grad})
    assert_close(params["t"][0, 1], TABLE[1] - 0.5)


def test_options_may_be_concrete_arrays_inside_jit():
    number = jax.device_put(np.float32(0.5))
    state = jax.jit(lambda p: adagrad(number, weight_decay=number).init(p))({"t": TABLE})
    assert state.last_rates["t"] == 0.5


def test_tree_map_params_finds_the_accumulators_only():
    tx, params = adagrad(0.1, masks={"t": TABLE > 0}), {"t": TABLE}
    state = optax.tree_map_params(tx, lambda _: "mapped", jax.eval_shape(tx.init, params))
    assert state.accumulators == {"t": "mapped"}
    assert jax.tree.leaves(state).count("mapped") == 1


def test_a_row_grad_applied_as_an_update_is_added():
    update = RowGrad(np.array([1, -1, 1, 11]), np.ones((4, 8), np.float32))
    new = js.embedding.apply_updates({"t": TABLE, "b": 1.0}, {"t": update, "b": None})
    assert_close(new["t"], TABLE + 2 * (np.arange(11) == 1)[:, None])
    assert new["b"] == 1.0
    with pytest.raises(ValueError, match="no update for 'b'"):
        js.embedding.apply_updates({"b": 1.0}, {})
    with pytest.raises(ValueError, match="no leaf 'c'"):
        js.embedding.apply_updates({"b": 1.0}, {"b": 1.0, "c": 1.0})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": -0.1}, ValueError, "learning_rate is -0.1"),
        ({"learning_rate": "0.1"}, TypeError, "a finite number"),
        ({"eps": float("nan")}, ValueError, "eps is nan"),
        ({"decay": 1.5}, ValueError, "from 0 to 1"),
        ({"lars": -1}, ValueError, "lars is -1"),
        ({"lars": True}, TypeError, "lars is True"),
        ({"lars": 0.1, "weight_decay": 0.1}, ValueError, "do not combine"),
        ({"initial_accumulator_value": -1}, ValueError, "initial_accumulator_value is -1"),
        ({"dedup": "max"}, ValueError, "dedup is 'max'"),
        ({"padding_id": 0.0}, TypeError, "padding_id is 0.0"),
        ({"row_wise": 1}, TypeError, "not a selector"),
        ({"masks": TABLE > 0}, TypeError, "flat dict"),
        ({"names": {"t": "u"}}, ValueError, "not the path of one"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        adagrad(**{"learning_rate": 0.1} | options)


ROWS = RowGrad(np.array([0, 1]), TABLE[:2])


@pytest.mark.parametrize(
    ("options", "grads", "error", "message"),
    [
        ({"decay": 0.9}, {"t": ROWS}, ValueError, "decay must be 1 for 't'"),
        ({"lars": 0.1}, {"t": ROWS}, ValueError, "lars does not apply to 't'"),
        ({"row_wise": True}, {"t": TABLE}, ValueError, "'t' has a dense gradient"),
        ({"row_wise": "table"}, {"t": ROWS}, ValueError, "row_wise='table' matches no leaf"),
        ({}, {"t": TABLE[:1]}, ValueError, r"shape \(1, 8\).*shape \(11, 8\)"),
        ({}, {"t": ROWS._replace(values=TABLE[:2, :1])}, ValueError, r"\(2, 1\).*\(2, 8\)"),
        ({}, {"t": ROWS._replace(ids=np.ones(2))}, TypeError, "ids are integers"),
        ({}, {}, ValueError, "have no leaf 't'"),
        ({}, {"t": ROWS, "u": ROWS}, ValueError, "have a leaf 'u'"),
    ],
)
def test_gradients_that_do_not_fit(options, grads, error, message):
    tx, params = adagrad(0.1, **options), {"t": TABLE}
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: tx.update(grads, tx.init(params), params))


@pytest.mark.parametrize("options", [{"masks": {"t": TABLE > 0}}, {"weight_decay": 1}, {"lars": 1}])
def test_update_without_the_params_that_it_needs(options):
    tx = adagrad(0.1, **options)
    with pytest.raises(ValueError, match="needs the params"):
        jax.eval_shape(lambda: tx.update({"t": TABLE}, tx.init({"t": TABLE})))


@pytest.mark.parametrize(
    "links",
    [
        (adagrad(0.1), optax.scale(0.5)),
        (adagrad(0.1), optax.scale(2)),
        (adagrad(0.1), optax.scale_by_schedule(lambda _: 0.5)),  # It keeps each leaf's dtype.
        (optax.clip(1.0), adagrad(0.1)),
    ],
)
def test_a_transformation_that_would_change_the_ids_is_caught(links):
    tx, params = optax.chain(*links), {"t": TABLE}
    with pytest.raises(TypeError, match="ordinary optax transformations"):
        jax.eval_shape(lambda: make_step(tx)(params, tx.init(params), {"t": ROWS}))


def test_partition_refuses_a_row_grad_for_the_ordinary_optimizer():
    tx, params = js.embedding.partition("t", adagrad(0.1), optax.sgd(0.1)), {"t": TABLE, "u": TABLE}
    with pytest.raises(ValueError, match="gradient of 'u' is a RowGrad"):
        jax.eval_shape(lambda: tx.update({"t": ROWS, "u": ROWS}, tx.init(params), params))
    with pytest.raises(ValueError, match="tables='t' matches no leaf"):
        tx.init({"u": TABLE})
