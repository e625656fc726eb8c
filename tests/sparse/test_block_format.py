"""Block-sparse weights in plain JAX, against NumPy."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxsparse as js
from jaxsparse.sparse.matmul import take_outputs
from jaxsparse.sparse.weight import format_name
from tests.sparse.products import DTYPES, assert_product, normal
from tests.sparse.test_sharded_matmul import put, run_apart

# Blocks of inputs by blocks of outputs, which keep two, none, one and two.
PATTERN = np.array([[1, 0, 0, 0], [0, 0, 0, 1], [1, 0, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
MASK = np.kron(PATTERN, np.ones((96, 32), bool))
DENSE = normal(*MASK.shape) * MASK

pack = functools.partial(js.to_sparse, implementation="xla")


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("dtype", DTYPES)
def test_products_lookups_and_the_dense_form(dtype):
    weight = pack(np.where(MASK, DENSE, np.nan), MASK, dtype=dtype)
    assert (format_name(weight), weight.density) == (f"blocks {dtype}", MASK.mean())
    for x in (normal(480), normal(2, 5, 480)):
        assert_product(js.sparse_matmul(x, weight), x, DENSE, dtype)
    rounding = 0 if dtype == "float32" else 0.02
    np.testing.assert_allclose(np.float32(weight.todense()), DENSE, atol=rounding)
    outputs = np.array([0, 40, 70, 127])
    np.testing.assert_allclose(take_outputs(weight, outputs), DENSE.T[outputs], atol=rounding)


def test_a_stack_of_weights_larger_than_a_chunk():
    pattern = normal(2, 32, 12) > 0.8
    dense = normal(2, 1024, 384) * np.kron(pattern, np.ones((32, 32), bool))
    weight, x = pack(dense, layout=js.Layout(stack=0), dtype="int8"), normal(2, 3, 1024)
    assert format_name(weight) == "blocks int8"
    assert_product(js.sparse_matmul(x, weight), x, dense, "int8")


@pytest.mark.parametrize(
    "pattern",
    [np.kron(PATTERN, np.ones((16, 16))), np.kron(np.tri(4), np.ones((32, 32)))],
    ids=["small blocks", "a full column of blocks"],
)
def test_blocks_that_would_save_nothing_are_a_bitmask(pattern):
    assert format_name(pack(pattern)) == "bitmask float32"


def test_the_kernels_keep_their_own_formats(kernels):
    assert format_name(js.to_sparse(DENSE)) == "bitmask float32"
    with pytest.raises(ValueError, match="packed as blocks for plain JAX"):
        js.sparse_matmul(normal(480), pack(DENSE), implementation="native")


def test_derivatives_give_the_padding_nothing():
    weight, x, cotangent = pack(DENSE), normal(5, 480), normal(5, 128)
    loss = jax.grad(lambda x, w: (js.sparse_matmul(x, w) * cotangent).sum(), (0, 1), allow_int=True)
    x_grad, grads = jax.jit(loss)(x, weight)
    assert_product(x_grad, cotangent, DENSE.T)
    dense_grad = dataclasses.replace(weight, values=grads.values).todense()
    np.testing.assert_allclose(dense_grad, x.T @ cotangent * MASK, atol=1e-5)
    assert np.count_nonzero(grads.values) == MASK.sum()


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_rows_and_outputs_stay_on_their_devices(kind):
    mesh, x = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2), normal(6, 480)
    weight = pack(put(DENSE, mesh, None, "model"))
    assert format_name(weight) == "blocks float32"
    y = run_apart(js.sparse_matmul, put(x, mesh, "data"), weight)
    assert y.sharding.shard_shape(y.shape) == (3, 64)
    assert_product(y, x, DENSE)


def test_an_accelerated_model_saves_flops_and_is_exported():
    def fn(params, x):
        return x @ params["kernel"].T

    params, x = {"kernel": DENSE.T}, normal(16, 480)
    options = {"implementation": "xla", "only_if_faster": False}
    fast_fn, fast = js.accelerate(fn, params, {"kernel": MASK.T}, x, **options)
    assert fast_fn.report.weights["kernel"].format == "blocks float32"
    flops = jax.jit(fast_fn).lower(fast, x).compile().cost_analysis()["flops"]
    assert flops < 0.45 * 2 * len(x) * DENSE.size  # Two blocks of five.
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 480"), x.dtype)
    exported = jax.export.export(jax.jit(fast_fn), platforms=["cpu", "cuda", "tpu"])(fast, batch)
    assert_product(jax.export.deserialize(exported.serialize()).call(fast, x), x, DENSE)
