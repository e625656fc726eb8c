"""`init_sparse`: a new model in sparse form, whose dense weights never exist."""

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxsparse.core.checks import check_key, check_number
from jaxsparse.core.layout import Axes, Shape
from jaxsparse.core.messages import PruningWarning, some
from jaxsparse.core.paths import PyTree, nearest, replace_leaves
from jaxsparse.core.sharding import place_like
from jaxsparse.graph.trace_registry import read_layouts
from jaxsparse.masks.plan import make_plan
from jaxsparse.masks.registry import Registry
from jaxsparse.masks.rules import Spec
from jaxsparse.masks.scores import leaf_key
from jaxsparse.sparse.accelerated import Accelerated
from jaxsparse.sparse.implementation import Implementation, check_implementation
from jaxsparse.sparse.swap.swappable import Swappable, analyse_call
from jaxsparse.sparse.trainable import packing
from jaxsparse.sparse.trainable.initializer import Initializer
from jaxsparse.sparse.trainable.packing import KeptBlocks
from jaxsparse.sparse.trainable.random_pattern import RandomPattern, random_patterns
from jaxsparse.sparse.trainable.sampling import CannotSampleError, Sampler, entries
from jaxsparse.structured.obstacles import require_concrete
from jaxsparse.training.sparse_form.weights import MaskedWeight

_CHUNK = 2**18  # Entries that are sampled at once.
_MOST_MASKED = 2**31  # Entries of a layer that may stay dense.


def init_sparse(
    fn: Callable[..., Any],
    init: Callable[[jax.Array], PyTree],
    spec: Spec,
    *args: Any,
    key: jax.Array,
    candidates: float = 0.0,
    only_if_faster: bool = True,
    implementation: Implementation = None,
    registry: Registry | None = None,
    stddev: Mapping[str, float] | None = None,
) -> tuple[Accelerated, PyTree]:
    """Initializes a model for training in sparse form, without building its sparse weights dense.

    The pattern is drawn at random, with the counts that `js.prune` gives for the spec. The kept
    values are drawn by `init`'s own initializer, and divided by the square root of their layer's
    density, so that the layer's outputs have the variance of the dense layer's. An orthogonal
    initializer gives normal values of its variance. Other leaves are exactly those of `init(key)`.

    Args:
        fn: The model or its loss, as `fn(params, *args)`. Its program says which leaves are
            weights, and what their axes are.
        init: The function from a key to the params. It is traced, so it must draw with JAX.
        spec: `Unstructured`, `Block` or `NM`, or rules with them. `spread="global"` gives every
            layer the same density.
        *args: Example arguments.
        key: The key for `init`, and for the patterns.
        candidates: Room for the candidates of `js.GSE`, as a share of each layer's kept weights.
        only_if_faster: If false, a weight is sparse even if it is too dense to train faster so.
        implementation: That of `js.sparse_matmul`.
        registry: Exclusions and layouts, which come before what the program says.
        stddev: Standard deviations of dense weights, by path. These weights are drawn from a
            normal distribution instead of by `init`, and are scaled by their density too.

    Returns:
        `fast_fn` and `fast`, as from `js.accelerate(..., trainable=True)`. A weight that cannot be
        swapped, or would be slower, is a dense `MaskedWeight`, and `fast_fn.report` says why.

    Raises:
        ValueError: If a pattern cannot be drawn, or an initializer needs the whole matrix.

    Example:
        >>> init = lambda key: {"w": jax.nn.initializers.he_normal()(key, (1000, 200))}
        >>> fn = lambda p, x: x @ p["w"]
        >>> spec, key = js.Unstructured(0.99), jax.random.key(0)
        >>> fast_fn, fast = js.init_sparse(fn, init, spec, jnp.ones((1, 1000)), key=key)
        >>> fast["w"].shape, fast["w"].values.shape
        ((1000, 200), (2000,))
    """
    check_key(key, "init_sparse")
    require_concrete({"key": key}, "key", "init_sparse")
    packing.check_candidates(candidates)
    check_implementation(implementation)
    initializer = Initializer(init, key)
    like = initializer.like
    analysed = analyse_call(fn, like, args)
    plan = make_plan(like, spec, read_layouts(analysed.uses, like, registry, doubt_unused=False))
    patterns = random_patterns(plan)
    _check_stddev(stddev, patterns)
    _warn_of_emptied(patterns)
    model = Swappable(fn, like, analysed, patterns)
    reasons = {
        path: _why_dense(path, patterns[path], model, only_if_faster) for path in model.paths
    }
    leaves = _make_leaves(initializer, patterns, reasons, stddev or {}, key, candidates)
    return _accelerated(model, leaves, reasons, implementation), replace_leaves(like, leaves)


def _check_stddev(stddev: Any, patterns: Mapping[str, RandomPattern]) -> None:
    if stddev is None:
        return
    if not isinstance(stddev, Mapping):
        raise TypeError(f"stddev is {stddev!r}, but it must be a dict from paths to numbers.")
    for path, value in stddev.items():
        if path not in patterns:
            raise ValueError(
                f"stddev names {path!r}, which is not a weight that the spec prunes. "
                + nearest(str(path), patterns)
            )
        check_number(f"stddev[{path!r}]", value)


