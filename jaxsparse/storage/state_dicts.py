"""Trees as flat dicts of named arrays."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsparse.core.dtypes import cast_checked, is_floating, jax_keeps, parse_dtype
from jaxsparse.core.errors import InputError
from jaxsparse.core.messages import printable
from jaxsparse.core.paths import flatten, nearest, replace_leaves
from jaxsparse.core.sharding import Region, assemble, read_whole, sharding_of

__all__ = ["StateDictError", "load_state_dict", "state_dict"]

Rename = Mapping[str, str] | Callable[[str], str]

PADDLE_NAMES = "StructuredToParameterName@@"
"""Paddle's table from structured names (`fc.weight`) to parameter names (`linear_0.w_0`)."""

_NUMBERS = (bool, int, float, complex)
_SHOWN = 10


@dataclasses.dataclass(eq=False)
class StateDictError(ValueError):
    """A state dict does not fit a tree. The message shows some faults; the attributes hold all.

    Attributes:
        missing: Paths that have no entry.
        unexpected: Names that no path asks for.
        wrong_shape: For each such path, the shape found and the shape expected.
        wrong_dtype: For each such path, the dtype found and the dtype expected.
        source: What the entries came from.
    """

    missing: list[str]
    unexpected: list[str]
    wrong_shape: dict[str, tuple[Any, Any]]
    wrong_dtype: dict[str, tuple[Any, Any]]
    source: str = "The state dict"

    def __reduce__(self) -> tuple[Any, ...]:
        # An exception is rebuilt from its positional arguments, and `replace` gives it none.
        return type(self), dataclasses.astuple(self)

    def __str__(self) -> str:
        def versus(faults: dict[str, tuple[Any, Any]]) -> list[str]:
            return [f"{path} is {found}, not {wanted}" for path, (found, wanted) in faults.items()]

        sections = {
            "Missing (see rename= and strict=False)": self.missing,
            "Unexpected (see rename= and strict=False)": self.unexpected,
            "Wrong shape": versus(self.wrong_shape),
            "Wrong dtype (see cast=True)": versus(self.wrong_dtype),
        }
        lines = [f"  {title}: {_some(items)}" for title, items in sections.items() if items]
        return "\n".join([f"{printable(self.source)} does not fit the tree.", *lines])


def state_dict(
    tree: Any, *, rename: Rename | None = None, dtype: DTypeLike | None = None
) -> dict[str, Any]:
    """The arrays of any tree, by path.

    Arrays are not copied or moved. Python numbers become NumPy scalars of shape `()`, and random
    keys their raw data. Other leaves, such as an Equinox module's functions, are not state.

    Args:
        tree: Any pytree.
        rename: From a path to the name that it gets, as a dict or a function.
        dtype: Casts the floating arrays. A name may be in any letter case.

    Example:
        >>> flat = js.state_dict({"dense": {"kernel": jnp.ones((2, 3))}}, dtype="BFloat16")
        >>> list(flat), flat["dense/kernel"].dtype
        (['dense/kernel'], dtype(bfloat16))
    """
    leaves = _state_leaves(tree)
    floats = _float_dtype(dtype)
    flat = {}
    for path, name in _renamed(leaves, rename).items():
        if name in flat:
            raise InputError(f"rename= gives the name {name!r} to {path!r} and to another path.")
        flat[name] = _as_array(leaves[path])
        if floats is not None and _is_float_array(leaves[path]):
            flat[name] = cast_checked(path, flat[name], floats)
    return flat


