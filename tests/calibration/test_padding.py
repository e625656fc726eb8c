import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxsparse as js
from tests.oneshot.helper import assert_close, correlated, gram_of, normal, spied

# As many examples as tokens, so that shapes cannot tell the two axes apart.
REAL = np.arange(4) < np.array([[4], [1], [0], [3]])
X = correlated(4, 4, 8)
PARAMS = {"kernel": normal(8, 8)}


def calibrate(layer, real=REAL, x=X, params=PARAMS):
    batch = {"x": x, "real": real}
    return spied(
        lambda p, b: layer(p["kernel"], b["x"]), params, [batch], valid=lambda b: b["real"]
    )


def attend(x):
    heads = x.reshape(4, 4, 2, 4)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True).reshape(x.shape)


def recur(w, x):
    def step(h, x):
        return h + x, (h + x) @ w

    return lax.scan(step, jnp.zeros((4, 8)), x.swapaxes(0, 1))[1]


def with_class_token(w, x):
    return jnp.concatenate([jnp.ones((4, 1, 8)), x], 1) @ w


VIEWS = {
    "plain": (lambda w, x: x @ w, X[REAL]),
    "time-major": (lambda w, x: x.swapaxes(0, 1) @ w, X[REAL]),
    "flattened": (lambda w, x: x.swapaxes(0, 1).reshape(16, 8) @ w, X[REAL]),
    "features first": (lambda w, x: w.T @ x.reshape(16, 8).T, X[REAL]),
    "shifted": (lambda w, x: x[:, 1:] @ w, X[:, 1:][REAL[:, 1:]]),
    "pooled": (lambda w, x: x.mean(1) @ w, X.mean(1)[REAL.any(1)]),
    "class token": (with_class_token, np.concatenate([np.ones((3, 8)), X[REAL]])),
    "recurrent": (recur, X.cumsum(1)[REAL]),
    "looked up": (lambda w, x: jnp.eye(8)[x.argmax(-1)] @ w, np.eye(8)[X.argmax(-1)][REAL]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_only_real_tokens_are_counted(view):
    layer, rows = VIEWS[view]
    result, spy = calibrate(layer)
    assert (result.layers["kernel"].tokens, result.layers["kernel"].fallback) == (len(rows), None)
    assert_close(spy.grams[0], gram_of(rows))


def test_tokens_are_followed_through_attention():
    _, spy = calibrate(lambda w, x: attend(x) @ w)
    assert_close(spy.grams[0], gram_of(np.asarray(jax.jit(attend)(X))[REAL]))


def test_whole_examples_can_be_padding_and_may_hold_nan():
    x = np.where(REAL[:, :1, None], X, np.nan)
    _, spy = calibrate(lambda w, x: x @ w, REAL[:, 0].astype(int), x)
    assert_close(spy.grams[0], gram_of(X[REAL[:, 0]]))


def test_a_patch_that_overlaps_the_padding_is_left_out():
    def layer(w, x):
        return nn.Conv(8, (2,), padding="VALID", use_bias=False).apply({"params": {"kernel": w}}, x)

    _, spy = calibrate(layer, params={"kernel": normal(2, 8, 8)})
    patches = np.concatenate([X[:, :-1], X[:, 1:]], -1)
    assert_close(spy.grams[0], gram_of(patches[REAL[:, 1:]]))


def test_tokens_that_are_sorted_as_the_model_runs_are_reported():
    def layer(w, x):
        flat = x.reshape(16, 8)
        return flat[jnp.argsort(flat[:, 0])] @ w

    with pytest.warns(js.PruningWarning, match="padding may be counted"):
        result, _ = calibrate(layer)
    assert result.layers["kernel"].fallback.startswith("padding may be counted")


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        (REAL, "must be a function"),
        (lambda x: REAL[:, :3], r"shape \(4, 3\), but no array of the batch starts with"),
        (lambda x: REAL.sum(1), "not all 0 or 1"),
        (lambda x: {"ids": REAL}, r"masks for \['ids'\], but the batch has no keys"),
        (lambda x: REAL & False, "marks no token"),
    ],
)
def test_a_bad_valid_is_refused(valid, message):
    with pytest.raises((TypeError, ValueError), match=message):
        spied(lambda p, x: x @ p["kernel"], PARAMS, [X], valid=valid)


def translate(p, batch):
    memory = batch["source"] @ p["encoder"]
    scores = batch["target"] @ p["query"] @ memory.swapaxes(1, 2)
    return jax.nn.softmax(scores, where=batch["source_mask"][:, None]) @ memory @ p["out"]


SOURCE, TARGET = np.arange(4) < np.array([[4], [1], [2], [3]]), REAL
PAIRS = {"source": X, "source_mask": SOURCE, "target": correlated(4, 4, 8, seed=1)}
TRANSLATOR = {name: normal(8, 8) for name in ("encoder", "query", "out")}


@pytest.mark.parametrize("masks", [{"source": SOURCE, "target": TARGET}, {"source": SOURCE}])
def test_each_input_has_its_own_padding(masks):
    result, spy = spied(translate, TRANSLATOR, [PAIRS], valid=lambda _: masks)
    target = masks.get("target", np.ones((4, 4), bool))
    assert_close(spy.grams[0], gram_of(X[SOURCE]))
    assert_close(spy.grams[1], gram_of(PAIRS["target"][target]))
    assert result.layers["out"].tokens == target.sum()


def test_one_mask_for_two_sequences_is_reported():
    with pytest.warns(js.PruningWarning, match=r"source_mask'\]; batch\['target'\]"):
        spied(translate, TRANSLATOR, [PAIRS], valid=lambda batch: batch["source_mask"])


def test_one_mask_for_inputs_that_line_up_is_not():
    def fn(p, batch):
        return (batch["source"] @ p["encoder"] + batch["target"] @ p["query"]) @ p["out"]

    result, _ = spied(fn, TRANSLATOR, [PAIRS], valid=lambda batch: batch["source_mask"])
    assert [layer.tokens for layer in result.layers.values()] == [10] * 3
