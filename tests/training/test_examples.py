"""The Fashion-MNIST examples and their loader, on a few made-up images."""

import gzip

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.dynamic_scale import DynamicScale
from flax.training.train_state import TrainState

import jaxsparse as js
from examples import (
    fashion_mnist_data,
    fashion_mnist_float16,
    fashion_mnist_linen,
    fashion_mnist_nnx,
    sparse_form_linen,
    sparse_form_nnx,
)
from examples.fashion_mnist_data import FILES, DataError, load
from tests.training.helper import KERNEL, assert_same_bits, kernel, make_params

LABELS = np.arange(20, dtype=np.uint8) % 10
IMAGES = np.random.default_rng(0).integers(256, size=(10, 28, 28), dtype=np.uint8)[LABELS]


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.tobytes())


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for name, array in zip(FILES, [IMAGES, LABELS, IMAGES[:10], LABELS[:10]], strict=True):
        (tmp_path / "data" / name).write_bytes(idx(array))
    return tmp_path / "data"


def test_loading_a_folder(folder):
    train, test = load(folder)
    np.testing.assert_allclose(train.images, IMAGES / 255, rtol=1e-6)
    assert (train.images.dtype, test.labels.dtype) == (np.float32, np.int32)
    assert test.labels.tolist() == list(range(10))


def test_without_debians_folder_the_data_is_downloaded_once(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(fashion_mnist_data, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    load(url=folder.as_uri())
    train, _ = load(url=(tmp_path / "gone").as_uri())
    np.testing.assert_array_equal(train.labels, LABELS)


@pytest.mark.parametrize("served", [None, b"<html>Not found</html>"])
def test_a_failed_download_says_what_to_do_and_keeps_nothing(folder, tmp_path, served):
    (folder / FILES[0]).unlink()
    if served:
        (folder / FILES[0]).write_bytes(served)
    with pytest.raises(DataError, match="apt install dataset-fashion-mnist"):
        load(tmp_path / "empty", url=folder.as_uri())
    assert not list(tmp_path.glob("empty/*"))


@pytest.mark.parametrize(
    "content",
    [idx(IMAGES)[:99], gzip.compress(b"\0\0\x08\x01\0\0\0\x09")],
    ids=["cut short", "no values"],
)
def test_a_damaged_file_is_named(folder, content):
    (folder / FILES[0]).write_bytes(content)
    with pytest.raises(DataError, match=f"{FILES[0]} is damaged"):
        load(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "density"),
    [(fashion_mnist_linen, 0.05), (fashion_mnist_nnx, 0.1), (fashion_mnist_float16, 0.5)],
    ids=["linen", "nnx", "float16"],
)
def test_the_examples_learn_and_end_sparse(example, density, folder, capsys):
    trained = example.main(["--data", str(folder), "--steps", "30"])
    leaves = jax.tree.leaves(getattr(trained, "params", trained))
    assert js.density([x for x in leaves if x.ndim == 2]) == pytest.approx(density, abs=2e-3)
    assert float(capsys.readouterr().out.split("Test accuracy: ")[1].split("%")[0]) >= 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "density"),
    [(sparse_form_linen, 0.05), (sparse_form_nnx, 0.1)],
    ids=["linen", "nnx"],
)
def test_the_examples_in_sparse_form_learn_and_end_sparse(example, density, folder, capsys):
    trained = example.main(["--data", str(folder), "--steps", "30"])
    assert js.density(getattr(trained, "params", trained)) == pytest.approx(density, abs=3e-3)
    assert float(capsys.readouterr().out.split("Test accuracy: ")[1].split("%")[0]) >= 50


def test_a_skipped_float16_step_moves_neither_weights_nor_masks_nor_schedule():
    state = TrainState.create(
        apply_fn=lambda variables, x: jnp.float32(x @ jnp.float16(kernel(variables["params"]))),
        params=make_params(),
        tx=js.sparsify(optax.adam(0.1), js.Gradual(js.NM(2, 4), end=0)),
    ).replace(step=jnp.int32(0))
    batch = np.ones((2, 8), np.float16), np.array([0, 1])

    skipped, scale = fashion_mnist_float16.train_step(state, DynamicScale(scale=2.0**40), *batch)
    assert scale.scale == 2.0**39
    assert_same_bits(skipped, state)

    taken, _ = fashion_mnist_float16.train_step(skipped, DynamicScale(scale=1.0), *batch)
    assert taken.opt_state.sparse_step == 1
    assert js.get_masks(taken)[KERNEL].sum() == 24
