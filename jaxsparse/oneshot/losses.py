"""How far a model's outputs are from those of a reference model."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.dtypes import is_floating, wide_dtype
from jaxsparse.oneshot.calibration.batches import Batch

Loss = Literal["kl", "mse"] | Callable[[Any, Any, Any], jax.Array]


def check_loss(loss: Any) -> None:
    """Requires the name of a loss, or a function."""
    if not callable(loss) and loss not in ("kl", "mse"):
        raise ValueError(
            f"loss={loss!r} is unknown. Give 'kl' for logits, 'mse' for other outputs, or a "
            "function (student_output, teacher_output, batch)."
        )


def distinct_masks(batch: Batch) -> list[np.ndarray]:
    """A batch's masks of real tokens, without repeats. They are the `valid` of this module."""
    return list({(mask.shape, mask.tobytes()): mask for mask in batch.valid.values()}.values())


def output_loss(loss: Loss, student: Any, teacher: Any, batch: Any, valid: Any) -> jax.Array:
    """The loss over the real tokens, as the mean over the floating arrays of the output."""
    if callable(loss):
        losses = jnp.asarray(loss(student, teacher, batch), jnp.float32)
        if valid and not losses.ndim:
            warnings.warn(
                "loss returns one number, so valid cannot leave the padding out of it. Return a "
                "loss for each token.",
                stacklevel=2,
            )
        return _mean(losses, _required_tokens(valid, (*losses.shape, 1))[..., 0])
    compare = _kl if loss == "kl" else _relative_mse
    pairs = _floating_pairs(student, teacher)
    return jnp.mean(jnp.stack([compare(s, t, _required_tokens(valid, t.shape)) for s, t in pairs]))


def token_error(student: jax.Array, teacher: jax.Array, real: Any) -> jax.Array:
    """The mean of each token's relative squared error: in a transformer, a few dwarf the rest."""
    student, teacher = (jnp.where(real, x.astype(wide_dtype(x)), 0) for x in (student, teacher))
    errors, sizes = (jnp.sum(x**2, axis=-1) for x in (student - teacher, teacher))
    # The floor keeps a token that is nearly zero from outweighing the others.
    sizes += 1e-3 * _mean(sizes, real.any(-1))
    return _mean(errors / jnp.where(sizes > 0, sizes, 1), real.any(-1))


def _relative_mse(student: jax.Array, teacher: jax.Array, real: Any) -> jax.Array:
    """The mean squared error over the teacher's mean square."""
    student, teacher = (jnp.where(real, x.astype(wide_dtype(x)), 0) for x in (student, teacher))
    scale = jnp.mean(teacher**2)
    return jnp.mean((student - teacher) ** 2) / jnp.where(scale > 0, scale, 1)


def _kl(student: jax.Array, teacher: jax.Array, real: Any) -> jax.Array:
    """The KL divergence of the student from the teacher, with logits along the last axis."""
    if teacher.shape[-1:] in ((), (1,)):
        raise ValueError(
            f"loss='kl' compares logits along the last axis, but an output has the shape "
            f"{teacher.shape}, for which it is always 0. Use loss='mse'."
        )
    log_q, log_p = (
        jax.nn.log_softmax(jnp.where(real, x.astype(wide_dtype(x)), 0)) for x in (student, teacher)
    )
    gap = jnp.where(log_p == -jnp.inf, 0, log_p - log_q)  # Masked logits would give 0 × NaN.
    return _mean(jnp.sum(jnp.exp(log_p) * gap, axis=-1), real[..., 0])


def _mean(values: jax.Array, real: Any) -> jax.Array:
    share = jnp.mean(real, dtype=jnp.float32)
    return jnp.mean(jnp.where(real, values, 0)) / jnp.where(share > 0, share, 1)


def real_tokens(valid: Any, shape: tuple[int, ...]) -> list[Any]:
    """The masks of `valid` that fit an array of this shape, each ready to broadcast against it.

    A pooled row counts if any of its tokens is real.
    """
    if not valid:
        return [np.ones((1,) * len(shape), bool)]
    fitting = [mask for mask in valid if mask.shape == shape[: mask.ndim]]
    rank = max(len(shape) - 1, 0)
    fitting = fitting or [
        mask.any(axis=tuple(range(rank, mask.ndim)))
        for mask in valid
        if mask.shape[:rank] == shape[:rank]
    ]
    return [mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)) for mask in fitting]


def _required_tokens(valid: Any, shape: tuple[int, ...]) -> Any:
    masks = real_tokens(valid, shape)
    if len(masks) != 1:
        shapes = " and ".join(str(mask.shape) for mask in valid)
        problem = "more than one fits" if masks else "that does not fit the leading axes of"
        raise ValueError(
            f"valid gives the shape {shapes}, and {problem} an output of shape {shape}. "
            "Have it return the one mask of the output's tokens."
        )
    return masks[0]


def _floating_pairs(student: Any, teacher: Any) -> list[tuple[jax.Array, jax.Array]]:
    shapes = [jax.tree.map(np.shape, output) for output in (student, teacher)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The model's output has the shapes {shapes[0]}, but the teacher's has {shapes[1]}. "
            "Have both return the same arrays, or give a function as loss."
        )
    pairs = zip(jax.tree.leaves(student), jax.tree.leaves(teacher), strict=True)
    floating = [(s, t) for s, t in pairs if isinstance(t, jax.Array) and is_floating(t.dtype)]
    if not floating:
        raise ValueError("fn returns no floating array. Have it return logits, not classes.")
    return floating
