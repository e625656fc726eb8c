import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsparse.core.layout import Axes
from jaxsparse.ir.positions import source_axes
from jaxsparse.ir.trace import trace
from jaxsparse.ir.uses import ParameterUses


def usage(fn, shape, x_shape):
    w, x = (jax.ShapeDtypeStruct(s, jnp.float32) for s in (shape, x_shape))
    return ParameterUses(trace(lambda p, x: fn(p["w"], x), {"w": w}, x)).usages["w"]


def test_a_use_tells_the_product_the_operand_and_the_way_there():
    def fn(w, x):
        def layer(h, w):
            return (w.astype(jnp.bfloat16).reshape(2, 6) @ x.astype(jnp.bfloat16)).sum() + h, None

        return jax.lax.scan(layer, 0.0, w.transpose(1, 3, 0, 2))[0]

    (use,) = usage(fn, (2, 5, 3, 2), (6, 7)).uses
    assert (use.path, use.op.name, use.operand) == ("w", "dot_general", 0)
    assert [op.name for op in use.step.scopes] == ["scan"]
    assert [step.op.name for step in use.lineage.steps()] == [
        "transpose",
        "scan",
        "convert_element_type",
        "reshape",
    ]
    assert (use.weight.shape, use.activation.shape) == ((2, 6), (6, 7))
    assert tuple(map(source_axes, use.lineage.origin)) == ((3,), (0, 2))
    assert use.axes == Axes(stack=(1,), window=(), inputs=(0, 2), outputs=(3,))


def test_repeated_mixing_with_itself_leaves_one_use():
    def fn(w, x):
        for _ in range(100):
            w = w * jnp.tanh(w)
        return x @ w

    assert len(usage(fn, (3, 4), (2, 3)).uses) == 1


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (lambda w, x: w[x.astype(int)], "lookup"),
        (lambda w, x: x @ w[x.argmax()], "lookup"),
        (lambda w, x: (x + w) @ np.eye(3), "offset"),
        (lambda w, x: (x + w[None].repeat(2, 0)) @ x, "offset"),
        (lambda w, x: (x + w[np.arange(3)]) @ x, "lookup"),
        (lambda w, x: (x * w[0]) @ x, "offset"),
        (lambda w, x: x * w.sum(), "summary"),
        (lambda w, x: (x * w).sum(0), "lost"),
        (lambda w, x: x @ jnp.sort(w), "changed"),
    ],
)
def test_what_is_no_matrix_is_no_use(fn, kind):
    found = usage(fn, (3, 3), (3, 3))
    assert not found.uses
    assert [stop.kind for stop in found.stops] == [kind]


@st.composite
def shapes_of_72(draw):
    shape = [1] * draw(st.integers(2, 4))
    for prime in (2, 2, 2, 3, 3):
        shape[draw(st.integers(0, len(shape) - 1))] *= prime
    return tuple(shape)


@st.composite
def rearrangements(draw):
    shape = draw(shapes_of_72())
    return shape, tuple(draw(st.permutations(range(len(shape)))))


@settings(max_examples=150)
@given(shapes_of_72(), st.lists(rearrangements(), min_size=1, max_size=3))
def test_roles_through_any_reshapes_are_true_or_withheld(shape, steps):
    def rearrange(w):
        for new_shape, order in steps:
            w = w.reshape(new_shape).transpose(order)
        return w.reshape(w.shape[0], -1)

    # For each axis of the weight, its index at each place of the matrix.
    indices = [rearrange(index) for index in np.indices(shape)]
    rows = indices[0].shape[0]
    for use in usage(lambda w, x: x @ rearrange(w), shape, (5, rows)).uses:
        if use.axes is not None:
            assert all(shape[axis] == 1 for axis in use.axes.stack + use.axes.window)
            assert all(np.all(indices[axis] == indices[axis][:, :1]) for axis in use.axes.inputs)
            assert all(np.all(indices[axis] == indices[axis][:1]) for axis in use.axes.outputs)