def load_state_dict(
    like: Any,
    flat: Mapping[str, Any],
    *,
    rename: Rename | None = None,
    strict: bool = True,
    cast: bool = False,
    dtype: DTypeLike | None = None,
) -> Any:
    """A tree with the structure and shardings of `like`, and the values of `flat`.

    A path takes the entry of its own name or, if there is none, of that name with dots for
    slashes. If `flat` has Paddle's `StructuredToParameterName@@` table, an entry answers to both
    its structured name and its parameter name.

    Args:
        like: Any pytree, which is not changed. Its leaves may be `jax.ShapeDtypeStruct`s. Its
            Python numbers are settings, which need no entry.
        flat: NumPy or JAX arrays by name.
        rename: From a path to its name in `flat`, as a dict or a function.
        strict: If false, paths without an entry keep their value and spare entries are left out,
            with a warning in the log.
        cast: Whether to cast each entry to its leaf's dtype.
        dtype: Casts the floating leaves to this dtype instead. A name may be in any letter case.

    Raises:
        StateDictError: With every missing, unexpected, wrong-shape and wrong-dtype entry.

    Example:
        >>> like = {"dense": {"kernel": jnp.zeros(2)}}
        >>> js.load_state_dict(like, {"w": np.ones(2)}, rename={"dense/kernel": "w"}, cast=True)
        {'dense': {'kernel': Array([1., 1.], dtype=float32)}}
    """
    if not isinstance(flat, Mapping):
        raise TypeError(f"`flat` must map names to arrays, but is a {type(flat).__name__}.")
    if not isinstance(cast, bool):
        raise TypeError(f"cast= is True or False, not {cast!r}. To name a dtype, use dtype=.")
    leaves = _state_leaves(like)
    floats = _float_dtype(dtype)
    names, spare = _pair(_renamed(leaves, rename), flat)
    missing = [path for path in leaves if path not in names and not _is_number(leaves[path])]
    entries = {path: _as_entry(name, flat[name]) for path, name in names.items()}
    wanted = {path: _wanted(leaves[path], floats) for path in entries}

    def may_cast(path: str) -> bool:
        leaf = leaves[path]
        found = entries[path].dtype
        both_float = _is_float_array(leaf) and is_floating(found)
        return cast or _takes_number(leaf, found) or (floats is not None and both_float)

    shapes = {path: (tuple(entries[path].shape), wanted[path].shape) for path in entries}
    dtypes = {p: (entries[p].dtype, wanted[p].dtype) for p in entries if not may_cast(p)}
    faults = StateDictError(missing, spare, _unequal(shapes), _unequal(dtypes))
    if faults.wrong_shape or faults.wrong_dtype or ((missing or spare) and (strict or not entries)):
        raise faults
    if missing or spare:
        logging.getLogger("jaxsparse").warning(
            "Not loaded: %s. Not used: %s.", _some(missing) or "none", _some(spare) or "none"
        )
    loaded = {p: _restore(p, leaves[p], entries[p], wanted[p].dtype) for p in entries}
    return replace_leaves(like, loaded)


def entry_names(like: Any, flat: Mapping[str, Any], rename: Rename | None) -> dict[str, str]:
    """The entry that `load_state_dict` gives to each path that has one."""
    return _pair(_renamed(_state_leaves(like), rename), flat)[0]


def spellings(path: str) -> tuple[str, str]:
    """The names that a path is looked for under: its own, and the dotted one of PyTorch."""
    return path, path.replace("/", ".")


def _state_leaves(tree: Any) -> dict[str, Any]:
    return {
        path: leaf
        for path, leaf in flatten(tree).items()
        if _is_number(leaf) or (hasattr(leaf, "shape") and hasattr(leaf, "dtype"))
    }


def _is_number(leaf: Any) -> bool:
    return type(leaf) in _NUMBERS


def _takes_number(leaf: Any, dtype: np.dtype) -> bool:
    """Whether a leaf is a Python number, or what tracing makes of one that was saved in `dtype`."""
    traced = getattr(leaf, "weak_type", False) and leaf.shape == ()
    return _is_number(leaf) or (traced and jax.dtypes.canonicalize_dtype(dtype) == leaf.dtype)


def _is_key(leaf: Any) -> bool:
    return not _is_number(leaf) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_float_array(leaf: Any) -> bool:
    return not _is_number(leaf) and is_floating(leaf.dtype)


def _float_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    parsed = None if dtype is None else parse_dtype(dtype)
    if parsed is not None and not is_floating(parsed):
        raise InputError(f"dtype= casts the floating arrays, so it cannot be {parsed}.")
    return parsed


def _as_array(leaf: Any) -> Any:
    if _is_key(leaf) and isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf)
    return np.asarray(leaf) if _is_number(leaf) else leaf


