"""An ONNX graph that is built one operator at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

# The first with LayerNormalization. Nearly every runtime reads it.
_OPSET = 17
_IR_VERSION = 8


class Graph:
    """Records operators, whose operands may be values of the graph, arrays, numbers or lists."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self._tape = ir.tape.Tape()
        self.inputs = {}
        for name in inputs:
            self.inputs[name] = ir.val(name, ir.DataType.INT64, ["batch", "length"])

    def op(self, kind: str, *operands: Any, name: str | None = None, **attributes: Any) -> ir.Value:
        """Adds an operator with one result. A runtime's errors give its `name`."""
        inputs = [each if isinstance(each, ir.Value) else self.constant(each) for each in operands]
        return self._tape.op(kind, inputs, attributes, name=name)

    def constant(self, numbers: Any, name: str | None = None) -> ir.Value:
        """Stores integers as int64, and all other numbers as float32."""
        array = np.asarray(numbers)
        array = np.asarray(array, np.int64 if array.dtype.kind == "i" else np.float32, order="C")
        name = name or f"constant_{len(self._tape.initializers)}"
        return self._tape.initializer(ir.tensor(array, name=name))

    def model(self, output: ir.Value, name: str, shape: Sequence[int | str]) -> ir.Model:
        """The model that computes this float32 output."""
        output.name = name
        output.dtype = ir.DataType.FLOAT
        output.shape = ir.Shape(shape)
        graph = ir.Graph(
            list(self.inputs.values()),
            [output],
            nodes=self._tape.nodes,
            initializers=self._tape.initializers,
            opset_imports={"": _OPSET},
            name="encoder",
        )
        return ir.Model(graph, ir_version=_IR_VERSION, producer_name="jaxsparse")
