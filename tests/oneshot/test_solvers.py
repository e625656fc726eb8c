import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from tests.oneshot.helper import HALF, assert_close, correlated, gram_of, normal, relative_error
from tests.reference import cases

REFERENCE = cases("layerwise")
SOLVERS = [js.Wanda(), js.SparseGPT(), js.ADMM()]
FITTING = [js.SparseGPT(), js.ADMM()]
X, W = correlated(96, 32), normal(32, 16)
GRAM = gram_of(X).astype(np.float32)
PAIR = np.array([[1.0], [2.0]], np.float32)


def name(value):
    return type(value).__name__


def error(weight):
    return relative_error(X @ np.asarray(weight), X @ W)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("case", REFERENCE, ids=lambda case: case.index)
@pytest.mark.parametrize(("key", "pattern"), [("50", HALF), ("2_4", js.NM(2, 4))])
def test_wanda_and_sparsegpt_match_the_authors_programs(case, key, pattern):
    x, w, theirs = case.X, case.W, vars(case)
    weight, mask = js.Wanda().solve(w, x.T @ x / len(x), pattern)
    np.testing.assert_array_equal(mask, theirs[f"wanda_{key}_mask"])
    np.testing.assert_array_equal(weight, theirs[f"wanda_{key}_weight"])

    weight, mask = map(np.asarray, js.SparseGPT().solve(w, x.T @ x / len(x), pattern))
    assert mask.sum() == w.size // 2
    assert relative_error(x @ weight, x @ w) == pytest.approx(theirs[f"sparsegpt_{key}_err"], 0.02)
    if key == "2_4":
        np.testing.assert_array_equal(mask, theirs["sparsegpt_2_4_mask"])
        np.testing.assert_allclose(weight, theirs["sparsegpt_2_4_weight"], atol=1e-3)


@pytest.mark.parametrize(("key", "pattern"), [("50", HALF), ("2_4", js.NM(2, 4))])
def test_admm_has_a_third_less_error_than_the_authors_sparsegpt(key, pattern):
    x, w = REFERENCE[0].X, REFERENCE[0].W
    weight, mask = map(np.asarray, js.ADMM().solve(w, x.T @ x / len(x), pattern))
    assert mask.sum() == w.size // 2
    assert relative_error(x @ weight, x @ w) < 0.67 * vars(REFERENCE[0])[f"sparsegpt_{key}_err"]


@dataclasses.dataclass
class BestOfEachPair:
    """A pattern with no hash, which ignores the prior."""

    def mask(self, scores, layout=None, *, prior=None):
        return (
            jnp.repeat(scores[::2] >= scores[1::2], 2, 0)
            ^ (jnp.arange(len(scores)) % 2 == 1)[:, None]
        )

    def check(self, array, layout=None):
        return not (np.asarray(array)[::2] * np.asarray(array)[1::2]).any()


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize(
    "pattern",
    [js.TransposableNM(2, 4), js.Block(0.5, (4, 4)), js.Channel(0.5, "input"), BestOfEachPair()],
    ids=name,
)
def test_admm_takes_any_pattern_and_beats_magnitude(pattern):
    weight, _ = js.ADMM().solve(W, GRAM, pattern)
    assert pattern.check(weight)
    assert error(weight) < 0.5 * error(np.where(pattern.mask(jnp.abs(W)), W, 0))


def test_sparsegpt_refits_for_a_pattern_that_it_does_not_know():
    weight, mask = js.SparseGPT().solve(W, GRAM, BestOfEachPair())
    assert BestOfEachPair().check(weight)
    assert error(weight) < 0.7 * error(np.where(mask, W, 0))


class FirstRows:
    def __init__(self, count, dtype=bool):
        self.count, self.dtype = count, dtype

    def mask(self, scores, layout=None, *, prior=None):
        return (np.indices(scores.shape)[0] < self.count).astype(self.dtype)


def test_a_pattern_that_was_changed_is_compiled_anew():
    pattern = FirstRows(1)
    for pattern.count in (1, 3):
        assert np.sum(js.Wanda().solve(W, GRAM, pattern)[1]) == 16 * pattern.count


@pytest.mark.parametrize("solver", [js.Wanda(), js.SparseGPT()], ids=name)
def test_a_subclass_of_a_pattern_chooses_its_own_mask(solver):
    class LastRow(js.Unstructured):
        def mask(self, scores, layout=None, *, prior=None):
            return np.array([[False], [True]])

    _, mask = solver.solve(PAIR[::-1], np.eye(2, dtype="f"), LastRow(0.5))
    assert mask.ravel().tolist() == [False, True]


@pytest.mark.slow
def test_a_pattern_in_numpy_gives_what_its_twin_in_jax_does():
    class LargerHalf:
        def mask(self, scores, layout=None, *, prior=None):
            return np.asarray(scores) > np.median(scores)

    solver = js.ADMM(steps=3, refit_steps=0)
    with pytest.warns(js.PruningWarning, match="cannot trace .*LargerHalf.* runs uncompiled"):
        weight, _ = solver.solve(W, GRAM, LargerHalf())
    assert_close(weight, solver.solve(W, GRAM, HALF)[0])


def test_admm_ends_at_the_least_squares_weights_of_its_mask():
    weight, mask = map(
        np.asarray, js.ADMM(damping=1e-6, refit_steps=60).solve(W, GRAM, js.NM(2, 4))
    )
    best = np.zeros_like(W)
    for column, kept in enumerate(mask.T):
        best[kept, column] = np.linalg.lstsq(X[:, kept], X @ W[:, column])[0]
    assert error(weight) == pytest.approx(error(best), 0.01)


