"""`freeze`, by itself and with jax2onnx."""

import os

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse.ir.frozen import freeze

with_jax2onnx = pytest.mark.skipif(
    not os.environ.get("JAXSPARSE_THIRD_PARTY"), reason="`nox -s recipes` runs it"
)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def plain():
    def fn(p, x):
        hidden = jnp.tanh(jnp.einsum("btij,jki->btk", x, p["up"]))
        return hidden @ p["down"].T

    return fn, {"up": normal(3, 8, 2), "down": normal(4, 8)}, normal(3, 5, 2, 3)


def pooled():
    def fn(p, x):
        x = jnp.pad(x, ((0, 0), (2, 0), (1, 1), (0, 0)), constant_values=0.5)
        hidden = x @ p["up"] - 9  # Below zero, so that padding with zeros would show.
        return nn.max_pool(hidden, (3, 2), (2, 1), ((1, 2), (0, 1))) @ p["down"]

    return fn, {"up": normal(3, 8), "down": normal(8, 2)}, normal(3, 5, 4, 3)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 8, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(8, use_running_average=True, rngs=rngs)
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 8, decode=False, rngs=rngs)

    def __call__(self, x):
        x = self.linear(nnx.relu(self.norm(self.conv(x))))
        return x + self.attention(x)


def with_nnx():
    return lambda model, x: model(x), Block(nnx.Rngs(0)), normal(3, 5, 3)


def shrunk(case):
    fn, params, x = case()
    return *js.shrink(fn, params, js.channel_masks(fn, params, x, sparsity=0.5), x), x


@pytest.mark.parametrize("case", [plain, pooled])
def test_a_frozen_function_computes_the_same(case):
    fn, params, x = case()
    expected = jax.jit(fn)(params, x)
    np.testing.assert_allclose(jax.jit(freeze(fn, params, x))(x), expected, atol=1e-4)


def test_other_arguments_are_refused():
    frozen = freeze(lambda p, x, power: p * x**power, 2.0, normal(3), 2)
    for args in [(normal(4), 2), (normal(3), 3)]:
        with pytest.raises(ValueError, match=r"frozen for the arrays \[float32\[3\]\]"):
            frozen(*args)


@with_jax2onnx
@pytest.mark.parametrize(("case", "weights"), [(plain, 2), (pooled, 2), (with_nnx, 5)])
def test_jax2onnx_converts_any_batch_size_and_each_weight_is_a_matmul(case, weights):
    import onnxruntime
    from jax2onnx import to_onnx

    small_fn, small, x = shrunk(case)
    batch = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *x.shape[1:]), x.dtype)
    model = to_onnx(small_fn.freeze(small, batch), [batch], input_names=["x"])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    expected = small_fn(small, x)
    for size in (1, 3):
        np.testing.assert_allclose(
            session.run(None, {"x": x[:size]})[0], expected[:size], atol=1e-4
        )

    stored = {tensor.name for tensor in model.graph.initializer}
    matmuls = [node for node in model.graph.node if node.op_type == "MatMul"]
    assert sum(node.input[1] in stored for node in matmuls) == weights


@with_jax2onnx
def test_jax2onnx_converts_the_result_of_prune_channels():
    import onnxruntime
    from jax2onnx import to_onnx

    fn, params, _ = plain()
    x = normal(32, 5, 2, 3)
    small = js.prune_channels(fn, params, [x], js.Budget(flops=0.5))
    model = to_onnx(small.fn.freeze(small.params, x), [x], input_names=["x"])
    (found,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(found, small.fn(small.params, x), atol=1e-4)


@with_jax2onnx
def test_jax2onnx_without_freeze_gets_advice():
    from jax2onnx import to_onnx

    small_fn, small, x = shrunk(plain)
    with pytest.raises(ValueError, match=r"give it small_fn\.freeze"):
        to_onnx(lambda x: small_fn(small, x), [x])
