"""The model while it is being pruned: matrices go out of its weights, and come back sparse."""

import collections
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.calibration.matrix_view import Layer, MatrixView
from jaxsparse.core.sharding import freely_sharded, place_like
from jaxsparse.masks.apply import Masks, zero_pruned


class PruningState:
    """The weights and the masks so far. Only `overwrite_dense` writes to the caller's arrays.

    Args:
        dense: Every leaf of the params, by path.
        views: The weights that will be pruned, as matrices.
        prior: Earlier masks, which are applied at once.
        zeros: Further priors, outside which the weights are zero already and so need no copy.

    Attributes:
        dense: The leaves as they were given.
        prior: Both kinds of prior.
        weights: Every leaf as it is now.
        masks: The priors, and the masks of the weights that pruning has reached.
    """

    def __init__(
        self,
        dense: Mapping[str, Any],
        views: Mapping[str, MatrixView],
        prior: Masks | None = None,
        zeros: Masks | None = None,
    ) -> None:
        prior = prior or {}
        self.dense = dense
        self.prior = prior | (zeros or {})
        self.weights = dict(dense)
        for path, mask in prior.items():
            self.weights[path] = zero_pruned(dense[path], mask)
        self.masks = dict(self.prior)
        self._views = views
        self._slices_done = collections.Counter[str]()
        self._host_copies: set[str] = set()

    def set(self, path: str, weight: jax.Array, mask: jax.Array) -> None:
        """Replaces a whole weight."""
        self._finish(path, zero_pruned(weight, mask), mask)

    def take(self, layer: Layer) -> tuple[jax.Array, jax.Array | None]:
        """A layer's matrix as it was given, and its prior."""
        arrays = self.dense[layer.path], self.prior.get(layer.path)
        return take(arrays, layer.number, self._views[layer.path])

    def put(self, layer: Layer, weight: Any, mask: Any) -> None:
        """Stores a layer. A stack is copied for its first, and then changed in place."""
        path, index = layer
        view = self._views[path]
        stack = self.weights[path]
        if self._slices_done[path]:
            stack, masks = _put_in_place(stack, self.masks[path], index, weight, mask, view)
        else:
            stack, masks = _put_in_copy(stack, None, index, weight, mask, view)
        self.weights[path] = place_like(stack, self.dense[path])
        self.masks[path] = place_like(masks, self.dense[path])
        self._slices_done[path] += 1
        if self._slices_done[path] == view.num_slices:
            self._finish(path, self.weights[path], self.masks[path])

    def overwrite_dense(self, but: Collection[str]) -> None:
        """Moves finished NumPy weights into the arrays that they came from."""
        for path in self._host_copies.difference(but):
            if self.dense[path].flags.writeable:
                self.dense[path][...] = self.weights[path]
                self.weights[path] = self.dense[path]
        self._host_copies.intersection_update(but)

    def _finish(self, path: str, weight: Any, mask: Any) -> None:
        dense = self.dense[path]
        if isinstance(dense, np.ndarray):
            weight = np.array(weight, dense.dtype)
            mask = np.array(mask)
            self._host_copies.add(path)
        self.weights[path] = weight
        self.masks[path] = mask


@jax.jit(static_argnums=2)
def take(arrays: Any, index: int, view: MatrixView) -> Any:
    """The matrix of one slice of each array, whole on every device."""

    def take_each(tree: Any) -> Any:
        return jax.tree.map(lambda array: view.take(array, index), tree)

    return freely_sharded(take_each, arrays)


def _put(
    weights: jax.Array, masks: Any, index: int, weight: jax.Array, mask: jax.Array, view: MatrixView
) -> tuple[jax.Array, jax.Array]:
    if masks is None:
        masks = place_like(jnp.ones(view.shape, bool), weights)
    put = functools.partial(freely_sharded, view.put, like=weights)
    return put(weights, index, weight), put(masks, index, mask)


_put_in_copy = jax.jit(_put, static_argnums=5)
_put_in_place = jax.jit(_put, static_argnums=5, donate_argnums=(0, 1))
