"""What `trace_registry` makes of awkward weights, and what it keeps of the user's registry."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from tests.graph.helper import normal

X = normal(2, 4)
KEY = jax.random.key(0)
ORDER = np.array([1, 0, 3, 2])


def shapes(**leaves):
    return {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in leaves.items()}


def describe(fn, params, *args, **options):
    return js.trace_registry(fn, params, *args, **options).describe_tree(params)


def roles(infos):
    return {path: info.role for path, info in infos.items() if info.role != "other"}


def spectral(w, x):
    matrix = w.reshape(-1, w.shape[-1])
    v = matrix @ matrix.sum(0)
    kernel = (matrix / jnp.linalg.norm(v @ matrix)).reshape(w.shape)
    return jnp.einsum("bi,jio->bjo", x, kernel).sum(1)


@pytest.mark.parametrize(
    ("fn", "shape", "layout"),
    [
        (lambda w, x: x @ w.reshape(4, 3), (2, 2, 3), js.Layout((0, 1), 2)),
        (lambda w, x: x @ w.transpose(2, 1, 0).reshape(4, 3), (3, 2, 2), js.Layout((2, 1), 0)),
        (lambda w, x: jnp.einsum("bi,ihd->bhd", x, w.reshape(4, 2, 3)), (4, 6), js.Layout(0, 1)),
        (lambda w, x: x @ w.reshape(4), (4, 1), js.Layout(0, 1)),
        (lambda w, x: x[:, :1] @ w, (1, 3), js.Layout(0, 1)),
        (lambda w, x: x @ w[1:2].reshape(4, 3), (2, 4, 3), js.Layout(1, 2, 0)),
        (lambda w, x: sum(x @ layer for layer in w), (2, 4, 3), js.Layout(1, 2, 0)),
        (lambda w, x: x @ jnp.pad(w, ((0, 0), (0, 2))), (4, 3), js.Layout(0, 1)),
        (lambda w, x: x @ jnp.tile(w, (1, 2)), (4, 3), js.Layout(0, 1)),
        (lambda w, x: x @ jnp.stack([w, -w]), (4, 3), js.Layout(0, 1)),
        (lambda w, x: x[:, None] @ jnp.broadcast_to(w, (2, 4, 3)), (4, 3), js.Layout(0, 1)),
        (lambda w, x: x @ jnp.where(x.T > 0, w, 0), (4, 2), js.Layout(0, 1)),
        (lambda w, x: x @ w @ w, (4, 4), js.Layout(0, 1)),
        (lambda w, x: x @ w + jnp.sum(w @ w.T) + jnp.sum(w**2), (4, 3), js.Layout(0, 1)),
        (lambda w, x: X @ w, (4, 3), js.Layout(0, 1)),
        (spectral, (2, 4, 3), js.Layout(1, (0, 2))),
        (
            lambda w, x: jnp.einsum("bi,boi->bo", x, w[x[:, 0].astype(int)]),
            (5, 3, 4),
            js.Layout(2, 1, 0),
        ),
        (
            lambda w, x: jax.lax.ragged_dot(x, w, jnp.ones(2, int)),
            (2, 4, 3),
            js.Layout(1, 2, 0),
        ),
        (
            lambda w, x: jax.lax.cond(x[0, 0] > 0, lambda: x @ w.T, lambda: x),
            (4, 4),
            js.Layout(1, 0),
        ),
        (
            lambda w, x: jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ w.T, x),
            (4, 4),
            js.Layout(1, 0),
        ),
    ],
)
def test_a_weight_of_any_name_is_followed(fn, shape, layout):
    (info,) = describe(lambda p, x: fn(p["m"], x), shapes(m=shape), X).values()
    assert (info.role, info.layout, info.doubt) == ("weight", layout, None)


DOUBTFUL = {
    "disagree": (lambda w, x: x @ w @ w.T, r"uses disagree: .*inputs=0.*registry\.py.*inputs=1"),
    "scrambled": (lambda w, x: x[:, :2] @ w.reshape(2, 8), "reshape gives one of its axes two"),
    "unknown": (lambda w, x: x @ jnp.cumsum(w, 0), r"through the cumsum at \S*registry\.py"),
    "reordered": (lambda w, x: x @ w[:, ORDER], "followed through the gather at"),
    "heads reordered": (
        lambda w, x: x @ jnp.take(w.reshape(4, 2, 2), np.array([1, 0]), axis=2).reshape(4, 4),
        "followed through the gather at",
    ),
    "noisy": (lambda w, x: x @ (w + x.T @ x).T, "followed through the add at"),
    "by hand": (lambda w, x: (x[:, :, None] * w).sum(1), "followed through the mul at"),
    "partly lost": (
        lambda w, x: x @ w + jax.pure_callback(np.matmul, jax.typeof(x), x, w),
        "followed through the pure_callback",
    ),
    "carried": (
        lambda w, x: jax.lax.scan(lambda w, x: (w * 2, x @ w), w, x)[1],
        "followed through the scan",
    ),
    "unused": (lambda w, x: x, "uses it in no matmul"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_weight_that_is_not_settled_is_reported_by_path(name):
    layer, cause = DOUBTFUL[name]
    params = {"odd": {"kernel": normal(4, 4)}, "fine": {"kernel": normal(4, 4)}}

    def fn(params, x):
        return layer(params["odd"]["kernel"], x @ params["fine"]["kernel"])

    with pytest.raises(ValueError, match=f"odd/kernel: .*{cause}") as error:
        js.trace_registry(fn, params, X, strict=True)
    assert "fine" not in str(error.value)
    registry = js.trace_registry(fn, params, X)
    with pytest.raises(ValueError, match=f"(?s)odd/kernel.*{cause}"):
        js.make_masks(params, js.NM(2, 4), registry=registry)


def test_a_stack_of_vectors_is_pruned_along_each():
    params = {"attend": normal(3, 4)}
    registry = js.trace_registry(
        lambda p, x: jnp.einsum("hd,hd->h", x, p["attend"]), params, normal(3, 4)
    )
    (mask,) = js.make_masks(params, js.NM(2, 4), registry=registry).values()
    magnitude = np.abs(params["attend"])
    np.testing.assert_array_equal(mask, magnitude > np.median(magnitude, axis=1, keepdims=True))


def test_the_factors_of_a_low_rank_update_are_not_guessed():
    def fn(p, x):
        return x @ (p["kernel"] + p["down"] @ p["up"])

    params = shapes(kernel=(4, 3), down=(4, 2), up=(2, 3))
    infos = describe(fn, params, X)
    assert (infos["kernel"].layout, infos["kernel"].doubt) == (js.Layout(0, 1), None)
    assert "only by another parameter, at" in infos["down"].doubt
    assert infos["down"].role == "unknown"
    with pytest.raises(ValueError, match=r"(?s)down: .*up: "):
        describe(fn, params, X, strict=True)


def test_the_program_decides_what_is_a_weight():
    def fn(p, x):
        x = (x + p["position"]) * p["gain"]["weight"][0]
        x = x @ (p["kernel"] * p["mask"] * p["scale"])
        return x @ p["b"] @ p["cache"]["keys"] + p["table"]["weight"][x.argmax(1)]

    params = shapes(position=(2, 4), kernel=(4, 4), mask=(4, 4), scale=(4, 1), b=(4, 4))
    params |= {name: shapes(weight=(3, 4)) for name in ("gain", "table")}
    params["cache"] = shapes(keys=(4, 4))
    assert roles(describe(fn, params, X)) == {
        "b": "weight",
        "kernel": "weight",
        "mask": "unknown",
        "position": "unknown",
        "table/weight": "embedding",
    }


class Transformer(nn.Module):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x)), None

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(6, 4)
        x = embed(ids) + self.param("position", nn.initializers.zeros, (1, 3, 4))
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        x, _ = nn.scan(self.Block, **options)(name="blocks")(x, None)
        return embed.attend(x)


def test_a_tied_embedding_gets_its_layout_and_is_pruned_only_on_request():
    model, ids = Transformer(), np.zeros((2, 3), np.int32)
    params = jax.tree.map(lambda s: normal(*s.shape), jax.eval_shape(model.init, KEY, ids))
    registry = js.trace_registry(model.apply, params, ids)
    masks = js.make_masks(params, js.NM(1, 2), registry=registry)
    assert sorted(path.split("/")[-2:] for path in masks) == [
        [name, "kernel"] for name in ("key", "out", "query", "value")
    ]
    rule = js.Rule(js.NM(2, 4), where="embedding")
    (mask,) = js.make_masks(params, rule, registry=registry).values()
    assert np.all(np.sum(mask, axis=1) == 2)


def test_a_recurrent_layer_is_followed_into_its_loop():
    model, x = nn.RNN(nn.OptimizedLSTMCell(3)), normal(2, 5, 4)
    infos = describe(model.apply, jax.eval_shape(model.init, KEY, x), x)
    weights = [info for info in infos.values() if info.role == "weight"]
    assert [(i.layout, i.declared, i.doubt) for i in weights] == [(js.Layout(0, 1), True, None)] * 8


def chain(params, x):
    return x @ params["a"].T @ params["b"].T @ params["c"] @ params["c"].T


def test_the_users_functions_exclusions_and_layouts_are_kept():
    def prune_fn(weight, pattern, context):
        raise NotImplementedError

    params = shapes(a=(4, 4), b=(4, 4), c=(4, 4))
    with js.registry_scope():
        js.register("a", prune_fn=prune_fn)
        js.register_exclusion("b")
        js.register("c", layout=js.Layout(1, 0))
        before = js.default_registry()
        a, b, c = describe(chain, params, X, strict=True).values()
        assert js.default_registry() is before
    assert (a.prune_fn, a.layout, a.excluded) == (prune_fn, js.Layout(1, 0), False)
    assert b.excluded
    assert (c.layout, c.doubt) == (js.Layout(1, 0), None)


def test_an_earlier_doubt_is_not_lifted_by_a_function_that_shows_less():
    params = {"kernel": normal(4, 4)}
    both = js.trace_registry(lambda p, x: x @ p["kernel"] @ p["kernel"].T, params, X)
    (info,) = describe(lambda p, x: x @ p["kernel"], params, X, registry=both).values()
    assert "uses disagree" in info.doubt


def test_fixed_indices_along_the_inputs_make_no_stack_of_them():
    def fn(p, x):
        return jnp.einsum("hd,hdo->o", x, p["kernel"][:, ORDER])

    (info,) = describe(fn, shapes(kernel=(2, 4, 3)), X).values()
    assert "followed through the gather" in info.doubt


@pytest.mark.parametrize(
    "change", [lambda w: (w - w.mean(0)) / w.std(0), jnp.exp], ids=["standardised", "exp"]
)
def test_zeros_that_do_not_reach_the_product_are_reported(change):
    params = {"kernel": normal(4, 4)}
    with pytest.warns(js.PruningWarning, match="(?s)no matmul sparse.*kernel: the (sub|exp) at"):
        (info,) = describe(lambda p, x: x @ change(p["kernel"]), params, X).values()
    assert info.layout == js.Layout(0, 1)
