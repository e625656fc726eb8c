"""No method chooses masks from a gradient that is not finite, and each still reaches its target."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.training.helper import KERNEL, assert_same_bits, make_masks, make_params, top

TAYLOR = js.Rule(js.Unstructured(0.5), score=js.scores.taylor)
PARAMS = jax.device_get(make_params())
W, G = PARAMS["Dense_0"]["kernel"], np.asarray(make_params(seed=3)["Dense_0"]["kernel"])
MASK = make_masks()[KERNEL]


def undeclared(weight, *, grad, **_):
    """Reads the gradient, without being a `Score` that says so."""
    return jnp.abs(weight * grad)


class SummedGradients(js.Method):
    def init_masks(self, params, registry):
        return {KERNEL: np.ones(W.shape, bool)}

    def init_memory(self, weights):
        return jax.tree.map(jnp.zeros_like, weights)

    def remember(self, now):
        return jax.tree.map(jnp.add, now.memory, now.grads)

    def due(self, step):
        return step == 2

    def refresh(self, now):
        return {KERNEL: now.memory[KERNEL] > 0}


SWAPPED = top(np.where(MASK, abs(W), -1), 12) | top(np.where(MASK, -1, abs(G)), 12)
# Each is due at step 1, with the masks that a finite gradient gives.
METHODS = {
    "Gradual": (js.Gradual(TAYLOR, begin=1, end=1), top(abs(W * G), 24)),
    "undeclared": (
        js.Gradual(js.Rule(js.Unstructured(0.5), score=undeclared), begin=1, end=1),
        top(abs(W * G), 24),
    ),
    "ACDC": (js.ACDC(TAYLOR, begin=1, end=1, period=1), top(abs(W * G), 24)),
    "RigL": (js.RigL(make_masks(), end=2, every=1, drop=1.0), SWAPPED),
    "STE": (js.STE(TAYLOR), top(abs(W * G), 24)),
    "own": (SummedGradients(), G > 0),
}


def gradient(bad=None, at=...):
    kernel = G.copy()
    if bad is not None:
        kernel[at] = bad
    return {"Dense_0": {"kernel": kernel, "bias": np.zeros(6, np.float32)}}


def masks_after_each(tx, gradients, jit=jax.jit):
    """The weights stay as they are, so that the right masks are known."""
    state, update, masks = tx.init(PARAMS), jit(tx.update), []
    for grads in gradients:
        _, state = update(grads, state, PARAMS)
        masks.append(np.asarray(js.get_masks(state)[KERNEL]))
    return masks, state


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("guard", ["inside", "outside, giving up"])
def test_the_refresh_waits_for_a_finite_gradient(name, guard):
    method, expected = METHODS[name]
    if guard == "inside":
        tx = js.sparsify(optax.apply_if_finite(optax.set_to_zero(), 9), method)
    else:
        tx = optax.apply_if_finite(js.sparsify(optax.set_to_zero(), method), 1)
    kept = tuple(np.argwhere(MASK)[0])
    bad = [gradient(np.nan), gradient(np.inf, kept)]
    if name == "own":  # Its refresh reads only the memory, so it has no reason to wait.
        bad.insert(0, gradient())
    masks, _ = masks_after_each(tx, [gradient(), *bad, gradient(), gradient()])
    for mask in masks[1 : 2 if name == "own" else 3]:
        np.testing.assert_array_equal(mask, masks[0])
    np.testing.assert_array_equal(masks[-1], expected)


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.accelerator
def test_rigl_does_not_grow_a_weight_for_its_infinite_gradient(jit):
    overflow = gradient(np.inf, tuple(np.argwhere(~SWAPPED & ~MASK)[0]))
    tx = js.sparsify(optax.set_to_zero(), METHODS["RigL"][0], packed=True)
    masks, state = masks_after_each(tx, [gradient(), overflow, gradient()], jit)
    np.testing.assert_array_equal(masks, [MASK, MASK, SWAPPED])
    assert state.sparse_step == 2


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_method_that_reads_no_gradient_does_not_wait(jit):
    tx = js.sparsify(optax.set_to_zero(), js.Gradual(js.Unstructured(0.5), end=0))
    masks, state = masks_after_each(tx, [gradient(np.nan)], jit)
    np.testing.assert_array_equal(masks[0], top(abs(W), 24))
    assert state.sparse_step == 1


def test_gradual_does_not_wait_for_the_gradients_of_pruned_weights():
    """A penalty such as √|w| has no finite gradient at zero, in any step."""
    rule = js.Rule(js.Unstructured(0.75), score=js.scores.taylor)
    tx = js.sparsify(optax.set_to_zero(), js.Gradual(rule, end=0, prior=make_masks()))
    masks, _ = masks_after_each(tx, [gradient(np.nan, ~MASK)])
    np.testing.assert_array_equal(masks[0], top(np.where(MASK, abs(W * G), -1), 12))


def test_inside_shard_map_every_device_waits():
    class Signs(SummedGradients):
        def init_masks(self, params, registry):
            return {"w": params["w"] == 0}

        def init_memory(self, weights):
            return None

        def remember(self, now):
            return None

        def due(self, step):
            return step == 0

        def refresh(self, now):
            return {"w": now.grads["w"] > 0}

    def step(weight, grad):
        tx = js.sparsify(optax.set_to_zero(), Signs())
        _, state = tx.update({"w": grad}, tx.init({"w": weight}), {"w": weight})
        return state.masks["w"], state.sparse_step

    mesh, split = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")
    sharded = jax.shard_map(step, mesh=mesh, in_specs=split, out_specs=(split, jax.P()))
    result = jax.jit(sharded)(np.zeros(2, np.float32), np.float32([np.nan, -1]))
    assert_same_bits(result, (np.array([True, True]), np.int32(0)))


def test_a_memory_with_a_key_and_a_count_skips_the_step_as_a_whole():
    class Noisy(SummedGradients):
        def init_memory(self, weights):
            return jax.random.key(0), 0, 0.0

        def remember(self, now):
            key, count, total = now.memory
            return jax.random.fold_in(key, 1), count + 1, total + now.grads[KERNEL].sum()

        def due(self, step):
            return False

    tx = js.sparsify(optax.set_to_zero(), Noisy())
    key, count, total = masks_after_each(tx, [gradient(np.nan), gradient()])[1].memory
    assert key == jax.random.fold_in(jax.random.key(0), 1)
    assert (count, total) == (1, pytest.approx(G.sum(), abs=1e-5))
