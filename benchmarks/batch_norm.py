"""The fused batch norm against Flax's BatchNorm, a sum and a ReLU: bytes saved and time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jaxsparse as js
from benchmarks import harness

SHAPES = [(32, 32, 32, 64), (64, 14, 14, 256)]
BASELINE = "jitted nn.BatchNorm + z, ReLU"

Layer = Callable[..., tuple[jax.Array, object]]


def fused(x: jax.Array, z: jax.Array, params: dict, stats: dict) -> tuple[jax.Array, object]:
    layer = js.nn.linen.BatchNormAddAct(use_running_average=False)
    return layer.apply({"params": params, "batch_stats": stats}, x, z, mutable="batch_stats")


def unfused(x: jax.Array, z: jax.Array, params: dict, stats: dict) -> tuple[jax.Array, object]:
    layer = nn.BatchNorm(use_running_average=False, dtype=x.dtype)
    y, stats = layer.apply({"params": params, "batch_stats": stats}, x, mutable="batch_stats")
    return nn.relu(y + z), stats


def forward(layer: Layer, x: jax.Array, z: jax.Array, params: dict, stats: dict) -> tuple:
    """The output, the pullback and the new running statistics."""
    return jax.vjp(lambda *args: layer(*args, stats), x, z, params, has_aux=True)


def saved_mebibytes(layer: Layer, *args: object) -> float:
    """The size of the distinct arrays that the pullback holds."""
    jaxpr = jax.make_jaxpr(lambda *args: forward(layer, *args)[1])(*args).jaxpr
    saved = {id(var): var.aval for var in jaxpr.outvars}.values()
    return sum(array.size * array.dtype.itemsize for array in saved) / 2**20


def both_passes(layer: Layer, dy: jax.Array, *args: object) -> Callable[[], object]:
    @jax.jit
    def run(dy: jax.Array, *args: object) -> object:
        y, pullback, stats = forward(layer, *args)
        return y, stats, pullback(dy)

    return lambda: run(dy, *args)


def measure(shape: tuple[int, ...], dtype: type) -> list[harness.Row]:
    noise = np.random.default_rng(0).standard_normal((3, *shape), dtype=np.float32)
    x, z, dy = (jnp.asarray(array, dtype) for array in noise)
    ones, zeros = jnp.ones(shape[-1]), jnp.zeros(shape[-1])
    args = x, z, {"scale": ones, "bias": zeros}, {"mean": zeros, "var": ones}
    size = saved_mebibytes(fused, *args), saved_mebibytes(unfused, *args)
    time = harness.race(*(both_passes(layer, dy, *args) for layer in (fused, unfused)), rounds=41)
    case = f"{'×'.join(map(str, shape))} {x.dtype}"
    return [
        harness.Row(f"{case}, saved for backward", size[0], BASELINE, size[1], "MiB"),
        harness.Row(f"{case}, forward and backward", time[0], BASELINE, time[1]),
    ]


def main() -> None:
    cases = [(shape, jnp.float32) for shape in SHAPES] + [(SHAPES[0], jnp.float16)]
    harness.record(
        "batch_norm",
        "Fused batch norm",
        "One layer in training mode on NHWC input. Bytes are those of the distinct arrays in the "
        "pullback of `jax.vjp`. Times are for both passes in one jitted call, median of 41. Page "
        "faults on the fresh results can outweigh the arithmetic, and swing the time ratio to "
        "either side of 1 from run to run. In float16, packing the bits costs about what it saves.",
        [row for case in cases for row in measure(*case)],
    )


if __name__ == "__main__":
    main()
