"""The protocol of a sparse-training method, and the step that most methods share."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsparse.core.checks import check_integer
from jaxsparse.core.sharding import is_traced, where_like
from jaxsparse.masks.apply import Masks
from jaxsparse.masks.packing import unpack
from jaxsparse.masks.registry import Registry
from jaxsparse.training.stored import Stored, check_replacement, store_like

Arrays = dict[str, jax.Array]
"""Arrays by path."""


@dataclasses.dataclass(frozen=True, eq=False)
class Snapshot:
    """What a method sees of one call of `update`.

    Attributes:
        step: The number of earlier calls, a traced int32.
        params: The whole tree, before this step's update.
        weights: The leaves that have masks, by path.
        grads: Their gradients, pruned entries included.
        memory: The method's own state.
        registry: The registry that `sparsify` was built with.
        stored: The masks as the state holds them; read `masks` instead.
    """

    step: jax.Array
    params: Any
    weights: Arrays
    grads: Arrays
    memory: Any
    registry: Registry
    stored: dict[str, Stored]

    @property
    def masks(self) -> Arrays:
        """The current masks."""
        # Unpacked at each use, so that a refresh that is not due unpacks nothing.
        return {path: unpack(mask) for path, mask in self.stored.items()}

    def store(self, masks: Masks) -> dict[str, Stored]:
        """New masks in the state's form."""
        check_replacement(masks, self.stored, "The method's refresh returned")
        return {path: store_like(masks[path], old) for path, old in self.stored.items()}


class Outcome(NamedTuple):
    """What one step yields for the masked leaves."""

    updates: Arrays
    stored: Mapping[str, Stored]
    memory: Any


Optimize = Callable[[Arrays, Arrays, Masks], Arrays]
"""The inner optimizer: (weights, gradients, masks outside which it forgets) to updates."""


class Method:
    """A sparse-training method: which masks to start with, when to change them, and how.

    A subclass defines `init_masks`, `due` and `refresh`; one that keeps state of its own adds
    `init_memory` and `remember`. All are traced, so they must be jittable. `sparsify` does the
    rest: masked gradients, exact zeros, reset moments, packing and sharding.

    Example:
        >>> class Cut(js.Method):
        ...     '''Drops the weights below 0.5 at step 0.'''
        ...     def init_masks(self, params, registry):
        ...         return {"w": jnp.ones(params["w"].shape, bool)}
        ...     def due(self, step):
        ...         return step == 0
        ...     def refresh(self, now):
        ...         return {path: abs(w) >= 0.5 for path, w in now.weights.items()}
        >>> params = {"w": jnp.array([0.25, 2.0])}
        >>> tx = js.sparsify(optax.sgd(1.0), Cut())
        >>> updates, _ = tx.update({"w": jnp.ones(2)}, tx.init(params), params)
        >>> optax.apply_updates(params, updates)["w"].tolist()
        [0.0, 1.0]
    """

    def init_masks(self, params: Any, registry: Registry) -> Masks:
        """The first masks. Their paths are the leaves that the method may ever prune."""
        raise NotImplementedError(f"{type(self).__name__} must define init_masks.")

    def due(self, step: jax.Array) -> ArrayLike:
        """Whether this step begins with a refresh."""
        raise NotImplementedError(f"{type(self).__name__} must define due.")

    def refresh(self, now: Snapshot) -> Masks:
        """The new masks, for every path. Runs only in the steps that are due."""
        raise NotImplementedError(f"{type(self).__name__} must define refresh.")

    def init_memory(self, weights: Arrays) -> Any:
        """The method's own state, a tree of arrays, from the leaves that have masks."""
        return None

    def remember(self, now: Snapshot) -> Any:
        """The method's next state. Runs in every step, before `refresh`, which sees the result."""
        return now.memory

    def advance(self, now: Snapshot, optimize: Optimize) -> Outcome:
        """One whole step: refresh if due, then train the subnetwork.

        Only a method whose optimizer must see something else, as STE's must, overrides this.
        """
        now = dataclasses.replace(now, memory=self.remember(now))
        stored = if_due(self.due(now.step), lambda: now.store(self.refresh(now)), now.stored)
        return Outcome(train_subnetwork(now, optimize, stored), stored, now.memory)


def if_due(due: ArrayLike, refresh: Callable[[], Any], otherwise: Any) -> Any:
    """`lax.cond`, except that a known answer is taken at once: eager steps must not recompile."""
    if is_traced(due):
        return jax.lax.cond(due, refresh, lambda: otherwise)
    return refresh() if due else otherwise


def train_subnetwork(now: Snapshot, optimize: Optimize, stored: Mapping[str, Stored]) -> Arrays:
    """The updates that train the weights inside the masks, and cancel the rest."""
    masks = {path: unpack(mask) for path, mask in stored.items()}
    grads = {path: where_like(masks[path], grad) for path, grad in now.grads.items()}
    weights = {path: where_like(masks[path], weight) for path, weight in now.weights.items()}
    return confine(optimize(weights, grads, masks), now.weights, masks)


def confine(updates: Arrays, weights: Arrays, masks: Masks) -> Arrays:
    """Updates that, added to the weights, leave exactly +0.0 outside the masks."""
    confined = {}
    for path, mask in masks.items():
        update, weight = updates[path], weights[path]
        # In a narrower dtype, `-weight` would not cancel the weight.
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(update, weight)
        confined[path] = where_like(mask, update.astype(dtype), -weight.astype(dtype))
    return confined


def check_steps(name: str, value: Any, least: int = 0) -> None:
    """Requires a number of steps that int32, in which optax counts too, can pass."""
    check_integer(name, value, least, 2**31 - 2)


def check_span(begin: Any, end: Any) -> None:
    """Requires `0 <= begin <= end`."""
    check_steps("begin", begin)
    check_steps("end", end)
    if end < begin:
        raise ValueError(
            f"end ({end}) lies before begin ({begin}). Both are step numbers counted from the "
            "start of training, not durations: pass end >= begin."
        )
