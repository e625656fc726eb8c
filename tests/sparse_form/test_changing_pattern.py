"""SET and GSE in sparse form, against the same swap worked out on dense arrays."""

import math

import jax
import numpy as np
import optax
import pytest

import jaxsparse as js
from jaxsparse.training.sparse_form import csr
from tests.sparse_form.helpers import KEY, normal, random_mask, stepper, train, trainable

LAYOUTS = {
    "single": ((40, 24), 0.2, {}),
    "nearly full": ((12, 9), 0.9, {}),
    "stack": ((2, 16, 12), 0.2, {}),
    "blocks": ((64, 48), 0.3, {"block": (8, 8)}),
    "blocks per output": ((64, 48), 0.375, {"block": (8, 8), "per_output": True}),
    "full rows of blocks": ((64, 48), 0.875, {"block": (8, 8), "per_output": True}),
    "stays dense": ((16, 12), 0.6, {}),
}
QUICK = ("single", "blocks")


def loss(params, x):
    return ((x @ params["w"] - 1) ** 2).mean()


def setup(layout, **options):
    shape, density, blocks = LAYOUTS[layout]
    params, masks = {"w": normal(*shape)}, {"w": random_mask(shape, density, **blocks)}
    x = normal(*shape[:-2], 6, shape[-2], seed=1)
    fast_fn, fast = trainable(
        loss, params, masks, x, only_if_faster=layout == "stays dense", **options
    )
    return fast_fn, fast, x


def by_block(array, layout):
    """The sum of each block's magnitudes, as (layers, blocks of inputs, blocks of outputs)."""
    inputs, outputs = LAYOUTS[layout][2].get("block", (1, 1))
    blocks = abs(np.asarray(array, float))
    blocks = blocks.reshape(
        -1, array.shape[-2] // inputs, inputs, array.shape[-1] // outputs, outputs
    )
    return blocks.sum((2, 4))


def dense_of(fast):
    params, masks = js.to_dense(fast)
    return np.asarray(params["w"]), np.asarray(masks["w"])


def moments_of(state, fast):
    """Adam's second moments, as a dense array."""
    weight, moments = fast["w"], state.inner_state[0].nu["w"]
    if isinstance(weight, js.MaskedWeight):
        return np.asarray(moments)
    values = np.zeros(weight.values.shape, np.float32)
    values[..., : moments.shape[-1]] = moments.reshape(*weight.stack, -1)
    return np.asarray(weight.replace(values=values).todense())


def candidates_of(fast):
    weight = fast["w"]
    if isinstance(weight, js.MaskedWeight):
        return np.asarray(weight.mask == 2)
    grid = weight.grid._replace(candidates=0)
    return np.asarray(weight.replace(grid=grid).tomask() & ~weight.tomask())


def assert_sorted(weight):
    for indices, offsets in zip(
        np.reshape(weight.indices, (-1, weight.indices.shape[-1])),
        np.reshape(weight.offsets, (-1, weight.offsets.shape[-1])),
        strict=True,
    ):
        for row in np.split(indices, offsets[1:])[:-1]:
            assert (np.diff(row) > 0).all()


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.accelerator
@pytest.mark.filterwarnings("ignore:No weight was made sparse")
@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in LAYOUTS],
)
@pytest.mark.parametrize("method", [js.SET, js.GSE])
def test_each_swap_is_the_documented_one(method, layout):
    fast_fn, fast, x = setup(layout, candidates=float(method is js.GSE))
    tx = js.sparsify(optax.adam(0.05), method(end=8, every=3, drop=0.5, key=KEY))
    step, state = stepper(fast_fn, tx), tx.init(fast)
    per_output = LAYOUTS[layout][2].get("per_output")
    for number in range(9):
        before, (weights, old) = fast, dense_of(fast)
        fast, state = step(fast, state, x)
        values, new = dense_of(fast)
        churn = js.mask_metrics(fast, before)["churn"]
        assert churn == pytest.approx(np.mean(old ^ new))
        if number not in (3, 6):
            assert (old == new).all()
            assert (values != weights)[new].all()
            continue
        assert (values[new & ~old] == 0).all()
        assert (values[~new] == 0).all()
        assert ((moments_of(state, fast) > 0) == (new & old)).all()
        if layout != "stays dense":
            assert_sorted(fast["w"])
        grads = jax.grad(loss)({"w": weights}, x)["w"]
        share = 0.5 * (1 + math.cos(math.pi * number / 8)) / 2
        arrays = (by_block(a, layout) for a in (weights, grads, old, new, candidates_of(before)))
        for sizes, scores, was, now, sampled in zip(*arrays, strict=True):
            assert set(np.unique(now)) == set(np.unique(was))  # Blocks stay whole.
            was, now, sampled = was > 0, now > 0, sampled > 0
            dropped, grown = was & ~now, now & ~was
            assert dropped.sum() == grown.sum() == min(round(share * was.sum()), (~was).sum())
            if per_output:
                assert (now.sum(0) == was.sum(0)).all()
            if layout != "full rows of blocks":
                assert sizes[dropped].max() <= sizes[was & now].min()
            if method is js.GSE:
                assert sampled[grown].all()
                axis = 0 if per_output else None
                worst = np.where(grown, scores, np.inf).min(axis)
                assert (worst >= np.where(sampled & ~grown, scores, 0).max(axis) - 1e-5).all()
    assert step._cache_size() == 1
    assert js.mask_metrics(state)["sparsity"] == pytest.approx(1 - new.mean())


