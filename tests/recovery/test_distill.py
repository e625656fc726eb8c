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
    defaults = {"teacher": (mlp, DENSE), "masks": MASKS, "loss": "kl"}
    return js.distill(mlp, params, batches, **defaults | options)


def outputs(x, params=PRUNED):
    return (mlp(jax.tree.map(np.asarray, each), x, np) for each in (params, DENSE))


def kl(x, params=PRUNED):
    student, teacher = (scipy.special.softmax(each, -1) for each in outputs(x, params))
    return scipy.special.rel_entr(teacher, student).sum(-1)


def assert_exact_zeros(params):
    for path, mask in MASKS.items():
        pruned = np.asarray(js.state_dict(params)[path], "f")[~np.asarray(mask)]
        assert not pruned.view(np.uint32).any()


def test_it_recovers_on_unseen_data_and_keep_the_zeros():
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

        options = {"masks": MASKS, "optimizer": optax.sgd(0.1), "valid": valid, "loss": "kl"}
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


def test_the_default_loss_recovers_a_regression_model():
    """An error that all outputs share, which a softmax would not see."""
    dense = DENSE | {"down": {"kernel": np.repeat(DENSE["down"]["kernel"][:, :1], 8, 1)}}
    params, masks = js.prune(dense, js.Rule(js.NM(2, 4), "down"))
    options = {"teacher": (mlp, dense), "masks": masks, "steps": 200, "activations": 0}
    trained = js.distill(mlp, params, BATCHES, **options).params
    x = np.random.default_rng(1).normal(size=(4, 64, 8))
    before, after = (np.var(mlp(p, x, np) - mlp(dense, x, np)) for p in (params, trained))
    assert after < before / 2


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
@pytest.mark.parametrize("loss", ["kl", "mse"])
def test_masked_logits_are_left_out(loss, fill):
    def fn(params, x):
        return jnp.where(np.arange(8)[None, None] < 6, mlp(params, x), fill)

    result = js.distill(fn, PRUNED, BATCHES[:1], teacher=(fn, DENSE), masks=MASKS, loss=loss)
    student, teacher = (each[..., :6] for each in outputs(BATCHES[0]))
    expected = np.mean((student - teacher) ** 2) / np.mean(teacher**2)
    if loss == "kl":
        student, teacher = (scipy.special.softmax(each, -1) for each in (student, teacher))
        expected = scipy.special.rel_entr(teacher, student).sum(-1).mean()
    np.testing.assert_allclose(result.losses, [expected], rtol=1e-4)


def test_a_batch_with_nan_is_as_if_it_were_not_there():
    bad = BATCHES[0] * np.nan
    with pytest.warns(RuntimeWarning, match="skipped 24 of 36 steps"):
        result = distill(batches=[bad, BATCHES[0], bad], steps=36, optimizer=optax.adam(1e-3))
    clean = distill(batches=BATCHES[:1], steps=12, optimizer=optax.adam(1e-3))
    jax.tree.map(np.testing.assert_array_equal, result.params, clean.params)
    assert np.isnan(result.losses).sum() == 24
    assert "nan" not in repr(result)


def sgd_with_rates(usual, unusual, at):
    return optax.sgd(lambda step: jnp.where(at(step), unusual, usual))


def test_an_update_that_overflows_is_undone_alone():
    with pytest.warns(RuntimeWarning, match="undid 1 update"):
        result = distill(
            batches=BATCHES[:1],
            steps=8,
            optimizer=sgd_with_rates(0.05, 1e30, lambda step: step == 3),
        )
    clean = distill(batches=BATCHES[:1], steps=6, optimizer=optax.sgd(0.05))
    jax.tree.map(np.testing.assert_allclose, result.params, clean.params)


@pytest.mark.parametrize(("steps", "rate"), [(1, 1e30), (100, 1e30), (2, 100.0)])
def test_an_optimizer_that_diverges_at_once_changes_nothing(steps, rate):
    with pytest.warns(RuntimeWarning) as caught:
        result = distill(steps=steps, optimizer=optax.sgd(rate))
    assert all("lower rate" in str(each.message) for each in caught)
    assert {each.filename for each in caught} == {__file__}
    jax.tree.map(np.testing.assert_array_equal, result.params, PRUNED)
    assert len(result.losses) <= 20
    assert result.kept_step == 0