def _warn_of_emptied(patterns: Mapping[str, RandomPattern]) -> None:
    emptied = [repr(path) for path, pattern in patterns.items() if not pattern.densities.all()]
    if emptied:
        warnings.warn(
            f"A layer keeps no weight, so nothing passes through it, in {some(emptied)}. "
            "Exclude it, or lower its sparsity.",
            PruningWarning,
            stacklevel=3,
        )


def _why_dense(
    path: str, pattern: RandomPattern, model: Swappable, only_if_faster: bool
) -> str | None:
    reason = model.reasons.get(path)
    if reason is None and only_if_faster:
        reason = packing.why_slower(pattern.densities.mean(), pattern.block)
    if reason is None:
        _check_axes(path, model.types[path].shape, pattern.axes, model.axes[path])
    elif pattern.layer_size > _MOST_MASKED:
        raise ValueError(
            f"{path!r} would stay dense, with {pattern.layer_size:,} entries in a layer: {reason}. "
            "Change that, or exclude it if it is meant to be dense."
        )
    return reason


def _check_axes(path: str, shape: Shape, given: Axes, traced: Axes) -> None:
    def long_axes(group: tuple[int, ...]) -> list[int]:
        return [axis for axis in group if shape[axis] > 1]

    if list(map(long_axes, given)) != list(map(long_axes, traced)):
        raise ValueError(
            f"The layout of {path!r} gives it {given}, but fn multiplies by it with {traced}. "
            "Leave its layout out of the rule and the registry, or give this one."
        )


def _make_leaves(
    initializer: Initializer,
    patterns: Mapping[str, RandomPattern],
    reasons: Mapping[str, str | None],
    stddev: Mapping[str, float],
    key: jax.Array,
    candidates: float,
) -> dict[str, Any]:
    """Every array of the params, and every weight in its trainable form."""
    sparse = {path: patterns[path].layer_size for path in reasons if reasons[path] is None}
    whole = [path for path in initializer.types if path not in sparse]
    initializer.check_independent(whole, sparse)
    leaves = initializer.compute(whole)
    for path, pattern in patterns.items():
        like = initializer.types[path]
        rng = np.random.default_rng(np.asarray(jax.random.key_data(leaf_key(key, path))))
        pattern_rng, values_rng = rng.spawn(2)
        sampler: Sampler
        if path in stddev:
            sampler = functools.partial(_normal, values_rng, float(stddev[path]))
        elif path in sparse:
            sampler = initializer.sampler(path, pattern.layer_size, values_rng)
        else:
            sampler = functools.partial(entries, np.asarray(leaves[path]))
        try:
            layers = list(_draw_layers(pattern, sampler, like.dtype, pattern_rng))
        except CannotSampleError as error:
            raise ValueError(
                f"The initializer of {path!r} needs the whole dense array, for the {error}. Give "
                f"stddev={{{path!r}: ...}} with the dense weight's standard deviation, to draw it "
                "from a normal distribution. Or use js.prune and then js.accelerate."
            ) from None
        if path in sparse:
            leaves[path] = packing.from_blocks(
                layers, like, pattern.axes, candidates, pattern.per_output
            )
        else:
            leaves[path] = _masked(layers, leaves[path], pattern)
    return leaves


def _normal(rng: np.random.Generator, stddev: float, at: np.ndarray) -> np.ndarray:
    return stddev * rng.standard_normal(size=at.shape[1:])


def _draw_layers(
    pattern: RandomPattern, sampler: Sampler, dtype: Any, rng: np.random.Generator
) -> Iterator[KeptBlocks]:
    step = max(_CHUNK // math.prod(pattern.block), 1)
    for layer, (rows, columns) in enumerate(pattern.draw(rng)):
        values = np.empty((len(rows), *pattern.block), dtype)
        for start in range(0, len(rows), step):
            chunk = slice(start, start + step)
            dense = sampler(pattern.coordinates(layer, rows[chunk], columns[chunk]))
            scaled = dense.astype(np.float64) / math.sqrt(pattern.densities[layer])
            values[chunk] = scaled.reshape(-1, *pattern.block)
        yield KeptBlocks(rows, columns, values)


def _masked(layers: list[KeptBlocks], like: Any, pattern: RandomPattern) -> MaskedWeight:
    values = np.zeros(like.shape, like.dtype)
    mask = np.zeros(like.shape, bool)
    for number, layer in enumerate(layers):
        at = tuple(pattern.coordinates(number, layer.rows, layer.columns))
        values[at] = layer.values.ravel()
        mask[at] = True
    return packing.masked_weight(place_like(values, like), mask, pattern.axes, pattern.block)


def _accelerated(
    model: Swappable,
    leaves: Mapping[str, Any],
    reasons: Mapping[str, str | None],
    implementation: Implementation,
) -> Accelerated:
    reports = {path: packing.weight_report(leaves[path], reasons[path]) for path in reasons}
    return model.accelerated(reports, implementation)
