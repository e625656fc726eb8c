"""What mask-making compiles, and the memory that it needs."""

import logging
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jaxsparse as js
from tests.masks.trees import weights
from tests.patterns import oracles

HALF = js.Unstructured(0.5)
GLOBAL = js.Rule(HALF, spread="global")


def layers(count, shape):
    return weights({f"Dense_{index}/kernel": shape for index in range(count)})


def compilations(caplog, fn, *args):
    caplog.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        fn(*args)
    return sum(message.startswith("Compiling") for message in caplog.messages)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU's arrays go to NumPy.")
@pytest.mark.parametrize("spec", [HALF, js.NM(2, 4), GLOBAL, js.Rule(HALF, spread="erk")], ids=repr)
def test_eager_calls_on_a_cpu_compile_nothing(spec, caplog):
    def everything(params):
        pruned, _ = js.prune(params, spec, prior=js.make_masks(params, spec))
        assert js.check(pruned, spec)
        assert "50.0% sparse" in str(js.summary(pruned, js.masks_from_zeros(pruned)))

    params = jax.device_put(weights({"a/kernel": (12, 13), "b/kernel": (12, 17)}))
    assert compilations(caplog, everything, params) == 0
    assert compilations(caplog, jax.jit(lambda params: js.density(params)), params) == 1


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("spec", [HALF, GLOBAL], ids=repr)
def test_eager_calls_on_a_mesh_compile_as_often_for_many_shapes_as_for_two(spec, caplog):
    mesh = jax.make_mesh((2,), ("a",), axis_types=(AxisType.Auto,))

    def count(widths):
        params = weights(
            {f"Dense_{width}/kernel": (4 + 2 * (spec is HALF), width) for width in widths}
        )
        params = jax.device_put(params, NamedSharding(mesh, P("a")))
        return compilations(caplog, js.prune, params, spec)

    assert 0 < count(range(3, 8)) <= count([8, 9])


def test_weights_on_different_devices_are_pruned_where_they_are():
    devices = np.array(jax.make_mesh((4,), ("a",)).devices).reshape(2, 2)
    places = [NamedSharding(jax.sharding.Mesh(each, "a"), P("a")) for each in devices]
    places.append(jax.device_put(0, devices[1, 1]).sharding)
    params = layers(3, (4, 3))
    pruned, masks = js.prune(jax.device_put(params, dict(zip(params, places, strict=True))), HALF)
    for (path, weight), place in zip(params.items(), places, strict=True):
        assert_array_equal(masks[path], oracles.top(np.abs(weight), 6))
        assert masks[path].sharding == pruned[path].sharding == place


def test_weights_and_results_can_be_donated_after_an_eager_call():
    params = jax.tree.map(jnp.array, layers(1, (8, 8)))
    trees = params, *js.prune(params, HALF)
    jax.jit(lambda trees: jax.tree.map(jnp.flip, trees), donate_argnums=0)(trees)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(trees))


@pytest.mark.slow
def test_a_global_ranking_needs_less_scratch_than_its_largest_leaf():
    params = {f"Dense_{i}/kernel": jax.ShapeDtypeStruct((512, 1024), "float32") for i in range(12)}
    lowered = jax.jit(lambda params: js.make_masks(params, GLOBAL)).lower(params)
    joins = re.findall(r"concatenate.*-> tensor<([\dx]+)x\w+>", lowered.as_text())
    assert max(np.prod([int(size) for size in join.split("x")]) for join in joins) <= 7 * 512
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2 * 512 * 1024 * 4


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about XLA's CPU fusions.")
@pytest.mark.parametrize("fn", [js.density, js.NM(2, 4).mask, js.NM(2, 4).check, HALF.check])
def test_counting_and_n_of_m_make_no_copy_of_the_weight(fn):
    weight = jax.ShapeDtypeStruct((512, 1024), "float32")
    assert jax.jit(fn).lower(weight).compile().memory_analysis().temp_size_in_bytes < weight.size


def test_masks_are_the_same_under_jit_and_vmap():
    batch = layers(2, (3, 8, 4))
    masks = jax.jit(jax.vmap(lambda params: js.make_masks(params, GLOBAL)))(batch)
    for path, mask in js.make_masks({p: w[1] for p, w in batch.items()}, GLOBAL).items():
        assert_array_equal(masks[path][1], mask)


