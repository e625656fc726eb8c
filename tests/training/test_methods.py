"""Each method against its definition, worked out with NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsparse as js
from tests.training.helper import (
    KERNEL,
    assert_pruned,
    assert_same_bits,
    kernel,
    last,
    loss,
    make_masks,
    make_methods,
    make_params,
    run,
    stepper,
    top,
)

gradient = jax.jit(lambda params: kernel(jax.grad(loss)(params)))
KEY = jax.random.key(0)


def history(method, params, steps, inner=None, **options):
    """The params before each step, and the kernel and the mask after it."""
    after, states = run(js.sparsify(inner or optax.sgd(0.1), method), params, steps, **options)
    before = [params, *(jax.tree.map(lambda x, t=t: x[t], after) for t in range(steps - 1))]
    return before, kernel(after), states.masks[KERNEL]


@pytest.mark.accelerator
def test_gradual_follows_the_cubic_schedule_and_nests():
    method = js.Gradual(js.Unstructured(0.9), begin=2, end=9, every=3)
    before, weights, masks = history(method, make_params(), 12)
    expected = np.ones((8, 6), bool)
    for step in range(12):
        if step in (2, 5, 8, 9):
            pruned = round((1 - (1 - (step - 2) / 7) ** 3) * round(0.9 * 48))
            expected = top(np.where(expected, np.abs(kernel(before[step])), -1), 48 - pruned)
        np.testing.assert_array_equal(masks[step], expected)
    assert expected.sum() == 5
    assert_pruned(weights, masks)


def test_gradual_reaches_n_m_by_way_of_what_it_would_remove():
    params = make_params()
    _, _, masks = history(js.Gradual(js.NM(2, 4), end=4, every=1), params, 5, optax.sgd(0.0))
    size = np.abs(kernel(params))
    groups = size.reshape(2, 4, 6)
    target = (groups >= np.sort(groups, axis=1)[:, 2:3]).reshape(8, 6)
    for step, mask in enumerate(masks):
        pruned = round((1 - (1 - step / 4) ** 3) * 24)
        np.testing.assert_array_equal(mask, top(np.where(target, np.inf, size), 48 - pruned))


def test_gradual_at_once_with_a_score_that_needs_gradients():
    rule = js.Rule(js.Unstructured(0.5), score=js.scores.taylor)
    before, _, masks = history(js.Gradual(rule, begin=1, end=1), make_params(), 2)
    assert masks[0].all()
    expected = top(np.abs(kernel(before[1]) * gradient(before[1])), 24)
    np.testing.assert_array_equal(masks[1], expected)


def test_gradual_with_a_random_score_follows_its_key():
    rule = js.Rule(js.Unstructured(0.5), score=js.scores.random)

    @jax.jit
    def first_mask(key):
        tx, params = js.sparsify(optax.sgd(0.1), js.Gradual(rule, end=0, key=key)), make_params()
        return tx.update(params, tx.init(params), params)[1].masks[KERNEL]

    first, second = (np.asarray(first_mask(jax.random.key(seed))) for seed in range(2))
    assert first.sum() == second.sum() == 24
    assert (first != second).any()


def test_rigl_swaps_the_smallest_for_the_steepest_on_a_cosine_schedule():
    expected = make_masks()[KERNEL]
    method = js.RigL(make_masks(), end=9, every=2, drop=0.5)
    before, weights, masks = history(method, make_params(), 11)
    for step in range(11):
        if step in (2, 4, 6, 8):
            swapped = round(0.5 * (1 + math.cos(math.pi * step / 9)) / 2 * 24)
            stay = top(np.where(expected, np.abs(kernel(before[step])), -1), 24 - swapped)
            come = top(np.where(expected, -1, np.abs(gradient(before[step]))), swapped)
            assert_pruned(weights[step], stay)
            expected = stay | come
        else:
            assert (weights[step] != 0).sum() == 24
        np.testing.assert_array_equal(masks[step], expected)
    assert (expected != make_masks()[KERNEL]).any()


def swap_once(masks, params, grads, inner=None, **options):
    tx = js.sparsify(inner or optax.sgd(0.0), js.RigL(masks, end=10**9, every=10**6, **options))
    state = tx.init(params)._replace(sparse_step=jnp.int32(10**6))
    return stepper(tx)(params, state, grads)


def test_regrowth_never_picks_a_live_weight():
    masks, params = {"w": np.array([1, 1, 0, 0], bool)}, {"w": np.float32([2, 1, 0, 0])}
    params, state = swap_once(masks, params, {"w": np.float32([9, 0, 2, 1])}, drop=0.5)
    assert js.get_masks(state)["w"].tolist() == [True, False, True, False]
    assert params["w"].tolist() == [2, 0, 0, 0]


def test_each_layer_of_a_stack_keeps_its_own_count_even_when_full_or_empty():
    kept = np.array([0, 4, 14, 16])
    mask = np.arange(16).reshape(4, 4) < kept[:, None, None]
    params = {"Dense_0": {"kernel": np.float32(mask)}}
    _, state = swap_once({KERNEL: mask}, params, params, drop=0.5)
    new = np.asarray(js.get_masks(state)[KERNEL])
    np.testing.assert_array_equal(new.sum((1, 2)), kept)
    np.testing.assert_array_equal((new & ~mask).sum((1, 2)), [0, 2, 2, 0])


def test_set_drops_as_rigl_does_and_grows_anywhere():
    params = js.apply_masks(make_params(), make_masks())
    params["Dense_1"], mask = params["Dense_0"], make_masks()[KERNEL]

    def swap(key):
        method = js.SET(
            {KERNEL: mask, "Dense_1/kernel": mask}, end=999, every=1, drop=0.25, key=key
        )
        tx = js.sparsify(optax.sgd(0.0), method)
        state = tx.init(params)._replace(sparse_step=jnp.int32(1))
        return tx.update(params, state, params)[1].masks

    masks = jax.device_get(jax.jit(jax.vmap(swap))(jax.random.split(KEY, 200)))
    assert (masks[KERNEL] & mask == top(np.abs(kernel(params)), 18)).all()
    assert (masks[KERNEL].sum((1, 2)) == 24).all()
    np.testing.assert_allclose(masks[KERNEL].mean(0)[~mask], 6 / 24, atol=0.12)
    assert (masks[KERNEL] != masks["Dense_1/kernel"]).any((1, 2)).all()


def test_ste_gives_the_optimizer_the_decayed_gradient():
    record = optax.trace(decay=0.0)
    tx = js.sparsify(record, js.STE(js.NM(2, 4), decay=0.1))
    dense = {"kernel": np.float32([[4], [3], [2], [1]])}
    state = tx.init(dense)
    pruned = js.apply_masks(dense, js.get_masks(state))
    step = stepper(tx)
    for params in (dense, pruned):
        _, after = step(params, state, {"kernel": np.ones((4, 1), np.float32)})
        np.testing.assert_allclose(after.inner_state.trace["kernel"].ravel(), [1, 1, 1.2, 1.1])


def test_ste_equals_training_dense_weights_through_their_mask():
    inner, method = optax.adamw(0.2, weight_decay=0.1), js.STE(js.Unstructured(0.5), decay=0.05)
    dense = make_params()
    mask = top(np.abs(kernel(dense)), 24)
    tx = js.sparsify(inner, method)
    start = js.apply_masks(dense, {KERNEL: mask})
    params, states = run(tx, start, 8, state=jax.jit(tx.init)(dense))

    state, step = inner.init(dense), stepper(inner)
    for t in range(8):
        grads = jax.grad(loss)(js.apply_masks(dense, {KERNEL: mask}))
        grads["Dense_0"]["kernel"] += 0.05 * np.where(mask, 0, kernel(dense))
        dense, state = step(dense, state, grads)
        mask = top(np.abs(kernel(dense)), 24)
        np.testing.assert_allclose(kernel(params)[t], np.where(mask, kernel(dense), 0), atol=1e-5)
        np.testing.assert_allclose(states.memory[KERNEL][t], kernel(dense), atol=1e-5)
    assert (mask != states.masks[KERNEL][0]).any()


@pytest.mark.parametrize(
    ("end", "phases"), [(8, "..SS..SSSSS"), (7, "..SS..SSSSS"), (5, "..SS.SSSSSS")]
)
def test_acdc_alternates_and_ends_sparse(end, phases):
    method = js.ACDC(js.NM(1, 8), begin=2, end=end, period=2)
    before, weights, masks = history(method, make_params(), len(phases))
    for step, phase in enumerate(phases):
        if phase == ".":
            expected = np.ones((8, 6), bool)
        elif phases[step - 1] == ".":
            size = np.abs(kernel(before[step]))
            expected = size == size.max(0)
        np.testing.assert_array_equal(masks[step], expected)
        np.testing.assert_array_equal(weights[step] != 0, expected)


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("name", make_methods())
def test_a_packed_run_has_the_same_bits_one_trace_and_no_transfers(name):
    method, traces = make_methods()[name], []
    expected, states = last(run(js.sparsify(optax.sgd(0.125), method), make_params(), 50))
    tx = js.sparsify(optax.sgd(0.125), method, packed=True)

    @jax.jit
    def step(params, state):
        traces.append(1)
        updates, state = tx.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    params, state = make_params(), jax.jit(tx.init)(make_params())
    with jax.transfer_guard("disallow"):
        for _ in range(50):
            params, state = step(params, state)
    assert len(traces) == 1
    assert_same_bits((params, js.get_masks(state)), (expected, states.masks))
    # A step counter and six bytes of mask: only STE holds a second copy of the weights.
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) == 10 + 192 * (name == "STE")


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("name", ["Gradual", "RigL"])
def test_eager_steps_equal_jitted_ones_and_do_not_compile_each_time(name, caplog):
    tx = js.sparsify(optax.sgd(0.125), make_methods()[name])
    params, grads = make_params(), make_params(seed=1)
    state, jitted = tx.init(params), stepper(tx)
    for step in range(6):
        expected = jitted(params, state, grads)
        with jax.log_compiles(step > 3):
            updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
        assert_same_bits((params, state), expected)
    assert "Compiling" not in caplog.text


@pytest.mark.accelerator
def test_rigl_over_several_shapes_and_stacks_is_rigl_on_each():
    shapes = {"a": (8, 6), "b": (6, 8), "c": (8, 6), "d": (8, 6), "e": (8, 6), "Dense_0": (2, 8, 6)}
    rng = np.random.default_rng(0)
    params, grads = (
        {name: {"kernel": np.float32(rng.normal(size=shape))} for name, shape in shapes.items()}
        for _ in range(2)
    )
    masks = {f"{name}/kernel": rng.random(shape) < 0.4 for name, shape in shapes.items()}
    new = js.get_masks(swap_once(masks, params, grads, drop=0.4)[1])
    share = 0.4 * (1 + math.cos(math.pi / 1000)) / 2
    for name, shape in shapes.items():
        path = f"{name}/kernel"
        arrays = params[name]["kernel"], grads[name]["kernel"], masks[path], new[path]
        for w, g, old, got in zip(*(np.reshape(x, (-1, *shape[-2:])) for x in arrays), strict=True):
            swapped = round(share * int(old.sum()))
            stay = top(np.where(old, np.abs(w), -1), old.sum() - swapped)
            np.testing.assert_array_equal(got, stay | top(np.where(old, -1, np.abs(g)), swapped))


def test_rigl_refuses_per_example_gradients():
    with pytest.raises(ValueError, match=r"'w'.*\(3, 2\).*per-example"):
        swap_once({"w": np.array([True, False])}, {"w": np.ones(2)}, {"w": np.ones((3, 2))})


class Movement(js.Method):
    def init_masks(self, params, registry):
        return make_masks()

    def init_memory(self, weights):
        return weights

    def remember(self, now):
        return {path: now.memory[path] + now.grads[path] for path in now.weights}

    def due(self, step):
        return step == 2

    def refresh(self, now):
        return {path: total > 0 for path, total in now.memory.items()}


def test_a_method_of_ones_own_with_memory():
    params, tx = make_params(), js.sparsify(optax.sgd(0.1), Movement())
    grads, expected = make_params(seed=3), np.asarray(kernel(params))
    state, step = tx.init(params), stepper(tx, donate_argnums=(0, 1))
    for _ in range(3):
        params, state = step(params, state, grads)
        expected = expected + kernel(grads)
    np.testing.assert_array_equal(js.get_masks(state)[KERNEL], expected > 0)
    assert_pruned(kernel(params), expected > 0)


def test_a_method_that_is_incomplete_or_returns_other_masks():
    class Forgetful(Movement):
        def refresh(self, now):
            return {}

    params = make_params()
    with pytest.raises(NotImplementedError, match="must define init_masks"):
        js.sparsify(optax.sgd(0.1), js.Method()).init(params)
    tx = js.sparsify(optax.sgd(0.1), Forgetful())
    with pytest.raises(ValueError, match=f"refresh returned no mask for '{KERNEL}'"):
        jax.jit(tx.update)(params, tx.init(params), params)


def test_the_registry_is_the_one_at_the_time_of_building():
    params = {name: {"kernel": np.ones((4, 4), np.float32)} for name in ("body", "head")}
    method = js.Gradual(js.NM(2, 4), end=0)
    with js.registry_scope():
        js.register_exclusion("head")
        tx = js.sparsify(optax.sgd(0.1), method)
    state = tx.init(params)
    assert list(jax.eval_shape(tx.update, params, state, params)[1].masks) == ["body/kernel"]
    with pytest.raises(ValueError, match="disagree on whether to prune 'head/kernel'"):
        jax.eval_shape(js.sparsify(optax.sgd(0.1), method).update, params, state, params)


def test_methods_over_a_spec_are_hashable_and_printable_values():
    first, second = (js.Gradual([js.Rule(js.NM(2, 4))], end=5) for _ in range(2))
    assert len({first, second}) == 1
    assert repr(js.RigL(make_masks(), end=5)) == "RigL(end=5, every=100, drop=0.3)"


NM, MASKS = js.NM(2, 4), make_masks()
RANDOM = js.Rule(NM, score=js.scores.random)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: js.Gradual(NM, begin=5, end=4), ValueError, r"end \(4\) lies before begin \(5\)"),
        (lambda: js.ACDC(NM, begin=5, end=4, period=1), ValueError, "lies before"),
        (lambda: js.Gradual(NM, begin=-1, end=4), ValueError, "begin is -1"),
        (lambda: js.Gradual(NM, end=0.7 * 100), TypeError, "end is 70.0.*Round it"),
        (lambda: js.Gradual(NM, end=2**31), ValueError, "end is 2147483648"),
        (lambda: js.Gradual(NM, end=4, every=0), ValueError, "every is 0"),
        (lambda: js.RigL(MASKS, end=4, every=0), ValueError, "every is 0"),
        (lambda: js.ACDC(NM, end=4, period=0), ValueError, "period is 0"),
        (lambda: js.RigL(MASKS, end=-1), ValueError, "end is -1"),
        (lambda: js.RigL(MASKS, end=4, drop=30), ValueError, "For 30%, give 0.3"),
        (lambda: js.RigL(MASKS, end=4, drop=math.nan), ValueError, "drop is nan"),
        (lambda: js.SET(MASKS, end=4, drop=-0.1, key=KEY), ValueError, "from 0 to 1"),
        (lambda: js.SET(MASKS, end=4), ValueError, "needs a key"),
        (lambda: js.SET(MASKS, end=4, key=0), TypeError, "must be one PRNG key"),
        (lambda: js.Gradual(RANDOM, end=4), ValueError, "needs a key"),
        (lambda: js.ACDC([RANDOM], end=4, period=1), ValueError, "needs a key"),
        (lambda: js.STE(RANDOM), ValueError, "needs a key"),
        (lambda: js.STE(NM, decay=-1), ValueError, "decay is -1"),
        (lambda: js.STE(MASKS), TypeError, "pattern"),
        (lambda: js.RigL(NM, end=4), TypeError, "got a NM.*js.prune"),
        (lambda: js.RigL({}, end=4), ValueError, "no masks"),
        (lambda: js.sparsify(optax.sgd(1), NM), TypeError, r"js\.Gradual"),
        (lambda: js.mask_updates(js.STE(NM)), TypeError, r"STE.*js\.sparsify"),
    ],
)
def test_bad_options_are_refused_when_the_method_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build()
