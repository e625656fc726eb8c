"""Worked examples of the patterns, their checks and their refusals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js

PATTERNS = [
    js.Unstructured(0.5),
    js.Unstructured(0.5, per_output=True),
    js.NM(2, 4),
    js.TransposableNM(2, 4),
    js.TransposableNM(2, 4, "greedy"),
    js.Block(0.5, (2, 4)),
    js.Block(0.5, (2, 4), per_output=True),
    js.Channel(0.5),
    js.Channel(0.5, "input"),
]


def kept(pattern, values):
    """The mask of one output unit's inputs."""
    return np.asarray(pattern.mask(np.float32(values)[:, None])).ravel().astype(int).tolist()


def test_ties_keep_the_first():
    assert kept(js.Unstructured(0.5), [1] * 8) == [1, 1, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize(("sparsity", "count"), [(0, 40), (0.99, 0), (1, 0)])
def test_extreme_sparsity_on_a_small_layer(sparsity, count):
    assert sum(kept(js.Unstructured(sparsity), range(40))) == count


@pytest.mark.parametrize(("size", "count"), [(5, 3), (7, 3)])
def test_half_a_weight_rounds_to_even(size, count):
    assert sum(kept(js.Unstructured(0.5), range(size))) == count


def test_n_counts_the_kept():
    assert kept(js.NM(1, 4), [1, 2, 3, 4]) == [0, 0, 0, 1]


def test_large_groups_are_not_enumerated():
    assert kept(js.NM(16, 32), range(1, 33)) == [0] * 16 + [1] * 16


@pytest.mark.parametrize(("tail", "expected"), [([5], [1]), ([5, 7, 6], [0, 1, 1])])
def test_a_short_last_group(tail, expected):
    assert kept(js.NM(2, 4), [1, 2, 3, 4, *tail]) == [0, 0, 1, 1, *expected]


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_check_passes_a_mask_and_fails_one_weight_more(pattern):
    layout = js.Layout(stack=0)
    values = np.random.default_rng(3).random((2, 8, 8), np.float32)
    mask = np.array(jax.jit(lambda scores: pattern.mask(scores, layout))(values))
    jitted = jax.jit(lambda array: pattern.check(array, layout))
    assert pattern.check(values * mask, layout) is True
    assert jitted(values * mask)
    assert pattern.check(np.zeros_like(values), layout) is True
    mask[tuple(np.argwhere(~mask)[-1])] = True
    assert pattern.check(values * mask, layout) is False
    assert not jitted(values * mask)


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_no_pattern_sorts(pattern):
    program = jax.jit(pattern.mask).lower(jax.ShapeDtypeStruct((512, 512), jnp.float32)).as_text()
    assert "sort" not in program.replace("indices_are_sorted", "")
    assert "top_k" not in program


@pytest.mark.parametrize("pattern", PATTERNS, ids=repr)
def test_no_pattern_relies_on_promotion(pattern):
    scores = jax.ShapeDtypeStruct((2, 8, 8), jnp.bfloat16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        mask = jax.eval_shape(lambda scores: pattern.mask(scores, js.Layout(stack=0)), scores)
    assert (mask.shape, mask.dtype) == (scores.shape, bool)


def test_patterns_are_values():
    assert len({js.NM(2, 4), js.NM(np.int64(2), 4), js.TransposableNM(2, 4)}) == 2
    assert js.Block(0.5, [2, 2]) == js.Block(np.float32(0.5), (2, 2))
    assert hash(js.Layout([0, 1], 2)) == hash(js.Layout((0, 1), 2))
    assert repr(js.Channel(0.5)) == "Channel(sparsity=0.5, side='output', norm=2)"


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: js.Unstructured(80), ValueError, r"sparsity is 80.*give 0\.8\."),
        (lambda: js.Block(-0.1, (2, 2)), ValueError, "fraction from 0 to 1"),
        (lambda: js.Channel(float("nan")), ValueError, "fraction from 0 to 1"),
        (lambda: js.Unstructured("50%"), TypeError, "must be a fraction"),
        (lambda: jax.jit(js.Unstructured)(0.5), TypeError, "traced.*js.Gradual"),
        (lambda: js.NM(4, 2), ValueError, r"number kept.*NM\(2, 4\)"),
        (lambda: js.NM(0, 4), ValueError, "n is 0"),
        (lambda: js.NM(2.0, 4), TypeError, "an integer, 1 or more"),
        (lambda: js.TransposableNM(2, 4, "fast"), ValueError, "'best' or 'greedy'"),
        (lambda: js.Block(0.5, 4), TypeError, r"\(inputs, outputs\)"),
        (lambda: js.Channel(0.5, "out"), ValueError, "'output' or 'input'"),
        (lambda: js.Channel(0.5, norm=0), ValueError, "positive number"),
        (lambda: js.Layout("in"), TypeError, "axis number"),
        (lambda: js.NM(2, 4).mask(np.ones(4)), ValueError, "rank 1 lacks"),
        (lambda: js.Layout(0, -2).resolve(2), ValueError, "twice"),
        (
            lambda: js.NM(2, 4).mask(np.ones((4, 2)), prior=np.ones(2, bool)),
            ValueError,
            r"\[4, 2\]",
        ),
        (lambda: js.Unstructured(0.5).mask(np.ones(4, np.complex64)), TypeError, "no order"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()
