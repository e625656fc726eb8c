import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxsparse as js
from tests.reference import cases


def draw(shape, dtype=np.float32):
    """x, z, scale, bias and a cotangent of y."""
    rng = np.random.default_rng(0)
    x, z, dy = rng.standard_normal((3, *shape)).astype(dtype)
    scale, bias = rng.standard_normal((2, shape[-1])).astype(np.float32)
    return x, z, scale, bias, dy


def by_hand(x, z, scale, bias, dy, epsilon=1e-5):
    """y and the four gradients for ReLU, in float64."""
    x, z, dy = (np.asarray(a, np.float64) for a in (x, z, dy))
    axes = tuple(range(x.ndim - 1))
    std = np.sqrt(x.var(axes) + epsilon)
    xhat = (x - x.mean(axes)) / std
    y = np.maximum(xhat * scale + bias + z, 0)
    g = dy * (y > 0)
    dx = scale / std * (g - g.mean(axes) - xhat * (g * xhat).mean(axes))
    return y, dx, g, (g * xhat).sum(axes), g.sum(axes)


def unfused(x, z, scale, bias, act=jax.nn.relu):
    axes = tuple(range(x.ndim - 1))
    mean, var = x.mean(axes), x.var(axes)
    y = (x - mean) / jnp.sqrt(var + 1e-5) * scale + bias
    return act(y if z is None else y + z), mean, var


def both_passes(x, z, scale, bias, dy, fn=js.nn.bn_add_act, **options):
    y, pullback = jax.vjp(lambda *args: fn(*args, **options)[0], x, z, scale, bias)
    return y, *pullback(dy)


