"""`sparse_matmul` against NumPy in float64, alone and under JAX's transformations."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.sparse import xla
from jaxsparse.sparse.cpu import library
from jaxsparse.sparse.matmul import sparse_matmuls
from jaxsparse.sparse.weight import checked_arrays
from tests.sparse.products import DTYPES, assert_product, normal, pruned

STACK = js.Layout(stack=0)
both_formats = pytest.mark.parametrize("density", [0.06, 0.5], ids=["CSR", "bitmask"])


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("rows", [1, 2, 3, 7, 17, 40, 133])
def test_every_instruction_set_on_random_shapes(rows, configure):
    random = np.random.default_rng(rows)
    x = normal(rows, int(random.integers(1, 300)))
    cases = [
        (pruned(x.shape[1], int(random.integers(1, 300)), density=density), dtype)
        for density in (0, 0.03, 0.2, 0.5, 1)
        for dtype in DTYPES
    ]
    weights = [js.to_sparse(dense, dtype=dtype) for dense, dtype in cases]
    for name in library.instruction_sets():
        configure(instruction_set=name, num_threads=3)
        results = sparse_matmuls(x, weights, implementation="native")
        for y, (dense, dtype) in zip(results, cases, strict=True):
            assert_product(y, x, dense, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_outputs_that_keep_every_weight_beside_those_that_lose_one(dtype, configure):
    x, dense = normal(1, 192), normal(192, 18)
    dense[0, 4] = dense[191, 11] = 0
    for name in library.instruction_sets():
        configure(instruction_set=name)
        assert_product(js.sparse_matmul(x, js.to_sparse(dense, dtype=dtype)), x, dense, dtype)


def test_csr_in_several_passes_over_many_inputs(configure):
    x, dense = normal(70, 3000), pruned(3000, 20, density=0.1)
    for name in library.instruction_sets():
        configure(instruction_set=name)
        assert_product(js.sparse_matmul(x, js.to_sparse(dense)), x, dense)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("rows", [1, 4, 9])
def test_plain_jax_on_random_shapes(rows):
    random = np.random.default_rng(rows)
    x = normal(rows, int(random.integers(1, 200)))
    for density, dtype in zip((0, 0.05, 0.5, 1), np.roll(DTYPES, rows // 2), strict=True):
        dense = pruned(x.shape[1], int(random.integers(1, 40)), density=density)
        y = js.sparse_matmul(x, js.to_sparse(dense, dtype=dtype), implementation="xla")
        assert_product(y, x, dense, dtype)


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize(
    ("rows", "dtype", "n", "m"), [(1, "float32", 2, 4), (3, "int8", 3, 8), (4, "bfloat16", 20, 64)]
)
@pytest.mark.parametrize("shape", [(128, 8), (192, 11)])
def test_the_form_for_accelerators(shape, rows, dtype, n, m, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    mask = normal(shape[0] // m, m, shape[1]).argsort(1).reshape(shape) < n
    dense, x = normal(*shape) * mask, normal(rows, shape[0])
    weight = js.to_sparse(dense, dtype=dtype)
    multiply = jax.jit(functools.partial(xla.matmul, weight.packing.format))
    assert_product(multiply(x, checked_arrays(weight))[:, 0], x, dense, dtype)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((), "bfloat16"), ((2, 3), "float16"), ((0,), "float32")]
)
def test_the_result_has_the_leading_axes_and_dtype_of_x(shape, dtype, implementation):
    x, dense = jnp.asarray(normal(*shape, 20), dtype), pruned(20, 6, density=0.5)
    y = js.sparse_matmul(x, js.to_sparse(dense), implementation=implementation)
    assert y.dtype == dtype
    assert_product(y, x, dense)


def test_more_inputs_than_a_csr_index_holds():
    dense, x = np.zeros((2**16 + 1, 2), np.float32), normal(2**16 + 1)
    dense[-1] = 3
    assert_product(js.sparse_matmul(x, js.to_sparse(dense)), x, dense)


@pytest.mark.mostly_slow(keep_every=3)
@both_formats
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_nan_reaches_the_outputs_that_keep_its_input(rows, density, implementation):
    x, dense = normal(rows, 70), pruned(70, 50, density=density)
    x[0, 5], x[0, 69] = np.nan, np.inf
    y = js.sparse_matmul(x, js.to_sparse(dense), implementation=implementation)
    reached = (dense[5] != 0) | (dense[69] != 0) | (implementation == "xla" and rows > 4)
    np.testing.assert_array_equal(~np.isfinite(y[0]), reached)
    assert np.isnan(y[0])[dense[5] != 0].all()
    assert_product(np.asarray(y)[1:], x[1:], dense)


@pytest.mark.mostly_slow(keep_every=3)
@both_formats
def test_stacks(density, implementation):
    dense, x = pruned(3, 20, 20, density=density), normal(3, 2, 20)
    weight = js.to_sparse(dense, layout=STACK)
    multiply = functools.partial(js.sparse_matmul, implementation=implementation)

    @jax.jit
    def all_ways(x, weight):
        def in_place(_, layer):
            return _, sparse_matmuls(x[0], [weight], layer=layer, implementation=implementation)[0]

        return (
            multiply(x, weight),
            jax.vmap(multiply, (None, 0))(x[0], weight),
            jax.lax.scan(lambda _, layer: (_, multiply(x[0], layer)), None, weight)[1],
            jax.lax.scan(in_place, None, np.array([-1, 1, 7]))[1],
        )

    own_rows, *same_rows = all_ways(x, weight)
    assert_product(own_rows, x, dense)
    for y in same_rows:
        assert_product(y, x[0], dense)


def test_vmap_over_x_is_one_product(kernels):
    dense, x = pruned(20, 6, density=0.5), normal(2, 20, 3)
    mapped = jax.jit(jax.vmap(jax.vmap(js.sparse_matmul, (1, None)), (0, None)))
    assert_product(mapped(x, js.to_sparse(dense)), x.swapaxes(1, 2), dense)
    assert "while" not in mapped.lower(x, js.to_sparse(dense)).as_text()


@pytest.mark.mostly_slow(keep_every=3)
@both_formats
def test_derivatives(density, implementation):
    dense, x, cotangent = pruned(20, 9, density=density), normal(5, 20), normal(5, 9)
    weight = js.to_sparse(dense)

    def loss(x, weight):
        return (js.sparse_matmul(x, weight, implementation=implementation) * cotangent).sum()

    x_grad, grads = jax.jit(jax.grad(loss, (0, 1), allow_int=True))(x, weight)
    assert_product(x_grad, cotangent, dense.T)
    dense_grad = dataclasses.replace(weight, values=grads.values).todense()
    np.testing.assert_allclose(dense_grad, x.T @ cotangent * (dense != 0), atol=1e-5)
    forward = jax.jit(jax.jacfwd(loss))(x, weight)
    assert_product(forward, cotangent, dense.T)


@pytest.mark.mostly_slow(keep_every=5)
@both_formats
@pytest.mark.parametrize("rows", [1, 6])
def test_jax_transposes_it(rows, density, implementation):
    dense, x, cotangent = pruned(2, 20, 20, density=density), normal(rows, 20), normal(rows, 20)
    weight = js.to_sparse(dense, layout=STACK)
    multiply = functools.partial(js.sparse_matmul, implementation=implementation)

    def scanned(x):
        step = jax.checkpoint(lambda x, layer: (multiply(x, layer), None))
        return jax.lax.scan(step, x, weight)[0]

    def mapped(x):
        return jax.vmap(multiply, (None, 0))(x, weight).sum(0)

    for fn, matrix in ((scanned, dense[0] @ dense[1]), (mapped, dense.sum(0))):
        (got,) = jax.jit(jax.linear_transpose(fn, x))(cotangent)
        np.testing.assert_allclose(got, cotangent @ matrix.T, atol=1e-4)


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize(
    "solver", ["cg", pytest.param("gmres", marks=pytest.mark.slow), "bicgstab"]
)
def test_iterative_solvers_and_their_gradients(solver, implementation):
    matrix = pruned(24, 24, density=0.04)
    matrix = 8 * np.eye(24, dtype=np.float32) + (matrix + matrix.T if solver == "cg" else matrix)
    b, weights = normal(24), normal(24, seed=1)
    weight = js.to_sparse(matrix)

    def loss(b, values):
        operator = dataclasses.replace(weight, values=values)
        multiply = functools.partial(
            js.sparse_matmul, weight=operator, implementation=implementation
        )
        x, _ = getattr(jax.scipy.sparse.linalg, solver)(multiply, b, tol=1e-6)
        return x @ weights, x

    (b_grad, values_grad), x = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(b, weight.values)
    expected_x, expected_grad = np.linalg.solve(matrix.T, b), np.linalg.solve(matrix, weights)
    np.testing.assert_allclose(x, expected_x, atol=1e-5)
    np.testing.assert_allclose(b_grad, expected_grad, atol=1e-5)
    matrix_grad = dataclasses.replace(weight, values=values_grad).todense()
    expected = -np.outer(expected_x, expected_grad) * (matrix != 0)
    np.testing.assert_allclose(matrix_grad, expected, atol=1e-5)


def test_the_transpose_of_csr_builds_no_dense_matrix_for_a_vector(implementation):
    weight, x = js.to_sparse(pruned(300, 200, density=0.01)), normal(300)
    multiply = functools.partial(js.sparse_matmul, weight=weight, implementation=implementation)
    text = jax.jit(jax.linear_transpose(multiply, x)).lower(normal(200)).as_text()
    assert "200x300" not in text


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("density", [0.11, 0.14], ids=["CSR", "bitmask"])
def test_one_large_input_leaves_int8_precise_elsewhere(density, rows, implementation):
    dense, x = pruned(2000, 12, density=density), normal(rows, 2000)
    dense[0] = 1000
    x[:, :200] = 0  # The inputs that may share a scale with it.
    y = js.sparse_matmul(x, js.to_sparse(dense, dtype="int8"), implementation=implementation)
    assert np.linalg.norm(y - x @ dense) < 0.01 * np.linalg.norm(x @ dense)


@pytest.mark.parametrize("scale", [1e5, 1e-8])
def test_int8_weights_outside_the_range_of_a_float16_x(scale, implementation):
    dense = pruned(20, 6, density=0.5) * np.float32(scale)
    x = (normal(6, 20) * (1e-3 if scale > 1 else 1e4)).astype(np.float16)
    y = js.sparse_matmul(x, js.to_sparse(dense, dtype="int8"), implementation=implementation)
    assert np.linalg.norm(y - x @ dense) < 0.01 * np.linalg.norm(x @ dense)


def test_second_derivatives_through_int8():
    dense, x = np.float32([[127, 0], [-3, 254]]), normal(2)
    weight = js.to_sparse(dense, dtype="int8")
    hessian = jax.jit(jax.hessian(lambda x: (js.sparse_matmul(x, weight) ** 2).sum()))(x)
    np.testing.assert_allclose(hessian, 2 * dense @ dense.T, rtol=1e-6)


def test_with_64_bit_types(implementation):
    dense, x = pruned(20, 6, density=0.5), normal(2, 20)
    with jax.enable_x64():
        weights = [js.to_sparse(dense), js.to_sparse(dense * (dense > 1))]
        results = sparse_matmuls(x, weights, implementation=implementation)
        with pytest.raises(TypeError, match="x is float64"):
            js.sparse_matmul(x.astype(np.float64), weights[0])
    assert_product(results[0], x, dense)
    assert_product(results[1], x, dense * (dense > 1))


@both_formats
def test_plain_jax_is_exported(density):
    dense, x = pruned(20, 6, density=density), normal(2, 20)
    weight = js.to_sparse(dense)
    fn = jax.jit(lambda x: js.sparse_matmul(x, weight, implementation="xla"))
    for shape in (x.shape, jax.export.symbolic_shape("rows, 20")):
        like = jax.ShapeDtypeStruct(shape, x.dtype)
        exported = jax.export.export(fn, platforms=["cpu", "cuda", "tpu"])(like)
        assert_product(exported.call(x), x, dense)


@both_formats
def test_an_export_that_takes_the_weight_is_serialized(density):
    dense, x = pruned(2, 20, 6, density=density), normal(2, 3, 20)
    weight = js.to_sparse(dense, layout=STACK)
    fn = jax.jit(functools.partial(js.sparse_matmul, implementation="xla"))
    stored = jax.export.export(fn)(x, weight).serialize()
    assert_product(jax.export.deserialize(stored).call(x, weight), x, dense)


def test_the_default_follows_the_platform_that_is_compiled_for(kernels):
    traced = jax.jit(js.sparse_matmul).trace(normal(20), js.to_sparse(normal(20, 6)))
    assert library.TARGET in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_mistakes():
    x, weight = normal(3, 20), js.to_sparse(pruned(20, 6, density=0.5))
    with pytest.raises(ValueError, match="must be the 20 inputs"):
        js.sparse_matmul(x.T, weight)
    with pytest.raises(TypeError, match="x is int32"):
        js.sparse_matmul(x.astype(np.int32), weight)
    with pytest.raises(TypeError, match=r"js\.to_sparse"):
        js.sparse_matmul(x, normal(20, 6))
    with pytest.raises(ValueError, match="'native', 'xla' or None"):
        js.sparse_matmul(x, weight, implementation="cuda")
    with pytest.raises(ValueError, match=r"stack of \(2,\) layers"):
        js.sparse_matmul(x, js.to_sparse(normal(2, 20, 6), layout=STACK))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: jax.tree.map(lambda array: array[0], w),
        lambda w: jax.tree.map(lambda array: array.astype(np.float32), w),
        lambda w: dataclasses.replace(w, values=w.values[:, :100]),
        lambda w: dataclasses.replace(w, values=w.values.astype(np.int8)),
        lambda w: dataclasses.replace(w, offsets=w.offsets[:, 1:]),
        lambda w: dataclasses.replace(w, positions=None),
    ],
)
@both_formats
def test_arrays_that_no_longer_fit_are_refused(density, change):
    weight = change(js.to_sparse(pruned(20, 6, density=density)))
    with pytest.raises(ValueError, match="no longer fit"):
        js.sparse_matmul(normal(20), weight)
