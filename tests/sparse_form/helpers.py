"""Small models, and the masked run that training in sparse form must equal."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse as js

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def random_mask(shape, density, block=(1, 1), per_output=False, seed=0):
    """A mask of (..., inputs, outputs)."""
    grid = (*shape[:-2], shape[-2] // block[0], shape[-1] // block[1])
    scores = np.random.default_rng([seed, *shape]).random(grid)
    if per_output:
        kept = scores.argsort(-2).argsort(-2) < round(density * grid[-2])
    else:
        kept = scores < density
    return kept.repeat(block[0], -2).repeat(block[1], -1)


def trainable(fn, params, masks, *args, **options):
    options = {"only_if_faster": False} | options
    return js.accelerate(fn, params, masks, *args, trainable=True, **options)


def one_weight(dense, mask, **options):
    x = np.zeros((1, dense.shape[0]), dense.dtype)
    return trainable(lambda p, x: x @ p["w"], {"w": dense}, {"w": mask}, x, **options)[1]["w"]


def mlp_loss(params, x):
    hidden = jnp.tanh(x @ params["a"]["kernel"] + params["a"]["bias"][None])
    return jnp.mean((hidden @ params["b"]["kernel"] - x[:, :16]) ** 2)


def mlp(**mask_options):
    """Pruned params, their masks, and a batch."""
    params = {
        "a": {"kernel": normal(24, 32) / 3, "bias": normal(32) / 9},
        "b": {"kernel": normal(32, 16) / 3},
    }
    masks = {
        "a/kernel": random_mask((24, 32), 0.25, **mask_options),
        "b/kernel": random_mask((32, 16), 0.25, **mask_options),
    }
    return js.apply_masks(params, masks), masks, normal(10, 24)


def stepper(fn, tx):
    @jax.jit
    def step(params, state, *args):
        grads = jax.grad(fn, allow_int=True)(params, *args)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(fn, params, tx, *args, steps=4):
    step, state = stepper(fn, tx), tx.init(params)
    for _ in range(steps):
        params, state = step(params, state, *args)
    return params


def assert_close(got, wanted, atol=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), atol=atol)


def assert_trains_as_masked(fn, params, masks, *args, optimizer=None, steps=3, **options):
    """Returns the function and the trained params in sparse form."""
    optimizer = optimizer or optax.sgd(0.1, momentum=0.9)
    params = js.apply_masks(params, masks)
    wanted = train(fn, params, js.sparsify(optimizer, masks), *args, steps=steps)
    fast_fn, fast = trainable(fn, params, masks, *args, **options)
    fast = train(fast_fn, fast, js.sparsify(optimizer), *args, steps=steps)
    got, got_masks = js.to_dense(fast)
    assert_close(got, wanted)
    assert_close(got_masks, dict(masks))
    assert not np.allclose(fn(params, *args), fn(wanted, *args))
    return fast_fn, fast
