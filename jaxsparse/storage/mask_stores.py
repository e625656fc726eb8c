"""Named masks in safetensors, npz and SQLite files, at one bit per weight."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jaxsparse.core.errors import InputError
from jaxsparse.core.paths import flatten, nearest
from jaxsparse.core.sharding import assemble, sharding_of
from jaxsparse.masks.apply import require_fit, require_flat
from jaxsparse.masks.packing import PackedMask
from jaxsparse.storage import bits, tiles
from jaxsparse.storage.containers import Container, kind_of, open_container
from jaxsparse.storage.containers.common import RESERVED
from jaxsparse.storage.errors import MAX_BYTES, FileFormatError, PathLike, check_limit
from jaxsparse.storage.manifest import Manifest, read_manifest, write_with_manifest
from jaxsparse.storage.state_dicts import spellings
from jaxsparse.storage.streams import LazyArray

Names = Mapping[str, str] | Iterable[str] | str


def save_masks(path: PathLike, masks: Mapping[str, Any], *, kind: str | None = None) -> None:
    """Writes masks to a store, replacing it. If the write fails, the old store stays whole.

    Args:
        path: A `.safetensors`, `.npz` or `.sqlite` file.
        masks: Bool arrays or `PackedMask`s by name. Any string is a name.
        kind: `"safetensors"`, `"npz"` or `"sqlite"`, if the extension does not say.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     js.save_masks(f"{folder}/masks.sqlite", {"w": jnp.array([True, False])})
        ...     js.load_masks(f"{folder}/masks.sqlite")
        {'w': Array([ True, False], dtype=bool)}
    """
    write_masks(path, kind_of(path, kind), masks_in_memory(masks))


def load_masks(
    path: PathLike,
    *,
    like: Any = None,
    names: Names | None = None,
    kind: str | None = None,
    suffix: str | None = None,
    packed: bool = False,
    axis: int | None = None,
    max_bytes: int = MAX_BYTES,
) -> dict[str, Any]:
    """Reads masks from a store, from a compressed checkpoint, or from arrays of 0 and 1.

    Args:
        path: A `.safetensors`, `.npz` or `.sqlite` file.
        like: The params, or their `jax.ShapeDtypeStruct`s. Each mask is checked against its weight
            and gets its sharding. A process reads only the tiles that its own devices need.
        names: The masks to read, and no others: a name, several, or a dict from each path to its
            name in the store.
        kind: `"safetensors"`, `"npz"` or `"sqlite"`, if the extension does not say.
        suffix: Reads the entries whose names end in this, and drops it: `"_mask"` for PyTorch,
            `".asp_mask"` for Paddle.
        packed: Whether to return `PackedMask`s, with no mask ever unpacked as a whole.
        axis: The axis to pack. By default it is the last of those that waste the fewest bits.
        max_bytes: The most that the masks may take in memory.

    Raises:
        FileFormatError: If the file is truncated, corrupted, foreign, too large or too new.
        ValueError: If a name is not in the store, or a mask does not fit `like`.

    Example:
        >>> js.save_masks("masks.npz", {"a": jnp.array([True, False]), "b": jnp.array([True])})
        >>> js.load_masks("masks.npz", names="a")
        {'a': Array([ True, False], dtype=bool)}
    """
    if axis is not None and not packed:
        raise InputError("axis= says how to pack the masks, so it needs packed=True.")
    weights = None if like is None else flatten(like)
    kind = kind_of(path, kind)
    with open_container(path, kind) as container:
        store = MaskStore(container)
        chosen = _choose(store, names, suffix or "", weights or ())
        masks = {target: store.mask(name) for target, name in chosen.items()}
        if weights is not None:
            _check_fit(store, chosen, masks, weights)
        if kind == "npz" and store.manifest is None:
            for name in chosen.values():  # It is read whole, at up to 64 times its packed size.
                check_limit(store.path, repr(name), container.arrays[name].nbytes, max_bytes)
        shardings = {target: sharding_of((weights or {}).get(target)) for target in masks}
        if not packed:
            check_limit(store.path, "its masks", sum(m.size for m in masks.values()), max_bytes)
            return {t: assemble(m.shape, shardings[t], m.read_regions) for t, m in masks.items()}
        axes = {t: _axis_to_pack(t, m.shape, shardings[t], axis) for t, m in masks.items()}
        sizes = (math.prod(bits.packed_shape(m.shape, axes[t])) for t, m in masks.items())
        check_limit(store.path, "its masks", sum(sizes), max_bytes)
        return {t: _load_packed(m, shardings[t], axes[t]) for t, m in masks.items()}


def list_masks(path: PathLike, *, kind: str | None = None) -> dict[str, tuple[int, ...]]:
    """The names and shapes in a store, from its header alone.

    Example:
        >>> js.save_masks("masks.npz", {"w": jnp.ones((2, 3), bool)})
        >>> js.list_masks("masks.npz")
        {'w': (2, 3)}
    """
    with open_container(path, kind_of(path, kind)) as container:
        store = MaskStore(container)
        return {name: store.shape(name) for name in store.names}


def masks_in_memory(masks: Mapping[str, Any]) -> dict[str, LazyArray]:
    """A caller's masks, ready to be written."""
    require_flat(masks)
    return {name: bits.from_memory(name, mask) for name, mask in masks.items()}