def assert_all_close(actual, expected, tolerance=1e-5):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(np.asarray(a, np.float64), e, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("index", range(3))
@pytest.mark.accelerator
def test_matches_pytorch(index):
    case = vars(cases("bn_add_act")[index])
    args, epsilon = [case[k] for k in ("x", "z", "scale", "bias")], float(case["epsilon"])
    got = jax.jit(functools.partial(both_passes, epsilon=epsilon))(*args, case["dy"])
    assert_all_close(got, [case[k] for k in ("y", "dx", "dz", "dscale", "dbias")])
    got = jax.jit(functools.partial(js.nn.bn_add_act, epsilon=epsilon))(*args)
    assert_all_close(got, [case[k] for k in ("y", "batch_mean", "batch_var")])


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("shape", [(6, 3), (3, 7, 16), (2, 3, 8, 2, 5)])
def test_any_rank_and_sizes_that_do_not_fill_a_byte(shape):
    args = draw(shape)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_all_close(jax.jit(both_passes)(*args), by_hand(*args))


@pytest.mark.parametrize(
    ("act", "fn"), [(None, lambda y: y), ("gelu", jax.nn.gelu), (jnp.sin, jnp.sin)]
)
def test_other_activations_without_a_shortcut(act, fn):
    x, _, *rest = draw((6, 4))

    def compare(x, *rest):
        return both_passes(x, None, *rest, act=act), both_passes(x, None, *rest, unfused, act=fn)

    assert_all_close(*jax.jit(compare)(x, *rest))


def test_the_statistics_and_the_gradient_are_differentiable():
    def penalty(fn, x, z, scale, bias, dy):
        def loss(x):
            y, mean, var = fn(x, z, scale, bias)
            return (y * y * dy).sum() + (mean * var).sum()

        return jax.value_and_grad(lambda x: (jax.grad(loss)(x) ** 2).sum())(x)

    run, args = jax.jit(penalty, static_argnums=0), draw((8, 3))
    assert_all_close(run(js.nn.bn_add_act, *args), run(unfused, *args), 1e-4)


def test_forward_mode():
    *args, _ = draw((8, 3))
    run = jax.jit(jax.jvp, static_argnums=0)
    tangents = [a[::-1] for a in args]
    assert_all_close(run(js.nn.bn_add_act, args, tangents), run(unfused, args, tangents))


def test_a_large_mean_does_not_swamp_the_variance():
    x, *rest = draw((64, 8))
    x[:, 0] = 0  # A constant channel, as a pruned filter with a bias gives.
    got, expected = jax.jit(both_passes)(x + 1000, *rest), by_hand(x + 1000, *rest)
    assert_all_close(got, expected, 5e-3)
    assert got[3][0] == 0


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.accelerator
def test_half_precision_keeps_float32_statistics(dtype):
    x, z, scale, bias, dy = draw((32, 8), dtype)
    x = (x * 300).astype(dtype)  # Its squares overflow float16.
    got = jax.jit(both_passes)(x, z, scale, bias, dy)
    assert [a.dtype for a in got] == [dtype] * 3 + [np.float32] * 2
    assert_all_close(got, by_hand(x, z, scale, bias, dy), 1e-2)
    _, mean, var = jax.jit(js.nn.bn_add_act)(x, z, scale, bias)
    assert mean.dtype == var.dtype == np.float32
    np.testing.assert_allclose(var, x.astype(np.float64).var(0), rtol=1e-5)


def test_each_gradient_has_the_dtype_of_its_input():
    x, z, scale, bias, dy = draw((8, 4))
    args = x, z.astype(np.float16), scale.astype(jnp.bfloat16), bias
    y, *grads = jax.eval_shape(both_passes, *args, dy)
    assert y.dtype == np.float32
    assert [g.dtype for g in grads] == [a.dtype for a in args]


@pytest.mark.parametrize(("act", "bits"), [("relu", 1), (jax.nn.relu, 1), ("identity", 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_saves_only_x_the_statistics_and_one_bit_an_element(act, bits, dtype):
    *args, _ = draw((16, 7, 7, 8), dtype)
    fn = jax.jit(functools.partial(js.nn.bn_add_act, act=act))
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fn, *args)[1])(*args).jaxpr
    saved = [v.aval for v in set(jaxpr.outvars) if v.aval.size > 8]
    size = args[0].size
    assert sum(a.size * a.dtype.itemsize for a in saved) == args[0].nbytes + bits * size // 8


@pytest.mark.mostly_slow(keep_every=2)
@pytest.mark.parametrize("check_vma", [True, False])
def test_axis_name_under_shard_map(check_vma):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    fn = jax.shard_map(
        functools.partial(js.nn.bn_add_act, axis_name="data"),
        mesh=mesh,
        in_specs=(P("data"), P("data"), P(), P()),
        out_specs=(P("data"), P(), P()),
        check_vma=check_vma,
    )
    args = draw((8, 3, 4))
    assert_all_close(jax.jit(functools.partial(both_passes, fn=fn))(*args), by_hand(*args))


def test_axis_name_under_vmap():
    fn = functools.partial(js.nn.bn_add_act, axis_name="data")
    fn = jax.vmap(fn, (0, 0, None, None), axis_name="data")
    args = draw((4, 3, 5))
    assert_all_close(jax.jit(functools.partial(both_passes, fn=fn))(*args), by_hand(*args))


@pytest.mark.mostly_slow(keep_every=3)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [(4, 8), (4, 3, 8)])
def test_batch_and_channels_sharded_under_jit(kind, shape):
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
    split = NamedSharding(mesh, P("data", *[None] * (len(shape) - 2), "model"))
    args = draw(shape)
    placed = [jax.device_put(a, split if a.ndim > 1 else NamedSharding(mesh, P())) for a in args]
    with jax.set_mesh(mesh):
        got = jax.jit(both_passes)(*placed)
    assert got[0].sharding.is_equivalent_to(split, len(shape))
    assert_all_close(got, by_hand(*args))


def test_a_split_batch_exchanges_only_its_statistics():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    args = draw((8, 3, 4))  # Only the batch fills whole bytes.
    placed = [jax.device_put(a, NamedSharding(mesh, P("data"))) if a.ndim > 1 else a for a in args]
    text = jax.jit(both_passes).lower(*placed).compile().as_text()
    sent = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", text)
    assert set(re.findall(r"\w+\[[\d,]*\]", " ".join(sent))) == {"f32[4]"}


def test_both_passes_export_for_any_batch_size():
    args = draw((5, 3, 4))
    specs = jax.export.symbolic_args_specs(args, ("b, ...", "b, ...", None, None, "b, ..."))
    exported = jax.export.export(jax.jit(both_passes))(*specs)
    assert_all_close(exported.call(*args), by_hand(*args))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": np.ones((1, 3))}, ValueError, r"z has the shape \(1, 3\) and x has \(4, 3\)"),
        ({"scale": np.ones(4)}, ValueError, r"scale has the shape \(4,\).*Channels go last"),
        ({"bias": 0.0}, ValueError, r"bias has the shape \(\)"),
        ({"x": np.ones(3)}, ValueError, "needs a batch axis"),
        ({"x": np.ones((4, 3), int)}, TypeError, "x has the dtype int"),
        ({"x": np.ones((0, 3)), "z": None}, ValueError, "empty batch"),
        ({"z": True}, TypeError, "use_running_average by keyword"),
        ({"epsilon": -1e-5}, ValueError, "epsilon is -1e-05"),
        ({"act": "rleu"}, ValueError, "act is 'rleu'.*'relu'"),
    ],
)
def test_bad_input(change, error, message):
    good = dict(zip(("x", "z", "scale", "bias"), draw((4, 3)), strict=False))
    with pytest.raises(error, match=message):
        js.nn.bn_add_act(**(good | change))
