"""Pictures of where the zeros are."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxsparse.core.layout import extent
from jaxsparse.core.messages import printable
from jaxsparse.core.paths import PyTree, flatten
from jaxsparse.masks.conventions import LeafInfo
from jaxsparse.masks.packing import PackedMask, unpack
from jaxsparse.masks.registry import Registry, registry_or_default

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_CORNER = 32
_OVERVIEW = 96
_COLUMNS = 4
_MOST_LABELS = 240
_LONGEST_LABEL = 56
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


@dataclasses.dataclass(frozen=True)
class Thumbnail:
    """All that a plot needs of one layer, so that a model can be drawn without being held."""

    path: str
    size: int
    sparsity: float
    overview: np.ndarray
    """The share of kept weights, in patches of the whole layer."""
    corner: np.ndarray
    """The first rows and columns, weight by weight."""
    oriented: bool
    """Whether the rows are known to be outputs and the columns inputs."""


def plot_sparsity(
    tree: PyTree,
    file: str | os.PathLike[str] | None = None,
    *,
    pictures: int = 8,
    registry: Registry | None = None,
) -> "Figure":
    """Draws each layer's sparsity, and pictures of some masks. It needs `jaxsparse[plot]`.

    Args:
        tree: Masks, or params, of which the weights' non-zeros are drawn.
        file: Where to save the figure. The extension gives the format.
        pictures: How many of the pruned layers, evenly spaced, get a picture.
        registry: Says which axes are inputs, which the pictures show from left to right.

    Returns:
        The matplotlib figure.

    Example:
        >>> figure = js.plot_sparsity({"dense/kernel": jnp.eye(4, dtype=bool)})
        >>> float(figure.axes[0].patches[0].get_width())
        0.75
    """
    if isinstance(file, Mapping):
        raise TypeError(
            "The second argument of plot_sparsity is the file to write, but it got a "
            f"{type(file).__name__}. Pass one tree: js.plot_sparsity(masks, 'masks.png')."
        )
    registry = registry_or_default(registry)
    leaves = flatten(tree, lambda node: isinstance(node, PackedMask))
    only_masks = all(map(_is_mask, leaves.values()))
    weights = {path: _as_weight(mask) for path, mask in leaves.items()} if only_masks else tree
    thumbnails = [
        thumbnail(path, np.asarray(unpack(leaves[path])) != 0, info)
        for path, info in registry.describe_tree(weights).items()
        if only_masks or info.role != "other"
    ]
    return draw(thumbnails, file, pictures)


def thumbnail(path: str, keep: np.ndarray, info: LeafInfo) -> Thumbnail:
    """Reduces a layer's mask to what is drawn."""
    if not keep.size:
        return Thumbnail(path, 0, 0.0, np.ones((1, 1)), np.ones((1, 1), bool), oriented=False)
    oriented = keep.ndim >= 2 and not info.assumed
    if oriented:
        axes = info.layout.resolve(keep.ndim)
        moved = keep.transpose(axes.stack + axes.window + axes.outputs + axes.inputs)
        matrix = moved.reshape(-1, extent(keep.shape, axes.inputs))
    else:
        matrix = keep.reshape(-1, (1, *keep.shape)[-1])
    sparsity = 1 - np.count_nonzero(keep) / keep.size
    corner = matrix[:_CORNER, :_CORNER].copy()
    return Thumbnail(path, keep.size, float(sparsity), _overview(matrix), corner, oriented)


def new_figure() -> "Figure":
    """An empty figure that needs no display, or an error that says how to get matplotlib."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("Plots need matplotlib: pip install 'jaxsparse[plot]'") from error
    return Figure(layout="constrained")


def draw(
    thumbnails: Sequence[Thumbnail], file: str | os.PathLike[str] | None = None, pictures: int = 8
) -> "Figure":
    """A bar for each layer, above two pictures for each of a few."""
    if not thumbnails:
        raise ValueError("There is nothing to plot: no masks, and no weights of two or more axes.")
    if pictures < 0:
        raise ValueError(f"pictures={pictures} is negative. Give 0 for bars alone.")
    pruned = [each for each in thumbnails if each.sparsity > 0.001] or thumbnails
    places = np.linspace(0, len(pruned) - 1, min(pictures, len(pruned))).round().astype(int)
    rows = -(-len(places) // _COLUMNS)
    heights = [1.2 + 0.13 * min(len(thumbnails), _MOST_LABELS), *[1.9] * rows]
    figure = new_figure()
    figure.set_size_inches(12, sum(heights))
    top, *strips = figure.subfigures(1 + rows, squeeze=False, height_ratios=heights).ravel()
    _draw_bars(top.subplots(), thumbnails)
    if strips:
        figure.supxlabel("In the pictures, kept weights are dark and zeros are white.", fontsize=8)
    panels = []
    for strip in strips:
        panels.extend(strip.subfigures(1, _COLUMNS))
    for panel, place in zip(panels, places, strict=False):
        panel.suptitle(_label(pruned[place].path, 44), fontsize=8, **_PLAIN_TEXT)
        _draw_pictures(panel.subplots(1, 2), pruned[place])
    if file is not None:
        figure.savefig(file)
    return figure


def _is_mask(leaf: Any) -> bool:
    return isinstance(leaf, PackedMask) or getattr(leaf, "dtype", None) == np.bool_


def _as_weight(mask: Any) -> jax.ShapeDtypeStruct:
    """A stand-in that the registry, which knows only floating leaves, can describe."""
    return jax.ShapeDtypeStruct(mask.shape, np.float32)


def _overview(matrix: np.ndarray) -> np.ndarray:
    return _band_means(_band_means(matrix).T).T


def _band_means(matrix: np.ndarray) -> np.ndarray:
    """Means of bands of 1, 2, 4, … rows. Uneven bands, or ones that cut groups, would show."""
    height = 1 << ((len(matrix) - 1) // _OVERVIEW).bit_length()
    return np.stack([matrix[top : top + height].mean(0) for top in range(0, len(matrix), height)])


def _label(path: str, longest: int = _LONGEST_LABEL) -> str:
    text = printable(path)
    return text if len(text) <= longest else f"…{text[1 - longest :]}"


def _draw_bars(axes: "Axes", thumbnails: Sequence[Thumbnail]) -> None:
    axes.barh(range(len(thumbnails)), [each.sparsity for each in thumbnails])
    labelled = range(0, len(thumbnails), -(-len(thumbnails) // _MOST_LABELS))
    labels = [_label(thumbnails[index].path) for index in labelled]
    axes.set_yticks(labelled, labels, fontsize=7, **_PLAIN_TEXT)
    axes.set(xlim=(0, 1), ylim=(len(thumbnails) - 0.5, -0.5), xlabel="sparsity")
    axes.xaxis.set_major_formatter("{x:.0%}")
    size = sum(s.size for s in thumbnails)
    zeros = sum(s.size * s.sparsity for s in thumbnails)
    axes.set_title(f"{zeros / max(size, 1):.1%} of the {size:,} values in these layers are zero")


def _draw_pictures(pair: Sequence["Axes"], layer: Thumbnail) -> None:
    captions = ("whole layer", "first {}×{}".format(*layer.corner.shape))
    for axes, picture, caption in zip(pair, (layer.overview, layer.corner), captions, strict=True):
        axes.imshow(picture, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(caption + (", inputs →" if layer.oriented else ""), fontsize=7)
