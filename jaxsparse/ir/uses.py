"""Following each parameter through a program, to the matmuls and lookups that use it."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import jax
import numpy as np

from jaxsparse.core.layout import Axes
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.lineage import Lineage, Stop
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.positions import (
    Factor,
    Origin,
    blend,
    keeps_positions,
    move_origin,
    own_origin,
    source_axes,
)
from jaxsparse.ir.primitives import INDEXING, JOINS, SUMS, matrix_axes
from jaxsparse.ir.program import Op, Value
from jaxsparse.ir.signature import is_known
from jaxsparse.ir.trace import Traced


@dataclasses.dataclass(frozen=True)
class Usage:
    """All that a program does with one parameter, in execution order."""

    uses: list[LinearLayer] = dataclasses.field(default_factory=list)
    stops: list[Stop] = dataclasses.field(default_factory=list)


class ParameterUses:
    """What a program does with its floating parameters, found in one pass.

    Args:
        traced: The model.
        flow: Its steps, if they are already computed.
        min_ndim: The least rank of the parameters to follow.

    Attributes:
        params: The parameters that are followed.
        activations: The values that depend on the arguments or on a loop's state.
        layers: The linear layers of all the parameters, in execution order.
        usages: The usage of each parameter, by path.
        lineages: For each value that is made of parameters' entries, how.
    """

    def __init__(self, traced: Traced, flow: Dataflow | None = None, min_ndim: int = 2) -> None:
        self.flow = flow or Dataflow(traced.program)
        self.activations = self.flow.activations(traced.args)
        self.params: dict[str, Value] = {}
        own = {}
        for path, value in traced.params.items():
            if value.ndim >= min_ndim and value.is_inexact:
                self.params[path] = value
                own[value] = [Lineage(path, value, own_origin(value.shape))]
        self.layers: list[LinearLayer] = []
        self.usages = {path: Usage() for path in self.params}
        self.lineages = self.flow.forward(own, self._rule)

    def layers_of(self, path: str) -> list[LinearLayer]:
        """The linear layers of a parameter. One that is not followed has none."""
        return self.usages.get(path, Usage()).uses

    def why_not_followed(self, path: str) -> str | None:
        """Where a parameter's entries go out of sight on the way to a matmul, if they do."""
        usage = self.usages.get(path, Usage())
        has_layer = any(layer.has_activation_operand for layer in usage.uses)
        for kind, op in usage.stops:
            if kind == "lost" or (kind == "changed" and not has_layer):
                return f"cannot be followed through the {op.name} at {op.source}"
        return None

    def why_no_axes(self, path: str) -> str | None:
        """The same, or the matmul in which its inputs and outputs are no longer apart."""
        reason = self.why_not_followed(path)
        if reason is not None:
            return reason
        for layer in self.layers_of(path):
            if layer.has_activation_operand and layer.axes is None:
                return f"has an axis in two roles in the matmul at {layer.op.source}"
        return None

    def filling_step(self, layer: LinearLayer) -> Step | None:
        """The step, if any, at which the parameter's own zeros become something else.

        That is a function such as `exp(w)` or `w + 1`, or adding a statistic of the parameter, as
        standardising does. A sum with another array, such as a low-rank update, leaves it a term
        of its own.
        """
        for lineage in layer.lineage.history():
            step = lineage.step
            if step is None or step.kind != "elementwise":
                continue
            if len(step.operands) == 1 and step.signature.zero_if == "never":
                return step
            if _fills_with_numbers(step, lineage.parents):
                return step
            terms = [v for k, v in enumerate(step.operands) if k not in lineage.parents]
            if step.op.name in SUMS and self.params[layer.path] in self.flow.ancestors(terms):
                return step
        return None

    def _rule(self, step: Step, operands: list[list[Lineage] | None]) -> list[list[Lineage] | None]:
        lineages = [each or [] for each in operands]
        if step.kind == "matmul":
            self._add_layers(step, lineages)
            return []
        return [self._result(step, lineages, result) or None for result in range(len(step.results))]

    def _result(self, step: Step, operands: list[list[Lineage]], result: int) -> list[Lineage]:
        """The lineages of one result: one for each parameter, whichever operands hold it."""
        value = step.results[result]
        if 0 in value.shape:
            return []
        parents: dict[tuple[str, Stop | None], dict[int, Lineage]] = collections.defaultdict(dict)
        origins: dict[tuple[str, Stop | None], dict[int, Origin]] = collections.defaultdict(dict)
        for position in step.sources(result):
            for lineage in operands[position]:
                origin = None
                if _passes_entries(step, position, result):
                    origin = move_origin(step, position, lineage.origin, result)
                stop = _stop(step, position, result, lineage, origin, self.activations)
                if stop is not None and lineage.stop is None:
                    self.usages[lineage.path].stops.append(stop)
                if origin is None:
                    continue
                if stop is None or self._may_be_a_matrix(stop, lineage, origin):
                    key = (lineage.path, lineage.stop or stop)
                    parents[key][position] = lineage
                    origins[key][position] = origin

        lineages = []
        for (path, stop), own in parents.items():
            origin = _united(list(origins[path, stop].values()), step, self.params[path].shape)
            lineages.append(Lineage(path, value, origin, step, own, stop))
        return lineages

    def _may_be_a_matrix(self, stop: Stop, lineage: Lineage, origin: Origin) -> bool:
        """Whether what comes out of the stop could still serve as a layer's weight."""
        if stop.kind == "offset" and lineage.stop is None:
            is_broadcast = any(factor.repeats for factor in _all_factors(origin))
            return _long_axes(origin) >= 2 and not is_broadcast
        return stop.kind in ("lookup", "changed") and _selects(stop.op, self.activations)

    def _add_layers(self, step: Step, operands: list[list[Lineage]]) -> None:
        matrices = [self._matrices(step.op, side, operands[side]) for side in (0, 1)]
        for side in (0, 1):
            for lineage in matrices[side]:
                shape = self.params[lineage.path].shape
                layer = LinearLayer(
                    step,
                    side,
                    lineage,
                    _parameter_axes(step.op, side, lineage.origin, shape),
                    has_activation_operand=step.operands[1 - side] in self.activations,
                    has_weight_operand=bool(matrices[1 - side]),
                )
                self.layers.append(layer)
                self.usages[lineage.path].uses.append(layer)

    def _matrices(self, op: Op, side: int, lineages: list[Lineage]) -> list[Lineage]:
        """The parameters whose matrix an operand of a matmul is. The others stop here."""
        matrices = []
        for lineage in lineages:
            stops = self.usages[lineage.path].stops
            if lineage.stop is not None:
                if op.inputs[1 - side] in self.activations and lineage.stop in stops:
                    stops[stops.index(lineage.stop)] = Stop("lost", lineage.stop.op)
                continue
            stop = _other_than_matrix(op, side, lineage)
            if stop is None:
                matrices.append(lineage)
            else:
                stops.append(stop)
        return matrices


