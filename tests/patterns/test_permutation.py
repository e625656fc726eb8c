import functools
import itertools

import jax
import numpy as np
import pytest

import jaxsparse as js


def kept(scores, n, m):
    groups = (np.sort(scores[start : start + m], axis=0) for start in range(0, len(scores), m))
    return sum(group[-n:].sum() for group in groups)


def reordered(scores, pattern, **options):
    order = np.asarray(js.find_permutation(scores, pattern, **options))
    assert sorted(order) == list(range(len(scores)))
    return scores[order]


def orders(inputs, m):
    """Every way to fill groups of m, and a shorter last one."""
    if len(inputs) <= m:
        yield list(inputs)
        return
    for group in itertools.combinations(inputs, m):
        for rest in orders([i for i in inputs if i not in group], m):
            yield [*group, *rest]


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(("n", "m", "inputs"), [(2, 4, 10), (1, 3, 9), (4, 6, 11)])
def test_it_finds_the_optimum_of_small_matrices_with_scores_of_either_sign(n, m, inputs):
    scores = np.random.default_rng(m).normal(size=(inputs, 7))
    best = max(kept(scores[order], n, m) for order in orders(range(inputs), m))
    assert kept(reordered(scores, js.NM(n, m)), n, m) == pytest.approx(best)


@pytest.mark.slow
def test_it_beats_the_best_figure_published_for_apex():
    scores = np.random.RandomState(1).rand(128, 64).T
    assert kept(scores, 2, 4) == pytest.approx(2852.377, abs=1e-3)
    climbed = kept(reordered(scores, js.NM(2, 4), effort=0), 2, 4)
    assert kept(reordered(scores, js.NM(2, 4), effort=0.02), 2, 4) > max(climbed, 2921.947)


@pytest.mark.slow
def test_a_wide_matrix_has_its_large_inputs_spread_out():
    # Wide enough for several swaps to be made at once.
    scores = np.repeat([1.0, 0.0], [66, 198])[:, None]
    assert kept(reordered(scores, js.NM(1, 4), effort=0), 1, 4) == 66


def test_nothing_moves_where_nothing_can_be_gained():
    for scores, pattern in [
        (np.ones((10, 7)), js.NM(2, 4)),
        (np.eye(3), js.NM(2, 4)),
        (np.eye(8), js.NM(4, 4)),
    ]:
        assert js.find_permutation(scores, pattern).tolist() == list(range(len(scores)))


@pytest.mark.slow
def test_each_device_can_search_its_own_scores():
    mesh = jax.make_mesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    scores = np.float32([[9], [8], [1], [2], [9], [1], [8], [2]])
    search = functools.partial(js.find_permutation, pattern=js.NM(1, 2))
    orders = jax.jit(jax.shard_map(search, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a")))
    for own, order in zip(
        np.split(scores, 2), np.split(np.asarray(orders(scores)), 2), strict=True
    ):
        assert kept(own[order], 1, 2) == 17


def test_it_can_be_jitted_for_any_platform():
    search = jax.jit(lambda scores: js.find_permutation(scores, js.NM(16, 32)))
    scores = jax.ShapeDtypeStruct((128, 4), "bfloat16")
    exported = jax.export.export(search, platforms=["cuda", "tpu"])(scores)
    assert exported.out_avals[0].shape == (128,)


@pytest.mark.parametrize(
    ("scores", "pattern", "effort", "error", "message"),
    [
        (np.ones(8), js.NM(2, 4), 1, ValueError, r"matrix, got shape \(8,\)"),
        (np.full((8, 2), np.nan), js.NM(2, 4), 1, ValueError, "NaN"),
        (np.ones((8, 2), complex), js.NM(2, 4), 1, TypeError, "absolute values"),
        (np.ones((8, 2)), js.Unstructured(0.5), 1, TypeError, "N:M pattern only"),
        (np.ones((8, 2)), js.NM(2, 4), -1, ValueError, "at least 0"),
    ],
)
def test_bad_input_is_refused(scores, pattern, effort, error, message):
    with pytest.raises(error, match=message):
        js.find_permutation(scores, pattern, effort=effort)
