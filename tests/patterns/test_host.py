"""Eager calls on a CPU rank in NumPy, and must give the very masks that `jit` gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import jaxsparse as js
from jaxsparse.core import host as host_arrays
from jaxsparse.patterns.topk import host
from jaxsparse.patterns.topk.counts import Count
from jaxsparse.patterns.topk.selection import Ranking
from tests.patterns import oracles

TINY = [0.0, -0.0, 1e-40, -2e-40, 6e-8, -1.0, 1.0, np.inf, -np.inf]
DTYPES = [*oracles.FLOATS, np.float64]
# One leaf for each layout, in a dtype of its own: a spec is then compiled once.
LEAVES = {f"w{i}": (*case, DTYPES[i]) for i, case in enumerate(oracles.LAYOUTS)}
REGISTRY = functools.reduce(
    lambda registry, path: registry.add(js.exact(path), layout=LEAVES[path][1]),
    LEAVES,
    js.Registry(),
)
RULES = [
    js.Rule(js.Unstructured(0.6)),
    js.Rule(js.Unstructured(0.4, per_output=True)),
    js.Rule(js.Unstructured(0.7), spread="global"),
    js.Rule(js.Unstructured(0.5), spread="erk", score=js.scores.taylor),
    js.Rule(js.NM(2, 4)),
    js.Rule(js.NM(1, 3)),
    js.Rule(js.Block(0.5, (2, 2))),
    js.Rule(js.Channel(0.4), spread="global"),
]


@pytest.fixture(autouse=True, scope="module")
def _small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_arrays, "CHUNK", 24)
        patch.setattr(host, "_WORTH_SAMPLING", 16)
        yield


@functools.cache
def makers(rule):
    eager = functools.partial(js.make_masks, spec=rule, registry=REGISTRY)
    return eager, jax.jit(eager)


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES, ids=repr)
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:Every weight of a layer")
def test_eager_masks_are_those_of_jit(rule, data):
    def draw(values, paths=LEAVES):
        return {p: data.draw(oracles.scores(LEAVES[p][0], LEAVES[p][2], values)) for p in paths}

    # A float8 without infinity would turn it into NaN, which a weight may not be.
    params = draw(TINY) | draw(TINY[:-2], ["w3"])
    arrays = {
        "grads": draw(TINY[:-2]),
        "scores": draw(oracles.AWKWARD, ["w1", "w4"]),
        "prior": {path: data.draw(oracles.priors(LEAVES[path][0])) for path in ("w1", "w2", "w3")},
    }
    eager, jitted = (make(params, **arrays) for make in makers(rule))
    assert list(eager) == list(LEAVES)
    for path, mask in eager.items():
        assert isinstance(mask, jax.Array)
        assert_array_equal(mask, jitted[path], path)


@given(data=st.data(), dtype=st.sampled_from(oracles.FLOATS), m=st.sampled_from([1, 2, 8, 32, 40]))
def test_groups_of_any_size_equal_a_sort(data, dtype, m):
    shape, n, axis = [3, 2], data.draw(st.integers(1, m)), data.draw(st.integers(0, 2))
    shape.insert(axis, data.draw(st.integers(m, 2 * m)))
    layout, values = js.Layout(axis, (axis + 1) % 3), data.draw(oracles.scores(shape, dtype))
    rule = js.Rule(js.NM(n, m), layout=layout)
    mask = js.make_masks({"kernel": np.ones(shape)}, rule, scores={"kernel": values})["kernel"]
    assert_array_equal(mask, oracles.n_of_m(values, layout, n, m, np.ones(shape, bool)))
    assert rule.pattern.check(mask, layout)


@given(data=st.data(), name=st.sampled_from(list(oracles.DISTRIBUTIONS)))
def test_a_global_ranking_equals_a_sort(data, name):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    parts = [oracles.DISTRIBUTIONS[name](rng, n).astype(np.float32) for n in (700, 0, 5, 3000)]
    keep = data.draw(st.integers(0, 3705))
    masks = host.keep_highest_globally(list(map(Ranking, parts)), Count.of(keep))
    assert_array_equal(np.concatenate(masks), oracles.top(np.concatenate(parts), keep))


@pytest.mark.parametrize("pattern", [js.Unstructured(0.5), js.NM(2, 4)], ids=repr)
def test_numpy_weights_may_have_any_strides_and_stay_as_they_are(pattern):
    weight = np.random.default_rng(0).standard_normal((12, 8), np.float32)[::-2].T
    weight.flags.writeable = False
    pruned, _ = js.prune({"kernel": weight}, pattern)
    assert_array_equal(pruned["kernel"], np.where(pattern.mask(np.abs(weight)), weight, 0))


@pytest.mark.parametrize("dtype", [*oracles.FLOATS, np.float64])
def test_nan_of_either_sign_is_counted(dtype):
    weight = np.float32([[np.nan, -np.nan, 1, -2]] * 9).astype(dtype)
    with pytest.raises(ValueError, match="holds 18 NaN"):
        js.make_masks({"kernel": weight}, js.Unstructured(0.5))


def test_integer_scores_are_left_to_the_compiled_search():
    scores = {"kernel": jnp.array([[2**30 + 1, 2**30, 2**30 + 3, 2**30 + 2]])}
    masks = js.make_masks({"kernel": np.ones((1, 4))}, js.Unstructured(0.5), scores=scores)
    assert masks["kernel"].tolist() == [[False, False, True, True]]
