"""Looking at the jaxpr of a function without the code under test."""

import collections

import jax
import numpy as np
from jax.extend import core


def primitives(fn, *args, **kwargs):
    """How often each primitive appears in the function's jaxpr, at any depth."""
    counts = collections.Counter()
    pending = [jax.make_jaxpr(fn)(*args, **kwargs).jaxpr]
    while pending:
        for eqn in pending.pop().eqns:
            counts[eqn.primitive.name] += 1
            pending.extend(core.jaxprs_in_params(eqn.params))
    return counts


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance),
        actual,
        expected,
    )
