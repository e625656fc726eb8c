"""`get_masks`, `set_masks` and `mask_metrics`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxsparse as js
from jaxsparse.masks.packing import PackedMask, pack
from tests.training.helper import KERNEL, assert_pruned, kernel, make_masks, make_params

either_storage = pytest.mark.parametrize("packed", [False, True])
assert_equal = np.testing.assert_equal


def masks_of(state):
    return jax.device_get(js.get_masks(state))


@either_storage
def test_through_nested_wrappers_and_a_train_state(packed):
    tx = js.sparsify(optax.adam(0.1), make_masks(), packed=packed)
    tx = optax.apply_if_finite(optax.MultiSteps(optax.chain(optax.identity(), tx), 2), 3)
    state = TrainState.create(apply_fn=None, params=make_params(), tx=tx)
    new = js.set_masks(state, make_masks(seed=5))
    assert_equal(masks_of(new), make_masks(seed=5))
    assert_equal(masks_of(state), make_masks())
    assert jax.tree.structure(new) == jax.tree.structure(state)


@either_storage
def test_through_an_nnx_optimizer(packed):
    model = nnx.Linear(8, 6, rngs=nnx.Rngs(0))
    first, second = ({"kernel": make_masks(seed=seed)[KERNEL]} for seed in (1, 2))
    old = nnx.Optimizer(model, js.sparsify(optax.adam(0.1), first, packed=packed), wrt=nnx.Param)
    optimizer = js.set_masks(old, second)
    assert_equal(masks_of(old), first)
    assert_equal(masks_of(optimizer), second)
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))
    step(model, optimizer)
    assert_pruned(model.kernel[...], second["kernel"])

    optimizer.opt_state = js.set_masks(optimizer.opt_state, first)
    step(model, optimizer)
    assert_pruned(model.kernel[...], first["kernel"] & second["kernel"])


@either_storage
def test_setting_masks_does_not_recompile_and_donation_spares_them(packed):
    params, traces = make_params(), []
    masks, other = (jax.device_put(make_masks(seed=seed)) for seed in (1, 2))
    tx = js.sparsify(optax.adam(0.1), masks, packed=packed)

    def step(params, state):
        traces.append(1)
        updates, state = tx.update(params, state, params)
        return optax.apply_updates(params, updates), state

    step = jax.jit(step, donate_argnums=(0, 1))
    params, state = step(params, tx.init(params))
    before = js.get_masks(state)
    params, state = step(params, state)
    params, state = step(params, js.set_masks(state, other))
    assert len(traces) == 1
    assert_pruned(kernel(params), other[KERNEL])
    np.testing.assert_array_equal(before[KERNEL], masks[KERNEL])


@either_storage
def test_both_work_under_jit(packed):
    state = js.sparsify(optax.sgd(0.1), make_masks(), packed=packed).init(make_params())
    flipped = jax.jit(lambda state: js.set_masks(state, {KERNEL: ~js.get_masks(state)[KERNEL]}))
    assert_equal(masks_of(flipped(state)), {KERNEL: ~make_masks()[KERNEL]})


def test_the_parts_of_a_partition_are_merged_and_hold_only_their_own():
    params = {name: jnp.ones(2) for name in "abc"}
    masks = {name: np.array([True, False]) for name in "abc"}
    parts = {name: js.sparsify(optax.sgd(0.1), masks) for name in "ab"}
    state = optax.partition({**parts, "c": optax.set_to_zero()}, {n: n for n in "abc"}).init(params)
    assert sum(leaf.dtype == bool for leaf in jax.tree.leaves(state)) == 2
    assert_equal(masks_of(state), {name: masks[name] for name in "ab"})
    state = js.set_masks(state, {name: ~mask for name, mask in masks.items()})
    assert_equal(masks_of(state), {name: ~masks[name] for name in "ab"})


def test_holders_inside_holders():
    first, second, third = (make_masks(seed=seed) for seed in range(3))
    state = js.sparsify(js.mask_updates(first), second).init(make_params())
    assert_equal(masks_of(state), {KERNEL: first[KERNEL] & second[KERNEL]})
    assert_equal(masks_of(js.set_masks(state, third).inner_state), third)


class OwnState(NamedTuple):
    bits: PackedMask
    changed: bool

    def held_masks(self):
        return {KERNEL: self.bits}

    def with_masks(self, masks):
        return OwnState(masks[KERNEL], changed=True)


def test_any_node_with_the_two_methods_holds_masks():
    state = {"own": OwnState(pack(jnp.asarray(make_masks()[KERNEL])), changed=False)}
    state = js.set_masks(state, make_masks(seed=7))
    assert state["own"].changed
    assert state["own"].bits.axis == 1
    assert_equal(masks_of(state), make_masks(seed=7))


@pytest.mark.parametrize(
    ("masks", "error", "message"),
    [
        ({}, ValueError, f"no mask for '{KERNEL}'"),
        ({"Dense_0/kernal": np.ones((8, 6), bool)}, ValueError, f"kernal.*nearest.*{KERNEL}"),
        ({KERNEL: np.ones((6, 8), bool)}, ValueError, r"\(6, 8\).*\(8, 6\)"),
        ({KERNEL: np.ones((8, 6), np.float32)}, TypeError, "float32.*!= 0"),
        ([], TypeError, "list.*flat dict"),
    ],
)
def test_setting_masks_that_do_not_fit(masks, error, message):
    state = js.sparsify(optax.sgd(0.1), make_masks()).init(make_params())
    with pytest.raises(error, match=message):
        js.set_masks(state, masks)


def test_a_state_without_masks():
    state = optax.adam(0.1).init(make_params())
    with pytest.raises(ValueError, match=r"holds no masks.*js\.sparsify"):
        js.get_masks(state)
    with pytest.raises(ValueError, match="holds no masks"):
        js.set_masks(state, make_masks())


@either_storage
def test_metrics(packed):
    before = {"a": np.array([1, 1, 0, 0], bool), "b": np.ones((2, 6), bool)}
    after = {"a": np.array([1, 0, 1, 0], bool), "b": np.eye(2, 6, dtype=bool)}
    params = jax.tree.map(np.float32, before)
    old = js.sparsify(optax.sgd(0.1), before, packed=packed).init(params)
    metrics = jax.jit(js.mask_metrics, static_argnames="per_layer")
    assert metrics(old) == {"sparsity": 2 / 16}
    assert jax.device_get(metrics(js.set_masks(old, after), old, per_layer=True)) == pytest.approx(
        {
            "sparsity": 12 / 16,
            "sparsity/a": 2 / 4,
            "sparsity/b": 10 / 12,
            "churn": 12 / 16,
            "churn/a": 2 / 4,
            "churn/b": 10 / 12,
        }
    )


def test_metrics_against_other_masks():
    with pytest.raises(ValueError, match="`previous` has a mask of shape"):
        js.mask_metrics(make_masks(), make_masks((1, 6)))
