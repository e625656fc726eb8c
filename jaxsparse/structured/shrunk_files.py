"""A shrunk or folded model in one file: its weights, and each rewrite that led to them.

docs/formats.md is the specification.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxsparse.core.nnx_state import with_updates
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.core.sharding import read_whole
from jaxsparse.ir.rewritten import Rewritten, trace_call
from jaxsparse.storage.checkpoints import check_suffix, open_tensors, write_checkpoint
from jaxsparse.storage.errors import MAX_BYTES, PathLike, corrupted
from jaxsparse.storage.manifest import Manifest
from jaxsparse.storage.mask_stores import masks_in_memory, stored_mask
from jaxsparse.storage.state_dicts import StateDictError, load_state_dict, state_dict
from jaxsparse.storage.streams import in_memory
from jaxsparse.structured.fold.folded import Folded
from jaxsparse.structured.fold.records import describe_fold, restore_fold
from jaxsparse.structured.remaining_masks import placed
from jaxsparse.structured.shrink.records import describe_shrink, restore_shrink
from jaxsparse.structured.shrink.shrunk import Shrunk

Record = Mapping[str, Any]
"""One rewrite, as JSON."""


def save_shrunk(
    path: PathLike, small_fn: Rewritten, small: PyTree, *, masks: Mapping[str, Any] | None = None
) -> None:
    """Writes a shrunk model. If the write fails, the old file stays whole.

    Args:
        path: The file, which will be in the safetensors format.
        small_fn: The function that `shrink`, `prune_channels` or `fold_batch_norm` returned, after
            any number of them. What each did is saved, and none of the code. It may have been
            accelerated since: its weights are then saved with their masks, in their dense dtype.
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
    if not isinstance(small_fn, Rewritten):
        raise TypeError(
            f"save_shrunk takes the function that shrink made, not a {type(small_fn).__name__}. "
            "Save before you jit or wrap it, and do that again after loading."
        )
    records = _describe(small_fn._rewrites)
    if not records:
        raise TypeError(
            "save_shrunk takes a model that was shrunk or folded, but this one was only "
            "accelerated. Save its dense params and masks with js.save, for js.load_sparse."
        )
    check_suffix(path)
    small_fn._checked_weights(small)
    dense, own_masks = small_fn._dense(small)
    content = dict(records[-1])
    if len(records) > 1:
        content["earlier"] = records[:-1]
    write_checkpoint(
        path,
        {name: in_memory(name, array) for name, array in state_dict(dense).items()},
        masks_in_memory(own_masks if masks is None else masks),
        format_="shrunk",
        content=content,
    )


def load_shrunk(
    path: PathLike,
    fn: Callable[..., Any],
    like: PyTree,
    *args: Any,
    cast: bool = False,
    max_bytes: int = MAX_BYTES,
) -> tuple[Shrunk | Folded, PyTree]:
    """Rebuilds a shrunk model from a file of `save_shrunk` and the full model's code.

    Args:
        path: The file.
        fn: The full model's own code, as `fn(params, *args)`, however many rounds the file holds.
        like: The full model's params, or their shapes from `jax.eval_shape`. The small params get
            their containers and shardings.
        *args: Example arguments. Only their shapes and dtypes matter.
        cast: Whether to cast to the dtypes of `like`. Otherwise they must be the saved ones.
        max_bytes: The most that the small params and their masks may take in memory.

    Returns:
        `small_fn` and `small`, as the last `shrink` or `fold_batch_norm` returned them. The saved
        masks are `small_fn.masks`.

    Raises:
        FileFormatError: If the file is truncated, corrupted, foreign, too large or too new.
        StateDictError: If its dtypes are not those of `like`.
        ValueError: If it was cut from another model than `like`, or `fn` needs removed channels.

    Example:
        >>> import tempfile
        >>> fn, x = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"], jnp.ones((5, 2))
        >>> init = lambda: {"up": jnp.ones((2, 8)), "down": jnp.ones((8, 1))}
        >>> small_fn, small = fn, init()
        >>> for _ in range(2):
        ...     masks = js.channel_masks(small_fn, small, x, sparsity=0.5)
        ...     small_fn, small = js.shrink(small_fn, small, masks, x)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     js.save_shrunk(f"{folder}/small", small_fn, small)
        ...     small_fn, small = js.load_shrunk(f"{folder}/small", fn, jax.eval_shape(init), x)
        >>> small["up"].shape
        (2, 2)
    """
    with open_tensors(path, max_bytes, ["shrunk"]) as (manifest, tensors, masked):
        masks = {}
        for name in masked:
            mask = stored_mask(manifest, name)
            masks[name] = read_whole(mask.shape, mask.read_regions)
        small_fn, small_like = restore_rewrites(manifest, fn, like, args, masks)
        try:
            small = load_state_dict(small_like, tensors, cast=cast)
        except StateDictError as error:
            raise dataclasses.replace(error, source=str(path)) from None
    small_fn.masks = placed(masks, flatten(small))
    return small_fn, small


def restore_rewrites(
    manifest: Manifest,
    fn: Callable[..., Any],
    like: PyTree,
    args: Sequence[Any],
    masks: Mapping[str, Any],
) -> tuple[Shrunk | Folded, PyTree]:
    """Applies a file's rewrites to `fn`. Returns the function, and a template of its params.

    `masks` are those of the saved params, on the host. No weight is read.
    """
    records = _read_records(manifest)
    for number, record in enumerate(records, start=1):
        rewritten: Shrunk | Folded
        if "folds" in record:
            rewritten, like = restore_fold(manifest.path, record, fn, like, args)
        else:
            traced = trace_call(with_updates(fn), like, *args)
            own_masks = masks if number == len(records) else {}
            rewritten, like = restore_shrink(manifest.path, record, fn, like, traced, own_masks)
        fn = rewritten
    return rewritten, like


def _describe(rewrites: Sequence[Rewritten]) -> list[Record]:
    """A record of each rewrite. `accelerate` has none, as its packed formats are private."""
    records: list[Record] = []
    for rewrite in rewrites:
        if isinstance(rewrite, Shrunk):
            records.append(describe_shrink(rewrite))
        elif isinstance(rewrite, Folded):
            records.append(describe_fold(rewrite))
    return records


def _read_records(manifest: Manifest) -> list[Record]:
    earlier = manifest.content.get("earlier", [])
    if not isinstance(earlier, list) or not all(isinstance(each, dict) for each in earlier):
        raise corrupted(manifest.path, "its earlier rewrites are not a list of objects")
    return [*earlier, manifest.content]
