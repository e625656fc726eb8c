"""Params and state in sparse form are saved and resumed, and released files keep opening.

`python -m tests.sparse_form.test_checkpoints` wrote the stored files. Never write them again.
"""

import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxsparse as js
from tests.sparse_form.helpers import KEY, assert_close, normal, random_mask, stepper, trainable

STORED = Path(__file__).parents[1] / "data" / "formats" / "trainable-v1"
X = normal(5, 16)


def loss(params, x):
    for name in ("single", "blocks", "dense"):
        x = jax.numpy.tanh(x @ params[name])
    return x.var()


def start():
    params = {name: normal(16, 16, seed=len(name)) for name in ("single", "blocks", "dense")}
    masks = {
        "single": random_mask((16, 16), 0.2),
        "blocks": random_mask((16, 16), 0.25, (2, 4), per_output=True),
        "dense": random_mask((16, 16), 0.7),
    }
    fast_fn, fast = trainable(loss, params, masks, X, candidates=1.0, only_if_faster=True)
    tx = js.sparsify(optax.adam(0.01), js.GSE(end=20, every=2, key=KEY))
    return stepper(fast_fn, tx), {"params": fast, "state": tx.init(fast)}


def advance(step, run, steps):
    params, state = run["params"], run["state"]
    for _ in range(steps):
        params, state = step(params, state, X)
    return {"params": params, "state": state}


@pytest.fixture(scope="module")
def started():
    return start()


def save_with_orbax(folder, run):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, run)


def load_with_orbax(folder, like):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(folder, like)


WAYS = {
    "orbax": (save_with_orbax, load_with_orbax),
    "msgpack": (
        lambda file, run: file.write_bytes(flax.serialization.to_bytes(run)),
        lambda file, like: flax.serialization.from_bytes(like, file.read_bytes()),
    ),
    "pickle": (
        lambda file, run: file.write_bytes(pickle.dumps(jax.device_get(run))),
        lambda file, like: pickle.loads(file.read_bytes()),
    ),
}


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("way", WAYS)
def test_a_run_resumes_bit_for_bit_between_sampling_and_swapping(started, way, tmp_path):
    (step, fresh), (save, load) = started, WAYS[way]
    halfway = advance(step, fresh, 4)
    save(tmp_path / "run", halfway)
    resumed = advance(step, load(tmp_path / "run", fresh), 3)
    assert_close(resumed, advance(step, halfway, 3), atol=0)


@pytest.mark.parametrize("way", WAYS)
def test_version_1_opens(started, way):
    step, fresh = started
    run = WAYS[way][1](STORED.with_suffix(f".{way}"), fresh)
    with np.load(STORED.with_suffix(".npz")) as dense:
        assert_close(js.to_dense(run["params"])[0], dict(dense), atol=0)
    assert advance(step, run, 1)["state"].sparse_step == 5


@pytest.mark.parametrize("name", ["single", "blocks"])
def test_the_manuals_layout_reads_it_without_jaxsparse(name):
    stored = flax.serialization.msgpack_restore(STORED.with_suffix(".msgpack").read_bytes())
    arrays = stored["params"][name]
    version, inputs, outputs, block_inputs, block_outputs, *_ = arrays["header"]
    used = arrays["offsets"][-1]
    blocks = arrays["values"].reshape(-1, block_inputs, block_outputs)[arrays["slots"][:used]]
    parts = blocks.swapaxes(1, 2), arrays["indices"][:used], arrays["offsets"]
    matrix = scipy.sparse.bsr_array(parts, shape=(outputs, inputs))
    assert version == 1
    with np.load(STORED.with_suffix(".npz")) as dense:
        np.testing.assert_array_equal(matrix.toarray().T, dense[name])


@pytest.mark.parametrize(
    ("array", "change", "message"),
    [
        ("header", lambda header: header + np.eye(8, dtype=np.int32)[0], "version 2"),
        ("header", lambda header: header + np.eye(8, dtype=np.int32)[1], r"are \[17, 16"),
        ("values", lambda values: values[1:], "params/single"),
    ],
)
def test_a_checkpoint_of_another_layout_is_refused(started, array, change, message):
    stored = flax.serialization.to_state_dict(started[1])
    stored["params"]["single"][array] = change(stored["params"]["single"][array])
    with pytest.raises(ValueError, match=message):
        flax.serialization.from_state_dict(started[1], stored)


if __name__ == "__main__":
    halfway = advance(*start(), 4)
    for way, (save, _) in WAYS.items():
        save(STORED.with_suffix(f".{way}"), halfway)
    np.savez(STORED.with_suffix(".npz"), **js.to_dense(halfway["params"])[0])
