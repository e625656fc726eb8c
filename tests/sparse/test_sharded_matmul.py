"""`sparse_matmul` with its rows, or its weight's outputs, on several devices."""

import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from jaxsparse.sparse.matmul import take_outputs
from tests.sparse.products import assert_product, normal, pruned

COMMUNICATION = re.compile("all-gather|all-reduce|all-to-all|collective-permute")


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["Auto", "Explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("data", "model"), (request.param,) * 2)


def put(array, mesh, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run_apart(fn, *args):
    """The result of a program in which the devices must not exchange anything."""
    compiled = jax.jit(fn).lower(*args).compile()
    assert not COMMUNICATION.search(compiled.as_text())
    return compiled(*args)


@pytest.mark.mostly_slow(keep_every=5)
@pytest.mark.parametrize(("rows", "density"), [(2, 0.5), (2, 0.06), (6, 0.5), (6, 0.06)])
def test_rows_and_outputs_stay_on_their_devices(rows, density, mesh, implementation):
    dense, x = pruned(70, 22, density=density), normal(rows, 1, 70)
    weight = js.to_sparse(put(dense, mesh, None, "model"))
    assert all(leaf.sharding.shard_shape(leaf.shape)[0] == 1 for leaf in jax.tree.leaves(weight))
    multiply = functools.partial(js.sparse_matmul, implementation=implementation)
    y = run_apart(multiply, put(x, mesh, "data"), weight)
    assert y.sharding.shard_shape(y.shape) == (rows // 2, 1, 11)
    assert_product(y, x, dense)


@pytest.mark.mostly_slow(keep_every=2)
def test_a_sharded_batch_under_vmap_and_grad(mesh):
    dense, x = pruned(20, 6, density=0.5), normal(8, 20)
    weight = js.to_sparse(dense)
    each = jax.value_and_grad(lambda row: js.sparse_matmul(row, weight).sum())
    with jax.set_mesh(mesh):
        sums, grads = run_apart(jax.vmap(each), put(x, mesh, ("data", "model")))
    np.testing.assert_allclose(sums, (x @ dense).sum(1), atol=1e-5)
    assert_product(grads, np.ones((8, 6)), dense.T)


def test_sharded_inputs_and_rows_that_share_the_weights_axis(mesh):
    dense, x = pruned(20, 6, density=0.5), normal(8, 20)
    weight = js.to_sparse(put(dense, mesh, "data", "model"))
    assert_product(js.sparse_matmul(put(x, mesh, "model", "data"), weight), x, dense)
    np.testing.assert_array_equal(weight.todense(), dense)
    np.testing.assert_array_equal(take_outputs(weight, np.array([5, 0])), dense.T[[5, 0]])


def test_shardings_that_only_jit_knows():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    dense, x = pruned(20, 6, density=0.5), normal(8, 20)
    fn = jax.jit(js.sparse_matmul, in_shardings=(NamedSharding(mesh, P("data")), None))
    assert_product(run_apart(fn, x, js.to_sparse(dense)), x, dense)


@pytest.mark.mostly_slow(keep_every=2)
def test_under_shard_map(mesh):
    dense, x = pruned(20, 6, density=0.5), normal(8, 20)
    weight = js.to_sparse(dense)

    @jax.shard_map(mesh=mesh, in_specs=(P("data"), P()), out_specs=(P("data"), P("data"), P()))
    def fn(x, weight):
        y, pull_back = jax.vjp(lambda x: js.sparse_matmul(x, weight), x)
        return y, pull_back(y)[0], jax.lax.psum(y, "data")

    y, grad, total = jax.jit(fn)(put(x, mesh, "data"), weight)
    assert_product(y, x, dense)
    assert_product(grad, y, dense.T)
    np.testing.assert_allclose(total, (x[:4] + x[4:]) @ dense, atol=1e-5)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("split", ["rows", "outputs"])
def test_the_program_holds_no_address_that_would_defeat_the_cache(split, kind, kernels):
    mesh = jax.make_mesh((2,), ("devices",), (kind,))
    dense, x = pruned(20, 6, density=0.5), normal(4, 20)
    weight = js.to_sparse(put(dense, mesh, None, "devices" if split == "outputs" else None))
    x = put(x, mesh, "devices" if split == "rows" else None)
    assert "CustomSPMDPartitioning" not in jax.jit(js.sparse_matmul).lower(x, weight).as_text()
    assert_product(run_apart(js.sparse_matmul, x, weight), x, dense)
    with jax.set_mesh(mesh):
        assert_product(run_apart(jax.vmap(js.sparse_matmul, (0, None)), x, weight), x, dense)


@pytest.mark.mostly_slow(keep_every=3)
def test_a_sharded_stack_and_its_transpose(mesh, implementation):
    dense, x = pruned(2, 20, 6, density=0.5), normal(2, 5, 20)
    weight = js.to_sparse(put(dense, mesh, "data", None, "model"), layout=js.Layout(stack=0))

    @jax.jit
    def there_and_back(x, weight):
        multiply = functools.partial(js.sparse_matmul, weight=weight, implementation=implementation)
        y = multiply(x)
        return y, jax.linear_transpose(multiply, x)(y)[0]

    with jax.set_mesh(mesh):
        y, back = there_and_back(put(x, mesh, "data"), weight)
    assert_product(y, x, dense)
    assert_product(back, y, dense.mT)


def test_a_mesh_with_both_kinds_of_axis(implementation):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit, AxisType.Auto))
    dense, x = pruned(20, 6, density=0.5), normal(6, 20)
    weight = js.to_sparse(put(dense, mesh, None, "model"))
    multiply = functools.partial(js.sparse_matmul, implementation=implementation)
    assert_product(run_apart(multiply, put(x, mesh, "data"), weight), x, dense)
