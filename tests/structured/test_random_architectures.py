import jax
import numpy as np
import pytest

import jaxsparse as js
from tests.structured.architectures import random_masks, random_network
from tests.structured.helper import assert_close, assert_same_gradients, quietly, shapes, size


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_the_small_model_equals_the_masked_one(seed):
    fn, params, x = random_network(seed)
    reference = jax.jit(fn)
    grouped = quietly(js.channel_masks, fn, params, x, sparsity=0.5)
    for masks in (grouped, random_masks(params, seed)):
        small_fn, small = quietly(js.shrink, fn, params, masks, x[:1])
        assert_close(small_fn(small, x), reference(js.apply_masks(params, masks), x))
        assert size(small) < size(params)


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("seed", range(16, 32))
def test_shrink_removes_all_that_channel_masks_prunes(seed):
    fn, params, x = random_network(seed)
    masks = quietly(js.channel_masks, fn, params, x, sparsity=0.3 if seed % 2 else 0.5)
    small_fn, small = js.shrink(fn, params, masks, x)
    assert not small_fn.masks
    for path, mask in masks.items():
        assert np.prod(shapes(small)[path]) <= np.asarray(mask).sum()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40, 42))
def test_gradients_equal_those_of_the_masked_model(seed):
    fn, params, x = random_network(seed)
    masks = quietly(js.channel_masks, fn, params, x, sparsity=0.5)
    assert_same_gradients(fn, params, masks, *js.shrink(fn, params, masks, x), x)
