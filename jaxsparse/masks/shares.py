"""Python's `round(share * count)` for a share known on the host and a count known on the device.

How many weights a layer keeps depends on masks that live on the device, where there may be no
float64, and float32 miscounts above 2²⁴. So shares travel as fixed-point digits, and the product is
worked out by long multiplication.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

_BITS = 16
_BASE = 1 << _BITS
_DIGITS = 6  # 96 bits hold every float64 share large enough to matter to a 32-bit count.


def to_digits(shares: Sequence[float]) -> np.ndarray:
    """One row of digits for each share in [0, 1], least significant first."""
    rows = []
    for share in shares:
        rest, row = int(share * 2.0 ** (_BITS * _DIGITS)), []
        for _ in range(_DIGITS - 1):
            rest, digit = divmod(rest, _BASE)
            row.append(digit)
        rows.append([*row, rest])
    return np.array(rows, np.uint32).reshape(-1, _DIGITS)


def share_of(digits: jax.Array, counts: jax.Array) -> jax.Array:
    """`round(share * count)` for each uint32 count, given the share's row of digits."""
    high, low = jnp.divmod(counts, _BASE)
    whole, fraction = jnp.zeros_like(low), []
    for digit in digits:
        partial = digit * low + whole % _BASE
        fraction.append((partial % _BASE).astype(jnp.float32))
        whole = digit * high + whole // _BASE + partial // _BASE

    # From the top digit down, so that the sum is exact while it is close to zero.
    above_half = fraction.pop() - _BASE / 2
    for digit in reversed(fraction):
        above_half = above_half * _BASE + digit
    # Python rounds the product to float64 first, which turns what is this near a half into a tie.
    exponent = 31 - jax.lax.clz(whole).astype(jnp.int32)
    tie = jnp.abs(above_half) <= jnp.ldexp(jnp.float32(1), exponent - 53 + _BITS * _DIGITS)
    round_up = jnp.where(tie, whole % 2 == 1, above_half > 0)
    return whole + round_up.astype(jnp.uint32)
