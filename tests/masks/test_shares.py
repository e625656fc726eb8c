import math

import jax
import numpy as np

from jaxsparse.masks.shares import share_of, to_digits


def test_equals_pythons_round_on_ties_near_ties_and_large_counts():
    rng = np.random.default_rng(0)
    shares = [n / 200 for n in range(201)] + rng.random(50).tolist() + [1e-9, 1e-30]
    shares += [0.3 * (1 + math.cos(math.pi * t / 12)) / 2 for t in range(13)]
    counts = [*range(1001), 2**24 + 1, 2**32 - 1, *rng.integers(2**32, size=200).tolist()]
    counts += [10 * count for count in rng.integers(2**27, size=200).tolist()]
    got = jax.jit(jax.vmap(share_of, (0, None)))(to_digits(shares), np.array(counts, np.uint32))
    expected = [[round(share * count) for count in counts] for share in shares]
    np.testing.assert_array_equal(got, expected)
