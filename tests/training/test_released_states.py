"""Optimizer states that version 0.1.0 saved still resume, to the weights that it went on to.

Running this module under a release writes that release's files.
"""

import pickle
from pathlib import Path

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxsparse as js

SAVED = Path(__file__).parents[1] / "data" / "states" / "0.1.0"
KINDS = ["fixed", "packed", "ste", "embedding", "mask_updates"]


def start(kind, seed):
    """A run before its first step, and the function that steps it."""
    rng = np.random.default_rng(seed)
    params = {"dense": {"kernel": jnp.asarray(rng.standard_normal((8, 6), np.float32))}}
    masks = {"dense/kernel": jnp.asarray(rng.random((8, 6)) < 0.5)}
    tx = {
        "fixed": lambda: js.sparsify(optax.adam(0.1), masks),
        "packed": lambda: js.sparsify(optax.adam(0.1), masks, packed=True),
        "ste": lambda: js.sparsify(optax.adam(0.1), js.STE(js.NM(2, 4))),
        "embedding": lambda: js.embedding.adagrad(0.1, masks=masks),
        "mask_updates": lambda: optax.chain(optax.adam(0.1), js.mask_updates(masks)),
    }[kind]()

    def advance(run, steps):
        def step(_, run):
            grads = jax.tree.map(lambda w: jnp.cos(w + jnp.arange(6.0)[None]), run["params"])
            if kind == "embedding":
                rows = grads["dense"]["kernel"][:3]
                grads = {"dense": {"kernel": js.embedding.RowGrad(jnp.array([5, 1, 5]), rows)}}
            updates, state = tx.update(grads, run["state"], run["params"])
            return {"params": js.embedding.apply_updates(run["params"], updates), "state": state}

        return jax.lax.fori_loop(0, steps, step, run)

    return {"params": params, "state": tx.init(params)}, advance


def from_pickle(kind, blank):
    return pickle.loads((SAVED / f"{kind}.pickle").read_bytes())


def from_flax(kind, blank):
    return flax.serialization.from_bytes(blank, (SAVED / f"{kind}.msgpack").read_bytes())


def from_orbax(kind, blank):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(SAVED / f"{kind}.orbax", blank)


@pytest.mark.parametrize("kind", KINDS)
def test_a_released_state_resumes(kind):
    # Another seed, so that the weights and the masks can only come from the file.
    blank, advance = start(kind, seed=1)
    advance = jax.jit(advance)
    expected = np.load(SAVED / f"{kind}.npy")
    for restore in (from_pickle, from_flax, from_orbax):
        run = restore(kind, blank)
        assert jax.tree.structure(run) == jax.tree.structure(blank)
        kernel = advance(jax.device_get(run), 4)["params"]["dense"]["kernel"]
        np.testing.assert_allclose(kernel, expected, rtol=1e-5, atol=1e-6)
        np.testing.assert_array_equal(kernel == 0, expected == 0)


if __name__ == "__main__":
    folder = SAVED.with_name(js.__version__)
    folder.mkdir(parents=True)
    for kind in KINDS:
        run, advance = start(kind, seed=0)
        run = advance(run, 3)
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(jax.device_get(run)))
        (folder / f"{kind}.msgpack").write_bytes(flax.serialization.to_bytes(run))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"{kind}.orbax", run)
        (folder / f"{kind}.orbax" / "commit_success.txt").write_text("")  # It names this folder.
        np.save(folder / f"{kind}.npy", advance(run, 4)["params"]["dense"]["kernel"])
