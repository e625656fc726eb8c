"""Every way to slice loses the same channels, also under the symbolic batch of `jax.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse as js
from tests.structured.helper import assert_close, drop, normal, weights

X, PARAMS = jnp.asarray(normal(2, 5, 3)), weights(up=(3, 8), down=(4, 2))
MASKS = {"down": drop(PARAMS["down"], 0, [1])}


def gated(a, b):
    return jnp.cos(a) * b


def halves(h):
    return gated(h[..., :4], h[..., 4:])


# Each takes the hidden layer and a position that is known only when it runs.
SLICES = {
    "interleaved": (lambda h, i: gated(h[..., ::2], h[..., 1::2]), [2, 3]),
    "from the end": (lambda h, i: gated(h[:, -1, :-4], h[:, 0, -4:]), [1, 5]),
    "one example": (lambda h, i: gated(h[0, 1, :4], h[-1, -2, 4:]), [1, 5]),
    "every other token": (lambda h, i: gated(h[:, 1::2, :4], h[:, :4:2, 4:]), [1, 5]),
    "running token": (lambda h, i: gated(h[:, i, :4], h[:, -i, 4:]), [1, 5]),
    "running example": (lambda h, i: gated(h[i, :, :4], h[-i, 1:2, 4:]), [1, 5]),
    "running window": (
        lambda h, i: gated(*(lax.dynamic_slice(h, (0, i, k), (h.shape[0], 2, 4)) for k in (0, 9))),
        [1, 5],
    ),
    "running channels": (lambda h, i: lax.dynamic_slice_in_dim(h[:, 0], i, 4, 1), []),
    "backwards": (lambda h, i: halves(h[:, ::-1]), [1, 5]),
}


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_loses_its_dead_channels_whatever_the_shapes(name):
    middle, dead = SLICES[name]

    def fn(p, x, i):
        return middle(x @ p["up"], i) @ p["down"]

    small_fn, small = js.shrink(fn, PARAMS, MASKS, X, np.int32(0))
    np.testing.assert_array_equal(small["up"], np.delete(PARAMS["up"], dead, 1))
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 5, 3"), X.dtype)
    exported = jax.export.export(jax.jit(small_fn))(small, batch, np.int32(0))
    masked = js.apply_masks(PARAMS, MASKS)
    all_three = jax.jit(
        lambda i: [f(small, X, i) for f in (small_fn, exported.call)] + [fn(masked, X, i)]
    )
    for i in np.int32([1, -2, 7]):
        *ours, expected = all_three(i)
        assert_close(ours, [expected] * 2)


def test_channel_masks_keeps_interleaved_gates_together():
    def fn(p, x):
        return SLICES["interleaved"][0](x @ p["up"], 0) @ p["down"]

    masks = js.channel_masks(fn, PARAMS, X, sparsity=0.5)
    np.testing.assert_array_equal(masks["up"][0], np.repeat(masks["down"][:, 0], 2))
    assert masks["up"][0].sum() == 4
