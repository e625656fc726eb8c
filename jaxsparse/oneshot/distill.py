"""`distill`: training a pruned model toward the dense one."""

import collections
import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxsparse.core.checks import check_integer, check_number
from jaxsparse.core.dtypes import is_floating, wide_dtype
from jaxsparse.core.messages import PruningWarning, counted, some
from jaxsparse.core.paths import PyTree, flatten, replace_leaves, variables
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.core.selectors import Selector, selected_paths
from jaxsparse.core.sharding import is_traced, place_like
from jaxsparse.ir.load import ALL_BUT_REMAT
from jaxsparse.ir.mixed_precision import round_products
from jaxsparse.ir.program import Program, Value
from jaxsparse.ir.trace import Skeleton, Traced, is_array, trace
from jaxsparse.masks.apply import apply_masks, require_values
from jaxsparse.masks.registry import default_registry
from jaxsparse.masks.roles import is_statistic
from jaxsparse.oneshot.calibration.batches import Batch, read_batches
from jaxsparse.oneshot.losses import (
    Loss,
    check_loss,
    distinct_masks,
    output_loss,
    real_tokens,
    token_error,
)
from jaxsparse.training import sparsify

Arrays = dict[str, jax.Array]

RATE = 4e-3
"""The default optimizer's largest step, as a share of the size of a weight."""
VECTOR_RATE = 5
"""How much faster biases and scales learn. They are few, so their gradients are less noisy."""
MOST_FAILURES = 10


@dataclasses.dataclass(frozen=True, repr=False)
class DistillResult:
    """The trained model.

    Attributes:
        params: The new params, with the container, the dtypes and the shardings of the old.
        losses: The loss of the output at each step, before that step's update.
    """

    params: Any
    losses: np.ndarray

    def __repr__(self) -> str:
        first, last = (part.mean() for part in _ends(self.losses))
        return f"DistillResult({counted(len(self.losses), 'step')}, loss {first:.3g} to {last:.3g})"


