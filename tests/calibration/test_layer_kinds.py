"""Each kind of layer gets the Gram matrix that describes it.

The functions here are linear in their weight, so the error that the report works out from the Gram
matrix must be the one that running them gives. It is not if any row or slice is out of place.
"""

import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxsparse as js
from tests.oneshot.helper import assert_close, correlated, gram_of, normal, relative_error, spied

X = correlated(4, 6, 8)
IMAGES = correlated(2, 5, 5, 4)


def conv(w, x, **options):
    options = {"window_strides": (1, 1), "padding": "SAME"} | options
    return lax.conv_general_dilated(x, w, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options)


def scanned(w, x):
    return lax.scan(lambda _, pair: (None, pair[1] @ pair[0]), None, (w, x), reverse=True)[1]


def counted(w, x):
    return lax.fori_loop(0, 4, lambda i, y: y.at[i].set(x[i] @ w[i]), jnp.zeros_like(x))


def chosen(w, x):
    return jnp.einsum("bti,btio->bto", x, w[jnp.argmax(x[..., :3], -1)])


def top_two(w, x):
    return jnp.einsum("bti,btkio->btko", x, jnp.take(w, lax.top_k(x[..., :3], 2)[1], axis=0))


def branches(w, x):
    return lax.map(lambda x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: 0 * x), x)


