"""Layers that are too large to be dense."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from flax import linen as nn
from jax.nn import initializers

import jaxsparse as js
from jaxsparse.ir.program import Op
from tests.sparse_form.helpers import KEY, normal, stepper


def test_no_array_has_the_dense_size(monkeypatch):
    sizes, bind = [], Op.bind

    def watched(op, *values, **changes):
        results = bind(op, *values, **changes)
        sizes.extend(np.size(result) for result in results)
        return results

    monkeypatch.setattr(Op, "bind", watched)
    model, x = nn.Dense(20_000), normal(2, 10_000)
    spec = js.Unstructured(0.9999)
    tracemalloc.start()
    try:
        js.init_sparse(model.apply, lambda key: model.init(key, x), spec, x, key=KEY)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 20_000 <= max(sizes) < 40_000
    assert peak < 20e6  # A mask would take 200 MB.


INPUTS, OUTPUTS, KEPT = 70_000, 40_000, 56_000


def huge_loss(params, x):
    return jnp.sum((x @ params["w"]) ** 2) / 2


def huge_layer(**options):
    def init(key):
        return {"w": initializers.lecun_normal()(key, (INPUTS, OUTPUTS))}

    x = normal(3, INPUTS)
    spec = js.Unstructured(1 - KEPT / (INPUTS * OUTPUTS))
    return *js.init_sparse(huge_loss, init, spec, x, key=KEY, **options), x


def as_scipy(weight, values):
    """As (outputs, inputs), without candidates."""
    offsets = np.asarray(weight.offsets)
    indices = np.asarray(weight.indices)[: offsets[-1]]
    slots = np.asarray(weight.slots)[: offsets[-1]]
    matrix = scipy.sparse.csr_array(
        (np.asarray(values)[slots], indices, offsets), (OUTPUTS, INPUTS)
    )
    assert matrix.has_canonical_format  # Sorted, and distinct.
    assert (slots < KEPT).sum() == KEPT
    assert 65_536 < indices.max() < INPUTS
    return matrix


def assert_equals_scipy(fast_fn, fast, x):
    weight = fast["w"]
    matrix = as_scipy(weight, weight.values)
    y = matrix @ x.T
    loss, grads = jax.value_and_grad(fast_fn, allow_int=True)(fast, x)
    assert loss == pytest.approx(np.sum(y.astype(float) ** 2) / 2, rel=1e-4)
    outputs, inputs = matrix.tocoo().coords
    wanted = np.sum(y[outputs] * x.T[inputs], axis=1)
    np.testing.assert_allclose(as_scipy(weight, grads["w"].values).data, wanted, atol=1e-4)


def test_a_layer_beyond_32_bits():
    fast_fn, fast, x = huge_layer()
    assert_equals_scipy(fast_fn, fast, x)
    assert fast_fn(fast, x) == pytest.approx(3 * OUTPUTS / 2, rel=0.05)  # Outputs of variance 1.
    assert js.density(fast) == pytest.approx(KEPT / (INPUTS * OUTPUTS))
    assert "2,800,000,000 values in 1 array, >99.9% sparse" in str(js.summary(fast))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "candidates"), [(js.SET, 0), (js.GSE, 1)])
def test_a_layer_beyond_32_bits_changes_its_pattern(method, candidates):
    fast_fn, fast, x = huge_layer(candidates=candidates)
    tx = js.sparsify(optax.adam(0.02), method(end=100, every=2, key=KEY))
    state, trained = tx.init(fast), fast
    step = stepper(fast_fn, tx).lower(fast, state, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < 50e6
    for _ in range(5):
        trained, state = step(trained, state, x)
    assert_equals_scipy(fast_fn, trained, x)
    assert fast_fn(trained, x) < fast_fn(fast, x)
    ones = np.ones(fast["w"].values.shape)
    stayed = (as_scipy(fast["w"], ones) * as_scipy(trained["w"], ones)).nnz
    assert 0.4 * KEPT < stayed < 0.9 * KEPT
    assert js.density(trained) == js.density(fast)
    churn = js.mask_metrics(trained, fast)["churn"]
    assert churn == pytest.approx(2 * (KEPT - stayed) / (INPUTS * OUTPUTS))