def distill(
    fn: Callable[[Any, Any], Any],
    params: PyTree,
    batches: Iterable[Any],
    *,
    teacher: tuple[Callable[[Any, Any], Any], PyTree],
    masks: Mapping[str, Any] | None = None,
    steps: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss = "kl",
    where: "Selector | None" = None,
    valid: Callable[[Any], Any] | None = None,
    activations: float = 10.0,
    mixed_precision: bool = False,
    progress: bool = True,
) -> DistillResult:
    """Trains a masked or shrunk model to give the outputs of the dense one. It needs no labels.

    It minimises `loss(output, teacher's output) + activations × A`, where A is the mean relative
    squared error of the residual streams, at each place where both models add a layer's result to
    one (compare Kurtic et al., 2023, "Sparse Fine-tuning for Inference Acceleration of Large
    Language Models"). A step whose loss or gradient is not finite is undone, with a warning.

    Args:
        fn: `fn(params, batch)` runs the pruned model, for inference.
        params: Its params, as any tree. They are left as they are.
        batches: Any iterable, of which at most `steps` batches are read and held. If there are
            fewer, they are used again. Each shape is compiled anew.
        teacher: `(teacher_fn, teacher_params)`, usually the model before pruning.
        masks: What stays exactly zero. By default, the `masks` of a shrunk `fn`.
        steps: The number of updates. By default, one for each batch.
        optimizer: Any of optax's. It sees `{path: array}` of the trained leaves, in at least
            float32. By default Adam with warm-up and decay, at rates relative to the weights.
        loss: `"kl"` for logits along the last axis, `"mse"` relative to the teacher's mean square,
            or a function `(student_output, teacher_output, batch)` that returns one number, or
            one for each token.
        where: The leaves to train. By default all but statistics and unmasked embeddings.
        valid: `valid(batch)` marks the real tokens, as for `one_shot`. Others add no loss.
        activations: The weight of the residual streams' error. Give 0 for a teacher that the
            model was not pruned from.
        mixed_precision: Whether float32 matrix products multiply in bfloat16, and sum in float32.
            Use it on hardware with bfloat16 instructions. On a CPU without them it is slower.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Returns:
        The trained `params`, and the `losses` of the steps.

    >>> fn = lambda p, x: x @ p["w"]
    >>> dense, x = {"w": jnp.array([[1.0], [2.0]])}, jnp.ones((4, 2))
    >>> params, masks = js.prune(dense, js.Unstructured(0.5))
    >>> options = dict(masks=masks, steps=20, optimizer=optax.sgd(2.0), loss="mse")
    >>> trained = js.distill(fn, params, [x], teacher=(fn, dense), **options).params["w"]
    >>> trained.round().tolist()
    [[0.0], [3.0]]
    """
    _check_arguments(params, teacher, loss, activations)
    if steps is not None:
        check_integer("steps", steps)
        if isinstance(batches, Iterable) and not isinstance(batches, Mapping | str):
            batches = itertools.islice(batches, steps)
    data = read_batches(batches, valid)
    steps = steps or len(data)
    masks = getattr(fn, "masks", {}) if masks is None else masks
    params = apply_masks(params, masks)
    leaves = flatten(params)
    weights = {
        path: jnp.asarray(leaves[path]).astype(wide_dtype(leaves[path]))
        for path in _trained_paths(params, where, masks)
    }
    _warn_of_unmasked_zeros(weights, masks)

    objective = _Objective((fn, params), teacher, loss, activations, mixed_precision)
    optimizer = _default_optimizer(steps) if optimizer is None else optimizer
    optimizer = sparsify(optimizer, {path: masks[path] for path in weights if path in masks})
    with progress_bar("Distilling", steps, not progress) as advance:
        schedule = itertools.islice(itertools.cycle(data), steps)
        weights, losses = _train(objective, optimizer, weights, schedule, advance)
    new = {path: _like(weight, leaves[path]) for path, weight in weights.items()}
    return DistillResult(replace_leaves(params, new), losses)


def _check_arguments(params: PyTree, teacher: Any, loss: Any, activations: Any) -> None:
    if not (isinstance(teacher, tuple | list) and len(teacher) == 2 and callable(teacher[0])):
        raise TypeError(
            f"teacher is a {type(teacher).__name__}, but it must be a pair (teacher_fn, "
            "teacher_params), such as (fn, dense_params)."
        )
    if is_traced((params, teacher[1])):
        raise TypeError("distill compiles its own steps and reports on them. Call it outside jit.")
    require_values(flatten(params))
    require_values(flatten(teacher[1]))
    check_loss(loss)
    check_number("activations", activations)


def _trained_paths(params: PyTree, where: "Selector | None", masks: Mapping[str, Any]) -> list[str]:
    leaves = flatten(params)
    if where is None:
        infos, boxes = default_registry().describe_tree(params), variables(params)
        chosen = [
            path
            for path in leaves
            if not is_statistic(path)
            and (path not in boxes or isinstance(boxes[path], nnx.Param))
            and (infos[path].role != "embedding" or path in masks)
        ]
    else:
        chosen = selected_paths(params, where)
    paths = [path for path in chosen if is_array(leaves[path]) and is_floating(leaves[path].dtype)]
    if not paths:
        raise ValueError("No floating leaf is selected, so nothing would train. Give where=.")
    return paths


def _warn_of_unmasked_zeros(weights: Arrays, masks: Mapping[str, Any]) -> None:
    unmasked = {p: w for p, w in weights.items() if p not in masks and w.ndim >= 2 and w.size}
    shares = jax.jit(lambda tree: {p: jnp.mean(w == 0) for p, w in tree.items()})(unmasked)
    if pruned := [path for path, share in shares.items() if 0.2 < share < 1]:
        warnings.warn(
            f"Training will fill in the zeros of {some(pruned)}, since they have no mask. Pass "
            "masks=, such as js.masks_from_zeros(params).",
            PruningWarning,
            stacklevel=3,
        )


