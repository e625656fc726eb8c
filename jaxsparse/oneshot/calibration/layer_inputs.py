"""A program made ready for calibration: which inputs each layer gets, and in what order."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.primitives import SUMS
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.ir.rewrite import expose
from jaxsparse.ir.trace import Traced
from jaxsparse.ir.uses import ParameterUses, Use
from jaxsparse.oneshot.calibration import drift
from jaxsparse.oneshot.calibration.statistics import LayerInput, Reader
from jaxsparse.oneshot.calibration.submatrices import (
    NotCalibratable,
    ProductView,
    Submatrix,
    view_product,
)
from jaxsparse.oneshot.calibration.unroll import unroll_layers
from jaxsparse.oneshot.solvers.matrix_view import MatrixView


class Layer(NamedTuple):
    """One slice of a weight's stack, which is all of it if it has none."""

    path: str
    number: int


class LayerUse(NamedTuple):
    """An input, and the part of a layer's matrix that multiplies it."""

    input: LayerInput
    submatrix: Submatrix


@dataclasses.dataclass(frozen=True)
class CalibrationPlan:
    """What calibration needs to know of one program.

    Attributes:
        traced: The program, with the operations added that bring inputs out of loops.
        flow: Its steps, without those.
        uses: Each layer's uses, with both in the order of execution.
        layers_in: The layers that an operation multiplies by.
        problems: Why a weight cannot be calibrated, by path.
        caveats: What the statistics of a layer leave out.
    """

    traced: Traced
    flow: Dataflow
    uses: dict[Layer, list[LayerUse]]
    layers_in: dict[Op, set[Layer]]
    problems: dict[str, str]
    caveats: dict[Layer, str]

    def stages(self) -> list[list[Layer]]:
        """The layers in the order to prune them, those with the same input together."""
        stages: dict[LayerInput, list[Layer]] = {}
        for layer, uses in self.uses.items():
            stages.setdefault(uses[0].input, []).append(layer)
        return list(stages.values())

    def inputs(self, layers: Iterable[Layer]) -> list[LayerInput]:
        """The distinct inputs of these layers."""
        return list(
            dict.fromkeys(use.input for layer in layers for use in self.uses.get(layer, ()))
        )


def plan_calibration(
    traced: Traced, uses: ParameterUses, views: Mapping[str, MatrixView], *, residuals: bool
) -> CalibrationPlan:
    """Finds the inputs of these weights, and with `residuals` what their results are added to."""
    _check_program(traced)
    if (unrolled := unroll_layers(traced, uses, views)) is not traced:
        traced, uses = unrolled, ParameterUses(unrolled)
    products, problems = {}, {}
    for path, view in views.items():
        try:
            products.update({use: view_product(use, view) for use in _layer_uses(uses, path)})
        except NotCalibratable as problem:
            problems[path] = str(problem)
    by_layer: dict[Layer, list[tuple[Use, Submatrix]]] = collections.defaultdict(list)
    for use in sorted(products, key=lambda use: use.step.number):
        for submatrix in products[use].submatrices:
            by_layer[Layer(use.path, submatrix.number)].append((use, submatrix))

    # Each use of a shared weight would cancel the stream's whole error, and together overshoot.
    shared = {use for own in by_layer.values() if len(own) > 1 for use, _ in own}
    finder = _InputFinder(uses, [traced.params[path] for path in views])
    inputs = {u: finder.input(u, p, residuals and u not in shared) for u, p in products.items()}
    layers_in: dict[Op, set[Layer]] = collections.defaultdict(set)
    for layer, own in by_layer.items():
        for use, _ in own:
            top = (*use.step.scopes, use.op)[0]
            for op in (top, *finder.probes[top]):
                layers_in[op].add(layer)
        if caveat := _summed_in_parts(uses.flow, own):
            finder.caveats[layer] = caveat
    ops = tuple(each for op in traced.program.ops for each in (*finder.probes[op], op))
    return CalibrationPlan(
        traced.with_program(dataclasses.replace(traced.program, ops=ops)),
        uses.flow,
        {layer: [LayerUse(inputs[u], part) for u, part in own] for layer, own in by_layer.items()},
        layers_in,
        problems,
        finder.caveats,
    )


def _check_program(traced: Traced) -> None:
    for name, values in {"params": traced.params.values(), "batch": traced.args}.items():
        if traced.program.values_read.keys().isdisjoint(values):
            raise ValueError(
                f"The result of fn(params, batch) does not depend on its {name}, so nothing can be "
                "calibrated. Run the model on these arguments, not on ones that fn closes over, "
                "and return its output."
            )
    for op in traced.program.ops:
        if any(compat.is_ref(value.aval) for value in op.inputs):
            raise TypeError(
                f"fn uses a mutable array at {op.source}, but calibration runs its parts apart and "
                "more than once. Give a pure function, with its state among the params."
            )


