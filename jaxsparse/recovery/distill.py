"""`distill`: training a pruned model toward the dense one."""

import dataclasses
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxsparse.calibration.batches import Batch, read_batches, trace_batches
from jaxsparse.calibration.mistakes import require_no_nan_leaves
from jaxsparse.core.checks import check_integer, check_number, check_outside_jit
from jaxsparse.core.dtypes import is_floating, wide_dtype
from jaxsparse.core.messages import counted
from jaxsparse.core.nnx_state import for_inference
from jaxsparse.core.paths import PyTree, flatten, replace_leaves, variables
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.core.selectors import Selector, selected_paths
from jaxsparse.core.sharding import place_like
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.ir.trace import is_array
from jaxsparse.masks.apply import apply_masks, require_values
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.registry import default_registry
from jaxsparse.masks.roles import is_statistic
from jaxsparse.recovery.distill_loop import train
from jaxsparse.recovery.losses import (
    Loss,
    check_loss,
)
from jaxsparse.recovery.objective import Objective, TracedModel
from jaxsparse.storage.saved_steps import next_step
from jaxsparse.training import sparsify

RATE = 4e-3
"""The default optimizer's largest step, as a share of the size of a weight."""
VECTOR_RATE = 5
"""How much faster biases and scales learn. They are few, so their gradients are less noisy."""


class DistillWarning(RuntimeWarning):
    """One of a `DistillResult`'s notes, with advice on the arguments of `distill`."""


@dataclasses.dataclass(frozen=True, repr=False)
class DistillResult:
    """The trained model.

    Attributes:
        params: The new params, with the container, the dtypes and the shardings of the old.
        losses: The loss of the output at each step, before that step's update. It is not finite
            for a step that was skipped.
        kept_step: The step, counted from 1, whose update gave `params`. It is the last unless
            something went wrong, and 0 if they are the params that were given.
        notes: What went wrong, if anything. Each was a warning too.
    """

    params: Any
    losses: np.ndarray
    kept_step: int
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        finite = self.losses[np.isfinite(self.losses)]
        tenth = math.ceil(len(finite) / 10)
        first = finite[:tenth].mean()
        last = finite[-tenth:].mean()
        words = f"{counted(len(self.losses), 'step')}, loss {first:.3g} to {last:.3g}"
        if self.kept_step < len(self.losses):
            words += f", with the weights of step {self.kept_step}"
        return f"DistillResult({words})"


def distill(
    fn: Callable[[Any, Any], Any],
    params: PyTree,
    batches: Iterable[Any],
    *,
    teacher: tuple[Callable[[Any, Any], Any], PyTree],
    masks: Mapping[str, Any] | None = None,
    keep_zeros: bool = True,
    steps: int | None = None,
    optimizer: optax.GradientTransformation | None = None,
    rate: float | None = None,
    loss: Loss = "mse",
    where: "Selector | None" = None,
    valid: Callable[[Any], Any] | None = None,
    activations: float = 10.0,
    mixed_precision: bool = False,
    progress: bool = True,
) -> DistillResult:
    """Trains a masked or shrunk model to give the outputs of the dense one. It needs no labels.

    It minimizes `loss(output, teacher's output) + activations × A`, where A is the mean relative
    squared error of the residual streams, at each place where both models add a layer's result to
    one (compare Kurtic et al., 2023, "Sparse Fine-tuning for Inference Acceleration of Large
    Language Models").

    A batch whose loss or gradient is not finite is skipped. If training diverges, the result has
    the last weights from before that. Both come with a `RuntimeWarning`.

    Args:
        fn: `fn(params, batch)` runs the pruned model, for inference.
        params: Its params, as any tree. They are left as they are. NNX models run in inference
            mode, and the new one is in the mode of the old.
        batches: Any iterable, of which at most `steps` batches are read and held. If there are
            fewer, they are used again. Each shape is compiled anew.
        teacher: `(teacher_fn, teacher_params)`, usually the model before pruning.
        masks: What stays exactly zero. By default, the `masks` of a shrunk `fn`.
        keep_zeros: Whether a weight that was plainly pruned keeps its zeros, even without a mask.
        steps: The number of updates. By default, one for each batch.
        optimizer: Any of optax's. It sees `{path: array}` of the trained leaves, in at least
            float32. By default Adam with warm-up and decay, at rates relative to the weights.
        rate: The default optimizer's largest step, as a share of a weight's size: 0.004 unless
            given. A fine-tuned classifier may need a tenth of that.
        loss: `"mse"`, relative to the teacher's mean square, suits any output. `"kl"` does better
            for logits along the last axis, and means nothing for other outputs. A function
            `(student_output, teacher_output, batch)` returns one number, or one for each token.
        where: The leaves to train. By default all but statistics and unmasked embeddings.
        valid: `valid(batch)` marks the real tokens, as for `one_shot`. Others add no loss.
        activations: The weight of the residual streams' error. Give 0 for a teacher that the
            model was not pruned from.
        mixed_precision: Whether float32 matmuls multiply in bfloat16, and sum in float32.
            Use it on hardware with bfloat16 instructions. On a CPU without them it is slower.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Returns:
        The trained `params`, the `losses` of the steps, and the `kept_step`.

    Raises:
        ValueError: The loss is not finite on any batch.

    >>> fn = lambda p, x: x @ p["w"]
    >>> dense, x = {"w": jnp.array([[1.0], [2.0]])}, jnp.ones((4, 2))
    >>> params, masks = js.prune(dense, js.Unstructured(0.5))
    >>> options = dict(masks=masks, steps=20, optimizer=optax.sgd(2.0))
    >>> trained = js.distill(fn, params, [x], teacher=(fn, dense), **options).params["w"]
    >>> trained.round().tolist()
    [[0.0], [3.0]]
    """
    _check_arguments(params, teacher, loss, activations)
    if rate is not None:
        check_number("rate", rate)
        if optimizer is not None:
            raise ValueError(
                "rate= is for the default optimizer. Give your own optimizer its rate."
            )
    if steps is not None:
        check_integer("steps", steps)
        if isinstance(batches, Iterable) and not isinstance(batches, Mapping | str):
            batches = itertools.islice(batches, steps)
    data = read_batches(batches, valid)
    steps = steps or len(data)
    masks = getattr(fn, "masks", {}) if masks is None else masks
    params = apply_masks(params, masks)
    leaves = flatten(params)
    paths = _trained_paths(params, where, masks)
    student = _traced(fn, params, data)
    if keep_zeros:
        layouts = read_layouts(student.groups[0].model.uses, params, doubt_unused=False)
        masks = {**masks, **earlier_masks(params, masks, layouts)}
    weights = {path: jnp.asarray(leaves[path]).astype(wide_dtype(leaves[path])) for path in paths}

    objective = Objective(student, _traced(*teacher, data), loss, activations, mixed_precision)
    if optimizer is None:
        optimizer = _default_optimizer(steps, RATE if rate is None else rate)
    optimizer = sparsify(optimizer, {path: masks[path] for path in weights if path in masks})
    saved = next_step("distill")
    first_of_a_shape = {group.batches[0].number for group in student.groups}
    costs = [0 if step in first_of_a_shape else 1 for step in range(steps)]
    with progress_bar("Distilling", steps, not progress, costs=costs) as advance:
        run = functools.partial(train, objective, optimizer, weights, data, steps, advance, saved)
        weights, kept_step, losses, problems = saved.result(run)
    for problem, advice in problems.items():
        warnings.warn(f"{problem} {advice}", DistillWarning, stacklevel=2)
    new = {path: _like(weight, leaves[path]) for path, weight in weights.items()}
    return DistillResult(replace_leaves(params, new), losses, kept_step, tuple(problems))


