"""Traced layouts of real layers, against what their gradients show.

Silencing one input feature zeroes the gradients of just the weights that read it. Those share
one index along the input and stack axes, and along no other. Likewise for one output feature.
"""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse.core.paths import flatten, map_leaves, replace_leaves
from tests.graph.helper import normal

KEY = jax.random.PRNGKey(0)
LAST = np.s_[..., 1]
LAST_TWO = np.s_[..., 1, 1]
EXPERT = np.s_[1, ..., 1]


@dataclasses.dataclass
class Case:
    fn: Any
    params: Any
    shape: tuple[int, ...]
    feature: Any = LAST
    out_feature: Any = LAST
    weights: int = 1
    window: int = 0


def linen(module, shape, call=lambda apply, x: apply(x), **options):
    params = jax.eval_shape(lambda x: call(functools.partial(module.init, KEY), x), normal(*shape))
    return Case(lambda p, x: call(functools.partial(module.apply, p), x), params, shape, **options)


def cell(module, weights, paired):
    def call(apply, x):
        result = apply((x, x) if paired else x, x)
        return result[1] if isinstance(result, tuple) else result

    return linen(module, (2, 4), call, weights=weights)


def module(make, shape, **options):
    return Case(lambda model, x: model(x), nnx.eval_shape(make), shape, **options)


def equinox(make, shape, fn=lambda model, x: model(x), **options):
    return Case(fn, eqx.filter_eval_shape(make), shape, **options)


def haiku(fn, shape, **options):
    model = hk.without_apply_rng(hk.transform(fn))
    return Case(model.apply, jax.eval_shape(model.init, KEY, normal(*shape)), shape, **options)


def plain(fn, w_shape, shape, **options):
    return Case(lambda p, x: fn(p["mix"], x), {"mix": normal(*w_shape)}, shape, **options)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(4)(x)), None


def scanned(axis):
    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": 3}

    def call(apply, x):
        result = apply(x, None)
        return result[0] if isinstance(result, tuple) else result

    return linen(nn.scan(nn.remat(Block), **options)(), (2, 4), call)


def mapped(layer):
    return nn.vmap(layer, variable_axes={"params": 0}, split_rngs={"params": True})


class NnxStack(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        loop = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return loop(x, self.layers)


def unrolled(w, x):
    for layer in range(w.shape[1]):
        x = x @ w[:, layer]
    return x


def indexed(w, x):
    return jax.lax.fori_loop(0, 3, lambda layer, x: x @ w[layer].T, x)


def straight_through(w, x):
    quantize = jax.custom_vjp(lambda w: jnp.round(w * 64) / 64)
    quantize.defvjp(lambda w: (quantize(w), None), lambda _, grad: (grad,))
    return x @ quantize(w.T)


def per_device(w, x):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))

    def layer(w, x):
        return x @ jax.lax.all_gather(w, "i", axis=0, tiled=True).T

    return jax.shard_map(layer, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))(w, x)


FIRST = {"feature": 1, "out_feature": 1}
CASES = {
    "Dense": lambda: linen(nn.Dense(3), (2, 4)),
    "Dense in bfloat16": lambda: linen(nn.Dense(3, dtype=jnp.bfloat16), (2, 4)),
    "Dense, boxed": lambda: linen(
        nn.Dense(3, kernel_init=nn.with_logical_partitioning(nn.initializers.ones, ("a", "b"))),
        (2, 4),
    ),
    "DenseGeneral": lambda: linen(
        nn.DenseGeneral((2, 5), axis=(-2, -1)), (2, 3, 4), feature=LAST_TWO, out_feature=LAST_TWO
    ),
    "DenseGeneral with a batch axis": lambda: linen(
        nn.DenseGeneral(5, batch_dims=(0,)), (2, 3, 4), feature=EXPERT, out_feature=EXPERT
    ),
    "Einsum": lambda: linen(nn.Einsum((3, 4, 5), "bi,hid->bdh"), (2, 4), out_feature=LAST_TWO),
    "attention": lambda: linen(
        nn.MultiHeadDotProductAttention(2, qkv_features=6), (1, 3, 4), weights=4
    ),
    "Conv 1-D": lambda: linen(nn.Conv(5, 3), (1, 4, 2), window=1),
    "Conv 2-D": lambda: linen(nn.Conv(5, (3, 3), strides=2), (1, 5, 5, 2), window=2),
    "Conv 3-D": lambda: linen(nn.Conv(3, (2, 2, 2)), (1, 3, 3, 3, 2), window=3),
    "Conv, grouped": lambda: linen(nn.Conv(6, 3, feature_group_count=2), (1, 4, 4), window=1),
    "Conv, depthwise": lambda: linen(nn.Conv(6, 3, feature_group_count=3), (1, 4, 3), window=1),
    "Conv, masked": lambda: linen(nn.Conv(5, 3, mask=np.full((3, 2, 5), 2.0)), (1, 4, 2), window=1),
    "Conv, ensemble": lambda: linen(
        mapped(nn.Conv)(5, 3), (3, 1, 4, 2), feature=EXPERT, out_feature=EXPERT, window=1
    ),
    "ConvTranspose": lambda: linen(nn.ConvTranspose(5, 3, strides=2), (1, 4, 2), window=1),
    "ConvTranspose, flipped": lambda: linen(
        nn.ConvTranspose(5, (3, 3), transpose_kernel=True), (1, 4, 4, 2), window=2
    ),
    "LSTMCell": lambda: cell(nn.LSTMCell(4), 8, paired=True),
    "OptimizedLSTMCell": lambda: cell(nn.OptimizedLSTMCell(4), 8, paired=True),
    "GRUCell": lambda: cell(nn.GRUCell(4), 6, paired=False),
    "experts": lambda: linen(mapped(nn.Dense)(5), (3, 2, 4), feature=EXPERT, out_feature=EXPERT),
    "scan on axis 0": lambda: scanned(0),
    "scan on axis 1": lambda: scanned(1),
    "NNX Linear": lambda: module(lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0)), (2, 4)),
    "NNX attention": lambda: module(
        lambda: nnx.MultiHeadAttention(2, 4, 6, decode=False, rngs=nnx.Rngs(0)),
        (1, 3, 4),
        weights=4,
    ),
    "NNX scan": lambda: module(NnxStack, (2, 4)),
    "Equinox MLP": lambda: equinox(
        lambda: eqx.nn.MLP(4, 3, 5, 1, jnp.tanh, key=KEY), (4,), weights=2
    ),
    "Equinox attention": lambda: equinox(
        lambda: eqx.nn.MultiheadAttention(2, 4, key=KEY), (3, 4), lambda m, x: m(x, x, x), weights=4
    ),
    "Equinox Conv": lambda: equinox(
        lambda: eqx.nn.Conv2d(2, 5, 3, key=KEY), (2, 4, 4), window=2, **FIRST
    ),
    "Equinox ConvTranspose": lambda: equinox(
        lambda: eqx.nn.ConvTranspose1d(2, 5, 3, key=KEY), (2, 4), window=1, **FIRST
    ),
    "Haiku Linear": lambda: haiku(lambda x: hk.Linear(3)(x), (2, 4)),
    "Haiku ConvTranspose": lambda: haiku(
        lambda x: hk.Conv1DTranspose(5, 3)(x), (1, 4, 2), window=1
    ),
    "sliced layers": lambda: plain(unrolled, (4, 3, 4), (2, 4)),
    "indexed layers": lambda: plain(indexed, (3, 4, 4), (2, 4)),
    "weight norm": lambda: plain(lambda w, x: x @ (w / jnp.linalg.norm(w, axis=0)), (4, 3), (2, 4)),
    "quantized": lambda: plain(straight_through, (3, 4), (2, 4)),
    "split": lambda: plain(
        lambda w, x: jnp.hstack([x @ part.T for part in jnp.split(w, 3)]), (6, 4), (2, 4)
    ),
    "per device": lambda: plain(per_device, (6, 4), (2, 4)),
}


