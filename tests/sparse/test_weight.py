"""`to_sparse` and `SparseWeight`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.sparse.matmul import take_outputs
from jaxsparse.sparse.weight import format_name
from tests.sparse.products import assert_product, normal, pruned


@pytest.mark.parametrize("density", [0, 0.05, 0.5, 1])
def test_todense_gives_the_masked_weight(density):
    dense, mask = normal(70, 9), pruned(70, 9, density=density) != 0
    weight = js.to_sparse(np.where(mask, dense, np.nan), mask)
    np.testing.assert_array_equal(weight.todense(), dense * mask)
    assert (weight.shape, weight.dtype, weight.density) == ((70, 9), jnp.float32, mask.mean())


def test_a_mask_may_keep_zeros():
    assert js.to_sparse(np.zeros((4, 4)), np.eye(4, dtype=bool)).density == 0.25


@pytest.mark.parametrize("density", [0.05, 0.5])
def test_weights_larger_than_a_chunk(density):
    dense = pruned(2, 700, 403, density=density)
    weight = js.to_sparse(dense, layout=js.Layout(stack=0))
    np.testing.assert_array_equal(weight.todense(), dense)
    quantized = js.to_sparse(dense, layout=js.Layout(stack=0), dtype="int8")
    np.testing.assert_allclose(quantized.todense(), dense, atol=abs(dense).max() / 253)


@pytest.mark.parametrize(
    ("own", "asked", "stored"),
    [("bfloat16", None, "bfloat16"), ("float64", None, "float32"), ("float32", "FP16", "float16")],
)
def test_dtypes(own, asked, stored):
    dense = pruned(8, 8, density=0.5).astype(jnp.dtype(own))
    weight = js.to_sparse(dense, dtype=asked)
    assert weight.dtype == weight.todense().dtype == stored
    assert repr(weight) == f"SparseWeight(shape=(8, 8), bitmask {stored})"
    np.testing.assert_array_equal(weight.todense(), dense.astype(jnp.dtype(stored)))


@pytest.mark.parametrize(("density", "name"), [(0.05, "CSR int8"), (0.5, "bitmask int8")])
def test_int8_is_within_half_a_step_of_each_output(density, name):
    dense = pruned(130, 7, density=density) * np.logspace(-20, 20, 7, dtype=np.float32)
    weight = js.to_sparse(dense, dtype="int8")
    assert format_name(weight) == name
    assert (abs(weight.todense() - dense) <= abs(dense).max(0) / 253.9).all()


@pytest.mark.parametrize("shape", [(576, 192), (1536, 576)])
@pytest.mark.parametrize(("sparsity", "most"), [(0.5, 0.54), (0.9, 0.16)])
def test_bytes(shape, sparsity, most):
    # Outputs of different scales keep different numbers of weights, as trained ones do.
    dense = normal(*shape) * np.linspace(0.5, 2, shape[1], dtype=np.float32)
    weight = js.to_sparse(dense, abs(dense) > np.quantile(abs(dense), sparsity))
    assert weight.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(weight))
    assert weight.nbytes <= most * dense.nbytes


@pytest.mark.parametrize(
    ("shape", "layout", "matrix"),
    [
        ((5, 6), js.Layout(inputs=1, outputs=0), lambda w: w.T),
        ((1, 1, 5, 6), js.Layout(), lambda w: w[0, 0]),
        ((5, 2, 3), js.Layout(inputs=0, outputs=(1, 2)), lambda w: w.reshape(5, 6)),
        ((2, 3, 5), js.Layout(inputs=(1, 0), outputs=2), lambda w: w.swapaxes(0, 1).reshape(6, 5)),
    ],
)
def test_layouts(shape, layout, matrix):
    dense = pruned(*shape, density=0.6)
    weight = js.to_sparse(dense, layout=layout)
    np.testing.assert_array_equal(weight.todense(), dense)
    x = normal(len(matrix(dense)))
    assert_product(js.sparse_matmul(x, weight), x, matrix(dense))


def test_mapping_takes_stack_axes_away_and_stacking_adds_them():
    dense = pruned(5, 2, 6, 3, density=0.5)
    weight = js.to_sparse(dense, layout=js.Layout(inputs=0, outputs=2, stack=(1, 3)))
    np.testing.assert_array_equal(weight.todense(), dense)
    second = jax.tree.map(lambda array: array[1], weight)
    np.testing.assert_array_equal(second.todense(), dense[:, 1])
    assert second.density == (dense[:, 1] != 0).mean()
    twice = jax.tree.map(lambda array: np.stack([array, array]), weight)
    assert twice.shape == (2, 5, 2, 6, 3)


def test_pickles_and_has_a_shape_without_values():
    dense = pruned(8, 8, density=0.5)
    weight = pickle.loads(pickle.dumps(js.to_sparse(dense)))
    np.testing.assert_array_equal(weight.todense(), dense)
    abstract = jax.eval_shape(lambda: weight)
    assert (abstract.shape, abstract.nbytes) == ((8, 8), weight.nbytes)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("density", [0.05, 0.5])
def test_take_outputs(density, dtype):
    table = pruned(11, 70, density=density)
    weight = js.to_sparse(table, layout=js.Layout(inputs=1, outputs=0), dtype=dtype)
    taken = take_outputs(weight, np.array([[0, 10, 1], [7, 99, -3]]))
    expected = table[[[0, 10, 1], [7, 10, 0]],]
    np.testing.assert_allclose(taken, expected, atol=0.02 if dtype == "int8" else 0)


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: js.to_sparse(ONES, ONES), TypeError, "must be bool"),
        (lambda: js.to_sparse(ONES, ONES[0] > 0), ValueError, r"shape \(4,\)"),
        (lambda: js.to_sparse(ONES.astype(np.int8)), TypeError, "floating-point"),
        (lambda: js.to_sparse(ONES, dtype="int4"), ValueError, "float32, bfloat16"),
        (lambda: js.to_sparse(ONES * 1e6, dtype="float16"), ValueError, "cannot hold"),
        (lambda: js.to_sparse(ONES * np.inf, dtype="int8"), ValueError, "int8 cannot hold"),
        (lambda: js.to_sparse(np.ones((3, 3, 4, 4))), ValueError, "no window"),
        (lambda: js.to_sparse(ONES[0]), ValueError, "rank 1"),
        (lambda: js.to_sparse(ONES[:0]), ValueError, "nothing to pack"),
        (lambda: js.to_sparse(ONES, layout=(0, 1)), TypeError, "js.Layout"),
        (lambda: jax.jit(js.to_sparse)(ONES), TypeError, "outside jit"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()
