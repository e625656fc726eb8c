"""Rewrites in every sensible order, against the masked dense model.

The model's code knows its number of heads, so it would run small weights too, and wrongly.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxsparse as js
from jaxsparse.core.paths import flatten
from jaxsparse.models.architectures import gpt2, llama
from jaxsparse.storage.checkpoints import write_checkpoint
from jaxsparse.storage.streams import in_memory
from jaxsparse.structured.shrink.records import describe_shrink
from tests.structured.architectures import random_masks, random_network
from tests.structured.helper import (
    assert_close,
    drop,
    init,
    normal,
    quietly,
    randomized,
    shapes,
    weights,
)

FORMATS = Path(__file__).parents[1] / "data" / "formats"
X = normal(5, 8)
PARAMS = weights(
    q=(8, 16), k=(8, 16), v=(8, 16), o=(16, 8), up=(8, 16), mean=(16,), bias=(16,), down=(16, 4)
)
PARAMS["var"] = np.abs(normal(16)) + 0.5
LIKE = jax.eval_shape(lambda: PARAMS)
SPARSE = {"only_if_faster": False, "implementation": "xla"}


def attend(p, x, cache):
    q, k, v = ((x @ p[name]).reshape(len(x), 4, -1) for name in "qkv")
    cache = {"k": jnp.concatenate([cache["k"], k]), "v": jnp.concatenate([cache["v"], v])}
    shares = jax.nn.softmax(jnp.einsum("thd,shd->hts", q, cache["k"]))
    return x + jnp.einsum("hts,shd->thd", shares, cache["v"]).reshape(len(x), -1) @ p["o"], cache


def decode(p, x, cache):
    x, cache = attend(p, x, cache)
    hidden = (x @ p["up"] - p["mean"]) / jnp.sqrt(p["var"]) + p["bias"]
    return jnp.tanh(hidden) @ p["down"], cache


def no_cache(p):
    return dict.fromkeys("kv", jnp.zeros((0, 4, p["k"].shape[1] // 4)))


def model(p, x):
    return decode(p, x, no_cache(p))[0]


def features(p, x):
    return attend(p, x, no_cache(p))[0]


def without(p, head, units):
    return {"o": drop(p["o"], 0, range(4 * head, 4 * head + 4)), "down": drop(p["down"], 0, units)}


def first_round(fn, p):
    return js.shrink(fn, p, without(p, 1, [0, 5, 6, 9]), X)


def second_round(fn, p):
    """The last of the three heads that are left, and units 1, 2, 3 and 15 of the full model."""
    return js.shrink(fn, p, without(p, 2, [0, 1, 2, 11]), X)


def fold(fn, p):
    return js.fold_batch_norm(fn, p, X)


def permute(fn, p):
    permuted = js.permute_channels(fn, p, X, pattern=js.NM(2, 4), where="down", effort=0)
    assert not np.array_equal(permuted["down"], p["down"])
    return fn, permuted


SPARSE_UP = np.arange(8)[:, None] % 4 < np.full(16, 2)
MASKED = js.apply_masks(
    PARAMS,
    {
        "o": drop(PARAMS["o"], 0, [4, 5, 6, 7, 12, 13, 14, 15]),
        "down": drop(PARAMS["down"], 0, [0, 1, 2, 3, 5, 6, 9, 15]),
        "up": SPARSE_UP,
    },
)
CACHE = {"k": normal(3, 4, 4), "v": normal(3, 4, 4, seed=1)}


def rewritten(*steps):
    """The model after these steps, with the 2:4 masks that it then has."""
    fn, p = model, js.apply_masks(PARAMS, {"up": SPARSE_UP})
    for step in steps:
        fn, p = quietly(step, fn, p)
    return fn, p, {"up": np.asarray(p["up"] != 0)}


ORDERS = [
    (first_round, second_round),
    (fold, first_round, second_round),
    (first_round, fold, second_round),
    (first_round, second_round, permute, fold),
]


def names(steps):
    return ", ".join(step.__name__ for step in steps)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("steps", ORDERS, ids=names)
def test_any_order_is_saved_loaded_accelerated_and_adapted_from_the_models_code(steps, tmp_path):
    fn, small, masks = rewritten(*steps)
    js.save_shrunk(tmp_path / "f", fn, small, masks=masks)
    fn, small = js.load_shrunk(tmp_path / "f", model, LIKE, X[:2])
    assert (small["q"].shape, small["up"].shape) == ((8, 8), (8, 8))

    fast_fn, fast = js.accelerate(fn, small, fn.masks, X, **SPARSE)
    assert isinstance(fast["up"], js.SparseWeight)
    step = fast_fn.adapt(decode, state=1)
    y, cache = step(fast, X, step.cut_state(fast, X, CACHE))
    expected, full_cache = decode(MASKED, X, CACHE)
    assert_close((y, cache), (expected, jax.tree.map(lambda a: a[:, ::2], full_cache)))


@pytest.fixture(scope="module")
def chain():
    return rewritten(first_round, fold, second_round)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
def test_narrow_values_are_saved_in_the_models_dtype(chain, dtype, tmp_path):
    fn, small, masks = chain
    fast_fn, fast = js.accelerate(fn, small, masks, X, dtype=dtype, unpruned="q", **SPARSE)
    js.save_shrunk(tmp_path / "f", fast_fn, fast)
    loaded_fn, loaded = js.load_shrunk(tmp_path / "f", model, LIKE, X)
    assert_close(loaded_fn.masks, masks, 0)
    assert_close(loaded, small, 0.01)
    np.testing.assert_array_equal(loaded["up"], fast["up"].todense())


@pytest.mark.parametrize("trainable", [False, True])
def test_an_accelerated_model_is_saved_and_loaded_sparse(chain, trainable, tmp_path):
    fn, small, masks = chain
    small = small | {"up": small["up"] * (np.arange(8) > 0)[:, None]}  # Zeros that are kept.
    js.save_shrunk(
        tmp_path / "f", *js.accelerate(fn, small, masks, X, trainable=trainable, **SPARSE)
    )
    loaded_fn, loaded = js.load_shrunk(tmp_path / "f", model, LIKE, X)
    assert_close((loaded, loaded_fn.masks), (small, masks), 0)

    fast_fn, fast = js.load_sparse(tmp_path / "f", model, LIKE, X, **SPARSE)
    assert fast["up"].density == 0.5
    expected = MASKED | {"up": MASKED["up"] * (np.arange(8) > 0)[:, None]}
    assert_close(fast_fn(fast, X), model(expected, X))


@pytest.mark.slow
def test_the_rewrites_are_found_through_a_jitted_loss_and_trained_in_sparse_form(chain):
    fn, small, masks = chain
    loss = jax.jit(lambda p, x: jnp.sin(fn(p, x)).sum())
    jax.eval_shape(loss, small, X)  # From now on, `jit` does not run the Python code.
    fast_fn, fast = js.accelerate(loss, small, masks, X, trainable=True, **SPARSE)
    assert_close(fast_fn.adapt(model)(fast, X), model(MASKED, X))

    grads = jax.grad(fast_fn.adapt(lambda p, x: jnp.sin(model(p, x)).sum()), allow_int=True)(
        fast, X
    )
    expected = jax.grad(lambda p: jnp.sin(model(p, X)).sum())(MASKED)
    assert_close(grads["q"], expected["q"][:, np.r_[0:4, 8:12]], 1e-4)


def test_adapt_takes_code_that_does_without_a_folded_layer(chain):
    fn, small, _ = chain
    assert_close(fn.adapt(features)(small, X), features(MASKED, X))
    with pytest.raises(ValueError, match="Fold this call itself"):
        fn.adapt(lambda p, x: x @ p["up"])(small, X)


def test_adapt_takes_code_that_has_some_of_the_rewrites_already():
    first_fn, p, _ = rewritten(first_round)
    second_fn, p = second_round(first_fn, p)
    fast_fn, fast = js.accelerate(second_fn, p, {"up": p["up"] != 0}, X, **SPARSE)
    functions = [
        first_fn.adapt(model),
        second_fn.adapt(model),
        lambda p, x: first_fn(p, x),
        lambda p, x: second_fn(p, x),
    ]
    for function in functions:
        assert_close(fast_fn.adapt(function)(fast, X), model(MASKED, X))
    with pytest.raises(ValueError, match="original model"):
        fast_fn.adapt(model)(PARAMS, X)


def hidden_units(p, x):
    return jnp.tanh(x @ p["up"])


def mlp(p, x):
    return hidden_units(p, x) @ p["down"]


@pytest.fixture(scope="module")
def halved():
    """An MLP with 8 of its 16 units, as `small_fn, small, fast_fn, fast`."""
    params = js.apply_masks({"up": PARAMS["up"], "down": PARAMS["down"]}, {"up": SPARSE_UP})
    masks = {
        "up": drop(params["up"], 1, range(8, 16)),
        "down": drop(params["down"], 0, range(8, 16)),
    }
    small_fn, small = js.shrink(mlp, params, masks, X)
    return small_fn, small, *js.accelerate(small_fn, small, {"up": small["up"] != 0}, X, **SPARSE)


def test_a_small_state_that_is_not_declared_is_told_of_cut_state(halved):
    def step(p, x, total):
        total = total + hidden_units(p, x)
        return total @ p["down"], total

    _, small, fast_fn, fast = halved
    with pytest.raises(TypeError, match=r"(?s)full model's shapes.*state=1.*cut_state"):
        fast_fn.adapt(step)(fast, X, jnp.zeros((5, 8)))
    fast_step = fast_fn.adapt(step, state=1)
    total = fast_step.cut_state(fast, X, jnp.zeros((5, 16)))
    assert_close(fast_step(fast, X, total), step(small, X, 0))


def test_code_for_the_small_shapes_is_told_to_call_the_small_function_first(halved):
    small_fn, small, fast_fn, fast = halved
    probe = normal(8, 4)
    with pytest.raises(TypeError, match=r"(?s)full model's shapes.*call `small_fn` before"):
        fast_fn.adapt(lambda p, x: hidden_units(p, x) @ probe + small_fn(p, x))(fast, X)
    probed = fast_fn.adapt(lambda p, x: small_fn(p, x) + hidden_units(p, x) @ probe)
    assert_close(probed(fast, X), mlp(small, X) + hidden_units(small, X) @ probe)


def test_a_mean_counts_the_removed_channels_unless_its_code_is_accelerated_itself(halved):
    def mean(p, x):
        return hidden_units(p, x).mean(-1)

    _, small, fast_fn, fast = halved
    assert_close(fast_fn.adapt(mean)(fast, X), hidden_units(small, X).sum(-1) / 16)
    fast_mean, fast = js.accelerate(mean, small, {"up": small["up"] != 0}, X, **SPARSE)
    assert_close(fast_mean(fast, X), hidden_units(small, X).sum(-1) / 8)


def test_a_file_of_two_rounds_asks_for_the_full_model(tmp_path):
    first_fn, first, _ = rewritten(first_round)
    js.save_shrunk(tmp_path / "f", *second_round(first_fn, first))
    for fn in (model, first_fn):
        with pytest.raises(ValueError, match="Give the full model's `like` and its own code"):
            js.load_shrunk(tmp_path / "f", fn, first, X)


def test_a_file_that_starts_with_a_fold_asks_for_the_full_model(tmp_path):
    folded_fn, folded = fold(model, PARAMS)
    js.save_shrunk(tmp_path / "f", *first_round(folded_fn, folded))
    with pytest.raises(ValueError, match="Give the full model's `like` and its own code"):
        js.load_shrunk(tmp_path / "f", folded_fn, folded, X)


def test_a_file_of_only_the_second_round_loads_with_the_result_of_the_first(tmp_path):
    """Version 1 of the format held only the last round."""
    first_fn, first, _ = rewritten(first_round)
    second_fn, second = second_round(first_fn, first)
    tensors = {name: in_memory(name, array) for name, array in second.items()}
    content = describe_shrink(second_fn)
    write_checkpoint(tmp_path / "f", tensors, {}, format_="shrunk", content=content)
    fn, small = js.load_shrunk(tmp_path / "f", first_fn, first, X)
    assert_close(fn.adapt(model)(small, X), model(MASKED, X))


def test_masks_are_handed_on_and_hold_their_channels_in_place():
    scattered = normal(16, 4) > -1
    masks = {"down": drop(PARAMS["down"], 0, [0, 5, 6, 9]) & scattered}
    fn, p = js.shrink(model, PARAMS, masks, X)
    fn, p = fold(fn, p)
    fn, p = js.shrink(fn, p, {"up": drop(p["up"], 0, [0]), "o": without(p, 1, [])["o"]}, X)
    np.testing.assert_array_equal(fn.masks["down"], np.delete(scattered, [0, 5, 6, 9], 0))
    with pytest.warns(js.RewriteWarning, match=r"down has a mask in fn\.masks"):
        permuted = js.permute_channels(fn, p, X, pattern=js.NM(2, 4), where="down", effort=0)
    assert permuted["down"] is p["down"]

    retrained = p | {"down": np.ones_like(p["down"])}
    assert js.shrink(fn, retrained, {}, X)[0].masks == {}


@pytest.mark.slow
def test_prune_channels_twice_and_distill(tmp_path):
    batches, options = [normal(64, 8)], {"progress": False}
    budget = js.Budget(parameters=0.9)
    fn, small = model, PARAMS
    for _ in range(2):
        result = js.prune_channels(fn, small, batches, budget, where="up", **options)
        assert_close(result.fn(result.params, X), fn(result.full_params, X))
        fn, small = result
    options |= {"steps": 2, "optimizer": optax.sgd(1e-3)}
    small = js.distill(fn, small, batches, teacher=(model, PARAMS), **options).params
    assert small["up"].shape[1] < 12

    js.save_shrunk(tmp_path / "f", fn, small)
    loaded_fn, loaded = js.load_shrunk(tmp_path / "f", model, LIKE, X)
    # No head is gone, so the code runs the small params as it is.
    assert_close(loaded_fn(loaded, X), model(small, X))


def test_an_nnx_model_trains_after_two_rounds_and_is_saved_folded(tmp_path):
    def make(width=8):
        rngs = nnx.Rngs(0)
        norm = nnx.BatchNorm(width, use_running_average=True, rngs=rngs)
        first, last = nnx.Linear(8, width, rngs=rngs), nnx.Linear(width, 2, rngs=rngs)
        return nnx.Sequential(first, norm, nnx.relu, last)

    def train(m, x):
        return m.layers[3](m.layers[1](m.layers[0](x), use_running_average=False))

    call, like = lambda m, x: m(x), nnx.eval_shape(make)
    full = randomized(like)
    fn, small = call, full
    for _ in range(2):
        kernel = flatten(small)["layers/3/kernel"]
        fn, small = js.shrink(fn, small, {"layers/3/kernel": drop(kernel, 0, [0, 1])}, X)
    masked = js.apply_masks(full, {"layers/3/kernel": drop(np.ones((8, 2)), 0, range(4))})
    assert_close(fn.adapt(train)(small, X), nnx.jit(train)(masked, X))
    assert_close(small.layers[1].mean[...], masked.layers[1].mean[4:])

    js.save_shrunk(tmp_path / "f", *js.fold_batch_norm(fn, small, X))
    fn, small = js.load_shrunk(tmp_path / "f", call, like, X)
    assert "layers/1/mean" not in shapes(small)
    assert_close(fn(small, X), nnx.jit(call)(masked, X))


def shrunk_twice(fn, params, x, choose):
    """The small model, and the masked full params that it should equal."""
    masks = choose(fn, params)
    first_fn, first = quietly(js.shrink, fn, params, masks, x)
    more = choose(first_fn, first)
    masked = js.apply_masks(params, masks)
    lifted = {}
    for path, mask in more.items():
        full = flatten(params)[path]
        numbers = first_fn.cut({path: 1 + np.arange(full.size).reshape(full.shape)})[path]
        lifted[path] = ~np.isin(1 + np.arange(full.size), numbers[~np.asarray(mask)])
        lifted[path] = lifted[path].reshape(full.shape)
    return *quietly(js.shrink, first_fn, first, more, x), js.apply_masks(masked, lifted)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_random_network_is_shrunk_twice_and_loaded(seed, tmp_path):
    fn, params, x = random_network(seed)

    def choose(fn, p):
        if seed % 2:
            return random_masks(p, seed + sum(np.size(leaf) for leaf in jax.tree.leaves(p)))
        return quietly(js.channel_masks, fn, p, x, sparsity=0.3)

    small_fn, small, masked = shrunk_twice(fn, params, x, choose)
    js.save_shrunk(tmp_path / "f", small_fn, small)
    loaded_fn, loaded = js.load_shrunk(tmp_path / "f", fn, params, x)
    assert_close(loaded_fn.adapt(fn)(loaded, x), jax.jit(fn)(masked, x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decoder", "heads", "size"),
    [
        (gpt2.GPT2(gpt2.Config(11, 8, 6, 1, 4, 4, 2, 16)), 4, 2),
        (llama.Llama(llama.Config(11, 8, 6, 1, 8, 4, 4, 16, (1, 0.1))), 4, 4),
    ],
    ids=["gpt2", "llama"],
)
def test_a_language_model_decodes_after_two_rounds_and_accelerate(decoder, heads, size):
    ids = np.array([[1, 5, 2, 7]])
    choose = lambda fn, p: js.channel_masks(fn, p, ids, sparsity=0.3)  # noqa: E731
    fn, small, masked = shrunk_twice(decoder.apply, init(decoder, ids), ids, choose)
    all_kept = {path: np.ones(w.shape, bool) for path, w in flatten(small).items() if w.ndim > 1}
    fast_fn, fast = js.accelerate(fn, small, all_kept, ids, **SPARSE)

    step = fast_fn.adapt(lambda p, ids, c, at: decoder.apply(p, ids, True, c, at), state=1)
    cache = step.cut_state(fast, ids[:, :1], ((np.zeros((1, heads, 6, size), "f"),) * 2,), 0)
    for at in range(4):
        logits, cache = step(fast, ids[:, at : at + 1], cache, at)
    assert_close(logits, jax.jit(decoder.apply)(masked, ids)[:, -1], 1e-4)
    assert cache[0][0].shape[1] < heads - 1


def stack(p, x):
    """Two scanned layers, and a head whose norm is closed over."""
    layer = lambda x, own: (x + jnp.cos(x @ own[0]) @ own[1], None)  # noqa: E731
    y = jax.lax.scan(layer, x, (p["up"], p["down"]))[0] @ p["head"]
    return (y - np.float32([1, 2])) * np.float32([0.5, 4])


STACK = {
    "up": np.arange(24, dtype=np.float32).reshape(2, 3, 4) / 16 - 0.5,
    "down": np.arange(24, dtype=np.float32).reshape(2, 4, 3) / -32,
    "head": np.arange(1, 7, dtype=np.float32).reshape(3, 2),
}


def units(*rows):
    return {"down": np.array(rows, bool)[..., None].repeat(3, 2)}


def test_the_released_file_of_several_rewrites_opens_and_is_still_what_is_written(tmp_path):
    released, x = FORMATS / "shrunk-v2-rounds.safetensors", normal(2, 3)
    fn, small = js.shrink(stack, STACK, units([1, 0, 1, 1], [0, 1, 1, 1]), x)
    fn, small = js.shrink(fn, small, units([0, 1, 1], [1, 0, 1]), x)
    js.save_shrunk(tmp_path / "f", *js.fold_batch_norm(fn, small, x))
    assert (tmp_path / "f").read_bytes() == released.read_bytes()

    fn, small = js.load_shrunk(released, stack, STACK, x)
    assert small["up"].shape == (2, 3, 2)
    assert_close(fn(small, x), stack(js.apply_masks(STACK, units([0, 0, 1, 1], [0, 1, 0, 1])), x))


def test_mistakes_are_refused(chain, tmp_path):
    fn, small, _ = chain
    js.save_shrunk(tmp_path / "f", fn, small)
    with pytest.raises(ValueError, match=r"(?s)does not fit fn.*up has no batch norm"):
        js.load_shrunk(tmp_path / "f", features, LIKE, X)
    with pytest.raises(ValueError, match="Leave rename= out"):
        js.load_sparse(tmp_path / "f", model, LIKE, X, rename={})
    only_accelerated = js.accelerate(model, PARAMS, {"up": SPARSE_UP}, X, **SPARSE)
    with pytest.raises(TypeError, match=r"only accelerated.*js\.save"):
        js.save_shrunk(tmp_path / "f", *only_accelerated)


@pytest.mark.parametrize(
    "content", [{"earlier": 3}, {"earlier": [3]}, {"earlier": [{}]}, {"folds": {"up": 3}}]
)
def test_impossible_rewrites_are_corruption(tmp_path, content):
    write_checkpoint(tmp_path / "f", {}, {}, format_="shrunk", content=content)
    with pytest.raises(js.FileFormatError, match="corrupted"):
        js.load_shrunk(tmp_path / "f", model, LIKE, X)
