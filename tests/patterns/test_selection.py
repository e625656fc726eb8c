"""The search that large arrays take, and the counts that int32 cannot hold."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from jaxsparse.patterns.topk import host
from jaxsparse.patterns.topk.counts import Count
from jaxsparse.patterns.topk.selection import (
    Ranking,
    global_counts,
    keep_highest,
    keep_highest_each,
)
from tests.patterns import oracles
from tests.patterns.oracles import DISTRIBUTIONS


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((801, 171), jnp.float32),
        ((3, 3, 61, 130), jnp.bfloat16),
        ((140_009,), jnp.float16),
        ((70_000, 2), jnp.float32),
    ],
)
def test_large_arrays_equal_a_sort(shape, dtype):
    rng, size = np.random.default_rng(0), np.prod(shape)
    for name, draw in DISTRIBUTIONS.items():
        values, prior = draw(rng, shape).astype(dtype), rng.random(shape) < 0.9
        for keep in (0, 1, size // 20, size // 2, size):
            expected, case = oracles.top(values, keep, prior), f"{name}, keeping {keep}"
            assert_array_equal(keep_highest(values, keep, prior=prior), expected, case)
            assert_array_equal(host.keep_highest(Ranking(values, keep, (), prior)), expected, case)


@pytest.mark.parametrize("shift", [100, -100])
def test_a_misleading_sample_changes_nothing(shift):
    values = np.random.default_rng(0).random((331, 401), np.float32)
    values.ravel()[::61] += shift
    prior, expected = np.ones(values.shape, bool), oracles.top(values, 9999)
    assert_array_equal(keep_highest(values, 9999, prior=prior), expected)
    assert_array_equal(host.keep_highest(Ranking(values, 9999)), expected)


@pytest.mark.slow
def test_large_float64_arrays():
    values = 1 + np.random.default_rng(0).integers(0, 10**5, (331, 401)) * 1e-13
    with jax.enable_x64():
        assert_array_equal(keep_highest(values, 5000), oracles.top(values, 5000))
        assert_array_equal(host.keep_highest(Ranking(values, 5000)), oracles.top(values, 5000))


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 150, 200), 0), ((300, 260), 1), ((400, 2, 350), 1)]
)
def test_each_slice_of_a_large_stack_has_its_own_count(shape, axis):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 50, shape).astype(np.float32)
    keep = rng.integers(0, values.size // shape[axis], shape[axis])
    expected = np.stack(list(map(oracles.top, np.moveaxis(values, axis, 0), keep)), axis)
    assert_array_equal(keep_highest(values, keep, stack=[axis]), expected)
    assert_array_equal(host.keep_highest(Ranking(values, keep, (axis,))), expected)


@given(data=st.data(), sparsity=st.sampled_from([0, 0.1, 0.5, 0.7, 1]))
def test_one_search_ranks_arrays_of_any_shapes_and_dtypes(data, sparsity):
    rankings, expected = [], []
    for (shape, layout), dtype in zip(oracles.LAYOUTS, itertools.cycle(oracles.FLOATS)):
        values, prior = data.draw(oracles.scores(shape, dtype)), data.draw(oracles.priors(shape))
        stack = layout.stack_axes(len(shape))
        size = values.size // math.prod(shape[axis] for axis in stack)
        rankings.append(Ranking(values, size - round(sparsity * size), stack, prior))
        expected.append(oracles.unstructured(values, layout, sparsity, False, prior))
    for mask, wanted in zip(keep_highest_each(rankings), expected, strict=True):
        assert_array_equal(mask, wanted)


def test_arrays_of_one_shape_share_one_search_under_jit():
    def masks(arrays):
        return keep_highest_each([Ranking(each, keep) for keep, each in enumerate(arrays)])

    def loops(count):
        return jax.jit(masks).lower(arrays[:count]).as_text().count("stablehlo.while")

    arrays = list(np.random.default_rng(0).integers(0, 4, (12, 5, 3)).astype(np.float32))
    assert loops(12) == loops(2)
    for keep, mask in enumerate(jax.jit(masks)(arrays)):
        assert_array_equal(mask, oracles.top(arrays[keep], keep))


def test_arrays_of_rare_shapes_share_one_search_under_jit():
    def loops(count):
        masks = jax.jit(lambda arrays: keep_highest_each([Ranking(each, 2) for each in arrays]))
        arrays = [jax.ShapeDtypeStruct((3, 1 + index), jnp.float32) for index in range(count)]
        return masks.lower(arrays).as_text().count("stablehlo.while")

    assert loops(12) == loops(2)


def test_empty_arrays():
    assert keep_highest(np.ones((0, 3), np.float32), 0).shape == (0, 3)


@pytest.mark.parametrize("difference", [-(2**33), -1, 0, 1, 2**32])
def test_counts_past_int32_compare_exactly(difference):
    parts = np.random.default_rng(0).integers(0, 2**31, 100)
    total = Count.of(jnp.asarray(parts, jnp.int32)).sum()
    surplus = total.minus(Count.of(int(parts.sum()) - difference)).approximate()
    assert surplus == pytest.approx(difference, rel=1e-4, abs=0)
    assert total.exact() == parts.sum()


def test_a_global_ranking_counts_past_two_to_the_31():
    # 2.4 billion scores that take no memory: four leaves of 600 million, and every one ties.
    def leaf(value):
        return Ranking(jax.tree_util.Partial(lambda v: jnp.full((20_000, 30_000), v), value))

    size, keep = 600_000_000, 2**31 + 12_345
    shares = global_counts([leaf(jnp.bfloat16(value)) for value in (1, 2, 1, 1)], keep)
    assert [int(share.wrapped) for share in shares] == [size, size, size, keep - 3 * size]
