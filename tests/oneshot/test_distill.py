import itertools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js

RNG = np.random.default_rng(0)
DENSE = {
    "up": {"kernel": RNG.normal(size=(8, 16)).astype("f") / 2, "bias": np.zeros(16, "f")},
    "down": {"kernel": RNG.normal(size=(16, 8)).astype("f") / 4},
}
BATCHES = list(RNG.normal(size=(4, 2, 16, 8)).astype("f"))
PRUNED, MASKS = js.prune(DENSE, js.NM(2, 4))
FROZEN = optax.sgd(0.0)


def mlp(params, x, xp=jnp):
    hidden = xp.tanh(x @ params["up"]["kernel"] + params["up"]["bias"][None, None])
    return x + hidden @ params["down"]["kernel"]


def distill(params=PRUNED, batches=BATCHES, **options):
    return js.distill(mlp, params, batches, **{"teacher": (mlp, DENSE), "masks": MASKS} | options)


def outputs(x, params=PRUNED):
    return (mlp(jax.tree.map(np.asarray, each), x, np) for each in (params, DENSE))


def kl(x, params=PRUNED):
    student, teacher = (scipy.special.softmax(each, -1) for each in outputs(x, params))
    return scipy.special.rel_entr(teacher, student).sum(-1)


def assert_exact_zeros(params):
    for path, mask in MASKS.items():
        pruned = np.asarray(js.state_dict(params)[path], "f")[~np.asarray(mask)]
        assert not pruned.view(np.uint32).any()


def test_the_defaults_recover_on_unseen_data_and_keep_the_zeros():
    before = jax.tree.map(np.array, PRUNED)
    result = distill(steps=150)
    unseen = np.random.default_rng(1).normal(size=(4, 64, 8))
    assert kl(unseen, result.params).mean() < 0.8 * kl(unseen).mean()
    assert_exact_zeros(result.params)
    assert result.losses.shape == (150,)
    jax.tree.map(np.testing.assert_array_equal, PRUNED, before)


def test_the_losses_are_those_of_their_formulas_and_batches_are_used_again():
    losses = distill(steps=6, optimizer=FROZEN).losses
    np.testing.assert_allclose(losses, [kl(x).mean() for x in [*BATCHES, *BATCHES[:2]]], rtol=1e-4)
    losses = distill(batches=itertools.cycle(BATCHES), steps=1, optimizer=FROZEN, loss="mse").losses
    student, teacher = outputs(BATCHES[0])
    np.testing.assert_allclose(
        losses, [np.mean((student - teacher) ** 2) / np.mean(teacher**2)], 1e-4
    )


@pytest.mark.parametrize("activations", [0, 2])
def test_a_step_follows_the_gradient_with_the_residual_stream(activations):
    x, target = BATCHES[0], mlp(DENSE, BATCHES[0], np)

    def objective(kernel):
        output = mlp({**PRUNED, "down": {"kernel": kernel}}, x)
        sizes = np.sum(target**2, -1)
        stream = jnp.mean(jnp.sum((output - target) ** 2, -1) / (sizes + 1e-3 * sizes.mean()))
        return jnp.abs(output - target).mean() + activations * stream

    result = distill(
        batches=[x],
        optimizer=optax.sgd(0.1),
        loss=lambda student, teacher, batch: jnp.abs(student - teacher).mean(),
        where="down",
        activations=activations,
    )
    old = PRUNED["down"]["kernel"]
    expected = (old - 0.1 * jax.jit(jax.grad(objective))(old)) * MASKS["down/kernel"]
    np.testing.assert_allclose(result.params["down"]["kernel"], expected, atol=1e-6)
    np.testing.assert_array_equal(result.params["up"]["kernel"], PRUNED["up"]["kernel"])


@pytest.mark.parametrize("as_dict", [False, True])
def test_padding_adds_no_loss_and_no_gradient(as_dict):
    def run(x, valid):
        def fn(params, batch):
            return mlp(params, batch["x"])

        options = {"masks": MASKS, "optimizer": optax.sgd(0.1), "valid": valid}
        return js.distill(fn, PRUNED, [{"x": x}], teacher=(fn, DENSE), **options)

    x, real = BATCHES[0].copy(), np.broadcast_to(np.arange(16) < 5, (2, 16))
    x[:, 5:] = 100
    padded = run(x, lambda batch: {"x": real} if as_dict else real)
    np.testing.assert_allclose(padded.losses, [kl(x[:, :5]).mean()], rtol=1e-4)
    if not as_dict:
        plain = run(x[:, :5], None).params["down"]["kernel"]
        np.testing.assert_allclose(padded.params["down"]["kernel"], plain, atol=1e-4)


def test_mixed_precision_rounds_the_products_inside_a_scan_too():
    def fn(params, x):
        return jax.lax.map(lambda rows: mlp(params, rows[None])[0], x)

    def step(mixed):
        options = {"masks": MASKS, "optimizer": optax.sgd(0.1), "mixed_precision": mixed}
        result = js.distill(fn, PRUNED, BATCHES[:1], teacher=(fn, DENSE), **options)
        return result.params["up"]["kernel"] - PRUNED["up"]["kernel"]

    exact = step(False)
    assert 1e-4 < np.linalg.norm(step(True) - exact) / np.linalg.norm(exact) < 3e-2


def test_masked_logits_give_a_finite_loss():
    def fn(params, x):
        return jnp.where(np.arange(8)[None, None] < 6, mlp(params, x), -jnp.inf)

    result = js.distill(fn, PRUNED, BATCHES[:1], teacher=(fn, DENSE), masks=MASKS)
    student, teacher = (scipy.special.softmax(each[..., :6], -1) for each in outputs(BATCHES[0]))
    expected = scipy.special.rel_entr(teacher, student).sum(-1).mean()
    np.testing.assert_allclose(result.losses, [expected], rtol=1e-4)


