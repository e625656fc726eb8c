"""Writing a model another way changes no feature's answer, unless the feature says where and why.

Random operations that preserve values, cuts and joins among them, go round the weights and the
activations of random models. Each feature is compared with its answer for the plain model.
"""

import os
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

import jaxsparse as js
from tests.oneshot.helper import Spy, assert_close, correlated, gram_of, normal, relative_error

SEEDS = range(*map(int, os.environ.get("JAXSPARSE_TEST_SEEDS", "0 15").split()))
"""A longer search sets the variable to its first seed and its limit."""


def straight_through(x):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    return identity(x)


def halves(x, axis, at):
    return lax.slice_in_dim(x, 0, at, axis=axis), lax.slice_in_dim(x, at, None, axis=axis)


def padded(x, axis, at):
    longer = jnp.pad(x, [(at, 1) if k == axis else (0, 0) for k in range(x.ndim)])
    return lax.slice_in_dim(longer, at, at + x.shape[axis], axis=axis)


def two_ways(x, axis, at):
    first, second = halves(x, axis, at)
    return jnp.concatenate([first.T.copy().T, jnp.flip(jnp.flip(second, axis), axis)], axis)


def shuffled(x, axis, at):
    order = np.random.default_rng(at).permutation(x.shape[axis])
    return jnp.take(jnp.take(x, order, axis), np.argsort(order), axis)


# Every feature has to see through these.
COPIES = [
    lambda x, *_: jnp.array(x, copy=True),
    lambda x, *_: jax.device_put(x),
    lambda x, *_: checkpoint_name(x, "value"),
    lambda x, *_: lax.optimization_barrier(x),
    lambda x, *_: lax.optimization_barrier((jnp.ones(2), x))[1],
    lambda x, *_: lax.reduce_precision(x, 8, 23),
    lambda x, *_: with_layout_constraint(x, Layout(tuple(range(x.ndim)))),
    lambda x, *_: jax.jit(jnp.copy)(x),
]
MOVES = [
    lambda x, *_: x.T.T,
    lambda x, axis, _: jnp.expand_dims(x, axis).squeeze(axis),
    lambda x, *_: x.ravel().reshape(x.shape),
    lambda x, axis, _: jnp.flip(jnp.flip(x, axis), axis),
    lambda x, axis, at: jnp.concatenate(jnp.split(x, [at], axis), axis),
    lambda x, axis, at: jnp.concatenate(jnp.split(x, [0, at], axis), axis),
    lambda x, axis, at: jnp.concatenate(halves(x, axis, at), axis),
    lambda x, axis, at: jnp.concatenate(jnp.split(x.ravel(), [at])).reshape(x.shape),
    lambda x, axis, _: jnp.stack(jnp.unstack(x, axis=axis), axis),
    lambda x, axis, at: jnp.roll(jnp.roll(x, at, axis), -at, axis),
    lambda x, *_: jnp.stack([x, x])[1],
    lambda x, *_: jnp.broadcast_to(x, (2, *x.shape))[0],
    lambda x, *_: jax.checkpoint(jnp.copy)(x),
    lambda x, *_: straight_through(x),
    lambda x, *_: lax.cond(True, jnp.copy, lambda x: x, x),
    lambda x, *_: lax.map(jnp.copy, x),
    lambda x, *_: jnp.zeros_like(x).at[...].set(x),
    padded,
    two_ways,
    shuffled,
]


class Model:
    """Embedding, a dense layer with batch norm, and a residual MLP."""

    def __init__(self, seed, wrappers):
        rng = np.random.default_rng(seed)
        self.transposed = {name: rng.random() < 0.5 for name in ("first", "up", "down")}
        self.activation = [jnp.tanh, jax.nn.relu, jax.nn.gelu][rng.integers(3)]
        places = [
            "table",
            "x",
            "first",
            "product",
            "normed",
            "up",
            "hidden",
            "down",
            "branch",
            "skip",
        ]
        self.changes = [
            (
                places[rng.integers(len(places))],
                wrappers[rng.integers(len(wrappers))],
                rng.random(2),
            )
            for _ in range(rng.integers(2, 5))
        ]
        self.params = {
            name: {"kernel": normal(8, 8, seed=seed + k) / 3}
            for k, name in enumerate(self.transposed)
        }
        self.params["table"] = {"embedding": correlated(16, 8, seed=seed)}
        self.params["norm"] = {
            "mean": normal(8),
            "var": normal(8) ** 2 + 1,
            "bias": normal(8, seed=1),
        }
        self.ids = rng.integers(16, size=(4, 6))

    def plain(self, params, ids):
        return self.layers(params, ids, lambda place, x: x)["output"]

    def wrapped(self, params, ids):
        def wrap(place, x):
            for _, wrapper, (a, b) in (change for change in self.changes if change[0] == place):
                axis = int(a * x.ndim)
                x = wrapper(x, axis, 1 + int(b * (x.shape[axis] - 1)))
            return x

        return self.layers(params, ids, wrap)["output"]

    def matrix(self, name, kernel):
        return kernel.T if self.transposed[name] else kernel

    def layers(self, p, ids, wrap=lambda place, x: x):
        def dense(name, x):
            inputs[name] = x
            return x @ self.matrix(name, wrap(name, p[name]["kernel"]))

        inputs, norm = {}, p["norm"]
        x = wrap("x", wrap("table", jnp.asarray(p["table"]["embedding"]))[ids])
        h = (wrap("product", dense("first", x)) - norm["mean"]) * lax.rsqrt(norm["var"]) + norm[
            "bias"
        ]
        h = wrap("normed", self.activation(h))
        hidden = wrap("hidden", self.activation(dense("up", h)))
        return inputs | {"output": wrap("branch", dense("down", hidden)) + wrap("skip", h)}


