"""Weights that stay in NumPy, and too little data."""

import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(6, 8, 8)).astype(jnp.bfloat16)
BATCHES = RNG.normal(size=(2, 16, 8)).astype("f")


def fn(params, x):
    for layer in [*params, params[1]]:  # The dense pass needs that one again at the end.
        x = x + jnp.tanh(x @ layer["kernel"])
    return x


def layers(weights):
    return [{"kernel": weight} for weight in weights]


@pytest.mark.parametrize("solver", [js.Wanda(), js.ADMM(steps=2, refit_steps=1)], ids=repr)
def test_a_memory_map_gives_the_same_result_and_is_written_only_if_donated(solver, tmp_path):
    def prune(params, **options):
        return js.one_shot(fn, params, BATCHES, js.NM(2, 4), solver=solver, **options)

    expected = prune(jax.device_put(layers(WEIGHTS))).params
    mapped = np.memmap(tmp_path / "weights", WEIGHTS.dtype, "w+", shape=WEIGHTS.shape)
    mapped[:] = WEIGHTS
    result = prune(layers(mapped))
    np.testing.assert_array_equal(mapped, WEIGHTS)
    for leaf in jax.tree.leaves((result.params, result.masks)):
        assert isinstance(leaf, np.ndarray)
        assert leaf.dtype in (jnp.bfloat16, bool)
    jax.tree.map(np.testing.assert_array_equal, result.params, expected)

    donated = prune(layers(mapped), donate=True).params
    jax.tree.map(np.testing.assert_array_equal, donated, expected)
    assert all(np.shares_memory(layer["kernel"], mapped) for layer in donated)


def test_the_device_holds_one_weight_at_a_time():
    def on_device():
        return sum(x.shape == (8, 8) and x.dtype == jnp.bfloat16 for x in jax.live_arrays())

    before, counts = on_device(), []

    class Counter(logging.Handler):
        def emit(self, record):
            counts.append(on_device() - before)

    logger, handler = logging.getLogger("jaxsparse"), Counter()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)  # It reports each layer.
    try:
        js.one_shot(fn, layers(WEIGHTS), BATCHES, js.NM(2, 4), solver=js.Wanda())
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert len(counts) == 6
    assert max(counts) <= 2  # As it came, and pruned.


def test_fewer_tokens_than_inputs_get_a_warning():
    def prune(tokens):
        params = {"kernel": WEIGHTS[0]}
        batches = [BATCHES[0, :tokens]]
        js.one_shot(lambda p, x: x @ p["kernel"], params, batches, js.NM(2, 4), solver=js.Wanda())

    with pytest.warns(js.PruningWarning, match=r"(?s)fewer tokens.*kernel: 7 for 8 inputs"):
        prune(7)
    with warnings.catch_warnings(action="error"):
        prune(8)
