"""Resetting per-weight state, whatever the optimizer calls it and wherever it keeps it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from jaxsparse.training.moments import reset_pruned
from tests.training.helper import KERNEL, kernel, make_masks, make_params, stepper
from tests.training.optimizers import OPTIMIZERS

STALE = 7.0


def stale_and_reset(tx, params, masks):
    """The fresh state, and what is left of one in which every float was overwritten."""

    @jax.jit
    def both(params):
        fresh = tx.init(params)
        stale = jax.tree.map(
            lambda x: jnp.full_like(x, STALE) if x.dtype == jnp.float32 else x,
            jax.tree.map(jnp.asarray, fresh),
        )
        return fresh, reset_pruned(tx, stale, params, masks)

    return both(params)


def test_every_optimizers_per_weight_state_is_reset_and_nothing_else():
    everything = optax.named_chain(*OPTIMIZERS.items())
    mask = make_masks()[KERNEL]
    fresh, reset = stale_and_reset(everything, make_params(), {KERNEL: mask})
    found = 0
    for (keys, new), old in zip(
        jax.tree.leaves_with_path(reset), jax.tree.leaves(fresh), strict=True
    ):
        if new.dtype != jnp.float32:
            continue
        if new.shape[-2:] == (8, 6):
            found += 1
            expected = np.where(mask, STALE, old)
        elif new.shape == (6 + 48,):
            expected = np.where([*[True] * 6, *mask.ravel()], STALE, old)
        else:
            expected = STALE
        np.testing.assert_array_equal(new, expected, err_msg=jax.tree_util.keystr(keys))
    assert found > len(OPTIMIZERS)


class Record(NamedTuple):
    velocity: jax.Array
    preconditioner: jax.Array


def with_state(init):
    return optax.GradientTransformation(init, optax.identity().update)


def test_a_record_for_each_weight_loses_its_velocity_but_not_its_preconditioner():
    tx = with_state(lambda params: jax.tree.map(lambda w: Record(w * 0, jnp.eye(len(w))), params))
    mask = np.eye(3, dtype=bool)
    _, reset = stale_and_reset(tx, {"w": jnp.ones((3, 3))}, {"w": mask})
    np.testing.assert_array_equal(reset["w"].velocity, STALE * mask)
    np.testing.assert_array_equal(reset["w"].preconditioner, STALE)


W = np.ones((3, 3), np.float32)


@pytest.mark.parametrize(
    ("params", "path"),
    [({"w": W, "trace": {"w": W}}, "w"), ((W, W), "0"), ([{"w": W}, {"w": W}], "1/w"), (W, "")],
    ids=["same names", "tuple", "list", "array"],
)
def test_params_that_look_like_the_state_do_not_confuse_it(params, path):
    trace = with_state(lambda params: {"trace": optax.tree.zeros_like(params)})
    mask = np.eye(3, dtype=bool)
    for part in stale_and_reset(optax.chain(trace, trace), params, {path: mask})[1]:
        for name, value in zip(js.paths(params), jax.tree.leaves(part), strict=True):
            np.testing.assert_array_equal(value, STALE * mask if name == path else STALE)


def test_a_subtree_hidden_inside_the_optimizer():
    tx = optax.masked(optax.trace(0.9), {"a": True, "b": False})
    mask = np.eye(3, dtype=bool)
    _, reset = stale_and_reset(tx, {"a": W, "b": {"c": W}}, {"a": mask, "b/c": mask})
    np.testing.assert_array_equal(reset.inner_state.trace["a"], STALE * mask)


def test_a_weight_that_rigl_brings_back_has_no_past():
    inner = optax.chain(optax.scale_by_rss(0.25), optax.adam(0.01))
    tx = js.sparsify(inner, js.RigL(make_masks(), end=99, every=1))
    params, old = js.apply_masks(make_params(), make_masks()), make_masks()[KERNEL]
    state = optax.tree_map_params(tx, lambda x: x + STALE, tx.init(params))
    params, state = stepper(tx)(params, state._replace(sparse_step=1), make_params(seed=4))
    new = np.asarray(js.get_masks(state)[KERNEL])
    grown = new & ~old
    assert grown.sum() == 7
    assert not np.asarray(kernel(params))[grown].any()
    for name, initial in {"sum_of_squares": 0.25, "mu": 0, "nu": 0}.items():
        moment = np.asarray(kernel(optax.tree.get(state, name)))
        np.testing.assert_array_equal(moment[grown], initial)
        assert (moment[new & old] > 1).all()


def test_the_schedule_free_average_becomes_sparse_with_the_weights():
    tx = js.sparsify(optax.contrib.schedule_free_adamw(0.1), make_masks())
    params = make_params()
    params, state = stepper(tx)(params, tx.init(params), params)
    average = optax.contrib.schedule_free_eval_params(state.inner_state, params)
    np.testing.assert_array_equal(kernel(average) != 0, make_masks()[KERNEL])
