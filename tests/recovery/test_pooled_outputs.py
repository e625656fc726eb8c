"""An output may have the shape of the padding mask by chance, or because it has one per token."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.calibration.batches import read_batches, trace_batches
from jaxsparse.calibration.curvature import probe
from jaxsparse.core.progress import no_progress
from tests.oneshot.helper import normal

REAL = np.arange(4) < np.array([[1], [2], [2]])
BATCH = {"x": normal(3, 4, 4), "real": REAL}
DENSE = {"w": normal(4, 4, seed=1)}


def valid(batch):
    return batch["real"]


def embedding(params, batch):
    return jnp.where(batch["real"][..., None], batch["x"], 0).sum(1) @ params["w"]


def token_scores(params, batch):
    return (batch["x"] @ params["w"]).sum(-1)


@pytest.mark.parametrize(
    ("fn", "counted"), [(embedding, np.ones((3, 4), bool)), (token_scores, REAL)]
)
def test_a_loss_has_every_feature_and_no_padding(fn, counted):
    pruned, masks = js.prune(DENSE, js.Unstructured(0.5))
    target = fn(DENSE, BATCH)[counted]
    expected = np.mean((fn(pruned, BATCH)[counted] - target) ** 2) / np.mean(target**2)

    distilled = js.distill(fn, pruned, [BATCH], teacher=(fn, DENSE), masks=masks, valid=valid)
    assert distilled.losses[0] == pytest.approx(float(expected), rel=1e-5)
    measured = js.sensitivity(fn, DENSE, [BATCH], [0.5], loss="mse", valid=valid)
    assert measured.losses[0, 0] == pytest.approx(float(expected), rel=1e-5)


def test_probes_reach_the_features_beyond_the_longest_text():
    groups = trace_batches(embedding, DENSE, read_batches([BATCH], valid))
    (gradients,) = probe(groups, DENSE, ["w"], [], "mse", 1, no_progress).gradients
    assert gradients["w"].all()
