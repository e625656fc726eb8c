"""With a fixed pattern, training in sparse form equals the masked run."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxsparse as js
from tests.programs import sparse_form_step
from tests.sparse_form.helpers import (
    KEY,
    assert_close,
    assert_trains_as_masked,
    mlp,
    mlp_loss,
    normal,
    random_mask,
    train,
    trainable,
)


def by_rank(params):
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


LABELS = {"a": {"kernel": "slow", "bias": "fast"}, "b": {"kernel": "fast"}}
OPTIMIZERS = {
    "adam": optax.adam(0.01),
    "adamw": optax.adamw(0.01, weight_decay=1.0, mask=by_rank),
    "clipping": optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9)),
    "MultiSteps": optax.MultiSteps(optax.adam(0.01), 2),
    "apply_if_finite": optax.apply_if_finite(optax.adam(0.01), 3),
    "partition": optax.partition({"slow": optax.sgd(0.01), "fast": optax.lamb(0.1)}, LABELS),
}


@pytest.mark.mostly_slow(keep_every=5)
@pytest.mark.accelerator
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer(name):
    with jax.default_matmul_precision("float32"):
        assert_trains_as_masked(mlp_loss, *mlp(), optimizer=OPTIMIZERS[name], steps=4)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    "options", [{"implementation": "xla"}, {"candidates": 1.0}], ids=["xla", "candidates"]
)
@pytest.mark.parametrize("blocks", [{}, {"block": (8, 8), "per_output": True}])
def test_each_layout(blocks, options):
    assert_trains_as_masked(mlp_loss, *mlp(**blocks), **options)


def test_weights_gradients_and_state_hold_only_kept_values():
    params, masks, x = mlp()
    fast_fn, fast = trainable(mlp_loss, params, masks, x)
    grads = jax.eval_shape(jax.grad(fast_fn, allow_int=True), fast, x)
    state = js.sparsify(optax.adam(0.1)).init(fast).inner_state
    kept = sum(mask.sum() for mask in masks.values()) + 32
    for tree, copies in ((fast, 1), (grads, 1), (state, 2)):
        floats = [leaf.size for leaf in jax.tree.leaves(tree) if leaf.dtype == np.float32]
        assert sum(floats) == copies * kept
    assert js.paths(fast) == js.paths(params)
    assert js.density(fast) == pytest.approx(js.density(params))
    assert [row.pruned for row in js.summary(fast).rows] == [
        row.pruned for row in js.summary(params, masks).rows
    ]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are for CPUs")
def test_a_compiled_step_has_no_array_of_a_dense_weights_size():
    step, *args = sparse_form_step((256, 512), rows=8)
    compiled = jax.jit(step).lower(*args).compile()
    shapes = re.findall(r"\w\[([\d,]+)\]", compiled.as_text())
    largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    assert largest == round(0.1 * 256 * 512)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_layers_with_remat_and_unequal_counts(reverse, implementation):
    def loss(params, x):
        layer = jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None))
        return jnp.mean(jax.lax.scan(layer, x, params["w"], reverse=reverse)[0] ** 2)

    params, masks = {"w": normal(3, 12, 12) / 3}, {"w": random_mask((3, 12, 12), 0.3)}
    assert len(set(masks["w"].sum((1, 2)))) > 1
    _, fast = assert_trains_as_masked(
        loss, params, masks, normal(5, 12), implementation=implementation
    )
    assert fast["w"].stack == (3,)


def recurrent(params, x):
    def cell(hidden, x):
        return jnp.tanh(hidden @ params["w"] + x), None

    return jax.lax.scan(cell, x[0], x)[0].var()


def experts(params, x):
    return jnp.einsum("ebi,eio->ebo", x, params["w"]).var()


def chosen_layer(params, x):
    return (x @ params["w"][jnp.argmax(x[0, 0, :3])]).var() + (x @ params["w"][1]).var()


def tied_table(params, x):
    ids = jnp.argmax(x, -1)
    return (jnp.tanh(params["w"][ids]) @ params["w"].T).var()


def heads(params, x):
    q, k = jnp.split(jnp.einsum("tbi,hid->tbhd", x, params["w"]), 2, -1)
    return (q * k).var()


def in_a_branch(params, x):
    return jax.lax.cond(x.sum() < 1e9, lambda: (params["w"] @ x[0].T).var(), lambda: 0.0)


def custom_derivative(params, x):
    matmul = jax.custom_vjp(lambda x, w: x @ w)
    matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, 2 * r[0].T @ g))
    return matmul(x[0], params["w"]).var()


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (recurrent, (12, 12)),
        (experts, (3, 12, 8)),
        (chosen_layer, (3, 12, 8)),
        (tied_table, (20, 12)),
        (heads, (3, 12, 8)),
        (in_a_branch, (7, 12)),
        (custom_derivative, (12, 7)),
    ],
)
def test_each_use_of_a_weight(fn, shape):
    params, masks = {"w": normal(*shape) / 2}, {"w": random_mask(shape, 0.3)}
    _, fast = assert_trains_as_masked(fn, params, masks, normal(3, 5, 12))
    assert isinstance(fast["w"], js.TrainableWeight)


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Conv(8, (3, 3))(x))
        x = nn.tanh(nn.Conv(8, (1, 1))(x))
        init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        return nn.Dense(8, kernel_init=init)(x).var()


def test_a_weight_that_stays_dense_is_kept_sparse():
    x = normal(2, 4, 4, 3)
    params, masks = js.prune(ConvNet().init(KEY, x), js.Unstructured(0.75))
    optimizer = optax.adamw(0.01)
    fast_fn, fast = assert_trains_as_masked(ConvNet().apply, params, masks, x, optimizer=optimizer)
    assert isinstance(fast["params"]["Conv_0"]["kernel"], js.MaskedWeight)
    assert isinstance(fast["params"]["Conv_1"]["kernel"], js.TrainableWeight)
    assert "window" in fast_fn.report.weights["params/Conv_0/kernel"].reason


def test_by_default_a_weight_that_keeps_half_stays_dense():
    params, masks, x = mlp()
    masks["b/kernel"] = random_mask((32, 16), 0.6)
    _, fast = assert_trains_as_masked(mlp_loss, params, masks, x, only_if_faster=True)
    assert isinstance(fast["a"]["kernel"], js.TrainableWeight)
    assert isinstance(fast["b"]["kernel"], js.MaskedWeight)


def test_nnx_with_its_optimizer_and_batch_norm():
    def loss(model, x):
        return jnp.mean((model(x) - x) ** 2)

    def run(fn, model, tx):
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(fn, allow_int=True)(model, x))

        for _ in range(3):
            step(model, optimizer)
        return model

    rngs, x = nnx.Rngs(0), normal(6, 12)
    layers = nnx.Linear(12, 20, rngs=rngs), nnx.Linear(20, 12, rngs=rngs)
    model = nnx.Sequential(layers[0], nnx.BatchNorm(20, rngs=rngs), layers[1])
    model, masks = js.prune(model, js.Unstructured(0.8))
    fast_fn, fast = trainable(loss, model, masks, x)
    got, _ = js.to_dense(run(fast_fn, fast, js.sparsify(optax.sgd(0.1, 0.9))))
    wanted = run(loss, model, js.sparsify(optax.sgd(0.1, 0.9), masks))
    assert_close(nnx.state(got), nnx.state(wanted))


def test_equinox():
    eqx = pytest.importorskip("equinox")

    def loss(model, x):
        return jnp.mean((jax.vmap(model)(x) - x) ** 2)

    def run(fn, model, tx):
        @eqx.filter_jit
        def step(model, state):
            grads = eqx.filter_grad(fn)(model, x)
            updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state

        state = tx.init(eqx.filter(model, eqx.is_array))
        for _ in range(3):
            model, state = step(model, state)
        return model

    x = normal(6, 12)
    model, masks = js.prune(eqx.nn.MLP(12, 12, 20, 1, key=KEY), js.Unstructured(0.8))
    fast_fn, fast = trainable(loss, model, masks, x)
    got, _ = js.to_dense(run(fast_fn, fast, js.sparsify(optax.adam(0.01))))
    wanted = run(loss, model, js.sparsify(optax.adam(0.01), masks))
    assert_close(*(eqx.filter(each, eqx.is_array) for each in (got, wanted)))


def test_adapt_runs_another_function_on_the_trained_params():
    params, masks, x = mlp()
    fast_fn, fast = trainable(mlp_loss, params, masks, x)
    fast = train(fast_fn, fast, js.sparsify(optax.sgd(0.1)), x, steps=1)
    hidden = fast_fn.adapt(lambda params, x: x @ params["a"]["kernel"])
    assert_close(hidden(fast, x), x @ js.to_dense(fast)[0]["a"]["kernel"])
