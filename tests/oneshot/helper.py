"""Shared by the tests of one-shot pruning."""

import dataclasses

import jax
import numpy as np

import jaxsparse as js

HALF = js.Unstructured(0.5)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def correlated(*shape, seed=0):
    """Inputs with unequal and dependent features, without which calibration would not matter."""
    width = shape[-1]
    return normal(*shape, seed=seed) @ (
        normal(width, width) * np.geomspace(0.05, 1, width, dtype="f")[:, None]
    )


def gram_of(x):
    x = np.asarray(x, np.float64).reshape(-1, x.shape[-1])
    return x.T @ x / len(x)


def relative_error(new, old):
    new, old = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)]) for t in (new, old))
    return np.sum((new - old) ** 2) / np.sum(old**2)


@dataclasses.dataclass
class Spy:
    """A solver in NumPy, so that it takes no compiling. It drops the smaller half."""

    correct_drift: bool = False
    damping: float | None = None
    weights: list = dataclasses.field(default_factory=list)
    grams: list = dataclasses.field(default_factory=list)

    def solve(self, weight, gram, pattern, prior=None):
        weight = np.asarray(weight)
        self.weights.append(weight)
        self.grams.append(np.asarray(gram))
        mask = np.abs(weight) > np.median(np.abs(weight)) if prior is None else np.asarray(prior)
        return np.where(mask, weight, 0), mask


def spied(fn, params, batches, spec=HALF, *, correct_drift=False, **options):
    spy = Spy(correct_drift)
    return js.one_shot(fn, params, batches, spec, solver=spy, **options), spy


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5 * np.abs(want).max())