def silenced_gradients(case, params):
    """The gradients with one input feature at zero, and with one output feature ignored."""
    weights = {path: leaf for path, leaf in flatten(params).items() if hasattr(leaf, "shape")}

    def forward(weights, x):
        return case.fn(replace_leaves(params, weights), x)

    @jax.jit
    @jax.grad
    def gradients(weights, x, cotangent):
        return jnp.sum(forward(weights, x) * cotangent)

    x = normal(*case.shape)
    cotangent = normal(*jax.eval_shape(forward, weights, x).shape, seed=1)
    quiet_x, quiet_cotangent = x.copy(), cotangent.copy()
    quiet_x[case.feature] = quiet_cotangent[case.out_feature] = 0
    return gradients(weights, quiet_x, cotangent), gradients(weights, x, quiet_cotangent)


def pinned_axes(gradient):
    """The axes along which all the zeros of a gradient have the same index."""
    zeros = np.nonzero(np.asarray(gradient) == 0)
    return {axis for axis, at in enumerate(zeros) if len(set(at)) == 1 < gradient.shape[axis]}


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("name", CASES)
def test_layouts_agree_with_gradients(name):
    case = CASES[name]()
    x = jax.ShapeDtypeStruct(case.shape, np.float32)
    registry = js.trace_registry(case.fn, case.params, x, strict=True)
    found = {p: i for p, i in registry.describe_tree(case.params).items() if i.role == "weight"}
    assert len(found) == case.weights

    params = map_leaves(
        lambda _, leaf: jnp.asarray(normal(*leaf.shape) / 2) if hasattr(leaf, "shape") else leaf,
        case.params,
    )
    by_input, by_output = silenced_gradients(case, params)
    for path, info in found.items():
        axes = info.layout.resolve(by_input[path].ndim)
        reading, writing = pinned_axes(by_input[path]), pinned_axes(by_output[path])
        assert info.declared
        assert len(axes.window) == case.window
        # In a deeper layer, a weight touches either the input or the output.
        assert reading or writing
        assert reading in (set(), {*axes.stack, *axes.inputs})
        assert writing in (set(), {*axes.stack, *axes.outputs})
        if case.weights == 1 and name not in ("weight norm", "Conv, depthwise"):
            assert reading
            assert writing


def test_a_depthwise_convolution_has_one_input_for_each_output():
    case = CASES["Conv, depthwise"]()
    infos = js.trace_registry(case.fn, case.params, normal(*case.shape)).describe_tree(case.params)
    assert case.params["params"]["kernel"].shape == (3, 1, 6)
    assert infos["params/kernel"].layout == js.Layout(inputs=1, outputs=2)


def test_traced_layouts_put_groups_along_the_true_inputs():
    case = scanned(1)
    params = map_leaves(lambda _, leaf: normal(*leaf.shape), case.params)
    registry = js.trace_registry(case.fn, params, normal(2, 4))
    (mask,) = js.make_masks(params, js.NM(2, 4), registry=registry).values()
    assert mask.shape == (4, 3, 4)
    assert np.all(np.sum(mask, axis=0) == 2)
