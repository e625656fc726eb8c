"""The model while it is being pruned: matrices go out of its weights, and come back sparse."""

import collections
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.sharding import freely_sharded, place_like
from jaxsparse.masks.apply import Masks, zero_pruned
from jaxsparse.oneshot.calibration.layer_inputs import Layer
from jaxsparse.oneshot.solvers.matrix_view import MatrixView


class PruningState:
    """The weights and the masks so far. Only `overwrite_dense` writes to the caller's arrays.

    Attributes:
        weights: Every leaf of the params, by path.
        masks: The prior's masks, and those of the weights that pruning has reached.
    """

    def __init__(
        self, dense: Mapping[str, Any], prior: Masks, views: Mapping[str, MatrixView]
    ) -> None:
        self._dense, self._prior, self._views = dense, prior, views
        self._slices_done = collections.Counter[str]()
        self._host_copies: set[str] = set()
        self.weights = {p: zero_pruned(w, prior[p]) if p in prior else w for p, w in dense.items()}
        self.masks = dict(prior)

    def set(self, path: str, weight: jax.Array, mask: jax.Array) -> None:
        """Replaces a whole weight."""
        self._finish(path, zero_pruned(weight, mask), mask)

    def take(self, layer: Layer) -> tuple[jax.Array, jax.Array | None]:
        """A layer's matrix as it was given, and its prior."""
        path, index = layer
        return take((self._dense[path], self._prior.get(path)), index, self._views[path])

    def put(self, layer: Layer, weight: Any, mask: Any) -> None:
        """Stores a layer. A stack is copied for its first, and then changed in place."""
        path, index = layer
        view, dense = self._views[path], self._dense[path]
        if self._slices_done[path]:
            new = _put_in_place(self.weights[path], self.masks[path], index, weight, mask, view)
        else:
            new = _put_in_copy(self.weights[path], None, index, weight, mask, view)
        self.weights[path], self.masks[path] = (place_like(array, dense) for array in new)
        self._slices_done[path] += 1
        if self._slices_done[path] == view.num_slices:
            self._finish(path, self.weights[path], self.masks[path])

    def overwrite_dense(self, but: Collection[str]) -> None:
        """Moves finished NumPy weights into the arrays that they came from."""
        for path in self._host_copies.difference(but):
            if self._dense[path].flags.writeable:
                self._dense[path][...] = self.weights[path]
                self.weights[path] = self._dense[path]
        self._host_copies.intersection_update(but)

    def _finish(self, path: str, weight: Any, mask: Any) -> None:
        if isinstance(dense := self._dense[path], np.ndarray):
            weight, mask = np.array(weight, dense.dtype), np.array(mask)
            self._host_copies.add(path)
        self.weights[path], self.masks[path] = weight, mask


def beside(mask: Any, weight: Any) -> Any:
    """A mask where its weight is: on the host, or on the same devices."""
    if isinstance(weight, np.ndarray):
        return np.asarray(mask)
    return place_like(jnp.asarray(mask), weight)


@jax.jit(static_argnums=2)
def take(arrays: Any, index: int, view: MatrixView) -> Any:
    """The matrix of one slice of each array, whole on every device."""
    return freely_sharded(lambda tree: jax.tree.map(lambda x: view.take(x, index), tree), arrays)


def _put(
    weights: jax.Array, masks: Any, index: int, weight: jax.Array, mask: jax.Array, view: MatrixView
) -> tuple[jax.Array, jax.Array]:
    masks = place_like(jnp.ones(view.shape, bool), weights) if masks is None else masks
    put = functools.partial(freely_sharded, view.put, like=weights)
    return put(weights, index, weight), put(masks, index, mask)


_put_in_copy = jax.jit(_put, static_argnums=5)
_put_in_place = jax.jit(_put, static_argnums=5, donate_argnums=(0, 1))
