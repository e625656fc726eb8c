"""NNX variables that a model updates in place, through the rewrites."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse.core.paths import flatten, map_leaves
from tests.structured.helper import assert_close, drop, normal, shapes

X, LIVE = normal(6, 4), [0, 3, 4, 5, 7]


class Layer(nnx.Module):
    def __init__(self, rngs, width=8):
        self.up = nnx.Linear(4, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.5, rngs=rngs)
        self.down = nnx.Linear(width, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, train=True, rngs=None):
        hidden = nnx.relu(self.norm(self.up(x), use_running_average=not train))
        return x + self.dropout(self.down(hidden), deterministic=False, rngs=rngs)


def call(model, *args, **kwargs):
    return model(*args, **kwargs)


def infer(model, x):
    return model(x, train=False)


def build(make):
    """A module with arbitrary values, without the time that its initialisers take to compile."""

    def fill(path, leaf):
        if path.endswith("key"):
            return jax.random.wrap_key_data(np.ones((*leaf.shape, 2), np.uint32))
        values = normal(*leaf.shape, seed=len(path))
        return jnp.asarray((np.abs(values) + 0.5 if "var" in path else values).astype(leaf.dtype))

    return map_leaves(fill, nnx.eval_shape(lambda: make(nnx.Rngs(0))))


def numbers(tree):
    return {path: leaf for path, leaf in flatten(tree).items() if not path.endswith("key")}


MASKS = {"down/kernel": drop(np.empty((8, 4)), 0, [1, 2, 6])}


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("shown", [call, infer])
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_statistics_and_counts_move_on_as_in_the_masked_model(shown, transform):
    model = build(Layer)
    masked, (small_fn, small) = js.apply_masks(model, MASKS), js.shrink(shown, model, MASKS, X)
    training, expected = (
        transform(small_fn if shown is call else small_fn.adapt(call)),
        nnx.jit(call),
    )
    for _ in range(2):
        assert_close(training(small, X), expected(masked, X))
    assert_close(small.norm.mean[...], masked.norm.mean[...][np.array(LIVE)])
    assert_close(numbers(small), small_fn.cut(numbers(masked)))
    assert_close(numbers(model), numbers(build(Layer)), 0)


def test_a_training_step_equals_that_of_the_model_written_small():
    small_fn, small = js.shrink(infer, build(Layer), MASKS, X)
    by_hand = map_leaves(lambda path, _: flatten(small)[path], build(lambda rngs: Layer(rngs, 5)))

    def step(fn, model):
        grads = nnx.jit(nnx.grad(lambda m: jnp.sin(fn(m, X)).sum()))(model)
        return np.concatenate([*map(np.ravel, flatten(grads).values())]), numbers(model)

    assert_close(step(small_fn.adapt(call), small), step(call, by_hand))


def test_streams_among_the_arguments_move_on():
    model, ours, theirs = build(Layer), nnx.Rngs(1), nnx.Rngs(1)
    small_fn, small = js.shrink(call, model, MASKS, X, False, ours)
    masked, expected = js.apply_masks(model, MASKS), nnx.jit(lambda m, r: m(X, False, r))
    for _ in range(2):
        assert_close(small_fn(small, X, False, rngs=ours), expected(masked, theirs))


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("shown", [True, False], ids=["training", "inference"])
def test_each_scanned_layer_updates_the_statistics_of_its_own_channels(shown):
    def scanned(train):
        loop = nnx.scan(
            lambda layer, x: layer(x, train), in_axes=(0, nnx.Carry), out_axes=nnx.Carry
        )
        return lambda layers, x: loop(layers, x)

    model = build(lambda rngs: nnx.split_rngs(splits=2)(nnx.vmap(Layer))(rngs))
    masks = {"down/kernel": np.stack([MASKS["down/kernel"], MASKS["down/kernel"][::-1]])}
    small_fn, small = js.shrink(scanned(shown), model, masks, X)
    masked = js.apply_masks(model, masks)
    assert_close(small_fn.adapt(scanned(True))(small, X), nnx.jit(scanned(True))(masked, X))
    expected = np.take_along_axis(masked.norm.var[...], np.array([LIVE, [0, 2, 3, 4, 7]]), 1)
    assert_close(small.norm.var[...], expected)


def test_a_folded_model_draws_new_noise_in_each_call():
    model = build(Layer)
    folded_fn, folded = js.fold_batch_norm(infer, model, X)
    assert "norm/var" not in shapes(folded)
    expected = nnx.jit(infer)
    for fn in folded_fn, folded_fn, nnx.jit(folded_fn):
        assert_close(fn(folded, X), expected(model, X))


def test_a_scale_that_changes_with_each_call_is_not_folded():
    def fading(model, x):
        model.norm.scale[...] *= 0.5
        return infer(model, x)

    model = build(Layer)
    with pytest.warns(js.RewriteWarning, match="updates"):
        folded_fn, folded = js.fold_batch_norm(fading, model, X)
    expected = nnx.jit(fading)
    for _ in range(2):
        assert_close(folded_fn(folded, X), expected(model, X))


def test_a_call_that_adds_variables_is_refused():
    def sowing(model, x):
        model.inputs = nnx.Intermediate(x)
        return model(x)

    with pytest.raises(ValueError, match=r"adds the variable 'inputs'.*return"):
        js.shrink(sowing, build(Layer), MASKS, X)