def _layer_uses(uses: ParameterUses, path: str) -> list[Use]:
    usage = uses.usages[path]
    found = [use for use in usage.uses if use.meets_data]
    if reason := uses.why_not_followed(path):
        raise NotCalibratable(f"it {reason}")
    if step := next(filter(None, map(uses.filling_step, found)), None):
        raise NotCalibratable(f"the {step.op.name} at {step.op.source} fills in its zeros")
    if found:
        return found
    if any(stop.kind == "lookup" for stop in usage.stops):
        raise NotCalibratable("its rows are looked up, and it multiplies nothing")
    raise NotCalibratable("fn multiplies it by nothing that depends on the batch")


def _summed_in_parts(flow: Dataflow, uses: list[tuple[Use, Submatrix]]) -> str | None:
    """Products with some rows each may add up to one, whose Gram matrix none of them has."""

    def rule(step: Step, _: Any) -> list[bool]:
        return [True] * len(step.results) if step.preserves_values or step.op.name in SUMS else []

    if len({np.unique(part.rows).tobytes() for _, part in uses}) == 1:
        return None
    sums = [flow.forward({use.op.outputs[0]: True}, rule).keys() for use, _ in uses]
    for (first, a), (_, b) in itertools.combinations(zip(uses, sums, strict=True), 2):
        if a & b:
            return (
                f"calibrated in parts: the product at {first[0].op.source} has only some of its "
                "rows, so the error leaves out how they interact with the others"
            )
    return None


class _InputFinder:
    """Makes one `LayerInput` for all the products that read the same value in the same way.

    Attributes:
        probes: The operations that bring inputs out of a loop or a branch, by that scope.
        caveats: Where a layer's residual stream was found but cannot be used.
    """

    def __init__(self, uses: ParameterUses, weights: list[Value]) -> None:
        self._uses, self._rerouted = uses, drift.rerouted(uses, weights)
        self.caveats: dict[Layer, str] = {}
        self._inputs: dict[Hashable, LayerInput] = {}
        self.probes: dict[Op, list[Op]] = collections.defaultdict(list)

    def input(self, use: Use, product: ProductView, with_residual: bool) -> LayerInput:
        scopes = use.step.scopes
        found = self._residual(use, product) if with_residual else None
        residual, axes = (found.stream, found[1:]) if found else (None, ((), ()))
        loops = sum(isinstance(scope, Scan) for scope in scopes)
        reader = Reader(product.rows, loops, product.routing, axes)
        key = scopes, self._source(use.activation), product.route, residual, reader
        if key not in self._inputs:
            values = [use.activation] if product.route is None else [use.activation, product.route]
            values = self._probe(scopes[0], values) if scopes else values
            route = None if product.route is None else values[1]
            # The dense model may choose another expert or another branch.
            is_routed = product.routing or loops < len(scopes) or use.activation in self._rerouted
            self._inputs[key] = LayerInput(
                reader, values[0], use.activation, route, residual, not is_routed
            )
        return self._inputs[key]

    def _probe(self, scope: Op, values: list[Value]) -> list[Value]:
        """Adds a copy of a loop or a branch that computes only these values from inside it."""
        assert isinstance(scope, Call)
        copy = scope.edit(outputs=tuple(Value(value.aval) for value in scope.outputs))
        probe = drop_dead_code(expose(Program((), (copy,), ()), dict.fromkeys(values, "An input")))
        self.probes[scope] += probe.ops
        return list(probe.outputs)

    def _source(self, value: Value) -> Hashable:
        """Equal for the copies that several layers make of one input, by casting or reshaping."""
        step = self._uses.flow.writers.get(value)
        if step is None or step.crossing or len(step.operands) > 1:
            return value
        if not (step.kind == "copy" and step.preserves_values) and step.op.name not in (
            "reshape",
            "transpose",
        ):
            return value
        order = step.op.params.get("permutation") or step.op.params.get("dimensions")
        return step.op.name, value.aval, order, self._source(step.operands[0])

    def _residual(self, use: Use, product: ProductView) -> drift.Residual | None:
        if use.step.scopes or use.op.name != "dot_general" or product.routing or not product.exact:
            return None
        (_, number, rows, columns), *others = product.submatrices
        if others or use.op.params["dimension_numbers"][1][0] or min(rows.min(), columns.min()) < 0:
            return None
        found = drift.find_residual(self._uses, use)
        if isinstance(found, Step):
            self.caveats[Layer(use.path, number)] = (
                "not fitted to the residual stream's drift: its result cannot be followed through "
                f"the {found.op.name} at {found.op.source}"
            )
            return None
        return found if found and found.stream not in self._rerouted else None
