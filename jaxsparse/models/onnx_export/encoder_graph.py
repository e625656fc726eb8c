"""`architectures.bert` in standard ONNX operators, arranged for speed.

Each weight is the constant right operand of a MatMul, which is what quantizers look for. Queries,
keys and values share one, so that their input is quantized once.
"""

import math

import numpy as np
import onnx_ir as ir

from jaxsparse.core.paths import PyTree
from jaxsparse.models.architectures import bert
from jaxsparse.models.encoder import BlockParams, Encoder
from jaxsparse.models.onnx_export.graph import Graph
from jaxsparse.models.onnx_export.tokens import Tokens

_MASKED = -1e9


def build(model: Encoder, params: PyTree, keep_padding: bool) -> ir.Model:
    """The ONNX model of `model.outputs`, for params that are float32 NumPy arrays."""
    return _EncoderGraph(model, params, keep_padding).finish()


class _EncoderGraph:
    def __init__(self, model: Encoder, params: PyTree, keep_padding: bool) -> None:
        self.model = model
        self.config = model.config
        self.params = params
        self.graph = Graph(model.input_names)
        self.op = self.graph.op

        # Runtimes do not check that the inputs agree in batch and length, but Concat does.
        inputs = [self.op("Unsqueeze", each, [0]) for each in self.graph.inputs.values()]
        stacked = self.op("Concat", *inputs, axis=0, name="inputs_must_have_one_shape")
        mask = self.op("Gather", stacked, model.input_names.index("attention_mask"))
        self.is_token = self.op("Cast", mask, to=ir.DataType.BOOL)
        self.tokens = Tokens(self.graph, self.is_token, keep_padding)
        self.score_bias = self.op("Unsqueeze", self.op("Where", self.is_token, 0.0, _MASKED), [1])

    def finish(self) -> ir.Model:
        c = self.config
        x = self.embeddings()
        first_narrowed = next(filter(c.first_token_only, range(c.depth)), None)
        for index in range(c.depth):
            x = self.block(x, index, index == first_narrowed)
        if c.pooling and not c.reads_first_token:
            x = self.op("Concat", *(self.pool(mode, x) for mode in c.pooling), axis=1)
        for layer in c.head:
            x = self.activation(
                layer.activation, self.linear(x, self.params[layer.name], layer.name)
            )
        if c.normalize:
            length = self.op("ReduceL2", x, axes=[1])
            x = self.op("Div", x, self.op("Max", length, 1e-12))

        features = c.head[-1].features if c.head else c.width * len(c.pooling)
        if c.task == "tokens":
            x = self.without_padding(x, 0.0)
            return self.graph.model(x, "logits", ["batch", "length", features])
        name = "sentence_embedding" if c.task == "embedding" else "logits"
        return self.graph.model(x, name, ["batch", features])

    def embeddings(self) -> ir.Value:
        c = self.config
        inputs = self.graph.inputs
        words = self.params[bert.WORDS]["embedding"]
        x = self.look_up(words, inputs["input_ids"], "input_ids")

        positions = self.params[bert.POSITIONS]["embedding"]
        if "token_type_ids" in inputs:
            types = self.params[bert.TOKEN_TYPES]["embedding"]
            x = self.op("Add", x, self.look_up(types, inputs["token_type_ids"], "token_type_ids"))
        elif c.token_types:
            positions = positions + self.params[bert.TOKEN_TYPES]["embedding"][0]
        x = self.op("Add", x, self.look_up(positions, self.positions(), "length"))
        return self.norm(x, self.params[bert.EMBEDDING_NORM], bert.EMBEDDING_NORM)

    def look_up(self, table: np.ndarray, ids: ir.Value, name: str) -> ir.Value:
        """Rows of an embedding. An id outside it is an error, which names the input at fault."""
        ids = self.tokens.to_rows(ids)
        # Gather would count a negative id from the end.
        ids = self.op("Where", self.op("Less", ids, 0), len(table), ids)
        stored = self.graph.constant(table, f"{name}.embedding")
        return self.op("Gather", stored, ids, name=f"{name}_must_be_in_range")

    def positions(self) -> ir.Value:
        """Each token's row in the position embedding, as `(batch, length)`."""
        if not self.config.first_position:
            return self.tokens.columns
        ids = self.graph.inputs["input_ids"]
        pad_token = self.config.pad_token
        counts = self.op("Not", self.op("Equal", ids, pad_token))
        counts = self.op("Cast", counts, to=ir.DataType.INT64)
        return self.op("Add", self.op("Mul", self.op("CumSum", counts, 1), counts), pad_token)

    def block(self, x: ir.Value, index: int, first_token_only: bool) -> ir.Value:
        """With `first_token_only`, the stream has one row for each example from here on."""
        c = self.config.block(index)
        layers = self.model.block_params(self.params, index)
        name = f"block.{index}"

        residual = self.tokens.first(x) if first_token_only else x
        added = layers.attention_output["bias"]
        if c.heads:
            if first_token_only:
                mixed = self.attend_from_first(residual, x, layers, c.heads, name)
            else:
                mixed = self.attend(x, layers, c.heads, name)
            added = self.linear(mixed, layers.attention_output, f"{name}.attention_output")
        x = self.norm(self.op("Add", residual, added), layers.attention_norm, f"{name}.norm1")

        added = layers.down["bias"]
        if c.mlp_width:
            hidden = self.activation(c.activation, self.linear(x, layers.up, f"{name}.up"))
            added = self.linear(hidden, layers.down, f"{name}.down")
        return self.norm(self.op("Add", x, added), layers.mlp_norm, f"{name}.norm2")

    def attend(self, x: ir.Value, layers: BlockParams, heads: int, name: str) -> ir.Value:
        """Self-attention without its output layer, as `(tokens, heads * head_size)`."""
        size = self.config.head_size
        joined = _side_by_side(self.scaled(layers.query), layers.key, layers.value)
        q, k, v = self.tokens.split_heads(self.linear(x, joined, f"{name}.qkv"), heads, size)
        scores = self.op("MatMul", q, self.op("Transpose", k, perm=[0, 1, 3, 2]))
        return self.tokens.merge_heads(self.mix(scores, v), heads, size)

    def attend_from_first(
        self, first: ir.Value, x: ir.Value, layers: BlockParams, heads: int, name: str
    ) -> ir.Value:
        """The same for the first tokens alone, as `(batch, heads * head_size)`.

        No token's key or value is computed. A head's scores are `(q Wkᵀ) xᵀ`, plus a term from the
        key's bias that the softmax cancels, and its result is the value of its weighted mean of x.
        """
        op = self.op
        own_features = np.eye(heads).repeat(self.config.head_size, axis=1)
        q = self.linear(first, self.scaled(layers.query), f"{name}.query")
        q = op("Mul", op("Unsqueeze", q, [1]), own_features)  # A row for each head.
        q = self.linear(q, {"kernel": layers.key["kernel"].T}, f"{name}.key")

        x = self.tokens.to_batch(x)
        scores = op("MatMul", q, op("Transpose", x, perm=[0, 2, 1]))
        v = self.linear(self.mix(scores, x), layers.value, f"{name}.value")
        return op("ReduceSum", op("Mul", v, own_features), [1], keepdims=0)

    def scaled(self, query: PyTree) -> PyTree:
        return {key: array * self.config.head_size**-0.5 for key, array in query.items()}

    def mix(self, scores: ir.Value, values: ir.Value) -> ir.Value:
        weights = self.op("Softmax", self.op("Add", scores, self.score_bias))
        return self.op("MatMul", weights, values)

    def pool(self, mode: str, x: ir.Value) -> ir.Value:
        if mode == "cls":
            return self.tokens.first(x)
        if mode == "max":
            return self.op("ReduceMax", self.without_padding(x, _MASKED), axes=[1], keepdims=0)
        mask = self.op("Cast", self.is_token, to=ir.DataType.FLOAT)
        total = self.op("MatMul", self.op("Unsqueeze", mask, [1]), self.tokens.to_batch(x))
        count = self.op("Max", self.op("ReduceSum", mask, [1]), 1.0)
        divisor = count if mode == "mean" else self.op("Sqrt", count)
        return self.op("Div", self.op("Squeeze", total, [1]), divisor)

    def without_padding(self, x: ir.Value, fill: float) -> ir.Value:
        """The stream as `(batch, length, features)`, with `fill` in place of the padding."""
        is_token = self.op("Unsqueeze", self.is_token, [2])
        return self.op("Where", is_token, self.tokens.to_batch(x), fill)

    def linear(self, x: ir.Value, layer: PyTree, name: str) -> ir.Value:
        x = self.op("MatMul", x, self.graph.constant(layer["kernel"], f"{name}.kernel"), name=name)
        if "bias" in layer:
            x = self.op("Add", x, self.graph.constant(layer["bias"], f"{name}.bias"))
        return x

    def norm(self, x: ir.Value, layer: PyTree, name: str) -> ir.Value:
        scale = self.graph.constant(layer["scale"], f"{name}.scale")
        bias = self.graph.constant(layer["bias"], f"{name}.bias")
        return self.op("LayerNormalization", x, scale, bias, epsilon=self.config.epsilon)

    def activation(self, kind: str, x: ir.Value) -> ir.Value:
        """GELU is written in the forms that ONNX Runtime fuses into one operator."""
        op = self.op
        if kind == "identity":
            return x
        if kind == "gelu":
            gate = op("Erf", op("Div", x, math.sqrt(2)))
        elif kind == "gelu_tanh":
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            gate = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        else:
            return op({"relu": "Relu", "tanh": "Tanh"}[kind], x)
        return op("Mul", op("Mul", x, 0.5), op("Add", gate, 1.0))


def _side_by_side(*layers: PyTree) -> PyTree:
    """One layer that computes the outputs of several."""
    kernel = np.concatenate([layer["kernel"] for layer in layers], axis=1)
    return {"kernel": kernel, "bias": np.concatenate([layer["bias"] for layer in layers])}
