"""Each pattern in plain NumPy, by sorting, and the arrays to try them on."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jaxsparse as js

FLOATS = [jnp.float32, jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2]
AWKWARD = [-np.inf, -2.0, -0.0, 0.0, 0.5, 1.0, 1.0, 3.0, np.inf, np.nan]

DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "all equal": lambda rng, shape: np.ones(shape),
    "few values": lambda rng, shape: rng.choice(AWKWARD, shape),
    "mostly zeros": lambda rng, shape: rng.random(shape) * (rng.random(shape) < 0.1),
    "many binades": lambda rng, shape: np.exp(rng.uniform(-100, 10, shape)),
    "sorted": lambda rng, shape: np.sort(rng.random(shape), None).reshape(shape),
    "two far clusters": lambda rng, shape: rng.choice([1e-3, 1e3], shape) + rng.random(shape) / 1e3,
}

# Few shapes and many values: every new shape compiles.
LAYOUTS = [
    ((7, 5), js.Layout()),
    ((3, 10), js.Layout(inputs=1, outputs=0)),
    ((2, 6, 3), js.Layout(stack=0)),
    ((5, 2, 3), js.Layout(inputs=0, outputs=2, stack=1)),
    ((3, 3, 4), js.Layout(inputs=(0, 1), outputs=2)),
    ((4, 9, 2), js.Layout(inputs=1, outputs=0)),
]


@st.composite
def scores(draw, shape, dtype=jnp.float32, values=AWKWARD):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    awkward = rng.random(shape) < draw(st.sampled_from([0.0, 0.5, 1.0]))
    smooth = rng.integers(-64, 64, shape) / 8
    return np.where(awkward, rng.choice(values, shape), smooth).astype(np.float32).astype(dtype)


@st.composite
def priors(draw, shape):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    return rng.random(shape) < draw(st.sampled_from([0.3, 0.8, 1.0]))


def top(values, keep, prior=None):
    """The `keep` highest of all the values: NaN last, and the lower index first among equals."""
    flat = np.asarray(values).astype(np.float64).ravel()
    allowed = np.ones(flat.shape, bool) if prior is None else prior.ravel()
    order = np.lexsort(
        (-np.nan_to_num(flat, nan=0, posinf=np.inf, neginf=-np.inf), np.isnan(flat), ~allowed)
    )
    mask = np.zeros(flat.shape, bool)
    mask[order[:keep]] = True
    return (mask & allowed).reshape(np.shape(values))


def slices(shape, axes):
    """An index for each slice along some axes."""
    ranges = [range(size) if axis in axes else [slice(None)] for axis, size in enumerate(shape)]
    return itertools.product(*ranges)


def by_units(units, values, layout, sparsity, prior, unit_score):
    """Prunes the lowest units of each slice. `units` numbers each entry's unit in flat order."""
    mask = np.zeros(values.shape, bool)
    for at in slices(values.shape, layout.resolve(values.ndim).stack):
        members = [units[at] == unit for unit in np.unique(units[at])]
        live = np.where(prior[at], values[at].astype(np.float64), 0)
        with np.errstate(invalid="ignore"):
            worth = [unit_score(live[member]) for member in members]
        alive = np.array([prior[at][member].any() for member in members])
        kept = top(worth, len(members) - round(sparsity * len(members)), alive)
        mask[at] = sum(member * keep for member, keep in zip(members, kept, strict=True))
    return mask & prior


def coordinates(shape, axes):
    """Each entry's flat index over some axes, in the order given."""
    grid = np.indices(shape)
    if not axes:
        return np.zeros(shape, int)
    return np.ravel_multi_index([grid[axis] for axis in axes], [shape[axis] for axis in axes])


def label(*parts):
    """Numbers the distinct combinations of some arrays by their first flat index."""
    seen = {}
    keys = zip(*(part.ravel() for part in parts), strict=True)
    return np.reshape([seen.setdefault(key, len(seen)) for key in keys], parts[0].shape)


def tiles(shape, layout, tile):
    """Each entry's tile, and its input and output."""
    axes = layout.resolve(len(shape))
    rest, down, across = (coordinates(shape, a) for a in (axes.stack + axes.window, *axes[2:]))
    return label(rest, down // tile[0], across // tile[1]), down, across


def unstructured(values, layout, sparsity, per_output, prior):
    axes = layout.resolve(values.ndim)
    mask = np.zeros(values.shape, bool)
    for at in slices(values.shape, axes.stack + (axes.outputs if per_output else ())):
        size = values[at].size
        mask[at] = top(values[at], size - round(sparsity * size), prior[at])
    return mask


def n_of_m(values, layout, n, m, prior):
    groups, _, _ = tiles(values.shape, layout, (m, 1))
    mask = np.zeros(values.shape, bool)
    for group in np.unique(groups):
        at = groups == group
        mask[at] = top(values[at], n, prior[at])
    return mask


def block(values, layout, sparsity, tile, prior):
    units = tiles(values.shape, layout, tile)[0]
    return by_units(units, values, layout, sparsity, prior, np.mean)


def channel(values, layout, sparsity, side, norm, prior):
    axes = layout.resolve(values.ndim)
    units = coordinates(values.shape, sorted(axes.outputs if side == "output" else axes.inputs))
    return by_units(units, values, layout, sparsity, prior, lambda v: np.linalg.norm(v, norm))


def greedy(values, layout, n, m, prior):
    tile, down, across = (part.ravel() for part in tiles(values.shape, layout, (m, m)))
    flat = values.astype(np.float64).ravel()
    order = sorted(
        range(flat.size), key=lambda i: (math.isnan(flat[i]), -flat[i] if flat[i] == flat[i] else 0)
    )
    mask = np.zeros(flat.size, bool)
    for i in order:
        rivals = mask & (tile == tile[i])
        full = max((rivals & (down == down[i])).sum(), (rivals & (across == across[i])).sum()) >= n
        mask[i] = prior.ravel()[i] and not full
    return mask.reshape(values.shape)


def best_total(tile, n):
    """The highest total of a mask with exactly n in each row and column, by linear programming."""
    from scipy.optimize import linprog

    m = len(tile)
    sums = np.vstack([np.kron(np.eye(m), np.ones(m)), np.kron(np.ones(m), np.eye(m))])
    return -linprog(-tile.ravel(), A_eq=sums, b_eq=np.full(2 * m, n), bounds=(0, 1)).fun