@pytest.mark.parametrize(("steps", "first_bad", "kept"), [(80, 70, 64), (10, 9, 9)])
def test_a_late_divergence_keeps_the_gains_before_it(steps, first_bad, kept):
    optimizer = sgd_with_rates(0.05, 50.0, lambda step: step >= first_bad)
    with pytest.warns(RuntimeWarning, match=f"raised the loss .* after {kept} steps"):
        result = distill(steps=steps, optimizer=optimizer, activations=0)
    clean = distill(steps=kept, optimizer=optax.sgd(0.05), activations=0)
    assert result.kept_step == clean.kept_step == kept
    assert not clean.notes
    jax.tree.map(np.testing.assert_allclose, result.params, clean.params)


@pytest.mark.parametrize(("steps", "peak"), [(12, 2.5e-4), (32, 5e-4), (128, 2e-3), (256, 4e-3)])
def test_the_default_rate_grows_with_the_length_of_the_run(steps, peak):
    def fn(params, x):
        return x @ params["w"]

    params = {"w": np.ones((1, 1), "f")}
    options = {"steps": steps, "loss": lambda output, *_: output.sum(), "activations": 0}
    result = js.distill(fn, params, [np.ones((1, 1), "f")], teacher=(fn, params), **options)
    # The loss is the weight. Its gradient is constant, so Adam takes the rate's share of it.
    rates = 1 - result.losses[1:] / result.losses[:-1]
    assert rates.max() == pytest.approx(peak, rel=0.01)


def test_bfloat16_weights_gather_steps_that_are_too_small_for_them():
    dense = {"w": jnp.full((2, 1), 2.0, jnp.bfloat16)}
    params, x = {"w": np.ones((2, 1), jnp.bfloat16)}, np.ones((1, 2), "f")

    def fn(params, x):
        return x @ params["w"]

    options = {"steps": 100, "loss": "mse", "optimizer": optax.sign_sgd(1e-3)}
    new = js.distill(fn, params, [x], teacher=(fn, dense), **options).params["w"]
    assert (type(new), new.dtype) == (np.ndarray, jnp.bfloat16)
    np.testing.assert_allclose(new.astype("f"), 1.1, atol=0.01)


@pytest.mark.mostly_slow(keep_every=2)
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
    result = js.distill(small_fn, small, BATCHES, teacher=(mlp, DENSE), steps=140, loss="kl")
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


@pytest.mark.mostly_slow(keep_every=3)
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


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"teacher": DENSE}, TypeError, "must be a pair"),
        ({"loss": "l1"}, ValueError, "loss='l1' is unknown"),
        ({"steps": 0}, ValueError, "steps"),
        ({"batches": []}, ValueError, "empty"),
        ({"batches": [BATCHES[0] * np.nan] * 6}, ValueError, "NaN or infinity on every batch"),
        ({"params": PRUNED | {"x": np.float32([np.nan])}}, ValueError, "'x' holds 1 NaN"),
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
        js.distill(fn, PRUNED, BATCHES, teacher=(fn, DENSE), masks=MASKS, loss="kl")


def test_each_model_is_traced_once():
    calls = []

    def counted(name):
        return lambda params, x: calls.append(name) or mlp(params, x)

    js.distill(counted("student"), PRUNED, BATCHES[:2], teacher=(counted("teacher"), DENSE))
    assert calls == ["student", "teacher"]


def test_rate_scales_the_default_optimizers_steps():
    def fn(params, x):
        return x @ params["w"]

    start = {"w": jnp.ones((2, 1))}
    options = {"batches": [jnp.ones((4, 2))], "teacher": (fn, {"w": 2 * start["w"]})}
    # Adam's first step has the size of its rate, of which a short run takes a sixteenth.
    trained = js.distill(fn, start, rate=0.04, **options).params
    np.testing.assert_allclose(trained["w"], 1.0025, rtol=1e-5)
    with pytest.raises(ValueError, match="rate= is for the default optimizer"):
        js.distill(fn, start, rate=0.04, optimizer=optax.sgd(0.1), **options)
