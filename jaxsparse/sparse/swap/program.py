"""A model's program, with sparse weights in the place of some of its parameters."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.layout import Axes
from jaxsparse.ir import compat
from jaxsparse.ir.dataflow import Dataflow, Step
from jaxsparse.ir.dead_code import drop_dead_code
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.rewrite import per_step, rewrite
from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.swap import lookups
from jaxsparse.sparse.swap.layers import NeedsDense, SparseLayer, sparse_layer
from jaxsparse.sparse.swap.multiply import multiply
from jaxsparse.sparse.trainable.matmul import take_layers

_Edits = dict[Op, list[Op]]


class SparseProgram:
    """A program that takes a sparse weight for each parameter whose `axes` are given.

    Attributes:
        layers: The layers that were swapped, by the path of their weight.
        unpacked: Why a weight is still needed dense, by path.
    """

    def __init__(
        self,
        model: AnalysedModel,
        axes: Mapping[str, Axes],
        implementation: Implementation = None,
        trainable: bool = False,
    ) -> None:
        self._model = model
        self._axes = axes
        self._implementation = implementation
        self._trainable = trainable
        self._dense = {path: model.params[path] for path in axes}
        self._sparse = {path: Value(value.aval) for path, value in self._dense.items()}
        self._scanned: dict[Hashable, tuple[Value, str, np.ndarray]] = {}

        self.layers: dict[str, list[SparseLayer]] = {path: [] for path in axes}
        reasons: dict[str, str] = {}
        for linear in model.linear_layers:
            if linear.path not in axes:
                continue
            try:
                self.layers[linear.path].append(sparse_layer(linear, axes[linear.path]))
            except NeedsDense as reason:
                reasons.setdefault(linear.path, str(reason))

        edits = self._matmul_edits() | self._lookup_edits()
        self._program = drop_dead_code(rewrite(model.program, edits.get), keep_effects=True)
        self.unpacked = {}
        for path, reader in self._dense_readers().items():
            self.unpacked[path] = reasons.get(path, f"{reader} other than as a layer's matrix")

    def run(self, *arrays: Any) -> list[Any]:
        """The outputs. Weights that are read dense, if only by a derivative, are unpacked."""
        given = dict(zip(self._program.inputs, arrays, strict=True))
        for path, dense in self._dense.items():
            weight = given.pop(dense)
            given[self._sparse[path]] = weight
            if dense in self._program.values_read:
                given[dense] = weight.todense().astype(dense.dtype)
        for value, path, slices in self._scanned.values():
            given[value] = take_layers(given[self._sparse[path]], slices)
        program = Program(tuple(given), self._program.ops, self._program.outputs)
        return program.run(*given.values())

    def _matmul_edits(self) -> _Edits:
        """The first of the layers that share an input computes them all."""
        layers = []
        for of_weight in self.layers.values():
            layers += of_weight
        layers.sort(key=lambda layer: layer.linear.step.number)
        groups: dict[Hashable, list[SparseLayer]] = {}
        for layer in layers:
            groups.setdefault(layer.input_key, []).append(layer)

        edits: _Edits = {}
        for group in groups.values():
            first = group[0].linear
            inputs = [first.activation, _slice_index(group[0])]
            inputs += [self._weight(layer) for layer in group]
            outputs = tuple(layer.linear.output for layer in group)
            function = functools.partial(multiply, group, self._implementation)
            replacement = first.op.replaced(function, inputs)
            edits[first.op] = [dataclasses.replace(replacement, outputs=outputs)]
            for layer in group[1:]:
                edits[layer.linear.op] = []
        return edits

    def _weight(self, layer: SparseLayer) -> Value:
        """What a layer reads: the whole weight, or in training the slice of each step of a scan.

        If every step indexed the whole stack, every step would have a gradient of its whole size.
        """
        path = layer.linear.path
        if not self._trainable or layer.slices is None or layer.index is not None:
            return self._sparse[path]
        slices = layer.slices.squeeze()
        key = (path, slices.shape, slices.tobytes())
        if key not in self._scanned:
            self._scanned[key] = (Value(jax.typeof(slices)), path, slices)
        value, _, _ = self._scanned[key]
        return per_step(value, layer.scans)

    def _lookup_edits(self) -> _Edits:
        edits: _Edits = {}
        for step in self._model.flow.steps:
            if not lookups.reads_single_rows(step.op):
                continue
            table, *indices = step.operands
            for lineage in self._model.uses.lineages.get(table, ()):
                axes = self._axes.get(lineage.path)
                if axes is None or not lookups.rows_are_outputs(step, lineage, axes):
                    continue
                look_up = functools.partial(lookups.look_up, step.op, lineage, self._implementation)
                edits[step.op] = [step.op.replaced(look_up, [self._sparse[lineage.path], *indices])]
        return edits

    def _dense_readers(self) -> dict[str, str]:
        """For each weight that the rewritten program still needs dense, what reads it last."""
        flow = Dataflow(self._program)
        results = list(self._program.outputs)
        for step in flow.steps:
            if not step.crossing and compat.has_effects(step.op.eqn):
                results += step.operands
        needed = flow.ancestors(results)

        last: dict[str, Step] = {}
        for step in flow.steps:
            for value in needed.intersection(step.operands):
                for lineage in self._model.uses.lineages.get(value, ()):
                    last[lineage.path] = step

        readers = {}
        for path, value in self._dense.items():
            if value in needed and path in last:
                readers[path] = f"the {last[path].op.place} reads it"
            elif value in needed:
                readers[path] = "fn returns it"
        return readers


def _slice_index(layer: SparseLayer) -> Value:
    """The value that says which slice of the stack to multiply by."""
    if layer.index is not None:
        return layer.index
    slices = np.int32(0) if layer.slices is None else layer.slices.squeeze()
    return per_step(Value(jax.typeof(slices), slices), layer.scans)
