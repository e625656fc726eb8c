import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxsparse as js
from jaxsparse.embedding import RowGrad, adagrad, lookup, value_and_grad
from tests.embedding.helpers import assert_close, make_step, normal

TABLE = normal(7, 3)
IDS = np.array([[[1, 4], [4, 0]], [[6, 1], [1, 2]]])


def densify(grad, like):
    """The dense gradient of the rows that a step would train."""
    ids, dense = np.asarray(grad.ids), np.zeros_like(like)
    inside = (ids >= 0) & (ids < len(like))
    np.add.at(dense, ids[inside], np.asarray(grad.values)[inside])
    return dense


def linen(table, ids, **options):
    return nn.Embed(*table.shape, **options).apply({"params": {"embedding": table}}, ids)


def haiku(table, ids):
    model = hk.transform(lambda ids: hk.Embed(*table.shape)(ids))
    return model.apply({"embed": {"embeddings": table}}, None, ids)


def equinox(table, ids):
    return jax.vmap(eqx.nn.Embedding(weight=table))(ids.ravel()).reshape(*ids.shape, -1)


READERS = {
    "index": lambda table, ids: table[ids],
    "take": lambda table, ids: jnp.take(table, ids, axis=0),
    "lookup": lookup,
    "jit": jax.jit(lambda table, ids: table[ids, :]),
    "linen": linen,
    "half": lambda table, ids: linen(table, ids, dtype=jnp.bfloat16).astype(jnp.float32),
    "haiku": haiku,
    "equinox": equinox,
    "vmap": lambda table, ids: jax.vmap(lambda i: table[i], 1, 1)(ids[None])[0],
}
OTHER_READERS = {
    "twice": lambda table, ids: table[ids[0]] * table[ids[1]],
    "scalar": lambda table, ids: table[ids[0, 0, 0]] * table[5],
    "slices": lambda table, ids: table[1:6:2] * jax.lax.dynamic_slice_in_dim(table, ids.max(), 3),
    "stopped": lambda table, ids: table[ids] @ jax.lax.stop_gradient(table).T,
    "unused": lambda table, ids: jnp.ones(2),
    "hashed": lambda table, ids: table[(ids - 20) % len(table)],
}


def loss_with(reader):
    return lambda params, ids: jnp.sin(reader(params["table"], ids) * params["gain"]).sum()


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("name", READERS | OTHER_READERS)
def test_equals_the_dense_gradient(name):
    loss = loss_with((READERS | OTHER_READERS)[name])
    both = jax.jit(lambda *a: (value_and_grad(loss, "table")(*a), jax.value_and_grad(loss)(*a)))
    (value, grads), (expected, dense) = both({"table": TABLE, "gain": 0.7}, IDS)
    assert_close(value, expected)
    assert_close(grads["gain"], dense["gain"])
    assert_close(densify(grads["table"], TABLE), dense["table"], 2e-2 if name == "half" else 1e-5)


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize("name", READERS)
def test_a_negative_id_stays_negative_and_trains_no_row(name):
    ids = np.array([2, -1, 7])
    gradient = value_and_grad(lambda table, ids: READERS[name](table["t"], ids).sum(), "t")
    assert jax.jit(gradient)({"t": TABLE}, ids)[1]["t"].ids.tolist() == ids.tolist()


def test_padding_in_numpy_ids_trains_no_row_either():
    gradient = value_and_grad(
        lambda p, batch, last: (p["t"][batch["ids"]] * p["t"][last]).sum(), "t"
    )
    run = jax.jit(lambda p: gradient(p, {"ids": np.array([2, -1])}, last=np.int64(-1)))
    assert run({"t": TABLE})[1]["t"].ids.tolist() == [2, -1, -1]


@pytest.mark.parametrize("name", ["index", "take", "lookup"])
def test_a_64_bit_id_does_not_wrap_round_to_a_row(name):
    gradient = value_and_grad(lambda table, ids: READERS[name](table["t"], ids).sum(), "t")
    with jax.enable_x64():
        _, grads = jax.jit(gradient)({"t": TABLE}, np.array([2, 2**32 + 1, 1 - 2**32]))
    inside, above, below = grads["t"].ids.tolist()
    assert inside == 2
    assert above >= len(TABLE)
    assert below < 0


def test_lookup_reads_zeros_for_padding_and_ids_out_of_range():
    ids = np.array([[2, -1], [7, 0]])
    gradient = value_and_grad(lambda p: lookup(p["t"], ids, padding_id=0).sum(), "t")
    value, grads = gradient({"t": TABLE})
    assert_close(value, TABLE[2].sum())
    assert grads["t"].ids.tolist() == [2, -1, 7, -1]


def test_lookup_takes_a_variable_and_the_largest_id_as_padding():
    ids = np.array([1, 2**32 - 1], np.uint32)
    rows = lookup(nnx.Param(jnp.asarray(TABLE)), ids, padding_id=2**32 - 1)
    np.testing.assert_array_equal(rows, [TABLE[1], np.zeros(3)])
    assert jax.eval_shape(lambda: lookup(TABLE, [])).shape == (0, 3)
    with pytest.raises(TypeError, match="one integer id"):
        lookup(TABLE, ids, padding_id=np.array([0, 1]))


