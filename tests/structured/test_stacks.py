import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse as js
from tests.structured.helper import (
    assert_close,
    assert_same_gradients,
    normal,
    shapes,
    shrunk,
    weights,
)

X = normal(2, 4)
# Three layers, stacked on a different axis of each leaf.
PARAMS = weights(up=(4, 3, 8), bias=(8, 3), down=(3, 8, 4), extra=(3, 8))


def scanned(p, x, middle=lambda h, extra: h, return_hidden=False):
    def layer(x, own):
        up, bias, down, extra = own
        hidden = middle(jax.nn.relu(x @ up + bias), extra)
        return x + hidden @ down, hidden.sum(0) * x[0, 0] if return_hidden else None

    x, hidden = lax.scan(layer, x, (p["up"].swapaxes(0, 1), p["bias"].T, p["down"], p["extra"]))
    return (x, hidden) if return_hidden else x


def kept_rows(mask):
    return [np.flatnonzero(layer.any(1)).tolist() for layer in np.asarray(mask)]


MASKS = js.channel_masks(scanned, PARAMS, X, sparsity=0.5)


def test_each_layer_ranks_its_own_channels():
    norms = np.square(PARAMS["up"]).sum(0) + np.square(PARAMS["down"]).sum(2)
    expected = np.sort(np.argsort(norms)[:, 4:]).tolist()
    assert kept_rows(MASKS["down"]) == kept_rows(MASKS["up"].transpose(1, 2, 0)) == expected
    assert expected[0] != expected[1]


def test_each_layer_keeps_its_own_channels():
    small_fn, small = shrunk(scanned, PARAMS, MASKS, X)
    assert shapes(small) == {"up": (4, 3, 4), "bias": (4, 3), "down": (3, 4, 4), "extra": (3, 8)}
    for layer, rows in enumerate(kept_rows(MASKS["down"])):
        np.testing.assert_array_equal(small["bias"][:, layer], PARAMS["bias"][rows, layer])
    assert_same_gradients(scanned, PARAMS, MASKS, small_fn, small, X)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), X.dtype)
    assert jax.eval_shape(small_fn, small, batch).shape == batch.shape


def test_the_layer_that_keeps_most_sets_the_width():
    mask = np.ones((3, 8, 4), bool)
    mask[0, :5] = mask[1, 6:] = mask[2, 2:5] = False
    small_fn, small = shrunk(scanned, PARAMS, {"down": mask}, X)
    assert small["down"].shape == (3, 6, 4)
    assert [len(rows) for rows in kept_rows(small_fn.masks["down"])] == [3, 6, 5]


def test_layers_share_one_ranking_where_the_order_of_channels_matters():
    fn = lambda p, x: scanned(p, x, lambda h, _: h + jnp.arange(8))  # noqa: E731
    masks = js.channel_masks(fn, PARAMS, X, sparsity=0.5)
    first, *others = kept_rows(masks["down"])
    assert others == [first, first]
    assert shrunk(fn, PARAMS, masks, X)[1]["down"].shape == (3, 4, 4)


def test_channels_that_leave_the_loop_are_not_reordered():
    def fn(p, x):
        x, hidden = scanned(p, x, return_hidden=True)
        return x + (hidden[0] * hidden[1]).sum()

    with pytest.warns(js.RewriteWarning, match="removed nothing"):
        small_fn, small = shrunk(fn, PARAMS, MASKS, X)
    assert small["bias"] is PARAMS["bias"]
    assert small_fn.masks


def test_dropout_may_be_turned_on_for_fine_tuning():
    def dropout(h, _):
        return h * jax.random.bernoulli(jax.random.key(0), 1.0, h.shape)

    small_fn, small = js.shrink(scanned, PARAMS, MASKS, X)
    training = small_fn.adapt(lambda p, x: scanned(p, x, dropout))
    assert_close(training(small, X), small_fn(small, X))


@pytest.mark.parametrize("batch", ["2", "b"])
def test_a_call_that_would_notice_the_new_order_is_refused(batch):
    small_fn, small = js.shrink(scanned, PARAMS, MASKS, X)
    other = small_fn.adapt(lambda p, x: scanned(p, x, lambda h, extra: h * extra[None]))
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 4"), X.dtype)
    with pytest.raises(ValueError, match="reordered channels within each scanned layer"):
        jax.eval_shape(other, small, x)
