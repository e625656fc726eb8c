"""One contract for every optimizer: exact zeros, and the training of the subnetwork."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.training.helper import (
    KERNEL,
    assert_pruned,
    kernel,
    loss,
    make_masks,
    make_methods,
    make_params,
    train,
)
from tests.training.optimizers import ALIASES, OPTIMIZERS, extra_arguments

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
STEPS = 4


def test_the_aliases_of_optax_are_found():
    assert len(ALIASES) >= 29
    assert {"adam", "lbfgs", "sm3"} <= ALIASES.keys()


def steps_of(name, tx, params, subnetwork):
    """The params after each step of plain optax on a model that has only `subnetwork`."""

    def restrict(params):
        return {
            "Dense_0": {**params["Dense_0"], "kernel": jnp.where(subnetwork, kernel(params), 0)}
        }

    def step(carry, _):
        params, state = carry
        grads = jax.grad(lambda params: loss(restrict(params)))(params)
        updates, new = tx.update(grads, state, params, **extra_arguments(name, params))
        params = restrict(optax.apply_updates(params, updates))
        return (params, optax.tree.cast_like(new, state)), params

    return jax.lax.scan(step, (params, tx.init(params)), length=STEPS)[1]


def only_if(flag, tx):
    def update(updates, state, params=None):
        new, state = tx.update(updates, state, params)
        return optax.tree.where(flag, new, updates), state

    return optax.GradientTransformation(tx.init, update)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_fixed_masks(name):
    inner, mask = OPTIMIZERS[name], make_masks()[KERNEL]
    starts = [js.apply_masks(make_params(dtype), {KERNEL: mask}) for dtype in DTYPES]

    @jax.jit
    def program(ours, subnetwork):
        masks = {KERNEL: mask}
        forms = js.sparsify(inner, masks), optax.chain(inner, only_if(ours, js.mask_updates(masks)))
        return [[steps_of(name, tx, params, subnetwork) for tx in forms] for params in starts]

    # With its link switched off, the chain is plain optax, and needs no second compilation.
    ours, plain = jax.device_get((program(True, np.ones_like(mask)), program(False, mask)))
    for dtype, (wrapped, chained), (_, expected) in zip(DTYPES, ours, plain, strict=True):
        assert kernel(wrapped).dtype == kernel(chained).dtype == dtype
        assert_pruned(kernel(wrapped), mask)
        assert_pruned(kernel(chained), mask)
        tolerance = 4 * float(jnp.finfo(dtype).eps)
        for got, want in zip(*map(jax.tree.leaves, (wrapped, expected)), strict=True):
            np.testing.assert_allclose(np.float32(got), np.float32(want), tolerance, tolerance)
    trained = kernel(ours[0][0])
    assert np.isfinite(trained).all()
    assert (trained[-1] != kernel(starts[0])).any()


@jax.jit
def init_all(params):
    return {name: tx.init(params) for name, tx in OPTIMIZERS.items()}


@jax.jit
def update_all(index, grads, states, params):
    updates, new = [], {}
    for name, tx in OPTIMIZERS.items():
        update, new[name] = tx.update(grads, states[name], params, **extra_arguments(name, params))
        updates.append(update)
    return jax.tree.map(lambda *choices: jnp.stack(choices)[index], *updates), new


def any_optimizer(index):
    """All the optimizers as one, chosen at run time, so that a method is compiled only once."""
    return optax.GradientTransformation(init_all, functools.partial(update_all, index))


@pytest.mark.slow
@pytest.mark.parametrize("method", make_methods())
def test_methods(method):
    @jax.jit
    def program(index):
        tx = js.sparsify(any_optimizer(index), make_methods()[method])
        params, states = train(tx, make_params(), 6)
        return kernel(params), states.masks[KERNEL]

    for index, name in enumerate(OPTIMIZERS):
        weights, masks = jax.device_get(program(index))
        assert_pruned(weights, masks)
        assert np.isfinite(weights).all(), name
        assert masks[-1].sum() == 24, name
        assert (weights[-1] != weights[0])[masks[-1]].any(), name
