"""The training loop of `distill`, which survives bad batches and an optimizer that diverges."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxsparse.calibration.batches import Batch
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import counted
from jaxsparse.core.progress import Advance
from jaxsparse.core.sharding import place_like
from jaxsparse.recovery.objective import Arrays, Objective
from jaxsparse.storage.saved_steps import Step

_SAMPLE_BATCHES = 4
_MOST_CHECKS = 4
_FEWEST_STEPS_BETWEEN_CHECKS = 64
_MOST_ROLLBACKS = 10
_CHANCE_RISE = 0.05
"""How far the loss on a few batches may rise while that on the others falls."""


class Trained(NamedTuple):
    """The end of a run. It is saved whole, so a resumed run can tell all that the first one would.

    Attributes:
        weights: The latest that had not diverged.
        kept_step: The step whose update made them, counted from 1.
        losses: The loss at each step.
        problems: What went wrong, and what a caller of `distill` can do about it.
    """

    weights: Arrays
    kept_step: int
    losses: np.ndarray
    problems: dict[str, str]


def train(
    objective: Objective,
    optimizer: optax.GradientTransformationExtraArgs,
    weights: Arrays,
    batches: Sequence[Batch],
    steps: int,
    advance: Advance,
    saved: Step,
) -> Trained:
    """Goes on from the interim value of `saved`, and stores one there now and then."""

    @functools.partial(jax.jit, donate_argnums=2)
    def update(weights: Arrays, grads: Arrays, state: Any, loss: jax.Array) -> tuple[Arrays, Any]:
        updates, state = optimizer.update(grads, state, weights, value=loss)
        return jax.tree.map(place_like, optax.apply_updates(weights, updates), weights), state

    # A copy, since the state is donated, and some optimizers keep the very weights in it.
    state = jax.tree.map(jnp.copy, optimizer.init(weights))
    checkpoint = _Checkpoint(objective, weights, batches)
    interval = max(math.ceil(steps / _MOST_CHECKS), _FEWEST_STEPS_BETWEEN_CHECKS)
    losses: list[float] = []
    skipped = 0
    rollbacks = 0
    weights_step = 0
    interim = saved.interim()
    if interim is not None:
        weights = _restored(interim["weights"], like=weights)
        state = _restored(interim["optimizer"], like=state)
        checkpoint.restore(interim["checkpoint"])
        losses, skipped, rollbacks, weights_step = interim["history"]
        advance(len(losses), restored=True)
        del interim

    previous = weights
    previous_step = weights_step
    for step in range(len(losses), steps):
        if step % interval == 0 and weights_step > checkpoint.step:
            checkpoint.offer(weights, weights_step)
        batch = batches[step % len(batches)]
        loss, grads, finite = objective(weights, batch)
        if finite:
            # Here, a run that goes on has no need of the previous weights.
            saved.save_interim(
                {
                    "weights": jax.tree.leaves(weights),
                    "optimizer": jax.tree.leaves(state),
                    "checkpoint": checkpoint.state(),
                    "history": (losses, skipped, rollbacks, weights_step),
                }
            )
            previous = weights
            previous_step = weights_step
            weights, state = update(weights, grads, state, loss)
            weights_step = step + 1
        losses.append(float(loss))
        del grads
        if not finite:
            # The last update is at fault only if this batch was fine without it.
            if previous is not weights and objective(previous, batch).finite:
                weights = previous
                weights_step = previous_step
                rollbacks += 1
            else:
                skipped += 1
        advance(note=f"loss {losses[-1]:.4g}")
        if rollbacks >= _MOST_ROLLBACKS and 2 * rollbacks >= len(losses):
            break

    problems = _lost_steps(len(losses), skipped, rollbacks)
    if not checkpoint.offer(weights, weights_step):
        final_loss = checkpoint.rejected_loss
        checkpoint.offer(previous, previous_step)  # The last update alone may be at fault.
        problem = (
            f"distill raised the loss on some of its batches from {checkpoint.loss:.3g} to "
            f"{final_loss:.3g}, so it returns {checkpoint}."
        )
        problems[problem] = "Give more steps or larger batches, or an optimizer with a lower rate."
    return Trained(checkpoint.weights, checkpoint.step, np.array(losses, np.float32), problems)


def _lost_steps(steps: int, skipped: int, rollbacks: int) -> dict[str, str]:
    """The `problems` of steps whose loss or gradient was not finite."""
    problems = {}
    if skipped:
        problem = (
            f"distill skipped {skipped} of {counted(steps, 'step')}, as the loss or its gradient "
            "was not finite on their batches."
        )
        problems[problem] = "Check those, and the teacher's outputs, for NaN."
    if rollbacks:
        problem = (
            f"distill undid {counted(rollbacks, 'update')}, after which the loss or its gradient "
            "was not finite."
        )
        problems[problem] = "Give an optimizer with a lower rate."
    return problems


def _restored(leaves: list[np.ndarray], like: Any) -> Any:
    """Saved leaves, in the tree and on the devices of `like`."""
    tree = jax.tree.unflatten(jax.tree.structure(like), map(jnp.asarray, leaves))
    return jax.tree.map(place_like, tree, like)


class _Checkpoint:
    """The latest weights that had not diverged, judged on a fixed sample of the batches.

    It does not keep the best ones: those may be the weights that had just trained on the sample.
    """

    def __init__(self, objective: Objective, weights: Arrays, batches: Sequence[Batch]) -> None:
        self._objective = objective
        self._sample: list[Batch] = []
        losses = []
        for batch in _spread_out(batches):
            loss = self._loss(weights, batch)
            if math.isfinite(loss):
                self._sample.append(batch)
                losses.append(loss)
            if len(losses) == _SAMPLE_BATCHES:
                break
        if not losses:
            raise InputError(
                "The loss or its gradient is NaN or infinity on every batch, before any training. "
                "Check the batches, the params and the teacher's outputs."
            )
        self.weights = weights
        self.step = 0
        self.loss = float(np.mean(losses))
        self._first = self.loss
        self._lowest = self.loss
        self.rejected_loss = math.nan

    def offer(self, weights: Arrays, step: int) -> bool:
        """Takes these weights, unless they are worse than the first or far worse than the best."""
        loss = float(np.mean([self._loss(weights, batch) for batch in self._sample]))
        # A loss of the user's own may be negative.
        ceiling = min(self._first, self._lowest + abs(self._lowest))
        if loss > ceiling + _CHANCE_RISE * abs(self._first):
            self.rejected_loss = loss
            return False
        self.weights = weights
        self.step = step
        self.loss = loss
        self._lowest = min(self._lowest, loss)
        return True

    def state(self) -> tuple[Any, ...]:
        """What has changed since it was made."""
        leaves = jax.tree.leaves(self.weights) if self.step else None
        return leaves, self.step, self.loss, self._lowest

    def restore(self, state: Sequence[Any]) -> None:
        """Takes the `state` of an earlier run."""
        leaves, self.step, self.loss, self._lowest = state
        if leaves is not None:
            self.weights = _restored(leaves, like=self.weights)

    def _loss(self, weights: Arrays, batch: Batch) -> float:
        loss, _, finite = self._objective(weights, batch)
        return float(loss) if finite else math.inf

    def __str__(self) -> str:
        if self.step:
            return f"the weights that it had after {counted(self.step, 'step')}"
        return "the weights that it was given"


def _spread_out(batches: Sequence[Batch]) -> list[Batch]:
    """All the batches, in an order whose first few are evenly spaced."""
    stride = math.ceil(len(batches) / _SAMPLE_BATCHES)
    spread: list[Batch] = []
    for start in range(stride):
        spread += batches[start::stride]
    return spread
