"""The manual's recipe for Paddle's per-parameter attributes, against the same rules in NumPy."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.storage.helpers import random_mask

PAGE = Path(__file__).parents[2] / "docs" / "migrating.md"
SHAPES = {"body/kernel": (4, 3), "body/bias": (3,), "head/kernel": (3, 2), "head/bias": (2,)}


def numpy_step(weights, velocities, grads):
    clipped = ["body/kernel", "head/kernel"]
    norm = np.sqrt(sum((grads[name] ** 2).sum() for name in clipped))
    for name in [*clipped, "head/bias"]:
        grad = grads[name] / max(norm, 1) if name in clipped else grads[name]
        penalty = 0.001 * np.sign(weights[name]) if name == "head/kernel" else 0.01 * weights[name]
        velocities[name] = 0.9 * velocities[name] + grad + penalty
        weights[name] = weights[name] - (0.5 if "head" in name else 0.1) * velocities[name]


@pytest.mark.parametrize("sparse", [False, True])
def test_the_recipe(sparse):
    masks = {"body/kernel": random_mask((4, 3))}
    section = PAGE.read_text(encoding="utf-8").partition("## Per-parameter attributes")[2]
    names = {"jax": jax, "jnp": jnp, "js": js, "optax": optax, "masks": masks}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    tx, rng = names["tx" if sparse else "recipe"], np.random.default_rng(0)

    def draw(scale):
        return {name: scale * rng.normal(size=s).astype("f4") for name, s in SHAPES.items()}

    def kept(flat):
        return flat | {name: flat[name] * mask for name, mask in masks.items() if sparse}

    weights, velocities = kept(draw(1)), dict.fromkeys(SHAPES, 0)
    params, state, update = dict(weights), tx.init(weights), jax.jit(tx.update)
    for scale in (10, 0.01, 3):
        grads = draw(scale)
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
        numpy_step(weights, velocities, kept(grads))
    for name in SHAPES:
        np.testing.assert_allclose(params[name], weights[name], rtol=1e-5, atol=1e-6)
    assert np.array_equal(params["body/bias"], weights["body/bias"])