def mask_key(number: int) -> str:
    """A mask's key in its container. Names stay in the manifest, where any string is harmless."""
    return f"{RESERVED}mask.{number}"


def write_masks(path: PathLike, kind: str, masks: Mapping[str, LazyArray]) -> None:
    """Writes a store, reading each mask once and in order."""
    tensors: dict[str, dict[str, Any]] = {}
    arrays = {}
    blocks = {}
    for number, (name, mask) in enumerate(masks.items()):
        key = mask_key(number)
        tensors[name] = {"shape": mask.shape, "mask": key}
        tile = tiles.choose_tile(mask.shape)
        if tile:
            tensors[name]["tile"] = tile
            arrays[key] = tiles.to_bits(mask, tile)
            blocks[key] = tiles.block_of(tile)
        else:
            arrays[key] = bits.to_bits(mask)
    write_with_manifest(path, kind, "masks", {"tensors": tensors}, arrays, blocks=blocks)


def stored_mask(manifest: Manifest, name: str) -> LazyArray:
    """A tensor's mask in any file of ours, of which nothing is read yet."""
    if "tile" in manifest.tensors[name]:
        return tiles.stored_mask(manifest, name)
    return bits.from_bits(*bits.stored_bits(manifest, name))


class MaskStore:
    """The masks in an open file, whoever wrote it."""

    def __init__(self, container: Container) -> None:
        self.container = container
        self.path = container.path
        self.manifest = read_manifest(container)
        self.names: Collection[str] = container.arrays
        if self.manifest is not None:
            self.names = {
                name: 0 for name, about in self.manifest.tensors.items() if "mask" in about
            }

    def shape(self, name: str) -> tuple[int, ...]:
        """An entry's shape, even if it is no mask."""
        return (self.mask(name) if self.manifest else self.container.arrays[name]).shape

    def masks(self) -> dict[str, LazyArray]:
        """Every mask."""
        return {name: self.mask(name) for name in self.names}

    def mask(self, name: str) -> LazyArray:
        """A mask, of which nothing is read yet."""
        if self.manifest is not None:
            return stored_mask(self.manifest, name)
        return bits.from_numbers(
            self.container.arrays[name],
            lambda what: FileFormatError(
                self.path,
                f"{name!r} is not a mask of 0 and 1: it holds {what}. If the file has more than "
                "masks, choose them with names= or suffix=.",
            ),
        )


def _choose(
    store: MaskStore, names: Names | None, suffix: str, paths: Collection[str]
) -> dict[str, str]:
    """For each mask to load, its path and its name in the store."""
    path_of = {spellings(path)[-1]: path for path in paths} | {path: path for path in paths}
    if names is None:
        found = [name for name in store.names if name.endswith(suffix)]
        if suffix and not found:
            raise InputError(f"No name in {store.path} ends in {suffix!r}.")
        chosen = {}
        for name in found:
            stem = name.removesuffix(suffix)
            chosen[path_of.get(stem, stem)] = name
        if len(chosen) < len(found):
            raise InputError(f"Two names in {store.path} spell one path. Choose with names=.")
        return chosen
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, Mapping):
        names = {path_of.get(name, name): name for name in names}
    chosen = {}
    for path, name in names.items():
        present = [each + suffix for each in spellings(name) if each + suffix in store.names]
        if not present:
            raise InputError(
                f"{store.path} has no mask named {name + suffix!r}, which was asked for {path!r}. "
                f"{nearest(name + suffix, store.names)}"
            )
        chosen[path] = present[0]
    return chosen


def _check_fit(
    store: MaskStore, names: dict[str, str], masks: dict[str, LazyArray], weights: dict[str, Any]
) -> None:
    for path, mask in masks.items():
        try:
            require_fit({path: mask}, weights, what="mask")
        except ValueError as error:
            hint = (
                "" if path in weights else " To read it under another path, see names= and suffix=."
            )
            raise InputError(
                f"{names[path]!r} in {store.path} does not fit `like`. {error}{hint}"
            ) from None


def _axis_to_pack(
    path: str, shape: tuple[int, ...], sharding: Sharding | None, axis: int | None
) -> int:
    if not shape or (axis is not None and not -len(shape) <= axis < len(shape)):
        raise InputError(f"The mask {path!r} of shape {shape} has no axis {axis or 0} to pack.")
    if axis is not None:
        return axis % len(shape)

    def cost(axis: int) -> tuple[bool, int, int]:
        return (
            _splits_a_byte(shape, sharding, axis),
            math.prod(bits.packed_shape(shape, axis)),
            -axis,
        )

    return min(range(len(shape)), key=cost)


def _splits_a_byte(shape: tuple[int, ...], sharding: Sharding | None, axis: int) -> bool:
    local = (sharding.shard_shape(shape) if sharding else shape)[axis]
    return local != shape[axis] and local % 8 != 0


def _load_packed(mask: LazyArray, sharding: Sharding | None, axis: int) -> PackedMask:
    if isinstance(sharding, NamedSharding) and _splits_a_byte(mask.shape, sharding, axis):
        # No byte can be on two devices, so every device holds all of this axis.
        spec = (None if each == axis else part for each, part in enumerate(sharding.spec))
        sharding = sharding.update(spec=PartitionSpec(*spec))
    read = functools.partial(bits.read_packed, mask, axis)
    return PackedMask(
        assemble(bits.packed_shape(mask.shape, axis), sharding, read), mask.shape, axis
    )
