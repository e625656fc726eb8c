import math

import jax
import numpy as np

from jaxsparse.masks.budgets import round_product, to_fixed_point


def test_equals_pythons_round_on_ties_near_ties_and_large_counts():
    rng = np.random.default_rng(0)
    shares = [n / 200 for n in range(201)] + rng.random(50).tolist() + [1e-9, 1e-30]
    shares += [0.3 * (1 + math.cos(math.pi * t / 12)) / 2 for t in range(13)]
    counts = [*range(1001), 2**24 + 1, 2**32 - 1, *rng.integers(2**32, size=200).tolist()]
    counts += [10 * count for count in rng.integers(2**27, size=200).tolist()]
    got = jax.jit(jax.vmap(round_product, (0, None)))(
        to_fixed_point(shares), np.array(counts, np.uint32)
    )
    expected = [[round(share * count) for count in counts] for share in shares]
    np.testing.assert_array_equal(got, expected)
