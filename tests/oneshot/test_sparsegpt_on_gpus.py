"""SparseGPT ranks a block by sorting on a GPU. Here that code runs on any device."""

import jax
import numpy as np
import pytest

from jaxsparse.oneshot.solvers.sparsegpt import _keep_by_sorting


@pytest.mark.parametrize("keeps", [[0, 1, 17, 30], [[0, 1, 3, 5, 2, 4]]], ids=["layer", "outputs"])
@pytest.mark.accelerator
def test_sorting_keeps_the_highest_and_the_first_of_ties(keeps):
    rng = np.random.default_rng(0)
    scores = np.float32(rng.integers(0, 4, (8, 6)))
    allowed = rng.permuted(np.arange(48).reshape(8, 6) < 30, axis=0)
    for keep in map(np.int32, keeps):
        columns = np.where(allowed, scores, -1).reshape(-1, keep.size)
        ranks = np.argsort(np.argsort(-columns, 0, kind="stable"), 0)
        mask = jax.jit(_keep_by_sorting)(scores, keep, allowed)
        np.testing.assert_array_equal(mask, (ranks < keep).reshape(8, 6))
