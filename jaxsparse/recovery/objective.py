"""What `distill` minimizes: the loss of the output, and the error of the residual streams."""

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsparse.calibration.batches import Batch, TracedBatches, real_tokens
from jaxsparse.calibration.padding import pools_tokens
from jaxsparse.ir.mixed_precision import round_products
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.trace import Skeleton
from jaxsparse.recovery.losses import Loss, output_loss, token_error

Arrays = dict[str, jax.Array]


class Evaluation(NamedTuple):
    """Some weights on one batch: the output's loss, the gradients, and whether all is finite."""

    loss: jax.Array
    grads: Arrays
    finite: jax.Array


class TracedModel(NamedTuple):
    """A model's leaves by path, and its trace for each shape of batch."""

    leaves: Mapping[str, Any]
    groups: Sequence[TracedBatches]


class Objective:
    """Evaluates the student's trained weights on a batch. The arguments are those of `distill`."""

    def __init__(
        self,
        student: TracedModel,
        teacher: TracedModel,
        loss: Loss,
        activations: float,
        mixed_precision: bool,
    ) -> None:
        self._loss = loss
        self._activations = activations
        self._leaves = _on_device(student), _on_device(teacher)
        self._compiled = {}
        forward = functools.partial(_Forward, streams=bool(activations), rounded=mixed_precision)
        for ours, theirs in zip(student.groups, teacher.groups, strict=True):
            _, skeleton = Skeleton.split(ours.batches[0].data)
            models = forward(ours.differentiable), forward(theirs.differentiable)
            pooled = pools_tokens(theirs.model, theirs.batches[0])
            compiled = jax.jit(functools.partial(self._evaluate, *models, skeleton, pooled))
            for batch in ours.batches:
                self._compiled[batch.number] = compiled

    def __call__(self, weights: Arrays, batch: Batch) -> Evaluation:
        arrays, _ = Skeleton.split(batch.data)
        return self._compiled[batch.number](weights, *self._leaves, arrays, batch.distinct_masks())

    def _evaluate(
        self,
        student: "_Forward",
        teacher: "_Forward",
        skeleton: Skeleton,
        pooled: bool,
        weights: Arrays,
        student_leaves: Arrays,
        teacher_leaves: Arrays,
        arrays: list[Any],
        masks: list[Any],
    ) -> Evaluation:
        target, target_streams = teacher(teacher_leaves, arrays)

        def total_and_loss(weights: Arrays) -> tuple[jax.Array, jax.Array]:
            cast = {path: w.astype(student_leaves[path].dtype) for path, w in weights.items()}
            output, streams = student(student_leaves | cast, arrays)
            loss = output_loss(self._loss, output, target, skeleton.fill(arrays), masks, pooled)
            return loss + self._activations * _stream_error(streams, target_streams, masks), loss

        (total, loss), grads = jax.value_and_grad(total_and_loss, has_aux=True)(weights)
        # One sum finds any NaN or infinity, and also gradients whose squares would overflow.
        size = sum(jnp.sum(x**2) for x in jax.tree.leaves((grads, weights)))
        return Evaluation(loss, grads, jnp.isfinite(total + size))


def _on_device(model: TracedModel) -> Arrays:
    paths = model.groups[0].differentiable.params
    return jax.device_put({path: model.leaves[path] for path in paths})


def _stream_error(
    student: Mapping[Hashable, Any], teacher: Mapping[Hashable, Any], masks: Any
) -> Any:
    """The mean error of the streams that both have, and whose real tokens are known."""
    errors = []
    for key, stream in student.items():
        real = real_tokens(masks, stream.shape)
        if key in teacher and len(real) == 1:
            errors.append(token_error(stream, teacher[key], real[0]))
    return sum(errors) / max(len(errors), 1)


class _Forward:
    """A model that also returns its residual streams."""

    def __init__(self, model: AnalysedModel, *, streams: bool, rounded: bool) -> None:
        self._model = model
        self._streams = residual_streams(model) if streams else {}
        program = round_products(model.program, jnp.bfloat16) if rounded else model.program
        outputs = (*program.outputs, *self._streams.values())
        self._program = Program(program.inputs, program.ops, outputs)

    def __call__(self, leaves: Arrays, arrays: list[Any]) -> tuple[Any, dict[Hashable, Any]]:
        results = self._program.run(*(leaves[path] for path in self._model.params), *arrays)
        count = len(self._model.program.outputs)
        output = self._model.traced.result.fill(results[:count])
        return output, dict(zip(self._streams, results[count:], strict=True))


def residual_streams(model: AnalysedModel) -> dict[Hashable, Value]:
    """The stream after each residual branch, by the branch's last weight and the stream's shape.

    Those keys pair the values of two programs, though one has lost channels or whole branches. A
    scan or a remat that holds layers counts as one branch, under its first weight.
    """
    found = []
    for branch in model.residual_branches:
        if not branch.step.scopes:
            found.append((branch.layer.path, branch.result))
    first_weights: dict[Op, str] = {}
    for layer in model.linear_layers:
        if layer.step.scopes and layer.has_activation_operand:
            first_weights.setdefault(layer.step.scopes[0], layer.path)
    for scope, path in first_weights.items():
        shapes = {value.shape for value in scope.inputs if value in model.activations}
        found += [(path, value) for value in scope.outputs if value.shape in shapes]

    streams: dict[Hashable, Value] = {}
    repeats = collections.Counter[Hashable]()
    for path, value in found:
        if value.is_inexact and value.ndim >= 2:
            streams[path, value.shape, repeats[path, value.shape]] = value
            repeats[path, value.shape] += 1
    return streams