@pytest.mark.slow
def test_gse_gives_the_same_pattern_in_plain_jax_and_eagerly():
    patterns = []
    for implementation in (None, "xla"):
        fast_fn, fast, x = setup("blocks per output", candidates=1.0, implementation=implementation)
        tx = js.sparsify(optax.sgd(0.05), js.GSE(end=9, every=1, key=KEY))
        step, state = stepper(fast_fn, tx), tx.init(fast)
        for _ in range(3):
            fast, state = (step.__wrapped__ if implementation else step)(fast, state, x)
        patterns.append(dense_of(fast))
    np.testing.assert_allclose(*patterns, atol=1e-5)


def test_gse_waits_for_a_finite_gradient():
    fast_fn, fast, x = setup("single", candidates=1.0)
    tx = js.sparsify(optax.apply_if_finite(optax.adam(0.05), 3), js.GSE(end=9, every=2, key=KEY))
    step, state = stepper(fast_fn, tx), tx.init(fast)
    changed = []
    for batch in (x, x, x * np.nan, x):
        before = fast
        fast, state = step(fast, state, batch)
        changed.append(bool(js.mask_metrics(fast, before)["churn"]))
    assert changed == [False, False, False, True]
    assert np.isfinite(dense_of(fast)[0]).all()


def test_every_free_place_has_about_the_same_chance():
    mask = np.random.default_rng(0).random((6, 50)) < np.linspace(0, 1, 6)[:, None]
    columns = np.nonzero(mask)[1].astype(np.int32)
    offsets = np.append(0, mask.sum(1).cumsum()).astype(np.int32)
    pattern = jax.device_put(csr.CSRPattern(columns, offsets, np.zeros_like(columns)))

    def draw(key):
        noise = csr.Noise.draw(key, 6, 40)
        counts = csr.spread_over_rows(noise, pattern, 50, np.int32(40))
        new = csr.draw_free_places(noise, pattern, 50, counts)
        return jax.numpy.zeros(mask.shape).at[csr.row_numbers(new.offsets, 40), new.indices].add(1)

    drawn = np.asarray(jax.jit(jax.vmap(draw))(jax.random.split(KEY, 4000)))
    assert drawn.max() == 1
    assert (drawn.sum((1, 2)) == 40).all()
    assert (drawn.mean(0)[mask] == 0).all()
    np.testing.assert_allclose(drawn.mean(0)[~mask], 40 / (~mask).sum(), rtol=0.2)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.filterwarnings("ignore:No weight was made sparse")
@pytest.mark.parametrize("block", [(1, 1), (4, 2)])
def test_a_weight_that_stays_dense_keeps_its_blocks_and_each_layers_count(block):
    def fn(params, x):
        return (jax.numpy.einsum("lbi,ilo->lbo", x, params["w"]) ** 2).mean()

    mask = random_mask((3, 16, 12), 0.6, block)
    params = {"w": normal(16, 3, 12) * np.float32([1, 0.01, 1])[None, :, None]}
    x = normal(3, 5, 16)
    fast_fn, fast = trainable(fn, params, {"w": mask.swapaxes(0, 1)}, x, only_if_faster=True)
    tx = js.sparsify(optax.sgd(0.01), js.SET(end=99, every=1, key=KEY))
    _, new = dense_of(train(fast_fn, fast, tx, x, steps=2))
    tiles = new.swapaxes(0, 1).reshape(3, 16 // block[0], block[0], -1, block[1]).mean((2, 4))
    assert isinstance(fast["w"], js.MaskedWeight)
    assert (new.swapaxes(0, 1) != mask).any()
    assert np.isin(tiles, (0, 1)).all()
    assert new.sum((0, 2)).tolist() == mask.sum((1, 2)).tolist()
