"""How much the model's result depends on each layer's outputs, from gradients of random probes.

A probe is noise whose covariance is the loss's curvature in the model's result. Pulled back to a
layer's outputs, its covariance is the Gauss-Newton matrix there. The gradient of the layer's weight
holds that, so scans, experts and convolutions need no code of their own.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.dtypes import is_floating, wide_dtype
from jaxsparse.core.paths import flatten
from jaxsparse.ir.program import Op
from jaxsparse.ir.rewrite import rewrite
from jaxsparse.ir.trace import Skeleton, trace
from jaxsparse.oneshot.calibration.batches import Batch
from jaxsparse.oneshot.losses import distinct_masks, real_tokens

NamedLoss = Literal["mse", "kl"]
Gradients = list[dict[str, np.ndarray]]
"""Independent samples of the gradient of each weight, by path."""

_FEWEST_BATCHES = 8
_BATCHES_PER_PROBE = 4
_WIDE = 64


class NoGradient(Exception):
    """The model's gradients say nothing of its layers. The message says why."""


def probed_batches(batches: Sequence[Batch], samples: int) -> list[Batch]:
    """An even selection, at least one for each sample. Fewer batches serve here than for a fit."""
    count = max(min(len(batches), _FEWEST_BATCHES), len(batches) // _BATCHES_PER_PROBE, samples)
    return [batches[index * len(batches) // count] for index in range(count)]


def probe_gradients(
    fn: Callable[[Any, Any], Any],
    params: Any,
    batches: Sequence[Batch],
    paths: Collection[str],
    loss: NamedLoss,
    samples: int,
    advance: Callable[[], None],
) -> Gradients:
    """Pulls a probe back through each batch, and sums the results into that many samples."""
    leaves = flatten(params)
    compiled: dict[Any, Callable[..., Any]] = {}
    totals: Gradients = [
        {path: np.zeros(leaves[path].shape, wide_dtype(leaves[path])) for path in paths}
        for _ in range(samples)
    ]
    for index, batch in enumerate(batches):
        if (signature := batch.signature()) not in compiled:
            compiled[signature] = _pullback(fn, params, batch, paths, loss)
        for path, gradient in compiled[signature](batch, index).items():
            totals[index % samples][path] += np.asarray(gradient)
        advance()
    every = [gradient for total in totals for gradient in total.values()]
    if not all(np.isfinite(gradient).all() for gradient in every):
        raise NoGradient("its gradients hold NaN or infinity")
    if not any(gradient.any() for gradient in every):
        raise NoGradient("its result has no gradient. Have it return logits, not classes")
    return totals


def _pullback(
    fn: Callable[[Any, Any], Any], params: Any, batch: Batch, paths: Collection[str], loss: str
) -> Callable[[Batch, int], dict[str, jax.Array]]:
    traced = trace(fn, params, batch.data)
    program, leaves = rewrite(traced.program, _unstopped), flatten(params)
    shapes = [value.shape for value in program.outputs if value.is_inexact]
    if loss == "kl" and any(shape[-1:] in ((), (1,)) for shape in shapes):
        raise ValueError(
            f"loss='kl' compares logits along the last axis, but fn returns the shapes {shapes}. "
            "Use loss='mse'."
        )

    def probed(weights: Any, others: Any, data: Any, valid: Any, seed: Any) -> jax.Array:
        outputs = program.run(*map((others | weights).get, traced.params), *data)
        outputs = [y for y in map(jnp.asarray, outputs) if is_floating(y.dtype) and y.size]
        total = jnp.zeros(())
        for key, y in zip(
            jax.random.split(jax.random.key(seed), len(outputs)), outputs, strict=True
        ):
            y = jnp.atleast_1d(y.astype(wide_dtype(y)))
            real = functools.reduce(jnp.logical_and, real_tokens(valid, y.shape), jnp.isfinite(y))
            probe = (_kl_probe if loss == "kl" else _mse_probe)(key, jax.lax.stop_gradient(y), real)
            total += jnp.sum(jnp.where(real, probe * y, 0)).astype(total.dtype)
        return total

    gradient = jax.jit(jax.grad(probed))
    weights = {path: leaves[path] for path in paths}
    others = {path: leaves[path] for path in traced.params if path not in weights}

    def run(batch: Batch, seed: int) -> dict[str, jax.Array]:
        arguments = weights, others, Skeleton.split(batch.data)[0], distinct_masks(batch), seed
        try:
            return gradient(*arguments)
        except (ValueError, NotImplementedError) as error:  # A while loop, or a callback.
            raise NoGradient(
                f"JAX cannot differentiate it ({str(error).splitlines()[0]})"
            ) from None

    return run


def _unstopped(op: Op) -> list[Op] | None:
    """A layer that is frozen in training still matters to the result."""
    return [op.replaced(lambda x: [x])] if op.name == "stop_gradient" else None


def _kl_probe(key: jax.Array, logits: jax.Array, real: jax.Array) -> jax.Array:
    """Its covariance is diag(p) − p pᵀ, the Fisher information of the logits."""
    p = jnp.where(real, jax.nn.softmax(logits, where=real), 0)
    noise = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, p.dtype)
    return noise - p * noise.sum(-1, keepdims=True)


def _mse_probe(key: jax.Array, y: jax.Array, real: jax.Array) -> jax.Array:
    """Each feature counts relative to its own size, so that a few large ones do not decide."""

    def centred(x: jax.Array) -> jax.Array:
        # A language model's logits share an offset, which dwarfs them and means nothing.
        x = jnp.where(real, x, 0)
        return x - x.mean(-1, keepdims=True) if x.ndim > 1 and x.shape[-1] >= _WIDE else x

    squares = jnp.mean(centred(y) ** 2, tuple(range(y.ndim - 1)), keepdims=True)
    sizes = (squares + squares.mean()) * y.shape[-1]
    noise = jax.random.rademacher(key, y.shape, y.dtype)
    return centred(noise * jax.lax.rsqrt(jnp.where(sizes > 0, sizes, 1)))
