"""A run that is saved in mid-schedule resumes to the same bits."""

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxsparse as js
from tests.training.helper import (
    KERNEL,
    assert_same_bits,
    kernel,
    loss,
    make_masks,
    make_methods,
    make_params,
    stepper,
)


def through_flax(saved, blank, folder):
    return flax.serialization.from_bytes(blank, flax.serialization.to_bytes(saved))


def through_orbax(saved, blank, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "run", saved)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "run", blank)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    ("name", "packed"),
    [*zip(["fixed", *make_methods()], [False, True] * 3, strict=True), ("fixed", True)],
)
def test_resuming(name, packed, tmp_path):
    method = {"fixed": make_masks(), **make_methods()}[name]
    tx = js.sparsify(optax.adam(0.1), method, packed=packed)
    init = jax.jit(lambda params: {"params": params, "state": tx.init(params)})

    @jax.jit
    def step(run):
        updates, state = tx.update(jax.grad(loss)(run["params"]), run["state"], run["params"])
        return {"params": optax.apply_updates(run["params"], updates), "state": state}

    def advance(run, steps):
        for _ in range(steps):
            run = step(run)
        return run

    halfway = advance(init(make_params()), 3)
    for through in (through_flax, through_orbax):
        restored = through(halfway, init(make_params(seed=9)), tmp_path)
        assert_same_bits(advance(jax.device_get(restored), 7), advance(halfway, 7))


def test_a_kept_weight_that_is_zero_stays_kept():
    params = jax.tree.map(np.zeros_like, make_params())
    tx = js.sparsify(optax.sgd(1.0), make_masks())
    blank = js.sparsify(optax.sgd(1.0), make_masks(seed=5)).init(params)
    state = through_flax(tx.init(params), blank, None)
    params, _ = stepper(tx)(params, state, make_params())
    np.testing.assert_array_equal(kernel(params) != 0, make_masks()[KERNEL])


def test_the_saved_form_of_the_state():
    """Checkpoints hold these names, so they must not change."""
    tx = js.sparsify(optax.identity(), js.STE(js.NM(2, 4)), packed=True)
    saved = flax.serialization.to_state_dict(jax.eval_shape(tx.init, make_params()))
    assert jax.tree.map(lambda leaf: (leaf.dtype.name, *leaf.shape), saved) == {
        "sparse_step": ("int32",),
        "masks": {KERNEL: {"bits": ("uint8", 1, 6)}},
        "memory": {KERNEL: ("float32", 8, 6)},
        "inner_state": {},
    }
