"""One round of `shrink` as JSON, for a file of `save_shrunk`. docs/formats.md specifies it."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsparse.core.layout import Shape
from jaxsparse.core.messages import listing
from jaxsparse.core.paths import PyTree, flatten, replace_leaves
from jaxsparse.core.sharding import fitting_spec, sharding_of
from jaxsparse.ir.model import AnalysedModel
from jaxsparse.ir.rewritten import earlier_rewrites
from jaxsparse.ir.signature import Flags
from jaxsparse.ir.trace import Traced, is_array
from jaxsparse.storage import bits
from jaxsparse.storage.errors import as_corruption, corrupted, parse_shape
from jaxsparse.structured.orders import ChannelOrder
from jaxsparse.structured.shrink.calls import ShrunkCall
from jaxsparse.structured.shrink.liveness import Liveness
from jaxsparse.structured.shrink.parts import simplified
from jaxsparse.structured.shrink.plan import LeafCut, ShrinkPlan
from jaxsparse.structured.shrink.shrunk import Shrunk


def describe_shrink(small_fn: Shrunk) -> dict[str, Any]:
    """How each leaf was cut."""
    return {"cuts": {name: _describe_cut(cut) for name, cut in small_fn._plan.cuts.items()}}


def restore_shrink(
    path: Path,
    record: Mapping[str, Any],
    fn: Callable[..., Any],
    like: PyTree,
    traced: Traced,
    masks: Mapping[str, np.ndarray],
) -> tuple[Shrunk, PyTree]:
    """`fn` with the recorded cuts, and a template of the small params.

    Args:
        path: The file, for errors.
        record: What `describe_shrink` gave.
        fn: The function before this round.
        like: Its params, or their shapes.
        traced: A call of it, traced `with_updates`.
        masks: Those of the small params, which `cut` applies to other trees.
    """
    cuts = _read_cuts(path, record, traced)
    for name, mask in masks.items():
        if name not in cuts or mask.shape != cuts[name].small_shape:
            raise corrupted(path, f"the mask of {name!r} does not fit its cut")
    try:
        call = ShrunkCall(AnalysedModel(traced), cuts, used=frozenset(cuts))
    except ValueError as error:
        raise ValueError(f"{path} does not fit fn. {error}") from None
    dense = Liveness(call.live.flow, {}, call.live.wanted)
    plan = ShrinkPlan.of(traced, call.live, dense, cuts, masks)
    leaves = flatten(like)
    template = {name: _small_like(leaves[name], cut.small_shape) for name, cut in cuts.items()}
    return Shrunk(fn, plan, {}, earlier_rewrites(traced)), replace_leaves(like, template)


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


def _describe_cut(cut: LeafCut) -> dict[str, Any]:
    about: dict[str, Any] = {"shape": list(cut.shape)}
    about["kept"] = [_to_hex(flags) for flags in cut.kept]
    if cut.zeros:
        about["zeros"] = [_to_hex(flags) for flags in cut.zeros]
    if cut.order:
        about["order"] = [None] * len(cut.shape)
        for axis, positions in cut.order.positions.items():
            about["order"][axis] = positions.tolist()
    return about


def _to_hex(flags: Flags) -> str | None:
    if flags is None:
        return None
    return np.packbits(flags, bitorder="little").tobytes().hex()


def _read_cuts(path: Path, record: Mapping[str, Any], traced: Traced) -> dict[str, LeafCut]:
    """The cuts, in the order of the model's leaves, which must be those that they were made for."""
    described = record.get("cuts")
    if not isinstance(described, dict) or not all(isinstance(c, dict) for c in described.values()):
        raise corrupted(path, "its manifest lacks the cuts")
    saved = {name: parse_shape(path, name, about.get("shape")) for name, about in described.items()}
    wanted = {name: value.shape for name, value in traced.params.items()}
    faults = []
    for name in wanted | saved:
        there = saved.get(name, "absent")
        here = wanted.get(name, "absent")
        if there != here:
            faults.append(f"{name}: {there} there, {here} in `like`")
    if faults:
        raise ValueError(
            f"{path} was cut from another model than `like`. Give the full model's `like` and its "
            f"own code, from before the first round of shrinking or folding.{listing(faults)}"
        )
    return {name: _read_cut(path, name, shape, described[name]) for name, shape in wanted.items()}


def _read_cut(path: Path, name: str, shape: Shape, about: Mapping[str, Any]) -> LeafCut:
    with as_corruption(path, f"the cut of {name!r} does not fit its shape {shape}"):
        kept = tuple(simplified(flags) for flags in _read_flags(shape, about["kept"]))
        zeros = _read_flags(shape, about["zeros"]) if "zeros" in about else ()
        order = _read_order(shape, about["order"]) if "order" in about else None
        cut = LeafCut(shape, kept, zeros, order)
        if math.prod(shape) and not math.prod(cut.small_shape):
            raise ValueError("it keeps nothing")
        return cut


def _read_flags(shape: Shape, texts: list[str | None]) -> tuple[Flags, ...]:
    return tuple(_from_hex(text, size) for text, size in zip(texts, shape, strict=True))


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
        broadcasts = all(n in (1, size) for n, size in zip(old.shape, shape, strict=True))
        if not broadcasts or (np.sort(old.swapaxes(axis, -1)) != np.arange(shape[axis])).any():
            raise ValueError(f"the order of axis {axis} is not a permutation of it")
    return ChannelOrder(positions)
