"""What sparse training costs beside dense training: steps, refreshes, compiling, and the state."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsparse as js
from benchmarks import harness

NEVER = 10**4
"""An interval between refreshes that no measurement here reaches."""


def network(widths: Sequence[int]) -> Any:
    rng = np.random.default_rng(0)
    layers = [
        {"kernel": rng.normal(0, size**-0.5, (size, outputs)), "bias": np.zeros(outputs)}
        for size, outputs in itertools.pairwise(widths)
    ]
    return jax.tree.map(lambda array: jnp.asarray(array.astype(np.float32)), layers)


def optimizers(params: Any, every: int = NEVER) -> dict[str, optax.GradientTransformation]:
    adamw, spec = optax.adamw(1e-4), js.Unstructured(0.5)
    masks, schedule = js.make_masks(params, spec), {"end": 30 * every, "every": every}
    return {
        "dense": adamw,
        "fixed masks": js.sparsify(adamw, masks),
        "fixed masks, packed": js.sparsify(adamw, masks, packed=True),
        "Gradual": js.sparsify(adamw, js.Gradual(spec, **schedule)),
        "RigL": js.sparsify(adamw, js.RigL(masks, **schedule)),
        "STE, 2:4": js.sparsify(adamw, js.STE(js.NM(2, 4))),
    }


def train_step(tx: optax.GradientTransformation) -> Any:
    def loss(params: Any, x: jax.Array) -> jax.Array:
        for layer in params:
            x = jnp.tanh(x @ layer["kernel"] + layer["bias"])
        return jnp.mean(x**2)

    def step(params: Any, state: Any, x: jax.Array) -> tuple[Any, Any]:
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(0, 1))


def running(tx: optax.GradientTransformation, params: Any, x: jax.Array) -> Callable[[], object]:
    """A function that takes one more step each time."""
    step, carry = train_step(tx), [jax.tree.map(jnp.copy, params), tx.init(params)]

    def advance() -> object:
        carry[:] = step(*carry, x)
        return carry

    return advance


def step_rows(width: int = 1024, batch: int = 256, rounds: int = 75) -> list[harness.Row]:
    params, x = network([width] * 9), jax.random.normal(jax.random.key(0), (batch, width))

    def race(contenders: dict[str, Any], rounds: int) -> dict[str, float]:
        times = harness.race(*(running(tx, params, x) for tx in contenders.values()), rounds=rounds)
        return dict(zip(contenders, times, strict=True))

    steps, refreshing = race(optimizers(params), rounds), optimizers(params, every=1)
    refreshes = race({name: refreshing[name] for name in ("Gradual", "RigL")}, 9)
    dense = steps.pop("dense")
    rows = [
        harness.Row(f"Step, {name}", time, "dense AdamW", dense) for name, time in steps.items()
    ]
    for name, time in refreshes.items():
        mean = (99 * steps[name] + time) / 100
        rows.append(harness.Row(f"Step with a refresh, {name}", time, "dense AdamW", dense))
        rows.append(harness.Row(f"Mean step, {name}", mean, "dense AdamW", dense))
    return rows


def compile_rows() -> list[harness.Row]:
    params = network([512, 512, 1024, 256] * 25 + [512])
    x = jax.ShapeDtypeStruct((256, 512), jnp.float32)

    def seconds(tx: optax.GradientTransformation) -> float:
        state = jax.eval_shape(tx.init, params)
        jax.clear_caches()
        return harness.once(lambda: train_step(tx).lower(params, state, x).compile()) / 1e3

    times = {name: seconds(tx) for name, tx in optimizers(params).items() if "packed" not in name}
    dense = times.pop("dense")
    return [
        harness.Row(f"Compiling, {name}", time, "dense AdamW", dense, "s")
        for name, time in times.items()
    ]


def memory_rows() -> list[harness.Row]:
    params = network([1024] * 9)

    def mebibytes(tx: optax.GradientTransformation) -> float:
        leaves = jax.tree.leaves(jax.eval_shape(tx.init, params))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / 2**20

    sizes = {name: mebibytes(tx) for name, tx in optimizers(params).items()}
    dense = sizes.pop("dense")
    return [
        harness.Row(f"State, {name}", x, "dense AdamW", dense, "MiB") for name, x in sizes.items()
    ]


def main() -> None:
    harness.record(
        "training",
        "Sparse training",
        "A whole jitted and donated training step, and the optimizer's state: 8 layers of "
        "1024×1024, batch 256, AdamW. Medians of 75 steps between refreshes and of 9 with one, "
        "taken in turns; the mean is for the default, a refresh in 100 steps. Compiling, tracing "
        "included: the same step with 100 kernels of 4 shapes.",
        [*step_rows(), *compile_rows(), *memory_rows()],
    )


if __name__ == "__main__":
    main()