KINDS = {
    "weight on the left": ((8, 8), lambda w, x: jnp.einsum("oi,bti->obt", w, x)),
    "heads out": ((8, 2, 4), lambda w, x: jnp.einsum("bti,ihd->bthd", x, w)),
    "heads in": ((2, 4, 8), lambda w, x: jnp.einsum("btdh,hdo->bto", x.reshape(4, 6, 4, 2), w)),
    "reversed": ((8, 8), lambda w, x: x @ w[::-1]),
    "scaled": ((8, 8), lambda w, x: x @ (w / 3)),
    "used twice": ((8, 8), lambda w, x: (x @ w, jnp.tanh(x[0]) @ w)),
    "split by outputs": ((8, 8), lambda w, x: (x @ w[:, :4], jnp.tanh(x) @ w[:, 4:])),
    "split by inputs": ((8, 8), lambda w, x: (x[..., :3] @ w[:3], x[..., 3:] @ w[3:])),
    "cut and joined": ((8, 8), lambda w, x: x @ jnp.concatenate(jnp.split(w, [1]))),
    "columns swapped": ((8, 8), lambda w, x: x @ jnp.concatenate([w[:, 5:], w[:, :5]], 1)),
    "rows rolled": ((8, 8), lambda w, x: x @ jnp.roll(w, 3, 0)),
    "rows stacked again": ((8, 8), lambda w, x: x @ jnp.stack(list(w))),
    "columns stacked again": ((8, 8), lambda w, x: x @ jnp.stack(jnp.unstack(w, axis=1), 1)),
    "joined to another": ((8, 8), lambda w, x: x @ jnp.concatenate([jnp.zeros((8, 2)), w], 1)),
    "experts by batch axis": ((4, 8, 8), lambda w, x: jnp.einsum("eti,eio->eto", x, w)),
    "experts by index": ((3, 8, 8), chosen),
    "two experts by index": ((3, 8, 8), top_two),
    "experts under vmap": (
        (3, 8, 8),
        lambda w, x: jax.vmap(lambda x: x @ w[jnp.argmax(x[:3])])(x.reshape(-1, 8)),
    ),
    "ragged experts": (
        (3, 8, 8),
        lambda w, x: lax.ragged_dot(x.reshape(-1, 8), w, jnp.array([9, 4, 7])),
    ),
    "scanned": ((4, 8, 8), scanned),
    "scanned on axis 1": ((8, 4, 8), lambda w, x: scanned(w.swapaxes(0, 1), x)),
    "scanned twice": (
        (2, 2, 8, 8),
        lambda w, x: lax.map(lambda p: scanned(*p), (w, x.reshape(2, 2, 6, 8))),
    ),
    "indexed by a counter": ((4, 8, 8), counted),
    "indexed in Python": ((4, 8, 8), lambda w, x: [x[i] @ w[i] for i in range(4)]),
    "the same at each step": ((8, 8), lambda w, x: lax.map(lambda x: x @ w, x)),
    "in a branch": ((8, 8), branches),
    "in calls": ((8, 8), lambda w, x: jax.jit(jax.checkpoint(lambda w: jax.nn.relu(x) @ w))(w)),
    "convolution": (
        (3, 2, 4, 8),
        lambda w, x: conv(w, x, window_strides=(2, 1), rhs_dilation=(1, 2)),
    ),
    "transposed convolution": (
        (3, 2, 8, 4),
        lambda w, x: lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True),
    ),
    "grouped convolution": ((2, 2, 2, 8), lambda w, x: conv(w, x, feature_group_count=2)),
    "depthwise convolution": ((2, 2, 1, 4), lambda w, x: conv(w, x, feature_group_count=4)),
    "channels-first convolution": (
        (8, 4, 3, 2),
        lambda w, x: lax.conv(x.transpose(0, 3, 1, 2), w, (1, 1), "VALID"),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_reported_error_is_the_true_one(kind):
    shape, layer = KINDS[kind]
    x, params = IMAGES if "convolution" in kind else X, {"kernel": normal(*shape)}
    result, _ = spied(lambda p, x: layer(p["kernel"], x), params, [x])
    new, run = result.params["kernel"], jax.jit(layer)
    assert result.layers["kernel"].fallback is None
    assert np.count_nonzero(new) == new.size // 2
    np.testing.assert_array_equal(new, np.where(result.masks["kernel"], params["kernel"], 0))
    true_error = relative_error(run(new, x), run(params["kernel"], x))
    assert result.layers["kernel"].error == pytest.approx(true_error, 1e-4)


def test_a_wide_layer_gets_its_whole_gram_matrix_from_bands():
    x = normal(5, 601)
    _, spy = spied(lambda p, x: x @ p["kernel"], {"kernel": normal(601, 2)}, [x])
    assert_close(spy.grams[0], gram_of(x))


def test_wanda_on_a_wide_layer_has_exact_norms_and_a_close_error():
    x, w = normal(1001, 1028) + 0.1, normal(1028, 16)
    x[:, 0] = 0
    result = js.one_shot(lambda p, x: x @ p["w"], {"w": w}, [x], js.NM(2, 4), solver=js.Wanda())
    scores = (abs(w) * np.linalg.norm(x.astype("d"), axis=0)[:, None]).reshape(-1, 4, 16)
    expected = scores > np.median(scores, 1, keepdims=True)
    np.testing.assert_array_equal(result.masks["w"], expected.reshape(w.shape))
    true_error = relative_error(x @ result.params["w"], x @ w)
    assert result.layers["w"].error == pytest.approx(true_error, 0.1)


def test_groups_of_a_convolution_stay_within_one_window_position():
    x, params = correlated(2, 5, 5, 6), {"kernel": normal(2, 2, 6, 3)}
    solver = js.SparseGPT()
    result = js.one_shot(lambda p, x: conv(p["kernel"], x), params, [x], js.NM(1, 4), solver=solver)
    mask = np.asarray(result.masks["kernel"])
    assert (mask[:, :, :4].sum(2) == 1).all()
    assert (mask[:, :, 4:].sum(2) == 1).all()


def test_an_lstm_cell_is_calibrated_over_all_its_steps():
    model = nn.RNN(nn.OptimizedLSTMCell(8))
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    params = jax.tree.map(lambda leaf: normal(*leaf.shape) / 3, shapes)
    result, spy = spied(model.apply, params, [X], js.Rule(js.Unstructured(0.5), where="i[ifgo]"))
    assert [layer.tokens for layer in result.layers.values()] == [24] * 4
    for gram in spy.grams:
        assert_close(gram, gram_of(X))


def test_an_nnx_module_comes_back_as_a_pruned_copy():
    model = nnx.Linear(
        8, 8, kernel_init=lambda _, shape, *__: jnp.asarray(normal(*shape)), rngs=nnx.Rngs(0)
    )
    result, spy = spied(lambda model, x: model(x), model, [X])
    assert np.count_nonzero(result.params.kernel[...]) == 32
    assert np.count_nonzero(model.kernel[...]) == 64
    assert_close(spy.grams[0], gram_of(X))


def test_an_equinox_layer_has_its_groups_along_its_inputs():
    model = eqx.nn.Linear(8, 8, key=jax.random.key(0))
    result = js.one_shot(lambda m, x: jax.vmap(m)(x), model, X, js.NM(2, 4), solver=js.Wanda())
    scores = (np.abs(model.weight) * np.sqrt(np.diag(gram_of(X)))).reshape(8, 2, 4)
    expected = scores > np.median(scores, 2, keepdims=True)
    np.testing.assert_array_equal(result.masks["weight"], expected.reshape(8, 8))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda w, x: x + w.sum(), "multiplies it by nothing"),
        (lambda w, x: w[jnp.argmax(x, -1)], "looked up"),
        (lambda w, x: x @ jnp.tanh(w), "tanh at .*test_layer_kinds.py"),
        (lambda w, x: x @ (w * np.tri(8, dtype="f")), "mul at .* entry by entry"),
        (lambda w, x: (x[..., None] * w[None, None]).sum(-2), "cannot be followed through the mul"),
        (lambda w, x: x @ w @ w.T, "its layout is not the one"),
        (
            lambda w, x: lax.while_loop(lambda x: x.sum() > 9, lambda x: x @ w, x),
            "inside the while",
        ),
        (lambda w, x: x @ jnp.where(np.tri(8, dtype=bool), w, 0), "select_n at .* entry by entry"),
        (lambda w, x: x @ (w - w.mean(0)), "sub at .* fills in its zeros"),
        (
            lambda w, x: x @ w.astype("int8").astype("f"),
            "convert_element_type at .* entry by entry",
        ),
        (lambda w, x: x @ lax.cond(x.sum() > 0, lambda: w, lambda: jnp.eye(8)), "chooses between"),
        (lambda w, x: x @ jnp.block([[w[:4]], [w[4:, :4], jnp.eye(4)]]), "no rectangle"),
        (lambda w, x: 0 * x @ w, "no input but zeros"),
    ],
)
def test_what_cannot_be_calibrated_is_pruned_by_magnitude_and_reported(layer, reason):
    w = normal(8, 8)
    rule = js.Rule(js.Unstructured(0.5), where="kernel")
    with pytest.warns(js.PruningWarning) as caught:
        result, spy = spied(lambda p, x: layer(p["kernel"], x), {"kernel": w}, [X], rule)
    np.testing.assert_array_equal(
        result.params["kernel"], np.where(abs(w) > np.median(abs(w)), w, 0)
    )
    report = result.layers["kernel"]
    assert (report.error, spy.grams) == (None, [])
    assert report.fallback in str(caught[0].message)
    assert report.fallback in repr(result)
    assert re.search(f"by magnitude: .*{reason}", report.fallback)


