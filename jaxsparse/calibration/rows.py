"""Reading the input of a matmul or a convolution as a matrix, with a row for each token."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.layout import extent, other_axes
from jaxsparse.ir.program import Op, Value

_CONVOLUTION_SETTINGS = ("window_strides", "padding", "lhs_dilation", "rhs_dilation")


@dataclasses.dataclass(frozen=True)
class DotRows:
    """Reads the operand of a matmul as `(groups, tokens, inputs)`."""

    batch: tuple[int, ...]
    features: tuple[int, ...]

    def __call__(self, x: jax.Array) -> jax.Array:
        tokens = other_axes(x.ndim, self.batch + self.features)
        shape = [extent(x.shape, axes) for axes in (self.batch, tokens, self.features)]
        return x.transpose(self.batch + tokens + self.features).reshape(shape)


@dataclasses.dataclass(frozen=True)
class PatchRows:
    """Reads the operand of a convolution as `(groups, positions, window × inputs)`."""

    numbers: lax.ConvDimensionNumbers
    window: tuple[int, ...]
    groups: int
    settings: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, op: Op) -> "PatchRows":
        numbers = op.params["dimension_numbers"]
        window = tuple(op.inputs[1].shape[axis] for axis in numbers.rhs_spec[2:])
        settings = tuple((name, op.params[name]) for name in _CONVOLUTION_SETTINGS)
        return cls(numbers, window, op.params["feature_group_count"], settings)

    @property
    def features(self) -> tuple[int, ...]:
        return (self.numbers.lhs_spec[1],)

    def __call__(self, x: jax.Array) -> jax.Array:
        patches = lax.conv_general_dilated_patches(
            x, self.window, dimension_numbers=self.numbers, **dict(self.settings)
        )
        channels = x.shape[self.numbers.lhs_spec[1]] // self.groups
        patches = jnp.moveaxis(patches, self.numbers.out_spec[1], -1)
        patches = patches.reshape(-1, self.groups, channels, math.prod(self.window))
        return patches.transpose(1, 0, 3, 2).reshape(self.groups, len(patches), -1)


@dataclasses.dataclass(frozen=True)
class Routing:
    """Sends each token to one of several experts, whose statistics are kept apart.

    Attributes:
        experts: How many there are.
        picks: For indices that choose the experts: which of them, flattened, serve each group of
            the matmul. None for the group sizes of a ragged matmul.
    """

    experts: int
    picks: tuple[tuple[int, ...], ...] | None = None

    def __call__(self, route: jax.Array, groups: int, tokens: int) -> jax.Array:
        """The experts of each row, as `(groups, tokens, choices)`."""
        if self.picks is None:
            group_ends = jnp.cumsum(route)
            experts = jnp.sum(jnp.arange(tokens)[:, None] >= group_ends[None], axis=1)
            return experts[None, :, None]
        chosen = route.ravel()[np.array(self.picks)]
        return jnp.broadcast_to(chosen[:, None], (groups, tokens, chosen.shape[1]))


@dataclasses.dataclass(frozen=True)
class RowReader:
    """Turns the arrays of a layer input into rows. Those with equal readers share compiled code.

    Attributes:
        rows: What to do with one activation.
        loops: The number of leading axes that loops around the matmul have added.
        routing: How tokens reach experts, if the program decides that as it runs.
        residual_tokens: The residual stream's axes of tokens, the slowest first.
        residual_outputs: Its axes of outputs.
    """

    rows: DotRows | PatchRows
    loops: int = 0
    routing: Routing | None = None
    residual_tokens: tuple[int, ...] = ()
    residual_outputs: tuple[int, ...] = ()

    @property
    def features(self) -> tuple[int, ...]:
        """The axes of the activation that the matmul sums over."""
        return tuple(self.loops + axis for axis in self.rows.features)

    def read(self, x: jax.Array) -> jax.Array:
        """`(groups, tokens, inputs)`, with the tokens of one step of the loops after another."""
        by_step = jax.vmap(self.rows, out_axes=1)(self.steps(x))
        return lax.collapse(by_step, 1, 3)

    def steps(self, x: jax.Array) -> jax.Array:
        """The array with one leading axis for all the loops."""
        return x.reshape(math.prod(x.shape[: self.loops]), *x.shape[self.loops :])

    def read_residual(self, x: jax.Array) -> jax.Array:
        """`(1, tokens, outputs)`."""
        outputs = extent(x.shape, self.residual_outputs)
        return x.transpose(self.residual_tokens + self.residual_outputs).reshape(1, -1, outputs)


@dataclasses.dataclass(frozen=True, eq=False)
class LayerInput:
    """The input of one or more matmuls, among the values of the outermost program.

    Attributes:
        reader: How to read it.
        activation: The input, with a leading axis for each scan that it was brought out of.
        operand: The value that the matmul itself reads.
        route: What the reader's routing reads.
        residual: What the matmul's result is added to, if that is all that becomes of it.
        residual_scale: The number that the result is multiplied by on its way there.
        comparable: Whether its rows are the same tokens in the dense model and the pruned one.
    """

    reader: RowReader
    activation: Value
    operand: Value
    route: Value | None = None
    residual: Value | None = None
    residual_scale: float = 1.0
    comparable: bool = True

    @property
    def values(self) -> list[Value]:
        """All that is read to measure it."""
        candidates = self.activation, self.route, self.residual
        return [value for value in candidates if value is not None]
