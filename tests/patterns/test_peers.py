"""Masks against those of PaddlePaddle's ASP and PyTorch's `torch.nn.utils.prune`."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxsparse as js
from tests.reference import cases

ROWS = js.Layout(inputs=-1, outputs=0)


def of_kind(name, *kinds):
    chosen = [case for case in cases(name) if case.kind in kinds]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: f"case{case.index}")


def paddle_pattern(algorithm, n, m):
    """Paddle's n counts the zeros in one dimension, and the kept weights in two."""
    if algorithm.endswith("1d"):
        return js.NM(m - n, m)
    return js.TransposableNM(n, m, algorithm.rsplit("_", 1)[1])


@pytest.mark.mostly_slow(keep_every=8)
@of_kind("asp", "get_mask_1d", "get_mask_2d_greedy", "get_mask_2d_best")
def test_paddles_masks_of_a_matrix(case):
    mask = paddle_pattern(case.kind, case.n, case.m).mask(np.abs(case.weight), ROWS)
    # Paddle's best search maximises the signed sum, so it is compared on absolute values.
    assert_array_equal(mask, case.mask_of_abs if case.kind.endswith("best") else case.mask)
    assert js.density(case.weight * case.mask) == pytest.approx(case.density)


@pytest.mark.mostly_slow(keep_every=4)
@of_kind("asp", "check")
def test_paddles_checks(case):
    # Paddle's own 2-D check passes tiles that are full in one direction; `strict_2d` does not.
    for kind, expected in [(js.NM, case.check_1d), (js.TransposableNM, case.strict_2d)]:
        check = functools.partial(kind(case.m - case.n, case.m).check, layout=ROWS)
        assert check(case.weight) == jax.jit(check)(case.weight) == expected


@of_kind("asp", "create_mask")
def test_paddles_masks_of_other_ranks(case):
    pattern = paddle_pattern(case.algo.lower(), case.n, case.m)
    scores = case.weight if case.algo.lower().endswith("best") else np.abs(case.weight)
    expected = case.mask
    if scores.ndim == 4:
        scores, expected = scores.swapaxes(2, 3), expected.swapaxes(2, 3)
    mask = pattern.mask(scores.reshape(-1, scores.shape[-1]), ROWS)
    assert_array_equal(mask.reshape(scores.shape), expected)


@pytest.mark.mostly_slow(keep_every=5)
@pytest.mark.filterwarnings("ignore::jaxsparse.PruningWarning")
@of_kind("asp", "prune_model_linear", "prune_model_conv2d")
def test_paddles_pruned_layers(case):
    pattern = paddle_pattern(case.algo, case.n, case.m)
    path = "fc/kernel" if case.weight.ndim == 2 else "conv/weight"
    layout = None
    if case.weight.ndim == 4 and case.algo != "mask_1d":
        layout = js.Layout(inputs=1, outputs=(3, 2, 0))  # Paddle's tiles cross window positions.
    signed = {path: case.weight} if case.algo.endswith("best") and not case.skipped else None
    pruned, masks = js.prune({path: case.weight}, js.Rule(pattern, layout=layout), scores=signed)
    assert (path not in masks) == case.skipped
    assert_array_equal(masks.get(path, True), case.mask)
    assert_array_equal(pruned[path], case.pruned)


def fraction(case, units):
    return case.amount / units if isinstance(case.amount, int) else case.amount


@of_kind("torch_prune", "l1_unstructured")
def test_pytorchs_unstructured(case):
    mask = js.Unstructured(fraction(case, case.weight.size)).mask(np.abs(case.weight))
    assert_array_equal(mask, case.mask)


@pytest.mark.mostly_slow(keep_every=5)
@of_kind("torch_prune", "ln_structured")
def test_pytorchs_structured(case):
    pattern = js.Channel(fraction(case, case.weight.shape[case.dim]), norm=case.n)
    layout = js.Layout(inputs=(), outputs=case.dim)
    assert_array_equal(pattern.mask(np.abs(case.weight), layout), case.mask)


@of_kind("torch_prune", "global_unstructured")
@pytest.mark.filterwarnings("ignore:Every weight of a layer")
def test_pytorchs_global(case):
    weights = {f"{i}/weight": np.atleast_2d(getattr(case, f"weight{i}")) for i in range(3)}
    sparsity = fraction(case, sum(weight.size for weight in weights.values()))
    masks = js.make_masks(weights, js.Rule(js.Unstructured(sparsity), spread="global"))
    for i in range(3):
        assert_array_equal(masks[f"{i}/weight"], np.atleast_2d(getattr(case, f"mask{i}")))


@of_kind("torch_prune", "l1_unstructured_twice")
def test_pytorchs_second_round(case):
    # PyTorch takes the second amount from the survivors; our sparsity is the total.
    survivors = int(case.mask_first.sum())
    pruned = case.weight.size - survivors + round(fraction(case, survivors) * survivors)
    pattern = js.Unstructured(pruned / case.weight.size)
    assert_array_equal(pattern.mask(np.abs(case.weight), prior=case.mask_first), case.mask)
