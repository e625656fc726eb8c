import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxsparse as js


def shape(*sizes, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(sizes, dtype)


def test_convolutions_and_products_from_shapes_alone():
    net = nn.Sequential(
        [nn.Conv(6, (3, 3), 2), nn.Conv(6, (3, 3), feature_group_count=3), nn.Dense(5)]
    )
    x = shape(2, 8, 8, 3)
    cost = js.cost(net.apply, jax.eval_shape(net.init, jax.random.key(0), x), x)
    weights = [9 * 3 * 6, 9 * 2 * 6, 6 * 5]
    assert [cost.layers[f"params/layers_{i}/kernel"].flops for i in range(3)] == [
        2 * 32 * size for size in weights
    ]
    assert cost.flops == 2 * 32 * sum(weights)
    assert (cost.parameters, cost.bytes) == (sum(weights) + 17, 4 * (sum(weights) + 17))


def test_it_agrees_with_xla_on_products_without_weights():
    def fn(p, x):
        return (x @ p["q"]) @ x.T

    params, x = {"q": shape(8, 8)}, shape(5, 8)
    cost = js.cost(fn, params, x)
    assert cost.flops == jax.jit(fn).lower(params, x).cost_analysis()["flops"]
    assert "dot_general at test_cost.py" in repr(cost)


def test_a_scan_counts_each_step_and_each_layers_mask():
    def fn(p, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]

    params, x = {"w": shape(3, 4, 4, dtype=jnp.bfloat16)}, shape(5, 4, dtype=jnp.bfloat16)
    assert js.cost(fn, params, x).flops == 2 * 5 * 48
    masked = js.cost(fn, params, x, masks={"w": np.arange(48).reshape(3, 4, 4) < 7})
    assert (masked.flops, masked.parameters, masked.bytes) == (2 * 5 * 7, 7, 14)


def test_masks_count_for_the_part_of_a_weight_that_is_used():
    def fn(p, x):
        return x @ jnp.concatenate([p["a"][0], p["a"][1], p["b"]], 1)

    mask = np.arange(24).reshape(3, 4, 2) >= 13
    cost = js.cost(fn, {"a": shape(3, 4, 2), "b": shape(4, 6)}, shape(1, 4), masks={"a": mask})
    assert (cost.layers["a"].flops, cost.layers["b"].flops) == (2 * 3, 2 * 24)


def test_a_scale_of_a_weight_is_no_second_product():
    def fn(p, x):
        return x @ (p["w"] * p["scale"][None])

    cost = js.cost(fn, {"w": shape(4, 6), "scale": shape(6)}, shape(1, 4))
    assert cost.flops == cost.layers["w"].flops == 48


@pytest.mark.parametrize(
    "change",
    [
        jnp.exp,
        jnp.tanh,
        lambda w: w + 1,
        lambda w: 2 * w,
        lambda w: w - w.mean(),
        lambda w: jnp.maximum(w, 0.1),
        lambda w: jnp.clip(w, -1, 1),
    ],
)
def test_zeros_are_free_only_if_they_reach_the_product(change):
    mask = np.tri(4, dtype=bool)
    cost = js.cost(
        lambda p, x: x @ change(p["w"]), {"w": shape(4, 4)}, shape(1, 4), masks={"w": mask}
    )
    assert cost.flops == 2 * np.count_nonzero(change(np.float32(mask)))
    assert cost.parameters == 10


def test_a_cond_counts_its_costliest_branch():
    def fn(p, x):
        return jax.lax.cond(x.sum() > 0, lambda: x @ p["a"], lambda: x @ p["b"] @ p["b"])

    cost = js.cost(fn, {"a": shape(4, 4), "b": shape(4, 4)}, shape(1, 4))
    assert (cost.flops, cost.layers["a"].flops) == (64, 0)
    assert "costliest branch" in repr(cost)


def test_a_while_loop_counts_one_step_and_says_so():
    def fn(p, x):
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x @ p["w"], x)

    with pytest.warns(js.PruningWarning, match="counts as one step"):
        assert js.cost(fn, {"w": shape(4, 4)}, shape(1, 4)).flops == 32


def test_code_that_cannot_be_read_is_reported():
    def fn(p, x):
        return jax.pure_callback(np.matmul, shape(1, 4), x, p["w"])

    with pytest.warns(js.PruningWarning, match="counts as nothing"):
        js.cost(fn, {"w": shape(4, 4)}, shape(1, 4))


def test_a_shard_map_counts_every_device():
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    fn = jax.shard_map(
        lambda p, x: x @ p["w"], mesh=mesh, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d")
    )
    assert js.cost(fn, {"w": shape(4, 3)}, shape(6, 4)).flops == 2 * 6 * 12


def test_random_keys_are_no_parameters():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(4, 3, rngs=rngs), nnx.Dropout(0.5, deterministic=True, rngs=rngs)
    )
    assert js.cost(lambda m, x: m(x), model, shape(1, 4)).parameters == 15


def test_a_long_name_does_not_widen_the_table():
    long = "block/" * 20 + "kernel"
    params = {long: jnp.ones((4, 8)), "down": jnp.ones((8, 2))}
    table = js.cost(lambda p, x: x @ p[long] @ p["down"], params, jnp.ones((1, 4)))
    assert str(table).splitlines() == [
        "layer   FLOPs  parameters  bytes",
        long,
        "           64          32    128",
        "down       32          16     64",
        "in all     96          48    192",
    ]