def test_a_group_without_input_is_reported():
    x, w = IMAGES * np.array([1, 1, 0, 0], "f"), normal(2, 2, 2, 8)
    with pytest.warns(js.PruningWarning, match="no input but zeros"):
        result, _ = spied(lambda p, x: conv(p["w"], x, feature_group_count=2), {"w": w}, [x])
    assert result.layers["w"].fallback.endswith("4 of its outputs no input but zeros")
    idle, kept = abs(w[..., 4:]), np.asarray(result.masks["w"])[..., 4:]
    assert idle[kept].min() > idle[~kept].max()


def test_an_expert_that_no_token_reaches_is_pruned_by_magnitude():
    w = normal(3, 8, 8)

    def fn(p, x):
        return lax.ragged_dot(x.reshape(-1, 8), p["kernel"], jnp.array([20, 0, 4]))

    with pytest.warns(js.PruningWarning, match="no input but zeros"):
        result, spy = spied(fn, {"kernel": w}, [X])
    report = result.layers["kernel"]
    assert report.fallback.endswith("no input but zeros (slices [1])")
    assert [error is None for error in report.slice_errors] == [False, True, False]
    np.testing.assert_array_equal(result.masks["kernel"][1], abs(w[1]) > np.median(abs(w[1])))
    assert_close(spy.grams[1], gram_of(X.reshape(-1, 8)[20:]))


def test_rows_that_are_multiplied_apart_and_then_summed_are_reported():
    def fn(p, x):
        return x[..., :3] @ p["kernel"][:3] + x[..., 3:] @ p["kernel"][3:]

    with pytest.warns(js.PruningWarning, match="calibrated in parts: .*test_layer_kinds.py"):
        spied(fn, {"kernel": normal(8, 8)}, [X])


def test_a_weight_that_fn_never_uses_has_the_layout_of_its_name():
    params = {name: {"kernel": normal(8, 8)} for name in ("body", "pooler")}
    with pytest.warns(js.PruningWarning, match="pooler/kernel: pruned by magnitude"):
        result = js.one_shot(
            lambda p, x: x @ p["body"]["kernel"], params, [X], js.NM(2, 4), solver=js.Wanda()
        )
    sizes = abs(normal(8, 8)).reshape(2, 4, 8)
    expected = sizes > np.median(sizes, 1, keepdims=True)
    np.testing.assert_array_equal(result.masks["pooler/kernel"], expected.reshape(8, 8))
    assert js.check(result.params, js.NM(2, 4), registry=result.registry)
