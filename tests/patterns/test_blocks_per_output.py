"""`Block(per_output=True)` keeps equally many tiles for each block of outputs."""

import jax
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.patterns import oracles

PATTERN = js.Block(0.75, (2, 4), per_output=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def tiles_kept(mask):
    """The distinct counts among the blocks of outputs of an (inputs, outputs) mask."""
    return set(np.asarray(mask)[::2, ::4].sum(0).tolist())


@pytest.mark.mostly_slow(keep_every=4)
@pytest.mark.parametrize(("shape", "layout"), oracles.LAYOUTS)
def test_it_equals_sorting_each_block_of_outputs(shape, layout):
    weight, prior = normal(*shape), np.random.default_rng(0).random(shape) < 0.6
    tile, _, output = oracles.tiles(shape, layout, (2, 2))
    layer = oracles.coordinates(shape, layout.resolve(len(shape)).stack)
    ranking = oracles.label(layer, output // 2)
    wanted = np.zeros(shape, bool)
    for number in np.unique(ranking):
        tiles = np.unique(tile[ranking == number])
        means = [np.abs(weight * prior)[tile == each].mean() for each in tiles]
        kept = oracles.top(means, len(tiles) - round(0.5 * len(tiles)))
        wanted |= np.isin(tile, tiles[kept]) & prior

    rule = js.Rule(js.Block(0.5, (2, 2), per_output=True), where="w", layout=layout)

    def mask_of(weight, prior):
        return js.make_masks({"w": weight}, rule, prior={"w": prior})["w"]

    np.testing.assert_array_equal(mask_of(weight, prior), wanted)
    np.testing.assert_array_equal(jax.jit(mask_of)(weight, prior), wanted)
    assert js.check({"w": weight * wanted}, rule)


def test_check_fails_unequal_blocks_of_the_same_total():
    weight = normal(16, 8) * np.repeat([9, 1], 4)
    pruned, _ = js.prune({"kernel": weight}, js.Block(0.75, (2, 4)))
    assert not js.check(pruned, PATTERN)


def test_erk_gives_each_layer_its_nearest_equal_share():
    params = {"a": {"kernel": normal(64, 64)}, "b": {"kernel": normal(16, 28)}}
    rule = js.Rule(PATTERN, spread="erk")
    pruned, masks = js.prune(params, rule)
    _, exact = js.prune(params, js.Rule(js.Block(0.75, (2, 4)), spread="erk"))
    for path, mask in masks.items():
        share = np.asarray(exact[path])[::2, ::4].sum(0).mean()
        assert tiles_kept(mask) == {round(share)}
    assert js.check(pruned, rule)


def test_a_global_ranking_is_refused():
    with pytest.raises(ValueError, match="Choose one of them"):
        js.Rule(PATTERN, spread="global")


def test_gradual_keeps_the_counts_equal_on_the_way():
    params = {"kernel": normal(32, 16)}
    tx = js.sparsify(optax.sgd(0.1), js.Gradual(PATTERN, end=3, every=1))
    state, update = tx.init(params), jax.jit(tx.update)
    counts = []
    for _ in range(5):
        updates, state = update(params, state, params)
        params = optax.apply_updates(params, updates)
        (count,) = tiles_kept(params["kernel"] != 0)
        counts.append(count)
    assert counts[-1] == 4
    assert len(set(counts)) > 2


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("solver", [js.Wanda(), js.SparseGPT(), js.ADMM()], ids=repr)
def test_solvers_keep_the_counts_equal(solver):
    x = normal(64, 16)
    _, mask = solver.solve(normal(16, 12), x.T @ x, PATTERN)
    assert tiles_kept(mask) == {2}


@pytest.mark.slow
def test_one_shot_follows_erk_through_a_transposed_weight():
    params, x = {"a": normal(32, 16), "b": normal(32, 8)}, normal(64, 16)

    def fn(params, x):
        return x @ params["a"].T @ params["b"]

    rule = js.Rule(PATTERN, spread="erk")
    pruned = js.one_shot(fn, params, [x], rule, solver=js.Wanda(), progress=False).params
    wanted = js.make_masks(params, rule, registry=js.trace_registry(fn, params, x))
    assert tiles_kept(pruned["a"].T != 0) == tiles_kept(wanted["a"].T)
    assert tiles_kept(pruned["b"] != 0) == tiles_kept(wanted["b"])
