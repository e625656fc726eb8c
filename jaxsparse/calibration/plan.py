"""A program made ready for calibration: which inputs each layer gets, and in what order."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsparse.calibration import drift
from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.calibration.rows import LayerInput, RowReader
from jaxsparse.calibration.submatrices import MatmulView, NotCalibratable, Submatrix, view_matmul
from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.primitives import REORDERINGS, SUMS
from jaxsparse.ir.program import Call, Op, Program, Scan, Value
from jaxsparse.ir.residual import ResidualBranch
from jaxsparse.ir.rewrite import expose
from jaxsparse.ir.trace import Traced
from jaxsparse.ir.unroll import unroll_layers


class LayerUse(NamedTuple):
    """A matmul, its input, and the part of a layer's matrix that multiplies that."""

    matmul: LinearLayer
    input: LayerInput
    submatrix: Submatrix


@dataclasses.dataclass(frozen=True)
class CalibrationPlan:
    """What calibration needs to know of one program.

    Attributes:
        traced: The program, with the operations added that bring inputs out of loops.
        flow: Its steps, without those.
        uses: Each layer's uses, with both in the order of execution.
        layers_in: The layers that an operation of the outermost program multiplies by.
        stages: The layers in the order to prune them, those with the same input together.
        skipped: Why a weight cannot be calibrated, by path.
        caveats: What the statistics of a layer leave out.
    """

    traced: Traced
    flow: Dataflow
    uses: dict[Layer, list[LayerUse]]
    layers_in: dict[Op, set[Layer]]
    stages: list[list[Layer]]
    skipped: dict[str, str]
    caveats: dict[Layer, str]

    def inputs(self, layers: Iterable[Layer]) -> list[LayerInput]:
        """The distinct inputs of these layers."""
        inputs = []
        for layer in layers:
            inputs += [use.input for use in self.uses.get(layer, ())]
        return list(dict.fromkeys(inputs))


def plan_calibration(
    model: AnalysedModel, views: Mapping[str, MatrixView], *, residuals: bool
) -> CalibrationPlan:
    """Finds the inputs of these weights, and with `residuals` what their results are added to."""
    _check_program(model)
    model = unroll_layers(model, views)
    matmuls, skipped = _view_matmuls(model, views)
    finder = _InputFinder(model, [model.params[path] for path in views])
    uses = _layer_uses(matmuls, finder, residuals)

    stages: dict[LayerInput, list[Layer]] = {}
    layers_in: dict[Op, set[Layer]] = collections.defaultdict(set)
    caveats = dict(finder.caveats)
    for layer, own in uses.items():
        stages.setdefault(own[0].input, []).append(layer)
        for use in own:
            scopes = use.matmul.step.scopes
            outermost = scopes[0] if scopes else use.matmul.op
            for op in (outermost, *finder.probes[outermost]):
                layers_in[op].add(layer)
        caveat = _summed_in_parts(model.flow, own)
        if caveat:
            caveats[layer] = caveat

    order = list(stages.values())
    ops: list[Op] = []
    for op in model.program.ops:
        ops += [*finder.probes[op], op]
    traced = model.traced.with_program(dataclasses.replace(model.program, ops=tuple(ops)))
    return CalibrationPlan(traced, model.flow, uses, layers_in, order, skipped, caveats)


def _check_program(model: AnalysedModel) -> None:
    for name, values in {"params": model.params.values(), "batch": model.args}.items():
        if model.program.values_read.keys().isdisjoint(values):
            raise ValueError(
                f"The result of fn(params, batch) does not depend on its {name}, so nothing can be "
                "calibrated. Run the model on these arguments, not on ones that fn closes over, "
                "and return its output."
            )
    for op in model.program.ops:
        if any(compat.is_ref(value.aval) for value in op.inputs):
            raise TypeError(
                f"fn uses a mutable array at {op.source}, but calibration runs its parts apart and "
                "more than once. Give a pure function, with its state among the params."
            )


def _view_matmuls(
    model: AnalysedModel, views: Mapping[str, MatrixView]
) -> tuple[dict[LinearLayer, MatmulView], dict[str, str]]:
    """The matmuls of the weights that can be calibrated, in order, and why the others cannot."""
    found: dict[LinearLayer, MatmulView] = {}
    skipped = {}
    for path, view in views.items():
        try:
            found |= {matmul: view_matmul(matmul, view) for matmul in _matmuls_of(model, path)}
        except NotCalibratable as reason:
            skipped[path] = str(reason)
    in_order = sorted(found, key=lambda matmul: matmul.step.number)
    return {matmul: found[matmul] for matmul in in_order}, skipped


def _matmuls_of(model: AnalysedModel, path: str) -> list[LinearLayer]:
    """Where a weight multiplies activations. It raises `NotCalibratable` if that is not all."""
    reason = model.uses.why_not_followed(path)
    if reason:
        raise NotCalibratable(f"it {reason}")
    matmuls = [matmul for matmul in model.layers_of(path) if matmul.has_activation_operand]
    for matmul in matmuls:
        step = model.uses.filling_step(matmul)
        if step is not None:
            raise NotCalibratable(f"the {step.op.name} at {step.op.source} fills in its zeros")
    if matmuls:
        return matmuls
    if any(stop.kind == "lookup" for stop in model.uses.usages[path].stops):
        raise NotCalibratable("its rows are looked up, and it multiplies nothing")
    raise NotCalibratable("fn multiplies it by nothing that depends on the batch")


