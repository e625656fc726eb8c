"""The table of primitives, against what the primitives themselves compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsparse.ir.dataflow import Dataflow
from jaxsparse.ir.load import load
from jaxsparse.ir.positions import NONE, labels_of, numbering
from jaxsparse.ir.primitives import flops_of

SHAPE = 4, 1, 6

MOVES = {
    "broadcast": lambda x: jnp.broadcast_to(x, (2, 4, 3, 6)),
    "concatenate": lambda x: jnp.concatenate([x[2:], jnp.full((3, 1, 6), NONE), x[:1]]),
    "dynamic slice": lambda x: lax.dynamic_slice(
        x, (3, 0, 1), (2, 1, 3), allow_negative_indices=False
    ),
    "pad": lambda x: lax.pad(x, NONE, [(1, 2, 1), (0, 1, 0), (-1, 2, 0)]),
    "reshape": lambda x: x.reshape(2, 12),
    "reshape without common factors": lambda x: x.reshape(3, 8),
    "reshape with an order": lambda x: lax.reshape(x, (3, 8), (2, 1, 0)),
    "reverse": lambda x: jnp.flip(x, (0, 2)),
    "split": lambda x: jnp.split(x, [0, 2], 2)[2],
    "squeeze": lambda x: x.squeeze(1),
    "stack": lambda x: jnp.stack([x, jnp.full(SHAPE, NONE), x], 2),
    "strided slice": lambda x: lax.slice(x, (1, 0, 1), (4, 1, 6), (1, 1, 2)),
    "tile": lambda x: jnp.tile(x, (2, 3, 1)),
    "transpose": lambda x: x.transpose(2, 0, 1),
    "unstack": lambda x: jnp.unstack(x, axis=2)[4],
}


@pytest.mark.parametrize("name", MOVES)
def test_labels_go_where_the_entries_do(name):
    program = load(jax.make_jaxpr(MOVES[name])(np.zeros(SHAPE, np.int32)))

    def rule(step, operands):
        assert step.preserves_values
        known = {k: labels for k, labels in enumerate(operands) if labels is not None}
        return [
            labels_of(step, known, k) if v.aval.size else None for k, v in enumerate(step.results)
        ]

    for axes in [(0,), (2,), (2, 0)]:
        labels = numbering(SHAPE, axes)
        found = Dataflow(program).forward({program.inputs[0]: labels}, rule)[program.outputs[0]]
        expected = jax.jit(MOVES[name])(np.broadcast_to(labels, SHAPE))
        np.testing.assert_array_equal(np.broadcast_to(found, expected.shape), expected)


@pytest.mark.parametrize(
    ("fn", "shapes", "multiplications"),
    [
        (lambda x, w: jnp.einsum("bti,bio->bto", x, w), [(2, 3, 5), (2, 5, 7)], 2 * 3 * 5 * 7),
        (lambda x, w: lax.ragged_dot(x, w, jnp.ones(4, int)), [(9, 5), (4, 5, 7)], 9 * 5 * 7),
        (
            lambda x, w: lax.conv_general_dilated(x, w, (2,), "VALID", feature_group_count=2),
            [(2, 10, 7), (6, 5, 3)],
            2 * 3 * 6 * 5 * 3,
        ),
        (
            lambda x, w: lax.conv_transpose(x, w, (2,), "SAME"),
            [(1, 4, 5), (2, 5, 7)],
            4 * 2 * 5 * 7,
        ),
    ],
)
def test_flops(fn, shapes, multiplications):
    program = load(jax.make_jaxpr(fn)(*(np.zeros(shape, "f") for shape in shapes)))
    assert sum(map(flops_of, program.walk())) == 2 * multiplications
