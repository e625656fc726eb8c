"""How far a model's outputs are from those of a reference model."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration.batches import real_tokens
from jaxsparse.core.dtypes import is_floating, wide_dtype

Loss = Literal["kl", "mse"] | Callable[[Any, Any, Any], jax.Array]

_MASKED_LOGIT = -9e3
"""Models mask with −10,000 at the least, which bfloat16 rounds up."""


def check_loss(loss: Any) -> None:
    """Requires the name of a loss, or a function."""
    if not callable(loss) and loss not in ("kl", "mse"):
        raise ValueError(
            f"loss={loss!r} is unknown. Give 'kl' for logits, 'mse' for other outputs, or a "
            "function (student_output, teacher_output, batch)."
        )


def output_loss(
    loss: Loss, student: Any, teacher: Any, batch: Any, masks: Any, pooled: bool = False
) -> jax.Array:
    """The loss over the real tokens, as the mean over the floating arrays of the output.

    `masks` are the batch's `distinct_masks`, and `pooled` is what `pools_tokens` says of it.
    """
    if callable(loss):
        by_token = jnp.asarray(loss(student, teacher, batch), jnp.float32)
        if masks and not by_token.ndim:
            warnings.warn(
                "loss returns one number, so valid cannot leave the padding out of it. Return a "
                "loss for each token.",
                stacklevel=2,
            )
        real = _required_tokens(masks, (*by_token.shape, 1))
        return _mean(by_token, real[..., 0])
    compare = _kl if loss == "kl" else _relative_mse
    losses = []
    for ours, theirs in _floating_pairs(student, teacher):
        losses.append(compare(ours, theirs, _required_tokens(masks, theirs.shape, pooled)))
    return jnp.mean(jnp.stack(losses))


def token_error(student: jax.Array, teacher: jax.Array, real: Any) -> jax.Array:
    """The mean of each token's relative squared error: in a transformer, a few dwarf the rest."""
    real = real & ~_masked_logits(student, teacher)
    student = _real_entries(student, real)
    teacher = _real_entries(teacher, real)
    errors = jnp.sum((student - teacher) ** 2, axis=-1)
    sizes = jnp.sum(teacher**2, axis=-1)
    # The floor keeps a token that is nearly zero from outweighing the others.
    sizes += 1e-3 * _mean(sizes, real.any(-1))
    return _mean(errors / jnp.where(sizes > 0, sizes, 1), real.any(-1))


def _relative_mse(student: jax.Array, teacher: jax.Array, real: Any) -> jax.Array:
    """The mean squared error over the teacher's mean square."""
    real = real & ~_masked_logits(student, teacher)
    student = _real_entries(student, real)
    teacher = _real_entries(teacher, real)
    scale = jnp.mean(teacher**2)
    return jnp.mean((student - teacher) ** 2) / jnp.where(scale > 0, scale, 1)


def _kl(student: jax.Array, teacher: jax.Array, real: Any) -> jax.Array:
    """The KL divergence of the student from the teacher, with logits along the last axis."""
    if teacher.shape[-1:] in ((), (1,)):
        raise ValueError(
            "loss='kl' compares logits along the last axis, but an output has the shape "
            f"{teacher.shape}, for which it is always 0. Use loss='mse'."
        )
    log_q = jax.nn.log_softmax(_real_entries(student, real))
    log_p = jax.nn.log_softmax(_real_entries(teacher, real))
    gap = jnp.where(log_p == -jnp.inf, 0, log_p - log_q)  # Masked logits would give 0 × NaN.
    return _mean(jnp.sum(jnp.exp(log_p) * gap, axis=-1), real[..., 0])


def _masked_logits(student: jax.Array, teacher: jax.Array) -> jax.Array:
    """The logits that both models rule out. They would make an error NaN, or dwarf the others."""
    teacher = _widened(teacher)
    return (_widened(student) == teacher) & (teacher <= _MASKED_LOGIT)


def _real_entries(array: jax.Array, real: Any) -> jax.Array:
    return jnp.where(real, _widened(array), 0)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(wide_dtype(array))


def _mean(values: jax.Array, real: Any) -> jax.Array:
    share = jnp.mean(real, dtype=jnp.float32)
    return jnp.mean(jnp.where(real, values, 0)) / jnp.where(share > 0, share, 1)


def _required_tokens(masks: Any, shape: tuple[int, ...], pooled: bool = False) -> Any:
    fitting = real_tokens(masks, shape, pooled)
    if len(fitting) != 1:
        shapes = " and ".join(str(mask.shape) for mask in masks)
        problem = "more than one fits" if fitting else "that does not fit the leading axes of"
        raise ValueError(
            f"valid gives the shape {shapes}, and {problem} an output of shape {shape}. "
            "Have it return the one mask of the output's tokens."
        )
    return fitting[0]


def _floating_pairs(student: Any, teacher: Any) -> list[tuple[jax.Array, jax.Array]]:
    student_shapes = jax.tree.map(np.shape, student)
    teacher_shapes = jax.tree.map(np.shape, teacher)
    if student_shapes != teacher_shapes:
        raise ValueError(
            f"The model's output has the shapes {student_shapes}, but the teacher's has "
            f"{teacher_shapes}. Have both return the same arrays, or give a function as loss."
        )
    pairs = []
    for ours, theirs in zip(jax.tree.leaves(student), jax.tree.leaves(teacher), strict=True):
        if isinstance(theirs, jax.Array) and is_floating(theirs.dtype):
            pairs.append((ours, theirs))
    if not pairs:
        raise ValueError("fn returns no floating array. Have it return logits, not classes.")
    return pairs