def _layer_uses(
    matmuls: Mapping[LinearLayer, MatmulView], finder: "_InputFinder", residuals: bool
) -> dict[Layer, list[LayerUse]]:
    counts = collections.Counter[Layer]()
    for matmul, view in matmuls.items():
        counts.update(Layer(matmul.path, part.number) for part in view.submatrices)

    uses: dict[Layer, list[LayerUse]] = {}
    for matmul, view in matmuls.items():
        layers = [Layer(matmul.path, part.number) for part in view.submatrices]
        # Each use of a shared weight would cancel the stream's whole error, and together overshoot.
        is_shared = any(counts[layer] > 1 for layer in layers)
        layer_input = finder.input(matmul, view, with_residual=residuals and not is_shared)
        for layer, part in zip(layers, view.submatrices, strict=True):
            uses.setdefault(layer, []).append(LayerUse(matmul, layer_input, part))
    return uses


def _summed_in_parts(flow: Dataflow, uses: list[LayerUse]) -> str | None:
    """Matmuls with some rows each may add up to one, whose Gram matrix none of them has."""
    row_sets = {np.unique(use.submatrix.rows).tobytes() for use in uses}
    if len(row_sets) == 1:
        return None

    def through_sums(step: Step, _: Any) -> list[bool]:
        passes = step.preserves_values or step.op.name in SUMS
        return [True] * len(step.results) if passes else []

    reached = [flow.forward({use.matmul.output: True}, through_sums).keys() for use in uses]
    for first, second in itertools.combinations(range(len(uses)), 2):
        if reached[first] & reached[second]:
            return (
                f"calibrated in parts: the matmul at {uses[first].matmul.op.source} has only some "
                "of its rows, so the error leaves out how they interact with the others"
            )
    return None


class _InputFinder:
    """Makes one `LayerInput` for all the matmuls that read the same value in the same way.

    Attributes:
        probes: The operations that bring inputs out of a loop or a branch, by that scope.
        caveats: Where a layer's residual stream was found but cannot be used.
    """

    def __init__(self, model: AnalysedModel, weights: list[Value]) -> None:
        self.probes: dict[Op, list[Op]] = collections.defaultdict(list)
        self.caveats: dict[Layer, str] = {}
        self._model = model
        self._rerouted = drift.rerouted_values(model, weights)
        self._inputs: dict[Hashable, LayerInput] = {}

    def input(self, matmul: LinearLayer, view: MatmulView, *, with_residual: bool) -> LayerInput:
        scopes = matmul.step.scopes
        loops = sum(isinstance(scope, Scan) for scope in scopes)
        reader = RowReader(view.rows, loops, view.routing)
        stream = None
        scale = 1.0
        branch = self._branch(matmul, view) if with_residual else None
        if branch is not None and branch.projection is not None:
            stream = branch.stream
            scale, tokens, outputs = branch.projection
            reader = dataclasses.replace(reader, residual_tokens=tokens, residual_outputs=outputs)

        key = scopes, self._source(matmul.activation), view.route, stream, scale, reader
        if key in self._inputs:
            return self._inputs[key]
        activation = matmul.activation
        route = view.route
        if scopes and route is not None:
            activation, route = self._probe(scopes[0], [activation, route])
        elif scopes:
            (activation,) = self._probe(scopes[0], [activation])
        # The dense model may choose another expert, or another branch of a `cond`.
        may_differ = view.routing or loops < len(scopes) or matmul.activation in self._rerouted
        self._inputs[key] = LayerInput(
            reader, activation, matmul.activation, route, stream, scale, comparable=not may_differ
        )
        return self._inputs[key]

    def _branch(self, matmul: LinearLayer, view: MatmulView) -> ResidualBranch | None:
        """The residual branch whose stream the layer is fitted to, if it has a projection."""
        branch = drift.correctable_branch(self._model, matmul, view)
        if branch is None:
            return None
        if branch.lost_at is not None:
            op = branch.lost_at.op
            self.caveats[Layer(matmul.path, view.submatrices[0].number)] = (
                "not fitted to the residual stream's drift: its result cannot be followed through "
                f"the {op.name} at {op.source}"
            )
        return None if branch.stream in self._rerouted else branch

    def _probe(self, scope: Op, values: list[Value]) -> list[Value]:
        """Adds a copy of a loop or a branch that computes only these values from inside it."""
        assert isinstance(scope, Call)
        copy = scope.edit(outputs=tuple(Value(value.aval) for value in scope.outputs))
        exposed = expose(Program((), (copy,), ()), dict.fromkeys(values, "An input"))
        probe = drop_dead_code(exposed)
        self.probes[scope] += probe.ops
        return list(probe.outputs)

    def _source(self, value: Value) -> Hashable:
        """Equal for the copies that several layers make of one input, by casting or reshaping."""
        step = self._model.flow.writers.get(value)
        if step is None or step.crossing or len(step.operands) > 1:
            return value
        is_cast = step.kind == "copy" and step.preserves_values
        if not is_cast and step.op.name not in REORDERINGS:
            return value
        order = step.op.params.get("permutation") or step.op.params.get("dimensions")
        return step.op.name, value.aval, order, self._source(step.operands[0])
