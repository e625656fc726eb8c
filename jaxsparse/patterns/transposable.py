"""N:M masks that are N:M when transposed too, so that they also serve the backward pass."""

import dataclasses
import functools
import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsparse.core.host import on_host
from jaxsparse.core.layout import Layout
from jaxsparse.core.sharding import freely_sharded, varying_like
from jaxsparse.patterns.base import as_array, as_bool, checked_scores
from jaxsparse.patterns.n_m import NOfM, rank_in_groups
from jaxsparse.patterns.structured import Tiling
from jaxsparse.patterns.topk.keys import is_nonzero, key_space, order_keys

_LONGEST_ENUMERATED = 4
_ENTRIES_AT_ONCE = 2**16


@dataclasses.dataclass(frozen=True)
class TransposableNM(NOfM):
    """Keeps at most n weights in every row and every column of each m×m tile.

    See Hubara et al., "Accelerated Sparse Neural Training" (2021).

    Attributes:
        n: The most that are kept in a row or a column of a tile.
        m: The side of a tile.
        search: `"greedy"` takes entries by falling score, unless their row or column is full, and
            can leave places empty. `"best"` finds the highest total score with exactly n in each
            row and column for m ≤ 4; for larger m it improves the greedy mask by exchanges.

    >>> js.TransposableNM(1, 2).mask(jnp.array([[4.0, 3.0], [3.0, 1.0]])).astype(int).tolist()
    [[0, 1], [1, 0]]
    """

    search: Literal["best", "greedy"] = "best"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.search not in ("best", "greedy"):
            raise ValueError(f"TransposableNM got search={self.search!r}. Give 'best' or 'greedy'.")

    def mask(self, scores: Any, layout: Layout = Layout(), *, prior: Any = None) -> jax.Array:
        """The mask that the search finds in each tile, among the entries that the prior keeps."""
        return _mask(*checked_scores(scores, prior), self, layout)

    def check(self, array: Any, layout: Layout = Layout()) -> Any:
        """Whether no row and no column of any tile has more than n non-zeros."""
        array = as_array(array)
        if on_host(array):
            return bool(_holds(np.asarray(array), self, layout))
        return as_bool(_check(array, self, layout))


