"""Signatures, axes and FLOPs of matmuls and convolutions."""

import math

from jaxsparse.core.layout import Axes, extent, other_axes
from jaxsparse.ir.primitives.common import resampled
from jaxsparse.ir.program import Op
from jaxsparse.ir.signature import (
    Index,
    IndexKind,
    Link,
    Signature,
    Subscripts,
    fixed,
    free,
    is_known,
    nested,
    plain,
)


def dot_axes(op: Op, operand: int) -> Axes:
    """An operand's batch or expert axes, its summed ones, and the rest."""
    ragged = op.params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else op.params["dimension_numbers"]
    experts = ragged.rhs_group_dimensions if ragged and operand == 1 else ()
    stack = (*batch[operand], *experts)
    inputs = tuple(summed[operand])
    return Axes(stack, (), inputs, other_axes(op.inputs[operand].ndim, stack + inputs))


def dot_flops(op: Op) -> int:
    """Each entry of the left operand meets each free position of the right one."""
    outputs = extent(op.inputs[1].shape, dot_axes(op, 1).outputs)
    return 2 * math.prod(op.inputs[0].shape) * outputs


def dot(op: Op) -> Signature:
    """`bti,bio->bto`, with any number of axes for each letter."""
    left = dot_axes(op, 0)
    right = dot_axes(op, 1)
    lhs = list(free(op.inputs[0].shape))
    rhs = list(free(op.inputs[1].shape))
    for a, b in zip(left.inputs, right.inputs, strict=True):
        lhs[a] = rhs[b] = plain(op.inputs[0].shape[a], IndexKind.SUMMED)
    for a, b in zip(left.stack, right.stack, strict=False):
        rhs[b] = lhs[a]
    result = [lhs[k] for k in left.stack + left.outputs]
    result += [rhs[k] for k in right.outputs]
    return Signature((tuple(lhs), tuple(rhs)), (tuple(result),), "any")


def ragged_dot(op: Op) -> Signature | None:
    """Runs of tokens, each multiplied by its own expert. Neither can change places."""
    left = dot_axes(op, 0)
    ragged_axis = op.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]
    if ragged_axis not in left.outputs:  # As in a backward pass.
        return None
    signature = dot(op)
    lhs, rhs = signature.operands
    tokens = [lhs[k] for k in left.stack + left.outputs]
    experts = [rhs[k] for k in dot_axes(op, 1).stack]
    pinned = {axis: plain(axis.indices[0].size, IndexKind.FIXED) for axis in tokens + experts}

    def pin(axes: Subscripts) -> Subscripts:
        return tuple(pinned.get(axis, axis) for axis in axes)

    operands = (pin(lhs), pin(rhs), fixed(op.inputs[2].shape))
    return Signature(operands, (pin(signature.results[0]),), "any", [0, 1])


def convolution_axes(op: Op, operand: int) -> Axes:
    """An operand's axes by role, taking it as the kernel."""
    outputs, inputs, *window = op.params["dimension_numbers"][operand]
    return Axes((), tuple(window), (inputs,), (outputs,))


def convolution_flops(op: Op) -> int:
    """A transposed convolution does not multiply the zeros that it puts between its inputs."""
    _, window, inputs, _ = convolution_axes(op, 1)
    multiplications = math.prod(op.outputs[0].shape) * extent(op.inputs[1].shape, window + inputs)
    return 2 * multiplications // math.prod(op.params["lhs_dilation"])


def convolution(op: Op) -> Signature | None:
    """The features are `(group, channel)`, and the spatial axes are fixed."""
    groups = op.params["feature_group_count"]
    kernel = op.inputs[1].shape
    if op.params["batch_group_count"] != 1 or not is_known(groups, *kernel):
        return None
    lhs_spec, rhs_spec, out_spec = op.params["dimension_numbers"]
    group = [Index(groups)] if groups > 1 else []
    read = Index(kernel[rhs_spec[1]], IndexKind.SUMMED)
    written = Index(kernel[rhs_spec[0]] // groups)
    lhs, rhs, result = (list(fixed(value.shape)) for value in op.inputs + op.outputs)
    lhs[lhs_spec[0]] = result[out_spec[0]] = plain(op.inputs[0].shape[lhs_spec[0]])
    lhs[lhs_spec[1]] = nested(*group, read)
    rhs[rhs_spec[1]] = nested(read)
    rhs[rhs_spec[0]] = result[out_spec[1]] = nested(*group, written)

    def links(operand: int, _: int) -> list[Link]:
        if operand == 1:
            return []
        spatial = []
        for old, new in zip(lhs_spec[2:], out_spec[2:], strict=True):
            take = resampled(op.inputs[0].shape[old], op.outputs[0].shape[new])
            spatial.append(Link(lhs[old].indices, result[new].indices, take))
        return spatial

    return Signature(
        (tuple(lhs), tuple(rhs)),
        (tuple(result),),
        "any",
        resize=lambda size: {"feature_group_count": size(group[0]) if group else 1},
        links=links,
    )
