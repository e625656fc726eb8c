"""Following each parameter through a program, to the products and lookups that use it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxsparse.core.layout import Axes
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.positions import (
    Factor,
    Origin,
    blend,
    keeps_positions,
    labels_of,
    move_origin,
    own_origin,
    source_axes,
)
from jaxsparse.ir.primitives import SUMS, matrix_axes
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Traced

_JOINS = ("concatenate", "stack")


class Stop(NamedTuple):
    """A place where a parameter is used other than as a matrix.

    Attributes:
        kind: `"lookup"`: rows are gathered from it. `"offset"`: it is added to activations, or
            scales them as a vector. `"summary"`: it is reduced or compared. `"lost"`: it meets
            activations in some other way. `"changed"`: an unknown operation transforms it.
        op: The operation.
    """

    kind: Literal["lookup", "offset", "summary", "lost", "changed"]
    op: Op


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Lineage:
    """How a value comes from a parameter, still entry for entry.

    Attributes:
        step: The step that computes the value; None for the parameter itself.
        parents: The lineage of each operand of that step that has one, by position.
        stop: One that it has passed, and that would be misread if a product came next:
            `w[:, order]` looks like a lookup, and `w + noise` like an offset.
    """

    path: str
    value: Value
    origin: Origin
    step: Step | None = None
    parents: Mapping[int, Lineage] = dataclasses.field(default_factory=dict)
    stop: Stop | None = None

    def history(self) -> list[Lineage]:
        """This one and all before it in execution order, starting with the parameter's own."""
        found, unvisited = {self}, [self]
        while unvisited:
            fresh = set(unvisited.pop().parents.values()) - found
            found |= fresh
            unvisited += fresh
        return sorted(found, key=lambda each: each.step.number if each.step else -1)

    def steps(self) -> list[Step]:
        """The steps from the parameter to the value."""
        return list(dict.fromkeys(each.step for each in self.history() if each.step))

    def labels_from(self, known: Mapping[Lineage, np.ndarray]) -> np.ndarray | None:
        """The value's labels, given those of its parents. None if they cannot be followed."""
        assert self.step is not None
        operands = {position: known[parent] for position, parent in self.parents.items()}
        return labels_of(self.step, operands, self.step.results.index(self.value))

    def labels(self, own: np.ndarray) -> np.ndarray | None:
        """Where labels on the parameter end up, with a leading axis for each scan entered."""
        first, *later = self.history()
        known = {first: own}
        for lineage in later:
            if (labels := lineage.labels_from(known)) is None:
                return None
            known[lineage] = labels
        return known[self]


@dataclasses.dataclass(frozen=True, eq=False)
class Use:
    """A parameter as the matrix of one product or convolution.

    Attributes:
        step: The product.
        operand: Which of its operands the parameter became, 0 or 1.
        lineage: How the parameter got here.
        axes: The parameter's own axes as stack, window, inputs and outputs; None if a reshape
            split one of them between two roles.
        meets_data: Whether the other operand is an activation.
        meets_weight: Whether the other operand is a parameter's matrix too.
    """

    step: Step
    operand: int
    lineage: Lineage
    axes: Axes | None
    meets_data: bool
    meets_weight: bool

    @property
    def path(self) -> str:
        return self.lineage.path

    @property
    def op(self) -> Op:
        return self.step.op

    @property
    def weight(self) -> Value:
        """The operand that the parameter became."""
        return self.op.inputs[self.operand]

    @property
    def activation(self) -> Value:
        """The other operand: the layer's input."""
        return self.op.inputs[1 - self.operand]


@dataclasses.dataclass(frozen=True)
class Usage:
    """All that a program does with one parameter, in execution order."""

    uses: list[Use] = dataclasses.field(default_factory=list)
    stops: list[Stop] = dataclasses.field(default_factory=list)


