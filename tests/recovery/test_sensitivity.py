import numpy as np
import pytest

import jaxsparse as js

RNG = np.random.default_rng(0)
PARAMS = {
    "a": {"kernel": RNG.normal(size=(8, 2)).astype("f")},
    "$b": {"kernel": RNG.normal(size=(2, 4)).astype("f")},
}
BATCHES = (RNG.normal(size=(2, 32, 8)) @ RNG.normal(size=(8, 8))).astype("f")


def fn(params, x):
    return x @ params["a"]["kernel"] @ params["$b"]["kernel"]


def loss_by_hand(layer, sparsity, batches=BATCHES):
    weight = PARAMS[layer]["kernel"]
    least = np.sort(abs(weight), None)[int(sparsity * weight.size)]
    pruned = PARAMS | {layer: {"kernel": weight * (abs(weight) >= least)}}
    dense = [fn(PARAMS, x) for x in batches]
    errors = [np.mean((fn(pruned, x) - y) ** 2) for x, y in zip(batches, dense, strict=True)]
    return np.mean(np.divide(errors, [np.mean(y**2) for y in dense]))


@pytest.fixture(scope="module")
def table():
    with pytest.warns(js.PruningWarning, match="fewer than m=4"):
        return js.sensitivity(fn, PARAMS, BATCHES, [0.25, js.Unstructured(0.75), js.NM(2, 4)])


def test_each_weight_is_pruned_alone(table):
    for layer in PARAMS:
        expected = [loss_by_hand(layer, 0.25), loss_by_hand(layer, 0.75)]
        np.testing.assert_allclose(table[f"{layer}/kernel"][:2], expected, rtol=1e-4)
    assert np.isnan(table["$b/kernel"][2])


def test_it_prints_and_plots(table, tmp_path):
    header, first, _ = (line.split() for line in repr(table).splitlines())
    assert header[:3] == ["path", "25%", "75%"]
    assert first == ["$b/kernel", *(f"{loss_by_hand('$b', s):.3g}" for s in (0.25, 0.75)), "-"]
    axes = table.plot(tmp_path / "plot.svg").axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["$b/kernel", "a/kernel"]
    np.testing.assert_array_equal(axes.lines[1].get_xdata(), table.losses[:, 1])
    assert (tmp_path / "plot.svg").stat().st_size


def test_a_solver_beats_magnitude_on_the_chosen_weights():
    table = js.sensitivity(fn, PARAMS, BATCHES, [0.5], where="a", solver=js.SparseGPT())
    assert list(table) == ["a/kernel"]
    assert table["a/kernel"][0] < 0.8 * loss_by_hand("a", 0.5)


def test_padding_is_left_out():
    table = js.sensitivity(fn, PARAMS, BATCHES, 0.75, valid=lambda x: np.arange(32) < 9)
    np.testing.assert_allclose(table["a/kernel"], loss_by_hand("a", 0.75, BATCHES[:, :9]), 1e-4)


def test_a_model_that_gives_nan_is_refused():
    with pytest.raises(ValueError, match="NaN or infinity on batch 1"):
        js.sensitivity(fn, PARAMS, [BATCHES[0], BATCHES[1] * np.nan], [0.5])