def test_a_batch_with_nan_loses_no_weights():
    with pytest.warns(RuntimeWarning, match="not finite in 10 of 50 steps"):
        result = distill(batches=[*BATCHES, BATCHES[0] * np.nan], steps=50)
    assert np.isnan(result.losses).sum() == 10
    assert kl(BATCHES[1], result.params).mean() < kl(BATCHES[1]).mean()
    assert_exact_zeros(result.params)


@pytest.mark.parametrize("steps", [1, 100])
def test_an_optimizer_that_diverges_loses_no_weights(steps):
    with pytest.warns(RuntimeWarning, match="not finite"):
        result = distill(steps=steps, optimizer=optax.sgd(1e30))
    jax.tree.map(np.testing.assert_array_equal, result.params, PRUNED)
    assert len(result.losses) <= 20


def test_a_loss_that_rose_is_reported():
    with pytest.warns(RuntimeWarning, match="raised the loss"):
        distill(steps=2, optimizer=optax.sgd(100.0))


def test_bfloat16_weights_gather_steps_that_are_too_small_for_them():
    dense = {"w": jnp.full((2, 1), 2.0, jnp.bfloat16)}
    params, x = {"w": np.ones((2, 1), jnp.bfloat16)}, np.ones((1, 2), "f")

    def fn(params, x):
        return x @ params["w"]

    options = {"steps": 100, "loss": "mse", "optimizer": optax.sign_sgd(1e-3)}
    new = js.distill(fn, params, [x], teacher=(fn, dense), **options).params["w"]
    assert (type(new), new.dtype) == (np.ndarray, jnp.bfloat16)
    np.testing.assert_allclose(new.astype("f"), 1.1, atol=0.01)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_params_stay_sharded(kind):
    mesh = jax.make_mesh((2,), ("model",), (kind,))
    specs = {"up": {"kernel": P(), "bias": P()}, "down": {"kernel": P(None, "model")}}
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    params, dense = (jax.device_put(each, shardings) for each in (PRUNED, DENSE))
    result = distill(params, teacher=(mlp, dense), steps=8)
    for new, old in zip(*map(jax.tree.leaves, (result.params, params)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
    np.testing.assert_allclose(result.losses[0], kl(BATCHES[0]).mean(), rtol=1e-4)
    assert kl(BATCHES[0], result.params).mean() < result.losses[0]
    assert_exact_zeros(result.params)


def test_a_shrunk_model_learns_from_the_full_one():
    masks = js.channel_masks(mlp, DENSE, BATCHES[0], sparsity=0.5)
    small_fn, small = js.shrink(mlp, DENSE, masks, BATCHES[0])
    result = js.distill(small_fn, small, BATCHES, teacher=(mlp, DENSE), steps=140)
    assert result.params["down"]["kernel"].shape == (8, 8)
    assert kl(BATCHES[0], result.params).mean() < 0.9 * kl(BATCHES[0], small).mean()


def linen_model():
    model = nn.Sequential([nn.Embed(8, 8), nn.BatchNorm(True), nn.Dense(8)])
    return model.apply, jax.jit(model.init)(jax.random.key(0), np.arange(8))


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
    model.eval()
    return lambda model, ids: model(ids), model


def equinox_model():
    key = jax.random.key(0)
    model = eqx.nn.Sequential([eqx.nn.Embedding(8, 8, key=key), eqx.nn.MLP(8, 8, 8, 1, key=key)])
    return lambda model, ids: jax.vmap(model)(ids), model


@pytest.mark.parametrize(
    ("make", "frozen"),
    [(linen_model, 3), (nnx_model, 3), (equinox_model, 1)],
    ids=["linen", "nnx", "equinox"],
)
def test_embeddings_and_statistics_do_not_train(make, frozen):
    fn, dense = make()
    params, masks = js.prune(dense, js.Unstructured(0.5))
    result = js.distill(fn, params, [np.arange(8)], teacher=(fn, dense), masks=masks, steps=4)
    assert type(result.params) is type(dense)
    old, new = js.state_dict(params), js.state_dict(result.params)
    same = [p for p in old if old[p].dtype == np.float32 and np.array_equal(old[p], new[p])]
    assert len(same) == frozen
    assert all(path.endswith(("embedding", "mean", "var", "layers/0/weight")) for path in same)


def test_zeros_without_masks_are_pointed_out():
    with pytest.warns(js.PruningWarning, match="fill in the zeros of down/kernel"):
        distill(masks=None, steps=1, optimizer=FROZEN)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"teacher": DENSE}, TypeError, "must be a pair"),
        ({"loss": "l1"}, ValueError, "loss='l1' is unknown"),
        ({"steps": 0}, ValueError, "steps"),
        ({"batches": []}, ValueError, "empty"),
        ({"where": "upp"}, ValueError, "matches no leaf"),
        ({"masks": {"up/kernel": np.ones((2, 2), bool)}}, ValueError, "has shape"),
        ({"teacher": (lambda p, x: x[..., :4], {})}, ValueError, "the teacher's has"),
        ({"valid": lambda x: np.ones(5, bool)}, ValueError, "does not fit"),
    ],
)
def test_mistakes(options, error, message):
    with pytest.raises(error, match=message):
        distill(**options)


def test_kl_of_one_number_is_refused():
    def fn(params, x):
        return mlp(params, x)[..., :1]

    with pytest.raises(ValueError, match="always 0"):
        js.distill(fn, PRUNED, BATCHES, teacher=(fn, DENSE), masks=MASKS)
