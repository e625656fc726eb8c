"""Small models and checks shared by the tests of the rewrites."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxsparse as js
from jaxsparse.core.paths import flatten, map_leaves
from jaxsparse.ir.trace import trace


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def weights(**shapes):
    return {name: normal(*shape, seed=k) / 2 for k, (name, shape) in enumerate(shapes.items())}


def randomized(tree):
    """Values for a tree of shapes, with no bias or statistic left at 0 or 1."""
    rng = np.random.default_rng(0)

    def draw(path, leaf):
        if not hasattr(leaf, "shape"):
            return leaf
        values = rng.normal(size=leaf.shape) / np.sqrt(max(np.prod(leaf.shape[:-1]), 4))
        return (np.abs(values) + 0.5 if "var" in path else values).astype(leaf.dtype)

    return map_leaves(draw, tree)


def init(model, *args):
    return randomized(jax.eval_shape(model.init, jax.random.key(0), *args))


def drop(array, axis, positions):
    """A mask for `array` without these positions along an axis."""
    mask = np.ones(array.shape, bool)
    np.moveaxis(mask, axis, 0)[list(positions)] = False
    return mask


def shapes(tree):
    return {path: leaf.shape for path, leaf in flatten(tree).items() if hasattr(leaf, "shape")}


def size(tree):
    return sum(int(np.prod(shape)) for shape in shapes(tree).values())


def operations(fn, params, *args):
    return list(trace(fn, params, *args).program.walk())


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(), 0.01))


def shrunk(fn, params, masks, *args):
    """`shrink`, checked against the masked model."""
    small_fn, small = js.shrink(fn, params, masks, *args)
    assert_close(small_fn(small, *args), jax.jit(fn)(js.apply_masks(params, masks), *args))
    return small_fn, small


def quietly(fn, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", js.RewriteWarning)
        return fn(*args, **kwargs)


def assert_same_gradients(fn, params, masks, small_fn, small, *args):
    """What remains has the gradients that it has in the masked model."""

    def gradient(f, p, masks):
        loss = lambda p: jnp.sin(f(js.apply_masks(p, masks), *args)).sum()  # noqa: E731
        return flatten(jax.jit(jax.grad(loss))(p))

    expected = small_fn.cut(gradient(fn, params, masks))
    cut = gradient(small_fn, small, small_fn.masks)
    joined = (np.concatenate([np.ravel(side[path]) for path in cut]) for side in (cut, expected))
    assert_close(*joined, tolerance=1e-4)


class ResNet(nn.Module):
    width: int = 8
    fused: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        def layer(x, width, shortcut=None, stride=1):
            x = nn.Conv(width, (3, 3), stride)(x)
            if self.fused:
                return js.nn.linen.BatchNormAddAct(not train)(x, shortcut)
            x = nn.BatchNorm(not train)(x)
            return nn.relu(x if shortcut is None else x + shortcut)

        x = layer(x, self.width)
        x = layer(layer(x, self.width), self.width, x)
        x = layer(nn.max_pool(x, (2, 2), (2, 2)), 2 * self.width)
        return nn.Dense(3)(x.mean((1, 2)))


class Block(nn.Module):
    heads: int = 4
    hidden: int = 16

    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(
            self.heads, qkv_features=4 * self.heads, name="attn"
        )
        x += attention(nn.LayerNorm()(x))
        hidden = nn.gelu(nn.Dense(self.hidden, name="up")(nn.LayerNorm()(x)))
        return x + nn.Dense(x.shape[-1], name="down")(hidden)
