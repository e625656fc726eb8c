"""The function that `fold_batch_norm` returns."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jaxsparse.core.paths import PyTree, flatten, map_leaves, replace_leaves
from jaxsparse.core.sharding import with_shape
from jaxsparse.ir.model import analyse
from jaxsparse.ir.rewritten import Rewritten, earlier_rewrites
from jaxsparse.ir.trace import Skeleton
from jaxsparse.masks.apply import Masks
from jaxsparse.structured.fold.finder import FoldFinder


class Folded(Rewritten):
    """A model without its batch norms, called as `folded_fn(folded_params, *args)`.

    It takes arguments of other shapes, and works under `jit`, `grad`, `vmap` and `jax.export`.

    Attributes:
        biases: For the path of each kernel that was scaled, that of the leaf with its new bias.
            None if it needs no bias, or if only closed-over arrays went into it.
        masks: If the model was shrunk before, the masks that its kernels still had.
        obstacles: The normalizations that stay, and why.

    Example:
        >>> fn = lambda p, x: (x @ p["kernel"]) * p["scale"] + p["bias"]
        >>> params = {"kernel": jnp.eye(2), "scale": jnp.ones(2), "bias": jnp.ones(2)}
        >>> folded_fn, folded = js.fold_batch_norm(fn, params, jnp.ones((5, 2)))
        >>> folded_fn.biases, folded_fn(folded, jnp.ones((1, 2))).tolist()
        ({'kernel': 'bias'}, [[2.0, 2.0]])
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        params: PyTree,
        finder: FoldFinder,
        constant_biases: Mapping[str, np.ndarray],
    ) -> None:
        leaves = flatten(params)
        types = {}
        for path, value in finder.model.params.items():
            types[path] = with_shape(leaves[path], value.shape)
        shapes = {path: each.shape for path, each in types.items() if path not in finder.freed}
        super().__init__(fn, shapes, earlier_rewrites(finder.model.traced))
        self._template = replace_leaves(params, types)
        self._freed = {path: types[path] for path in finder.freed}
        self._constant_biases = constant_biases
        self._fingerprints = finder.fingerprints()
        self.biases = {kernel: fold.bias for kernel, fold in finder.folds.items()}
        self.masks: Masks = {}
        self.obstacles = finder.obstacles()

    def _dense(self, params: PyTree) -> tuple[PyTree, Masks]:
        return params, self.masks

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        types = {path: with_shape(weight, np.shape(weight)) for path, weight in weights.items()}
        types |= self._freed
        if not flatten(params, _is_none).keys() >= types.keys():  # A checkpoint may drop Nones.
            params = self._template
        return map_leaves(types.get, params, _is_none)

    def _run(
        self, original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        model = analyse(self._pure_fn, original, call, keep_effects=True)
        finder = FoldFinder(model, only=self.biases)
        program = finder.folded_program(self._constant_biases)
        if not self._folds_alike(finder, model.traced.read_by(program)):
            raise ValueError(
                "With these arguments the model normalizes differently than when it was folded. "
                "Only that mode, inference, can run on the folded params, and only with the scales "
                "and shifts that were folded. Fold this call itself."
            )
        data, _ = Skeleton.split(call)
        arrays = [weights.get(path) for path in model.params] + data
        return program.run(*arrays), model.traced.result

    def _folds_alike(self, finder: FoldFinder, leaves_read: Collection[str]) -> bool:
        """Whether a call has each fold as it was made, or else does without that layer."""
        found = finder.fingerprints()
        for kernel, bias in self.biases.items():
            if kernel in found:
                if found[kernel] != self._fingerprints[kernel]:
                    return False
            elif kernel in leaves_read or bias in leaves_read:
                return False
        return self._freed.keys().isdisjoint(leaves_read)


def _is_none(node: Any) -> bool:
    return node is None
