"""What else a small model takes and returns: caches, activations and optimizer states."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jaxsparse as js
from jaxsparse.core.paths import flatten
from jaxsparse.models.architectures import gpt2, llama
from tests.structured.helper import assert_close, drop, init, normal, shapes, weights

X, LIVE = normal(3, 4), [0, 3, 4, 5, 7]
MLP = weights(up=(4, 8), bias=(8,), down=(8, 2))
DEAD = {"down": drop(MLP["down"], 0, [1, 2, 6])}


def hidden(p, x):
    return jnp.cos(x @ p["up"] + p["bias"])


def mlp(p, x):
    return hidden(p, x) @ p["down"]


@pytest.fixture(scope="module")
def small_mlp():
    return js.shrink(mlp, MLP, DEAD, X)


def test_kept_lists_the_indices_of_every_axis(small_mlp):
    kept = {path: [k.tolist() for k in axes] for path, axes in small_mlp[0].kept.items()}
    assert kept == {"up": [[0, 1, 2, 3], LIVE], "bias": [LIVE], "down": [LIVE, [0, 1]]}


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize(
    ("model", "heads", "size"),
    [
        (gpt2.GPT2(gpt2.Config(11, 8, 6, 1, 4, 4, 2, 4)), 4, 2),
        (llama.Llama(llama.Config(11, 8, 6, 1, 4, 2, 4, 4, (1, 0.1))), 2, 4),
    ],
    ids=["gpt2", "llama"],
)
def test_a_kv_cache_goes_in_and_comes_out_small(model, heads, size):
    ids = np.array([[1, 5, 2, 7]])
    params = init(model, ids)
    masks = js.channel_masks(model.apply, params, ids, sparsity=0.5)
    small_fn, small = js.shrink(model.apply, params, masks, ids)
    step = small_fn.adapt(lambda p, ids, c, at: model.apply(p, ids, True, c, at), state=1)
    cache = step.cut_state(small, ids[:, :1], ((np.zeros((1, heads, 6, size), "f"),) * 2,), 0)
    _, cache = step(small, ids[:, :3], cache, np.int32(0))
    logits, cache = step(small, ids[:, 3:], cache, np.int32(3))
    assert_close(logits, jax.jit(model.apply)(js.apply_masks(params, masks), ids)[:, -1])
    assert set(shapes(cache).values()) == {(1, heads // 2, 6, size)}


def running(p, total, x):
    total = total + hidden(p, x)
    return total, total @ p["down"]


def test_state_keeps_the_values_of_its_channels_and_takes_other_batch_sizes(small_mlp):
    small_fn, small = small_mlp
    step, total = small_fn.adapt(running, state=0), normal(3, 8)
    cut = jax.jit(step.cut_state)(small, total, X)
    np.testing.assert_array_equal(cut, total[:, LIVE])
    expected, y = running(js.apply_masks(MLP, DEAD), total[:2], X[:2])
    assert_close(step(small, cut[:2], X[:2]), (expected[:, LIVE], y))


def test_a_cache_may_grow_or_be_read_only(small_mlp):
    def growing(p, x, cache):
        past = jnp.concatenate([cache["past"], hidden(p, x)])
        return (past.sum(0) + cache["memory"]) @ p["down"], {**cache, "past": past}

    small_fn, small = small_mlp
    step, full = small_fn.adapt(growing, state=1), {"past": normal(2, 8), "memory": normal(8)}
    cache = step.cut_state(small, X, full)
    for _ in range(2):
        (y, cache), (expected, full) = (
            step(small, X, cache),
            growing(js.apply_masks(MLP, DEAD), X, full),
        )
    assert_close((y, cache), (expected, jax.tree.map(lambda a: a[..., LIVE], full)))


def test_a_cache_of_nnx_variables_is_updated_in_place(small_mlp):
    def update(p, cache, x):
        cache["total"][...], y = running(p, cache["total"][...], x)
        return y

    small_fn, small = small_mlp
    step = small_fn.adapt(update, state=0)
    cache = step.cut_state(small, {"total": nnx.Cache(jnp.zeros((3, 8)))}, X)
    for _ in range(2):
        step(small, cache, X)
    assert_close(cache["total"][...], 2 * hidden(MLP, X)[:, LIVE])


def test_the_state_of_a_branch_that_is_gone_passes_through():
    params = weights(a=(4, 3), b=(4, 5), down=(8, 2))

    def fn(p, x, total):
        total = total + jnp.sin(x @ p["a"])
        return jnp.hstack([total, x @ p["b"]]) @ p["down"], total

    masks, total = {"down": drop(params["down"], 0, range(3))}, normal(3, 3)
    small_fn, small = js.shrink(lambda p, x: fn(p, x, total)[0], params, masks, X)
    step = small_fn.adapt(fn, state=1)
    y, new = step(small, X, step.cut_state(small, X, total))
    assert_close(y, fn(js.apply_masks(params, masks), X, total)[0])
    assert new.size == 1


def test_scanned_layers_keep_their_own_channels_of_state_and_activations():
    def layers(p, x, totals):
        def layer(x, own):
            total, y = running(own[0], own[1], x)
            return x + y, (total, hidden(own[0], x))

        x, (totals, hiddens) = lax.scan(layer, x, (p, totals))
        return x, totals, {"hidden": hiddens}

    params, totals = weights(up=(2, 4, 8), bias=(2, 8), down=(2, 8, 4)), normal(2, 3, 8)
    own = np.array([LIVE, [0, 2, 3, 4, 7]])
    masks = {"down": np.stack([np.isin(np.arange(8), row) for row in own])[..., None].repeat(4, 2)}
    small_fn, small = js.shrink(
        lambda p, x: layers(p, x, jnp.zeros((2, 3, 8)))[0], params, masks, X
    )
    step = small_fn.adapt(layers, state=1)
    y, *rest = layers(js.apply_masks(params, masks), X, totals)
    rest = jax.tree.map(lambda a: np.take_along_axis(a, own[:, None], 2), rest)
    assert_close(step(small, X, step.cut_state(small, X, totals)), (y, *rest))


def test_state_that_is_not_cut_is_refused(small_mlp):
    small_fn, small = small_mlp
    step, total = small_fn.adapt(running, state=0), normal(3, 8)
    with pytest.raises(ValueError, match=r"has not cut a state.*cut_state"):
        step(small, total, X)
    step.cut_state(small, total, X)
    with pytest.raises(ValueError, match=r"has shape \(3, 8\), not \(3, 5\)"):
        step(small, total, X)
    with pytest.raises(ValueError, match="no state to cut"):
        small_fn.cut_state(small, X)
    with pytest.raises(ValueError, match=r"args\[2\].*has 2"):
        small_fn.adapt(running, state=2).cut_state(small, total, X)


def test_intermediate_activations_come_back_without_the_removed_channels():
    model = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
    params = init(model, X)
    masks = {"params/layers_2/kernel": DEAD["down"]}
    capture = lambda p, x: model.apply(p, x, capture_intermediates=True)  # noqa: E731
    small_fn, small = js.shrink(model.apply, params, masks, X)
    expected = capture(js.apply_masks(params, masks), X)
    expected = jax.tree.map(lambda a: a[:, LIVE] if a.shape[1] == 8 else a, expected)
    assert_close(small_fn.adapt(capture)(small, X), expected)


def test_an_activation_that_mixes_removed_channels_is_refused(small_mlp):
    small_fn, small = small_mlp
    with pytest.raises(ValueError, match="needs entries of 'bias'"):
        small_fn.adapt(lambda p, x: jax.nn.softmax(hidden(p, x)))(small, X)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize(
    "root", [lambda tree: tree, lambda tree: tree["params"]], ids=["all", "params"]
)
def test_training_goes_on_from_a_cut_optimizer_state(root):
    variables, masks = {"params": MLP}, {"params/down": DEAD["down"]}
    small_fn, small = js.shrink(lambda v, x: mlp(v["params"], x), variables, masks, X)
    tx = optax.chain(optax.add_noise(0.0, 0.5, jax.random.key(0)), optax.adam(0.1))
    update = jax.jit(tx.update)
    _, state = update(root(variables), tx.init(root(variables)))
    cut = small_fn.cut(state)
    assert shapes(cut) == shapes(tx.init(root(small)))
    assert_close(update(root(small), cut)[0], small_fn.cut(update(root(variables), state)[0]))


def test_the_masks_in_an_optimizer_state_are_cut_too(small_mlp):
    small_fn, small = small_mlp
    mask = normal(4, 8) > 0
    cut = small_fn.cut(js.sparsify(optax.adam(0.1), {"up": mask}).init(MLP))
    expected = js.sparsify(optax.adam(0.1), {"up": mask[:, LIVE]}).init(small)
    assert_close(flatten(cut), flatten(expected), 0)


def test_a_factored_optimizer_state_is_refused(small_mlp):
    with pytest.raises(ValueError, match="initialise it on the small params"):
        small_mlp[0].cut(jax.eval_shape(optax.adafactor(0.1).init, MLP))


@pytest.mark.parametrize(
    ("middle", "message"),
    [
        (lambda h: h / h.shape[-1] ** 0.5, "div at .* would use the number 2.0, where 2.8"),
        (lambda h: h + jnp.arange(h.shape[-1]), r"iota at .* shape \(4,\), where \(8,\)"),
        (
            lambda h: jax.nn.softmax(h.reshape(3, 2, -1)).reshape(h.shape),
            r"reduce_max .* \(3, 2, 2\)",
        ),
    ],
)
def test_code_that_would_run_the_small_params_wrongly_is_reported(middle, message):
    fn = lambda p, x: middle(hidden(p, x)) @ p["down"]  # noqa: E731
    masks = {"down": drop(MLP["down"], 0, range(4))}
    with pytest.warns(js.RewriteWarning, match=f"(?s)only through small_fn.*{message}"):
        small_fn, small = js.shrink(fn, MLP, masks, X)
    assert not np.allclose(fn(small, X), small_fn(small, X), atol=1e-3)
