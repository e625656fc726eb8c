"""Layers as wide as those of real models, through every path that calibrates.

A compiler may unroll an operation entry by entry at some widths alone. Nothing before the machine
code shows that, so these tests read the size of each executable from JAX's compilation cache.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxsparse as js
from tests.oneshot.helper import normal

SLOW_WIDTHS = [256, 576, 1024, 1280, 2048, 3072, 4096, 4608]
WIDTHS = [512, *(pytest.param(width, marks=pytest.mark.slow) for width in SLOW_WIDTHS)]
MOST_BYTES = 100_000  # The largest programs, the solvers, take about 45,000 at any width.


@pytest.fixture
def executables(tmp_path):
    """A folder that gets a file for each program that is compiled."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    before = {name: getattr(jax.config, name) for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()
    yield tmp_path
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def mlp(p, x):
    return jnp.tanh(x @ p["up"]) @ p["down"] + p["bias"][None]


@pytest.mark.parametrize("width", WIDTHS)
def test_no_program_grows_with_the_width(width, executables):
    params = {"up": normal(8, width), "down": normal(width, 8), "bias": normal(8)}
    batches = normal(2, 64, 8)
    rule = js.Rule(js.NM(2, 4), "down")
    for solver in (js.Wanda(), js.SparseGPT(), js.ADMM()):
        pruned = js.one_shot(mlp, params, batches, rule, solver=solver).params
        assert ((pruned["down"] != 0).reshape(-1, 4, 8).sum(1) == 2).all()
    trained = js.distill(mlp, pruned, batches, teacher=(mlp, params), optimizer=optax.sgd(0.0))
    assert np.isfinite(trained.losses).all()
    assert js.sensitivity(mlp, params, batches, [0.5], where="down")["down"][0] > 0
    for weights in (params, pruned):  # A weight with zeros is refitted in another way.
        small = js.prune_channels(mlp, weights, batches, js.Budget(flops=0.5)).params
        assert small["down"].shape == (width // 2, 8)

    sizes = {file.name: file.stat().st_size for file in executables.iterdir()}
    assert len(sizes) > 10
    assert {name: size for name, size in sizes.items() if size > MOST_BYTES} == {}
