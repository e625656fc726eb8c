"""Refitting an encoder's remaining blocks, so that its stream follows the dense model's.

The two layers of each block that add to the stream are refitted in turn, by ridge regression. The
MLP before a gap is fitted to the dense stream after the gap, and so stands in for the removed
blocks. The norm that ends the last removed block takes the place of its own.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration import statistics
from jaxsparse.calibration.linalg import ridge
from jaxsparse.calibration.refit import refit
from jaxsparse.calibration.statistics import Statistics
from jaxsparse.core.checks import is_finite
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.masks.earlier import earlier_masks
from jaxsparse.masks.registry import Registry
from jaxsparse.models.blocks import BlockInput, activations, block_modules, embed, run_block
from jaxsparse.models.encoder import Encoder
from jaxsparse.storage.saved_steps import next_step, steps_saved

_DAMPING = 2.0
"""The ridge, in units of an input's energy, if there is one token for each input."""


class _Block(NamedTuple):
    """The part of a block that compiled code depends on: its module, and its layers' paths."""

    module: nn.Module
    attention_output: str
    mlp_output: str
    output_norm: str


def refit_blocks(
    model: Encoder,
    params: PyTree,
    small: Encoder,
    batches: Sequence[Any],
    kept: Sequence[int],
    *,
    progress: bool,
) -> dict[str, PyTree]:
    """The params of each block of `small`, which has only the `kept` blocks of `model`."""
    name = model.architecture.block.format
    depth = model.config.depth
    first_gap = min(set(range(depth)) - set(kept))
    real = [np.asarray(batch["attention_mask"]) != 0 for batch in batches]
    dense = _DenseModel(model, params, batches)
    inputs = dense.inputs
    dense.run_to(kept[0])

    result = {}
    # The blocks before the first gap have at most one layer to refit, and most have none.
    costs = [1 if index > first_gap else 0 for index in kept]
    with progress_bar("Refitting blocks", len(kept), not progress, costs=costs) as advance:
        for place, block in enumerate(_blocks(small, params, batches[0])):
            index = kept[place]
            end = kept[place + 1] if place + 1 < len(kept) else depth
            own = params[name(index)]
            targets = dense.run_to(end)
            layers = []
            if index > first_gap:
                layers.append(block.attention_output)
            if end > first_gap:
                layers.append(block.mlp_output)
            restored = steps_saved() > 0
            for layer in layers:
                fit = functools.partial(
                    _refit_layer, block, own, layer, inputs, targets[layer], real
                )
                changes = next_step(f"{name(place)}/{layer}").result(fit)
                own = replace_leaves(own, jax.device_put(changes))
            own = own | {block.output_norm: params[name(end - 1)][block.output_norm]}
            result[name(place)] = own
            inputs = [run_block(block.module, own, x) for x in inputs] if layers else dense.inputs
            advance(restored=restored)
    return result


class _DenseModel:
    """Takes the batches through the dense model.

    Attributes:
        inputs: For each batch, those of the next block.
    """

    def __init__(self, model: Encoder, params: PyTree, batches: Sequence[Any]) -> None:
        self.inputs = [embed(model, params, batch) for batch in batches]
        self._name = model.architecture.block.format
        self._params = params
        self._blocks = _blocks(model, params, batches[0])
        self._next = 0

    def run_to(self, end: int) -> dict[str, list[jax.Array]]:
        """Runs the blocks before `end`.

        Returns:
            The streams after the first attention and the last MLP, by their output layers.
        """
        targets: dict[str, list[jax.Array]] = {}
        for index in range(self._next, end):
            block = self._blocks[index]
            params = self._params[self._name(index)]
            results = [_run_with_streams(block, params, x) for x in self.inputs]
            self.inputs = [inputs for inputs, _ in results]
            attention = block.attention_output
            if index == self._next:
                targets[attention] = [streams[attention] for _, streams in results]
            targets[block.mlp_output] = [streams[block.mlp_output] for _, streams in results]
        self._next = end
        return targets


def _blocks(model: Encoder, params: PyTree, batch: Any) -> list[_Block]:
    architecture = model.architecture
    assert architecture.output_norm is not None
    paths = architecture.attention_output, architecture.mlp_output, architecture.output_norm
    return [_Block(module, *paths) for module in block_modules(model, params, batch)]


@jax.jit(static_argnums=0)
def _run_with_streams(
    block: _Block, params: PyTree, inputs: BlockInput
) -> tuple[BlockInput, dict[str, jax.Array]]:
    """The next block's inputs, and the stream just after each of two layers has added to it."""
    found = activations(block.module, params, inputs)
    return inputs._replace(stream=found[""].output), _streams(block, found)


def _streams(block: _Block, found: dict[str, Any]) -> dict[str, jax.Array]:
    attention = found[block.attention_output].output
    tokens = attention.shape[1]  # An encoder's last block may compute only the first.
    return {
        block.attention_output: found[""].input[:, :tokens] + attention,
        block.mlp_output: found[block.output_norm].input,
    }


def _refit_layer(
    block: _Block,
    params: PyTree,
    layer: str,
    inputs: Sequence[BlockInput],
    targets: Sequence[jax.Array],
    real: Sequence[np.ndarray],
) -> dict[str, jax.Array]:
    """The leaves with which a layer brings the stream closest to its targets."""
    total = Statistics(None, None)
    for arguments, target, flags in zip(inputs, targets, real, strict=True):
        total = statistics.add(total, _measure(block, layer, params, arguments, target, flags))

    leaves = flatten(params)
    kernel = f"{layer}/kernel"
    bias = f"{layer}/bias"
    weight = leaves[kernel]
    sums = statistics.with_mean_weight_one(total)
    zeros = earlier_masks({kernel: weight}, {}, Registry(), refitted=[kernel])
    new_weight, bias_change = refit(
        weight, sums, _ridge(sums), prior=zeros.get(kernel), has_bias=bias in leaves
    )
    if not is_finite(new_weight):
        raise FloatingPointError(f"Refitting gave {kernel!r} weights that are not finite.")
    changes = {kernel: new_weight}
    if bias in leaves:
        changes[bias] = leaves[bias] + bias_change
    return changes


def _ridge(sums: Statistics) -> jax.Array:
    """More than the solvers take, since much of a removed block's output is not predictable."""
    inputs_per_token = len(sums.gram) / sums.tokens
    return _DAMPING * inputs_per_token * ridge(sums.gram, 1.0) + ridge(sums.gram, 0.0)


@jax.jit(static_argnums=(0, 1))
def _measure(
    block: _Block, layer: str, params: PyTree, inputs: BlockInput, target: jax.Array, real: Any
) -> Statistics:
    """The statistics of a layer's inputs and of the stream's error, for one batch."""
    found = activations(block.module, params, inputs)
    x = found[layer].input
    target = target[:, : x.shape[1]]
    real = real[:, : x.shape[1], None]
    # The next norm divides by the stream's size, which is far larger for a few tokens.
    sizes = jnp.sum(target**2, axis=-1, keepdims=True)
    weights = jnp.where(real & (sizes > 0), 1 / sizes, 0)
    errors = target - _streams(block, found)[layer]
    weighted = weights * x
    return Statistics(
        tokens=real.sum(),
        gram=jnp.einsum("bti,btj->ij", weighted, x, precision="highest"),
        residual=jnp.einsum("bti,bto->io", weighted, errors, precision="highest"),
        input_sums=weighted.sum((0, 1)),
        residual_sums=(weights * errors).sum((0, 1)),
        total_weight=weights.sum(),
    )
