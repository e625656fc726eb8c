"""The trainable matmul and its derivatives, against NumPy and the dense matmul."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.sparse.cpu import library
from tests.sparse_form.helpers import assert_close, normal, one_weight, random_mask

KINDS = {
    "single": {},
    "tiny blocks": {"block": (4, 2)},
    "blocks": {"block": (8, 16)},
    "blocks per output": {"block": (8, 16), "per_output": True},
}


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    if request.param == "native" and (library.problem() or jax.default_backend() != "cpu"):
        pytest.skip("needs the CPU kernels")
    return request.param


def layer(shape=(48, 64), density=0.3, **options):
    mask = random_mask(shape, density, **options)
    dense = normal(*shape) * mask
    return one_weight(dense, mask), dense, mask


@jax.jit(static_argnums=3)
def all_three(weight, x, y, implementation):
    """The matmul, and the gradients of x and of the weight for the cotangent y."""
    matmul = functools.partial(js.sparse_matmul, implementation=implementation)
    result, back = jax.vjp(matmul, x, weight)
    x_grad, weight_grad = back(y)
    return result, x_grad, weight.replace(values=weight_grad.values).todense()


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.accelerator
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rows", [1, 45])
def test_the_three_matmuls_equal_numpy(kind, rows, implementation):
    weight, dense, mask = layer(**KINDS[kind])
    assert weight.grid.block == KINDS[kind].get("block", (1, 1))
    assert weight.grid.per_output == (kind == "blocks per output")
    assert weight.values.size == mask.sum()
    x, y = normal(rows, 48), normal(rows, 64)
    with jax.default_matmul_precision("float32"):
        got = all_three(weight, x, y, implementation)
    assert_close(got, (x @ dense, y @ dense.T, x.T @ y * mask))


@pytest.mark.parametrize(("density", "rows"), [(0, 3), (1, 3), (0.3, 0)])
def test_empty_and_full_weights_and_an_empty_batch(density, rows, implementation):
    weight, dense, mask = layer((7, 5), density)
    x, y = normal(rows, 7), normal(rows, 5)
    assert_close(all_three(weight, x, y, implementation), (x @ dense, y @ dense.T, x.T @ y * mask))


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_dtype(dtype, implementation):
    _, dense, mask = layer()
    dense, x, y = (each.astype(dtype) for each in (dense, normal(5, 48), normal(5, 64)))
    got = all_three(one_weight(dense, mask), x, y, implementation)
    assert {each.dtype for each in got} == {np.dtype(dtype)}
    dense, x, y = (each.astype(float) for each in (dense, x, y))
    assert_close(got, (x @ dense, y @ dense.T, x.T @ y * mask), atol=0.08)


def test_every_instruction_set_gives_one_result_for_any_number_of_threads(monkeypatch):
    if library.problem() or jax.default_backend() != "cpu":
        pytest.skip("needs the CPU kernels")
    weight, dense, mask = layer((3000, 700), 0.05)
    x, y = normal(300, 3000), normal(300, 700)
    try:
        for name in library.instruction_sets():
            monkeypatch.setenv("JAXSPARSE_INSTRUCTION_SET", name)
            results = []
            for threads in (1, 2, 11):
                monkeypatch.setenv("JAXSPARSE_NUM_THREADS", str(threads))
                library.configure()
                results.append(jax.device_get(all_three(weight, x, y, "native")))
            assert_close(results[0], (x @ dense, y @ dense.T, x.T @ y * mask), atol=2e-4)
            for other in results[1:]:
                assert_close(other, results[0], atol=0)
    finally:
        monkeypatch.undo()
        library.configure()


@pytest.mark.mostly_slow(keep_every=2)
def test_second_derivatives_and_per_example_gradients(implementation):
    weight, _, _ = layer((12, 9))
    x = normal(4, 12)

    def sparse_loss(values, x):
        y = js.sparse_matmul(x, weight.replace(values=values), implementation=implementation)
        return jnp.sin(y).sum()

    def dense_loss(values, x):
        return jnp.sin(x @ weight.replace(values=values).todense()).sum()

    for transform in (
        lambda loss: jax.hessian(loss, (0, 1)),
        lambda loss: jax.vmap(jax.grad(loss, (0, 1)), (None, 0)),
        lambda loss: lambda v, x: jax.vmap(jax.grad(loss), (1, None))(jnp.stack([v, -v], 1), x),
    ):
        got, wanted = (jax.jit(transform(f))(weight.values, x) for f in (sparse_loss, dense_loss))
        assert_close(got, wanted)


@pytest.mark.mostly_slow(keep_every=2)
def test_it_is_transposed_and_solved(implementation):
    mask = random_mask((30, 30), 0.1) | np.eye(30, dtype=bool)
    dense = (normal(30, 30) / 4 + 3 * np.eye(30, dtype=np.float32)) * mask
    weight, b = one_weight(dense, mask), normal(30)

    def matmul(x):
        return js.sparse_matmul(x, weight, implementation=implementation)

    assert_close(jax.linear_transpose(matmul, b)(b)[0], dense @ b)
    solve = jax.jit(lambda b: jax.scipy.sparse.linalg.bicgstab(matmul, b, tol=1e-7)[0])
    assert_close(solve(b), np.linalg.solve(dense.T, b))
    assert_close(jax.grad(lambda b: solve(b).sum())(b), np.linalg.solve(dense, np.ones(30)))


def test_it_runs_with_jit_disabled(implementation):
    weight, dense, _ = layer((12, 9))
    with jax.disable_jit():
        got = js.sparse_matmul(normal(2, 12), weight, implementation=implementation)
    assert_close(got, normal(2, 12) @ dense)


def flops(fn, *args):
    return jax.jit(fn).lower(*args).cost_analysis()["flops"]


@pytest.mark.parametrize("per_output", [False, True])
def test_blocks_save_flops_in_plain_jax(per_output):
    weight, dense, mask = layer((512, 512), 0.25, block=(64, 64), per_output=per_output)
    x = normal(64, 512)
    ours = flops(lambda weight, x: js.sparse_matmul(x, weight, implementation="xla"), weight, x)
    assert ours < 1.1 * mask.mean() * flops(jnp.matmul, x, dense)


@pytest.mark.parametrize("kind", ["single", "blocks per output"])
def test_it_is_exported_with_any_batch(kind):
    pytest.importorskip("flatbuffers")
    weight, dense, _ = layer(**KINDS[kind])
    fn = jax.jit(lambda weight, x: js.sparse_matmul(x, weight, implementation="xla"))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 48"), np.float32)
    exported = jax.export.export(fn, platforms=["cpu", "cuda", "tpu"])(weight, like)
    loaded = jax.export.deserialize(exported.serialize())
    assert_close(loaded.call(weight, normal(3, 48)), normal(3, 48) @ dense)
