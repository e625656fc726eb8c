"""The peak memory of training a network with a layer of 100,000×100,000 at 99.95% sparsity.

    python -m benchmarks.huge_layer

Each method runs in a process of its own, so that its peak is its own.
"""

import functools
import multiprocessing
import resource
import sys

import jax
import numpy as np
import optax
from flax import linen as nn

import jaxsparse as js
from benchmarks import harness

WIDTH, FEATURES, CLASSES, ROWS, STEPS = 100_000, 32, 10, 32, 5
SPARSITY = 0.9995
DENSE_GB = 4 * WIDTH**2 / 1e9
METHODS = {"SET": (js.SET, 0.0), "GSE": (js.GSE, 1.0)}


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(WIDTH)(x))
        x = nn.relu(nn.Dense(WIDTH, name="huge")(x))
        return nn.Dense(CLASSES)(x)


def loss_fn(params: dict, x: jax.Array, labels: jax.Array) -> jax.Array:
    logits = Network().apply(params, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def train(name: str) -> float:
    """Initializes and trains the network, and returns the process's peak memory."""
    method, candidates = METHODS[name]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS, FEATURES), np.float32)
    labels = rng.integers(CLASSES, size=ROWS, dtype=np.int32)
    init_key, swap_key = jax.random.split(jax.random.key(0))
    fast_fn, fast = js.init_sparse(
        loss_fn,
        lambda key: Network().init(key, x),
        js.Rule(js.Unstructured(SPARSITY), where="huge"),
        x,
        labels,
        key=init_key,
        candidates=candidates,
    )
    print(f"{name}: {peak_gb():.2f} GB after init_sparse")
    tx = js.sparsify(optax.adam(1e-5), method(end=100, every=3, key=swap_key))
    state = tx.init(fast)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(fast: dict, state: optax.OptState) -> tuple[dict, optax.OptState, jax.Array]:
        loss, grads = jax.value_and_grad(fast_fn, allow_int=True)(fast, x, labels)
        updates, state = tx.update(grads, state, fast)
        return optax.apply_updates(fast, updates), state, loss

    for number in range(STEPS):
        fast, state, loss = step(fast, state)
        print(f"{name}: step {number}, loss {float(loss):.3f}, {peak_gb():.2f} GB")
    return peak_gb()


def main() -> None:
    rows = []
    for name in METHODS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            peak = pool.apply(train, (name,))
        rows.append(harness.Row(name, peak, "the dense weight", DENSE_GB, "GB"))
    harness.record(
        "huge_layer",
        "Memory for a huge sparse layer",
        f"The peak resident memory of a process that runs `js.init_sparse` and {STEPS} Adam steps "
        f"on {ROWS} rows, with one change of pattern. The float32 network has a layer of "
        f"{WIDTH:,}×{WIDTH:,} at {SPARSITY:.2%} sparsity between two dense ones. GSE has one "
        "candidate for each kept weight.",
        rows,
    )


if __name__ == "__main__":
    main()
