"""`accelerate` and `load_sparse`: a model whose pruned weights are stored and multiplied sparse."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.selectors import Selector
from jaxsparse.core.sharding import assemble, sharding_of
from jaxsparse.masks.apply import apply_masks, validate_masks
from jaxsparse.masks.packing import unpack
from jaxsparse.sparse.accelerated import Accelerated
from jaxsparse.sparse.implementation import Implementation
from jaxsparse.sparse.packer import Packer
from jaxsparse.sparse.trainable.packing import to_sparse_form
from jaxsparse.storage.checkpoints import open_tensors
from jaxsparse.storage.errors import MAX_BYTES, PathLike
from jaxsparse.storage.mask_stores import stored_mask
from jaxsparse.storage.state_dicts import Rename, StateDictError, entry_names, load_state_dict
from jaxsparse.structured.obstacles import require_concrete
from jaxsparse.structured.shrunk_files import restore_rewrites


def accelerate(
    fn: Callable[..., Any],
    params: PyTree,
    masks: Mapping[str, Any],
    *args: Any,
    trainable: bool = False,
    candidates: float = 0.0,
    dtype: DTypeLike | None = None,
    unpruned: "Selector | None" = None,
    only_if_faster: bool = True,
    implementation: Implementation = None,
) -> tuple["Accelerated", PyTree]:
    """Stores the masked weights sparse, and swaps their matmuls for sparse ones.

    The matmuls are found in the jaxpr of `fn`, so the model needs no change: dense and attention
    layers, 1×1 convolutions and a tied output layer, inside loops and branches too. A weight that
    cannot be swapped, or would be slower, stays dense, and `fast_fn.report` says why. Up to
    rounding, `fast_fn(fast, *args)` equals `fn(apply_masks(params, masks), *args)`.

    Args:
        fn: The model, as `fn(params, *args)`.
        params: Its parameters. They are left as they are.
        masks: Their masks.
        *args: Example arguments. Their shapes decide which matmuls are faster sparse, so give
            those that matter most, such as one token for decoding.
        trainable: Whether to store the weights for training, with `js.sparsify(optimizer)`. Their
            gradients and the optimizer's state then hold only kept values too.
        candidates: Room for the candidates of `js.GSE`, as a share of each layer's kept weights.
        dtype: What the kept values are stored in: float32, bfloat16, float16, or int8 with scales.
            By default it is each weight's own.
        unpruned: Selects weights without a mask to store in `dtype` too, such as an output layer.
        only_if_faster: If false, every weight that can be swapped is, which saves the most memory.
            It has an effect on a CPU only, where layers that are in doubt are briefly timed. For
            training it goes by the density alone, so that checkpoints are the same everywhere.
        implementation: That of `js.sparse_matmul`. `jax.export` needs `"xla"`.

    Returns:
        `fast_fn`, an `Accelerated`, and `fast`: a tree like `params`, with a `SparseWeight` for
        each weight that was swapped. For training it has a `TrainableWeight` instead, and a
        `MaskedWeight` for each masked weight that stays dense.

    Warns:
        RewriteWarning: No weight was swapped.

    Example:
        >>> fn = lambda p, x: jax.nn.relu(x @ p["kernel"])
        >>> params = {"kernel": jax.random.normal(jax.random.key(0), (1024, 1024))}
        >>> params, masks = js.prune(params, js.Unstructured(0.95))
        >>> fast_fn, fast = js.accelerate(fn, params, masks, jnp.ones((1, 1024)))
        >>> fast["kernel"].shape, round(fast["kernel"].density, 2)
        ((1024, 1024), 0.05)
    """
    validate_masks(masks, params)
    leaves = flatten(params)
    if trainable:
        if dtype is not None or unpruned is not None:
            raise ValueError(
                "dtype= and unpruned= are for inference, but trainable=True keeps each weight's "
                "own dtype. Cast the params first, or leave these options out."
            )
        return to_sparse_form(fn, params, masks, args, candidates, only_if_faster, implementation)
    if candidates:
        raise ValueError("candidates= is for training with js.GSE. Add trainable=True.")
    packer = Packer(fn, params, args, masks, dtype, unpruned, only_if_faster, implementation)
    require_concrete({path: leaves[path] for path in packer.paths}, "params", "accelerate")
    require_concrete(masks, "masks", "accelerate")
    for path in packer.paths:
        mask = np.asarray(unpack(masks[path])) if path in masks else None
        packer.pack(path, functools.partial(leaves.get, path), mask)
    dense = {path: mask for path, mask in masks.items() if path not in packer.sparse}
    return packer.finish(apply_masks(params, dense) if dense else params)


def load_sparse(
    path: PathLike,
    fn: Callable[..., Any],
    like: PyTree,
    *args: Any,
    dtype: DTypeLike | None = None,
    unpruned: "Selector | None" = None,
    only_if_faster: bool = True,
    implementation: Implementation = None,
    rename: Rename | None = None,
    max_bytes: int = MAX_BYTES,
) -> tuple["Accelerated", PyTree]:
    """`accelerate` for a file of `js.save` or `js.save_shrunk`, one dense weight at a time.

    `like` is a tree like the params, whose leaves may be `jax.ShapeDtypeStruct`s. `rename` and
    `max_bytes` are those of `js.load`, and the other arguments those of `js.accelerate`. For a
    shrunk model, `fn` and `like` are the full model's, as for `js.load_shrunk`.

    Raises:
        FileFormatError: If the file is truncated, corrupted, foreign, too large or too new.
        StateDictError: If it does not fit `like`.

    Example:
        >>> import tempfile
        >>> fn = lambda p, x: x @ p["w"]
        >>> like, x = {"w": jax.ShapeDtypeStruct((8, 8), np.float32)}, jnp.ones((1, 8))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = f"{folder}/model.safetensors"
        ...     js.save(path, {"w": jnp.eye(8)}, {"w": jnp.eye(8, dtype=bool)})
        ...     fast_fn, fast = js.load_sparse(path, fn, like, x, only_if_faster=False)
        >>> fast["w"].density
        0.125
    """
    with open_tensors(path, max_bytes, ["checkpoint", "shrunk"]) as (manifest, tensors, has_mask):
        if manifest.format == "shrunk":
            if rename is not None:
                raise ValueError(
                    f"{path} is a shrunk model, whose cuts name the leaves of the model that it "
                    "was made from. Leave rename= out, and give that model's `like`."
                )
            fn, like = restore_rewrites(manifest, fn, like, args, masks={})
        masks = {name: stored_mask(manifest, name) for name in has_mask}
        leaves = flatten(like)
        names = entry_names(like, tensors, rename)

        def load_all_but(skipped: Collection[str]) -> PyTree:
            blank = np.zeros(())
            entries = dict(tensors) | {names[each]: blank for each in skipped}
            try:
                template = replace_leaves(like, dict.fromkeys(skipped, blank))
                return load_state_dict(template, entries, rename=rename)
            except StateDictError as error:
                raise dataclasses.replace(error, source=str(path)) from None

        def read(leaf: str) -> Any:
            tensor = tensors[names[leaf]]
            sharding = sharding_of(leaves[leaf])
            if sharding:
                return assemble(tensor.shape, sharding, tensor.read_regions)
            return tensor.load()

        # Refuse a file that does not fit before any long work.
        fits = [p for p, name in names.items() if _type(tensors[name]) == _type(leaves[p])]
        load_all_but(fits)
        masked = [leaf for leaf, name in names.items() if name in masks]
        packer = Packer(fn, like, args, masked, dtype, unpruned, only_if_faster, implementation)
        for leaf in packer.paths:
            mask = masks[names[leaf]].load() if leaf in masked else None
            packer.pack(leaf, functools.partial(read, leaf), mask)
        return packer.finish(load_all_but(packer.sparse))


def _type(array: Any) -> tuple[Any, Any]:
    return getattr(array, "shape", None), getattr(array, "dtype", None)
