"""A shrunk model in one file: its small weights, and how each leaf was cut.

docs/formats.md is the specification.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse.core.layout import Shape
from jaxsparse.core.messages import listing
from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import fitting_spec, read_whole, sharding_of
from jaxsparse.ir.rewritten import trace_call
from jaxsparse.ir.signature import Flags
from jaxsparse.ir.trace import Traced, is_array
from jaxsparse.storage import bits
from jaxsparse.storage.checkpoints import check_suffix, open_tensors, write_checkpoint
from jaxsparse.storage.errors import MAX_BYTES, PathLike, as_corruption, corrupted, parse_shape
from jaxsparse.storage.manifest import Manifest
from jaxsparse.storage.mask_stores import masks_in_memory, stored_mask
from jaxsparse.storage.state_dicts import StateDictError, load_state_dict, state_dict
from jaxsparse.storage.streams import in_memory
from jaxsparse.structured.liveness import simplified
from jaxsparse.structured.orders import ChannelOrder
from jaxsparse.structured.shrink import Shrunk, placed
from jaxsparse.structured.shrink_plan import LeafCut, ShrinkPlan
from jaxsparse.structured.shrunk_call import ShrunkCall


def save_shrunk(
    path: PathLike, small_fn: Shrunk, small: PyTree, *, masks: Mapping[str, Any] | None = None
) -> None:
    """Writes a shrunk model. If the write fails, the old file stays whole.

    Args:
        path: The file, which will be in the safetensors format.
        small_fn: The function that `shrink` or `prune_channels` returned. What it kept is saved,
            and none of its code.
        small: Its params, fine-tuned or not.
        masks: Masks of `small`, such as 2:4, to save in place of `small_fn.masks`. Pruned
            entries are left out of the file, so they must be zero.

    Example:
        >>> import tempfile
        >>> fn, x = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"], jnp.ones((5, 2))
        >>> params = {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 1))}
        >>> masks = js.channel_masks(fn, params, x, sparsity=0.75)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     js.save_shrunk(f"{folder}/small.safetensors", *js.shrink(fn, params, masks, x))
        ...     small_fn, small = js.load_shrunk(f"{folder}/small.safetensors", fn, params, x)
        >>> small["up"].shape, small_fn.kept["up"][1].tolist()
        ((2, 2), [0, 1])
    """
    if not isinstance(small_fn, Shrunk):
        raise TypeError(
            f"save_shrunk takes the function that shrink made, not a {type(small_fn).__name__}. "
            "Save before you jit, fold or accelerate it, and do those again after loading."
        )
    check_suffix(path)
    small_fn._checked_weights(small)
    write_checkpoint(
        path,
        {name: in_memory(name, array) for name, array in state_dict(small).items()},
        masks_in_memory(small_fn.masks if masks is None else masks),
        format_="shrunk",
        content={"cuts": {name: _describe(cut) for name, cut in small_fn._plan.cuts.items()}},
    )


def load_shrunk(
    path: PathLike,
    fn: Callable[..., Any],
    like: PyTree,
    *args: Any,
    cast: bool = False,
    max_bytes: int = MAX_BYTES,
) -> tuple[Shrunk, PyTree]:
    """Rebuilds a shrunk model from a file of `save_shrunk` and the full model's code.

    Args:
        path: The file.
        fn: The full model, as `fn(params, *args)`.
        like: The full model's params, or their shapes from `jax.eval_shape`. The small params get
            their containers and shardings.
        *args: Example arguments. Only their shapes and dtypes matter.
        cast: Whether to cast to the dtypes of `like`. Otherwise they must be the saved ones.
        max_bytes: The most that the small params and their masks may take in memory.

    Returns:
        `small_fn` and `small`, as `shrink` returns them.

    Raises:
        FileFormatError: If the file is truncated, corrupted, foreign, too large or too new.
        StateDictError: If its dtypes are not those of `like`.
        ValueError: If it was cut from another model than `like`, or `fn` needs removed channels.
    """
    with open_tensors(path, max_bytes, "shrunk") as (manifest, tensors, masked):
        traced = trace_call(with_updates(fn), like, *args)
        cuts = _read_cuts(manifest, traced)
        leaves = flatten(like)
        template = {name: _small_like(leaves[name], cut.small_shape) for name, cut in cuts.items()}
        try:
            small = load_state_dict(replace_leaves(like, template), tensors, cast=cast)
        except StateDictError as error:
            raise dataclasses.replace(error, source=str(path)) from None
        stored = {name: stored_mask(manifest, name) for name in masked}
        masks = {name: read_whole(mask.shape, mask.read_regions) for name, mask in stored.items()}
    try:
        live = ShrunkCall(traced, cuts, used=frozenset(cuts)).live
    except ValueError as error:
        raise ValueError(f"{path} does not fit fn. {error}") from None
    plan = ShrinkPlan.of(traced, live, cuts, masks)
    return Shrunk(fn, plan, placed(masks, flatten(small))), small


def _small_like(leaf: Any, shape: Shape) -> Any:
    """A template of the same kind as a leaf, and on its devices, but of another shape."""
    if not is_array(leaf) or leaf.shape == shape:
        return leaf
    if isinstance(leaf, np.ndarray):
        return np.broadcast_to(np.zeros((), leaf.dtype), shape)
    sharding = sharding_of(leaf)
    if isinstance(sharding, jax.NamedSharding):
        sharding = sharding.update(spec=fitting_spec(sharding, shape))
    return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)


def _describe(cut: LeafCut) -> dict[str, Any]:
    about = {"shape": cut.shape, "kept": list(map(_to_hex, cut.kept))}
    if cut.zeros:
        about["zeros"] = list(map(_to_hex, cut.zeros))
    if cut.order:
        rows = {axis: matrix.tolist() for axis, matrix in cut.order.positions.items()}
        about["order"] = list(map(rows.get, range(len(cut.shape))))
    return about


def _to_hex(flags: Flags) -> str | None:
    return None if flags is None else np.packbits(flags, bitorder="little").tobytes().hex()


def _read_cuts(manifest: Manifest, traced: Traced) -> dict[str, LeafCut]:
    """The cuts, in the order of the model's leaves, which must be those that they were made for."""
    path, described = manifest.path, manifest.content.get("cuts")
    if not isinstance(described, dict) or not all(isinstance(c, dict) for c in described.values()):
        raise corrupted(path, "its manifest lacks the cuts")
    saved = {name: parse_shape(path, name, about.get("shape")) for name, about in described.items()}
    wanted = {name: value.shape for name, value in traced.params.items()}
    if saved != wanted:
        faults = (
            f"{name}: {saved.get(name, 'absent')} there, {wanted.get(name, 'absent')} in `like`"
            for name in wanted | saved
            if saved.get(name) != wanted.get(name)
        )
        raise ValueError(
            f"{path} was cut from another model than `like`, which has to hold the full model's "
            f"shapes.{listing(faults)}"
        )
    return {name: _read_cut(path, name, shape, described[name]) for name, shape in wanted.items()}