class ParameterUses:
    """What a program does with its floating parameters, found in one pass.

    Args:
        traced: The model.
        flow: Its steps, if they are already computed.
        min_ndim: The least rank of the parameters to follow.

    Attributes:
        params: The parameters that are followed.
        data: The activations: values that depend on the arguments or on a loop's state.
        usages: The usage of each parameter, by path.
        lineages: For each value that is made of parameters' entries, how.
    """

    def __init__(self, traced: Traced, flow: Dataflow | None = None, min_ndim: int = 2) -> None:
        self.flow = flow or Dataflow(traced.program)
        self.data = self.flow.activations(traced.args)
        self.params = {
            p: v for p, v in traced.params.items() if v.ndim >= min_ndim and v.is_inexact
        }
        self.usages = {path: Usage() for path in self.params}
        own = {v: [Lineage(path, v, own_origin(v.shape))] for path, v in self.params.items()}
        self.lineages = self.flow.forward(own, self._rule)

    def why_not_followed(self, path: str) -> str | None:
        """Where a parameter's entries go out of sight on the way to a product, if they do."""
        usage = self.usages.get(path, Usage())
        for kind, op in usage.stops:
            if kind == "lost" or (kind == "changed" and not any(u.meets_data for u in usage.uses)):
                return f"cannot be followed through the {op.name} at {op.source}"
        return None

    def why_no_axes(self, path: str) -> str | None:
        """The same, or the product in which its inputs and outputs are no longer apart."""
        uses = self.usages.get(path, Usage()).uses
        lines = (use.op.source for use in uses if use.meets_data and use.axes is None)
        mixed = (f"has an axis in two roles in the product at {line}" for line in lines)
        return self.why_not_followed(path) or next(mixed, None)

    def filling_step(self, use: Use) -> Step | None:
        """The step, if any, at which the parameter's own zeros become something else.

        That is a function such as `exp`, or adding a statistic of the parameter, as standardising
        does. A sum with anything else, such as a low-rank update, leaves it a term of its own.
        """
        for lineage in use.lineage.history():
            if (step := lineage.step) is None or step.kind != "elementwise":
                continue
            if len(step.operands) == 1 and step.signature.zero_if == "never":
                return step
            terms = [v for k, v in enumerate(step.operands) if k not in lineage.parents]
            if step.op.name in SUMS and self.params[use.path] in self.flow.ancestors(terms):
                return step
        return None

    def _rule(self, step: Step, operands: list[list[Lineage] | None]) -> list[list[Lineage] | None]:
        lineages = [each or [] for each in operands]
        if step.kind == "product":
            self._product(step, lineages)
            return []
        return [self._result(step, lineages, result) or None for result in range(len(step.results))]

    def _result(self, step: Step, operands: list[list[Lineage]], result: int) -> list[Lineage]:
        value = step.results[result]
        parts: dict[tuple[str, Stop | None], dict[int, tuple[Lineage, Origin]]] = {}
        for position in () if 0 in value.shape else step.sources(result):
            for lineage in operands[position]:
                origin = None
                if _passes_entries(step, position, result):
                    origin = move_origin(step, position, lineage.origin, result)
                stop = _stop(step, position, result, lineage, origin, self.data)
                if stop is not None and lineage.stop is None:
                    self.usages[lineage.path].stops.append(stop)
                if origin is not None and (
                    not stop or self._may_be_a_matrix(stop, lineage, origin)
                ):
                    key = lineage.path, lineage.stop or stop
                    parts.setdefault(key, {})[position] = lineage, origin
        return [
            Lineage(
                path,
                value,
                _united([origin for _, origin in own.values()], step, self.params[path].shape),
                step,
                {position: parent for position, (parent, _) in own.items()},
                stop,
            )
            for (path, stop), own in parts.items()
        ]

    def _may_be_a_matrix(self, stop: Stop, lineage: Lineage, origin: Origin) -> bool:
        """Whether what comes out of the stop could still serve as a layer's weight."""
        if stop.kind == "offset" and lineage.stop is None:
            return _long_axes(origin) >= 2 and not any(f.repeats for axis in origin for f in axis)
        return stop.kind in ("lookup", "changed") and _selects(stop.op, self.data)

    def _product(self, step: Step, operands: list[list[Lineage]]) -> None:
        op = step.op
        matrices: tuple[list[Lineage], list[Lineage]] = [], []
        for side in (0, 1):
            for lineage in operands[side]:
                stops = self.usages[lineage.path].stops
                if lineage.stop is not None:
                    if op.inputs[1 - side] in self.data and lineage.stop in stops:
                        stops[stops.index(lineage.stop)] = Stop("lost", lineage.stop.op)
                elif stop := _other_than_matrix(op, side, lineage):
                    stops.append(stop)
                else:
                    matrices[side].append(lineage)
        for side in (0, 1):
            meets = op.inputs[1 - side] in self.data, bool(matrices[1 - side])
            for lineage in matrices[side]:
                axes = _parameter_axes(op, side, lineage.origin, self.params[lineage.path].shape)
                self.usages[lineage.path].uses.append(Use(step, side, lineage, axes, *meets))


