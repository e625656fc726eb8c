"""Models with half their channels removed, against masked and hand-written ones."""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxsparse as js
from benchmarks import harness
from benchmarks.harness import Row
from jaxsparse.models.architectures import gpt2

Model = Callable[[Any, jax.Array], jax.Array]


class ResNet18(nn.Module):
    """For ImageNet, or with the 3×3 stem and ten classes that are usual for CIFAR-10."""

    width: int
    imagenet: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        def layer(x: jax.Array, width: int, window: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(width, (window, window), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        if self.imagenet:
            x = nn.max_pool(nn.relu(layer(x, self.width, 7, 2)), (3, 3), (2, 2), "SAME")
        else:
            x = nn.relu(layer(x, self.width, 3))
        for block in range(8):
            width, stride = self.width << block // 2, 2 if block in (2, 4, 6) else 1
            shortcut = x if stride == 1 else layer(x, width, 1, stride)
            x = nn.relu(layer(nn.relu(layer(x, width, 3, stride)), width, 3) + shortcut)
        return nn.Dense(1000 if self.imagenet else 10)(x.mean((1, 2)))


def compare(
    name: str, fn: Model, by_hand: Model, params: Any, x: jax.Array
) -> tuple[list[Row], Any]:
    masks = js.channel_masks(fn, params, x, sparsity=0.5)
    small_fn, small = js.shrink(fn, params, masks, x)
    masked = js.apply_masks(params, masks)
    large, ours, written = jax.jit(fn), jax.jit(small_fn), jax.jit(by_hand)
    expected = np.asarray(large(masked, x))
    np.testing.assert_allclose(ours(small, x), expected, atol=1e-4 * np.abs(expected).max())
    times = harness.race(
        lambda: ours(small, x), lambda: large(masked, x), lambda: written(small, x), rounds=15
    )
    rows = [
        Row(f"{name}, shrunk", times[0], "masked", times[1]),
        Row(f"{name}, shrunk", times[0], "hand-written at that size", times[2]),
    ]
    return rows, small_fn.report


def resnet_rows(name: str, shape: tuple[int, ...], imagenet: bool) -> list[Row]:
    rng = np.random.default_rng(0)
    images = jax.device_put(rng.normal(size=shape).astype(np.float32))

    def draw(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        kernel = rng.standard_normal(leaf.shape, np.float32) / (leaf.size / leaf.shape[-1]) ** 0.5
        return jax.device_put(kernel if leaf.ndim > 1 else 1 + np.tanh(kernel) / 2)

    model, by_hand = ResNet18(64, imagenet), ResNet18(32, imagenet)
    variables = jax.tree.map(draw, jax.eval_shape(model.init, jax.random.key(0), images))
    rows, report = compare(name, model.apply, by_hand.apply, variables, images)
    after, before = report.size_after / 1e6, report.size_before / 1e6
    return [Row(f"{name}, size", after, "before", before, "million numbers"), *rows]


def gpt2_rows() -> list[Row]:
    def blocks(config: gpt2.Config) -> Model:
        return lambda params, ids: gpt2.GPT2(config).apply({"params": params}, ids, head=False)

    model, params = js.models.load("distilbert/distilgpt2")
    config = model.config
    half = dataclasses.replace(config, heads=6, key_heads=6, mlp_width=1536)
    ids = jax.device_put(np.random.default_rng(0).integers(config.vocab, size=(1, 256)))
    return compare("distilgpt2's blocks", blocks(config), blocks(half), params, ids)[0]


def main() -> None:
    harness.record(
        "shrink",
        "Removing half the channels",
        "`channel_masks` at 0.5, then `shrink`; jitted float32 inference, median of 15. The "
        "ResNets have random weights, and take 16 images of 32×32 or four of 224×224. distilgpt2 "
        "loses half its heads and MLP units, and runs 256 tokens without the output layer. Each "
        "is checked against the masked model first. On a CPU, JAX 0.10.2 runs the ImageNet stem's "
        "convolution over three times slower with 32 outputs than with 64; JAX 0.12.1 does not.",
        [
            *resnet_rows("CIFAR ResNet-18", (16, 32, 32, 3), imagenet=False),
            *resnet_rows("ImageNet ResNet-18", (4, 224, 224, 3), imagenet=True),
            *gpt2_rows(),
        ],
    )


if __name__ == "__main__":
    main()
