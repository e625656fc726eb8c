"""An NNX model starts in training mode. It is calibrated as it will be used, and left as it is."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js
from tests.oneshot.helper import correlated

BATCHES = correlated(2, 64, 8) + 1


def call(model, x):
    return model(x)


def new_model():
    rngs = nnx.Rngs(0)
    first = nnx.Linear(8, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.relu
    return nnx.Sequential(*first, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(16, 8, rngs=rngs))


def is_training(model):
    norm, dropout = model.layers[1], model.layers[3]
    assert norm.use_running_average == dropout.deterministic
    return not dropout.deterministic


def one_shot(model):
    return js.one_shot(call, model, BATCHES, js.NM(2, 4)).params


def distill(model):
    pruned, masks = js.prune(model, js.NM(2, 4))
    return js.distill(call, pruned, BATCHES, teacher=(call, model), masks=masks).params


def prune_channels(model):
    return js.prune_channels(call, model, BATCHES, js.Budget(flops=0.5)).params


def sensitivity(model):
    return js.sensitivity(call, model, BATCHES, [0.5]).losses


def numbers(tree):
    arrays = [x for x in jax.tree.leaves(tree) if x.dtype in (np.float32, np.float64, np.uint32)]
    return np.concatenate([np.ravel(x) for x in arrays])


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("function", [one_shot, distill, prune_channels, sensitivity])
def test_the_mode_changes_no_result_and_is_kept(function):
    training, inference = new_model(), new_model()
    inference.eval()
    got, expected = function(training), function(inference)
    np.testing.assert_array_equal(numbers(got), numbers(expected))
    np.testing.assert_array_equal(numbers(training), numbers(new_model()))
    assert is_training(training)
    if function is not sensitivity:
        assert is_training(got)
        assert not is_training(expected)


def test_a_small_model_runs_in_either_mode():
    result = js.prune_channels(call, new_model(), BATCHES, js.Budget(flops=0.5))
    small, full, x = result.params, result.full_params, BATCHES[0]
    np.testing.assert_allclose(result.fn(small, x), full(x), atol=1e-4)
    small.eval()
    full.eval()
    np.testing.assert_allclose(result.fn(small, x), full(x), atol=1e-4)
