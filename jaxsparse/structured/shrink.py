"""Removing the channels that masks have made dead from a program and from its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import place_like, with_shape
from jaxsparse.ir.dataflow import INLINED, Flow
from jaxsparse.ir.rewritten import Rewritten
from jaxsparse.ir.tracing import Skeleton, is_array, trace
from jaxsparse.ir.updates import new_versions, with_updates
from jaxsparse.masks.apply import Masks, require_fit, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.structured.leaves import require_concrete
from jaxsparse.structured.liveness import Liveness, whole
from jaxsparse.structured.obstacles import warn
from jaxsparse.structured.pieces import Piece
from jaxsparse.structured.remains import Remains
from jaxsparse.structured.replay import replay


def shrink(
    fn: Callable[..., Any], params: PyTree, masks: Mapping[str, Any], *args: Any
) -> tuple["Shrunk", PyTree]:
    """Removes dead channels from a model's program and from its parameters.

    A channel is dead if every consumer multiplies it by a masked weight, or if the masks make it
    zero. It is not computed, and the weights that only feed it are cut away. An operation that
    mixes channels, or is not known, keeps its inputs whole. So for finite activations
    `small_fn(small_params, *args)` equals `fn(apply_masks(params, masks), *args)` up to rounding.

    Args:
        fn: The model, as `fn(params, *args)`.
        params: All its variables, batch statistics too. From `jax.ShapeDtypeStruct`s come the
            small shapes alone, which is enough to restore a small checkpoint into.
        masks: Any masks. Those of `channel_masks` leave the most to remove.
        *args: Example arguments. Only their shapes and dtypes matter.

    Returns:
        `small_fn`, a `Shrunk`, and `small_params`, a tree like `params` with smaller leaves.

    Warns:
        RewriteWarning: Nothing could be removed, although something is masked.

    Example:
        >>> fn = lambda p, x: jnp.tanh(x @ p["up"] + p["bias"]) @ p["down"]
        >>> params = {"up": jnp.ones((2, 3)), "bias": jnp.ones(3), "down": jnp.ones((3, 1))}
        >>> masks = {"down": jnp.array([[True], [False], [True]])}
        >>> small_fn, small = js.shrink(fn, params, masks, jnp.ones((5, 2)))
        >>> jax.tree.map(jnp.shape, small)
        {'bias': (2,), 'down': (2, 1), 'up': (2, 2)}
        >>> small_fn(small, jnp.ones((7, 2))).shape
        (7, 1)
    """
    validate_masks(masks, params)
    require_concrete(masks, "masks", "shrink")
    traced = trace(with_updates(fn), params, *args, inline=INLINED, keep_effects=True)
    remains = Remains(traced, {path: np.asarray(unpack(mask)) for path, mask in masks.items()})
    if remains.masks and remains.report.size_after == remains.report.size_before:
        summary = "shrink removed nothing, as the masks leave no whole channel dead. "
        warn(summary + "js.channel_masks makes masks that do.", remains.report.obstacles)
    leaves = flatten(params)
    small = {path: remains.cut(path, leaves[path]) for path in traced.params}
    small_masks = {
        path: jnp.asarray(place_like(mask, small[path])) for path, mask in remains.masks.items()
    }
    return Shrunk(fn, remains, small_masks), replace_leaves(params, small)


class Shrunk(Rewritten):
    """A model without its dead channels, called as `small_fn(small_params, *args)`.

    It takes any arguments that the original takes, and works under `jit`, `grad`, `vmap` and
    `jax.export`. NNX variables that the original updates in place are updated in place.

    Attributes:
        masks: The masks, cut like the weights, of the leaves that still hold pruned entries. Give
            them to `sparsify` in fine-tuning.
        report: The shapes before and after, and what stood in the way.
    """

    def __init__(
        self, fn: Callable[..., Any], remains: Remains, masks: Masks, *, cuts_state: bool = False
    ) -> None:
        super().__init__(fn, {path: after for path, (_, after) in remains.report.shapes.items()})
        self._remains, self._cuts_state = remains, cuts_state
        self.masks, self.report = masks, remains.report

    def adapt(self, fn: Callable[..., Any]) -> "Shrunk":
        """Makes another function of the full model run on the same small params.

        This is how to fine-tune in training mode. A result that is a new version of a leaf, as
        updated batch statistics are, comes back cut like that leaf. It is known by having the
        leaf's shape and a path that ends in the leaf's path.
        """
        return Shrunk(fn, self._remains, self.masks, cuts_state=True)

    def cut(self, tree: PyTree) -> PyTree:
        """Cuts and masks a tree like the full params, such as their moving average."""
        leaves = {path: leaf for path, leaf in flatten(tree).items() if is_array(leaf)}
        full = {path: np.broadcast_to(0, shape) for path, (shape, _) in self.report.shapes.items()}
        require_fit(leaves, full, what="array")
        return replace_leaves(tree, {p: self._remains.cut(p, leaf) for p, leaf in leaves.items()})

    def _original(self, params: PyTree, weights: Mapping[str, Any]) -> PyTree:
        shapes = self.report.shapes
        return replace_leaves(params, {p: with_shape(w, shapes[p][0]) for p, w in weights.items()})

    def _run(
        self, fn: Callable[..., Any], original: PyTree, weights: Mapping[str, Any], call: Any
    ) -> tuple[list[Any], Skeleton]:
        traced = trace(fn, original, call, inline=INLINED, keep_effects=True)
        zeros = {traced.params[path]: slices for path, slices in self._remains.zeros.items()}
        versions = new_versions(traced, returned=self._cuts_state)
        wanted = [
            self._remains.kept[versions[position]] if position in versions else whole(output)
            for position, output in enumerate(traced.program.outputs)
        ]
        live = Liveness(Flow(traced.program), zeros, wanted)
        self._remains.check(traced, live, versions)
        inputs = [Piece(weights[path], self._remains.kept[path]) for path in traced.params]
        inputs += map(Piece, Skeleton.split(call)[0], map(whole, traced.args))
        return replay(live, inputs), traced.result