def layouts(model, fn):
    registry = js.trace_registry(fn, model.params, model.ids, strict=True)
    infos = registry.describe_tree(model.params)
    for name, transposed in model.transposed.items():
        info = infos[f"{name}/kernel"]
        assert (info.role, info.layout) == (
            "weight",
            js.Layout(1, 0) if transposed else js.Layout(0, 1),
        )


def one_shot(model, fn):
    spy, real = Spy(correct_drift=True), model.ids > 3
    options = {"valid": lambda ids: ids > 3, "solver": spy}
    result = js.one_shot(fn, model.params, [model.ids], js.Unstructured(0.5), **options)
    inputs = jax.jit(model.layers)(result.params, model.ids)
    for (path, report), target, gram in zip(
        result.layers.items(), spy.weights, spy.grams, strict=True
    ):
        name = path.split("/")[0]
        x, new = np.asarray(inputs[name])[real], model.matrix(name, result.params[name]["kernel"])
        assert_close(gram, gram_of(x))
        assert report.error == pytest.approx(relative_error(x @ new, x @ target), 1e-3)
    return result.params


def shrink(model, fn):
    kept = np.arange(8) % 3 > 0
    masks = {"down/kernel": model.matrix("down", np.tile(kept[:, None], 8))}
    small_fn, small = js.shrink(fn, model.params, masks, model.ids)
    assert_close(
        small_fn(small, model.ids),
        jax.jit(model.plain)(js.apply_masks(model.params, masks), model.ids),
    )
    if small_fn.report.obstacles:
        warnings.warn(str(small_fn.report), js.RewriteWarning, stacklevel=1)
    return small


def channel_masks(model, fn):
    groups = js.channel_groups(fn, model.params, model.ids)
    (hidden,) = [g for g in groups if "up/kernel" in g.producers and g.size == 8] or [None]
    if hidden is None or hidden.obstacles:
        warnings.warn(str(groups), js.RewriteWarning, stacklevel=1)
    return js.channel_masks(fn, model.params, model.ids, sparsity=0.5, where="up")


def permute(model, fn):
    new = js.permute_channels(fn, model.params, model.ids, pattern=js.NM(2, 4), where="down")
    assert_close(*(jax.jit(model.plain)(p, model.ids) for p in (new, model.params)))
    return new


def fold(model, fn):
    folded_fn, new = js.fold_batch_norm(fn, model.params, model.ids)
    assert_close(folded_fn(new, model.ids), jax.jit(model.plain)(model.params, model.ids))
    return new


def row_gradients(model, fn):
    both = js.embedding.value_and_grad(lambda p, ids: fn(p, ids).sum(), "table")
    rows = jax.jit(both)(model.params, model.ids)[1]["table"]["embedding"]
    dense = np.zeros((16, 8), "f")
    np.add.at(dense, np.asarray(rows.ids), np.asarray(rows.values))
    return dense


def accelerate(model, fn):
    masks = {f"{name}/kernel": normal(8, 8, seed=5) > 0 for name in model.transposed}
    options = {"only_if_faster": False, "implementation": "xla"}
    fast_fn, fast = js.accelerate(fn, model.params, masks, model.ids, **options)
    assert_close(
        fast_fn(fast, model.ids),
        jax.jit(model.plain)(js.apply_masks(model.params, masks), model.ids),
    )
    if any(weight.reason for weight in fast_fn.report.weights.values()):
        warnings.warn(str(fast_fn.report), js.RewriteWarning, stacklevel=1)
    return [weight.nbytes for weight in fast_fn.report.weights.values()]


def heard(feature, model, fn):
    """A feature's answer, or else what it says."""
    try:
        return feature(model, fn), None
    except (js.PruningWarning, ValueError) as problem:
        return None, str(problem)


FEATURES = [layouts, one_shot, shrink, channel_masks, permute, fold, row_gradients, accelerate]


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=pytest.mark.slow if seed else ()) for seed in SEEDS]
)
def test_the_same_answer_or_the_place(seed, feature):
    only_copies = seed % 4 == 0
    model = Model(seed, COPIES if only_copies else COPIES + 2 * MOVES)
    answer, problem = heard(feature, model, model.wrapped)
    if problem is None:
        jax.tree.map(assert_close, answer, feature(model, model.plain))
    else:
        assert not only_copies, problem
        assert re.search(r"at \S*test_equivalent_programs\.py:\d+", problem), problem