def test_what_the_loss_changes_in_an_nnx_module_is_kept():
    @jax.jit
    def run(table):
        rngs = nnx.Rngs(0)
        embed = nnx.Embed(7, 3, embedding_init=lambda *_: table, rngs=rngs)
        norm, dropout = nnx.BatchNorm(3, momentum=0.0, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        value_and_grad(lambda m: m(IDS).sum(), "embedding")(nnx.Sequential(embed, norm, dropout))
        return norm.mean[...], dropout.rngs.count[...]

    mean, draws = run(TABLE)
    assert_close(mean, TABLE[IDS.ravel()].mean(0))
    assert draws == 1


def test_prints_and_callbacks_in_the_loss_run_once():
    seen = []

    def loss(params):
        total = params["t"][IDS].sum()
        jax.debug.callback(seen.append, total)
        return total

    jax.jit(value_and_grad(loss, "t"))({"t": TABLE})
    jax.effects_barrier()
    assert len(seen) == 1
    assert_close(seen[0], TABLE[IDS].sum())


def test_has_aux_needs_a_pair():
    with pytest.raises(TypeError, match=r"returns \(loss, aux\)"):
        value_and_grad(lambda p: p["t"][IDS].sum(), "t", has_aux=True)({"t": TABLE})


class Recommender(nn.Module):
    @nn.compact
    def __call__(self, users, history):
        items = nn.Embed(9, 3, name="items")(history).mean(-2)
        return nn.Dense(1)(nn.Embed(7, 3, name="users")(users) * items)


def test_several_tables_and_the_rest_under_adam_in_one_step():
    batch = {"users": np.array([0, 3, 3]), "history": np.array([[1, 8], [1, 1], [2, 5]])}
    shapes = jax.eval_shape(Recommender().init, jax.random.key(0), **batch)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape), shapes)

    def loss(params, target, *, label):
        scores = Recommender().apply(params, **batch)
        return ((scores - target) ** 2).mean(), {label: scores}

    def run(gradient, tx):
        def step(carry, _):
            result, grads = gradient(carry[0], 1.0, label="scores")
            return make_step(tx)(*carry, grads), result

        (final, _), results = jax.lax.scan(step, (params, tx.init(params)), length=3)
        return final, results

    options = {"initial_accumulator_value": 0.1, "eps": 0.0}
    ours = js.embedding.partition("embedding", adagrad(0.1, **options), optax.adam(0.1))
    optimizers = {True: optax.adagrad(0.1, **options), False: optax.adam(0.1)}
    theirs = optax.partition(optimizers, js.select("embedding"))
    got = jax.jit(lambda: run(value_and_grad(loss, "embedding", has_aux=True), ours))()
    expected = jax.jit(lambda: run(jax.value_and_grad(loss, has_aux=True), theirs))()
    chex.assert_trees_all_close(got, expected, atol=1e-5)


def test_an_equinox_model_with_leaves_that_are_not_weights():
    model = {"embed": eqx.nn.Embedding(weight=TABLE), "act": jnp.tanh, "count": np.arange(2)}
    gradient = value_and_grad(lambda m: m["act"](m["embed"](jnp.int32(4))).sum(), "embed")

    @eqx.filter_jit
    def step(model):
        tx = adagrad(0.5, eps=0.0)
        return make_step(tx)(model, tx.init(model), gradient(model)[1])[0]

    new = step(model)
    assert new["act"] is jnp.tanh
    assert_close(new["embed"].weight, TABLE - 0.5 * (np.arange(7) == 4)[:, None])


def test_an_ensemble_under_vmap():
    gradient = value_and_grad(lambda p, ids: (p["t"][ids] ** 2).sum() / 2, "t")
    _, grads = jax.jit(jax.vmap(gradient))({"t": np.stack([TABLE, -TABLE])}, IDS[0])
    chex.assert_trees_all_close(
        grads["t"], RowGrad(IDS[0], np.stack([TABLE[[1, 4]], -TABLE[[4, 0]]]))
    )


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t[IDS] @ t.T, r"'t' is used by `transpose` at .*test_gradients\.py"),
        (lambda t: (2 * t)[IDS], "used by `mul`"),
        (lambda t: t[IDS, 0], "not a lookup of whole rows"),
        (lambda t: t[:, IDS % 3], "not a lookup of whole rows"),
        (lambda t: jax.lax.map(lambda i: t[i], IDS), "passed into a `scan`"),
    ],
)
def test_other_uses_of_a_table_are_refused(use, message):
    with pytest.raises(ValueError, match=message):
        value_and_grad(lambda p: use(p["t"]).sum(), "t")({"t": TABLE})


@pytest.mark.parametrize(
    ("tables", "message"), [("tabel", r"matches no leaf.*'table'"), ("**", "selects 'gain'")]
)
def test_bad_selectors(tables, message):
    with pytest.raises(ValueError, match=message):
        value_and_grad(loss_with(lookup), tables)({"table": TABLE, "gain": np.float32(1)}, IDS)
