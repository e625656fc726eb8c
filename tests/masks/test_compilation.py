"""What mask-making compiles, and the memory that it needs."""

import logging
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

HALF = js.Unstructured(0.5)
GLOBAL = js.Rule(HALF, spread="global")


def layers(count, shape):
    return weights({f"Dense_{index}/kernel": shape for index in range(count)})


@pytest.mark.parametrize("spec", [HALF, js.NM(2, 4), js.Channel(0.5), GLOBAL], ids=repr)
def test_eager_calls_compile_for_each_shape_and_not_each_leaf(spec, caplog):
    def compilations(params):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            js.prune(jax.device_put(params), spec)
        return sum(message.startswith("Compiling") for message in caplog.messages)

    assert compilations(layers(2, (12, 13))) > 0
    assert compilations(layers(7, (12, 13))) == (spec is GLOBAL)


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
    params = jax.device_put(layers(1, (16, 8)), sharding)
    prior = {"Dense_0/kernel": np.arange(128).reshape(16, 8) > 8}
    pruned, masks = js.prune(params, GLOBAL, prior=prior)
    for found in (masks, js.masks_from_zeros(pruned)):
        assert found["Dense_0/kernel"].sharding.is_equivalent_to(sharding, 2)
        assert js.density(found) == 0.5
    assert "50.0%" in str(js.summary(pruned, masks))