def _fills_with_numbers(step: Step, positions: Collection[int]) -> bool:
    """Whether zeros at these operands give something else, if the others are known numbers."""
    numbers = []
    for position, value in enumerate(step.operands):
        if position in positions:
            numbers.append(np.zeros((), value.dtype))
        elif value.ndim == 0 and value.known_array is not None:
            numbers.append(value.known_array.astype(value.dtype))
        else:
            return False
    if len(numbers) == len(positions):
        return False
    with jax.ensure_compile_time_eval():
        return bool(step.op.bind(*numbers)[0] != 0)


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
        if all(factors == longest for factors in each):
            united.append(longest)
        else:
            united.append((blend(_all_factors([longest, *each]), size),))
    if step.op.name in JOINS:  # Slices that were indexed one by one get their axis back.
        present = source_axes(_all_factors(united))
        place = step.op.params.get("dimension", step.op.params.get("axis"))
        size = step.results[0].shape[place]
        missing = [k for k, length in enumerate(shape) if k not in present and length == size]
        if missing and not source_axes(united[place]):
            united[place] = (Factor((missing[-1],), size),)
    return tuple(united)


def _all_factors(axes: Sequence[tuple[Factor, ...]]) -> tuple[Factor, ...]:
    return sum(axes, ())


def _long_axes(origin: Origin) -> int:
    """How many of the parameter's axes a value still runs along."""
    return len(source_axes(factor for factor in _all_factors(origin) if factor.size != 1))


