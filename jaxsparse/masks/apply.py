"""Where masks meet parameters: validating, applying and renaming them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsparse.core.dtypes import refuse_foreign_arrays
from jaxsparse.core.errors import InputError
from jaxsparse.core.host import aligned_empty, as_unsigned, on_host
from jaxsparse.core.paths import PyTree, flatten, map_leaves, nearest
from jaxsparse.core.sharding import device_batches, is_traced, place_like
from jaxsparse.masks.packing import PackedMask, unpack
from jaxsparse.patterns.topk.counts import total_true
from jaxsparse.patterns.topk.host import count_nan

Masks = dict[str, jax.Array]
"""`{path: bool array}`, True where a weight is kept, for the pruned leaves only."""


def apply_masks(params: PyTree, masks: Mapping[str, Any]) -> PyTree:
    """Sets every pruned weight to +0.0, keeping the container, the dtypes and the shardings.

    >>> js.apply_masks({"w": jnp.array([[-1.0, 2.0]])}, {"w": jnp.array([[False, True]])})
    {'w': Array([[0., 2.]], dtype=float32)}
    """
    validate_masks(masks, params)
    leaves = flatten(params)
    paths = list(masks)
    batches = [[index] for index in range(len(paths))]
    if not is_traced((leaves, masks)):
        batches = device_batches([leaves[path] for path in paths])
    pruned: dict[str, Any] = {}
    for batch in batches:
        own = [paths[index] for index in batch]
        pruned.update(zip(own, _zero_pruned([(leaves[p], masks[p]) for p in own]), strict=True))
    return map_leaves(pruned.get, params)


def zero_pruned(array: Any, mask: Any) -> Any:
    """One array with +0.0 outside its mask. Multiplying would leave -0.0 and NaN there."""
    return _zero_pruned([(array, mask)])[0]


def _zero_pruned(pairs: list[tuple[Any, Any]]) -> list[Any]:
    """`zero_pruned` for one of `device_batches`."""
    array, mask = pairs[0]
    if not (on_host((array, mask)) or (isinstance(array, np.ndarray) and not is_traced(mask))):
        return _zero_outside([(each, place_like(unpack(mask), each)) for each, mask in pairs])
    values = np.asarray(array)
    mask = unpack(jax.tree.map(np.asarray, mask))
    if values.itemsize > 8:
        pruned = np.where(mask, values, 0)
    else:  # Multiplying the bits is several times faster than `np.where`.
        pruned = aligned_empty(values.shape, values.dtype)
        np.multiply(as_unsigned(values), mask, out=as_unsigned(pruned))
    return [place_like(pruned, array)]


@jax.jit
def _zero_outside(pairs: list[tuple[jax.Array, jax.Array]]) -> list[jax.Array]:
    return [jnp.where(mask, array, jnp.zeros((), array.dtype)) for array, mask in pairs]


def as_mask(mask: Any, weight: Any) -> jax.Array:
    """A mask, packed or not, as a JAX array on the devices of its weight."""
    placed = place_like(unpack(mask), weight)
    return placed if isinstance(placed, jax.Array) else jax.device_put(placed)


def beside(mask: Any, weight: Any) -> Any:
    """A mask where its weight is: on the host, or on the same devices."""
    if isinstance(weight, np.ndarray):
        return np.asarray(mask)
    return place_like(jnp.asarray(mask), weight)


def mask_tree(masks: Mapping[str, Any], params: PyTree) -> PyTree:
    """The masks as a tree that mirrors `params`, all True for the leaves without a mask.

    >>> js.mask_tree({"w": jnp.array([[True, False]])}, {"w": jnp.ones((1, 2)), "b": jnp.ones(1)})
    {'b': Array([ True], dtype=bool), 'w': Array([[ True, False]], dtype=bool)}
    """
    validate_masks(masks, params)

    def mirrored(path: str, leaf: Any) -> jax.Array:
        mask = unpack(masks[path]) if path in masks else jnp.ones(getattr(leaf, "shape", ()), bool)
        return place_like(mask, leaf)

    return map_leaves(mirrored, params)


def rebase(masks: Mapping[str, Any], *, strip: str = "", add: str = "") -> Masks:
    """Moves masks to another root, such as from `variables` to `variables["params"]`.

    Args:
        masks: The masks to rename.
        strip: Leading segments to remove. Every path must have them.
        add: Leading segments to put in their place.

    >>> list(js.rebase({"params/Dense_0/kernel": jnp.ones((2, 2), bool)}, strip="params"))
    ['Dense_0/kernel']
    """
    require_flat(masks)
    old, new = (f"{root.strip('/')}/" if root.strip("/") else "" for root in (strip, add))
    for path in masks:
        if not path.startswith(old):
            raise ValueError(
                f"Cannot strip {strip!r} from the mask {path!r}, which does not start with those "
                "segments. Give a root that all the masks share, or leave that mask out first."
            )
    return {new + path.removeprefix(old): mask for path, mask in masks.items()}


def validate_masks(masks: Mapping[str, Any], params: PyTree, *, what: str = "mask") -> None:
    """Refuses masks that are not bool arrays with the paths and shapes of leaves of `params`."""
    require_flat(masks, what=what)
    for path, mask in masks.items():
        if not isinstance(mask, PackedMask) and mask.dtype != bool:
            raise TypeError(
                f"The {what} {path!r} has dtype {mask.dtype}, but a mask is bool, True where a "
                "weight is kept. Convert it with `mask != 0`."
            )
    leaves = flatten(params)
    require_fit(masks, leaves, what=what)
    refuse_foreign_arrays({path: leaves[path] for path in masks})


def require_flat(arrays: Mapping[str, Any], *, what: str = "mask") -> None:
    """Refuses anything but a dict from paths to arrays."""
    remedy = "Give a flat dict {path: array}; js.state_dict(tree) makes one from a tree."
    if not isinstance(arrays, Mapping):
        raise TypeError(f"Got a {type(arrays).__name__} in the place of {what}s. {remedy}")
    for path, array in arrays.items():
        if not isinstance(path, str) or not hasattr(array, "shape") or isinstance(array, Mapping):
            raise TypeError(f"The {what} {path!r} is a {type(array).__name__}. {remedy}")


def require_fit(arrays: Mapping[str, Any], leaves: Mapping[str, Any], *, what: str) -> None:
    """Refuses arrays whose path or shape is not that of one of the leaves."""
    for path, array in arrays.items():
        if path not in leaves:
            raise ValueError(
                f"The {what} {path!r} has no leaf of that path in the params. "
                f"{_other_root(path, leaves, what) or nearest(path, leaves)}"
            )
        shape = tuple(getattr(leaves[path], "shape", ()))
        if tuple(array.shape) != shape:
            transposed = " It may be transposed." if tuple(array.shape) == shape[::-1] else ""
            raise ValueError(
                f"The {what} {path!r} has shape {tuple(array.shape)}, but its weight has shape "
                f"{shape}, and nothing is broadcast.{transposed} Make it from these params."
            )


def require_values(arrays: Mapping[str, Any]) -> None:
    """Refuses shapes in place of arrays."""
    for path, array in arrays.items():
        if isinstance(array, jax.ShapeDtypeStruct):
            raise TypeError(
                f"{path!r} is a ShapeDtypeStruct, which has no values. Pass arrays, or to see "
                "shapes alone, use jax.eval_shape or js.summary(params, spec=spec)."
            )


def _other_root(path: str, leaves: Mapping[str, Any], what: str) -> str | None:
    """The remedy, if the path is a leaf's but for its root."""
    for leaf in leaves:
        if leaf.endswith(f"/{path}"):
            change = f"add={leaf.removesuffix(f'/{path}')!r}"
        elif path.endswith(f"/{leaf}"):
            change = f"strip={path.removesuffix(f'/{leaf}')!r}"
        else:
            continue
        arrays = {"gradient": "js.state_dict(grads)", "score": "scores"}.get(what, "masks")
        return f"They have {leaf!r}, under another root: use js.rebase({arrays}, {change})."
    return None


def require_no_nan(
    arrays: Mapping[str, Any], what: str = "", consequence: str = "its weights cannot be ranked"
) -> None:
    """Refuses concrete arrays that hold NaN."""
    require_values(arrays)
    counts = {path: count_nan(np.asarray(each)) for path, each in arrays.items() if on_host(each)}
    rest = [path for path, each in arrays.items() if path not in counts and not is_traced(each)]
    counts.update(zip(rest, total_true([arrays[path] for path in rest], jnp.isnan), strict=True))
    for path in arrays:
        count = counts.get(path)
        if count:
            raise InputError(
                f"{what}{path!r} holds {count} NaN, so {consequence}. Training may "
                "have diverged: go back to an earlier checkpoint, or use jnp.nan_to_num."
            )
