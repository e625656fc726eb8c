"""Compressed checkpoints: the non-zero weights and a bitmask, in a safetensors file."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import flatten, replace_leaves
from jaxsparse.core.sharding import assemble, sharding_of
from jaxsparse.masks.apply import require_fit
from jaxsparse.storage import bits
from jaxsparse.storage.compression import Expander, compress
from jaxsparse.storage.containers import Container, open_container
from jaxsparse.storage.containers.common import RESERVED
from jaxsparse.storage.containers.safetensors_file import CODES, METADATA
from jaxsparse.storage.errors import (
    MAX_BYTES,
    FileFormatError,
    PathLike,
    check_limit,
    corrupted,
    parse_shape,
)
from jaxsparse.storage.manifest import Manifest, read_manifest, write_with_manifest
from jaxsparse.storage.mask_stores import mask_key, masks_in_memory, stored_mask
from jaxsparse.storage.state_dicts import (
    Rename,
    StateDictError,
    entry_names,
    load_state_dict,
    state_dict,
)
from jaxsparse.storage.streams import BYTE, ChunkedArray, LazyArray, from_bytes, in_memory

# Not float128 or complex256, whose bytes mean different numbers on different processors.
_DTYPE_NAME = re.compile(r"bool|complex(64|128)|(u?int|b?float)[0-9]{1,2}(_[a-z0-9]+)?")

_FORMATS = {
    "masks": ("a mask store", "load_masks"),
    "checkpoint": ("a checkpoint", "load"),
    "shrunk": ("a shrunk model", "load_shrunk"),
}


def save(path: PathLike, params: Any, masks: Mapping[str, Any]) -> None:
    """Writes a compressed checkpoint. If the write fails, the old file stays whole.

    Args:
        path: The file, which will be in the safetensors format.
        params: Any tree. Every array in it is saved, the masked ones without their pruned entries.
        masks: Its masks, packed or not.

    Raises:
        ValueError: If a mask does not fit, or a weight at a pruned position is not zero.

    Example:
        >>> import tempfile
        >>> params, masks = {"w": jnp.array([0.0, 2.0])}, {"w": jnp.array([False, True])}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     js.save(f"{folder}/model.safetensors", params, masks)
        ...     js.load(f"{folder}/model.safetensors")
        ({'w': Array([0., 2.], dtype=float32)}, {'w': Array([False,  True], dtype=bool)})
    """
    check_suffix(path)
    tensors = {name: in_memory(name, array) for name, array in state_dict(params).items()}
    outline = _outline(params)
    if not _outlines(outline, tensors) or outline == dict.fromkeys(tensors, 0):
        outline = None
    write_checkpoint(path, tensors, masks_in_memory(masks), outline=outline)


def load(
    path: PathLike,
    *,
    like: Any = None,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    max_bytes: int = MAX_BYTES,
) -> tuple[Any, dict[str, Any]]:
    """Reads a compressed checkpoint, and returns its params and its masks.

    Args:
        path: A file that `save` or `jaxsparse prune --compress` wrote.
        like: A tree of arrays or `jax.ShapeDtypeStruct`s, whose containers and shardings the
            params get. Without it, dicts come back with strings for keys, lists and tuples as
            lists, and any other container as a dict of its paths.
        rename: From a path in `like` to its name in the file, as a dict or a function.
        strict: If false, leaves of `like` that were not saved keep their value and spare tensors
            are left out, with a warning in the log.
        cast: Whether to cast to the dtypes of `like`. Otherwise they must be the saved ones.
        max_bytes: The most that the dense params and the masks may take in memory.

    Raises:
        FileFormatError: If the file is truncated, corrupted, foreign, too large or too new.
        StateDictError: If it does not fit `like`.

    Example:
        >>> weight = jnp.array([0.0, 2.0])
        >>> js.save("model.safetensors", {"w": weight}, {"w": weight != 0})
        >>> like = {"w": jax.ShapeDtypeStruct((2,), jnp.float16)}
        >>> params, masks = js.load("model.safetensors", like=like, cast=True)
        >>> params
        {'w': Array([0., 2.], dtype=float16)}
    """
    if cast and like is None:
        raise InputError("cast=True takes its dtypes from like=, which was not given.")
    if (rename is not None or not strict) and like is None:
        raise InputError("rename= and strict=False fit the file to like=, which was not given.")
    with open_tensors(path, max_bytes) as (manifest, tensors, masked):
        if like is None:
            params = _unflatten(manifest, {name: _place(t) for name, t in tensors.items()})
            return params, {name: _place(stored_mask(manifest, name)) for name in masked}
        try:
            params = load_state_dict(like, tensors, rename=rename, strict=strict, cast=cast)
        except StateDictError as error:
            raise dataclasses.replace(error, source=str(path)) from None
        leaves = flatten(params)
        return params, {
            target: _place(stored_mask(manifest, name), leaves[target])
            for target, name in entry_names(like, tensors, rename).items()
            if name in masked
        }


@contextlib.contextmanager
def open_tensors(
    path: PathLike, max_bytes: int, formats: Sequence[str] = ("checkpoint",)
) -> Iterator[tuple[Manifest, dict[str, LazyArray], Collection[str]]]:
    """A file's manifest, its dense tensors, and the names of those that have a mask."""
    with open_container(path, "safetensors") as container:
        manifest = _manifest(container, formats)
        tensors = read_tensors(manifest)
        masked = {name: t.size for name, t in tensors.items() if "mask" in manifest.tensors[name]}
        needed = sum(tensor.nbytes for tensor in tensors.values()) + sum(masked.values())
        check_limit(container.path, "its dense tensors and masks", needed, max_bytes)
        yield manifest, tensors, masked


