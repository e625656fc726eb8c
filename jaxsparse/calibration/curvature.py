"""How much the model's result depends on each layer's outputs, from gradients of random probes.

A probe is noise whose covariance is the loss's curvature in the model's result. Pulled back to a
layer's outputs, its covariance is the Gauss-Newton matrix there. The gradient of the layer's weight
holds that, so scans, experts and convolutions need no code of their own. The gradient of the
layer's input tells how much each token matters there.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration.batches import Batch, TracedBatches, real_tokens
from jaxsparse.calibration.padding import pools_tokens
from jaxsparse.core.checks import is_finite
from jaxsparse.core.dtypes import is_floating, wide_dtype
from jaxsparse.core.errors import InputError
from jaxsparse.core.progress import Advance
from jaxsparse.ir.linear import LinearLayer
from jaxsparse.ir.load import ALL_CALLS, PLAIN_CALLS
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.primitives import GRADIENT_STOPS
from jaxsparse.ir.program import Op, Program, Value
from jaxsparse.ir.rewrite import rewrite
from jaxsparse.ir.trace import Skeleton

NamedLoss = Literal["mse", "kl"]
Gradients = list[dict[str, np.ndarray]]
"""Independent samples of the gradient of each weight, by path."""

_FEWEST_BATCHES = 8
_BATCHES_PER_PROBE = 4
_FEWEST_LOGITS = 64


class NoGradient(Exception):
    """The model's gradients say nothing of its layers. The message says why."""


class Probes(NamedTuple):
    """What the probes showed.

    Attributes:
        gradients: Those of the weights.
        token_energies: By batch number and path, the squared norm of the gradient at each token of
            the layer's input. It has the input's axes, with a length of 1 for the features. A
            weight that is shared, or used inside a loop or a remat, has none.
    """

    gradients: Gradients
    token_energies: dict[int, dict[str, np.ndarray]]


class PulledBack(NamedTuple):
    """One probe's part of `Probes`."""

    batch_number: int
    gradients: dict[str, np.ndarray]
    token_energies: dict[str, np.ndarray]


