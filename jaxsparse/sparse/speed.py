"""Whether a sparse product is expected to be slower than the dense one."""

import numpy as np


def is_slower(inputs: int, outputs: int, density: float, dtype: np.dtype, rows: int) -> bool:
    """Whether the CPU kernels are expected to lose to XLA's dense float32 product.

    The limits were measured on two cores of Zen 4, for weights that do not fit the cache together.
    """
    if inputs * outputs * rows < 2**12:
        return True  # The call costs more than such a product, which XLA also fuses.
    if rows <= 8:  # Reading the weight takes the time.
        return density * np.dtype(dtype).itemsize > 3.6
    return density > 0.7  # Arithmetic takes the time, and a kept weight costs 1.4 dense ones.
