"""Real models of each library: the right leaves are pruned, along the axis that is contracted."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import FrozenDict

import jaxsparse as js
from jaxsparse.core.paths import flatten

KEY = jax.random.key(0)


def filled(init):
    """The tree that `init` makes, with random NumPy values, and without compiling it."""
    rng = np.random.default_rng(0)
    shapes = eqx.filter_eval_shape(init)
    is_shape = lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct)  # noqa: E731
    return jax.tree.map(
        lambda s: rng.standard_normal(s.shape, np.float32) if is_shape(s) else s, shapes
    )


def assert_two_of_four(tree, input_axes):
    pruned, masks = js.prune(tree, js.NM(2, 4))
    assert set(masks) == set(input_axes)
    assert jax.tree.structure(pruned) == jax.tree.structure(tree)
    for path, leaf in flatten(pruned).items():
        if path in masks:
            axes = np.atleast_1d(input_axes[path])
            groups = np.moveaxis(leaf, axes, range(-len(axes), 0)).reshape(-1, 4)
            assert (np.count_nonzero(groups, 1) == 2).all(), path
        else:
            assert leaf is flatten(tree)[path]


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(8, 8)(ids)
        x = nn.Conv(8, (3,))(nn.Conv(8, (3, 3))(x[None])[0])
        x = nn.BatchNorm(use_running_average=True)(x)
        x = nn.MultiHeadAttention(4, name="attention")(x)
        return nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "x")))(x)


@pytest.mark.parametrize("container", [dict, FrozenDict])
def test_linen(container):
    variables = container(filled(lambda: Mixed().init(KEY, jnp.zeros((4, 4), int))))
    axes = {"Conv_0": 1, "Conv_1": 2, "Dense_0": 0, "attention/out": (0, 1)}
    axes |= {f"attention/{name}": 0 for name in ("query", "key", "value")}
    assert_two_of_four(variables, {f"params/{name}/kernel": axis for name, axis in axes.items()})


def scanned(layer, axis=0):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return layer()(nn.LayerNorm()(x)), None

    model = nn.scan(Block, {"params": axis}, split_rngs={"params": True}, length=3)()
    return filled(lambda: model.init(KEY, jnp.ones((4, 4, 8)), None))["params"]


@pytest.mark.parametrize("layer", [lambda: nn.Dense(8), lambda: nn.Conv(8, (3, 3))])
def test_a_scanned_block_has_only_its_kernels_pruned_slice_by_slice(layer):
    params = scanned(layer)
    ((path, mask),) = js.make_masks(params, js.Unstructured(0.5)).items()
    assert path.endswith("kernel")
    assert np.reshape(mask, (3, -1)).mean(1).tolist() == [0.5] * 3
    assert list(js.make_masks(params, js.Rule(js.NM(2, 4), where="**"))) == [path]


@pytest.mark.parametrize(
    ("layer", "axis"),
    [
        (lambda: nn.Dense(8), 1),
        (lambda: nn.Dense(8, name="query"), 0),
        (lambda: nn.Dense(8, name="out"), 0),
        (lambda: nn.MultiHeadAttention(2), 0),
    ],
)
def test_stacks_that_names_cannot_settle_are_refused(layer, axis):
    with pytest.raises(ValueError, match=r"kernel.*trace_registry.*layout="):
        js.make_masks(scanned(layer, axis), js.NM(2, 4))


@pytest.mark.parametrize("view", [lambda model: model, nnx.state])
def test_nnx(view):
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(8, 8, rngs=rngs)
            self.conv = nnx.Conv(8, 4, (3,), rngs=rngs)
            self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
            self.layers = nnx.List([nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])

    axes = {"conv": 1, "layers/0": 0, "attention/out": (0, 1)}
    axes |= {f"attention/{name}": 0 for name in ("query", "key", "value")}
    model = filled(lambda: Model(nnx.Rngs(0)))
    assert_two_of_four(view(model), {f"{name}/kernel": axis for name, axis in axes.items()})


def test_equinox_layers_are_known_by_their_class():
    def build():
        keys = jax.random.split(KEY, 3)
        return [
            eqx.nn.Embedding(8, 8, key=KEY),
            eqx.nn.Conv2d(8, 4, 3, key=KEY),
            eqx.nn.LayerNorm((4, 8)),
            eqx.nn.MLP(8, 2, 4, 1, key=KEY),
            eqx.filter_vmap(lambda key: eqx.nn.Linear(8, 4, key=key))(keys),
            eqx.nn.GRUCell(8, 4, key=KEY),
        ]

    axes = {"1/weight": 1, "3/layers/0/weight": 1, "3/layers/1/weight": 1, "4/weight": 2}
    assert_two_of_four(filled(build), axes | {"5/weight_ih": 1, "5/weight_hh": 1})


def test_haiku():
    def forward(ids):
        x = hk.Conv2D(8, 3)(hk.Embed(8, 4)(ids))
        x = hk.LayerNorm((-2, -1), True, True, param_axis=(-2, -1))(hk.Conv2DTranspose(4, 3)(x))
        return hk.nets.MLP([8])(x)

    params = filled(lambda: hk.transform(forward).init(KEY, jnp.zeros((1, 4, 4), int)))
    assert_two_of_four(params, {"conv2_d/w": 2, "conv2_d_transpose/w": 3, "mlp/~/linear_0/w": 0})


def test_pytorch_names():
    shapes = {
        "model.embed_tokens.weight": (8, 4),
        "model.layers.0.mlp.up_proj.weight": (2, 8),
        "model.layers.0.input_layernorm.weight": (4, 4),
        "patch_embed.proj.weight": (2, 4, 3, 3),
        "h.0.attn.bias": (1, 1, 4, 4),
        "wpe.weight": (8, 4),
    }
    params = filled(lambda: {name: jnp.ones(shape) for name, shape in shapes.items()})
    assert_two_of_four(
        params, {"model.layers.0.mlp.up_proj.weight": 1, "patch_embed.proj.weight": 1}
    )


def test_a_registered_node():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Layer:
        kernel: jax.Array
        value: jax.Array

    tree = filled(lambda: {"layer": Layer(jnp.ones((8, 3)), jnp.ones((8, 3)))})
    assert js.paths(tree) == ["layer/kernel", "layer/value"]
    assert_two_of_four(tree, {"layer/kernel": 0})


@pytest.mark.parametrize(
    "call",
    [
        lambda params: js.prune(params, js.NM(2, 4)),
        lambda params: js.summary(params),
        lambda params: js.apply_masks(params, {"dense/kernel": jnp.ones((4, 4), bool)}),
        lambda params: js.cost(lambda p, x: x, params, jnp.ones(4)),
    ],
    ids=["prune", "summary", "apply_masks", "cost"],
)
def test_the_tensors_of_other_libraries_are_refused(call):
    class Variable:  # As in Keras, whose dtypes are strings.
        shape, dtype = (4, 4), "float32"

    with pytest.raises(TypeError, match=r"'dense/kernel' is a Variable, not a JAX .* v\.value"):
        call({"dense": {"kernel": Variable()}})
