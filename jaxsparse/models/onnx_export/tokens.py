"""How the residual stream, a matrix `(tokens, width)`, maps to a batch `(batch, length)`."""

import numpy as np
import onnx_ir as ir

from jaxsparse.models.onnx_export.graph import Graph


class Tokens:
    """The stream's rows. Padding has none, so only attention spends any time on it.

    Args:
        graph: Where the operators go.
        is_token: `(batch, length)`, false for padding.
        keep_padding: Whether padding has rows after all. Every shape then follows from the inputs'.
    """

    def __init__(self, graph: Graph, is_token: ir.Value, keep_padding: bool) -> None:
        self._op = op = graph.op
        shape = op("Shape", is_token)
        self._size = op("Size", is_token)
        self.columns = op("Expand", op("Range", 0, op("Gather", shape, 1), 1), shape)

        # A position is an index into the flattened batch.
        if keep_padding:
            self._position_of_row = rows = op("Range", 0, self._size, 1)
        else:
            # A classifier reads the first column even where that is masked.
            is_kept = op("Or", is_token, op("Equal", self.columns, 0))
            is_kept = op("Reshape", op("Cast", is_kept, to=ir.DataType.INT64), [-1])
            self._position_of_row = op("Reshape", op("NonZero", is_kept), [-1])
            rows = op("Sub", op("CumSum", is_kept, 0), 1)  # For padding, the token before it.
        self._row_of_position = op("Reshape", rows, shape)

    def to_rows(self, x: ir.Value) -> ir.Value:
        """From `(batch, length)` to `(tokens,)`."""
        return self._op("Gather", self._op("Reshape", x, [-1]), self._position_of_row)

    def to_batch(self, x: ir.Value) -> ir.Value:
        """From `(tokens, features)` to `(batch, length, features)`. Padding holds any values."""
        return self._op("Gather", x, self._row_of_position)

    def first(self, x: ir.Value) -> ir.Value:
        """From `(tokens, features)` to `(batch, features)`, for each example's first token."""
        return self._op("Gather", x, self._op("Gather", self._row_of_position, 0, axis=1))

    def split_heads(self, x: ir.Value, heads: int, size: int) -> list[ir.Value]:
        """From `(tokens, 3 * heads * size)` to three of `(heads, batch, length, size)`.

        One Gather for each does the work of restoring the padding, splitting and transposing.
        """
        op = self._op
        vectors = op("Reshape", x, [-1, size])
        starts = op("Mul", self._row_of_position, 3 * heads)
        offsets = np.arange(3 * heads).reshape(3, heads, 1, 1)
        return [op("Gather", vectors, op("Add", starts, each)) for each in offsets]

    def merge_heads(self, x: ir.Value, heads: int, size: int) -> ir.Value:
        """From `(heads, batch, length, size)` to `(tokens, heads * size)`."""
        op = self._op
        vectors = op("Reshape", x, [-1, size])
        starts = op("Mul", self._size, np.arange(heads))
        indices = op("Add", op("Unsqueeze", self._position_of_row, [1]), starts)
        return op("Reshape", op("Gather", vectors, indices), [-1, heads * size])