@jax.jit(static_argnums=(2, 3))
def _mask(
    scores: jax.Array, prior: jax.Array | None, pattern: TransposableNM, layout: Layout
) -> jax.Array:
    m = pattern.m
    tiling = Tiling(scores.shape, layout, (m, m))

    def as_stored(tiles: jax.Array) -> jax.Array:
        # Ties go to the lower flat index, so a tile's rows must be those in memory.
        return tiles.mT if tiling.outputs_first else tiles

    def kept(scores: jax.Array, prior: jax.Array | None) -> jax.Array:
        allowed = jnp.ones(scores.shape, bool) if prior is None else prior
        parts = [(scores, 0), (allowed, False), (~allowed, False)]
        tiles = [as_stored(tiling.split(*part)).reshape(-1, m, m) for part in parts]
        batch = max(_ENTRIES_AT_ONCE // m**2, 1)
        found = lax.map(lambda tile: _search(pattern, *tile), tiles, batch_size=batch)
        return tiling.join(as_stored(found.reshape(*tiling.grid, m, m))) & allowed

    return freely_sharded(kept, scores, prior, like=scores)


@jax.jit(static_argnums=(1, 2))
def _check(array: jax.Array, pattern: TransposableNM, layout: Layout) -> jax.Array:
    return freely_sharded(lambda array: _holds(array, pattern, layout), array)


def _holds(array: Any, pattern: TransposableNM, layout: Layout) -> Any:
    tiles = Tiling(array.shape, layout, (pattern.m, pattern.m)).split(is_nonzero(array), False)
    return (tiles.sum(-1) <= pattern.n).all() & (tiles.sum(-2) <= pattern.n).all()


def _search(
    pattern: TransposableNM, scores: jax.Array, allowed: jax.Array, pruned: jax.Array
) -> jax.Array:
    """The mask of one tile. Padding is neither `allowed` nor `pruned`."""
    if pattern.search == "best" and pattern.m <= _LONGEST_ENUMERATED:
        return _best(scores, pruned, pattern.n)
    greedy = _greedy(scores, allowed, pattern.n)
    return greedy if pattern.search == "greedy" else _exchange(greedy, scores, allowed, pattern.n)


def _greedy(scores: jax.Array, allowed: jax.Array, n: int) -> jax.Array:
    """Takes, round by round, every entry that a visit by falling score would be sure to take."""
    keys, lowest = order_keys(scores), key_space(scores.dtype).pruned

    def room(kept: jax.Array, axis: int) -> jax.Array:
        return n - kept.sum(axis, keepdims=True, dtype=jnp.int32)

    def open_entries(kept: jax.Array) -> jax.Array:
        return allowed & ~kept & (room(kept, 0) > 0) & (room(kept, 1) > 0)

    def take(kept: jax.Array) -> jax.Array:
        candidates = open_entries(kept)
        open_keys = jnp.where(candidates, keys, lowest)
        sure = [rank_in_groups(open_keys, axis) < room(kept, axis) for axis in (0, 1)]
        return kept | (candidates & sure[0] & sure[1])

    start = varying_like(jnp.zeros_like(allowed), scores)
    return lax.while_loop(lambda kept: open_entries(kept).any(), take, start)


@functools.cache
def _full_masks(n: int, m: int) -> np.ndarray:
    """Every mask with n in each row and column, those that keep lower flat indices first."""
    rows = [row for row in itertools.product((True, False), repeat=m) if sum(row) == n]
    masks = np.array(list(itertools.product(rows, repeat=m)))
    return masks[(masks.sum(1) == n).all(1)].reshape(-1, m * m)


def _tiers(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Scores as a tier (±1 for infinities, far less for NaN) and a value that sums safely."""
    scores = scores.astype(jnp.float64 if scores.dtype == jnp.float64 else jnp.float32)
    infinite = jnp.where(jnp.isinf(scores), jnp.sign(scores), 0)
    values = jnp.where(jnp.isfinite(scores), scores, 0) * 2.0 ** -(scores.size.bit_length() + 1)
    return jnp.where(jnp.isnan(scores), -2 * scores.size, infinite), values


def _best(scores: jax.Array, pruned: jax.Array, n: int) -> jax.Array:
    """Tries every mask: first for the fewest pruned entries, then by tiers, then by values."""
    masks = _full_masks(n, len(scores))
    tiers, values = _tiers(jnp.where(pruned, 0, scores))
    tiers = jnp.where(pruned, -4 * scores.size**2, tiers)
    # Every mask has as many entries, so the shift changes no order, and equal scores tie exactly.
    terms = jnp.stack([tiers, values - values.min()]).reshape(2, -1)
    tier, total = jnp.dot(terms, masks.T.astype(terms.dtype), precision=lax.Precision.HIGHEST)
    winner = jnp.argmax(jnp.where(tier == tier.max(), total, -1))
    return jnp.asarray(masks)[winner].reshape(scores.shape)


def _exchange(kept: jax.Array, scores: jax.Array, allowed: jax.Array, n: int) -> jax.Array:
    """Makes the best exchange between two rows, while one raises the total score.

    Row `a` gives one of its columns to row `b`, and takes one back from `b` or, if `b` had room,
    takes a column that has room.
    """
    m = len(scores)
    tiers, values = _tiers(scores)
    scale = jnp.maximum(jnp.abs(values).max(), jnp.finfo(values.dtype).tiny)
    worth = jnp.where(allowed, values / scale + 4 * tiers, -jnp.inf)
    noise = 8 * jnp.finfo(worth.dtype).eps * jnp.abs(jnp.where(allowed, worth, 0)).max()

    def improve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        kept, _ = state
        giving = jnp.where(kept[:, None] & ~kept[None], worth[None] - worth[:, None], -jnp.inf)
        taking = jnp.where(~kept & (kept.sum(0, keepdims=True) < n), worth, -jnp.inf)
        given_gain = giving.max(2)
        fills = jnp.where(kept.sum(1)[None] < n, taking.max(1)[:, None], -jnp.inf)
        gains = given_gain + jnp.maximum(given_gain.T, fills)
        a, b = jnp.unravel_index(gains.argmax(), gains.shape)
        swaps = given_gain[b, a] >= fills[a, b]
        given = giving[a, b].argmax()
        taken = jnp.where(swaps, giving[b, a].argmax(), taking[a].argmax())
        row, column = jnp.ogrid[:m, :m]
        changed = ((row == a) | (row == b)) & (column == given)
        changed |= ((row == a) | (swaps & (row == b))) & (column == taken)
        pays = gains[a, b] > noise
        return kept ^ (changed & pays), pays

    return lax.while_loop(
        lambda state: state[1], improve, varying_like((kept, jnp.bool(True)), kept)
    )[0]