def _renamed(paths: Collection[str], rename: Rename | None) -> dict[str, str]:
    if callable(rename):
        return {path: rename(path) for path in paths}
    for path in rename or ():
        if path not in paths:
            raise InputError(
                f"rename= maps paths in the tree to names, but the tree has no {path!r}. "
                f"{nearest(path, paths)}"
            )
    return {path: (rename or {}).get(path, path) for path in paths}


def _pair(wanted: dict[str, str], flat: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """The name in `flat` for each path that has one, and the names that are left over."""
    present = [name for name in flat if name != PADDLE_NAMES]
    table = _paddle_table(flat)
    # Tied weights are several structured names for one parameter.
    by_parameter = {table.get(name, name): name for name in present}
    known = {name: by_parameter[table[name]] for name in table if table[name] in by_parameter}
    known |= by_parameter | {name: name for name in present}
    names = {}
    for path, name in wanted.items():
        found = [known[spelling] for spelling in spellings(name) if spelling in known]
        if found:
            names[path] = found[0]
    used = {table.get(name, name) for name in names.values()}
    return names, [name for name in present if table.get(name, name) not in used]


def _paddle_table(flat: Mapping[str, Any]) -> Mapping[str, str]:
    table = flat.get(PADDLE_NAMES, {})
    if isinstance(table, np.ndarray) and table.shape == ():
        table = table.item()  # What `np.asarray` makes of a dict.
    if not isinstance(table, Mapping) or not all(isinstance(n, str) for n in table.values()):
        raise InputError(f"{PADDLE_NAMES!r} must map names to names, but is {table!r:.80}.")
    return table


def _as_entry(name: str, value: Any) -> Any:
    """A JAX array, a NumPy array, or an array in a file, which has `read_regions`."""
    if isinstance(value, jax.Array):
        return _as_array(value)
    if hasattr(value, "read_regions"):
        return value
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The entry {name!r} is not an array of numbers: {error}") from error
    if array.dtype == "V2":  # How NumPy's files keep bfloat16. `jax.numpy.load` does the same.
        return array.view(jnp.bfloat16)
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        found = f"an array of {array.dtype}" if array is value else f"a {type(value).__name__}"
        raise TypeError(
            f"The entry {name!r} is not an array of numbers, but {found}. "
            "To load from a nested tree, pass `js.state_dict(tree)`."
        )
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _wanted(leaf: Any, floats: np.dtype | None) -> Any:
    """The shape and dtype that an entry must end up with."""
    if _is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf)
    if floats is not None and _is_float_array(leaf):
        return np.broadcast_to(np.zeros((), floats), leaf.shape)
    return _as_array(leaf)


def _restore(path: str, leaf: Any, entry: Any, dtype: np.dtype) -> Any:
    """An entry as the kind of value that `leaf` is, and where it lives."""
    shape = tuple(entry.shape)

    def read(regions: Sequence[Region]) -> list[np.ndarray]:
        if hasattr(entry, "read_regions"):
            parts = entry.read_regions(regions)
        else:  # Copies, since JAX may go on using the memory that it is given.
            indices = [tuple(slice(span.start, span.stop) for span in part) for part in regions]
            parts = [np.array(entry[index]) for index in indices]
        return [cast_checked(path, part, dtype) for part in parts]

    if _is_number(leaf):
        return read_whole(shape, read).item()
    if isinstance(leaf, np.ndarray | np.generic):
        return read_whole(shape, read)
    sharding = sharding_of(leaf)
    if _is_key(leaf):
        data = jnp.asarray(
            entry if isinstance(entry, jax.Array) else read_whole(shape, read), dtype
        )
        return jax.device_put(jax.random.wrap_key_data(data, dtype=leaf.dtype), sharding)
    if isinstance(entry, jax.Array) and jax_keeps(dtype):
        return jax.device_put(cast_checked(path, entry, dtype), sharding)
    return assemble(shape, sharding, read)


def _unequal(pairs: dict[str, tuple[Any, Any]]) -> dict[str, tuple[Any, Any]]:
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}


def _some(items: Iterable[Any]) -> str:
    listed = [printable(str(item)) for item in items]
    rest = [f"and {len(listed) - _SHOWN} more"] if len(listed) > _SHOWN else []
    return "; ".join(listed[:_SHOWN] + rest)
