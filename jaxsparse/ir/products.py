"""What each axis of a parameter does in a matrix product or a convolution."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from jaxsparse.ir.axes import Origin, source_axes
from jaxsparse.ir.program import Op

PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})

Role = Literal["stack", "window", "inputs", "outputs"]


class Roles(NamedTuple):
    """A parameter's axes by what they do in one product. Each axis is in exactly one field."""

    stack: tuple[int, ...]
    window: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def operand_roles(op: Op, operand: int) -> list[Role]:
    """The role of each axis of a product's operand, taking that operand as the weight."""
    ndim = op.inputs[operand].ndim
    roles: list[Role]
    if op.name == "conv_general_dilated":
        numbers = op.params["dimension_numbers"]
        outputs, inputs, *_ = numbers.rhs_spec if operand else numbers.lhs_spec
        roles = ["window"] * ndim
        roles[inputs], roles[outputs] = "inputs", "outputs"
        return roles
    if op.name == "ragged_dot_general":
        ragged = op.params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        numbers, groups = op.params["dimension_numbers"], ()
    contracted, batch = numbers
    roles = ["outputs"] * ndim
    for axis in contracted[operand]:
        roles[axis] = "inputs"
    for axis in (*batch[operand], *(groups if operand else ())):
        roles[axis] = "stack"
    return roles


def is_matrix(op: Op, operand: int, origin: Origin) -> bool:
    """Whether the operand is the parameter's own matrix, rather than a scale or an offset of it."""
    roles = operand_roles(op, operand)
    repeated = any(
        role != "stack" and factors and all(factor.repeats for factor in factors)
        for role, factors in zip(roles, origin, strict=True)
    )
    return not repeated and any(
        role == "inputs" and source_axes(factors)
        for role, factors in zip(roles, origin, strict=True)
    )


def parameter_roles(op: Op, operand: int, origin: Origin, shape: Sequence[int]) -> Roles | None:
    """The roles of the parameter's own axes, or None if one axis is split between two roles."""
    found: dict[int, set[Role]] = {}
    for role, factors in zip(operand_roles(op, operand), origin, strict=True):
        for axis in source_axes(factors):
            found.setdefault(axis, set()).add(role)
    for axis in _ensemble_axes(op, operand, origin):
        found[axis] = {"stack"}
    for roles in found.values():
        if roles == {"stack", "outputs"}:  # Groups of outputs, as in a grouped convolution.
            roles.remove("stack")
    if any(len(roles) > 1 for roles in found.values()):
        return None

    # An axis that never arrives was indexed or scanned over, or had length 1 and was squeezed.
    missing = [axis for axis in range(len(shape)) if axis not in found]
    squeezed = [axis for axis in missing if shape[axis] == 1]
    if squeezed and {"outputs"} not in found.values():
        found[squeezed[-1]] = {"outputs"}
    for axis in missing:
        found.setdefault(axis, {"stack"})

    def having(role: Role) -> tuple[int, ...]:
        return tuple(axis for axis, roles in found.items() if role in roles)

    stack, window, outputs = sorted(having("stack")), sorted(having("window")), having("outputs")
    return Roles(tuple(stack), tuple(window), having("inputs"), outputs)


def _ensemble_axes(op: Op, operand: int, origin: Origin) -> tuple[int, ...]:
    """`vmap` makes several convolutions into one, merging the mapped axis into its groups."""
    if op.name != "conv_general_dilated" or operand != 1:
        return ()
    groups = op.params["feature_group_count"]
    factors = origin[op.params["dimension_numbers"].rhs_spec[0]]
    for count, factor in enumerate(factors):
        if groups % factor.size or count == len(factors) - 1:
            others = source_axes(factors[count:])
            return tuple(axis for axis in source_axes(factors[:count]) if axis not in others)
        groups //= factor.size
    return ()