@pytest.mark.parametrize("solver", [js.Wanda(), js.SparseGPT(block_size=4)], ids=name)
def test_the_count_is_exact_under_an_uneven_prior(solver):
    prior = np.ones((10, 3), bool)
    prior[:8, 0] = prior[:4, 1] = False
    _, mask = solver.solve(W[:10, :3], GRAM[:10, :10], js.Unstructured(0.57), prior)
    assert np.sum(mask) == 30 - 17
    assert not np.asarray(mask)[~prior].any()


def test_wanda_shares_an_uneven_count_among_the_outputs_and_keeps_the_first_of_ties():
    weight, gram = np.array([[1, 2, 3]] * 3, "f"), np.eye(3, dtype="f")
    _, mask = js.Wanda().solve(weight, gram, js.Unstructured(5 / 9))
    assert np.asarray(mask, int).tolist() == [[1, 1, 1], [1, 0, 0], [0, 0, 0]]
    _, mask = js.Wanda(per_output=False).solve(weight, gram, js.Unstructured(5 / 9))
    assert np.asarray(mask, int).tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 1]]


def test_sparsegpt_ranks_each_output_on_its_own_when_asked():
    pattern = js.Unstructured(0.3, per_output=True)
    _, mask = js.SparseGPT(block_size=4).solve(W[:10, :3], GRAM[:10, :10], pattern)
    assert np.sum(np.asarray(mask), 0).tolist() == [7, 7, 7]


@pytest.mark.parametrize("solver", FITTING, ids=name)
def test_two_inputs(solver):
    def solve(gram, prior):
        gram, prior = np.array(gram, np.float32), np.array(prior, bool)[:, None]
        return np.asarray(solver.solve(PAIR, gram, HALF, prior)[0]).ravel()

    one_sample = solve([[1, 1], [1, 1]], [1, 1])
    assert sorted(one_sample) == [0, pytest.approx(3, abs=0.03)]
    assert solve([[2, 1], [1, 2]], [0, 1]).tolist() == [0, pytest.approx(2.5, abs=0.01)]
    assert solve([[0, 0], [0, 0]], [1, 1]).tolist() == [0, pytest.approx(2)]
    assert solve([[1, 0], [0, 0]], [1, 1]).tolist() == [pytest.approx(1), 0]


@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_singular_and_badly_scaled_statistics_give_finite_weights(solver):
    massive = X.copy()
    massive[:, :3] = 1e5 * X[:, :1]
    massive[:, 5] = 0
    for x in (X[:1], X[:3], massive, 1e-15 * X, 1e15 * X):
        weight, mask = map(np.asarray, solver.solve(W, gram_of(x).astype("f"), HALF))
        assert np.isfinite(weight).all()
        assert mask.sum() == W.size // 2
        x = x.astype(np.float64)
        assert relative_error(x @ weight, x @ W) < 0.3


def test_the_dtype_and_the_sharding_are_kept():
    sharding = NamedSharding(jax.make_mesh((2,), ("x",)), P("x"))
    weight = jax.device_put(-np.abs(W).astype(jnp.bfloat16), sharding)
    new, mask = js.ADMM(steps=2).solve(weight, GRAM, js.NM(2, 4))
    assert (new.dtype, new.sharding, mask.sharding) == (jnp.bfloat16, sharding, sharding)
    assert not np.asarray(new).view(np.uint16)[~np.asarray(mask)].any()


@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_the_program_lowers_everywhere_and_does_not_grow_with_the_layer(solver):
    def traced(width):
        shape = jax.ShapeDtypeStruct((width, width), jnp.float32)
        return jax.jit(lambda w, g: solver.solve(w, g, js.NM(2, 4))).trace(shape, shape)

    small, large = traced(256), traced(4096)
    assert str(small.jaxpr).count(" = ") == str(large.jaxpr).count(" = ")
    for platform in ("cuda", "tpu"):
        assert "callback" not in large.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((W.T, GRAM, HALF), r"needs \(16, 16\). Give the weight as \(in, out\)"),
        ((W[None], GRAM, HALF), "floating"),
        ((W.astype(int), GRAM, HALF), "floating"),
        ((W, GRAM * np.nan, HALF), "Gram matrix holds NaN"),
        ((W * np.inf, GRAM, HALF), "weight holds NaN or infinity"),
        ((W, GRAM, 0.5), "not a pattern"),
        ((W, GRAM, FirstRows(1, "f")), "FirstRows.* is float32.*it must be a mask"),
        ((W, GRAM, HALF, W), "must be a mask"),
    ],
)
def test_a_bad_problem_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.ADMM().solve(*arguments)


@pytest.mark.parametrize(
    ("solver", "option", "value"),
    [
        (js.ADMM, "steps", 0),
        (js.ADMM, "refit_steps", -1),
        (js.ADMM, "penalty", 0.1),
        (js.ADMM, "penalty", (0, 1)),
        (js.ADMM, "damping", -1),
        (js.SparseGPT, "damping", 0),
        (js.SparseGPT, "block_size", 1.5),
    ],
)
def test_a_bad_setting_is_refused(solver, option, value):
    with pytest.raises((TypeError, ValueError), match=rf"{option}( is |=)"):
        solver(**{option: value})