def _read_cut(path: Path, name: str, shape: Shape, about: Mapping[str, Any]) -> LeafCut:
    def flags(field: str) -> tuple[Flags, ...]:
        return tuple(_from_hex(text, size) for text, size in zip(about[field], shape, strict=True))

    with as_corruption(path, f"the cut of {name!r} does not fit its shape {shape}"):
        kept = tuple(map(simplified, flags("kept")))
        order = _read_order(shape, about["order"]) if "order" in about else None
        cut = LeafCut(shape, kept, flags("zeros") if "zeros" in about else (), order)
        if math.prod(shape) and not math.prod(cut.small_shape):
            raise ValueError("it keeps nothing")
        return cut


def _from_hex(text: str | None, size: int) -> Flags:
    if text is None:
        return None
    data = np.frombuffer(bytes.fromhex(text), np.uint8)
    if len(data) != bits.byte_count(size):
        raise ValueError(f"an axis of {size} has {len(data)} bytes of flags")
    return np.unpackbits(data, count=size, bitorder="little").astype(bool)


def _read_order(shape: Shape, arrays: list[Any]) -> ChannelOrder:
    positions = {axis: np.array(array, int) for axis, array in enumerate(arrays) if array}
    for axis, old in positions.items():
        fits = all(n in (1, size) for n, size in zip(old.shape, shape, strict=True))
        if not fits or (np.sort(old.swapaxes(axis, -1)) != np.arange(shape[axis])).any():
            raise ValueError(f"the order of axis {axis} is not a permutation of it")
    return ChannelOrder(positions)