def _like(weight: jax.Array, leaf: Any) -> Any:
    new = weight.astype(leaf.dtype)
    return place_like(new, leaf) if isinstance(leaf, jax.Array) else np.array(new)


def _default_optimizer(steps: int) -> optax.GradientTransformation:
    """Adam, with steps in proportion to the weights, so that one rate suits any model's scale."""
    warm_up = max(steps // 16, 1)
    # A short run has too few steps left to undo the noise of large ones.
    peak = RATE * min(max(steps / 256, 0.25), 1)

    def rate(count: jax.Array) -> jax.Array:
        return peak * jnp.minimum((count + 1) / warm_up, (steps - count) / max(steps - warm_up, 1))

    def scale(update: jax.Array, weight: jax.Array) -> jax.Array:
        kept = jnp.maximum(jnp.sum(weight != 0, dtype=weight.dtype), 1)
        typical = jnp.maximum(jnp.sqrt(jnp.sum(weight**2) / kept), 1e-2 * (weight.ndim < 2))
        return update * (VECTOR_RATE if weight.ndim < 2 else 1) * (typical + abs(weight)) / 2

    return optax.chain(
        optax.scale_by_adam(b2=0.95, eps=1e-12),
        optax.stateless_with_tree_map(scale),
        optax.scale_by_learning_rate(rate),
    )


def _train(
    objective: "_Objective",
    optimizer: optax.GradientTransformationExtraArgs,
    weights: Arrays,
    batches: Iterator[Batch],
    advance: Callable[..., None],
) -> tuple[Arrays, np.ndarray]:
    """The last weights that gave a finite loss, and the losses."""

    @functools.partial(jax.jit, donate_argnums=2)
    def update(weights: Arrays, grads: Arrays, state: Any, loss: jax.Array) -> tuple[Arrays, Any]:
        updates, state = optimizer.update(grads, state, weights, value=loss)
        return jax.tree.map(place_like, optax.apply_updates(weights, updates), weights), state

    # A copy, since the state is donated, and some optimizers keep the very weights in it.
    state = jax.tree.map(jnp.copy, optimizer.init(weights))
    good, first, losses, failures = weights, None, [], 0
    for batch in batches:
        loss, grads, finite = objective(weights, batch)
        losses.append(float(loss))
        if finite:
            good, first = weights, first or (batch, losses[-1])
            weights, state = update(weights, grads, state, loss)
        else:
            weights, failures = good, failures + 1
        del grads
        advance(note=f"loss {losses[-1]:.4g}")
        if failures >= max(MOST_FAILURES, len(losses) / 2):
            break

    if first:  # The last update has not been tried yet.
        loss, _, finite = objective(weights, first[0])
        if not finite:
            weights, failures = good, failures + 1
        elif loss - first[1] > abs(first[1]) + 1e-6:  # One batch may rise somewhat by chance.
            warnings.warn(
                f"distill raised the loss on its first batch from {first[1]:.3g} to {loss:.3g}. "
                "Give more steps or larger batches, or an optimizer with a lower rate.",
                RuntimeWarning,
                stacklevel=3,
            )
    if failures:
        warnings.warn(
            f"The loss or its gradient was not finite in {failures} of "
            f"{counted(len(losses), 'step')}. Each time, distill went back to the last weights "
            "that were finite. Check the batches and the teacher for NaN, or lower the rate.",
            RuntimeWarning,
            stacklevel=3,
        )
    return weights, np.array(losses, np.float32)


def _ends(losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = math.ceil(len(losses) / 10)
    return losses[:count], losses[-count:]


class _Objective:
    """The loss of some trained weights on a batch, its gradient, and whether all is finite."""

    def __init__(
        self, student: Any, teacher: Any, loss: Loss, activations: float, mixed_precision: bool
    ) -> None:
        self._mixed_precision = mixed_precision
        self._models, self._loss, self._activations = (student, teacher), loss, activations
        self._leaves = [
            jax.device_put({path: leaf for path, leaf in flatten(tree).items() if is_array(leaf)})
            for _, tree in self._models
        ]
        self._compiled = jax.jit(self._gradient, static_argnums=2)

    def __call__(self, weights: Arrays, batch: Batch) -> tuple[jax.Array, Arrays, jax.Array]:
        arrays, skeleton = Skeleton.split(batch.data)
        return self._compiled(weights, self._leaves, skeleton, arrays, distinct_masks(batch))

    def _gradient(
        self, weights: Arrays, leaves: list[Arrays], skeleton: Skeleton, arrays: Any, valid: Any
    ) -> tuple[jax.Array, Arrays, jax.Array]:
        batch, (student, teacher) = skeleton.fill(arrays), self._models
        target, target_streams = self._run(teacher, leaves[1], batch)

        def total(weights: Arrays) -> tuple[jax.Array, jax.Array]:
            cast = {path: weight.astype(leaves[0][path].dtype) for path, weight in weights.items()}
            output, streams = self._run(student, leaves[0] | cast, batch)
            loss = output_loss(self._loss, output, target, batch, valid)
            errors = [
                token_error(stream, target_streams[key], real[0])
                for key, stream in streams.items()
                if key in target_streams and len(real := real_tokens(valid, stream.shape)) == 1
            ]
            return loss + self._activations * sum(errors) / max(len(errors), 1), loss

        (whole, loss), grads = jax.value_and_grad(total, has_aux=True)(weights)
        # One sum finds any NaN or infinity, and also gradients whose squares would overflow.
        size = sum(jnp.sum(x**2) for x in jax.tree.leaves((grads, weights)))
        return loss, grads, jnp.isfinite(whole + size)

    def _run(self, model: tuple[Any, PyTree], leaves: Arrays, batch: Any) -> tuple[Any, dict]:
        fn, params = model[0], replace_leaves(model[1], leaves)
        traced = trace(fn, params, batch, inline=ALL_BUT_REMAT)
        program, streams = traced.program, _residual_streams(traced) if self._activations else {}
        if self._mixed_precision:
            program = round_products(program, jnp.bfloat16)
        extended = Program(program.inputs, program.ops, (*program.outputs, *streams.values()))
        results, count = extended.run(*traced.arrays(params, batch)), len(program.outputs)
        return traced.result.fill(results[:count]), dict(zip(streams, results[count:], strict=True))


def _residual_streams(traced: Traced) -> dict[Any, Value]:
    """The sums of a layer's result and another activation, by the layer's weight and their shape.

    Those keys pair the values of two programs, though one has lost channels. A scan or a remat
    that holds weights counts as one such sum.
    """
    weight = {value: path for path, value in traced.params.items() if value.ndim >= 2}
    layer: dict[Value, str | None] = dict.fromkeys(traced.args)  # For activations only.
    streams, seen = {}, collections.Counter[Any]()
    for op in traced.program.ops:
        data = [value for value in op.inputs if value in layer]
        matrices = [weight[value] for value in op.inputs if value in weight]
        if not data:
            weight.update(dict.fromkeys(op.outputs, matrices[0]) if matrices else {})
            continue
        is_product = op.name in ("dot_general", "conv_general_dilated")
        for result in op.outputs:
            alike = [value for value in data if math.prod(value.shape) == math.prod(result.shape)]
            layers = [path for value in alike if (path := layer[value])]
            is_sum = op.name == "add" and len(alike) == 2 and layer[alike[0]] != layer[alike[1]]
            is_block = bool(op.bodies and matrices) and any(v.shape == result.shape for v in data)
            if (is_sum or is_block) and result.is_inexact and result.ndim >= 2:
                name = (matrices[0] if is_block else layers[-1], result.shape)
                streams[name, seen[name]] = result
                seen[name] += 1
                layer[result] = None
            else:
                layer[result] = next(iter(matrices if is_product else layers), None)
    return streams