def _stop(
    step: Step,
    position: int,
    result: int,
    lineage: Lineage,
    origin: Origin | None,
    activations: Collection[Value],
) -> Stop | None:
    """Why the parameter is followed no further than this step, if it is not."""
    op = step.op
    if step.crossing:
        return Stop("lost", op) if origin is None else None
    is_comparison = step.kind != "other" and step.results[result].dtype == bool
    if step.kind == "reduction" or is_comparison:
        return Stop("summary", op)

    # Indices and conditions choose among a parameter's entries without mixing anything in.
    others = [k for k in step.sources(result) if k != position and (op.name, k) != ("select_n", 0)]
    reads_activation = any(step.operands[k] in activations for k in others)
    mixes_activation = reads_activation and op.name not in INDEXING
    if origin is None:
        return Stop("lost" if mixes_activation else "changed", op)
    looks_up = op.name == "gather" or (op.name in INDEXING and reads_activation)
    if looks_up and _long_axes(origin) < 2:
        return Stop("lookup", op)
    if _selects(op, activations):  # Unlike experts that the data chooses, the axis may be any.
        return Stop("changed", op)
    return _entrywise_stop(op, lineage) if mixes_activation else None


def _selects(op: Op, activations: Collection[Value]) -> bool:
    """Whether it takes several fixed positions along an axis, as `w[:, order]` does."""
    if op.name != "gather" or op.inputs[1] in activations:
        return False
    takes_several = math.prod(op.inputs[1].shape[:-1]) != 1
    return takes_several and bool(op.params["dimension_numbers"].collapsed_slice_dims)


def _entrywise_stop(op: Op, lineage: Lineage) -> Stop:
    # A matrix that multiplies activations entry by entry may be a matmul written out by hand.
    is_offset = op.name in SUMS or op.name in JOINS or _long_axes(lineage.origin) < 2
    return Stop("offset" if is_offset else "lost", op)


def _other_than_matrix(op: Op, operand: int, lineage: Lineage) -> Stop | None:
    """Why a matmul's operand is not the parameter's own matrix, but a scale of it, say."""
    axes = matrix_axes(op, operand)
    for axis, factors in enumerate(lineage.origin):
        is_broadcast = bool(factors) and all(factor.repeats for factor in factors)
        if is_broadcast and axis not in axes.stack:
            return _entrywise_stop(op, lineage)
    summed = _all_factors([lineage.origin[axis] for axis in axes.inputs])
    if source_axes(summed):
        return None
    if any(factor.size != 1 for factor in summed):
        return Stop("lost", op)
    return _entrywise_stop(op, lineage)


def _parameter_axes(op: Op, operand: int, origin: Origin, shape: Sequence[int]) -> Axes | None:
    """The roles of the parameter's own axes, or None if one axis is split between two roles."""
    role_of_place = {}
    for role, places in matrix_axes(op, operand)._asdict().items():
        role_of_place.update(dict.fromkeys(places, role))
    found: dict[int, set[str]] = {}
    for place, factors in enumerate(origin):
        for axis in source_axes(factors):
            found.setdefault(axis, set()).add(role_of_place[place])
    for axis in _ensemble_axes(op, operand, origin):
        found[axis] = {"stack"}

    role_of = {}
    for axis, roles in found.items():
        if roles == {"stack", "outputs"}:  # Groups of outputs, as in a grouped convolution.
            role_of[axis] = "outputs"
        elif len(roles) == 1:
            role_of[axis] = roles.pop()
        else:
            return None

    # An axis that never arrives was indexed or scanned over, or had length 1 and was squeezed.
    missing = [axis for axis in range(len(shape)) if axis not in role_of]
    squeezed = [axis for axis in missing if shape[axis] == 1]
    if squeezed and "outputs" not in role_of.values():
        role_of[squeezed[-1]] = "outputs"
    for axis in missing:
        role_of.setdefault(axis, "stack")

    def having(role: str) -> tuple[int, ...]:
        return tuple(axis for axis in role_of if role_of[axis] == role)

    stack = tuple(sorted(having("stack")))
    window = tuple(sorted(having("window")))
    return Axes(stack, window, having("inputs"), having("outputs"))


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
