"""What the rest of the library makes of a tree that holds weights stored sparse."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse.core.stored_sparse import StoredSparse
from tests.sparse.products import normal, pruned

DENSE = {
    "a": {"kernel": pruned(70, 9, density=0.5), "bias": normal(9)},
    "b": {"kernel": pruned(9, 40, density=0.05)},
}


@pytest.fixture(scope="module")
def fast():
    return jax.tree.map(lambda w: js.to_sparse(w) if w.ndim == 2 else w, DENSE)


def test_density_and_paths_are_those_of_the_dense_tree(fast):
    expected = np.mean(np.concatenate([w.ravel() != 0 for w in jax.tree.leaves(DENSE)]))
    assert js.density(fast) == pytest.approx(expected, rel=1e-12)
    assert jax.jit(js.density)(fast) == pytest.approx(expected)
    assert js.paths(fast) == js.paths(DENSE)
    with pytest.raises(TypeError, match="has no values"):
        js.density(jax.eval_shape(lambda: fast["b"]))


def test_the_summary_has_one_row_for_each_weight(fast):
    rows = {row.path: row for row in js.summary(fast).rows}
    assert list(rows) == js.paths(DENSE)
    for name in "ab":
        row, dense = rows[f"{name}/kernel"], DENSE[name]["kernel"]
        assert (row.shape, row.pruned) == (dense.shape, np.sum(dense == 0))
        assert (row.masked, row.note) == (True, "stored sparse")


def test_inside_an_nnx_variable():
    layer = nnx.Linear(70, 9, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel = nnx.Param(js.to_sparse(DENSE["a"]["kernel"]))
    (row,) = js.summary(layer).rows
    assert 1 - row.sparsity == pytest.approx(np.mean(DENSE["a"]["kernel"] != 0))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Huge(StoredSparse):
    counts: jax.Array

    shape = (100_000, 100_000)

    def kept_counts(self):
        return self.counts

    def todense(self):
        raise AssertionError("It would take 40 GB.")


def test_counts_beyond_32_bits_need_no_dense_array():
    tree = {"kernel": Huge(np.full(3, 2 * 10**9, np.int32))}
    assert js.density(tree) == 0.6
    assert jax.jit(js.density)(tree) == pytest.approx(0.6)
    assert js.summary(tree).rows[0].pruned == 4 * 10**9


NEED_DENSE = {
    "save": lambda tree, folder: js.save(folder / "model.safetensors", tree, {}),
    "state_dict": lambda tree, _: js.state_dict(tree),
    "prune": lambda tree, _: js.prune(tree, js.Unstructured(0.5)),
    "make_masks": lambda tree, _: js.make_masks(tree, js.Unstructured(0.5)),
    "masks_from_zeros": lambda tree, _: js.masks_from_zeros(tree),
    "check": lambda tree, _: js.check(tree, js.Unstructured(0.5)),
    "apply_masks": lambda tree, _: js.apply_masks(tree, {}),
    "sparsify": lambda tree, _: js.sparsify(
        optax.sgd(0.1), js.Gradual(js.Unstructured(0.5), end=9)
    ).init(tree),
    "cost": lambda tree, _: js.cost(lambda p: p["a"]["bias"], tree),
    "accelerate": lambda tree, _: js.accelerate(lambda p: p["a"]["bias"], tree, {}),
}


@pytest.mark.parametrize("name", NEED_DENSE)
def test_what_needs_dense_arrays_refuses(name, fast, tmp_path):
    with pytest.raises(TypeError, match="'a/kernel' is a SparseWeight"):
        NEED_DENSE[name](fast, tmp_path)
    assert not list(tmp_path.iterdir())