def _traced(fn: Callable[[Any, Any], Any], params: PyTree, batches: list[Batch]) -> TracedModel:
    params = for_inference(params)
    return TracedModel(flatten(params), trace_batches(fn, params, batches))


def _check_arguments(params: PyTree, teacher: Any, loss: Any, activations: Any) -> None:
    if not (isinstance(teacher, tuple | list) and len(teacher) == 2 and callable(teacher[0])):
        raise TypeError(
            f"teacher is a {type(teacher).__name__}, but it must be a pair (teacher_fn, "
            "teacher_params), such as (fn, dense_params)."
        )
    check_outside_jit("js.distill", (params, teacher[1]))
    require_values(flatten(params))
    require_values(flatten(teacher[1]))
    require_no_nan_leaves(params)
    check_loss(loss)
    check_number("activations", activations)


def _trained_paths(params: PyTree, where: "Selector | None", masks: Mapping[str, Any]) -> list[str]:
    leaves = flatten(params)
    chosen = _trained_by_default(params, masks) if where is None else selected_paths(params, where)
    paths = [path for path in chosen if is_array(leaves[path]) and is_floating(leaves[path].dtype)]
    if not paths:
        raise ValueError("No floating leaf is selected, so nothing would train. Give where=.")
    return paths


def _trained_by_default(params: PyTree, masks: Mapping[str, Any]) -> list[str]:
    """All but statistics, other state of an NNX model, and embeddings without a mask."""
    infos = default_registry().describe_tree(params)
    boxes = variables(params)
    paths = []
    for path in flatten(params):
        is_state = is_statistic(path) or (path in boxes and not isinstance(boxes[path], nnx.Param))
        is_dense_embedding = infos[path].role == "embedding" and path not in masks
        if not is_state and not is_dense_embedding:
            paths.append(path)
    return paths


def _like(weight: jax.Array, leaf: Any) -> Any:
    new = weight.astype(leaf.dtype)
    return place_like(new, leaf) if isinstance(leaf, jax.Array) else np.array(new)


def _default_optimizer(steps: int, rate: float) -> optax.GradientTransformation:
    """Adam, with steps in proportion to the weights, so that one rate suits any model's scale."""
    warm_up = max(steps // 16, 1)
    # A short run has too few steps left to undo the noise of large ones.
    peak = rate * min(max(steps / 256, 1 / 16), 1)

    def schedule(count: jax.Array) -> jax.Array:
        rising = (count + 1) / warm_up
        falling = (steps - count) / max(steps - warm_up, 1)
        return peak * jnp.minimum(rising, falling)

    def scale(update: jax.Array, weight: jax.Array) -> jax.Array:
        kept = jnp.maximum(jnp.sum(weight != 0, dtype=weight.dtype), 1)
        typical = jnp.sqrt(jnp.sum(weight**2) / kept)
        if weight.ndim < 2:
            update = update * VECTOR_RATE
            typical = jnp.maximum(typical, 1e-2)  # A bias may start at zero.
        return update * (typical + abs(weight)) / 2

    return optax.chain(
        optax.scale_by_adam(b2=0.95, eps=1e-12),
        optax.stateless_with_tree_map(scale),
        optax.scale_by_learning_rate(schedule),
    )
