"""Tags inside calls, loops and functions with custom derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxsparse.graph import subgraph, tag
from tests.graph.helper import assert_close, normal, primitives

X = normal(3)
FED = normal(3, seed=1)
STACK = normal(4, 3)
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def block(x):
    h = tag(jnp.sin(x), "h")
    return jnp.exp(h), jnp.cos(h)


def grad_of(g, name):
    return jax.jit(jax.grad(lambda x: g(x)[name].sum()))


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: jax.jit(jax.checkpoint(jax.jit(f)))]
)
def test_calls_are_cut_inside(wrap):
    def fn(x):
        return tag(wrap(block)(x)[0], "y")

    left = primitives(subgraph(fn, "h"), X)
    assert (left["sin"], left["exp"], left["cos"]) == (1, 0, 0)
    assert_close(subgraph(fn, "h")(X)["h"], np.sin(X))
    assert_close(grad_of(subgraph(fn, "h"), "h")(X), np.cos(X))

    left = primitives(subgraph(fn, "y"), X, feed={"h": FED})
    assert (left["sin"], left["exp"], left["cos"]) == (0, 1, 0)
    assert_close(subgraph(fn, "y")(SHAPE, feed={"h": FED})["y"], np.exp(FED))


def test_a_remat_that_is_cut_still_recomputes():
    g = subgraph(lambda x: tag(jax.checkpoint(block)(x)[0], "y"), ["y", "h"])
    assert primitives(grad_of(g, "y"), X)["exp"] == 2


def test_a_tag_under_grad_and_remat_is_fetched_from_the_forward_pass():
    def fn(x):
        return tag(jax.grad(lambda x: jax.checkpoint(block)(x)[0].sum())(x), "grad")

    expected = {"h": np.sin(X), "grad": np.exp(np.sin(X)) * np.cos(X)}
    assert_close(subgraph(fn, ["h", "grad"])(X), expected)
    with pytest.raises(ValueError, match="backward pass computes it again"):
        subgraph(fn, "grad")(X, feed={"h": FED})


def test_a_backward_pass_that_is_cut_keeps_its_barrier():
    def fn(x, y):
        loss = jax.checkpoint(lambda x, y: (jnp.sin(x) * jnp.exp(y)).sum())
        return tag(jax.grad(loss, (0, 1))(x, y)[0], "dx")

    g = jax.jit(subgraph(fn, "dx"))
    assert "optimization_barrier" in g.lower(X, FED).as_text()
    assert_close(g(X, FED)["dx"], np.cos(X) * np.exp(FED))


def looped(x, stack, reverse=False):
    def layer(carry, w):
        h = tag(jnp.sin(carry[0] * w), "h")
        return (h + carry[0], jnp.cos(carry[1])), jnp.exp(h)

    (out, _), _ = jax.lax.scan(layer, (x, x), stack, reverse=reverse)
    return tag(out, "out")


@pytest.mark.parametrize("reverse", [False, True])
def test_a_tag_in_a_scan_is_fetched_stacked(reverse):
    expected, h = np.zeros_like(STACK), X
    for step in reversed(range(4)) if reverse else range(4):
        expected[step] = np.sin(h * STACK[step])
        h = h + expected[step]
    g = subgraph(looped, ["h", "out"])
    left = primitives(lambda x: g(x, STACK, reverse), X)
    assert (left["scan"], left["sin"], left["cos"], left["exp"]) == (1, 1, 0, 0)
    assert_close(g(X, STACK, reverse), {"h": expected, "out": h})


def test_a_tag_in_a_scan_is_fed_stacked():
    g = subgraph(looped, "out")
    stack = jax.ShapeDtypeStruct(STACK.shape, STACK.dtype)
    assert primitives(lambda h: g(X, stack, feed={"h": h}), STACK)["sin"] == 0
    assert_close(g(X, stack, feed={"h": STACK})["out"], X + STACK.sum(0))
    with pytest.raises(ValueError, match=r"\(4, 3\), stacked over the steps of its scan"):
        g(X, STACK, feed={"h": X})


def test_nested_scans_stack_twice_and_differentiate():
    def fn(x):
        return jax.lax.map(lambda row: jax.lax.map(jax.checkpoint(block), row)[0], x)

    g = subgraph(fn, "h")
    assert_close(g(STACK)["h"], np.sin(STACK))
    assert_close(grad_of(g, "h")(STACK), np.cos(STACK))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.jit, lambda f: subgraph(f, "y")], ids=["plain", "jit", "subgraph"]
)
def test_a_tag_in_vmap_has_the_mapped_axes_first(wrap):
    w, x = normal(3, 3), normal(3, 3, 3)
    fn = jax.vmap(jax.vmap(wrap(lambda x: tag(x + tag(w @ x, "h"), "y"))), in_axes=1)
    rows = x.swapaxes(0, 1)
    assert_close(jax.jit(subgraph(fn, "h"))(x)["h"], rows @ w.T)
    assert_close(jax.jit(subgraph(fn, "y"))(x, feed={"h": x})["y"], rows + x)


def rounded(x):
    return tag(jnp.round(tag(4 * x, "inner")) / 4, "result")


by_jvp = jax.custom_jvp(rounded)
by_jvp.defjvp(lambda primals, tangents: (by_jvp(*primals), 7 * tangents[0]))
by_vjp = jax.custom_vjp(jax.jit(rounded))
by_vjp.defvjp(lambda x: (by_vjp(x), None), lambda _, cotangent: (7 * cotangent,))


@pytest.fixture(params=[by_jvp, by_vjp], ids=["custom_jvp", "custom_vjp"])
def custom(request):
    return lambda x: tag(2 * request.param(tag(x, "before")), "after")


def test_a_tag_inside_a_custom_derivative_is_fetched(custom):
    assert primitives(subgraph(custom, "inner"), X)["round"] == 0
    expected = {"inner": 4 * X, "result": np.round(4 * X) / 4}
    assert_close(subgraph(custom, ["inner", "result"])(X), expected)


def test_custom_derivatives_survive(custom):
    g = subgraph(custom, ["inner", "result", "after"])
    assert_close(grad_of(g, "after")(X), np.full(3, 14))
    assert_close(grad_of(g, "result")(X), np.full(3, 7))
    assert_close(grad_of(lambda x: g(SHAPE, feed={"before": x}), "after")(X), np.full(3, 14))
    in_scan = subgraph(lambda x: jax.lax.map(custom, x), ["inner", "after"])
    assert_close(grad_of(in_scan, "after")(STACK), np.full((4, 3), 14))


def test_cuts_that_would_break_a_custom_derivative_are_refused(custom):
    with pytest.raises(ValueError, match=r"feed 'inner'.*inside the custom_.*custom derivative"):
        subgraph(custom, "after")(X, feed={"inner": X})
    with pytest.raises(ValueError, match=r"differentiate 'inner'.*custom derivative"):
        grad_of(subgraph(custom, "inner"), "inner")(X)


def test_one_result_of_a_custom_derivative_keeps_its_rule():
    pair = jax.custom_vjp(block)
    pair.defvjp(lambda x: (block(x), None), lambda _, both: (3 * both[0] + 5 * both[1],))
    g = subgraph(lambda x: tag(pair(x)[1], "second"), "second")
    assert primitives(g, X)["exp"] == 0
    assert_close(grad_of(g, "second")(X), np.full(3, 5))


def per_device(x):
    mesh = jax.make_mesh((3,), ("i",), (AxisType.Auto,))
    return jax.shard_map(block, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(x)[0]


@pytest.mark.parametrize(
    ("inner", "cause"),
    [
        (lambda x: jax.lax.cond(x[0] < 9, block, lambda x: (x, x), x)[0], "only one branch"),
        (
            lambda x: jax.lax.while_loop(
                lambda c: c[0] < 1, lambda c: (c[0] + 1, *block(c[1])), (0, x, x)
            )[1],
            "number of steps",
        ),
        (per_device, "each device"),
    ],
    ids=["cond", "while", "shard_map"],
)
def test_other_control_flow_is_pruned_but_not_cut(inner, cause):
    def fn(x):
        return tag(inner(x), "y")

    assert primitives(subgraph(fn, "y"), X)["cos"] == 0
    assert_close(subgraph(fn, "y")(X)["y"], np.exp(np.sin(X)))
    with pytest.raises(ValueError, match=f"fetch 'h'.*cannot be cut: .*{cause}"):
        subgraph(fn, "h")(X)
    with pytest.raises(ValueError, match=f"feed 'h'.*cannot be cut: .*{cause}"):
        subgraph(fn, "y")(X, feed={"h": X})
