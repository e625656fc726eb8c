"""Every pattern against a sort: ties, infinities, NaN, negative scores, odd shapes, stacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxsparse as js
from tests.patterns import oracles
from tests.patterns.oracles import FLOATS, LAYOUTS, priors, scores

SPARSITIES = st.sampled_from([0.0, 0.1, 0.25, 0.5, 0.7, 0.99, 1.0])
# Each layout meets a dtype in turn, since every pair would be a compilation.
CASES = [(*case, FLOATS[index % len(FLOATS)]) for index, case in enumerate(LAYOUTS)]
every_case = pytest.mark.parametrize(("shape", "layout", "dtype"), CASES)


@pytest.mark.mostly_slow(keep_every=5)
@every_case
@pytest.mark.parametrize("per_output", [False, True])
@given(data=st.data(), sparsity=SPARSITIES)
def test_unstructured(shape, layout, dtype, per_output, data, sparsity):
    values, prior = data.draw(scores(shape, dtype)), data.draw(priors(shape))
    pattern = js.Unstructured(sparsity, per_output)
    mask = pattern.mask(values, layout, prior=prior)
    assert_array_equal(mask, oracles.unstructured(values, layout, sparsity, per_output, prior))


@pytest.mark.mostly_slow(keep_every=5)
@every_case
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 3), (5, 9)])
@given(data=st.data())
def test_n_of_m(shape, layout, dtype, n, m, data):
    values, prior = data.draw(scores(shape, dtype)), data.draw(priors(shape))
    mask = js.NM(n, m).mask(values, layout, prior=prior)
    assert_array_equal(mask, oracles.n_of_m(values, layout, n, m, prior))


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize("dtype", FLOATS)
@given(data=st.data())
def test_groups_too_long_to_compare_in_pairs(dtype, data):
    values, kept = data.draw(scores((150, 2), dtype)), np.ones((150, 2), bool)
    assert_array_equal(
        js.NM(30, 100).mask(values), oracles.n_of_m(values, js.Layout(), 30, 100, kept)
    )


@pytest.mark.mostly_slow(keep_every=4)
@every_case
@given(data=st.data(), sparsity=st.sampled_from([0.3, 0.6]))
def test_block(shape, layout, dtype, data, sparsity):
    values, prior = data.draw(scores(shape, dtype)), data.draw(priors(shape))
    mask = js.Block(sparsity, (2, 2)).mask(values, layout, prior=prior)
    assert_array_equal(mask, oracles.block(values, layout, sparsity, (2, 2), prior))


@pytest.mark.mostly_slow(keep_every=7)
@every_case
@pytest.mark.parametrize(("side", "norm"), [("output", 2), ("input", 1), ("output", np.inf)])
@given(data=st.data())
def test_channel(shape, layout, dtype, side, norm, data):
    values, prior = data.draw(scores(shape, dtype)), data.draw(priors(shape))
    mask = js.Channel(0.4, side, norm).mask(values, layout, prior=prior)
    assert_array_equal(mask, oracles.channel(values, layout, 0.4, side, norm, prior))


@pytest.mark.mostly_slow(keep_every=4)
@every_case
@given(data=st.data())
def test_greedy_transposable(shape, layout, dtype, data):
    values, prior = data.draw(scores(shape, dtype)), data.draw(priors(shape))
    mask = js.TransposableNM(2, 4, "greedy").mask(values, layout, prior=prior)
    assert_array_equal(mask, oracles.greedy(values, layout, 2, 4, prior))


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize(
    ("n", "m", "dtype"),
    [(1, 2, FLOATS[1]), (2, 3, FLOATS[2]), (2, 4, FLOATS[0]), (3, 4, FLOATS[4])],
)
@given(data=st.data())
def test_best_transposable_is_the_optimum(n, m, dtype, data):
    values = data.draw(scores((m, m), dtype, [-np.inf, -2.0, 0.0, 1.0, 1.0, np.inf]))
    mask = np.asarray(js.TransposableNM(n, m).mask(values))
    finite = np.clip(values.astype(np.float64), -1000, 1000)
    assert (mask.sum(0) == n).all()
    assert (mask.sum(1) == n).all()
    assert finite[mask].sum() == pytest.approx(oracles.best_total(finite, n))


def test_best_transposable_keeps_the_lowest_indices_among_equals():
    mask = js.TransposableNM(2, 4).mask(np.full((4, 4), 0.1, np.float32))
    assert_array_equal(mask, np.kron(np.eye(2), np.ones((2, 2))))


@pytest.mark.slow
@pytest.mark.parametrize(("n", "m"), [(4, 8), (2, 5), (8, 16)])
def test_best_transposable_improves_on_greedy_in_large_tiles(n, m):
    values = np.abs(np.random.default_rng(0).standard_normal((3 * m, 4 * m), np.float32))
    best, greedy = (js.TransposableNM(n, m, way).mask(values) for way in ("best", "greedy"))

    def by_tile(array):
        return np.asarray(array).reshape(3, m, 4, m).swapaxes(1, 2).reshape(12, m, m)

    totals, greedy_totals = (
        by_tile(values * np.asarray(mask)).sum((1, 2)) for mask in (best, greedy)
    )
    optimum = sum(oracles.best_total(tile, n) for tile in by_tile(values))
    assert max(by_tile(best).sum(1).max(), by_tile(best).sum(2).max()) == n
    assert (totals >= greedy_totals - 1e-5).all()
    assert greedy_totals.sum() < totals.sum()
    assert totals.sum() > 0.99 * optimum


@pytest.mark.parametrize(("n", "m"), [(2, 4), (3, 6)])
@given(data=st.data())
def test_best_transposable_obeys_a_prior_on_any_scores(n, m, data):
    values, prior = data.draw(scores((7, 9))), data.draw(priors((7, 9)))
    mask = np.asarray(js.TransposableNM(n, m).mask(values, prior=prior))
    for tile in [(m, 1), (1, m)]:
        assert np.bincount(oracles.tiles((7, 9), js.Layout(), tile)[0][mask]).max(initial=0) <= n
    assert not (mask & ~prior).any()


def test_a_transposable_prior_is_kept_whole_even_where_its_scores_are_zero():
    prior = np.kron(1 - np.eye(2), np.ones((2, 2))).astype(bool)
    assert_array_equal(js.TransposableNM(2, 4).mask(np.zeros((4, 4)), prior=prior), prior)


@settings(max_examples=5)
@given(data=st.data())
def test_float64_is_ranked_in_float64(data):
    values = data.draw(scores((6, 4))).astype(np.float64) + np.arange(24).reshape(6, 4) * 1e-12
    kept = np.ones(values.shape, bool)
    with jax.enable_x64():
        unstructured, n_of_m = js.Unstructured(0.5).mask(values), js.NM(2, 4).mask(values)
    assert_array_equal(unstructured, oracles.top(values, 12))
    assert_array_equal(n_of_m, oracles.n_of_m(values, js.Layout(), 2, 4, kept))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.uint32, jnp.int8, bool])
def test_integer_scores(dtype):
    values = (np.array([3, 0, 2, 1, 0, 3]) + (2**30 if dtype == jnp.int32 else 0)).astype(dtype)
    assert_array_equal(js.Unstructured(0.5).mask(values), oracles.top(values, 3))


def test_subnormal_scores_keep_their_order():
    values = np.array([[1], [4], [0], [3]], np.int32).view(np.float32)
    assert js.Unstructured(0.5).mask(values).ravel().tolist() == [False, True, False, True]
    assert not js.NM(2, 4).check(values)
    assert not jax.jit(js.NM(2, 4).check)(values)


@pytest.mark.parametrize(
    "pattern",
    [*(js.Channel(0.5, norm=p) for p in (0.1, 1, 2, 8, 300)), js.Block(0.5, (8, 1))],
    ids=repr,
)
@pytest.mark.parametrize("scale", [1e-35, 0.3, 1e30, 8e37])
def test_pooled_scores_neither_overflow_nor_vanish(pattern, scale):
    values = np.tile(np.float32([1, 3, 3.1, 4]), (8, 1)) * np.float32(scale)
    assert pattern.mask(values)[0].tolist() == [False, False, True, True]