def test_concrete_weights_are_checked_inside_somebodys_jit():
    params = {"kernel": jnp.full((2, 2), jnp.nan)}
    with pytest.raises(ValueError, match="holds 4 NaN"):
        jax.jit(lambda: js.make_masks(params, HALF))()
    params, rule = {"kernel": jnp.array([[1.0, 2.0]])}, js.Rule(HALF, score=js.scores.taylor)
    pruned, _ = jax.jit(lambda: js.prune(params, rule, grads=params))()
    assert pruned["kernel"].tolist() == [[0, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("spec", "shape", "gathers"),
    [
        (HALF, (256, 320), False),
        (js.Unstructured(0.5, per_output=True), (16, 8), True),
        (js.Rule(HALF, score=js.scores.random), (16, 8), False),
        (GLOBAL, (16, 8), False),
        (js.NM(2, 4), (16, 8), False),
        (js.Rule(js.Block(0.5, (3, 2)), score=js.scores.lamp), (16, 8), True),
        (js.Channel(0.5), (16, 8), True),
        (js.TransposableNM(2, 4), (16, 8), True),
    ],
    ids=repr,
)
def test_sharded_weights_get_the_same_masks_with_their_sharding(axis_type, spec, shape, gathers):
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(axis_type,) * 2)
    params = {path: np.round(weight * 4) for path, weight in layers(2, shape).items()}
    specs = dict(zip(params, [P("a", "b"), P("b", None)], strict=True))
    sharded = {
        path: jax.device_put(params[path], NamedSharding(mesh, specs[path])) for path in params
    }

    def make(params):
        return js.prune(params, spec, key=jax.random.key(0))

    compiled = jax.jit(make).lower(sharded).compile()
    pruned, masks = compiled(sharded)
    for path, expected in make(params)[1].items():
        assert_array_equal(masks[path], expected)
        assert masks[path].sharding.is_equivalent_to(sharded[path].sharding, 2)
        assert pruned[path].sharding.is_equivalent_to(sharded[path].sharding, 2)
    assert gathers or "all-gather" not in compiled.as_text()
    assert js.check(pruned, spec)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_eager_calls_on_sharded_weights(axis_type):
    mesh = jax.make_mesh((2, 4), ("a", "b"), axis_types=(axis_type,) * 2)
    sharding = NamedSharding(mesh, P("a", "b"))
    dense = weights({"Dense_0/kernel": (16, 8), "a/kernel": (2, 4), "empty/kernel": (0, 4)})
    params = jax.device_put(dense, sharding)
    prior = {"Dense_0/kernel": np.arange(128).reshape(16, 8) > 8}
    pruned, masks = js.prune(params, GLOBAL, prior=prior)
    for path, expected in js.make_masks(dense, GLOBAL, prior=prior).items():
        assert_array_equal(masks[path], expected)
    for found in (masks, js.masks_from_zeros(pruned)):
        assert found["Dense_0/kernel"].sharding.is_equivalent_to(sharding, 2)
        assert js.density(found) == 0.5
    assert "50.0%" in str(js.summary(pruned, masks))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        (HALF, (8, 4)),
        (HALF, (800, 171)),
        (GLOBAL, (8, 4)),
        (js.Rule(js.Block(0.5, (2, 2)), spread="erk", score=js.scores.lamp), (8, 4)),
        (js.NM(5, 9), (9, 2)),
        (js.TransposableNM(2, 5), (5, 5)),
    ],
    ids=repr,
)
def test_inside_shard_map_each_device_ranks_its_own_shard(spec, shape):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto,) * 2)
    params = layers(2, (2 * shape[0], shape[1]))
    prior = {"Dense_0/kernel": params["Dense_1/kernel"] > 0.5}

    def make(params, prior):
        return js.make_masks(params, spec, prior=prior)

    masks = jax.jit(jax.shard_map(make, mesh=mesh, in_specs=P("a"), out_specs=P("a")))(
        params, prior
    )
    for rows in (slice(shape[0]), slice(shape[0], None)):
        for path, expected in make(
            *jax.tree.map(operator.itemgetter(rows), (params, prior))
        ).items():
            assert_array_equal(np.asarray(masks[path])[rows], expected)