def _passes_entries(step: Step, position: int, result: int) -> bool:
    """Whether each entry of a result comes from one entry of this operand."""
    if step.is_loop_state or step.results[result].dtype == bool:
        return False
    if step.kind == "elementwise":
        return step.operands[position].ndim in (0, step.results[result].ndim)
    if keeps_positions(step, position, result):
        return True
    factors = step.signature.factors  # The other operands are indices.
    is_listable = step.signature.known and is_known(*step.results[result].shape)
    return step.kind == "move" and is_listable and (factors is None or position in factors)


def _united(origins: Sequence[Origin], step: Step, shape: Sequence[int]) -> Origin:
    """The origin of a value that several parts of one parameter go into."""
    if len(origins) == 1:
        return origins[0]
    united = []
    for size, *each in zip(step.results[0].shape, *origins, strict=True):
        longest = max(each, key=lambda factors: len(source_axes(factors)))
        agree = all(factors == longest for factors in each)
        united.append(longest if agree else (blend(sum(each, longest), size),))
    if step.op.name in _JOINS:  # Slices that were indexed one by one get their axis back.
        present = source_axes(sum(united, ()))
        place = step.op.params.get("dimension", step.op.params.get("axis"))
        size = step.results[0].shape[place]
        missing = [k for k, length in enumerate(shape) if k not in present and length == size]
        if missing and not source_axes(united[place]):
            united[place] = (Factor((missing[-1],), size),)
    return tuple(united)


def _long_axes(origin: Origin) -> int:
    return len(source_axes(f for factors in origin for f in factors if f.size != 1))


def _stop(
    step: Step,
    position: int,
    result: int,
    lineage: Lineage,
    origin: Origin | None,
    data: Collection[Value],
) -> Stop | None:
    """Why the parameter is followed no further than this step, if it is not."""
    op = step.op
    if step.crossing:
        return None if origin is not None else Stop("lost", op)
    if step.kind == "reduction" or (step.kind != "other" and step.results[result].dtype == bool):
        return Stop("summary", op)
    # Indices and conditions choose among a parameter's entries without mixing anything in.
    chooses = op.name in ("gather", "dynamic_slice")
    others = [k for k in step.sources(result) if k != position and (op.name, k) != ("select_n", 0)]
    meets_data = any(step.operands[k] in data for k in others)
    if origin is None:
        return Stop("lost" if meets_data and not chooses else "changed", op)
    if (op.name == "gather" or (chooses and meets_data)) and _long_axes(origin) < 2:
        return Stop("lookup", op)
    if _selects(op, data):  # Unlike experts that the data chooses, the axis may be any.
        return Stop("changed", op)
    return _entrywise_stop(op, lineage) if meets_data and not chooses else None


def _selects(op: Op, data: Collection[Value]) -> bool:
    """Whether it takes several fixed positions along an axis, as `w[:, order]` does."""
    if op.name != "gather" or op.inputs[1] in data:
        return False
    several = math.prod(op.inputs[1].shape[:-1]) != 1
    return several and bool(op.params["dimension_numbers"].collapsed_slice_dims)


def _entrywise_stop(op: Op, lineage: Lineage) -> Stop:
    # A matrix that multiplies activations entry by entry may be a product written out by hand.
    is_offset = op.name in SUMS or op.name in _JOINS or _long_axes(lineage.origin) < 2
    return Stop("offset" if is_offset else "lost", op)


def _other_than_matrix(op: Op, operand: int, lineage: Lineage) -> Stop | None:
    """Why a product's operand is not the parameter's own matrix, but a scale of it, say."""
    stack, _, inputs, _ = matrix_axes(op, operand)
    own = (factors for axis, factors in enumerate(lineage.origin) if axis not in stack)
    summed = [factor for axis in inputs for factor in lineage.origin[axis]]
    if any(factors and all(factor.repeats for factor in factors) for factors in own):
        return _entrywise_stop(op, lineage)
    if source_axes(summed):
        return None
    return Stop("lost", op) if any(f.size != 1 for f in summed) else _entrywise_stop(op, lineage)


def _parameter_axes(op: Op, operand: int, origin: Origin, shape: Sequence[int]) -> Axes | None:
    """The roles of the parameter's own axes, or None if one axis is split between two roles."""
    groups = matrix_axes(op, operand)._asdict()
    role_of = {axis: role for role, axes in groups.items() for axis in axes}
    found: dict[int, set[str]] = {}
    for place, factors in enumerate(origin):
        for axis in source_axes(factors):
            found.setdefault(axis, set()).add(role_of[place])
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
    stack, window, inputs, outputs = (
        tuple(axis for axis, roles in found.items() if role in roles) for role in Axes._fields
    )
    return Axes(tuple(sorted(stack)), tuple(sorted(window)), inputs, outputs)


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