def check_suffix(path: PathLike) -> None:
    """Refuses a name that promises another container than safetensors."""
    suffix = Path(path).suffix.lower()
    if suffix in (".npz", ".sqlite", ".sqlite3", ".db"):
        raise InputError(f"A checkpoint is a safetensors file, so {path} cannot end in {suffix}.")


def write_checkpoint(
    path: PathLike,
    tensors: Mapping[str, LazyArray],
    masks: Mapping[str, LazyArray],
    *,
    outline: Any = None,
    metadata: Mapping[str, str] | None = None,
    format_: str = "checkpoint",
    content: Mapping[str, Any] | None = None,
) -> None:
    """Writes tensors compressed, a slab at a time. `content` is added to the manifest."""
    require_fit(masks, tensors, what="mask")
    described: dict[str, dict[str, Any]] = {}
    arrays = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if not _DTYPE_NAME.fullmatch(tensor.dtype.name):
            raise InputError(f"{name!r} has the dtype {tensor.dtype}, which cannot be saved.")
        about = {"shape": tensor.shape, "dtype": tensor.dtype.name, "values": _key(number, name)}
        values = ChunkedArray(tensor.shape, tensor.dtype, tensor.slabs())
        if name in masks:
            values = compress(name, tensor, masks[name])
            about["mask"] = mask_key(number)
            arrays[mask_key(number)] = bits.to_bits(masks[name])
        if tensor.dtype not in CODES:
            values = ChunkedArray((values.nbytes,), BYTE, values.chunks)
        described[name] = about
        arrays[_key(number, name)] = values
    tree = {} if outline is None else {"tree": outline}
    content = {"tensors": described, **tree, **(content or {})}
    write_with_manifest(path, "safetensors", format_, content, arrays, metadata)


def read_tensors(manifest: Manifest) -> dict[str, LazyArray]:
    """The dense tensors of a compressed checkpoint, of which nothing is read yet."""
    expander = Expander(manifest)
    return {name: _tensor(manifest, name, expander) for name in manifest.tensors}


def _key(number: int, name: str) -> str:
    """A tensor keeps its name, so a loader that expects dense weights fails on the flat shape."""
    usable = name.isprintable() and name != METADATA and not name.startswith(RESERVED)
    return name if usable else f"{RESERVED}values.{number}"


def _manifest(container: Container, formats: Sequence[str]) -> Manifest:
    manifest = read_manifest(container)
    if manifest is None:
        raise FileFormatError(
            container.path,
            "this is a plain safetensors file, not a compressed checkpoint. Read it with the "
            "safetensors package, then use `js.load_state_dict` and `js.masks_from_zeros`.",
        )
    if manifest.format not in formats:
        found, reader = _FORMATS[manifest.format]
        wanted, _ = _FORMATS[formats[0]]
        raise FileFormatError(
            container.path, f"this is {found}, not {wanted}. Read it with `js.{reader}`."
        )
    return manifest


def _tensor(manifest: Manifest, name: str, expander: Expander) -> LazyArray:
    about = manifest.tensors[name]
    shape = parse_shape(manifest.path, name, about.get("shape"))
    dtype = _dtype(manifest, name)
    found = manifest.payload(name, "values")
    # The file says which of the two it has: safetensors may have learnt the dtype since.
    if found.dtype not in (dtype, BYTE):
        raise corrupted(manifest.path, f"{name!r} is stored as {found.dtype}, not as described")
    count, rest = divmod(found.nbytes, dtype.itemsize)
    if rest or ("mask" not in about and count != math.prod(shape)):
        raise corrupted(manifest.path, f"{name!r} does not have the values for the shape {shape}")
    values = found if found.dtype == dtype else from_bytes((count,), dtype, found.read)
    if "mask" in about:
        return expander.expand(name, values)
    return LazyArray(shape, dtype, values.read)


def _dtype(manifest: Manifest, name: str) -> np.dtype:
    text = str(manifest.tensors[name].get("dtype"))
    if _DTYPE_NAME.fullmatch(text):
        with contextlib.suppress(TypeError):
            return np.dtype(text)
    raise FileFormatError(
        manifest.path,
        f"{name!r} has the dtype {text!r:.40}, which is corrupted or needs a newer ml_dtypes",
    )


def _place(array: LazyArray, like: Any = None) -> Any:
    return assemble(array.shape, sharding_of(like), array.read_regions)


def _outline(node: Any) -> Any:
    """A tree as JSON, with 0 for each saved leaf."""
    if isinstance(node, Mapping):
        return {str(key): _outline(child) for key, child in node.items()}
    if type(node) in (list, tuple):
        return [_outline(child) for child in node]
    inside = dict.fromkeys(state_dict(node), 0)
    return 0 if list(inside) == [""] else inside or None


def _outlines(outline: Any, names: Mapping[str, Any]) -> bool:
    """Whether the paths of an outline are just these names."""
    try:
        return flatten(outline).keys() == names.keys()
    except (ValueError, RecursionError):
        return False


def _unflatten(manifest: Manifest, arrays: dict[str, Any]) -> Any:
    if "tree" not in manifest.content:
        return arrays
    if not _outlines(manifest.content["tree"], arrays):
        raise corrupted(manifest.path, "its tree does not match its tensors")
    return replace_leaves(manifest.content["tree"], arrays)
