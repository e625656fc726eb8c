import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxsparse as js
from jaxsparse.models import sampling
from tests.models.helpers import DATA, IDS, LOGITS


@pytest.mark.parametrize("name", ["gpt2", "qwen2"])
def test_decoding_with_a_cache_gives_the_logits_of_transformers(name):
    model, params = js.models.load(DATA / name)
    decode, cache = jax.jit(model.decode), model.empty_cache(len(IDS), 16)
    for start in range(0, IDS.shape[1] - 1, 2):
        logits, cache = decode(params, IDS[:, start : start + 2], cache, start)
        np.testing.assert_allclose(logits, LOGITS[name][:, start + 1], atol=2e-5)


def test_greedy_generation_takes_the_likeliest_token_of_a_full_pass():
    model, params = js.models.load(DATA / "qwen3")
    cache = model.empty_cache(len(IDS), 9)
    new = js.models.generate(model.decode, params, IDS[:, :3], cache, 6)
    whole = np.concatenate([IDS[:, :3], new], axis=1)
    np.testing.assert_array_equal(new, jax.jit(model.logits)(params, whole).argmax(-1)[:, 2:-1])
    assert not np.asarray(cache).any()


@pytest.mark.slow
def test_the_size_of_a_chunk_does_not_change_the_tokens():
    model, params = js.models.load(DATA / "gpt2")
    args = model.decode, params, IDS[:, :1], model.empty_cache(len(IDS), 12), 12
    options = {"temperature": 1.0, "key": jax.random.key(0)}
    expected = np.stack(list(js.models.stream(*args, chunk=1, **options)), axis=1)
    assert len(np.unique(expected)) > 6
    np.testing.assert_array_equal(js.models.generate(*args, **options), expected)
    np.testing.assert_array_equal(list(js.models.stream(*args, chunk=5, **options)), expected.T)


def test_offloaded_params_give_the_same_results():
    model, params = js.models.load(DATA / "llama", host=True)
    new = js.models.generate(model.decode, params, IDS, model.empty_cache(2, 16), 1, offload=True)
    np.testing.assert_array_equal(new[:, 0], LOGITS["llama"][:, -1].argmax(-1))
    chances = scipy.special.log_softmax(LOGITS["llama"][:, :-1], -1)
    expected = np.exp(-np.take_along_axis(chances, IDS[:, 1:, None], -1).mean())
    found = js.models.perplexity(model.logits, params, IDS, offload=True)
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_sampled_windows_are_as_likely_as_the_model_expects(monkeypatch):
    model, params = js.models.load(DATA / "qwen3")
    model = dataclasses.replace(model, start_token=5)
    monkeypatch.setattr(sampling, "_CACHE_BYTES", 150 * 128 * 8)  # Two rounds.
    windows = js.models.sample_windows(model, params, 299, 8, key=jax.random.key(0))
    assert windows.shape == (299, 8)
    ids = np.insert(windows, 0, 5, axis=1)
    chances = scipy.special.log_softmax(np.asarray(jax.jit(model.logits)(params, ids[:, :-1])), -1)
    entropy = -(np.exp(chances) * chances).sum(-1).mean()
    assert -np.take_along_axis(chances, windows[..., None], -1).mean() == pytest.approx(
        entropy, 0.03
    )
    assert len(np.unique(windows, axis=0)) > 290


def fixed_chances(params, ids, cache, position):
    return jnp.broadcast_to(jnp.log(params)[None], (len(ids), 3)), cache


def test_sampling_follows_the_chances_at_the_temperature():
    chances, cache = np.array([1, 2, 3], "f") / 6, [np.zeros((100, 1, 40, 1), "f")]
    prompt, options = np.zeros((100, 1), int), {"temperature": 0.5, "key": jax.random.key(0)}
    ids = js.models.generate(fixed_chances, chances, prompt, cache, 40, **options)
    np.testing.assert_allclose(np.bincount(ids.ravel()) / 4000, np.array([1, 4, 9]) / 14, atol=0.02)
    assert len(np.unique(ids, axis=0)) == 100


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([[1, 2]], {"tokens": 4}, r"empty_cache\(1, 6\)"),
        ([1, 2], {"tokens": 1}, r"as \(batch, length\)"),
        ([[1]], {"tokens": 1, "temperature": 1.0}, "needs a key"),
    ],
)
def test_mistakes(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        js.models.generate(fixed_chances, {}, prompt, [np.zeros((1, 1, 4, 1))], **options)


def test_more_positions_than_the_model_has_are_refused():
    model, params = js.models.load(DATA / "gpt2")
    with pytest.raises(ValueError, match="takes 1 to 16"):
        model.empty_cache(1, 17)
    with pytest.raises(ValueError, match="takes 1 to 16"):
        model.logits(params, np.zeros((1, 17), int))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize(
    ("chances", "prompt", "message"),
    [
        ([1, 2, 3], [[3, 0]], "id 3 is outside the model's vocabulary, 0 to 2"),
        ([1, 2, 3], [[0, -1]], "id -1 is outside"),
        ([1, 2, 3], [[0, 2**32]], "id 4294967296 is outside"),
        ([1, np.nan, 3], [[0, 1]], "NaN or infinity in"),
        ([0, 0, 0], [[0, 1]], "NaN, although its weights are finite"),
    ],
)
def test_a_step_that_fails_gives_no_token(chances, prompt, message, offload):
    cache = [np.zeros((1, 1, 4, 1), "f")]
    with pytest.raises(ValueError, match=message):
        js.models.generate(fixed_chances, np.float32(chances), prompt, cache, 2, offload=offload)


@pytest.mark.parametrize("temperature", [1e-38, 1e-300])
def test_a_tiny_temperature_takes_the_likeliest_token(temperature):
    args = fixed_chances, np.float32([0, 3e9, 2e9]), [[0]], [np.zeros((1, 1, 4, 1), "f")], 3
    ids = js.models.generate(*args, temperature=temperature, key=jax.random.key(0))
    assert ids.tolist() == [[1, 1, 1]]


@pytest.mark.parametrize(
    ("token", "position", "message"),
    [
        (5, 3, "2 tokens from position 3 cannot go"),
        (5, -1, "from position -1"),
        (32, 0, "id 32 is outside"),
        (-1, 0, "id -1 is outside"),
    ],
)
def test_what_is_out_of_range_is_refused_or_under_jit_gives_nan(qwen, token, position, message):
    model, params = qwen
    args = params, np.array([[1, token]]), model.empty_cache(1, 4), position
    with pytest.raises(ValueError, match=message):
        model.decode(*args)
    logits, _ = jax.jit(model.decode)(*args)
    assert np.isnan(logits).all()


def test_an_accelerated_decode_refuses_a_position_past_the_cache_after_others(qwen):
    model, params = qwen
    params, masks = js.prune(params, js.Rule(js.NM(2, 4), "layers.0/mlp/down_proj"))
    args = np.array([[5]]), model.empty_cache(1, 2)
    decode, fast = js.accelerate(model.decode, params, masks, *args, 0, only_if_faster=False)
    jax.eval_shape(lambda: decode(fast, *args, 0))
    assert np.isfinite(decode(fast, *args, 1)[0]).all()
    with pytest.raises(ValueError, match="from position 2 cannot go"):
        decode(fast, *args, 2)


@pytest.fixture(scope="module")
def qwen():
    return js.models.load(DATA / "qwen2")