def num_probes(batches: int, samples: int, by_token: bool) -> int:
    """At least one for each sample. Fewer batches serve for those than for a fit."""
    if by_token:
        return max(batches, samples)
    return max(min(batches, _FEWEST_BATCHES), batches // _BATCHES_PER_PROBE, samples)


def probe(
    groups: Sequence[TracedBatches],
    leaves: Mapping[str, Any],
    paths: Collection[str],
    token_paths: Collection[str],
    loss: NamedLoss,
    samples: int,
    advance: Advance,
) -> Probes:
    """Pulls probes back through evenly spaced batches, or for `token_paths` through all.

    The gradients of the weights at `paths` are summed into that many `samples`.
    """
    totals: Gradients = []
    for _ in range(samples):
        totals.append({p: np.zeros(leaves[p].shape, wide_dtype(leaves[p])) for p in paths})

    energies: dict[int, dict[str, np.ndarray]] = {}
    batches = sum(len(group.batches) for group in groups)
    count = num_probes(batches, samples, bool(token_paths))
    for index, found in enumerate(pull_back(groups, leaves, paths, token_paths, loss, count)):
        energies[found.batch_number] = found.token_energies
        for path, gradient in found.gradients.items():
            totals[index % samples][path] += gradient
        advance()
    check_gradients(jax.tree.leaves(totals), jax.tree.leaves(energies))
    return Probes(totals, energies)


def pull_back(
    groups: Sequence[TracedBatches],
    leaves: Mapping[str, Any],
    paths: Collection[str],
    token_paths: Collection[str],
    loss: NamedLoss,
    count: int,
) -> Iterator[PulledBack]:
    """That many probes, one at a time, through evenly spaced batches."""
    batches: dict[int, tuple[Batch, AnalysedModel]] = {}
    for group in groups:
        for batch in group.batches:
            batches[batch.number] = batch, group.differentiable

    pullbacks: dict[AnalysedModel, _Pullback] = {}
    for index in range(count):
        batch, model = batches[index * len(batches) // count]
        if model not in pullbacks:
            pooled = pools_tokens(model.inlined(ALL_CALLS), batch)
            pullbacks[model] = _Pullback(model, leaves, paths, token_paths, loss, pooled)
        yield PulledBack(batch.number, *pullbacks[model](batch, seed=index))


def check_loss(loss: Any) -> None:
    """Requires a `NamedLoss`."""
    if loss not in ("mse", "kl"):
        raise ValueError(f"loss={loss!r} is unknown. Give 'kl' for logits, or 'mse'.")


def check_gradients(gradients: Sequence[np.ndarray], others: Sequence[np.ndarray] = ()) -> None:
    """Raises `NoGradient` unless all are finite, and some of the `gradients` are not zero."""
    if not all(map(is_finite, [*gradients, *others])):
        raise NoGradient("its gradients hold NaN or infinity")
    if not any(gradient.any() for gradient in gradients):
        raise NoGradient("its result has no gradient. Have it return logits, not classes")


class _Pullback:
    """The gradients of `probe · result`, compiled for one shape of batch."""

    def __init__(
        self,
        model: AnalysedModel,
        leaves: Mapping[str, Any],
        paths: Collection[str],
        token_paths: Collection[str],
        loss: str,
        pooled: bool,
    ) -> None:
        self._pooled = pooled
        model = model.inlined(PLAIN_CALLS)
        self._layers = _plain_layers(model, token_paths)
        program = _with_input_offsets(model.program, self._layers)
        self._program = rewrite(program, _without_gradient_stops)
        shapes = [value.shape for value in self._program.outputs if value.is_inexact]
        if loss == "kl" and any(shape[-1:] in ((), (1,)) for shape in shapes):
            raise ValueError(
                "loss='kl' compares logits along the last axis, but fn returns the shapes "
                f"{shapes}. Use loss='mse'."
            )
        self._probe = _kl_probe if loss == "kl" else _mse_probe
        self._paths = list(model.params)
        self._weights = {path: leaves[path] for path in paths}
        self._others = {path: leaves[path] for path in model.params if path not in paths}
        self._compiled = jax.jit(self._pull_back)

    def __call__(
        self, batch: Batch, seed: int
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The gradient of each weight, and the energies of the tokens."""
        arrays, _ = Skeleton.split(batch.data)
        masks = batch.distinct_masks()
        try:
            results, has_nan = self._compiled(self._weights, self._others, arrays, masks, seed)
        except (ValueError, NotImplementedError) as error:  # A while loop, or a callback.
            reason = str(error).splitlines()[0]
            raise NoGradient(f"JAX cannot differentiate it ({reason})") from None
        if has_nan:
            raise InputError(
                "fn returns NaN for some of the batches, before anything is pruned. Check them and "
                "the params. If the padding is at fault, mark it with valid=."
            )
        return jax.device_get(results)

    def _pull_back(
        self, weights: Any, others: Any, arrays: Any, masks: Any, seed: Any
    ) -> tuple[Any, jax.Array]:
        offsets = []
        for layer in self._layers:
            offsets.append(jnp.zeros(layer.activation.shape, layer.activation.dtype))
        gradient = jax.grad(self._probed, argnums=(0, 1), has_aux=True)
        (by_weight, by_input), has_nan = gradient(weights, offsets, others, arrays, masks, seed)
        energies = {}
        for layer, own in zip(self._layers, by_input, strict=True):
            squares = own.astype(wide_dtype(own)) ** 2
            energies[layer.path] = squares.sum(layer.activation_axes.inputs, keepdims=True)
        return (by_weight, energies), has_nan

    def _probed(
        self, weights: Any, offsets: Any, others: Any, arrays: Any, masks: Any, seed: Any
    ) -> tuple[jax.Array, jax.Array]:
        """`probe · result`, and whether the result has NaN at a real token."""
        leaves = others | weights
        results = self._program.run(*(leaves[path] for path in self._paths), *arrays, *offsets)
        outputs = [y for y in map(jnp.asarray, results) if is_floating(y.dtype) and y.size]
        keys = jax.random.split(jax.random.key(seed), len(outputs))
        total = jnp.zeros(())
        has_nan = jnp.zeros((), bool)
        for key, output in zip(keys, outputs, strict=True):
            y = jnp.atleast_1d(output.astype(wide_dtype(output)))
            real = jnp.bool(True)
            for mask in real_tokens(masks, y.shape, self._pooled):
                real = real & mask
            has_nan |= jnp.any(real & jnp.isnan(y))
            real = real & jnp.isfinite(y)
            noise = self._probe(key, jax.lax.stop_gradient(y), real)
            total += jnp.sum(jnp.where(real, noise * y, 0)).astype(total.dtype)
        return total, has_nan


def _plain_layers(model: AnalysedModel, paths: Collection[str]) -> list[LinearLayer]:
    """The layers of those weights that have only one, in the outermost program."""
    plain = []
    for path in paths:
        layers = model.layers_of(path)
        if len(layers) == 1 and layers[0].has_activation_operand and not layers[0].step.scopes:
            plain.append(layers[0])
    return plain


def _with_input_offsets(program: Program, layers: Sequence[LinearLayer]) -> Program:
    """The program with one more input for each layer, which is added to that layer's input."""
    offsets = [Value(layer.activation.aval) for layer in layers]
    replaced = {}
    for layer, offset in zip(layers, offsets, strict=True):
        function = functools.partial(_apply_with_offset, layer)
        replaced[layer.op] = layer.op.replaced(function, (*layer.op.inputs, offset))
    ops = tuple(replaced.get(op, op) for op in program.ops)
    return Program((*program.inputs, *offsets), ops, program.outputs)


def _apply_with_offset(layer: LinearLayer, *arrays: Any) -> list[Any]:
    *operands, offset = arrays
    operands[1 - layer.operand] = operands[1 - layer.operand] + offset
    return layer.op.bind(*operands)


def _without_gradient_stops(op: Op) -> list[Op] | None:
    """A layer that is frozen in training still matters to the result."""
    return [op.replaced(lambda x: [x])] if op.name in GRADIENT_STOPS else None


def _kl_probe(key: jax.Array, y: jax.Array, real: jax.Array) -> jax.Array:
    """Its covariance is diag(p) − p pᵀ, the Fisher information of the logits y."""
    p = jnp.where(real, jax.nn.softmax(y, where=real), 0)
    noise = jnp.sqrt(p) * jax.random.rademacher(key, p.shape, p.dtype)
    return noise - p * noise.sum(-1, keepdims=True)


def _mse_probe(key: jax.Array, y: jax.Array, real: jax.Array) -> jax.Array:
    """Each feature counts relative to its own size, so that a few large ones do not decide."""

    def centred(x: jax.Array) -> jax.Array:
        x = jnp.where(real, x, 0)
        if x.ndim > 1 and x.shape[-1] >= _FEWEST_LOGITS:
            # A language model's logits share an offset, which dwarfs them and means nothing.
            return x - x.mean(-1, keepdims=True)
        return x

    squares = jnp.mean(centred(y) ** 2, tuple(range(y.ndim - 1)), keepdims=True)
    sizes = (squares + squares.mean()) * y.shape[-1]
    noise = jax.random.rademacher(key, y.shape, y.dtype)
    return centred(noise * jax.lax.rsqrt(jnp.where(sizes > 0, sizes, 1)))
