"""A tiny problem, and ways to train on it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse as js

KERNEL = "Dense_0/kernel"


def make_params(dtype=np.float32, shape=(8, 6), seed=0):
    rng = np.random.default_rng(seed)
    layer = {"kernel": rng.normal(size=shape), "bias": rng.normal(size=shape[-1])}
    return {"Dense_0": {name: jnp.asarray(value.astype(dtype)) for name, value in layer.items()}}


def make_masks(shape=(8, 6), seed=1):
    """Keeps a random half."""
    size = np.prod(shape)
    return {KERNEL: np.random.default_rng(seed).permutation(size).reshape(shape) < size // 2}


def make_methods(masks=None, spec=js.NM(2, 4)):  # noqa: B008
    """Each method, set to keep half the weights after six steps and to change masks on the way."""
    masks = make_masks() if masks is None else masks
    return {
        "Gradual": js.Gradual(spec, begin=1, end=4, every=2),
        "RigL": js.RigL(masks, end=8, every=2, drop=0.5),
        "SET": js.SET(masks, end=8, every=2, drop=0.5, key=jax.random.key(0)),
        "STE": js.STE(spec, decay=0.01),
        "ACDC": js.ACDC(spec, begin=1, end=5, period=2),
    }


def kernel(params):
    return params["Dense_0"]["kernel"]


def loss(params):
    """Couples the weights, and gives a gradient to the pruned ones too."""
    w, b = (params["Dense_0"][name].astype(jnp.float32) for name in ("kernel", "bias"))
    x = np.random.default_rng(2).normal(size=(12, w.shape[0])).astype(np.float32)
    return jnp.sum((x @ w + b[None] - 1) ** 2) / 24


def train(tx, params, steps, *, state=None, loss=loss, extra=lambda params: {}):
    """Returns the params and the states after each step, stacked. Not jitted."""

    def step(carry, _):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params), state, params, **extra(params))
        carry = optax.apply_updates(params, updates), state
        return carry, carry

    state = tx.init(params) if state is None else state
    return jax.lax.scan(step, (params, state), length=steps)[1]


def run(tx, params, steps, **options):
    """`train`, jitted, with NumPy results."""
    return jax.device_get(jax.jit(lambda p: train(tx, p, steps, **options))(params))


def stepper(tx, **jit_options):
    """A jitted `(params, state, grads) -> (params, state)`."""

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, **jit_options)


def last(history):
    return jax.tree.map(lambda stacked: stacked[-1], history)


def assert_pruned(weights, mask):
    """Every bit is clear outside the mask: +0.0, and not -0.0 or NaN."""
    weights = np.asarray(weights)
    bits = weights.view(f"u{weights.itemsize}")
    assert not bits[~np.broadcast_to(mask, bits.shape)].any()


def assert_same_bits(first, second):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def top(scores, count):
    """The mask of the highest scores, by a plain stable sort."""
    mask = np.zeros(scores.size, bool)
    mask[np.argsort(-np.asarray(scores, np.float64).ravel(), kind="stable")[:count]] = True
    return mask.reshape(scores.shape)
