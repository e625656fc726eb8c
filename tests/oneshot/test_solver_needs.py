"""What a solver declares, and that a wrapper loses none of it."""

import collections
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsparse as js
from jaxsparse.oneshot.solvers.contract import needs_of
from tests.oneshot.helper import correlated, normal

DRIFT = js.ADMM(damping=0.02)
PARAMS = {"up": normal(8, 8), "down": normal(8, 8, seed=1)}
X = correlated(64, 8)


def model(params, x):
    return x + jnp.tanh(x @ params["up"]) @ params["down"]


def pruned(solver):
    return js.one_shot(model, PARAMS, [X], js.NM(2, 4), solver=solver).params["down"]


class Wrapper:
    """As a user writes one: it declares nothing."""

    def __init__(self, inner, **attributes):
        self._inner = inner
        vars(self).update(attributes)

    def solve(self, weight, gram, pattern, prior=None):
        return self._inner.solve(weight, gram, pattern, prior)

    @property
    def mean_seconds(self):
        raise ZeroDivisionError


def closure(**attributes):
    return types.SimpleNamespace(solve=lambda *a, **k: DRIFT.solve(*a, **k), **attributes)


def test_a_wrapper_gives_the_weights_of_what_it_wraps():
    expected = pruned(DRIFT)
    np.testing.assert_array_equal(pruned(Wrapper(DRIFT)), expected)
    np.testing.assert_array_equal(pruned(closure(needs=DRIFT.needs)), expected)
    np.testing.assert_array_equal(pruned(closure(correct_drift=True, damping=0.02)), expected)
    assert not np.allclose(pruned(closure()), expected, atol=1e-2)


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object

    def solve(self): ...


class Pair(collections.namedtuple("Pair", "masks refits")):
    def solve(self): ...


def cyclic():
    outer = Wrapper(Wrapper(DRIFT))
    outer._inner.Parent = outer
    return outer


@pytest.mark.parametrize(
    "wrapper",
    [
        Wrapper(Wrapper(DRIFT)),
        Wrapper([js.Wanda(), DRIFT]),
        Wrapper({"wide": DRIFT}, library=np.linalg),
        Slotted(DRIFT),
        Pair(js.Wanda(), DRIFT),
        Wrapper(Pair(js.Wanda(), DRIFT)),
        types.SimpleNamespace(solve=DRIFT.solve),
        Wrapper(jax.jit(DRIFT.solve, static_argnums=2)),
        Wrapper(functools.partial(DRIFT.solve, prior=None)),
        Wrapper(jax.jit(functools.partial(DRIFT.solve, pattern=js.NM(2, 4)))),
        Wrapper([functools.partial(jax.jit(DRIFT.solve, static_argnums=2))]),
        cyclic(),
    ],
)
def test_drift_correction_is_kept_however_the_solver_is_held(wrapper):
    assert needs_of(wrapper) == js.SolverNeeds(correct_drift=True, damping=0.02)


def test_a_wrapper_gets_the_whole_gram_matrix_unless_it_asks_for_less():
    assert needs_of(js.Wanda()).diagonal_only
    assert needs_of(Wrapper(js.Wanda())) == js.SolverNeeds()
    assert needs_of(Wrapper(js.Wanda(), diagonal_only=True)).diagonal_only


def test_what_a_solver_says_itself_comes_first():
    class Corrected(js.SparseGPT):
        correct_drift = True

    assert needs_of(Corrected()).correct_drift
    assert not needs_of(Wrapper(DRIFT, correct_drift=False)).correct_drift
    assert not needs_of(Wrapper(DRIFT, needs=js.SolverNeeds())).correct_drift


def test_needs_of_another_kind_are_refused():
    with pytest.raises(TypeError, match=r"Wrapper.needs is 'drift'.*js.SolverNeeds"):
        pruned(Wrapper(DRIFT, needs="drift"))
    with pytest.raises(ValueError, match="damping is -1"):
        js.SolverNeeds(correct_drift=True, damping=-1)
