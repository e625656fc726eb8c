"""Choosing the blocks to remove: greedily, by the loss of the model's outputs without them."""

import heapq
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import PyTree
from jaxsparse.core.progress import progress as progress_bar
from jaxsparse.models.blocks import EitherModel, block_modules, embed, head, run_block
from jaxsparse.models.encoder import Encoder
from jaxsparse.recovery.losses import output_loss

BATCHES_TO_CHOOSE = 4
TOKENS_TO_CHOOSE = 256
"""Each trial runs the rest of the model, so it gets only a few batches, and windows this long."""


def choose_blocks(
    model: EitherModel, params: PyTree, batches: Sequence[Any], keep: int, *, progress: bool
) -> list[int]:
    """The indices of the `keep` blocks that remain, in order.

    A block seldom matters less once another has gone. So after each removal, blocks are tried again
    only until one is better than the earlier losses of all the others (the lazy greedy algorithm).
    """
    depth = model.config.depth
    trials = _Trials(model, params, batches)
    queue = []
    costs = range(depth, 0, -1)  # A trial runs the later blocks, and the head.
    with progress_bar("Scoring blocks", depth, not progress, costs=costs) as advance:
        for index in range(depth):
            queue.append((trials.loss_without({index}), index, 0))
            advance()
    heapq.heapify(queue)

    removed: set[int] = set()
    loss = 0.0
    with progress_bar("Choosing blocks", depth - keep, not progress) as advance:
        while len(removed) < depth - keep:
            increase, index, removed_by_then = heapq.heappop(queue)
            if removed_by_then == len(removed):
                removed.add(index)
                loss += increase
                advance()
            else:
                increase = trials.loss_without(removed | {index}) - loss
                heapq.heappush(queue, (increase, index, len(removed)))
    return [index for index in range(depth) if index not in removed]


class _Trials:
    """Compares the dense model with itself less some blocks."""

    def __init__(self, model: EitherModel, params: PyTree, batches: Sequence[Any]) -> None:
        self._model = model
        self._params = params
        self._batches = _sample(model, batches)
        self._modules = block_modules(model, params, self._batches[0])
        self._blocks = [
            params[model.architecture.block.format(i)] for i in range(len(self._modules))
        ]
        # For each batch, the input of every block: a trial starts at its first gap.
        self._inputs = []
        self._targets = []
        for batch in self._batches:
            inputs = [embed(model, params, batch)]
            for module, block in zip(self._modules, self._blocks, strict=True):
                inputs.append(run_block(module, block, inputs[-1]))
            self._inputs.append(inputs)
            self._targets.append(head(model, params, batch, inputs[-1].stream))

    def loss_without(self, removed: Collection[int]) -> float:
        """The mean loss of the outputs against the dense model's."""
        losses = []
        for batch, inputs, target in zip(self._batches, self._inputs, self._targets, strict=True):
            arguments = inputs[min(removed)]
            for index in range(min(removed), len(self._blocks)):
                if index not in removed:
                    arguments = run_block(self._modules[index], self._blocks[index], arguments)
            outputs = head(self._model, self._params, batch, arguments.stream)
            losses.append(float(_loss(self._model, batch, outputs, target)))
        if not np.isfinite(losses).all():
            raise InputError("The model's outputs hold NaN or infinity. Check its weights.")
        return float(np.mean(losses))


def _sample(model: EitherModel, batches: Sequence[Any]) -> list[Any]:
    """A few batches from all over, since an encoder's are sorted by length."""
    parts = np.array_split(np.arange(len(batches)), min(BATCHES_TO_CHOOSE, len(batches)))
    chosen = [batches[int(part[len(part) // 2])] for part in parts]
    if isinstance(model, Encoder):
        return chosen
    return [ids[:, :TOKENS_TO_CHOOSE] for ids in chosen]


@jax.jit(static_argnums=0)
def _loss(model: EitherModel, batch: Any, outputs: jax.Array, target: jax.Array) -> jax.Array:
    if not isinstance(model, Encoder):
        return output_loss("kl", outputs, target, batch, ())
    real = batch["attention_mask"] != 0
    if model.task != "tokens":
        real = real.any(axis=1)
    return output_loss(model.loss, outputs, target, batch, (real,))
